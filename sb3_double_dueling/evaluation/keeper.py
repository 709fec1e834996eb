"""All the measuring of one training run, within a share of its env steps."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.evaluation.diagnosis import diagnose_on
from sb3_double_dueling.evaluation.episodes import gap_of, play_episodes, steps_of
from sb3_double_dueling.evaluation.findings import Finding
from sb3_double_dueling.evaluation.score import Score
from sb3_double_dueling.gap.callback import MeasuringCallback
from sb3_double_dueling.gap.measure import complete_settings, measure
from sb3_double_dueling.gap.output import write_charts, write_result, write_values
from sb3_double_dueling.gap.result import N_STREAMS, GapResult
from sb3_double_dueling.gap.stage import Stage
from sb3_double_dueling.sb3.archive import opened
from sb3_double_dueling.sb3.base import DoubleDuelingBase

#: Shares of the run's env steps: for all measuring, and for the part that comes during training.
SHARE, PERIODIC_SHARE = 0.1, 0.04
#: In a shorter run, the trial of the envs to measure on would take much of the periodic share.
MIN_STEPS = 10_000
_EPISODES, _RANDOM_EPISODES = 100, 30
_KEPT_STEPS = 1_000
#: The entry of the best model's file that says what it was chosen by.
_CHOICE = "choice.json"
# Added to the run's seed. Choosing, scoring and a later `evaluate` must each meet other episodes.
_CHOOSING, _SCORING = 2**31, 2**32


class Choice(NamedTuple):
    """The best periodic measurement. As a maximum it is too high, so it is never reported."""

    step: int
    mean: float


class Outcome(NamedTuple):
    """
    :param score: The last model's
    :param gap: The last model's, unless its episodes were too few or too short
    :param rival: The step of the best earlier model, and its score on episodes that did not choose it
    :param best_step: That of the model which was kept as the best: the last or its rival
    :param findings: The last model's diagnosis, from the episodes of its score, if there are any
    """

    score: Score
    gap: GapResult | None
    rival: tuple[int, Score] | None
    best_step: int
    findings: list[Finding] | None


def _whole_mean(score: Score) -> float:
    """Part of an episode beats nothing: where steps cost, it would beat any whole one."""
    return score.mean if score.episodes and not score.cut else -math.inf


class Scorekeeper(MeasuringCallback):
    """
    Scores the model at each tenth of the run if the budget allows, and keeps the best. The gap is taken
    from the same episodes. Call :meth:`finish` after training, and :meth:`close` in any case.

    :param stage_for: Gives envs that can be played during training, or None. It takes the gap's settings
    :param best_path: Where the best model goes. One that is there already has to be beaten
    :param first_step: The budget is a share of the steps from here to the end of the run
    :param gap_every: Steps between full measurements of the gap, which then come on top of the budget
    """

    model: DoubleDuelingBase

    def __init__(
        self,
        stage_for: Callable[[dict[str, Any]], Stage | None],
        best_path: Path,
        seed: int,
        first_step: int = 0,
        gap_every: int | None = None,
    ) -> None:
        super().__init__()
        self._stage_for, self.best_path, self.seed = stage_for, best_path, seed
        self.first_step, self.gap_every = first_step, gap_every
        # Few episodes fit at once, and each env costs a copy and a reset.
        self._settings = complete_settings(n_streams=N_STREAMS if gap_every else 4)
        #: What measuring has taken so far.
        self.steps, self.seconds = 0, 0.0
        self._choice: Choice | None = None
        self._longest = 0

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def _on_training_start(self) -> None:
        self._started_at = self._last_step = self.model.num_timesteps
        planned = self.model._total_timesteps
        self._every = self.gap_every or max((planned - self.first_step) // 10, 1)
        with self._timed():
            if self.best_path.exists():
                with opened(self.best_path, ".zip", "a saved model") as archive:
                    self._choice = Choice(*json.loads(archive.attachments().get(_CHOICE, "[0, -Infinity]")))
            write_charts(self.logger)
            if self.gap_every or planned - self._started_at >= MIN_STEPS:
                self._open()

    def _open_stage(self) -> Stage | None:
        stage = self._stage_for(self._settings)
        self.steps += stage.trial_steps if stage else 0
        return stage

    def _on_step(self) -> bool:
        step = self.num_timesteps
        if step // self._every > self._last_step // self._every and step < self.model._total_timesteps:
            self._last_step = step
            with self._timed():
                self._measure()
        return True

    def _measure(self) -> None:
        if (stage := self._current_stage()) is None:
            return
        allowance = int(PERIODIC_SHARE * (self.num_timesteps - self._started_at)) - self.steps
        if self.gap_every:
            self._offer(self._full_gap(stage).score)
        elif allowance >= 3 * self._episode_length():  # or else it saves up for the next time
            score = self._play(stage, _CHOOSING, allowance)
            self._longest = max(episode.length for episode in score.episodes)
            self._log(score, gap_of(stage, score.episodes))
            if not score.cut:
                self._offer(score.mean)

    def _episode_length(self) -> float:
        """A guess, from the last measurement and from the last episodes of training."""
        recent = [info["l"] for info in self.model.ep_info_buffer or []][-10:]
        return max(self._longest, float(np.mean(recent)) if recent else self.model.num_timesteps, 1)

    def _play(self, stage: Stage, seed: int, budget: int, limit: int = 0, is_random: bool = False) -> Score:
        # Where not even one episode will fit, two parts of episodes at least give a gap.
        first = 1 if self._episode_length() <= max(budget, limit) or budget < 2 else 2
        episodes = play_episodes(
            stage,
            _RANDOM_EPISODES if is_random else _EPISODES,
            self.seed + seed,
            epsilon=float(is_random),
            keep=_KEPT_STEPS,
            budget=budget,
            limit=limit,
            first=first,
        )
        self.steps += steps_of(episodes)
        return Score(episodes)

    def _full_gap(self, stage: Stage) -> GapResult:
        gap = measure(stage, self._settings)
        self.steps += gap.steps
        write_result(self.logger, self.model.num_timesteps, gap, self.model.dueling)
        return gap

    def _log(self, score: Score, gap: GapResult | None) -> None:
        step = self.model.num_timesteps
        if score.episodes:
            write_values(
                self.logger, step, {"eval/mean_reward": score.mean, "eval/episodes": len(score.returns)}
            )
        if gap and not self.gap_every:
            write_result(self.logger, step, gap, self.model.dueling)

    def _offer(self, mean: float) -> None:
        """Save the model as the best, unless an earlier one measured higher."""
        if self._choice is None or mean >= self._choice.mean:
            self._choice = Choice(self.model.num_timesteps, mean)
            self.model.attachments[_CHOICE] = json.dumps(self._choice).encode()
            try:
                self.model.save(self.best_path)
            finally:
                del self.model.attachments[_CHOICE]

    def finish(self) -> Outcome:
        """Score the last model and the best so far on fresh episodes, and keep the better."""
        with self._timed():
            # With training over, its own env can be played, which needs no trial.
            stage = self._stage = self._current_stage() or Stage(
                self.model, None, N_STREAMS, False, in_place=True
            )
            gap = self._full_gap(stage) if self.gap_every else None
            left = self._final_budget()
            end = self.steps + left
            random = self._play(stage, _SCORING, left // 3, left // 2, is_random=True)
            left = end - self.steps
            last = self._play(stage, _SCORING, left * 3 // 5 if self._choice else left, left)
            score, rival = Score(last.episodes, random.episodes), None
            gap = gap or gap_of(stage, score.episodes)
            self._log(score, gap)
            findings = diagnose_on(stage, score=score, gap=gap) if last.episodes and random.episodes else None
            if self._choice:
                stage.player = Agent.load(self.best_path)
                rival = self._choice.step, self._play(stage, _SCORING, end - self.steps)
                if math.isfinite(fresh := _whole_mean(rival[1])):
                    self._choice = self._choice._replace(mean=fresh)
            self._offer(_whole_mean(score))
        assert self._choice is not None
        return Outcome(score, gap, rival, self._choice.step, findings)

    def _final_budget(self) -> int:
        """What is left. Before a resume, the periodic share is taken to have been spent."""
        steps = self.model.num_timesteps - self.first_step
        earlier = PERIODIC_SHARE * max(self._started_at - self.first_step, 0)
        # The floor matters only after a long trial, as of envs that share a simulator.
        return int(max(SHARE * steps - earlier - (0 if self.gap_every else self.steps), 0.02 * steps, 0))
