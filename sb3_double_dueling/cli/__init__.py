"""Train, measure and compare Double and Dueling DQN agents."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from gymnasium.error import DependencyNotInstalled

from sb3_double_dueling import __version__

PROGRAM = "sb3-double-dueling"
# Each is a module here, with a docstring for its help, `add_arguments(parser)` and `run(args)`.
COMMANDS = ("train", "evaluate", "gap", "watch", "export", "compare", "ablate", "tune", "report", "zoo")
_LIBRARIES = sys.stdlib_module_names | {
    *("sb3_double_dueling", "stable_baselines3", "sb3_contrib", "rl_zoo3", "gymnasium", "ale_py", "minatar"),
    *("torch", "numpy", "pandas", "matplotlib", "PIL", "yaml", "cloudpickle", "tensorboard", "optuna"),
    *("joblib", "filelock", "dask", "distributed", "tornado"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def print_findings(findings: Sequence[object]) -> None:
    print("", "\n".join(map(str, findings)) or "The diagnosis found nothing to change.", "", sep="\n")


def is_from_user_code(error: BaseException | None) -> bool:
    """Whether an error, or one that caused it, passed through code that is not ours or a library's."""
    if error is None:
        return False
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if {module.partition(".")[0] for module in modules} - _LIBRARIES:
        return True
    return is_from_user_code(error.__cause__ if error.__suppress_context__ else error.__context__)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    :param argv: The arguments after the program's name. By default, the process's.
    """
    args = build_parser().parse_args(argv)
    # `python -m` finds the user's modules in the current folder. So should the installed command.
    sys.path.append(os.getcwd())
    try:
        return args.run(args)
    # NotImplementedError is how SB3 refuses an observation space.
    except (ValueError, OSError, NotImplementedError, DependencyNotInstalled) as error:
        if is_from_user_code(error):
            raise
        print(f"{PROGRAM} {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{PROGRAM} {args.command}: interrupted", file=sys.stderr)
        return 130
