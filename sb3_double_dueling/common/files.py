"""Reading and writing files so that no failure destroys an older one."""

import io
import os
import pickle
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
    return Path(path) if str(path).lower().endswith(suffix) else Path(f"{Path(path)}{suffix}")


def _kind(path: Path) -> str | None:
    """Whether a file holds a zip or a pickle, whatever its name."""
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        return {b"P": ".zip", pickle.PROTO: ".pkl"}.get(file.read(1))


@contextmanager
def open_to_save(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Open ``path`` for an atomic write, under the name that SB3 would use. An open file passes through."""
    if not isinstance(path, str | Path):
        yield path
        return
    name = Path(path)
    # SB3 takes the ".99" of "run_0.99" for a suffix, and would write a buffer over its model.
    is_free = not name.is_dir() and _kind(name) in (None, suffix)
    is_exact = name.suffix and is_free and suffix != ".ckpt"
    with atomic_write(name if is_exact else _with_suffix(name, suffix)) as file:
        yield file


@contextmanager
def open_to_load(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Open what :func:`open_to_save` last wrote for ``path``, or else the file of exactly that name."""
    if not isinstance(path, str | Path):
        yield path
        return
    found = [name for name in (_with_suffix(path, suffix), Path(path)) if name.is_file()]
    if not found:
        raise FileNotFoundError(f"There is no file {path}, with or without {suffix}. Check the path.")
    fitting = [name for name in found if _kind(name) == suffix]
    with open(max(fitting, key=os.path.getmtime, default=found[0]), "rb") as file:
        yield file


def check_format_version(found: int, known: int, what: str) -> None:
    """Refuse a file from a later release."""
    if found > known:
        raise ValueError(
            f"{what} has format version {found}, and this release reads up to {known}. "
            "Upgrade sb3_double_dueling to open it."
        )
