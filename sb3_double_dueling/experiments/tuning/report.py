"""A search's report: the verdict, which settings mattered, and the trials, on one self-contained page."""

import math
from typing import Any, NamedTuple

import pandas as pd

from sb3_double_dueling.common.formats import number
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.experiments.folder import write_text
from sb3_double_dueling.experiments.report.page import render
from sb3_double_dueling.experiments.tuning.result import Tuning
from sb3_double_dueling.experiments.tuning.space import Range, Space
from sb3_double_dueling.experiments.tuning.trials import EVALUATIONS, Trials

#: With fewer trials, no setting's part can be told from chance.
FEWEST_TRIALS = 12
_RANGE_PARTS = 4


class Influence(NamedTuple):
    key: str
    #: Of the variance of the trials' places, less what chance explains on average.
    share: float
    #: For each value: its text, how many trials had it, and their mean place from 0 (last) to 1 (first).
    values: list[tuple[str, int, float]]
    #: The other settings that changed exactly when this one did.
    twins: list[str]


def trials_table(trials: Trials) -> pd.DataFrame:
    """A row for each trial that has ended, best first."""
    rows, space = [], trials.space
    for trial in trials.ranked():
        scores, is_finalist = trials.scores(trial) or [], trial in trials.plan.final["finalists"]
        state = {0: "failed", EVALUATIONS: "finished"}.get(
            len(scores), f"stopped at {len(scores)}/{EVALUATIONS}"
        )
        row = {"trial": trial, "state": state, "search_score": scores[-1] if scores else math.nan}
        row["finalist_score"] = trials.final_score(trial) if is_finalist else math.nan
        values = space.start_values | space.settings(trials.plan.trials[trial])
        rows.append(row | {key: values.get(key) for key in space.axes})
    return pd.DataFrame(rows)


def influences(space: Space, ranked: list[dict[str, Any]]) -> list[Influence]:
    """How far each setting alone sorts these draws, which are in order from the best. Largest first."""
    table = pd.DataFrame([draw for draw in ranked if draw.keys() == space.axes.keys()])
    if len(table) < FEWEST_TRIALS:
        return []
    places, found = pd.Series(1 - table.index / (len(table) - 1)), []
    patterns = {key: tuple(pd.factorize(table[key])[0]) for key in table if table[key].nunique() > 1}
    for key, pattern in patterns.items():
        axis, values, between = space.axes[key], [], 0.0
        is_cut = isinstance(axis, Range) and table[key].nunique() > _RANGE_PARTS
        parts = pd.qcut(table[key], _RANGE_PARTS, False, duplicates="drop") if is_cut else table[key]
        for _, own in places.groupby(parts):
            ends = [describe(axis.value(end(table[key][own.index].tolist()))) for end in (min, max)]
            values.append((" to ".join(dict.fromkeys(map(str, ends))), len(own), own.mean()))
            between += len(own) * (own.mean() - places.mean()) ** 2
        # The adjusted R squared of a one-way analysis of variance
        within = (places.var() * (len(table) - 1) - between) / max(len(table) - len(values), 1)
        share = max(1 - within / places.var(), 0) if len(values) < len(table) else 0
        twins = [other for other in patterns if other != key and patterns[other] == pattern]
        found.append(Influence(key, share, values, twins))
    return sorted(found, key=lambda each: -each.share)


def write_report(tuning: Tuning, trials: Trials) -> None:
    space, plan = trials.space, trials.plan
    page = render(
        "tuning/report.html",
        tuning=tuning,
        definition=plan.definition,
        start=describe(space.start_values),
        winner=describe(space.changes(plan.trials[tuning.verdict.trial])) if tuning.verdict else {},
        influences=influences(space, [plan.trials[trial] for trial in trials.ranked()]),
        fewest_trials=FEWEST_TRIALS,
        number=number,
        describe=describe,
    )
    write_text(tuning.path / "report.html", page)
