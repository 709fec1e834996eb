"""Many runs in lockstep. They share one collector and one buffer, in which each has columns of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.trees import for_each, joined
from sb3_double_dueling.replay import TransitionBuffer
from sb3_double_dueling.replay.priorities import PrioritizedSampler
from sb3_double_dueling.schedules import ExponentialSchedule, epsilon_at, progress_remaining
from sb3_double_dueling.training.collector import Collector, Rollout, Step
from sb3_double_dueling.training.learner import check_rate, gradient_error
from sb3_double_dueling.training.settings import Settings
from sb3_double_dueling.training.stack import Source, Stack

#: The settings in which the members of one population may differ.
SCALARS = frozenset(
    {"learning_rate", "max_grad_norm", "double", "tau", "target_update_interval", "learning_starts"}
    | {"gamma", "n_steps", "cut_returns", "priority_alpha", "priority_beta"}
    | {f"exploration_{name}" for name in ["schedule", "fraction", "initial_eps", "final_eps", "repeat"]}
)
#: Dropping stopped members' rows takes a new capture, so it waits until they are this share of all.
IDLE_SHARE = 0.25


def buffer_rows(settings: Settings, steps: int, n_envs: int) -> int:
    """How many rows of its buffer a run fills."""
    return max(min(settings.buffer_size // n_envs, steps // n_envs + settings.train_freq.frequency), 1)


@dataclass(eq=False)
class Member:
    """One run. Nothing that it draws or learns depends on another."""

    source: Source
    rate: Schedule
    epsilon: Schedule | ExponentialSchedule
    #: Its generator gives the random actions, and ``rng`` all else.
    action_space: spaces.Discrete
    rng: np.random.RandomState
    #: Holds its exploration, and what its statistics have yet to take in.
    rollout: Rollout = field(default_factory=Rollout)
    sampler: PrioritizedSampler | None = None
    #: When its state was last written back.
    steps: int = 0
    updates: int = 0
    is_active: bool = True
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        """Stop, for this reason."""
        if self.is_active:
            self.is_active, self.error = False, error


class Population:
    """Call :meth:`reset`, and then :meth:`step`, :meth:`store` and :meth:`train` while it ``goes_on``.

    :param members: They differ only in their weights, their generators and their ``SCALARS``.
    :param env: The envs of the first member, then those of the second, and so on.
    :param total: The env steps of each member.
    :param buffer_kwargs: For the ``TransitionBuffer``.
    """

    def __init__(
        self, members: Sequence[Member], env: VecEnv, total: int, device: th.device, **buffer_kwargs: Any
    ) -> None:
        self.members, self.total, self.steps = members, total, 0
        self._shared = shared = members[0].source.settings
        self._n_envs = n_envs = env.num_envs // len(members)
        self._envs = {member: slice(i * n_envs, (i + 1) * n_envs) for i, member in enumerate(members)}
        self.collector, n_rows = Collector(), buffer_rows(shared, total, n_envs)
        self.collector.use(env)
        self.collector.check.on_fault = lambda index, error: members[index // n_envs].fail(error)
        both = env.observation_space, env.action_space
        self.buffer = TransitionBuffer(n_rows * env.num_envs, *both, "cpu", env.num_envs, **buffer_kwargs)
        for member in members if shared.prioritized_replay else ():
            member.sampler = PrioritizedSampler(n_rows * n_envs, member.source.settings.priority_alpha)
        in_order = sorted(members, key=_kind_of_returns)
        self.stack = Stack([member.source for member in in_order], device)
        self._arrange(in_order)

    def _arrange(self, members: list[Member]) -> None:
        #: Each member's row in the stack.
        self._rows = {member: row for row, member in enumerate(members)}
        self._columns = np.add.outer([self._envs[member].start for member in members], range(self._n_envs))
        self._kinds: dict[tuple[int, float], slice] = {}
        for kind, alike in groupby(members, _kind_of_returns):
            rows = [self._rows[member] for member in alike]
            self._kinds[kind] = slice(rows[0], rows[-1] + 1)

    @property
    def goes_on(self) -> bool:
        """As a single run does, it finishes its last rollout."""
        is_unfinished = self.steps < self.total or self.collector.rollout.steps > 0
        return is_unfinished and any(member.is_active for member in self._rows)

    def reset(self) -> None:
        self.collector.reset(self.buffer)

    def write_back(self, member: Member) -> None:
        """Give a member's networks and optimizer their state, unless it has stopped and has that already."""
        if member.is_active:
            self.stack.write_back(self._rows[member], member.source)
            member.steps = self.steps

    def stop(self, member: Member) -> None:
        self.write_back(member)
        member.is_active = False

    def step(self) -> Step:
        """Step each env once. The members are now as a single run's callback would find it."""
        collector, masking = self.collector, self._shared.action_masking
        actions = self._choose(collector.read_masks() if masking else None)
        self.steps += self._n_envs
        return collector.step(actions, actions, self.steps, masking)

    def store(self, step: Step) -> None:
        """Put a step in the buffer and the statistics, and move the targets that are due."""
        obs, first_slot = self.collector.rollout.obs, self.buffer.pos * self._n_envs
        self.collector.store(self.buffer, step)
        scales = self._shared.normalize_observations or self._shared.normalize_rewards
        calls = self.steps // self._n_envs
        for member, row in self._rows.items():
            if not member.is_active:
                continue
            settings, envs = member.source.settings, self._envs[member]
            exploration = member.rollout.exploration
            if settings.cut_returns and exploration.explorers:
                self.buffer.cut_returns([envs.start + env for env in exploration.explorers])
            if exploration.repeats:
                exploration.end_episodes(step.dones[envs])
            if member.sampler:
                member.sampler.add(first_slot, first_slot + self._n_envs)
            if scales:
                own = for_each(itemgetter(envs), obs), step.rewards[envs], step.dones[envs]
                net: Any = member.source.structure.online
                if member.rollout.update_statistics(net.scaler, *own, settings.gamma):
                    self.stack.read_statistics(row, net)
            if calls % max(settings.target_update_interval // self._n_envs, 1) == 0:
                self.stack.update_target(row, settings.tau)

    def _choose(self, masks: np.ndarray | None) -> np.ndarray:
        columns, steps, n_envs = self._columns, self.steps, self._n_envs
        actions = np.zeros(self.buffer.n_envs, np.int64)
        inputs = (
            for_each(lambda x: x.take(columns, 0), part) for part in (self.collector.rollout.obs, masks)
        )
        actions[columns] = self.stack.act(*inputs) + self.buffer.action_space.start
        remaining, greedy = progress_remaining(steps, self.total), actions.__getitem__
        for member in self._rows:
            if member.is_active:
                settings, envs, epsilon = member.source.settings, self._envs[member], None
                if steps >= settings.learning_starts:
                    epsilon = epsilon_at(member.epsilon, steps, remaining)
                actions[envs] = member.rollout.exploration.choose(
                    member.action_space,
                    epsilon,
                    partial(greedy, envs),
                    n_envs,
                    None if masks is None else masks[envs],
                    settings.exploration_repeat,
                    member.rng,
                )
        return actions

    def train(self) -> None:
        """Take the gradient steps that are due."""
        rollout, count = self.collector.rollout, self._shared.gradient_steps
        if rollout.steps < self._shared.train_freq.frequency:
            return
        count, rollout.steps = count if count >= 0 else rollout.steps * self._n_envs, 0
        active = [member for member in self._rows if member.is_active]
        if 0 < len(active) <= (1 - IDLE_SHARE) * len(self._rows):
            self.stack.keep([self._rows[member] for member in active])
            self._arrange(active)
        remaining = progress_remaining(self.steps, self.total)
        for _ in range(count):
            rates = [self._rate(member, remaining) for member in self._rows]
            if rates.count(None) < len(rates):
                self._update(rates, remaining)

    def _rate(self, member: Member, remaining: float) -> float | None:
        """None for a member that does not learn now."""
        is_learning = member.is_active and self.steps > member.source.settings.learning_starts
        return check_rate(member.rate(remaining), self.steps) if is_learning else None

    def _update(self, rates: list[float | None], remaining: float) -> None:
        size, n_filled = self._shared.batch_size, self.buffer.size() * self._n_envs
        learners = [(member, row) for member, row in self._rows.items() if rates[row] is not None]
        slots = np.zeros((len(rates), size), np.int64)  # as they would be in a buffer of the member's own
        weights = np.ones(slots.shape, np.float32) if self._shared.prioritized_replay else None
        for member, row in learners:
            if weights is not None and member.sampler:
                beta = member.source.settings.beta(remaining)
                slots[row], weights[row] = member.sampler.sample(size, beta, n_filled, member.rng)
            else:
                slots[row] = member.rng.randint(0, n_filled, size)
        norms, errors = self.stack.update(self._batch(slots, weights), rates)
        for member, row in learners:
            member.updates += 1
            if not math.isfinite(norms[row]):
                member.fail(gradient_error(self.steps))
            elif member.sampler:
                member.sampler.update(slots[row], errors[row].tolist())

    def _batch(self, slots: np.ndarray, weights: np.ndarray | None) -> list[Any]:
        buffer, batches = self.buffer, []
        buffer_row, env = np.divmod(slots, self._n_envs)
        shared = buffer_row * buffer.n_envs + env + self._columns[:, :1]
        for kind, rows in self._kinds.items():
            buffer.n_steps, buffer.gamma = kind
            own_weights = None if weights is None else weights[rows].ravel()
            batches.append(buffer.batch(shared[rows].ravel(), None, own_weights))
        fields = map(joined, zip(*batches, strict=True))
        return [for_each(lambda x: x.reshape(*slots.shape, *x.shape[1:]), part) for part in fields]


def _kind_of_returns(member: Member) -> tuple[int, float]:
    """Members that are alike in this lie side by side, and their batches are read at once."""
    return member.source.settings.n_steps, member.source.settings.gamma
