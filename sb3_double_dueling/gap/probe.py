"""An env made ready for measuring: no time limit, no records, no window, and a raw score."""

import math
from collections import deque
from copy import copy
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import wrappers
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_double_dueling.common.rng import seed_global_rngs
from sb3_double_dueling.common.wrappers import is_time_limit, layers

REPORT = "prediction_gap"  # the key of a Report in each step's info
_RUNNING_STATISTICS = {wrappers.NormalizeObservation: "obs_rms", wrappers.NormalizeReward: "return_rms"}
_CLOCKS = (wrappers.TimeAwareObservation, TimeFeatureWrapper)


class Report(NamedTuple):
    """Where a step left the game: the unwrapped env's episode, which may span several lives."""

    game: int
    score: float
    past_limit: bool

    def __deepcopy__(self, memo: dict) -> "Report":
        return self  # DummyVecEnv copies every info


def running_statistics(env: gym.Env) -> dict[str, RunningMeanStd]:
    """The statistics of an env's Gymnasium normalization wrappers, by attribute name."""
    kinds = _RUNNING_STATISTICS.items()
    return {
        name: getattr(layer, name) for layer in layers(env) for kind, name in kinds if isinstance(layer, kind)
    }


class Probe(gym.Wrapper):
    """
    Adds a ``Report`` to each step. It changes the env that it wraps, which must be the gap's to change.

    :param finite_horizon: Whether a truncation ends the return
    :param statistics: Those of the training env, from ``running_statistics``
    """

    def __init__(self, env: gym.Env, finite_horizon: bool, statistics: dict[str, RunningMeanStd]):
        super().__init__(env)
        self._layers = layers(env)
        self._finite = finite_horizon or any(isinstance(layer, _CLOCKS) for layer in self._layers)
        self._limits: list[tuple[Any, int]] = []
        self._game, self._score, self._resting = 0, 0.0, False
        for layer in self._layers:
            self._prepare(layer, statistics)
        # A wrapper here would hide the env's attributes from the wrappers above it.
        base = env.unwrapped
        self._base_step, self._base_reset = base.step, base.reset
        vars(base).update(step=self._count_step, reset=self._count_reset)
        if base.render_mode == "human":
            vars(base).update(render_mode=None)
        self._step, self._reset = env.step, env.reset

    def _prepare(self, layer: Any, statistics: dict[str, RunningMeanStd]) -> None:
        own = vars(layer)
        if is_time_limit(layer) and not self._finite:
            self._limits.append((layer, layer._max_episode_steps))
            layer._max_episode_steps = math.inf
        if isinstance(layer, Monitor | wrappers.RecordEpisodeStatistics):
            own.update({name: copy(value) for name, value in own.items() if isinstance(value, list | deque)})
            own.update(results_writer=None, allow_early_resets=True)
        if isinstance(layer, wrappers.HumanRendering):
            own.update(_render_frame=lambda: None)
        for kind, name in _RUNNING_STATISTICS.items():
            if isinstance(layer, kind):
                layer.update_running_mean, own[name] = False, statistics.get(name, own[name])  # type: ignore[attr-defined]

    def _past_limit(self) -> bool:
        return any(layer._elapsed_steps >= limit for layer, limit in self._limits)

    def _count_reset(self, **kwargs: Any) -> tuple:
        self._game, self._score = self._game + 1, 0.0
        return self._base_reset(**kwargs)

    def _count_step(self, action: Any) -> tuple:
        outcome = self._base_step(action)
        if not self._past_limit():
            self._score += float(outcome[1])
        return outcome

    def rest(self) -> None:
        """Stand still until the next seeded reset."""
        self._resting = True

    def reset(self, **kwargs: Any) -> tuple:
        if kwargs.get("seed") is not None:  # a new stream
            seed_global_rngs(kwargs["seed"])
            self._resting = False
        if kwargs.get("seed") is not None or self._past_limit():
            for layer in self._layers:
                if isinstance(layer, EpisodicLifeEnv):
                    layer.was_real_done = True  # or it would go on with the next life
        self._observation, self._info = self._reset(**kwargs)
        return self._observation, self._info

    def step(self, action: Any) -> tuple:
        if self._resting:
            return self._observation, 0.0, False, False, dict(self._info)
        overtime = self._past_limit()
        try:
            self._observation, reward, terminated, truncated, self._info = self._step(action)
        except Exception:
            if not overtime:
                raise
            # The env cannot outlive its limit (its data ran out, say), so the limit stands.
            reward, terminated, truncated = 0.0, False, True
        info = {**self._info, REPORT: Report(self._game, self._score, self._past_limit())}
        return self._observation, reward, terminated or (truncated and self._finite), truncated, info
