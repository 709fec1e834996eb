"""The tasks. Those that are held out were marked before the recipe ran on any, and must choose no setting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np

from . import envs, references


class DiscreteTorques(gym.ActionWrapper):
    TORQUES = np.linspace(-2, 2, 5, dtype=np.float32)

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.Discrete(len(self.TORQUES))

    def action(self, action: int) -> np.ndarray:
        return self.TORQUES[[action]]


@dataclass(frozen=True)
class Task:
    """
    :param make: Builds the raw env.
    :param reference: Gives the policy that scores 1, or is a published return.
    :param episodes: Enough to bring a score's standard error to about 0.02 or less.
    """

    make: Callable[[], gym.Env]
    reference: Callable[[gym.Env], references.Policy] | float
    episodes: int
    held_out: bool = False


def _registered(env_id: str, **kwargs: object) -> Callable[[], gym.Env]:
    return partial(gym.make, env_id, **kwargs)


def _limited(env_class: type[gym.Env], steps: int) -> Callable[[], gym.Env]:
    return lambda: gym.wrappers.TimeLimit(env_class(), steps)


def _pendulum() -> gym.Env:
    return DiscreteTorques(gym.make("Pendulum-v1"))


TASKS = {
    "CartPole": Task(_registered("CartPole-v1"), references.cart_pole, 100),
    # The two published returns round tuned DQN's -76.6 and -100.8 in rl_zoo3's benchmark.md.
    "Acrobot": Task(_registered("Acrobot-v1"), -80.0, 100, held_out=True),
    "MountainCar": Task(_registered("MountainCar-v0"), -100.0, 300),
    "LunarLander": Task(_registered("LunarLander-v3"), references.lunar_lander, 200),
    "Pendulum": Task(_pendulum, references.pendulum, 200, held_out=True),
    "FrozenLake8x8": Task(_registered("FrozenLake8x8-v1"), references.toy_text, 1_000),
    "CliffWalking": Task(_registered("CliffWalking-v1", max_episode_steps=200), references.toy_text, 300),
    "Taxi": Task(_registered("Taxi-v4"), references.toy_text, 300),
    "Blackjack": Task(_registered("Blackjack-v1"), references.blackjack, 20_000, held_out=True),
    "DrugDosing": Task(
        _registered("sb3_double_dueling:DrugDosing-v0"), partial(references.q_star, gamma=1.0), 2_000
    ),
    # Undiscounted, every way to the goal would be as good as standing still.
    "Corridor": Task(
        _registered("sb3_double_dueling:Corridor-v0", random_start=True),
        partial(references.q_star, gamma=0.99),
        500,
    ),
    "Inventory": Task(_limited(envs.Inventory, 56), references.inventory, 1_000),
    "Battery": Task(_limited(envs.Battery, 72), references.battery, 300, held_out=True),
    "Admission": Task(_limited(envs.Admission, 100), references.admission, 500),
    "Maintenance": Task(_limited(envs.Maintenance, 100), references.maintenance, 100, held_out=True),
}
GROUPS = {
    "development": [name for name, task in TASKS.items() if not task.held_out],
    "held-out": [name for name, task in TASKS.items() if task.held_out],
}
