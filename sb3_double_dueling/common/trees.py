"""Observations are an array or a tensor, or a dict of them. These helpers treat all alike."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch as th

T = TypeVar("T")
Arrays = np.ndarray | dict[str, np.ndarray]
Tensors = th.Tensor | dict[str, th.Tensor]


def for_each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to an array or tensor, or to each in a dict of them. None stays None."""
    if isinstance(value, dict):
        return {key: function(part) for key, part in value.items()}
    return None if value is None else function(value)


def as_tensor(part: np.ndarray | th.Tensor) -> th.Tensor:
    """A tensor on the array's memory, or on a copy where torch cannot take that."""
    if isinstance(part, th.Tensor):
        return part
    return th.from_numpy(part if part.flags.carray else np.array(part, order="C"))


def joined(values: Sequence[Any]) -> Any:
    """Arrays, or dicts of them, end to end. Nones give None."""
    if len(values) == 1 or values[0] is None:
        return values[0]
    if isinstance(values[0], dict):
        return {key: np.concatenate([value[key] for value in values]) for key in values[0]}
    return np.concatenate(values)


def leaves(*parts: T | dict[str, T] | None) -> list[T]:
    """The arrays or tensors in ``parts``, in order."""
    found: list[T] = []
    for part in parts:
        if isinstance(part, dict):
            found += part.values()
        elif part is not None:
            found.append(part)
    return found


def by_key(value: Any) -> dict[str, Any]:
    """The parts of an observation or of its space. Anything but a dict is one part, with the key ""."""
    return dict(value.items()) if hasattr(value, "items") else {"": value}


def from_keys(parts: dict[str, Any]) -> Any:
    """The inverse of :func:`by_key`."""
    return parts.get("", parts)
