"""The folder of one training run, and stopping that run so that it can go on later."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import FrameType

from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.checkpoint import latest_checkpoint
from sb3_double_dueling.cli.arguments import folder_name
from sb3_double_dueling.common.files import atomic_write, check_format_version
from sb3_double_dueling.config import Config

FORMAT_VERSION = 1
MODEL = "model.zip"
CONFIG = "config.json"
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Run:
    """A run's folder, and the settings that are written down in it."""

    folder: Path
    config: Config
    seed: int

    @classmethod
    def create(cls, parent: Path, config: Config, seed: int) -> "Run":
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
    def open(cls, folder: Path) -> "Run":
        try:
            data = json.loads((folder / CONFIG).read_bytes())
            check_format_version(data["format_version"], FORMAT_VERSION, str(folder / CONFIG))
            return cls(folder, Config.from_dict(data), data["seed"])
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, KeyError) as error:
            raise ValueError(
                f"{folder} is not a folder that `train` wrote: it has no valid {CONFIG}."
            ) from error

    @classmethod
    def last_unfinished(cls, parent: Path, env_id: str | None) -> "Run":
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


class StopOnSignal(BaseCallback):
    """On Ctrl-C or SIGTERM, write a checkpoint at the next step and stop training.

    :param folder: Where the run's checkpoints are.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.received: int | None = None
        self.stopped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C is the way out of an env that hangs. Older checkpoints are safe from it.
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def _on_step(self) -> bool:
        if self.received is not None:
            path = self.folder / f"checkpoint_{self.num_timesteps}_steps.ckpt"
            self.model.save_checkpoint(path)  # type: ignore[attr-defined]
            self.stopped = True
        return not self.stopped
