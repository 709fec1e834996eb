"""torch's operators as ONNX nodes. Autograd has derived the backward pass by the time that they are called.

``NODES`` has those that become a node, and ``REWRITES`` those that are spelt with others. For any other,
torch's own decompositions are tried.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_double_dueling.backends.accelerator import Unsupported
from sb3_double_dueling.backends.graph import Value
from sb3_double_dueling.backends.memory import Memory

Operand = th.Tensor | float
#: Each gives its result, or NotImplemented to leave the operator as it is.
Rewrites = dict[str, Callable[..., Any]]
#: ONNX Runtime broadcasts row by row, which is slow for many short rows.
FEW_ELEMENTS, SHORT_ROW = 512, 8


class Call:
    """One call of an operator, whose result is shaped like ``out``."""

    def __init__(self, memory: Memory, out: th.Tensor) -> None:
        self.graph, self.read, self.shape, self.dtype = memory.graph, memory.read, tuple(out.shape), out.dtype

    def node(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        return self.graph.add(kind, inputs, self.shape, self.dtype, **attributes)

    def operand(self, operand: Operand, dtype: th.dtype | None = None) -> Value:
        if isinstance(operand, th.Tensor):
            return self.read(operand, dtype or self.dtype, expand=False)
        return self.graph.constant(operand, dtype or self.dtype)

    def _widened(self, value: Value, width: int) -> Value:
        if value.shape[-1:] != (1,):
            return value
        return self.graph.add("Concat", [value] * width, (*value.shape[:-1], width), value.dtype, axis=-1)

    def broadcasting(self, kind: str, *inputs: Value) -> Value:
        """An elementwise node. Its result may be in another shape than ``out``."""
        graph, shape = self.graph, np.broadcast_shapes(*(value.shape for value in inputs))
        if math.prod(shape) < math.prod(self.shape):
            return graph.expand(graph.add(kind, inputs, shape, self.dtype), self.shape)
        full = [graph.as_made(value).shape for value in inputs if value.shape]
        if shape[-1:] == (1,) and math.prod(shape) > FEW_ELEMENTS:
            inputs, shape = tuple(graph.reshape(value, value.shape[:-1]) for value in inputs), shape[:-1]
        elif math.prod(shape) > FEW_ELEMENTS and shape[-1] <= SHORT_ROW:
            inputs = tuple(self._widened(value, shape[-1]) for value in inputs)
        elif full and all(math.prod(part) == math.prod(shape) for part in full):  # any shape will do
            shape = max(full, key=full.count)
            inputs = tuple(graph.reshape(value, shape) if value.shape else value for value in inputs)
        return graph.add(kind, inputs, shape, self.dtype)


def _elementwise(kind: str, call: Call, *operands: Operand) -> Value:
    kind = {"Mul": "And", "Add": "Or"}.get(kind, kind) if call.dtype == th.bool else kind
    return call.broadcasting(kind, *map(call.operand, operands))


def _comparison(kind: str, call: Call, left: th.Tensor, right: Operand) -> Value:
    dtype = th.result_type(left, right)
    return call.broadcasting(kind, call.operand(left, dtype), call.operand(right, dtype))


def _copy(call: Call, source: Operand, *_: Any, **__: Any) -> Value:
    return call.graph.expand(call.operand(source), call.shape)


def _reduction(
    kind: str, call: Call, tensor: th.Tensor, axes: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    if tensor.numel() == math.prod(call.shape):
        return call.read(tensor, call.dtype)
    axes = call.graph.constant([axes] if isinstance(axes, int) else axes or range(tensor.dim()))
    return call.node(kind, call.read(tensor, call.dtype), axes, keepdims=int(keepdim))


def _best(kind: str, call: Call, tensor: th.Tensor, axis: int | None = None, keepdim: bool = False) -> Value:
    value = call.graph.reshape(call.read(tensor), [tensor.numel()] if axis is None else tensor.shape)
    return call.node(kind, value, axis=axis or 0, keepdims=int(keepdim and axis is not None))


def _product(call: Call, left: th.Tensor, right: th.Tensor, *bias: th.Tensor) -> Value:
    if left.shape[1] == 1 and not bias:
        return _elementwise("Mul", call, left, right)
    turned = [not part.is_contiguous() and part.T.is_contiguous() for part in (left, right)]
    parts = [call.read(part.T if turn else part) for part, turn in zip((left, right), turned, strict=True)]
    return call.node("Gemm", *parts, *map(call.operand, bias), transA=int(turned[0]), transB=int(turned[1]))


def _scatter(
    call: Call, base: th.Tensor, axis: int, index: th.Tensor, source: Operand, **options: Any
) -> Value:
    if isinstance(source, th.Tensor):
        source = source[tuple(map(slice, index.shape))]
    updates = call.graph.expand(call.operand(source), index.shape)
    return call.node("ScatterElements", call.read(base), call.read(index), updates, axis=axis, **options)


def _places(call: Call, indices: Sequence[th.Tensor | None]) -> Value:
    """Indices of the leading axes, stacked on a last axis."""
    if any(index is None or index.dtype != th.int64 for index in indices):
        raise Unsupported(
            "the network makes a tensor whose size depends on the data, or indexes a later axis"
        )
    parts = [call.read(index.unsqueeze(-1)) for index in th.broadcast_tensors(*indices)]
    return call.graph.add("Concat", parts, (*parts[0].shape[:-1], len(parts)), th.int64, axis=-1)


def _index_put(
    call: Call, base: th.Tensor, indices: list, source: th.Tensor, accumulate: bool = False
) -> Value:
    places = _places(call, indices)
    updates = call.read(source.expand(*places.shape[:-1], *base.shape[len(indices) :]), call.dtype)
    return call.node(
        "ScatterND", call.read(base), places, updates, reduction=b"add" if accumulate else b"none"
    )


def _convolution(
    call: Call,
    images: th.Tensor,
    weight: th.Tensor,
    bias: th.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
) -> Value:
    parts = [call.read(part) for part in (images, weight, bias) if part is not None]
    options = dict(
        strides=stride, pads=padding, dilations=dilation, **{"output_padding": extra} if transposed else {}
    )
    sizes = {name: tuple(size * ((images.dim() - 2) // len(size))) for name, size in options.items()}
    sizes["pads"] *= 2
    return call.node("ConvTranspose" if transposed else "Conv", *parts, group=groups, **sizes)


def _pad(call: Call, tensor: th.Tensor, widths: list[int], value: float = 0) -> Value:
    pairs = np.reshape(widths + [0] * (2 * tensor.dim() - len(widths)), (-1, 2))[::-1]
    return call.node("Pad", call.read(tensor), call.graph.constant(pairs.T.flatten()), call.operand(value))


def _layer_norm(
    call: Call, tensor: th.Tensor, shape: list[int], gain: Any, bias: Any, eps: float
) -> list[Value]:
    """The result, and the mean and the inverse spread that the backward pass reads."""
    parts = [
        call.read(x)
        for x in (tensor, tensor.new_ones(shape) if gain is None else gain, bias)
        if x is not None
    ]
    result = call.node("LayerNormalization", *parts, axis=-len(shape), epsilon=eps)
    row = (*call.shape[: -len(shape)], *[1] * len(shape))
    return [result, *(call.graph.further_output(result, index, row) for index in (1, 2))]


_SAME_NAME = "Abs Add Cos Div Erf Exp Floor Log Mul Neg Pow Reciprocal Relu Sigmoid Sign Sin Sqrt Sub Tanh"
_ELEMENTWISE = {kind.lower(): kind for kind in _SAME_NAME.split()}
_ELEMENTWISE |= dict(maximum="Max", minimum="Min", logical_not="Not", logical_and="And", logical_or="Or")
_COMPARISONS = dict(eq="Equal", lt="Less", le="LessOrEqual", gt="Greater", ge="GreaterOrEqual")
_REDUCTIONS = dict(sum="ReduceSum", mean="ReduceMean", amax="ReduceMax", amin="ReduceMin")

NODES: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, kind) for name, kind in _ELEMENTWISE.items()},
    **{name: partial(_comparison, kind) for name, kind in _COMPARISONS.items()},
    **{name: partial(_reduction, kind) for name, kind in _REDUCTIONS.items()},
    "clone": _copy,
    "_to_copy": _copy,
    "copy": lambda call, _, source, *options: _copy(call, source),
    "where": lambda call, test, *sides: call.broadcasting(
        "Where", call.operand(test, th.bool), *map(call.operand, sides)
    ),
    "clamp": lambda call, *operands: call.broadcasting("Clip", *map(call.operand, operands)),
    "gelu": lambda call, x, approximate="none": call.node(
        "Gelu", call.read(x), approximate=approximate.encode()
    ),
    "_prelu_kernel": lambda call, x, slopes: call.node("PRelu", call.read(x), call.operand(slopes)),
    "leaky_relu": lambda call, x, slope=0.01: call.node("LeakyRelu", call.read(x), alpha=float(slope)),
    "_softmax": lambda call, x, axis, _: call.node("Softmax", call.read(x), axis=axis),
    "_log_softmax": lambda call, x, axis, _: call.node("LogSoftmax", call.read(x), axis=axis),
    "linalg_vector_norm": lambda call, x, *_: call.node("ReduceL2", call.read(x), keepdims=0),
    "argmax": partial(_best, "ArgMax"),
    "argmin": partial(_best, "ArgMin"),
    "mm": _product,
    "addmm": lambda call, bias, left, right: _product(call, left, right, bias),
    "bmm": lambda call, *sides: call.node("MatMul", *map(call.read, sides)),
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "cat": lambda call, parts, axis=0: call.node(
        "Concat", *[call.read(x, call.dtype) for x in parts if x.numel()], axis=axis
    ),
    "gather": lambda call, x, axis, index, **_: call.node(
        "GatherElements", call.read(x), call.read(index), axis=axis
    ),
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduction=b"add"),
    "index_select": lambda call, x, axis, index: call.node(
        "Gather", call.read(x), call.read(index.flatten()), axis=axis
    ),
    "constant_pad_nd": _pad,
    "index": lambda call, x, indices: call.node("GatherND", call.read(x), _places(call, indices)),
    "index_put": _index_put,
}


def _scaled(operator: Callable, left: th.Tensor, right: Operand, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else operator(left, right * alpha)


def _power(base: Operand, exponent: Operand) -> Any:
    quick: dict[float, Callable] = {0.5: th.sqrt, 1: th.clone, 2: lambda x: x * x, 3: lambda x: x * x * x}
    if isinstance(base, th.Tensor) and not isinstance(exponent, th.Tensor) and exponent in quick:
        return quick[exponent](base.to(th.result_type(base, exponent)))
    return NotImplemented


def _clamp(tensor: th.Tensor, min: Operand | None = None, max: Operand | None = None) -> Any:
    if isinstance(min, int | float) and isinstance(max, int | float):
        return NotImplemented
    for operator, bound in ((th.maximum, min), (th.minimum, max)):
        tensor = (
            tensor
            if bound is None
            else operator(tensor, th.as_tensor(bound, dtype=th.result_type(tensor, bound)))
        )
    return tensor


def _extreme(values: Callable, places: Callable, tensor: th.Tensor, *args: Any) -> Any:
    return (values(tensor, *args), places(tensor, *args)) if args else values(tensor)


def _logical(operator: Callable, *operands: th.Tensor) -> Any:
    return operator(*operands) if operands[0].dtype == th.bool else NotImplemented


def _column_sums(tensor: th.Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """A bias's gradient, which a matrix product gives five times as fast."""
    if (tensor.dim(), axes, keepdim, tensor.dtype, dtype) != (2, [0], True, th.float32, None):
        return NotImplemented
    return th.ones(1, len(tensor)) @ tensor


def _variance(
    tensor: th.Tensor, axes: Any = None, correction: Any = None, keepdim: bool = False
) -> th.Tensor:
    squares = (tensor - tensor.mean(axes, True)).square().sum(axes, keepdim)
    return squares / (tensor.numel() / squares.numel() - (1 if correction is None else correction))


def _norm(tensor: th.Tensor, order: float = 2, axes: Any = None, keepdim: bool = False) -> Any:
    if (order, axes, keepdim) == (2, None, False):  # the node is quick only over all axes
        return NotImplemented
    if math.isinf(order):
        return (th.amax if order > 0 else th.amin)(tensor.abs(), axes or (), keepdim)
    return (tensor if order == 2 else tensor.abs()).pow(order).sum(axes, keepdim).pow(1 / order)


def _slice_scatter(base: th.Tensor, source: th.Tensor, *args: Any) -> th.Tensor:
    th.ops.aten.slice(result := base.clone(), *args).copy_(source)
    return result


def _index_add(base: th.Tensor, axis: int, index: th.Tensor, source: th.Tensor) -> Any:
    """The node indexes only leading axes."""
    if axis == 0:
        return NotImplemented
    return base.transpose(0, axis).index_add(0, index, source.transpose(0, axis)).transpose(0, axis)


def _smooth_l1(left: th.Tensor, right: th.Tensor, reduction: int = 1, beta: float = 1.0) -> Any:
    slope = (left - right).clamp(-1, 1)
    return NotImplemented if (reduction, beta) != (0, 1) else slope * (left - right - 0.5 * slope)


def _smooth_l1_backward(gradient: th.Tensor, left: th.Tensor, right: th.Tensor, *options: float) -> Any:
    return NotImplemented if options != (0, 1) else gradient * (left - right).clamp(-1, 1)


REWRITES: Rewrites = {
    "add": partial(_scaled, th.add),
    "sub": partial(_scaled, th.sub),
    "pow": _power,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "expm1": lambda x: x.exp() - 1,
    "log1p": lambda x: (x + 1).log(),
    "ne": lambda left, right: ~(left == right),
    "clamp": _clamp,
    "max": partial(_extreme, th.amax, th.argmax),
    "min": partial(_extreme, th.amin, th.argmin),
    "bitwise_not": partial(_logical, th.logical_not),
    "bitwise_and": partial(_logical, th.logical_and),
    "bitwise_or": partial(_logical, th.logical_or),
    "index_add": _index_add,
    "slice_scatter": _slice_scatter,
    "sum": _column_sums,
    "var": _variance,
    "linalg_vector_norm": _norm,
    # ONNX Runtime's Where is slow, and torch's decompositions of these would use it.
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "threshold_backward": lambda gradient, x, threshold: gradient * (x > threshold),
}


def _sum_by_rows(tensor: th.Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """ONNX Runtime's order of adding follows the shape, and the rows' alignment to four floats."""
    if not axes or tensor.dim() < 2 or (tensor.dtype, dtype) != (th.float32, None):
        return NotImplemented
    *others, axis = sorted(axis % tensor.dim() for axis in axes)
    length, after = tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])
    if others:
        return tensor.sum(axis, keepdim).sum(others, keepdim)
    shape = [*tensor.shape[:axis], *[1] * keepdim, *tensor.shape[axis + 1 :]]
    if after > 1 and length > 1:
        blocks = tensor.reshape(-1, length, after)
        return th.bmm(th.ones(len(blocks), 1, length), blocks).view(shape)
    padding = -length % 4 if length > 4 else 0
    if length == 1 or (tensor.dim() == 2 and not padding):
        return NotImplemented
    rows = tensor.reshape(-1, length)
    return (th.constant_pad_nd(rows, (0, padding)) if padding else rows).sum(1).view(shape)


def _mean_by_rows(tensor: th.Tensor, axes: Any = None, keepdim: bool = False) -> Any:
    if not axes:
        return NotImplemented
    return tensor.sum(axes, keepdim) / math.prod(tensor.shape[axis] for axis in axes)


def _in_whole_vectors(operator: Callable, tensor: th.Tensor) -> Any:
    """The elements that do not fill a vector register would go through another approximation."""
    if not (padding := -tensor.numel() % 16):
        return NotImplemented
    return operator(th.constant_pad_nd(tensor.flatten(), (0, padding)))[:-padding].view(tensor.shape)


#: With these, a row's result has the same bits wherever it lies, and however many rows there are.
BY_ROWS: Rewrites = {"sum": _sum_by_rows, "mean": _mean_by_rows}
BY_ROWS |= {name: partial(_in_whole_vectors, getattr(th, name)) for name in ("log", "sin", "cos")}
