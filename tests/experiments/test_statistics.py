from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from sb3_double_dueling.experiments.folder import VARIANTS
from sb3_double_dueling.experiments.statistics import compare, interquartile_mean, mean_interval

# Each gives (variants, seeds) scores whose mean is the same for every variant.
NO_EFFECT = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(sigma=1.5, size=shape),
    "two peaks": lambda rng, shape: 500 * rng.integers(2, size=shape) + rng.normal(size=shape),
    "at a ceiling": lambda rng, shape: np.where(rng.random(shape) < 0.6, 500, rng.uniform(9, 500, shape)),
    "unequal spreads": lambda rng, shape: rng.normal(size=shape) * np.array([[1], [10], [1], [10]]),
    "lucky seeds": lambda rng, shape: rng.normal(size=shape) + 2 * rng.normal(size=shape[1]),
}


def effects(scores, variants=tuple(VARIANTS)):
    return compare([(dict(zip(variants, np.asarray(scores, float), strict=True)), True)])[0]


def claims_any(rng, draw, seeds, variants=tuple(VARIANTS), settings=1):
    """As in a report: the score with its interaction, and the gap, at each setting."""
    families = [
        (dict(zip(variants, draw(rng, (4, seeds)), strict=False)), interaction)
        for interaction in (True, False) * settings
    ]
    return any(effect.sign for found in compare(families) for effect in found.values())


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("shape", NO_EFFECT)
def test_at_most_one_report_in_twenty_claims_an_effect_that_is_not_there(shape, seeds):
    rng, reports = np.random.default_rng(seeds), 300
    assert sum(claims_any(rng, NO_EFFECT[shape], seeds) for _ in range(reports)) <= 0.05 * reports


def test_the_values_of_a_sweep_share_the_error_rate():
    rng = np.random.default_rng(0)
    claims = [claims_any(rng, NO_EFFECT["normal"], 10, ("dqn", "double"), settings=4) for _ in range(300)]
    assert np.mean(claims) <= 0.05


@pytest.mark.parametrize("score", [0, 0.1, 500, -1e9 / 3])
def test_constant_scores_show_no_effect(score):
    samples = {name: np.full(seeds, score, float) for name, seeds in zip(VARIANTS, (3, 7, 5, 6), strict=True)}
    assert [effect.sign for effect in compare([(samples, True)])[0].values()] == [0, 0, 0]


def test_effects_worked_out_on_paper():
    found = effects(np.array([[0], [10], [-40], [-24]]) + np.linspace(-0.1, 0.1, 5))
    assert {name: (round(e.estimate, 9), e.sign) for name, e in found.items()} == {
        "Double": (13, 1),
        "Dueling": (-37, -1),
        "Interaction": (6, 1),
    }


def test_large_effects_that_merely_add_up_are_found_and_show_no_interaction():
    rng = np.random.default_rng(0)
    signs = [
        [e.sign for e in effects(rng.normal([[0], [6], [-6], [0]], 1, (4, 5))).values()] for _ in range(200)
    ]
    double, dueling, interaction = np.array(signs).T
    assert (double == 1).all() and (dueling == -1).all() and np.mean(interaction != 0) <= 0.05


def test_the_interval_is_the_wider_of_welchs_and_the_permutation_tests():
    off, on = np.array([1.0, 2, 3, 4, 30]), np.array([8.0, 9, 11, 40, 41])
    effect = effects([off, on], ("dqn", "double"))["Double"]

    def p_value(shift):
        values = np.concatenate([on - shift, off])
        return 2 * np.mean(
            [values[list(c)].sum() >= values[:5].sum() - 1e-9 for c in combinations(range(10), 5)]
        )

    permutation_low = next(shift for shift in np.arange(-40, 20, 0.25) if p_value(shift) > effect.alpha)
    welch = stats.ttest_ind(on, off, equal_var=False).confidence_interval(1 - effect.alpha)
    assert effect.low == pytest.approx(min(permutation_low, welch.low), abs=1)
    assert effect.high >= welch.high


def test_three_seeds_of_the_whole_square_can_show_a_large_effect():
    samples = dict(zip(VARIANTS, np.array([[9.0, 10, 12], [490, 500, 495]] * 2), strict=True))
    assert compare([(samples, True), (samples, False)])[0]["Double"].sign == 1


def test_three_seeds_of_two_variants_prove_nothing():
    effect = effects([[9, 9, 9], [500, 500, 500]], ("dqn", "double"))["Double"]
    assert (effect.estimate, effect.sign, effect.seeds_needed()) == (491, 0, 4)


def test_the_seeds_needed_give_about_the_stated_power():
    rng = np.random.default_rng(0)
    noise = stats.zscore(rng.normal(size=5), ddof=1)
    seeds = effects([noise, noise + 0.8], ("dqn", "double"))["Double"].seeds_needed()
    trials = [effects(rng.normal([[0], [0.8]], 1, (2, seeds)), ("dqn", "double")) for _ in range(300)]
    assert np.mean([trial["Double"].sign for trial in trials]) == pytest.approx(0.8, abs=0.08)


def test_one_seed_gives_an_estimate_and_no_claim():
    effect = effects([[1], [3]], ("dqn", "both"))["Double with Dueling"]
    assert (effect.estimate, effect.sign) == (2, 0) and np.isnan(effect.low)


def test_summaries_skip_missing_scores():
    assert mean_interval([1, 2, np.nan, 3]) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert interquartile_mean([-100, 1, 2, np.nan, 100]) == 1.5
