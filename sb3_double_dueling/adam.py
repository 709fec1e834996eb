"""Steps a stock Adam or AdamW through torch's fused kernel, on the optimizer's own state.

``optimizer.step()`` spends longer in Python than in arithmetic on a small net, and its ``fused`` and
``capturable`` flags would be saved with the model and tie the file to a device.
"""

from typing import Any

import torch as th
from torch.optim import optimizer as optimizer_module

_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")
_MOMENTS = ("exp_avg", "exp_avg_sq")
# One launch of the CUDA kernel takes this many tensors, and gives each a block of threads per 65,536 numbers.
_TENSORS_PER_LAUNCH, _BLOCK = 36, 65_536


def is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    """Whether :class:`FusedAdam` does all that ``optimizer.step()`` would."""
    return (
        type(optimizer) in (th.optim.Adam, th.optim.AdamW)
        and "step" not in vars(optimizer)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (
            optimizer_module._global_optimizer_pre_hooks or optimizer_module._global_optimizer_post_hooks
        )
        and not any(group[option] for group in optimizer.param_groups for option in _UNSUPPORTED)
    )


def fits_kernel(parameter: th.Tensor) -> bool:
    """Whether the fused kernel can step this parameter."""
    return (
        parameter.dtype == th.float32
        and parameter.is_contiguous()
        and (parameter.is_cpu or parameter.is_cuda)
    )


def _piece_size(parameters: list[th.Tensor]) -> int | None:
    """The length to cut tensors to, if that puts more of a GPU to work in a single launch."""
    if not parameters[0].is_cuda:
        return None
    sizes = [parameter.numel() for parameter in parameters]
    for piece in range(4096, min(max(sizes), _BLOCK) // 2, 4096):
        if sum(-(-size // piece) for size in sizes) <= _TENSORS_PER_LAUNCH:
            return piece
    return None


def _cut(tensors: list[th.Tensor], size: int | None) -> list[th.Tensor]:
    return tensors if size is None else [piece for tensor in tensors for piece in tensor.view(-1).split(size)]


class FusedAdam:
    """:param optimizer: One that :func:`is_plain_adam`, each of whose parameters :func:`fits_kernel`."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters: list[Any] = []
        self._groups: list[Any] = []
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._trainable = [parameter for parameter in held if parameter.requires_grad]
        states = [optimizer.state[parameter] for parameter in self._trainable]
        # Tensors, so that a captured step sees their later values.
        self._rates = [th.zeros((), device=held[0].device) for _ in optimizer.param_groups]
        self._rate_values = [0.0] * len(self._rates)
        # Each parameter's step count is a view of this, so that one addition counts for all of them.
        self._steps = th.tensor([float(state.get("step", 0)) for state in states], device=held[0].device)
        #: The step counts and moments that a step changes.
        self.state = [self._steps]
        for parameter, state, step in zip(self._trainable, states, self._steps.unbind(), strict=True):
            state["step"] = step
            self.state += [state.setdefault(name, th.zeros_like(parameter)) for name in _MOMENTS]
        # A caller may tell by their ids whether these were replaced, so keep the ids from being reused.
        self._held = [*optimizer.param_groups, *map(dict, states)]

    def read_learning_rates(self) -> None:
        """Take up the rates that the optimizer's groups hold now."""
        values = [float(group["lr"]) for group in self._optimizer.param_groups]
        if values != self._rate_values:
            self._rate_values = values
            for rate, value in zip(self._rates, values, strict=True):
                rate.fill_(value)

    def _sort_into_groups(self, parameters: list[Any]) -> None:
        self._parameters, self._groups = parameters, []
        stepped = set(parameters)
        self._increments = self._steps.new_tensor([parameter in stepped for parameter in self._trainable])
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            members = set(group["params"])
            places = [place for place, parameter in enumerate(parameters) if parameter in members]
            if not places:
                continue
            weights = [parameters[place].detach() for place in places]
            states = [self._optimizer.state[parameters[place]] for place in places]
            size = _piece_size(weights)
            means, squares = (_cut([state[name] for state in states], size) for name in _MOMENTS)
            steps = [
                state["step"]
                for state, weight in zip(states, weights, strict=True)
                for _ in _cut([weight], size)
            ]
            self._groups.append((group, rate, places, size, _cut(weights, size), means, squares, steps))

    def step(self, parameters: list[Any], gradients: list[th.Tensor], skip: th.Tensor) -> None:
        """Apply the gradients, unless ``skip`` is 1. Passing the same list of parameters saves time."""
        if parameters is not self._parameters:
            self._sort_into_groups(parameters)
        self._steps += self._increments
        for group, rate, places, size, weights, means, squares, steps in self._groups:
            kernel = th._fused_adamw_ if group["decoupled_weight_decay"] else th._fused_adam_
            kernel(
                weights,
                _cut([gradients[place] for place in places], size),
                means,
                squares,
                [],
                steps,
                lr=rate,
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
                found_inf=skip,
            )
