"""Running a function once, backward pass included, and writing down its operators as a graph."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from torch._decomp import decomposition_table
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_double_dueling.backends.accelerator import NoGain, Unsupported
from sb3_double_dueling.backends.graph import Graph
from sb3_double_dueling.backends.memory import Memory
from sb3_double_dueling.backends.one_hot import OneHotByComparing
from sb3_double_dueling.backends.operators import NODES, Call, Rewrites

#: The most elements in the patches of one convolution. Copying more costs more than a graph saves.
LARGEST_PATCHES = 2_000_000
#: These read only the shape of their tensor.
_SHAPE_ONLY = re.compile(r".*_like|new_.*|bernoulli_|normal_|uniform_")
#: These take values out of a tensor unseen, or depend on where its elements lie.
_UNTRACEABLE = ("numpy", "tolist", "__array__", "__float__", "__index__", "as_strided", "resize_")
#: These do so to the tensors in a list.
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
#: What these write to their first argument. Any other in-place operator has a twin that returns it.
_SOURCES: dict[str, Callable] = {
    "copy_": lambda _, source, *options: source,
    "fill_": lambda _, source: source,
    "zero_": lambda _: 0,
}


def _tensors(arguments: Sequence[Any]) -> list[th.Tensor]:
    nested = [_tensors(part) if isinstance(part, list | tuple) else [part] for part in arguments]
    return [part for parts in nested for part in parts if isinstance(part, th.Tensor)]


def _as_product(
    images: th.Tensor, weight: th.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    """A batch's convolution as one matrix product, for which ONNX Runtime also has a gradient's operators."""
    is_plain = images.dim() == 4 and (dilation, groups) == ((1, 1), 1) and isinstance(padding, tuple)
    if not is_plain or (len(images) == 1 and not th.is_grad_enabled()):
        return NotImplemented
    pixels = images.permute(0, 2, 3, 1)
    pixels = F.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0])) if any(padding) else pixels
    (count, height, width, channels), (rows, columns) = pixels.shape, weight.shape[2:]
    run = math.gcd(width, columns, stride[1])  # neighbouring pixels are copied together
    places = th.arange(count * height * width // run).view(count, height, -1)
    places = places.unfold(1, rows, stride[0]).unfold(2, columns // run, stride[1] // run)
    if places.numel() * run * channels > LARGEST_PATCHES:
        raise NoGain("torch is as fast on convolutions of this size")
    patches = pixels.reshape(-1, run * channels).index_select(0, places.flatten())
    result = F.linear(
        patches.view(-1, rows * columns * channels), weight.permute(0, 2, 3, 1).flatten(1), bias
    )
    return result.view(*places.shape[:3], -1).permute(0, 3, 1, 2)


class _AboveAutograd(TorchFunctionMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", None)
        if name in _UNTRACEABLE or name in _CONSTRUCTORS:
            read = [part for part in args if name in _UNTRACEABLE or isinstance(part, list | tuple)]
            if any(map(self._memory.varies, _tensors(read))):
                raise Unsupported(f"the network calls {name}() on a tensor")
        result = _as_product(*args) if func is F.conv2d and len(args) == 7 else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


class Trace(TorchDispatchMode):
    """Tracing changes no input and draws no random number.

    :param inputs: All the tensors that may differ between calls. Any other is a constant.
    """

    def __init__(
        self, function: Callable[[], list[th.Tensor]], inputs: list[th.Tensor], rewrites: Rewrites
    ) -> None:
        super().__init__()
        self.graph, self._rewrites = Graph(), rewrites
        self.memory = Memory(self.graph)
        #: Each fills an input with what one of the function's random operators would give.
        self.draws: list[Callable[[], object]] = []
        for tensor in inputs:
            self.memory.add_input(tensor)
        with self, _AboveAutograd(self.memory), OneHotByComparing():
            self.outputs = function()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        tensors = _tensors([*args[bool(_SHAPE_ONLY.fullmatch(name)) :], *kwargs.values()])
        varies = any(map(self.memory.varies, tensors))
        if th.Tag.nondeterministic_seeded in func.tags and not varies:
            return self._draw(func, args, kwargs)
        if not varies:
            return func(*args, **kwargs)
        with self:  # some views, such as reshape, may copy: the parts of a composite operator tell
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view or name == "_unsafe_view" or th.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if (out := args[0] if name.endswith("_") else kwargs.pop("out", None)) is None:
            return self._compute(func, name, args, kwargs)
        with self:
            result = _SOURCES.get(name) or getattr(th.ops.aten, name.removesuffix("_"))
            result = result(*args, **kwargs)
        self.memory.write(out, NODES["clone"](Call(self.memory, out), result))
        return out if self.memory.is_input(out) else out.copy_(result)

    def _compute(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            result = self._rewrites[name](*args, **kwargs) if name in self._rewrites else NotImplemented
            if result is NotImplemented and name not in NODES and func in decomposition_table:
                result = decomposition_table[func](*args, **kwargs)
        if result is not NotImplemented:
            return result
        if name not in NODES:
            raise Unsupported(f"ONNX Runtime has no counterpart of {func}")
        result = func(*args, **kwargs)
        parts = [part.contiguous() for part in _tensors([result])]
        if kwargs.pop("alpha", 1) != 1:
            raise Unsupported(f"ONNX Runtime has no counterpart of {func} with alpha")
        values = NODES[name](Call(self.memory, parts[0]), *args, **kwargs)
        for part, value in zip(parts, values if parts[1:] else [values], strict=True):
            self.memory.write(part, value)
        return tuple(parts) if parts[1:] else parts[0]

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> th.Tensor:
        """Random numbers come from torch, so that they are those of an eager run."""
        like = [part.clone() if isinstance(part, th.Tensor) else part for part in args]
        with th.random.fork_rng([]):
            drawn = func(
                *like, **kwargs | ({"generator": None} if "generator" in kwargs else {})
            ).contiguous()
        is_normal = func is th.ops.aten.randn.default  # noisy layers' draw, which is quicker in place
        self.draws.append(drawn.normal_ if is_normal else lambda: drawn.copy_(func(*like, **kwargs)))
        self.memory.add_input(drawn)
        if not func.overloadpacket.__name__.endswith("_"):
            return drawn
        self.memory.write(args[0], self.memory.read(drawn))
        return args[0].copy_(drawn)
