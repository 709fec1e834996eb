"""What a worker process does with a job: one run, or a population of them."""

import json
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.run import Outcome, Run
from sb3_double_dueling.experiments.timetable import Timetable
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from sb3_double_dueling.sb3.lockstep import Lockstep

#: Seconds between a single run's checkpoints, unless writing them would take over a twentieth of its time.
CHECKPOINT_SECONDS = 120
_TIMETABLE = "timetable.json"
# Runs draw from global generators, so the threads of a Dask worker must take turns.
_ONE_AT_A_TIME = threading.Lock()


class Job(NamedTuple):
    """A population on ``device``, or one run and the reason why it is ``alone``."""

    runs: list[Run]
    device: str = "cpu"
    alone: str | None = None

    def split(self, reason: str) -> list["Job"]:
        return [Job([run], alone=reason) for run in self.runs]


def attempt(job: Job) -> list[Outcome] | str:
    """Each run's outcome, or why the population failed as a whole.

    It works on one thread, so that its sums, and so its results, do not depend on the workers.
    """
    with _ONE_AT_A_TIME:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return [_run_alone(job.runs[0], job.alone)] if job.alone else _run_together(job)
        except Exception as error:
            return [(job.runs[0].name, traceback.format_exc())] if job.alone else str(error) or repr(error)
        finally:
            torch.set_num_threads(threads)


def _run_together(job: Job) -> list[Outcome]:
    started, lockstep, runs, timetables = time.time(), Lockstep(job.device), job.runs, []
    for run in {id(run.arm): run for run in runs}.values():
        run.check_env()
    with ExitStack() as opened:
        for run in runs:
            model = run.make_model(opened.enter_context(closing(run.config.make_env(run.seed))), device="cpu")
            timetables.append(opened.enter_context(closing(Timetable(run, partial(lockstep.refresh, model)))))
            timetables[-1].init_callback(model)
            lockstep.add(model, timetables[-1].advance)
        lockstep.learn(runs[0].config.n_timesteps)
        failures = {}
        for run, timetable in zip(runs, timetables, strict=True):
            try:
                if error := lockstep.error(timetable.model):  # type: ignore[arg-type]
                    raise error
                timetable.on_training_end()
            except Exception:
                failures[run.name] = traceback.format_exc()
    how = started, (time.time() - started) / len(runs), f"in a population of {len(runs)} on {job.device}"
    return [
        (run.name, failures.get(run.name) or run.record(timetable, *how))
        for run, timetable in zip(runs, timetables, strict=True)
    ]


def _run_alone(run: Run, reason: str) -> Outcome:
    run.check_env()
    started = time.time()
    with closing(run.config.make_env(run.seed)) as env, closing(Timetable(run)) as timetable:
        metrics = (run.metrics or Metrics)()
        model = run.make_model(env)
        callbacks = [*run.config.make_callbacks(), *[metrics] * bool(run.metrics), timetable]
        # A checkpoint would lack the state of the user's callbacks.
        can_resume = run.checkpoints and isinstance(model, DoubleDuelingBase) and not run.has_callbacks
        path = run.checkpoints / f"{run.name}.ckpt" if run.checkpoints and can_resume else None
        callbacks += [_Checkpoints(path, timetable, started)] if path else []
        if path and path.exists():
            model = type(model).load_checkpoint(path, env, model.device)
            model.set_logger(Logger(None, []))
            timetable.rows, timetable.episodes, seconds = json.loads(model.attachments.pop(_TIMETABLE))
            started = callbacks[-1].started = started - seconds  # type: ignore[attr-defined]
            model.resume(callbacks, log_interval=None)
        else:
            model.learn(run.config.n_timesteps, callbacks, log_interval=None)
    record = run.record(timetable, started, time.time() - started, f"alone: {reason}")
    return run.name, record | {"metrics": metrics.points}


class _Checkpoints(BaseCallback):
    """Keeps a long run's latest state, so that an interrupted study can go on from there."""

    model: Any

    def __init__(self, path: Path, timetable: Timetable, started: float) -> None:
        super().__init__()
        self.path, self.timetable, self.started = path, timetable, started
        self._due = time.monotonic() + CHECKPOINT_SECONDS

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        state = [self.timetable.rows, self.timetable.episodes, time.time() - self.started]
        self.model.attachments[_TIMETABLE] = json.dumps(state).encode()
        with suppress(OSError), warnings.catch_warnings():  # a full disk need not end the run
            warnings.simplefilter("ignore")
            self.model.save_checkpoint(self.path)
        del self.model.attachments[_TIMETABLE]
        self._due = now + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - now))
