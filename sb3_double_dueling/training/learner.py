"""The owner of the weights, the target and the optimizer. It knows no env, logger or buffer."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import polyak_update
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.backends import Accelerator, Backend
from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.trees import Arrays, Tensors, as_tensor, for_each
from sb3_double_dueling.heads import noise, noise_sizes
from sb3_double_dueling.training.adam import HeldAdam, is_plain_adam, pieces
from sb3_double_dueling.training.outputs import NonFiniteError
from sb3_double_dueling.training.settings import Settings
from sb3_double_dueling.training.update import Inputs, Scalars, Structure, Weights, gradients, update

# In units of the time that capturing saves on one update: 1 to 3 ms, and a sixth of that on a step.
# Capturing takes up to half a second.
BREAK_EVEN = 200
STEPS_PER_UPDATE_SAVED = 6


class Learner:
    """Runs the update and the greedy choice, through a capture of each where that is safe and pays.

    Call :meth:`use` first, and again whenever other code may have changed one of its arguments.
    """

    def __init__(self) -> None:
        #: Whether the run is long enough for ``compile="auto"``. None until :meth:`plan`.
        self.pays: bool | None = None
        self._backend = Backend("eager", "nothing has been trained yet")
        self._accelerator, self._captures = Accelerator(), False
        self._source: tuple[Any, ...] = ()
        self._filled: tuple[Any, ...] = ()
        self._work_done = 0.0
        self._unread: list[Any] = []
        self._unused: list[str] = []
        #: Whether an unread update is known to have been left out. A GPU's metrics alone may tell.
        self.has_skipped = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Learner, (), {"pays": self.pays}  # a copy makes its own captures

    @property
    def backend(self) -> Backend:
        failure = self._captures and self._accelerator.failures.get("update")
        return Backend("eager", failure) if failure else self._backend

    def plan(self, device: th.device, n_updates: float, n_steps: float = 0) -> None:
        """Decide whether capturing pays. Earlier updates count too, so a loop of short runs does at last."""
        work = self._work_done + n_updates + n_steps / STEPS_PER_UPDATE_SAVED
        self.pays = work >= BREAK_EVEN and device.type in ("cpu", "cuda")

    def use(self, structure: Structure, optimizer: th.optim.Optimizer, settings: Settings) -> None:
        """Work with these as they are now. The weights are the networks' own."""
        for net in (structure.online, structure.target):
            if net.training:
                net.eval()
        source = (
            structure,
            optimizer,
            settings.double,
            settings.compile,
            settings.compile == "auto" and self.pays,
        )
        is_stale = source != self._source or self._snapshot.changed()
        if is_stale or (self._captures and self._adam and self._adam.counts_differ()):
            self._set_up(structure, optimizer, settings)
            self._source = source
        self._settings = settings

    def set_scalars(self, rate: float, clip: float | None) -> None:
        """The optimizer's learning rate and the gradient's largest norm, for the next updates."""
        if self._filled != (values := (float(rate), clip)):
            self._filled = values
            self._scalars.rate.fill_(values[0])
            self._scalars.clip.fill_(math.inf if clip is None else clip)

    def _set_up(self, structure: Structure, optimizer: th.optim.Optimizer, settings: Settings) -> None:
        online, self._optimizer = structure.online.eval(), optimizer
        online.zero_grad()  # or the optimizer would go on applying a frozen weight's last gradient
        self._device = next(online.parameters()).device
        self.on_cpu = self._device.type == "cpu"
        self._weights: Weights = {name: w for name, w in online.named_parameters() if w.requires_grad}
        weights = list(self._weights.values())
        self._adam = adam = HeldAdam(optimizer, weights) if is_plain_adam(optimizer, weights) else None
        modules = [online, structure.target.eval(), structure.objective.to(self._device)]
        self._gradient = th.cat([th.zeros_like(weight).flatten() for weight in weights] or [th.zeros(0)])
        own = [self._gradient, *(adam.moments if adam else ())]
        self._snapshot = snapshot = Snapshot(modules, optimizer if adam else None, own)
        self._structure = structure._replace(
            own_weights=True, has_modes=snapshot.has_modes(), noise_sizes=noise_sizes(online)
        )
        self._gradients, self._statistics = pieces(self._gradient, weights), running_statistics(online)
        # Tensors, so that a captured update sees their later values.
        rate, clip = (th.zeros((), device=self._device) for _ in range(2))
        scale = online.get_buffer("scaler.returns.scale") if settings.normalize_rewards else None
        self._scalars, self._filled = Scalars(rate, clip, settings.double, scale), ()
        self._state = [*snapshot.tensors, rate, clip, *own]
        self._backend = self._choose(settings.compile)
        self._captures = self._backend.name != "eager"
        if self._captures:
            self._accelerator.start(snapshot)

    def _choose(self, compile: bool | str) -> Backend:
        if compile is False:
            return Backend("eager", "compile=False")
        if self._structure.mixed_precision and self._device.type == "cpu":
            return Backend("eager", "only torch has bfloat16 arithmetic on a CPU")
        if compile == "auto" and not self.pays:
            return Backend("eager", "the run is too short to be worth compiling")
        if compile == "auto" and (name := self._snapshot.custom_code()):
            return Backend("eager", f"{name} is custom code, which is compiled only with compile=True")
        reason = "the run is long enough to be worth compiling" if compile == "auto" else "compile=True"
        return Backend("onnxruntime" if self._device.type == "cpu" else "cuda graph", reason)

    def update(self, batch: Sequence[Any], eagerly: bool = False) -> np.ndarray | th.Tensor:
        """Take one gradient step, unless the gradient is not finite. Return each sample's TD error.

        :param batch: The fields of a ``td.Batch``, as arrays or tensors.
        """
        adam, outputs, on_cpu = self._adam, None, self.on_cpu
        if adam is None:
            self._optimizer.zero_grad()  # it may hold another network's weights too
        if self._captures and not eagerly:
            inside = None if on_cpu else adam  # on a CPU no graph of Adam is as fast as torch's kernel
            outputs = self._accelerator.run("update", partial(self._step, inside), batch, self._state)
        metrics, errors = outputs or self._step(None, *self._on_device(batch))
        self._unread.append(metrics.tolist() if on_cpu else metrics.clone())
        self._work_done += 1
        is_plain = adam is not None and not self._unused  # torch leaves a weight with no gradient alone
        if not is_plain or next(iter(self._weights.values())).grad is not self._gradients[0]:
            # Freed now, a large net's gradients would go back to the system and be paged in again.
            self._spent = [weight.grad for weight in self._weights.values()]
            for (name, weight), gradient in zip(self._weights.items(), self._gradients, strict=True):
                weight.grad = None if name in self._unused else gradient
        has_stepped = outputs and is_plain and not on_cpu
        if has_stepped:
            return errors
        if not math.isfinite(self._unread[-1][self._metric_names.index("grad_norm")]):
            if outputs and on_cpu:  # where a graph multiplies an infinity by 0, torch may drop it
                self._unread.pop()
                return self.update(batch, eagerly=True)
            self.has_skipped = True
        elif adam and is_plain:
            adam.step(self._gradients, self._optimizer.param_groups[0]["lr"], on_cpu and bool(outputs))
        else:
            self._optimizer.step()
        return errors

    def _step(self, adam: HeldAdam | None, *fields: Any) -> list[th.Tensor]:
        """Run the pure update and keep its results. Without ``adam``, it stops at the gradient."""
        inputs, structure = Inputs({}, td.Batch(*fields), self._scalars), self._structure
        statistics = [buffer.clone() for buffer in self._statistics]
        changes: list[tuple[th.Tensor, th.Tensor]] = []
        if adam is None:
            _, self._unused, report = gradients(self._weights, structure, inputs, out=self._gradient)
        else:
            result = update(self._weights, adam.moments, adam.adam, structure, inputs)
            weights, moments, gradient, self._unused, report = result
            if not self._unused:
                changes += zip(self._weights.values(), weights.values(), strict=True)
                changes += zip(adam.moments, moments, strict=True)
            changes.append((self._gradient, gradient))
        for buffer, before in zip(self._statistics, statistics, strict=True):
            changes.append((buffer, th.where(report.metrics["grad_norm"].isfinite(), buffer, before)))
        for old, new in changes:
            old.detach().copy_(new)
        self._metric_names = list(report.metrics)
        return [th.stack(list(report.metrics.values())), report.errors]

    def _on_device(self, parts: Sequence[Any]) -> list[Any]:
        move = as_tensor if self.on_cpu else lambda part: as_tensor(part).to(self._device)
        return [for_each(move, part) for part in parts]

    def read_metrics(self) -> dict[str, float]:
        """The mean of each metric over the updates since the last call. It waits for the device."""
        if not self._unread:
            return {}
        rows, self._unread, self.has_skipped = self._unread, [], False
        if th.is_tensor(rows[0]):
            rows = th.stack(rows).tolist()
        means = rows[0] if len(rows) == 1 else np.mean(rows, axis=0).tolist()
        return dict(zip(self._metric_names, means, strict=True))

    def drop_metrics(self) -> None:
        """Forget the unread ones."""
        self._unread = []

    def update_target(self, tau: float) -> None:
        """Move the target network this share of the way to the online one."""
        online, target = self._structure[:2]
        polyak_update(online.parameters(), target.parameters(), tau)
        polyak_update(running_statistics(online), running_statistics(target), 1.0)

    def act(self, observations: Arrays, masks: np.ndarray | None, first_action: int = 0) -> np.ndarray:
        """The best legal action for each of a training env's observations, with any noise."""
        if self._structure.online.training or (self._captures and self._snapshot.moved()):
            self.use(self._source[0], self._optimizer, self._settings)
        arguments, outputs = (observations, masks), None
        if self._captures:
            outputs = self._accelerator.run("act", self._act, arguments, self._snapshot.tensors, True)
        columns = outputs[0] if outputs else self._act(*self._on_device(arguments))[0].numpy(force=True)
        return columns + first_action if first_action else columns.copy()

    def _act(self, observations: Tensors, masks: th.Tensor | None) -> list[th.Tensor]:
        if self._structure.has_modes and self.on_cpu:  # a custom layer may write to its input
            observations = for_each(th.clone, observations)
        # Inference mode is quicker, but a custom layer might keep a tensor, which could not be trained with.
        with th.no_grad() if self._captures or self._structure.has_modes else th.inference_mode():
            return greedy(self._structure.online, self._structure.noise_sizes, observations, masks)


def check_rate(rate: float, step: int) -> float:
    if not 0 <= rate < math.inf:
        raise ValueError(
            f"The learning rate schedule gave {rate} at step {step}. Make it return a finite number of at "
            "least 0."
        )
    return rate


def gradient_error(step: int) -> NonFiniteError:
    return NonFiniteError(
        f"The gradient was not finite near step {step}, so it was not applied. Look for NaN or huge values "
        "in the buffer and in custom layers, or lower the learning rate."
    )


def greedy(net: Callable, sizes: tuple[int, ...], obs: Tensors, masks: th.Tensor | None) -> list[th.Tensor]:
    """The best legal column of Q for each observation, as a capture's one output.

    :param sizes: The noisy layers' ``noise_sizes``, or none to play without noise.
    """
    with noise(sizes=sizes) if sizes else nullcontext():
        return [td.greedy_actions(net(obs), masks)]


def running_statistics(net: nn.Module) -> list[th.Tensor]:
    """Those of BatchNorm layers."""
    return [buffer for name, buffer in net.named_buffers() if "running_" in name]
