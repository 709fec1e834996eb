"""Find out whether Double and Dueling help on an env, by comparing DQN, Double, Dueling and both."""

import argparse
from functools import partial

from sb3_double_dueling.cli.compare import add_study_arguments, run_study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_arguments(parser)
    names = ["dqn", "double", "dueling", "both"]
    text = f"any of {', '.join(names)} (default: all)"
    parser.add_argument("--variants", nargs="+", default=names, metavar="NAME", help=text)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.experiments.comparison import ablate

    return run_study(
        partial(ablate, variants=" ".join(args.variants).replace(",", " ").lower().split()), args
    )
