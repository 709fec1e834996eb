"""The runs. The last env of each cause, and the last six of ``GOOD``, shaped no rule in that role."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from benchmarks.generality.tasks import TASKS

from .envs import Casino, Quiz, Room, Shelf, in_units, paying, with_distractions


@dataclass(frozen=True)
class Env:
    """
    :param steps: The length of a run.
    :param episodes: How many score it, before and after the advice.
    """

    make: Callable[[], gym.Env]
    steps: int
    episodes: int = 30


@dataclass(frozen=True)
class Case:
    """
    :param cause: The name of the finding that is right, if there is one.
    :param settings: The changes to the recipe.
    """

    cause: str
    env: str
    settings: dict[str, object] = field(default_factory=dict)


cart_pole, dosing, admission = (TASKS[name].make for name in ("CartPole", "DrugDosing", "Admission"))
corridor = partial(gym.make, "sb3_double_dueling:Corridor-v0", max_episode_steps=100)
ENVS = {
    "CartPole": Env(cart_pole, 15_000, 10),
    "CliffWalking": Env(TASKS["CliffWalking"].make, 15_000, 1),
    "Corridor": Env(partial(corridor, vertical=3, horizontal=20, random_start=True), 10_000),
    "Long corridor": Env(partial(corridor, vertical=1, horizontal=30), 10_000, 1),
    "DrugDosing": Env(dosing, 10_000, 200),
    "Inventory": Env(TASKS["Inventory"].make, 10_000),
    "Admission": Env(admission, 10_000),
    "Taxi": Env(TASKS["Taxi"].make, 20_000),
    "LunarLander": Env(TASKS["LunarLander"].make, 20_000, 10),
    "FrozenLake": Env(partial(gym.make, "FrozenLake-v1"), 15_000, 200),
    "Chain": Env(lambda: TimeLimit(Room(50), 80), 10_000, 1),
    "Room": Env(lambda: TimeLimit(Room(12, 12), 50), 10_000, 1),
    "Hall": Env(lambda: TimeLimit(Room(12, 12, 12), 100), 10_000, 1),
    "Quiz": Env(partial(Quiz, 300, 10), 5_000, 1_000),
    "Shelf": Env(lambda: TimeLimit(Shelf(), 20), 10_000),
    "Casino": Env(lambda: TimeLimit(Casino(30, 0.15, 3), 50), 10_000, 100),
    "Roulette": Env(lambda: TimeLimit(Casino(37, 0.1, 1), 100), 10_000, 50),
    "MaxBiasMDP with distractions": Env(
        lambda: with_distractions(gym.make("sb3_double_dueling:MaxBiasMDP-v0"), 16), 10_000, 2_000
    ),
    "CartPole in mm": Env(lambda: in_units(cart_pole(), [1_000, 1_000, 1, 1]), 15_000, 10),
    "DrugDosing from 300": Env(lambda: in_units(dosing(), offset=300), 10_000, 200),
    "CartPole paying 1e-5": Env(lambda: paying(cart_pole(), 1e-5), 15_000, 10),
    "Admission paying 1e4": Env(lambda: paying(admission(), 1e4), 10_000),
}


def _planted(cause: str, envs: list[str], **settings: object) -> list[Case]:
    return [Case(cause, env, settings) for env in envs]


# Weight decay and n-step returns would keep Q from rising, so that there would be no fault to find.
PLAIN = {"double": False, "n_steps": 1, "policy_kwargs.optimizer_kwargs.weight_decay": 0}
UNSTABLE = PLAIN | {"layer_norm": False, "target_update_interval": 1}
PLANTED = [
    *_planted("masks_unused", ["Taxi", "Admission", "Shelf"], action_masking=False),
    *_planted("no_reward", ["Long corridor", "Hall", "Chain"], exploration_repeat=1),
    *_planted("too_few_updates", ["CartPole", "DrugDosing", "Admission"], learning_rate=1e-6),
    *_planted("learning_rate_too_high", ["CartPole", "DrugDosing", "CliffWalking"], learning_rate=0.1),
    *_planted(
        "unscaled_observations",
        ["CartPole in mm", "Inventory", "DrugDosing from 300"],
        normalize_observations=False,
    ),
    *_planted(
        "unscaled_rewards",
        ["CartPole paying 1e-5", "Inventory", "Admission paying 1e4"],
        normalize_rewards=False,
    ),
    *_planted("too_few_target_copies", ["CliffWalking", "Corridor", "Chain"], target_update_interval=10_000),
    *_planted("gamma_too_low", ["Corridor", "CliffWalking", "CartPole"], gamma=0.5),
    *_planted("diverged", ["Admission", "DrugDosing", "Inventory"], **UNSTABLE, gamma=1.0),
    *_planted("overestimation", ["Casino", "MaxBiasMDP with distractions", "Roulette"], **PLAIN),
    *_planted("still_improving", ["Taxi", "LunarLander", "Quiz"]),
]
#: A run of the recipe is healthy if it reaches this score, about 0.8 of the way from random play to the best.
GOOD = {
    "CartPole": 400,
    "CliffWalking": -20,  # random play is far worse than standing still
    "Corridor": 0.8,
    "DrugDosing": 0,
    "Inventory": 200_000,
    "Admission": 860,
    "Chain": 1,
    "FrozenLake": 0.55,
    "Shelf": 14.5,
    "Room": 1,
    "CartPole in mm": 400,
    "DrugDosing from 300": 0,
    "Admission paying 1e4": 860,
}
HEALTHY = [Case("", env) for env in GOOD]
