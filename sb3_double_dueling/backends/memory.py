"""What each tensor holds, as a value of a graph.

Values are filed by storage, so a view needs no node until something reads it, and a write reaches every view.
"""

import math
from itertools import pairwise

import numpy as np
import torch as th

from sb3_double_dueling.backends.accelerator import Unsupported
from sb3_double_dueling.backends.graph import Graph, Value


def _address(tensor: th.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def whole(tensor: th.Tensor) -> th.Tensor:
    """All of a tensor's storage, as one vector."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


class Memory:
    """A tensor is a constant unless it is an input or was computed from one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        #: Holding each storage keeps its address from being reused.
        self._contents: dict[int, tuple[th.Tensor, Value]] = {}
        self._inputs: set[int] = set()

    def add_input(self, tensor: th.Tensor) -> None:
        if tensor.numel():
            self._inputs.add(_address(tensor))
            self._contents[_address(tensor)] = whole(tensor), self.graph.input(whole(tensor))

    def is_input(self, tensor: th.Tensor) -> bool:
        return _address(tensor) in self._inputs

    def varies(self, tensor: th.Tensor) -> bool:
        return tensor.numel() > 0 and _address(tensor) in self._contents

    def changed_inputs(self) -> list[tuple[th.Tensor, Value]]:
        """Each input's storage that was written to, and what it holds now."""
        contents = [content for address, content in self._contents.items() if address in self._inputs]
        return [(storage, value) for storage, value in contents if value != self.graph.input(storage)]

    def read(self, tensor: th.Tensor, dtype: th.dtype | None = None, expand: bool = True) -> Value:
        """:param expand: False leaves a broadcast axis at length 1, for a node that broadcasts by itself."""
        graph, strides = self.graph, tensor.stride()
        shape = [
            min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, strides, strict=True)
        ]
        if self.varies(tensor):
            value = graph.reshape(graph.cast(self._view(tensor, shape), dtype or tensor.dtype), shape)
        else:
            value = graph.constant(tensor.as_strided(shape, strides), dtype or tensor.dtype)
        return graph.expand(value, tensor.shape) if expand else value

    def _view(self, tensor: th.Tensor, shape: list[int]) -> Value:
        """The elements in the right order, in any shape."""
        graph, (storage, value) = self.graph, self._contents[_address(tensor)]
        if tensor.dtype != storage.dtype:
            raise Unsupported("the network reads a tensor's bytes as another type")
        offset, axes = int(tensor.storage_offset()), [axis for axis, size in enumerate(shape) if size > 1]
        if tensor.as_strided(shape, tensor.stride()).is_contiguous():
            size = math.prod(shape)
            if size == len(storage):
                return value
            row = value if value.shape[-1] == len(storage) else graph.reshape(value, storage.shape)
            return graph.slice(row, [0] * (len(row.shape) - 1) + [offset], [*row.shape[:-1], size])
        # Most views are a block of some array that fills the storage, with its axes in another order.
        ordered = sorted(axes, key=tensor.stride, reverse=True)
        steps, sizes = [len(storage), *map(tensor.stride, ordered)], [shape[axis] for axis in ordered]
        steps, sizes = (steps, sizes) if steps[-1] == 1 else ([*steps, 1], [*sizes, 1])
        array = [outer // inner for outer, inner in pairwise(steps)]
        if math.prod(array) == len(storage):
            starts = np.unravel_index(offset, array)
            if (np.add(starts, sizes) <= array).all():
                block = graph.slice(graph.reshape(value, array), [*map(int, starts)], sizes)
                return graph.transpose(block, [*map(ordered.index, axes), *range(len(axes), len(sizes))])
        places = th.arange(len(storage)).as_strided(shape, tensor.stride(), offset)
        return graph.add(
            "Gather", [graph.reshape(value, storage.shape), graph.constant(places)], shape, value.dtype
        )

    def write(self, tensor: th.Tensor, value: Value) -> None:
        """Note that the tensor now holds these elements, which may be in another shape."""
        graph, storage = self.graph, whole(tensor)
        if tensor.numel() < len(storage) or not tensor.is_contiguous():
            places = th.arange(len(storage)).as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset()
            )
            parts = [
                self.read(storage),
                graph.constant(places.flatten()),
                graph.reshape(value, [tensor.numel()]),
            ]
            value = graph.add("ScatterElements", parts, storage.shape, tensor.dtype)
        self._contents[_address(tensor)] = storage, graph.as_made(value)
