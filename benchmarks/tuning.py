"""``tune`` against ``zoo train --optimize``, from SB3's defaults, in the same wall time on one core each.

The two run side by side, so leave two cores idle. The zoo is stopped when the time is up and ``tune`` has
ended. Then ``best.yml`` and the zoo's best finished trial are trained on the same fresh seeds. After an
interruption or an error, repeat the command: searches and runs that ended are reused.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import optuna
import pandas as pd

from sb3_double_dueling import compare
from sb3_double_dueling.common.formats import number, with_interval
from sb3_double_dueling.config import load_config
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.tuning.folder import SearchFolder
from sb3_double_dueling.experiments.tuning.result import START, Verdict
from sb3_double_dueling.experiments.tuning.settings_file import write_settings

#: They chose neither the recipe nor the default space. The zoo scores a trial on this many episodes, about
#: as many as ``tune`` does, in place of its default of 5.
EPISODES = {"Acrobot-v1": 10, "Battery-v0": 20, "Blackjack-v1": 700}
MODULE = "benchmarks.tuning"
ARMS = ("start", "zoo", "tune")

if "Battery-v0" not in gym.registry:
    gym.register("Battery-v0", "benchmarks.generality.envs:Battery", max_episode_steps=72)


def race(env: str, folder: Path, minutes: float) -> dict[str, float]:
    """Run both searches, and give the minutes that each had."""
    start = folder / "start.yml"
    tune = ["tune", env, "--import", MODULE, "--preset", start, "--minutes", minutes, "--jobs", 1]
    tune += ["--set", "device=cpu", "--out", folder / "tune"]
    zoo = ["zoo", "train", "--env", env, "--gym-packages", MODULE, "--conf-file", start, "--optimize"]
    # With its default of one evaluation in a run this short, its pruner could stop nothing.
    zoo += ["--n-evaluations", 3, "--eval-episodes", EPISODES[env], "--n-trials", 10_000, "--seed", 0]
    zoo += ["--storage", folder / "zoo.log", "--study-name", "zoo", "-f", folder / "zoo", "--device", "cpu"]
    with ExitStack() as running:

        def launch(arguments: list[Any]) -> subprocess.Popen:
            log = running.enter_context((folder / f"{arguments[0]}.txt").open("w"))
            command = [sys.executable, "-m", "sb3_double_dueling", *map(str, arguments)]
            one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
            process = running.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=one_thread))
            running.callback(process.kill)
            return process

        began, ours, theirs = time.monotonic(), launch(tune), launch(zoo)
        failed = ours.wait()
        used = (time.monotonic() - began) / 60
        time.sleep(0 if failed else 60 * max(minutes - used, 0))
        if failed or theirs.poll() is not None:
            raise RuntimeError((folder / f"{'tune' if failed else 'zoo'}.txt").read_text()[-3000:])
    return {"tune_minutes": used, "zoo_minutes": max(minutes, used)}


def zoo_winner(folder: Path) -> tuple[dict[str, Any], int]:
    """The settings of its best finished trial, if it has one, and how many trials ended."""
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

    journal = optuna.storages.journal.JournalFileBackend(str(folder / "zoo.log"))
    study = optuna.load_study(study_name="zoo", storage=optuna.storages.JournalStorage(journal))
    ended = [trial for trial in study.trials if trial.state.is_finished()]
    has_best = any(trial.state is optuna.trial.TrialState.COMPLETE for trial in ended)
    return HYPERPARAMS_CONVERTER["dqn"](study.best_params) if has_best else {}, len(ended)


def tune_summary(folder: SearchFolder) -> dict[str, Any]:
    """With the start's score, which ``tune`` has measured on fresh seeds of its own."""
    plan = folder.study()
    winner = plan["comparisons"][-1]["trial"]
    verdict = Verdict(winner, Results(folder.comparison(winner)))
    start, said = pd.Series(verdict.scores(START)).mean(), f"{verdict.headline} {verdict.detail}"
    return {"start": start, "tune_trials": len(plan["trials"]), "tune_verdict": said}


def contest(env: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    if not (times := folder / "minutes.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # half a race cannot go on fairly
        folder.mkdir(parents=True)
        start = load_config(env, "sb3", overrides={"n_timesteps": args.steps})
        write_settings(folder / "start.yml", start, "SB3's defaults")
        times.write_text(json.dumps(race(env, folder, args.minutes)))
    row = {
        "env": env,
        "steps": args.steps,
    } | json.loads(times.read_text())
    zoo, row["zoo_trials"] = zoo_winner(folder)
    row |= tune_summary(SearchFolder(folder / "tune"))
    # `tune` takes its seeds from 1,000 up, and the zoo does not seed its trials.
    results = compare(
        env,
        {"tune": folder / "tune" / "best.yml", "zoo": zoo},
        folder / f"fresh-{args.seeds}",
        hyperparams=folder / "start.yml",
        imports=[MODULE],
        max_seeds=args.seeds,
        evaluations=1,
        gap_kwargs={"n_states": min(args.steps // 20, 2_000), "tolerance": 0.99},
        descriptive=True,
        jobs=args.jobs,
    )
    if results.failures:
        raise RuntimeError(next(iter(results.failures.values())))
    effect = results.effects["", "score"]["tune vs zoo"]
    row |= {"seeds": effect.seeds} | results.scores.set_index("arm")["score"].to_dict()
    return row | {"low": effect.low, "high": effect.high, "sign": effect.sign, "zoo_settings": zoo}


def table(rows: pd.DataFrame) -> str:
    headings = "Env | Start | Zoo | `tune` | `tune` minus zoo | Verdict"
    lines = [f"| {headings} | Trials: zoo, `tune` | Minutes: zoo, `tune` |", "|---" * 8 + "|"]
    for row in rows.to_dict("records"):
        cells = [row["env"], *(number(row[arm]) for arm in ARMS)]
        cells += [with_interval(row["tune"] - row["zoo"], row["low"], row["high"], "+")]
        verdict = {1: "`tune` is better", 0: "Indistinguishable", -1: "The zoo is better"}[row["sign"]]
        cells += [verdict if row["zoo_trials"] else "The zoo finished no trial"]
        cells += [
            "{zoo_trials}, {tune_trials}".format(**row),
            "{zoo_minutes:.1f}, {tune_minutes:.1f}".format(**row),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {MODULE}", description=__doc__)
    parser.add_argument("--envs", nargs="+", default=list(EPISODES), choices=list(EPISODES))
    parser.add_argument("--minutes", type=float, default=5, help="for each search")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=10, help="the most fresh seeds for each winner")
    parser.add_argument("--jobs", type=int, default=-1, help="processes for the fresh seeds")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "tuning.csv")
    parser.add_argument("--out", type=Path, default=Path("runs/tuning-benchmark"), help="for the searches")
    args = parser.parse_args()
    rows = pd.read_csv(args.results).to_dict("records") if args.results.exists() else []
    for env in args.envs:
        folder = args.out / f"{env}-{args.steps}-steps-{args.minutes:g}-minutes"
        rows = [row for row in rows if row["env"] != env] + [contest(env, folder, args)]
        pd.DataFrame(rows).to_csv(args.results, index=False, float_format="%.5g")
    print(table(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
