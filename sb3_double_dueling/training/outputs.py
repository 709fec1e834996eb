"""Checks of what an env returns. A wrong value is stopped before it reaches the buffer or the weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.common.wrappers import layers


class NonFiniteError(ValueError):
    """A NaN or an infinity was stopped before it reached the buffer, the statistics or the weights."""


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return True
    if values.size <= 64:  # then Python is several times faster than a NumPy reduction
        return math.isfinite(sum(values.ravel().tolist()))
    return bool(np.isfinite(values).all())


def _is_valid(values: np.ndarray, space: spaces.Space | None) -> bool:
    if isinstance(space, spaces.Discrete):  # a capture would read a value out of range as no value
        numbers, start = values.ravel().tolist(), int(space.start)
        return start <= min(numbers) and max(numbers) - start < int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return bool(((values >= space.start) & (values < space.start + space.nvec)).all())
    return _is_finite(values)


def check_discrete_parts(observations: Any, space: spaces.Space | Mapping[str, spaces.Space]) -> None:
    """Refuse a batch of arrays or tensors that holds a value out of range."""
    parts = by_key(observations)
    for key, part in by_key(space).items():
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            values = np.array(parts[key].tolist())
            if values.size and not _is_valid(values, part):
                raise ValueError(f"The observation {values.squeeze().tolist()} is not in {part}.")


class OutputCheck:
    """The checks of each step of a VecEnv."""

    def __init__(self, env: VecEnv) -> None:
        self._env, self._spaces = env, by_key(env.observation_space)
        self._is_box = isinstance(env.observation_space, spaces.Box)
        #: The count of steps, for messages.
        self.step = 0
        #: Takes an env's index and the error, which is then not raised.
        self.on_fault: Callable[[int, ValueError], None] | None = None

    def is_valid(self, observations: Any) -> bool:
        if isinstance(observations, dict):
            return all(_is_valid(part, self._spaces.get(key)) for key, part in observations.items())
        return _is_finite(observations) if self._is_box else _is_valid(observations, self._spaces.get(""))

    def observations(self, observations: Any) -> None:
        if not self.is_valid(observations):
            for key, part in by_key(observations).items():
                self._refuse(f"observation {key!r}" if key else "observation", part, self._spaces.get(key))

    def rewards(self, rewards: np.ndarray) -> None:
        if not _is_finite(rewards):
            self._refuse("reward", rewards, None)

    def _refuse(self, what: str, values: np.ndarray, space: spaces.Space | None) -> None:
        base = layers(self._env)[-1]
        for index, value in enumerate(values):
            if not _is_valid(np.asarray(value), space):
                name = base.envs[index].unwrapped if isinstance(base, DummyVecEnv) else type(base).__name__
                finite = _is_finite(np.asarray(value))
                fault = f"the {what} {value}, which is outside {space}," if finite else f"a non-finite {what}"
                error = (ValueError if finite else NonFiniteError)(
                    f"Env {index} ({name}) gave {fault} at step {self.step}. It was not stored and the "
                    "weights are intact. Fix the env, then call learn() again."
                )
                if self.on_fault is None:
                    raise error
                self.on_fault(index, error)


def check_first_output(name: str, method: str, result: Any, space: spaces.Space) -> None:
    """Refuse what SB3 would fail on further in, or would silently broadcast or round."""
    fields = ("obs", "info") if method == "reset" else ("obs", "reward", "terminated", "truncated", "info")
    if not isinstance(result, tuple | list) or len(result) != len(fields) or not isinstance(result[-1], dict):
        raise ValueError(
            f"{name}.{method}() must return ({', '.join(fields)}), with info a dict, not {result!r}."
        )
    for field, value in zip(fields[1:-1], result[1:-1], strict=True):
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            raise ValueError(f"{name}.{method}() must return one number or bool as {field}, not {value!r}.")
    # A pandas Series has items too, but is one array.
    given = result[0] if isinstance(result[0], Mapping) else {"": result[0]}
    for key, part in by_key(space).items():
        value, what = np.asarray(given.get(key)), f"obs[{key!r}]" if key else "obs"
        with suppress(TypeError, ValueError):  # a row of a DataFrame may hold its numbers as objects
            value = value.astype(float) if value.dtype == object and value.ndim else value
        # An axis of length 1 too few or too many does no harm.
        fits = value.dtype.kind in "biuf" and value.squeeze().shape == np.empty(part.shape).squeeze().shape
        if not fits or (part.dtype.kind in "biu" and (value.astype(part.dtype) != value).any()):
            found = f"{value.dtype} of shape {value.shape}" if key in given else "missing"
            raise ValueError(
                f"The {what} of {name}.{method}() is {found}, which does not fit {part}. "
                "Make observation_space describe what the env returns."
            )
