"""The one loop that plays an agent for a measurement, batched through the network."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.trees import Arrays, for_each
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.gap.probe import STANDING, Standing
from sb3_double_dueling.training.masks import MaskReader


class Step(NamedTuple):
    """One step of one env."""

    #: As the agent was given it, so before its frame stack and statistics.
    observation: Arrays
    q_values: np.ndarray
    #: The column of ``q_values`` that was played.
    action: int
    #: The env's legal actions, if they were read.
    mask: np.ndarray | None
    #: The best and the worst Q-value among the actions that the agent could choose.
    best: float
    worst: float
    #: In the units that Q is trained in.
    reward: float
    #: Whether the episode ended, as Q knows episodes: on Atari, with each life.
    done: bool
    truncated: bool
    standing: Standing
    ends_game: bool


class Recorder(Protocol):
    """Takes the steps of one env, which resets itself, for as long as it wants more."""

    @property
    def finished(self) -> bool: ...

    def record(self, step: Step) -> None: ...


def play(
    agent: Agent,
    venv: VecEnv,
    recorders: Sequence[Recorder],
    seed: int,
    epsilon: float = 0.0,
    show_masks: bool = False,
) -> None:
    """
    Play each env for its recorder, until all have finished.

    :param seed: Env i and its random actions are seeded with ``seed + i``
    :param epsilon: Chance of a random legal action
    :param show_masks: Whether to read the env's masks also for an agent that does not obey them
    """
    size, base, normalizer = venv.num_envs, layers(venv)[-1], agent.preprocessing.normalizer()
    # A second word of entropy keeps these apart from the envs' own generators.
    rngs = [np.random.default_rng([seed + index, 1]) for index in range(size)]
    masks = MaskReader(venv) if agent.action_masking or show_masks else None
    games, scores = np.zeros(size, int), np.zeros(size)  # for envs that take no probe
    with suppress(AttributeError, NotImplementedError):  # SuperSuit's cannot be seeded
        venv.seed(seed)
    observations: Any = venv.reset()
    dones, infos = np.ones(size, bool), [dict[str, Any]()] * size
    agent.reset()
    everything = np.ones((size, agent.action_space.n), bool)
    playing, rows, actions = list(range(size)), None, None
    while not all(recorder.finished for recorder in recorders):
        legal = _legal_actions(masks, dones, infos, agent.action_masking) if masks else None
        allowed = (legal if legal is not None and agent.action_masking else everything)[playing]
        # A random action is a mask with one choice, so that only the agent need know the env's actions.
        choices = allowed.copy()
        for row, index in enumerate(playing if epsilon else []):
            if rngs[index].random() < epsilon:
                choices[row] = np.arange(choices.shape[1]) == rngs[index].choice(np.flatnonzero(allowed[row]))
        seen = for_each(itemgetter(playing), observations)
        is_limited = agent.action_masking or epsilon > 0
        chosen, q_values = agent.step(seen, choices if is_limited else None, dones[playing], rows)
        actions = chosen if actions is None else actions
        actions[playing] = chosen
        columns = np.where(choices, q_values, -np.inf).argmax(1).tolist()
        best = np.where(allowed, q_values, -np.inf).max(1).tolist()
        worst = np.where(allowed, q_values, np.inf).min(1).tolist()

        # A finished env that cannot rest plays on, unrecorded.
        firsts = vars(base).get("reset_infos") or [{}] * size
        resting = [index for index in playing if recorders[index].finished and STANDING in firsts[index]]
        for index in resting:
            venv.env_method("rest", indices=index)
        observations, rewards, dones, infos = venv.step(actions)
        scores += rewards
        rewards = rewards if normalizer is None else normalizer.normalize_reward(rewards)
        for row, index in enumerate(playing):
            if recorders[index].finished:
                continue
            info, done = infos[index], bool(dones[index])
            standing = info.get(STANDING) or Standing(games[index], scores[index], False)
            is_same_game = (
                done and STANDING in info and base.reset_infos[index][STANDING].game == standing.game
            )
            step = Step(
                observation=for_each(itemgetter(row), seen),
                q_values=q_values[row],
                action=columns[row],
                mask=None if legal is None else legal[index],
                best=best[row],
                worst=worst[row],
                reward=float(rewards[index]),
                done=done,
                truncated=bool(info.get("TimeLimit.truncated")) and not agent.finite_horizon,
                standing=standing,
                ends_game=done and not is_same_game,
            )
            recorders[index].record(step)
        games, scores = games + dones, np.where(dones, 0.0, scores)
        rows = [row for row, index in enumerate(playing) if index not in resting]
        playing = [playing[row] for row in rows]


def _legal_actions(
    masks: MaskReader, dones: np.ndarray, infos: list[dict[str, Any]], are_needed: bool
) -> np.ndarray | None:
    masks.note_step(dones, infos)
    try:
        return masks.read()
    except ValueError:
        if are_needed:
            raise
        return None
