"""The one class between ours and SB3's. It answers SB3's methods by delegating to the owners of the state."""

import inspect
import math
import pickle
import warnings
from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_double_dueling import td
from sb3_double_dueling.agent import Agent
from sb3_double_dueling.backends import Backend, has_bfloat16
from sb3_double_dueling.common.files import PathOrFile, open_to_load, open_to_save
from sb3_double_dueling.common.rules import count, number
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.common.trees import Arrays, leaves
from sb3_double_dueling.networks import ValueNetwork
from sb3_double_dueling.replay import batches, end_episodes
from sb3_double_dueling.sb3 import building, checks, saving
from sb3_double_dueling.sb3.archive import Unreadable, opened
from sb3_double_dueling.sb3.env_state import EnvState
from sb3_double_dueling.sb3.loop import Loop
from sb3_double_dueling.schedules import DefaultExploration
from sb3_double_dueling.training.collector import Collector, Step, fit_statistics
from sb3_double_dueling.training.learner import Learner, greedy, running_statistics
from sb3_double_dueling.training.masks import as_masks
from sb3_double_dueling.training.outputs import NonFiniteError
from sb3_double_dueling.training.preprocessing import Preprocessing
from sb3_double_dueling.training.settings import RULES, Settings
from sb3_double_dueling.training.update import Structure

Model = TypeVar("Model", bound="DoubleDuelingBase")

_WATCHED = (*RULES, "replay_buffer", "objective")
#: Attributes that are rebuilt on loading, or that the file holds in entries of their own.
_NOT_SAVED = [
    *("learner", "collector", "attachments", "saved_preprocessing", "seeds_next_run", "lr_schedule"),
    *(
        "_loop",
        "_env_state",
        "_settings",
        "_is_dirty",
        "_sized_buffer",
        "batch_norm_stats",
        "batch_norm_stats_target",
    ),
]
_GREEDY_METHODS = (
    BasePolicy.predict,
    *(owner._predict for owner in (DQNPolicy, QRDQNPolicy, QNetwork, QuantileNetwork, ValueNetwork)),
)
_TD = td.Objective()


def _collectors(field: str) -> Any:
    """One of SB3's attributes, which the collector owns."""
    return property(
        lambda model: getattr(model.collector.rollout, field),
        lambda model, value: setattr(model.collector.rollout, field, value),
    )


class _Watched:
    """An attribute that marks the settings dirty when it is set. Without ``__get__``, reading is free."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: "DoubleDuelingBase", value: Any) -> None:
        vars(model)[self.name], model._is_dirty = value, True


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
    action_masking: bool
    exploration_rate: float
    target_update_interval: int
    exploration_schedule: Any
    _n_calls: int
    _is_dirty: bool
    _sized_buffer: ReplayBuffer | None
    #: Whether it was trained under that wrapper, and whether that scaled the last update's rewards.
    trained_with_vec_normalize, learns_scaled_rewards = False, None
    #: Whether ``learn`` first seeds the generators, which ``load`` leaves alone.
    seeds_next_run = False
    _is_offline = False

    def _initialize(self, stock_class: type, arguments: dict[str, Any]) -> None:
        """Give the stock class's constructor its arguments, and keep the others as attributes."""
        self.learner, self.collector, self._tb_log_name = Learner(), Collector(), type(self).__name__
        #: Further entries of the model's file, by name.
        self.attachments: dict[str, bytes] = {}
        self.saved_preprocessing = Preprocessing()
        self._env_state: EnvState | None = None
        stock = {name: arguments[name] for name in inspect.signature(stock_class).parameters}
        stock |= {
            name: building.copy_containers(stock[name]) for name in ("policy_kwargs", "replay_buffer_kwargs")
        }
        if isinstance(stock["policy"], str):
            check_names([stock["policy"]], self.policy_aliases, "policy")
        env = None if stock["env"] is None else checks.checked_env(stock["env"])
        stock_class.__init__(self, **stock | {"env": env, "_init_setup_model": False})  # type: ignore[misc]
        vars(self).update({name: arguments[name] for name in [*RULES, "objective"]})
        if arguments["_init_setup_model"]:
            checks.check_images(self._vec_normalize_env, self.policy_kwargs)
            self._setup_model()

    def _distance(self) -> td.Loss:
        """The loss between predictions and targets."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        for name in {"_last_obs", "_last_original_obs"} & vars(self).keys():  # SB3's load writes to __dict__
            setattr(self, name, vars(self).pop(name))
        self._settings = self._read_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = building.build_policy(self)
        self._create_aliases()  # type: ignore[attr-defined]
        self.batch_norm_stats, self.batch_norm_stats_target = map(running_statistics, self._nets())
        self._sized_buffer, self._loop = None, Loop(self)
        self.apply_settings(again=True)
        if self.env is not None:
            self.follow_env()

    def _read_settings(self) -> Settings:
        settings = Settings(**{name: getattr(self, name) for name in RULES})
        vars(self).update(vars(settings))
        return settings

    def apply_settings(self, again: bool = False) -> Settings:
        """Check and take up the attributes that were set since the last call, or else ``again`` all."""
        if not (self._is_dirty or again):
            return self._settings
        if self.exploration_schedule is None or type(self.exploration_schedule) is DefaultExploration:
            self.exploration_schedule = self._read_settings().default_exploration()
        before, settings = self._settings, self._read_settings()
        checks.check_settings(settings, self.objective, self.n_envs)
        checks.check_network(self._nets()[0], settings, self.policy_class.__name__)
        self._distance()
        if settings.learning_rate != before.learning_rate:
            self._setup_lr_schedule()
        if settings.action_masking > before.action_masking:
            self.collector.rollout.needs_reset = True  # a mask in an earlier step's info is gone
        if self.replay_buffer is None:
            self.replay_buffer = building.build_buffer(self)
        if self.replay_buffer is not None:
            resize = settings.buffer_size != before.buffer_size and self.replay_buffer is self._sized_buffer
            self._sized_buffer = self.replay_buffer = building.fitted_buffer(
                self.replay_buffer, settings, resize
            )
        self._settings, self._is_dirty = settings, False
        return settings

    def _nets(self) -> tuple[ValueNetwork, ValueNetwork]:
        return getattr(self.policy, self._net_name), getattr(self.policy, f"{self._net_name}_target")

    def follow_env(self) -> EnvState:
        """Have the collector step the model's env, and give what follows that env's state."""
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass one to load(), or call set_env().")
        if self._env_state is None or self._env_state.env is not self.env:
            self.collector.use(self.env)
            self._env_state = EnvState(self.env)
        return self._env_state

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As SB3's. The env gets the frame stack and the ``VecNormalize`` statistics that it lacks."""
        if force_reset:
            self._loop.finish_step(self.replay_buffer, None)
        super().set_env(
            saving.with_wrappers(env, self.known_preprocessing(), self.observation_space), force_reset
        )

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self.seeds_next_run = False

    @property
    def backend(self) -> Backend:
        """Which way the updates run (``name``), and why (``reason``)."""
        return self.learner.backend

    def known_preprocessing(self) -> Preprocessing:
        """What the Vec wrappers of the env do, or else those that the model's file recorded."""
        return self.saved_preprocessing if self.env is None else Preprocessing.of(self.env)

    @property
    def preprocessing(self) -> Preprocessing:
        """What must be done to an env's observations and rewards to give those that the model learnt from."""
        found = self.known_preprocessing()
        if found.statistics is None and self.trained_with_vec_normalize:
            raise ValueError(
                "This model was trained with VecNormalize, and its file has no statistics. Load it with an "
                "env that has them: VecNormalize.load(file, env), or load_checkpoint for a checkpoint."
            )
        return found.scaling_rewards(self.learns_scaled_rewards)

    def agent(self) -> Agent:
        """A frozen copy of the greedy policy, which takes raw observations and can be exported."""
        return Agent(self)

    def predicts_as_built(self) -> bool:
        """Whether nothing overrides the choice of action, in the model or in its policy."""
        return (
            getattr(self.predict, "__func__", None) is DoubleDuelingBase.predict and self._policy_is_greedy()
        )

    def _policy_is_greedy(self) -> bool:
        methods = (self.policy.predict, self.policy._predict, getattr(self._nets()[0], "_predict", None))
        return all(getattr(method, "__func__", None) in _GREEDY_METHODS for method in methods)

    def _tensors(self, observation: Arrays) -> tuple[ValueNetwork, Any, bool]:
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("This is the (obs, info) pair of Gymnasium's reset(). Pass the obs alone.")
        net = self._nets()[0]
        return net.eval() if net.training else net, *self.policy.obs_to_tensor(observation)

    def predict(
        self,
        observation: Arrays,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The epsilon-greedy action for one observation or for each of a batch, and ``state`` as it is.

        :param deterministic: Whether to play greedily, with neither epsilon nor noise.
        :param action_masks: True for each legal action. A model with ``action_masking`` needs them.
        """
        net, tensors, is_batch = self._tensors(observation)
        n_states, space = len(leaves(tensors)[0]), self.action_space
        masks = as_masks(action_masks, n_states, int(space.n), required=self.action_masking)

        def choose() -> np.ndarray:
            if masks is None and not self._policy_is_greedy():
                return self.policy.predict(observation, deterministic=deterministic)[0].reshape(n_states)
            legal = None if masks is None else th.as_tensor(masks, device=self.device)
            return (
                greedy(th.no_grad, net, self.noisy and not deterministic, tensors, legal).numpy(force=True)
                + space.start
            )

        actions = (
            choose()
            if deterministic
            else self.collector.explore(space, self.exploration_rate, choose, n_states, masks)
        )
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def q_values(self, observation: Arrays) -> np.ndarray:
        """The online network's Q-values, without noise. Column j is action ``action_space.start + j``.

        :param observation: One or a batch, as for :meth:`predict`.
        :return: Shape (actions,) or (batch, actions).
        """
        net, tensors, is_batch = self._tensors(observation)
        with th.no_grad():
            values = td.expectation(td.as_values(net(tensors))).numpy(force=True)
        return values if is_batch else values[0]

    def value_and_advantage(self, observation: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The two terms of a dueling network's Q: V, and A less its mean over the actions.

        :return: V of shape () or (batch,), and A shaped like :meth:`q_values`.
        """
        if not self.dueling:
            raise ValueError(
                "This model has no V and A, because it was built with dueling=False. Use q_values()."
            )
        # A has mean 0, so Q's mean is V: no second path through the network is needed.
        q_values = self.q_values(observation)
        value = q_values.mean(axis=-1)
        return value, q_values - value[..., None]

    def learn(
        self: Model,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Model:
        """Train. The arguments are SB3's, but none is required. The log is named after the class."""
        number(0).check("total_timesteps", total_timesteps)
        self._tb_log_name, self._is_offline = tb_log_name or type(self).__name__, False
        return self._run(
            total_timesteps, callback, log_interval, reset_num_timesteps, progress_bar, is_new=True
        )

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
        self._tb_log_name, self._is_offline = tb_log_name or type(self).__name__, True
        return self._run(n_updates, callback, log_interval, reset_num_timesteps, progress_bar, is_new=True)

    def resume(
        self: Model,
        callback: MaybeCallback = None,
        log_interval: int | None = None,
        progress_bar: bool = False,
    ) -> Model:
        """Finish what the last ``learn`` or ``learn_offline`` planned, after a stop or ``load_checkpoint``.

        :param callback: Callbacks are not part of a checkpoint, so pass them again.
        """
        if not self._total_timesteps:
            raise ValueError("There is no run to resume, because learn() was never called. Call it instead.")
        if self.num_timesteps > self.n_envs and not (self.replay_buffer and self.replay_buffer.size()):
            raise ValueError(
                "The replay buffer is empty, so this would be a different run. Resume from a file of "
                "save_checkpoint(), or call learn(..., reset_num_timesteps=False) to go on without it."
            )
        interval = log_interval or (1_000 if self._is_offline else 4)
        return self._run(
            self._total_timesteps - self.num_timesteps, callback, interval, False, progress_bar, False
        )

    def _run(
        self: Model,
        steps: int,
        callback: MaybeCallback,
        log_interval: int,
        reset: bool,
        progress_bar: bool,
        is_new: bool,
    ) -> Model:
        self.apply_settings(again=True)
        self._check_can_train()
        arguments: dict[str, Any] = {
            "total_timesteps": steps,
            "callback": callback,
            "reset_num_timesteps": reset,
        }
        arguments |= {"tb_log_name": self._tb_log_name, "progress_bar": progress_bar}
        self._loop = loop = Loop(self)
        if not self._is_offline:
            loop.run(arguments, log_interval, is_new)
            return self
        loop.start_counting(steps, reset, self._tb_log_name)
        if is_new or self.learner.pays is None:
            self.learner.plan(self.device, steps)
        loop.run_offline(self._init_callback(callback), arguments, log_interval)
        return self

    def _check_can_train(self) -> None:
        for name in (*_WATCHED, "replay_buffer_class"):
            if isinstance(value := getattr(self, name), Unreadable):
                value()
        if self.trained_with_vec_normalize and self._vec_normalize_env is None:
            self.preprocessing  # noqa: B018  (it raises unless the file had the statistics)
            raise ValueError(
                "This model was trained with VecNormalize. Pass an env to load(), or call set_env()."
            )
        self.trained_with_vec_normalize = self._vec_normalize_env is not None
        if self.apply_settings().mixed_precision and not self._has_bfloat16():
            warnings.warn(
                "This device has no bfloat16 arithmetic, so mixed_precision is not used.", stacklevel=4
            )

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
        self.follow_env()
        total_timesteps = self._loop.start_counting(total_timesteps, reset_num_timesteps, tb_log_name)
        self._loop.start_env(reset_num_timesteps)
        if self.num_timesteps == 0:
            self._update_exploration_rate()
        if not self._loop.is_running:  # the caller has a loop of their own
            self.prepare_learner()
        return total_timesteps, self._init_callback(callback, progress_bar)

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
        if env is not self.env:
            raise ValueError("collect_rollouts() steps the model's own env. Give it another with set_env().")
        return self._loop.collect(
            env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
        )

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        collector, space = self.collector, self.action_space
        obs: Any = collector.rollout.obs
        masks = collector.read_masks() if self.action_masking else None
        epsilon = None if self.num_timesteps < learning_starts else self.exploration_rate
        if epsilon is None or self._loop.acts_directly:
            choose = partial(self.learner.act, obs, masks, space.start)
            actions = collector.explore(space, epsilon, choose, n_envs, masks)
        else:
            extra: dict[str, Any] = {} if masks is None else {"action_masks": masks}
            actions, _ = self.predict(obs, deterministic=False, **extra)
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
        collector, settings = self.collector, self._settings
        obs, pending = collector.rollout.obs, collector.rollout.pending
        step = Step(buffer_action, new_obs, reward, dones, infos, *(pending[5:] if pending else (None, None)))
        collector.store(replay_buffer, step)
        if settings.normalize_observations or settings.normalize_rewards:
            collector.update_statistics(self._nets()[0].scaler, obs, step, settings.gamma)  # type: ignore[arg-type]

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may run past the end, where a linear learning rate would turn negative.
        self._current_progress_remaining = max(1.0 - num_timesteps / (total_timesteps or 1), 0.0)

    def _update_exploration_rate(self) -> None:
        self.exploration_rate = self._settings.epsilon(self.num_timesteps, self._current_progress_remaining)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.learner.update_target(self.tau)
        self._update_exploration_rate()
        self._logger.record("rollout/exploration_rate", self.exploration_rate)

    def prepare_learner(self) -> None:
        """Give the learner the networks, the optimizer and the settings as they are now."""
        settings = self.apply_settings()
        in_bfloat16 = settings.mixed_precision and self._has_bfloat16()
        structure = Structure(*self._nets(), self.objective or _TD, self._distance(), in_bfloat16)
        self.learner.use(structure, self.policy.optimizer, settings)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample ``gradient_steps`` batches from the replay buffer, and take a gradient step on each."""
        learner, normalizer, optimizer = self.learner, self._vec_normalize_env, self.policy.optimizer
        if not self._loop.is_running:
            vars(self).setdefault("_logger", Logger(None, []))
            self._check_can_train()
            learner.plan(self.device, gradient_steps)
        self.report_updates()
        settings = self.apply_settings()
        self._update_learning_rate(optimizer)
        if not 0 <= (rate := optimizer.param_groups[0]["lr"]) < math.inf:
            raise ValueError(f"The learning rate schedule gave {rate} at step {self.num_timesteps}. Fix it.")
        if not (self._loop.is_running and self._loop.is_sealed):
            self.prepare_learner()
        learner.set_scalars(rate, settings.max_grad_norm)
        buffer: Any = building.direct_buffer(self.replay_buffer, settings)
        if (
            not self._n_updates
            and buffer.size()
            and (scaler := getattr(self._nets()[0], "scaler", None))
            and scaler.is_empty()
        ):
            fit_statistics(scaler, buffer, settings.gamma, normalizer)

        if settings.prioritized_replay:
            beta = settings.beta(self._current_progress_remaining)
            self.logger.record("train/priority_beta", beta)
            for _ in range(gradient_steps):
                batch, slots = buffer.prioritized_batch(batch_size, beta, normalizer)
                buffer.sampler.update(slots, learner.update(batch).tolist())
        else:
            for batch in batches(buffer, gradient_steps, batch_size, settings.gamma, normalizer):
                learner.update(batch)

        self._n_updates += gradient_steps
        self.learns_scaled_rewards = bool(normalizer and normalizer.norm_reward)  # type: ignore[assignment]
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.device.type == "cpu":  # a GPU's are read later, when it has long finished
            self.report_updates()

    def report_updates(self) -> None:
        """Log the updates that have not been logged yet."""
        metrics = self.learner.read_metrics()
        for name, mean in metrics.items():
            self._logger.record(f"train/{name}", mean)
        if not math.isfinite(metrics.get("grad_norm", 0)):
            raise NonFiniteError(
                f"The gradient was not finite near step {self.num_timesteps}, so it was not applied. Look "
                "for NaN or huge values in the buffer and in custom layers, or lower the learning rate."
            )

    def dump_logs(self) -> None:
        self.report_updates()
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return super()._excluded_save_params() + _NOT_SAVED

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a file, or from a dict, which is left as it is."""
        if isinstance(load_path_or_dict, dict):  # the optimizer would adopt its tensors, and change them
            parts = {
                name: deepcopy(part) if "optimizer" in name else part
                for name, part in load_path_or_dict.items()
            }
            super().set_parameters(parts, exact_match, device)
        else:
            with open_to_load(load_path_or_dict, ".zip") as file:
                super().set_parameters(file, exact_match, device)

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As SB3's, with any ``VecNormalize`` statistics. An older file stays whole until this one is."""
        with open_to_save(path, ".zip") as file:
            saving.write(self, file, {}, exclude, include)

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
        """As SB3's. A file of the stock class loads as it was trained: neither Double nor dueling.

        :param env: It gets the frame stack and the ``VecNormalize`` statistics that it lacks.
        :param kwargs: Settings to change, such as ``gamma=0.9`` or ``double=True``.
        """
        options = {"custom_objects": custom_objects, "print_system_info": print_system_info}
        with opened(path, ".zip", "a saved model") as archive:
            return saving.read(cls, archive, env, kwargs, device=device, force_reset=force_reset, **options)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Pickle the replay buffer. An older file stays whole until this one is."""
        with open_to_save(path, ".pkl") as file:
            pickle.dump(self.replay_buffer, file, pickle.HIGHEST_PROTOCOL)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Load a buffer of ours or of SB3's. It takes this model's ``n_steps``, ``gamma`` and size.

        :param truncate_last_traj: Whether the next step starts a new episode, as it does after a reset.
        """
        saving.adopt_buffer(self, saving.read_buffer(self, path))
        if truncate_last_traj:
            end_episodes(self.replay_buffer)

    def save_checkpoint(self, path: PathOrFile) -> None:
        """Save all that the run needs to go on. Any callback may call this, at any step.

        :param path: An open file, or a name, to which ".ckpt" is added unless it ends so.
        """
        pickles = {"run": saving.run_state(self), "replay_buffer": self.replay_buffer}
        with open_to_save(path, ".ckpt") as file:
            saving.write(self, file, pickles)

    @classmethod
    def load_checkpoint(
        cls: type[Model], path: PathOrFile, env: GymEnv | str, device: th.device | str = "auto", **kwargs: Any
    ) -> Model:
        """Load a run, ready for :meth:`resume`. This sets the env's state and the global generators'.

        :param env: An env built like the run's, or its id.
        :param kwargs: Settings to change, as for :meth:`load`.
        """
        with opened(path, ".ckpt", "a checkpoint") as archive:
            if not archive.is_checkpoint:
                raise ValueError(f"{path} is a saved model, not a checkpoint. Open it with load().")
            model = cls.load(archive.file, env, device, force_reset=False, **kwargs)
            saving.restore_run(model, archive)
        return model


for _name in _WATCHED:
    setattr(DoubleDuelingBase, _name, _Watched(_name))
