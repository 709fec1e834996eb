"""SB3's training loop. It calls the same hooks, but it can stop anywhere and go on as if it had not.

It knows a model only as SB3's own loop does: by its hooks and its counters.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import tqdm

from sb3_double_dueling.backends.snapshot import is_known
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.sb3.patches import patched
from sb3_double_dueling.training.collector import Collector, Rollout, Step
from sb3_double_dueling.training.settings import Settings

#: The log is also written after this many steps of each env in which no episode ended.
QUIET_STEPS = 1_000
#: The episodes that end within this many steps make one point of ``training_scores``.
SCORE_STEPS = 1_000


def start_counting(model: OffPolicyAlgorithm, steps: int, reset: bool, tb_log_name: str) -> int:
    """What SB3's ``_setup_learn`` does to the counters and the logger. Return the step to stop at."""
    if model.ep_info_buffer is None or reset:
        model.ep_info_buffer = deque(maxlen=model._stats_window_size)
        model.ep_success_buffer = deque(maxlen=model._stats_window_size)
    if reset:
        model.num_timesteps = model._episode_num = 0
        model.training_scores = []  # type: ignore[attr-defined]
    model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps
    model._total_timesteps = steps + model.num_timesteps
    if model.num_timesteps == 0:
        model._current_progress_remaining = 1.0
    if not model._custom_logger:
        model._logger = configure_logger(model.verbose, model.tensorboard_log, tb_log_name, reset)
    return model._total_timesteps


def note_score(scores: list[list[float]], step: int, info: dict[str, Any]) -> None:
    """Count an episode's last step in a model's ``training_scores``."""
    if "episode" not in info:  # an Atari game goes on after a life is lost
        return
    if not scores or (scores[-1][0] - 1) // SCORE_STEPS != (step - 1) // SCORE_STEPS:
        scores.append([step, 0.0, 0])
    _, mean, episodes = scores[-1]
    scores[-1] = [step, mean + (float(info["episode"]["r"]) - mean) / (episodes + 1), episodes + 1]


def _has_callback(callback: BaseCallback) -> bool:
    return type(callback) is not ConvertCallback or callback.callback is not None


def _is_known_code(parts: list[object]) -> bool:
    functions = [value for part in parts for value in vars(part).values() if callable(value)]
    return all(map(is_known, parts + functions))


class Loop:
    """One run, with the model's hooks as they are at its start. Close it, to take the patches off the env.

    :param settings: Gives the model's settings as they are now.
    """

    def __init__(self, model: OffPolicyAlgorithm, collector: Collector, settings: Callable[[], Settings]):
        self.model, self.collector, self.settings = model, collector, settings
        self._sample_action, self._store = model._sample_action, model._store_transition
        self._on_step = model._on_step
        self._patches, self._patched = ExitStack(), (0, False)
        #: Whether a callback or a subclass may look at the run between two steps.
        self.is_watched = True
        #: Whether not even an env or a schedule is the user's, so that nothing can edit the networks.
        self.is_sealed = False

    def close(self) -> None:
        if not self.is_watched:
            self.collector.rollout.masks = None  # other code may change the env from now on
        self._patches.close()

    def _step_in(self, env: VecEnv, masking: bool) -> None:
        """Have the collector step this env, with the patches that it needs."""
        if self._patched != (id(env), masking) or env is not self.collector.env:
            self.collector.use(env)
            self._patched = id(env), masking
            self._patches.close()
            self._patches.enter_context(patched(env, self.collector.check, masking))

    def restart(self, env: VecEnv) -> None:
        """Drop the rollout under way, and reset the env."""
        self._step_in(env, self.settings().action_masking)
        self.collector.rollout = Rollout(needs_reset=True)
        self.collector.reset(self.model.replay_buffer)

    def run(self, callback: BaseCallback, log_interval: int | None) -> None:
        """Collect and train in turn, until the run's last step or until a callback says stop."""
        model, total = self.model, self.model._total_timesteps
        assert model.env is not None and model.replay_buffer is not None
        self._step_in(model.env, self.settings().action_masking)
        stack = layers(model.env)
        stack += [layer for env in vars(stack[-1]).get("envs", []) for layer in layers(env)]
        hooks = [value for name, value in vars(model).items() if callable(getattr(type(model), name, None))]
        self.is_watched = _has_callback(callback) or not all(map(is_known, [model, model.logger, *hooks]))
        parts = [model, model.replay_buffer, *model.logger.output_formats, *stack]
        self.is_sealed = not self.is_watched and _is_known_code(parts)
        while model.num_timesteps < total or self.collector.rollout.steps:
            settings = self.settings()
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
        if not model._episode_num and model.logger.output_formats:
            self._dump_quiet_steps(log_interval)

    def run_offline(
        self, callback: BaseCallback, log_interval: int | None, show_bar: bool, update_target: Callable
    ) -> None:
        """Train without collecting. An update counts as a step, and as a rollout."""
        model, total, go_on = self.model, self.model._total_timesteps, True
        with tqdm(total=total, initial=model.num_timesteps, unit="update", disable=not show_bar) as bar:
            while go_on and model.num_timesteps < total:
                callback.on_rollout_start()
                model._update_current_progress_remaining(model.num_timesteps, total)
                model.train(batch_size=model.batch_size, gradient_steps=1)
                model.num_timesteps = step = model.num_timesteps + 1
                if step % max(int(self.settings().target_update_interval), 1) == 0:
                    update_target(model.tau)
                go_on = callback.on_step()
                callback.on_rollout_end()
                bar.update()
                if log_interval and (step % log_interval == 0 or step == total):
                    model.dump_logs()

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        """Step the env and store what happens, until it is time to train or a callback says stop."""
        model, collector, go_on = self.model, self.collector, True
        has_callback = _has_callback(callback)
        if has_callback:  # it may read the local variables of SB3's loop
            seen: dict[str, Any] = dict(self=model, callback=callback, train_freq=train_freq)
            seen.update(replay_buffer=replay_buffer, action_noise=None)
            seen.update(learning_starts=learning_starts, log_interval=log_interval)
        own_env, n_envs, by_steps = model.env, env.num_envs, train_freq.unit is TrainFrequencyUnit.STEP
        self._step_in(env, masking := self.settings().action_masking)
        if collector.rollout.pending:
            self.finish_step(replay_buffer, log_interval)
        if has_callback:
            callback.on_rollout_start()
        rollout = collector.rollout
        while go_on and (rollout.steps if by_steps else rollout.episodes) < train_freq.frequency:
            if model.env is not own_env and model.env is not None:  # a callback called set_env
                env = own_env = model.env
                self._step_in(own_env, masking)
            if collector.must_reset():
                collector.reset(replay_buffer)
            actions, buffer_actions = self._sample_action(learning_starts, None, n_envs)
            step = collector.step(actions, buffer_actions, model.num_timesteps + n_envs, masking)
            model.num_timesteps += n_envs
            if has_callback:
                seen.update(zip(Step._fields[:5], step, strict=False), actions=actions, env=env)
                seen.update(num_collected_steps=rollout.steps, num_collected_episodes=rollout.episodes)
                callback.update_locals(seen)
                go_on = bool(callback.on_step())
            self.finish_step(replay_buffer, log_interval)
            rollout = collector.rollout
        result = RolloutReturn(rollout.steps * n_envs, rollout.episodes, continue_training=go_on)
        if go_on:
            if has_callback:
                callback.on_rollout_end()
            rollout.steps = rollout.episodes = 0
        return result

    def finish_step(self, replay_buffer: ReplayBuffer, log_interval: int | None) -> None:
        """Store the pending step, if there is one, and count it."""
        model, rollout, unlogged = self.model, self.collector.rollout, self.collector.unlogged_rewards
        if (step := rollout.pending) is None:
            return
        needs_reset, rollout.needs_reset = rollout.needs_reset, True  # until it is stored
        try:
            model._update_info_buffer(step.infos, step.dones)
            self._store(
                replay_buffer, step.buffer_actions, step.new_obs, step.rewards, step.dones, step.infos
            )
        finally:
            rollout.pending = None
        rollout.needs_reset, dones = needs_reset, step.dones.tolist()
        if not self.is_watched and True not in dones:  # nothing can change the env before it is next asked
            rollout.masks = step.next_masks
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        self._on_step()
        unlogged.append(step.raw[2] if step.raw else step.rewards)
        for info in compress(step.infos, dones):
            note_score(model.training_scores, model.num_timesteps, info)  # type: ignore[attr-defined]
            unlogged.clear()
            rollout.episodes += 1
            model._episode_num += 1
            is_due = log_interval is not None and model._episode_num % log_interval == 0
            if is_due and (self.is_watched or model.logger.output_formats):
                model.dump_logs()
        if len(unlogged) >= QUIET_STEPS:
            self._dump_quiet_steps(log_interval)

    def _dump_quiet_steps(self, log_interval: int | None) -> None:
        if log_interval is not None and (rewards := self.collector.unlogged_rewards):
            self.model.logger.record("rollout/reward_per_step", float(np.mean(rewards)))
            self.model.dump_logs()
        self.collector.unlogged_rewards.clear()
