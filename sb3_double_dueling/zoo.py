"""Our algorithms in rl_zoo3. It is an optional dependency: ``pip install "sb3-double-dueling[zoo]"``."""

from collections import OrderedDict
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import gymnasium as gym
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.config import Config
from sb3_double_dueling.config.hyperparams import (
    NORMALIZE_OPTIONS,
    argument,
    as_list,
    keyword_arguments,
    merged,
    read_text,
)
from sb3_double_dueling.config.names import import_object
from sb3_double_dueling.config.sources import find_entry
from sb3_double_dueling.envs import register_third_party
from sb3_double_dueling.envs.adapting import AdaptedActions
from sb3_double_dueling.presets import ALGOS, PRESETS, RECIPE
from sb3_double_dueling.training.masks import MaskReader

_SCHEDULES = ("learning_rate", "exploration_schedule")
_ADAPTED = "sb3_double_dueling.envs.adapted"


class PresetManager(ExperimentManager):
    """rl_zoo3's ``ExperimentManager``, which for our algorithms reads settings as our own commands do."""

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, config=config)  # type: ignore[misc]
        self.source = config or self.algo

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.algo not in ALGOS:
            return super().read_hyperparameters()
        spec, given = gym.spec(self.env_name.gym_id), self.env_kwargs
        self.env_kwargs: dict[str, Any] = {}  # rl_zoo3 would put them in place of the entry's
        entry = merged(merged({}, self._entry(spec)), self.custom_hyperparams or {})
        entry = read_text(entry, self.algo, spec)
        if own := keyword_arguments("env_kwargs", entry.get("env_kwargs")):
            self.eval_env_kwargs: dict[str, Any] = own | self.eval_env_kwargs
        if own or given:
            entry["env_kwargs"] = self.args.env_kwargs = own | given  # `enjoy` prefers the saved arguments
        if entry.get("recipe"):
            entry |= {"n_timesteps": self.n_timesteps} if self.n_timesteps > 0 else {}
            config = Config(spec.id, self.algo, entry)
            with closing(config.make_env(0, 1)) as env:
                if isinstance(env.action_space, AdaptedActions):
                    entry["env_wrapper"] = [*as_list(entry.get("env_wrapper")), _ADAPTED]
            chosen = replace(config, hyperparams=entry).resolved().hyperparams
            # A model that goes on keeps its own settings.
            kept = {*entry, "n_timesteps", "n_envs"} if self.continue_training else chosen
            entry = {key: value for key, value in chosen.items() if key in kept}
        entry.pop("recipe", None)
        entry.setdefault("policy", "MlpPolicy")  # our entries may leave it open, and rl_zoo3 needs one
        if self.continue_training:  # the model goes on normalising as it did
            entry = {key: value for key, value in entry.items() if key not in NORMALIZE_OPTIONS.values()}
            statistics = Path(self.trained_agent).parent / self.env_name / "vecnormalize.pkl"
            entry["normalize"] = statistics.exists()
        print(f"Hyperparameters from {PRESETS.get(self.source, self.source)}: {entry}")
        return entry, OrderedDict(sorted(entry.items()))

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        """rl_zoo3 reads no schedule but ``lin_``, and no class's name inside a mapping."""
        names = [name for name in _SCHEDULES if str(hyperparams.get(name)).endswith(")")]
        names += ["priority_beta"] * isinstance(hyperparams.get("priority_beta"), str)
        names += ["policy_kwargs"] * isinstance(hyperparams.get("policy_kwargs"), dict)
        own = {name: argument(name, hyperparams.pop(name)) for name in names if self.algo in ALGOS}
        others, *wrappers = super()._preprocess_hyperparams(hyperparams)
        return others | own, *wrappers

    def learn(self, model: BaseAlgorithm) -> None:
        with mock.patch.object(callbacks, "evaluate_policy", _evaluate_policy):
            super().learn(model)

    def hyperparameters_optimization(self) -> None:
        with mock.patch.object(callbacks, "evaluate_policy", _evaluate_policy):
            super().hyperparameters_optimization()

    def _entry(self, spec: gym.envs.registration.EnvSpec) -> dict[str, Any]:
        if self.source not in [*PRESETS, RECIPE] and not self.source.endswith((".yml", ".yaml")):
            try:
                return super().read_hyperparameters()[0]
            except ModuleNotFoundError as error:  # rl_zoo3 takes any name without a suffix for a module
                hint = did_you_mean(self.source, PRESETS)
                raise ValueError(f"Cannot read --conf-file {self.source}: {error}.{hint}") from error
        entry, algo, origin = find_entry(self.source, spec, self.algo)
        if algo not in (None, self.algo):
            raise ValueError(f"These settings ({origin}) are not for {self.algo}. Add --algo {algo}.")
        if self.storage and self.study_name and self.trial_id is not None:
            entry |= self.load_trial(self.storage, self.study_name, self.trial_id)
        return entry


class _MaskedPlay(VecEnvWrapper):
    """An env that gives its masks to a model, for loops that call ``predict`` without them."""

    masks: MaskReader | None = None

    def player(self, model: Any) -> Any:
        if not getattr(model, "action_masking", False):
            return model
        self.masks = masks = MaskReader(self.venv)
        return SimpleNamespace(predict=lambda *a, **k: model.predict(*a, **k, action_masks=masks.read()))

    def reset(self) -> Any:
        observations = self.venv.reset()
        if self.masks:
            self.masks.note_reset()
        return observations

    def step_wait(self) -> Any:
        step = self.venv.step_wait()
        if self.masks:
            self.masks.note_step(*step[2:])
        return step


def _evaluate_policy(model: Any, env: VecEnv, *args: Any, **kwargs: Any) -> Any:
    """SB3's, with masks for a model that needs them. Its ``EvalCallback`` has no hook for this."""
    play = _MaskedPlay(env)
    return evaluation.evaluate_policy(play.player(model), play if play.masks else env, *args, **kwargs)


def _create_test_env(*args: Any, **kwargs: Any) -> VecEnv:
    """``enjoy`` loads its model next, and that model is to play this env."""
    play = _MaskedPlay(rl_zoo3.create_test_env(*args, **kwargs))

    def loader(algo: str) -> Any:
        return SimpleNamespace(load=lambda *a, **k: play.player(rl_zoo3.ALGOS[algo].load(*a, **k)))

    vars(import_module("rl_zoo3.enjoy"))["ALGOS"] = rl_zoo3.ALGOS | {algo: loader(algo) for algo in ALGOS}
    return play


def register() -> None:
    """Make ``--algo dddqn`` and ``--algo ddqrdqn``, their presets and our envs known to rl_zoo3.

    Call it before rl_zoo3's ``train()`` or ``enjoy()``. It also registers MinAtar, if that is installed.
    """
    for name, path in ALGOS.items():
        rl_zoo3.ALGOS[name] = import_object(path)
        for table in (HYPERPARAMS_SAMPLER, HYPERPARAMS_CONVERTER):
            table[name] = table[name.removeprefix("dd")]  # type: ignore[assignment]
    # rl_zoo3 has no hooks for other folders of presets, or for masks in `enjoy`.
    vars(import_module("rl_zoo3.train"))["ExperimentManager"] = PresetManager
    vars(import_module("rl_zoo3.enjoy"))["create_test_env"] = _create_test_env
    if find_spec("minatar"):
        register_third_party("MinAtar/Breakout-v1")
