"""The zip file of a model or a checkpoint: SB3's own, with a header and perhaps more entries."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import cloudpickle

from sb3_double_dueling.common.files import check_format_version

FORMAT_VERSION = 1
_HEADER = "sb3_double_dueling.json"


def add_entries(file: IO[bytes], entries: dict[str, Any]) -> None:
    """Add the header, and a pickle of each entry, to the zip that SB3 wrote."""
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(_HEADER, json.dumps({"format_version": FORMAT_VERSION}))
        for name, value in entries.items():
            with archive.open(f"{name}.pkl", "w", force_zip64=True) as entry:
                cloudpickle.dump(value, entry)


@contextmanager
def reading(name: Any, what: str) -> Iterator[None]:
    """Turn the errors of a damaged or foreign file into one that says so."""
    try:
        yield
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{name} is not {what}, or is cut short or damaged ({error}). "
            "Check the path, or use an older copy."
        ) from error


class Contents:
    """What a zip holds, found out without running any of its code."""

    def __init__(self, file: IO[bytes], name: Any) -> None:
        self._file = file
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            if "data" not in names or "policy.pth" not in names:
                raise ValueError(f"{name} holds no SB3 model, or is cut short or damaged. Check the path.")
            #: Whether SB3 or sb3-contrib wrote it.
            self.is_stock = _HEADER not in names
            if not self.is_stock:
                check_format_version(
                    json.loads(archive.read(_HEADER))["format_version"], FORMAT_VERSION, str(name)
                )
            #: The model's attributes, with those that are not JSON still pickled.
            self.data: dict[str, Any] = json.loads(archive.read("data"))
        self.is_checkpoint = "run.pkl" in names
        if "exploration_final_eps" not in self.data:
            raise ValueError(f"{name} holds a model that is no DQN or QR-DQN. Load it with its own class.")
        self.has_quantiles = "n_quantiles" in self.data

    def entry(self, name: str) -> Any:
        """Unpickle what :func:`add_entries` added."""
        with zipfile.ZipFile(self._file) as archive, archive.open(f"{name}.pkl") as entry:
            return pickle.load(entry)
