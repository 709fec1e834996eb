import csv
import re

import numpy as np
import pytest

from sb3_double_dueling.experiments.folder import StudyFolder, run_name
from sb3_double_dueling.experiments.report.page import write_report
from sb3_double_dueling.experiments.report.verdict import findings, overestimation, summary
from sb3_double_dueling.experiments.results import Results


def made_up(path, scores, gaps=None, settings=("",), seeds=5, env="Toy-v0"):
    """A study whose runs score ``scores[variant]`` times 0, 2, 1, 1, 1, plus a little for the seed."""
    folder = StudyFolder(path)
    keys = [(setting, variant, seed) for setting in settings for variant in scores for seed in range(seeds)]
    definition = {"env": env, "hyperparams": {}, "episodes": None, "sweep": "name" if settings[0] else None}
    folder.save_study(definition, "a test", {run_name(*key): key[0] for key in keys}, {})
    for setting, variant, seed in keys:
        luck = 0.01 * (seed - (seeds - 1) / 2)
        gap = (gaps or {}).get(variant, 0) + luck
        evaluations = [
            {"evaluation": i, "step": 10 * i, "episode": i, "score": scores[variant] * factor + luck}
            | {"gap": gap, "predicted": gap, "realized": 0, "start_gap": gap}
            for i, factor in enumerate([0, 2, 1, 1, 1], start=1)
        ]
        record = {"setting": setting, "variant": variant, "seed": seed, "evaluations": evaluations}
        record |= {
            "started": 1e9,
            "seconds": 1,
            "updates": 9,
            "parameters": 1234,
            "versions": {"torch": f"2.{seed % 2}"},
        }
        record |= {"calibration": [[gap, 0]], "metrics": {}, "notes": []}
        folder.save_outcome(run_name(setting, variant, seed), record)
    return Results(path)


def test_the_page_opens_with_the_verdicts_and_stands_alone(tmp_path):
    scores, gaps = {"dqn": 10, "double": 14, "dueling": 7, "both": 11}, {"dqn": 2, "dueling": 2}
    results = made_up(tmp_path, scores, gaps)
    assert results.runs.loc[2, ["score", "best_score", "final_gap", "mean_gap"]].tolist() == [10, 20, 2, 2]
    page = write_report(results).read_text()
    assert re.findall("<strong>(.*?)</strong>", page) == [
        "Double: helps.",
        "Dueling: hurts.",
        "Interaction: indistinguishable.",
        "DQN: overestimates.",
        "Double: lowers the gap.",
        "Dueling: indistinguishable.",
    ]
    assert "It changes the score by +4 (99.3% interval" in page
    assert "1,234" in page and "2.0 and 2.1" in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))


@pytest.mark.parametrize("gap, verdict", [(-1, "underestimates"), (0, "can't tell")])
def test_no_overestimation_is_claimed_without_one(tmp_path, gap, verdict):
    assert overestimation(made_up(tmp_path, {"dqn": 1}, {"dqn": gap}), "").verdict.startswith(verdict)


@pytest.mark.parametrize(
    "seeds, advice", [(1, "one seed gives no interval"), (3, "About 5 seeds would settle")]
)
def test_too_few_seeds_are_said_to_be_so(tmp_path, seeds, advice):
    (finding,) = findings(made_up(tmp_path, {"dqn": 1, "double": 9}, seeds=seeds), "")
    assert finding.verdict == "indistinguishable" and advice in finding.detail


def test_runs_that_cannot_differ_get_a_warning(tmp_path):
    assert "Double's runs equal DQN's" in summary(made_up(tmp_path, {"dqn": 1, "double": 1}))


def test_users_text_stays_text(tmp_path):
    settings = ("=1+2", "<script>$\\x$", "../up", "-1")
    results = made_up(tmp_path / "out", {"dqn": 1}, settings=settings, seeds=1, env="<i>env")
    page = write_report(results).read_text()
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page
    with open(results.path / "runs.csv", newline="") as file:
        assert [row["setting"] for row in csv.DictReader(file)] == ["'=1+2", *settings[1:]]
    assert len(list((results.path / "runs").iterdir())) == 4


def test_unfinished_unscored_and_damaged_runs_are_named(tmp_path):
    made_up(tmp_path, {"dqn": 1, "double": np.nan}, seeds=2)
    (tmp_path / "runs" / "dqn_seed1.json").unlink()
    assert "Unfinished runs: 1." in summary(Results(tmp_path))
    page = write_report(Results(tmp_path)).read_text()
    assert "This study is incomplete" in page and "score is not a number: 2." in page
    (tmp_path / "runs" / "dqn_seed0.json").write_text("{")
    with pytest.raises(ValueError, match=r"dqn_seed0\.json is damaged"):
        Results(tmp_path)
    for path in (tmp_path / "runs").iterdir():
        path.unlink()
    assert "0 runs finished" in write_report(Results(tmp_path)).read_text()


@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_diverged_runs_are_named_and_not_dropped_in_silence(tmp_path, gap):
    results = made_up(tmp_path, {"dqn": 1, "double": 2}, {"dqn": gap})
    assert "not finite: 5 of DQN." in summary(results)
    assert "not finite: 5 of DQN." in write_report(results).read_text()
