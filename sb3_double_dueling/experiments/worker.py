"""What a worker process does with a job: one run, or a population of them."""

import json
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.progress import Share
from sb3_double_dueling.experiments.run import Outcome, Run
from sb3_double_dueling.experiments.timetable import Timetable
from sb3_double_dueling.sb3.base import DoubleDuelingBase, Model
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
    #: Where a population reports how far it is.
    share: Share | None = None

    def report(self, fraction: float) -> None:
        if self.share:
            self.share.set(fraction * len(self.runs))

    def split(self, reason: str) -> list["Job"]:
        return [Job([run], alone=reason) for run in self.runs]


def attempt(job: Job) -> list[Outcome] | str:
    """Each run's outcome, or why the population failed as a whole.

    It works on one thread, so that its sums, and so its results, do not depend on the workers.
    """
    with _ONE_AT_A_TIME, private_rngs(0, CPU):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return [_run_alone(job.runs[0], job.alone)] if job.alone else _run_together(job)
        except Exception as error:
            return [(job.runs[0].name, traceback.format_exc())] if job.alone else str(error) or repr(error)
        finally:
            torch.set_num_threads(threads)


def _run_together(job: Job) -> list[Outcome]:
    started, lockstep, runs = time.time(), Lockstep(job.device), job.runs
    timetables: dict[DoubleDuelingBase, Timetable] = {}
    failures: dict[str, str] = {}
    for run in {id(run.arm): run for run in runs}.values():
        run.check_env()
    with ExitStack() as opened:
        for run in runs:
            model = run.make_model(opened.enter_context(closing(run.make_env())), device="cpu")
            timetable = timetables[model] = Timetable(run, partial(lockstep.refresh, model))
            opened.callback(timetable.close)
            timetable.init_callback(model)
            lockstep.add(model, timetable.advance)
        lockstep.learn(runs[0].config.n_timesteps, job.report)
        for model, timetable in timetables.items():
            try:
                if error := lockstep.error(model):
                    raise error
                timetable.on_training_end()
            except Exception:
                failures[timetable.run.name] = traceback.format_exc()
    how = started, (time.time() - started) / len(runs), f"in a population of {len(runs)} on {job.device}"
    return [
        (run.name, failures.get(run.name) or run.record(timetable, *how))
        for run, timetable in zip(runs, timetables.values(), strict=True)
    ]


def _run_alone(run: Run, reason: str) -> Outcome:
    run.check_env()
    with ExitStack() as opened:
        timetable, metrics = Timetable(run), (run.metrics or Metrics)()
        model = run.make_model(env := opened.enter_context(closing(run.make_env())))
        opened.callback(timetable.close)
        callbacks = [*run.config.make_callbacks(), *([metrics] if run.metrics else []), timetable]
        if path := _checkpoint_file(run, model):
            callbacks.append(_Checkpoints(path, timetable))
        if not (path and path.exists()):
            model.learn(run.config.n_timesteps, callbacks, log_interval=None)
        elif model := _restored(path, model, env, timetable):
            model.resume(callbacks, log_interval=None)
        else:
            opened.close()  # the env may be half restored
            path.unlink()
            return _run_alone(run, reason)
    record = run.record(timetable, timetable.started, time.time() - timetable.started, f"alone: {reason}")
    return run.name, record | {"metrics": metrics.points}


def _checkpoint_file(run: Run, model: BaseAlgorithm) -> Path | None:
    """None where going on would lose the state of the user's callbacks, or skip another ``learn``."""
    if run.checkpoints is None or run.has_callbacks or type(model).learn is not DoubleDuelingBase.learn:
        return None
    return run.checkpoints / f"{run.name}.ckpt"


def _restored(path: Path, new: Model, env: VecEnv, timetable: Timetable) -> Model | None:
    """The model in a checkpoint, unless that is damaged or its class cannot load it."""
    try:
        model = new.load_checkpoint(path, env, new.device)
        timetable.set_state(json.loads(model.attachments.pop(_TIMETABLE)))
    except Exception:
        return None
    model.set_logger(Logger(None, []))
    return model


class _Checkpoints(BaseCallback):
    """Keeps a long run's latest state, so that an interrupted study can go on from there."""

    model: DoubleDuelingBase

    def __init__(self, path: Path, timetable: Timetable) -> None:
        super().__init__()
        self.path, self.timetable = path, timetable
        self._due = time.monotonic() + CHECKPOINT_SECONDS

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self.model.attachments[_TIMETABLE] = json.dumps(self.timetable.get_state()).encode()
        # Neither a full disk nor a part that cannot be pickled need end the run.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.model.save_checkpoint(self.path)
        del self.model.attachments[_TIMETABLE]
        self._due = now + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - now))
