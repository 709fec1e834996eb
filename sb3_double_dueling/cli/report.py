"""Rebuild a study's report, CSV files and TensorBoard runs from the runs in its folder."""

import argparse
import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_double_dueling.experiments.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that `ablate` wrote, finished or not")


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.experiments.report.page import write_report
    from sb3_double_dueling.experiments.results import Results

    results = Results(args.folder)
    write_report(results)
    print_results(results)
    return 0


def print_results(results: "Results") -> None:
    from sb3_double_dueling.experiments.report.verdict import summary

    print(summary(results))
    print(f"\nReport: {results.path / 'report.html'}")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(results.path / 'tensorboard'))}")
