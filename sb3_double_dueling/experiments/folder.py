"""A study's folder: ``study.json`` and a file for each finished or failed run. All else is derived."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_double_dueling.common.files import atomic_write, check_format_version
from sb3_double_dueling.gap.result import TAGS

# Version 1 had no `fingerprints`, and neighbouring seeds shared env streams.
FORMAT_VERSION = 2
# Each variant's `double` and `dueling`, and its name in prose.
VARIANTS = {"dqn": (False, False), "double": (True, False), "dueling": (False, True), "both": (True, True)}
LABELS = {"dqn": "DQN", "double": "Double", "dueling": "Dueling", "both": "Double + Dueling"}
#: The columns of an evaluation, each with its name in ``GapResult.scalars``.
MEASURES = {name: TAGS[name] for name in ("score", "gap", "predicted", "realized", "start_gap")}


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
    """The files of the study in ``path``, which need not exist yet."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self._study_file = self.path / "study.json"

    def study(self) -> dict[str, Any]:
        """What :meth:`save_study` wrote."""
        if not self._study_file.is_file():
            raise ValueError(f"{self.path} holds no study: it has no study.json. Choose another folder.")
        study = _read_json(self._study_file, "Restore it, or choose another folder.")
        if not isinstance(study, dict) or "format_version" not in study:
            raise ValueError(f"{self._study_file} was not written by `ablate`. Choose another folder.")
        check_format_version(study["format_version"], FORMAT_VERSION, str(self._study_file))
        return study

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other studies out. The system frees the lock however this process ends."""
        if self._study_file.exists() or any(self.path.glob("[!.]*")):
            self.study()  # leave no lock file among other people's files
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise ValueError(f"A study is running in {self.path}. Wait, or choose another folder.") from None
        with lock:
            yield

    def extendable(self, definition: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """The finished part of ``planned`` and ``fingerprints``. The runs of another study are refused."""
        if not (finished := self.finished()):
            return {}, {}
        study = self.study()
        if study["format_version"] < FORMAT_VERSION:
            raise ValueError(
                f"The runs in {self.path} are from an earlier release, which seeded and normalised envs in "
                "another way. `report` still reads them. Choose another folder for new runs."
            )
        if differences := "; ".join(_differences(study["definition"], json.loads(json.dumps(definition)))):
            raise ValueError(f"{self.path} holds a different study ({differences}). Choose another folder.")
        planned = {name: label for name, label in study["planned"].items() if name in finished}
        return planned, {label: study["fingerprints"][label] for label in planned.values()}

    def save_study(self, definition: dict, origin: str, planned: dict, fingerprints: dict) -> None:
        """
        :param definition: The settings that all runs share.
        :param origin: Where the hyperparameters came from.
        :param planned: Each run's setting, by the run's name.
        :param fingerprints: The env's ``Fingerprint`` at each setting.
        """
        study = {"definition": definition, "origin": origin, "planned": planned, "fingerprints": fingerprints}
        write_text(self._study_file, json.dumps({"format_version": FORMAT_VERSION} | study, indent=1))

    def finished(self) -> set[str]:
        return {path.stem for path in self.path.glob("runs/[!.]*.json")}

    def save_outcome(self, name: str, outcome: dict[str, Any] | str) -> None:
        """Save a run's record, or the traceback of its failure."""
        if isinstance(outcome, str):
            write_text(self._failure_file(name), outcome)
        else:
            write_text(self.path / "runs" / f"{name}.json", json.dumps(outcome))
            self._failure_file(name).unlink(missing_ok=True)

    def records(self) -> dict[str, dict[str, Any]]:
        remedy = "Delete it, and `ablate` will repeat that run."
        names = sorted(self.finished())
        return {name: _read_json(self.path / "runs" / f"{name}.json", remedy) for name in names}

    def failures(self) -> dict[str, str]:
        """The traceback of each planned run whose last try failed."""
        files = {name: self._failure_file(name) for name in self.study()["planned"].keys() - self.finished()}
        return {name: files[name].read_text("utf-8") for name in sorted(files) if files[name].exists()}

    def _failure_file(self, name: str) -> Path:
        return self.path / "failures" / f"{name}.txt"


def _read_json(path: Path, remedy: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}") from error


def _differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for inner in old | new:
            yield from _differences(old.get(inner), new.get(inner), inner)
    elif old != new:
        there, here = ("unset" if value is None else repr(value) for value in (old, new))
        yield f"{key} is {there} there and {here} here"
