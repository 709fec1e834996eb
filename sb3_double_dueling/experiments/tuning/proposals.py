"""New settings to try, from Optuna. It stores nothing: each wave tells a new study of all trials."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import optuna
from optuna.samplers import RandomSampler, TPESampler

from sb3_double_dueling.experiments.tuning.space import Draw, Space, shapes

#: Trials that are drawn at random before the sampler has anything to go by.
_STARTUP = 5
#: The chance that a new population keeps each of the best trial's shapes.
_KEPT = 0.5
#: How often to ask the sampler for something new, and then chance.
_TRIES, _RANDOM_TRIES = 4, 100


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Proposer:
    """
    :param ranked: The trials so far, best first. Optuna gets only this order, so that a stopped or failed
        trial counts against its settings, and a wild score does no harm.
    """

    def __init__(self, space: Space, ranked: Sequence[Draw], seed: int) -> None:
        self._space, self._seen = space, [space.guesses[0], *ranked]
        self._best, self._rng = shapes(ranked[0] if ranked else space.guesses[0]), random.Random(seed)
        self._distributions = {key: axis.distribution for key, axis in space.axes.items()}
        with _quietly():
            # With so few trials, the multivariate one stays too close to the best.
            sampler = TPESampler(n_startup_trials=_STARTUP, multivariate=False, seed=seed)
            self._study = optuna.create_study(sampler=sampler)
            self._chance = optuna.create_study(sampler=RandomSampler(seed))
        for place, draw in enumerate(ranked):
            own = {key: self._distributions[key] for key in draw}
            self._study.add_trial(optuna.trial.create_trial(params=draw, distributions=own, value=place))

    def firsts(self) -> Iterator[Draw]:
        """Untried draws, each to begin a population: the guesses whose shapes are new, and then Optuna's."""
        # A start whose scalars are outside the space, as SB3's defaults are, is the least promising.
        for guess in sorted(self._space.guesses, key=lambda guess: len(shapes(guess)) - len(guess)):
            is_new = shapes(guess) not in map(shapes, self._seen[1:])
            if is_new and (first := self._untried(guess) or self._untried(shapes(guess))):
                yield first
        while True:
            # Only a few shapes can be tried, and one that differs from the best in all ways seldom works.
            kept = {key: drawn for key, drawn in self._best.items() if self._rng.random() < _KEPT}
            if not (first := self._untried(kept) or self._untried({})):
                return
            yield first

    def population(self, first: Draw, size: int) -> list[Draw]:
        """Up to ``size`` untried draws with the shapes of ``first``, which leads them."""
        self._seen += (members := [first])
        while len(members) < size and (draw := self._untried(shapes(first))):
            members.append(draw)
            self._seen.append(draw)
        return members

    def _untried(self, fixed: Draw) -> Draw | None:
        """A draw that has the ``fixed`` values, or None if it seems that all such have been tried."""
        tries = [self._study] * _TRIES + [self._chance] * _RANDOM_TRIES
        for study in tries[: 1 if fixed.keys() == self._distributions.keys() else None]:
            with _quietly():
                study.enqueue_trial(fixed)
                trial = study.ask(self._distributions)
                study.tell(trial, state=optuna.trial.TrialState.FAIL)  # which the sampler ignores
            draw = {key: self._space.axes[key].rounded(drawn) for key, drawn in trial.params.items()} | fixed
            if draw not in self._seen:
                return draw
        return None
