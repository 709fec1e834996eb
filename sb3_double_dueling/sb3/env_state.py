"""Reading the state of a training env, and putting it into another built the same way."""

import io
import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, repeat, zip_longest
from types import FunctionType
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, unwrap_vec_normalize

from sb3_double_dueling.common.merging import History, Marks, Merge, StatePickler, changes, mark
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


def _spaces(env: Any) -> list[gym.Space]:
    return [space for layer in layers(env) for space in (layer.observation_space, layer.action_space)]


def _fixed(env: Any, outside: Sequence[Any]) -> list[Any]:
    """All objects that stay in place when the env is restored."""
    return [*layers(env), *_spaces(env), *outside]


def _states(env: Any) -> list[tuple[Any, dict[str, Any]]]:
    # The innermost VecEnv holds only its envs, or pipes to them.
    return [
        (layer, {name: value for name, value in vars(layer).items() if _is_state(layer, name, value)})
        for layer in (layers(env)[:-1] if isinstance(env, VecEnv) else layers(env))
    ]


def _hides_state(env: Any) -> bool:
    return isinstance(env, gym.Env) and isinstance(env.unwrapped, EzPickle)


def _marks(outside: Sequence[Any], env: Any) -> list[Marks]:
    return [] if _hides_state(env) else [mark(state, _fixed(env, outside)) for _, state in _states(env)]


def _dump(outside: Sequence[Any], start: list[Marks], env: Any) -> tuple[bytes, list[History]] | None:
    """The attributes of every layer, and what became of each since ``start``."""
    if _hides_state(env):
        return None
    generators = [(space, {"_np_random": space._np_random}) for space in _spaces(env) if space._np_random]
    try:
        StatePickler(file := io.BytesIO(), _fixed(env, outside)).dump(_states(env) + generators)
    except Exception:  # pickling runs the env's own code
        return None
    return file.getvalue(), list(map(changes, start, _marks(outside, env)))


def _load(
    outside: Sequence[Any], dump: bytes, histories: list[History], start: list[Marks], env: Any
) -> list[str]:
    """Restore what :func:`_dump` gave. Return the names of the constants that differ from the run's."""
    fixed = _fixed(env, outside)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return fixed[place]

    states, merge = Unpickler(io.BytesIO(dump)).load(), Merge(fixed)
    rows: Any = zip_longest(states, histories, start, _marks(outside, env), fillvalue={})
    for (part, state), *marks in rows:
        merge.add(vars(part), state, *marks)
    merge.apply()
    return merge.kept


def _get_statistics(env: Any) -> list[dict[str, Any]]:
    found = [{name: vars(part)[name] for name in _STATISTICS if name in vars(part)} for part in layers(env)]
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
    """Follows a training env from the moment at which a model is given it.

    :param outside: The model and its parts. An env that holds one gets the resumed model's in its place.
    """

    def __init__(self, env: VecEnv, outside: Sequence[Any] = ()) -> None:
        # A worker can hold only copies of them.
        self.env, self._outside = env, outside if isinstance(layers(env)[-1], DummyVecEnv) else ()
        self._start = self._on_all(partial(_marks, self._outside))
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

    def get(self) -> dict[str, Any]:
        """The normalisers' statistics and, if all of it can be pickled, the state of every layer."""
        found = self._on_all(partial(_dump, self._outside), self._start)
        dumps, histories = (None, ()) if None in found else zip(*found, strict=True)
        return {
            "structure": self._structure(),
            "dumps": dumps,
            "histories": histories,
            "statistics": self._on_all(_get_statistics),
        }

    def set(self, saved: dict[str, Any]) -> bool:
        """Put what :meth:`get` gave into this env. Return whether its episodes go on where they were."""
        was_normalized = bool(saved["statistics"][0])
        if was_normalized != (unwrap_vec_normalize(self.env) is not None):
            was = "with" if was_normalized else "without"
            raise ValueError(f"This run was trained {was} VecNormalize. Pass an env that is also {was} it.")
        if saved["dumps"] is None or saved["structure"] != self._structure():
            self._on_all(_set_statistics, saved["statistics"])
            if saved["dumps"] is not None:
                message = "The env is built differently from the saved run's, so it starts a new episode."
                warnings.warn(message, stacklevel=4)
            return False
        self.env.reset()  # it uses up any seeds, and shows which attributes belong to an episode
        histories = saved.get("histories", repeat([]))  # version 1 has none
        kept = self._on_all(partial(_load, self._outside), saved["dumps"], histories, self._start)
        if names := ", ".join(sorted(set(chain(*kept)))):
            warnings.warn(f"The env keeps its own {names}, where the saved run had another.", stacklevel=4)
        return True

    def leave(self) -> None:
        """Note how a run leaves the env."""
        self._left_as = self._on_each(_fingerprint)

    def was_used(self) -> bool:
        """Whether other code, such as ``evaluate_policy``, has moved the env. It answers once a run."""
        left_as, self._left_as = self._left_as, None
        return left_as is not None and left_as != self._on_each(_fingerprint)
