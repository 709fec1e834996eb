"""Evaluate a saved model: its mean return with a confidence interval, and a random policy's."""

import argparse
from contextlib import closing

from sb3_double_dueling.cli.arguments import add_saved_model_arguments, whole_number
from sb3_double_dueling.gap.result import N_STREAMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model_arguments(parser, writes=False)
    parser.add_argument("--episodes", type=whole_number(1), default=100, metavar="N", help="default: 100")
    parser.add_argument(
        "--max-episode-steps",
        type=whole_number(1),
        metavar="N",
        help="cut an episode off after this many steps (default: 30,000)",
    )


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.cli.saved import SavedModel
    from sb3_double_dueling.evaluation.episodes import MAX_EPISODE_STEPS
    from sb3_double_dueling.evaluation.score import evaluate

    saved, limit = SavedModel.open(args), args.max_episode_steps or MAX_EPISODE_STEPS
    agent, env = saved.make_env(args.seed, min(args.episodes, N_STREAMS))
    with closing(env):
        print(f"Scoring {saved.path} on {saved.describe_env()}")
        print(evaluate(agent, env, args.episodes, args.seed, max_episode_steps=limit))
    return 0
