"""The dueling head, the noisy layer, and adding layers to a network."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import add
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F


class _Noise:
    """Hands out Gaussian numbers under the signed square root, which it takes of a whole pass's at once."""

    def __init__(self, generator: th.Generator | None = None, sizes: tuple[int, ...] = ()) -> None:
        self._source: dict[str, Any] = {} if generator is None else {"generator": generator}
        self._sizes, self._next = sizes, 0

    def take(self, ends: tuple[int, int], device: th.device) -> tuple[th.Tensor, th.Tensor]:
        """The noise on a layer's inputs and on its outputs."""
        if self._sizes[self._next : self._next + 2] != ends or not self._next:
            sizes = self._sizes if self._sizes[:2] == ends else ends
            counts = map(add, sizes[::2], sizes[1::2])
            drawn = th.cat([th.randn(count, device=device, **self._source) for count in counts])
            self._sizes, self._next = sizes, 0
            self._ready = (drawn.sign() * drawn.abs().sqrt()).split_with_sizes(sizes)
        self._next += 2
        return self._ready[self._next - 2], self._ready[self._next - 1]


_NOISE: ContextVar[_Noise | None] = ContextVar("noise", default=None)


class DuelingHead(nn.Module):
    """Q = V + A - mean(A), for each atom (Wang et al. 2016).

    :param value: The stream that gives one number per atom.
    :param advantage: The stream that gives one number per atom and action.
    :param n_atoms: 1 for DQN, the number of quantiles for QR-DQN.
    :param split: How many of the input's units belong to V and how many to A. With None both streams
        read all of them, and need hidden layers of their own.
    :param trunk_grad_scale: Multiplies the gradient that the streams pass back.
    """

    def __init__(
        self,
        value: nn.Module,
        advantage: nn.Module,
        n_atoms: int = 1,
        split: tuple[int, int] | None = None,
        trunk_grad_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.value = value
        self.advantage = advantage
        self.n_atoms = n_atoms
        self.split = split
        self.trunk_grad_scale = trunk_grad_scale

    def forward(self, hidden: th.Tensor) -> th.Tensor:
        """(batch, atoms * actions), the shape of the linear layer that this replaces."""
        if self.trunk_grad_scale != 1.0 and hidden.requires_grad:
            hidden = hidden.detach() + self.trunk_grad_scale * (hidden - hidden.detach())
        for_value, for_advantage = hidden.split_with_sizes(self.split, 1) if self.split else (hidden, hidden)
        value, advantage = self.value(for_value), self.advantage(for_advantage)
        if self.n_atoms > 1:
            value, advantage = value.unsqueeze(2), th.unflatten(advantage, 1, (self.n_atoms, -1))
        # As a sum, the mean takes one operation fewer.
        total, n_actions = advantage.sum(dim=-1, keepdim=True), advantage.shape[-1]
        q_values = th.sub(value, total, alpha=1 / n_actions) + advantage
        return q_values.flatten(1) if self.n_atoms > 1 else q_values


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise on its parameters (Fortunato et al. 2018).

    Each call in training mode or inside :func:`noise` draws new noise. Otherwise there is none.

    :param layer: The layer whose parameters become the means.
    :param sigma: The initial noise, before it is divided by the root of the fan-in.
    """

    def __init__(self, layer: nn.Linear, sigma: float = 0.5) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        self.weight_sigma = nn.Parameter(th.full_like(layer.weight, sigma / layer.in_features**0.5))
        self.bias_sigma = nn.Parameter(th.full_like(layer.bias, sigma / layer.in_features**0.5))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if (source := _NOISE.get()) is None and not self.training:
            return F.linear(inputs, self.weight, self.bias)
        noise_in, noise_out = (source or _Noise()).take((self.in_features, self.out_features), inputs.device)
        if inputs.numel() == self.in_features:  # for one row it is quicker not to build the noisy weights
            scattered = F.linear(inputs * noise_in, self.weight_sigma, self.bias_sigma)
            return th.addcmul(F.linear(inputs, self.weight, self.bias), scattered, noise_out)
        weight = th.addcmul(self.weight, self.weight_sigma, th.outer(noise_out, noise_in))
        return F.linear(inputs, weight, th.addcmul(self.bias, self.bias_sigma, noise_out))


def noise_sizes(module: nn.Module) -> tuple[int, ...]:
    """The numbers of inputs and of outputs of each noisy layer, end to end."""
    layers = [layer for layer in module.modules() if isinstance(layer, NoisyLinear)]
    return tuple(size for layer in layers for size in (layer.in_features, layer.out_features))


@contextmanager
def noise(generator: th.Generator | None = None, sizes: tuple[int, ...] = ()) -> Iterator[None]:
    """Make noisy layers draw their noise, and leave BatchNorm and Dropout in the mode that they are in.

    :param sizes: The network's :func:`noise_sizes`, with which this is quicker.
    """
    token = _NOISE.set(_Noise(generator, sizes))
    try:
        yield
    finally:
        _NOISE.reset(token)


def add_noise(module: nn.Module) -> None:
    """Replace every linear layer inside ``module`` with a noisy one."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, NoisyLinear(child))
        else:
            add_noise(child)


def add_layer_norm(module: nn.Module) -> None:
    """Normalise each linear layer inside ``module`` that another follows, without a gain or a bias."""
    for stack in [part for part in module.modules() if isinstance(part, nn.Sequential)]:
        for index in reversed(range(len(stack) - 1)):
            if isinstance(layer := stack[index], nn.Linear):
                stack.insert(index + 1, nn.LayerNorm(layer.out_features, elementwise_affine=False))
