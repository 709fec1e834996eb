"""One measurement, from the user's arguments to the result."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from numbers import Real
from typing import Any

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.common.rules import FRACTION, SWITCH, Rule, count
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.gap.estimator import estimate
from sb3_double_dueling.gap.playing import play
from sb3_double_dueling.gap.result import N_STREAMS, GapResult
from sb3_double_dueling.gap.stage import EnvSource, SharedStateError, Stage
from sb3_double_dueling.gap.streams import TOLERANCE, Stream, horizon_for

_RULES = {
    "seed": count(0),
    "n_streams": count(2, 10_000),
    "n_states": count(1),
    "max_steps": count(1),
    "tolerance": Rule(lambda value: isinstance(value, Real) and 0 < float(value) < 1, "above 0 and below 1"),
    "epsilon": FRACTION,
    "check_wrappers": SWITCH,
}


def measure_prediction_gap(
    model: DQN | QRDQN | Agent,
    env: EnvSource = None,
    seed: int = 0,
    *,
    n_streams: int = N_STREAMS,
    n_states: int = 200,
    max_steps: int = 100_000,
    tolerance: float = TOLERANCE,
    epsilon: float = 0.0,
    check_wrappers: bool = True,
) -> GapResult:
    """Measure how much Q overestimates: max_a Q(s, a) minus the discounted return earned from s.

    The mean is over the states that the greedy policy visits. The model and the global random state are not
    changed.

    :param model: A DQN or QRDQN, stock or from this package, or an Agent
    :param env: An env id, a function that builds an env, an env or a VecEnv; by default a copy of the
        training env. An env that cannot be copied is used directly, and needs a ``reset()`` afterwards.
    :param seed: The same seed gives the same result
    :param n_streams: The number of streams, rounded up to a multiple of a VecEnv's size. A stream is one
        evaluation env that plays episode after episode
    :param n_states: How many states of each stream are scored, from its start
    :param max_steps: The maximum number of env steps, over all streams
    :param tolerance: A return counts as complete once later rewards are discounted by this factor
    :param epsilon: The probability of a random legal action; the returns are then those of that policy
    :param check_wrappers: Whether to refuse an env whose wrappers differ from the training env's
    :return: The gap, its confidence interval, and any caveats
    """
    settings = complete_settings(**{name: value for name, value in locals().items() if name in _RULES})
    with open_stage(model, env, settings) as stage:
        return measure(stage, settings)


def complete_settings(**given: Any) -> dict[str, Any]:
    """Settings of ``measure_prediction_gap`` with its defaults, checked long before the first measurement."""
    check_names(given, _RULES, "setting of the gap")
    defaults = inspect.signature(measure_prediction_gap).parameters
    settings = {
        name: rule.check(name, given.get(name, defaults[name].default)) for name, rule in _RULES.items()
    }
    count(2 * settings["n_streams"]).check("max_steps", settings["max_steps"])
    return settings


def open_stage(model: object, env: EnvSource, settings: dict[str, Any], rehearse: bool = False) -> Stage:
    """The envs to measure on. A rehearsal of two steps shows now what would fail in the middle of a run."""
    if not isinstance(model, DQN | QRDQN | Agent):
        raise ValueError(
            f"Measuring needs a DQN or QRDQN model, or an Agent, not a {type(model).__name__}. "
            "Open a model's file with load_model()."
        )
    with private_rngs(0, model.device), ExitStack() as on_error:
        stage = on_error.enter_context(Stage(model, env, settings["n_streams"], settings["check_wrappers"]))
        if rehearse:
            brief = {"max_steps": min(settings["max_steps"], 2 * stage.n_streams)}
            stage.trial_steps += measure(stage, settings | brief).steps
        on_error.pop_all()
    return stage


def stage_for_run(model: object, make_env: Callable[..., VecEnv], settings: dict[str, Any]) -> Stage:
    """The best that can be played during a run: copies of its env, new envs, or envs in other processes.

    :param make_env: Takes how many envs to make, and options of ``make_vec_env``
    """
    with suppress(Exception):  # a copy can fail in many ways
        return open_stage(model, None, settings, rehearse=True)
    new = None
    with suppress(Exception), private_rngs(0, CPU):  # some simulators allow one instance in a process
        new = make_env(settings["n_streams"])
    if new is not None:
        with suppress(SharedStateError):
            return open_stage(model, lambda: new, settings, rehearse=True)
    # Joblib's way to start a process does not run the user's script again.
    import_module("joblib.externals.loky")
    workers = partial(make_env, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "loky"})
    return open_stage(model, workers, settings, rehearse=True)


def hashed_seed(seed: int) -> int:
    """A seed to count on from, so that the streams of neighbouring seeds do not overlap."""
    return int(np.random.default_rng(seed).integers(2**30))


def measure(stage: Stage, settings: dict[str, Any]) -> GapResult:
    """Measure the stage's model as it is now."""
    seed = hashed_seed(settings["seed"])
    with private_rngs(seed, stage.model.device), stage.prepared() as (agent, venv, _):
        n_streams = stage.n_streams
        budget = count(2 * n_streams).check("max_steps", settings["max_steps"]) // n_streams
        # A tight budget goes half to scored states and half to learning their returns.
        n_states = min(settings["n_states"], budget // 2)
        horizon = horizon_for(agent.gamma, settings["tolerance"])
        streams = [Stream(n_states, horizon, budget) for _ in range(n_streams)]
        for first in range(0, n_streams, venv.num_envs):
            group = streams[first : first + venv.num_envs]
            play(agent, venv, group, seed + first, settings["epsilon"])
    return conclude(stage, streams)


def conclude(stage: Stage, streams: list[Stream]) -> GapResult:
    """The gap of streams that were played on this stage."""
    scale, notes = 1.0, []
    if (normalizer := stage.preprocessing().normalizer()) is not None and normalizer.norm_reward:
        scale = float(1 / np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
        notes = [f"Q and the returns are in VecNormalize's units: rewards times {scale:.3g}."]
    elif normalizer is not None and getattr(stage.model, "learns_scaled_rewards", None) is None:
        is_known = isinstance(stage.model, Agent) or (stage.training_env and normalizer.training)
        notes = [] if is_known else ["VecNormalize has norm_reward=False. If training had it on, turn it on."]
    return estimate(streams, stage.model.gamma, scale, notes)
