"""A three-way merge of attributes: as a run was given them, as it saved them, and as they are now.

What the run never changed keeps today's value, and what it changed in place is restored in place. So a
constant can be corrected before resuming, and an object that is shared stays shared.
"""

import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th

#: Dicts and objects are looked into this deep, and up to this size. Others change as a whole.
MAX_DEPTH, MAX_PARTS = 3, 100


class Mark(NamedTuple):
    identity: int
    checksum: int | None
    parts: "Marks"


Marks = dict[Any, Mark]
#: By name: the checksum of what is unchanged, the history of what changed in place, or None if replaced.
History = dict[Any, Any]


def _parts(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or the attributes of an object that has no other state."""
    if isinstance(value, dict):
        return value
    try:
        return (
            vars(value) if not isinstance(value, type) and type(value.__reduce_ex__(2)[2]) is dict else None
        )
    except Exception:  # it has no attributes, or cannot be pickled
        return None


def mark(values: dict[Any, Any], dumps: Callable[[Any], bytes | None], depth: int = 1) -> Marks:
    """Enough to tell later what became of each of these values."""
    marks = {}
    for name, value in values.items():
        data, parts = dumps(value), _parts(value) or {}
        is_small = (
            depth < MAX_DEPTH and len(parts) <= MAX_PARTS and all(isinstance(key, str | int) for key in parts)
        )
        inner = mark(parts, dumps, depth + 1) if is_small and data else {}
        marks[name] = Mark(id(value), data and zlib.crc32(data), inner)  # type: ignore[arg-type]
    return marks


def compare(before: Marks, after: Marks) -> History:
    history: History = dict.fromkeys(before)
    for name in before.keys() & after.keys():
        old, new = before[name], after[name]
        if old.checksum is not None and old.checksum == new.checksum:
            history[name] = old.checksum
        elif old.identity == new.identity:
            history[name] = compare(old.parts, new.parts)
    return history


def merge(values: dict[Any, Any], saved: dict[Any, Any], run: History, given: Marks, now: Marks) -> list[str]:
    """Put ``saved`` into ``values``. Return the names of the constants that differ from the run's.

    :param run: What the run did to each value.
    :param given: The marks of ``values`` before an episode was started, which changes no constant.
    :param now: Their marks after it.
    """
    kept, reset = [], compare(given, now)
    for name in run.keys() - saved.keys():
        values.pop(name, None)
    for name, value in saved.items():
        past = run.get(name)
        is_in_place = isinstance(past, dict) and name in now and name in given
        is_in_place = (
            is_in_place and given[name].identity == now[name].identity and type(values[name]) is type(value)
        )
        if isinstance(past, int) and isinstance(reset.get(name), int):
            kept += [str(name)] * (past != reset[name])
        elif is_in_place and past and (parts := _parts(values[name])) is not None:
            kept += merge(parts, _parts(value) or {}, past, given[name].parts, now[name].parts)
        elif not (is_in_place and _refill(values[name], value)):
            values[name] = value
    return kept


def _refill(target: Any, value: Any) -> bool:
    """Make ``target`` equal ``value`` in place, if that can be done."""
    if isinstance(target, np.ndarray | th.Tensor):
        if (target.shape, target.dtype) != (value.shape, value.dtype) or not getattr(
            target, "flags", {"W": 1}
        )["W"]:
            return False
        (target.data if isinstance(target, th.Tensor) else target)[...] = value
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = value.bit_generator.state
    elif isinstance(target, list | deque | set):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)
    elif (parts := _parts(target)) is not None:
        parts.clear()
        parts.update(_parts(value) or {})
    else:
        return False
    return True
