"""An env made ready for measuring: no time limit, no records, no window, and a raw score."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_double_dueling.common.rng import seed_global_rngs
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.sb3 import patches

STANDING = "prediction_gap"  # the key of a Standing in the info of each step and reset
_CLOCKS = (wrappers.TimeAwareObservation, TimeFeatureWrapper)
#: Where a step left the game, which is the unwrapped env's episode and may span several lives:
#: its number, its score, and whether it is past its time limit.
Standing = tuple[int, float, bool]


class Probe(gym.Wrapper):
    """
    Adds a ``Standing`` to each step. It patches the env that it wraps, which must be a copy or borrowed.

    :param finite_horizon: Whether a truncation ends the return
    :param statistics: Those of the training env's Gymnasium wrappers
    :param lift_limits: Whether play may go on past a time limit that does not end the return
    """

    def __init__(
        self, env: gym.Env, finite_horizon: bool, statistics: dict[str, RunningMeanStd], lift_limits: bool
    ):
        super().__init__(env)
        self._finite = finite_horizon or any(isinstance(layer, _CLOCKS) for layer in layers(env))
        self._game, self._score, self._resting = 0, 0.0, False
        self._limits = patches.lift_time_limits(env) if lift_limits and not self._finite else []
        patches.intercept(env.unwrapped, step=self._count_step, reset=self._count_reset)
        patches.silence(env, statistics)  # now, as it binds the step that was just patched
        self._step, self._reset = env.step, env.reset  # in a worker, this probe will take their place

    def _past_limit(self) -> bool:
        for layer, limit in self._limits:  # noqa: SIM110 (any() is slower)
            if layer._elapsed_steps >= limit:
                return True
        return False

    def _count_reset(self, reset: Callable, **kwargs: Any) -> tuple:
        self._game, self._score = self._game + 1, 0.0
        return reset(**kwargs)

    def _count_step(self, step: Callable, action: Any) -> tuple:
        outcome = step(action)
        if not self._past_limit():
            self._score += float(outcome[1])
        return outcome

    def rest(self) -> None:
        """Stand still until the next seeded reset."""
        self._resting = True

    def reset(self, **kwargs: Any) -> tuple:
        is_new_stream = kwargs.get("seed") is not None
        if is_new_stream:
            seed_global_rngs(kwargs["seed"])
            self._resting = False
        if is_new_stream or self._past_limit():
            patches.end_game(self.env)
        self._observation, self._info = self._reset(**kwargs)
        self._overtime = self._past_limit()
        return self._observation, {**self._info, STANDING: (self._game, self._score, False)}

    def step(self, action: Any) -> tuple:
        if self._resting:
            return self._observation, 0.0, False, False, dict(self._info)
        try:
            self._observation, reward, terminated, truncated, self._info = self._step(action)
        except Exception:
            if not self._overtime:
                raise
            # The env cannot outlive its limit (its data ran out, say), so the limit stands.
            reward, terminated, truncated = 0.0, False, True
        self._overtime = self._past_limit()
        info = {**self._info, STANDING: (self._game, self._score, self._overtime)}
        return self._observation, reward, terminated or (truncated and self._finite), truncated, info
