"""Measure and plot how much a saved model's Q-values overestimate, and diagnose its training."""

import argparse
from contextlib import closing
from itertools import count

from sb3_double_dueling.cli import is_from_user_code, print_findings
from sb3_double_dueling.cli.arguments import add_saved_model_arguments, check_output, user_path, whole_number
from sb3_double_dueling.gap.result import N_STREAMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model_arguments(parser)
    formats = "a .png, .svg or .pdf (default: a new .png beside the model)"
    parser.add_argument("--plot", type=user_path, metavar="FILE", help=formats)
    # Only what the user gives is passed on, so that the defaults stay the estimator's.
    group = parser.add_argument_group("measurement", argument_default=argparse.SUPPRESS)
    number = whole_number(1)
    group.add_argument(
        "--n-streams",
        type=number,
        metavar="N",
        help="parallel evaluation envs; more give a narrower confidence interval",
    )
    group.add_argument("--n-states", type=number, metavar="N", help="states to score in each evaluation env")
    group.add_argument("--max-steps", type=number, metavar="N", help="the maximum number of env steps")
    group.add_argument("--epsilon", type=float, help="the probability of a random action")


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.cli.saved import SavedModel
    from sb3_double_dueling.common.files import atomic_write
    from sb3_double_dueling.evaluation.diagnosis import MAX_STEPS, diagnose_on
    from sb3_double_dueling.gap.measure import complete_settings, measure, open_stage
    from sb3_double_dueling.gap.plot import calibration_figure

    if args.plot:
        check_output(args.plot, (".png", ".svg", ".pdf"), args.force)
    saved = SavedModel.open(args)
    given = {key: vars(args)[key] for key in ("n_streams", "n_states", "max_steps", "epsilon") if key in args}
    settings = complete_settings(seed=args.seed, **given)
    agent, env = saved.make_env(args.seed, min(settings["n_streams"], N_STREAMS))
    print(f"Measuring on {saved.describe_env()}")
    with closing(env), open_stage(agent, env, settings) as stage:
        result = measure(stage, settings)
        print(result.summary(omit=("Verdict",)))
        stage.model = saved.model  # for its settings: the agent, which has the statistics, still plays
        steps, greedy = min(result.steps, MAX_STEPS), None if settings["epsilon"] else result
        try:
            print_findings(diagnose_on(stage, args.seed, max_steps=steps, gap=greedy))
        except ValueError as error:  # such as a schedule that another Python saved
            if is_from_user_code(error):
                raise
            print(f"\nThere is no diagnosis. {error}\n")

    stem = saved.path.name.removesuffix(".zip")
    names = (saved.path.with_name(f"{stem}_gap{f'_{n}' if n > 1 else ''}.png") for n in count(1))
    plot = args.plot or next(name for name in names if not name.exists())
    with atomic_write(plot) as file:
        calibration_figure(result).savefig(file, format=plot.suffix[1:], dpi=150)
    print(f"Wrote {plot}")
    return 0
