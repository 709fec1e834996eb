"""Run rl_zoo3's train or enjoy script, with --algo dddqn and ddqrdqn added."""

import argparse
import sys
from importlib import import_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", choices=["train", "enjoy"])
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="passed on to the script: see `zoo train -h`"
    )


def run(args: argparse.Namespace) -> int:
    try:
        from sb3_double_dueling.zoo import register

        script = import_module(f"rl_zoo3.{args.script}")
    except ModuleNotFoundError as error:
        raise ValueError(f'{error}. Install rl_zoo3 with: pip install "sb3-double-dueling[zoo]"') from error

    register()
    # The scripts read only sys.argv. A later --algo goes over this one; their own default is PPO.
    original = sys.argv
    sys.argv = [f"sb3-double-dueling zoo {args.script}", "--algo", "dddqn", *args.arguments]
    try:
        getattr(script, args.script)()
    except AssertionError as error:
        # `enjoy` asserts that the run exists. Any other assertion needs its traceback.
        if not str(error).endswith("folder was not found"):
            raise
        raise ValueError(f"{error}. Check --algo, and give the folder of the runs with -f.") from error
    finally:
        sys.argv = original
    return 0
