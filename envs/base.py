"""What the envs share: the step and render protocol, and checks of their arguments."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from . import window

BACKGROUND = (24, 26, 33)
GREY = (70, 75, 90)
WHITE = (240, 240, 240)
BLUE = (86, 180, 233)
GREEN = (0, 178, 125)
ORANGE = (230, 159, 0)
RED = (220, 70, 50)

QFunction = Callable[[np.ndarray], np.ndarray]


def check_int(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return int(value)


def check_float(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
    return float(value)


def blank(height: int, width: int) -> np.ndarray:
    return np.full((height, width, 3), BACKGROUND, dtype=np.uint8)


def enlarge(image: np.ndarray, factor: int) -> np.ndarray:
    return image.repeat(factor, axis=0).repeat(factor, axis=1)


class SolvedEnv(gym.Env[np.ndarray, Any], ABC):
    """An env with discrete actions whose optimal Q-values are known.

    :param observation_space: The space of observations.
    :param action_names: A name for each action.
    :param render_mode: None, "rgb_array" or "human".
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space: spaces.Box

    def __init__(
        self, observation_space: spaces.Box, action_names: list[str], render_mode: str | None
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f'render_mode must be None, "rgb_array" or "human", not {render_mode!r}')
        self.observation_space = observation_space
        self.action_names = action_names
        self.n_actions = len(action_names)
        self.action_space = spaces.Discrete(self.n_actions)
        self.render_mode = render_mode

    @abstractmethod
    def _start(self) -> None:
        """Set the state in which an episode starts."""

    @abstractmethod
    def _advance(self, action: int) -> tuple[float, bool]:
        """Apply an action, and return the reward and whether the episode ended."""

    @abstractmethod
    def _observe(self) -> np.ndarray:
        """Return the state's observation, as a new array."""

    @abstractmethod
    def _draw(self) -> np.ndarray:
        """Return an RGB picture of the state."""

    @abstractmethod
    def _solve(self, gamma: float) -> QFunction:
        """Return the function from a batch of observations to their optimal Q-values."""

    def _info(self) -> dict[str, Any]:
        return {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._start()
        if self.render_mode == "human":
            self.render()
        return self._observe(), self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = operator.index(action)
        if not 0 <= action < self.n_actions:
            raise ValueError(f"The action must be from 0 to {self.n_actions - 1}, not {action}")
        reward, terminated = self._advance(action)
        if self.render_mode == "human":
            self.render()
        return self._observe(), reward, terminated, False, self._info()

    def render(self) -> Any:
        if self.render_mode == "rgb_array":
            return self._draw()
        if self.render_mode == "human":
            window.show(self._draw(), type(self).__name__, self.metadata["render_fps"])
        return None

    def close(self) -> None:
        if self.render_mode == "human":
            window.close()

    def get_action_meanings(self) -> list[str]:
        """Return the actions' names, as Atari envs do."""
        return list(self.action_names)

    def optimal_q_values(self, gamma: float) -> Callable[[ArrayLike], np.ndarray]:
        """Solve the task, without its time limit.

        :param gamma: The discount factor.
        :return: A function from one observation, or a batch, to Q* of shape (..., n_actions).
        """
        solution = self._solve(check_float("gamma", gamma, 0, 1))
        shape = self.observation_space.shape

        def q_values(observation: ArrayLike) -> np.ndarray:
            array = np.asarray(observation)
            if array.shape[-len(shape) :] != shape:
                raise ValueError(f"Expected observations of shape (..., *{shape}), not {array.shape}")
            return solution(array.reshape(-1, *shape)).reshape(*array.shape[: -len(shape)], self.n_actions)

        return q_values
