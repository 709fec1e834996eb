"""Plays whole episodes. Every one that starts is counted, so that long ones are as likely as short ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.rng import private_rngs
from sb3_double_dueling.gap.measure import conclude, hashed_seed
from sb3_double_dueling.gap.playing import Step, play
from sb3_double_dueling.gap.result import GapResult
from sb3_double_dueling.gap.stage import Stage
from sb3_double_dueling.gap.streams import TOLERANCE, Stream, horizon_for

#: Above Atari's own limit of 27,000.
MAX_EPISODE_STEPS = 30_000
# No further episode starts once those that were cut have taken this many steps.
_MAX_CUT_STEPS = 100_000
# Of the returns' size: the most by which rewards that were never played may move a gap that is reported.
_MAX_TAIL_SHARE = 0.25


@dataclass
class Episode:
    """A whole game, as the env beneath all wrappers knows it."""

    score: float = 0.0
    length: int = 0
    #: Whether play stopped before the env ended it.
    is_cut: bool = False
    #: Whether the env's own time limit ended it.
    is_truncated: bool = False
    #: Its first steps, as many as were asked for.
    steps: list[Step] = field(default_factory=list, repr=False)


class _Quota:
    """
    Records a fixed number of episodes from one env, or fewer if one has to be cut.

    :param tickets: One is taken before each step. All envs draw on the same
    """

    def __init__(self, count: int, max_length: int, keep: int, tickets: Iterator[bool]) -> None:
        self.count, self.max_length, self.keep, self.tickets = count, max_length, keep, tickets
        self.episodes: list[Episode] = []
        self.finished, self._current = count == 0 or not next(tickets, False), Episode()

    def record(self, step: Step) -> None:
        episode = self._current
        episode.score, episode.length = float(step.standing[1]), episode.length + 1
        if episode.length <= self.keep:
            episode.steps.append(step)
        wants_more = (
            len(self.episodes) + 1 < self.count if step.ends_game else episode.length < self.max_length
        )
        self.finished = not (wants_more and next(self.tickets, False))
        if step.ends_game or self.finished:
            episode.is_cut, episode.is_truncated = not step.ends_game, step.ends_game and step.truncated
            self.episodes.append(episode)
            self._current = Episode()


def play_episodes(
    stage: Stage,
    count: int,
    seed: int,
    *,
    epsilon: float = 0.0,
    keep: int = 0,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    budget: float = math.inf,
    limit: int | None = None,
    first: int = 1,
) -> list[Episode]:
    """
    Play the stage's model as it is now, under the env's own time limit.

    :param count: How many episodes. There are fewer if they never end, or if the budget runs out
    :param epsilon: Chance of a random legal action
    :param keep: How many steps of each episode to keep, from its start
    :param max_episode_steps: Where an episode is cut
    :param budget: The env steps to spend. An episode starts only if it should fit, by those before it
    :param limit: The env steps at which play stops, so that an episode may overrun. By default the budget
    :param first: How many episodes start on a budget before any length is known
    """
    episodes: list[Episode] = []
    seed = hashed_seed(seed)
    tickets = repeat(True) if budget == math.inf else repeat(True, limit or int(budget))
    with private_rngs(seed, stage.model.device), stage.prepared(lift_limits=False) as (agent, venv, _):
        while wanted := _next_round(episodes, count, budget, first):
            quotas = [_Quota(share, max_episode_steps, keep, tickets) for share in _shares(wanted, venv)]
            play(agent, venv, quotas, seed, epsilon, show_masks=keep > 0)
            episodes += [episode for quota in quotas for episode in quota.episodes]
            seed += venv.num_envs
    return episodes


def gap_of(stage: Stage, episodes: list[Episode]) -> GapResult | None:
    """The gap over the kept steps of greedy episodes, each a stream of its own.

    None with under two episodes, or if they stopped so early that Q would mostly be compared with itself.
    """
    if len(episodes) < 2:
        return None
    horizon = horizon_for(stage.model.gamma, TOLERANCE)
    # The same states count in every episode, and leave room to learn their returns in those that go on.
    unfinished = [len(episode.steps) for episode in episodes if not episode.steps[-1].ends_game]
    n_states = min((max(steps - horizon, steps // 2, 1) for steps in unfinished), default=math.inf)
    streams = [Stream(n_states, horizon) for _ in episodes]
    for stream, episode in zip(streams, episodes, strict=True):
        for step in episode.steps:
            stream.record(step)
        stream.scores_known = True  # by the episode, which may be longer than the steps that it kept
    gap = conclude(stage, streams)
    if gap.tail_bound > max(abs(gap.gap), _MAX_TAIL_SHARE * np.abs(gap.returns).mean()):
        return None
    return replace(gap, score=sum(each.score for each in episodes) / len(episodes))


def steps_of(episodes: list[Episode]) -> int:
    """The env steps that they took."""
    return sum(episode.length for episode in episodes)


def _shares(count: int, venv: VecEnv) -> list[int]:
    return [(count + index) // venv.num_envs for index in reversed(range(venv.num_envs))]


def _next_round(played: list[Episode], count: int, budget: float, first: int) -> int:
    """How many episodes to start now."""
    if steps_of([episode for episode in played if episode.is_cut]) >= _MAX_CUT_STEPS:
        return 0
    if budget == math.inf:
        return count - len(played)
    if not played:
        return int(min(first, budget))
    # Leave room for longer ones than any so far, and trust the lengths only as far as they are many.
    longest = max(played, key=lambda episode: episode.length)
    room = longest.length * (1 if longest.is_truncated else 2)
    return min(count - len(played), len(played), int(max(budget - steps_of(played), 0)) // room)
