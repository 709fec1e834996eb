from functools import cache
from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from benchmarks import verdicts
from sb3_double_dueling.experiments.design import VARIANTS, Cell, Design, looks_up_to
from sb3_double_dueling.experiments.statistics import (
    difference,
    improvement,
    interquartile_mean,
    iqm_interval,
    mean_interval,
    reach,
)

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
    """At one look, at all the seeds."""
    samples = dict(zip(variants, np.asarray(scores, float), strict=True))
    design = Design([*map(Cell, variants)], is_ablation=True).with_looks([len(scores[0])])
    return {each.name: design.answer(each, samples) for each in design.questions if each.measure == "score"}


@cache
def one_look(seeds, variants, settings):
    cells = [Cell(name, {"x": str(x)} if settings > 1 else {}) for x in range(settings) for name in variants]
    return Design(cells, is_ablation=True).with_looks([seeds])


def claims_any(rng, draw, seeds, variants=tuple(VARIANTS), settings=1):
    """As in a report: the score with its interaction, and the gap, at each setting."""
    design = one_look(seeds, variants, settings)
    arms = [cell.arm for cell in design.cells]
    samples = {
        key: dict(zip(arms, draw(rng, (len(arms), seeds)), strict=True)) for key in ("score", "mean_gap")
    }
    return any(design.answer(each, samples[each.measure]).sign for each in design.questions)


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
    for seeds in (7, 40):
        scores = np.full((4, seeds), score, float)
        assert [effect.sign for effect in effects(scores).values()] == [0, 0, 0]
        scores[0, 3:] = scores[2, 5:] = np.nan
        assert [effect.sign for effect in effects(scores).values()] == [0, 0, 0]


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
    effect = difference([(on, off)], 0.035)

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
    assert effects([[9, 10, 12], [490, 500, 495]] * 2)["Double"].sign == 1


def test_three_seeds_of_two_variants_prove_nothing():
    effect = effects([[9, 9, 9], [500, 500, 500]], ("dqn", "double"))["Double"]
    assert (effect.estimate, effect.sign) == (491, 0)
    assert effects([[9] * 4, [500] * 4], ("dqn", "double"))["Double"].sign == 1


def test_the_paired_interval_is_the_wider_of_the_paired_t_tests_and_the_sign_flips():
    rng, flips = np.random.default_rng(0), np.array([*product([1, -1], repeat=10)])
    off = 100 * rng.normal(size=10)
    on = off + rng.choice([0.0, 1.0], 10) + 0.01 * rng.normal(size=10)
    effect = difference([(on, off)], 0.01)

    def p_value(shift):
        return 2 * np.mean(flips @ (on - off - shift) >= (on - off - shift).sum() - 1e-9)

    flips_low = next(shift for shift in np.arange(-1, 1, 0.005) if p_value(shift) > 0.01)
    paired = stats.ttest_rel(on, off).confidence_interval(0.99)
    assert effect.paired and effect.low == pytest.approx(min(flips_low, paired.low), abs=0.02)
    assert paired.high <= effect.high < paired.high + 0.1
    on[0] = np.nan
    assert not difference([(on, off)], 0.01).paired and difference([(on, off)], 0.01).low < -50


def test_all_looks_of_all_calls_spend_at_most_five_percent():
    design = Design([*map(Cell, VARIANTS)], is_ablation=True).with_looks([2]).with_looks(looks_up_to(40))
    assert design.looks == {5: 1 / 4, 10: 1 / 8, 20: 1 / 16, 40: 9 / 16}
    assert design.with_looks(looks_up_to(40)) == design.with_looks([20]) == design
    for seeds in range(41, 61):
        design = design.with_looks([seeds])
    spent = [
        design.answer(question, dict.fromkeys(VARIANTS, np.zeros(seeds))).alpha
        for seeds, question in product(design.looks, design.questions)
    ]
    assert len(spent) == 24 * 5 and 0.0499 < sum(spent) <= 0.05


def test_a_look_that_could_decide_nothing_gives_its_share_to_the_last():
    design = Design([*map(Cell, "abc")]).with_looks(looks_up_to(40))
    assert design.looks == {10: 1 / 8, 20: 1 / 16, 40: 13 / 16}
    assert design.with_looks(looks_up_to(40)) == design


def test_a_grid_asks_about_each_keys_values_over_the_other_key():
    cells = [Cell("", {"x": x, "y": y}) for x, y in product("12", "ab")]
    assert [(each.name, each.pairs) for each in Design(cells).questions] == [
        ("x=1 vs x=2", [("x=1, y=a", "x=2, y=a"), ("x=1, y=b", "x=2, y=b")]),
        ("y=a vs y=b", [("x=1, y=a", "x=1, y=b"), ("x=2, y=a", "x=2, y=b")]),
    ]


@pytest.mark.parametrize("scores", ["normal", "skewed", "two peaks", "spreads 1:10", "skewed, 1:3"])
def test_looking_again_and_again_keeps_the_error_rate_and_finds_one_standard_deviation(scores):
    # `python -m benchmarks.verdicts` has the studies to tell 5% from 6%. These bounds leave room for chance.
    assert verdicts.false_claims("2 arms", verdicts.SCORES[scores], 800) <= 0.06
    assert verdicts.power("2 arms", verdicts.SCORES[scores], 100) >= 0.92


@pytest.mark.parametrize("name", ["2 arms", "2x2"])
def test_the_simulation_skips_no_study_that_makes_a_claim(name):
    scores, gaps = (verdicts.drawn(name, verdicts.SCORES["skewed, 1:3"], 60, seed) for seed in (0, 1))
    scores[:, 1] += 0.3
    claims = np.array([verdicts.claims(name, *each) for each in zip(scores, gaps, strict=True)])
    suspects = verdicts.might_claim(name, scores, gaps)
    assert claims.sum() >= 5 and suspects[claims].all() and not suspects.all()


def test_the_allowance_for_skew_gives_an_exponentials_long_tail_its_stated_rate():
    values = np.random.default_rng(0).exponential(size=(40_000, 20))
    t = (1 - values.mean(axis=1)) / stats.sem(values, axis=1)
    assert reach(0.05, 19, 0, 20) == pytest.approx(stats.t.ppf(0.975, 19))
    assert np.mean(t > reach(0.05, 19, 0, 20)) > 0.07
    assert np.mean(t > reach(0.05, 19, 2, 20)) == pytest.approx(0.025, abs=0.015)


def test_a_plainly_large_difference_is_decided_at_five_seeds():
    scores = np.random.default_rng(0).normal([[9881], [-7330]], 2000, (50, 2, 60))
    assert {(effect.sign, effect.seeds) for effect in verdicts.first_effects("2 arms", scores)} == {(1, 5)}


def test_the_budget_grows_with_the_questions_but_not_once_a_study_has_begun():
    designs = [Design([*map(Cell, "abcdefghij"[:arms])]) for arms in (1, 2, 3, 4, 10)]
    assert [design.budget() for design in designs] == [40, 60, 70, 80, 100]
    assert Design([*map(Cell, VARIANTS)], is_ablation=True).budget() == 40
    assert designs[3].with_looks(looks_up_to(60)).budget() == 60
    assert designs[1].with_looks([5]).budget() == 80  # the later looks have an eighth of the error rate


def test_the_probability_of_improvement_is_mann_whitneys_and_the_iqm_a_trimmed_mean():
    def chance(one, other, axis=0):
        return stats.mannwhitneyu(one, other, axis=axis, method="asymptotic").statistic / 144

    def iqm(values, axis=0):
        return stats.trim_mean(values, 0.25, axis)

    def with_interval(statistic, *samples):
        found = stats.bootstrap(samples, statistic, n_resamples=2000, method="percentile", rng=0)
        return pytest.approx((statistic(*samples), *found.confidence_interval), abs=0.03)

    one, other = np.random.default_rng(0).integers(5, size=(2, 12)) / 4
    assert improvement([(one, np.append(other, np.nan))]) == with_interval(chance, one, other)
    assert iqm_interval([*one, np.inf]) == with_interval(iqm, one)
    assert improvement([(one, other), (one + 9, other)])[0] == pytest.approx((chance(one, other) + 1) / 2)
    assert np.isnan([improvement([(one[:1], other)])[1], iqm_interval([1])[1]]).all()


def test_one_seed_gives_an_estimate_and_no_claim():
    effect = effects([[1], [3]], ("dqn", "both"))["Double with Dueling"]
    assert (effect.estimate, effect.sign) == (2, 0) and np.isnan(effect.low)


def test_summaries_skip_missing_scores():
    assert mean_interval([1, 2, np.nan, 3]) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert interquartile_mean([-100, 1, 2, np.nan, 100]) == 1.5
