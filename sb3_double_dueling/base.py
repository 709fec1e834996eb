"""What ``DoubleDuelingDQN`` and ``DoubleDuelingQRDQN`` share: their set-up and the only ``train()``."""

import inspect
import math
import warnings
from operator import attrgetter
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.utils import polyak_update

from sb3_double_dueling import td
from sb3_double_dueling.acceleration import Engine, pays_to_capture
from sb3_double_dueling.collecting import Rollout
from sb3_double_dueling.heads import DuelingHead, NoisyLinear
from sb3_double_dueling.learner import METRICS
from sb3_double_dueling.networks import starts_at_zero
from sb3_double_dueling.options import RULES, check_settings, env_from_id
from sb3_double_dueling.policies import COUNTERPARTS, ValuePolicy
from sb3_double_dueling.replay import TransitionBuffer, batches, samples_natively, upgrade
from sb3_double_dueling.saving import Saving
from sb3_double_dueling.sb3.patches import overridden
from sb3_double_dueling.schedules import DefaultExploration, ExponentialSchedule
from sb3_double_dueling.stepping import NonFiniteError

_SETTINGS = (*RULES, "train_freq", "replay_buffer")
_read_settings = attrgetter(*_SETTINGS)
_TAGS = [f"train/{name}" for name in METRICS]
INITIAL_PRIORITY_BETA = 0.4


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_containers(part) for key, part in value.items()}
    return list(value) if type(value) is list else value


class DoubleDuelingBase(Saving):
    """Goes before SB3's ``DQN`` or sb3-contrib's ``QRDQN`` in a class's bases."""

    double: bool
    loss: str
    exploration_schedule: Any
    prioritized_replay: bool
    priority_alpha: float
    priority_beta: Any
    compile: bool | str
    mixed_precision: bool
    #: Saved, so that a loaded model can tell that its observations or rewards were scaled.
    trained_with_vec_normalize = False
    #: Whether the last update's rewards were scaled by VecNormalize. None before the first.
    learns_scaled_rewards: bool | None = None
    # The stock classes set these.
    exploration_initial_eps: float
    exploration_final_eps: float
    exploration_fraction: float
    target_update_interval: int
    max_grad_norm: Any
    batch_norm_stats: list[th.Tensor]
    batch_norm_stats_target: list[th.Tensor]
    _n_calls: int

    def _initialize(self, stock_class: type, arguments: dict[str, Any]) -> None:
        """Give the stock class's constructor its arguments, and keep the others as attributes."""
        stock = {name: arguments.pop(name) for name in inspect.signature(stock_class).parameters}
        setup_now, stock["_init_setup_model"] = stock["_init_setup_model"], False
        for name in ("policy_kwargs", "replay_buffer_kwargs"):
            stock[name] = _copy_containers(stock[name])  # SB3 writes into them
        if isinstance(stock["env"], str):
            stock["env"] = env_from_id(stock["env"])
        action_space = getattr(stock["env"], "action_space", None)
        if isinstance(action_space, gym.Space) and not isinstance(action_space, spaces.Discrete):
            raise ValueError(
                f"{type(self).__name__} needs a Discrete action space, and this env has {action_space}. "
                "Wrap the env so that it takes one number from a list, or use SAC, TD3 or PPO."
            )
        if isinstance(getattr(stock["env"], "observation_space", None), spaces.Tuple):
            raise ValueError(
                "SB3 takes no Tuple observations. Wrap the env in gymnasium.wrappers.FlattenObservation."
            )
        stock_class.__init__(self, **stock)  # type: ignore[misc]
        vars(self).update({name: arguments[name] for name in RULES if name in arguments})
        self._capture, self._tb_log_name = False, type(self).__name__
        if setup_now:
            self._setup_model()

    def _loss(self) -> td.Loss:
        raise NotImplementedError

    def _setup_model(self) -> None:
        check_settings(self)
        self._engine, self._rollout, self._stepper, self._env_fingerprint = Engine(), Rollout(), None, None
        self._settings: tuple[Any, ...] = ()
        self._counts_at_setup = (self._n_updates, self._n_calls)
        self._unreported: list[th.Tensor] = []
        head = {"dueling": self.dueling, "noisy": self.noisy}
        if not any(head.values()):
            self.policy_class = COUNTERPARTS.get(self.policy_class, self.policy_class)
        is_ours = issubclass(self.policy_class, ValuePolicy)
        if not is_ours and not (starts_at_zero(self.action_space) and starts_at_zero(self.observation_space)):
            raise ValueError(
                f"{self.policy_class.__name__} needs spaces that start at 0. Name the policy by a string."
            )
        buffer_class = self.replay_buffer_class or TransitionBuffer
        sums_steps = issubclass(buffer_class, TransitionBuffer | NStepReplayBuffer)
        if issubclass(buffer_class, TransitionBuffer) and {"n_steps", "gamma"} & set(
            self.replay_buffer_kwargs
        ):
            raise ValueError("Pass n_steps and gamma to the model, not in replay_buffer_kwargs.")
        with overridden(
            self,
            policy_kwargs=(head if is_ours else {}) | _copy_containers(self.policy_kwargs),
            replay_buffer_class=buffer_class,
            n_steps=1 if sums_steps else self.n_steps,  # or SB3 warns that it ignores n_steps
            exploration_schedule=None,  # SB3 replaces it
        ):
            super()._setup_model()
        self.policy.set_training_mode(False)
        self._apply_settings()

    def _apply_settings(self) -> None:
        settings = _read_settings(self)
        if settings == self._settings:
            return
        before = dict(zip(_SETTINGS, self._settings or settings, strict=True))
        check_settings(self)
        self._check_head()
        self._convert_train_freq()
        frequency, unit = self.train_freq  # type: ignore[misc]
        if frequency < 1 or (unit is TrainFrequencyUnit.EPISODE and self.n_envs > 1):
            raise ValueError("train_freq must be 1 or more, and in steps if there are several envs.")
        if self.learning_rate != before["learning_rate"]:
            self._setup_lr_schedule()
        if self.exploration_schedule is None or type(self.exploration_schedule) is DefaultExploration:
            fraction = max(self.exploration_fraction, 1e-12)  # SB3's schedule divides by it
            self.exploration_schedule = DefaultExploration(
                self.exploration_initial_eps, self.exploration_final_eps, fraction
            )
        if self.compile != before["compile"] and self._total_timesteps:
            self._decide_on_capture()
        self._configure_buffer(
            resize=self.buffer_size != before["buffer_size"] and self.replay_buffer is before["replay_buffer"]
        )
        self._settings = _read_settings(self)

    def _check_head(self) -> None:
        for name, layer in (("dueling", DuelingHead), ("noisy", NoisyLinear)):
            built = any(isinstance(module, layer) for module in self._nets()[0].modules())
            if built != getattr(self, name):
                raise ValueError(
                    f"{name}={getattr(self, name)}, but the network that {self.policy_class.__name__} built "
                    f"is {'' if built else 'not '}{name}. Make a model with {name}={built}, or name the "
                    'policy by a string such as "MlpPolicy", or subclass one in sb3_double_dueling.policies.'
                )

    def _configure_buffer(self, resize: bool) -> None:
        buffer: Any = self.replay_buffer
        for name in ("prioritized_replay", "action_masking"):
            if getattr(self, name) and not samples_natively(buffer):
                raise ValueError(
                    f"{name}=True needs the default buffer's sampling, which {type(buffer).__name__} "
                    "replaces. Leave out one of the two."
                )
        if resize:
            if type(buffer) is not TransitionBuffer:
                raise ValueError(
                    f"A {type(buffer).__name__} cannot change its size. Use load(path, buffer_size=...)."
                )
            buffer = self.replay_buffer = upgrade(buffer, self.buffer_size)
        self._direct_buffer()

    def _direct_buffer(self) -> None:
        """Set how the buffer samples. Another model may share it, so this is done before each use."""
        buffer = self.replay_buffer
        if isinstance(buffer, TransitionBuffer):
            buffer.n_steps, buffer.gamma, buffer.use_masks = self.n_steps, self.gamma, self.action_masking
            if self.prioritized_replay:
                buffer.prioritize(self.priority_alpha)
        elif isinstance(buffer, NStepReplayBuffer):
            buffer.n_steps, buffer.gamma = (self.n_steps if self.n_steps > 1 else buffer.n_steps), self.gamma

    def _start_run(self) -> None:
        self.trained_with_vec_normalize = self._vec_normalize_env is not None
        if self.mixed_precision and not self._has_bfloat16():
            warnings.warn(
                "This device has no bfloat16 arithmetic, so mixed_precision is not used.", stacklevel=4
            )
        if self.num_timesteps == 0:
            self._current_progress_remaining = 1.0
            self._update_exploration_rate()
        self._decide_on_capture()

    def _decide_on_capture(self) -> None:
        frequency, unit = self.train_freq  # type: ignore[misc]
        calls = max(self._total_timesteps - max(self.num_timesteps, self.learning_starts), 0) / self.n_envs
        steps_per_rollout = frequency if unit is TrainFrequencyUnit.STEP else frequency * 100  # a guess
        per_call = self.n_envs if self.gradient_steps < 0 else self.gradient_steps / steps_per_rollout
        # Work since the model was built or loaded counts too, so a loop of short runs compiles at last.
        n_updates = self._n_updates - self._counts_at_setup[0] + calls * per_call
        pays = pays_to_capture(self.device, n_updates, self._n_calls - self._counts_at_setup[1] + calls)
        self._capture = pays if self.compile == "auto" else bool(self.compile)

    def _has_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            return th.cuda.is_bf16_supported(including_emulation=False)
        return self.device.type == "cpu" and th.ops.mkldnn._is_mkldnn_bf16_supported()

    def _update_exploration_rate(self) -> None:
        schedule = self.exploration_schedule
        if schedule is None:
            self._apply_settings()
            schedule = self.exploration_schedule
        by_step = isinstance(schedule, ExponentialSchedule)
        self.exploration_rate = (
            schedule.at_step(self.num_timesteps) if by_step else schedule(self._current_progress_remaining)
        )

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            online, target = self._nets()
            polyak_update(online.parameters(), target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        self._update_exploration_rate()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample ``gradient_steps`` batches from the replay buffer, and take a gradient step on each."""
        self._report_updates()
        self._apply_settings()
        self._direct_buffer()
        self._refresh_engine()
        engine, optimizer, buffer = self._engine, self.policy.optimizer, self.replay_buffer
        self._update_learning_rate(optimizer)
        if not 0 <= (rate := optimizer.param_groups[0]["lr"]) < math.inf:
            raise ValueError(f"The learning rate schedule gave {rate} at step {self.num_timesteps}. Mend it.")
        in_bfloat16 = self.mixed_precision and self._has_bfloat16()
        engine.learner(optimizer, self._loss(), self.double, in_bfloat16).prepare(self.max_grad_norm)

        if self.prioritized_replay:
            assert isinstance(buffer, TransitionBuffer) and buffer.sampler is not None
            beta = self._current_beta()
            self.logger.record("train/priority_beta", beta)
            for _ in range(gradient_steps):
                batch, slots = buffer.prioritized_batch(batch_size, beta, self._vec_normalize_env)
                metrics, errors = engine.update(batch, self._capture)
                buffer.sampler.update(slots, errors.tolist())
                self._unreported.append(metrics)
        else:
            for batch in batches(buffer, gradient_steps, batch_size, self.gamma, self._vec_normalize_env):
                self._unreported.append(engine.update(batch, self._capture)[0])

        self._n_updates += gradient_steps
        self.learns_scaled_rewards = bool(self._vec_normalize_env and self._vec_normalize_env.norm_reward)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.device.type == "cpu":  # a GPU's are read later, when it has long finished
            self._report_updates()

    def _current_beta(self) -> float:
        remaining = self._current_progress_remaining
        if self.priority_beta is None:
            return 1 - (1 - INITIAL_PRIORITY_BETA) * remaining
        return self.priority_beta(remaining) if callable(self.priority_beta) else self.priority_beta

    def _report_updates(self) -> None:
        if not self._unreported:
            return
        metrics, self._unreported = self._unreported, []
        means = (metrics[0] if len(metrics) == 1 else th.stack(metrics).mean(dim=0)).tolist()
        record = self.logger.record
        for tag, mean in zip(_TAGS, means, strict=False):
            record(tag, mean)
        if not math.isfinite(means[0]):
            raise NonFiniteError(
                f"The gradient was not finite near step {self.num_timesteps}, so it was not applied. Look "
                "for NaN or huge values in the replay buffer and in custom layers, or lower the "
                "learning rate."
            )

    def dump_logs(self) -> None:
        self._report_updates()
        super().dump_logs()

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may run past the end, where a linear learning rate would turn negative.
        self._current_progress_remaining = max(1.0 - num_timesteps / (total_timesteps or 1), 0.0)
