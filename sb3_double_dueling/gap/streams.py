"""The record of one env's play, from which the gap is estimated."""

import math
import zlib

from sb3_double_dueling.common.trees import leaves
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
        steps = len(self.rewards)
        return steps >= self.max_steps or (
            steps >= self.n_states and self.returns_known and self.scores_known
        )

    def record(self, played: Step) -> None:
        step, done = len(self.rewards), played.done
        game, score, past_limit = played.standing
        self.predictions.append(played.best)
        self.rewards.append(played.reward)
        for part in leaves(played.observation) if step < self.n_states else []:
            self.checksum = zlib.crc32(part.tobytes(), self.checksum)
        scored = step < self.n_states and not self._past_limit
        if scored:
            mean, spread = float(played.q_values.mean()), played.best - played.worst
            self.scored.append((step, self._age, game not in self.scores, mean, spread))
            self._open_until = step + self.horizon
        if scored or game in self.scores:
            self.scores[game] = score
        self._age += 1
        if done:
            if played.truncated:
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
