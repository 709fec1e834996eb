"""From what the user passed to envs that are ready to be measured on."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, cast

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_double_dueling.agent import Agent, network_of
from sb3_double_dueling.backends.snapshot import Snapshot
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.envs import make_env
from sb3_double_dueling.envs.adapting import AdaptedActions, adapted
from sb3_double_dueling.gap.copying import WHAT_TO_PASS, Copier
from sb3_double_dueling.gap.probe import Probe
from sb3_double_dueling.gap.trials import share_state
from sb3_double_dueling.gap.wrappers import check_same_wrappers, preprocessing_for, rewrap
from sb3_double_dueling.sb3 import patches
from sb3_double_dueling.sb3.checks import adapted_env
from sb3_double_dueling.training.preprocessing import Preprocessing, unprocessed

EnvSource = str | gym.Env | VecEnv | Callable[[], gym.Env | VecEnv] | None
_SHARED = (
    "Instances of this env share state, such as a simulator, so playing one would disturb the others. "
    "Measure after training, or give each its own process: pass as eval_env `lambda: make_vec_env(MyEnv, 2, "
    "vec_env_cls=SubprocVecEnv)`. If each new instance opens a simulator of its own, `MyEnv` is enough. "
    "A simulator that several processes share, such as a server, can be measured only after training."
)


class SharedStateError(ValueError):
    """The envs that were to be played disturb each other, or training."""


def overlaps(first: object, second: object) -> bool:
    """Whether stepping one env would step the other."""

    def innermost(env: object) -> set[int]:
        base = layers(env)[-1] if isinstance(env, gym.Env | VecEnv) else None
        envs = base.envs if isinstance(base, DummyVecEnv) else [base] if base is not None else []
        return {id(layers(inner)[-1]) for inner in envs}

    return bool(innermost(first) & innermost(second))


class Stage(ExitStack):
    """
    The envs that measurements play on: copies where those can be made and are independent, or else the
    given envs themselves. Closing it closes what it built.

    :param model: A model or an agent. Its training env is copied if ``env`` is None or that env itself
    :param check_wrappers: Whether to refuse Gymnasium wrappers that differ from the training env's
    :param in_place: Whether to play the given envs themselves, with no copy and no trial
    """

    _source: Snapshot

    def __init__(
        self, model: Any, env: EnvSource, n_streams: int, check_wrappers: bool, in_place: bool = False
    ):
        super().__init__()
        #: The env steps that went into finding out which envs can be played.
        self.trial_steps = 0
        self._in_place, self._on_copies = in_place, False
        self.model, self.training_env = model, getattr(model, "env", None)
        #: What plays: the model, until it is given an agent in its place.
        self.player = model
        self._made_from: tuple[object, Preprocessing] | None = None
        self._is_training_env = env is None or overlaps(env, self.training_env)
        with ExitStack() as built:
            self._given = self._open(self.training_env if self._is_training_env else env, n_streams, built)
            self._base, size = layers(self._given)[-1], self._given.num_envs
            # A custom Vec wrapper has room for its own number of envs.
            is_fixed = in_place or unprocessed(self._given) is not self._base
            step = size if is_fixed or not self._is_training_env else 1
            self.n_streams = math.ceil(n_streams / step) * step
            self._size = size if is_fixed else self.n_streams
            if check_wrappers and self.training_env is not None:
                check_same_wrappers(self._given, self.training_env)
            self._agent()  # to refuse other spaces before any step
            self._copier = built.enter_context(Copier(self._base, may_rebuild=self._is_training_env))
            if not in_place and self._choose_envs(is_built=not isinstance(env, gym.Env | VecEnv | None)):
                self._play_singly(built, is_possible=size == 1 or not is_fixed)
            self.push(built.pop_all())

    def _open(self, env: EnvSource, n_envs: int, built: ExitStack) -> VecEnv:
        if env is None:
            raise ValueError(f"The model has no training env to copy. {WHAT_TO_PASS}")
        if isinstance(env, gym.Env | VecEnv):
            return self._vectorized(env if isinstance(env, VecEnv) else [env])
        envs: list[gym.Env] = []
        while len(envs) < n_envs:
            with patches.no_monitor_files():  # the factory is often the one that built the training env
                new = make_env(env) if isinstance(env, str) else env() if callable(env) else env
            if not isinstance(new, gym.Env | VecEnv):
                raise ValueError(f"Expected an id, a gymnasium.Env, a VecEnv or a factory, and got {new!r}.")
            if overlaps(new, self.training_env):
                raise ValueError("The env factory returned the training env itself. Make it build a new one.")
            if envs and overlaps(new, envs[0]):
                built.pop_all()  # `lambda: env`: the env is the caller's, and stays open
                break
            built.callback(patches.close_quietly, new)
            if isinstance(new, VecEnv):
                return self._vectorized(new)
            envs.append(new)
        return self._vectorized(envs)

    def _vectorized(self, envs: VecEnv | list[gym.Env]) -> VecEnv:
        """With the spaces adapted, if training's were."""
        is_adapted = isinstance(self.model.action_space, AdaptedActions)
        if isinstance(envs, VecEnv):
            return cast(VecEnv, adapted_env(envs)) if is_adapted else envs
        return patches.OwnVecEnv([adapted(env) if is_adapted else env for env in envs])

    def _choose_envs(self, is_built: bool) -> bool:
        """Choose between copies and the given envs, and say whether those chosen share state."""
        size, shared = self._base.num_envs, False
        is_local = isinstance(self._base, DummyVecEnv)
        self._on_copies = self._is_training_env or (is_local and (size == 1 or not is_built))
        if self._on_copies:
            with ExitStack() as cleanup:
                try:
                    pair = self._probed([0, 0], cleanup)
                except ValueError:
                    if self._is_training_env:
                        raise
                    self._on_copies = False
                if self._on_copies and (shared := self._share_state(pair)):
                    cleanup.pop_all()  # closing a copy could close the original's simulator
            # Given envs may each have a simulator of their own, which only their copies share.
            self._on_copies &= self._is_training_env or not shared
        if not self._on_copies and size > 1 and isinstance(self._base, DummyVecEnv | SubprocVecEnv):
            with ExitStack() as cleanup:
                shared = self._share_state(self._probed([0, 1], cleanup))
        return shared

    def _share_state(self, pair: VecEnv) -> bool:
        shared, steps = share_state(pair)
        self.trial_steps += steps
        return shared

    def _play_singly(self, built: ExitStack, is_possible: bool) -> None:
        """Play envs that share state one at a time, unless training is under way on their simulator."""
        self._size = 1
        is_local = self._on_copies or isinstance(self._base, DummyVecEnv)
        in_workers = self.training_env and isinstance(layers(self.training_env)[-1], SubprocVecEnv)
        if self._is_training_env or (self.training_env and not (is_local and in_workers)):
            built.pop_all()  # closing them could close the training env's simulator
            self.model._last_obs = None  # the trial has moved it, so training must start a new episode
            is_possible &= self.model.num_timesteps >= self.model._total_timesteps
        if not (is_possible and is_local):
            raise SharedStateError(_SHARED)

    def preprocessing(self) -> Preprocessing:
        """All that lies between the envs and the model's network today."""
        return preprocessing_for(self.player, self._given)

    def _agent(self) -> tuple[Agent, Preprocessing]:
        """Today's agent for the envs beneath the stock Vec wrappers, and all of its preprocessing."""
        steps, player, env = self.preprocessing(), self.player, unprocessed(self._given)
        if isinstance(player, Agent):
            return player.for_env(env, steps), steps
        network = network_of(player)
        # Copying and capturing a network takes as long as hundreds of steps, so the last agent may stay.
        if (network, steps) != self._made_from or self._source.changed():
            self._kept = Agent(player, Preprocessing()).for_env(env, steps)
            self._source, self._weights = Snapshot([network]), Snapshot([self._kept.network]).tensors
            is_opaque = self._source.obstacle() or self._source.custom_code()
            self._made_from = None if is_opaque else (network, steps)
        else:
            self._kept.take_settings(player)
            for ours, theirs in zip(self._weights, self._source.tensors, strict=True):
                ours.copy_(theirs.detach())
        return self._kept, steps

    def _probed(
        self, indices: list[int], cleanup: ExitStack, finite_horizon: bool = False, lift_limits: bool = True
    ) -> VecEnv:
        """The envs at these indices, or their copies, under probes. Workers' envs come all together."""
        base, training_env = self._base, self.training_env
        statistics = training_env and patches.call_on_env(training_env, 0, patches.wrapper_statistics)
        probe = partial(
            Probe, finite_horizon=finite_horizon, statistics=statistics or {}, lift_limits=lift_limits
        )
        if self._on_copies:
            envs = self._copier.copies(indices, cleanup)
        elif isinstance(base, DummyVecEnv):
            envs = [cleanup.enter_context(patches.borrowed(base.envs[i])) for i in dict.fromkeys(indices)]
        elif isinstance(base, SubprocVecEnv):  # the original keeps its pending seeds
            return cleanup.enter_context(patches.wrapped_in_workers(copy(base), probe))
        else:
            return base
        return patches.OwnVecEnv([probe(env) for env in envs])

    @contextmanager
    def prepared(self, lift_limits: bool = True) -> Iterator[tuple[Agent, VecEnv, Preprocessing]]:
        """The agent and the env of one measurement, and all the preprocessing between them."""
        agent, steps = self._agent()
        with ExitStack() as cleanup:
            indices = [index % self._base.num_envs for index in range(self._size)]
            base = self._probed(indices, cleanup, agent.finite_horizon, lift_limits)
            is_in_use = self._is_training_env and not self._in_place
            yield agent, rewrap(base, unprocessed(self._given), steps, is_in_use), steps
