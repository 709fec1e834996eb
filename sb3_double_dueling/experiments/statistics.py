"""Intervals over seeds that keep their error rate with few runs and scores that are far from normal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

# A bound on the chance that a report on variants that do not differ claims any effect.
FALSE_CLAIM_RATE = 0.05
# Less than that is spent, since Welch's interval and the test of the interaction are approximate.
_ALPHA = 0.035
MAX_SEEDS_NEEDED = 1000
_SHUFFLES = 9999
_POWER = 0.8

Samples = Mapping[str, np.ndarray]
# Pairs of variants, (with, without), whose differences are averaged.
_PAIRS = {
    "Double": [("double", "dqn"), ("both", "dueling")],
    "Dueling": [("dueling", "dqn"), ("both", "double")],
}


@dataclass(frozen=True)
class Effect:
    """A difference between variants.

    :param estimate: The difference, in the units of the samples.
    :param low: The interval's lower end; NaN with one seed.
    :param high: The interval's upper end.
    :param standard_error: Of the estimate.
    :param seeds: The fewest runs that any of the variants has.
    :param testable: False if there are so few runs that luck could explain any outcome. The interval
        then assumes normal scores, and supports no claim.
    :param alpha: One minus the interval's confidence level.
    """

    estimate: float
    low: float
    high: float
    standard_error: float
    seeds: int
    testable: bool
    alpha: float

    @property
    def sign(self) -> int:
        """+1 or -1 if the interval shows the direction, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0) if self.testable else 0

    def seeds_needed(self) -> int | None:
        """About how many seeds would show an effect of the estimated size 4 times in 5; None if too many."""
        seeds = np.arange(max(self.seeds + 1, 3), MAX_SEEDS_NEEDED + 1)
        margin = stats.t.ppf(1 - self.alpha / 2, 2 * seeds - 2) + stats.t.ppf(_POWER, 2 * seeds - 2)
        enough = margin * self.standard_error * np.sqrt(self.seeds / seeds) < abs(self.estimate)
        # Even a perfect split of the runs has to be rarer than alpha.
        enough &= 2 * stats.hypergeom.pmf(seeds, 2 * seeds, seeds, seeds) < self.alpha
        return int(seeds[enough][0]) if enough.any() else None


def mean_interval(values: ArrayLike) -> tuple[float, float, float]:
    """The mean of the finite values, and the ends of its 95% t-interval."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan, np.nan
    half = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean()), float(values.mean() - half), float(values.mean() + half)


def interquartile_mean(values: ArrayLike) -> float:
    """The mean without the lowest and highest quarter (Agarwal et al. 2021)."""
    values = np.asarray(values, float)
    return float(stats.trim_mean(values[~np.isnan(values)], 0.25)) if np.isfinite(values).any() else np.nan


def compare(families: Sequence[tuple[Samples, bool]]) -> list[dict[str, Effect]]:
    """Every effect that a report states, at levels that together keep ``FALSE_CLAIM_RATE`` (Bonferroni).

    :param families: For each measure and setting: one value a run for each variant, and whether to
        estimate the interaction too.
    :return: For each family, the effects that its variants allow, by name.
    """
    contrasts = [_contrasts(samples, interaction) for samples, interaction in families]
    alpha = _ALPHA / max(sum(map(len, contrasts)), 1)
    return [{name: _effect(*contrast, alpha) for name, contrast in found.items()} for found in contrasts]


def _contrasts(samples: Samples, interaction: bool) -> dict[str, tuple[list, float]]:
    """Each effect as pairs of samples and a weight: the effect is the weighted sum of their differences."""
    samples = {name: values[np.isfinite(values)] for name, values in samples.items()}
    samples = {name: values for name, values in samples.items() if len(values)}
    contrasts = {}
    for name, variants in _PAIRS.items():
        if pairs := [(samples[on], samples[off]) for on, off in variants if on in samples and off in samples]:
            contrasts[name] = pairs, 1 / len(pairs)
    if not contrasts and len(samples) == 2:
        off, on = ("dqn", "both") if "dqn" in samples else ("double", "dueling")
        name = "Double with Dueling" if on == "both" else "Dueling in place of Double"
        contrasts[name] = [(samples[on], samples[off])], 1.0
    if interaction and len(samples) == 4:
        # Without Double's own effect, runs with and without it are exchangeable unless the two interact.
        (double, dqn), (both, dueling) = contrasts["Double"][0]
        own = (double.mean() - dqn.mean() + both.mean() - dueling.mean()) / 2
        contrasts["Interaction"] = [(both - own, dueling), (dqn, double - own)], 1.0
    return contrasts


def _effect(pairs: list[tuple[np.ndarray, np.ndarray]], weight: float, alpha: float) -> Effect:
    """The wider of two intervals, since each fails where the other holds.

    Welch's is too narrow when a few runs of a skewed or two-peaked score happen to agree. The
    permutation interval is exact for any shape, but only if the variants' spreads are equal.
    """
    cells = [cell for pair in pairs for cell in pair]
    sizes = np.array([len(cell) for cell in cells])
    estimate = weight * sum(on.mean() - off.mean() for on, off in pairs)
    if sizes.min() < 2:
        return Effect(float(estimate), np.nan, np.nan, np.nan, 1, False, alpha)

    variances = weight**2 * np.array([cell.var(ddof=1) for cell in cells]) / sizes
    error = np.sqrt(variances.sum())
    freedom = 1 / ((variances / error**2) ** 2 / (sizes - 1)).sum() if error else 1
    values = np.concatenate(cells)
    # The second term keeps rounding errors in constant scores from counting as an effect.
    half = stats.t.ppf(1 - alpha / 2, freedom) * error + 1e-12 * np.abs(values).max()
    low, high = estimate - half, estimate + half

    shuffles, ties = _shuffles(tuple(sizes))
    rank = int(alpha / 2 * (_SHUFFLES + 1)) - ties
    if rank > 0:
        shifts = np.sort(shuffles @ values) * weight * len(pairs)
        low, high = min(low, shifts[rank - 1]), max(high, shifts[-rank])
    return Effect(float(estimate), float(low), float(high), float(error), int(sizes.min()), rank > 0, alpha)


@lru_cache(maxsize=8)
def _shuffles(sizes: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """Invert the test that shuffles the labels within each pair of samples.

    A row of the matrix, times the values, is the shift at which that shuffle's statistic ties with the
    observed one, so the interval's ends are order statistics of the products. The count is of the
    shuffles that change no label, and so tie at any shift.
    """
    rng = np.random.default_rng(0)
    weights = [
        np.repeat([1 / on, -1 / off], [on, off]) for on, off in zip(sizes[::2], sizes[1::2], strict=True)
    ]
    change = np.hstack([w - rng.permuted(np.tile(w, (_SHUFFLES, 1)), axis=1) for w in weights])
    moved = change @ (np.concatenate(weights) > 0)
    return change[moved > 0] / moved[moved > 0, None], int((moved == 0).sum())
