"""Writing checkpoints at intervals."""

import os
import re
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.common.rules import count
from sb3_double_dueling.sb3.base import DoubleDuelingBase

_NAME = re.compile(r"checkpoint_(\d+)_steps\.ckpt")


def checkpoint_path(folder: str | os.PathLike[str], step: int) -> Path:
    """Where the checkpoint of this step goes."""
    return Path(folder) / f"checkpoint_{step}_steps.ckpt"


def _checkpoints(folder: str | os.PathLike[str]) -> list[tuple[int, Path]]:
    """The step and path of each checkpoint in ``folder``, earliest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in Path(folder).glob("*.ckpt"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The furthest checkpoint that :class:`RollingCheckpointCallback` left in ``folder``, if any."""
    return max(_checkpoints(folder), default=(0, None))[1]


class RollingCheckpointCallback(BaseCallback):
    """Writes ``checkpoint_<steps>_steps.ckpt`` at intervals, and keeps the last few.

    It writes between rollouts, when every other callback has finished with the last step.

    :param save_freq: Env steps between checkpoints, for any number of envs.
    :param folder: Holds the checkpoints of this run and of no other.
    :param keep: How many to keep. An older one goes only once a newer one is whole.
    """

    model: DoubleDuelingBase

    def __init__(self, save_freq: int, folder: str | os.PathLike[str], keep: int = 3) -> None:
        super().__init__()
        self.save_freq, self.keep = count(1).check("save_freq", save_freq), count(1).check("keep", keep)
        self.folder = Path(folder)
        self._last_step = 0

    def _on_training_start(self) -> None:
        if not isinstance(self.model, DoubleDuelingBase):
            raise ValueError(f"{type(self.model).__name__} has no checkpoints. Use SB3's CheckpointCallback.")
        self._last_step = self.model.num_timesteps
        for step, path in _checkpoints(self.folder):
            if step > self._last_step:
                raise ValueError(
                    f"{path} is further on than this run, which would overwrite it. Resume from it, "
                    "delete it, or choose another folder."
                )

    def _on_rollout_start(self) -> None:
        step = self.model.num_timesteps
        if step // self.save_freq > self._last_step // self.save_freq:
            self._last_step = step
            self.model.save_checkpoint(checkpoint_path(self.folder, step))
            for _, path in _checkpoints(self.folder)[: -self.keep]:
                path.unlink()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._on_rollout_start()
