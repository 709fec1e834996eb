"""Choosing actions, and reading what the network predicts."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_double_dueling import td
from sb3_double_dueling.acceleration import Engine
from sb3_double_dueling.common.trees import leaves
from sb3_double_dueling.masks import as_masks, current_masks
from sb3_double_dueling.networks import ValueNetwork

_GREEDY_METHODS = (
    BasePolicy.predict,
    *(owner._predict for owner in (DQNPolicy, QRDQNPolicy, QNetwork, QuantileNetwork, ValueNetwork)),
)


class Acting(OffPolicyAlgorithm):
    """The part of :class:`~sb3_double_dueling.base.DoubleDuelingBase` that acts."""

    #: The policy's attribute that holds the online network. The target's adds "_target".
    _net_name: ClassVar[str]

    action_space: spaces.Discrete
    action_masking: bool
    dueling: bool
    noisy: bool
    exploration_rate: float
    _engine: Engine
    #: Whether this run uses compiled code or CUDA graphs.
    _capture: bool

    def _nets(self) -> tuple[Any, Any]:
        return getattr(self.policy, self._net_name), getattr(self.policy, f"{self._net_name}_target")

    def _refresh_engine(self) -> None:
        online, target = self._nets()
        self._engine.use(online, target)
        methods = (self.policy.predict, self.policy._predict, online._predict)
        self._policy_is_greedy = all(
            getattr(method, "__func__", None) in _GREEDY_METHODS for method in methods
        )

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The epsilon-greedy action for one observation or for each of a batch.

        :param observation: As the env gives it.
        :param state: Unused, and returned as it is.
        :param episode_start: Unused.
        :param deterministic: Whether to play greedily, with neither epsilon nor noise.
        :param action_masks: True for each legal action.
        """
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("predict() got the (obs, info) pair of Gymnasium's reset(). Pass the obs alone.")
        if self.action_masking and action_masks is None:
            warnings.warn(
                "predict() got no action_masks, so it may choose an illegal action. Pass them, or use "
                "sb3_contrib.common.maskable's evaluate_policy and MaskableEvalCallback.",
                stacklevel=2,
            )
        self._refresh_engine()
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        n_states = len(leaves(tensors)[0])
        masks = None if action_masks is None else as_masks(action_masks, n_states, int(self.action_space.n))

        def greedy() -> np.ndarray:
            if masks is None and not self._policy_is_greedy:
                return self.policy.predict(observation, deterministic=deterministic)[0].reshape(n_states)
            legal = None if masks is None else th.as_tensor(masks, device=self.device)
            (columns,) = self._engine.greedy(self.noisy and not deterministic, tensors, legal)
            return columns.numpy(force=True) + self.action_space.start

        actions = greedy() if deterministic else self._epsilon_greedy(greedy, n_states, masks)
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def _epsilon_greedy(
        self, greedy: Callable[[], np.ndarray], n_states: int, masks: np.ndarray | None
    ) -> np.ndarray:
        # One coin per env, where SB3 tosses one for all of them.
        explorers = [index for index in range(n_states) if np.random.random() < self.exploration_rate]
        actions = greedy() if len(explorers) < n_states else np.empty(n_states, np.int64)
        for index in explorers:
            actions[index] = self._random_action(masks, index)
        return actions

    def _random_action(self, masks: np.ndarray | None, index: int) -> np.int64:
        if masks is None:
            return self.action_space.sample()
        legal = np.flatnonzero(masks[index])
        return self.action_space.start + legal[self.action_space.np_random.integers(len(legal))]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = current_masks(self.env) if self.action_masking else None  # type: ignore[arg-type]
        if self.num_timesteps < learning_starts:
            actions = np.array([self._random_action(masks, index) for index in range(n_envs)])
        elif self._policy_is_greedy and getattr(self.predict, "__func__", None) is Acting.predict:

            def greedy() -> np.ndarray:  # the env's observations need none of predict()'s checks
                columns = self._engine.act(self._last_obs, n_envs, masks, self.noisy, self._capture)
                return columns + self.action_space.start if self.action_space.start else columns

            actions = self._epsilon_greedy(greedy, n_envs, masks)
        else:
            extra: Any = {} if masks is None else {"action_masks": masks}
            actions, _ = self.predict(self._last_obs, deterministic=False, **extra)  # type: ignore[arg-type]
        return actions, actions

    def q_values(self, observation: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """The online network's Q-values, without noise. Column j is action ``action_space.start + j``.

        :param observation: One or a batch, as for :meth:`predict`.
        :return: Shape (actions,) or (batch, actions).
        """
        self._refresh_engine()
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        with th.no_grad():
            values = td.expectation(td.as_values(self._nets()[0](tensors))).numpy(force=True)
        return values if is_batch else values[0]

    def value_and_advantage(
        self, observation: np.ndarray | dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The two terms of a dueling network's Q: V, and A less its mean over the actions.

        :param observation: One or a batch, as for :meth:`predict`.
        :return: V of shape () or (batch,), and A shaped like :meth:`q_values`.
        """
        if not self.dueling:
            raise ValueError(
                "This model has no V and A, because it was built with dueling=False. Use q_values()."
            )
        # A has mean 0, so Q's mean is V: no second path through the network is needed.
        q_values = self.q_values(observation)
        value = q_values.mean(axis=-1)
        return value, q_values - value[..., None]
