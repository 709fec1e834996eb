"""When a run of a study is measured, and when it stops."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from sb3_double_dueling.experiments.folder import MEASURES
from sb3_double_dueling.experiments.policy_agent import PolicyAgent
from sb3_double_dueling.gap.callback import MeasuringCallback
from sb3_double_dueling.gap.measure import measure, stage_for_run
from sb3_double_dueling.gap.stage import Stage

if TYPE_CHECKING:
    from sb3_double_dueling.experiments.run import Run


def has_gap(model: object) -> bool:
    return isinstance(model, DQN | QRDQN)


class Timetable(MeasuringCallback):
    """Measures at equal fractions of a budget of steps or episodes, and stops when the episodes are spent.

    :param refresh: Brings the model up to date, where it is not trained by its own ``learn``.
    """

    def __init__(self, run: "Run", refresh: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.run, self.episodes, self._refresh = run, 0, refresh
        self.rows: list[dict[str, Any]] = []
        #: Whether a score fell below the run's cutoff.
        self.stopped_early = False
        self.started, self._next_step = time.time(), 0

    def get_state(self) -> dict[str, Any]:
        """All that a run's checkpoint needs beside the model, as plain data."""
        return {"rows": self.rows, "episodes": self.episodes, "seconds": time.time() - self.started}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows, self.episodes = state["rows"], state["episodes"]
        self.started -= state["seconds"]

    def _on_training_start(self) -> None:
        self._open()

    def _player(self) -> Any:
        return self.model if has_gap(self.model) else PolicyAgent(self.model)

    def _open_stage(self) -> Stage:
        run, player = self.run, self._player()
        stage = stage_for_run(player, partial(run.config.make_env, run.seed), run.gap_kwargs)
        if run.arm.is_stock and getattr(player, "_last_obs", True) is None:  # a trial moved the simulator
            self.model._last_obs = self.training_env.reset()  # type: ignore[assignment]
        return stage

    def _on_step(self) -> bool:
        return self.advance(self.num_timesteps, int(np.count_nonzero(self.locals.get("dones", 0))))

    def advance(self, steps: int, ended: int) -> bool:
        """Note the steps so far and the episodes that have just ended. Return whether to go on."""
        if steps < self._next_step and not ended:
            return True
        if self._stage is None:  # a population is about to reset its envs, which the trials may move
            self._open()
        run, total = self.run, self.run.config.n_timesteps
        self.episodes += ended
        due = steps * run.evaluations // total
        self._next_step = (due + 1) * total // run.evaluations
        if run.episodes:
            due = max(due, self.episodes * run.evaluations // run.episodes)
        # The last measurement waits for the last updates.
        if len(self.rows) < due < run.evaluations:
            self._measure(due)
            self.stopped_early = self.rows[-1]["score"] < run.cutoffs.get(due, -np.inf)
        return not self.stopped_early and (not run.episodes or self.episodes < run.episodes)

    def _on_training_end(self) -> None:
        if not self.stopped_early:
            self._measure(self.run.evaluations)

    def _measure(self, due: int) -> None:
        self._refresh()
        # The arms of one seed meet the same evaluation episodes, and new ones each time.
        seed = self.run.seed * self.run.evaluations + due
        stage = self._current_stage()
        assert stage is not None
        stage.player = self._player()
        self.last = measure(stage, self.run.gap_kwargs | {"seed": seed})
        row: dict[str, float] = {"step": self.model.num_timesteps, "episode": self.episodes}
        row |= {column: float(self.last.scalars()[name]) for column, name in MEASURES.items()}
        if not has_gap(self.model):
            row |= dict.fromkeys(MEASURES.keys() - {"score"}, np.nan)
        self.rows += [{"evaluation": index + 1} | row for index in range(len(self.rows), due)]
