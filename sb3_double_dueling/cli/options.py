"""The options by which every command chooses an env's settings."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sb3_double_dueling.presets import ALGOS

if TYPE_CHECKING:
    from sb3_double_dueling.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that :func:`config_from_arguments` reads. The command adds the positional ``env``."""
    add = parser.add_argument_group("env and hyperparameters").add_argument
    add("--algo", choices=list(ALGOS), help="default: the preset's or file's, else dddqn")
    source = "a preset, or a YAML file in rl_zoo3's format (default: the env's preset, else SB3's defaults)"
    add("--preset", "--hyperparams", dest="hyperparams", metavar="NAME_OR_FILE", help=source)
    for flag, dest, metavar, text in [
        ("--set", "overrides", "KEY=VALUE", "a setting, like gamma=0.9 or policy_kwargs.net_arch=[32,32]"),
        ("--env-arg", "env_args", "KEY=VALUE", "an argument of the env"),
        ("--wrapper", "wrappers", "CLASS", "an env wrapper's dotted path, or 'PATH: {argument: value}'"),
        ("--import", "imports", "MODULE", "a module to import first, such as one that registers the env"),
    ]:
        add(flag, dest=dest, metavar=metavar, action="append", default=[], help=f"{text}; repeatable")


def config_from_arguments(args: argparse.Namespace) -> "Config":
    """The config for ``args.env`` and the options of :func:`add_config_arguments`."""
    from sb3_double_dueling.config import load_config
    from sb3_double_dueling.config.parsing import read_value

    return load_config(
        args.env,
        args.hyperparams,
        args.algo,
        {key: read_value(text) for key, text in assignments("--set", args.overrides)},
        env_kwargs={key: read_value(text) for key, text in assignments("--env-arg", args.env_args)},
        wrappers=[read_value(wrapper) for wrapper in args.wrappers],
        imports=args.imports,
    )


def assignments(flag: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not key or not value:
            raise ValueError(f"{flag} takes KEY=VALUE, not {text!r}.")
        yield key, value
