"""Recording a function of tensors as a CUDA graph, which then runs with a single launch."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate

import torch as th

from sb3_double_dueling.backends.branches import Branches

#: Lets cuDNN, cuBLAS and autograd do their lazy set-up, which must not be recorded.
WARM_UP_CALLS = 3
N_STREAMS = 4
#: Kernels are chosen by the alignment of their inputs, so keep that of a tensor of its own.
ALIGNMENT = 256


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


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Put cuBLAS's scratch memory in the graph's own pool, as ``torch.compile`` does.

    Otherwise the graph borrows it, and dropping another graph can free it (pytorch/pytorch#193402).
    """
    th._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        th._C._cuda_clearCublasWorkspaces()


class Upload:
    """Twins of some tensors in pinned memory and on a GPU, packed so that one copy moves them all."""

    def __init__(self, tensors: list[th.Tensor], device: th.device) -> None:
        starts = [0, *accumulate(-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors)]
        self._pinned_block = th.zeros(starts[-1], dtype=th.uint8, pin_memory=True)
        self._gpu_block = self._pinned_block.to(device)
        self.pinned, self.on_gpu = (
            [
                block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for start, tensor in zip(starts, tensors, strict=False)
            ]
            for block in (self._pinned_block, self._gpu_block)
        )
        th._foreach_copy_(self.pinned, tensors)
        self._gpu_block.copy_(self._pinned_block)

    def send(self) -> None:
        self._gpu_block.copy_(self._pinned_block, non_blocking=True)


class CudaGraph:
    """
    :param function: Reads ``upload.on_gpu``. Any other tensor that it uses must stay where it is.
    :param upload: Carries each call's inputs.
    :param download: Whether a call waits, and returns its outputs on the CPU.
    :param branch: Whether to run independent operations side by side. See :class:`Branches`.
    """

    def __init__(
        self, function: Callable[[], list[th.Tensor]], upload: Upload, download: bool, branch: bool
    ) -> None:
        self._upload, self._download = upload, download
        self._graph = th.cuda.CUDAGraph()
        #: The graph sets it once the host may go on: at the end, or else when the inputs have been read.
        self._released = th.cuda.Event(external=True)
        device = upload.on_gpu[0].device
        caller, streams = th.cuda.current_stream(device), [th.cuda.Stream(device) for _ in range(N_STREAMS)]

        def run() -> list[th.Tensor]:
            with Branches(streams) if branch else nullcontext():
                return function()

        streams[0].wait_stream(caller)
        try:
            # torch.cuda.graph stays on its stream if the capture fails, so this block puts it back.
            with th.cuda.stream(streams[0]):
                for _ in range(WARM_UP_CALLS):
                    run()
                with _refusing_syncs():  # a sync in the middle of a capture would spoil it
                    outputs = run()
                if download:
                    self._outputs = [output.cpu().pin_memory() for output in outputs]
                capture = th.cuda.graph(self._graph, stream=streams[0], capture_error_mode="thread_local")
                with _no_collection(), _own_workspaces(), capture:
                    self._record(run)
        finally:
            caller.wait_stream(streams[0])
        # torch does not know that a queued run will read the pinned memory, and would hand it out again.
        weakref.finalize(self, self._released.synchronize).atexit = False

    def _record(self, function: Callable[[], list[th.Tensor]]) -> None:
        self._upload.send()
        if self._download:
            for pinned, output in zip(self._outputs, function(), strict=True):
                pinned.copy_(output, non_blocking=True)
            self._released.record()
        else:
            self._released.record()
            self._outputs = function()

    def __call__(self, inputs: list[th.Tensor]) -> list[th.Tensor]:
        """Queue a run. The next call overwrites the outputs."""
        if not self._download:
            self._released.synchronize()
        th._foreach_copy_(self._upload.pinned, inputs)
        self._graph.replay()
        if self._download:
            self._released.synchronize()
        return self._outputs
