"""The one class between ours and SB3's. It answers SB3's methods by delegating to the owners of the state."""

import inspect
import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import copy, deepcopy
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch as th
from gymnasium import Env, spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling import td
from sb3_double_dueling.agent import Agent
from sb3_double_dueling.backends import Backend, has_bfloat16, training_here
from sb3_double_dueling.backends.inference import Inference
from sb3_double_dueling.common.files import PathOrFile, open_to_load, open_to_save
from sb3_double_dueling.common.rules import count, real
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.common.trees import Arrays
from sb3_double_dueling.envs.adapting import Adapter
from sb3_double_dueling.networks import ValueNetwork
from sb3_double_dueling.policies import COUNTERPARTS, is_greedy
from sb3_double_dueling.replay import end_episodes
from sb3_double_dueling.sb3 import buffers, checks, predicting, saving
from sb3_double_dueling.sb3.archive import Unreadable, opened, writing
from sb3_double_dueling.sb3.env_state import EnvState
from sb3_double_dueling.sb3.loop import Loop, start_counting
from sb3_double_dueling.sb3.watching import WATCHED, Watched, Watcher
from sb3_double_dueling.schedules import epsilon_at, progress_remaining
from sb3_double_dueling.training.collector import Collector, Step, fit_statistics
from sb3_double_dueling.training.learner import Learner, check_rate, gradient_error, running_statistics
from sb3_double_dueling.training.preprocessing import Preprocessing
from sb3_double_dueling.training.replaying import replay
from sb3_double_dueling.training.settings import RULES, Settings
from sb3_double_dueling.training.update import Structure

Model = TypeVar("Model", bound="DoubleDuelingBase")

#: Attributes that are rebuilt on loading, or that the file holds in entries of their own.
_NOT_SAVED = [
    *(
        "learner",
        "collector",
        "watcher",
        "attachments",
        "lr_schedule",
        "batch_norm_stats",
        "batch_norm_stats_target",
    ),
    *("_loop", "_env_state", "_inference", "_recorded", "_seeds_next_run", "_acts_directly"),
]
_TD = td.Objective()


def _collectors(field: str) -> Any:
    """One of SB3's attributes, which the collector owns."""
    return property(
        lambda model: getattr(model.collector.rollout, field),
        lambda model, value: setattr(model.collector.rollout, field, value),
    )


class DoubleDuelingBase(OffPolicyAlgorithm):
    """Goes before SB3's ``DQN`` or sb3-contrib's ``QRDQN`` in a class's bases."""

    #: The policy's attribute that holds the online network. The target's adds "_target".
    _net_name: ClassVar[str]
    _has_quantiles: ClassVar[bool]
    _last_obs, _last_original_obs = _collectors("obs"), _collectors("raw_obs")

    env: VecEnv
    action_space: spaces.Discrete
    replay_buffer: Any
    objective: td.Objective | None
    dueling: bool
    noisy: bool
    loss: str
    compile: bool | str
    action_masking: bool
    exploration_rate: float
    exploration_schedule: Any
    target_update_interval: int
    _n_calls: int
    #: How long ``learn`` runs unless it is told. A preset sets it.
    n_timesteps = 100_000
    #: Whether it was trained under that wrapper, and whether that scaled the last update's rewards.
    trained_with_vec_normalize = False
    learns_scaled_rewards: bool | None = None
    #: Whether ``learn`` first seeds the generators, which ``load`` leaves alone.
    _seeds_next_run = False
    _is_offline = False
    #: Whether acting may skip ``predict``, whose checks an env's observations do not need.
    _acts_directly = False
    _loop: Loop | None = None
    _env_state: EnvState | None = None

    def _initialize(self, stock_class: Any, arguments: dict[str, Any]) -> None:
        """Give the stock class's constructor its arguments, and keep the others as attributes."""
        self.learner, self.collector, self.watcher = Learner(), Collector(), Watcher()
        self._inference, self._tb_log_name = Inference(), type(self).__name__
        #: Further entries of the model's file, by name.
        self.attachments: dict[str, bytes] = {}
        self._recorded = Preprocessing()  # by that file
        #: [step, mean return, episodes] for the training episodes that ended in each 1,000 steps.
        self.training_scores: list[list[float]] = []
        stock = {name: arguments[name] for name in inspect.signature(stock_class).parameters}
        for name in ("policy_kwargs", "replay_buffer_kwargs"):
            stock[name] = checks.copy_containers(stock[name])
        if isinstance(stock["policy"], str):
            check_names([stock["policy"]], self.policy_aliases, "policy")
        env = None if stock["env"] is None else checks.checked_env(stock["env"])
        stock_class.__init__(self, **stock | {"env": env, "_init_setup_model": False})
        vars(self).update({name: arguments[name] for name in [*RULES, "objective"]})
        if arguments["_init_setup_model"]:
            checks.check_images(self._vec_normalize_env, self.policy_kwargs)
            self._setup_model()

    @classmethod
    def from_preset(
        cls: type[Model],
        env: GymEnv | str | Callable[..., Env],
        preset: str | os.PathLike | Mapping[str, Any] | None = None,
        seed: int | None = 0,
        **overrides: Any,
    ) -> Model:
        """Build a model with hyperparameters that suit the env, as the ``train`` command does.

        :param env: An env id, a function that builds an env, an env or a VecEnv. Tuple observations and
            MultiDiscrete or MultiBinary actions are adapted.
        :param preset: A preset's name, a YAML file in rl_zoo3's format, or a dict. By default, the preset's
            entry for this env id if there is one, and otherwise the general-purpose recipe.
        :param seed: The random seed.
        :param overrides: Any argument of the constructor, and rl_zoo3's keys such as ``n_timesteps`` and
            ``n_envs``. The hyperparameters are printed unless ``verbose=0``.
        """
        building = import_module("sb3_double_dueling.config.building")  # which imports the algorithms
        return building.from_preset(cls, env, preset, seed, overrides)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loop": None, "_acts_directly": False}  # a copy is not part of the run

    def _distance(self) -> td.Loss:
        """The loss between predictions and targets."""
        raise NotImplementedError

    def _nets(self) -> tuple[ValueNetwork, ValueNetwork]:
        return self._online_net(), getattr(self.policy, f"{self._net_name}_target")

    def _online_net(self) -> ValueNetwork:
        return getattr(self.policy, self._net_name)

    def _setup_model(self) -> None:
        for name in {"_last_obs", "_last_original_obs"} & vars(self).keys():  # SB3's load writes to __dict__
            setattr(self, name, vars(self).pop(name))
        settings = self.watcher.start(self)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        checks.check_policy_class(self.policy_class, self._has_quantiles)
        if not (self.dueling or self.noisy):
            self.policy_class = COUNTERPARTS.get(self.policy_class, self.policy_class)
        both = self.observation_space, self.action_space
        options = checks.policy_options(self.policy_class, self.policy_kwargs, settings, *both)
        rate = (lambda _: 0.0) if isinstance(self.learning_rate, Unreadable) else self.lr_schedule
        self.policy = self.policy_class(*both, rate, **options).to(self.device)
        self.policy.set_training_mode(False)
        self._create_aliases()  # type: ignore[attr-defined]
        self.batch_norm_stats, self.batch_norm_stats_target = map(running_statistics, self._nets())
        self._current_settings()
        if self.env is not None:
            self._follow_env()

    def _current_settings(self) -> Settings:
        return self.watcher.current(self)

    def _follow_env(self) -> EnvState:
        """Have the collector step the model's env, and give what follows that env's state."""
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass one to load(), or call set_env().")
        self.collector.use(self.env)
        if self._env_state is None or self._env_state.env is not self.env:
            self._env_state = EnvState(self.env, [self, self.policy, *self._nets()])
        return self._env_state

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the env, as in SB3. Any frame stack and ``VecNormalize`` that it lacks are added."""
        if force_reset:
            Loop(self, self.collector, self._current_settings).finish_step(self.replay_buffer, None)
        super().set_env(saving.with_wrappers(env, self._wrappers(), self.observation_space), force_reset)
        self._follow_env()

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._seeds_next_run = False

    @property
    def backend(self) -> Backend:
        """The backend that runs the gradient steps (``name``), and why it was chosen (``reason``)."""
        return self.learner.backend

    def _wrappers(self) -> Preprocessing:
        return self._recorded if self.env is None else Preprocessing.of(self.env)

    @property
    def preprocessing(self) -> Preprocessing:
        """The normalisation and frame stacking that Vec wrappers applied during training."""
        found = self._wrappers()
        checks.check_statistics(self.trained_with_vec_normalize, found)
        return found.scaling_rewards(self.learns_scaled_rewards)

    def agent(self) -> Agent:
        """Return a frozen copy of the greedy policy, which takes raw observations and can be exported."""
        return Agent(self)

    def predict(
        self,
        observation: Arrays,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the epsilon-greedy action for one observation or a batch, and ``state`` unchanged.

        :param deterministic: Whether to act greedily, without epsilon or noise.
        :param action_masks: True for each legal action. Required if the model has ``action_masking``.
        """
        return predicting.predict(self, self._inference, observation, deterministic, action_masks), state

    def q_values(self, observation: Arrays) -> np.ndarray:
        """The online network's Q-values, without noise. Column j is action ``action_space.start + j``.

        :param observation: One or a batch, as for :meth:`predict`.
        :return: Shape (actions,) or (batch, actions).
        """
        return predicting.q_values(self, observation)

    def value_and_advantage(self, observation: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The two terms of a dueling network's Q: V, and A less its mean over the actions.

        :return: V of shape () or (batch,), and A shaped like :meth:`q_values`.
        """
        if not self.dueling:
            raise ValueError("This model has no V and A, as it was built with dueling=False. Use q_values().")
        # A has mean 0, so Q's mean is V: no second path through the network is needed.
        q_values = self.q_values(observation)
        value = q_values.mean(axis=-1)
        return value, q_values - value[..., None]

    def learn(
        self: Model,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Model:
        """Train the model. The arguments are those of SB3's ``learn``, but all are optional."""
        total_timesteps = self.n_timesteps if total_timesteps is None else total_timesteps
        real(0).check("total_timesteps", total_timesteps)
        self._tb_log_name, self._is_offline = tb_log_name or type(self).__name__, False
        self._plan(total_timesteps, reset_num_timesteps)
        return self._run(total_timesteps, callback, log_interval, reset_num_timesteps, progress_bar)

    def learn_offline(
        self: Model,
        n_updates: int,
        callback: MaybeCallback = None,
        log_interval: int = 1_000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Model:
        """Train on the replay buffer alone. The other arguments are as for :meth:`learn`.

        Each update counts as one step, for schedules, callbacks, the log and ``target_update_interval``.
        """
        n_updates = count(0).check("n_updates", n_updates)
        if self.action_masking:
            buffers.check_masks(self.replay_buffer, "The replay buffer")
        self._tb_log_name, self._is_offline = tb_log_name or type(self).__name__, True
        self._plan(n_updates, reset_num_timesteps)
        return self._run(n_updates, callback, log_interval, reset_num_timesteps, progress_bar)

    def resume(
        self: Model,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        progress_bar: bool = False,
    ) -> Model:
        """Finish the last ``learn`` or ``learn_offline`` call, after a stop or ``load_checkpoint``.

        :param callback: Callbacks are not part of a checkpoint, so pass them again.
        :param log_interval: As for the call that is resumed. "auto" uses that method's default, and None
            writes no log.
        """
        if not self._total_timesteps:
            raise ValueError("There is no run to resume, because learn() was never called. Call it instead.")
        if self.num_timesteps > self.n_envs and not (self.replay_buffer and self.replay_buffer.size()):
            raise ValueError(
                "The replay buffer is empty, so this would be a different run. Resume from a file that "
                "save_checkpoint() wrote, or call learn(..., reset_num_timesteps=False) to continue "
                "without it."
            )
        if log_interval == "auto":
            log_interval = 1_000 if self._is_offline else 4
        steps = self._total_timesteps - self.num_timesteps
        if self.learner.pays is None:
            self._plan(steps, reset=False)
        return self._run(steps, callback, log_interval, False, progress_bar)

    def _plan(self, steps: int, reset: bool) -> None:
        """Tell the learner how much work lies ahead."""
        if self._is_offline:
            self.learner.plan(self.device, steps)
        else:
            work = self._current_settings().work(0 if reset else self.num_timesteps, steps, self.n_envs)
            self.learner.plan(self.device, *work)

    def _run(
        self: Model, steps: int, callback: MaybeCallback, log_interval: int | None, reset: bool, bar: bool
    ) -> Model:
        self.watcher.is_dirty = True  # a write to __dict__ is not watched
        self._check_can_train()
        name = self._tb_log_name
        # Callbacks read the local variables of SB3's learn().
        seen = dict(self=self, log_interval=log_interval, tb_log_name=name, reset_num_timesteps=reset)
        seen.update(progress_bar=bar)
        with self._running() as loop:
            if self._is_offline:
                total, callback = self._start_counting(steps, reset, name), self._init_callback(callback)
                callback.on_training_start(dict(seen, total_timesteps=total, callback=callback), globals())
                loop.run_offline(callback, log_interval, bar, self.learner.update_target)
            else:
                total, callback = self._setup_learn(steps, callback, reset, name, bar)
                callback.on_training_start(dict(seen, total_timesteps=total, callback=callback), globals())
                self._prepare_learner()
                buffers.direct(self.replay_buffer, self.watcher.settings)
                loop.run(callback, log_interval)
                self._follow_env().leave()
        self._report_updates()
        callback.on_training_end()
        return self

    @contextmanager
    def _running(self) -> Iterator[Loop]:
        """The loop of the run under way, or else one that lasts for this block."""
        if self._loop is not None:
            yield self._loop
            return
        self._prepare_learner()
        is_own = getattr(self.predict, "__func__", None) is DoubleDuelingBase.predict
        self._acts_directly = is_own and is_greedy(self.policy, self._online_net())
        self._loop = Loop(self, self.collector, self._current_settings)
        try:
            with training_here(), closing(self._loop):
                yield self._loop
        finally:
            self._loop, self._acts_directly = None, False

    def _check_can_train(self) -> None:
        for name in (*WATCHED, "replay_buffer_class"):
            if isinstance(value := getattr(self, name), Unreadable):
                raise value.error()
        if self.trained_with_vec_normalize and self._vec_normalize_env is None:
            checks.check_statistics(True, self._wrappers())
            raise ValueError("This model was trained with VecNormalize. Pass an env to load() or set_env().")
        self.trained_with_vec_normalize = self._vec_normalize_env is not None
        if self._current_settings().mixed_precision and not self._has_bfloat16():
            warnings.warn("This device has no bfloat16 arithmetic, so mixed_precision is off.", stacklevel=4)

    def _has_bfloat16(self) -> bool:
        return has_bfloat16(self.device)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        env_state, rollout = self._follow_env(), self.collector.rollout
        total_timesteps = self._start_counting(total_timesteps, reset_num_timesteps, tb_log_name)
        rollout.needs_reset |= env_state.was_used()
        if reset_num_timesteps or rollout.obs is None:
            with self._running() as loop:
                loop.restart(self.env)
        if self.num_timesteps == 0:
            self._update_exploration_rate()
        return total_timesteps, self._init_callback(callback, progress_bar)

    def _start_counting(self, steps: int, reset: bool, tb_log_name: str) -> int:
        if self._seeds_next_run and self.seed is not None:
            work = [self._n_calls, self._n_updates]  # a loaded model must not replay its first steps
            later = int(np.random.default_rng([self.seed, *work]).integers(2**31))
            self.set_random_seed(later if any(work) else self.seed)
        return start_counting(self, steps, reset, tb_log_name)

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
        arguments = env, callback, train_freq, replay_buffer, learning_starts, log_interval
        if self._loop is not None:
            return self._loop.collect(*arguments)
        with self._running() as loop:  # the caller has a loop of their own
            return loop.collect(*arguments)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        collector, settings, space = self.collector, self.watcher.settings, self.action_space
        obs: Any = collector.rollout.obs
        masks = collector.read_masks() if settings.action_masking else None
        epsilon = None if self.num_timesteps < learning_starts else self.exploration_rate
        explore, longest = collector.rollout.exploration.choose, settings.exploration_repeat
        if epsilon is None or self._acts_directly:
            choose = partial(self.learner.act, obs, masks, int(space.start))
            actions = explore(space, epsilon, choose, n_envs, masks, longest)
        else:
            adapter = Adapter.of(space)
            extra: dict[str, Any] = {} if masks is None else {"action_masks": adapter.marked(masks)}

            def predict(deterministic: bool = True) -> np.ndarray:
                return adapter.numbers(self.predict(obs, deterministic=deterministic, **extra)[0])

            if settings.cut_returns or longest > 1:  # these need to know which actions are random
                actions = explore(space, epsilon, predict, n_envs, masks, longest)
            else:
                actions = predict(deterministic=False)
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Arrays,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        collector, settings, result = self.collector, self.watcher.settings, (new_obs, reward, dones, infos)
        obs, pending = collector.rollout.obs, collector.rollout.pending
        if pending is None:  # a subclass stepped the env itself
            step = collector.observe(buffer_action, result, settings.action_masking)
        else:
            step = Step(buffer_action, *result, pending.next_masks, pending.raw)
        collector.store(replay_buffer, step, settings.cut_returns)
        if settings.normalize_observations or settings.normalize_rewards:
            collector.rollout.update_statistics(self._online_net().scaler, obs, reward, dones, settings.gamma)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = progress_remaining(num_timesteps, total_timesteps)

    def _update_exploration_rate(self) -> None:
        schedule: Any = self.exploration_schedule or self.watcher.settings.exploration_schedule
        self.exploration_rate = epsilon_at(schedule, self.num_timesteps, self._current_progress_remaining)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            if self._loop is None:  # the caller has a loop of their own
                self._prepare_learner()
            self.learner.update_target(self.tau)
        self._update_exploration_rate()
        self._logger.record("rollout/exploration_rate", self.exploration_rate)

    def _structure(self) -> Structure:
        in_bfloat16 = self._current_settings().mixed_precision and self._has_bfloat16()
        return Structure(*self._nets(), self.objective or _TD, self._distance(), in_bfloat16)

    def _prepare_learner(self) -> None:
        """Give the learner the networks, the optimizer and the settings as they are now."""
        self.learner.use(self._structure(), self.policy.optimizer, self.watcher.settings)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample ``gradient_steps`` batches from the replay buffer, and take a gradient step on each."""
        learner, normalizer, loop = self.learner, self._vec_normalize_env, self._loop
        if loop is None:
            vars(self).setdefault("_logger", Logger(None, []))
            self._check_can_train()
            learner.plan(self.device, gradient_steps)
        if loop is None or not loop.is_sealed:
            self._prepare_learner()
            buffers.direct(self.replay_buffer, self.watcher.settings)
        if learner.on_cpu:
            learner.drop_metrics()
        else:  # a GPU's are read later, when it has long finished
            self._report_updates()
        settings, buffer, optimizer = self.watcher.settings, self.replay_buffer, self.policy.optimizer
        self._update_learning_rate(optimizer)
        learner.set_scalars(
            check_rate(optimizer.param_groups[0]["lr"], self.num_timesteps), settings.max_grad_norm
        )
        if not self._n_updates and (settings.normalize_observations or settings.normalize_rewards):
            fit_statistics(self._online_net().scaler, buffer, settings.gamma, normalizer)
        beta = settings.beta(self._current_progress_remaining) if settings.prioritized_replay else None
        if beta is not None:
            self._logger.record("train/priority_beta", beta)

        replay(learner, buffer, gradient_steps, batch_size, settings.gamma, beta, normalizer)
        self._n_updates += gradient_steps
        self.learns_scaled_rewards = bool(normalizer and normalizer.norm_reward)
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if learner.on_cpu and (loop is None or loop.is_watched or learner.has_skipped):
            self._report_updates()

    def _report_updates(self) -> None:
        """Log the updates that have not been logged yet."""
        metrics = self.learner.read_metrics()
        for name, mean in metrics.items():
            self._logger.record(f"train/{name}", mean)
        if not math.isfinite(metrics.get("grad_norm", 0)):
            raise gradient_error(self.num_timesteps)

    def dump_logs(self) -> None:
        self._report_updates()
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return super()._excluded_save_params() + _NOT_SAVED

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a file, or from a dict, which is left as it is."""
        if isinstance(load_path_or_dict, dict):  # the optimizer would adopt its tensors, and change them
            copies = {name: deepcopy(part) for name, part in load_path_or_dict.items() if "optimizer" in name}
            super().set_parameters(load_path_or_dict | copies, exact_match, device)
        else:
            with open_to_load(load_path_or_dict, ".zip") as file:
                super().set_parameters(file, exact_match, device)

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model as SB3 does, with any ``VecNormalize`` statistics. The write is atomic."""
        self._write(path, ".zip", {}, exclude, include)

    def _write(self, path: PathOrFile, suffix: str, pickles: dict[str, Any], *selection: Any) -> None:
        stand_in = copy(self)  # SB3 saves an object's __dict__
        vars(stand_in).update(_last_obs=self._last_obs, _last_original_obs=self._last_original_obs)
        if isinstance(self.objective, td.Objective):
            stand_in.objective = deepcopy(self.objective).cpu()
        with writing(path, suffix, self._wrappers(), self.attachments, pickles) as file:
            OffPolicyAlgorithm.save(stand_in, file, *selection)

    @classmethod
    def load(
        cls: type[Model],
        path: PathOrFile,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Model:
        """Load a model as SB3 does. A stock model loads as it was trained: neither Double nor dueling.

        :param env: The env to train on. Any frame stack and ``VecNormalize`` that it lacks are added.
        :param kwargs: Hyperparameters to change, such as ``gamma=0.9`` or ``double=True``.
        """
        options = dict(custom_objects=custom_objects, print_system_info=print_system_info, device=device)
        with opened(path, ".zip", "a saved model") as archive:
            if archive.has_quantiles != cls._has_quantiles:
                other = "DoubleDuelingQRDQN" if archive.has_quantiles else "DoubleDuelingDQN"
                raise ValueError(f"This file holds another kind of model. Load it with {other}.load().")
            model = saving.read_model(cls, archive, env, kwargs, force_reset=force_reset, **options)
            model.attachments, model._recorded = archive.attachments(), archive.preprocessing()
        model._seeds_next_run = "seed" not in kwargs
        return model

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer as a pickle file. The write is atomic."""
        with open_to_save(path, ".pkl") as file:
            pickle.dump(self.replay_buffer, file, pickle.HIGHEST_PROTOCOL)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer, also a stock one. It takes this model's ``n_steps``, ``gamma`` and size.

        :param truncate_last_traj: Whether the next step starts a new episode, as it does after a reset.
        """
        buffer = buffers.read(path, self)
        if self.action_masking:
            buffers.check_masks(buffer, path)
        buffers.adopt(buffer, self)
        self._current_settings()
        if truncate_last_traj:
            end_episodes(self.replay_buffer)

    def save_checkpoint(self, path: PathOrFile) -> None:
        """Save everything that is needed to resume training. Any callback may call this, at any step.

        :param path: An open file, or a file name. ".ckpt" is added if it is missing.
        """
        if self.env is None:
            raise ValueError("A model with no env has no run to checkpoint. Use save().")
        run = saving.get_run(self, self.collector, self._follow_env()) | {"pays": self.learner.pays}
        self._write(path, ".ckpt", {"run": run, "replay_buffer": self.replay_buffer})

    @classmethod
    def load_checkpoint(
        cls: type[Model], path: PathOrFile, env: GymEnv | str, device: th.device | str = "auto", **kwargs: Any
    ) -> Model:
        """Load a checkpoint for :meth:`resume`. This also restores the env and the global random state.

        :param env: An env that is built as in the saved run, or its id.
        :param kwargs: Hyperparameters to change, as for :meth:`load`.
        """
        with opened(path, ".ckpt", "a checkpoint") as archive:
            if not archive.is_checkpoint:
                raise ValueError(f"{path} is a saved model, not a checkpoint. Open it with load().")
            model = cls.load(archive.file, env, device, force_reset=False, **kwargs)
            if model.n_envs != (n_envs := archive.data["n_envs"]):
                raise ValueError(
                    f"This run has {n_envs} envs, not {model.n_envs}. Pass the same number of envs."
                )
            run = archive.unpickled("run")
            buffers.adopt(archive.unpickled("replay_buffer"), model)
        model._current_settings()
        saving.set_run(run, model, model.collector, model._follow_env())
        if run["device"] == model.device.type:  # version 1 has the decision among the model's attributes
            model.learner.pays = run.get("pays", archive.data.get("_capture") or None)
        model._seeds_next_run = False
        return model


for _name in WATCHED:
    setattr(DoubleDuelingBase, _name, Watched(_name))
