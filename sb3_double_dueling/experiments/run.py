"""One run of a study: an arm and a seed, and the record that it leaves."""

import io
import json
import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.rng import seed_global_rngs
from sb3_double_dueling.config.config import CONFIG, Config
from sb3_double_dueling.experiments.arms import Arm
from sb3_double_dueling.experiments.fingerprint import Fingerprint, check_still_same
from sb3_double_dueling.experiments.folder import run_name
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.timetable import Timetable, has_gap
from sb3_double_dueling.gap.measure import complete_settings
from sb3_double_dueling.sb3.base import DoubleDuelingBase

_PACKAGES = ("sb3_double_dueling", "stable_baselines3", "torch", "gymnasium", "numpy")
_CALIBRATION_POINTS = 200
#: A run's name, and its record or else why it failed.
Outcome = tuple[str, dict[str, Any] | str]


def gap_settings(gap_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A run's ``gap_kwargs``, checked and with the defaults."""
    if "seed" in gap_kwargs:
        raise ValueError("Each run seeds its own measurements: remove seed from gap_kwargs.")
    return complete_settings(**gap_kwargs)


@dataclass(frozen=True)
class Run:
    """All that a worker needs. The first fields are as in ``compare``."""

    arm: Arm
    setting: str
    variant: str
    seed: int
    evaluations: int
    episodes: int | None
    metrics: Callable[[], Metrics] | None
    gap_kwargs: dict[str, Any]
    #: The env's when the study began, if this run's env is to be held to that.
    fingerprint: Fingerprint | None = None
    #: By the number of an evaluation, counted from 1: the score below which the run stops there.
    cutoffs: Mapping[int, float] = field(default_factory=dict)
    #: Whether its record has the bytes of the model's file, as ``model``.
    keeps_model: bool = False
    #: A folder for the checkpoints of this arm and env alone.
    checkpoints: Path | None = None

    @property
    def name(self) -> str:
        return run_name(self.setting, self.variant, self.seed)

    @property
    def config(self) -> Config:
        return self.arm.config

    @property
    def has_callbacks(self) -> bool:
        return bool(self.metrics or self.config.hyperparams.get("callback"))

    def check_env(self) -> None:
        if self.fingerprint:
            check_still_same(self.fingerprint, self.arm, self.metrics)

    def make_env(self) -> VecEnv:
        seed_global_rngs(self.seed)  # or what its constructor draws would depend on the run before it
        return self.config.make_env(self.seed)

    def make_model(self, env: VecEnv, **arguments: Any) -> Any:
        model = self.arm.make_model(env, self.seed, **arguments)
        model.set_logger(Logger(None, []))  # SB3's own would leave a temporary folder for each run
        # The model seeded env i with seed + i, so the next seed would share all but one of these streams.
        env.seed(self.seed * env.num_envs)
        return model

    def record(self, timetable: Timetable, started: float, seconds: float, ran: str) -> dict[str, Any]:
        """What is kept of this run, once its timetable has ended.

        :param ran: Whether it ran alone or in a population, in words.
        """
        model, last = timetable.model, timetable.last
        versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES}
        pairs = np.random.default_rng(0).permutation(np.column_stack([last.predictions, last.returns]))
        weights = [weight for name, weight in model.policy.named_parameters() if "_target." not in name]
        record = {
            "setting": self.setting,
            "variant": self.variant,
            "seed": self.seed,
            "started": started,
            "seconds": seconds,
            "ran": ran,
            "updates": model._n_updates,
            "parameters": sum(weight.numel() for weight in weights),
            "versions": {"python": platform.python_version()} | versions,
            "evaluations": timetable.rows,
            "calibration": pairs[:_CALIBRATION_POINTS].tolist() if has_gap(model) else [],
            "notes": last.notes if has_gap(model) else [],
            "metrics": {},
        }
        if self.keeps_model:
            record["model"] = self._file_of(model)
        return record

    def _file_of(self, model: BaseAlgorithm) -> bytes:
        model._custom_logger = False  # or the loaded model would have no logger
        if isinstance(model, DoubleDuelingBase) and isinstance(self.config.env, str):
            # As `train` does. The commands would otherwise play it without its env's arguments and wrappers.
            model.attachments[CONFIG] = json.dumps(self.config.to_record()).encode()
        model.save(file := io.BytesIO())
        return file.getvalue()
