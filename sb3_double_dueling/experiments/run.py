"""One run of a study: train an arm with a seed, and measure it along the way."""

import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.config import Config
from sb3_double_dueling.experiments.arms import Arm
from sb3_double_dueling.experiments.fingerprint import Fingerprint, check_still_same
from sb3_double_dueling.experiments.folder import MEASURES, run_name
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.policy_agent import PolicyAgent
from sb3_double_dueling.gap.callback import MeasuringCallback
from sb3_double_dueling.gap.measure import measure, stage_for_run
from sb3_double_dueling.gap.stage import Stage

_PACKAGES = ("sb3_double_dueling", "stable_baselines3", "torch", "gymnasium", "numpy")
_CALIBRATION_POINTS = 200
# Runs draw from global generators, so the threads of a Dask worker must take turns.
_ONE_AT_A_TIME = threading.Lock()
#: A run's name, and its record or else why it failed.
Outcome = tuple[str, dict[str, Any] | str]


@dataclass(frozen=True)
class Run:
    """All that a worker needs. The fields are as in ``compare``."""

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

    @property
    def name(self) -> str:
        return run_name(self.setting, self.variant, self.seed)

    @property
    def config(self) -> Config:
        return self.arm.config

    def make_model(self, env: VecEnv) -> Any:
        model = self.arm.make_model(env, self.seed)
        # The model seeded env i with seed + i, so the next seed would share all but one of these streams.
        env.seed(self.seed * env.num_envs)
        return model


def has_gap(model: object) -> bool:
    return isinstance(model, DQN | QRDQN)


def attempt(run: Run) -> Outcome:
    """Execute a run on one thread, so that its sums, and so its result, do not depend on the workers."""
    with _ONE_AT_A_TIME:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return run.name, _execute(run)
        except Exception:
            return run.name, traceback.format_exc()
        finally:
            torch.set_num_threads(threads)


def _execute(run: Run) -> dict[str, Any]:
    if run.fingerprint:
        check_still_same(run.fingerprint, run.arm, run.metrics)
    started = time.time()
    with closing(run.config.make_env(run.seed)) as env, closing(_Timetable(run)) as timetable:
        metrics = (run.metrics or Metrics)()
        model = run.make_model(env)
        model.set_logger(Logger(None, []))  # SB3's own would leave a temporary folder for each run
        callbacks = [*run.config.make_callbacks(), metrics, timetable]
        model.learn(run.config.n_timesteps, callbacks, log_interval=None)
    versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES}
    pairs = np.column_stack([timetable.last.predictions, timetable.last.returns])
    points = _CALIBRATION_POINTS if has_gap(model) else 0
    return {
        "setting": run.setting,
        "variant": run.variant,
        "seed": run.seed,
        "started": started,
        "seconds": time.time() - started,
        "updates": model._n_updates,
        "parameters": sum(p.numel() for name, p in model.policy.named_parameters() if "_target." not in name),
        "versions": {"python": platform.python_version()} | versions,
        "evaluations": timetable.rows,
        "calibration": np.random.default_rng(0).permutation(pairs)[:points].tolist(),
        "notes": timetable.last.notes if has_gap(model) else [],
        "metrics": metrics.points,
    }


class _Timetable(MeasuringCallback):
    """Measures at equal fractions of a budget of steps or episodes, and stops when the episodes are spent."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.episodes = run, 0
        self.rows: list[dict[str, Any]] = []

    def _on_training_start(self) -> None:
        self._open()

    def _player(self) -> Any:
        return self.model if has_gap(self.model) else PolicyAgent(self.model)

    def _open_stage(self) -> Stage:
        run, player = self.run, self._player()
        stage = stage_for_run(player, partial(run.config.make_env, run.seed), run.gap_kwargs)
        if run.arm.is_stock and getattr(player, "_last_obs", True) is None:  # a trial moved the simulator
            self.model._last_obs = self.training_env.reset()  # type: ignore[assignment]
        return stage

    def _on_step(self) -> bool:
        run = self.run
        self.episodes += int(np.sum(self.locals.get("dones", 0)))
        due = self.num_timesteps * run.evaluations // run.config.n_timesteps
        if run.episodes:
            due = max(due, self.episodes * run.evaluations // run.episodes)
        # The last measurement waits for the last updates.
        if len(self.rows) < due < run.evaluations:
            self._measure(due)
        return not run.episodes or self.episodes < run.episodes

    def _on_training_end(self) -> None:
        self._measure(self.run.evaluations)

    def _measure(self, due: int) -> None:
        # The arms of one seed meet the same evaluation episodes, and new ones each time.
        seed = self.run.seed * self.run.evaluations + due
        stage = self._current_stage()
        assert stage is not None
        stage.player = self._player()
        self.last = measure(stage, self.run.gap_kwargs | {"seed": seed})
        row: dict[str, float] = {"step": self.model.num_timesteps, "episode": self.episodes}
        row |= {column: float(self.last.scalars()[name]) for column, name in MEASURES.items()}
        if not has_gap(self.model):
            row |= dict.fromkeys(MEASURES.keys() - {"score"}, np.nan)
        self.rows += [{"evaluation": index + 1} | row for index in range(len(self.rows), due)]
