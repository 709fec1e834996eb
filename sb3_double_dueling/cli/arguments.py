"""Options that several commands share."""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_double_dueling.common.rules import count
from sb3_double_dueling.presets import ALGOS

if TYPE_CHECKING:
    from sb3_double_dueling.config import Config


def whole_number(low: int, high: int = 10**12) -> Callable[[str], int]:
    """An argparse type that takes 100000, 100_000 and 1e5 alike."""
    rule = count(low, high)

    def integer(text: str) -> int:
        if text.endswith(".000") or not rule.accepts(float(text)):  # 50.000 is not 50
            raise argparse.ArgumentTypeError(f"give {rule.expected}, not {text!r}")
        return int(float(text))

    return integer


seed_number = whole_number(0, 2**31 - 1)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=device, default="auto", help="auto (the default), cpu, cuda, ...")


def device(text: str) -> str:
    if text != "auto":
        import torch

        try:
            torch.empty(0, device=text)
        except (RuntimeError, AssertionError) as error:
            raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from error
    return text


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that :func:`config_from_arguments` reads. The command adds the positional ``env``."""
    add = parser.add_argument_group("env and hyperparameters").add_argument
    add(
        "--algo",
        choices=list(ALGOS),
        help="Double Dueling DQN or QR-DQN (default: as the preset or file says, else dddqn)",
    )
    source = (
        "a preset's name, or a YAML file of hyperparameters in rl_zoo3's format (default: the env's "
        "preset, else the general-purpose `recipe`)"
    )
    add("--preset", "--hyperparams", dest="hyperparams", metavar="NAME_OR_FILE", help=source)
    for flag, dest, metavar, text in [
        (
            "--set",
            "overrides",
            "KEY=VALUE",
            "override one hyperparameter, like gamma=0.9 or policy_kwargs.net_arch=[32,32]",
        ),
        ("--env-arg", "env_args", "KEY=VALUE", "a keyword argument for the env"),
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


def add_saved_model_arguments(parser: argparse.ArgumentParser, writes: bool = True) -> None:
    """Add the options that ``SavedModel.open`` reads, and ``--force`` for a command that writes a file."""
    parser.add_argument(
        "model", type=user_path, help="a saved model (also of stock DQN or QRDQN), or a run folder"
    )
    parser.add_argument("env", nargs="?", help="an env id (default: the one that the model was trained on)")
    parser.add_argument("--seed", type=seed_number, default=0, help="the env's seed (default: 0)")
    parser.add_argument(
        "--vec-normalize",
        metavar="FILE",
        help="saved VecNormalize statistics, or `none` (default: those saved with the model)",
    )
    if writes:
        parser.add_argument("--force", action="store_true", help="replace the output file if it exists")
    add_device_argument(parser)
    add_config_arguments(parser)


def check_output(path: Path, suffixes: tuple[str, ...], force: bool) -> None:
    """Refuse an output file before the work that would fill it."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if path.exists() and not force:
        raise ValueError(f"{path} exists. Choose another name, or replace it with --force.")


def folder_name(env_id: str) -> str:
    return re.sub(r"[^\w.-]", "-", env_id.rpartition(":")[2])


def user_path(text: str) -> Path:
    """An argparse type. Shells leave the ``~`` of ``--out=~/runs`` as it is."""
    return Path(text).expanduser()
