"""Why a run did not learn, and what to change."""

import math
from functools import partial

from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from sb3_double_dueling.common.rules import count
from sb3_double_dueling.evaluation.causes import CAUSES
from sb3_double_dueling.evaluation.episodes import play_episodes, steps_of
from sb3_double_dueling.evaluation.evidence import KEEP, Evidence, gather
from sb3_double_dueling.evaluation.findings import Finding
from sb3_double_dueling.evaluation.score import Score
from sb3_double_dueling.evaluation.symptoms import SYMPTOMS
from sb3_double_dueling.gap.measure import open_stage
from sb3_double_dueling.gap.result import N_STREAMS, GapResult
from sb3_double_dueling.gap.stage import EnvSource, Stage

MAX_STEPS = 10_000
_MAX_EPISODES = 1_000


def diagnose(
    model: DQN | QRDQN,
    env: EnvSource = None,
    seed: int = 0,
    *,
    max_steps: int = MAX_STEPS,
    score: Score | None = None,
    gap: GapResult | None = None,
) -> list[Finding]:
    """Find out why a trained model does not learn better, and what to change.

    The model, its training env and the global random state are not changed.

    :param model: A DQN or QRDQN, stock or from this package, just trained or loaded
    :param env: As for ``evaluate``, but wrapped as in training; by default a copy of the training env
    :param seed: The same seed gives the same result
    :param max_steps: The maximum number of env steps, for the greedy and the random policy together
    :param score: A result of ``evaluate``, to use in place of the few episodes that are played here
    :param gap: A result of ``measure_prediction_gap``, used in the same way
    :return: The findings: likely causes first, then symptoms. The list is empty for a healthy run
    """
    if not isinstance(model, DQN | QRDQN):
        raise ValueError(
            f"A diagnosis needs the settings of a DQN or QRDQN model, and got {type(model).__name__}. "
            "Open a model's file with load_model()."
        )
    if not (isinstance(score, Score | None) and isinstance(gap, GapResult | None)):
        raise ValueError("score and gap take the whole results of evaluate and measure_prediction_gap.")
    seed, max_steps = count(0).check("seed", seed), count(2).check("max_steps", max_steps)
    with open_stage(model, env, {"n_streams": N_STREAMS, "check_wrappers": True}) as stage:
        return diagnose_on(stage, seed, max_steps=max_steps, score=score, gap=gap)


def diagnose_on(
    stage: Stage,
    seed: int = 0,
    *,
    max_steps: int = MAX_STEPS,
    score: Score | None = None,
    gap: GapResult | None = None,
) -> list[Finding]:
    """:func:`diagnose` for the stage's model. It plays only if the episodes of ``score`` kept no steps."""
    given = score or Score([])
    greedy, random = ([one for one in each if one.steps] for each in (given.episodes, given.random_episodes))
    play = partial(play_episodes, stage, _MAX_EPISODES, seed, keep=KEEP)
    if not random:
        random = play(epsilon=1.0, budget=max_steps if greedy else math.ceil(0.4 * max_steps))
        max_steps -= steps_of(random)
    greedy = greedy or play(budget=max_steps)
    score = Score(given.episodes or greedy, given.random_episodes or random)
    return findings_from(gather(stage, score, Score(greedy, random), gap))


def findings_from(run: Evidence) -> list[Finding]:
    symptoms = [finding for rule in SYMPTOMS if (finding := rule(run))]
    return [finding for rule in CAUSES if (finding := rule(run, bool(symptoms)))] + symptoms
