"""Say whether a saved model overestimates its returns, and plot predicted against realized."""

import argparse
from functools import partial

from sb3_double_dueling.cli.arguments import (
    GAP_ENVS,
    add_saved_model_arguments,
    check_output,
    unused_path,
    user_path,
    whole_number,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model_arguments(parser)
    parser.add_argument(
        "--plot",
        type=user_path,
        metavar="FILE",
        help="a .png, .svg or .pdf (default: a new .png beside the model)",
    )
    # Only what the user gives is passed on, so that the defaults stay the estimator's.
    group = parser.add_argument_group("measurement", argument_default=argparse.SUPPRESS)
    number = whole_number(1)
    group.add_argument(
        "--n-streams",
        type=number,
        metavar="N",
        help=f"more narrow the interval; rounded up to a multiple of {GAP_ENVS}",
    )
    group.add_argument("--n-states", type=number, metavar="N", help="states scored in each stream")
    group.add_argument("--max-steps", type=number, metavar="N", help="the most env steps to spend")
    group.add_argument("--epsilon", type=float, help="the chance of a random action")


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.cli.saved import SavedAgent
    from sb3_double_dueling.common.files import atomic_write
    from sb3_double_dueling.gap import measure_prediction_gap
    from sb3_double_dueling.gap.plot import calibration_figure

    if args.plot:
        check_output(args.plot, (".png", ".svg", ".pdf"), args.force)
    agent = SavedAgent.open(args)
    print(f"Measuring on {agent.describe_env()}")
    settings = {
        key: vars(args)[key] for key in ("n_streams", "n_states", "max_steps", "epsilon") if key in args
    }
    make_env = partial(agent.make_env, args.seed, GAP_ENVS)
    result = measure_prediction_gap(agent.model, make_env, seed=args.seed, **settings)
    print(result.summary())

    plot = args.plot or unused_path(agent.path.with_name(f"{agent.path.name.removesuffix('.zip')}_gap.png"))
    with atomic_write(plot) as file:
        calibration_figure(result).savefig(file, format=plot.suffix[1:], dpi=150)
    print(f"Wrote {plot}")
    return 0
