"""What to train on and how: an env and one entry of a hyperparameter file in rl_zoo3's format."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_double_dueling.common.suggestions import check_names, did_you_mean
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import (
    ALGOS,
    as_list,
    constructors,
    count,
    keyword_arguments,
    model_arguments,
)
from sb3_double_dueling.config.names import find_env_spec, import_module, import_object, parameters
from sb3_double_dueling.config.parsing import evaluate, unquoted
from sb3_double_dueling.config.sources import find_entry
from sb3_double_dueling.masks import check_has_masks

DEFAULT_TIMESTEPS = 100_000
# How constructors, other than by a ValueError, refuse an argument.
_REFUSALS = (TypeError, AssertionError, AttributeError, KeyError, RuntimeError, gym.error.Error)


@dataclass(frozen=True)
class Config:
    """An env and its hyperparameters, checked when made. Get one from :func:`load_config`.

    :param env: An env id, or a function that returns a new ``gym.Env``.
    :param algo: ``"dddqn"`` or ``"ddqrdqn"``.
    :param hyperparams: One entry in rl_zoo3's format, with ``env_kwargs`` and ``env_wrapper`` if any.
    :param imports: Modules to import before the env is made.
    :param origin: Where the hyperparameters came from, for people to read.
    """

    env: str | Callable[..., gym.Env]
    algo: str = "dddqn"
    hyperparams: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    origin: str = field(default="", compare=False)
    # Travels with the config, because a worker process has its own registry.
    _spec: EnvSpec | None = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spec", _find_spec(self.env, self.imports))
        check_names([self.algo], ALGOS, "algorithm")
        model_arguments(self.algo, self.hyperparams)
        for key in ("n_timesteps", "n_envs", "frame_stack"):
            if self.hyperparams.get(key) is not None:
                count(key, self.hyperparams[key])
        for key in ("env_wrapper", "vec_env_wrapper", "callback"):
            constructors(key, self.hyperparams.get(key))
        self._kwargs("env_kwargs")
        check_names(self._kwargs("monitor_kwargs"), parameters(Monitor), "key in monitor_kwargs")
        self._normalize_kwargs()

    @property
    def n_timesteps(self) -> int:
        return int(self.hyperparams.get("n_timesteps") or DEFAULT_TIMESTEPS)

    @property
    def model_class(self) -> Any:
        return import_object(ALGOS[self.algo])

    def updated(self, overrides: Mapping[str, Any]) -> "Config":
        """A copy with some entries replaced. ``env_kwargs.noise`` or the like replaces one inner key."""
        return replace(self, hyperparams=_updated(self.hyperparams, overrides))

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. Functions are only described, so they do not survive :meth:`from_dict`."""
        return describe({key: getattr(self, key) for key in ("env", "algo", "hyperparams", "imports")})

    def to_record(self) -> dict[str, Any]:
        """:meth:`to_dict`, with env arguments as text if JSON would change their tuples or numeric keys."""
        data, kwargs = self.to_dict(), self._kwargs("env_kwargs")
        with suppress(ValueError):  # only literals can be read back
            if describe(kwargs) != kwargs == evaluate(repr(kwargs)):
                data["hyperparams"]["env_kwargs"] = repr(kwargs)
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Config":
        return cls(data["env"], data["algo"], dict(data["hyperparams"]), tuple(data["imports"]))

    def make_env(self, seed: int | None, n_envs: int | None = None, render_mode: str | None = None) -> VecEnv:
        """The env, wrapped in this order: monitor, wrappers, vector wrappers, frame stack, normalisation.

        :param seed: Env ``i`` is seeded with ``seed + i``.
        :param n_envs: How many copies. By default the entry's ``n_envs``, or one.
        :param render_mode: Passed to the env if given.
        """
        for module in self.imports:
            import_module(module)
        kwargs = self._kwargs("env_kwargs") | ({"render_mode": render_mode} if render_mode else {})
        env: VecEnv = make_vec_env(
            partial(self._make_one, kwargs),
            n_envs=int(n_envs or self.hyperparams.get("n_envs") or 1),
            seed=seed,
            wrapper_class=partial(self._wrap, "env_wrapper"),
            monitor_kwargs=self._kwargs("monitor_kwargs"),
        )
        env = self._wrap("vec_env_wrapper", env)
        if frames := self.hyperparams.get("frame_stack"):
            env = _construct(VecFrameStack, env, int(frames))
        # rl_zoo3 stacks last, which fails off-policy: the buffer stores what enters VecNormalize.
        if (normalize := self._normalize_kwargs()) is not None:
            env = VecNormalize(env, **normalize)
        return env

    def make_model(self, env: VecEnv, seed: int | None, **extra: Any) -> Any:
        """A new model. Without a ``policy`` entry, the observation space decides which policy it has.

        :param extra: Constructor arguments that go over the entry's.
        """
        arguments = {"policy": _policy_for(env.observation_space)}
        arguments |= model_arguments(self.algo, self.hyperparams) | extra
        try:
            model = self.model_class(env=env, seed=seed, **arguments)
        except _REFUSALS as error:
            raise ValueError(f"Cannot build the model from these hyperparameters: {error}") from error
        if model.action_masking:
            check_has_masks(env)
        return model

    def make_callbacks(self) -> list[BaseCallback]:
        """New instances of the entry's ``callback`` classes."""
        entries = constructors("callback", self.hyperparams.get("callback"))
        return [_construct(cls, **kwargs) for cls, kwargs in entries]

    def _kwargs(self, key: str) -> dict[str, Any]:
        return keyword_arguments(key, self.hyperparams.get(key))

    def _normalize_kwargs(self) -> dict[str, Any] | None:
        normalize = self.hyperparams.get("normalize")
        if normalize is None or normalize is False:
            return None
        kwargs = {} if normalize is True else self._kwargs("normalize")
        check_names(kwargs, parameters(VecNormalize), "key in normalize")
        return {"gamma": self.hyperparams.get("gamma", 0.99)} | kwargs

    def _make_one(self, kwargs: dict[str, Any]) -> gym.Env:
        make = self.env if callable(self.env) else partial(gym.make, self._spec or self.env)
        try:
            env = make(**kwargs)
        except _REFUSALS as error:
            unexpected = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unexpected and self._spec:
                known = _env_parameters(self._spec)
                hint = did_you_mean(unexpected[1], known) or f" It takes: {', '.join(known) or 'none'}."
                raise ValueError(f"{self.env} has no argument {unexpected[1]!r}.{hint}") from error
            raise ValueError(f"Cannot make {describe(self.env)}: {type(error).__name__}: {error}") from error
        if not isinstance(env, gym.Env):
            raise ValueError(f"The env factory must return one gymnasium.Env, not a {type(env).__name__}.")
        return env

    def _wrap(self, key: str, env: Any) -> Any:
        for wrapper, kwargs in constructors(key, self.hyperparams.get(key)):
            env = _construct(wrapper, env, **kwargs)
        return env


def load_config(
    env_id: str | Callable[..., gym.Env],
    source: str | os.PathLike | Mapping[str, Any] | None = None,
    algo: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] = (),
    imports: Iterable[str] = (),
) -> Config:
    """Find and check the hyperparameters for an env. Bad input raises a ValueError.

    :param env_id: An env id, or a function that returns a new ``gym.Env``.
    :param source: A preset's name, a YAML file, or a dict; by env id or as a single entry. By default,
        the algorithm's preset for this env if there is one, and otherwise SB3's defaults.
    :param algo: ``"dddqn"`` or ``"ddqrdqn"``. By default the source's top-level ``algo``; failing that,
        ``"ddqrdqn"`` if the entry sets ``n_quantiles``, and otherwise ``"dddqn"``.
    :param overrides: Entries that go over the source's, as in :meth:`Config.updated`.
    :param env_kwargs: Arguments of the env, added to the source's.
    :param wrappers: Env wrappers, applied after the source's.
    :param imports: Modules to import first, such as one that registers the env.
    """
    if algo is not None:
        check_names([algo], ALGOS, "algorithm")
    imports = tuple(as_list(imports))
    entry, source_algo, origin = find_entry(source, _find_spec(env_id, imports), algo or "dddqn")
    entry = _updated({key: unquoted(value) for key, value in entry.items()}, overrides or {})
    entry = _updated(entry, {f"env_kwargs.{key}": value for key, value in (env_kwargs or {}).items()})
    if wrappers := as_list(wrappers):
        entry["env_wrapper"] = as_list(entry.get("env_wrapper")) + wrappers
    quantiles = "n_quantiles" in keyword_arguments("policy_kwargs", entry.get("policy_kwargs"))
    return Config(
        env_id, algo or source_algo or ("ddqrdqn" if quantiles else "dddqn"), entry, imports, origin
    )


def _construct(cls: Callable, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return cls(*args, **kwargs)
    except _REFUSALS as error:
        raise ValueError(f"Cannot apply {describe(cls)}: {error}") from error


def _env_parameters(spec: EnvSpec) -> list[str]:
    make: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return list(parameters(make) if isinstance(make, type) else inspect.signature(make).parameters)


def _find_spec(env: Any, imports: Iterable[str]) -> EnvSpec | None:
    for module in imports:
        import_module(module)
    if not isinstance(env, str) and not callable(env):
        raise ValueError(
            "Every run needs a new env: give an env id, or a function such as `lambda: MyEnv()`."
        )
    return find_env_spec(env) if isinstance(env, str) else None


def _updated(entry: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    entry = dict(entry)
    for name, value in overrides.items():
        outer, dot, inner = name.partition(".")
        entry[outer] = _updated(keyword_arguments(outer, entry.get(outer)), {inner: value}) if dot else value
    return entry


def _policy_for(space: gym.Space) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) else "MlpPolicy"
