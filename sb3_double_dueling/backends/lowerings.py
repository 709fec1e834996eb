"""Other spellings of operations that cannot be traced, or whose calls cost more than their arithmetic."""

from typing import Any

import torch as th
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

#: The most multiplications in a matrix product that is fused with its neighbours, not sent to BLAS.
TINY_PRODUCT = 16384
#: The most output pixels, over the whole batch, of a convolution that is done as one matrix product.
FEW_PIXELS = 128


def _tiny_product(left: th.Tensor, right: th.Tensor) -> Any:
    if left.dtype != th.float32 or left.numel() * right.shape[1] > TINY_PRODUCT:
        return NotImplemented
    return (left.unsqueeze(2) * right).sum(dim=1)


def _tiny_affine(bias: th.Tensor, left: th.Tensor, right: th.Tensor, **scales: Any) -> Any:
    product = NotImplemented if scales else _tiny_product(left, right)
    return product if product is NotImplemented else product + bias


DECOMPOSITIONS: dict[Any, Any] = {
    th.ops.aten.mm.default: _tiny_product,
    th.ops.aten.addmm.default: _tiny_affine,
}


def _convolve(
    images: th.Tensor, weight: th.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    if images.dim() != 4 or (padding, dilation, groups) != ((0, 0), (1, 1), 1):
        return NotImplemented
    if images.shape[2:] == weight.shape[2:]:
        return F.linear(images.flatten(1), weight.flatten(1), bias)[..., None, None]
    patches = images.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    if images.requires_grad or patches[:, 0, :, :, 0, 0].numel() > FEW_PIXELS:  # unfold's gradient is slow
        return NotImplemented
    pixels = F.linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3), weight.flatten(1), bias)
    return pixels.permute(0, 3, 1, 2).contiguous()


class Respelling(TorchFunctionMode):
    """Replaces calls above autograd, which then derives the new spelling's gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.one_hot and kwargs.get("num_classes", -1) > 0:  # torch's reads the values to check them
            return (args[0].unsqueeze(-1) == th.arange(kwargs["num_classes"])).long()
        result = _convolve(*args) if func is F.conv2d and len(args) == 7 else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


def compute_scalars_once(graph: th.fx.GraphModule) -> th.fx.GraphModule:
    """Inductor would repeat a scalar's formula for each element that uses it, but stores what is strided."""

    def rank(node: th.fx.Node) -> int:
        return getattr(node.meta.get("val"), "ndim", -1)

    for node in list(graph.graph.nodes):
        is_view = getattr(node.target, "is_view", True)  # it would lose its offset
        if not is_view and rank(node) == 0 and any(rank(user) > 0 for user in node.users):
            with graph.graph.inserting_after(node):
                stored = graph.graph.call_function(th.ops.aten.as_strided.default, (node, [], []))
            node.replace_all_uses_with(stored, lambda user: rank(user) > 0)
    graph.recompile()
    return graph
