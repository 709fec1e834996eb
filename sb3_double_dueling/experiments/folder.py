"""A study's folder: ``study.json`` and a file for each finished or failed run. All else is derived."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_double_dueling.common.files import atomic_write, check_format_version
from sb3_double_dueling.experiments.design import Cell, Design
from sb3_double_dueling.gap.result import TAGS

# Version 1 held only ablations, had no `design` or `fingerprints`, and its seeds shared env streams.
FORMAT_VERSION = 2
#: The columns of an evaluation, each with its name in ``GapResult.scalars``.
MEASURES = {name: TAGS[name] for name in ("score", "gap", "predicted", "realized", "start_gap")}


def file_name(text: str) -> str:
    """A name that is safe in any file system, and differs for different texts."""
    if re.fullmatch(r"([a-z0-9][a-z0-9.-]{0,30})?", text):
        return text
    readable = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:30]
    return f"{readable}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def run_name(setting: str, variant: str, seed: int) -> str:
    return "_".join(filter(None, [file_name(setting), file_name(variant), f"seed{seed}"]))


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
        study = read_json(self._study_file, "Restore it, or choose another folder.")
        if not isinstance(study, dict) or "format_version" not in study:
            raise ValueError(f"{self._study_file} was not written by `compare`. Choose another folder.")
        check_format_version(study["format_version"], FORMAT_VERSION, str(self._study_file))
        return study

    def design(self) -> Design:
        study = self.study()
        if study["format_version"] > 1:
            return Design(**study["design"] | {"cells": [Cell(**cell) for cell in study["design"]["cells"]]})
        key, planned = study["definition"]["sweep"], study["planned"]
        seeds = Counter((setting, name.split("_")[-2]) for name, setting in planned.items())
        cells = [Cell(variant, {key: setting} if key else {}) for setting, variant in seeds]
        return Design(cells, is_ablation=True).with_looks([min(seeds.values())])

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

    def extendable(self, definition: dict, cells: Mapping[str, Cell]) -> tuple[Design, dict[str, Any]]:
        """The design with ``cells`` added, and the old arms' fingerprints. Another study is refused."""
        if not self.finished():
            return Design([*cells.values()], definition["ablation"]), {}
        study = self.study()
        if study["format_version"] < FORMAT_VERSION:
            raise ValueError(
                f"The runs in {self.path} are from an earlier release, which seeded and normalised envs in "
                "another way. `report` still reads them. Choose another folder for new runs."
            )
        design, used = self.design(), {name.rpartition("seed")[0] for name in self.finished()}
        old = {c.arm: c for c in design.cells if run_name(c.setting, c.variant, 0)[:-5] in used}
        differences = [*differences_between(study["definition"], json.loads(json.dumps(definition)))] or [
            f"in {arm or 'its arm'}, {difference}"
            for arm in old.keys() & cells.keys()
            for difference in differences_between(old[arm].config, json.loads(json.dumps(cells[arm].config)))
        ]
        if text := "; ".join(differences):
            raise ValueError(f"{self.path} holds a different study ({text}). Choose another folder.")
        design = replace(design, cells=[*(old | dict(cells)).values()])
        return design, {arm: study["fingerprints"][arm] for arm in old}

    def save_study(
        self, definition: dict, origin: str, design: Design, planned: set, fingerprints: dict
    ) -> None:
        """
        :param definition: The settings that all runs share.
        :param origin: Where the hyperparameters came from.
        :param planned: The names of the runs so far, and of those that come next.
        :param fingerprints: Each arm's ``Fingerprint``.
        """
        study = {"format_version": FORMAT_VERSION, "definition": definition, "origin": origin}
        study |= {"design": asdict(design), "planned": sorted(planned), "fingerprints": fingerprints}
        write_text(self._study_file, json.dumps(study, indent=1))

    def finished(self) -> set[str]:
        return {path.stem for path in self.path.glob("runs/[!.]*.json")}

    def save_outcome(self, name: str, outcome: dict[str, Any] | str) -> None:
        """Save a run's record, or the traceback of its failure, after which its checkpoint stays."""
        if isinstance(outcome, str):
            write_text(self._failure_file(name), outcome)
        else:
            if "model" in outcome:
                with atomic_write(self.model_file(name)) as file:
                    file.write(outcome.pop("model"))
            write_text(self.path / "runs" / f"{name}.json", json.dumps(outcome))
            self._failure_file(name).unlink(missing_ok=True)
            for checkpoint in self.path.glob(f"checkpoints/*/{name}.ckpt"):
                checkpoint.unlink()

    def model_file(self, name: str) -> Path:
        return self.path / "models" / f"{name}.zip"

    def checkpoints(self, identity: object) -> Path:
        """Where the unfinished runs of an arm go. With other settings or another env, it is another place."""
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        return self.path.absolute() / "checkpoints" / digest

    def drop_checkpoints(self) -> None:
        """Remove what a killed writer left, and the folders in which no run is unfinished."""
        for path in self.path.glob("checkpoints/*/.*.partial"):
            path.unlink()
        for path in [*self.path.glob("checkpoints/*"), self.path / "checkpoints"]:
            with suppress(OSError):
                path.rmdir()

    def records(self) -> dict[str, dict[str, Any]]:
        remedy = "Delete it, and the study will repeat that run."
        names = sorted(self.finished())
        return {name: read_json(self.path / "runs" / f"{name}.json", remedy) for name in names}

    def failures(self) -> dict[str, str]:
        """The traceback of each planned run whose last try failed."""
        files = {name: self._failure_file(name) for name in set(self.study()["planned"]) - self.finished()}
        return {name: files[name].read_text("utf-8") for name in sorted(files) if files[name].exists()}

    def _failure_file(self, name: str) -> Path:
        return self.path / "failures" / f"{name}.txt"


def read_json(path: Path, remedy: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}") from error


def differences_between(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for inner in old | new:
            yield from differences_between(old.get(inner), new.get(inner), inner)
    elif old != new:
        there, here = ("unset" if value is None else repr(value) for value in (old, new))
        yield f"{key} is {there} there and {here} here"
