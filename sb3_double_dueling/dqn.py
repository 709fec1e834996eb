"""Double and Dueling DQN."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling import policies, td
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from sb3_double_dueling.schedules import ExponentialSchedule


class DoubleDuelingDQN(DoubleDuelingBase, DQN):
    """SB3's DQN with a Double target (van Hasselt et al. 2016) and a dueling head (Wang et al. 2016).

    It takes the arguments of ``DQN``, in the same order and with the same defaults, and these keyword-only
    ones:

    :param double: Whether the online network selects the next action and the target network evaluates it,
        which reduces overestimation.
    :param dueling: Whether the network learns a state value V and advantages A, with Q = V + A - mean(A).
    :param loss: "huber" or "mse".
    :param exploration_schedule: Epsilon as a function of the progress remaining, or an
        ``ExponentialSchedule``. It replaces SB3's ``exploration_*`` arguments.
    :param prioritized_replay: Whether to use prioritized experience replay, which samples transitions with a
        large TD error more often.
    :param priority_alpha: The exponent on the priorities; 0 samples uniformly.
    :param priority_beta: The exponent on the importance sampling weights, or a schedule for it. By default it
        rises from 0.4 to 1 over the run.
    :param action_masking: Whether to use only legal actions, both for acting and in the TD target. The env
        gives them through ``action_masks()`` or ``info["action_mask"]``.
    :param noisy: Whether to explore with noisy linear layers, in addition to epsilon-greedy.
    :param normalize_observations: Whether the network standardises observations with running statistics,
        which are saved with it.
    :param normalize_rewards: Whether to train on rewards divided by the running standard deviation of the
        discounted return. Q-values are still reported in the env's units.
    :param layer_norm: Whether to apply LayerNorm to each hidden linear layer, before its activation.
    :param cut_returns: Whether to end an n-step return before an exploratory action, which would bias it.
    :param exploration_repeat: The maximum number of steps for which a random action is repeated.
    :param objective: A custom TD target and loss, as an instance of ``td.Objective``.
    :param compile: Whether to run updates in ONNX Runtime (CPU) or as a CUDA graph (GPU). "auto" does so
        unless the run is very short or has a custom layer or objective.
    :param mixed_precision: Whether updates use bfloat16, on devices that support it.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.MlpPolicy,
        "CnnPolicy": policies.CnnPolicy,
        "MultiInputPolicy": policies.MultiInputPolicy,
    }
    _net_name = "q_net"
    _has_quantiles = False

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-4,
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
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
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
        self._initialize(DQN, dict(locals()))

    def _distance(self) -> td.Loss:
        return td.huber_loss if self.loss == "huber" else td.squared_loss
