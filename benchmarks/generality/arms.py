"""The agents that are compared, and one run of one of them."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_double_dueling import DoubleDuelingDQN

from .scoring import Player, play
from .tasks import TASKS, Registered

STOCK = {"DQN": DQN, "PPO": PPO}
ARMS = ("recipe", *STOCK)
STEPS = 100_000


class JointActions(gym.ActionWrapper):
    """One Discrete action for each combination of a MultiDiscrete's."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.combinations = np.array(list(np.ndindex(*env.action_space.nvec)))
        self.action_space = spaces.Discrete(len(self.combinations))

    def action(self, action: int) -> np.ndarray:
        return self.combinations[action]


def stock_env(make: Callable[[], gym.Env], arm: str) -> gym.Env:
    """The env with only the wrappers that the stock algorithm cannot run without."""
    env = make()
    if isinstance(env.observation_space, spaces.Tuple):
        env = gym.wrappers.FlattenObservation(env)
    if arm == "DQN" and isinstance(env.action_space, spaces.MultiDiscrete):
        env = JointActions(env)
    return env


def greedy_player(model: BaseAlgorithm) -> Player:
    @cache
    def act_alone(observation: tuple[int, ...]) -> Any:
        return model.predict(observation, deterministic=True)[0]

    def player(observations: list[Any], masks: list[np.ndarray | None]) -> Any:
        first = observations[0]
        if isinstance(first, tuple):  # SB3 has no form for a batch of these, and Blackjack has few
            return [act_alone(observation) for observation in observations]
        if isinstance(first, dict):
            batch = {key: np.array([observation[key] for observation in observations]) for key in first}
        else:
            batch = np.array(observations)
        masking = {"action_masks": np.array(masks)} if getattr(model, "action_masking", False) else {}
        actions = model.predict(batch, deterministic=True, **masking)[0]
        return actions.tolist() if actions.ndim == 1 else actions

    return player


def recipe_model(make: Callable[[], gym.Env], seed: int, settings: dict[str, Any]) -> DoubleDuelingDQN:
    """As a user would build it: from the id where there is one, and otherwise on one env."""
    env: str | Callable[[], gym.Env] = make
    if isinstance(make, Registered):
        env, settings = make.env_id, {"env_kwargs": make.kwargs} | settings
    return DoubleDuelingDQN.from_preset(env, "recipe", seed, verbose=0, **settings)


def train_and_play(
    task: str, arm: str, seed: int, steps: int, overrides: dict[str, Any]
) -> tuple[float, float]:
    """The final greedy policy's mean return, and the processor time that training took on one thread."""
    th.set_num_threads(1)
    make = TASKS[task].make
    start = time.process_time()
    if arm == "recipe":
        model = recipe_model(make, seed, {"n_timesteps": steps} | overrides).learn()
    else:
        make = partial(stock_env, make, arm)
        env = make()
        policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
        model = STOCK[arm](policy, env, seed=seed, device="cpu").learn(steps)
    seconds = time.process_time() - start
    return play(make, greedy_player(model), TASKS[task].episodes).mean(), seconds
