"""Compiling a function of tensors, backward pass included, to one native library.

``torch.compile`` checks guards and re-enters Python on every call, which costs more than a small net's
whole update. So the function is traced once and built ahead of time, and the library is kept on disk.
"""

import hashlib
import os
import platform
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch as th
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from sb3_double_dueling.backends.lowerings import DECOMPOSITIONS, Respelling, compute_scalars_once
from sb3_double_dueling.common.files import atomic_write

_OPTIONS = {
    "fallback_random": True,  # dropout and noise draw what they would draw eagerly
    "cpp.min_chunk_size": 32768,  # smaller loops lose more to waking threads than they gain
}


def cache_folder() -> Path:
    """Where compiled libraries are kept. It is safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sb3_double_dueling"


class _TensorsOnly(TorchFunctionMode):
    """A trace would keep, for ever, whatever values left torch while it was taken."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (th.Tensor.numpy, th.Tensor.tolist, th.Tensor.__array__):
            raise RuntimeError(f"the network calls {func.__name__}() on a tensor")
        return func(*args, **(kwargs or {}))


def trace(function: Callable[[], list[th.Tensor]], tensors: list[th.Tensor]) -> th.fx.GraphModule:
    """Run ``function``, which uses no changing tensor outside ``tensors``, and record its operations."""

    def traced(_: list[th.Tensor]) -> list[th.Tensor]:
        with _TensorsOnly(), Respelling():
            return function()

    graph = make_fx(traced, decomposition_table=DECOMPOSITIONS)(tensors)
    if any(map(_has_data_dependent_shape, graph.graph.nodes)):
        raise RuntimeError("the network makes a tensor whose size depends on the data")
    return compute_scalars_once(graph)


def _has_data_dependent_shape(node: th.fx.Node) -> bool:
    if node.target is th.ops.aten.index.Tensor:  # only a mask selects a varying number of elements
        return any(index.meta["val"].dtype == th.bool for index in node.all_input_nodes[1:])
    return th.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def compile_function(function: Callable[[], list[th.Tensor]], tensors: list[th.Tensor]) -> Callable:
    """The computation that :func:`trace` records, for any tensors of the same shapes, strides and types."""
    graph = trace(function, tensors)
    path = cache_folder() / f"{_digest(graph, tensors)}.pt2"
    if not _is_whole(path):
        _build(graph, [tensor.detach() for tensor in tensors], path)
    return th._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).run


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as package:
            return package.testzip() is None
    except Exception:  # it is missing, or damaged in one of the many ways that a zip can be
        return False


def _digest(graph: th.fx.GraphModule, tensors: list[th.Tensor]) -> str:
    constants = [getattr(graph, str(node.target)).tolist() for node in graph.graph.find_nodes(op="get_attr")]
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
    # The library is built for this processor, and a home folder may be shared between machines.
    machine = (platform.node(), th.backends.cpu.get_cpu_capability(), th.get_num_threads(), th.__version__)
    return hashlib.sha256(repr((graph.code, constants, layouts, machine, _OPTIONS)).encode()).hexdigest()[:32]


def _build(graph: th.fx.GraphModule, tensors: list[th.Tensor], path: Path) -> None:
    from torch._inductor import aoti_compile_and_package  # slow to import, and not needed on a cache hit

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, th.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations, which no caller can act on
        program = th.export.export(graph, (tensors,))
        package = aoti_compile_and_package(
            program, package_path=f"{folder}/program.pt2", inductor_configs=dict(_OPTIONS)
        )
        with open(package, "rb") as built, atomic_write(path) as kept:
            shutil.copyfileobj(built, kept)
