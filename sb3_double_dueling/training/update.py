"""One update, as a pure function of weights, optimizer moments, a batch, scalars and a random generator.

``torch.func.grad`` can differentiate :func:`loss`, and ``torch.func.vmap`` can map :func:`update` over
members. Nothing here waits for a device, so that it can also be compiled or recorded as it stands.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_double_dueling import td
from sb3_double_dueling.common.trees import Tensors, leaves
from sb3_double_dueling.heads import noise
from sb3_double_dueling.training.adam import Adam, Moments

Weights = dict[str, th.Tensor]


class Structure(NamedTuple):
    """All that is the same in every update, and for every member."""

    online: nn.Module
    target: nn.Module
    objective: td.Objective
    distance: td.Loss
    mixed_precision: bool = False
    #: Whether the weights passed in are the networks' own. Plain calls and autograd then replace
    #: ``torch.func``, which is slower and refuses some custom layers.
    own_weights: bool = False
    #: Whether a layer may act otherwise in training mode. Switching takes as long as a small net's pass.
    has_modes: bool = True
    #: As ``heads.noise_sizes`` gives them.
    noise_sizes: tuple[int, ...] = ()


class Scalars(NamedTuple):
    """What may differ between updates, and between members. Gamma comes with the batch."""

    rate: th.Tensor
    #: The largest norm of the gradient.
    clip: th.Tensor
    double: bool | th.Tensor
    #: What rewards and values are divided by.
    reward_scale: th.Tensor | None = None


class Report(NamedTuple):
    #: Each sample's absolute TD error.
    errors: th.Tensor
    #: Means over the batch. The update counts only if ``grad_norm`` is finite.
    metrics: dict[str, th.Tensor]


class Inputs(NamedTuple):
    """What an update reads, beside the weights that it changes."""

    target_weights: Weights
    batch: td.Batch
    scalars: Scalars
    #: For noisy layers. None is torch's global one.
    generator: th.Generator | None = None
    #: Both networks' buffers. None is their own.
    statistics: Weights | None = None


def loss(weights: Weights, structure: Structure, inputs: Inputs) -> tuple[th.Tensor, Report]:
    """The objective's mean over the batch."""
    batch, scale = inputs.batch, inputs.scalars.reward_scale
    if scale is not None:
        batch = batch._replace(returns=batch.returns / scale)
    statistics = inputs.statistics or {}
    online = partial(_values, structure, structure.online, weights | statistics, scale)
    target = partial(_values, structure, structure.target, inputs.target_weights | statistics, scale)
    q = td.Values(batch, online, target, inputs.scalars.double, structure.distance)
    with noise(inputs.generator, structure.noise_sizes):
        targets = structure.objective.target(q, batch).detach()
        _check_shape("target", targets, q.taken.shape)
        result = structure.objective.loss(q, batch, targets)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    _check_shape("loss", losses, batch.returns.shape)
    losses = losses if batch.weights is None else losses * batch.weights
    with th.no_grad():
        errors = td.expectation(targets - q.taken).abs()
        own = {"loss": losses, "q_mean": td.expectation(q.taken), "td_error": errors, **_double_metrics(q)}
        means = dict(zip(own, th.stack(list(own.values())).mean(dim=1).unbind(), strict=True))
        means = {name: value.float().mean() for name, value in metrics.items()} | means
    return losses.mean(), Report(errors, means)


def gradients(
    weights: Weights, structure: Structure, inputs: Inputs, out: th.Tensor | None = None
) -> tuple[th.Tensor, list[str], Report]:
    """The clipped gradient as one vector, and the names of the weights that the loss does not depend on.

    :param out: Memory for the gradient, which saves a large net a copy.
    """
    if structure.own_weights:
        mean, report = loss(weights, structure, inputs)
        for weight in weights.values():
            weight.grad = None
        mean.backward()  # unlike autograd.grad, it runs every kind of hook
        parts: dict[str, Any] = {name: weight.grad for name, weight in weights.items()}
    else:
        parts, report = th.func.grad(loss, has_aux=True)(weights, structure, inputs)
    unused = [name for name, part in parts.items() if part is None]
    parts |= {name: th.zeros_like(weights[name]) for name in unused}
    gradient = th.cat([part.flatten() for part in parts.values()], out=out)
    # Not every form of the Huber loss's gradient passes a NaN on, so add 0 or that NaN.
    norm = th.linalg.vector_norm(gradient) + (report.metrics["loss"] - report.metrics["loss"])
    report.metrics["grad_norm"] = norm
    return gradient.mul_((inputs.scalars.clip / (norm + 1e-6)).clamp(max=1.0)), unused, report


def update(
    weights: Weights, moments: Moments, adam: Adam, structure: Structure, inputs: Inputs
) -> tuple[Weights, Moments, th.Tensor, list[str], Report]:
    """The new weights and moments, which are the old ones unless all is finite, and :func:`gradients`."""
    gradient, unused, report = gradients(weights, structure, inputs)
    is_finite = report.metrics["grad_norm"].isfinite()
    return *adam.step(weights, moments, gradient, inputs.scalars.rate, is_finite), gradient, unused, report


def _values(
    structure: Structure,
    net: nn.Module,
    weights: Weights,
    scale: th.Tensor | None,
    observations: Tensors,
    learning: bool = False,
) -> th.Tensor:
    """One pass. Only the one that is learnt from applies Dropout and moves BatchNorm's statistics."""
    precision: AbstractContextManager = nullcontext()
    if structure.mixed_precision:
        precision = th.autocast(leaves(observations)[0].device.type, th.bfloat16, cache_enabled=False)
    try:
        if learning and structure.has_modes:
            net.train()
        with th.set_grad_enabled(learning), precision:
            if structure.own_weights:
                output = net(observations)
            else:
                output = th.func.functional_call(net, weights, (observations,))
            values = td.as_values(output.float() if structure.mixed_precision else output)
            return values if scale is None else values / scale
    finally:
        if learning and structure.has_modes:
            net.eval()


def _check_shape(method: str, result: th.Tensor, expected: th.Size) -> None:
    if result.shape != expected:  # it would broadcast, and train on something else
        wanted, found = tuple(expected), tuple(result.shape)
        raise ValueError(f"The objective's {method}() must return shape {wanted}, not {found}.")


def _double_metrics(q: td.Values) -> dict[str, th.Tensor]:
    """What Double changed, where that takes no further pass."""
    if not {"next_actions", "online_next", "target_next"} <= vars(q).keys():
        return {}
    scores = td.legal(q.target_next, q.batch.next_masks)
    best, choice = scores.max(dim=1)
    reduction = q.batch.discounts * (best - scores.gather(1, q.next_actions.unsqueeze(1)).squeeze(1))
    return {"double_reduction": reduction, "action_disagreement": choice != q.next_actions}
