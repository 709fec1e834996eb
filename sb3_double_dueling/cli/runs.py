"""The folder of one training run, and the callbacks that fill it."""

import json
import os
import select
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from types import FrameType

from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.checkpoint import checkpoint_path, latest_checkpoint
from sb3_double_dueling.cli import is_from_user_code
from sb3_double_dueling.cli.arguments import folder_name
from sb3_double_dueling.common.files import atomic_write, check_format_version
from sb3_double_dueling.config import Config
from sb3_double_dueling.gap.callback import PredictionGapCallback
from sb3_double_dueling.gap.measure import open_stage, stage_for_run
from sb3_double_dueling.gap.stage import Stage
from sb3_double_dueling.sb3.base import DoubleDuelingBase

FORMAT_VERSION = 1
MODEL = "model.zip"
CONFIG = "config.json"
CHECKPOINTS = "checkpoints"
STATISTICS = "vecnormalize.pkl"


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, and the settings that are written down in it."""

    folder: Path
    config: Config
    seed: int

    @classmethod
    def create(cls, parent: Path, config: Config, seed: int) -> "RunFolder":
        """Claim the first free folder, ``<env>_<number>``."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            folder = parent / f"{folder_name(str(config.env))}_{number}"
            with suppress(FileExistsError):
                folder.mkdir()
                break
        with atomic_write(folder / CONFIG) as file:
            data = {"format_version": FORMAT_VERSION, **config.to_record(), "seed": seed}
            file.write(json.dumps(data, indent=2).encode())
        return cls(folder, config, seed)

    @classmethod
    def open(cls, folder: Path) -> "RunFolder":
        try:
            data = json.loads((folder / CONFIG).read_bytes())
            check_format_version(data["format_version"], FORMAT_VERSION, str(folder / CONFIG))
            return cls(folder, Config.from_dict(data), data["seed"])
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, KeyError) as error:
            raise ValueError(
                f"{folder} is not a folder that `train` wrote: it has no valid {CONFIG}."
            ) from error

    @classmethod
    def last_unfinished(cls, parent: Path, env_id: str | None) -> "RunFolder":
        """The unfinished run, of this env or of any, that has the newest checkpoint."""
        pattern = f"{folder_name(env_id)}_*" if env_id else "*"
        folders = [path.parent for path in parent.glob(f"{pattern}/{CHECKPOINTS}")]
        checkpoints = [
            latest_checkpoint(path / CHECKPOINTS) for path in folders if not (path / MODEL).exists()
        ]
        newest = max(filter(None, checkpoints), key=lambda path: path.stat().st_mtime, default=None)
        if newest is None:
            raise ValueError(f"No unfinished run in {parent} has a checkpoint. Give --resume a run's folder.")
        return cls.open(newest.parent.parent)

    @property
    def checkpoints(self) -> Path:
        return self.folder / CHECKPOINTS

    def checkpoint_to_resume(self) -> Path:
        if (self.folder / MODEL).exists():
            raise ValueError(f"This run has finished: its model is {self.folder / MODEL}.")
        if (checkpoint := latest_checkpoint(self.checkpoints)) is None:
            raise ValueError(f"{self.folder} ended before its first checkpoint. Start a new run.")
        return checkpoint


class SaveOrStop(BaseCallback):
    """Saves the model when training ends. On a signal, writes a checkpoint at the next step and stops."""

    model: DoubleDuelingBase

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self.run, self.received, self.stopped = run, 0, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)
        with ExitStack() as undo:
            for number in numbers:
                undo.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C is the way out of an env that hangs. Older checkpoints are safe from it.
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if number not in (signal.SIGINT, signal.SIGTERM):  # printing to a closed terminal would raise
            outputs = select.poll()
            for output in (1, 2):
                outputs.register(output, select.POLLHUP)
            for output, _ in outputs.poll(0):
                os.dup2(os.open(os.devnull, os.O_WRONLY), output)

    def _on_step(self) -> bool:
        if self.received and not self.stopped:
            self.model.save_checkpoint(checkpoint_path(self.run.checkpoints, self.num_timesteps))
            self.stopped = True
        return not self.stopped

    def _on_training_end(self) -> None:
        if not self.stopped:
            if statistics := self.model.preprocessing.statistics:  # also for VecNormalize.load
                with atomic_write(self.run.folder / STATISTICS) as file:
                    file.write(statistics)
            self.model.save(self.run.folder / MODEL)


class RunGap(PredictionGapCallback):
    """Measures beside the training env where that can be done, or else on it once training is over."""

    model: DoubleDuelingBase

    def __init__(self, run: RunFolder, eval_freq: int) -> None:
        super().__init__(None, eval_freq)
        self.run = run

    def _open_stage(self) -> Stage | None:
        try:
            return stage_for_run(self.model, partial(self.run.config.make_env, self.run.seed), self._settings)
        except Exception as error:
            if is_from_user_code(error):
                raise
            print("This env cannot be played beside itself, so the gap is measured only after training.")
            return None

    def _on_training_end(self) -> None:
        if self._stage is None:
            self._stage = open_stage(self.model.agent(), self.model.env, self._settings)
            self._stage.training_env = self.model.env
        super()._on_training_end()
