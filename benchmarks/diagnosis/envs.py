"""Small envs on which one cause bites, and wrappers that change an env's units."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers


class Room(gym.Env):
    """Walk to the opposite corner of an empty room, which pays 1. With one axis it is a chain."""

    def __init__(self, *shape: int) -> None:
        self.goal = np.array(shape) - 1
        self.observation_space = spaces.Box(0, 1, (len(shape),))
        self.action_space = spaces.Discrete(2 * len(shape))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros_like(self.goal)
        return np.float32(self.place / self.goal), {}

    def step(self, action):
        axis, forward = divmod(int(action), 2)
        self.place[axis] = min(max(self.place[axis] + 2 * forward - 1, 0), self.goal[axis])
        arrived = bool((self.place == self.goal).all())
        return np.float32(self.place / self.goal), float(arrived), arrived, False, {}


class Casino(gym.Env):
    """Leave (0), or place one of many bets that lose on average. The observation tells nothing."""

    def __init__(self, n_bets: int, edge: float, n_features: int) -> None:
        self.edge = edge
        self.observation_space = spaces.Box(-1, 1, (n_features,))
        self.action_space = spaces.Discrete(1 + n_bets)

    def _observe(self):
        return np.float32(self.np_random.uniform(-1, 1, self.observation_space.shape))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward = self.np_random.normal(-self.edge, 1) if action else 0.0
        return self._observe(), reward, bool(action == 0), False, {}


class Shelf(gym.Env):
    """Pick an item. Each has a fixed worth, and only a few are in stock, which only the mask shows."""

    def __init__(self, n_items: int = 20) -> None:
        self.observation_space = spaces.Discrete(1)
        self.action_space = spaces.Discrete(n_items)

    def _restock(self):
        self.stock = self.np_random.permutation(self.action_space.n) < 4
        return 0

    def action_masks(self):
        return self.stock

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._restock(), {}

    def step(self, action):
        reward = self.stock[action] * action / self.action_space.n
        return self._restock(), float(reward), False, False, {}


class Quiz(gym.Env):
    """Each question has one right answer, which must be learnt by heart."""

    def __init__(self, n_questions: int, n_answers: int) -> None:
        self.answers = np.random.default_rng(0).integers(n_answers, size=n_questions)
        self.observation_space = spaces.Discrete(n_questions)
        self.action_space = spaces.Discrete(n_answers)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.question = int(self.np_random.integers(len(self.answers)))
        return self.question, {}

    def step(self, action):
        return self.question, float(action == self.answers[self.question]), True, False, {}


def in_units(env: gym.Env, scale: object = 1, offset: float = 0) -> gym.Env:
    space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return wrappers.TransformObservation(env, lambda obs: np.float32(obs * np.array(scale) + offset), space)


def paying(env: gym.Env, scale: float) -> gym.Env:
    return wrappers.TransformReward(env, lambda reward: scale * reward)


def with_distractions(env: gym.Env, count: int) -> gym.Env:
    """Adds features that are noise, as many real observations have."""
    space = spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + count,))
    return wrappers.TransformObservation(
        env, lambda obs: np.float32([*obs, *env.np_random.uniform(-1, 1, count)]), space
    )
