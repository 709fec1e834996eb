"""A three-way merge of attributes: as a run was given them, as it saved them, and as they are now.

What the run never changed keeps today's value, and what it changed in place is restored in place. So a
constant can be corrected before resuming, and an object that is shared stays shared.
"""

import pickle
import zlib
from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium.utils import EzPickle

#: Dicts and objects are looked into this deep, and up to this size. Others change as a whole.
MAX_DEPTH, MAX_PARTS = 3, 100
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


class StatePickler(pickle.Pickler):
    """Names the objects that stay in place by their index in ``fixed``.

    Not cloudpickle: a class stored by value would be another class than the resuming script's.
    """

    def __init__(self, file: Any, fixed: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)  # it writes arrays without copying them
        self._places = {id(part): place for place, part in enumerate(fixed)}

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._places and isinstance(value, EzPickle):
            raise TypeError("it would pickle as its constructor's arguments, without its state")
        return self._places.get(id(value))


class _Digest(StatePickler):
    """The checksum of a value's pickle, or None if it has none, and the objects in it."""

    def __init__(self, value: Any, fixed: Sequence[Any]) -> None:
        self.checksum: int | None = None
        #: All that has an identity, in order.
        self.objects: list[Any] = []
        super().__init__(SimpleNamespace(write=self._add), fixed)
        try:
            self.dump(value)
        except Exception:  # pickling runs the env's own code
            self.checksum = None

    def _add(self, data: Any) -> None:
        self.checksum = zlib.crc32(pickle.PickleBuffer(data).raw(), self.checksum or 0)

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return None
        self.objects.append(value)
        # The pickles of these two differ from one process to the next.
        if isinstance(value, th.Tensor):
            return value.numpy(force=True).tobytes()
        if isinstance(value, set | frozenset) and all(isinstance(item, str) for item in value):
            return sorted(value)
        return super().persistent_id(value)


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
    if isinstance(value, type | list | set | deque) or not hasattr(value, "__dict__"):
        return None
    try:
        return vars(value) if type(value.__reduce_ex__(2)[2]) is dict else None
    except Exception:  # it has no attributes, or cannot be pickled
        return None


def mark(values: dict[Any, Any], fixed: Sequence[Any], depth: int = 1) -> Marks:
    """Enough to tell later what became of each of these values."""
    marks = {}
    for name, value in values.items():
        checksum, inner = _Digest(value, fixed).checksum, {}
        if checksum is not None and depth < MAX_DEPTH and not any(value is part for part in fixed):
            parts = _parts(value) or {}
            if len(parts) <= MAX_PARTS and all(isinstance(key, str | int) for key in parts):
                inner = mark(parts, fixed, depth + 1)
        marks[name] = Mark(id(value), checksum, inner)
    return marks


def changes(before: Marks, after: Marks) -> History:
    """What became of each value between two calls of :func:`mark`."""
    history: History = dict.fromkeys(before)
    for name in before.keys() & after.keys():
        old, new = before[name], after[name]
        if old.checksum is not None and old.checksum == new.checksum:
            history[name] = old.checksum
        elif old.identity == new.identity:
            history[name] = changes(old.parts, new.parts)
    return history


class Merge:
    """Call :meth:`add` for each dict of attributes, and then :meth:`apply`.

    Nothing is written until all objects that stay are known, because saved ones may refer to them.
    """

    def __init__(self, fixed: Sequence[Any]) -> None:
        self._fixed = fixed
        #: The names of the constants that differ from the run's.
        self.kept: list[str] = []
        #: By the id of a saved object, today's in its place.
        self._memo: dict[int, Any] = {id(part): part for part in fixed}
        self._alive: list[Any] = []  # so that no id is reused
        self._assignments: list[tuple[dict[Any, Any], Any, Any]] = []
        self._refills: list[tuple[Any, Any]] = []

    def add(
        self, values: dict[Any, Any], saved: dict[Any, Any], run: History, given: Marks, now: Marks
    ) -> None:
        """Plan to put ``saved`` into ``values``.

        :param run: What the run did to each value.
        :param given: The marks of ``values`` before an episode was started, which changes no constant.
        :param now: Their marks after it.
        """
        reset = changes(given, now)
        for name in run.keys() - saved.keys():
            values.pop(name, None)
        for name, value in saved.items():
            past, own = run.get(name), values.get(name)
            is_same = name in now and name in given and given[name].identity == now[name].identity
            if isinstance(past, int) and isinstance(reset.get(name), int) and name in values:
                self.kept += [str(name)] if past != reset[name] else []
                self._keep(own, value)
            elif isinstance(past, dict) and is_same and _can_refill(own, value):
                self._memo[id(value)] = own
                if past and (parts := _parts(own)) is not None:
                    self.add(parts, _parts(value) or {}, past, given[name].parts, now[name].parts)
                else:
                    self._refills.append((own, value))
            else:
                self._assignments.append((values, name, value))

    def _keep(self, own: Any, saved: Any) -> None:
        """Let what refers to a saved constant, or to a part of it, refer to today's."""
        ours, theirs = _Digest(own, self._fixed), _Digest(saved, self._fixed)
        self._alive += theirs.objects
        if list(map(type, ours.objects)) == list(map(type, theirs.objects)):
            self._memo.update(zip(map(id, theirs.objects), ours.objects, strict=True))
        elif type(saved) not in _ATOMS:
            self._memo[id(saved)] = own

    def apply(self) -> None:
        for values, name, value in self._assignments:
            values[name] = deepcopy(value, self._memo)
        for target, value in self._refills:
            if isinstance(target, np.ndarray | th.Tensor):
                (target.data if isinstance(target, th.Tensor) else target)[...] = value
            elif isinstance(target, np.random.Generator):
                target.bit_generator.state = value.bit_generator.state
            elif isinstance(target, list | deque | set):
                refill = target.update if isinstance(target, set) else target.extend
                target.clear()
                refill(deepcopy(list(value), self._memo))
            elif (parts := _parts(target)) is not None:
                parts.clear()
                parts.update(deepcopy(dict(_parts(value) or {}), self._memo))


def _can_refill(target: Any, value: Any) -> bool:
    if type(target) is not type(value):
        return False
    if isinstance(target, np.ndarray | th.Tensor):
        is_writable = isinstance(target, th.Tensor) or target.flags.writeable
        return is_writable and (target.shape, target.dtype) == (value.shape, value.dtype)
    return isinstance(target, np.random.Generator | list | deque | set) or _parts(target) is not None
