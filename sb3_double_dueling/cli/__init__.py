"""Train, measure and compare Double and Dueling DQN agents."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from gymnasium.error import DependencyNotInstalled

from sb3_double_dueling import __version__

PROGRAM = "sb3-double-dueling"
# Each is a module here, with a docstring for its help, `add_arguments(parser)` and `run(args)`.
COMMANDS = ("train", "gap", "watch", "ablate", "report", "zoo")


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
        print(f"{PROGRAM} {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{PROGRAM} {args.command}: interrupted", file=sys.stderr)
        return 130
