"""The owner of the weights, the target and the optimizer. It knows no env, logger or buffer."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import polyak_update
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.backends import Accelerator, Backend
from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.trees import Arrays, Tensors, for_each
from sb3_double_dueling.heads import noise
from sb3_double_dueling.training.adam import HeldAdam, is_plain_adam, pieces
from sb3_double_dueling.training.settings import Settings
from sb3_double_dueling.training.update import Inputs, Scalars, Structure, Weights, gradients, update

# In units of the time that capturing saves on one update. Compiling takes about 30 s and saves a small
# net about 1.1 ms an update and a sixth of that a step. Recording a CUDA graph takes up to half a
# second, and saves about 3 ms an update.
BREAK_EVEN = {"cpu": 24_000, "cuda": 200}
STEPS_PER_UPDATE_SAVED = 6
_DTYPE = attrgetter("dtype")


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
        self._unread: list[th.Tensor] = []
        self._unused: list[str] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Learner, (), {"pays": self.pays}  # a copy makes its own captures

    @property
    def backend(self) -> Backend:
        failure = self._captures and self._accelerator.failure
        return Backend("eager", failure) if failure else self._backend

    def plan(self, device: th.device, n_updates: float, n_steps: float = 0) -> None:
        """Decide whether capturing pays. Earlier work counts too, so a loop of short runs does at last."""
        work = self._work_done + n_updates + n_steps / STEPS_PER_UPDATE_SAVED
        self.pays = work >= BREAK_EVEN.get(device.type, math.inf)

    def use(self, structure: Structure, optimizer: th.optim.Optimizer, settings: Settings) -> None:
        """Work with these as they are now. The weights are the networks' own."""
        for net in (structure.online, structure.target):
            if net.training:
                net.eval()
        source = (structure, optimizer, settings.double, settings.compile, self.pays)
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
        self._weights: Weights = {name: w for name, w in online.named_parameters() if w.requires_grad}
        weights = list(self._weights.values())
        self._adam = adam = HeldAdam(optimizer, weights) if is_plain_adam(optimizer, weights) else None
        modules = [online, structure.target.eval(), structure.objective.to(self._device)]
        self._snapshot = snapshot = Snapshot(modules, optimizer if adam else None)
        self._structure = structure._replace(own_weights=True, has_modes=snapshot.has_modes())
        self._gradient = th.cat([th.zeros_like(weight).flatten() for weight in weights] or [th.zeros(0)])
        self._gradients, self._statistics = pieces(self._gradient, weights), running_statistics(online)
        # Tensors, so that a captured update sees their later values.
        rate, clip = (th.zeros((), device=self._device) for _ in range(2))
        scale = online.get_buffer("scaler.returns.scale") if settings.normalize_rewards else None
        self._scalars, self._filled = Scalars(rate, clip, settings.double, scale), ()
        self._state = [*snapshot.tensors, rate, clip, self._gradient, *(adam.moments if adam else ())]
        self._actors: dict[tuple[Any, ...], Callable[..., np.ndarray]] = {}
        self._backend = self._choose(settings.compile)
        self._captures = self._backend.name != "eager"
        if self._captures:
            self._accelerator.start(snapshot)

    def _choose(self, compile: bool | str) -> Backend:
        if compile is False:
            return Backend("eager", "compile=False")
        if compile == "auto" and not self.pays:
            return Backend("eager", "the run is too short to repay compiling")
        if compile == "auto" and (name := self._snapshot.custom_code()):
            return Backend("eager", f"{name} is custom code, which only compile=True captures")
        reason = "the run is long enough to repay it" if compile == "auto" else "compile=True"
        return Backend("compiled" if self._device.type == "cpu" else "cuda graph", reason)

    def update(self, batch: td.Batch) -> th.Tensor:
        """Take one gradient step, unless the gradient is not finite. Return each sample's TD error."""
        adam, call = self._adam, None
        if adam is None:
            self._optimizer.zero_grad()  # it may hold another network's weights too
        if self._captures:
            kind = (*self._structure[3:], self._scalars.double, adam and adam.adam)
            call = self._accelerator.bind(kind, partial(self._step, adam), batch, self._state)
        metrics, errors = call() if call else self._step(None, *self._on_device(batch))
        self._unread.append(metrics if metrics.is_cpu else metrics.clone())
        self._work_done += 1
        is_plain = adam is not None and not self._unused  # torch leaves a weight with no gradient alone
        if not is_plain or next(iter(self._weights.values())).grad is not self._gradients[0]:
            # Freed now, a large net's gradients would go back to the system and be paged in again.
            self._spent = [weight.grad for weight in self._weights.values()]
            for (name, weight), gradient in zip(self._weights.items(), self._gradients, strict=True):
                weight.grad = None if name in self._unused else gradient
        if not (call and is_plain) and math.isfinite(metrics.tolist()[self._metric_names.index("grad_norm")]):
            if adam and is_plain:
                adam.step_eagerly(self._gradients)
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

    def _on_device(self, parts: Sequence[Any]) -> Sequence[Any]:
        if self._device.type == "cpu":
            return parts
        return [for_each(lambda tensor: tensor.to(self._device), part) for part in parts]

    def read_metrics(self) -> dict[str, float]:
        """The mean of each metric over the updates since the last call. It waits for the device."""
        if not self._unread:
            return {}
        rows, self._unread = self._unread, []
        means = rows[0] if len(rows) == 1 else th.stack(rows).mean(dim=0)
        return dict(zip(self._metric_names, means.tolist(), strict=True))

    def update_target(self, tau: float) -> None:
        """Move the target network this share of the way to the online one."""
        online, target = self._structure[:2]
        polyak_update(online.parameters(), target.parameters(), tau)
        polyak_update(running_statistics(online), running_statistics(target), 1.0)

    def act(
        self, observations: Arrays, masks: np.ndarray | None, first_action: int | np.integer = 0
    ) -> np.ndarray:
        """The best legal action for each of a training env's observations, with any noise."""
        parts = observations.values() if isinstance(observations, dict) else (observations,)
        key = (masks is None, *map(_DTYPE, parts))
        is_stale = self._structure.online.training or (self._captures and self._snapshot.moved())
        if is_stale or key not in self._actors:  # a capture is filed under the snapshot, which must be true
            self.use(self._source[0], self._optimizer, self._settings)
        if key not in self._actors:
            self._actors[key] = self._actor(observations, masks)
        self._work_done += 1 / STEPS_PER_UPDATE_SAVED
        columns = self._actors[key](observations, masks)
        return columns + first_action if first_action else columns

    def _actor(self, observations: Arrays, masks: np.ndarray | None) -> Callable[..., np.ndarray]:
        """Act through arrays that are refilled, which is quicker than making tensors at each step."""
        staged, staged_masks = arrays = [for_each(np.ndarray.copy, part) for part in (observations, masks)]
        tensors = [for_each(th.from_numpy, part) for part in arrays]
        # Inference mode is quicker, but a custom layer might keep a tensor, which could not be trained with.
        mode = th.no_grad if self._captures or self._structure.has_modes else th.inference_mode
        choose, call = partial(greedy, mode, self._structure.online, self._settings.noisy), None
        if self._captures:
            state = Snapshot([self._structure.online]).tensors
            call = self._accelerator.bind("act", lambda *parts: [choose(*parts)], tensors, state, True)
        run = call or (lambda: [choose(*self._on_device(tensors))])

        def act(observations: Any, masks: np.ndarray | None) -> np.ndarray:
            if isinstance(staged, dict):
                for key, array in staged.items():
                    array[...] = observations[key]
            else:
                staged[...] = observations
            if masks is not None:
                staged_masks[...] = masks
            return np.array(run()[0].tolist())

        return act


def greedy(mode: Callable, net: nn.Module, noisy: bool, obs: Tensors, masks: th.Tensor | None) -> th.Tensor:
    """The best legal column of Q for each observation. ``mode`` gives a context without gradients."""
    with mode(), noise() if noisy else nullcontext():
        return td.greedy_actions(net(obs), masks)


def running_statistics(net: nn.Module) -> list[th.Tensor]:
    """Those of BatchNorm layers."""
    return [buffer for name, buffer in net.named_buffers() if "running_" in name]
