"""Reduce a finished study to the small files that the repository keeps."""

import json
from pathlib import Path

import pandas as pd

from benchmarks.studies.definitions import Study
from sb3_double_dueling.experiments.report.figures import over_seeds
from sb3_double_dueling.experiments.results import KEYS, Results


def export(study: Study, results: Results, folder: Path) -> None:
    """Write ``runs.csv`` (each run's measures), ``curves.csv`` (means with bands) and ``study.json``."""
    folder.mkdir(parents=True, exist_ok=True)
    measures = pd.DataFrame({name: measure(results) for name, measure in study.measures.items()})
    runs = results.runs[KEYS].join(measures, on=KEYS)
    runs.to_csv(folder / "runs.csv", index=False, float_format="%.6g")
    if study.curves:
        _curves(study, results).to_csv(folder / "curves.csv", index=False, float_format="%.5g")
    facts = results.definition | {"versions": results.versions}
    (folder / "study.json").write_text(json.dumps(facts, indent=1) + "\n")


def _curves(study: Study, results: Results) -> pd.DataFrame:
    evaluations = results.evaluations.rename(columns={"score": "Score", "gap": "Gap"})
    evaluations["x"] = evaluations.groupby(["setting", "evaluation"])["step"].transform("mean").round()
    points = pd.concat([evaluations.melt([*KEYS, "x"], ["Score", "Gap"], "metric"), results.metrics])
    points = points[points["metric"].isin(study.curves)]
    # Under a bound in steps, only the worse seeds reach the later episodes. Stop before that biases the mean.
    by = ["setting", "variant", "metric", "x"]
    complete = points.groupby(by)["seed"].transform("count") == results.runs["seed"].nunique()
    return over_seeds(points[complete], by, "value")
