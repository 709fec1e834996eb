"""Adam as a pure function, so that it can be part of a compiled update, on a torch optimizer's own state."""

import math
from typing import NamedTuple

import torch as th

from sb3_double_dueling.backends.snapshot import hooks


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
        # As exp, the compiler takes a power out of the loop over the weights. It leaves pow in.
        early, late = (1 - th.exp(count * math.log(beta or 1e-30)) for beta in self.betas)
        size, correction = (rate / early).float(), late.rsqrt().float()
        mean = th.where(is_finite, moments.mean + (1 - first) * (gradient - moments.mean), moments.mean)
        square = th.where(is_finite, second * moments.square + (1 - second) * gradient**2, moments.square)
        moves = pieces(
            (size * is_finite) * mean / (square.sqrt() * correction + self.eps), [*weights.values()]
        )
        kept = 1 - rate * self.weight_decay * is_finite
        moved = {
            name: (weight * kept if self.weight_decay else weight).detach() - move
            for (name, weight), move in zip(weights.items(), moves, strict=True)
        }
        return moved, Moments(mean, square, moments.steps + is_finite)


def use_fused_kernel(optimizer: th.optim.Optimizer) -> None:
    """Have a stock Adam step all its weights in one call, unless its owner chose an implementation."""
    for group in optimizer.param_groups if type(optimizer) in (th.optim.Adam, th.optim.AdamW) else []:
        is_open = group["fused"] is group["foreach"] is None and not group["differentiable"]
        if is_open and all(map(_fits_kernel, group["params"])):
            group["fused"] = True
            for weight in filter(optimizer.state.get, group["params"]):
                optimizer.state[weight]["step"] = optimizer.state[weight]["step"].to(weight.device)


def _fits_kernel(weight: th.Tensor) -> bool:
    return weight.dtype == th.float32 and weight.is_contiguous() and (weight.is_cpu or weight.is_cuda)


def take_over(optimizer: th.optim.Optimizer, weights: list[th.Tensor]) -> tuple[Adam, Moments] | None:
    """Our equal of ``optimizer``, if it has one. Its state becomes views of the moments, so the two agree."""
    group, *other_groups = optimizer.param_groups
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or other_groups or not group["fused"]:
        return None
    adds_decay = group["weight_decay"] and not group["decoupled_weight_decay"]
    is_hooked = "step" in vars(optimizer) or any(hooks(th.optim.Optimizer, optimizer))
    if adds_decay or is_hooked or group["amsgrad"] or group["maximize"]:
        return None
    states = [optimizer.state.get(weight, {}) for weight in weights]
    steps = weights[0].new_tensor([float(state.get("step", 0)) for state in states])
    if len(steps.unique()) > 1 or not set(weights) <= set(group["params"]):
        return None
    vectors = [
        th.cat(
            [
                state.get(name, th.zeros_like(weight)).flatten()
                for state, weight in zip(states, weights, strict=True)
            ]
        )
        for name in ("exp_avg", "exp_avg_sq")
    ]
    for weight, step, mean, square in zip(
        weights, steps, *(pieces(v, weights) for v in vectors), strict=True
    ):
        optimizer.state[weight].update(step=step, exp_avg=mean, exp_avg_sq=square)
    return Adam(tuple(map(float, group["betas"])), group["eps"], group["weight_decay"]), Moments(
        *vectors, steps
    )  # type: ignore[arg-type]
