"""Running a function through a capture of it where one can be made, and eagerly otherwise."""

import pickle
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch as th

from sb3_double_dueling.acceleration.cpu import Program, compile_function
from sb3_double_dueling.acceleration.cuda import CudaGraph, Upload
from sb3_double_dueling.acceleration.watch import Watch
from sb3_double_dueling.common.rng import get_rng_state, set_rng_state
from sb3_double_dueling.common.trees import for_each, leaves

#: Compiled code by what it computes, so that a later model in this process skips the trace.
_PROGRAMS: dict[Hashable, Program] = {}
#: A run may capture this often, and once more per CALLS_PER_CAPTURE calls.
FREE_CAPTURES = 8
CALLS_PER_CAPTURE = 10_000


#: The thread of each ``learn()`` that is under way.
_LEARNING: list[int] = []
_CAPTURING = threading.RLock()


@contextmanager
def learning() -> Iterator[None]:
    """Announce a run. Capturing changes state that torch shares between threads, so it needs to be alone."""
    with _CAPTURING:
        _LEARNING.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _LEARNING.remove(thread)


class EagerFallbackWarning(UserWarning):
    """The model trains correctly, but without compiled code or CUDA graphs."""


class Allowance:
    """One model's count of captures, which keeps a net that never stops changing from compiling for ever."""

    def __init__(self) -> None:
        self.calls = self.captures = 0
        self._warned = False

    def spend(self) -> None:
        if self.captures >= FREE_CAPTURES + self.calls // CALLS_PER_CAPTURE:
            raise RuntimeError("the network or the batch size keeps changing")
        self.captures += 1

    def fall_back(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            message = f"Running eagerly, which is slower: {reason}. Pass compile=False to skip the attempt."
            warnings.warn(message, EagerFallbackWarning, stacklevel=2)


class Runner:
    """
    :param function: Takes tensors, dicts of tensors or None, and returns a list of tensors.
    :param name: Together with the networks' description, says what ``function`` computes.
    :param watch: Covers the networks that it uses. Once they change, this runner must be dropped.
    :param state: All the tensors that it uses, but for its arguments.
    :param allowance: Limits the captures.
    :param read_at_once: Whether the caller reads the outputs straight away, on the CPU.
    """

    def __init__(
        self,
        function: Callable[..., list[th.Tensor]],
        name: Hashable,
        watch: Watch,
        state: list[th.Tensor],
        allowance: Allowance,
        read_at_once: bool = False,
    ) -> None:
        self._function, self._name, self._watch, self._allowance = function, name, watch, allowance
        self._state, self._read_at_once = state, read_at_once
        self._device = self._state[0].device
        self._on_cpu = self._device.type == "cpu"
        self._programs: dict[Hashable, Program | None] = {}

    def __call__(self, arguments: Sequence[Any], capture: bool) -> list[th.Tensor]:
        return self.bind(arguments, capture)()

    def bind(self, arguments: Sequence[Any], capture: bool) -> Callable[[], list[th.Tensor]]:
        """The call with these arguments. If they are contiguous, they may be refilled between calls."""
        if capture:
            self._allowance.calls += 1
            inputs = [tensor.contiguous() for tensor in leaves(*arguments)]
            signature = tuple([(tensor.shape, tensor.dtype) for tensor in inputs])
            if signature not in self._programs:
                with _CAPTURING:
                    self._programs[signature] = self._try_to_capture(arguments, signature)
            program = self._programs[signature]
            if program is not None:
                return partial(program, inputs + self._state if self._on_cpu else inputs)
        return partial(self._function if self._on_cpu else self._call_on_device, *arguments)

    def _call_on_device(self, *arguments: Any) -> list[th.Tensor]:
        return self._function(*(for_each(lambda tensor: tensor.to(self._device), part) for part in arguments))

    def _try_to_capture(self, arguments: Sequence[Any], signature: Hashable) -> Program | None:
        if self._watch.changed():  # since it was made, so this runner is about to be dropped
            return None
        try:
            if set(_LEARNING) - {threading.get_ident()}:
                raise RuntimeError("another thread is training too (use processes instead)")
            self._watch.start_capture()
            with self._leaving_no_trace():
                return self._compile(arguments, signature) if self._on_cpu else self._record(arguments)
        except Exception as error:  # tracers, compilers and drivers fail in many ways, and eager always works
            self._allowance.fall_back(error)
            return None

    def _record(self, arguments: Sequence[Any]) -> Program:
        self._allowance.spend()
        upload = Upload(leaves(*arguments), self._device)
        twins = iter(upload.on_gpu)
        call = partial(self._function, *(for_each(lambda _: next(twins), part) for part in arguments))
        self._check_is_pure(call)
        # Acting is one chain of operations, so it has nothing to run side by side.
        branch = not self._read_at_once and self._watch.description() is not None
        return CudaGraph(call, upload, self._read_at_once, branch)

    def _compile(self, arguments: Sequence[Any], signature: Hashable) -> Program:
        copy = partial(th.clone, memory_format=th.contiguous_format)
        arguments = [for_each(copy, part) for part in arguments]
        call, inputs = partial(self._function, *arguments), leaves(*arguments)
        description = self._watch.description()
        key = (self._name, description, signature, th.get_num_threads())
        if key not in _PROGRAMS:
            self._allowance.spend()
        self._check_is_pure(call)  # it also lets the function set itself up
        if key in _PROGRAMS:
            return _PROGRAMS[key]
        program = compile_function(call, inputs + self._state)
        if description is not None:
            _PROGRAMS[key] = program
        return program

    def _check_is_pure(self, call: Callable[[], Any]) -> None:
        """A capture replays tensor operations, and would drop whatever else a forward pass does."""

        def python_rngs() -> bytes:
            state = get_rng_state(th.device("cpu"))
            return pickle.dumps((state["python"], state["numpy"]))

        before = python_rngs()
        call()
        if python_rngs() != before:
            raise RuntimeError("the network draws random numbers outside torch")
        if self._watch.changed():
            self._watch.undo_assignments()
            raise RuntimeError("the network changes its own attributes as it runs")

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        rngs = get_rng_state(self._device)
        saved = [(tensor, tensor.detach().clone(), tensor.grad) for tensor in self._state if tensor.is_leaf]
        try:
            yield
        finally:
            for tensor, value, gradient in saved:
                tensor.detach().copy_(value)
                tensor.grad = gradient
            set_rng_state(rngs, self._device)
