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
    """Return the latest checkpoint that :class:`RollingCheckpointCallback` saved in ``folder``, if any."""
    return max(_checkpoints(folder), default=(0, None))[1]


class RollingCheckpointCallback(BaseCallback):
    """Save ``checkpoint_<steps>_steps.ckpt`` at regular intervals, and keep the latest few.

    It saves between rollouts, when every other callback has finished with the last step.

    :param save_freq: Timesteps between checkpoints, counted over all envs.
    :param folder: The folder for this run's checkpoints. Do not share it between runs.
    :param keep: How many to keep. An old checkpoint is deleted only after a new one is fully written.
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
                    f"{path} is from a later timestep than this run, which would overwrite it. Resume from "
                    "it, delete it, or choose another folder."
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
