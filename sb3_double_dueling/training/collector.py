"""The owner of the env and of the step in flight. It uses only a VecEnv's public interface."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_double_dueling.common.trees import Arrays, by_key, for_each
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.normalization import Scaler
from sb3_double_dueling.replay import end_episodes
from sb3_double_dueling.training.exploration import Exploration
from sb3_double_dueling.training.masks import MaskReader
from sb3_double_dueling.training.outputs import OutputCheck

#: Where an info may hold its ``terminal_observation`` as it was before VecNormalize clipped it.
RAW_FINAL_KEY = "raw_terminal_observation"
#: A model's own statistics take in this many steps at once, which shares out the cost of an update.
STATISTICS_BATCH = 64

_MONITORS = (Monitor, RecordEpisodeStatistics)
Infos = list[dict[str, Any]]


class Step(NamedTuple):
    """A step that the env has taken and the buffer does not hold yet. Callbacks run in between."""

    buffer_actions: np.ndarray
    new_obs: Arrays
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos
    next_masks: np.ndarray | None
    #: Under VecNormalize: the observations, the states that the step led to and the rewards, all unscaled.
    raw: tuple[Arrays, Arrays, np.ndarray] | None


@dataclass
class Rollout:
    """All that a collector needs to go on, beside its env."""

    #: Since the last update.
    steps: int = 0
    episodes: int = 0
    pending: Step | None = None
    #: Whether the env may be in another state than ``obs`` shows.
    needs_reset: bool = False
    obs: Arrays | None = None
    #: As ``obs`` was before VecNormalize scaled it.
    raw_obs: Arrays | None = None
    #: The legal actions at ``obs``, and the masks in the newest infos.
    masks: np.ndarray | None = None
    reported_masks: list[Any] = field(default_factory=list)
    exploration: Exploration = field(default_factory=Exploration)
    #: Each env's score and length so far, where no Monitor counts them.
    tally: np.ndarray | float = 0.0
    #: Each env's discounted sum of rewards so far, and what the statistics have yet to take in.
    returns: np.ndarray | float = 0.0
    unseen: list[tuple[dict[str, np.ndarray], np.ndarray]] = field(default_factory=list)

    def update_statistics(
        self, scaler: Scaler, obs: Arrays | None, rewards: np.ndarray, dones: np.ndarray, gamma: float
    ) -> bool:
        """Show a model's own statistics a stored step from ``obs``. Return whether they changed."""
        parts, returns = by_key(obs), self.returns * gamma + rewards
        self.returns = np.where(dones, 0.0, returns)
        self.unseen.append(({key: parts[key].copy() for key in scaler.keys}, returns))
        if len(self.unseen) * len(returns) >= STATISTICS_BATCH:
            scaler.update(*map(list, zip(*self.unseen, strict=True)))
            self.unseen = []
        return not self.unseen


def with_final_observations(
    obs: Any, dones: np.ndarray, infos: Infos, key: str = "terminal_observation"
) -> Any:
    """The states that a step led to: ``obs`` shows the next episode's first state where one ended."""
    if True not in dones.tolist():
        return obs
    obs = for_each(np.array, obs)
    for index in np.flatnonzero(dones):
        if (final := infos[index].get(key)) is not None:
            for name, part in by_key(obs).items():
                part[index] = final[name] if name else final
    return obs


class Collector:
    """Steps the env and stores what happened. It can stop anywhere and go on as if it had not."""

    env: VecEnv
    _masks: MaskReader | None

    def __init__(self) -> None:
        self.rollout = Rollout()
        #: The rewards of the steps that no line of the log has covered yet.
        self.unlogged_rewards: list[np.ndarray] = []

    def get_state(self) -> dict[str, Any]:
        """The rollout, as plain data."""
        pending = self.rollout.pending and self.rollout.pending._asdict()
        parts = {"pending": pending, "exploration": vars(self.rollout.exploration)}
        return vars(self.rollout) | parts | {"needs_reset": self.must_reset()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from what :meth:`get_state` gave. The env must be back in its own state by now."""
        self.rollout = replace(self.rollout, **state)  # version 1 has the observations in the model
        self.rollout.pending = state["pending"] and Step(**state["pending"])
        self.rollout.exploration = Exploration(**state.get("exploration", {}))
        self._reset_info = self._first_reset_info()

    def use(self, env: VecEnv) -> None:
        """Step this env from now on."""
        if env is vars(self).get("env"):
            return
        self.check, self._masks = OutputCheck(env), None
        self._normalizer = normalizer = unwrap_vec_normalize(env)
        self._base, self._checked = layers(env)[-1], None
        self._reset_info = self._first_reset_info()
        self._is_monitored = any(isinstance(layer, VecMonitor) for layer in layers(env))
        if isinstance(self._base, DummyVecEnv | SubprocVecEnv):  # others may not answer
            self._is_monitored |= any(env.env_is_wrapped(kind, 0)[0] for kind in _MONITORS)
        if normalizer is not None:
            # SB3 adds this wrapper by itself, outside all others.
            outside = layers(env)[: layers(env).index(normalizer)]
            self._transposer = next((x for x in outside if isinstance(x, VecTransposeImage)), None)
            below = self._transposer.venv if self._transposer else env
            if normalizer.norm_obs and below.observation_space != normalizer.observation_space:
                raise ValueError("A wrapper changes VecNormalize's observations. Apply VecNormalize last.")
        self.env = env

    def _first_reset_info(self) -> object:
        return (vars(self._base).get("reset_infos") or [None])[0]

    def must_reset(self) -> bool:
        """Whether ``obs`` is stale, as it is after an ``EvalCallback`` has played on the training env."""
        rollout = self.rollout
        return rollout.needs_reset or rollout.obs is None or self._first_reset_info() is not self._reset_info

    def reset(self, buffer: ReplayBuffer | None) -> None:
        """Start new episodes, which no return in ``buffer`` will join to the old ones."""
        end_episodes(buffer)
        rollout, normalizer = self.rollout, self._normalizer
        statistics = deepcopy(vars(normalizer).get("obs_rms")) if normalizer else None
        rollout.needs_reset = True  # until it has worked
        rollout.obs = rollout.raw_obs = self.env.reset()  # type: ignore[assignment]
        if normalizer is not None:
            rollout.raw_obs = self._transposed(normalizer.get_original_obs())
            if statistics is not None and not self.check.is_valid(rollout.raw_obs):
                normalizer.obs_rms = statistics
        self.check.observations(rollout.raw_obs)
        rollout.needs_reset, rollout.returns, self._reset_info = False, 0.0, self._first_reset_info()
        rollout.masks, rollout.reported_masks, rollout.tally = None, [], 0.0
        rollout.exploration = Exploration()

    def _transposed(self, obs: Any) -> Any:
        return self._transposer.transpose_observations(obs) if self._transposer else obs

    def read_masks(self) -> np.ndarray:
        """The legal actions now. Once they are read, the next step records its own."""
        if self._masks is None:
            self._masks = MaskReader(self.env)
        elif (known := self.rollout.masks) is not None and all(map(any, known.tolist())):
            return known
        if self.rollout.reported_masks:
            self._masks.reported = self.rollout.reported_masks
        else:
            self._masks.note_reset()
        self.rollout.masks = self._masks.read()
        return self.rollout.masks

    def step(self, actions: np.ndarray, buffer_actions: np.ndarray, number: int, masking: bool) -> Step:
        """Step the env. The result is pending until :meth:`store`.

        :param number: The count of steps, for error messages.
        """
        rollout, self.check.step = self.rollout, number
        if masking and (rollout.masks is None or self._masks is None):  # a subclass chose its own actions
            self.read_masks()
        rollout.needs_reset = True  # until the step has returned
        rollout.pending = self.observe(buffer_actions, self.env.step(actions), masking)
        rollout.needs_reset = False
        rollout.steps += 1
        return rollout.pending

    def observe(self, buffer_actions: np.ndarray, result: tuple, masking: bool) -> Step:
        """What the env's ``step`` has just returned, with what the buffer needs beside it."""
        rollout, normalizer, (obs, rewards, dones, infos) = self.rollout, self._normalizer, result
        rewards, dones = np.asarray(rewards), np.asarray(dones)  # a third party's may give lists
        self._reset_info, raw, next_masks = self._first_reset_info(), None, None
        if normalizer is not None:
            raw_obs = normalizer.get_original_obs()
            for info in infos:
                if "terminal_observation" in info and RAW_FINAL_KEY not in info:
                    info[RAW_FINAL_KEY] = normalizer.unnormalize_obs(info["terminal_observation"])
            final = with_final_observations(raw_obs, dones, infos, RAW_FINAL_KEY)
            raw = (self._transposed(raw_obs), self._transposed(final), normalizer.get_original_reward())
        if not self._is_monitored:
            gains = np.stack([raw[2] if raw else rewards, np.ones(len(dones))])
            rollout.tally = tally = rollout.tally + gains
            for index in np.flatnonzero(dones):
                infos[index].setdefault("episode", {"r": tally[0, index], "l": int(tally[1, index])})
                tally[:, index] = 0
        if masking and self._masks is not None:
            next_masks = self._masks.next_masks(dones, infos)
            rollout.reported_masks = self._masks.reported
        return Step(buffer_actions, obs, rewards, dones, infos, next_masks, raw)

    def store(self, buffer: ReplayBuffer, step: Step, cut_returns: bool = False) -> None:
        """Put a step in the buffer. It holds raw values, and VecNormalize scales them when sampled."""
        rollout, normalizer = self.rollout, self._normalizer
        obs, raw_obs, rewards = rollout.obs, step.new_obs, step.rewards
        next_obs = with_final_observations(step.new_obs, step.dones, step.infos)
        if step.raw is not None and normalizer is not None:
            rewards = step.raw[2]
            if normalizer.norm_obs:
                obs, (raw_obs, next_obs) = rollout.raw_obs, step.raw[:2]
        self.check.rewards(rewards)
        self.check.observations(next_obs)
        if obs is not self._checked:  # it is the first of an episode
            self.check.observations(obs)
        self._checked = next_obs
        if isinstance(obs, dict):  # SB3's DictReplayBuffer changes the dicts that it is given
            obs, next_obs = dict(obs), dict(next_obs)
        buffer.add(obs, next_obs, step.buffer_actions, rewards, step.dones, step.infos)  # type: ignore[arg-type]
        if step.next_masks is not None:
            buffer.set_next_masks(step.next_masks, rollout.masks)  # type: ignore[attr-defined]
        if cut_returns:
            buffer.cut_returns(rollout.exploration.explorers)  # type: ignore[attr-defined]
        if rollout.exploration.repeats:
            rollout.exploration.end_episodes(step.dones)
        rollout.obs, rollout.raw_obs, rollout.masks = step.new_obs, raw_obs, None


def fit_statistics(scaler: Scaler, buffer: ReplayBuffer, gamma: float, env: VecNormalize | None) -> None:
    """If a model's own statistics are empty, show them the newest rewards and a sample of observations."""
    if not (buffer.size() and scaler.is_empty()):
        return
    returns, running = [], np.zeros(buffer.n_envs)
    for row in np.arange(buffer.pos - buffer.size(), buffer.pos)[-100_000:]:
        returns.append(running * gamma + buffer.rewards[row])
        running = returns[-1] * (1 - buffer.dones[row])
    # No more than there are, or a few early steps would outweigh the thousands that follow.
    n_samples = min(buffer.size() * buffer.n_envs, 10_000) if scaler.keys else 0
    sizes = [min(100, n_samples - done) for done in range(0, n_samples, 100)]
    samples = [by_key(buffer.sample(size, env).observations) for size in sizes]
    scaler.update([{key: parts[key].numpy(force=True) for key in scaler.keys} for parts in samples], returns)
