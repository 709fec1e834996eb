import csv
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from sb3_double_dueling.experiments.design import VARIANTS, Cell, Design
from sb3_double_dueling.experiments.folder import StudyFolder, run_name
from sb3_double_dueling.experiments.report import figures
from sb3_double_dueling.experiments.report.page import write_report
from sb3_double_dueling.experiments.report.verdict import findings, overestimation, summary
from sb3_double_dueling.experiments.results import Results

PAGE = "sb3_double_dueling.experiments.report.page"


@pytest.fixture
def undrawn(monkeypatch):
    """Saving the figures takes most of a report's time."""
    monkeypatch.setattr(f"{PAGE}._image", lambda *_: "")


@pytest.fixture
def svg_only(monkeypatch):
    monkeypatch.setattr(f"{PAGE}._UNDATED", {"svg": {}})


def made_up(path, scores, gaps=None, settings=("",), seeds=5, env="Toy-v0"):
    """A study whose runs score ``scores[variant]`` times 0, 2, 1, 1, 1, plus a little for the seed."""
    folder = StudyFolder(path)
    keys = [(setting, variant, seed) for setting in settings for variant in scores for seed in range(seeds)]
    definition = {"env": env, "hyperparams": {}, "episodes": None, "sweep": "name" if settings[0] else None}
    cells = [Cell(name, {"name": setting} if setting else {}) for setting in settings for name in scores]
    design = Design(cells, is_ablation=scores.keys() <= VARIANTS.keys()).with_looks([seeds])
    folder.save_study(definition, "a test", design, {run_name(*key) for key in keys}, {})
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


def test_the_page_opens_with_the_scores_and_verdicts_and_stands_alone(tmp_path):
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
    assert re.findall("<tr><td>(.*?)</td>", page) == ["Double", "Double + Dueling", "DQN", "Dueling"]
    assert page.index("<td>14 (") < page.index("It changes the score by +4 (98.25% interval")
    assert (tmp_path / "figures" / "iqm.pdf").read_bytes().startswith(b"%PDF")
    assert "Probability of improvement" in (tmp_path / "figures" / "improvement.svg").read_text()
    assert pd.read_csv(tmp_path / "scores.csv")["iqm"].tolist() == pytest.approx([14, 11, 10, 7])
    assert pd.read_csv(tmp_path / "effects.csv")["improvement"].dropna().tolist() == [1, 0]
    assert "within 5% of the score" in " ".join(page.split())
    assert "1,234" in page and "2.0 and 2.1" in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))


@pytest.mark.parametrize("gap, verdict", [(-1, "underestimates"), (0, "can't tell")])
def test_no_overestimation_is_claimed_without_one(tmp_path, gap, verdict):
    assert overestimation(made_up(tmp_path, {"dqn": 1}, {"dqn": gap}))[0].verdict.startswith(verdict)


@pytest.mark.parametrize("seeds, advice", [(1, "one seed gives no interval"), (3, "too few for a verdict")])
def test_too_few_seeds_are_said_to_be_so(tmp_path, seeds, advice):
    (finding,) = findings(made_up(tmp_path, {"dqn": 1, "double": 9}, seeds=seeds))
    assert finding.verdict == "indistinguishable" and advice in finding.detail


def test_the_terminal_leads_with_the_scores_and_the_better_value_of_a_sweep(tmp_path):
    lines = summary(made_up(tmp_path, {"low": -7330, "high": 9881})).splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [["high", "9,881"], ["low", "-7,330"]]
    assert lines[4].startswith(
        "low vs high: high is better. Its score is higher by 17,211 (96.5% interval: +17,"
    )


def test_many_arms_are_first_compared_with_the_best(tmp_path, undrawn):
    results = made_up(tmp_path, {f"arm{n}": n % 10 + n / 100 for n in range(14)}, seeds=12)
    lines = [line for line in summary(results).splitlines() if " vs " in line]
    assert len(lines) == 13 and all(
        "arm9 is better" in line and "(99.962% interval" in line for line in lines
    )
    assert "also has 78 verdicts" in summary(results)
    shown, folded = write_report(results).read_text().split("</details>")[0].split("<details>")
    assert (shown.count(" is better."), folded.count("<strong>")) == (13, 78)
    assert {*results.cells} - {*figures.groups(results)[""]} == {"arm0", "arm10"}


def test_questions_that_a_failing_arm_leaves_unanswered_are_named(tmp_path):
    made_up(tmp_path, {"a": 1, "b": 2, "c": 3})
    for path in tmp_path.glob("runs/c_*"):
        path.unlink()
        StudyFolder(tmp_path).save_outcome(path.stem, "Traceback\nRuntimeError: broke")
    text = summary(Results(tmp_path))
    assert "a vs b: b is better" in text and "without a verdict: 2. They need a score from c." in text
    assert "Run c_seed0 and 4 more failed: RuntimeError: broke" in text


@pytest.mark.parametrize("asked, warns", [(50, True), (100, False)])
def test_only_steps_beyond_those_asked_for_get_a_warning(tmp_path, asked, warns):
    results = made_up(tmp_path, {"a": 1, "b": 2})
    results.runs.loc[results.runs["arm"] == "b", "steps"] = 100
    results.cells["b"] = replace(results.cells["b"], config={"n_timesteps": asked})
    assert ("finishes its last rollout" in summary(results)) == warns


@pytest.mark.parametrize("later, warns", [(10, True), (4, False)])
def test_only_looks_beyond_the_planned_ones_get_a_warning(tmp_path, later, warns):
    results = made_up(tmp_path, dict.fromkeys(VARIANTS, 1))
    results.design = results.design.with_looks([later])
    assert len(results.design.plans) == 2 and ("Seeds were added" in summary(results)) == warns


def test_long_names_that_differ_in_the_middle_can_be_told_apart_in_figures(tmp_path):
    names = [f"learning_rate={rate}, policy_kwargs.net_arch=[256, 256]" for rate in (0.001, 0.003)]
    results = made_up(tmp_path, dict.fromkeys(names, 1), seeds=1)
    ticks = next(figures.overview(results))[1].axes[0].get_yticklabels()
    legend = next(figures.training(results, ""))[1].legends[0].get_texts()
    assert [text.get_text().replace("\n", " ") for text in [*ticks, *legend]] == names * 2


@pytest.mark.parametrize(
    "seeds, words",
    [(10, "indistinguishable.*it takes 30 seeds"), (30, "no meaningful difference.*margin of 25")],
)
def test_equal_arms_are_called_so_only_with_enough_seeds(tmp_path, seeds, words):
    assert re.search(words, summary(made_up(tmp_path, {"a": 500, "b": 500}, seeds=seeds)))


def test_a_plain_sweep_draws_its_values_together(tmp_path, svg_only):
    page = write_report(made_up(tmp_path, {"": 1}, settings=("0.9", "0.99"), seeds=2)).read_text()
    assert "name=0.9 vs name=0.99: indistinguishable" in page
    assert all(f">name={x}<" in (tmp_path / "figures" / "score.svg").read_text() for x in (0.9, 0.99))


def test_a_released_sweep_gets_its_verdicts(tmp_path):
    made_up(tmp_path, {"dqn": 1, "both": 2}, settings=("0.9", "[4, 4]"), seeds=6)
    study = json.loads((Path(__file__).parents[1] / "fixtures" / "study_1" / "study.json").read_text())
    study["definition"]["sweep"] = "name"
    study["planned"] = {name: record["setting"] for name, record in Results(tmp_path).records.items()}
    (tmp_path / "study.json").write_text(json.dumps(study))
    results = Results(tmp_path)
    assert len(results.runs) == 24 and results.effects["[4, 4]", "score"]["Double with Dueling"].sign == 1


def test_runs_that_cannot_differ_get_a_warning(tmp_path):
    assert "Double's runs equal DQN's" in summary(made_up(tmp_path, {"dqn": 1, "double": 1}))


def test_users_text_stays_text(tmp_path, svg_only):
    settings = ("=1+2", "<script>$\\x$", "../up", "-1")
    results = made_up(tmp_path / "out", {"dqn": 1}, settings=settings, seeds=1, env="<i>env")
    page = write_report(results).read_text()
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page
    with open(results.path / "runs.csv", newline="") as file:
        assert [row["setting"] for row in csv.DictReader(file)] == ["'=1+2", *settings[1:]]
    assert len(list((results.path / "runs").iterdir())) == 4


def test_arms_names_stay_text(tmp_path, svg_only):
    names = ["=cmd()", "</text><script>$\\x$", "../../up", "_hidden", "A", "a"]
    results = made_up(tmp_path / "out", dict.fromkeys(names, 1), seeds=1)
    assert "<script>" not in write_report(results).read_text()
    drawn = ElementTree.parse(results.path / "figures" / "score.svg").iterfind(".//{*}text")
    assert {text.text for text in drawn} > set(names)
    for table, column in [("runs", "arm"), ("runs", "variant"), ("scores", "arm"), ("effects", "effect")]:
        assert pd.read_csv(results.path / f"{table}.csv")[column][0].startswith("'=cmd()")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len({path.name.lower() for path in (results.path / "tensorboard").iterdir()}) == len(names)


def test_unfinished_unscored_and_damaged_runs_are_named(tmp_path, svg_only):
    made_up(tmp_path, {"dqn": 1, "double": np.nan}, seeds=2)
    (tmp_path / "runs" / "dqn_seed1.json").unlink()
    assert "Unfinished runs: 1." in summary(Results(tmp_path))
    page = write_report(Results(tmp_path)).read_text()
    assert "This study is incomplete" in page and "score is not a number: 2 of Double." in page
    (tmp_path / "runs" / "dqn_seed0.json").write_text("{")
    with pytest.raises(ValueError, match=r"dqn_seed0\.json is damaged"):
        Results(tmp_path)
    for path in (tmp_path / "runs").iterdir():
        path.unlink()
    assert "0 runs finished" in write_report(Results(tmp_path)).read_text()


@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_diverged_runs_are_named_and_not_dropped_in_silence(tmp_path, gap, svg_only):
    results = made_up(tmp_path, {"dqn": 1, "double": 2}, {"dqn": gap})
    assert "not finite: 5 of DQN." in summary(results)
    assert "not finite: 5 of DQN." in write_report(results).read_text()
