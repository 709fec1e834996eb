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


class Registered:
    """Makes an env that has an id."""

    def __init__(self, env_id: str, **kwargs: object) -> None:
        self.env_id, self.kwargs = env_id, kwargs

    def __call__(self) -> gym.Env:
        return gym.make(self.env_id, **self.kwargs)


def _limited(env_class: type[gym.Env], steps: int) -> Callable[[], gym.Env]:
    return lambda: gym.wrappers.TimeLimit(env_class(), steps)


def _pendulum() -> gym.Env:
    return DiscreteTorques(gym.make("Pendulum-v1"))


VECTOR_TASKS = {
    "CartPole": Task(Registered("CartPole-v1"), references.cart_pole, 100),
    # The two published returns round tuned DQN's -76.6 and -100.8 in rl_zoo3's benchmark.md.
    "Acrobot": Task(Registered("Acrobot-v1"), -80.0, 100, held_out=True),
    "MountainCar": Task(Registered("MountainCar-v0"), -100.0, 300),
    "LunarLander": Task(Registered("LunarLander-v3"), references.lunar_lander, 200),
    "Pendulum": Task(_pendulum, references.pendulum, 200, held_out=True),
    "FrozenLake8x8": Task(Registered("FrozenLake8x8-v1"), references.toy_text, 1_000),
    "CliffWalking": Task(Registered("CliffWalking-v1", max_episode_steps=200), references.toy_text, 300),
    "Taxi": Task(Registered("Taxi-v4"), references.toy_text, 300),
    "Blackjack": Task(Registered("Blackjack-v1"), references.blackjack, 20_000, held_out=True),
    "DrugDosing": Task(
        Registered("sb3_double_dueling:DrugDosing-v0"), partial(references.q_star, gamma=1.0), 2_000
    ),
    # Undiscounted, every way to the goal would be as good as standing still.
    "Corridor": Task(
        Registered("sb3_double_dueling:Corridor-v0", random_start=True),
        partial(references.q_star, gamma=0.99),
        500,
    ),
    "Inventory": Task(_limited(envs.Inventory, 56), references.inventory, 1_000),
    "Battery": Task(_limited(envs.Battery, 72), references.battery, 300, held_out=True),
    "Admission": Task(_limited(envs.Admission, 100), references.admission, 500),
    "Maintenance": Task(_limited(envs.Maintenance, 100), references.maintenance, 100, held_out=True),
}
#: These get the recipe's numbers for images and grids, and run only when asked for.
IMAGE_TASKS = {
    "MiniPong": Task(
        Registered("sb3_double_dueling:MiniPong-v0"), partial(references.q_star, gamma=0.99), 100
    ),
    # Reaching the goal pays 1 - 0.9 * steps / 250, so this is the goal in 11 steps.
    "DoorKey": Task(Registered("minigrid:MiniGrid-DoorKey-5x5-v0"), 0.96, 100),
}
TASKS = VECTOR_TASKS | IMAGE_TASKS
GROUPS = {
    "development": [name for name, task in VECTOR_TASKS.items() if not task.held_out],
    "held-out": [name for name, task in VECTOR_TASKS.items() if task.held_out],
    "images": list(IMAGE_TASKS),
}
