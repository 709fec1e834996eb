"""Independent copies of an env as it is now, wrappers and settings included."""

import io
import pickle
import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.sb3.patches import Patch, call_on_env

WHAT_TO_PASS = "Pass an evaluation env, or a function that builds one, with the training env's wrappers."
RENDERERS = (wrappers.HumanRendering, wrappers.RecordVideo, wrappers.RenderCollection)
_GENERATORS: dict[type, Callable[[int], object]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


class Snapshot:
    """A pickle that leaves out the parts which a copy must not share or repeat.

    :param base: An env to leave out too. :meth:`load` puts another in its place.
    """

    def __init__(self, value: object, base: gym.Env | None = None) -> None:
        makers: list[Callable[[], object] | None] = []
        places: dict[int, int] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if isinstance(part, type):  # loading it by value would redefine the class that training uses
                    maker: Callable[[], object] | None = lambda: part  # noqa: E731
                elif type(part) in _GENERATORS:  # streams must differ even if reset() ignores its seed
                    maker = partial(_fresh_generator, type(part))
                elif isinstance(part, ResultsWriter):
                    maker = type(None)
                elif base is not None and part is base:
                    maker = None
                else:
                    return None
                if places.setdefault(id(part), len(makers)) == len(makers):
                    makers.append(maker)
                return places[id(part)]

            def reducer_override(self, part: Any) -> Any:
                if isinstance(part, Patch):  # training's, in place of this method
                    return _same, (part.args[1],)
                return (_same, (part.env,)) if isinstance(part, RENDERERS) else super().reducer_override(part)

        Pickler(file := io.BytesIO()).dump(value)
        self.data, self._makers = file.getvalue(), makers

    def load(self, base: gym.Env | None = None) -> Any:
        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(cache(lambda place: (self._makers[place] or (lambda: base))()))

        return Unpickler(io.BytesIO(self.data)).load()


def _same(value: object) -> object:
    return value


def _fresh_generator(kind: type) -> object:
    return _GENERATORS[kind](np.random.randint(2**31 - 1))


def _plain_attributes(base: gym.Env) -> dict[str, bytes]:
    found = {}
    for name, value in vars(base).items():
        with suppress(Exception):  # a window, a connection or a physics engine
            found[name] = Snapshot(value, base).data
    return found


def _snapshot(env: gym.Env, may_rebuild: bool) -> tuple[Snapshot, Callable[[], gym.Env] | None]:
    """The whole env; or else its wrappers and plain attributes, and how to construct the rest."""
    base: Any = env.unwrapped
    try:
        if isinstance(base, gym.utils.EzPickle):
            raise ValueError("it pickles only its constructor's arguments")
        return Snapshot((env, {})), None
    except Exception:
        if may_rebuild and (spec := base.spec) is not None:
            quiet = {"render_mode": None} if spec.kwargs.get("render_mode") == "human" else {}
            construct: Any = partial(gym.make, replace(spec, kwargs=spec.kwargs | quiet))
        elif may_rebuild and base.render_mode != "human" and isinstance(base, gym.utils.EzPickle):
            construct = partial(deepcopy, base)
        else:
            raise
    return Snapshot((env, {name: vars(base)[name] for name in _plain_attributes(base)}), base), construct


class Copier(ExitStack):
    """Copies the envs of a VecEnv, in whichever process they live, without touching them.

    :param may_rebuild: Whether an env that cannot be pickled may be constructed anew. That is done once,
        and each copy then takes over its plain attributes.
    """

    def __init__(self, venv: VecEnv, may_rebuild: bool) -> None:
        super().__init__()
        self._venv, self._snapshot = venv, partial(_snapshot, may_rebuild=may_rebuild)
        self._bases: list[gym.Env] = []
        self._handles: set[str] = set()
        self._last: dict[int, tuple[Snapshot, Callable[[], gym.Env] | None]] = {}

    def copies(self, indices: list[int], cleanup: ExitStack) -> list[gym.Env]:
        """A copy of the env at each index. They serve until the next call."""
        try:
            found = {index: call_on_env(self._venv, index, self._snapshot) for index in set(indices)}
            if None in found.values():
                raise ValueError(f"its {type(self._venv).__name__} does not give its envs out")
            envs = [self._load(place, *found[index]) for place, index in enumerate(indices)]
            self._last |= found
        except Exception as error:
            if not self._last.keys() >= set(indices):
                raise ValueError(f"The env cannot be copied ({error}). {WHAT_TO_PASS}") from error
            # It has opened a window or a file since then, which is no reason to end a run.
            warnings.warn(
                f"The env can no longer be copied ({error}): the gap is of an older copy.", stacklevel=2
            )
            envs = [self._load(place, *self._last[index]) for place, index in enumerate(indices)]
        for base in (env.unwrapped for env in envs):
            # Any other copy has acquired nothing, and would close what belongs to the original.
            if hasattr(base, "__setstate__") and not self._bases:
                cleanup.callback(close, base)
        return envs

    def _load(self, place: int, snapshot: Snapshot, construct: Callable[[], gym.Env] | None) -> gym.Env:
        if construct is None:
            return snapshot.load()[0]
        while len(self._bases) <= max(place, 1):
            self._bases.append(construct().unwrapped)
            self.callback(close, self._bases[-1])
            # What differs between two new envs, such as a client's id, is their own. A float is no handle.
            if len(self._bases) == 2:
                first, second = map(_plain_attributes, self._bases)
                data = {name for name, x in vars(self._bases[0]).items() if isinstance(x, float | np.ndarray)}
                self._handles = {name for name in first if first[name] != second.get(name)} - data
        env, attributes = snapshot.load(self._bases[place])
        own = vars(self._bases[place])
        for name in own.keys() & {"step", "reset"}:  # the last probe's
            del own[name]
        for name in attributes.keys() - self._handles:
            old, new = own.get(name), attributes[name]
            if (
                isinstance(old, np.ndarray)
                and old.flags.writeable
                and old.shape == getattr(new, "shape", None)
            ):
                old[...] = new  # a simulator may hold its address
            else:
                own[name] = new
        return env


def _stop_rendering(env: gym.Env) -> None:
    vars(env.unwrapped)["render_mode"] = None


def close(env: gym.Env | VecEnv) -> None:
    """Close an env but not the window, which an env in "human" mode may share with the training env."""
    if isinstance(env, VecEnv):
        for index in range(env.num_envs):
            call_on_env(env, index, _stop_rendering)
    else:
        _stop_rendering(env)
    env.close()
