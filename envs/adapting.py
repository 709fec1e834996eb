"""Turns the spaces that a DQN cannot take into a Dict of arrays and one Discrete action."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

#: The most combinations that a MultiDiscrete or MultiBinary action may have. Each gets a Q-value.
MAX_ACTIONS = 4096
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
#: The keys and indices that lead to a part of an observation.
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Adapter:
    """What is done between an env and a model. The empty one does nothing."""

    #: Where each part that the model sees lies in the env's observation. A lone part is named "".
    parts: dict[str, Path] = field(default_factory=dict)
    #: The shape of each MultiDiscrete part of several axes, which SB3 takes only flat.
    flattened: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dropped: tuple[str, ...] = field(default=(), compare=False)
    #: The env's action space, if its combinations are numbered.
    actions: spaces.MultiDiscrete | spaces.MultiBinary | None = None

    @staticmethod
    def of(action_space: gym.Space) -> "Adapter":
        """That of the env, the VecEnv, the model or the agent which has this action space."""
        return action_space.adapter if isinstance(action_space, AdaptedActions) else _EMPTY

    def observation(self, obs: Any) -> Any:
        """One observation or a batch as the model takes it. One that is adapted already stays as it is."""
        if isinstance(obs, tuple) and isinstance(obs[-1], dict) and not self._ends_in_dict(obs):
            raise ValueError("This is the (obs, info) pair of Gymnasium's reset(). Pass the obs alone.")
        if not self.parts:
            return obs
        if isinstance(obs, Mapping) and obs.keys() >= self.parts.keys():
            found = {name: np.asarray(obs[name]) for name in self.parts}
        else:
            try:
                found = {name: np.asarray(reduce(getitem, path, obs)) for name, path in self.parts.items()}
            except (LookupError, TypeError):
                wanted = ", ".join(map(_shown, self.parts.values()))
                raise ValueError(f"An observation must have {wanted}, unlike {repr(obs)[:200]}.") from None
        for name, shape in self.flattened.items():
            if (part := found[name]).shape[-len(shape) :] == shape:
                found[name] = part.reshape(*part.shape[: -len(shape)], -1)
        return found.get("", found)

    def _ends_in_dict(self, obs: tuple) -> bool:
        """Whether the space is a Tuple whose last part is a Dict with these keys."""
        return any(path[:2] == (len(obs) - 1, key) for path in self.parts.values() for key in obs[-1])

    @cached_property
    def _sizes(self) -> list[int]:
        if isinstance(self.actions, spaces.MultiBinary):
            return [2] * math.prod(self.actions.shape)
        return [] if self.actions is None else self.actions.nvec.ravel().tolist()

    @cached_property
    def _choices(self) -> np.ndarray:
        return np.indices(self._sizes).reshape(len(self._sizes), -1).T

    @cached_property
    def table(self) -> np.ndarray:
        """The env's action for each of the model's. The last dimension changes fastest."""
        assert self.actions is not None
        table = self._choices.reshape(-1, *self.actions.shape) + getattr(self.actions, "start", 0)
        return table.astype(self.actions.dtype)

    @cached_property
    def columns(self) -> np.ndarray:
        """For each of the model's actions, the entries of a per-dimension mask that must all allow it."""
        return self._choices + np.cumsum([0, *self._sizes[:-1]])

    def env_actions(self, numbers: Any) -> Any:
        """The env's actions for the model's."""
        return numbers if self.actions is None else self.table.take(numbers, axis=0)

    def numbers(self, actions: np.ndarray) -> np.ndarray:
        """The model's actions for a batch of the env's."""
        if self.actions is None:
            return actions
        return np.ravel_multi_index(tuple((actions - self.table[0]).reshape(len(actions), -1).T), self._sizes)

    def masks(self, masks: Any) -> Any:
        """A flag for each of the model's actions, given those of each dimension end to end.

        Masks that came from :meth:`marked` stay as they are.
        """
        if self.actions is None or masks is None:
            return masks
        masks = np.concatenate(masks, axis=-1) if isinstance(masks, tuple) else np.asarray(masks)
        if masks.shape[-1:] == (sum(self._sizes),) and masks.ndim < 3:
            return masks[..., self.columns].prod(
                axis=-1
            )  # not `all`, which would hide a value that is no flag
        if masks.shape[-1:] != (len(self.table),):
            raise ValueError(
                f"An action mask of shape {masks.shape} does not fit {self.actions}. Give the flags of each "
                f"dimension end to end, {sum(self._sizes)} in all, or one for each combination."
            )
        return masks

    def marked(self, masks: np.ndarray) -> np.ndarray:
        """The model's masks, with one more axis if they are as long as the env's, as for two switches."""
        is_ambiguous = self.actions is not None and sum(self._sizes) == len(self.table)
        return masks[..., None, :] if is_ambiguous else masks

    def __str__(self) -> str:
        changes = [f"the observation's parts are {', '.join(self.parts)}"] if any(self.parts) else []
        changes += ["the observation is flattened"] if "" in self.parts else []
        changes += [f"dropped {part}" for part in self.dropped]
        changes += [] if self.actions is None else [f"{self.actions} is {len(self.table):,} actions"]
        return "; ".join(changes)


_EMPTY = Adapter()


class AdaptedActions(spaces.Discrete):
    """Carries the adapter: only the action space passes unchanged through Vec wrappers, workers and files."""

    def __init__(self, n: int, start: int, adapter: Adapter) -> None:
        super().__init__(n, start=start)
        self.adapter = adapter

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and self.adapter.actions == Adapter.of(other).actions

    def __repr__(self) -> str:
        return super().__repr__() + ("" if self.adapter.actions is None else f" for {self.adapter.actions}")


class AdaptSpaces(gym.Wrapper):
    """An env as its adapter shows it. It takes the env's own actions too, which ``predict`` gives."""

    def __init__(self, env: gym.Env, observation_space: gym.Space, action_space: AdaptedActions) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = observation_space, action_space
        self.adapter = action_space.adapter

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return self.adapter.observation(obs), self._info(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        action = action if np.ndim(action) else self.adapter.env_actions(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.adapter.observation(obs), reward, terminated, truncated, self._info(info)

    def _info(self, info: dict[str, Any]) -> dict[str, Any]:
        mask = info.get("action_mask")
        return info if mask is None else info | {"action_mask": self.adapter.masks(mask)}


class AdaptSpacesAndMasks(AdaptSpaces):
    """For an env that has ``action_masks()``."""

    def action_masks(self) -> np.ndarray:
        return self.adapter.marked(self.adapter.masks(self.env.get_wrapper_attr("action_masks")()))


def adapted(env: gym.Env) -> gym.Env:
    """Wrap an env so that a DQN can take its spaces, such as Tuple observations or MultiDiscrete actions.

    The env is returned unchanged if its spaces already fit, or cannot be converted.
    """
    if (found := adapted_spaces(env.observation_space, env.action_space)) is None:
        return env
    return (AdaptSpacesAndMasks if env.has_wrapper_attr("action_masks") else AdaptSpaces)(env, *found)


def adapted_spaces(observations: gym.Space, actions: gym.Space) -> tuple[gym.Space, AdaptedActions] | None:
    """The spaces that :func:`adapted` gives, if it changes them."""
    parts: dict[str, Path] = {}
    kept: dict[str, gym.Space] = {}
    flattened, dropped = {}, []
    for path, space in _leaves(observations):
        if not isinstance(space, _ARRAYS):
            dropped.append(f"{_shown(path)} ({type(space).__name__})")
            continue
        name = re.sub(r"\W", "_", "_".join(map(str, path)))
        while name in parts:
            name += "_"
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1:
            flattened[name] = space.shape
            space = spaces.MultiDiscrete(space.nvec.ravel(), start=space.start.ravel())
        parts[name], kept[name] = path, space
    is_nested = isinstance(observations, spaces.Tuple) or any(len(path) > 1 for path in parts.values())
    if parts and (is_nested or dropped or flattened):
        observations = kept[""] if "" in kept else spaces.Dict(kept)
    else:
        parts, dropped = {}, []
    if isinstance(actions, spaces.MultiDiscrete | spaces.MultiBinary):
        adapter = Adapter(parts, flattened, tuple(dropped), actions)
        return observations, AdaptedActions(_count(actions), 0, adapter)
    if parts and isinstance(actions, spaces.Discrete):
        adapter = Adapter(parts, flattened, tuple(dropped))
        return observations, AdaptedActions(int(actions.n), int(actions.start), adapter)
    return None


def _count(actions: spaces.MultiDiscrete | spaces.MultiBinary) -> int:
    with np.errstate(over="ignore"):
        is_binary = isinstance(actions, spaces.MultiBinary)
        count = np.exp2(math.prod(actions.shape)) if is_binary else vars(actions)["nvec"].prod(dtype=float)
    if count > MAX_ACTIONS:
        raise ValueError(
            f"{actions} has {count:.6g} combinations. A DQN learns a value for each, and takes at most "
            f"{MAX_ACTIONS:,}. Let the env ask for one dimension a step, or use PPO."
        )
    return int(count)


def _leaves(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, gym.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _shown(path: Path) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)
