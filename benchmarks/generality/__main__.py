"""One recipe on 15 tasks with no tuning, beside stock DQN and PPO at their defaults.

A score is 0 for random play and 1 for the task's reference. Runs that are already in the results file are not
repeated, so delete the recipe's rows after a change to it. `--arms recipe --tasks images` runs two more.
"""

import argparse
import csv
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from joblib import Parallel, delayed

from sb3_double_dueling.config.parsing import read_value

from .arms import ARMS, STEPS, train_and_play
from .scoring import scales, score
from .tasks import GROUPS, TASKS, VECTOR_TASKS

#: For the final figures alone. Tune on others, and give a recipe that has changed new ones.
SEEDS = {"recipe": range(105, 110), "DQN": range(100, 105), "PPO": range(100, 105)}
RESULTS = Path(__file__).parents[1] / "results" / "generality.csv"


class Run(NamedTuple):
    task: str
    arm: str
    seed: int
    steps: int
    #: The recipe's overrides, as KEY=VALUE with semicolons between.
    settings: str


COLUMNS = (*Run._fields, "mean_return", "score", "seconds")


def execute(run: Run) -> list[object]:
    pairs = (text.split("=", 1) for text in run.settings.split(";") if text)
    overrides = {key: read_value(value) for key, value in pairs}
    mean_return, seconds = train_and_play(run.task, run.arm, run.seed, run.steps, overrides)
    return [*run, f"{mean_return:.6g}", f"{score(run.task, mean_return):.4f}", f"{seconds:.1f}"]


def read_results(path: Path) -> pd.DataFrame:
    """The finished runs, indexed by :class:`Run`."""
    results = pd.read_csv(path, keep_default_na=False) if path.exists() else pd.DataFrame(columns=COLUMNS)
    return results.drop_duplicates(list(Run._fields)).set_index(list(Run._fields))


def append(path: Path, row: Sequence[object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([row] if file.tell() else [COLUMNS, row])


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"


def table(results: pd.DataFrame, runs: Sequence[Run]) -> str:
    """Those of ``runs`` that have finished. An arm gets its mean and minimum once it has every task."""
    results = results[results.index.isin(runs)].reset_index()
    tasks, arms = list(dict.fromkeys(run.task for run in runs)), list(dict.fromkeys(run.arm for run in runs))
    n_seeds = len(runs) // (len(tasks) * len(arms))
    head = ["Task", "Random", "Reference", *arms, "Recipe's mean return", "Its worst"]
    rows = [head, ["---"] * len(head)]
    for task in tasks:
        own, ends = results[results.task == task], scales().loc[task]
        row = [task + " (held out)" * TASKS[task].held_out, _figure(ends.random), _figure(ends.reference)]
        for arm in arms:
            scores = own.score[own.arm == arm]
            so_far = f" ({len(scores)} of {n_seeds})" if len(scores) < n_seeds else ""
            row.append(f"{scores.mean():.2f}{so_far}" if len(scores) else "")
        returns = own.mean_return[own.arm == "recipe"]
        rows.append(row + ([_figure(returns.mean()), _figure(returns.min())] if len(returns) else ["", ""]))
    means = [results[results.arm == arm].groupby("task").score.mean() for arm in arms]
    for name, summary in (("Mean", pd.Series.mean), ("Minimum", pd.Series.min)):
        cells = [f"{summary(scores):.3f}" if len(scores) == len(tasks) else "" for scores in means]
        rows.append([f"**{name}**", "", "", *cells, "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def setting(text: str) -> str:
    key, _, value = text.partition("=")
    if not key or not value or ";" in text:
        raise argparse.ArgumentTypeError(f"expected one KEY=VALUE, not {text!r}")
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generality", description=__doc__)
    add = parser.add_argument
    add("--arms", nargs="+", default=ARMS, choices=ARMS)
    add("--tasks", nargs="+", default=list(VECTOR_TASKS), choices=[*GROUPS, *TASKS])
    add("--seeds", nargs="+", type=int, help="default: those of the final figures; tune on others")
    add("--steps", type=int, default=STEPS)
    add(
        "--set",
        action="append",
        type=setting,
        default=[],
        metavar="KEY=VALUE",
        help="of the recipe; repeatable",
    )
    add("--jobs", type=int, default=1, help="runs at a time")
    add("--out", type=Path, default=RESULTS, help="the results file")
    add("--table", action="store_true", help="only print the table")
    args = parser.parse_args(argv)

    tasks = [task for name in args.tasks for task in GROUPS.get(name, [name])]
    if set(tasks) - set(VECTOR_TASKS) and set(args.arms) != {"recipe"}:
        parser.error("only the recipe runs on images: add --arms recipe")
    settings = ";".join(sorted(args.set))
    runs = [
        Run(task, arm, seed, args.steps, settings if arm == "recipe" else "")
        for arm in dict.fromkeys(args.arms)
        for seed, task in dict.fromkeys(product(args.seeds or SEEDS[arm], tasks))
    ]
    if not args.table:
        done = set(read_results(args.out).index)
        parallel = Parallel(args.jobs, return_as="generator_unordered", batch_size=1)
        for row in parallel(delayed(execute)(run) for run in runs if run not in done):
            append(args.out, row)
            print(*row, flush=True)
    print(table(read_results(args.out), runs))


if __name__ == "__main__":
    main()
