"""SB3's Q-network and sb3-contrib's quantile network, with a choice of head."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn import policies as qrdqn_policies
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device
from stable_baselines3.dqn import policies as dqn_policies
from torch import nn

from sb3_double_dueling import extractors
from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.heads import DuelingHead, add_layer_norm, add_noise
from sb3_double_dueling.normalization import Scaler

#: A narrower last layer is doubled, up to this. Sharing it out as it is learns worse than stock DQN.
WIDE_LAYER = 256
#: The share of the plain net's parameters that a dueling net may lack when its streams share a layer.
PARAMETER_TOLERANCE = 0.1
#: Hidden layers of each stream when the plain net has no dense layer to split.
FALLBACK_STREAM_ARCH = (32,)
BUILT_IN_CNNS = (NatureCNN, extractors.NatureCNN, extractors.SmallCNN)


@dataclass(frozen=True)
class NetworkOptions:
    """What our policies and networks take beside the stock arguments. The model sets the first five.

    :param dueling: Whether Q = V + A - mean(A).
    :param noisy: Whether the dense layers after the features are noisy.
    :param normalize_observations: Whether the network standardises its input by running statistics.
    :param normalize_rewards: Whether it learns in units of the returns' spread, and converts its output back.
    :param layer_norm: Whether each hidden dense layer is normalised before its activation.
    :param match_parameters: Whether the dueling streams share out the last dense layer however narrow it
        is, which keeps the parameter count within 10% of the plain net's.
    :param stream_arch: Hidden layers of each dueling stream, after all of ``net_arch``. They take the
        place of a built-in CNN's dense layer.
    :param trunk_grad_scale: Multiplies the gradient that the streams of ``stream_arch`` pass back.
    """

    dueling: bool = True
    noisy: bool = False
    normalize_observations: bool = False
    normalize_rewards: bool = False
    layer_norm: bool = False
    match_parameters: bool = False
    stream_arch: Sequence[int] | None = None
    trunk_grad_scale: float = 1.0

    @classmethod
    def pop(cls, kwargs: dict[str, Any]) -> "NetworkOptions":
        """Take these options out of a constructor's keyword arguments."""
        return cls(**{name: kwargs.pop(name) for name in vars(cls()) if name in kwargs})


def starts_at_zero(space: spaces.Space) -> bool:
    """Whether every discrete part of ``space`` counts from 0."""
    if isinstance(space, spaces.Dict):
        return all(starts_at_zero(part) for part in space.spaces.values())
    return not np.any(getattr(space, "start", 0))


def _as_sb3_expects(obs: Any, space: spaces.Space) -> Any:
    """SB3 needs discrete values that count from 0, and cannot flatten a scalar."""
    if isinstance(space, spaces.Dict):
        return {key: _as_sb3_expects(part, space[key]) for key, part in obs.items()}
    if starts_at_zero(space):
        return obs.unsqueeze(1) if isinstance(space, spaces.Box) and not space.shape else obs
    if isinstance(space, spaces.MultiDiscrete):
        return th.stack([obs[:, axis] - int(start) for axis, start in enumerate(space.start)], dim=1)
    return obs - int(space.start) if isinstance(space, spaces.Discrete) else obs


class SavedAlone(BasePolicy):
    """``policy.save`` that cannot destroy an older file, and ``load`` that gives a file the head it had."""

    options: NetworkOptions

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | vars(self.options)

    def save(self, path: str) -> None:
        with nullcontext(path) if hasattr(path, "write") else atomic_write(path) as file:
            super().save(file)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Any:
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        module = cls(**{"match_parameters": True} | saved["data"])  # files that do not say are from 0.1
        module.load_state_dict(saved["state_dict"])
        return module.to(get_device(device))


class ValueNetwork(SavedAlone):
    """Builds the stock network, then swaps its read-out. With every option off, it stays the stock one."""

    action_space: spaces.Discrete
    activation_fn: type[nn.Module]
    features_dim: int
    net_arch: list[int]
    #: Only with one of the two ``normalize_*`` options.
    scaler: Scaler

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = NetworkOptions.pop(kwargs)
        super().__init__(*args, **kwargs)
        self.options, space = options, self.observation_space
        has_scalar = any(isinstance(part, spaces.Box) and not part.shape for part in by_key(space).values())
        self._adapts_observations = has_scalar or not starts_at_zero(space)
        scales = (options.normalize_observations, options.normalize_rewards)
        if any(scales):
            self.scaler = Scaler(space, *scales)
        if any(map(nn.parameter.is_lazy, self.parameters())):  # give lazy layers their sizes
            self.eval()(self.obs_to_tensor(deepcopy(space).sample())[0])
            self.train()
        if options.dueling:
            self.layers[-1] = self._dueling_head(options.stream_arch, options.trunk_grad_scale)
        for part in [self.layers, *[self.features_extractor] * self._ends_in_cnn_dense_layer()]:
            if options.layer_norm:
                add_layer_norm(part)
            if options.noisy:
                add_noise(part)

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
        width = getattr(weighted[-1], "out_features", 0) if weighted else 0
        return bool(self.net_arch) or width == self.features_dim

    def _dueling_head(self, stream_arch: Sequence[int] | None, trunk_grad_scale: float) -> DuelingHead:
        n_outputs, width = self.layers[-1].weight.shape  # type: ignore[misc]
        n_atoms = n_outputs // int(self.action_space.n)
        if not stream_arch and trunk_grad_scale != 1.0:
            raise ValueError(
                "trunk_grad_scale needs separate value and advantage layers: set stream_arch, e.g. [512]."
            )
        if not stream_arch and self.net_arch and width < WIDE_LAYER and not self.options.match_parameters:
            width = min(2 * width, WIDE_LAYER)
            self.layers[-3] = nn.Linear(self.layers[-3].in_features, width)  # type: ignore[arg-type]
            n_value = max(1, width // 4)  # A decides the actions, so it gains more from a unit than V does
            value, advantage = nn.Linear(n_value, n_atoms), nn.Linear(width - n_value, n_outputs)
            return DuelingHead(value, advantage, n_atoms, split=(n_value, width - n_value))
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
        value_stream = nn.Sequential(*create_mlp(width, n_atoms, hidden, self.activation_fn))
        advantage_stream = nn.Sequential(*create_mlp(width, n_outputs, hidden, self.activation_fn))
        return DuelingHead(value_stream, advantage_stream, n_atoms, trunk_grad_scale=trunk_grad_scale)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        if self.options.normalize_observations:
            obs = self.scaler(obs)
        if self._adapts_observations:
            obs = _as_sb3_expects(obs, self.observation_space)
        if th.is_grad_enabled() and type(features_extractor) is NatureCNN:
            # Its backward pass is faster with the channels last in memory.
            obs = th.stack(obs.unbind(1), dim=3).permute(0, 3, 1, 2)  # type: ignore[union-attr]
        return super().extract_features(obs, features_extractor)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        features = self.extract_features(obs, self.features_extractor)
        if th.is_autocast_enabled("cpu") or th.is_autocast_enabled("cuda"):
            # bfloat16 has under three digits, too few for the differences between Q-values.
            *trunk, read_out = self.layers
            for layer in trunk:
                features = layer(features)
            with th.autocast(features.device.type, enabled=False):
                output = read_out(features.float())
        else:
            output = self.layers(features)
        if self.options.normalize_rewards:
            output = output * self.scaler.returns.scale  # type: ignore[union-attr]
        return self._shaped(output)

    def _shaped(self, output: th.Tensor) -> th.Tensor:
        return output

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return super()._predict(observation, deterministic) + int(self.action_space.start)  # type: ignore[safe-super]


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
