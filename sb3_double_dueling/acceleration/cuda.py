"""Recording a function of tensors as a CUDA graph, which then runs with a single launch."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch as th

#: Lets cuDNN, cuBLAS and autograd do their lazy set-up, which must not be recorded.
WARM_UP_CALLS = 3


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    mode = th.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        th.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            th.cuda.set_sync_debug_mode(mode)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an older model's graph would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraph:
    """
    :param function: Reads ``inputs``. Any other tensor that it uses must stay where it is.
    :param inputs: Tensors on the GPU, which this object takes over.
    """

    def __init__(self, function: Callable[[], list[th.Tensor]], inputs: list[th.Tensor]) -> None:
        self._inputs = inputs
        self._graph = th.cuda.CUDAGraph()
        caller, side = th.cuda.current_stream(inputs[0].device), th.cuda.Stream(inputs[0].device)
        side.wait_stream(caller)
        try:
            # torch.cuda.graph stays on its stream if the capture fails, so this block puts it back.
            with th.cuda.stream(side):
                for _ in range(WARM_UP_CALLS):
                    function()
                with _refusing_syncs():  # a sync in the middle of a capture would spoil it
                    function()
                with _no_collection(), th.cuda.graph(self._graph, stream=side):
                    self._outputs = function()
        finally:
            caller.wait_stream(side)

    def __call__(self, inputs: list[th.Tensor]) -> list[th.Tensor]:
        """Queue a run and return without waiting. The next call overwrites the outputs."""
        for static, new in zip(self._inputs, inputs, strict=True):
            # torch reuses pinned memory only once the copy out of it has finished.
            static.copy_(new.pin_memory() if new.is_cpu else new, non_blocking=True)
        self._graph.replay()
        return self._outputs
