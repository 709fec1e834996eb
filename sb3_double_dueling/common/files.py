"""Reading and writing files so that no failure destroys an older one."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

#: What SB3's ``save`` and ``load`` take.
PathOrFile = str | Path | io.BufferedIOBase


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Give a binary file that replaces ``path`` in one step, once it is whole and on disk."""
    target = Path(path).resolve()  # write through a link, as open() would
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file in it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "x+b") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _with_suffix(path: str | Path, suffix: str) -> Path:
    # SB3 takes the ".99" of "run_0.99" for a suffix, so a model and its buffer get the same name.
    return Path(path) if str(path).lower().endswith(suffix) else Path(f"{Path(path)}{suffix}")


@contextmanager
def open_to_save(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Open ``path`` with its suffix for an atomic write. An open file is passed through."""
    if isinstance(path, str | Path):
        with atomic_write(_with_suffix(path, suffix)) as file:
            yield file
    else:
        yield path


@contextmanager
def open_to_load(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Open what :func:`open_to_save` wrote for ``path``, or else the file of exactly that name."""
    if not isinstance(path, str | Path):
        yield path
        return
    found = next((name for name in (_with_suffix(path, suffix), Path(path)) if name.is_file()), None)
    if found is None:
        raise FileNotFoundError(f"There is no file {path}, with or without {suffix}. Check the path.")
    with open(found, "rb") as file:
        yield file


def check_format_version(found: int, known: int, what: str) -> None:
    """Refuse a file from a later release."""
    if found > known:
        raise ValueError(
            f"{what} has format version {found}, and this release reads up to {known}. "
            "Upgrade sb3_double_dueling to open it."
        )
