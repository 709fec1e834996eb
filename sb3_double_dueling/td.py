"""Temporal-difference maths, without state, and the seam for an objective of one's own.

``values`` have shape (batch, atoms, actions). DQN has one atom, and QR-DQN one per quantile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_double_dueling.common.trees import Tensors

#: Predictions and targets, both (batch, atoms), to one loss per sample.
Loss = Callable[[th.Tensor, th.Tensor], th.Tensor]


class Batch(NamedTuple):
    """A batch of n-step transitions. The TD target is ``returns + discounts * Q(next_observations)``."""

    observations: Tensors
    #: (batch,) columns of Q, which count from 0 whatever the action space starts at
    actions: th.Tensor
    #: (batch,) discounted sums of the rewards up to ``next_observations``
    returns: th.Tensor
    next_observations: Tensors
    #: (batch,) gamma to the number of steps taken, or 0 where the episode terminated
    discounts: th.Tensor
    #: (batch,) each sample's share of the loss; None is all ones
    weights: th.Tensor | None = None
    #: (batch, actions) the legal actions at ``next_observations``; None is all of them
    next_masks: th.Tensor | None = None
    #: (batch, actions) those at ``observations``
    masks: th.Tensor | None = None


@dataclass
class Values:
    """The online and target networks' outputs on a batch. Each forward pass runs once, when first needed.

    :param run_online: Runs the online network. It takes observations, and whether gradients are needed.
    :param double: Whether to use the Double target. A tensor lets this differ between the runs of a ``vmap``.
    :param distance: The model's loss function.
    """

    batch: Batch
    run_online: Callable[[Tensors, bool], th.Tensor]
    run_target: Callable[[Tensors], th.Tensor]
    double: bool | th.Tensor
    distance: Loss

    @cached_property
    def online(self) -> th.Tensor:
        """The online network's values of this state. Gradients flow through these alone."""
        return self.run_online(self.batch.observations, True)

    @cached_property
    def online_next(self) -> th.Tensor:
        return self.run_online(self.batch.next_observations, False)

    @cached_property
    def target(self) -> th.Tensor:
        return self.run_target(self.batch.observations)

    @cached_property
    def target_next(self) -> th.Tensor:
        return self.run_target(self.batch.next_observations)

    @cached_property
    def taken(self) -> th.Tensor:
        """The (batch, atoms) part of ``online`` for the actions that were taken."""
        return values_of(self.online, self.batch.actions)

    @cached_property
    def next_actions(self) -> th.Tensor:
        """The best legal next actions: by the online network with Double, and else by the target network."""
        if isinstance(self.double, th.Tensor):
            selector = th.where(self.double, self.online_next, self.target_next)
        else:
            selector = self.online_next if self.double else self.target_next
        return greedy_actions(selector, self.batch.next_masks)


class Objective(nn.Module):
    """The TD target and the loss. Subclass it and override :meth:`target`, :meth:`loss` or both.

    The defaults give DQN, Double DQN (van Hasselt, Guez and Silver 2016) or QR-DQN, depending on the model.
    Keep a coefficient that changes during training in a torch buffer, and change it in place.
    """

    def target(self, q: Values, batch: Batch) -> th.Tensor:
        """The (batch, atoms) values that ``q.taken`` should have. Priorities are the distance from them."""
        return bootstrap(batch, values_of(q.target_next, q.next_actions))

    def loss(
        self, q: Values, batch: Batch, target: th.Tensor
    ) -> th.Tensor | tuple[th.Tensor, dict[str, th.Tensor]]:
        """One loss per sample, and optionally metrics by name, whose means are logged under ``train/``."""
        return q.distance(q.taken, target)


def as_values(output: th.Tensor) -> th.Tensor:
    """Give a network's output its atoms axis, which DQN's lacks."""
    return output.unsqueeze(1) if output.dim() == 2 else output


def expectation(values: th.Tensor) -> th.Tensor:
    """Average over the atoms axis, which holds the quantiles of QR-DQN and has size 1 for DQN."""
    return values.squeeze(1) if values.shape[1] == 1 else values.mean(dim=1)


def legal(values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    """The (batch, actions) expected values, with minus infinity for each illegal action."""
    q_values = expectation(values) if values.dim() == 3 else values
    return q_values if masks is None else q_values.masked_fill(~masks, -th.inf)


def greedy_actions(values: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """The legal action of highest expected value in each state."""
    return legal(values, masks).argmax(dim=1)


def values_of(values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """The (batch, atoms) values of one action per state."""
    return values.gather(2, actions.view(-1, 1, 1).expand(-1, values.shape[1], 1)).squeeze(2)


def bootstrap(batch: Batch, next_values: th.Tensor) -> th.Tensor:
    """The (batch, atoms) targets, from the (batch, atoms) values of the next states."""
    return th.addcmul(batch.returns.unsqueeze(1), batch.discounts.unsqueeze(1), next_values)


def huber_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Half the squared error up to an error of 1, and linear beyond."""
    return expectation(F.smooth_l1_loss(predictions, targets, reduction="none"))


def squared_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """The squared error."""
    return expectation(F.mse_loss(predictions, targets, reduction="none"))


def quantile_huber_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Quantile regression (Dabney et al. 2018), summed over quantiles and averaged over targets."""
    n_quantiles = predictions.shape[1]
    levels = (th.arange(n_quantiles, device=predictions.device) + 0.5) / n_quantiles
    centre = targets.detach().mean(dim=1, keepdim=True)  # so that large values lose no digits below
    predictions, targets = predictions - centre, targets - centre
    errors = (targets.unsqueeze(1) - predictions.unsqueeze(2)).detach()

    def weighted_sum(slopes: th.Tensor, weights: th.Tensor) -> th.Tensor:
        # Huber's loss is slope * error - slope**2 / 2, with the clipped error as a constant slope.
        # Summed in this order, its gradient needs no pass over all pairs.
        by_target = (weights.expand(len(slopes), 1, -1) @ slopes).squeeze(1) * targets
        by_prediction = slopes.sum(dim=2) * predictions + th.linalg.vector_norm(slopes, dim=2).square() / 2
        return by_target.sum(dim=1) - (weights * by_prediction).sum(dim=1)

    too_low = weighted_sum(errors.clamp(0, 1), levels)
    return (too_low + weighted_sum(errors.clamp(-1, 0), 1 - levels)) / n_quantiles
