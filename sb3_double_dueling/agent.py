"""A trained network with all that it needs to act on what an env gives."""

import os
from copy import deepcopy
from typing import IO, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.common.trees import Arrays, Tensors, by_key, from_keys
from sb3_double_dueling.training.masks import as_masks
from sb3_double_dueling.training.preprocessing import Preprocessing


class Agent(nn.Module):
    """The greedy policy of a DQN or QR-DQN, frozen, with its statistics and frame stack inside.

    Get one from :meth:`load` or ``model.agent()``. Gymnasium wrappers stay outside: they are part of the env.

    :param model: Ours or stock. The agent keeps a copy of its network.
    :param preprocessing: By default, that of the model's env or file.
    """

    def __init__(self, model: OffPolicyAlgorithm, preprocessing: Preprocessing | None = None) -> None:
        super().__init__()
        policy: Any = model.policy
        self.network = deepcopy(policy.q_net if hasattr(policy, "q_net") else policy.quantile_net)
        self.preprocessing = (
            preprocessing or getattr(model, "preprocessing", None) or Preprocessing.of(model.env)
        )
        self._normalizer = self.preprocessing.normalizer()
        self.action_space: spaces.Discrete = model.action_space  # type: ignore[assignment]
        self.device, self.gamma = model.device, model.gamma
        self.dueling: bool = getattr(model, "dueling", False)
        self.action_masking: bool = getattr(model, "action_masking", False)
        self._spaces = by_key(model.observation_space)
        self.requires_grad_(False).eval().reset()

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes], env: VecEnv | None = None) -> "Agent":
        """Open a model file of ours, of SB3's ``DQN`` or of sb3-contrib's ``QRDQN``, on the CPU.

        :param env: For a file that does not record its Vec wrappers, an env wrapped as in training.
        """
        from sb3_double_dueling.loading import load_model

        return cls(load_model(path, env, "cpu"))  # type: ignore[arg-type]

    def forward(
        self, obs: Tensors, mask: th.Tensor | None = None, stack: Tensors | None = None
    ) -> tuple[th.Tensor, th.Tensor, Tensors]:
        """The action and the Q-values for a batch of raw observations, and the ``stack`` for the next call.

        :param stack: The frames so far. An episode starts with None, or with zeros.
        """
        steps, frames = self.preprocessing, {}
        for key, part in by_key(obs).items():
            part = part.permute(0, 3, 1, 2) if key in steps.transposed else part
            if steps.n_stack > 1:
                axis = steps.stack_axes[key] % (part.dim() - 1) + 1
                older = by_key(stack)[key] if stack is not None else th.cat([0 * part] * steps.n_stack, axis)
                part = th.cat([*older.chunk(steps.n_stack, axis)[1:], part], axis)
            frames[key] = part
        values = td.as_values(self.network(from_keys(frames | self._normalized(frames))))
        actions = td.greedy_actions(values, mask) + int(self.action_space.start)
        return actions, td.expectation(values), from_keys(frames)

    def _normalized(self, frames: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
        normalizer, parts = self._normalizer, {}
        if normalizer is not None and normalizer.norm_obs:
            for key, running in by_key(normalizer.obs_rms).items():
                mean, variance = (th.as_tensor(x, device=self.device) for x in (running.mean, running.var))
                scaled = (frames[key] - mean) / (variance + normalizer.epsilon).sqrt()
                parts[key] = scaled.clamp(-normalizer.clip_obs, normalizer.clip_obs).float()
        return parts

    def reset(self) -> None:
        """Forget the frames so far. Call it when an episode starts."""
        self._stack: Tensors | None = None

    def act(self, obs: Any, mask: Any = None) -> int:
        """The best legal action for one observation, as the env gave it.

        :param mask: True for each legal action. A model that was trained with masks needs it.
        """
        batch = from_keys({key: np.asarray(part)[None] for key, part in by_key(obs).items()})
        return int(self.step(batch, mask)[0][0])

    def step(
        self, observations: Arrays, masks: Any = None, starts: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions and the Q-values for one step of several envs.

        :param starts: True for each env whose episode has just begun.
        """
        if self.preprocessing.extracted is not None:
            observations = observations[self.preprocessing.extracted]
        parts = {key: th.tensor(by_key(observations)[key], device=self.device) for key in self._spaces}
        n_states = len(next(iter(parts.values())))
        masks = as_masks(masks, n_states, int(self.action_space.n), self.action_masking)
        if starts is not None and self._stack is not None:
            for frames in by_key(self._stack).values():
                frames[starts] = 0
        with th.no_grad():
            mask = None if masks is None else th.as_tensor(masks, device=self.device)
            actions, q_values, self._stack = self(from_keys(parts), mask, self._stack)
        return actions.numpy(force=True), q_values.numpy(force=True)
