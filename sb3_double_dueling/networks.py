"""SB3's Q-network and sb3-contrib's quantile network, with a choice of head."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn import policies as qrdqn_policies
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as dqn_policies
from torch import nn

from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.extractors import SmallCNN
from sb3_double_dueling.heads import DuelingHead, add_noise

#: The share of the plain net's parameters that the default dueling net may lack.
PARAMETER_TOLERANCE = 0.1
#: Hidden layers of each stream when the plain net has no dense layer to split.
FALLBACK_STREAM_ARCH = (32,)
BUILT_IN_CNNS = (NatureCNN, SmallCNN)


def starts_at_zero(space: spaces.Space) -> bool:
    """Whether every discrete part of ``space`` counts from 0."""
    if isinstance(space, spaces.Dict):
        return all(starts_at_zero(part) for part in space.spaces.values())
    return not np.any(getattr(space, "start", 0))


def _count_from_zero(obs: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _count_from_zero(part, space[key]) for key, part in obs.items()}
    if isinstance(space, spaces.MultiDiscrete):
        return th.stack([obs[:, axis] - int(start) for axis, start in enumerate(space.start)], dim=1)
    return obs - int(space.start) if isinstance(space, spaces.Discrete) else obs


class SavesAtomically(BasePolicy):
    """``policy.save`` that cannot destroy an older file."""

    def save(self, path: str) -> None:
        if hasattr(path, "write"):
            super().save(path)
        else:
            with atomic_write(path) as file:
                super().save(file)  # type: ignore[arg-type]


class ValueNetwork(SavesAtomically):
    """Builds the stock network, then swaps its read-out. With no option set, it stays the stock one.

    See :class:`~sb3_double_dueling.policies.ValuePolicy` for the options.
    """

    action_space: spaces.Discrete
    activation_fn: type[nn.Module]
    features_dim: int
    net_arch: list[int]

    def __init__(
        self,
        *args: Any,
        dueling: bool = True,
        noisy: bool = False,
        stream_arch: Sequence[int] | None = None,
        trunk_grad_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.head_options = {
            "dueling": dueling,
            "noisy": noisy,
            "stream_arch": stream_arch,
            "trunk_grad_scale": trunk_grad_scale,
        }
        self._shift_observations = not starts_at_zero(self.observation_space)
        if any(map(nn.parameter.is_lazy, self.parameters())):  # give lazy layers their sizes
            self.eval()(self.obs_to_tensor(deepcopy(self.observation_space).sample())[0])
            self.train()
        if dueling:
            self.layers[-1] = self._dueling_head(stream_arch, trunk_grad_scale)
        if noisy:
            add_noise(self.layers)
            if self._ends_in_cnn_dense_layer():
                add_noise(self.features_extractor)

    @property
    def layers(self) -> nn.Sequential:
        """All that follows the features extractor."""
        raise NotImplementedError

    def _ends_in_cnn_dense_layer(self) -> bool:
        return not self.net_arch and type(self.features_extractor) in BUILT_IN_CNNS

    def _ends_in_dense_layer(self) -> bool:
        # Splitting anything else, such as concatenated inputs, would hide a part from each stream.
        weighted = [layer for layer in self.features_extractor.modules() if hasattr(layer, "weight")]
        weighted = [layer for layer in weighted if getattr(layer.weight, "ndim", 0) > 1]
        return bool(
            self.net_arch or (weighted and getattr(weighted[-1], "out_features", 0) == self.features_dim)
        )

    def _dueling_head(self, stream_arch: Sequence[int] | None, trunk_grad_scale: float) -> DuelingHead:
        n_outputs, width = self.layers[-1].weight.shape  # type: ignore[misc]
        n_atoms = n_outputs // int(self.action_space.n)
        if not stream_arch and trunk_grad_scale != 1.0:
            raise ValueError("trunk_grad_scale needs streams that stand apart: set stream_arch, e.g. [512].")
        if not stream_arch and width > 1 and self._ends_in_dense_layer():
            # A unit given to V saves a weight per action, which adds up where the read-out is large.
            spare = PARAMETER_TOLERANCE * sum(parameter.numel() for parameter in self.parameters())
            n_value = max(1, min(width // 2, int((spare + n_atoms) / max(n_outputs - n_atoms, 1))))
            value, advantage = nn.Linear(n_value, n_atoms), nn.Linear(width - n_value, n_outputs)
            return DuelingHead(value, advantage, n_atoms, split=(n_value, width - n_value))
        if self._ends_in_cnn_dense_layer():  # as in the paper, the streams start at the convolutions
            extractor: Any = self.features_extractor
            if not isinstance(extractor.linear, nn.Identity):  # as it is in a network being loaded
                width = self.features_dim = extractor._features_dim = extractor.linear[0].in_features
                extractor.linear = nn.Identity()
        hidden = list(stream_arch or FALLBACK_STREAM_ARCH)
        streams = [
            nn.Sequential(*create_mlp(width, n, hidden, self.activation_fn)) for n in (n_atoms, n_outputs)
        ]
        return DuelingHead(streams[0], streams[1], n_atoms, trunk_grad_scale=trunk_grad_scale)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        if self._shift_observations:
            obs = _count_from_zero(obs, self.observation_space)
        if self.training and type(features_extractor) is NatureCNN:
            # Its backward pass is faster with the channels last in memory.
            obs = th.stack(obs.unbind(1), dim=3).permute(0, 3, 1, 2)  # type: ignore[union-attr]
        return super().extract_features(obs, features_extractor)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        features = self.extract_features(obs, self.features_extractor)
        if th.is_autocast_enabled(features.device.type):
            # bfloat16 has under three digits, too few for the differences between Q-values.
            *trunk, read_out = self.layers
            for layer in trunk:
                features = layer(features)
            with th.autocast(features.device.type, enabled=False):
                return self._shaped(read_out(features.float()))
        return self._shaped(self.layers(features))

    def _shaped(self, output: th.Tensor) -> th.Tensor:
        return output

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return super()._predict(observation, deterministic) + int(self.action_space.start)  # type: ignore[safe-super]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.head_options


class QNetwork(ValueNetwork, dqn_policies.QNetwork):
    """Maps observations to (batch, actions) Q-values."""

    @property
    def layers(self) -> nn.Sequential:
        return self.q_net


class QuantileNetwork(ValueNetwork, qrdqn_policies.QuantileNetwork):
    """Maps observations to (batch, quantiles, actions) values."""

    @property
    def layers(self) -> nn.Sequential:
        return self.quantile_net

    def _shaped(self, output: th.Tensor) -> th.Tensor:
        return th.unflatten(output, 1, (self.n_quantiles, -1))
