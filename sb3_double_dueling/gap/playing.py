"""The one loop that plays an agent for a measurement, batched through the network."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.trees import Arrays, for_each, leaves
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.gap.probe import STANDING, Standing
from sb3_double_dueling.training.masks import MaskReader

#: With fewer numbers than this in an observation, a resting env's row costs less than a new batch size.
_LARGE = 256


class Step(NamedTuple):
    """One step of one env."""

    #: As the agent was given it, so before its frame stack and statistics.
    observation: Arrays
    q_values: np.ndarray
    #: The column of ``q_values`` that was played.
    action: int
    #: The env's legal actions, if they were read.
    mask: np.ndarray | None
    #: The same, if the agent obeys them.
    allowed: np.ndarray | None
    #: In the units that Q is trained in.
    reward: float
    #: Whether the episode ended, as Q knows episodes: on Atari, with each life.
    done: bool
    truncated: bool
    standing: Standing
    ends_game: bool

    @property
    def best(self) -> float:
        return float((self.q_values if self.allowed is None else self.q_values[self.allowed]).max())


class Recorder(Protocol):
    """Takes the steps of one env, which resets itself, for as long as it wants more."""

    finished: bool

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
    rngs = [np.random.default_rng([seed + index, 1]) for index in range(size if epsilon else 0)]
    masks = MaskReader(venv) if agent.action_masking or show_masks else None
    with suppress(AttributeError, NotImplementedError):  # SuperSuit's cannot be seeded
        venv.seed(seed)
    observations: Any = venv.reset()
    dones, infos = np.ones(size, bool), [dict[str, Any]()] * size
    agent.reset()
    # A finished env that cannot rest plays on, unrecorded.
    can_rest = all(STANDING in info for info in vars(base).get("reset_infos") or [{}])
    is_large = sum(part[0].size for part in leaves(observations)) >= _LARGE
    tallies = [(0, 0.0)] * size  # the game and the score of envs that take no probe
    first, n_actions = int(agent.action_space.start), int(agent.action_space.n)
    playing, batch, actions = list(range(size)), np.arange(size), np.zeros(size, int)
    while unfinished := [index for index in playing if not recorders[index].finished]:
        rows = None
        if can_rest and unfinished != playing:
            venv.env_method("rest", indices=sorted({*playing} - {*unfinished}))
            playing = unfinished
            if is_large:
                rows, batch = batch.searchsorted(playing).tolist(), np.array(playing)
        legal = _legal_actions(masks, dones, infos, agent.action_masking) if masks else None
        allowed = legal if agent.action_masking else None
        seen = for_each(methodcaller("take", batch, 0), observations)
        actions[batch], q_values = agent.step(seen, for_each(itemgetter(batch), allowed), dones[batch], rows)
        for index in playing if epsilon else ():
            if rngs[index].random() < epsilon:
                choices: Any = range(n_actions) if allowed is None else allowed[index].nonzero()[0]
                actions[index] = first + choices[rngs[index].integers(len(choices))]
        taken = actions.tolist()

        observations, raw, dones, infos = venv.step(actions)
        rewards = (raw if normalizer is None else normalizer.normalize_reward(raw)).tolist()
        ended, is_dict = dones.tolist(), isinstance(seen, dict)
        for row, index in enumerate(batch.tolist()):
            recorder, info, done = recorders[index], infos[index], ended[index]
            if recorder.finished:
                continue
            if standing := info.get(STANDING):
                ends_game = done and base.reset_infos[index][STANDING][0] != standing[0]
            else:
                game, score = tallies[index][0], tallies[index][1] + float(raw[index])
                standing, ends_game = (game, score, False), done
                tallies[index] = (game + 1, 0.0) if done else (game, score)
            step = (
                for_each(itemgetter(row), seen) if is_dict else seen[row],
                q_values[row],
                taken[index] - first,
                None if legal is None else legal[index],
                None if allowed is None else allowed[index],
                rewards[index],
                done,
                done and bool(info.get("TimeLimit.truncated")) and not agent.finite_horizon,
                standing,
                ends_game,
            )
            recorder.record(tuple.__new__(Step, step))  # Step(...) is slower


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
