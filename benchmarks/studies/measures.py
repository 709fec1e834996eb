"""Ways to reduce each run of a study to one number, for the tables."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from sb3_double_dueling.experiments.results import KEYS, Results

Measure = Callable[[Results], pd.Series]


def column(name: str) -> Measure:
    """A column of the runs' table."""
    return lambda results: results.runs.set_index(KEYS)[name]


def of_metric(name: str, reduce: Callable[[pd.Series], float]) -> Measure:
    """A function of a recorded metric's values, which are indexed by episode or step."""

    def measure(results: Results) -> pd.Series:
        points = results.metrics[results.metrics["metric"] == name].set_index("x")
        return points.groupby(KEYS)["value"].agg(reduce)

    return measure


def last(name: str, count: int = 1) -> Measure:
    return of_metric(name, lambda values: values.tail(count).mean())


def at_peak_of_mean(name: str) -> Measure:
    """The value where the mean over seeds is highest. A run's own peak would mostly measure noise."""

    def measure(results: Results) -> pd.Series:
        points = results.metrics[results.metrics["metric"] == name]
        means = points.assign(mean=points.groupby(["setting", "variant", "x"])["value"].transform("mean"))
        return points.loc[means.groupby(KEYS)["mean"].idxmax()].set_index(KEYS)["value"]

    return measure


def of_scores(reduce: Callable[[pd.Series], float]) -> Measure:
    """A function of the evaluations' scores."""
    return lambda results: results.evaluations.groupby(KEYS)["score"].agg(reduce)


def collapses(scores: pd.Series) -> int:
    """How often the score falls from over half of the best so far to half or less."""
    low = (scores <= scores.cummax() / 2).to_numpy()
    return int(np.sum(low[1:] & ~low[:-1]))
