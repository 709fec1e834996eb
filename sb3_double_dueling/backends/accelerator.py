"""Running functions through captures of them where those can be made, and eagerly otherwise."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch as th

from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.rng import get_rng_state, set_rng_state
from sb3_double_dueling.common.trees import for_each, leaves

Program = Callable[[list[th.Tensor]], list[th.Tensor]]

#: Compiled code by what it computes, so that a later model in this process skips the trace.
_PROGRAMS: dict[Hashable, Program] = {}
#: A model may capture this often, and once more per CALLS_PER_CAPTURE calls.
FREE_CAPTURES = 8
CALLS_PER_CAPTURE = 10_000
#: The thread of each run that is under way.
_TRAINING: list[int] = []
_CAPTURING = threading.RLock()


@contextmanager
def training_here() -> Iterator[None]:
    """Announce a run. Capturing changes state that torch shares between threads, so it needs to be alone."""
    with _CAPTURING:
        _TRAINING.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _TRAINING.remove(thread)


def has_bfloat16(device: th.device) -> bool:
    """Whether this device has bfloat16 arithmetic. Apple Silicon's torch lacks the operator that tells."""
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and getattr(th.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)()


class EagerFallbackWarning(UserWarning):
    """The model trains correctly, but without compiled code or CUDA graphs."""


class Backend(NamedTuple):
    """Which way the updates run ("eager", "compiled" or "cuda graph"), and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Accelerator:
    """One model's captures. They hold for as long as its snapshot does."""

    snapshot: Snapshot

    def __init__(self) -> None:
        self._calls = self._captures = 0
        self._warned = False
        #: Why nothing is captured for the current snapshot, if that is so.
        self.failure: str | None = None

    def start(self, snapshot: Snapshot) -> None:
        """Drop all captures, and make new ones for these modules."""
        self.snapshot, self.failure = snapshot, None
        self._programs: dict[Hashable, Program] = {}
        if obstacle := snapshot.obstacle():
            self._fall_back(obstacle)

    def bind(
        self,
        name: Hashable,
        function: Callable[..., list[th.Tensor]],
        arguments: Sequence[Any],
        state: list[th.Tensor],
        read_at_once: bool = False,
    ) -> Callable[[], list[th.Tensor]] | None:
        """The captured call with these arguments, or None. Contiguous ones may be refilled between calls.

        :param name: Together with the snapshot, says what ``function`` computes.
        :param arguments: Tensors, dicts of tensors or None.
        :param state: All the other tensors that it uses. The first is on the device to run on.
        :param read_at_once: Whether the caller reads the outputs straight away, on the CPU.
        """
        self._calls += 1
        inputs = [tensor.contiguous() for tensor in leaves(*arguments)]
        key = (name, *[(tensor.shape, tensor.dtype) for tensor in inputs])
        if key not in self._programs:
            if self.failure:
                return None
            try:
                with _CAPTURING, _leaving_no_trace(state):
                    self._programs[key] = self._capture(key, function, arguments, state, read_at_once)
            except Exception as error:  # tracers, compilers and drivers fail in many ways; eager always works
                self._fall_back((str(error).strip().splitlines() or [type(error).__name__])[0])
                return None
        return partial(self._programs[key], inputs + state if state[0].is_cpu else inputs)

    def _capture(
        self, key: Hashable, function: Callable, arguments: Sequence[Any], state: list[th.Tensor], read: bool
    ) -> Program:
        if set(_TRAINING) - {threading.get_ident()}:
            raise RuntimeError("another thread is training too (use processes instead)")
        is_known = self.snapshot.custom_code() is None
        key = (key, self.snapshot.description() if is_known else object(), th.get_num_threads())
        if not (state[0].is_cpu and key in _PROGRAMS):
            if self._captures >= FREE_CAPTURES + self._calls // CALLS_PER_CAPTURE:
                raise RuntimeError("the network or the batch size keeps changing")
            self._captures += 1
        # The two modules below lean on torch's internals, so only a capture imports them.
        if not state[0].is_cpu:
            from sb3_double_dueling.backends.cuda import CudaGraph, Upload

            upload = Upload(leaves(*arguments), state[0].device)
            twins = iter(upload.on_gpu)
            call = partial(function, *(for_each(lambda _: next(twins), part) for part in arguments))
            # Acting is one chain of operations, so it has nothing to run side by side.
            return CudaGraph(call, upload, download=read, branch=is_known and not read)
        from sb3_double_dueling.backends.cpu import compile_function

        arguments = [for_each(partial(th.clone, memory_format=th.contiguous_format), x) for x in arguments]
        function(*arguments)  # it may note what its outputs mean, or set itself up
        inputs = leaves(*arguments) + state
        program = _PROGRAMS.get(key) or compile_function(partial(function, *arguments), inputs)
        return _PROGRAMS.setdefault(key, program) if is_known else program

    def _fall_back(self, reason: str) -> None:
        self.failure = reason
        if not self._warned:
            self._warned = True
            message = f"Running eagerly, which is slower: {reason}. Pass compile=False to skip the attempt."
            warnings.warn(message, EagerFallbackWarning, stacklevel=2)


@contextmanager
def _leaving_no_trace(state: list[th.Tensor]) -> Iterator[None]:
    """A capture runs its function, which must not count."""
    rngs = get_rng_state(state[0].device)
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)
        set_rng_state(rngs, state[0].device)
