"""Processes and models whose true prediction gap is known, for the coverage benchmark and the tests."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN


class Leaky(gym.Env):
    """
    One state. Its value is ``reward * pay_chance / (1 - gamma * (1 - end_chance))`` under any policy.

    :param end_chance: Chance that a step ends the episode
    :param reward: What a step pays
    :param pay_chance: Chance that it pays at all
    """

    def __init__(self, end_chance: float = 0.0, reward: float = 1.0, pay_chance: float = 1.0):
        self.observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.end_chance, self.reward, self.pay_chance = end_chance, reward, pay_chance

    def value(self, gamma: float = 0.99) -> float:
        return self.reward * self.pay_chance / (1 - gamma * (1 - self.end_chance))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> tuple:
        reward = self.reward if self.np_random.random() < self.pay_chance else 0.0
        return np.ones(1, np.float32), reward, self.np_random.random() < self.end_chance, False, {}


class _FixedQ(th.nn.Module):
    def __init__(self, q_values: Callable[[Any], Any]):
        super().__init__()
        self.q_values = q_values

    def forward(self, observations: Any) -> th.Tensor:
        if isinstance(observations, dict):
            arrays: Any = {key: part.numpy() for key, part in observations.items()}
        else:
            arrays = observations.numpy()
        return th.as_tensor(self.q_values(arrays), dtype=th.float32)


def known_model(env: Any, q_values: Callable[[Any], Any], policy: str = "MlpPolicy", **kwargs: Any) -> DQN:
    """A stock DQN whose network is a given function from a batch of observations to their Q-values."""
    model = DQN(policy, env, buffer_size=1, device="cpu", **kwargs)
    model.policy.q_net = _FixedQ(q_values)
    return model


def constant(*row: float) -> Callable[[Any], np.ndarray]:
    """The same Q-values in every state."""
    return lambda observations: np.tile(row, (len(observations), 1))


def frozen_lake_q(gamma: float = 0.99) -> np.ndarray:
    """Q* of the slippery 4x4 FrozenLake, by value iteration."""
    table = gym.make("FrozenLake-v1").unwrapped.P
    moves, rewards = np.zeros((16, 4, 16)), np.zeros((16, 4))
    for state, action in np.ndindex(16, 4):
        for chance, following, reward, ended in table[state][action]:
            rewards[state, action] += chance * reward
            moves[state, action, following] += chance * (not ended)
    q_values = np.zeros((16, 4))
    for _ in range(2_000):
        q_values = rewards + gamma * moves @ q_values.max(axis=1)
    return q_values
