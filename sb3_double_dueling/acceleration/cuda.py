"""Recording a function of tensors as a CUDA graph, which then runs with a single launch."""

from collections.abc import Callable

import torch as th

#: Lets cuDNN, cuBLAS and autograd do their lazy set-up, which must not be recorded.
WARM_UP_CALLS = 3


class CudaGraph:
    """
    :param function: Reads ``inputs``. Any other tensor that it uses must stay where it is.
    :param inputs: Tensors on the GPU, which this object takes over.
    """

    def __init__(self, function: Callable[[], list[th.Tensor]], inputs: list[th.Tensor]) -> None:
        self._inputs = inputs
        self._graph = th.cuda.CUDAGraph()
        with th.cuda.device(inputs[0].device):
            stream = th.cuda.Stream()
            stream.wait_stream(th.cuda.current_stream())
            try:
                with th.cuda.stream(stream):
                    for _ in range(WARM_UP_CALLS):
                        function()
            finally:
                th.cuda.current_stream().wait_stream(stream)
            with th.cuda.graph(self._graph, stream=stream):
                self._outputs = function()

    def __call__(self, inputs: list[th.Tensor]) -> list[th.Tensor]:
        """Queue a run and return without waiting. The next call overwrites the outputs."""
        for static, new in zip(self._inputs, inputs, strict=True):
            # torch reuses pinned memory only once the copy out of it has finished.
            static.copy_(new.pin_memory() if new.is_cpu else new, non_blocking=True)
        self._graph.replay()
        return self._outputs
