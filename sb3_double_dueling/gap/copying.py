"""Independent copies of an env as it is now, wrappers and settings included."""

import io
import pickle
import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.sb3.patches import Patch, call_on_env, close_quietly

WHAT_TO_PASS = "Pass an evaluation env, or a function that builds one, with the training env's wrappers."
RENDERERS = (wrappers.HumanRendering, wrappers.RecordVideo, wrappers.RenderCollection)
_GENERATORS: dict[type, Callable[[int], object]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


class _Pickler(cloudpickle.Pickler):
    """Leaves out the parts that a copy must not share or repeat. Those that it may share go in ``kept``."""

    def __init__(self, file: io.BytesIO, base: gym.Env | None) -> None:
        super().__init__(file)
        self.base = base
        self.kept: dict[int | str, object] = {}

    def reducer_override(self, part: Any) -> Any:
        if part is self.base:
            return _kept, ("base",)
        # Loading a class by value would redefine the one that training uses.
        if isinstance(part, type | BaseAlgorithm):
            self.kept[id(part)] = part if isinstance(part, type) else _stand_in(part)
            return _kept, (id(part),)
        if type(part) in _GENERATORS:  # streams must differ even if reset() ignores its seed
            return _fresh_generator, (type(part),)
        if isinstance(part, Patch):  # training's, in place of this method
            return _same, (part.args[1],)
        if isinstance(part, (*RENDERERS, ResultsWriter)):
            return _same, (getattr(part, "env", None),)
        return super().reducer_override(part)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, kept: dict[int | str, object]) -> None:
        super().__init__(io.BytesIO(data))
        self.kept = kept

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.kept.get if found is _kept else found


def _kept(key: int | str) -> None:
    """Marks the place of a part that was left out."""


def _same(value: object) -> object:
    return value


def _fresh_generator(kind: type) -> object:
    return _GENERATORS[kind](np.random.randint(2**31 - 1))


def _stand_in(model: BaseAlgorithm) -> BaseAlgorithm:
    """An opponent for self-play: the model's own networks, and other random actions than training's."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), action_space=deepcopy(model.action_space))
    twin.action_space.seed(np.random.randint(2**31 - 1))
    return twin


def _pickled(value: object, base: gym.Env | None = None) -> tuple[bytes, dict[int | str, object]]:
    pickler = _Pickler(file := io.BytesIO(), base)
    pickler.dump(value)
    return file.getvalue(), pickler.kept


def _plain_attributes(base: gym.Env) -> dict[str, bytes]:
    found = {}
    for name, value in vars(base).items():
        with suppress(Exception):  # a window, a connection or a physics engine
            found[name] = _pickled(value, base)[0]
    return found


class Blueprint:
    """A pickle of a whole env; or else of its wrappers and plain attributes, and how to construct the rest.

    :param may_rebuild: Whether the rest may be constructed anew.
    :param has_spare: Whether the caller can otherwise take it from an older copy.
    """

    def __init__(self, env: gym.Env, may_rebuild: bool, has_spare: bool) -> None:
        self.construct: Callable[[], gym.Env] | None = None
        self.is_whole = True
        base: Any = env.unwrapped
        try:
            if isinstance(base, gym.utils.EzPickle):
                raise ValueError("it pickles only its constructor's arguments")
            self._data, self._kept = _pickled((env, {}))
        except Exception:
            if may_rebuild and (spec := base.spec) is not None:
                quiet = {"render_mode": None} if spec.kwargs.get("render_mode") == "human" else {}
                self.construct = partial(gym.make, replace(spec, kwargs=spec.kwargs | quiet))
            elif may_rebuild and base.render_mode != "human" and isinstance(base, gym.utils.EzPickle):
                self.construct = partial(deepcopy, env.unwrapped)
            elif not has_spare:
                raise
            self.is_whole = False
            attributes = {name: vars(base)[name] for name in _plain_attributes(base)}
            self._data, self._kept = _pickled((env, attributes), base)

    def load(self, base: gym.Env | None = None) -> tuple[gym.Env, dict[str, Any]]:
        """A copy, around ``base`` if that had to be constructed, and the attributes to give to ``base``."""
        return _Unpickler(self._data, self._kept | {"base": base}).load()

    def new_env(self) -> gym.Env:
        return self.construct() if self.construct else self.load()[0]


class Copier(ExitStack):
    """Copies the envs of a VecEnv, in whichever process they live, without touching them.

    :param may_rebuild: Whether an env that cannot be pickled may be constructed anew. That is done once,
        and each copy then takes over its plain attributes.
    """

    def __init__(self, venv: VecEnv, may_rebuild: bool) -> None:
        super().__init__()
        self._venv, self._may_rebuild = venv, may_rebuild
        self._bases: list[gym.Env] = []
        self._handles: set[str] = set()
        self._last: dict[int, Blueprint] = {}

    def copies(self, indices: list[int], cleanup: ExitStack) -> list[gym.Env]:
        """A copy of the env at each index. They serve until the next call."""
        try:
            found = {index: self._draw(index) for index in set(indices)}
            envs = [self._build(place, found[index]) for place, index in enumerate(indices)]
            self._last |= found
        except Exception as error:
            if not self._last.keys() >= set(indices):
                raise ValueError(f"The env cannot be copied ({error}). {WHAT_TO_PASS}") from error
            # A wrapper has opened a file since then, which is no reason to end a run.
            warnings.warn(
                f"The env can no longer be copied ({error}): the gap is of an older copy.", stacklevel=2
            )
            envs = [self._build(place, self._last[index]) for place, index in enumerate(indices)]
        for base in (env.unwrapped for env in envs):
            # Any other copy has acquired nothing, and would close what belongs to the original.
            if hasattr(base, "__setstate__") and not self._bases:
                cleanup.callback(close_quietly, base)
        return envs

    def _draw(self, index: int) -> Blueprint:
        older = self._last.get(index)
        draw = partial(Blueprint, may_rebuild=self._may_rebuild, has_spare=older is not None)
        if (blueprint := call_on_env(self._venv, index, draw)) is None:
            raise ValueError(f"its {type(self._venv).__name__} gives no access to its envs")
        if older and not (blueprint.is_whole or blueprint.construct):  # the env has since opened a file
            blueprint.construct = older.construct or older.new_env
        return blueprint

    def _build(self, place: int, blueprint: Blueprint) -> gym.Env:
        if blueprint.is_whole:
            return blueprint.load()[0]
        while len(self._bases) <= max(place, 1):
            self._bases.append(blueprint.new_env().unwrapped)
            self.callback(close_quietly, self._bases[-1])
            if len(self._bases) == 2:
                self._handles = _handles(*self._bases)
        env, attributes = blueprint.load(self._bases[place])
        own = vars(self._bases[place])
        for name in own.keys() & {"step", "reset"}:  # the last probe's
            del own[name]
        for name in attributes.keys() - self._handles:
            old, new = own.get(name), attributes[name]
            is_writable = isinstance(old, np.ndarray) and old.flags.writeable
            if is_writable and own[name].shape == getattr(new, "shape", None):
                own[name][...] = new  # a simulator may hold its address
            else:
                own[name] = new
        return env


def _handles(first: gym.Env, second: gym.Env) -> set[str]:
    """What differs between two new envs, such as a client's id, is their own. A float is no handle."""
    ours, theirs = _plain_attributes(first), _plain_attributes(second)
    different = {name for name in ours if ours[name] != theirs.get(name)}
    return {name for name in different if not isinstance(vars(first)[name], float | np.ndarray)}
