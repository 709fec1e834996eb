"""Rebuild a study's report, figures, CSV files and TensorBoard runs from the runs in its folder."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="a folder that `compare` or `ablate` wrote, finished or not"
    )


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.experiments.report.page import closing_words, write_report
    from sb3_double_dueling.experiments.results import Results

    write_report(results := Results(args.folder))
    print(closing_words(results))
    return 0
