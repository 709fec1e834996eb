"""Why runs fail. A setting that is only doubtful is named if the run ``ails``, that is, shows a symptom."""

import numpy as np

from sb3_double_dueling.common.formats import number
from sb3_double_dueling.evaluation.evidence import Evidence
from sb3_double_dueling.evaluation.findings import Finding, advise
from sb3_double_dueling.evaluation.symptoms import is_level_with_random, longer, more_exploration

#: Adam's customary rate, which suits inputs and outputs of about 1.
USUAL_RATE = 1e-3
#: Q has settled once it sees this many horizons ahead: 2% of a discounted return lies beyond.
SETTLING = 4


def too_few_updates(run: Evidence, ails: bool) -> Finding | None:
    """Adam moves a weight by at most the rate in an update, and weights start near 0.1."""
    model = run.model
    travel = run.mean_rate * model._n_updates
    if travel >= (0.3 if ails else 0.1) or (model._n_updates and not run.has_adam):
        return None
    settings: dict[str, float] = {"n_timesteps": longer(run, 4)}
    if model.learning_starts > model.num_timesteps / 2 > 0:
        settings = {"learning_starts": model.num_timesteps // 10}
    elif model._n_updates and run.peak_rate < USUAL_RATE / 2:
        settings = {"learning_rate": USUAL_RATE}
    elif model._n_updates < model.num_timesteps / 50:
        settings = {"train_freq": max(4 // model.n_envs, 1), "gradient_steps": max(model.n_envs // 4, 1)}
    return Finding(
        "too_few_updates",
        f"{model._n_updates:,} gradient steps at a mean learning rate of {run.mean_rate:.2g} can move a "
        f"weight by {travel:.2g} at most.",
        "The network has hardly changed since it was initialised.",
        *advise(model, **settings),
    )


def plays_forbidden_actions(run: Evidence, ails: bool) -> Finding | None:
    return _masks_unused(run) if run.illegal_share else None


def explored_forbidden_actions(run: Evidence, ails: bool) -> Finding | None:
    """It has learnt to keep to the masks, so they are the least likely cause."""
    return _masks_unused(run) if ails and not run.illegal_share else None


def _masks_unused(run: Evidence) -> Finding | None:
    if getattr(run.model, "action_masking", False) or not run.masked_share:
        return None
    return Finding(
        "masks_unused",
        f"The env forbids some actions in {run.masked_share:.0%} of its states, and {run.illegal_share:.1%} "
        "of the agent's actions are forbidden ones.",
        "The agent wastes timesteps on learning what the env's action masks already say.",
        *advise(run.model, action_masking=True),
    )


def no_reward(run: Evidence, ails: bool) -> Finding | None:
    """Nearly all episodes earned the same, so no action looks better than another."""
    curve, returns = run.curve, run.score.random.returns
    is_flat = curve.is_flat and np.ptp(returns) == 0 if len(curve.means) else np.ptp(run.rewards) == 0
    if not (is_flat and is_level_with_random(run) and run.model._n_updates):
        return None
    return Finding(
        "no_reward",
        f"Every random episode, and nearly every training episode, had the return {number(returns[0])}.",
        "Exploration has hardly ever reached a reward, so there is nothing to learn from.",
        *advise(
            run.model,
            "If that fails, add rewards for progress (reward shaping), or start episodes nearer the goal.",
            **more_exploration(run) | {"n_timesteps": longer(run, 3)},
        ),
    )


def learning_rate_too_high(run: Evidence, ails: bool) -> Finding | None:
    if not run.has_adam or run.peak_rate <= USUAL_RATE * (5 if ails or run.dead_share > 0.8 else 50):
        return None
    return Finding(
        "learning_rate_too_high",
        f"The learning rate reached {run.peak_rate:.2g}, and {run.dead_share:.0%} of a layer's units are "
        "dead.",
        "Gradient steps of this size overshoot, and can switch ReLU units off permanently.",
        *advise(run.model, learning_rate=USUAL_RATE),
    )


def unscaled_observations(run: Evidence, ails: bool) -> Finding | None:
    """The first layer's weights all start at one size, so a feature counts for as much as it varies."""
    if run.scales_observations or not (varying := [each for each in run.features if each.high > each.low]):
        return None
    largest = max(run.features, key=lambda feature: feature.size)
    # One faint feature may be one that does not matter, so that needs a symptom.
    faint = (min if ails else max)(varying, key=lambda feature: feature.high - feature.low)
    is_large = largest.size > (20 if ails else 100)
    if not is_large and faint.high - faint.low > max(largest.size, 1) / 20:
        return None
    shown = dict.fromkeys([largest] if is_large else [faint, largest])
    ranges = [f"{each.name} runs from {number(each.low)} to {number(each.high)}" for each in shown]
    return Finding(
        "unscaled_observations",
        f"{', and '.join(ranges)}.",
        "A network needs inputs that vary by about 1. Large ones drown the rest, and small ones are lost.",
        *advise(run.model, "VecNormalize does that too.", normalize_observations=True),
    )


def unscaled_rewards(run: Evidence, ails: bool) -> Finding | None:
    """A new network gives values near 0.1, and reaches those of a few hundred in a run of usual length."""
    low, high = (0.05, 200) if ails else (0.01, 1_000)
    # Rare rewards make for small returns, but there is nothing wrong with their size.
    size = max(run.return_size, float(np.abs(run.rewards).max()))
    if run.scales_rewards or size == 0 or (size >= low and run.return_size <= high):
        return None
    return Finding(
        "unscaled_rewards",
        f"Discounted returns are of size {run.return_size:.3g}, and Q of size {abs(run.predicted):.3g}.",
        "The network cannot reach Q-values this large within the run."
        if size >= low
        else "Differences this small are lost in the noise of the network's updates.",
        *advise(run.model, "VecNormalize does that too.", normalize_rewards=True),
    )


def too_few_target_copies(run: Evidence, ails: bool) -> Finding | None:
    model, horizon = run.model, min(run.discount_horizon, run.episode_length)
    if not model._n_updates or run.reach >= horizon * (1 if ails else 0.5):
        return None
    # The network needs some updates to fit each target.
    wanted = model.num_timesteps * min(model.n_steps / (SETTLING * horizon), 0.01)
    settings = {"target_update_interval": round(max(wanted, 10 * model.num_timesteps / model._n_updates))}
    return Finding(
        "too_few_target_copies",
        f"After {number(run.target_copies)} update(s) of the target network, Q sees {number(run.reach)} "
        f"step(s) ahead. Rewards matter for about {number(horizon)}.",
        "Later rewards have not reached Q yet. Any gap between Q and the returns comes from that.",
        *advise(model, **settings | ({"tau": 1.0} if model.tau < 1 else {})),
    )


def gamma_too_low(run: Evidence, ails: bool) -> Finding | None:
    """A gamma of 0 is a choice, made where an action has no later effect."""
    if run.discount_horizon > min(10.1 if ails else 2, run.episode_length / 2) or not (
        run.model.gamma or ails
    ):
        return None
    return Finding(
        "gamma_too_low",
        f"A gamma of {run.model.gamma} looks {number(run.discount_horizon)} steps ahead, in episodes of "
        f"{number(run.episode_length)}.",
        "Rewards that come later than that are almost ignored.",
        *advise(run.model, gamma=0.99),
    )


def diverged(run: Evidence, ails: bool) -> Finding | None:
    """Q is far beyond the largest reward at every step, and beyond any return of training."""
    model = run.model
    steps = run.discount_horizon if model.gamma < 1 else run.episode_length
    bound = max(np.abs(run.rewards).max() * steps, np.abs(run.curve.means).max(initial=0))
    if abs(run.largest_q) <= max(3 * bound, 1):
        return None
    settings: dict[str, float] = {
        name: True for name in ("double", "layer_norm") if not vars(model).get(name)
    }
    if model.gamma == 1:
        settings["gamma"] = 0.99
    if model.target_update_interval < 100 and model.tau > 0.1:
        settings["target_update_interval"] = 250
    elif "double" not in vars(model) or not settings:
        settings["learning_rate"] = float(f"{run.peak_rate / 4:.1g}")
    return Finding(
        "diverged",
        f"Q reaches {run.largest_q:.3g}, where rewards like those seen add up to {number(bound)} at most.",
        "The Q-values have diverged: bootstrapping amplifies their errors faster than rewards correct them.",
        *advise(model, **settings),
    )


def dead_units(run: Evidence, ails: bool) -> Finding | None:
    """Networks that play well often use only a third of a layer."""
    if run.dead_share < (0.9 if ails else 0.98):
        return None
    settings: dict[str, float] = {} if vars(run.model).get("layer_norm") else {"layer_norm": True}
    return Finding(
        "dead_units",
        f"{run.dead_share:.0%} of the ReLU units of one layer were off in every state that was played.",
        "A dead unit gets no gradient, so little of the network is left to learn with.",
        *advise(run.model, learning_rate=float(f"{run.peak_rate / 4:.1g}"), **settings),
    )


def overestimation(run: Evidence, ails: bool) -> Finding | None:
    """Q starts near 0, so above a negative return it may just be on its way down."""
    is_large = run.predicted - run.realized > run.return_size * (0.1 if ails else 0.25)
    has_settled = run.reach >= SETTLING * run.discount_horizon and not run.idle_share
    is_held_up = run.least_gap > 0 and (run.predicted > 0.1 * run.return_size or has_settled)
    if vars(run.model).get("double") or not (is_large and is_held_up):
        return None
    if any(rule(run, True) for rule in (too_few_updates, unscaled_rewards, diverged)):  # Double cures none
        return None
    return Finding(
        "overestimation",
        f"Q predicts {number(run.predicted)}, and the policy then earns {number(run.realized)}.",
        "DQN's target takes the maximum of several noisy Q-values, which overestimates on average.",
        *advise(run.model, "If a gap remains, train for longer.", double=True),
    )


#: Each can bring about those after it.
CAUSES = (
    plays_forbidden_actions,
    no_reward,
    too_few_updates,
    learning_rate_too_high,
    unscaled_observations,
    unscaled_rewards,
    too_few_target_copies,
    gamma_too_low,
    diverged,
    overestimation,
    dead_units,
    explored_forbidden_actions,
)
