"""Settings as plain JSON data that is the same in every process, so that two studies can be compared."""

import functools
import hashlib
import inspect
import json
from collections.abc import Mapping
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 8
_MAX_LISTED = 100


def digest(value: Any, depth: int = 0) -> str:
    """A short fingerprint of ``describe(value)``."""
    return hashlib.sha256(json.dumps(describe(value, depth), sort_keys=True).encode()).hexdigest()[:10]


def describe(value: Any, depth: int = 0) -> Any:
    """Plain data for ``value``. Classes and schedules become the text that a file would hold for them.

    A function becomes its name and a fingerprint of its code and of the values that it reads, because
    every ``lambda: gym.make(...)`` has the same name.
    """
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if isinstance(value, (np.generic, np.ndarray)):
        if value.size <= _MAX_LISTED or value.dtype == object:
            return inner(value.tolist())
        return f"array#{hashlib.sha256(value.tobytes()).hexdigest()[:10]}"
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, ModuleType):
        return value.__name__
    if depth > _MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [inner(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(inner, value), key=str)
    if isinstance(value, functools.partial):
        return f"{inner(value.func)}({_arguments(value.keywords, depth, value.args)})"
    if isinstance(value, MethodType):
        return f"{inner(value.__self__)}.{value.__name__}"
    if isinstance(value, CodeType):
        return [value.co_code.hex(), inner(value.co_consts), value.co_names]
    if isinstance(value, FunctionType):
        content = [value.__code__, value.__defaults__, value.__kwdefaults__, _values_read(value)]
        return f"{value.__qualname__}#{digest(content, depth + 1)}"
    if not hasattr(value, "__dict__"):
        text = repr(value)
        return type(value).__name__ if " at 0x" in text else text
    public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
    return f"{type(value).__name__}({_arguments(public, depth)})"


def _values_read(function: FunctionType) -> dict[str, Any]:
    variables = inspect.getclosurevars(function)
    # Libraries' functions count by name alone: their globals, such as Gymnasium's registry, change.
    return {
        name: value.__qualname__
        if isinstance(value, FunctionType) and value.__module__ != function.__module__
        else value
        for name, value in {**variables.globals, **variables.nonlocals}.items()
    }


def _arguments(keywords: Mapping[str, Any], depth: int, positional: tuple = ()) -> str:
    texts = [repr(describe(item, depth + 1)) for item in positional]
    return ", ".join(texts + [f"{key}={describe(item, depth + 1)!r}" for key, item in keywords.items()])
