"""What a search found, as data and in words."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_double_dueling.common.formats import number
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.statistics import Effect, finite

#: The arms of a search's comparison.
TUNED, START = "tuned", "start"


@dataclass(frozen=True)
class Verdict:
    """A winner against the start, on seeds that played no part in choosing it.

    :param trial: The winner's number.
    :param comparison: The study, whose arms are ``"tuned"`` and ``"start"``.
    """

    trial: int
    comparison: Results

    @property
    def effect(self) -> Effect | None:
        """The winner's mean score minus the start's. None if all of either's runs failed."""
        return self.comparison.effects.get(("", "score"), {}).get(f"{TUNED} vs {START}")

    def scores(self, arm: str) -> list[float]:
        return finite(self.comparison.by_seed("score")[arm]).tolist()

    def failed(self, arm: str) -> int:
        return len(self.comparison.by_seed("score")[arm]) - len(self.scores(arm))

    @property
    def is_better(self) -> bool:
        """The effect leaves out failed runs, which would flatter a winner that has more of them."""
        if self.effect is None:
            return not self.failed(TUNED)
        return self.effect.sign > 0 and self.failed(TUNED) <= self.failed(START)

    @property
    def is_ahead(self) -> bool:
        """Whether it leads by over a standard error and the margin. Few seeds leave most gains unproven."""
        effect = self.effect
        if effect is None or effect.seeds < 2 or effect.decided or self.failed(TUNED) > self.failed(START):
            return self.is_better
        error = math.sqrt(sum(np.var(x, ddof=1) / len(x) for x in map(self.scores, (TUNED, START))))
        return effect.estimate > max(error, effect.margin)

    @property
    def headline(self) -> str:
        if self.is_better:
            return "The tuned settings are better than the starting settings."
        if self.failed(TUNED) > self.failed(START):
            return "The tuned settings fail more often than the starting settings."
        if self.effect is None:
            return "Runs fail with both the tuned and the starting settings."
        if self.effect.sign < 0:
            return "The tuned settings are worse than the starting settings."
        if self.effect.negligible:
            return "The tuned settings are no better than the starting settings."
        return "The tuned settings were not shown to be better than the starting settings."

    @property
    def detail(self) -> str:
        failures = f"{self.failed(TUNED)} tuned runs and {self.failed(START)} of the start's failed."
        if (effect := self.effect) is None:
            return failures
        tuned, start = (number(math.fsum(x) / len(x)) for x in map(self.scores, (TUNED, START)))
        interval = f"{100 * (1 - effect.alpha):.4g}% interval" if effect.testable else "rough interval"
        return (
            f"On {effect.seeds} fresh seeds they scored {tuned} and the start {start}, a difference of "
            f"{number(effect.estimate, '+')} ({interval}: {number(effect.low, '+')} to "
            f"{number(effect.high, '+')})." + f" {failures}" * bool(self.comparison.failures)
        )


@dataclass(frozen=True)
class Tuning:
    """The result of ``tune``. Print it for a summary.

    :param path: The output folder.
    :param verdict: The winner's final comparison. None if no trial but the first finished without failing.
    :param kept: The comparison of the hyperparameters in ``best.yml``, which may be an earlier winner's. None
        if that file holds the starting hyperparameters.
    :param settings: The contents of ``best.yml``, as a dict for ``from_preset``.
    :param changes: The hyperparameters that differ from the starting ones.
    :param missing: The names of those that YAML cannot hold, such as a lambda.
    :param trials: A row for each trial. These scores selected the winner, so they are biased upward.
    :param failures: The traceback of each failed trial or finalist's run, by name.
    :param minutes: The time taken by all calls with this folder.
    """

    path: Path
    verdict: Verdict | None
    kept: Verdict | None
    settings: dict[str, Any]
    changes: dict[str, Any]
    missing: list[str]
    trials: pd.DataFrame
    failures: dict[str, str]
    minutes: float

    @property
    def is_better(self) -> bool:
        """Whether ``best.yml`` holds hyperparameters that were shown to beat the starting ones."""
        return self.kept is not None and self.kept.is_better

    @property
    def headline(self) -> str:
        if self.verdict:
            return self.verdict.headline
        return f"Nothing was found: {'the trials failed' if self.failures else 'no trial had time to run'}."

    @property
    def advice(self) -> list[str]:
        """What ``best.yml`` holds, and what else the user should know."""
        lines = ["best.yml holds them." if self.kept else "best.yml holds the starting settings, unchanged."]
        if self.kept and self.kept is not self.verdict:
            lines = [f"best.yml keeps trial {self.kept.trial}, which won earlier. {self.kept.detail}"]
        if (verdict := self.verdict) and not verdict.is_better:
            if self.kept is verdict:
                lines = ["best.yml holds them, as they are the better bet, but their lead may be luck."]
            else:
                lines[0] += " The tuned settings are in winner.yml."
            if verdict.effect and verdict.effect.estimate > 0 and not verdict.effect.decided:
                lines[0] += " More time or a higher --max-seeds may settle it."
        if self.missing:
            lines.append(
                f"A YAML file cannot hold {', '.join(self.missing)}. Give that again when you train."
            )
        if self.failures:
            cause = next(iter(self.failures.values())).strip().splitlines()[-1]
            lines.append(f"Runs of the search that failed: {len(self.failures)}. The first: {cause}")
        return lines

    def __str__(self) -> str:
        lines = [f"{self.headline} {self.verdict.detail if self.verdict else ''}".strip(), *self.advice]
        lines += ["", *(f"  {key}: {describe(x)}" for key, x in self.changes.items())] if self.changes else []
        lines += ["", f"Trials: {len(self.trials)}. Minutes: {self.minutes:.1f}."]
        return "\n".join(
            [*lines, f"Settings: {self.path / 'best.yml'}", f"Report: {self.path / 'report.html'}"]
        )
