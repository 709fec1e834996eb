"""Calling a network for answers, faster once the calls prove to be many."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_double_dueling.backends.accelerator import Accelerator
from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.trees import as_tensor, for_each, leaves

#: A capture takes about as long as this many eager calls would have saved.
EAGER_CALLS = 50
#: A larger batch gains nothing, and its capture would hold much memory.
MOST_ROWS = 1024


def _without_gradients(function: Callable[..., list[th.Tensor]], *arguments: Any) -> list[th.Tensor]:
    with th.no_grad():
        return function(*arguments)


def nan_as_highest(values: th.Tensor) -> th.Tensor:
    """As torch's argmax takes it. ONNX Runtime's would prefer a mask's minus infinity."""
    return values.masked_fill(values.isnan(), th.inf)


class Inference:
    """Captures only on a CPU, and runs eagerly without a warning where it cannot. Threads may share it.

    :param is_private: Whether nothing but the net's numbers can change, which needs no watching. It then
        captures at once, so that its rounding does not depend on earlier calls.
    """

    def __init__(self, is_private: bool = False) -> None:
        self._is_private = is_private
        self._accelerator, self._lock = Accelerator(warn=False), threading.Lock()
        self._calls: Counter[int] = Counter()
        self._net: nn.Module | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Inference, ()  # a copy makes its own captures

    def __call__(
        self,
        net: nn.Module,
        compile: bool | str,
        name: str,
        function: Callable[..., list[th.Tensor]],
        *arguments: Any,
    ) -> list[np.ndarray]:
        """What ``function`` gives, without gradients, for batches of arrays or tensors.

        :param net: Holds all that ``function`` reads and that may change.
        :param compile: As the model's.
        :param name: Together with the net, says what ``function`` computes.
        """
        rows = len(leaves(arguments[0])[0])
        if compile and rows <= MOST_ROWS:
            with self._lock:
                self._calls[rows] += 1
                is_due = self._is_private or self._calls[rows] > EAGER_CALLS
                if is_due and self._can_capture(net, compile):
                    state = self._accelerator.snapshot.tensors
                    if outputs := self._accelerator.run(
                        name, partial(_without_gradients, function), arguments, state
                    ):
                        return [output.copy() for output in outputs]
        device = next(net.parameters(), th.empty(0)).device
        # Copies, as a layer may write to its input.
        tensors = [for_each(lambda x: as_tensor(x).to(device, copy=True), argument) for argument in arguments]
        return [result.numpy(force=True) for result in _without_gradients(function, *tensors)]

    def _can_capture(self, net: nn.Module, compile: bool | str) -> bool:
        if self._net is None:
            self._net, snapshot = net, Snapshot([net])
            self._accelerator.start(snapshot)
            self._is_known, self._on_cpu = (
                not snapshot.custom_code(),
                any(x.is_cpu for x in snapshot.tensors[:1]),
            )
        elif not self._is_private and (self._net is not net or self._accelerator.snapshot.changed()):
            self._net = None
            self._calls.clear()
            return False
        return self._on_cpu and (self._is_known or compile is True)
