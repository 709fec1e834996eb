"""Find out whether Double and Dueling help on an env: train the 2x2 over seeds and write a report."""

import argparse
import sys

from sb3_double_dueling.cli.arguments import (
    add_config_arguments,
    assignments,
    config_from_arguments,
    folder_name,
    whole_number,
)

# The options that are arguments of `ablate`, which has the defaults.
_NUMBERS = {
    "seeds": "seeds a variant (default: 5)",
    "steps": "env steps a run (default: n_timesteps)",
    "episodes": "stop a run sooner, after this many episodes",
    "evaluations": "measurements a run (default: 10)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="an env id, or module:id")
    add("--out", metavar="DIR", help="the study's folder (default: runs/ablate-ENV)")
    for name, text in _NUMBERS.items():
        add(f"--{name}", type=whole_number(1), metavar="N", help=text)
    add("--variants", nargs="+", metavar="NAME", help="any of dqn, double, dueling and both (default: all)")
    sweep = "repeat the study for each value of one setting, like gamma=0.9,0.99 or env_kwargs.noise=0,1"
    add("--sweep", action="append", default=[], metavar="KEY=A,B", help=sweep)
    add("--resume", action="store_true", help="reuse finished runs even if the env may have changed")
    add("--jobs", type=int, metavar="N", help="runs at once (default: one a core)")
    add("--dask", metavar="ADDRESS", help="run on the Dask cluster that has this scheduler")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.config.parsing import read_value
    from sb3_double_dueling.experiments.ablation import ablate
    from sb3_double_dueling.experiments.report.page import closing_words

    if len(args.sweep) > 1:
        raise ValueError("A study sweeps one setting: give --sweep once, like --sweep gamma=0.9,0.99.")
    given = {name: getattr(args, name) for name in (*_NUMBERS, "resume", "jobs", "dask")}
    given["variants"] = args.variants and " ".join(args.variants).replace(",", " ").lower().split()
    given["sweep"] = {key: read_value(f"[{text}]") for key, text in assignments("--sweep", args.sweep)}
    config, out = config_from_arguments(args), args.out or f"runs/ablate-{folder_name(args.env)}"
    try:
        results = ablate(config, out, **{name: value for name, value in given.items() if value is not None})
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved: repeat the command to do the rest.", file=sys.stderr)
        return 130
    sys.stderr.write(next(iter(results.failures.values()), ""))
    print(closing_words(results))
    return 1 if results.failures else 0
