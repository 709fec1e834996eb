"""Adam as a pure function, which can be recorded or mapped, on a torch optimizer's own state."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.optim.adam import adam as torch_adam

from sb3_double_dueling.backends.snapshot import hooks

_KERNEL = getattr(th, "_fused_adamw_", None)


class Moments(NamedTuple):
    """Adam's state, with all weights in one vector."""

    mean: th.Tensor
    square: th.Tensor
    #: torch counts the steps of each weight tensor. Here all counts are equal.
    steps: th.Tensor


def pieces(vector: th.Tensor, like: list[th.Tensor]) -> list[th.Tensor]:
    """Views of ``vector`` in the shapes of these tensors."""
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


class Adam(NamedTuple):
    """Kingma and Ba (2015), with the decoupled weight decay of Loshchilov and Hutter (2019)."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def step(
        self,
        weights: dict[str, th.Tensor],
        moments: Moments,
        gradient: th.Tensor,
        rate: th.Tensor,
        is_finite: th.Tensor,
    ) -> tuple[dict[str, th.Tensor], Moments]:
        """The new weights and moments, or the old ones unless ``is_finite``."""
        (first, second), count = self.betas, moments.steps[0].double() + 1
        size, correction = (rate / (1 - first**count)).float(), (1 - second**count).rsqrt().float()
        mean = th.where(is_finite, moments.mean + (1 - first) * (gradient - moments.mean), moments.mean)
        square = th.where(is_finite, second * moments.square + (1 - second) * gradient**2, moments.square)
        move = (size * is_finite) * mean / (square.sqrt() * correction + self.eps)
        kept = 1 - rate * self.weight_decay * is_finite
        moved = {
            name: (weight * kept if self.weight_decay else weight).detach() - part
            for (name, weight), part in zip(weights.items(), pieces(move, [*weights.values()]), strict=True)
        }
        return moved, Moments(mean, square, moments.steps + is_finite)


class FusedAdam:
    """:class:`Adam` in place, by torch's fused kernel, which a flag would tie to a device in saved files."""

    def __init__(self, adam: Adam, weights: list[th.Tensor], moments: Moments) -> None:
        self.adam, self.moments = adam, moments
        self._weights = [weight.detach() for weight in weights]
        self._views: Any = (
            pieces(moments.mean, weights),
            pieces(moments.square, weights),
            [],
            [*moments.steps],
        )
        self._options: Any = dict(beta1=adam.betas[0], beta2=adam.betas[1], eps=adam.eps)
        self._options.update(weight_decay=adam.weight_decay, amsgrad=False, maximize=False)

    @cached_property
    def _counts(self) -> np.ndarray:
        return self.moments.steps.numpy()

    def step(self, gradients: list[th.Tensor], rate: float, directly: bool = False) -> None:
        """:param directly: Whether to call that private kernel, on a CPU. Its wrapper takes far longer."""
        tensors: Any = self._weights, gradients, *self._views
        if not (directly and _KERNEL):
            options = self._options | dict(lr=rate, fused=True, decoupled_weight_decay=True)
            return torch_adam(*tensors, **options)
        self._counts.fill(self._counts.item(0) + 1)
        if (threads := th.get_num_threads()) == 1:
            return _KERNEL(*tensors, lr=rate, **self._options)
        th.set_num_threads(1)  # torch's others would go on spinning, on the cores that the capture needs
        try:
            _KERNEL(*tensors, lr=rate, **self._options)
        finally:
            th.set_num_threads(threads)


class HeldAdam(FusedAdam):
    """A torch Adam that :func:`is_plain_adam`, whose state becomes views of ``moments``."""

    def __init__(self, optimizer: th.optim.Optimizer, weights: list[th.Tensor]) -> None:
        group, states = optimizer.param_groups[0], [optimizer.state[weight] for weight in weights]
        pairs = list(zip(states, weights, strict=True))
        mean, square = (
            th.cat([state.get(name, th.zeros_like(weight)).flatten() for state, weight in pairs])
            for name in ("exp_avg", "exp_avg_sq")
        )
        moments = Moments(mean, square, mean.new_full([len(weights)], float(states[0].get("step", 0))))
        super().__init__(Adam(group["betas"], group["eps"], group["weight_decay"]), weights, moments)
        means, squares, _, steps = self._views
        for state, *views in zip(states, means, squares, steps, strict=True):
            state.update(zip(("exp_avg", "exp_avg_sq", "step"), views, strict=True))

    def counts_differ(self) -> bool:
        """Whether other code has reset some weights' counts of steps, which :class:`Adam` takes as equal."""
        return len(set(self.moments.steps.tolist())) > 1


def is_plain_adam(optimizer: th.optim.Optimizer, weights: Sequence[th.Tensor]) -> bool:
    """Whether :class:`Adam` does to these weights all that ``optimizer.step()`` would."""
    group, *others = optimizer.param_groups
    return (
        type(optimizer) in (th.optim.Adam, th.optim.AdamW)
        and not (others or group["amsgrad"] or group["maximize"])
        and (group["decoupled_weight_decay"] or not group["weight_decay"])
        and not ("step" in vars(optimizer) or any(hooks(th.optim.Optimizer, optimizer)))
        and set(weights) == {weight for weight in group["params"] if weight.requires_grad}
        and all(w.dtype == th.float32 and w.is_contiguous() and (w.is_cpu or w.is_cuda) for w in weights)
        and len({float(optimizer.state.get(weight, {}).get("step", 0)) for weight in weights}) == 1
    )
