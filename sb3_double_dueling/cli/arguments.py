"""Options that several commands share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from sb3_double_dueling.cli.options import add_config_arguments
from sb3_double_dueling.common.rules import count


def whole_number(low: int, high: int = 10**12) -> Callable[[str], int]:
    """An argparse type that takes 100000, 100_000 and 1e5 alike."""
    rule = count(low, high)

    def number(text: str) -> int:
        if text.endswith(".000") or not rule.accepts(float(text)):  # 50.000 is not 50
            raise argparse.ArgumentTypeError(f"give {rule.expected}, not {text!r}")
        return int(float(text))

    return number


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


def add_saved_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that ``SavedModel.open`` reads."""
    parser.add_argument("model", type=user_path, help="a .zip of ours, DQN's or QRDQN's, or a run folder")
    parser.add_argument("env", nargs="?", help="an env id (default: the one that the model was trained on)")
    parser.add_argument("--seed", type=seed_number, default=0, help="the env's seed (default: 0)")
    parser.add_argument(
        "--vec-normalize",
        metavar="FILE",
        help="saved VecNormalize statistics, or `none` (default: those saved with the model)",
    )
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
