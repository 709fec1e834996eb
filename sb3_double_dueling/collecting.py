"""The training loop. It is SB3's, but it can stop anywhere and go on as if it had not."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling import env_state
from sb3_double_dueling.acceleration import learning
from sb3_double_dueling.acting import Acting
from sb3_double_dueling.masks import check_has_masks, reporting_next_masks, take_next_masks
from sb3_double_dueling.replay import end_episodes
from sb3_double_dueling.sb3.patches import overridden
from sb3_double_dueling.stepping import Stepper, check_finite, with_final_observations

SelfModel = TypeVar("SelfModel", bound="Collecting")


class Step(NamedTuple):
    """A step that the env has taken and the buffer does not hold yet. Callbacks run in between."""

    buffer_actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    next_masks: np.ndarray | None
    #: See ``Stepper.raw``.
    raw: Any


@dataclass
class Rollout:
    """How far the loop has come since the last call of ``train``."""

    steps: int = 0
    episodes: int = 0
    pending: Step | None = None
    #: Whether the env may be in another state than ``_last_obs`` shows.
    needs_reset: bool = False
    #: The observations last found to be finite.
    checked: Any = None


class Collecting(Acting):
    """The part of :class:`~sb3_double_dueling.base.DoubleDuelingBase` that runs the env."""

    env: VecEnv
    _tb_log_name: str
    _rollout: Rollout
    _stepper: Stepper | None
    #: The env as the last run left it.
    _env_fingerprint: Any

    def _apply_settings(self) -> None:
        """Take up the settings that changed since the last call."""
        raise NotImplementedError

    def _start_run(self) -> None:
        """Called once the run's length is known."""
        raise NotImplementedError

    def _report_updates(self) -> None:
        """Log the updates that have not been logged yet."""
        raise NotImplementedError

    def learn(
        self: SelfModel,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfModel:
        """Train. The arguments are SB3's, but none is required.

        :param total_timesteps: Env steps to take.
        :param callback: Called at each step.
        :param log_interval: Episodes between two writes of the log.
        :param tb_log_name: Names the TensorBoard run. The default is the class's name.
        :param reset_num_timesteps: Whether to count steps from 0 again and reset the env.
        :param progress_bar: Whether to show one.
        """
        if not 0 <= total_timesteps < np.inf:
            raise ValueError(f"total_timesteps must be a number of 0 or more, not {total_timesteps!r}.")
        self._tb_log_name = type(self).__name__ if tb_log_name is None else tb_log_name
        return self._run(
            total_timesteps, callback, log_interval, reset_num_timesteps, progress_bar, is_new=True
        )

    def resume(
        self: SelfModel, callback: MaybeCallback = None, log_interval: int = 4, progress_bar: bool = False
    ) -> SelfModel:
        """Finish the steps that the last ``learn()`` planned, after a stop or ``load_checkpoint``.

        :param callback: Callbacks are not part of a checkpoint, so pass them again.
        :param log_interval: Episodes between two writes of the log.
        :param progress_bar: Whether to show one.
        """
        if not self._total_timesteps:
            raise ValueError("There is no run to resume, because learn() was never called. Call it instead.")
        if (
            self.num_timesteps > self.n_envs
            and self.replay_buffer is not None
            and self.replay_buffer.size() == 0
        ):
            raise ValueError(
                "The replay buffer is empty, so this would be a different run. Resume from a file of "
                "save_checkpoint(), or call learn(..., reset_num_timesteps=False) to go on without it."
            )
        return self._run(
            self._total_timesteps - self.num_timesteps,
            callback,
            log_interval,
            False,
            progress_bar,
            is_new=False,
        )

    def _run(
        self: SelfModel,
        total_timesteps: int,
        callback: Any,
        log_interval: int,
        reset_num_timesteps: bool,
        progress_bar: bool,
        is_new: bool,
    ) -> SelfModel:
        tb_log_name = self._tb_log_name
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if is_new:
            self._start_run()
        with self._running():
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps or self._rollout.steps:
                self._apply_settings()
                rollout = self.collect_rollouts(
                    self.env,
                    callback=callback,
                    train_freq=self.train_freq,  # type: ignore[arg-type]
                    replay_buffer=self.replay_buffer,  # type: ignore[arg-type]
                    learning_starts=self.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                gradient_steps = (
                    self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
                )
                if self.num_timesteps > self.learning_starts and gradient_steps > 0:
                    self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
        self._report_updates()
        self._env_fingerprint = env_state.fingerprint(self.env)
        callback.on_training_end()
        return self

    @contextmanager
    def _running(self) -> Iterator[None]:
        assert self._stepper is not None
        masks = reporting_next_masks(self.env) if self.action_masking else nullcontext()
        with learning(), masks, self._stepper.counting_resets():
            yield

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        if force_reset and self._rollout.pending is not None:
            self._finish_step(self.replay_buffer, None)  # type: ignore[arg-type]
        super().set_env(env, force_reset)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass one to load(), or call set_env().")
        self._apply_settings()
        if self.action_masking:
            check_has_masks(self.env)
        was_used, self._env_fingerprint = self._env_was_used(), None
        self._stepper = Stepper(self.env)
        if reset_num_timesteps or self._last_obs is None:
            self._rollout = Rollout(needs_reset=True)
            self._reset_env(self._stepper, self.replay_buffer)
        elif was_used:
            self._rollout.needs_reset = True
        # OffPolicyAlgorithm adds only what end_episodes has done, and marks a live state as terminal.
        with (
            overridden(self, _last_original_obs=self._last_original_obs),
            overridden(self.env, reset=lambda: self._last_obs),
        ):
            setup = BaseAlgorithm._setup_learn(self, total_timesteps, None, reset_num_timesteps, tb_log_name)
        self._refresh_engine()
        return setup[0], self._init_callback(callback, progress_bar)

    def _env_was_used(self) -> bool:
        """Whether other code, such as ``evaluate_policy``, has moved the env since our last step."""
        if self._stepper is not None and self._stepper.was_reset_by_others():
            return True
        return self._env_fingerprint is not None and self._env_fingerprint != env_state.fingerprint(self.env)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step ``env`` and store what happens, until it is time to train or a callback says stop."""
        if self._stepper is None or self._stepper.env is not env:
            self._stepper = Stepper(env)
        stepper, rollout = self._stepper, self._rollout
        if rollout.pending is not None:
            self._finish_step(replay_buffer, log_interval)
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, rollout.steps, rollout.episodes):
            if self._last_obs is None and env is not self.env:  # a callback called set_env
                env, stepper = self.env, Stepper(self.env)
                self._stepper = stepper
            if rollout.needs_reset or self._last_obs is None or stepper.was_reset_by_others():
                self._reset_env(stepper, replay_buffer)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            rollout.needs_reset = True  # until the step has returned
            new_obs, rewards, dones, infos = stepper.step(actions, self.num_timesteps + env.num_envs)
            next_masks = take_next_masks(env, dones, infos) if self.action_masking else None
            rollout.pending = Step(buffer_actions, new_obs, rewards, dones, infos, next_masks, stepper.raw)
            rollout.needs_reset = False
            self.num_timesteps += env.num_envs
            rollout.steps += 1

            num_collected_steps, num_collected_episodes = rollout.steps, rollout.episodes  # SB3's locals
            callback.update_locals(locals())
            go_on = callback.on_step()
            if rollout.pending is not None:
                self._finish_step(replay_buffer, log_interval)
            if not go_on:
                return RolloutReturn(rollout.steps * env.num_envs, rollout.episodes, continue_training=False)
        callback.on_rollout_end()
        result = RolloutReturn(rollout.steps * env.num_envs, rollout.episodes, continue_training=True)
        rollout.steps = rollout.episodes = 0
        return result

    def _reset_env(self, stepper: Stepper, replay_buffer: ReplayBuffer | None) -> None:
        end_episodes(replay_buffer)
        self._last_obs, self._last_original_obs = stepper.reset()
        self._rollout.needs_reset = False

    def _finish_step(self, replay_buffer: ReplayBuffer, log_interval: int | None) -> None:
        rollout = self._rollout
        step: Any = rollout.pending
        needs_reset, rollout.needs_reset = rollout.needs_reset, True  # until it is stored
        try:
            self._update_info_buffer(step.infos, step.dones)
            self._store_transition(replay_buffer, *step[:5])
        finally:
            rollout.pending = None
        rollout.needs_reset = needs_reset
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        for _ in range(step.dones.tolist().count(True)):
            rollout.episodes += 1
            self._episode_num += 1
            if log_interval is not None and self._episode_num % log_interval == 0:
                self.dump_logs()

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        step, normalizer = self._rollout.pending, self._vec_normalize_env
        obs, raw_obs, next_obs = self._last_obs, new_obs, with_final_observations(new_obs, dones, infos)
        if (
            step is not None and normalizer is not None
        ):  # the buffer holds raw values, and scales them when sampled
            reward = step.raw[2]
            if normalizer.norm_obs:
                obs, (raw_obs, next_obs) = self._last_original_obs, step.raw[:2]
        check_finite(reward, "reward", self.env, self.num_timesteps)
        check_finite(next_obs, "observation", self.env, self.num_timesteps)
        if obs is not self._rollout.checked:  # it is the first of an episode
            check_finite(obs, "observation", self.env, self.num_timesteps)
        self._rollout.checked = next_obs
        if isinstance(obs, dict):  # SB3's DictReplayBuffer changes the dicts that it is given
            obs, next_obs = dict(obs), dict(next_obs)
        replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        if step is not None and step.next_masks is not None:
            replay_buffer.set_next_masks(step.next_masks)  # type: ignore[attr-defined]
        self._last_obs, self._last_original_obs = new_obs, raw_obs
