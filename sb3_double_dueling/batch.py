"""What one update reads."""

from collections.abc import Iterator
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
