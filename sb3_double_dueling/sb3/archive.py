"""The zip file of a model or a checkpoint: SB3's own, with a header and more entries."""

import base64
import io
import json
import pickle
import platform
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import cloudpickle
from stable_baselines3.common.save_util import json_to_data

from sb3_double_dueling.common.files import PathOrFile, check_format_version, open_to_load, open_to_save
from sb3_double_dueling.training.preprocessing import Preprocessing

FORMAT_VERSION = 2
_HEADER, _STATISTICS = "sb3_double_dueling.json", "vecnormalize.pkl"
_OWN = ("data", "system_info.txt", "_stable_baselines3_version", _HEADER, _STATISTICS)
_PICKLES = ("run.pkl", "replay_buffer.pkl")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a setting that holds another Python's bytecode, which could crash this one."""

    name: str
    python: str

    def error(self) -> ValueError:
        return ValueError(
            f"The model's {self.name} holds code that Python {self.python} compiled, and this is Python "
            f"{platform.python_version()}. Give it again: load(path, custom_objects={{{self.name!r}: ...}})."
        )

    def __call__(self, *_: Any) -> NoReturn:
        raise self.error()


@contextmanager
def writing(
    path: PathOrFile, suffix: str, steps: Preprocessing, entries: dict[str, bytes], pickles: dict[str, Any]
) -> Iterator[Any]:
    """Give a file for SB3 to write its zip to, and then add our header and these entries."""
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, "preprocessing": asdict(steps)}
    if statistics := header["preprocessing"].pop("statistics"):
        entries = entries | {_STATISTICS: statistics}
    with open_to_save(path, suffix) as target:
        file = target if target.readable() and target.seekable() else io.BytesIO()  # adding means reading
        yield file
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(_HEADER, json.dumps(header))
            for name, content in entries.items():
                archive.writestr(name, content)
            for name, value in pickles.items():
                with archive.open(f"{name}.pkl", "w", force_zip64=True) as entry:
                    cloudpickle.dump(value, entry)
        if file is not target:
            target.write(file.getbuffer())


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


@contextmanager
def opened(path: PathOrFile, suffix: str, what: str) -> Iterator["Archive"]:
    with open_to_load(path, suffix) as file, reading(path, what), zipfile.ZipFile(file) as archive:
        yield Archive(file, archive, path)


class Archive:
    """What a zip holds. Opening it runs none of its code."""

    def __init__(self, file: Any, archive: zipfile.ZipFile, name: Any) -> None:
        self.file, self._zip, self._names = file, archive, archive.namelist()
        if "data" not in self._names or "policy.pth" not in self._names:
            raise ValueError(f"{name} holds no SB3 model, or is cut short or damaged. Check the path.")
        self._header = json.loads(self._read(_HEADER) or "{}")
        #: 0 if SB3 or sb3-contrib wrote it.
        self.version: int = self._header.get("format_version", 0)
        check_format_version(self.version, FORMAT_VERSION, str(name))
        #: The model's attributes, with those that are not JSON still pickled.
        self.data: dict[str, Any] = json.loads(archive.read("data"))
        if "exploration_final_eps" not in self.data:
            raise ValueError(f"{name} holds a model that is not a DQN or QR-DQN. Load it with its own class.")
        self.is_checkpoint, self.has_quantiles = "run.pkl" in self._names, "n_quantiles" in self.data
        found = re.search(rb"Python: (\d+\.\d+)", self._read("system_info.txt") or b"")
        self._python = found[1].decode() if found else "of another version"
        self._is_foreign = self._python != ".".join(platform.python_version_tuple()[:2])

    def _read(self, name: str) -> bytes | None:
        return self._zip.read(name) if name in self._names else None

    def unreadable(self) -> dict[str, Unreadable]:
        """The attributes that cloudpickle stored with their bytecode, if that is another Python's."""
        return {
            name: Unreadable(name, self._python)
            for name, part in self.data.items()
            if isinstance(part, dict)
            and self._has_foreign_code(base64.b64decode(part.get(":serialized:", "")))
        }

    def _has_foreign_code(self, pickled: bytes) -> bool:
        return self._is_foreign and b"CodeType" in pickled

    def attribute(self, name: str, replacements: dict[str, Any]) -> Any:
        return json_to_data(json.dumps({name: self.data.get(name)}), replacements).get(name)

    def preprocessing(self) -> Preprocessing:
        statistics = self._read(_STATISTICS)
        if statistics and self._has_foreign_code(statistics):
            statistics = None
        # Version 1 has a frame stack only among the settings that the train command added.
        settings = json.loads(self._read("config.json") or "{}") if self.version == 1 else {}
        older = {"n_stack": int(settings.get("hyperparams", {}).get("frame_stack") or 1)}
        return Preprocessing(**self._header.get("preprocessing", older), statistics=statistics)

    def attachments(self) -> dict[str, bytes]:
        """The entries that other code added."""
        names = [name for name in self._names if name not in _OWN + _PICKLES and not name.endswith(".pth")]
        return {name: self._zip.read(name) for name in names}

    def unpickled(self, name: str) -> Any:
        """One of the pickles of :func:`writing`."""
        is_foreign, python = self._is_foreign, self._python

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, attribute: str) -> Any:
                if is_foreign and attribute == "_make_function":
                    raise ValueError(
                        f"The checkpoint holds code from Python {python}. Resume it with that version."
                    )
                return super().find_class(module, attribute)

        with self._zip.open(f"{name}.pkl") as entry:
            return Unpickler(entry).load()
