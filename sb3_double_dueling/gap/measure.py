"""One measurement, from the user's arguments to the result."""

import inspect
import math
from numbers import Integral
from typing import Any

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_double_dueling.common.rng import private_rngs
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.gap.environment import EnvSource, opened, prepared
from sb3_double_dueling.gap.estimator import estimate
from sb3_double_dueling.gap.result import GapResult
from sb3_double_dueling.gap.streams import Stream, evaluating, horizon_for, play

MAX_STREAMS = 10_000


def measure_prediction_gap(
    model: DQN | QRDQN,
    env: EnvSource = None,
    seed: int = 0,
    *,
    n_streams: int = 10,
    n_states: int = 200,
    max_steps: int = 100_000,
    tolerance: float = 1e-3,
    epsilon: float = 0.0,
    check_wrappers: bool = True,
) -> GapResult:
    """
    Measure max_a Q(s, a) minus the discounted return that the greedy policy then earns,
    over the states that it visits. The model and the global generators are left as they were.

    :param model: A DQN or QRDQN, stock or from this package
    :param env: An id, a factory, an env or a VecEnv; by default a copy of the training env.
        An env or a VecEnv comes back with its settings and records, and needs a ``reset()``.
    :param seed: The same seed gives the same result
    :param n_streams: Independent streams of play, rounded up to a multiple of a VecEnv's size
    :param n_states: How many states of each stream are scored, from its start
    :param max_steps: The most env steps to spend, over all streams
    :param tolerance: Play goes on until later rewards are discounted to this share of themselves
    :param epsilon: Chance of a random legal action; the returns are then those of that policy
    :param check_wrappers: Whether to refuse an env whose wrappers differ from the training env's
    :return: The gap, its interval, and what limits the reading
    """
    check_model(model)
    check_settings(seed, n_streams, n_states, max_steps, tolerance, epsilon)
    # Hashed, so that the streams of neighbouring seeds do not overlap.
    first_seed = int(np.random.default_rng(seed).integers(2**30))
    with (
        private_rngs(first_seed, model.device),
        opened(model, env, n_streams) as source,
        prepared(model, source, check_wrappers) as venv,
        evaluating(model.policy),
    ):
        n_streams = math.ceil(n_streams / venv.num_envs) * venv.num_envs
        budget = steps_per_stream(max_steps, n_streams)
        # A tight budget goes half to scored states and half to learning their returns.
        n_states = min(n_states, budget // 2)
        streams = [Stream(n_states, horizon_for(model.gamma, tolerance)) for _ in range(n_streams)]
        for first in range(0, n_streams, venv.num_envs):
            play(model, venv, streams[first : first + venv.num_envs], first_seed + first, epsilon, budget)
        return estimate(streams, model.gamma, *_reward_scale(model, venv))


def check_model(model: object) -> None:
    """Refuse a model that has no Q-values."""
    if not isinstance(model, DQN | QRDQN):
        raise ValueError(f"The prediction gap needs a DQN or QRDQN model, not a {type(model).__name__}.")


def complete_settings(**given: Any) -> dict[str, Any]:
    """Settings of ``measure_prediction_gap`` with its defaults, checked long before the first measurement."""
    _model, _env, *parameters = inspect.signature(measure_prediction_gap).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    check_names(given, defaults, "setting of the gap")
    settings = defaults | given
    check_settings(**{name: value for name, value in settings.items() if name != "check_wrappers"})
    return settings


def check_settings(
    seed: int, n_streams: int, n_states: int, max_steps: int, tolerance: float, epsilon: float
) -> None:
    """Refuse settings of ``measure_prediction_gap`` that are out of range."""
    for name, value, least in [
        ("seed", seed, 0),
        ("n_streams", n_streams, 2),
        ("n_states", n_states, 1),
        ("max_steps", max_steps, 1),
    ]:
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    if n_streams > MAX_STREAMS:
        raise ValueError(f"n_streams must be at most {MAX_STREAMS:,}, not {n_streams:,}.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be above 0 and below 1, not {tolerance!r}.")
    if not 0 <= epsilon <= 1:
        raise ValueError(f"epsilon must be from 0 to 1, not {epsilon!r}.")
    steps_per_stream(max_steps, n_streams)


def steps_per_stream(max_steps: int, n_streams: int) -> int:
    """Each stream's share of the step budget."""
    if max_steps < 2 * n_streams:
        raise ValueError(
            f"max_steps must be at least {2 * n_streams} for {n_streams} streams, not {max_steps}."
        )
    return max_steps // n_streams


def _reward_scale(model: DQN | QRDQN, venv: VecEnv) -> tuple[float, list[str]]:
    normalizer = unwrap_vec_normalize(venv)
    if normalizer is None:
        return 1.0, []
    if normalizer.norm_reward:
        scale = float(1 / np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
        return scale, [f"Q and the returns are in VecNormalize's units: rewards times {scale:.3g}."]
    source = model.get_vec_normalize_env()
    if getattr(model, "learns_scaled_rewards", None) is not None or (source is not None and source.training):
        return 1.0, []
    return 1.0, ["VecNormalize has norm_reward=False. If training had it on, turn it on here too."]
