"""Double and Dueling QR-DQN."""

from typing import Any, ClassVar

import torch as th
from sb3_contrib import QRDQN
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_double_dueling import policies, td
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from sb3_double_dueling.schedules import ExponentialSchedule
from sb3_double_dueling.training.settings import RULES


class DoubleDuelingQRDQN(DoubleDuelingBase, QRDQN):
    """sb3-contrib's QR-DQN (Dabney et al. 2018) with a Double target and a dueling head.

    It takes ``QRDQN``'s arguments, in the same order and with the same defaults, and the keyword-only
    ones of :class:`~sb3_double_dueling.dqn.DoubleDuelingDQN`. Its loss is always the quantile Huber loss.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.QuantileMlpPolicy,
        "CnnPolicy": policies.QuantileCnnPolicy,
        "MultiInputPolicy": policies.QuantileMultiInputPolicy,
    }
    _net_name = "quantile_net"
    _has_quantiles = True

    def __init__(
        self,
        policy: str | type[QRDQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 5e-5,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.005,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = True,
        dueling: bool = True,
        loss: str = "huber",
        exploration_schedule: Schedule | ExponentialSchedule | None = None,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float | Schedule | None = None,
        action_masking: bool = False,
        noisy: bool = False,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        layer_norm: bool = False,
        cut_returns: bool = False,
        exploration_repeat: int = 1,
        objective: td.Objective | None = None,
        compile: bool | str = "auto",
        mixed_precision: bool = False,
    ) -> None:
        policy_kwargs = dict(policy_kwargs or {})
        if "optimizer_class" not in policy_kwargs:
            # QRDQN sets the same defaults, but drops the caller's optimizer_kwargs as it does so.
            eps = 0.01 / RULES["batch_size"].check("batch_size", batch_size)
            options = {"eps": eps} | (policy_kwargs.get("optimizer_kwargs") or {})
            policy_kwargs.update(optimizer_class=th.optim.Adam, optimizer_kwargs=options)
        self._initialize(QRDQN, dict(locals()))

    def _distance(self) -> td.Loss:
        if self.loss != "huber":
            raise ValueError(
                'QR-DQN needs loss="huber": a squared loss would learn expectiles, not quantiles.'
            )
        return td.quantile_huber_loss
