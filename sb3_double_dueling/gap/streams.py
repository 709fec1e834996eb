"""The record of one env's play, from which the gap is estimated."""

import math
import zlib

import numpy as np

from sb3_double_dueling.gap.playing import Step

#: By default, a return counts as known once later rewards are discounted to this share of themselves.
TOLERANCE = 1e-3


class Stream:
    """
    The record of one env, which resets itself when an episode ends.

    Whether a state is scored depends only on what came before it, so its outcome cannot bias the choice.

    :param n_states: Its first this many states are scored, except those past the env's time limit
    :param horizon: Steps after which a reward no longer matters to a return
    :param max_steps: The most steps that it takes
    """

    def __init__(self, n_states: float, horizon: float, max_steps: float = math.inf):
        self.n_states, self.horizon, self.max_steps = n_states, horizon, max_steps
        self.rewards: list[float] = []
        self.terminations: set[int] = set()
        self.truncations: dict[int, tuple[int, float]] = {}  # step -> its episode's length, max Q
        # Per scored state: step, age in its episode, whether it starts a game, Q-values, allowed actions.
        self.scored: list[tuple[int, int, bool, np.ndarray, np.ndarray | None]] = []
        self.scores: dict[int, float] = {}
        self.checksum = 0
        self.finished = self.returns_known = self.scores_known = False
        self._age = 0
        self._open_until: float = 0
        self._past_limit = False

    def record(self, played: Step) -> None:
        observation, q_values, _, _, allowed, reward, done, truncated, standing, _ = self.last = played
        step, (game, score, past_limit) = len(self.rewards), standing
        self.rewards.append(reward)
        if step < self.n_states:
            for part in observation.values() if isinstance(observation, dict) else [observation]:
                self.checksum = zlib.crc32(part.tobytes(), self.checksum)
            if not self._past_limit:
                self.scored.append((step, self._age, game not in self.scores, q_values, allowed))
                self.scores[game], self._open_until = score, step + self.horizon
        if is_scored := game in self.scores:
            self.scores[game] = score
        self._age += 1
        if done:
            if truncated:
                self.truncations[step] = self._age, played.best
            else:
                self.terminations.add(step)
            self._age = self._open_until = 0
        self._past_limit = past_limit and not done
        self.returns_known = step >= self._open_until
        self.scores_known = past_limit or not is_scored
        is_complete = self.returns_known and self.scores_known and step + 1 >= self.n_states
        self.finished = is_complete or step + 1 >= self.max_steps


def horizon_for(gamma: float, tolerance: float) -> float:
    """The fewest steps that discount a reward to ``tolerance`` of itself."""
    if gamma >= 1:
        return math.inf
    return math.ceil(math.log(tolerance) / math.log(gamma)) if gamma > 0 else 1
