"""Reaching the objects inside a VecEnv, in whichever process they live."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_double_dueling.common.wrappers import layers

_OUTCOME = "_sb3_double_dueling_outcome"


@contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Set instance attributes, which may shadow methods, until the block ends."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class Hook:
    """Stands in for one of an env's methods, as an instance attribute. A copy of the env gets its own."""

    method: ClassVar[str]

    def __init__(self, env: gym.Env) -> None:
        self.env = env

    @classmethod
    def attach(cls, env: gym.Env) -> None:
        vars(env).setdefault(cls.method, cls(env))

    @classmethod
    def detach(cls, env: gym.Env) -> None:
        if isinstance(vars(env).get(cls.method), cls):
            delattr(env, cls.method)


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
