"""A study's questions, the looks at which it asks them, and the share of the error rate that each gets.

The shares are fixed before the runs and add up to ``FALSE_CLAIM_RATE``, so by Bonferroni's inequality all
intervals of all looks hold together, whenever the study stops.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np

from sb3_double_dueling.experiments.statistics import Effect, can_show, difference, finite, reach

FALSE_CLAIM_RATE = 0.05
#: For the main questions and for the others. The rest is kept for looks that later calls add.
MAIN_ALPHA, SIDE_ALPHA = 0.035, 0.005
#: Every interval allows for this skewness, which is an exponential's. It is not estimated from the runs,
#: because the samples that mislead are those that missed the rare scores, and they look symmetric.
SKEWNESS = 2.0
FIRST_LOOK, MIN_BUDGET = 5, 40
# The normal's 99% quantile. A budget that finds 99% of effects in normal scores finds 95% in skewed ones.
_POWER = 2.33
#: The default margin, as a share of the size of the scores that are compared.
MARGIN = 0.05

#: The arms of an ablation, and their names in prose.
VARIANTS = {
    "dqn": {"double": False, "dueling": False},
    "double": {"double": True, "dueling": False},
    "dueling": {"double": False, "dueling": True},
    "both": {"double": True, "dueling": True},
}
LABELS = {"dqn": "DQN", "double": "Double", "dueling": "Dueling", "both": "Double + Dueling"}
# Pairs of variants, (with, without), whose differences are averaged. The last two serve if nothing else can.
_EFFECTS = {
    "Double": [("double", "dqn"), ("both", "dueling")],
    "Dueling": [("dueling", "dqn"), ("both", "double")],
    "Double with Dueling": [("both", "dqn")],
    "Dueling in place of Double": [("dueling", "double")],
}
#: For each arm, a value for each seed that has been tried, or NaN.
Samples = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Cell:
    """An arm's place in the study.

    :param variant: The name that the user gave its settings; empty in a plain sweep.
    :param values: The swept values as text, by key.
    :param has_gap: Whether it learns Q-values.
    :param config: The record of its settings.
    """

    variant: str
    values: dict[str, str] = field(default_factory=dict)
    has_gap: bool = True
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def swept(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.values.items())

    @property
    def setting(self) -> str:
        return self.swept if len(self.values) > 1 else "".join(self.values.values())

    @property
    def arm(self) -> str:
        return ", ".join(filter(None, [self.variant, self.swept]))


class Question(NamedTuple):
    """Whether a measure differs between the first and the second arms of some pairs."""

    setting: str
    measure: str
    name: str
    pairs: Sequence[tuple[str, str]]
    #: The names of the first and of the second arms, unless the question is about a switch.
    sides: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.measure == "score" and self.name != "Interaction"

    @property
    def arms(self) -> list[str]:
        return [arm for pair in self.pairs for arm in pair]


def looks_up_to(seeds: int) -> list[int]:
    """5, 10, 20 and so on, and last ``seeds``."""
    doubling = (FIRST_LOOK << power for power in range(seeds.bit_length()))
    return [look for look in doubling if look < seeds] + [seeds]


@dataclass(frozen=True)
class Design:
    """
    :param is_ablation: Whether the variants are those of ``VARIANTS``.
    :param plans: For each call that added looks, their numbers of seeds and their shares of the error rate.
    :param margin: In the score's units; by default ``MARGIN`` of the scores' size.
    """

    cells: Sequence[Cell]
    is_ablation: bool = False
    plans: Sequence[Sequence[tuple[int, float]]] = ()
    margin: float | None = None

    @cached_property
    def questions(self) -> list[Question]:
        """The variants against each other at each setting, and the values of each swept key."""
        found: list[Question] = []
        for setting in dict.fromkeys(cell.setting for cell in self.cells):
            cells = [cell for cell in self.cells if cell.setting == setting]
            for measure, measured in [("score", cells), ("mean_gap", [c for c in cells if c.has_gap])]:
                arms = {cell.variant: cell.arm for cell in measured}
                if self.is_ablation:
                    found += _switches(setting, measure, arms)
                else:
                    found += _versus(setting, measure, {name: {"": arm} for name, arm in arms.items()})
        for key in self.cells[0].values if self.cells else ():
            levels: dict[str, dict[str, str]] = {}
            for cell in self.cells:
                rest = replace(cell, values=cell.values | {key: ""}).arm
                levels.setdefault(f"{key}={cell.values[key]}", {})[rest] = cell.arm
            found += _versus("", "score", levels)
        return found

    @cached_property
    def looks(self) -> dict[int, float]:
        """The share of the error rate at each number of seeds."""
        return dict(sorted((seeds, share) for plan in self.plans for seeds, share in plan if share))

    @cached_property
    def main(self) -> list[Question]:
        """The questions that get most of the error rate, and for which seeds are added."""
        return [question for question in self.questions if question.is_main]

    def alpha(self, is_main: bool, share: float) -> float:
        """One question's error rate at a look that has this share."""
        if is_main:
            return share * MAIN_ALPHA / len(self.main)
        return share * SIDE_ALPHA / (len(self.questions) - len(self.main))

    def _answerable(self, seeds: int, share: float) -> list[bool]:
        return [can_show([(seeds, seeds)] * len(each.pairs), self.alpha(True, share)) for each in self.main]

    def can_decide(self, seeds: int) -> bool:
        """Whether there are main questions, and the look at this many seeds could decide each."""
        return bool(self.main) and seeds in self.looks and all(self._answerable(seeds, self.looks[seeds]))

    def budget(self) -> int:
        """The seeds, in tens, that find an effect of one standard deviation in each main question.

        A study that has begun keeps its own, since a look that is added later gets little of the error rate.
        """
        if (planned := max(self.looks, default=0)) >= MIN_BUDGET or not self.main:
            return max(planned, MIN_BUDGET)
        pairs = min(len(question.pairs) for question in self.main)

        def is_enough(seeds: int) -> bool:
            alpha = self.alpha(True, self.with_looks(looks_up_to(seeds)).looks.get(seeds, 0))
            return math.sqrt(seeds * pairs / 2) >= reach(alpha, seeds - 1, SKEWNESS, seeds * pairs) + _POWER

        return next(filter(is_enough, count(MIN_BUDGET, 10)))

    def with_looks(self, wanted: Sequence[int]) -> "Design":
        """This design with those looks that it lacks, unless they could decide nothing.

        The first plan has the whole rate, and later ones 1/8, 1/16 and so on. Its looks get 1/4, 1/8 and so
        on of that, or nothing if that is too little, and the last one gets the rest.
        """
        total = 0.5 ** (len(self.plans) + 2) if self.plans else 1.0
        new = sorted(set(wanted) - {seeds for plan in self.plans for seeds, _ in plan})
        early = [(seeds, total / 2 ** (index + 2)) for index, seeds in enumerate(new[:-1])]
        plan = [(seeds, share * any(self._answerable(seeds, share))) for seeds, share in early]
        plan += [(seeds, total - sum(share for _, share in plan)) for seeds in new[-1:]]
        return replace(self, plans=[*self.plans, plan]) if plan and any(self._answerable(*plan[-1])) else self

    def answer(self, question: Question, samples: Samples) -> Effect:
        """The effect at the last look that its arms have reached. Before the first, it only describes."""
        tried = min(len(samples[arm]) for arm in question.arms)
        look = max((seeds for seeds in self.looks if seeds <= tried), default=None)
        pairs = [(samples[first][:look], samples[second][:look]) for first, second in question.pairs]
        alpha = self.alpha(question.is_main, self.looks[look]) if look else FALSE_CLAIM_RATE
        effect = difference(pairs, alpha, question.name == "Interaction", SKEWNESS)
        margin = self.margin if question.is_main else 0.0
        if margin is None:
            means = [finite(cell).mean() for pair in pairs for cell in pair] if effect.seeds else [0]
            margin = MARGIN * float(np.abs(means).mean())
        return replace(effect, testable=effect.testable and look is not None, margin=margin)

    def open_arms(self, scores: Samples, seeds: int) -> set[str]:
        """The arms of the main questions that this many seeds left open.

        More seeds cannot help a question if one of its arms only fails, or has stopped running.
        """
        seen = {arm: values[:seeds] for arm, values in scores.items()}
        asked = [each for each in self.main if all(len(seen[arm]) == seeds for arm in each.arms)]
        answers = [(question, self.answer(question, seen)) for question in asked]
        still_open = [question for question, effect in answers if effect.seeds and not effect.decided]
        return {arm for question in still_open for arm in question.arms}


def _versus(setting: str, measure: str, levels: Mapping[str, Mapping[str, str]]) -> Iterator[Question]:
    """Every two levels, each of which has an arm for each combination of the other factors."""
    for (one, ones), (other, others) in combinations(levels.items(), 2):
        if pairs := [(arm, others[rest]) for rest, arm in ones.items() if rest in others]:
            yield Question(setting, measure, f"{one} vs {other}", pairs, (one, other))


def _switches(setting: str, measure: str, arms: Mapping[str, str]) -> Iterator[Question]:
    for name, variants in list(_EFFECTS.items())[: 4 if len(arms) == 2 else 2]:
        if pairs := [(arms[on], arms[off]) for on, off in variants if on in arms and off in arms]:
            yield Question(setting, measure, name, pairs)
    if len(arms) == 4 and measure == "score":
        pairs = [(arms["both"], arms["dueling"]), (arms["double"], arms["dqn"])]
        yield Question(setting, measure, "Interaction", pairs)
