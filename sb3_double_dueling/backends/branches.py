"""Spreading independent operations over CUDA streams, so that a graph runs them side by side.

A small net's kernels each fill a fraction of a GPU, so an update takes as long as its longest chain of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Launch(NamedTuple):
    order: int
    stream: int
    done: th.cuda.Event


def _is_written(slot: th.Argument) -> bool:
    return slot.is_write or slot.name.startswith("running_")  # BatchNorm's signatures do not admit to it


class Branches(TorchDispatchMode):
    """Orders two operations only if one writes memory that the other uses.

    It trusts each operation's signature to say what it writes, so it is for known layers alone.

    :param streams: The current stream, and others, which fork from it and join it at the end.
    """

    def __init__(self, streams: Sequence[th.cuda.Stream]) -> None:
        super().__init__()
        self._streams = streams
        self._newest = [-1] * len(streams)
        self._writer: dict[int, _Launch] = {}
        self._readers: dict[int, list[_Launch]] = defaultdict(list)
        # Freed memory could be handed out again while another stream still reads it.
        self._held: list[th.UntypedStorage] = []

    def __enter__(self) -> Any:
        for stream in self._streams[1:]:
            stream.wait_stream(self._streams[0])
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for stream in self._streams[1:]:
            self._streams[0].wait_stream(stream)

    def _memory(self, values: Any) -> set[int]:
        storages = [value.untyped_storage() for value in tree_leaves(values) if th.is_tensor(value)]
        self._held += storages
        return {storage.data_ptr() for storage in storages}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        given = dict(zip((slot.name for slot in func._schema.arguments), args, strict=False)) | kwargs
        used = self._memory(given)
        written = self._memory([given.get(slot.name) for slot in func._schema.arguments if _is_written(slot)])
        before = [self._writer[place] for place in used if place in self._writer]
        before += [reader for place in written for reader in self._readers.pop(place, ())]

        # Go on where an input was just made, or else on the stream that has been idle longest.
        tips = [launch for launch in before if launch.order == self._newest[launch.stream]]
        index = max(tips).stream if tips else self._newest.index(min(self._newest))
        stream = self._streams[index]
        for launch in before:
            if launch.stream != index:
                stream.wait_event(launch.done)
        with th.cuda.stream(stream):
            result = func(*args, **kwargs)

        launch = _Launch(max(self._newest) + 1, index, stream.record_event())
        self._newest[index] = launch.order
        self._writer.update(dict.fromkeys(written | (self._memory(result) - used), launch))
        for place in used - written:
            self._readers[place].append(launch)
        return result
