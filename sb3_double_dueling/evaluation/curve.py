"""How the returns went during training."""

import math
from typing import NamedTuple

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import DQN


class Mean(NamedTuple):
    """A mean return and its standard error."""

    value: float
    error: float

    def exceeds(self, other: "Mean", errors: float) -> bool:
        return self.value - other.value > errors * math.hypot(self.error, other.error)


class Curve:
    """The returns of the training episodes. A stock model remembers only its last hundred."""

    def __init__(self, model: DQN | QRDQN) -> None:
        recent = np.array([[info["l"], info["r"]] for info in model.ep_info_buffer or []]).reshape(-1, 2)
        lengths, returns = recent.T
        ends = model.num_timesteps - lengths.sum() + lengths.cumsum()
        points = getattr(model, "training_scores", None) or np.c_[ends, returns, np.ones_like(ends)]
        self.steps, self.means, self.counts = np.array(points, float).T
        self.end, self._recent = model.num_timesteps, returns
        # Differences of neighbours leave the trend out of the noise.
        self.noise = math.sqrt(np.mean(np.diff(returns) ** 2) / 2) if len(returns) > 1 else math.inf

    @property
    def first(self) -> Mean:
        """The mean over the tenth of the run that starts with the first point."""
        start = (self.steps[0] - 1) / self.end if len(self.steps) else 0
        return self.between(start, start + 0.1)

    @property
    def is_flat(self) -> bool:
        """Whether nearly all episodes had the same return."""
        usual = np.median(self.means)
        if np.isclose(self.means, usual, atol=0).mean() >= 0.8:
            return True
        # One rare success moves its whole stretch, so count in units of the largest that is known.
        success = np.abs(np.r_[self.means, self._recent] - usual).max()
        return bool(np.average(np.abs(self.means - usual), weights=self.counts) <= 0.1 * success)

    def between(self, first: float, last: float) -> Mean:
        """The mean between two shares of the run. It is NaN if no episode ended there."""
        inside = (first * self.end < self.steps) & (self.steps <= last * self.end)
        if not (episodes := self.counts[inside].sum()):
            return Mean(math.nan, math.inf)
        return Mean(self.counts[inside] @ self.means[inside] / episodes, self.noise / math.sqrt(episodes))
