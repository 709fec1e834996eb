"""Play a task's evaluation episodes, and put a return on the scale from random play (0) to the reference (1).

``python -m benchmarks.generality.scoring`` measures the two ends, and rewrites scales.csv.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from .tasks import TASKS, Task

SCALES = Path(__file__).parent / "scales.csv"
FIRST_SEED = 1_000_000
BATCH = 100

#: From several envs' observations and masks to their actions. An env without masks gives None.
Player = Callable[[list[Any], list[np.ndarray | None]], Sequence[Any]]


def _mask(env: gym.Env, info: dict[str, Any]) -> np.ndarray | None:
    if hasattr(env.unwrapped, "action_masks"):
        return env.unwrapped.action_masks()
    return info.get("action_mask")


def play(make: Callable[[], gym.Env], player: Player, episodes: int) -> np.ndarray:
    """Each episode's return. An episode has its own seed, so every player meets the same ones."""
    envs = [make() for _ in range(min(BATCH, episodes))]
    returns = np.zeros(episodes)
    for first in range(0, episodes, BATCH):
        playing = {}
        for episode, env in zip(range(first, episodes), envs, strict=False):
            observation, info = env.reset(seed=FIRST_SEED + episode)
            playing[episode] = observation, _mask(env, info)
        while playing:
            observations, masks = map(list, zip(*playing.values(), strict=True))
            for episode, action in zip(list(playing), player(observations, masks), strict=True):
                env = envs[episode - first]
                observation, reward, terminated, truncated, info = env.step(action)
                returns[episode] += reward
                playing[episode] = observation, _mask(env, info)
                if terminated or truncated:
                    del playing[episode]
    return returns


def random_returns(task: Task, episodes: int) -> np.ndarray:
    """Random play keeps to the legal actions, where the env names them."""
    space = task.make().action_space
    space.seed(0)

    def player(observations: list[Any], masks: list[np.ndarray | None]) -> list[Any]:
        return [space.sample(None if mask is None else mask.astype(np.int8)) for mask in masks]

    return play(task.make, player, episodes)


def reference_returns(task: Task, episodes: int) -> np.ndarray:
    if not callable(task.reference):
        return np.full(episodes, task.reference)
    policy = task.reference(task.make())
    return play(task.make, lambda observations, masks: [policy(each) for each in observations], episodes)


def measure(task: Task) -> dict[str, float]:
    """The scale's ends, and the standard error of a score near each, before shared seeds reduce it."""
    random, reference = random_returns(task, task.episodes), reference_returns(task, task.episodes)
    unit = (reference.mean() - random.mean()) * np.sqrt(task.episodes)
    return {
        "random": random.mean(),
        "reference": reference.mean(),
        "random_error": round(random.std() / unit, 3),
        "reference_error": round(reference.std() / unit, 3),
    }


def scales() -> pd.DataFrame:
    return pd.read_csv(SCALES, index_col="task")


def score(task: str, mean_return: float) -> float:
    ends = scales().loc[task]
    return (mean_return - ends.random) / (ends.reference - ends.random)


if __name__ == "__main__":
    measured = pd.DataFrame([{"task": name, **measure(task)} for name, task in TASKS.items()])
    measured.to_csv(SCALES, index=False, float_format="%.6g", lineterminator="\n")
    print(SCALES.read_text(), end="")
