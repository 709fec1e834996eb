"""What to run next, within a number of trials and a time: waves of trials, the finalists, the comparison."""

import math
from itertools import product
from typing import Any

from sb3_double_dueling.experiments.design import FIRST_LOOK
from sb3_double_dueling.experiments.tuning.proposals import Proposer
from sb3_double_dueling.experiments.tuning.space import Draw
from sb3_double_dueling.experiments.tuning.trials import MAX_TRIALS, Trials

#: Each wave learns from those before it. A search has about this many, or more.
_WAVES = 5
#: A smaller population is slow for each member, and a larger one spends too many trials on its shapes.
_FEWEST, _MOST = 4, 16
#: How many proposals may be too slow before a wave does without.
_SHAPE_TRIES = 12
#: If this many trials have failed and none has worked, the fault is not in the settings.
_HOPELESS = 24
FINAL_SEEDS = 4


class Search:
    """The limits are as in ``tune``. They count all that the folder has had."""

    def __init__(self, trials: Trials, n_trials: int | None, minutes: float | None, max_seeds: int) -> None:
        self.trials, self.plan, self.clock, self.space = trials, trials.plan, trials.clock, trials.space
        self._most, self._max_seeds = n_trials or MAX_TRIALS, max_seeds
        self._limits = [n_trials, minutes, max_seeds]
        #: The trials get at least half of the time.
        self._half = (self.clock.total - self.plan.seconds_at_verdict) / 2

    def run_trials(self) -> None:
        self.trials.run_waiting()
        while self._goes_on() and (wave := self._wave()):
            self.plan.trials += wave
            self.trials.run_waiting()
        self.plan.limits = self._limits

    def _goes_on(self) -> bool:
        done = len(self.plan.trials)
        is_hopeless = done >= _HOPELESS and not any(map(self.trials.scores, range(done)))
        return self.plan.limits != self._limits and done < self._most and not is_hopeless

    def choose_winner(self, holder: int | None) -> int | None:
        """The best finalist on new seeds, if any ran without failing.

        :param holder: The earlier winner that is in ``best.yml``. It is a finalist, and wins a tie.
        """
        if self.plan.final.get("trials") != len(self.plan.trials):
            leaders = [*dict.fromkeys(([holder] if holder else []) + self.trials.candidates())]
            size, seeds = self._final_size(leaders)
            self.plan.final = {"trials": len(self.plan.trials), "finalists": leaders[:size], "seeds": seeds}
        self.trials.run_final()
        sound = [
            trial for trial in self.plan.final["finalists"] if self.trials.final_score(trial) != -math.inf
        ]
        return max(sound, key=self.trials.final_score, default=None)

    def plan_comparison(self, winner: int) -> tuple[int, dict[str, Any]]:
        """Its first seed, and its part of the plan. A trial that wins again goes on with its comparison."""
        comparisons = self.plan.comparisons
        if winner not in (known := [each["trial"] for each in comparisons]):
            comparisons.append({"trial": winner, "seeds": {}, "limits": None, "found": None})
        own = comparisons[index := [*known, winner].index(winner)]
        if own["limits"] != self._limits and own["found"] is None:
            had, draw = max(own["seeds"].values(), default=0), self.plan.trials[winner]
            more = range(self._max_seeds, had, -1)
            fitting = (seeds for seeds in more if self._to_compare(draw, seeds - had) <= self.clock.left)
            # Looks on the way save time, which a budget has already granted, and cost power.
            option = "max_seeds" if self.clock.total == math.inf else "seeds"
            own.update(seeds={option: max(next(fitting, had), FIRST_LOOK)}, limits=self._limits)
        self.trials.save()
        return self.trials.fresh_seed(index), own

    def _to_compare(self, draw: Draw, seeds: int) -> float:
        return self.clock.seconds([(draw, seeds), (self.space.guesses[0], seeds)])

    def _to_choose(self, finalists: list[int], seeds: int) -> float:
        return self.clock.seconds((self.plan.trials[trial], seeds) for trial in finalists)

    def _finalists_wanted(self) -> int:
        return max(3, round(math.sqrt(len(self.plan.trials)) / 1.5))

    def _final_size(self, leaders: list[int]) -> tuple[int, int]:
        """How many finalists, and how many seeds each. The verdict has first call on the time."""
        sizes = range(2, min(self._finalists_wanted(), len(leaders)) + 1)
        fitting, left = [], self.clock.left
        for size, seeds in product(sizes, range(2, FINAL_SEEDS + 1)):
            least, most = (
                max(self._to_compare(self.plan.trials[trial], n) for trial in leaders[:size])
                for n in (FIRST_LOOK, self._max_seeds)
            )
            if self._to_choose(leaders[:size], seeds) <= min(max(left - most, 0.4 * left), left - least):
                fitting.append((size, seeds))
        return max(fitting, key=math.prod, default=(1, 0))

    def _time_for_trials(self) -> float:
        leaders = self.trials.candidates()[: self._finalists_wanted()]
        best = self.plan.trials[leaders[0]] if leaders else self.space.guesses[0]
        wanted = self._to_choose(leaders, FINAL_SEEDS) + self._to_compare(best, self._max_seeds)
        return self.clock.left - max(min(wanted, self._half), self._to_compare(best, FIRST_LOOK))

    def _wave(self) -> list[Draw]:
        """The next trials, which run together: a population for each worker, or as many as time allows."""
        done, workers, start = self.plan.trials, self.clock.workers, self.space.guesses[0]
        size = max(math.ceil(self._most / _WAVES), min(workers, self._most // 3), _FEWEST)
        size = min(size, _MOST * workers, self._most - len(done))
        members, left = max(math.ceil(size / workers), _FEWEST), self._time_for_trials()
        opening = [] if done else [start]
        seconds = max(self._half / (_WAVES - 1), self.clock.seconds([(start, _FEWEST + 1)]))
        # The start may need a population to itself, which must not crowd out the first guess.
        seconds = min(left, seconds + self.clock.seconds((draw, 1) for draw in opening))
        ranked = [done[trial] for trial in self.trials.ranked()]
        proposer = Proposer(self.space, ranked, self.trials.first_seed + len(done))

        wave, too_slow = [*opening], []
        for first in proposer.firsts():
            wanted = min(members, size - len(wave))
            fewest = 1 if first in self.space.guesses else min(wanted, _FEWEST)
            if (fitting := self._fitting(wave, first, wanted, seconds)) >= fewest:
                wave += proposer.population(first, fitting)
            else:
                too_slow.append(first)
            if len(wave) == size or len(too_slow) >= (_SHAPE_TRIES if wave == opening else 1):
                break
        if too_slow and wave == opening:
            cheapest = min(too_slow, key=lambda draw: self.clock.seconds([(draw, 1)]))
            if fitting := self._fitting(wave, cheapest, min(_FEWEST, size - len(wave)), left):
                wave += proposer.population(cheapest, fitting)
        return wave

    def _fitting(self, wave: list[Draw], first: Draw, wanted: int, seconds: float) -> int:
        """How many runs of these shapes could join a wave, and leave time to compare one with the start."""
        seconds = min(seconds, self.clock.left - self._to_compare(first, FIRST_LOOK))
        planned = [(draw, 1) for draw in wave]
        sizes = (
            size for size in range(wanted, 0, -1) if self.clock.seconds([*planned, (first, size)]) <= seconds
        )
        return next(sizes, 0)
