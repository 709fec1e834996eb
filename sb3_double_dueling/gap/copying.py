"""Independent copies of the training env, wrappers and settings included."""

import io
import pickle
import random
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_double_dueling.sb3.patches import call_on_env

WHAT_TO_PASS = "Pass an evaluation env, or a function that builds one, with the training env's wrappers."
RENDERERS = (wrappers.HumanRendering, wrappers.RecordVideo, wrappers.RenderCollection)
_GENERATORS: dict[type, Callable[[int], Any]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


def _same(value: Any) -> Any:
    return value


def _fresh_generator(kind: type) -> Any:
    return _GENERATORS[kind](np.random.randint(2**31 - 1))


def _make_base(spec: EnvSpec) -> gym.Env:
    if spec.kwargs.get("render_mode") == "human":
        spec = replace(spec, kwargs={**spec.kwargs, "render_mode": None})
    return gym.make(spec).unwrapped


class _Pickler(cloudpickle.Pickler):
    """Leaves out the parts that a copy must not share or repeat, and lists how to make each anew."""

    def __init__(self, file: io.BytesIO, rebuilt: gym.Env | None):
        super().__init__(file)
        self.rebuilt = rebuilt
        self.makers: dict[int, Callable[[], Any]] = {}

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, type):  # loading a class by value would redefine the one that training uses
            maker = partial(_same, part)
        elif isinstance(part, ResultsWriter):
            maker = partial(_same, None)
        elif type(part) in _GENERATORS:  # streams must be independent even if reset() ignores its seed
            maker = partial(_fresh_generator, type(part))
        elif isinstance(part, gym.Env) and part is self.rebuilt and part.spec is not None:
            maker = partial(_make_base, part.spec)
        else:
            return None
        self.makers[id(part)] = maker
        return id(part)

    def reducer_override(self, part: Any) -> Any:
        return (_same, (part.env,)) if isinstance(part, RENDERERS) else super().reducer_override(part)


def _load(data: bytes, makers: dict[int, Callable[[], Any]]) -> gym.Env:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(cache(lambda key: makers[key]()))

    return Unpickler(io.BytesIO(data)).load()


def _dump(env: gym.Env, rebuilt: gym.Env | None) -> Callable[[], gym.Env]:
    file = io.BytesIO()
    pickler = _Pickler(file, rebuilt)
    pickler.dump(env)
    return partial(_load, file.getvalue(), pickler.makers)


def _snapshot(env: gym.Env) -> Callable[[], gym.Env]:
    # A copy keeps what was set after construction. The id serves where the env holds a window or a handle.
    base = env.unwrapped
    if base.render_mode == "human" and isinstance(base, gym.utils.EzPickle):  # it would reopen its window
        if base.spec is None:
            raise ValueError("it renders to a window")
        return _dump(env, rebuilt=base)
    try:
        return _dump(env, rebuilt=None)
    except Exception:
        if base.spec is None:
            raise
        return _dump(env, rebuilt=base)


def copy_envs(venv: VecEnv, n_envs: int) -> DummyVecEnv:
    """
    Copy the envs of a VecEnv in turn, without its Vec wrappers and without touching them.

    :param venv: The training env
    :param n_envs: How many copies to make
    """
    try:
        makers = [call_on_env(venv, index, _snapshot) for index in range(min(n_envs, venv.num_envs))]
        if None in makers:
            raise ValueError(f"its {type(venv.unwrapped).__name__} does not give its envs out")
        return DummyVecEnv([makers[index % len(makers)] for index in range(n_envs)])
    except Exception as error:
        raise ValueError(f"The training env cannot be copied ({error}). {WHAT_TO_PASS}") from error
