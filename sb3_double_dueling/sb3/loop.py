"""SB3's training loop. It calls the same hooks, but it can stop anywhere and go on as if it had not."""

import inspect
import time
from collections import deque
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import tqdm

from sb3_double_dueling.backends import training_here
from sb3_double_dueling.sb3.patches import patched
from sb3_double_dueling.training.collector import Rollout, Step

if TYPE_CHECKING:
    from sb3_double_dueling.sb3.base import DoubleDuelingBase

#: The log is also written after this many steps of each env in which no episode ended.
QUIET_STEPS = 1_000


def _is_idle(callback: BaseCallback) -> bool:
    return type(callback) is ConvertCallback and callback.callback is None


def _is_as_shipped(model: "DoubleDuelingBase") -> bool:
    has_own_method = any(inspect.isroutine(getattr(type(model), name, None)) for name in vars(model))
    return type(model).__module__.startswith("sb3_double_dueling.") and not has_own_method


class Loop:
    """One run, with the model's hooks as they are at its start."""

    def __init__(self, model: "DoubleDuelingBase") -> None:
        self.model, self.collector, self.is_running = model, model.collector, False
        self._sample_action, self._store, self._on_step = (
            model._sample_action,
            model._store_transition,
            model._on_step,
        )
        #: Whether acting may skip ``predict``, whose checks an env's observations do not need.
        self.acts_directly = model.predicts_as_built()
        #: Whether no callback or subclass runs between two updates, and so nothing edits the networks.
        self.is_sealed = False
        self._quiet: list[np.ndarray] = []
        self._patches = ExitStack()

    def start_counting(self, total_timesteps: int, reset: bool, tb_log_name: str) -> int:
        """What SB3's ``_setup_learn`` does to the counters and the logger. Return the step to stop at."""
        model = self.model
        if model.seeds_next_run and model.seed is not None:  # a loaded model must not replay its first steps
            work = [model._n_calls, model._n_updates]
            model.set_random_seed(
                int(np.random.default_rng([model.seed, *work]).integers(2**31)) if any(work) else model.seed
            )
        if model.ep_info_buffer is None or reset:
            model.ep_info_buffer, model.ep_success_buffer = (
                deque(maxlen=model._stats_window_size) for _ in range(2)
            )
        if reset:
            model.num_timesteps = model._episode_num = 0
        model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps
        model._total_timesteps = total_timesteps + model.num_timesteps
        if model.num_timesteps == 0:
            model._current_progress_remaining = 1.0
        if not model._custom_logger:
            model._logger = configure_logger(model.verbose, model.tensorboard_log, tb_log_name, reset)
        return model._total_timesteps

    def start_env(self, reset: bool) -> None:
        """Take up the model's env, and reset it unless it is where the last run left it."""
        model, collector = self.model, self.collector
        state = model.follow_env()
        if state.was_used(clear=True):
            collector.rollout.needs_reset = True
        if self.is_running:
            self._patches.close()
            self._patches.enter_context(patched(state.env, collector.check, model.action_masking))
        if reset or collector.rollout.obs is None:
            collector.rollout = Rollout(needs_reset=True)
            collector.reset(model.replay_buffer)

    def run(self, arguments: dict[str, Any], log_interval: int | None, is_new: bool) -> None:
        """Collect and train in turn. ``arguments`` are those of ``_setup_learn``."""
        model, self.is_running = self.model, True
        try:
            with training_here(), self._patches:
                total, callback = model._setup_learn(**arguments)
                if is_new or model.learner.pays is None:
                    self._plan(total - max(model.num_timesteps, model.learning_starts))
                model.prepare_learner()
                self.is_sealed = _is_idle(callback) and _is_as_shipped(model)
                seen = {
                    "self": model,
                    "total_timesteps": total,
                    "callback": callback,
                    "log_interval": log_interval,
                }
                callback.on_training_start(arguments | seen, globals())
                while model.num_timesteps < total or self.collector.rollout.steps:
                    self.is_sealed &= not model._is_dirty  # as it is if the env holds the model and edits it
                    settings = model.apply_settings()
                    rollout = model.collect_rollouts(
                        model.env,
                        callback=callback,
                        train_freq=settings.train_freq,
                        replay_buffer=model.replay_buffer,
                        learning_starts=model.learning_starts,
                        log_interval=log_interval,
                    )
                    if not rollout.continue_training:
                        break
                    steps = model.gradient_steps if model.gradient_steps >= 0 else rollout.episode_timesteps
                    if model.num_timesteps > model.learning_starts and steps > 0:
                        model.train(batch_size=model.batch_size, gradient_steps=steps)
        finally:
            self.is_running = False
        model.report_updates()
        if not model._episode_num and model.logger.output_formats:
            self._dump_quiet_steps(log_interval)
        model.follow_env().leave()
        callback.on_training_end()

    def _plan(self, n_steps: float) -> None:
        model, (frequency, unit) = self.model, self.model.apply_settings().train_freq
        calls = max(n_steps, 0) / model.n_envs
        per_rollout = frequency if unit is TrainFrequencyUnit.STEP else frequency * 100  # a guess
        per_call = model.n_envs if model.gradient_steps < 0 else model.gradient_steps / per_rollout
        model.learner.plan(model.device, calls * per_call, calls)

    def run_offline(self, callback: BaseCallback, seen: dict[str, Any], log_interval: int | None) -> None:
        """Train without collecting. An update counts as a step, and as a rollout."""
        model, total, self.is_running = self.model, self.model._total_timesteps, True
        try:
            with (
                training_here(),
                tqdm(
                    total=total, initial=model.num_timesteps, unit="update", disable=not seen["progress_bar"]
                ) as bar,
            ):
                callback.on_training_start(seen | {"self": model, "total_timesteps": total}, globals())
                go_on = True
                while go_on and model.num_timesteps < total:
                    callback.on_rollout_start()
                    model._update_current_progress_remaining(model.num_timesteps, total)
                    model.train(batch_size=model.batch_size, gradient_steps=1)
                    model.num_timesteps += 1
                    if model.num_timesteps % max(model.target_update_interval // 1, 1) == 0:
                        model.learner.update_target(model.tau)
                    go_on = callback.on_step()
                    callback.on_rollout_end()
                    bar.update()
                    if log_interval and (
                        model.num_timesteps % log_interval == 0 or model.num_timesteps == total
                    ):
                        model.dump_logs()
        finally:
            self.is_running = False
        model.report_updates()
        callback.on_training_end()

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        """Step the env and store what happens, until it is time to train or a callback says stop."""
        model, collector, go_on = self.model, self.collector, True
        has_callback = not _is_idle(callback)
        if has_callback:
            seen = {name: value for name, value in locals().items() if name not in ("model", "collector")}
        by_steps = train_freq.unit is TrainFrequencyUnit.STEP
        self.finish_step(replay_buffer, log_interval)
        callback.on_rollout_start()
        while (
            go_on
            and (collector.rollout.steps if by_steps else collector.rollout.episodes) < train_freq.frequency
        ):
            if model.env is not collector.env:  # a callback called set_env
                self.start_env(reset=False)
            if collector.must_reset():
                collector.reset(replay_buffer)
            n_envs, rollout = model.n_envs, collector.rollout
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, n_envs)
            step = collector.step(actions, buffer_actions, model.num_timesteps + n_envs, model.action_masking)
            model.num_timesteps += n_envs
            if has_callback:  # these are the names of SB3's local variables
                seen.update(
                    zip(Step._fields[:5], step, strict=False), self=model, env=collector.env, actions=actions
                )
                seen.update(num_collected_steps=rollout.steps, num_collected_episodes=rollout.episodes)
                callback.update_locals(seen)
                go_on = bool(callback.on_step())
            self.finish_step(replay_buffer, log_interval)
        rollout = collector.rollout
        result = RolloutReturn(rollout.steps * model.n_envs, rollout.episodes, continue_training=go_on)
        if go_on:
            callback.on_rollout_end()
            rollout.steps = rollout.episodes = 0
        return result

    def finish_step(self, replay_buffer: ReplayBuffer, log_interval: int | None) -> None:
        """Store the pending step, if there is one, and count it."""
        model, rollout = self.model, self.collector.rollout
        if (step := rollout.pending) is None:
            return
        needs_reset, rollout.needs_reset = rollout.needs_reset, True  # until it is stored
        n_ended = step.dones.tolist().count(True)
        try:
            if n_ended or not self.is_sealed:
                model._update_info_buffer(step.infos, step.dones)
            self._store(replay_buffer, *step[:5])
        finally:
            rollout.pending = None
        rollout.needs_reset = needs_reset
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        self._on_step()
        self._quiet.append(step.raw[2] if step.raw else step.rewards)
        for _ in range(n_ended):
            self._quiet.clear()
            rollout.episodes += 1
            model._episode_num += 1
            if log_interval is not None and model._episode_num % log_interval == 0:
                model.dump_logs()
        if len(self._quiet) >= QUIET_STEPS:
            self._dump_quiet_steps(log_interval)

    def _dump_quiet_steps(self, log_interval: int | None) -> None:
        if log_interval is not None and self._quiet:
            self.model.logger.record("rollout/reward_per_step", float(np.mean(self._quiet)))
            self.model.dump_logs()
        self._quiet.clear()
