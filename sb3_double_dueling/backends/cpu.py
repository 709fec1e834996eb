"""Running a traced function in ONNX Runtime, which needs no compiler and reads torch's memory as it lies."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch as th

from sb3_double_dueling.backends.graph import TYPES
from sb3_double_dueling.backends.operators import BY_ROWS, REWRITES
from sb3_double_dueling.backends.tracing import Trace

# Its builds report their use to their maker unless told not to, and the first report is made on loading.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as ort

ort.disable_telemetry_events()

#: With fewer multiplications than this in a call, handing work to other threads costs more than it saves.
THREADED_WORK = 15_000_000


class Session:
    """Does what ``function`` does, to the same tensors. Each call overwrites the last one's outputs.

    :param arguments: The tensors that each call fills.
    :param state: All the others that ``function`` uses and that may change. Their memory must not move.
    :param by_rows: Whether each row of the results must round alike wherever it lies.
    """

    def __init__(
        self,
        function: Callable[[], list[th.Tensor]],
        arguments: list[th.Tensor],
        state: list[th.Tensor],
        by_rows: bool = False,
    ) -> None:
        trace = Trace(function, arguments + state, REWRITES | (BY_ROWS if by_rows else {}))
        changes = trace.memory.changed_inputs()
        model, inputs, results = trace.graph.serialize(
            [*map(trace.memory.read, trace.outputs), *(value for _, value in changes)]
        )
        self._arguments, self._draws = [tensor.numpy() for tensor in arguments], trace.draws
        self._inputs = [trace.graph.inputs[value] for value in inputs]
        outputs = [th.empty(output.shape, dtype=output.dtype) for output in trace.outputs]
        self._outputs = [output.numpy() for output in outputs]
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []
        for storage, _ in changes:
            is_read = any(storage.data_ptr() == tensor.data_ptr() for tensor in self._inputs)
            outputs.append(th.empty_like(storage) if is_read else storage)
            self._copies += [(storage.numpy(), outputs[-1].numpy())] if is_read else []

        options = ort.SessionOptions()
        options.intra_op_num_threads = th.get_num_threads() if trace.graph.work() > THREADED_WORK else 1
        options.log_severity_level = 4  # errors are raised
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch has threads of its own
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        binding, self._written = session.io_binding(), outputs
        for bind, values, tensors in [
            (binding.bind_input, inputs, self._inputs),
            (binding.bind_output, results, outputs),
        ]:
            for value, tensor in zip(values, tensors, strict=True):
                bind(value.name, "cpu", 0, TYPES[value.dtype], value.shape, tensor.data_ptr())
        # The public method's checks take a quarter as long as a small net's pass.
        self._run = partial(session._sess.run_with_iobinding, binding._iobinding, None)
        self._run()  # some faults show only now, while the caller can still fall back

    def __call__(self, arguments: Sequence[np.ndarray | th.Tensor]) -> list[np.ndarray]:
        for index, staged in enumerate(self._arguments):
            staged[...] = arguments[index]
        for draw in self._draws:
            draw()
        self._run()
        for old, new in self._copies:
            old[...] = new
        return self._outputs
