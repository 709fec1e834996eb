"""An ONNX graph under construction."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_double_dueling.backends.accelerator import Unsupported

OPSET, IR_VERSION = 20, 9
#: ONNX's number for each type.
TYPES = {
    th.float32: 1,
    th.uint8: 2,
    th.int8: 3,
    th.uint16: 4,
    th.int16: 5,
    th.int32: 6,
    th.int64: 7,
    th.bool: 9,
    th.float16: 10,
    th.float64: 11,
    th.uint32: 12,
    th.uint64: 13,
}
_PRODUCTS = ("Gemm", "MatMul", "Conv")
Shape = tuple[int, ...]


class Value(NamedTuple):
    """An input, a constant or a node's output."""

    name: str
    shape: Shape
    dtype: th.dtype


class Node(NamedTuple):
    kind: str
    inputs: tuple[Value, ...]
    attributes: tuple[tuple[str, Any], ...]
    shape: Shape


class Graph:
    """Equal nodes and constants are made once, and those that no output needs are left out."""

    def __init__(self) -> None:
        #: The memory that each input is read from.
        self.inputs: dict[Value, th.Tensor] = {}
        self._constants: dict[Value, np.ndarray] = {}
        self._nodes: dict[Value, Node] = {}
        self._further: dict[Value, dict[int, Value]] = {}
        self._known: dict[Hashable, Value] = {}

    def _value(self, key: Hashable, shape: Sequence[int], dtype: th.dtype) -> Value:
        if dtype not in TYPES:
            raise Unsupported(f"ONNX Runtime has no {dtype} arithmetic")
        return self._known.setdefault(key, Value(f"v{len(self._known)}", tuple(shape), dtype))

    def input(self, tensor: th.Tensor) -> Value:
        value = self._value((tensor.data_ptr(), tensor.shape, tensor.dtype), tensor.shape, tensor.dtype)
        self.inputs[value] = tensor
        return value

    def constant(self, data: Any, dtype: th.dtype = th.int64) -> Value:
        tensor = th.as_tensor(data, dtype=dtype).detach()
        content = tensor.numpy().copy()
        value = self._value((content.tobytes(), tensor.shape, dtype), tensor.shape, dtype)
        self._constants[value] = content
        return value

    def add(
        self, kind: str, inputs: Sequence[Value], shape: Sequence[int], dtype: th.dtype, **attributes: Any
    ) -> Value:
        """The output of a node, which the caller knows to have this shape and type."""
        node = Node(kind, tuple(inputs), tuple(attributes.items()), tuple(shape))
        value = self._value(node, shape, dtype)
        self._nodes[value] = node
        return value

    def further_output(self, first: Value, index: int, shape: Sequence[int]) -> Value:
        """Another output of the node that gave ``first``. Ask for them in order."""
        value = self._value((first, index), shape, first.dtype)
        self._further.setdefault(first, {})[index] = value
        return value

    def _source(self, value: Value, kind: str) -> Value:
        node = self._nodes.get(value)
        return node.inputs[0] if node and node.kind == kind else value

    def as_made(self, value: Value) -> Value:
        """The same elements, in the shape that needs no further node."""
        return self._source(value, "Reshape")

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if (value := self.as_made(value)).shape == tuple(shape):
            return value
        if value in self.inputs:
            return self.input(self.inputs[value].view(shape))
        if value in self._constants:
            return self.constant(self._constants[value].reshape(shape), value.dtype)
        return self.add("Reshape", [value, self.constant(shape)], shape, value.dtype)

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        if math.prod(value.shape) == math.prod(shape):
            return self.reshape(value, shape)
        return self.add("Expand", [value, self.constant(shape)], shape, value.dtype)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        shape = [value.shape[axis] for axis in order]
        moved = [axis for axis in order if value.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(value, shape)
        return self.add("Transpose", [value], shape, value.dtype, perm=tuple(order))

    def slice(self, value: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        bounds = [self.constant(starts), self.constant(np.add(starts, shape))]
        return self.add("Slice", [value, *bounds], shape, value.dtype)

    def cast(self, value: Value, dtype: th.dtype) -> Value:
        if self._source(value, "Cast").dtype == th.bool:
            value = self._source(value, "Cast")
        if value.dtype == dtype:
            return value
        return self.add("Cast", [value], value.shape, dtype, to=TYPES.get(dtype))

    def work(self) -> int:
        """About how many multiplications its matrix products take."""
        products = [(made, *node.inputs[:2]) for made, node in self._nodes.items() if node.kind in _PRODUCTS]
        return sum(math.isqrt(math.prod(size for part in three for size in part.shape)) for three in products)

    def serialize(self, outputs: Sequence[Value]) -> tuple[bytes, list[Value], list[Value]]:
        """The model, the inputs that it reads, and a value of its own for each output."""
        results: list[Value] = []
        for index, value in enumerate(outputs):
            is_own = value in self._nodes and value not in results
            results.append(value if is_own else Value(f"out{index}", value.shape, value.dtype))
            self._nodes.setdefault(results[-1], Node("Identity", (value,), (), value.shape))
        needed, nodes = set(results), []
        for value, node in reversed(self._nodes.items()):
            made = [value, *self._further.get(value, {}).values()]
            if needed.intersection(made):
                needed.update(node.inputs)
                attributes = [_attribute(*item) for item in node.attributes]
                names = dict(input=[part.name for part in node.inputs], output=[part.name for part in made])
                nodes.append(dict(op_type=node.kind, attribute=attributes, **names))
        inputs = [value for value in self.inputs if value in needed]
        constants = [
            dict(name=value.name, dims=value.shape, data_type=TYPES[value.dtype], raw_data=content.tobytes())
            for value, content in self._constants.items()
            if value in needed
        ]
        ends = dict(input=map(_declaration, inputs), output=map(_declaration, results))
        graph = dict(name="traced", node=nodes[::-1], initializer=constants, **ends)
        model = _model_class()(ir_version=IR_VERSION, opset_import=[dict(version=OPSET)], graph=graph)
        return model.SerializeToString(), inputs, results


def _declaration(value: Value) -> dict[str, Any]:
    shape = dict(dim=[dict(dim_value=size) for size in value.shape])
    return dict(name=value.name, type=dict(tensor_type=dict(elem_type=TYPES[value.dtype], shape=shape)))


def _attribute(name: str, value: Any) -> dict[str, Any]:
    kinds = {float: ("FLOAT", "f"), int: ("INT", "i"), bytes: ("STRING", "s"), tuple: ("INTS", "ints")}
    kind, field = kinds[type(value)]
    return {"name": name, "type": kind, field: value}


@cache
def _model_class() -> Any:
    """``onnx.ModelProto``. Importing all of ``onnx`` takes ten times as long as building a graph."""
    package: Any = find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module.ModelProto
