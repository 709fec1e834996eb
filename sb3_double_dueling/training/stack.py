"""The owner of many agents' weights, targets and optimizer states, with a row for each agent.

Its update and its greedy choice are those of a single run, mapped over the rows by ``torch.func.vmap``.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import polyak_update
from torch import nn
from torch.nn.utils import parameters_to_vector

from sb3_double_dueling import td
from sb3_double_dueling.backends.accelerator import Accelerator, Unsupported
from sb3_double_dueling.backends.one_hot import OneHotByComparing
from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.trees import Arrays, Tensors, as_tensor, for_each
from sb3_double_dueling.training.adam import FusedAdam, HeldAdam, Moments
from sb3_double_dueling.training.learner import greedy
from sb3_double_dueling.training.settings import Settings
from sb3_double_dueling.training.update import Inputs, Scalars, Structure, Weights, gradients, update

#: Where no graph of Adam is as fast as torch's kernel, called for each row.
KERNEL_DEVICES = ("cpu",)
#: One agent's state by name, or that of all with a further first axis. Weights are one vector.
Rows = dict[str, th.Tensor]


class Source(NamedTuple):
    """Where a row comes from, and goes back to."""

    structure: Structure
    adam: HeldAdam
    settings: Settings


def _row(source: Source) -> Rows:
    (online, target), settings = source.structure[:2], source.settings
    return {
        "weights": (weights := parameters_to_vector(online.parameters()).detach()),
        "target": parameters_to_vector(target.parameters()).detach(),
        "gradient": th.zeros_like(weights),
        **source.adam.moments._replace(steps=source.adam.moments.steps[:1])._asdict(),
        "clip": th.tensor(math.inf if settings.max_grad_norm is None else float(settings.max_grad_norm)),
        "double": th.tensor(settings.double),
        **dict(online.named_buffers()),
    }


class Stack:
    """Raises ``Unsupported`` if its functions cannot be captured.

    :param sources: Their networks and losses are alike, and their layers draw no noise and keep no state.
    """

    def __init__(self, sources: Sequence[Source], device: th.device) -> None:
        self._structure = deepcopy(sources[0].structure)._replace(has_modes=False)
        self._modules = [module.to(device).eval() for module in self._structure[:3]]
        self._like = dict(self._structure.online.named_parameters())
        self._statistics = [name for name, _ in self._structure.online.named_buffers()]
        self._adam, self._maps_adam = sources[0].adam.adam, device.type not in KERNEL_DEVICES
        rows = [*map(_row, sources)]
        self._hold({name: th.stack([row[name] for row in rows]).to(device) for name in rows[0]})

    def _hold(self, rows: Rows) -> None:
        self._rows, self._state = rows, list(rows.values())
        self._each = [for_each(itemgetter(index), rows) for index in range(len(rows["weights"]))]
        self._optimizers = [FusedAdam(self._adam, [row["weights"]], _moments(row)) for row in self._each]
        self._accelerator = Accelerator(warn=False, by_rows=True)  # a new one, as each has few captures
        self._accelerator.start(Snapshot(self._modules))

    def keep(self, indices: list[int]) -> None:
        """Drop all other rows."""
        self._hold(for_each(itemgetter(indices), self._rows))

    def read_statistics(self, index: int, net: nn.Module) -> None:
        """Take up the running statistics of a row's network, which its own code keeps."""
        for name, buffer in net.named_buffers():
            self._each[index][name].copy_(buffer)

    def write_back(self, index: int, source: Source) -> None:
        """Give a row's networks and optimizer their state as it is now."""
        row = self._each[index]
        for net, vector in zip(source.structure[:2], (row["weights"], row["target"]), strict=True):
            net.load_state_dict(self._named(vector), strict=False)
        for own, moment in zip(source.adam.moments, _moments(row), strict=True):
            own.copy_(moment)

    def update_target(self, index: int, tau: float) -> None:
        """Move a row's target this share of the way to its weights."""
        polyak_update([self._each[index]["weights"]], [self._each[index]["target"]], tau)

    def act(self, observations: Arrays, masks: np.ndarray | None) -> np.ndarray:
        """The best legal column of Q, for (rows, envs, ...) observations. The next call overwrites it."""
        return self._run("act", self._act, observations, masks)[0]

    def update(self, batch: Sequence[Any], rates: Sequence[float | None]) -> tuple[list[float], np.ndarray]:
        """A gradient step for each row that has a rate and a finite gradient.

        :param batch: The fields of a ``td.Batch``, as (rows, samples, ...) arrays.
        :return: Each row's gradient norm, and its samples' TD errors, which the next call overwrites.
        """
        arguments = np.array(rates, np.float32), *batch  # None becomes NaN
        norms, errors = self._run("update", self._step_all, *arguments)
        norms = norms.tolist()
        if self._maps_adam:
            return norms, errors
        for index, (row, rate) in enumerate(zip(self._each, rates, strict=True)):
            if rate is None:
                continue
            if not math.isfinite(norms[index]):
                # Where a graph multiplies an infinity by 0, torch may drop it.
                own = [for_each(itemgetter(index), for_each(as_tensor, part)) for part in arguments]
                norm, errors[index] = self._step(self._update, row, *own)
                norms[index] = norm.item()
            if math.isfinite(norms[index]):
                self._optimizers[index].step([row["gradient"]], rate, directly=True)
        return norms, errors

    def _run(self, name: str, function: Callable, *arguments: Any) -> list[Any]:
        outputs = self._accelerator.run(name, function, arguments, self._state, read_at_once=True)
        if outputs is None:
            raise Unsupported(self._accelerator.failures[name])
        return outputs

    def _named(self, vector: th.Tensor) -> Weights:
        """Copies, because a graph is slow to read a matrix whose rows lie apart."""
        parts = zip(self._like.items(), vector.split([x.numel() for x in self._like.values()]), strict=True)
        return {name: part.clone().view(like.shape) for (name, like), part in parts}

    def _act(self, observations: Tensors, masks: th.Tensor | None) -> list[th.Tensor]:
        def act(row: Rows, observations: Tensors, masks: th.Tensor | None) -> list[th.Tensor]:
            state = self._named(row["weights"]) | {name: row[name] for name in self._statistics}
            net = partial(th.func.functional_call, self._structure.online, state)
            return greedy(lambda obs: net((obs,)), (), observations, masks)

        with th.no_grad():
            return th.func.vmap(act, (0, 0, None if masks is None else 0))(self._rows, observations, masks)

    def _step_all(self, *arguments: Any) -> list[th.Tensor]:
        with OneHotByComparing():
            return self._step(th.func.vmap(self._update), self._rows, *arguments)

    def _step(self, function: Callable, rows: Rows, rates: th.Tensor, *fields: Any) -> list[th.Tensor]:
        batch = {name: part for name, part in td.Batch(*fields)._asdict().items() if part is not None}
        changes, outputs = function(rows, rates, batch)
        for name, new in changes.items():
            rows[name].copy_(new)
        return outputs

    def _update(self, row: Rows, rate: th.Tensor, batch: dict[str, Any]) -> tuple[Rows, list[th.Tensor]]:
        """What changes in one row, and the gradient's norm and the TD errors."""
        weights, statistics = self._named(row["weights"]), {name: row[name] for name in self._statistics}
        scalars = Scalars(rate, row["clip"], row["double"], row.get("scaler.returns.scale"))
        inputs = Inputs(self._named(row["target"]), td.Batch(**batch), scalars, statistics=statistics)
        if self._maps_adam:
            weights, moments, _, _, report = update(
                weights, _moments(row), self._adam, self._structure, inputs
            )
            new = moments._asdict() | {"weights": parameters_to_vector(weights.values())}
            changes = {name: th.where(rate.isnan(), row[name], value) for name, value in new.items()}
        else:
            gradient, _, report = gradients(weights, self._structure, inputs)
            changes = {"gradient": gradient}
        return changes, [report.metrics["grad_norm"], report.errors]


def _moments(row: Rows) -> Moments:
    return Moments(*(row[name] for name in Moments._fields))
