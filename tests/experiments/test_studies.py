import shutil
from importlib.util import find_spec

import pandas as pd
import pytest

from benchmarks.studies import metrics, page
from benchmarks.studies.definitions import STUDIES
from benchmarks.studies.export import export
from benchmarks.studies.measures import at_peak_of_mean, collapses
from sb3_double_dueling.experiments import comparison


@pytest.mark.parametrize("name", STUDIES)
def test_a_shrunken_study_reaches_the_page(tmp_path, monkeypatch, name):
    if name == "lunarlander" and not find_spec("Box2D"):
        pytest.skip("needs Box2D")
    monkeypatch.setattr(comparison, "write_report", lambda results: None)
    for cls, attribute in [("ByEpisode", "window"), ("Toxicity", "patients")]:
        monkeypatch.setattr(getattr(metrics, cls), attribute, 1)
    for cls in (metrics.ExactValueError, metrics.Toxicity):
        monkeypatch.setattr(cls, "every", 50)
    study = STUDIES[name]
    sweep = {key: values[:1] for key, values in study.arguments.get("sweep", {}).items()}
    overrides = {"compile": False, "learning_starts": 195}
    study = study.resized(seeds=1, steps=200, evaluations=2, gap_kwargs={"max_steps": 40}, sweep=sweep)
    results = comparison.ablate(out=tmp_path / "work", jobs=1, overrides=overrides, **study.arguments)
    assert results.failures == {}

    export(study, results, tmp_path / "results" / name)
    runs = pd.read_csv(tmp_path / "results" / name / "runs.csv")
    assert runs[list(study.measures)].notna().all(axis=None)
    shutil.copy(page.DOCS / "results.md", tmp_path)
    page.write_page(tmp_path / "results", tmp_path)
    block = (tmp_path / "results.md").read_text().split(f" {name} -->")[1]
    assert "1 seeds of" in block and all(heading in block for heading in study.measures)
    assert all(figure in block for row in study.published.values() for figure in row.values())
    assert (tmp_path / "images" / f"{name}.png").exists()


def test_the_page_shows_the_committed_results(tmp_path, monkeypatch):
    monkeypatch.setattr(page.Figure, "savefig", lambda *args, **kwargs: None)
    shutil.copy(page.DOCS / "results.md", tmp_path)
    page.write_page(docs=tmp_path)
    assert (tmp_path / "results.md").read_text() == (page.DOCS / "results.md").read_text()


def test_collapses_count_falls_and_not_their_length():
    assert collapses(pd.Series([10, 100, 40, 30, 90, 500, 250, 500, 300])) == 2


def test_a_peak_is_that_of_the_mean_over_seeds():
    class Recorded:
        metrics = pd.DataFrame(
            {"setting": "", "variant": "dqn", "metric": "m"}
            | {"seed": [0, 0, 1, 1], "x": [1, 2, 1, 2], "value": [9, 6, 0, 5]}
        )

    assert at_peak_of_mean("m")(Recorded).tolist() == [6, 5]
