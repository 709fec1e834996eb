"""The one table of a model's settings and of what each may be."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_double_dueling.common.rules import FRACTION, SWITCH, Rule, count, real
from sb3_double_dueling.schedules import DefaultExploration, ExponentialSchedule


def _is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _with_unit(value: Any) -> tuple[Any, Any]:
    return tuple(value) if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")


_UNITS = ("step", "episode", *TrainFrequencyUnit)
_TRAIN_FREQ = Rule(
    lambda value: count(1).accepts(_with_unit(value)[0]) and _with_unit(value)[1] in _UNITS,
    'a whole number of at least 1, or a pair like (4, "step") or (1, "episode")',
    lambda value: TrainFreq(int(_with_unit(value)[0]), TrainFrequencyUnit(_with_unit(value)[1])),
)
_EPSILON = Rule(
    lambda value: value is None or _is_schedule(value) or isinstance(value, ExponentialSchedule),
    "None, an ExponentialSchedule, or a function of the progress remaining",
)
_RATE = real(0).or_else(_is_schedule, "or a schedule")
_BETA = FRACTION.or_else(lambda value: value is None or _is_schedule(value), "None, or a schedule")
_CLIP = real(0).or_else(lambda value: value in (None, math.inf), "or None")
_LOSS = Rule(lambda value: value in ("huber", "mse"), '"huber" or "mse"')
_COMPILE = SWITCH.or_else(lambda value: value == "auto", 'or "auto"')
_EVERY_4_STEPS = TrainFreq(4, TrainFrequencyUnit.STEP)


@dataclass(frozen=True)
class Settings:
    """A model's settings, checked and converted when it is made. ``DoubleDuelingDQN`` explains each."""

    learning_rate: Annotated[float | Schedule, _RATE] = 1e-4
    buffer_size: Annotated[int, count(1, 10**9)] = 1_000_000
    learning_starts: Annotated[float, real(0)] = 100
    batch_size: Annotated[int, count(1, 10**6)] = 32
    tau: Annotated[float, FRACTION] = 1.0
    gamma: Annotated[float, FRACTION] = 0.99
    train_freq: Annotated[TrainFreq, _TRAIN_FREQ] = _EVERY_4_STEPS
    gradient_steps: Annotated[int, count(-1)] = 1
    optimize_memory_usage: Annotated[bool, SWITCH] = False
    n_steps: Annotated[int, count(1, 10**4)] = 1
    target_update_interval: Annotated[float, real(0)] = 10_000
    exploration_fraction: Annotated[float, real(0)] = 0.1
    exploration_initial_eps: Annotated[float, FRACTION] = 1.0
    exploration_final_eps: Annotated[float, FRACTION] = 0.05
    max_grad_norm: Annotated[float | None, _CLIP] = 10
    double: Annotated[bool, SWITCH] = True
    dueling: Annotated[bool, SWITCH] = True
    loss: Annotated[str, _LOSS] = "huber"
    exploration_schedule: Annotated[Schedule | ExponentialSchedule | None, _EPSILON] = None
    prioritized_replay: Annotated[bool, SWITCH] = False
    priority_alpha: Annotated[float, real(0, 4)] = 0.6
    priority_beta: Annotated[float | Schedule | None, _BETA] = None
    action_masking: Annotated[bool, SWITCH] = False
    noisy: Annotated[bool, SWITCH] = False
    normalize_observations: Annotated[bool, SWITCH] = False
    normalize_rewards: Annotated[bool, SWITCH] = False
    layer_norm: Annotated[bool, SWITCH] = False
    cut_returns: Annotated[bool, SWITCH] = False
    exploration_repeat: Annotated[int, count(1, 10**6)] = 1
    compile: Annotated[bool | str, _COMPILE] = "auto"
    mixed_precision: Annotated[bool, SWITCH] = False

    def __post_init__(self) -> None:
        vars(self).update({name: rule.check(name, getattr(self, name)) for name, rule in RULES.items()})
        if self.exploration_schedule is None or type(self.exploration_schedule) is DefaultExploration:
            fraction = max(self.exploration_fraction, 1e-12)  # SB3's schedule divides by it
            ends = self.exploration_initial_eps, self.exploration_final_eps
            vars(self)["exploration_schedule"] = DefaultExploration(*ends, fraction)

    def work(self, start: int, steps: int, n_envs: int) -> tuple[float, float]:
        """About how many updates and how many greedy choices these steps will take."""
        calls = max(start + steps - max(start, self.learning_starts), 0) / n_envs
        frequency, unit = self.train_freq
        per_rollout = frequency if unit is TrainFrequencyUnit.STEP else frequency * 100  # a guess
        return calls * (n_envs if self.gradient_steps < 0 else self.gradient_steps / per_rollout), calls

    def beta(self, remaining: float) -> float:
        """The exponent on the importance weights. By default it rises from 0.4 to 1."""
        if self.priority_beta is None:
            return 1 - 0.6 * remaining
        return self.priority_beta(remaining) if callable(self.priority_beta) else self.priority_beta


RULES: dict[str, Rule] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Settings, include_extras=True).items()
}
