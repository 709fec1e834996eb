"""Telling, by a seeded trial, whether two envs run on one simulator."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

_STEPS = 60
# Noise alone keeps the two kinds of trial apart for this many rounds with a chance of 3 in a billion.
_ROUNDS = 16
_SUMS = 16


def share_state(first: gym.Env, second: gym.Env, seed_globals: Callable[[int], None]) -> bool:
    """Whether stepping ``second`` changes what ``first`` does. Both need a reset afterwards.

    The first env plays alone, and in turn with the second. They share state if some number that it returns
    is always lower in one kind of trial than in the other. A seeded env that shares nothing takes one round.

    :param seed_globals: Seeds the global generators, which do not count as shared state.
    """
    order = np.random.default_rng(0)  # so that an env which alternates between episodes shows no pattern
    trials: dict[bool, list[np.ndarray]] = {False: [], True: []}
    for round_ in range(_ROUNDS):
        for together in (False, True) if round_ == 0 or order.random() < 0.5 else (True, False):
            own, other, rows = _play(first, 0), _play(second, 1), []
            try:
                for step in range(_STEPS):
                    seed_globals(step)
                    rows.append(_numbers(next(own)))
                    if together:
                        next(other)
            except Exception:
                if together:
                    return True
                raise
            trials[together].append(np.array(rows))
        alone, in_turn = trials[False], trials[True]
        apart = (np.max(alone, 0) < np.min(in_turn, 0)) | (np.min(alone, 0) > np.max(in_turn, 0))
        if not apart.any():
            return False
    return True


def _play(env: gym.Env, seed: int) -> Iterator[tuple[Any, ...]]:
    """The observation, the reward and the end of each step of random legal play."""
    rng, space = np.random.default_rng(seed), env.action_space
    assert isinstance(space, gym.spaces.Discrete)
    observation, info = env.reset(seed=seed)
    reward: Any = 0.0
    done, has_masks = False, env.has_wrapper_attr("action_masks")
    while True:
        yield observation, reward, done
        if done:
            observation, info = env.reset()
        legal = np.flatnonzero(
            env.get_wrapper_attr("action_masks")() if has_masks else info.get("action_mask", ())
        )
        action = space.start + rng.choice(legal if len(legal) else space.n)
        observation, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated


def _numbers(outcome: tuple[Any, ...]) -> np.ndarray:
    """A step's outcome as a few numbers, however large its observation is."""
    observation, *rest = outcome
    parts = map(
        np.ravel, [*(observation.values() if isinstance(observation, Mapping) else [observation]), *rest]
    )
    numeric = [part for part in parts if part.dtype.kind in "biuf"]
    return np.concatenate([np.bincount(np.arange(len(part)) % _SUMS, part) for part in numeric])
