"""The folder of one training run, and the callbacks that fill it."""

import json
import os
import select
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.checkpoint import RollingCheckpointCallback, checkpoint_path, latest_checkpoint
from sb3_double_dueling.cli import is_from_user_code
from sb3_double_dueling.cli.arguments import folder_name
from sb3_double_dueling.common.files import atomic_write, check_format_version
from sb3_double_dueling.config.config import CONFIG, Config
from sb3_double_dueling.gap.measure import stage_for_run
from sb3_double_dueling.gap.stage import Stage
from sb3_double_dueling.sb3.base import DoubleDuelingBase

FORMAT_VERSION = 1
MODEL = "model.zip"
BEST_MODEL = "best_model.zip"
CHECKPOINTS = "checkpoints"
STATISTICS = "vecnormalize.pkl"


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, and the settings that are written down in it."""

    folder: Path
    config: Config
    seed: int
    #: While a finished run is being extended, the step at which that began.
    extended_at: int | None = None
    #: Once it has been extended, the length that it was started with.
    first_length: int | None = None

    @classmethod
    def create(cls, parent: Path, config: Config, seed: int) -> "RunFolder":
        """Claim the first free folder, ``<env>_<number>``."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            folder = parent / f"{folder_name(str(config.env))}_{number}"
            with suppress(FileExistsError):
                folder.mkdir()
                break
        return cls(folder, config, seed).written()

    @classmethod
    def open(cls, folder: Path) -> "RunFolder":
        try:
            data = json.loads((folder / CONFIG).read_bytes())
            check_format_version(data["format_version"], FORMAT_VERSION, str(folder / CONFIG))
            config = Config.from_dict(data)
            return cls(folder, config, data["seed"], data.get("extended_at"), data.get("first_length"))
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, KeyError) as error:
            raise ValueError(
                f"{folder} is not a folder that `train` wrote: it has no valid {CONFIG}."
            ) from error

    @classmethod
    def last_unfinished(cls, parent: Path, env_id: str | None) -> "RunFolder":
        """The unfinished run, of this env or of any, that has the newest checkpoint."""
        pattern = f"{folder_name(env_id)}_*" if env_id else "*"
        folders = [path.parent for path in parent.glob(f"{pattern}/{CHECKPOINTS}")]
        checkpoints = filter(None, (latest_checkpoint(path / CHECKPOINTS) for path in folders))
        for checkpoint in sorted(checkpoints, key=lambda path: path.stat().st_mtime, reverse=True):
            folder = checkpoint.parent.parent
            # Opening a run needs its env, which a finished one may have lost.
            if not (folder / MODEL).exists() or b'"extended_at"' in (folder / CONFIG).read_bytes():
                return cls.open(folder)
        raise ValueError(f"No unfinished run in {parent} has a checkpoint. Give --resume a run's folder.")

    @property
    def checkpoints(self) -> Path:
        return self.folder / CHECKPOINTS

    @property
    def is_finished(self) -> bool:
        return (self.folder / MODEL).exists() and self.extended_at is None

    def checkpoint_to_resume(self) -> Path:
        if (checkpoint := latest_checkpoint(self.checkpoints)) is None:
            raise ValueError(f"{self.folder} has no checkpoint to resume from. Start a new run.")
        return checkpoint

    def extended(self, at: int, steps: int) -> "RunFolder":
        """Write down a greater length. A finished model stays, and also gets a copy that outlasts the run."""
        start = self.extended_at
        if self.is_finished:
            start = at
            with atomic_write(self.folder / f"model_{self.config.n_timesteps}_steps.zip") as file:
                file.write((self.folder / MODEL).read_bytes())
        config = replace(self.config, hyperparams=self.config.hyperparams | {"n_timesteps": steps})
        first_length = self.first_length or self.config.n_timesteps
        return replace(self, config=config, extended_at=start, first_length=first_length).written()

    def written(self) -> "RunFolder":
        data = {"format_version": FORMAT_VERSION, **self.config.to_record(), "seed": self.seed}
        data |= {
            key: vars(self)[key] for key in ("extended_at", "first_length") if vars(self)[key] is not None
        }
        with atomic_write(self.folder / CONFIG) as file:
            file.write(json.dumps(data, indent=2).encode())
        return self


class SaveOrStop(BaseCallback):
    """Saves the model when training ends. On a signal, writes a checkpoint at the next step and stops."""

    model: DoubleDuelingBase

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self.run, self.received, self.stopped, self.saved = run, 0, False, False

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
            self.saved = True
            if self.run.extended_at is not None:
                replace(self.run, extended_at=None).written()


class RunCheckpoints(RollingCheckpointCallback):
    """Also writes one at the end, from which the run can be extended."""

    def _on_training_end(self) -> None:
        if not checkpoint_path(self.folder, self.model.num_timesteps).exists():
            self.save_freq = 1
        super()._on_training_end()


def stage_beside(model: DoubleDuelingBase, run: RunFolder, settings: dict[str, Any]) -> Stage | None:
    """Envs that can be played while the run trains, if there are any."""
    try:
        return stage_for_run(model, partial(run.config.make_env, run.seed), settings)
    except Exception as error:
        if is_from_user_code(error):
            raise
        print(
            "A second instance of this env cannot run during training, so the model is evaluated only "
            "afterwards."
        )
        return None
