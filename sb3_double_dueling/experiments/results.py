"""A study's files as tidy tables, and the effects in them."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sb3_double_dueling.experiments.folder import VARIANTS, StudyFolder, write_text
from sb3_double_dueling.experiments.statistics import Effect, compare

KEYS = ["setting", "variant", "seed"]
_LAST = 3


class Results:
    """What a study's folder holds. Every table starts with the columns ``setting``, ``variant``, ``seed``.

    ``setting`` is the swept value as text, and empty without a sweep.

    :param folder: The folder that ``ablate`` wrote.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        files = StudyFolder(folder)
        study, records = files.study(), files.records()
        self.path = files.path
        self.definition: dict[str, Any] = study["definition"]
        self.origin: str = study["origin"]
        #: The traceback of each failed run, by name.
        self.failures = files.failures()
        self.unfinished = sorted(study["planned"].keys() - records.keys() - self.failures.keys())

        found = {records[name]["setting"] for name in records}
        self.settings = [each for each in dict.fromkeys(study["planned"].values()) if each in found]
        self.settings += sorted(found.difference(self.settings))
        with suppress(ValueError):
            self.settings = sorted(self.settings, key=float)

        def order(name: str) -> tuple[int, int, int]:
            setting, variant, seed = (records[name][key] for key in KEYS)
            return self.settings.index(setting), list(VARIANTS).index(variant), seed

        self.records = {name: records[name] for name in sorted(records, key=order)}

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row for each measurement of each run."""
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
        return pd.DataFrame(rows, columns=[*KEYS, "metric", "x", "value"])

    @cached_property
    def effects(self) -> dict[tuple[str, str], dict[str, Effect]]:
        """The effects by name, for each setting and for the measures ``score`` and ``mean_gap``."""
        keys = [(setting, measure) for setting in self.settings for measure in ("score", "mean_gap")]
        families = [(self.samples(setting, measure), measure == "score") for setting, measure in keys]
        return dict(zip(keys, compare(families), strict=True))

    @cached_property
    def versions(self) -> dict[str, str]:
        table = pd.DataFrame([record["versions"] for record in self.records.values()])
        return {str(name): " and ".join(sorted(set(column.dropna()))) for name, column in table.items()}

    def samples(self, setting: str, measure: str) -> dict[str, np.ndarray]:
        """For each variant, one column of :attr:`runs` at one setting."""
        groups = self.runs[self.runs["setting"] == setting].groupby("variant", sort=False)
        return {str(name): rows[measure].to_numpy(float) for name, rows in groups}

    def write_csv(self) -> None:
        effects = pd.DataFrame(
            {"setting": setting, "measure": measure, "effect": name, "estimate": effect.estimate}
            | {"low": effect.low, "high": effect.high, "confidence": 1 - effect.alpha, "sign": effect.sign}
            for (setting, measure), found in self.effects.items()
            for name, effect in found.items()
        )
        tables = dict(runs=self.runs, evaluations=self.evaluations, metrics=self.metrics, effects=effects)
        for name, table in tables.items():
            if len(table):
                texts = {key: table[key].map(_as_text) for key in ("setting", "metric") if key in table}
                write_text(self.path / f"{name}.csv", table.assign(**texts).to_csv(index=False))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_number = np.isfinite(pd.to_numeric(cell, errors="coerce"))
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) and not is_number else cell


def _keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in KEYS}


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
    }
