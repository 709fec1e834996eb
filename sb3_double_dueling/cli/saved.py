"""Finding a saved model, and the env set-up that it was trained under."""

import argparse
import json
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.cli.arguments import config_from_arguments
from sb3_double_dueling.cli.runs import CHECKPOINTS, MODEL, STATISTICS, RunFolder
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.config import CONFIG
from sb3_double_dueling.config.hyperparams import as_list
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from sb3_double_dueling.sb3.loading import load_model
from sb3_double_dueling.training.preprocessing import Preprocessing, unprocessed

_ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "normalize")
_NORMALIZE_KEYS = ("normalize", "normalize_observations", "normalize_rewards")


@dataclass(frozen=True)
class SavedModel:
    """A model, its agent, and the settings of the env that it expects."""

    path: Path
    model: DoubleDuelingBase
    agent: Agent
    config: Config | None

    @classmethod
    def open(cls, args: argparse.Namespace, needs_env: bool = True) -> "SavedModel":
        """Open what the options of ``add_saved_model_arguments`` name."""
        is_folder = args.model.is_dir() and not Path(f"{args.model}.zip").is_file()
        path = args.model / MODEL if is_folder else args.model
        model, folder = load_model(path, device=args.device), path.resolve().parent
        if CONFIG in model.attachments:
            record = json.loads(model.attachments[CONFIG])
        elif folder.name == CHECKPOINTS and folder.with_name(CONFIG).is_file():
            run = RunFolder.open(folder.parent)  # of the first release, which kept statistics with the env
            record = run.config.to_record()
            if model.trained_with_vec_normalize:
                with closing(run.config.make_env(run.seed)) as env:
                    model = type(model).load_checkpoint(path, env, args.device)
        else:
            record = _zoo_record(path, () if args.hyperparams else _ENV_KEYS)
        if not (args.env or record) and (needs_env or args.overrides or args.hyperparams):
            raise ValueError(f"{args.model} does not record its env. Give the env's id after it.")
        is_file = args.hyperparams is not None
        config = _env_config(args, record) if args.env or record else None
        settings = config.hyperparams if config else {}
        if not is_file and settings.get("gamma", model.gamma) != model.gamma:
            raise ValueError(f"{path} predicts returns at its own gamma, {model.gamma}. Leave gamma out.")
        normalize = any(map(settings.get, _NORMALIZE_KEYS))
        steps = _preprocessing(model, path, record, normalize, args.vec_normalize)
        return cls(path, model, Agent(model, steps), config)

    def make_env(self, seed: int, n_envs: int = 1, render_mode: str | None = None) -> tuple[Agent, VecEnv]:
        """The env without the Vec wrappers whose work an agent does, and that agent."""
        assert self.config is not None
        env = self.config.updated({"normalize": False}).make_env(seed, n_envs, render_mode)
        steps, inner = self.agent.preprocessing.completed_by(Preprocessing.of(env)), unprocessed(env)
        try:
            return self.agent.for_env(inner, steps), inner
        except ValueError as error:
            hint = "Name its env, and any --env-arg, --wrapper or --set frame_stack=N that it had."
            raise ValueError(f"{self.path} does not fit {self.describe_env()}. {error} {hint}") from None

    def describe_env(self) -> str:
        assert self.config is not None
        settings = self.config.hyperparams | {"normalize": self.agent.preprocessing.statistics is not None}
        parts = [f"{key}={settings[key]}" for key in _ENV_KEYS if settings.get(key)]
        return f"{self.config.env} ({', '.join(parts) or 'no wrappers'})"


def _zoo_record(path: Path, keys: tuple[str, ...]) -> dict[str, Any]:
    """The set-up in the folder that rl_zoo3 writes beside a run's models, if there is one."""
    # It is named after the env, as are the final model and the run's own folder, <env>_<number>.
    folders = (file.parent for file in path.parent.glob("*/args.yml"))
    names = (path.stem, path.resolve().parent.name)
    folder = next((found for found in folders if any(name.startswith(found.name) for name in names)), None)
    if folder is None:
        return {}

    def read(name: str, wanted: tuple[str, ...]) -> dict[str, Any]:
        # As rl_zoo3 reads it. The model beside it is a pickle, so this trusts nothing new.
        loader = yaml.UnsafeLoader((folder / name).read_bytes())
        ordered_dict: Any = loader.get_single_node()
        pairs = (pair.value for pair in ordered_dict.value[0].value)
        return {
            key.value: loader.construct_object(node, deep=True) for key, node in pairs if key.value in wanted
        }

    try:
        arguments, settings = read("args.yml", ("env", "gym_packages", *keys)), read("config.yml", keys)
        settings |= {key: arguments[key] for key in keys if arguments.get(key)}
        record = {"env": arguments["env"], "hyperparams": settings, "imports": arguments["gym_packages"]}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        cause = getattr(error, "problem", repr(error))
        raise ValueError(
            f"Cannot rebuild the env in {folder}: {cause}. Describe it with --hyperparams."
        ) from error
    return record | {"statistics": folder / STATISTICS}


def _env_config(args: argparse.Namespace, record: dict[str, Any]) -> Config:
    """The command's options, with the recorded set-up or else the bare env as their defaults."""
    args.env, args.imports = args.env or record.get("env"), [*record.get("imports", ()), *args.imports]
    if args.hyperparams is None:
        settings = dict(record.get("hyperparams") or {})
        if not record:
            # Atari is not played bare. Every other preset's settings are ours, not this model's.
            preset = load_config(args.env, imports=args.imports).hyperparams
            settings = dict(preset) if "AtariWrapper" in str(preset) else {}
            if any("AtariWrapper" in wrapper for wrapper in args.wrappers):
                settings.pop("env_wrapper", None)
        elif args.env.rpartition(":")[2] != record["env"].rpartition(":")[2]:
            settings.pop("env_kwargs", None)
        args.hyperparams = {key: settings[key] for key in _ENV_KEYS if key in settings}
    config = config_from_arguments(args)
    # Repeating the training command's --wrapper must not apply it twice.
    wrappers = as_list(config.hyperparams.get("env_wrapper"))
    recorded = wrappers[: len(wrappers) - len(args.wrappers)]
    added = [wrapper for wrapper in wrappers[len(recorded) :] if wrapper not in recorded]
    return config.updated({"env_wrapper": recorded + added})


def _preprocessing(
    model: DoubleDuelingBase, path: Path, record: dict[str, Any], normalize: bool, named: str | None
) -> Preprocessing:
    """That of the model's file, with the statistics that were named or that belong to it."""
    try:
        steps = Preprocessing.of_model(model)
        is_inside = any(getattr(model, key, False) for key in _NORMALIZE_KEYS)
        is_needed = normalize and not is_inside
    except ValueError:  # it was trained under VecNormalize
        steps, is_needed = Preprocessing(), True
    # rl_zoo3 overwrites them when a run ends, so they are not those of its best model or its checkpoints.
    final = record.get("statistics")
    if named is None and steps.statistics is None:
        nearby = [] if record else [file for file in path.parent.glob("*.pkl") if "norm" in file.name.lower()]
        if is_needed and final and path.name.removesuffix(".zip") == final.parent.name:
            named = str(final)
        elif is_needed or nearby:
            remedy = "Give them with --vec-normalize FILE, or say --vec-normalize none."
            if final:
                remedy = (
                    "The statistics from the end of the run may differ. To use them, add --vec-normalize "
                    f"{final}."
                )
            sign = "it needs" if is_needed else f"{nearby[0]} suggests"
            raise ValueError(f"{path} has no statistics from VecNormalize, which {sign}. {remedy}")
    if named is not None:
        steps.statistics = None if named.lower() == "none" else Path(named).expanduser().read_bytes()
        with suppress(Exception):  # unpickling other bytes can raise anything
            if isinstance(steps.normalizer(), VecNormalize | None):
                return steps.scaling_rewards(model.learns_scaled_rewards)
        raise ValueError(f"{named} is not a file that VecNormalize.save wrote. Check --vec-normalize.")
    return steps
