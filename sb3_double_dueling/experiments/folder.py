"""A study's folder: ``study.json`` and a file for each finished or failed run. All else is derived."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_double_dueling.common.files import atomic_write, check_format_version

FORMAT_VERSION = 1
# Each variant's `double` and `dueling`, and its name in prose.
VARIANTS = {"dqn": (False, False), "double": (True, False), "dueling": (False, True), "both": (True, True)}
LABELS = {"dqn": "DQN", "double": "Double", "dueling": "Dueling", "both": "Double + Dueling"}


def run_name(setting: str, variant: str, seed: int) -> str:
    """A name for a run that is safe in any file system. ``setting`` is the swept value, or empty."""
    if not re.fullmatch(r"([a-z0-9][a-z0-9.-]{0,30})?", setting):
        readable = re.sub(r"[^a-z0-9]+", "-", setting.lower()).strip("-")[:30]
        setting = f"{readable}-{hashlib.sha256(setting.encode()).hexdigest()[:8]}"
    return f"{setting}_{variant}_seed{seed}".lstrip("_")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


class StudyFolder:
    """
    :param path: The folder, which need not exist yet.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self._study_file = self.path / "study.json"

    def study(self) -> dict[str, Any]:
        """The study's ``definition``, the ``origin`` of its settings, and its ``planned`` runs' settings."""
        if not self._study_file.is_file():
            raise ValueError(f"{self.path} holds no study: it has no study.json.")
        study = _read(self._study_file, "Restore it, or choose another folder.")
        if not isinstance(study, dict) or "format_version" not in study:
            raise ValueError(f"{self._study_file} was not written by `ablate`. Choose another folder.")
        check_format_version(study["format_version"], FORMAT_VERSION, str(self._study_file))
        return study

    def claim(self, definition: dict[str, Any], origin: str, planned: dict[str, str]) -> None:
        """Start a study here or extend it. A folder that holds anything else is refused.

        :param definition: All that a run's result depends on, but for its setting, variant and seed.
        :param origin: Where the hyperparameters came from.
        :param planned: Each run's setting, by the run's name.
        """
        if self._study_file.exists():
            study = self.study()
            differences = list(_differences(study["definition"], json.loads(json.dumps(definition))))
            if not differences:
                finished = self.finished()
                planned = {
                    name: text for name, text in study["planned"].items() if name in finished
                } | planned
            elif self.finished():
                raise ValueError(
                    f"{self.path} holds a different study ({'; '.join(differences)}). "
                    "Choose another folder, or repeat that study's settings to extend it."
                )
        elif self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise ValueError(f"{self.path} is not empty and holds no study. Choose a new or empty folder.")
        study = {
            "format_version": FORMAT_VERSION,
            "definition": definition,
            "origin": origin,
            "planned": planned,
        }
        write_text(self._study_file, json.dumps(study, indent=1))

    def finished(self) -> set[str]:
        return {path.stem for path in self.path.glob("runs/[!.]*.json")}

    def save_run(self, name: str, record: dict[str, Any]) -> None:
        write_text(self.path / "runs" / f"{name}.json", json.dumps(record))
        self._failure_file(name).unlink(missing_ok=True)

    def save_failure(self, name: str, traceback: str) -> None:
        write_text(self._failure_file(name), traceback)

    def records(self) -> dict[str, dict[str, Any]]:
        mend = "Delete it, and `ablate` will repeat that run."
        return {name: _read(self.path / "runs" / f"{name}.json", mend) for name in sorted(self.finished())}

    def failures(self) -> dict[str, str]:
        """The traceback of each planned run whose last try failed."""
        files = {name: self._failure_file(name) for name in self.study()["planned"].keys() - self.finished()}
        return {name: files[name].read_text("utf-8") for name in sorted(files) if files[name].exists()}

    def _failure_file(self, name: str) -> Path:
        return self.path / "failures" / f"{name}.txt"


def _read(path: Path, mend: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). {mend}") from error


def _differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for inner in old | new:
            yield from _differences(old.get(inner), new.get(inner), inner)
    elif old != new:
        there, here = ("unset" if value is None else repr(value) for value in (old, new))
        yield f"{key} is {there} there and {here} here"
