"""Measures the prediction gap during training."""

from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.common.rng import private_rngs
from sb3_double_dueling.common.rules import real
from sb3_double_dueling.gap.measure import complete_settings, measure, open_stage
from sb3_double_dueling.gap.output import tagged, write_charts, write_result
from sb3_double_dueling.gap.result import GapResult
from sb3_double_dueling.gap.stage import EnvSource, Stage, overlaps


class MeasuringCallback(BaseCallback):
    """Owns the envs that it measures on, which follow the model's if ``set_env`` changes that."""

    _stage: Stage | None = None

    def _open_stage(self) -> Stage | None:
        raise NotImplementedError

    def _open(self) -> None:
        self.close()  # an earlier learn() may have been interrupted
        self._stage = self._open_stage()

    def _current_stage(self) -> Stage | None:
        if self._stage is not None and self._stage.training_env is not self.model.env:
            self._open()
        return self._stage

    def close(self) -> None:
        """Close the envs that it built."""
        if self._stage is not None:
            with private_rngs(0, self.model.device):
                self._stage.close()


class PredictionGapCallback(MeasuringCallback):
    """Log the prediction gap (predicted Q minus the return then earned) under ``gap/`` during training.

    It measures at a fixed interval and when training ends, and does not affect training. ``history`` lists
    ``(step, GapResult)`` pairs.

    :param eval_env: An env id, a function that builds an env, an env or a VecEnv, but not the training env
        itself. By default the training env is copied at each measurement.
    :param eval_freq: Timesteps between measurements, counted over all training envs
    :param verbose: 1 prints each measurement's summary
    :param measure_kwargs: Passed to ``measure_prediction_gap``
    """

    def __init__(
        self, eval_env: EnvSource = None, eval_freq: int = 10_000, verbose: int = 0, **measure_kwargs: Any
    ):
        super().__init__(verbose)
        self._settings = complete_settings(**measure_kwargs)
        self.eval_env, self.eval_freq = eval_env, real(1).check("eval_freq", eval_freq)
        self.history: list[tuple[int, GapResult]] = []

    def _on_training_start(self) -> None:
        if overlaps(self.eval_env, self.model.env):
            raise ValueError(
                "eval_env is the training env: measuring on it would put impossible transitions in the "
                "replay buffer. Leave eval_env out to measure on a copy, or pass a separate env."
            )
        self._open()
        self._last_step, self._measured = self.num_timesteps, False
        self._dueling = getattr(self.model, "dueling", False)
        write_charts(self.logger)

    def _on_step(self) -> bool:
        due = self.num_timesteps // self.eval_freq > self._last_step // self.eval_freq
        # The last step is left to the end of training, which comes after the last updates.
        if due and self.num_timesteps < self.model._total_timesteps:
            self._measure()
        return True

    def _on_training_end(self) -> None:
        try:
            if not (self._measured and self._last_step == self.model.num_timesteps):
                self._measure()
        finally:
            self.close()

    def _open_stage(self) -> Stage | None:
        return open_stage(self.model, self.eval_env, self._settings, rehearse=True)

    def _measure(self) -> None:
        if (stage := self._current_stage()) is None:
            return
        step, result = self.model.num_timesteps, measure(stage, self._settings)
        self._last_step, self._measured = step, True
        self.history.append((step, result))
        write_result(self.logger, step, result, self._dueling)
        if self.verbose:
            print(f"Prediction gap at step {step:,}\n{result.summary()}")

    def write_csv(self, path: str | Path, overwrite: bool = False) -> None:
        """
        Write the history, one row per measurement: its step and each logged scalar.

        :param path: The file to write
        :param overwrite: Whether an existing file may be replaced
        """
        if not self.history:
            raise ValueError("There is no measurement to write yet: pass this callback to learn() first.")
        if Path(path).exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
        rows = [{"step": step, **tagged(result, self._dueling)} for step, result in self.history]
        lines = [rows[0], *(map(str, row.values()) for row in rows)]
        with atomic_write(path) as file:
            file.writelines(f"{','.join(line)}\n".encode() for line in lines)
