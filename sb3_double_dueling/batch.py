"""What one update reads."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import torch as th

Observations = th.Tensor | dict[str, th.Tensor]


class Batch(NamedTuple):
    """Transitions of any length: the target is ``returns + discounts * Q(next_observations)``."""

    observations: Observations
    #: (batch,) columns of Q, which count from 0 whatever the action space starts at
    actions: th.Tensor
    #: (batch,) discounted sums of the rewards up to ``next_observations``
    returns: th.Tensor
    next_observations: Observations
    #: (batch,) gamma to the number of steps taken, or 0 where the episode terminated
    discounts: th.Tensor
    #: (batch,) each sample's share of the loss; None is all ones
    weights: th.Tensor | None = None
    #: (batch, actions) the legal actions at ``next_observations``; None is all of them
    next_masks: th.Tensor | None = None

    def split(self, size: int) -> Iterator["Batch"]:
        """Consecutive batches of ``size`` transitions."""

        def pieces(field: Observations | None) -> Any:
            if isinstance(field, dict):
                return (
                    dict(zip(field, parts, strict=True))
                    for parts in zip(*map(pieces, field.values()), strict=True)
                )
            return repeat(None) if field is None else field.split(size)

        return map(Batch, *map(pieces, self))


def for_each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to an array or tensor, or to each in a dict of them. None stays None."""
    if isinstance(value, dict):
        return {key: function(part) for key, part in value.items()}
    return None if value is None else function(value)


def leaves(*parts: Observations | None) -> list[th.Tensor]:
    """The tensors in ``parts``, in order."""
    tensors: list[th.Tensor] = []
    for part in parts:
        if isinstance(part, dict):
            tensors += part.values()
        elif part is not None:
            tensors.append(part)
    return tensors
