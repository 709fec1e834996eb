"""Compare hyperparameters or algorithms on an env, adding seeds until the result is clear."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from sb3_double_dueling.cli.arguments import add_config_arguments, assignments, folder_name, whole_number
from sb3_double_dueling.presets import PRESETS, RECIPE

if TYPE_CHECKING:
    from sb3_double_dueling.experiments.results import Results

# The options that are arguments of `compare`, which has the defaults.
_NUMBERS = {
    "seeds": "run exactly this many seeds, and test the difference once",
    "max_seeds": "otherwise test after 5, 10, 20, ... seeds, up to this many (default: 40 or more)",
    "first_seed": "the first seed (default: 0)",
    "steps": "timesteps per run (default: n_timesteps)",
    "episodes": "stop a run after this many episodes, if that comes first",
    "evaluations": "evaluations per run (default: 10)",
}
_OTHERS = ("margin", "keep_models", "resume", "populations", "jobs", "dask", "hyperparams", "algo", "imports")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_arguments(parser)
    arm = (
        "one configuration to compare: a name and its hyperparameters, like `--arm low gamma=0.9`; the "
        "name may also be a preset, a YAML file or an algorithm such as PPO"
    )
    parser.add_argument("--arm", nargs="+", action="append", metavar=("NAME", "KEY=VALUE"), help=arm)
    parser.add_argument("--descriptive", action="store_true", help="run even with too few seeds to test")


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="an env id, or module:id")
    add("--out", metavar="DIR", help="the study's folder (default: runs/COMMAND-ENV)")
    for name, text in _NUMBERS.items():
        add(f"--{name.replace('_', '-')}", type=whole_number(0), metavar="N", help=text)
    add(
        "--margin",
        type=float,
        metavar="SCORE",
        help="the largest difference in score that does not matter (default: 5%% of the score)",
    )
    sweep = "values to compare, like gamma=0.9,0.99 or env_kwargs.noise=0,1; repeat it for a grid"
    add("--sweep", action="append", default=[], metavar="KEY=A,B", help=sweep)
    add("--resume", action="store_true", help="reuse finished runs even if the env may have changed")
    add("--keep-models", action="store_true", help="save each run's model in DIR/models")
    add(
        "--no-populations",
        dest="populations",
        action="store_false",
        help="train one run at a time in each process, instead of many together",
    )
    add("--jobs", type=int, metavar="N", help="worker processes (default: one per core)")
    add("--dask", metavar="ADDRESS", help="run on the Dask cluster that has this scheduler")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.experiments.arms import STOCK
    from sb3_double_dueling.experiments.comparison import compare

    arms: dict[str, dict[str, Any]] = {}
    for name, *settings in args.arm or ():
        if name in arms or "=" in name:
            raise ValueError(
                f"Each --arm starts with a name of its own, like `--arm low gamma=0.9`: {name!r}."
            )
        algo = next((algo for algo in STOCK if algo.lower() == name.lower()), None)
        start = {"algo": algo} if algo else {}
        if name in (*PRESETS, RECIPE) or name.endswith((".yml", ".yaml")):
            start = {"preset": name}
        arm = start | _values("--arm", settings)
        if twin := next((other for other in arms if repr(arms[other]) == repr(arm)), None):
            raise ValueError(
                f"The arms {twin!r} and {name!r} have the same settings. Give one its own, like `--arm low "
                f"gamma=0.9`, or name a YAML file or one of {', '.join([RECIPE, *PRESETS, *STOCK])}."
            )
        arms[name] = arm
    return run_study(partial(compare, arms=arms or None, descriptive=args.descriptive), args)


def run_study(study: Callable[..., "Results"], args: argparse.Namespace) -> int:
    from sb3_double_dueling.config.parsing import read_value
    from sb3_double_dueling.experiments.report.page import closing_words

    given = {name: value for name in (*_NUMBERS, *_OTHERS) if (value := getattr(args, name)) is not None}
    given["sweep"] = _values("--sweep", args.sweep, "[{}]")
    if len(given["sweep"]) < len(args.sweep):
        raise ValueError("Give all of a setting's values in one --sweep, like --sweep gamma=0.9,0.99.")
    given |= {
        "overrides": _values("--set", args.overrides),
        "env_kwargs": _values("--env-arg", args.env_args),
    }
    out = args.out or f"runs/{args.command}-{folder_name(args.env)}"
    try:
        results = study(args.env, out=out, wrappers=[*map(read_value, args.wrappers)], **given)
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved: repeat the command to do the rest.", file=sys.stderr)
        return 130
    sys.stderr.write(next(iter(results.failures.values()), ""))
    print(closing_words(results))
    return 1 if results.failures else 0


def _values(flag: str, texts: list[str], form: str = "{}") -> dict[str, Any]:
    from sb3_double_dueling.config.parsing import read_value

    return {key: read_value(form.format(text)) for key, text in assignments(flag, texts)}
