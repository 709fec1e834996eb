"""One gradient step on one batch. Knows no env, logger or buffer."""

import math
from typing import Any

import torch as th
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.adam import FusedAdam, fits_kernel, is_plain_adam
from sb3_double_dueling.batch import Batch, Observations
from sb3_double_dueling.modes import Modes

#: What an update reports, in order. The last two need ``double``.
METRICS = ("grad_norm", "loss", "q_mean", "td_error", "double_reduction", "action_disagreement")


class Learner:
    """The update, free of host syncs so that it can also be compiled or captured as it stands.

    :param online: The network to train.
    :param target: The network that scores next actions.
    :param optimizer: Holds the parameters of ``online``.
    :param loss: Gives one loss per sample.
    :param double: Whether ``online``, and not ``target``, picks the next action.
    :param mixed_precision: Whether the forward passes run in bfloat16.
    """

    def __init__(
        self,
        online: nn.Module,
        target: nn.Module,
        optimizer: th.optim.Optimizer,
        loss: td.Loss,
        double: bool,
        mixed_precision: bool = False,
    ) -> None:
        self.online, self.target, self.optimizer = online, target, optimizer
        self.loss, self.double, self.mixed_precision = loss, double, mixed_precision
        self._online_modes, self._target_modes = Modes(online), Modes(target)
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.parameters = list(dict.fromkeys([*online.parameters(), *held]))
        for parameter in self.parameters:
            parameter.grad = None  # one that is frozen now must not keep an old gradient
        self._statistics = [buffer for name, buffer in online.named_buffers() if "running_" in name]
        self._device = self.parameters[0].device
        self.adam = FusedAdam(optimizer) if is_plain_adam(optimizer) and all(map(fits_kernel, held)) else None
        # A tensor, so that a captured update sees its later values.
        self._max_grad_norm = th.full((), math.inf, device=self._device)
        self._clip: float | None = None
        self._trained: list[nn.Parameter] = []
        #: The tensors outside the networks that :meth:`gradients` reads.
        self.state = [self._max_grad_norm]

    def prepare(self, max_grad_norm: float | None) -> None:
        """Take up this limit, and the optimizer's learning rates, for the next updates."""
        if max_grad_norm != self._clip:
            self._clip = max_grad_norm
            self._max_grad_norm.fill_(math.inf if max_grad_norm is None else max_grad_norm)
        if self.adam is not None:
            self.adam.read_learning_rates()

    def gradients(self, batch: Batch) -> list[th.Tensor]:
        """The first half of an update.

        :return: The values of :data:`METRICS`; each sample's absolute TD error; 1 if the gradient is not
            finite and else 0; and then the clipped gradient of each parameter that has one.
        """
        with th.no_grad():
            targets, double_metrics = self._targets(batch)
        statistics = [buffer.clone() for buffer in self._statistics]
        self._online_modes.set_training(True)
        try:
            predictions = td.values_of(self._values(self.online, batch.observations), batch.actions)
        finally:
            self._online_modes.set_training(False)
        losses = self.loss(predictions, targets)
        if batch.weights is not None:
            losses = losses * batch.weights
        for parameter in self.parameters:
            parameter.grad = None
        losses.mean().backward()

        with th.no_grad():
            trained = [parameter for parameter in self.parameters if parameter.grad is not None]
            if list(map(id, trained)) != list(map(id, self._trained)):
                self._trained = trained
            gradients: list[Any] = [parameter.grad for parameter in self._trained]
            norm = th.linalg.vector_norm(th.stack(th._foreach_norm(gradients)))
            th._foreach_mul_(gradients, (self._max_grad_norm / (norm + 1e-6)).clamp(max=1.0))
            errors = td.expectation(targets - predictions).abs()
            per_sample = th.stack([losses, td.expectation(predictions), errors, *double_metrics])
            metrics = th.cat([norm.view(1), per_sample.mean(dim=1)])
            is_finite = norm < math.inf
            for buffer, before in zip(self._statistics, statistics, strict=True):
                buffer.copy_(th.where(is_finite, buffer, before))
            return [metrics, errors, is_finite.logical_not().float(), *gradients]

    def set_gradients(self, outputs: list[th.Tensor]) -> list[th.Tensor]:
        """Put the gradients among ``outputs`` in each parameter's ``grad``, and return them."""
        gradients = outputs[3:]
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = gradient
        return gradients

    def apply(self, outputs: list[th.Tensor]) -> None:
        """The second half: step the optimizer with what :meth:`gradients` returned, if that is finite."""
        not_finite, gradients = outputs[2], self.set_gradients(outputs)
        if self.adam is not None:
            self.adam.step(self._trained, gradients, skip=not_finite)
        elif not not_finite:
            self.optimizer.step()

    def update(self, batch: Batch) -> list[th.Tensor]:
        """Both halves."""
        outputs = self.gradients(batch)
        self.apply(outputs)
        return outputs

    def _targets(self, batch: Batch) -> tuple[th.Tensor, list[th.Tensor]]:
        def next_values(net: nn.Module, modes: Modes) -> th.Tensor:
            modes.set_noise(True)
            values = self._values(net, batch.next_observations)
            modes.set_noise(False)
            return values

        scores = next_values(self.target, self._target_modes)
        target_choice = td.greedy_actions(scores, batch.next_masks)
        plain = td.bootstrap(batch.returns, batch.discounts, scores, target_choice)
        if not self.double:
            return plain, []
        online_choice = td.greedy_actions(next_values(self.online, self._online_modes), batch.next_masks)
        double = td.bootstrap(batch.returns, batch.discounts, scores, online_choice)
        return double, [td.expectation(plain - double), (online_choice != target_choice).float()]

    def _values(self, net: nn.Module, observations: Observations) -> th.Tensor:
        if not self.mixed_precision:
            return td.as_values(net(observations))
        with th.autocast(self._device.type, th.bfloat16, cache_enabled=False):
            return td.as_values(net(observations)).float()
