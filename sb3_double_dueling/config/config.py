"""What to train on and how: an env and one entry of a hyperparameter file in rl_zoo3's format."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_double_dueling.common.rules import SWITCH, count
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import hyperparams as entries
from sb3_double_dueling.config import recipe
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import as_list, constructors, keyword_arguments, merged
from sb3_double_dueling.config.names import import_object, parameters
from sb3_double_dueling.config.parsing import evaluate
from sb3_double_dueling.config.sources import find_entry
from sb3_double_dueling.config.traits import Traits
from sb3_double_dueling.envs.adapting import Adapter, adapted
from sb3_double_dueling.envs.making import find_spec, import_env_module, make_env
from sb3_double_dueling.presets import ALGOS
from sb3_double_dueling.presets.recipe import VECTORS
from sb3_double_dueling.training.masks import MaskReader

#: The name of a config's record, in a run's folder and among a model's attachments.
CONFIG = "config.json"


@dataclass(frozen=True)
class Config:
    """An env and its hyperparameters, checked when made. Get one from :func:`load_config`.

    :param env: An env id, or a function that returns a new ``gym.Env``.
    :param algo: ``"dddqn"`` or ``"ddqrdqn"``.
    :param hyperparams: One entry in rl_zoo3's format, with ``env_kwargs`` and ``env_wrapper`` if any. With
        ``recipe: true``, the general recipe fills in the rest once the env has been seen: :meth:`resolved`.
    :param imports: Modules to import before the env is made.
    :param source: Where the hyperparameters came from, for people to read.
    """

    env: str | Callable[..., gym.Env]
    algo: str = "dddqn"
    hyperparams: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    source: str = field(default="", compare=False)
    # Travels with the config, because a worker process has its own registry.
    _spec: EnvSpec | None = field(init=False, compare=False, repr=False)
    # Of the env that the last model was made for, so that describing the run need not make another.
    _traits: Traits | None = field(default=None, init=False, compare=False, repr=False)
    _adapter: Adapter | None = field(default=None, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spec", _find_spec(self.env, self.imports))
        check_names([self.algo], ALGOS, "algorithm")
        entries.model_arguments(self.algo, self.hyperparams)
        SWITCH.check("recipe", self._uses_recipe)
        for key, value in self.hyperparams.items():
            if key in entries.COUNT_KEYS and value is not None:
                count(1).check(key, value)
            elif key in entries.CLASS_KEYS:
                constructors(key, value)
            elif key in entries.RECEIVERS:
                check_names(self._kwargs(key), parameters(entries.RECEIVERS[key]), f"key in {key}")

    @property
    def n_timesteps(self) -> int:
        return int(self.hyperparams.get("n_timesteps") or VECTORS["n_timesteps"])

    @property
    def _uses_recipe(self) -> bool:
        return self.hyperparams.get("recipe", False)

    @property
    def origin(self) -> str:
        """Where the settings came from and, once a model is made, what was chosen for its env."""
        chosen = recipe.summary(self.resolved().hyperparams, self._traits) if self._traits else ""
        changes = str(self._adapter or "")
        return self.source + chosen + (changes and f"\n  Adapted the spaces: {changes}")

    def resolved(self) -> "Config":
        """This config with the recipe's choices written out. That makes the env, if no model was made yet."""
        if not self._uses_recipe:
            return self
        if (traits := self._traits) is None:
            with closing(self.make_env(0)) as env:
                traits = self._look_at(env, 0)
        return replace(self, hyperparams=recipe.completed(self.hyperparams, self.algo, traits))

    def _look_at(self, env: VecEnv, seed: int | None) -> Traits:
        object.__setattr__(self, "_traits", traits := Traits.of(env, seed))
        return traits

    @property
    def model_class(self) -> Any:
        return import_object(ALGOS[self.algo])

    def updated(self, overrides: Mapping[str, Any]) -> "Config":
        """A copy with some entries replaced. ``env_kwargs.noise`` or the like replaces one inner key."""
        entry = merged(self.hyperparams, overrides)
        env = self.env if callable(self.env) else self._spec
        return replace(self, hyperparams=entries.read_text(entry, self.algo, env))

    def to_record(self) -> dict[str, Any]:
        """Plain data for JSON. Functions are only named, so they do not survive :meth:`from_dict`."""
        resolved = self.resolved()  # the run must keep its settings when the recipe changes
        data = describe({key: getattr(resolved, key) for key in ("env", "algo", "hyperparams", "imports")})
        kwargs = self._kwargs("env_kwargs")
        with suppress(ValueError):  # JSON would change tuples and numeric keys, which text keeps
            if describe(kwargs) != kwargs == evaluate(repr(kwargs)):
                data["hyperparams"]["env_kwargs"] = repr(kwargs)
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Config":
        return cls(data["env"], data["algo"], dict(data["hyperparams"]), tuple(data["imports"]))

    def make_env(
        self, seed: int | None, n_envs: int | None = None, render_mode: str | None = None, **options: Any
    ) -> VecEnv:
        """The env, wrapped in this order: monitor, wrappers, adapted spaces, and :meth:`wrap_vec_env`'s.

        :param seed: Env ``i`` is seeded with ``seed + i``.
        :param n_envs: How many copies. By default the entry's ``n_envs``, or the recipe's, or one.
        :param render_mode: Passed to the env if given.
        :param options: Arguments of SB3's ``make_vec_env``.
        """
        for module in self.imports:
            import_env_module(module)
        kwargs = self._kwargs("env_kwargs") | ({"render_mode": render_mode} if render_mode else {})
        options |= {"wrapper_class": self._wrap_one, "monitor_kwargs": self._kwargs("monitor_kwargs")}
        default = recipe.wanted_envs(self.hyperparams, self._spec) if self._uses_recipe else 1
        n_envs = int(n_envs or self.hyperparams.get("n_envs") or default)
        return self.wrap_vec_env(make_vec_env(partial(self._make_one, kwargs), n_envs, seed, **options))

    def wrap_vec_env(self, env: VecEnv) -> VecEnv:
        """``env`` under the entry's vector wrappers, frame stack and VecNormalize, in this order."""
        env = self._wrap("vec_env_wrapper", env)
        if frames := self.hyperparams.get("frame_stack"):
            env = construct(VecFrameStack, env, int(frames))
        # rl_zoo3 stacks last, which fails off-policy: the buffer stores what enters VecNormalize.
        if self.hyperparams.get("normalize") not in (None, False):
            kwargs = {"gamma": self.hyperparams.get("gamma", 0.99)} | self._kwargs("normalize")
            env = VecNormalize(env, **kwargs)
        return env

    def make_model(self, env: VecEnv, seed: int | None, cls: type | None = None, /, **extra: Any) -> Any:
        """A new model. Without a ``policy`` entry, the observation space decides which policy it has.

        :param cls: A subclass of the algorithm's class to build.
        :param extra: Constructor arguments that go over the entry's.
        """
        policy = f"{policy_kind(env.observation_space)}Policy"
        settings = self.hyperparams
        object.__setattr__(self, "_adapter", Adapter.of(env.action_space))
        if self._uses_recipe:  # it gives way to these too, and completes their policy_kwargs
            known = {key: extra.pop(key) for key in extra.keys() & parameters(self.model_class)}
            settings = recipe.completed(settings | known, self.algo, self._look_at(env, seed))
        arguments = {"policy": policy} | entries.model_arguments(self.algo, settings)
        model = construct(cls or self.model_class, env=env, seed=seed, **arguments | extra)
        model.n_timesteps = self.n_timesteps
        if model.action_masking and not (masks := MaskReader(env)).has_method:
            env.reset()  # to refuse an env without masks now, before anything is written
            masks.note_reset()
            masks.read()
            env.seed(seed)
        return model

    def make_callbacks(self) -> list[BaseCallback]:
        """New instances of the entry's ``callback`` classes."""
        found = constructors("callback", self.hyperparams.get("callback"))
        return [construct(cls, **kwargs) for cls, kwargs in found]

    def _kwargs(self, key: str) -> dict[str, Any]:
        return keyword_arguments(key, self.hyperparams.get(key))

    def _make_one(self, kwargs: dict[str, Any]) -> gym.Env:
        if not callable(self.env):
            return construct(make_env, self._spec, **kwargs)
        if not isinstance(env := construct(self.env, **kwargs), gym.Env):
            raise ValueError(f"The env factory must return one gymnasium.Env, not a {type(env).__name__}.")
        return env

    def _wrap_one(self, env: gym.Env) -> gym.Env:
        return adapted(self._wrap("env_wrapper", env))

    def _wrap(self, key: str, env: Any) -> Any:
        for wrapper, kwargs in constructors(key, self.hyperparams.get(key)):
            env = construct(wrapper, env, **kwargs)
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
        the algorithm's preset for this env if there is one, and otherwise the general recipe.
    :param algo: ``"dddqn"`` or ``"ddqrdqn"``. By default the source's top-level ``algo``; failing that,
        ``"ddqrdqn"`` for a file named after QR-DQN or an entry with ``n_quantiles``, and else ``"dddqn"``.
    :param overrides: Entries that go over the source's, as in :meth:`Config.updated`.
    :param env_kwargs: Arguments of the env, added to the source's.
    :param wrappers: Env wrappers, applied after the source's.
    :param imports: Modules to import first, such as one that registers the env.
    """
    check_names(as_list(algo), ALGOS, "algorithm")
    imports = tuple(as_list(imports))
    entry, source_algo, origin = find_entry(source, _find_spec(env_id, imports), algo)
    entry = merged(merged({}, entry), overrides or {})
    entry = merged(entry, {f"env_kwargs.{key}": value for key, value in (env_kwargs or {}).items()})
    if wrappers := as_list(wrappers):
        entry["env_wrapper"] = as_list(entry.get("env_wrapper")) + wrappers
    quantiles = "n_quantiles" in keyword_arguments("policy_kwargs", entry.get("policy_kwargs"))
    algo = algo or source_algo or ("ddqrdqn" if quantiles else "dddqn")
    return Config(env_id, algo, {}, imports, origin).updated(entry)


def policy_kind(space: gym.Space) -> str:
    """How the name of SB3's policy for these observations begins."""
    return "MultiInput" if isinstance(space, gym.spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"


def construct(cls: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Libraries refuse an argument in many ways. The cause stays attached, since it may be a user's bug."""
    try:
        return cls(*args, **kwargs)
    except (TypeError, AssertionError, AttributeError, KeyError, RuntimeError, gym.error.Error) as error:
        name = args[0].id if cls is make_env else describe(cls)
        raise ValueError(f"Cannot make {name}: {type(error).__name__}: {error}") from error


def _find_spec(env: str | Callable, imports: Iterable[str]) -> EnvSpec | None:
    for module in imports:
        import_env_module(module)
    if not isinstance(env, str) and not callable(env):
        raise ValueError("Every run needs a new env: give an env id, or a function like `lambda: MyEnv()`.")
    return find_spec(env) if isinstance(env, str) else None
