"""Tiny envs with known behaviour, and short ways to build and compare models."""

import ast
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_double_dueling import DoubleDuelingDQN, td
from sb3_double_dueling.common.trees import for_each

SMALL = {"learning_starts": 20, "batch_size": 8, "buffer_size": 500, "target_update_interval": 30, "seed": 0}


def make(env="CartPole-v1", cls=DoubleDuelingDQN, policy="MlpPolicy", **kwargs):
    return cls(policy, env, **SMALL | {"device": "cpu", "learning_rate": 1e-3} | kwargs)


def weights(model):
    return {name: value.clone() for name, value in model.policy.state_dict().items()}


def assert_same_weights(first, second, atol=0.0):
    first, second = (part if isinstance(part, dict) else weights(part) for part in (first, second))
    th.testing.assert_close(first, second, rtol=0, atol=atol, check_device=False)


class Counter(gym.Env):
    """Observes (episode, step) and pays 1 a step, so any stored transition can be checked."""

    def __init__(self, length=7, truncate=False, first_action=0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Discrete(3, start=first_action)
        self.length, self.truncate, self.episode, self.time = length, truncate, 0, 0

    def observe(self):
        return np.array([self.episode, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        over = self.time >= self.length
        return self.observe(), 1.0, over and not self.truncate, over and self.truncate, {}


class Masked(gym.Env):
    """Shows its random mask as the observation, and fails on an illegal action."""

    def __init__(self):
        self.observation_space = spaces.Box(0, 1, (4,))
        self.action_space = spaces.Discrete(4)

    def draw(self):
        self.mask = self.np_random.random(4) < 0.4
        self.mask[self.np_random.integers(4)] = True
        return self.mask.astype(np.float32)

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        assert self.mask[action], "an illegal action was played"
        return self.draw(), float(action), bool(self.np_random.random() < 0.1), False, {}


def masked_env():
    return gym.wrappers.TimeLimit(Masked(), 5)


class Sampled(gym.Env):
    """Random observations from any space. Pays 1 for the first action."""

    def __init__(self, space, action_space=None):
        self.observation_space, self.action_space = space, action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action == self.action_space.start)
        return self.observation_space.sample(), reward, bool(self.np_random.random() < 0.1), False, {}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def examples(page):
    """The Python examples of a page of the manual."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def documented(page, name):
    """A class as the manual defines it."""
    namespace = {"th": th, "td": td}
    code = next(
        code for code in examples(Path(__file__).parents[1] / "docs" / page) if f"class {name}(" in code
    )
    exec(
        ast.unparse(next(node for node in ast.parse(code).body if isinstance(node, ast.ClassDef))), namespace
    )
    return namespace[name]


def drawn(buffer, size):
    """A uniform batch of tensors."""
    return td.Batch(*(for_each(th.from_numpy, part) for part in next(buffer.uniform_batches(1, size))))
