"""Tune hyperparameters on an env, and check on fresh seeds that the winner is really better."""

import argparse
import sys

from sb3_double_dueling.cli.arguments import (
    add_config_arguments,
    config_from_arguments,
    folder_name,
    whole_number,
)

# The options that are arguments of `tune`, which has the defaults.
_NUMBERS = {
    "trials": "the total number of trials (default: 50, or what --minutes allows)",
    "steps": "timesteps per run (default: n_timesteps)",
    "max_seeds": "the most fresh seeds for the final comparison (default: 40)",
    "first_seed": "the lowest seed to use (default: 1000)",
}
_OTHERS = ("minutes", "space", "resume", "populations", "jobs", "dask")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="an env id, or module:id")
    add("--out", metavar="DIR", help="the search's folder (default: runs/tune-ENV)")
    add("--minutes", type=float, metavar="M", help="total time budget, including the final comparison")
    for name, text in _NUMBERS.items():
        add(f"--{name.replace('_', '-')}", type=whole_number(0), metavar="N", help=text)
    add(
        "--space",
        metavar="FILE",
        help="a YAML file that gives each hyperparameter a list of values or a range",
    )
    add("--resume", action="store_true", help="reuse finished runs even if the env may have changed")
    add("--no-populations", dest="populations", action="store_false", help="train runs one at a time")
    add("--jobs", type=int, metavar="N", help="worker processes (default: one per core)")
    add("--dask", metavar="ADDRESS", help="run on the Dask cluster that has this scheduler")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.experiments.tuning.tuner import tune

    start = config_from_arguments(args)
    given = {name: value for name in (*_NUMBERS, *_OTHERS) if (value := getattr(args, name)) is not None}
    out = args.out or f"runs/tune-{folder_name(args.env)}"
    try:
        tuning = tune(
            args.env, out, hyperparams=start.hyperparams, algo=start.algo, imports=start.imports, **given
        )
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved: repeat the command to do the rest.", file=sys.stderr)
        return 130
    if not tuning.verdict:
        sys.stderr.write(next(iter(tuning.failures.values()), ""))
    print(tuning)
    return 0 if tuning.verdict else 1
