"""From what the user wrote for arms and sweeps to models that can be built."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import islice, product
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
import sb3_contrib
import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling import td
from sb3_double_dueling.common.rules import count
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.config import construct, policy_kind
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import RUN_KEYS, argument, constructors, keyword_arguments, merged
from sb3_double_dueling.config.names import import_object, parameters
from sb3_double_dueling.config.parsing import as_meant, kinds_of
from sb3_double_dueling.experiments.contents import Contents
from sb3_double_dueling.experiments.design import VARIANTS
from sb3_double_dueling.presets import ALGOS

#: The most arms, and the most values of a swept key: every two of them make a question.
MAX_LEVELS = 100
#: The stock algorithms that take Discrete actions.
STOCK = {name: getattr(stable_baselines3, name) for name in ("A2C", "DQN", "PPO")} | {
    name: getattr(sb3_contrib, name) for name in ("ARS", "MaskablePPO", "QRDQN", "RecurrentPPO", "TRPO")
}
#: They change no result.
IGNORED = ("verbose", "tensorboard_log")
# What a stock algorithm takes from the study's settings, so that it plays the same env.
_ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "monitor_kwargs", "frame_stack", "n_timesteps")

Env = str | Callable[..., gym.Env]
#: Settings, which may include ``algo`` and ``preset``; or just a preset, a file, a class or an objective.
ArmSettings = Mapping[str, Any] | str | os.PathLike | type | td.Objective


@dataclass(frozen=True)
class Arm:
    """How to build an env and a model.

    :param cls: A subclass of the config's algorithm, or a stock algorithm.
    :param arguments: Those of ``cls`` that a config cannot hold.
    """

    config: Config
    cls: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Mapping[str, Any], load: Callable[[Any, str | None], Config]) -> "Arm":
        """:param load: Gives the study's config, with another preset or algorithm if either is not None."""
        settings = {key: value for key, value in settings.items() if key not in IGNORED}
        algo, own = _algorithm(settings.pop("algo", None))
        if isinstance(settings.get("objective"), str | Mapping):  # named as a wrapper is, for the command
            ((objective, arguments),) = constructors("objective", settings["objective"])
            settings["objective"] = construct(objective, **arguments)
        is_stock = own is not None and algo is None
        base = load(None if is_stock else settings.pop("preset", None), algo)
        model = own or base.model_class
        known = parameters(model).keys() - {"env", "seed"} | RUN_KEYS - ({"recipe"} if is_stock else set())
        for key in settings:
            what = f"setting of {model.__name__} (for an argument of the env, write env_kwargs.{key})"
            check_names([str(key).partition(".")[0]], known, what)
        in_config = RUN_KEYS - {"normalize"} if is_stock else RUN_KEYS | parameters(base.model_class).keys()
        extra = {key: settings.pop(key) for key in list(settings) if key.partition(".")[0] not in in_config}
        if is_stock:
            entry = {key: value for key, value in base.hyperparams.items() if key in _ENV_KEYS}
            # A stock model has no statistics of its own, so this must stay a VecNormalize.
            entry |= {"normalize": extra.pop("normalize")} if "normalize" in extra else {}
            base = replace(base, hyperparams=entry | {key: extra[key] for key in extra.keys() & {"gamma"}})
        extra = as_meant("", merged({}, extra), kinds_of(model))
        return cls(base.updated(settings), own, {key: argument(key, value) for key, value in extra.items()})

    @property
    def is_stock(self) -> bool:
        return self.cls is not None and not issubclass(self.cls, self.config.model_class)

    def to_record(self) -> dict[str, Any]:
        settings = describe(self.arguments) | self.config.to_record()["hyperparams"]
        return {"algo": describe(self.cls or self.config.algo)} | settings

    def make_model(self, env: VecEnv, seed: int, **extra: Any) -> Any:
        # With a single run on each core, all would queue for one GPU and could fill its memory.
        arguments = {"device": self.config.hyperparams.get("device", "cpu")} | self.arguments | extra
        if objective := self.config.hyperparams.get("objective"):
            arguments["objective"] = objective
        arguments = deepcopy(arguments)  # a run may change them
        if not self.is_stock:
            return self.config.make_model(env, seed, self.cls, **arguments)
        if not isinstance(env.action_space, gym.spaces.Discrete):
            raise ValueError(f"A study needs Discrete actions, not {env.action_space}.")
        kind = policy_kind(env.observation_space)
        policy = next((name for name in self.cls.policy_aliases if name.startswith(kind)), f"{kind}Policy")
        return construct(self.cls, env=env, seed=seed, **{"policy": policy} | arguments)


class Base:
    """What the arms start from. The arguments are as in ``compare``."""

    def __init__(
        self, env: Env, source: Any, options: dict[str, Any], steps: int | None, is_ablation: bool
    ) -> None:
        self.env, self.source, self.options, self.is_ablation = env, source, options, is_ablation
        steps = load_config(env, source, **options).n_timesteps if steps is None else steps
        self.steps: int = count(1).check("steps", steps)
        self.config = self._load(None, None)

    def _load(self, preset: Any, algo: str | None) -> Config:
        options: dict[str, Any] = self.options | ({"algo": algo} if algo else {})
        config = load_config(self.env, self.source if preset is None else preset, **options)
        dropped = [*IGNORED, *(VARIANTS["dqn"] if self.is_ablation else ())]
        kept = {key: value for key, value in config.hyperparams.items() if key not in dropped}
        return replace(config, hyperparams=kept | {"n_timesteps": self.steps})

    def arm(self, settings: Mapping[str, Any], swept: Mapping[str, Any]) -> Arm:
        if clash := sorted(swept.keys() & {*settings, *IGNORED}):
            raise ValueError(f"Cannot sweep {clash[0]}: an arm sets it, or it changes no result.")
        arm = Arm.of({**settings, **swept}, self._load)
        network = keyword_arguments("policy_kwargs", arm.config.hyperparams.get("policy_kwargs"))
        if self.is_ablation and "match_parameters" not in network:  # compare heads, and not sizes
            return replace(arm, config=arm.config.updated({"policy_kwargs.match_parameters": True}))
        return arm

    def to_record(self) -> dict[str, Any]:
        # Not the config's own record, which makes the env: that may need an argument that only arms give.
        keys = ("env", "algo", "hyperparams", "imports")
        record = describe({key: getattr(self.config, key) for key in keys})
        # A function's name says nothing about the env that it makes.
        return record | ({} if isinstance(self.env, str | type) else {"env": "a custom env"})


def _algorithm(algo: Any) -> tuple[str | None, type | None]:
    """Which of ours it is or extends, if any, and its class unless it is one of ours."""
    if algo is None or algo in [*ALGOS]:
        return algo, None
    if isinstance(algo, str) and "." not in algo:
        check_names([algo], [*ALGOS, *STOCK], "algorithm")
    cls = STOCK.get(algo) or import_object(algo) if isinstance(algo, str) else algo
    if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
        raise ValueError(f"algo must be the class of an SB3 algorithm, or its name, not {algo!r}.")
    ours = next((name for name, path in ALGOS.items() if issubclass(cls, import_object(path))), None)
    return ours, None if ours and cls is import_object(ALGOS[ours]) else cls


def read_arms(arms: Mapping[str, ArmSettings] | None) -> dict[str, dict[str, Any]]:
    """Each arm's settings as a dict. Without arms there is one, with no name and no settings."""
    if arms is None:
        return {"": {}}
    if not isinstance(arms, Mapping) or not 0 < len(arms) <= MAX_LEVELS:
        raise ValueError(f'arms must be a dict of 1 to {MAX_LEVELS} names, like {{"a": {{}}, "b": PPO}}.')
    found = {}
    for name, arm in arms.items():
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 100):
            raise ValueError(f"An arm's name must be one line of 1 to 100 characters, not {name!r:.200}.")
        if isinstance(arm, Mapping):
            found[name] = dict(arm)
        elif isinstance(arm, type) or arm in [*STOCK]:
            found[name] = {"algo": arm}
        elif isinstance(arm, str | os.PathLike | td.Objective):
            found[name] = {"objective" if isinstance(arm, td.Objective) else "preset": arm}
        else:
            raise ValueError(
                f"Arm {name!r} must be a dict of settings, a preset or a class, not {arm!r:.200}."
            )
    return found


def grid(sweep: Mapping[str, Iterable] | None) -> Iterable[tuple[dict[str, str], dict[str, Any]]]:
    """Every combination of the swept values: as text, and as given."""
    if not isinstance(sweep := sweep or {}, Mapping):
        raise ValueError('A sweep is settings and their values, like {"gamma": [0.9, 0.99]}.')
    levels: dict[str, dict[str, Any]] = {key: {} for key in sweep}
    for key, values in sweep.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        if not is_list or not 0 < len(values := [*islice(values, MAX_LEVELS + 1)]) <= MAX_LEVELS:
            raise ValueError(f"The sweep of {key} needs a list of 1 to {MAX_LEVELS} values.")
        for value in values:
            first = levels[key].setdefault(label := _label(value), value)
            if first is not value and ("#" in label or first != value):
                raise ValueError(f"Two swept values of {key} cannot be told apart: both are {label}.")
    for labels in product(*levels.values()):
        texts = dict(zip(levels, labels, strict=True))
        yield texts, {key: levels[key][label] for key, label in texts.items()}


def _label(value: Any) -> str:
    """The value as text, with a digest of its contents if the text does not say all."""
    plain = describe(value)
    shown = int(plain) if isinstance(plain, float) and plain.is_integer() else plain
    text = shown if isinstance(shown, str) and shown else json.dumps(shown, ensure_ascii=False)
    with suppress(TypeError):
        if isinstance(value, type | Enum | np.generic) or json.dumps(value):
            return text
    return f"{text}#{joblib.hash([(contents := Contents()).read(value), contents.parts])[:8]}"
