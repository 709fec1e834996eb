"""Running statistics that live inside a network, so that it takes and gives the env's own units."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_double_dueling.common.trees import Tensors, by_key, from_keys

#: In standard deviations, as in VecNormalize.
OBSERVATION_CLIP = 10.0


class RunningScale(nn.Module):
    """The mean and the spread of all that it has been shown.

    :param floor: The scale stays above this share of the mean, so that a constant is not blown up.
    """

    count: th.Tensor
    mean: th.Tensor
    variance: th.Tensor
    scale: th.Tensor

    def __init__(self, shape: tuple[int, ...], floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.register_buffer("count", th.tensor(0))
        for name, value in {"mean": 0.0, "variance": 0.0, "scale": 1.0}.items():
            self.register_buffer(name, th.full(shape, value))

    def update(self, values: np.ndarray) -> None:
        """Take in a batch."""
        mean, variance = (self.mean.new_tensor(f(values, 0, np.float64)) for f in (np.mean, np.var))
        share = len(values) / self.count.add_(len(values))
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean) ** 2, share)
        self.mean.lerp_(mean, share)
        spread = (self.variance + (self.floor * self.mean) ** 2).sqrt()
        self.scale.copy_(th.where(spread > 0, spread, 1.0))


class Scaler(nn.Module):
    """Standardises each Box that is not an image or boolean, and knows the spread of discounted returns."""

    def __init__(self, space: spaces.Space, observations: bool, rewards: bool) -> None:
        super().__init__()
        boxes = {key: part for key, part in by_key(space).items() if isinstance(part, spaces.Box)}
        boxes = {key: box for key, box in boxes.items() if box.dtype != bool and not is_image_space(box)}
        self.keys = list(boxes) if observations else []
        self.parts = nn.ModuleList(RunningScale(boxes[key].shape, floor=1e-6) for key in self.keys)
        self.returns = RunningScale((), floor=0.1) if rewards else None

    def forward(self, observations: Tensors) -> Tensors:
        parts = by_key(observations)
        for key, running in zip(self.keys, self.parts, strict=True):
            standard = (parts[key] - running.mean) / running.scale
            parts[key] = standard.clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return from_keys(parts)

    def is_empty(self) -> bool:
        return not any(module.count for module in self.modules() if isinstance(module, RunningScale))

    def update(self, observations: list[dict[str, np.ndarray]], returns: list[np.ndarray]) -> None:
        """Take in batches of observations, by key, and of the discounted sums of rewards up to a step."""
        for key, running in zip(self.keys, self.parts, strict=True):
            running.update(np.concatenate([batch[key] for batch in observations]))  # type: ignore[operator]
        if self.returns is not None:
            self.returns.update(np.concatenate(returns))
