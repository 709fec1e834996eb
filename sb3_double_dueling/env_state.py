"""Capturing the state of a training env, and putting it into another built the same way."""

import io
import pickle
import re
from functools import partial
from types import FunctionType
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, unwrap_vec_normalize

from sb3_double_dueling.common.wrappers import is_time_limit, layers
from sb3_double_dueling.sb3.patches import Hook, call_on_env

# Gymnasium's and SB3's own bookkeeping, which belongs to the env that is there and not to the run.
_SET_UP = frozenset({"spec", "_cached_spec", "_saved_kwargs", "metadata", "render_mode", "class_attributes"})
_LOG_FILE = ("results_writer", "t_start")
_STATISTICS = ("obs_rms", "ret_rms", "return_rms")


def _is_state(layer: Any, name: str, value: Any) -> bool:
    is_code_or_window = isinstance(value, FunctionType | Hook) or type(value).__module__.startswith("pygame")
    is_log_file = isinstance(layer, Monitor | VecMonitor) and name in _LOG_FILE
    return not (name in _SET_UP or is_code_or_window or is_log_file)


def _parts(env: Any) -> tuple[list[Any], list[gym.Space], list[Any]]:
    """The layers that hold state, their spaces, and all objects that stay in place when it is restored."""
    chain = layers(env)
    spaces = [space for layer in chain for space in (layer.observation_space, layer.action_space)]
    # The innermost VecEnv holds only its envs, or pipes to them.
    return (chain[:-1] if isinstance(env, VecEnv) else chain), spaces, chain + spaces


def _dump(env: Any) -> bytes | None:
    """The attributes of every layer, or None if any of them cannot be pickled."""
    chain, spaces, fixed = _parts(env)
    places = {id(part): place for place, part in enumerate(fixed)}

    # Not cloudpickle: a class stored by value would be another class than the resuming script's.
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, EzPickle):
                raise TypeError("it would pickle as its constructor's arguments, without its state")
            return places.get(id(value))

    states = [
        (layer, dict(item for item in vars(layer).items() if _is_state(layer, *item))) for layer in chain
    ]
    states += [(space, {"_np_random": space._np_random}) for space in spaces if space._np_random]
    file = io.BytesIO()
    try:
        Pickler(file).dump(states)
    except Exception:  # pickling runs the env's own code
        return None
    return file.getvalue()


def _load(dump: bytes, env: Any) -> None:
    fixed = _parts(env)[2]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return fixed[place]

    for part, state in Unpickler(io.BytesIO(dump)).load():
        vars(part).update(state)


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


def _on_each(env: VecEnv, function: Any) -> list[Any]:
    return [call_on_env(env, index, function) for index in range(env.num_envs)]


def _apply(env: VecEnv, function: Any, values: list[Any]) -> None:
    """Call ``function`` with the first value on the VecEnv, and with the others on its envs."""
    function(values[0], env)
    for index, value in enumerate(values[1:]):
        call_on_env(env, index, partial(function, value or []))


def _structure(env: VecEnv) -> list[Any]:
    return [type(layer).__name__ for layer in layers(env)[:-1]] + _on_each(env, _describe)


def capture(env: VecEnv) -> dict[str, Any]:
    """The normalisers' statistics and, if all of it can be pickled, the state of every layer."""
    dumps = [_dump(env), *_on_each(env, _dump)]
    return {
        "structure": _structure(env),
        "dumps": None if None in dumps else dumps,
        "statistics": [_get_statistics(env), *_on_each(env, _get_statistics)],
    }


def restore(env: VecEnv, captured: dict[str, Any]) -> bool:
    """Put what :func:`capture` gave into ``env``. Return whether its episodes go on where they were."""
    was_normalized = bool(captured["statistics"][0])
    if was_normalized != (unwrap_vec_normalize(env) is not None):
        was = "with" if was_normalized else "without"
        raise ValueError(f"This run was trained {was} VecNormalize. Pass an env that is also {was} it.")
    if captured["dumps"] is None or captured["structure"] != _structure(env):
        _apply(env, _set_statistics, captured["statistics"])
        return False
    env.reset()  # uses up the seeds that loading gave it
    _apply(env, _load, captured["dumps"])
    return True


def _fingerprint(env: gym.Env) -> str:
    names = ("_elapsed_steps", "total_steps", "state")  # TimeLimit's, Monitor's, and many envs'
    seen = [vars(layer).get(name) for layer in layers(env) for name in names]
    seen += [len(layer.rewards) for layer in layers(env) if isinstance(layer, Monitor)]
    bits = getattr(getattr(env.unwrapped, "_np_random", None), "bit_generator", None)
    return repr((seen, bits and bits.state))


def fingerprint(env: VecEnv) -> list[str | None]:
    """Something that changes when an env is reset or stepped, also behind the VecEnv's back."""
    return _on_each(env, _fingerprint)
