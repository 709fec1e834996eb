"""What the model needs of a replay buffer, for ours and for any other of SB3's kind."""

import warnings
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling.common.trees import for_each
from sb3_double_dueling.replay.buffer import Sample, TransitionBuffer
from sb3_double_dueling.td import Batch

#: SB3's own buffers, all of whose work ours does.
STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def samples_natively(buffer: Any) -> bool:
    """Whether ``buffer`` is ours, with no override that its own batches would bypass."""
    return (
        isinstance(buffer, TransitionBuffer)
        and type(buffer).sample is TransitionBuffer.sample
        and type(buffer)._get_samples is TransitionBuffer._get_samples
        and "sample" not in vars(buffer)
    )


def batches(
    buffer: Any, count: int, batch_size: int, gamma: float, env: VecNormalize | None
) -> Iterator[Sample | Batch]:
    """``count`` batches from any buffer. ``gamma`` serves those that give no discounts of their own."""
    if samples_natively(buffer):
        return buffer.uniform_batches(count, batch_size, env)
    first_action = int(buffer.action_space.start)
    return (_as_batch(buffer.sample(batch_size, env=env), gamma, first_action) for _ in range(count))


def _as_batch(samples: Any, gamma: float, first_action: int) -> Batch:
    discounts = getattr(samples, "discounts", None)
    discounts = (1 - samples.dones.float()) * (gamma if discounts is None else discounts)
    return Batch(
        samples.observations,
        samples.actions.long().flatten() - first_action,
        samples.rewards.float().flatten(),
        samples.next_observations,
        discounts.float().flatten(),
    )


def end_episodes(buffer: Any) -> None:
    """Tell any buffer that the envs were reset, so that it joins no two episodes."""
    if isinstance(buffer, TransitionBuffer):
        buffer.end_episodes()
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")  # its advice is about loading
            buffer.truncate_last_trajectory()
    elif isinstance(buffer, ReplayBuffer) and buffer.size() > 0:
        row = buffer.pos - 1
        # With optimize_memory_usage the next row overwrites this one's next_obs, so it must be terminal.
        if buffer.optimize_memory_usage:
            buffer.dones[row] = 1
        elif hasattr(buffer, "timeouts"):
            cut = buffer.dones[row] == 0
            buffer.dones[row, cut] = buffer.timeouts[row, cut] = 1


def upgrade(old: ReplayBuffer, buffer_size: int) -> TransitionBuffer:
    """A buffer of ours with the newest ``buffer_size`` transitions of ``old``, which is ours or stock."""
    new = TransitionBuffer(buffer_size, old.observation_space, old.action_space, old.device, old.n_envs)
    rows = np.arange(old.pos - old.size(), old.pos) % old.buffer_size
    shared = old.optimize_memory_usage  # next_obs lies in the next row's obs, and replaces the oldest
    rows = rows[int(shared and old.full) :][-new.buffer_size :]
    ours = old if isinstance(old, TransitionBuffer) else None
    for row in rows:
        if ours is not None:
            slots = row * old.n_envs + np.arange(old.n_envs)
            obs, next_obs = ours.read(slots, slots)
            new._open = new._open & ours.continues[row - 1]
        else:
            obs = for_each(itemgetter(row), old.observations)
            following = old.observations if shared else old.next_observations
            next_obs = for_each(itemgetter((row + shared) % old.buffer_size), following)
        infos = [{"TimeLimit.truncated": timeout} for timeout in old.timeouts[row]]
        new.add(obs, next_obs, old.actions[row], old.rewards[row], old.dones[row], infos)
        if ours is not None and ours.masks is not None and ours.next_masks is not None:
            new.set_next_masks(ours.next_masks[row], ours.masks[row])
    new.handle_timeout_termination = old.handle_timeout_termination
    if ours is not None:
        new._open = ours._open
        if ours.sampler is not None:
            priorities, largest = ours.priorities()
            new.prioritize(ours.sampler.alpha)
            new.sampler.restore(priorities.reshape(-1, old.n_envs)[rows].ravel(), largest)  # type: ignore[union-attr]
    return new
