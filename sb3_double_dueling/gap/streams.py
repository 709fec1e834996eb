"""Plays independent streams of episodes, batched through the network."""

import math
import zlib
from contextlib import suppress
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.trees import for_each, leaves
from sb3_double_dueling.gap.probe import STANDING, Standing
from sb3_double_dueling.training.masks import MaskReader


class Stream:
    """
    The record of one env, which resets itself when an episode ends.

    Whether a state is scored depends only on what came before it, so its outcome cannot bias the choice.

    :param n_states: Its first this many states are scored, except those past the env's time limit
    :param horizon: Steps after which a reward no longer matters to a return
    """

    def __init__(self, n_states: int, horizon: float):
        self.n_states, self.horizon = n_states, horizon
        self.predictions: list[float] = []
        self.rewards: list[float] = []
        self.terminations: set[int] = set()
        self.truncations: dict[int, int] = {}  # step -> length of the episode that it cut
        # Per scored state: step, age in its episode, whether it starts a game, mean Q, spread of Q.
        self.scored: list[tuple[int, int, bool, float, float]] = []
        self.scores: dict[int, float] = {}
        self.checksum = 0
        self.returns_known = self.scores_known = False
        self._age = 0
        self._open_until: float = 0
        self._past_limit = False

    @property
    def finished(self) -> bool:
        return len(self.rewards) >= self.n_states and self.returns_known and self.scores_known

    def record(
        self, q_values: list[float], reward: float, done: bool, truncated: bool, standing: Standing
    ) -> None:
        """
        Add one step.

        :param q_values: The best, the worst and the mean Q-value of the state that the step left
        """
        step = len(self.rewards)
        best, worst, mean = q_values
        game, score, past_limit = standing
        self.predictions.append(best)
        self.rewards.append(reward)
        scored = step < self.n_states and not self._past_limit
        if scored:
            self.scored.append((step, self._age, game not in self.scores, mean, best - worst))
            self._open_until = step + self.horizon
        if scored or game in self.scores:
            self.scores[game] = score
        self._age += 1
        if done:
            if truncated:
                self.truncations[step] = self._age
            else:
                self.terminations.add(step)
            self._age = self._open_until = 0
        self._past_limit = past_limit and not done
        self.returns_known = step >= self._open_until
        self.scores_known = past_limit or game not in self.scores


def horizon_for(gamma: float, tolerance: float) -> float:
    """The fewest steps that discount a reward to ``tolerance`` of itself."""
    if gamma >= 1:
        return math.inf
    return math.ceil(math.log(tolerance) / math.log(gamma)) if gamma > 0 else 1


def play_streams(
    agent: Agent, venv: VecEnv, streams: list[Stream], seed: int, epsilon: float, max_steps: int
) -> None:
    """
    Fill one stream from each env, until it is finished or has ``max_steps`` steps.

    :param seed: Env i and its random actions are seeded with ``seed + i``
    :param epsilon: Chance of a random legal action
    """
    # A second word of entropy keeps these apart from the envs' own generators.
    rngs = [np.random.default_rng([seed + index, 1]) for index in range(venv.num_envs)]
    normalizer, first_action = agent.preprocessing.normalizer(), agent.action_space.start
    masks = MaskReader(venv) if agent.action_masking else None
    legal = np.ones((venv.num_envs, agent.action_space.n), dtype=bool)
    games, scores = np.zeros(venv.num_envs, int), np.zeros(venv.num_envs)  # for envs that take no probe
    playing, rows = list(range(venv.num_envs)), None
    with suppress(AttributeError, NotImplementedError):  # SuperSuit's cannot be seeded
        venv.seed(seed)
    observations: Any = venv.reset()
    dones, infos = np.ones(venv.num_envs, bool), [dict[str, Any]()] * venv.num_envs
    agent.reset()
    for step in range(max_steps):
        if masks:
            masks.note_step(dones, infos)
            legal = masks.read()
        actions = legal.argmax(axis=1) + first_action  # a finished env that cannot rest needs a legal action
        seen, allowed = for_each(itemgetter(playing), observations), legal[playing]
        actions[playing], q_values = agent.step(seen, allowed if masks else None, dones[playing], rows)
        best, worst = np.where(allowed, q_values, -np.inf).max(1), np.where(allowed, q_values, np.inf).min(1)
        summaries = np.array([best, worst, q_values.mean(axis=1)]).T.tolist()
        for index in playing if epsilon else []:
            if rngs[index].random() < epsilon:
                actions[index] = first_action + rngs[index].choice(np.flatnonzero(legal[index]))
        for part, index in product(leaves(observations), playing if step < streams[0].n_states else []):
            streams[index].checksum = zlib.crc32(part[index].tobytes(), streams[index].checksum)

        observations, rewards, dones, infos = venv.step(actions)
        scores += rewards
        rewards = rewards if normalizer is None else normalizer.normalize_reward(rewards)
        for index, summary in zip(playing, summaries, strict=True):
            info, stream = infos[index], streams[index]
            standing = info.get(STANDING) or Standing(games[index], scores[index], False)
            truncated = bool(info.get("TimeLimit.truncated")) and not agent.finite_horizon
            stream.record(summary, float(rewards[index]), dones[index], truncated, standing)
            if stream.finished and STANDING in info:
                venv.env_method("rest", indices=index)
        games, scores = games + dones, np.where(dones, 0.0, scores)
        rows = [row for row, index in enumerate(playing) if not streams[index].finished]
        if not (playing := [playing[row] for row in rows]):
            return
