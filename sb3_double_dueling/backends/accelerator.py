"""Running functions through captures of them where those can be made, and eagerly otherwise."""

import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.rng import get_rng_state, set_rng_state
from sb3_double_dueling.common.trees import as_tensor, for_each, leaves

#: Takes the arguments' arrays or tensors. It gives arrays, unless it leaves its results on a GPU.
Program = Callable[[Sequence[Any]], list[Any]]

#: A model may capture this often, and once more per CALLS_PER_CAPTURE calls.
FREE_CAPTURES = 32
CALLS_PER_CAPTURE = 1_000
#: A function keeps its captures for this many shapes of arguments.
MOST_LAYOUTS = 32
#: The thread of each run that is under way.
_TRAINING: list[int] = []
_CAPTURING = threading.RLock()


@contextmanager
def training_here() -> Iterator[None]:
    """Announce a run. Recording on a GPU changes state that all threads share, so it needs to be alone."""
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
    """The model trains correctly, but without ONNX Runtime or CUDA graphs."""


class Unsupported(RuntimeError):
    """The function does something that a capture could not repeat."""


class NoGain(Unsupported):
    """A capture would be no faster, which needs no warning."""


class Backend(NamedTuple):
    """Which way the updates run ("eager", "onnxruntime" or "cuda graph"), and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Accelerator:
    """Captures of some modules' functions. They hold for as long as the modules' snapshot does.

    :param warn: Whether to warn, once, of a function that cannot be captured.
    :param by_rows: Whether, on a CPU, each row of the results must round alike wherever it lies.
    """

    snapshot: Snapshot

    def __init__(self, warn: bool = True, by_rows: bool = False) -> None:
        self._calls = self._captures = 0
        self._warns, self._by_rows = warn, by_rows

    def start(self, snapshot: Snapshot) -> None:
        """Drop all captures, and make new ones for these modules."""
        self.snapshot, self._obstacle = snapshot, snapshot.obstacle()
        self._programs: dict[str, list[tuple[list[Any], Program | None]]] = {}
        #: Why a function is not captured, by its name.
        self.failures: dict[str, str] = {}

    def run(
        self,
        name: str,
        function: Callable[..., list[th.Tensor]],
        arguments: Sequence[Any],
        state: list[th.Tensor],
        read_at_once: bool = False,
    ) -> list[Any] | None:
        """The outputs of the captured call, which the next overwrites, or None if there is no capture.

        :param name: Together with the snapshot, says what ``function`` computes.
        :param arguments: Each is an array or a tensor, a dict of them, or None. ``function`` gets tensors.
        :param state: All the other tensors that it uses. The first is on the device to run on.
        :param read_at_once: Whether the caller reads the outputs straight away, on the CPU.
        """
        self._calls += 1
        inputs: list[Any] = []
        layout: list[Any] = []
        for part in arguments:
            if part is None:
                layout.append(None)
            elif isinstance(part, dict):  # its order may differ between calls
                inputs += part.values()
                layout.append([(key, array.shape, array.dtype) for key, array in part.items()])
            else:
                inputs.append(part)
                layout.append((part.shape, part.dtype))
        for known, program in self._programs.get(name, ()):  # comparing is quicker than hashing
            if known == layout:
                return program and program(inputs)
        try:
            program = self._capture(function, arguments, state, read_at_once)
            self.failures.pop(name, None)
        except Exception as error:  # tracers and drivers fail in many ways; eager always works
            program = None
            self._fall_back(name, error)
        self._programs[name] = [(layout, program), *self._programs.get(name, ())][:MOST_LAYOUTS]
        return program and program(inputs)

    def _capture(
        self, function: Callable, arguments: Sequence[Any], state: list[th.Tensor], read: bool
    ) -> Program:
        if self._obstacle:
            raise Unsupported(self._obstacle)
        if self._captures >= FREE_CAPTURES + self._calls // CALLS_PER_CAPTURE:
            raise Unsupported("the network or the batch size keeps changing")
        self._captures += 1
        arguments = [for_each(lambda part: as_tensor(part).contiguous().clone(), x) for x in arguments]
        # The two modules below lean on torch's internals, so only a capture imports them.
        if state[0].is_cpu:
            from sb3_double_dueling.backends.cpu import Session

            before, draws = Snapshot(self.snapshot.roots), _outside_draws()
            with th.inference_mode(False):  # later calls could not refill its tensors
                session = Session(partial(function, *arguments), leaves(*arguments), state, self._by_rows)
            if before.custom_code() and (before.changed() or _outside_draws() != draws):
                raise Unsupported("the network sets its own attributes, or draws numbers outside torch")
            return session
        from sb3_double_dueling.backends.cuda import CudaGraph, Upload

        with _CAPTURING, _leaving_no_trace(state):
            if set(_TRAINING) - {threading.get_ident()}:
                raise Unsupported("another thread is training too (use processes instead)")
            upload = Upload(leaves(*arguments), state[0].device)
            twins = iter(upload.on_gpu)
            call = partial(function, *(for_each(lambda _: next(twins), part) for part in arguments))
            # Acting is one chain of operations, so it has nothing to run side by side.
            graph = CudaGraph(call, upload, download=read, branch=not (read or self.snapshot.custom_code()))
        return lambda inputs: [part.numpy() if read else part for part in graph([*map(as_tensor, inputs)])]

    def _fall_back(self, name: str, error: Exception) -> None:
        self.failures[name] = reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if self._warns and not isinstance(error, NoGain):
            self._warns = False
            message = (
                f"Running eagerly (in plain PyTorch), which is slower: {reason}. Pass compile=False to skip "
                "the attempt."
            )
            warnings.warn(message, EagerFallbackWarning, stacklevel=2)


def _outside_draws() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


@contextmanager
def _leaving_no_trace(state: list[th.Tensor]) -> Iterator[None]:
    """Recording runs the function, which must not count."""
    rngs = get_rng_state(state[0].device)
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)
        set_rng_state(rngs, state[0].device)
