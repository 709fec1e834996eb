"""Capturing the state of a training env, and putting it into another built the same way."""

import io
import pickle
import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, repeat, zip_longest
from types import FunctionType
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, unwrap_vec_normalize

from sb3_double_dueling.common.merging import History, Marks, compare, mark, merge
from sb3_double_dueling.common.wrappers import is_time_limit, layers
from sb3_double_dueling.sb3.patches import Patch, call_on_env

# Gymnasium's and SB3's own bookkeeping, which belongs to the env that is there and not to the run.
_SET_UP = frozenset({"spec", "_cached_spec", "_saved_kwargs", "metadata", "render_mode", "class_attributes"})
_LOG_FILE = ("results_writer", "t_start")
_STATISTICS = ("obs_rms", "ret_rms", "return_rms")


def _is_state(layer: Any, name: str, value: Any) -> bool:
    is_code_or_window = isinstance(value, FunctionType | Patch) or type(value).__module__.startswith("pygame")
    is_log_file = isinstance(layer, Monitor | VecMonitor) and name in _LOG_FILE
    return not (name in _SET_UP or is_code_or_window or is_log_file)


def _parts(env: Any) -> tuple[list[Any], list[gym.Space], list[Any]]:
    """The layers that hold state, their spaces, and all objects that stay in place when it is restored."""
    found = layers(env)
    spaces = [space for layer in found for space in (layer.observation_space, layer.action_space)]
    # The innermost VecEnv holds only its envs, or pipes to them.
    return (found[:-1] if isinstance(env, VecEnv) else found), spaces, found + spaces


def _states(env: Any) -> list[tuple[Any, dict[str, Any]]]:
    return [
        (layer, {name: value for name, value in vars(layer).items() if _is_state(layer, name, value)})
        for layer in _parts(env)[0]
    ]


def _pickler(env: Any) -> Callable[[Any], bytes | None]:
    """A function that pickles parts of ``env``, and gives None for one that cannot be pickled."""
    places = {id(part): place for place, part in enumerate(_parts(env)[2])}

    # Not cloudpickle: a class stored by value would be another class than the resuming script's.
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if id(value) not in places and isinstance(value, EzPickle):
                raise TypeError("it would pickle as its constructor's arguments, without its state")
            return places.get(id(value))

    def dumps(value: Any) -> bytes | None:
        try:
            Pickler(file := io.BytesIO()).dump(value)
        except Exception:  # pickling runs the env's own code
            return None
        return file.getvalue()

    return dumps


def _marks(env: Any) -> list[Marks]:
    return [mark(state, _pickler(env)) for _, state in _states(env)]


def _dump(start: list[Marks], env: Any) -> tuple[bytes | None, list[History]]:
    """The attributes of every layer, and what became of each since ``start``."""
    if isinstance(env, gym.Env) and isinstance(env.unwrapped, EzPickle):
        return None, []
    generators = [(space, {"_np_random": space._np_random}) for space in _parts(env)[1] if space._np_random]
    return _pickler(env)(_states(env) + generators), list(map(compare, start, _marks(env)))


def _load(dump: bytes, histories: list[History], before_reset: list[Marks], env: Any) -> list[str]:
    fixed = _parts(env)[2]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return fixed[place]

    states = Unpickler(io.BytesIO(dump)).load()
    rows: Any = zip_longest(states, histories, before_reset, _marks(env), fillvalue={})
    return [name for (part, state), *marks in rows for name in merge(vars(part), state, *marks)]


def _get_statistics(env: Any) -> list[dict[str, Any]]:
    found = [
        {name: vars(layer)[name] for name in _STATISTICS if name in vars(layer)} for layer in layers(env)
    ]
    return list(filter(None, found))


def _set_statistics(statistics: list[dict[str, Any]], env: Any) -> None:
    normalizers = [layer for layer in layers(env) if any(name in vars(layer) for name in _STATISTICS)]
    for layer, values in zip(normalizers, statistics, strict=False):
        vars(layer).update(values)


def _describe(env: gym.Env) -> str:
    arguments = dict(getattr(env.unwrapped.spec, "kwargs", {}), render_mode=None)
    limits = [layer._max_episode_steps for layer in layers(env) if is_time_limit(layer)]
    names = ["TimeLimit" if is_time_limit(layer) else type(layer).__name__ for layer in layers(env)]
    return re.sub(r" at 0x\w+", "", repr((names, sorted(arguments.items()), limits)))


def _fingerprint(env: gym.Env) -> str:
    names = ("_elapsed_steps", "total_steps", "state")  # TimeLimit's, Monitor's, and many envs'
    seen = [vars(layer).get(name) for layer in layers(env) for name in names]
    seen += [len(layer.rewards) for layer in layers(env) if isinstance(layer, Monitor)]
    bits = getattr(getattr(env.unwrapped, "_np_random", None), "bit_generator", None)
    return repr((seen, bits and bits.state))


class EnvState:
    """Follows a training env from the moment at which a model is given it."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self._start = self._on_all(_marks)
        self._left_as: list[str | None] | None = None

    def _on_each(self, function: Callable[[gym.Env], Any]) -> list[Any]:
        return [call_on_env(self.env, index, function) for index in range(self.env.num_envs)]

    def _on_all(self, function: Callable[..., Any], *values: Iterable[Any]) -> list[Any]:
        """Call ``function`` on the VecEnv and then on each of its envs, with the next of ``values`` first."""
        rows = zip(range(-1, self.env.num_envs), *values, strict=False)
        calls = [(index, partial(function, *(value or [] for value in row))) for index, *row in rows]
        return [call(self.env) if index < 0 else call_on_env(self.env, index, call) for index, call in calls]

    def _structure(self) -> list[Any]:
        return [type(layer).__name__ for layer in layers(self.env)[:-1]] + self._on_each(_describe)

    def capture(self) -> dict[str, Any]:
        """The normalisers' statistics and, if all of it can be pickled, the state of every layer."""
        dumps, histories = zip(
            *(found or (None, []) for found in self._on_all(_dump, self._start)), strict=True
        )
        return {
            "structure": self._structure(),
            "dumps": None if None in dumps else dumps,
            "histories": histories,
            "statistics": self._on_all(_get_statistics),
        }

    def restore(self, captured: dict[str, Any]) -> bool:
        """Put what :meth:`capture` gave into this env. Return whether its episodes go on where they were."""
        was_normalized = bool(captured["statistics"][0])
        if was_normalized != (unwrap_vec_normalize(self.env) is not None):
            was = "with" if was_normalized else "without"
            raise ValueError(f"This run was trained {was} VecNormalize. Pass an env that is also {was} it.")
        if captured["dumps"] is None or captured["structure"] != self._structure():
            self._on_all(_set_statistics, captured["statistics"])
            if captured["dumps"] is not None:
                warnings.warn(
                    "The env is built differently from the run's, so it starts a new episode.", stacklevel=4
                )
            return False
        self.env.reset()  # it uses up any seeds, and shows which attributes belong to an episode
        histories = captured.get("histories", repeat([]))  # version 1 has none
        kept = self._on_all(_load, captured["dumps"], histories, self._start)
        if names := ", ".join(sorted(set(chain(*kept)))):
            warnings.warn(f"The env keeps its own {names}, where the saved run had another.", stacklevel=4)
        return True

    def leave(self) -> None:
        """Note how a run leaves the env."""
        self._left_as = self._on_each(_fingerprint)

    def was_used(self, clear: bool = False) -> bool:
        """Whether other code, such as ``evaluate_policy``, has moved the env since :meth:`leave`."""
        left_as, self._left_as = self._left_as, None if clear else self._left_as
        return left_as is not None and left_as != self._on_each(_fingerprint)
