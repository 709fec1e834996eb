"""A record of SB3's Vec wrappers between an env and a model, so that the model need not lose them."""

import pickle
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_double_dueling.common.trees import leaves
from sb3_double_dueling.common.wrappers import layers

#: Vec wrappers that change nothing which a model sees.
NEUTRAL = (vec_env.VecCheckNan, vec_env.VecMonitor, vec_env.VecVideoRecorder)
_RECORDED = (vec_env.VecExtractDictObs, vec_env.VecTransposeImage, VecFrameStack, VecNormalize)


@dataclass
class Preprocessing:
    """What is done to an observation, in this order. Parts are named as ``by_key`` names them."""

    #: The part of a Dict that is kept.
    extracted: str | None = None
    #: The images whose channels move to the front.
    transposed: list[str] = field(default_factory=list)
    n_stack: int = 1
    #: The axis along which each part is stacked, once it is transposed.
    stack_axes: dict[str, int] = field(default_factory=dict)
    #: A pickled VecNormalize, as its ``save`` writes it.
    statistics: bytes | None = None

    @classmethod
    def of(cls, env: VecEnv | None) -> "Preprocessing":
        """What the wrappers of ``env`` do now."""
        found = cls()
        for layer in reversed(layers(env) if env else []):
            if isinstance(layer, vec_env.VecExtractDictObs):
                found.extracted = layer.key
            elif isinstance(layer, VecFrameStack):
                stack = layer.stacked_obs
                parts: dict[str, Any] = vars(stack).get("sub_stacked_observations", {"": stack})
                found.n_stack *= stack.n_stack
                found.stack_axes = {key: 0 if part.channels_first else -1 for key, part in parts.items()}
            elif isinstance(layer, vec_env.VecTransposeImage) and not layer.skip:
                is_dict = isinstance(layer.observation_space, spaces.Dict)
                found.transposed = list(layer.image_space_keys) if is_dict else [""]
                for key in found.stack_axes.keys() & found.transposed:
                    found.stack_axes[key] += 1
            elif isinstance(layer, VecNormalize):
                found.statistics = cloudpickle.dumps(layer)
        return found

    @classmethod
    def of_model(cls, model: Any) -> "Preprocessing":
        """What a model or an agent was trained under, as far as its env or its file tells."""
        return getattr(model, "preprocessing", None) or cls.of(model.env)

    def completed_by(self, other: "Preprocessing") -> "Preprocessing":
        """These steps, and those of ``other`` that are not among them."""
        return Preprocessing(**other._steps() | self._steps())

    def after(self, env: VecEnv) -> "Preprocessing":
        """The steps that are left to do with what ``env`` gives."""
        done = Preprocessing.of(env)._steps()
        return Preprocessing(**{name: step for name, step in self._steps().items() if name not in done})

    def _steps(self) -> dict[str, Any]:
        return {name: step for name, step in vars(self).items() if step not in (None, 1, [], {})}

    def normalizer(self) -> VecNormalize | None:
        """A new copy of the ``VecNormalize``. It wraps no env, so it cannot be copied or pickled again."""
        return None if self.statistics is None else pickle.loads(self.statistics)

    def scaling_rewards(self, on: bool | None) -> "Preprocessing":
        """These steps with ``norm_reward`` set, unless ``on`` is None: it is often off for evaluation."""
        if on is None or (normalizer := self.normalizer()) is None:
            return self
        vars(normalizer).update(norm_reward=on, class_attributes={}, returns=None)
        return replace(self, statistics=cloudpickle.dumps(normalizer))

    def wrap(self, env: VecEnv, space: spaces.Space) -> VecEnv:
        """``env`` under the steps that it lacks, but for SB3's own transposition. Its own statistics stay.

        :param space: The model's observation space.
        """
        if self.extracted is not None and isinstance(env.observation_space, spaces.Dict):
            env = vec_env.VecExtractDictObs(env, self.extracted)
        is_smaller = self.n_stack > 1 and spaces.flatdim(env.observation_space) < spaces.flatdim(space)
        if is_smaller and Preprocessing.of(env).n_stack == 1:
            own = Preprocessing.of(env).transposed
            moved = set(self.transposed) - set(own)
            order = {
                key: "first" if axis == (key in moved) else "last" for key, axis in self.stack_axes.items()
            }
            env = VecFrameStack(env, self.n_stack, order.get("", order or None))
        normalizer, present = self.normalizer(), vec_env.unwrap_vec_normalize(env)
        if normalizer is not None and present is None:
            normalizer.set_venv(env)
            normalizer.metadata = env.metadata
            return normalizer
        if normalizer is not None and present is not None and not has_statistics(present):
            vars(present).update({name: value for name, value in vars(normalizer).items() if "_rms" in name})
        return env


def unprocessed(env: VecEnv) -> VecEnv:
    """``env`` without the outer wrappers that a ``Preprocessing`` stands for, down to any custom one."""
    return next(layer for layer in layers(env) if type(layer) not in NEUTRAL + _RECORDED)


def has_statistics(normalizer: VecNormalize) -> bool:
    """Whether it has seen any step. A ``RunningMeanStd`` starts with a count just above zero."""
    return any(part.count >= 1 for part in leaves(normalizer.ret_rms, vars(normalizer).get("obs_rms")))
