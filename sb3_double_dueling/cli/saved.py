"""A saved model, together with the env set-up that it was trained under."""

import argparse
import io
import json
import pickle
import zipfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_double_dueling.cli.options import config_from_arguments
from sb3_double_dueling.cli.runs import CHECKPOINTS, CONFIG, MODEL, Run, StopOnSignal
from sb3_double_dueling.common.files import atomic_write, open_to_load
from sb3_double_dueling.config import Config
from sb3_double_dueling.config.hyperparams import as_list
from sb3_double_dueling.loading import load_model

STATISTICS = "vecnormalize.pkl"
# A config as plain data, and a pickled VecNormalize if there was one.
_Record = tuple[dict[str, Any], bytes | None]
_ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "normalize")


@dataclass(frozen=True)
class SavedAgent:
    """A model, and the means to build the env that it expects.

    :param statistics: A pickled ``VecNormalize``, if the model was trained under one.
    """

    path: Path
    model: Any
    config: Config
    statistics: bytes | None

    @classmethod
    def create(cls, folder: Path, model: Any, config: Config) -> "SavedAgent":
        """Save a model with its config and statistics inside, so that a copy of that one file is enough."""
        normalizer = model.get_vec_normalize_env()
        statistics = None if normalizer is None else pickle.dumps(normalizer)
        content = io.BytesIO()
        model.save(content)
        with zipfile.ZipFile(content, "a") as archive:
            archive.writestr(CONFIG, json.dumps(config.to_record()))
            if statistics is not None:
                archive.writestr(STATISTICS, statistics)
                # Also where VecNormalize.load can read them.
                with atomic_write(folder / STATISTICS) as file:
                    file.write(statistics)
        with atomic_write(folder / MODEL) as file:
            file.write(content.getvalue())
        return cls(folder / MODEL, model, config, statistics)

    @classmethod
    def open(cls, args: argparse.Namespace) -> "SavedAgent":
        """Open what the options of ``add_saved_model_arguments`` name."""
        path = args.model
        if path.is_dir() and not Path(f"{path}.zip").is_file():
            path /= MODEL
        model = load_model(path, device=args.device)
        record, statistics = _our_record(path) or _checkpoint_record(path) or _zoo_record(path) or ({}, None)
        config = _config(args, record)
        if args.hyperparams is None and config.hyperparams.get("gamma", model.gamma) != model.gamma:
            raise ValueError(f"{path} predicts returns at its own gamma, {model.gamma}. Leave gamma out.")
        if args.vec_normalize is not None:
            named = args.vec_normalize.lower() != "none"
            statistics = Path(args.vec_normalize).expanduser().read_bytes() if named else None
        elif statistics is None:
            _refuse_missing_statistics(path, model, config, has_record=bool(record))
        return cls(path, model, config, statistics)

    def make_env(self, seed: int, n_envs: int = 1, render_mode: str | None = None) -> VecEnv:
        """The env, wrapped as in training, with frozen statistics."""
        env = self.config.updated({"normalize": False}).make_env(seed, n_envs, render_mode)
        self._check_fit(env)
        return env if self.statistics is None else _normalized(env, self.statistics)

    def describe_env(self) -> str:
        settings = {key: self.config.hyperparams.get(key) for key in _ENV_KEYS}
        settings["normalize"] = self.statistics is not None
        parts = [f"{key}={value}" for key, value in settings.items() if value]
        return f"{self.config.env} ({', '.join(parts) or 'no wrappers, no normalisation'})"

    def _check_fit(self, env: VecEnv) -> None:
        # SB3 puts an image's channels first, so compare what the model would be given.
        seen = self.model._wrap_env(env, verbose=0)
        if _shapes(seen) != _shapes(self.model) or seen.action_space != self.model.action_space:
            raise ValueError(
                f"{self.path} takes observations of shape {_shapes(self.model)} and plays "
                f"{self.model.action_space}, but {self.describe_env()} has {_shapes(seen)} and "
                f"{seen.action_space}. Name the env that it was trained on, and any --env-arg, --wrapper "
                "or --set frame_stack=N that it had."
            )


class SaveWhenFinished(BaseCallback):
    """Saves a run's agent when training ends, unless a signal ended it."""

    def __init__(self, run: Run, stop: StopOnSignal) -> None:
        super().__init__()
        self._run, self._stop = run, stop
        self.agent: SavedAgent | None = None

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if not self._stop.stopped:
            self.agent = SavedAgent.create(self._run.folder, self.model, self._run.config)


def _normalized(env: VecEnv, statistics: bytes) -> VecEnv:
    problem = "The statistics are not in a file that VecNormalize.save wrote. Check --vec-normalize."
    try:
        normalizer = pickle.loads(statistics)
    except Exception as error:  # Unpickling other bytes can raise anything.
        raise ValueError(problem) from error
    if not isinstance(normalizer, VecNormalize):
        raise ValueError(problem)
    if _shapes(normalizer) != _shapes(env):
        raise ValueError(
            f"The VecNormalize statistics are for observations of shape {_shapes(normalizer)}, not "
            f"{_shapes(env)}. Give those of this model's training."
        )
    normalizer.set_venv(env)
    normalizer.training, normalizer.metadata = False, env.metadata
    return normalizer


def _shapes(owner: Any) -> Any:
    return get_obs_shape(owner.observation_space)


def _our_record(path: Path) -> _Record | None:
    with open_to_load(path, ".zip") as file, zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if CONFIG not in names:
            return None
        return json.loads(archive.read(CONFIG)), archive.read(STATISTICS) if STATISTICS in names else None


def _checkpoint_record(path: Path) -> _Record | None:
    """The set-up of the run in whose folder a checkpoint lies, with the statistics of that moment."""
    folder = path.resolve().parent
    if folder.name != CHECKPOINTS or not folder.with_name(CONFIG).is_file():
        return None
    run = Run.open(folder.parent)
    if not run.config.hyperparams.get("normalize"):
        return run.config.to_record(), None
    with closing(run.config.make_env(run.seed)) as env:
        model = run.config.model_class.load_checkpoint(path, env)
        return run.config.to_record(), pickle.dumps(model.get_vec_normalize_env())


class _ZooLoader(yaml.SafeLoader):
    """Reads the OrderedDicts that rl_zoo3 dumps, and builds no other object."""


_ZooLoader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:collections.OrderedDict",
    lambda loader, node: dict(loader.construct_sequence(node, deep=True)[0]),  # type: ignore[arg-type]
)
_ZooLoader.add_constructor(
    "tag:yaml.org,2002:python/tuple",
    lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
)
_ZooLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda loader, suffix, node: None)


def _zoo_record(path: Path) -> _Record | None:
    """The set-up in the folder that rl_zoo3 writes beside a run's models."""
    # It is named after the env, as are the final model and the run's own folder, <env>_<number>.
    folders = (file.parent for file in path.parent.glob("*/args.yml"))
    names = (path.stem, path.resolve().parent.name)
    folder = next((found for found in folders if any(name.startswith(found.name) for name in names)), None)
    if folder is None:
        return None
    try:
        arguments, settings = (
            yaml.load((folder / name).read_bytes(), _ZooLoader) for name in ("args.yml", "config.yml")
        )
        if arguments["env_kwargs"]:
            settings["env_kwargs"] = arguments["env_kwargs"]
        record = {"env": arguments["env"], "hyperparams": settings, "imports": arguments["gym_packages"]}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot read rl_zoo3's settings in {folder}: {error!r}") from error
    statistics = folder / STATISTICS
    # rl_zoo3 overwrites them when a run ends, so they are not those of its best model or its checkpoints.
    fit = statistics.is_file() and path.name.removesuffix(".zip") == folder.name
    return record, statistics.read_bytes() if fit else None


def _config(args: argparse.Namespace, record: dict[str, Any]) -> Config:
    """The recorded set-up, or else the bare env, with the command's options on top."""
    env = args.env or record.get("env")
    if env is None:
        raise ValueError(f"{args.model} does not record its env. Give the env's id after it.")
    options = vars(args) | {"env": env, "imports": [*record.get("imports", ()), *args.imports]}
    if args.hyperparams is None:
        settings = dict(record.get("hyperparams", {}))
        if not record:
            preset = config_from_arguments(argparse.Namespace(**options | {"overrides": [], "wrappers": []}))
            # Atari is not played bare. Every other preset's settings are ours, not this model's.
            settings = preset.hyperparams if "AtariWrapper" in str(preset.hyperparams) else {}
            if any("AtariWrapper" in wrapper for wrapper in args.wrappers):
                settings.pop("env_wrapper", None)
        elif env.rpartition(":")[2] != record["env"].rpartition(":")[2]:
            settings.pop("env_kwargs", None)
        options["hyperparams"] = {key: settings[key] for key in _ENV_KEYS if key in settings}
    config = config_from_arguments(argparse.Namespace(**options))
    # Repeating the training command's --wrapper must not apply it twice.
    wrappers = as_list(config.hyperparams.get("env_wrapper"))
    recorded = wrappers[: len(wrappers) - len(args.wrappers)]
    added = [wrapper for wrapper in wrappers[len(recorded) :] if wrapper not in recorded]
    return config.updated({"env_wrapper": recorded + added})


def _refuse_missing_statistics(path: Path, model: Any, config: Config, has_record: bool) -> None:
    """A model that was trained on normalised data gives wrong answers without it, and no error."""
    remedy = "Give them with --vec-normalize FILE, or say --vec-normalize none."
    if config.hyperparams.get("normalize"):
        if has_record and (final := next(path.parent.glob(f"*/{STATISTICS}"), None)):
            remedy = f"Those of the run's end may differ. To use them anyway, add --vec-normalize {final}."
        raise ValueError(f"These settings use VecNormalize, but {path} has no statistics with it. {remedy}")
    if model.trained_with_vec_normalize:
        raise ValueError(f"{path} was trained with VecNormalize, but has no statistics with it. {remedy}")
    nearby = [file for file in sorted(path.parent.glob("*.pkl")) if "norm" in file.name.lower()]
    if nearby and not has_record:
        raise ValueError(f"{nearby[0]} may be the statistics that {path.name} was trained with. {remedy}")
