"""One run of a study: train a variant with a seed, and measure it along the way."""

import platform
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

import sb3_double_dueling
from sb3_double_dueling.config import Config
from sb3_double_dueling.experiments.folder import VARIANTS, run_name
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.gap import GapResult, measure_prediction_gap

_CALIBRATION_POINTS = 200
_STREAMS = 10
# Runs draw from global generators, so the threads of a Dask worker must take turns.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Run:
    """All that a worker needs. The fields are as in ``ablate``."""

    config: Config
    setting: str
    variant: str
    seed: int
    evaluations: int
    episodes: int | None
    metrics: Callable[[], Metrics] | None
    gap_kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return run_name(self.setting, self.variant, self.seed)

    def make_model(self, env: VecEnv) -> Any:
        double, dueling = VARIANTS[self.variant]
        # With a worker on each core, all would queue for one GPU and could fill its memory.
        device = self.config.hyperparams.get("device", "cpu")
        return self.config.make_model(
            env, self.seed, double=double, dueling=dueling, device=device, verbose=0, tensorboard_log=None
        )


@dataclass(frozen=True)
class Outcome:
    """A run's record, or else why it failed."""

    name: str
    record: dict[str, Any] | None = None
    error: str = ""


def attempt(run: Run) -> Outcome:
    """Execute a run on one thread, so that its sums, and so its result, do not depend on the workers."""
    with _ONE_AT_A_TIME:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return Outcome(run.name, _execute(run))
        except Exception:
            return Outcome(run.name, error=traceback.format_exc())
        finally:
            torch.set_num_threads(threads)


def _execute(run: Run) -> dict[str, Any]:
    started = time.time()
    with (
        closing(run.config.make_env(run.seed)) as env,
        closing(run.config.make_env(run.seed, run.gap_kwargs.get("n_streams", _STREAMS))) as eval_env,
    ):
        evaluator, metrics = _Evaluator(run, eval_env), (run.metrics or Metrics)()
        model = run.make_model(env)
        model.set_logger(Logger(None, []))  # SB3's own would leave a temporary folder for each run
        model.learn(
            run.config.n_timesteps, [*run.config.make_callbacks(), metrics, evaluator], log_interval=None
        )
    return {
        "setting": run.setting,
        "variant": run.variant,
        "seed": run.seed,
        "started": started,
        "seconds": time.time() - started,
        "updates": model._n_updates,
        # The policy holds the target network too.
        "parameters": sum(parameter.numel() for parameter in model.policy.parameters()) // 2,
        "versions": {"python": platform.python_version()}
        | {
            m.__name__: str(m.__version__)
            for m in (sb3_double_dueling, stable_baselines3, torch, gymnasium, np)
        },
        "evaluations": evaluator.rows,
        "calibration": evaluator.calibration,
        "notes": evaluator.notes,
        "metrics": metrics.points,
    }


class _Evaluator(BaseCallback):
    """Measures at equal fractions of a budget of steps or episodes, and stops when the episodes are spent."""

    def __init__(self, run: Run, env: VecEnv) -> None:
        super().__init__()
        self.run = run
        self.env = env
        self.notes: tuple[str, ...] = ()
        self.episodes = 0
        self.rows: list[dict[str, Any]] = []
        self.calibration: list[list[float]] = []

    def _on_step(self) -> bool:
        run = self.run
        self.episodes += int(self.locals["dones"].sum())
        due = self.num_timesteps * run.evaluations // run.config.n_timesteps
        if run.episodes:
            due = max(due, self.episodes * run.evaluations // run.episodes)
        # The last measurement waits for the last updates.
        if len(self.rows) < due < run.evaluations:
            self._measure(due)
        return not run.episodes or self.episodes < run.episodes

    def _on_training_end(self) -> None:
        result = self._measure(self.run.evaluations)
        self.notes = result.notes
        pairs = np.column_stack([result.predictions, result.returns])
        self.calibration = np.random.default_rng(0).permutation(pairs)[:_CALIBRATION_POINTS].tolist()

    def _measure(self, due: int) -> GapResult:
        # The variants of one seed meet the same evaluation episodes, and new ones each time.
        seed = self.run.seed * self.run.evaluations + due
        result = measure_prediction_gap(self.model, self.env, seed, **self.run.gap_kwargs)  # type: ignore[arg-type]
        row: dict[str, float] = {"step": self.model.num_timesteps, "episode": self.episodes}
        row |= {
            key: float(getattr(result, key)) for key in ("score", "gap", "predicted", "realized", "start_gap")
        }
        self.rows += [{"evaluation": index + 1} | row for index in range(len(self.rows), due)]
        return result
