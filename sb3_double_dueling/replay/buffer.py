"""The default replay buffer."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.common.files import check_format_version
from sb3_double_dueling.common.rng import GLOBAL
from sb3_double_dueling.common.rules import as_flags
from sb3_double_dueling.common.trees import Arrays, for_each
from sb3_double_dueling.replay.priorities import PrioritizedSampler
from sb3_double_dueling.replay.stores import FrameStore, make_store

#: The fields of a ``td.Batch``, as arrays.
Sample = tuple[Arrays | None, ...]

FORMAT_VERSION = 2
#: Uniform batches are gathered together up to this size, which shares out NumPy's cost per call.
GATHER_BYTES = 1 << 18
_COLUMNS = ("actions", "rewards", "dones", "timeouts", "continues", "masks", "next_masks")


def _stored(name: str) -> property:
    """One of SB3's observation attributes, which the stores hold."""

    def get(buffer: "TransitionBuffer") -> Any:
        parts = {key: getattr(store, name) for key, store in buffer._stores.items()}
        return parts.get(None, parts)

    def put(buffer: "TransitionBuffer", value: Any) -> None:
        for key, store in buffer._stores.items():
            if isinstance(store, FrameStore):
                raise ValueError(
                    "The buffer's images are read-only, because they share frames. Write with add()."
                )
            setattr(store, name, value if key is None else value[key])

    return property(get, put)


def _read_masks(column: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The masks in ``slots``, and which of them are unknown. Those allow every action."""
    masks = column.reshape(-1, column.shape[2]).take(slots, axis=0)
    unknown = np.logical_not(masks.any(axis=1))
    masks |= unknown[:, None]
    return masks, unknown


@lru_cache(1024)
def _ahead(n_envs: int, n_steps: int, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """A column of the distances to the slots of a return's steps, and gamma to 0, 1, ..., ``n_steps``."""
    return n_envs * np.arange(n_steps)[:, None], (gamma ** np.arange(n_steps + 1.0)).astype(np.float32)


def _split(field: Arrays | None, count: int) -> Iterable[Arrays | None]:
    if isinstance(field, dict):
        parts = zip(*(_split(part, count) for part in field.values()), strict=True)
        return (dict(zip(field, pieces, strict=True)) for pieces in parts)
    return repeat(None) if field is None else field.reshape(count, -1, *field.shape[1:])


class TransitionBuffer(ReplayBuffer):
    """SB3's ``ReplayBuffer`` with n-step returns, priorities, action masks and frames stored once.

    It holds single steps and sums them when sampled, so ``n_steps`` and ``gamma`` may change at any time.
    The model keeps both equal to its own.

    :param optimize_memory_usage: Has no effect: equal frames are always shared.
    :param handle_timeout_termination: Whether a truncated episode is bootstrapped from its last state.
    :param n_steps: The most rewards that a return sums.
    :param gamma: The discount.
    """

    observation_space: Any
    action_space: spaces.Discrete

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        # ReplayBuffer.__init__ would allocate the arrays that the stores replace.
        n_rows = max(buffer_size // n_envs, 1)
        BaseBuffer.__init__(self, n_rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        #: Whether batches carry the masks that are stored.
        self.use_masks = True
        self._allocate()

    def _allocate(self) -> None:
        shape = (self.buffer_size, self.n_envs)
        space = self.observation_space
        parts: dict[Any, Any] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self._stores = {key: make_store(*shape, part) for key, part in parts.items()}
        self._observation_bytes = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts.values())
        self.actions = np.zeros((*shape, 1), np.int64)
        self.rewards, self.dones, self.timeouts = (np.zeros(shape, np.float32) for _ in range(3))
        #: Whether a return runs on into the next row, which then holds the next step of the same episode.
        self.continues = np.zeros(shape, bool)
        #: The legal actions before and after each step, all False where unknown. None without masking.
        self.masks: np.ndarray | None = None
        self.next_masks: np.ndarray | None = None
        self.sampler: PrioritizedSampler | None = None
        self._open = False

    observations = _stored("observations")
    next_observations = _stored("next_observations")

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        row = self.pos
        joined: Any = self._open
        for key, store in self._stores.items():
            now, then = (obs, next_obs) if key is None else (obs[key], next_obs[key])
            joined = store.write(row, np.asarray(now), np.asarray(then)) & joined
        # A jump in the observation is a boundary even if nobody announced it.
        self.continues[row - 1] = joined
        self.continues[row] = False
        self.actions[row].flat = action
        self.rewards[row] = reward
        if True in np.asarray(done).ravel().tolist():
            self.dones[row] = done
            self._open = self.dones[row] == 0
            truncated = [bool(info.get("TimeLimit.truncated")) for info in infos]
            self.timeouts[row] = self.handle_timeout_termination and truncated
        else:
            self._open = True
            self.dones[row] = self.timeouts[row] = 0
        if self.masks is not None and self.next_masks is not None:
            self.masks[row] = self.next_masks[row] = False
        if self.sampler is not None:
            self.sampler.add(row * self.n_envs, (row + 1) * self.n_envs)
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def set_next_masks(self, next_masks: np.ndarray, masks: np.ndarray | None = None) -> None:
        """Record the legal actions at the ``next_obs`` of the last :meth:`add`, and those at its ``obs``."""
        n_actions = int(self.action_space.n)
        if self.masks is None or self.next_masks is None:
            self.masks, self.next_masks = np.zeros((2, self.buffer_size, self.n_envs, n_actions), bool)
        self.next_masks[self.pos - 1] = as_flags(next_masks, n_actions)
        if masks is not None:
            self.masks[self.pos - 1] = as_flags(masks, n_actions)

    def end_episodes(self) -> None:
        """Note that the envs were reset: no return runs from the newest row into the next."""
        self._open = False

    def cut_returns(self, envs: list[int]) -> None:
        """End these envs' n-step returns before the step of the last :meth:`add`."""
        for env in envs:
            self.continues[(self.pos - 2) % self.buffer_size, env] = False

    def reset(self) -> None:
        super().reset()
        alpha = self.sampler.alpha if self.sampler else None
        self._allocate()
        self.prioritize(alpha)

    def prioritize(self, alpha: float | None) -> None:
        """Make :meth:`prioritized_batch` draw with this exponent. None drops the priorities."""
        old = self.sampler
        if alpha is None:
            self.sampler = None
        elif old is None or old.alpha != alpha:
            priorities = self.priorities() if old else (np.ones(self.size() * self.n_envs, np.float32), 1.0)
            self.sampler = PrioritizedSampler(self.buffer_size * self.n_envs, alpha)
            self.sampler.restore(*priorities)

    def priorities(self) -> tuple[np.ndarray, float]:
        """The priority of each filled slot, and the highest so far. Needs :meth:`prioritize`."""
        assert self.sampler is not None
        self.sampler.flush()
        return self.sampler.priorities[: self.size() * self.n_envs], self.sampler.max_priority

    def _last_steps(
        self, slots: np.ndarray, env: VecNormalize | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | np.float32]:
        """For the return from each slot: its last slot, its sum, and gamma to its length."""
        if self.n_steps == 1:
            return slots, self._normalize_reward(self.rewards.take(slots), env), np.float32(self.gamma)
        offsets, powers = _ahead(self.n_envs, self.n_steps, self.gamma)
        ahead = slots + offsets
        taken = self.continues.take(ahead - self.n_envs, mode="wrap")
        taken[0] = True
        further = np.logical_and.accumulate(taken, out=taken)[1:].sum(axis=0)
        rewards = self._normalize_reward(self.rewards.take(ahead, mode="wrap"), env) * taken
        return (
            (slots + self.n_envs * further) % self.rewards.size,
            np.einsum("i,ij->j", powers[:-1], rewards),
            powers[1:].take(further),
        )

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> Any:
        """The observations in ``slots`` (``row * n_envs + env``), and the next ones in ``next_slots``."""
        if None in self._stores:
            return self._stores[None].read(slots, next_slots)
        sides = zip(*(store.read(slots, next_slots) for store in self._stores.values()), strict=True)
        return [dict(zip(self._stores, side, strict=True)) for side in sides]

    def _observations(self, slots: np.ndarray, next_slots: np.ndarray, env: VecNormalize | None) -> list[Any]:
        pair = self.read(slots, next_slots)
        return [*map(env.normalize_obs, pair)] if env is not None and env.norm_obs else pair

    def batch(self, slots: np.ndarray, env: VecNormalize | None, weights: np.ndarray | None = None) -> Sample:
        """The returns that start in these slots."""
        last, returns, powers = self._last_steps(slots, env)
        discounts = (self.dones.take(last) <= self.timeouts.take(last)) * powers
        masks = next_masks = None
        if self.use_masks and self.masks is not None and self.next_masks is not None:
            masks, _ = _read_masks(self.masks, slots)
            next_masks, unknown = _read_masks(self.next_masks, last)
            # Any guess at an unknown mask could bootstrap from an illegal action.
            usable = ~unknown | (discounts == 0)
            weights = usable.astype(np.float32) if weights is None else usable * weights
        actions, first = self.actions.take(slots), int(self.action_space.start)
        obs, next_obs = self._observations(slots, last, env)
        return (
            obs,
            actions - first if first else actions,
            returns,
            next_obs,
            discounts,
            weights,
            next_masks,
            masks,
        )

    def _n_filled(self) -> int:
        if self.size() == 0:
            raise ValueError("The replay buffer is empty. Collect steps with learn(), or add() logged ones.")
        return self.size() * self.n_envs

    def uniform_batches(
        self,
        count: int,
        batch_size: int,
        env: VecNormalize | None = None,
        rng: np.random.RandomState = GLOBAL,
    ) -> Iterator[Sample]:
        """``count`` batches. Do not add to the buffer before the last one."""
        at_once = max(1, GATHER_BYTES // (batch_size * self._observation_bytes))
        for done in range(0, count, at_once):
            n_batches = min(at_once, count - done)
            gathered = self.batch(rng.randint(0, self._n_filled(), n_batches * batch_size), env)
            if n_batches == 1:
                yield gathered
            else:
                yield from zip(*(_split(part, n_batches) for part in gathered), strict=False)

    def prioritized_batch(
        self,
        batch_size: int,
        beta: float,
        env: VecNormalize | None = None,
        rng: np.random.RandomState = GLOBAL,
    ) -> tuple[Sample, np.ndarray]:
        """A weighted batch, and its slots for ``sampler.update``. Needs :meth:`prioritize`."""
        assert self.sampler is not None
        slots, weights = self.sampler.sample(batch_size, beta, self._n_filled(), rng)
        return self.batch(slots, env, weights), slots

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A uniform sample in SB3's form, which has no place for weights or masks."""
        self._n_filled()
        return BaseBuffer.sample(self, batch_size, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        slots = batch_inds * self.n_envs + np.random.randint(0, self.n_envs, len(batch_inds))
        last, returns, powers = self._last_steps(slots, env)
        terminated = self.dones.take(last) * (1 - self.timeouts.take(last))
        columns = (self.actions.take(slots), terminated, returns, np.full_like(returns, powers))
        to_device = partial(th.as_tensor, device=self.device)
        actions, dones, rewards, discounts = (to_device(column[:, None]) for column in columns)
        obs, next_obs = (for_each(to_device, part) for part in self._observations(slots, last, env))
        samples: Any = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return samples(obs, actions, next_obs, dones, rewards, discounts if self.n_steps > 1 else None)

    def __getstate__(self) -> dict[str, Any]:
        """The filled rows as plain data, which names no class of this package."""
        state, n_rows = vars(self).copy(), self.size()
        state.update({name: state[name][:n_rows] for name in _COLUMNS if state[name] is not None})
        state["_stores"] = {key: store.dump(n_rows) for key, store in self._stores.items()}
        state["sampler"] = (self.sampler.alpha, *self.priorities()) if self.sampler else None
        return state | {"format_version": FORMAT_VERSION, "device": str(self.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version(state.pop("format_version"), FORMAT_VERSION, "This replay buffer")
        if "masks" not in state:  # version 1 knew a state's mask only as the last step's next one
            known = state["next_masks"]
            state["masks"] = None if known is None else np.roll(known & state["continues"][..., None], 1, 0)
        vars(self).update(state, device=th.device(state["device"]))
        self._allocate()
        self._open = state["_open"]
        for name in _COLUMNS:
            if state[name] is not None:
                column = np.zeros((self.buffer_size, *state[name].shape[1:]), state[name].dtype)
                column[: self.size()] = state[name]
                setattr(self, name, column)
        for key, store in self._stores.items():
            store.restore(state["_stores"][key])
        if state["sampler"] is not None:
            self.sampler = PrioritizedSampler(self.buffer_size * self.n_envs, state["sampler"][0])
            self.sampler.restore(*state["sampler"][1:])
