"""A search's runs: which seeds they get, what they scored, and how they rank."""

import math
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_double_dueling.experiments.arms import Arm
from sb3_double_dueling.experiments.folder import run_name
from sb3_double_dueling.experiments.run import Outcome, Run, gap_settings
from sb3_double_dueling.experiments.tuning.clock import Clock
from sb3_double_dueling.experiments.tuning.folder import Plan, SearchFolder
from sb3_double_dueling.experiments.tuning.space import Draw, Space
from sb3_double_dueling.gap.result import N_STREAMS

# Counted from the first seed, the trials have a seed each, the finalists share the next block, and each
# comparison has a block to itself.
MAX_TRIALS, SEED_BLOCK = 10_000, 1_000
#: A trial is measured three times. Up to these shares of trials stop at the first two.
STOPPED = {1: 1 / 3, 2: 1 / 2}
EVALUATIONS = len(STOPPED) + 1
_ENOUGH_TO_STOP, _LEADERS = 6, 3
_MOST_STATES = 2_000


def measuring(steps: int, evaluations: int, tolerance: float) -> dict[str, Any]:
    """``gap_kwargs`` that score the episodes which begin in a tenth as many steps as the run has, in all."""
    n_states = min(math.ceil(steps / (10 * N_STREAMS * evaluations)), _MOST_STATES)
    return {"n_states": n_states, "tolerance": tolerance}


def make_run(space: Space, draw: Draw, evaluations: int, given: Mapping[str, Any]) -> Run:
    """A run without its name and seed. Only its score is needed, so play stops when that is known."""
    settings = gap_settings(measuring(space.start.n_timesteps, evaluations, 0.99) | dict(given))
    return Run(Arm(space.config(draw)), "", "", 0, evaluations, None, None, settings)


class Trials:
    """
    :param given: The user's ``gap_kwargs``.
    :param runner: ``runner.execute``, with the user's options.
    """

    def __init__(
        self,
        space: Space,
        folder: SearchFolder,
        plan: Plan,
        clock: Clock,
        given: Mapping[str, Any],
        runner: Callable[[Sequence[Run]], Generator[Outcome, None, None]],
    ) -> None:
        self.space, self.folder, self.plan, self.clock = space, folder, plan, clock
        self._given, self._runner = given, runner
        self.first_seed: int = plan.definition["first_seed"]
        #: By name: the scores of each run that has ended, of which a failed one has none.
        self._scores: dict[str, list[float]] = {}
        self.failures: dict[str, str] = {}
        for name, outcome in folder.outcomes().items():
            self._take(name, outcome)

    def _take(self, name: str, outcome: dict[str, Any] | str) -> None:
        scores = [] if isinstance(outcome, str) else [row["score"] for row in outcome["evaluations"]]
        if isinstance(outcome, str) or not np.isfinite(scores).all():
            self.failures[name] = outcome if isinstance(outcome, str) else "Its score was not a number."
        self._scores[name] = [] if name in self.failures else scores

    def scores(self, trial: int) -> list[float] | None:
        """A score for each measurement that a trial reached, or None if it has yet to run."""
        return self._scores.get(_name(trial, self.first_seed + trial))

    def ranked(self) -> list[int]:
        """Best first: by how far they got, then by their last score, then by how soon they scored."""
        ended = {trial: self.scores(trial) for trial in range(len(self.plan.trials))}
        keys = {trial: (len(x), x[-1:], sum(x)) for trial, x in ended.items() if x is not None}
        return sorted(keys, key=keys.__getitem__, reverse=True)

    def candidates(self) -> list[int]:
        """The trials that ran to their end, but for the start, best first."""
        return [trial for trial in self.ranked() if trial and len(self.scores(trial) or ()) == EVALUATIONS]

    def cutoffs(self) -> dict[int, float]:
        """None is so high that it would have stopped one of today's leaders, which may have begun slowly."""
        curves = [self.scores(trial) or [] for trial in self.ranked()]
        found = {}
        for evaluation, share in STOPPED.items():
            reached = [curve[evaluation - 1] for curve in curves if len(curve) >= evaluation]
            if len(reached) >= _ENOUGH_TO_STOP:
                found[evaluation] = min(float(np.quantile(reached, share)), *reached[:_LEADERS])
        return found

    def run_waiting(self) -> None:
        """Run the planned trials that have not ended. The start is never stopped early."""
        waiting = [trial for trial in range(len(self.plan.trials)) if self.scores(trial) is None]
        runs, cutoffs = [], self.cutoffs()
        for trial in waiting:
            (run,) = self._runs(trial, [self.first_seed + trial], EVALUATIONS)
            runs.append((trial, replace(run, cutoffs=cutoffs if trial else {})))
        self._complete(runs, f"Trials {min(waiting, default=0)} to {max(waiting, default=0)}")

    def _final_seeds(self) -> range:
        first = self.first_seed + MAX_TRIALS
        return range(first, first + self.plan.final["seeds"])

    def run_final(self) -> None:
        finalists, seeds = self.plan.final["finalists"], self._final_seeds()
        runs = [(trial, run) for trial in finalists for run in self._runs(trial, seeds, 1)]
        self._complete(runs, f"Finalists {', '.join(map(str, finalists))}, on {len(seeds)} more seeds")

    def final_score(self, trial: int) -> float:
        """A finalist's mean over its new seeds; minus infinity if any failed, and NaN without any."""
        scores = [(self._scores[_name(trial, seed)] or [-math.inf])[-1] for seed in self._final_seeds()]
        return sum(scores) / len(scores) if scores else math.nan

    def fresh_seed(self, comparison: int) -> int:
        """The first seed of a search's first, second or later comparison."""
        return self.first_seed + MAX_TRIALS + SEED_BLOCK * (comparison + 1)

    def save(self) -> None:
        self.plan.seconds = self.clock.spent
        self.folder.save_plan(self.plan)

    def _runs(self, trial: int, seeds: Sequence[int], evaluations: int) -> list[Run]:
        plan = self.plan
        run = make_run(self.space, plan.trials[trial], evaluations, self._given)
        place = self.folder.checkpoints([plan.definition, plan.fingerprint["parts"], plan.trials[trial]])
        return [replace(run, variant=f"trial-{trial}", seed=seed, checkpoints=place) for seed in seeds]

    def _complete(self, runs: list[tuple[int, Run]], title: str) -> None:
        self.save()
        if not (left := [(trial, run) for trial, run in runs if run.name not in self._scores]):
            return
        print(f"{title}. Minutes so far: {self.clock.spent / 60:.1f}.", file=sys.stderr)
        started = self.clock.spent
        with closing(self._runner([run for _, run in left])) as outcomes:
            for name, outcome in outcomes:
                self.folder.save_outcome(name, outcome)
                self._take(name, outcome)
                self.save()
        shares = [(trial, len(self._scores[run.name]) / run.evaluations) for trial, run in left]
        self.clock.note(
            [(self.plan.trials[trial], x) for trial, x in shares if x], self.clock.spent - started
        )


def _name(trial: int, seed: int) -> str:
    return run_name("", f"trial-{trial}", seed)
