"""Measures the prediction gap during training."""

import csv
import io
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.common.rng import private_rngs
from sb3_double_dueling.gap.environment import EnvSource, is_training_env, opened, prepared
from sb3_double_dueling.gap.measure import check_model, complete_settings, measure_prediction_gap
from sb3_double_dueling.gap.output import tagged, write_charts, write_result
from sb3_double_dueling.gap.result import GapResult


class PredictionGapCallback(BaseCallback):
    """
    Measure the prediction gap at a fixed interval and when training ends, and log it under ``gap/``.
    Training goes exactly as it would without this callback. ``history`` lists ``(step, GapResult)``.

    :param eval_env: An id, a factory, an env or a VecEnv, but not the training env itself.
        By default the training env is copied as it is when ``learn()`` starts.
    :param eval_freq: Env steps between measurements, counted over all training envs
    :param verbose: 1 prints each measurement's summary
    :param measure_kwargs: Passed to ``measure_prediction_gap``
    """

    model: Any

    def __init__(
        self, eval_env: EnvSource = None, eval_freq: int = 10_000, verbose: int = 0, **measure_kwargs: Any
    ):
        super().__init__(verbose)
        if not eval_freq >= 1:
            raise ValueError(f"eval_freq must be a number of env steps, at least 1, not {eval_freq!r}.")
        self._settings = complete_settings(**measure_kwargs)
        self._check_wrappers = self._settings.pop("check_wrappers")
        self.eval_env, self.eval_freq = eval_env, eval_freq
        self.history: list[tuple[int, GapResult]] = []
        self._cleanup = ExitStack()

    def _on_training_start(self) -> None:
        check_model(self.model)
        if is_training_env(self.model, self.eval_env):
            raise ValueError(
                "eval_env is the training env: measuring on it would put impossible transitions in the "
                "replay buffer. Leave eval_env out to measure on a copy, or pass a separate env."
            )
        self._cleanup.close()  # an earlier learn() may have been interrupted
        with private_rngs(0, self.model.device), ExitStack() as cleanup:
            self._env = cleanup.enter_context(opened(self.model, self.eval_env, self._settings["n_streams"]))
            with prepared(self.model, self._env, self._check_wrappers):
                self._cleanup = cleanup.pop_all()  # the env passed every check
        self._last_step = self.num_timesteps
        self._measured = False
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
            with private_rngs(0, self.model.device):
                self._cleanup.close()

    def _measure(self) -> None:
        step = self.model.num_timesteps
        result = measure_prediction_gap(self.model, self._env, check_wrappers=False, **self._settings)
        self._last_step, self._measured = step, True
        self.history.append((step, result))
        write_result(self.logger, step, result, self._dueling)
        if self.verbose:
            print(f"Prediction gap at step {step:,}\n{result.summary()}")

    @property
    def _dueling(self) -> bool:
        return getattr(self.model, "dueling", False)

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
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        with atomic_write(path) as file:
            file.write(text.getvalue().encode())
