"""The options by which every command chooses an env's settings."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_double_dueling.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that :func:`config_from_arguments` reads. The command adds the positional ``env``."""
    group = parser.add_argument_group("env and hyperparameters")
    group.add_argument(
        "--algo", choices=["dddqn", "ddqrdqn"], help="default: the preset's or file's, else dddqn"
    )
    group.add_argument(
        "--preset",
        "--hyperparams",
        dest="hyperparams",
        metavar="NAME_OR_FILE",
        help="a preset, or a YAML file in rl_zoo3's format (default: the env's preset, else SB3's defaults)",
    )
    for flag, dest, metavar, text in [
        (
            "--set",
            "overrides",
            "KEY=VALUE",
            "a hyperparameter, like gamma=0.9 or policy_kwargs.net_arch=[32,32]",
        ),
        ("--env-arg", "env_args", "KEY=VALUE", "an argument of the env"),
        ("--wrapper", "wrappers", "CLASS", "an env wrapper's dotted path, or 'PATH: {argument: value}'"),
        ("--import", "imports", "MODULE", "a module to import first, such as one that registers the env"),
    ]:
        group.add_argument(
            flag, dest=dest, metavar=metavar, action="append", default=[], help=f"{text}; repeatable"
        )


def config_from_arguments(args: argparse.Namespace) -> "Config":
    """The config for ``args.env`` and the options of :func:`add_config_arguments`."""
    from sb3_double_dueling.config import load_config
    from sb3_double_dueling.config.parsing import read_value

    return load_config(
        args.env,
        args.hyperparams,
        args.algo,
        _assignments("--set", args.overrides),
        env_kwargs=_assignments("--env-arg", args.env_args),
        wrappers=[read_value(wrapper) for wrapper in args.wrappers],
        imports=args.imports,
    )


def split_assignment(flag: str, text: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not key or not value:
        raise ValueError(f"{flag} takes KEY=VALUE, not {text!r}.")
    return key, value


def _assignments(flag: str, texts: Iterable[str]) -> dict[str, Any]:
    from sb3_double_dueling.config.parsing import read_value

    return {key: read_value(value) for key, value in (split_assignment(flag, text) for text in texts)}
