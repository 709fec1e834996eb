"""Epsilon-greedy exploration, whose random actions may be repeated (Dabney, Ostrovski and Barreto 2021)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from gymnasium import spaces

from sb3_double_dueling.common.rng import GLOBAL


@cache
def _mean_length(longest: int) -> float:
    return sum(1 / length for length in range(1, longest + 1))


@dataclass
class Exploration:
    """Which envs are acting at random."""

    #: Those whose last action was random.
    explorers: list[int] = field(default_factory=list)
    #: For each env that is repeating one: the action, and for how many more steps.
    repeats: dict[int, tuple[int, int]] = field(default_factory=dict)

    def choose(
        self,
        space: spaces.Discrete,
        epsilon: float | None,
        greedy: Callable[[], np.ndarray],
        n_envs: int,
        masks: np.ndarray | None,
        longest: int = 1,
        rng: np.random.RandomState = GLOBAL,
    ) -> np.ndarray:
        """An action for each env, with a draw for each where SB3 makes one for all.

        :param epsilon: The share of steps that are random. None is all of them, without a draw.
        :param longest: A random action lasts ``floor(1 / u)`` steps for a uniform u, and at most this many.
        :param rng: Decides who explores and for how long. The actions come from the space's generator.
        """
        held, draw = self.repeats, rng.random
        if held and masks is not None:
            held = {env: repeat for env, repeat in held.items() if masks[env, repeat[0] - space.start]}
        if epsilon is not None and longest > 1:
            epsilon /= epsilon + (1 - epsilon) * _mean_length(longest)  # the chance to start a repeat
        if epsilon is None:
            explorers = list(range(n_envs))
        elif n_envs == 1:  # the same as below, in half the time
            explorers = [0] if draw() < epsilon or held else []
        else:
            explorers = [env for env, u in enumerate(draw(n_envs).tolist()) if u < epsilon or env in held]
        actions = greedy() if len(explorers) < n_envs else np.empty(n_envs, np.int64)
        self.explorers, self.repeats = explorers, {}
        for env in explorers:
            if env in held:
                action, length = held[env]
            else:
                action = _random_action(space, None if masks is None else masks[env])
                length = 1 if longest == 1 else min(int(1 / (1 - draw())), longest)
            actions[env] = action
            if length > 1:
                self.repeats[env] = action, length - 1
        return actions

    def end_episodes(self, dones: np.ndarray) -> None:
        """No action is repeated into a new episode."""
        self.repeats = {env: repeat for env, repeat in self.repeats.items() if not dones[env]}


def _random_action(space: spaces.Discrete, mask: np.ndarray | None) -> int:
    if mask is None:
        return int(space.sample())
    legal = np.flatnonzero(mask)
    return int(space.start + legal[space.np_random.integers(len(legal))])
