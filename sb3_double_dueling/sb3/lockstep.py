"""Training new models as one population. Each ends as if it had learnt alone, but for rounding."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_double_dueling.backends.accelerator import Unsupported
from sb3_double_dueling.backends.snapshot import Snapshot, is_known
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.policies import is_greedy
from sb3_double_dueling.replay import TransitionBuffer
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from sb3_double_dueling.sb3.loop import note_score, start_counting
from sb3_double_dueling.sb3.patches import OwnVecEnv, patched
from sb3_double_dueling.training.adam import HeldAdam, is_plain_adam
from sb3_double_dueling.training.collector import STATISTICS_BATCH, Step
from sb3_double_dueling.training.learner import BREAK_EVEN
from sb3_double_dueling.training.population import Member, Population
from sb3_double_dueling.training.stack import Source

#: Takes the steps so far and how many episodes have just ended, and says whether to go on.
#: Its first call comes before the envs are reset.
Watch = Callable[[int, int], bool]
#: How many steps of each env pass between two looks at the generators of Python and torch.
_GENERATOR_CHECKS = 256
_NUMPY: Any = np.random  # its stubs lack two public functions


def obstacle(model: object, steps: int) -> str | None:
    """Why a new model could not learn for this many steps in a population, if there is a reason."""
    if not isinstance(model, DoubleDuelingBase) or not is_known(model):
        return f"{type(model).__name__} has a training loop of its own"
    settings, net, objective = model.watcher.settings, model._online_net(), model._structure().objective
    weights, wrappers = list(net.parameters()), layers(model.env)
    scales = settings.normalize_observations or settings.normalize_rewards
    reasons = {
        "compile=False": settings.compile is False,
        "the run is too short to be worth compiling": settings.work(0, steps, model.n_envs)[0] < BREAK_EVEN,
        "noisy=True": settings.noisy,
        "mixed_precision=True": settings.mixed_precision,
        "train_freq counts episodes": settings.train_freq.unit is TrainFrequencyUnit.EPISODE,
        "learning starts before there are statistics": scales and settings.learning_starts < STATISTICS_BATCH,
        "the policy has custom code, or a layer with state or noise": Snapshot([net]).has_modes()
        or not is_greedy(model.policy, net),
        "a custom objective needs compile=True": not is_known(objective) and settings.compile is not True,
        "the objective holds tensors": bool(Snapshot([objective]).tensors),
        "the optimizer is not plain Adam": not is_plain_adam(model.policy.optimizer, weights),
        "the replay buffer is not the default": type(model.replay_buffer) is not TransitionBuffer,
        "the env has a vector wrapper with state": type(wrappers[-1]) is not DummyVecEnv
        or not {*map(type, wrappers[:-1])} <= {VecFrameStack, VecTransposeImage},
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@dataclass
class _Run:
    model: DoubleDuelingBase
    member: Member
    watch: Watch
    #: What its envs find in place of NumPy's and Python's global generators.
    numpy: np.random.BitGenerator
    python: tuple[Any, ...]
    #: Swapping Python's takes as long as a small env's step, so it stops if no env has drawn from it.
    swaps_python: bool = True
    has_drawn: bool = False


class _Guarded(gym.Wrapper):
    """A member's env. It has the member's generators, an error stops only that member, and it then rests."""

    def __init__(self, env: gym.Env, run: _Run, seed: int | None) -> None:
        super().__init__(env)
        self._run, self._seed = run, seed
        #: What its first reset gave, which it repeats while it rests.
        self._first: tuple = ()

    def _call(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if not run.member.is_active:
            return None
        _NUMPY.set_bit_generator(run.numpy)
        if run.swaps_python:
            random.setstate(run.python)
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if not self._first:
                raise
            return run.member.fail(error)
        finally:
            if run.swaps_python and (state := random.getstate()) != run.python:
                run.python, run.has_drawn = state, True

    def reset(self, **_: Any) -> tuple:
        result, self._seed = self._call(self.env.reset, seed=self._seed), None
        self._first = self._first or deepcopy(result)
        return result or self._first

    def step(self, action: Any) -> tuple:
        if result := self._call(self.env.step, action):
            return result
        obs, info = self._first
        return obs, 0.0, False, False, dict(info)


class Lockstep:
    """Takes models on the CPU that have no :func:`obstacle` and differ only in the population's ``SCALARS``.

    Their envs must share no state. Their own replay buffers stay empty.

    :param device: Where the updates run.
    """

    def __init__(self, device: str = "cpu") -> None:
        self.device = th.device(device)
        self._runs: dict[DoubleDuelingBase, _Run] = {}

    def add(self, model: DoubleDuelingBase, watch: Watch = lambda steps, ended: True) -> None:
        """Add a model that has just been made. It goes on with the global generators as they are now."""
        adam = HeldAdam(model.policy.optimizer, list(model._online_net().parameters()))
        source, numpy = Source(model._structure(), adam, model.watcher.settings), np.random.MT19937()
        numpy.state = _NUMPY.get_bit_generator().state
        generators = deepcopy(model.action_space), np.random.RandomState(numpy)
        member = Member(source, model.lr_schedule, model.exploration_schedule, *generators)
        self._runs[model] = _Run(model, member, watch, numpy, random.getstate())

    def error(self, model: DoubleDuelingBase) -> Exception | None:
        """What stopped a model before its end."""
        return self._runs[model].member.error

    def refresh(self, model: DoubleDuelingBase) -> None:
        """Bring a model up to date. A watch calls this before it looks at the model."""
        member = self._runs[model].member
        self._population.write_back(member)
        model.num_timesteps, model._n_updates = member.steps, member.updates
        model._n_calls, model.learns_scaled_rewards = member.steps // model.n_envs, False
        model._update_current_progress_remaining(member.steps, model._total_timesteps)
        model._update_exploration_rate()

    def learn(self, steps: int, report: Callable[[float], None] = lambda fraction: None) -> None:
        """Train each model for this many env steps. An error that is no one member's is raised.

        :param report: Is told now and then what share of the steps is done.
        """
        runs, first = list(self._runs.values()), next(iter(self._runs))
        envs: list[gym.Env] = []
        has_own_spaces = len({id(model.action_space) for model in self._runs}) == len(runs)
        for run in runs:
            if has_own_spaces:  # an env that samples from it would get the same numbers as a copy
                run.member.action_space = run.model.action_space
            start_counting(run.model, steps, True, "")
            run.watch(0, 0)
            base = layers(run.model.env)[-1]
            envs += [_Guarded(env, run, seed) for env, seed in zip(base.envs, base._seeds, strict=True)]
        env = first._wrap_env(first.preprocessing.wrap(OwnVecEnv(envs), first.observation_space))
        members = [run.member for run in runs]
        self._population = Population(members, env, steps, self.device, **first.replay_buffer_kwargs)
        with ExitStack() as undo:
            undo.callback(_NUMPY.set_bit_generator, _NUMPY.get_bit_generator())
            undo.enter_context(patched(env, self._population.collector.check, first.action_masking))
            self._loop(runs, first.n_envs, report)
        for model in self._runs:
            self.refresh(model)

    def _loop(self, runs: list[_Run], n_envs: int, report: Callable[[float], None]) -> None:
        population, generators = self._population, _shared_generators(runs)
        population.reset()
        while population.goes_on:
            step = population.step()
            stopping = _watch(runs, step, population.steps, n_envs)
            population.store(step)
            for member in stopping:
                population.stop(member)
            population.train()
            if population.steps % (_GENERATOR_CHECKS * n_envs) == 0 or not population.goes_on:
                report(min(population.steps / population.total, 1))
                if _shared_generators(runs) != generators:
                    raise Unsupported("the env draws from a global generator that the members would share")
                swaps_python = any(run.has_drawn for run in runs)
                for run in runs:
                    run.swaps_python = swaps_python
                generators = _shared_generators(runs)


def _watch(runs: list[_Run], step: Step, steps: int, n_envs: int) -> list[Member]:
    """Count the episodes that have ended, and give the members whose watch says stop."""
    ended, stopping = [0] * len(runs), []
    for index in np.flatnonzero(step.dones).tolist():
        model = runs[index // n_envs].model
        ended[index // n_envs] += 1
        model._episode_num += 1
        note_score(model.training_scores, steps, step.infos[index])
    for run, count in zip(runs, ended, strict=True):
        try:
            if run.member.is_active and not run.watch(steps, count):
                stopping.append(run.member)
        except Exception as error:
            run.member.fail(error)
    return stopping


def _shared_generators(runs: list[_Run]) -> tuple[object, bytes]:
    return runs[0].swaps_python or random.getstate(), th.get_rng_state().numpy().tobytes()
