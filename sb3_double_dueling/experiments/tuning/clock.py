"""How much of a time budget is left, and how long some runs would take."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cached_property

from sb3_double_dueling.experiments.design import FIRST_LOOK
from sb3_double_dueling.experiments.pair import step_seconds
from sb3_double_dueling.experiments.planning import estimate
from sb3_double_dueling.experiments.run import Run
from sb3_double_dueling.experiments.tuning.folder import Plan
from sb3_double_dueling.experiments.tuning.space import Draw, shapes

#: Settings, and how many whole runs they get.
Work = Iterable[tuple[Draw, float]]
#: A population's seconds for an update, whatever its size.
_SHARED_SECONDS = 1e-3
#: Until runs have been timed, they are taken to last this many times their estimate.
_FIRST_PACE = 1.5
#: Kept back for writing the reports.
_CLOSING_SECONDS = 5.0


def now() -> float:
    return time.monotonic()


class Clock:
    """The runner's rough estimates say how runs compare, and the runs so far give the scale.

    :param started: When this call began.
    :param run_of: Gives a run of a draw.
    """

    def __init__(
        self, plan: Plan, minutes: float | None, workers: int, started: float, run_of: Callable[[Draw], Run]
    ) -> None:
        self.plan, self.workers, self._run_of = plan, workers, run_of
        self._zero = started - plan.seconds
        self.total = math.inf if minutes is None else 60 * minutes - _CLOSING_SECONDS
        self._costs: dict[str, tuple[float, float]] = {}

    @property
    def spent(self) -> float:
        return now() - self._zero

    @property
    def left(self) -> float:
        return self.total - self.spent

    def seconds(self, work: Work) -> float:
        """For runs that start together. Without a budget, all is free."""
        plan = self.plan
        return self.estimate(work) * (plan.measured / plan.estimated if plan.estimated else _FIRST_PACE)

    def check_enough(self, start: Draw) -> None:
        """Refuse a budget that is far too short for two trials and the smallest comparison."""
        least = self.seconds([(start, 2)]) + self.seconds([(start, 2 * FIRST_LOOK)])
        if least / _FIRST_PACE > self.total:
            raise ValueError(
                f"The smallest search would take about {math.ceil((least + _CLOSING_SECONDS) / 6) / 10:,} "
                "minutes, and a useful one ten times that. Allow more minutes, or use fewer steps."
            )

    def note(self, work: Work, seconds: float) -> None:
        """Learn from runs that took this long. Later runs are more like those to come, so they count more."""
        if estimate := self.estimate(work):
            self.plan.estimated = self.plan.estimated / 2 + estimate
            self.plan.measured = self.plan.measured / 2 + seconds

    def estimate(self, work: Work) -> float:
        sizes: dict[str, float] = {}
        for draw, runs in work if self.total < math.inf else ():
            if (key := str(shapes(draw))) not in self._costs:
                self._costs[key] = self._cost(shapes(draw))
            sizes[key] = sizes.get(key, 0) + runs
        busy = min(self.workers, max(sum(sizes.values()), 1))
        costs = [(*self._costs[key], size) for key, size in sizes.items()]
        # The runner splits populations until each worker has one.
        together = sum(shared * max(busy / len(sizes), 1) + each * size for shared, each, size in costs)
        return max([together / busy, *(shared + each for shared, each, _ in costs)])

    @cached_property
    def _step_seconds(self) -> float:
        """Timed once, or noise would decide which shapes are the cheapest."""
        with suppress(Exception), closing(self._run_of({}).config.make_env(0, n_envs=1)) as env:
            return step_seconds(env)
        return 0.0  # the runs report an env's errors

    def _cost(self, draw: Draw) -> tuple[float, float]:
        """Of a population of these shapes, and of each member."""
        try:
            with closing((run := self._run_of(draw)).config.make_env(0)) as env:
                cost = estimate(run, run.make_model(env, device="cpu"))
        except ValueError:  # these settings do not go together, so their runs will fail at once
            return 0.0, 0.0
        cost = cost._replace(step_seconds=self._step_seconds)
        return cost.updates * _SHARED_SECONDS, cost.seconds("cpu")
