"""A search's folder: ``tune.json``, its runs as in a study, and a study for each winner."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sb3_double_dueling.common.files import check_format_version
from sb3_double_dueling.experiments.fingerprint import Fingerprint, check_unchanged
from sb3_double_dueling.experiments.folder import StudyFolder, differences_between, read_json, write_text
from sb3_double_dueling.experiments.tuning.space import Draw

FORMAT_VERSION = 1


@dataclass
class Plan:
    """What a search has decided so far. Each decision is saved before its runs start."""

    #: The env, the start, the space and how runs are scored.
    definition: dict[str, Any]
    fingerprint: Fingerprint
    trials: list[Draw] = field(default_factory=list)
    #: The limits under which the trials last came to an end.
    limits: list[float | None] = field(default_factory=list)
    #: How many ``trials`` there were then, the ``finalists`` among them, and the ``seeds`` that each gets.
    final: dict[str, Any] = field(default_factory=dict)
    #: For each winning ``trial``: its ``seeds``, the ``limits`` that set those, and whether it was ``found``
    #: to be better, which is None while that is open, or was at least ``ahead``.
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    #: Seconds spent by all calls, and by those up to the last verdict.
    seconds: float = 0.0
    seconds_at_verdict: float = 0.0
    #: What the runs so far were estimated to take, and what they took.
    estimated: float = 0.0
    measured: float = 0.0

    @property
    def kept(self) -> int | None:
        """The trial for ``best.yml``: the last that was found to be better, or else the last one ahead."""
        trials = (
            each["trial"] for key in ("found", "ahead") for each in self.comparisons[::-1] if each.get(key)
        )
        return next(trials, None)


class SearchFolder(StudyFolder):
    """The files of the search in ``path``, which need not exist yet."""

    def __init__(self, path: str | os.PathLike) -> None:
        super().__init__(path)
        self._study_file = self.path / "tune.json"

    def study(self) -> dict[str, Any]:
        remedy = "Restore it, or choose another folder."
        saved = read_json(self._study_file, remedy) if self._study_file.is_file() else None
        if not isinstance(saved, dict) or "format_version" not in saved:
            raise ValueError(f"{self.path} holds files that `tune` did not write. Choose another folder.")
        check_format_version(saved.pop("format_version"), FORMAT_VERSION, str(self._study_file))
        return saved

    def plan(self, new: Plan, resume: bool) -> Plan:
        """The saved plan, or else ``new``. Another search is refused, unless none of its runs finished."""
        if not self.finished():
            for path in self.path.glob("failures/*.txt"):
                path.unlink()
            return new
        old = Plan(**self.study())
        if text := "; ".join(
            [*differences_between(old.definition, json.loads(json.dumps(new.definition)))][:4]
        ):
            raise ValueError(f"{self.path} holds a different search ({text}). Choose another folder.")
        check_unchanged(old.fingerprint, new.fingerprint, self.path, resume)
        return old

    def save_plan(self, plan: Plan) -> None:
        write_text(self._study_file, json.dumps({"format_version": FORMAT_VERSION} | asdict(plan)))

    def outcomes(self) -> dict[str, dict[str, Any] | str]:
        """By name, each run's record or the traceback of its failure."""
        failures = {path.stem: path.read_text("utf-8") for path in self.path.glob("failures/[!.]*.txt")}
        return {**failures, **self.records()}

    def comparison(self, winner: int) -> Path:
        return self.path / f"comparison-{winner}"
