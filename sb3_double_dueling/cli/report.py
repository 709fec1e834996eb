"""Rebuild a study's report, CSV files and TensorBoard runs from the runs in its folder."""

import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that `ablate` wrote, finished or not")


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.experiments.report.page import write_report
    from sb3_double_dueling.experiments.results import Results

    print_results(write_report(Results(args.folder)).parent)
    return 0


def print_results(folder: Path) -> None:
    from sb3_double_dueling.experiments.report.verdict import summary
    from sb3_double_dueling.experiments.results import Results

    print(f"{summary(Results(folder))}\n\nReport: {folder / 'report.html'}")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")
