"""A model's learner and actor, rebuilt whenever what they were made from changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.acceleration.runner import Allowance, Runner
from sb3_double_dueling.acceleration.watch import Watch, tensors_of
from sb3_double_dueling.adam import is_plain_adam
from sb3_double_dueling.batch import Batch, Observations
from sb3_double_dueling.common.trees import for_each
from sb3_double_dueling.learner import Learner
from sb3_double_dueling.modes import Modes

# In units of the time that capturing saves on one update. Compiling takes about 30 s and saves a small
# net about 1.1 ms an update and a sixth of that a step. Recording a CUDA graph takes up to half a
# second, and saves about 3 ms an update.
BREAK_EVEN = {"cpu": 24_000, "cuda": 200}
STEPS_PER_UPDATE_SAVED = 6


def pays_to_capture(device: th.device, n_updates: float, n_steps: float) -> bool:
    """Whether a run of this length wins back the time that compiling or recording takes."""
    return n_updates + n_steps / STEPS_PER_UPDATE_SAVED >= BREAK_EVEN.get(device.type, np.inf)


def _bind_actor(
    runner: Runner, observations: Any, masks: np.ndarray | None, capture: bool
) -> Callable[..., np.ndarray]:
    """Act through arrays that are refilled, which is quicker than making tensors at each step."""
    staged, staged_masks = arrays = [for_each(np.ndarray.copy, part) for part in (observations, masks)]
    call = runner.bind([for_each(th.from_numpy, part) for part in arrays], capture)

    def act(observations: Any, masks: np.ndarray | None) -> np.ndarray:
        if isinstance(staged, dict):
            for key, array in staged.items():
                array[...] = observations[key]
        else:
            staged[...] = observations
        if masks is not None:
            staged_masks[...] = masks
        return np.array(call()[0].tolist())

    return act


class Engine:
    """Holds only what can be derived from the model, so a copy or a pickle of it starts empty."""

    _watch: Watch

    def __init__(self) -> None:
        self._allowance = Allowance()
        self._nets: tuple[nn.Module, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Engine, ()

    def use(self, online: nn.Module, target: nn.Module) -> None:
        """Work with these networks as they are now. Call it whenever outside code may have run."""
        if self._nets == (online, target) and not self._watch.changed():
            return
        for net in (online, target):
            net.eval()
        if self._nets == (online, target) and not self._watch.changed():
            return
        self._nets, self._watch, self._modes = (online, target), Watch([online, target]), Modes(online)
        self._learner_source: tuple[Any, ...] = ()
        self._actors: dict[tuple[Any, ...], Callable[..., np.ndarray]] = {}

    def greedy(self, noise: bool, observations: Observations, masks: th.Tensor | None) -> list[th.Tensor]:
        """The best legal column of Q for each observation, found eagerly."""
        self._modes.set_noise(noise)
        try:
            with th.no_grad():
                return [td.greedy_actions(td.as_values(self._nets[0](observations)), masks)]
        finally:
            self._modes.set_noise(False)

    def act(
        self, observations: Any, n_envs: int, masks: np.ndarray | None, noise: bool, capture: bool
    ) -> np.ndarray:
        """:meth:`greedy` for the arrays of a training env, whose shapes stay the same."""
        if self._nets[0].training or self._watch.moved():
            self.use(*self._nets)
        types = (
            [part.dtype for part in observations.values()]
            if isinstance(observations, dict)
            else [observations.dtype]
        )
        key = (n_envs, masks is None, noise, capture, *types)
        if key not in self._actors:
            state = tensors_of(self._nets[:1])
            greedy = partial(self.greedy, noise)
            runner = Runner(greedy, ("act", noise), self._watch, state, self._allowance, read_at_once=True)
            self._actors[key] = _bind_actor(runner, observations, masks, capture)
        return self._actors[key](observations, masks)

    def learner(
        self, optimizer: th.optim.Optimizer, loss: td.Loss, double: bool, mixed_precision: bool
    ) -> Learner:
        """Get ready for :meth:`update` with these settings."""
        options = (loss, double, mixed_precision)
        if self._learner_source != (options, _summary(optimizer)):
            learner = self._learner = Learner(self._nets[0], self._nets[1], optimizer, *options)
            self._learner_source = (options, _summary(optimizer))
            # On a CPU the optimizer's one fused call needs no compiling.
            self._whole = learner.adam is not None and self._watch.tensors[0].is_cuda
            function = learner.update if self._whole else learner.gradients
            state = (
                self._watch.tensors
                + learner.state
                + (learner.adam.state if learner.adam and self._whole else [])
            )
            self._updater = Runner(
                lambda *fields: function(Batch(*fields)), options, self._watch, state, self._allowance
            )
        return self._learner

    def update(self, batch: Batch, capture: bool) -> tuple[th.Tensor, th.Tensor]:
        """Take one gradient step. Return its metrics and each sample's absolute TD error."""
        outputs = self._updater(batch, capture)
        if self._whole:
            self._learner.set_gradients(outputs)
        else:
            self._learner.apply(outputs)
        metrics, errors = outputs[:2]
        return (metrics if metrics.is_cpu else metrics.clone()), errors


def _summary(optimizer: th.optim.Optimizer) -> tuple[Any, ...]:
    """Changes when the optimizer is replaced, loaded, cleared, hooked or given other settings."""
    groups = [
        (id(group), len(group["params"]), group.get("betas"), group.get("eps"), group.get("weight_decay"))
        for group in optimizer.param_groups
    ]
    state = [id(value) for slots in optimizer.state.values() for value in slots.values()]
    return optimizer, state, groups, is_plain_adam(optimizer)
