"""Feature extractors for the images that SB3's NatureCNN does not take."""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import torch_layers
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

NATURE_CNN_MIN_SIZE = 36


def fits_nature_cnn(space: spaces.Space, normalized_image: bool = False) -> bool:
    """Whether ``space`` holds images that NatureCNN accepts and does not shrink to nothing."""
    shape = space.shape or ()
    return is_image_space(space, normalized_image=normalized_image) and min(shape[1:]) >= NATURE_CNN_MIN_SIZE


def is_large_float_image(space: spaces.Space) -> bool:
    """Whether ``space`` holds images of NatureCNN's size that are scaled already, as by VecNormalize."""
    sides = sorted(space.shape or ())
    return len(sides) == 3 and sides[1] >= NATURE_CNN_MIN_SIZE and np.dtype(space.dtype).kind == "f"


class NatureCNN(torch_layers.NatureCNN):
    """SB3's, for float images with the channels first or last. SB3 moves them only in uint8 images."""

    def __init__(self, observation_space: spaces.Box, features_dim: int = 512) -> None:
        self.channels_last = _has_channels_last(observation_space)
        shape = np.roll(observation_space.shape, self.channels_last).tolist()
        super().__init__(spaces.Box(0, 1, shape), features_dim, normalized_image=True)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return super().forward(observations.permute(0, 3, 1, 2) if self.channels_last else observations)


class SmallCNN(BaseFeaturesExtractor):
    """Two 3x3 convolutions (16 and 32 filters) and a dense layer, for small images and grids.

    Any SB3 algorithm takes it as ``features_extractor_class``.

    :param observation_space: A Box or MultiBinary space of three axes. The channels are the last axis
        if that is shorter than the first or if only the first two are equal, as in MinAtar's 10x10xC.
    :param features_dim: Units in the dense layer.
    :param strides: Of the two convolutions. By default each is 2 if its input is over 12 pixels wide.
    :param channels_last: Overrides the guess about the channel axis. A cube counts as channels last if
        it is boolean.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 128,
        strides: Sequence[int] | None = None,
        channels_last: bool | None = None,
    ) -> None:
        super().__init__(observation_space, features_dim)
        shape = observation_space.shape
        if shape is None or len(shape) != 3:
            raise ValueError(
                f"A CNN needs observations with three axes (channels, height, width), not "
                f'{observation_space}. Use "MlpPolicy", or "MultiInputPolicy" for a Dict.'
            )
        if channels_last is None:
            channels_last = _has_channels_last(observation_space)
        self.channels_last = channels_last
        channels, height, width = (shape[2], *shape[:2]) if channels_last else shape
        layers: list[nn.Module] = []
        for index, filters in enumerate((16, 32)):
            size = min(height, width)
            stride = strides[index] if strides else 2 if size > 12 else 1
            # A strided kernel can skip the last row or column, and a tiny grid can vanish: pad both.
            padding = [int(side < 3 or (side - 3) % stride > 0) for side in (height, width)]
            layers += [nn.Conv2d(channels, filters, 3, stride, (padding[0], padding[1])), nn.ReLU()]
            height = (height + 2 * padding[0] - 3) // stride + 1
            width = (width + 2 * padding[1] - 3) // stride + 1
            channels = filters
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * height * width, features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        if self.channels_last:
            observations = observations.permute(0, 3, 1, 2)
        return self.linear(self.cnn(observations))


def _has_channels_last(space: spaces.Space) -> bool:
    first, middle, last = space.shape or ()
    if first == middle == last:
        return space.dtype == np.bool_
    return first == middle or (middle != last and last < first)


class MultiInputExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor``, but images too small for NatureCNN go through :class:`SmallCNN`.

    :param observation_space: A Dict space.
    :param cnn_output_dim: Features per image.
    :param normalized_image: Whether every Box of three axes counts as an image.
    """

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        super().__init__(observation_space, features_dim=1)
        self.extractors = nn.ModuleDict()
        self._features_dim = 0
        for key, space in observation_space.spaces.items():
            is_image = is_image_space(space, normalized_image=normalized_image)
            if fits_nature_cnn(space, normalized_image):
                self.extractors[key] = torch_layers.NatureCNN(space, cnn_output_dim, normalized_image)
            else:
                self.extractors[key] = SmallCNN(space, cnn_output_dim) if is_image else nn.Flatten()
            self._features_dim += cnn_output_dim if is_image else get_flattened_obs_dim(space)

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return th.cat([extractor(observations[key]) for key, extractor in self.extractors.items()], dim=1)
