"""Capturing the state of a training env, and putting it into another built the same way."""

import io
import pickle
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_double_dueling.env_access import call_on_env, layers

# Structure, windows and log files belong to the env that is there, not to the run.
_NOT_STATE = frozenset(
    {"env", "venv", "class_attributes", "spec", "_cached_spec", "metadata", "render_mode", "step"}
    | {"observation_space", "action_space", "_observation_space", "_action_space"}
    | {"results_writer", "t_start", "screen", "surf", "clock", "window", "window_surface"}
)
_STATISTICS = ("obs_rms", "ret_rms")


def _stateful_layers(env: Any) -> list[Any]:
    # The innermost VecEnv holds only its envs, or pipes to them.
    return layers(env)[:-1] if isinstance(env, VecEnv) else layers(env)


def _dump(env: Any) -> bytes | None:
    """The attributes of every layer, or None if any of them cannot be pickled."""
    chain = _stateful_layers(env)
    places = {id(layer): place for place, layer in enumerate(chain)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, EzPickle):
                raise TypeError("it would pickle as its constructor's arguments, without its state")
            return places.get(id(value))  # a wrapper may hold a method of the env below it

    file = io.BytesIO()
    try:
        states = [
            {name: value for name, value in vars(layer).items() if name not in _NOT_STATE} for layer in chain
        ]
        Pickler(file).dump((chain, states))
    except Exception:  # pickling runs the env's own code
        return None
    return file.getvalue()


def _load(dump: bytes, env: Any) -> None:
    chain = _stateful_layers(env)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return chain[place]

    for layer, state in zip(*Unpickler(io.BytesIO(dump)).load(), strict=True):
        vars(layer).update(state)


def _structure(env: VecEnv) -> list[Any]:
    inner = [call_on_env(env, index, str) for index in range(env.num_envs)]
    return [type(layer).__name__ for layer in _stateful_layers(env)] + inner


def capture(env: VecEnv) -> dict[str, Any]:
    """VecNormalize's statistics and, if all of it can be pickled, the state of every layer."""
    dumps = [_dump(env), *(call_on_env(env, index, _dump) for index in range(env.num_envs))]
    normalizer = unwrap_vec_normalize(env)
    statistics = normalizer and {
        name: vars(normalizer)[name] for name in _STATISTICS if name in vars(normalizer)
    }
    return {"structure": _structure(env), "dumps": None if None in dumps else dumps, "statistics": statistics}


def restore(env: VecEnv, captured: dict[str, Any]) -> bool:
    """Put what :func:`capture` gave into ``env``. Return whether its episodes go on where they were."""
    normalizer = unwrap_vec_normalize(env)
    if (normalizer is None) != (captured["statistics"] is None):
        was = "with" if normalizer is None else "without"
        raise ValueError(f"This run was trained {was} VecNormalize. Pass an env that is also {was} it.")
    exact = captured["dumps"] is not None and captured["structure"] == _structure(env)
    if exact:
        env.reset()  # uses up the seeds that loading gave it
        _load(captured["dumps"][0], env)
        for index, dump in enumerate(captured["dumps"][1:]):
            call_on_env(env, index, partial(_load, dump))
    if normalizer is not None:
        vars(normalizer).update(captured["statistics"])
    return exact


def _fingerprint(env: gym.Env) -> str:
    names = ("_elapsed_steps", "total_steps", "state")  # TimeLimit's, Monitor's, and many envs'
    generator = getattr(env.unwrapped, "_np_random", None)
    seen = [vars(layer).get(name) for layer in layers(env) for name in names]
    seen += [len(layer.rewards) for layer in layers(env) if isinstance(layer, Monitor)]
    return repr((seen, hasattr(generator, "bit_generator") and generator.bit_generator.state))  # type: ignore[union-attr]


def fingerprint(env: VecEnv) -> list[str | None]:
    """Something that changes when an env is reset or stepped, also behind the VecEnv's back."""
    return [call_on_env(env, index, _fingerprint) for index in range(env.num_envs)]
