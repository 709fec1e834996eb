"""Settings as plain data, for JSON and for people to read."""

from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

_MAX_DEPTH = 8
_MAX_LISTED = 100


def describe(value: Any, depth: int = 0) -> Any:
    """Classes and schedules become the text that a file would hold. Functions and tables are only named."""
    inner = partial(describe, depth=depth + 1)
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic | np.ndarray):
        return inner(value.tolist()) if value.size <= _MAX_LISTED else f"array{value.shape}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if depth > _MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if not hasattr(value, "__dict__"):
        return type(value).__name__ if " at 0x" in repr(value) else repr(value)
    name, fields = type(value).__name__, vars(value)
    if isinstance(value, partial):
        name, fields = inner(value.func), value.keywords
    return f"{name}({', '.join(f'{k}={inner(v)!r}' for k, v in fields.items() if not k.startswith('_'))})"
