"""What one measurement found."""

import math
from dataclasses import dataclass, field

import numpy as np

from sb3_double_dueling.common.formats import number

#: How many streams a measurement plays by default. With an env for each, they share every network pass.
N_STREAMS = 10
#: The logger's name, after ``gap/``, for each number of a result.
TAGS = {"gap": "mean", "relative_gap": "relative", "start_gap": "start"} | {
    name: name
    for name in ("predicted", "realized", "score", "tail_bound", "reward_scale", "distinct_streams", "steps")
}


@dataclass(frozen=True, eq=False)
class GapResult:
    """
    A measured prediction gap. All but ``score`` is in the units that Q is trained in.

    :param predicted: Mean of max_a Q(s, a) over the scored states
    :param realized: Mean of the discounted returns that followed them
    :param interval: 95% confidence interval of ``gap``, widened by ``tail_bound``
    :param start_gap: The gap over the first state of each episode only
    :param start_interval: 95% confidence interval of ``start_gap``
    :param score: Mean undiscounted episode reward, before any wrapper, at the env's own time limit
    :param value: Mean over states and actions of Q, which is V in a dueling net
    :param advantage_spread: Mean difference between the best and the worst legal action
    :param tail_bound: The most that rewards past the end of play could move ``gap``
    :param reward_scale: The factor that ``VecNormalize`` puts on rewards, else 1
    :param n_streams: The number of independent evaluation envs (streams)
    :param distinct_streams: How many of them differ from each other
    :param steps: Env steps spent
    :param notes: Caveats about this measurement
    :param predictions: max_a Q(s, a) of each scored state
    :param returns: The discounted return of each scored state
    """

    predicted: float
    realized: float
    interval: tuple[float, float]
    start_gap: float
    start_interval: tuple[float, float]
    score: float
    value: float
    advantage_spread: float
    tail_bound: float
    reward_scale: float
    n_streams: int
    distinct_streams: int
    steps: int
    notes: tuple[str, ...]
    predictions: np.ndarray = field(repr=False)
    returns: np.ndarray = field(repr=False)

    @property
    def gap(self) -> float:
        """Predicted minus realized: positive where Q overestimates."""
        return self.predicted - self.realized

    @property
    def relative_gap(self) -> float:
        """The gap over the mean absolute return; NaN if every return is zero."""
        size = float(np.abs(self.returns).mean())
        return self.gap / size if size else math.nan

    @property
    def verdict(self) -> str:
        """Which side of zero the interval is on: "overestimates", "underestimates" or "can't tell"."""
        low, high = self.interval
        if low > 0:
            return "overestimates"
        return "underestimates" if high < 0 else "can't tell"

    def scalars(self) -> dict[str, float]:
        """The result's numbers, named as their logger tags are after ``gap/``."""
        bounds = zip(
            ("low", "high", "start_low", "start_high"), self.interval + self.start_interval, strict=True
        )
        return {tag: getattr(self, name) for name, tag in TAGS.items()} | dict(bounds)

    def summary(self, omit: tuple[str, ...] = ()) -> str:
        """A few lines for a person to read, the verdict first, and without the rows named in ``omit``."""
        relative = "" if math.isnan(self.relative_gap) else f", {self.relative_gap:+.1%} of the returns' size"
        rows = [
            ("Verdict", self.verdict),
            ("Gap", _with_interval(self.gap, self.interval) + relative),
            ("Predicted", number(self.predicted)),
            ("Realized", number(self.realized)),
            ("Start gap", _with_interval(self.start_gap, self.start_interval)),
            ("Score", number(self.score)),
            ("Tail bound", number(self.tail_bound) if math.isfinite(self.tail_bound) else "none"),
            (
                "Sample",
                f"{len(self.returns):,} states of {self.n_streams} streams "
                f"({self.distinct_streams} distinct), {self.steps:,} env steps",
            ),
            *(("Note", note) for note in self.notes),
        ]
        return "\n".join(f"{name + ':':<12}{text}" for name, text in rows if name not in omit)


def _with_interval(value: float, interval: tuple[float, float]) -> str:
    return f"{number(value, '+')} (95% interval {number(interval[0], '+')} to {number(interval[1], '+')})"
