"""Changes to each env for the length of one measurement: no time limit, no records, a raw score."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_double_dueling.common.rng import seed_global_rngs
from sb3_double_dueling.common.wrappers import is_time_limit, layers
from sb3_double_dueling.sb3.patches import call_on_env, overridden

REPORT = "prediction_gap"  # the key of a Report in each step's info
_PROBE = "_prediction_gap_probe"
_RUNNING_STATISTICS = {wrappers.NormalizeObservation: "obs_rms", wrappers.NormalizeReward: "return_rms"}
_RECORDS = {
    Monitor: ("episode_returns", "episode_lengths", "episode_times", "total_steps"),
    wrappers.RecordEpisodeStatistics: ("episode_count", "time_queue", "return_queue", "length_queue"),
}


class Report(NamedTuple):
    """Where a step left the game: the unwrapped env's episode, which may span several lives."""

    game: int
    score: float
    past_limit: bool

    def __deepcopy__(self, memo: dict) -> "Report":
        return self  # DummyVecEnv copies every info


def running_statistics(env: gym.Env) -> dict[str, Any]:
    """The statistics of an env's Gymnasium normalization wrappers, by attribute name."""
    return {
        name: getattr(layer, name)
        for layer in layers(env)
        for kind, name in _RUNNING_STATISTICS.items()
        if isinstance(layer, kind)
    }


class _Probe:
    """
    Shadows ``step`` and ``reset`` at both ends of one env's wrappers, since a worker's env cannot be wrapped.

    :param env: The env, with its wrappers
    :param finite_horizon: Whether a truncation ends the return
    :param statistics: Those of the training env, from ``running_statistics``
    """

    def __init__(self, env: gym.Env, finite_horizon: bool, statistics: dict[str, Any]):
        self.layers = layers(env)
        clocks = (wrappers.TimeAwareObservation, TimeFeatureWrapper)
        self.finite_horizon = finite_horizon or any(isinstance(layer, clocks) for layer in self.layers)
        self.limits: list[tuple[Any, int]] = []
        self.game, self.score, self.resting = 0, 0.0, False
        self.undo = ExitStack()
        for layer in self.layers:
            self._prepare(layer, statistics)

        base = env.unwrapped
        self.base_step, self.base_reset = base.step, base.reset
        self._override(base, step=self._count_step, reset=self._count_reset)
        self._override(base, _np_random=base._np_random, _np_random_seed=base._np_random_seed)
        if base.render_mode == "human":
            self._override(base, render_mode=None)
        self.env_step, self.env_reset = env.step, env.reset
        self._override(env, step=self._step, reset=self._reset, **{_PROBE: self})

    def _override(self, layer: Any, **attributes: Any) -> None:
        self.undo.enter_context(overridden(layer, **attributes))

    def _prepare(self, layer: Any, statistics: dict[str, Any]) -> None:
        if is_time_limit(layer) and not self.finite_horizon:
            self.limits.append((layer, layer._max_episode_steps))
            self._override(layer, _max_episode_steps=math.inf)
        if isinstance(layer, Monitor):
            self.undo.callback(setattr, layer, "needs_reset", True)
            self._override(layer, results_writer=None, allow_early_resets=True)
        if isinstance(layer, wrappers.HumanRendering):
            self._override(layer, _render_frame=lambda: None)
        for kind, names in _RECORDS.items():
            if isinstance(layer, kind):
                self._override(layer, **{name: copy(getattr(layer, name)) for name in names})
        for kind, name in _RUNNING_STATISTICS.items():
            if isinstance(layer, kind):
                frozen = {name: statistics.get(name, getattr(layer, name))}
                self._override(layer, _update_running_mean=False, **frozen)

    def _past_limit(self) -> bool:
        return any(layer._elapsed_steps >= limit for layer, limit in self.limits)

    def _count_reset(self, **kwargs: Any) -> tuple:
        self.game, self.score = self.game + 1, 0.0
        return self.base_reset(**kwargs)

    def _count_step(self, action: Any) -> tuple:
        outcome = self.base_step(action)
        if not self._past_limit():
            self.score += float(outcome[1])
        return outcome

    def _reset(self, **kwargs: Any) -> tuple:
        if kwargs.get("seed") is not None:  # a new stream
            seed_global_rngs(kwargs["seed"])
            self.resting = False
        if kwargs.get("seed") is not None or self._past_limit():
            for layer in self.layers:
                if isinstance(layer, EpisodicLifeEnv):
                    layer.was_real_done = True  # or it would go on with the next life
        self.observation, info = self.env_reset(**kwargs)
        return self.observation, info

    def _step(self, action: Any) -> tuple:
        if self.resting:
            return self.observation, 0.0, False, False, {}
        overtime = self._past_limit()
        try:
            self.observation, reward, terminated, truncated, info = self.env_step(action)
        except Exception:
            if not overtime:
                raise
            # The env cannot outlive its limit (its data ran out, say), so the limit stands.
            reward, terminated, truncated, info = 0.0, False, True, {}
        info = {**info, REPORT: Report(self.game, self.score, self._past_limit())}
        return self.observation, reward, terminated or (truncated and self.finite_horizon), truncated, info


def _attach(env: gym.Env, finite_horizon: bool, statistics: dict[str, Any]) -> bool:
    _Probe(env, finite_horizon, statistics)
    return True


def _detach(env: gym.Env) -> None:
    getattr(env, _PROBE).undo.close()


def _rest(env: gym.Env) -> None:
    getattr(env, _PROBE).resting = True


def rest(venv: VecEnv, index: int) -> None:
    """Stop stepping one probed env until the VecEnv's next seeded reset."""
    call_on_env(venv, index, _rest)


class _Reporter(VecEnvWrapper):
    """Gives the probe's report for envs that cannot take a probe. Their time limits stay."""

    def __init__(self, venv: VecEnv, finite_horizon: bool):
        super().__init__(venv)
        self.finite_horizon = finite_horizon

    def reset(self) -> VecEnvObs:
        self.games, self.scores = np.zeros(self.num_envs, dtype=int), np.zeros(self.num_envs)
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.scores += rewards
        for info, game, score in zip(infos, self.games, self.scores, strict=True):
            info.setdefault(REPORT, Report(game, score, False))
            if self.finite_horizon:
                info["TimeLimit.truncated"] = False
        self.games += dones
        self.scores[dones] = 0
        return observations, rewards, dones, infos


@contextmanager
def probed(venv: VecEnv, finite_horizon: bool, statistics: dict[str, Any]) -> Iterator[VecEnv]:
    """
    Put a probe on each env of a VecEnv until the block ends.

    :param venv: A VecEnv without Vec wrappers
    :param finite_horizon: Whether a truncation ends the return
    :param statistics: Those of the training env, from ``running_statistics``
    :return: A VecEnv whose infos hold a ``REPORT``
    """
    attach = partial(_attach, finite_horizon=finite_horizon, statistics=statistics)
    with ExitStack() as undo:
        undo.enter_context(overridden(venv, _seeds=list(venv._seeds), _options=list(venv._options)))
        attached = 0
        for index in range(venv.num_envs):
            if call_on_env(venv, index, attach):
                undo.callback(call_on_env, venv, index, _detach)
                attached += 1
        yield venv if attached == venv.num_envs else _Reporter(venv, finite_horizon)
