"""Find out whether Double and Dueling help on an env: train the 2x2 over seeds and write a report."""

import argparse
import sys

from sb3_double_dueling.cli.arguments import folder_name, whole_number
from sb3_double_dueling.cli.options import add_config_arguments, config_from_arguments, split_assignment
from sb3_double_dueling.cli.report import print_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="an env id, or module:id")
    parser.add_argument("--out", metavar="DIR", help="the study's folder (default: runs/ablate-ENV)")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="seeds a variant (default: 5)")
    parser.add_argument(
        "--steps", type=whole_number(1), metavar="N", help="env steps a run (default: n_timesteps)"
    )
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="stop a run sooner, after this many episodes"
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        default=["dqn", "double", "dueling", "both"],
        metavar="NAME",
        help="any of dqn, double, dueling and both (default: all)",
    )
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="repeat the study for each value of one setting, like gamma=0.9,0.99 or env_kwargs.noise=0,1",
    )
    parser.add_argument(
        "--evaluations", type=int, default=10, metavar="N", help="measurements a run (default: 10)"
    )
    parser.add_argument(
        "--jobs", type=int, default=-1, metavar="N", help="runs at once (default: one a core)"
    )
    parser.add_argument("--dask", metavar="ADDRESS", help="run on the Dask cluster that has this scheduler")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.config.parsing import read_values
    from sb3_double_dueling.experiments import ablate

    sweep = [split_assignment("--sweep", text) for text in args.sweep]
    if len(sweep) > 1:
        raise ValueError("A study sweeps one setting: give --sweep once, like --sweep gamma=0.9,0.99.")
    try:
        results = ablate(
            config_from_arguments(args),
            args.out or f"runs/ablate-{folder_name(args.env)}",
            seeds=args.seeds,
            steps=args.steps,
            episodes=args.episodes,
            variants=" ".join(args.variants).replace(",", " ").lower().split(),
            sweep={key: read_values(text) for key, text in sweep},
            evaluations=args.evaluations,
            jobs=args.jobs,
            dask=args.dask,
        )
    except KeyboardInterrupt:
        print(
            "Interrupted. Finished runs are saved: repeat the command to complete the rest.", file=sys.stderr
        )
        return 130
    print_results(results)
    return 1 if results.failures else 0
