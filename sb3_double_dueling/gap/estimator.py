"""From recorded streams to a gap and its interval."""

import math

import numpy as np
from scipy.special import stdtrit

from sb3_double_dueling.gap.result import GapResult
from sb3_double_dueling.gap.streams import Stream

# Relative error allowed for float32 networks and rewards, so that rounding alone never gives a verdict.
_ROUNDING = 1e-5


def pooled_interval(values: np.ndarray, streams: np.ndarray) -> tuple[float, float]:
    """
    A 95% interval for the mean of values that are independent only between streams.

    :param values: One number per state
    :param streams: The stream of each, counted from 0
    """
    counts = np.bincount(streams)
    n, mean = len(counts), values.mean()
    # Each stream's pull on the pooled mean: with equal counts, its own mean minus the pooled one.
    pulls = np.bincount(streams, weights=values - mean) / counts.mean()
    pulls -= pulls.mean()  # what rounding left would pass for a huge skew where all streams are alike
    spread, quantile = pulls.std(ddof=1), stdtrit(n - 1, 0.975)
    # Student's interval misses on the side of the long tail. That side gets the Cornish-Fisher skew term.
    skew = np.mean((pulls / spread) ** 3) if spread else 0.0
    extra = skew * (2 * quantile**2 + 1) / (6 * math.sqrt(n))
    error = spread / math.sqrt(n)
    return float(mean - (quantile - min(extra, 0)) * error), float(mean + (quantile + max(extra, 0)) * error)


def _return_range(streams: list[Stream], gamma: float) -> tuple[float, float]:
    """The lowest and the highest return that rewards like those seen could add up to."""
    lowest = min(0.0, *(min(stream.rewards) for stream in streams))
    highest = max(0.0, *(max(stream.rewards) for stream in streams))
    steps = 1 / (1 - gamma) if gamma < 1 else math.inf
    return (lowest * steps if lowest else 0.0), (highest * steps if highest else 0.0)


def _returns(stream: Stream, gamma: float, lowest: float, highest: float) -> np.ndarray:
    """For each step, its discounted return and the most by which the unplayed tail could change that."""
    found: list[float] = []
    value = doubt = 0.0
    last = len(stream.rewards) - 1
    for step in range(last, -1, -1):
        if step in stream.terminations:
            value, doubt = stream.rewards[step], 0.0
        elif step == last or step in stream.truncations:
            # Play stopped here. Q stands in for the rest, but a diverged Q must not pass for a return.
            guess = stream.last.best if step == last else stream.truncations[step][1]
            value = min(highest, max(lowest, guess)) if gamma < 1 else 0.0
            doubt = max(highest - value, value - lowest, abs(guess - value))
        else:
            value, doubt = stream.rewards[step] + gamma * value, gamma * doubt
        found += value, doubt
    return np.reshape(found, (-1, 2))[::-1]


@np.errstate(invalid="ignore")  # a diverged net gives NaN, and a note says so
def estimate(streams: list[Stream], gamma: float, reward_scale: float, notes: list[str]) -> GapResult:
    """
    Compare predictions with returns over the scored states.

    :param streams: Played streams
    :param gamma: The model's discount
    :param reward_scale: Passed on to the result
    :param notes: What the caller knows to limit the reading
    """
    notes = list(notes)
    window = math.inf
    limit = min((length for stream in streams for length, _ in stream.truncations.values()), default=None)
    if limit is not None:
        # The same window in every episode: trimming only the truncated ones would select by outcome.
        window = max(limit - streams[0].horizon, limit // 10, 1)
        notes.append(
            f"The env truncated an episode after {limit} steps by a limit that was not lifted, "
            f"so only the first {window} states of each episode count."
        )

    return_range = _return_range(streams, gamma)
    tables = []
    for index, stream in enumerate(streams):
        steps, ages, firsts, rows, masks = zip(*stream.scored, strict=True)
        q_values, allowed = np.array(rows), True if masks[0] is None else np.array(masks)
        best = q_values.max(1, where=allowed, initial=-np.inf).astype(float)
        spread = best - q_values.min(1, where=allowed, initial=np.inf)
        outcomes = _returns(stream, gamma, *return_range).take(steps, 0).T
        tables.append([np.full(len(steps), index), best, *outcomes, q_values.mean(1), spread, firsts, ages])
    table = np.hstack(tables)
    owners, predictions, returns, doubts, values, spreads, starts, _ = table[:, table[-1] < window]
    gaps, starts = predictions - returns, starts.astype(bool)

    def interval(states: np.ndarray | slice) -> tuple[float, float]:
        low, high = pooled_interval(gaps[states], owners[states].astype(int))
        slack = float(doubts[states].mean() + _ROUNDING * np.abs(returns[states]).mean())
        return low - slack, high + slack

    distinct = len({(stream.checksum, tuple(stream.rewards)) for stream in streams})
    return GapResult(
        predicted=float(predictions.mean()),
        realized=float(returns.mean()),
        interval=interval(slice(None)),
        start_gap=float(gaps[starts].mean()),
        start_interval=interval(starts),
        score=float(np.mean([score for stream in streams for score in stream.scores.values()])),
        value=float(values.mean()),
        advantage_spread=float(spreads.mean()),
        tail_bound=float(doubts.mean()),
        reward_scale=reward_scale,
        n_streams=len(streams),
        distinct_streams=distinct,
        steps=sum(len(stream.rewards) for stream in streams),
        notes=(*notes, *_caveats(streams, gaps, distinct)),
        predictions=predictions,
        returns=returns,
    )


def _caveats(streams: list[Stream], gaps: np.ndarray, distinct: int) -> list[str]:
    caveats = {
        "Some Q-values or rewards are not finite.": not np.isfinite(gaps).all(),
        "All evaluation envs (streams) played identically, so the interval shows no sampling error.": distinct
        == 1,
        "The steps ran out before every return was known; the tail bound covers the rest.": not all(
            stream.returns_known for stream in streams
        ),
        "max_steps ran out before every game ended; those count with their score so far.": not all(
            stream.scores_known for stream in streams
        ),
    }
    return [text for text, applies in caveats.items() if applies]
