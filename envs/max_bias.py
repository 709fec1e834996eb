"""The maximization-bias MDP."""

from typing import Any

import numpy as np
from gymnasium import spaces

from .base import BLUE, GREY, WHITE, QFunction, SolvedEnv, blank, check_float, check_int, enlarge

LEFT = 0
# The order of the states is the order in which they are drawn.
LEFT_END, B, A, RIGHT_END = range(4)
OBSERVATIONS = np.array([[0, 0], [0, 1], [1, 0], [0, 0]], dtype=np.float32)


class MaxBiasEnv(SolvedEnv):
    """Example 6.7 of Sutton and Barto: a bad choice that noise makes look good.

    Episodes start in A. There action 0 (LEFT) leads to B, and every other action ends the episode;
    all of them pay 0. In B every action ends the episode with a normally distributed reward. The
    largest of many noisy estimates is positive even when their mean is not, so Q-learning goes LEFT.

    The observation is [1, 0] in A, [0, 1] in B and [0, 0] at the end. ``info["left"]`` says whether
    this episode went LEFT.

    :param n_actions: The number of actions in both states.
    :param mean: The mean of the reward in B.
    :param noise: Its standard deviation.
    :param render_mode: None, "rgb_array" or "human".
    """

    def __init__(
        self, n_actions: int = 8, mean: float = -0.1, noise: float = 1.0, render_mode: str | None = None
    ) -> None:
        names = ["left"] + ["right"] * (check_int("n_actions", n_actions, 2, 10_000) - 1)
        super().__init__(spaces.Box(0, 1, (2,), np.float32), names, render_mode)
        self.mean = check_float("mean", mean, -1e6, 1e6)
        self.noise = check_float("noise", noise, 0, 1e6)
        self.state = A

    def _start(self) -> None:
        self.state = A

    def _advance(self, action: int) -> tuple[float, bool]:
        if self.state == B:
            self.state = LEFT_END
            return self.np_random.normal(self.mean, self.noise), True
        self.state = B if action == LEFT else RIGHT_END
        return 0.0, self.state == RIGHT_END

    def _observe(self) -> np.ndarray:
        return OBSERVATIONS[self.state].copy()

    def _info(self) -> dict[str, Any]:
        return {"left": self.state in (B, LEFT_END)}

    def _draw(self) -> np.ndarray:
        image = blank(15, 45)
        image[7, 6:39] = GREY
        for state in (LEFT_END, B, A, RIGHT_END):
            centre = 6 + 11 * state
            radius, colour = (3, BLUE) if state in (A, B) else (2, GREY)
            image[7 - radius : 8 + radius, centre - radius : centre + radius + 1] = colour
            if state == self.state:
                image[6:9, centre - 1 : centre + 2] = WHITE
        return enlarge(image, 8)

    def _solve(self, gamma: float) -> QFunction:
        table = np.zeros((2, self.n_actions))
        table[0, LEFT] = gamma * self.mean
        table[1] = self.mean
        return lambda observations: observations @ table
