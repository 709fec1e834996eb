"""Plays independent streams of episodes, batched through the network."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.gap.probe import REPORT, rest
from sb3_double_dueling.masks import current_masks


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

    def record(self, q_values: list[float], reward: float, done: bool, info: dict[str, Any]) -> None:
        """
        Add one step.

        :param q_values: The best, the worst and the mean Q-value of the state that the step left
        """
        step = len(self.rewards)
        best, worst, mean = q_values
        game, score, past_limit = info[REPORT]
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
            if info.get("TimeLimit.truncated"):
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


@contextmanager
def evaluating(policy: th.nn.Module) -> Iterator[None]:
    """Eval mode without gradients; each module gets its own mode back."""
    modes = [(module, module.training) for module in policy.modules()]
    policy.eval()
    try:
        with th.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _q_values(model: Any, observations: Any) -> np.ndarray:
    if hasattr(model, "q_values"):
        return model.q_values(observations)
    policy = model.policy
    tensor, _ = policy.obs_to_tensor(observations)
    q_values = policy.q_net(tensor) if hasattr(policy, "q_net") else policy.quantile_net(tensor).mean(dim=1)
    return q_values.cpu().numpy()


def _rows(observations: Any, rows: list[int]) -> Any:
    if isinstance(observations, dict):
        return {key: part[rows] for key, part in observations.items()}
    return observations[rows]


def play(model: Any, venv: VecEnv, streams: list[Stream], seed: int, epsilon: float, max_steps: int) -> None:
    """
    Fill one stream from each env, until it is finished or has ``max_steps`` steps.

    :param venv: From ``prepared``
    :param seed: Env i and its random actions are seeded with ``seed + i``
    :param epsilon: Chance of a random legal action
    """
    # A second word of entropy keeps these apart from the envs' own generators.
    rngs = [np.random.default_rng([seed + index, 1]) for index in range(venv.num_envs)]
    masking = getattr(model, "action_masking", False)
    first_action = model.action_space.start
    legal = np.ones((venv.num_envs, model.action_space.n), dtype=bool)
    actions = np.zeros(venv.num_envs, dtype=np.int64)
    playing = list(range(venv.num_envs))
    venv.seed(seed)
    observations = venv.reset()
    for step in range(max_steps):
        if masking:
            legal = current_masks(venv)
            actions = legal.argmax(axis=1)  # a finished env that cannot rest still needs a legal action
        q_values = _q_values(model, _rows(observations, playing))
        allowed = np.where(legal[playing], q_values, -np.inf)
        actions[playing] = allowed.argmax(axis=1)
        worst = np.where(legal[playing], q_values, np.inf).min(axis=1)
        summaries = np.array([allowed.max(axis=1), worst, q_values.mean(axis=1)]).T.tolist()
        for index in playing:
            if epsilon and rngs[index].random() < epsilon:
                actions[index] = rngs[index].choice(np.flatnonzero(legal[index]))
            if step < streams[index].n_states:
                for part in observations.values() if isinstance(observations, dict) else [observations]:
                    streams[index].checksum = zlib.crc32(part[index].tobytes(), streams[index].checksum)

        observations, rewards, dones, infos = venv.step(actions + first_action)
        for index, summary in zip(playing, summaries, strict=True):
            streams[index].record(summary, float(rewards[index]), dones[index], infos[index])
            if streams[index].finished:
                rest(venv, index)
        playing = [index for index in playing if not streams[index].finished]
        if not playing:
            return
