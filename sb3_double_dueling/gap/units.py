"""Keeps the observations, rewards and episode ends of an evaluation env those that Q is trained on."""

import inspect
from copy import copy
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_double_dueling.common.wrappers import is_time_limit, layers
from sb3_double_dueling.gap.copying import RENDERERS, WHAT_TO_PASS
from sb3_double_dueling.sb3.patches import call_on_env

_NEUTRAL = (
    Monitor,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    *RENDERERS,
)
_NEUTRAL_VEC = (vec_env.VecCheckNan, vec_env.VecMonitor, vec_env.VecVideoRecorder)
_STOCK_VEC = (vec_env.VecExtractDictObs, vec_env.VecFrameStack, VecNormalize, vec_env.VecTransposeImage)


def _describe(value: Any) -> Any:
    """What can be compared of a wrapper's argument: a plain value, or a function's numbers and names."""
    if inspect.isfunction(value):
        code = value.__code__
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [*code.co_consts, *captured, *(value.__defaults__ or ())]
        return [constant for constant in constants if isinstance(constant, int | float)], code.co_names
    return value if isinstance(value, int | float | str) else None


def _active_wrappers(env: gym.Env) -> list[tuple[str, dict[str, Any]]]:
    """The name and the arguments of each wrapper that could change what a step returns."""
    found = []
    for layer in layers(env)[:-1]:
        if isinstance(layer, _NEUTRAL) or is_time_limit(layer) or type(layer).step is gym.Wrapper.step:
            continue
        stored = {name.lstrip("_"): value for name, value in vars(layer).items()}
        stored.update(stored.get("saved_kwargs", {}))
        names = [name for name in inspect.signature(type(layer).__init__).parameters if name in stored]
        arguments = {name: _describe(stored[name]) for name in names if name not in ("env", "rank", "seed")}
        found.append((type(layer).__name__, arguments))
    return found


def check_same_wrappers(venv: VecEnv, training_env: VecEnv) -> None:
    """Refuse an env whose Gymnasium wrappers differ from the training env's in a way that could matter."""
    ours, theirs = (call_on_env(env, 0, _active_wrappers) or [] for env in (venv, training_env))
    if ours == theirs:
        return
    our_names, their_names = ([name for name, _ in found] for found in (ours, theirs))
    if our_names == their_names:
        name = next(mine[0] for mine, other in zip(ours, theirs, strict=True) if mine != other)
        cause = f"The evaluation env's {name} has other arguments than the training env's"
    else:
        cause = f"The evaluation env has the wrappers {our_names} and the training env {their_names}"
    raise ValueError(
        f"{cause}, so its returns may not be in the units that Q is trained in. Wrap both alike, or pass no "
        "env to measure on a copy of the training env. If the difference is harmless, pass "
        "check_wrappers=False."
    )


def _vec_wrappers(venv: VecEnv) -> list[VecEnvWrapper]:
    return [layer for layer in reversed(layers(venv)[:-1]) if type(layer) not in _NEUTRAL_VEC]


def choose_vec_wrappers(venv: VecEnv, training_env: VecEnv | None) -> list[VecEnvWrapper]:
    """
    The Vec wrappers to measure under, innermost first: the training env's stock ones, with their
    statistics, and the evaluation env's instances of any others.
    """
    own = _vec_wrappers(venv)
    if training_env is None:
        if any(isinstance(layer, VecNormalize) and _has_no_statistics(layer) for layer in own):
            raise ValueError(
                "The evaluation env's VecNormalize has no statistics, and the model has no training env "
                "to take them from. Load those of training with VecNormalize.load(path, venv)."
            )
        return own
    chosen = []
    for layer in _vec_wrappers(training_env):
        twin = next((other for other in own if type(other) is type(layer)), None)
        if twin is not None:
            own.remove(twin)
        if type(layer) in _STOCK_VEC or (isinstance(layer, VecNormalize) and twin is not None):
            chosen.append(layer)
        elif twin is not None:
            chosen.append(twin)
        else:
            raise ValueError(f"The training env's {type(layer).__name__} cannot be rebuilt. {WHAT_TO_PASS}")
    if own:
        raise ValueError(
            f"The evaluation env has a {type(own[0]).__name__} and the training env has none, so its "
            "returns may not be in the units that Q is trained in. Wrap both alike."
        )
    return chosen


def _has_no_statistics(normalizer: VecNormalize) -> bool:
    # A RunningMeanStd starts with a count just above zero.
    observed = vars(normalizer).get("obs_rms", {})
    statistics = [normalizer.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed])]
    return all(running.count < 1 for running in statistics)


def rewrap(venv: VecEnv, templates: list[VecEnvWrapper]) -> VecEnv:
    """Wrap a VecEnv in new wrappers like the given ones, which stay untouched. Statistics are frozen."""
    for template in templates:
        if isinstance(template, VecNormalize):
            inner, venv = venv, copy(template)  # shares the statistics, and has no env yet
            venv.set_venv(inner)
            venv.training = False
        elif type(template) is vec_env.VecFrameStack:
            stack = template.stacked_obs
            if isinstance(stack.observation_space, gym.spaces.Dict):
                order: Any = {key: _order(part) for key, part in stack.sub_stacked_observations.items()}
            else:
                order = _order(stack)
            venv = vec_env.VecFrameStack(venv, stack.n_stack, order)
        else:
            inner, venv = venv, object.__new__(type(template))
            vars(venv).update(vars(template), venv=inner, num_envs=inner.num_envs)
    return venv


def _order(stack: vec_env.StackedObservations) -> str:
    return "first" if stack.channels_first else "last"
