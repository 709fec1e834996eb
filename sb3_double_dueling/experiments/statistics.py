"""Intervals over seeds that keep their error rate with few runs and scores that are far from normal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

#: With fewer, an arm that collapses in one run of ten looks flawless in over 5% of studies.
MIN_SEEDS_FOR_MARGIN = 30
_SHUFFLES, _RESAMPLES = 9999, 2000

#: Pairs of samples whose differences are averaged. A sample has a value for each seed, or NaN.
Pairs = Sequence[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Effect:
    """A difference between means over seeds.

    :param estimate: The difference, in the units of the samples.
    :param low: The interval's lower end; NaN with one seed.
    :param high: The interval's upper end.
    :param seeds: The fewest runs that any of the arms has.
    :param alpha: One minus the interval's confidence level.
    :param testable: False if the interval supports no claim, as with too few runs.
    :param paired: Whether the interval rests on each seed's own difference.
    :param margin: The largest difference that does not matter.
    """

    estimate: float
    low: float
    high: float
    seeds: int
    alpha: float
    testable: bool = False
    paired: bool = False
    margin: float = 0.0

    @property
    def sign(self) -> int:
        """+1 or -1 if the interval shows the direction, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0) if self.testable else 0

    @property
    def negligible(self) -> bool:
        """Whether the difference is shown to be within the margin."""
        is_within = -self.margin <= self.low and self.high <= self.margin
        return self.testable and is_within and self.seeds >= MIN_SEEDS_FOR_MARGIN

    @property
    def decided(self) -> bool:
        return self.sign != 0 or self.negligible


def mean_interval(values: ArrayLike) -> tuple[float, float, float]:
    """The mean of the finite values, and the ends of its 95% t-interval."""
    values = finite(values)
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan, np.nan
    half = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean()), float(values.mean() - half), float(values.mean() + half)


def finite(values: ArrayLike) -> np.ndarray:
    values = np.asarray(values, float)
    return values[np.isfinite(values)]


def interquartile_mean(values: ArrayLike) -> float:
    """The mean without the lowest and highest quarter (Agarwal et al. 2021)."""
    return float(_trimmed_mean(values)) if len(values := finite(values)) else np.nan


def _trimmed_mean(values: np.ndarray) -> np.ndarray:
    # Not scipy.stats.trim_mean, whose import would slow the start of every study and worker.
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def iqm_interval(values: ArrayLike) -> tuple[float, float, float]:
    """The interquartile mean, and the ends of its 95% bootstrap interval."""
    if len(values := finite(values)) < 2:
        return interquartile_mean(values), np.nan, np.nan
    draws = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
    low, high = np.quantile(_trimmed_mean(draws), [0.025, 0.975])
    return interquartile_mean(values), float(low), float(high)


def improvement(pairs: Pairs) -> tuple[float, float, float]:
    """The chance that a run of a pair's first sample beats one of its second, ties counting half (ibid.).

    It is averaged over the pairs, and comes with the ends of its 95% bootstrap interval.
    """
    chances, draws, has_spread = [], [], True
    for index, (one, other) in enumerate((finite(one), finite(other)) for one, other in pairs):
        wins = (np.sign(np.subtract.outer(one, other)) + 1) / 2
        chances.append(wins.mean())
        resampled = _resamples(len(one), 2 * index) @ wins * _resamples(len(other), 2 * index + 1)
        draws.append(resampled.sum(axis=1))
        has_spread &= min(wins.shape) > 1
    low, high = np.quantile(np.mean(draws, axis=0), [0.025, 0.975]) if has_spread else (np.nan, np.nan)
    return float(np.mean(chances)), float(low), float(high)


@lru_cache(maxsize=8)
def _resamples(size: int, seed: int) -> np.ndarray:
    """The weight of each value in each bootstrap sample."""
    return np.random.default_rng(seed).multinomial(size, np.full(size, 1 / size), _RESAMPLES) / size


def can_show(sizes: Sequence[tuple[int, int]], alpha: float) -> bool:
    """Whether a perfect split of pairs of samples of these sizes is rarer than ``alpha`` by luck."""
    return 2 / math.prod(math.comb(one + other, one) for one, other in sizes) <= alpha


def reach(alpha: float, freedom: float, skewness: float, size: int) -> float:
    """How many standard errors a t-interval extends each way, if it allows for skewed values.

    The allowance is the first term of the t statistic's Cornish-Fisher expansion, for a mean of ``size``.
    """
    allowance = skewness * (2 * special.ndtri(alpha / 2) ** 2 + 1) / (6 * math.sqrt(size))
    return float(allowance - special.stdtrit(freedom, alpha / 2))


def difference(pairs: Pairs, alpha: float, is_interaction: bool = False, skewness: float = 0.0) -> Effect:
    """The mean of the pairs' differences. Its interval covers a t-interval and a permutation test's.

    The first is too narrow when a few runs of a skewed or two-peaked score happen to agree. The second is
    exact for any shape, but only if the arms differ by no more than a shift.

    :param is_interaction: Whether to take the second of two differences from the first instead.
    :param skewness: How skewed, either way, the difference of two runs may be. It widens the t-interval.
    """
    cells = [finite(cell) for pair in pairs for cell in pair]
    sizes = np.array([len(cell) for cell in cells])
    signs = np.array([1, -1, -1, 1]) if is_interaction else np.tile([1, -1], len(pairs)) / len(pairs)
    estimate = float(signs @ [cell.mean() for cell in cells]) if (seeds := int(sizes.min())) else np.nan
    if seeds < 2:
        return Effect(estimate, np.nan, np.nan, seeds, alpha)

    # Pairing takes every seed of every arm, and enough of them that flipping signs can show an effect.
    paired = all(len(cell) == seeds for pair in pairs for cell in pair) and 0.5 ** (seeds - 1) < alpha / 4
    if paired:
        each = signs @ np.array(cells)
        error, freedom = each.std(ddof=1) / np.sqrt(seeds), seeds - 1
        shifts = _subsets(seeds) @ each
    else:
        variances = signs**2 * [cell.var(ddof=1) for cell in cells] / sizes
        error = np.sqrt(variances.sum())
        freedom = 1 / ((variances / error**2) ** 2 / (sizes - 1)).sum() if error else 1
        if is_interaction:  # without their mean difference, the pairs are exchangeable unless they interact
            own = np.array([1, -1, 1, -1]) @ [cell.mean() for cell in cells] / 2
            cells = [cells[0] - own, cells[1], cells[3], cells[2] - own]
        shifts = _shuffles(tuple(map(len, cells))) @ np.concatenate(cells) * (2 if is_interaction else 1)

    half = reach(alpha, freedom, skewness, seeds * len(pairs)) * error
    half += 1e-12 * np.abs(np.concatenate(cells)).max()  # or rounding errors in constant scores would count
    low, high = estimate - half, estimate + half
    if testable := can_show(sizes.reshape(-1, 2).tolist(), alpha):
        ties = _SHUFFLES - len(shifts)
        rank = max(int(alpha / 2 * (_SHUFFLES + 1)) - ties, 1)
        shifts = np.sort(shifts)
        low, high = min(low, shifts[rank - 1]), max(high, shifts[-rank])
    return Effect(estimate, float(low), float(high), seeds, alpha, testable, paired)


@lru_cache(maxsize=8)
def _shuffles(sizes: tuple[int, ...]) -> np.ndarray:
    """Invert the test that shuffles the labels within each pair of samples.

    A row of the matrix, times the values, is the shift at which that shuffle's statistic ties with the
    observed one, so the interval's ends are order statistics of the products. A shuffle that changes
    no label ties at any shift, and has no row.
    """
    rng = np.random.default_rng(0)
    weights = [
        np.repeat([1 / on, -1 / off], [on, off]) for on, off in zip(sizes[::2], sizes[1::2], strict=True)
    ]
    change = np.hstack([w - rng.permuted(np.tile(w, (_SHUFFLES, 1)), axis=1) for w in weights])
    moved = change @ (np.concatenate(weights) > 0)
    return change[moved > 0] / moved[moved > 0, None]


@lru_cache(maxsize=8)
def _subsets(size: int) -> np.ndarray:
    """Likewise for the test that flips the signs of differences: a row averages those that it flips."""
    flips = np.random.default_rng(0).random((_SHUFFLES, size)) < 0.5
    flips = flips[flips.any(axis=1)]
    return flips / flips.sum(axis=1, keepdims=True)
