"""Temporal-difference maths, without state.

``values`` have shape (batch, atoms, actions). DQN has one atom, and QR-DQN one per quantile.
"""

from collections.abc import Callable

import torch as th
from torch.nn import functional as F

#: Predictions and targets, both (batch, atoms), to one loss per sample.
Loss = Callable[[th.Tensor, th.Tensor], th.Tensor]


def as_values(output: th.Tensor) -> th.Tensor:
    """Give a network's output its atoms axis, which DQN's lacks."""
    return output.unsqueeze(1) if output.dim() == 2 else output


def expectation(values: th.Tensor) -> th.Tensor:
    """Average out the atoms."""
    return values.squeeze(1) if values.shape[1] == 1 else values.mean(dim=1)


def greedy_actions(values: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """The legal action of highest expected value in each state."""
    q_values = expectation(values)
    if masks is not None:
        q_values = q_values.masked_fill(~masks, -th.inf)
    return q_values.argmax(dim=1)


def values_of(values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """The (batch, atoms) values of one action per state."""
    return values.gather(2, actions.view(-1, 1, 1).expand(-1, values.shape[1], 1)).squeeze(2)


def bootstrap(
    returns: th.Tensor, discounts: th.Tensor, next_values: th.Tensor, next_actions: th.Tensor
) -> th.Tensor:
    """The (batch, atoms) targets: ``next_values`` scores the actions that a selector chose.

    Q-learning selects with the net that scores. Double Q-learning selects with another
    (van Hasselt, Guez and Silver 2016).
    """
    return th.addcmul(returns.unsqueeze(1), discounts.unsqueeze(1), values_of(next_values, next_actions))


def huber_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Half the squared error up to an error of 1, and linear beyond."""
    return expectation(F.smooth_l1_loss(predictions, targets, reduction="none"))


def squared_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """The squared error."""
    return expectation(F.mse_loss(predictions, targets, reduction="none"))


def quantile_huber_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Quantile regression (Dabney et al. 2018), summed over quantiles and averaged over targets."""
    n_quantiles = predictions.shape[1]
    levels = (th.arange(n_quantiles, device=predictions.device).view(1, -1, 1) + 0.5) / n_quantiles
    predicted, target = th.broadcast_tensors(predictions.unsqueeze(2), targets.unsqueeze(1))
    tilt = th.where(target < predicted, 1 - levels, levels)
    return (tilt * F.smooth_l1_loss(predicted, target, reduction="none")).sum(dim=(1, 2)) / n_quantiles
