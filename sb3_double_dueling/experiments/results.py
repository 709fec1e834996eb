"""A study's files as tidy tables, and the effects in them."""

import os
from contextlib import suppress
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import numpy as np
import pandas as pd

from sb3_double_dueling.experiments.design import LABELS, Cell, Question
from sb3_double_dueling.experiments.folder import StudyFolder, run_name, write_text
from sb3_double_dueling.experiments.statistics import Effect, improvement, iqm_interval

KEYS = ["setting", "variant", "seed"]
_TEXTS = ("setting", "variant", "arm", "metric", "effect")
_LAST = 3
Answer = tuple[Question, Effect]


class Results:
    """The results of ``compare`` or ``ablate``, as pandas tables.

    In the tables of runs, ``variant`` is the name that you gave an arm, and ``setting`` is the swept value as
    text, or empty. ``arm`` joins the two, so without a sweep it equals ``variant``.

    :param folder: The folder that ``compare`` or ``ablate`` wrote.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        files = StudyFolder(folder)
        study, records = files.study(), files.records()
        self.path, self.design = files.path, files.design()
        self.definition: dict[str, Any] = study["definition"]
        self.origin: str = study["origin"]
        #: The traceback of each failed run, by name.
        self.failures = files.failures()
        self.unfinished = sorted(set(study["planned"]) - records.keys() - self.failures.keys())

        cells = {(cell.setting, cell.variant): cell for cell in self.design.cells}
        for record in records.values():
            record["arm"] = cells[record["setting"], record["variant"]].arm
        found = {record["setting"] for record in records.values()}
        self.settings = [each for each in dict.fromkeys(setting for setting, _ in cells) if each in found]
        with suppress(ValueError):
            self.settings = sorted(self.settings, key=float)
        variants = list(LABELS if self.design.is_ablation else dict.fromkeys(variant for _, variant in cells))

        def order(name: str) -> tuple[int, int, int]:
            setting, variant, seed = (records[name][key] for key in KEYS)
            return self.settings.index(setting), variants.index(variant), seed

        self.records = {name: records[name] for name in sorted(records, key=order)}
        #: The arms that have finished runs.
        self.cells = {r["arm"]: cells[r["setting"], r["variant"]] for r in self.records.values()}

    def label(self, cell: Cell) -> str:
        """An arm's name as the report shows it."""
        return Cell(LABELS[cell.variant], cell.values).arm if self.design.is_ablation else cell.arm

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row for each evaluation of each run."""
        return pd.DataFrame([_keys(r) | row for r in self.records.values() for row in r["evaluations"]])

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run."""
        return pd.DataFrame([_keys(record) | _summary(record) for record in self.records.values()])

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each value that a study's own ``Metrics`` recorded."""
        rows = [
            (*_keys(record).values(), name, x, value)
            for record in self.records.values()
            for name, points in record["metrics"].items()
            for x, value in points
        ]
        return pd.DataFrame(rows, columns=[*KEYS, "arm", "metric", "x", "value"])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each arm, best first: its seeds, mean score, and IQM with a 95% bootstrap interval."""
        rows = [
            (arm, len(values), values.mean(), *iqm_interval(values))
            for arm, values in (self.runs.groupby("arm", sort=False)["score"] if self.records else ())
        ]
        table = pd.DataFrame(rows, columns=["arm", "seeds", "score", "iqm", "iqm_low", "iqm_high"])
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def answers(self) -> list[Answer]:
        """Each planned comparison that has runs on both sides, with its effect."""
        samples = {measure: self.by_seed(measure) for measure in ("score", "mean_gap")}
        found = [(each, self.design.answer(each, samples[each.measure])) for each in self.design.questions]
        return [(question, effect) for question, effect in found if effect.seeds]

    @cached_property
    def effects(self) -> dict[tuple[str, str], dict[str, Effect]]:
        """The effects by name, for each setting and for the measures ``score`` and ``mean_gap``.

        Those between swept values are under the setting ``""``.
        """
        found: dict = {(each, measure): {} for each in self.settings for measure in ("score", "mean_gap")}
        for question, effect in self.answers:
            found.setdefault((question.setting, question.measure), {})[question.name] = effect
        return found

    @cached_property
    def improvements(self) -> dict[tuple[str, str], tuple[float, float, float]]:
        """The probability of improvement and its 95% bootstrap interval, by setting and comparison."""
        scores, found = self.by_seed("score"), {}
        for question, _ in self.answers:
            if question.is_main:
                pairs = [(scores[one], scores[other]) for one, other in question.pairs]
                found[question.setting, question.name] = improvement(pairs)
        return found

    @cached_property
    def versions(self) -> dict[str, str]:
        table = pd.DataFrame([record["versions"] for record in self.records.values()])
        return {str(name): " and ".join(sorted(set(column.dropna()))) for name, column in table.items()}

    def by_seed(self, measure: str) -> dict[str, np.ndarray]:
        """For each arm, a column of :attr:`runs` up to the first seed that has not run. A failure is NaN."""
        values = dict.fromkeys(self.failures, np.nan)
        values.update(zip(self.records, self.runs.get(measure, ()), strict=True))
        found = {}
        for cell in self.design.cells:
            seeds = count(self.definition.get("first_seed", 0))
            names = (run_name(cell.setting, cell.variant, seed) for seed in seeds)
            found[cell.arm] = np.array(
                [values[name] for name in takewhile(values.__contains__, names)], float
            )
        return found

    def write_csv(self) -> None:
        effects = pd.DataFrame(
            {"setting": question.setting, "measure": question.measure, "effect": question.name}
            | {"estimate": effect.estimate, "low": effect.low, "high": effect.high}
            | {"confidence": 1 - effect.alpha, "sign": effect.sign, "negligible": effect.negligible}
            | {"margin": effect.margin, "seeds": effect.seeds, "paired": effect.paired}
            | {
                "improvement": self.improvements[question.setting, question.name][0]
                if question.is_main
                else None
            }
            for question, effect in self.answers
        )
        tables = {name: getattr(self, name) for name in ("scores", "runs", "evaluations", "metrics")}
        for name, table in (tables | {"effects": effects}).items():
            if len(table):
                texts = {key: table[key].map(_as_text) for key in _TEXTS if key in table}
                write_text(self.path / f"{name}.csv", table.assign(**texts).to_csv(index=False))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if is_formula and not np.isfinite(pd.to_numeric(cell, errors="coerce")) else cell


def _keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in (*KEYS, "arm")}


def _summary(record: dict[str, Any]) -> dict[str, Any]:
    scores, gaps = (np.array([row[key] for row in record["evaluations"]], float) for key in ("score", "gap"))
    return {
        "score": scores[-_LAST:].mean(),
        "best_score": np.fmax.reduce(scores),
        "final_gap": gaps[-1],
        "mean_gap": gaps.mean(),
        "steps": record["evaluations"][-1]["step"],
        "episodes": record["evaluations"][-1]["episode"],
        **{key: record[key] for key in ("updates", "parameters", "seconds")},
        "ran": record.get("ran", "alone"),
    }
