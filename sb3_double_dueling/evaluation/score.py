"""An agent's score, with its interval and beside random play's."""

import math
from dataclasses import dataclass, field

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.formats import number
from sb3_double_dueling.common.rules import count
from sb3_double_dueling.evaluation.episodes import MAX_EPISODE_STEPS, Episode, play_episodes, steps_of
from sb3_double_dueling.gap.estimator import pooled_interval
from sb3_double_dueling.gap.measure import open_stage
from sb3_double_dueling.gap.result import N_STREAMS
from sb3_double_dueling.gap.stage import EnvSource

MAX_EPISODES = 1_000_000


@dataclass(frozen=True, eq=False)
class Score:
    """The result of ``evaluate``: undiscounted episode returns, in the env's own units.

    :param episodes: The agent's episodes
    :param random_episodes: Episodes of uniformly random actions, under the same action masks
    """

    episodes: list[Episode] = field(repr=False)
    random_episodes: list[Episode] = field(default_factory=list, repr=False)

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.score for episode in self.episodes])

    @property
    def mean(self) -> float:
        return float(self.returns.mean()) if self.episodes else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean return. It is unbounded with a single episode."""
        if len(self.episodes) < 2:
            return -math.inf, math.inf
        return pooled_interval(self.returns, np.arange(len(self.episodes)))

    @property
    def random(self) -> "Score":
        """The random policy's score."""
        return Score(self.random_episodes)

    @property
    def random_mean(self) -> float:
        return self.random.mean

    @property
    def cut(self) -> int:
        """How many episodes were stopped before the env ended them."""
        return sum(episode.is_cut for episode in self.episodes)

    @property
    def per_step(self) -> float:
        """The mean reward per step, for comparing episodes that were cut off at different lengths."""
        return float(self.returns.sum()) / steps_of(self.episodes) if self.episodes else math.nan

    def figures(self) -> str:
        """The mean return, its confidence interval and the number of episodes, as one line."""
        size, (low, high) = len(self.episodes), self.interval
        if size == 0:
            return "not measured"
        if size == 1:
            text = f"{number(self.mean)} (1 episode, so no interval)"
        elif np.ptp(self.returns) == 0:  # an interval of no width would claim more than a few episodes show
            text = f"{number(self.mean)} (the same in all {size:,} episodes)"
        else:
            text = f"{number(self.mean)} (95% interval {number(low)} to {number(high)}, {size:,} episodes)"
        if self.cut:
            limit = max(episode.length for episode in self.episodes if episode.is_cut)
            text += f"; {self.cut:,} unfinished, cut at {limit:,} steps; {number(self.per_step)} a step"
        return text

    def __str__(self) -> str:
        return f"Score:      {self.figures()}\nRandom:     {self.random.figures()}"

    def __repr__(self) -> str:
        return f"<Score {self.figures()}; random play {number(self.random_mean)}>"


def evaluate(
    agent_or_model: DQN | QRDQN | Agent,
    env: EnvSource = None,
    episodes: int = 100,
    seed: int = 0,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> Score:
    """Evaluate the greedy policy, and a random policy for comparison.

    The model, its training env and the global random state are not changed.

    :param agent_or_model: A DQN or QRDQN, stock or from this package, or an Agent
    :param env: An env id, a function that builds an env, an env or a VecEnv; by default a copy of the
        training env. An env that cannot be copied is used directly, and needs a ``reset()`` afterwards.
    :param episodes: The number of episodes. Fewer are played if they never end
    :param seed: The same seed gives the same result
    :param max_episode_steps: An episode is cut off after this many steps, and the result says so
    """
    episodes, seed = count(1, MAX_EPISODES).check("episodes", episodes), count(0).check("seed", seed)
    limit = count(1).check("max_episode_steps", max_episode_steps)
    # A score is taken beneath the wrappers, so they may differ from training's, as Atari's often do.
    settings = {"n_streams": min(episodes, N_STREAMS), "check_wrappers": False}
    with open_stage(agent_or_model, env, settings) as stage:
        greedy = play_episodes(stage, episodes, seed, max_episode_steps=limit)
        return Score(greedy, play_episodes(stage, episodes, seed, epsilon=1.0, max_episode_steps=limit))
