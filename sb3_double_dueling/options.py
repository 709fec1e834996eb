"""Checks of a model's settings, which say what is wrong before a run wastes time on it."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_double_dueling.envs import make_env
from sb3_double_dueling.schedules import ExponentialSchedule

Rule = tuple[Callable[[Any], bool], str]


def _number(low: float, high: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Real) and low <= float(value) <= high and value != math.inf


def _count(low: int, high: float = math.inf) -> Rule:
    limits = f"from {low} to {high:,}" if high < math.inf else f"of {low} or more"
    return lambda value: isinstance(value, Integral) and _number(low, high)(value), f"a whole number {limits}"


_SWITCH: Rule = (lambda value: isinstance(value, bool | np.bool_), "True or False")
_FRACTION: Rule = (_number(0, 1), "a number from 0 to 1")

RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("double", "dueling", "noisy", "prioritized_replay", "action_masking", "mixed_precision"), _SWITCH
    ),
    **dict.fromkeys(("gamma", "tau", "exploration_initial_eps", "exploration_final_eps"), _FRACTION),
    "compile": (lambda value: _SWITCH[0](value) or value == "auto", 'True, False or "auto"'),
    "loss": (lambda value: value in ("huber", "mse"), '"huber" or "mse"'),
    "learning_rate": (
        lambda value: callable(value) or _number(0)(value),
        "a number of 0 or more, or a schedule",
    ),
    "exploration_fraction": (_number(0), "a number of 0 or more"),
    "exploration_schedule": (
        lambda value: value is None or callable(value) or isinstance(value, ExponentialSchedule),
        "None, an ExponentialSchedule, or a function of the progress remaining",
    ),
    "max_grad_norm": (
        lambda value: value in (None, math.inf) or _number(0)(value),
        "a number of 0 or more, or None",
    ),
    "priority_alpha": (_number(0, 4), "a number from 0 to 4"),
    "priority_beta": (
        lambda value: value is None or callable(value) or _number(0, 1)(value),
        "None, a number from 0 to 1, or a schedule",
    ),
    "learning_starts": (_number(0), "a number of 0 or more"),
    "target_update_interval": (_number(0), "a number of 0 or more"),
    "buffer_size": _count(1, 10**9),
    "batch_size": _count(1, 10**6),
    "n_steps": _count(1, 10**4),
    "gradient_steps": _count(-1),
}


def check_settings(model: Any) -> None:
    """Raise ``ValueError`` for the first of ``model``'s settings that breaks its rule."""
    for name, (is_valid, expected) in RULES.items():
        if not is_valid(value := getattr(model, name)):
            raise ValueError(f"{name} must be {expected}, not {value!r}.")


def env_from_id(env_id: str) -> gym.Env:
    """The env that SB3 would make, with a suggestion if the id is unknown."""
    try:
        return make_env(env_id, render_mode="rgb_array")
    except ValueError:  # not every env takes a render mode
        return make_env(env_id)
