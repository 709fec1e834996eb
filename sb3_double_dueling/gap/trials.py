"""Seeded random play, which shows what an env does and whether two envs run on one simulator."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.rng import seed_global_rngs
from sb3_double_dueling.common.trees import leaves
from sb3_double_dueling.training.masks import INFO_KEY

_STEPS = 60
# Noise alone keeps the two kinds of trial apart for this many rounds with a chance of 3 in a billion.
_ROUNDS = 16
_SUMS = 16


def random_play(venv: VecEnv, index: int) -> Iterator[list[np.ndarray]]:
    """Step one env alone, with its index as the seed. Yield each observation, reward, end and mask."""

    def call(method: str, *args: Any, **kwargs: Any) -> Any:
        return venv.env_method(method, *args, indices=index, **kwargs)[0]

    rng, has_masks = np.random.default_rng(index), venv.has_attr("action_masks")
    space: Any = venv.action_space
    observation, info = call("reset", seed=index)
    reward, done = 0.0, False
    while True:
        mask = call("action_masks") if has_masks else info.get(INFO_KEY, np.ones(space.n))
        parts = map(np.ravel, [*leaves(observation), reward, done, mask])
        yield [part for part in parts if part.dtype.kind in "biuf"]
        legal = np.flatnonzero(mask)
        action = space.start + rng.choice(legal if len(legal) else space.n)
        observation, reward, terminated, truncated, info = call("step", action)
        if done := terminated or truncated:
            observation, info = call("reset")


def share_state(venv: VecEnv) -> tuple[bool, int]:
    """Whether stepping the second env changes what the first does, and how many steps that took to see.

    The first plays alone, and in turn with the second. They share state if some number that it returns
    is always lower in one kind of trial than in the other. A seeded env that shares nothing takes one round.
    Both need a reset afterwards.
    """
    order = np.random.default_rng(0)  # so that an env which alternates between episodes shows no pattern
    trials: dict[bool, list[np.ndarray]] = {False: [], True: []}
    for round_ in range(_ROUNDS):
        steps = 3 * (_STEPS - 1) * (round_ + 1)
        for together in (False, True) if round_ == 0 or order.random() < 0.5 else (True, False):
            try:
                trials[together].append(_play_first(venv, together))
            except Exception:
                if together:
                    return True, steps
                raise
        alone, in_turn = trials[False], trials[True]
        apart = (np.max(alone, 0) < np.min(in_turn, 0)) | (np.min(alone, 0) > np.max(in_turn, 0))
        if not apart.any():
            return False, steps
    return True, steps


def _play_first(venv: VecEnv, together: bool) -> np.ndarray:
    """A few sums of what the first env returns at each step, however large its observations are."""
    first, second, rows = random_play(venv, 0), random_play(venv, 1), []
    for step in range(_STEPS):
        seed_global_rngs(step)  # they do not count as shared state
        rows.append(np.concatenate([np.bincount(np.arange(len(x)) % _SUMS, x) for x in next(first)]))
        if together:
            next(second)
    return np.array(rows)
