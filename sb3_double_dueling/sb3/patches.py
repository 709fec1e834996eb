"""Every patch on an env, and the way into a worker's. No other file touches an env's insides.

A patch is an instance attribute that shadows a method. They go on when a run starts and off when it ends.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from functools import partial
from typing import Any
from unittest import mock

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_double_dueling.common.wrappers import is_time_limit, layers
from sb3_double_dueling.training.collector import RAW_FINAL_KEY
from sb3_double_dueling.training.masks import NEXT_KEY, has_mask_method
from sb3_double_dueling.training.outputs import OutputCheck, check_first_output

_OUTCOME = "_sb3_double_dueling_outcome"
_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


class Patch(partial):
    """Calls its function with the target, the method that it shadows, and its own arguments first."""

    previous: Any


def _attach(name: str, function: Callable, target: Any, *arguments: Any) -> None:
    patch = Patch(function, target, getattr(target, name), *arguments)
    patch.previous, vars(target)[name] = vars(target).get(name), patch


def _detach(name: str, function: Callable, target: Any) -> None:
    patch = vars(target).get(name)
    if isinstance(patch, Patch) and patch.func is function:
        del vars(target)[name]
        vars(target).update({} if patch.previous is None else {name: patch.previous})


@contextmanager
def patched(env: VecEnv, check: OutputCheck, masking: bool) -> Iterator[None]:
    """Within the block, ``env`` steps faster and hides nothing that the replay buffer needs."""
    base, normalizer = layers(env)[-1], unwrap_vec_normalize(env)
    with ExitStack() as undo:

        def patch(name: str, function: Callable, target: Any, *arguments: Any) -> None:
            _attach(name, function, target, *arguments)
            undo.callback(_detach, name, function, target)

        for index in range(env.num_envs if masking and has_mask_method(env) else 0):
            call_on_env(env, index, partial(_attach, "step", _step_with_masks))
            undo.callback(_detach_in_worker, env, index)
        if isinstance(base, DummyVecEnv):
            if type(base).step_wait is DummyVecEnv.step_wait and "step_wait" not in vars(base):
                patch("step_wait", _step_dummy, base)
            patch("reset", _announce_reset, base.envs[0].unwrapped, base.reset_infos)
            # Monitor unpacks what it is given, and so would fail first, with a message that names no cause.
            checked = next(layer for layer in layers(base.envs[0]) if not isinstance(layer, Monitor))
            for name in ("reset", "step"):
                patch(name, _check_once, checked, name)
        if normalizer is not None:
            patch("step_wait", _step_below_normalizer, normalizer.venv, check)
        yield


def _detach_in_worker(env: VecEnv, index: int) -> None:
    with suppress(EOFError, OSError, TypeError, ValueError):  # workers die on Ctrl-C, or are in mid-step
        call_on_env(env, index, partial(_detach, "step", _step_with_masks))


def _step_with_masks(env: gym.Env, step: Callable, action: Any) -> tuple:
    """Report the next state's masks before an automatic reset replaces them."""
    result = step(action)
    if not result[2]:  # a terminal state has no actions, and need not be able to say so
        result[4][NEXT_KEY] = np.array(env.get_wrapper_attr("action_masks")())
    return result


def _announce_reset(env: gym.Env, reset: Callable, reset_infos: list, *args: Any, **kwargs: Any) -> tuple:
    """Make a reset that bypasses the VecEnv, as an ``EvalCallback(env)``'s does, look like one of its own."""
    reset_infos[0] = dict(reset_infos[0])
    return reset(*args, **kwargs)


def _check_once(env: gym.Env, method: Callable, name: str, *args: Any, **kwargs: Any) -> tuple:
    _detach(name, _check_once, env)
    result = method(*args, **kwargs)
    check_first_output(type(env.unwrapped).__name__, name, result, env.observation_space)
    return result


def _step_below_normalizer(venv: VecEnv, step_wait: Callable, check: OutputCheck) -> VecEnvStepReturn:
    """VecNormalize overwrites terminal observations, and one NaN would stay in its statistics for good."""
    obs, rewards, _, infos = result = step_wait()
    check.rewards(rewards)
    check.observations(obs)
    for info in infos:
        if "terminal_observation" in info:
            info[RAW_FINAL_KEY] = info["terminal_observation"]
    return result


def _step_dummy(venv: Any, _: Callable, is_kept: bool = True) -> VecEnvStepReturn:
    """``DummyVecEnv.step_wait``, whose deep copies take longer than a small env's step.

    :param is_kept: Whether an info may be read after the next step.
    """
    infos, actions, rewards, dones = [], venv.actions, venv.buf_rews, venv.buf_dones
    columns = venv.buf_obs.items()
    for index, env in enumerate(venv.envs):
        obs, rewards[index], terminated, truncated, info = env.step(actions[index])
        venv.buf_infos[index] = info
        dones[index] = done = terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = obs
        infos.append(_copied(info) if is_kept or done else info.copy())
        if done:
            obs, venv.reset_infos[index] = env.reset()
        for key, column in columns:
            column[index] = obs if key is None else obs[key]
    stored = venv.buf_obs
    obs = stored[None].copy() if None in stored else {key: part.copy() for key, part in stored.items()}
    return obs, rewards.copy(), dones.copy(), infos


def _copied(value: Any) -> Any:
    """A deep copy, which is quick for what infos usually hold."""
    if type(value) is dict:
        return {key: part if type(part) in _IMMUTABLE else _copied(part) for key, part in value.items()}
    return value.copy("K") if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)


def call_on_env(venv: VecEnv, index: int, function: Callable[[gym.Env], Any]) -> Any:
    """
    Call a function on one env of a VecEnv, in the process where that env lives.

    :return: Its result; None where there is no way in (a third-party VecEnv, or an env
        with no wrapper at all in a subprocess)
    """
    venv = layers(venv)[-1]
    if isinstance(venv, DummyVecEnv):
        return function(venv.envs[index])
    visitor: Any = _Visitor(function)
    if not isinstance(venv, SubprocVecEnv) or not venv.env_is_wrapped(visitor, index)[0]:
        return None
    outcome = cloudpickle.loads(venv.get_attr(_OUTCOME, index)[0])
    venv.env_method("__delattr__", _OUTCOME, indices=index)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Visitor:
    """
    Stands in for the class in ``env_is_wrapped``, the only command of a ``SubprocVecEnv``
    worker that hands the env to an object of the caller's (through ``isinstance``).
    """

    def __init__(self, function: Callable[[gym.Env], Any]):
        self.function = function

    def __instancecheck__(self, env: gym.Env) -> bool:
        try:
            outcome = cloudpickle.dumps(self.function(env))
        except Exception as error:  # raised here, it would end the worker and the training run with it
            outcome = cloudpickle.dumps(error)
        setattr(env, _OUTCOME, outcome)
        return True


# For the prediction gap. A copy is simply dropped afterwards, and `borrowed` restores any other env.

_RUNNING_STATISTICS = {wrappers.NormalizeObservation: "obs_rms", wrappers.NormalizeReward: "return_rms"}


class OwnVecEnv(DummyVecEnv):
    """Envs that are already built, for a caller that reads each info at once."""

    def __init__(self, envs: list[gym.Env]) -> None:
        super().__init__([iter(envs).__next__] * len(envs))

    def step_wait(self) -> VecEnvStepReturn:
        return _step_dummy(self, super().step_wait, is_kept=False)


def wrapper_statistics(env: gym.Env) -> dict[str, RunningMeanStd]:
    """The statistics of an env's Gymnasium normalization wrappers, by attribute name."""
    kinds = _RUNNING_STATISTICS.items()
    return {
        name: getattr(layer, name) for layer in layers(env) for kind, name in kinds if isinstance(layer, kind)
    }


def silence(env: gym.Env, statistics: dict[str, RunningMeanStd]) -> None:
    """Stop an env's records, checks and window, and freeze its wrappers' statistics at the given ones."""
    for layer in reversed(layers(env)):
        own = vars(layer)
        if type(layer) in (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker):
            own.setdefault("step", layer.env.step)
        if isinstance(layer, Monitor | wrappers.RecordEpisodeStatistics):
            own.update({name: copy(value) for name, value in own.items() if isinstance(value, list | deque)})
            own.update(results_writer=None, allow_early_resets=True)
        if isinstance(layer, wrappers.HumanRendering):
            own.update(_render_frame=lambda: None)
        for kind, name in _RUNNING_STATISTICS.items():
            if isinstance(layer, kind):
                own.update({"_update_running_mean": False, name: statistics.get(name, own[name])})
    if env.unwrapped.render_mode == "human":
        _stop_rendering(env)


def lift_time_limits(env: gym.Env) -> list[tuple[Any, int]]:
    """Each ``TimeLimit``, with the limit that it no longer has."""
    limits = [(layer, layer._max_episode_steps) for layer in layers(env) if is_time_limit(layer)]
    for layer, _ in limits:
        layer._max_episode_steps = math.inf
    return limits


def intercept(env: gym.Env, **functions: Callable) -> None:
    """Call each function with the method of its name first. A wrapper would hide the env's attributes."""
    vars(env).update({name: partial(function, getattr(env, name)) for name, function in functions.items()})


def end_game(env: gym.Env) -> None:
    """Make the next reset start a game, and not go on with the next life."""
    for layer in layers(env):
        if isinstance(layer, EpisodicLifeEnv):
            layer.was_real_done = True


def _stop_rendering(env: gym.Env) -> None:
    vars(env.unwrapped)["render_mode"] = None


def close_quietly(env: gym.Env | VecEnv) -> None:
    """Close an env but not the window, which an env in "human" mode may share with the training env."""
    if isinstance(env, VecEnv):
        for index in range(env.num_envs):
            call_on_env(env, index, _stop_rendering)
    else:
        _stop_rendering(env)
    env.close()


@contextmanager
def borrowed(env: gym.Env) -> Iterator[gym.Env]:
    """Let a probe assign to the attributes of an env that cannot be copied, and put them back afterwards."""
    saved: list[tuple[Any, dict[str, Any]]] = [(vars(layer), dict(vars(layer))) for layer in layers(env)]
    try:
        yield env
    finally:
        for own, before in saved:
            # The env itself has moved on, and so has whatever it is connected to.
            for name in ("step", "reset", "render_mode", "_np_random") if own is saved[-1][0] else list(own):
                own.pop(name, None)
                own.update({name: before[name]} if name in before else {})


def _divert(probe: Callable[[gym.Env], Any], env: gym.Env) -> bool:
    undo = ExitStack()
    wrapper = probe(undo.enter_context(borrowed(env)))
    vars(env).update(step=wrapper.step, reset=wrapper.reset, rest=wrapper.rest, give_back=undo.close)
    return True


@contextmanager
def wrapped_in_workers(venv: SubprocVecEnv, probe: Callable[[gym.Env], Any]) -> Iterator[VecEnv]:
    """Send ``step``, ``reset`` and ``rest`` through a probe, since a worker's env cannot be replaced."""
    with ExitStack() as undo:
        for index in range(venv.num_envs):
            if call_on_env(venv, index, partial(_divert, probe)):
                undo.callback(venv.env_method, "give_back", indices=index)
        yield venv


def no_monitor_files() -> AbstractContextManager[object]:
    """Keep a new ``Monitor`` from emptying a file that the training env's is writing."""
    return mock.patch("stable_baselines3.common.monitor.ResultsWriter", lambda *args, **kwargs: None)
