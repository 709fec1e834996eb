"""Signs in a run's scores and actions that it went wrong, whatever the cause."""

import math

import numpy as np

from sb3_double_dueling.common.formats import number
from sb3_double_dueling.evaluation.episodes import Episode, steps_of
from sb3_double_dueling.evaluation.evidence import Evidence
from sb3_double_dueling.evaluation.findings import Finding, advise

#: The curve is read in this many stretches.
PARTS = 5


def collapsed(run: Evidence) -> Finding | None:
    """It lost a third of what it had gained, by more than noise explains."""
    starts = np.arange(0, 1 - 1 / PARTS, 0.5 / PARTS)
    stretches = [run.curve.between(start, start + 1 / PARTS) for start in starts]
    stretches = [stretch for stretch in stretches if math.isfinite(stretch.value)]
    if not stretches:
        return None
    best, late = max(stretches), run.curve.between(1 - 0.5 / PARTS, 1)
    first, now = run.start, run.greedy if run.shares_units else late
    is_clear = best.exceeds(first, 4) and (best.exceeds(now, 3) or best.exceeds(late, 4))
    if not (is_clear and best.value - now.value > (best.value - first.value) / 3):
        return None
    if late.value >= best.value and _rise(run):  # the greedy policy has yet to catch up with training
        return None
    settings = {"learning_rate": float(f"{run.peak_rate / 4:.1g}")}
    if run.model.buffer_size < run.model.num_timesteps / 2:
        settings = {"buffer_size": run.model.num_timesteps}
    return Finding(
        "collapsed",
        f"The mean return reached {number(best.value)} in training, and is now {number(now.value)}.",
        "A network forgets a good policy when the learning rate stays high, or when the replay buffer no "
        "longer holds its mistakes.",
        *advise(
            run.model, "Let the learning rate decay to 0 over the run, and keep the best model.", **settings
        ),
    )


def is_level_with_random(run: Evidence) -> bool:
    """Whether nothing shows it to be ahead. Where few episodes leave that in doubt, training decides."""
    late = run.curve.between(1 - 2 / PARTS, 1)
    has_learnt = late.exceeds(run.start, 2) or late.exceeds(run.curve.first, 2)
    is_ahead = run.greedy.exceeds(run.random, 0 if has_learnt else 2)
    return not (is_ahead or math.isnan(run.greedy.value - run.random.value))


def no_better_than_random(run: Evidence) -> Finding | None:
    """It is called no better only if any lead that it may have is smaller than the luck of one episode."""
    if not is_level_with_random(run):
        return None
    evidence = (
        f"It scores {number(run.greedy.value)} {_sample(run, run.score.episodes)}, "
        f"and random play {number(run.random.value)} {_sample(run, run.score.random_episodes)}."
    )
    most = run.greedy.value - run.random.value + 2 * math.hypot(run.greedy.error, run.random.error)
    if most > run.spread:
        return Finding(
            "too_few_episodes",
            evidence,
            "These are too few to tell whether it beats random play.",
            *advise(
                run.model,
                "To check first, pass diagnose a score from evaluate.",
                n_timesteps=longer(run, 4),
            ),
        )
    return Finding(
        "no_better_than_random",
        evidence,
        "It has learnt little of use. The run may be too short, or the observation may lack what matters.",
        *advise(
            run.model,
            "If that fails, check that you could choose well from the observation alone.",
            n_timesteps=longer(run, 4),
        ),
    )


def _sample(run: Evidence, episodes: list[Episode]) -> str:
    if run.is_endless:
        return f"a step in {steps_of(episodes):,} steps"
    return f"in {sum(not episode.is_cut for episode in episodes):,} episode(s)"


def stuck(run: Evidence) -> Finding | None:
    """Random play can score far lower than doing nothing, so beating it shows little."""
    if run.idle_share < 0.5 or is_level_with_random(run):
        return None
    return Finding(
        "stuck",
        f"In {run.idle_share:.0%} of its episodes it paid the same cost at every step until time ran out.",
        "It has learnt to avoid penalties, but not yet to reach the goal.",
        *advise(run.model, n_timesteps=longer(run, 4)),
    )


def one_action(run: Evidence) -> Finding | None:
    """One action may well be right if there are few states, or if nothing ever did better."""
    if len(run.actions) != 1 or run.model.action_space.n == 1:  # type: ignore[attr-defined]
        return None
    ended = [episode.score for episode in run.score.random_episodes if not episode.is_cut]
    record = max([*ended, *(run.curve.means if run.shares_units else [])], default=-math.inf)
    if not ((run.n_states >= 20 and run.greedy.value < record) or is_level_with_random(run)):
        return None
    [(action, times)] = run.actions.items()
    return Finding(
        "one_action",
        f"It took action {action} in all of {times:,} steps, in {run.n_states:,} different state(s).",
        "Unless that is the best policy, it stopped exploring before it found where the other actions are "
        "better.",
        *advise(run.model, **more_exploration(run)),
    )


def still_improving(run: Evidence) -> Finding | None:
    if run.is_solved or collapsed(run) or not (evidence := _rise(run)):
        return None
    return Finding(
        "still_improving",
        evidence,
        "The agent was still improving when the run ended.",
        *advise(run.model, n_timesteps=longer(run, 3)),
    )


def _rise(run: Evidence) -> str | None:
    """A rate that falls to 0 flattens the very end of any curve, so a longer stretch is tried too."""
    end = run.curve.means[run.curve.steps > 0.8 * run.curve.end]
    if len(end) > 1 and np.ptp(end) == 0:  # it has found a routine, however late
        return None
    for share, name in ((1 / 5, "fifths"), (1 / 3, "thirds")):
        before, late = run.curve.between(1 - 2 * share, 1 - share), run.curve.between(1 - share, 1)
        # Steady learning would add a little more than this share of the whole gain. Under a rate that falls
        # to 0, it adds 23% between the last thirds.
        steady = 1 / 5 if run.mean_rate < 0.6 * run.peak_rate else share
        is_steep = late.value - before.value > steady * (late.value - run.start.value)
        is_exploring = run.model.exploration_fraction > 1 - 2 * share  # returns rise as epsilon falls
        if is_steep and late.exceeds(before, 2) and not is_exploring:
            return (
                f"The mean training return rose from {number(before.value)} to {number(late.value)} between "
                f"the last two {name} of the run."
            )
    return None


def longer(run: Evidence, times: int) -> int:
    """A length to advise. Little is learnt in under 10,000 steps."""
    return max(times * run.model.num_timesteps, 10_000)


def more_exploration(run: Evidence) -> dict[str, float]:
    """The first step up from the run's own exploration: some at all, then further afield, then for longer."""
    model, settings = run.model, dict[str, float]()
    if model.exploration_initial_eps < 1 or model.exploration_fraction < 0.1:
        settings.update(
            exploration_initial_eps=1.0, exploration_fraction=max(model.exploration_fraction, 0.3)
        )
    if getattr(model, "exploration_repeat", 1) == 1:
        settings.update(exploration_repeat=40)
    if not settings:
        settings.update(n_timesteps=longer(run, 3))
    return {"exploration_fraction": max(model.exploration_fraction, 0.3)} | settings


SYMPTOMS = (collapsed, no_better_than_random, stuck, one_action, still_improving)
