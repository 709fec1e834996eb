"""Does Double or Dueling help on this env?"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum
from itertools import product
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
from tqdm.auto import tqdm

from sb3_double_dueling.common.rules import count
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import RUN_KEYS, as_list
from sb3_double_dueling.config.names import parameters
from sb3_double_dueling.config.parsing import read_value
from sb3_double_dueling.experiments.contents import Contents
from sb3_double_dueling.experiments.fingerprint import check_unchanged, fingerprint
from sb3_double_dueling.experiments.folder import VARIANTS, StudyFolder
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.report.page import write_events, write_report
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.run import Run
from sb3_double_dueling.experiments.runner import run_locally, run_on_dask
from sb3_double_dueling.gap.measure import complete_settings

MAX_RUNS = 100_000
# The variants decide the first two, and the rest change no result.
_IGNORED = ("double", "dueling", "verbose", "tensorboard_log")


def ablate(
    env: str | Callable[..., gym.Env] | Config,
    out: str | os.PathLike,
    *,
    seeds: int = 5,
    steps: int | None = None,
    episodes: int | None = None,
    variants: Sequence[str] = tuple(VARIANTS),
    sweep: Mapping[str, Iterable[Any]] | None = None,
    hyperparams: str | os.PathLike | Mapping[str, Any] | None = None,
    evaluations: int = 10,
    gap_kwargs: Mapping[str, Any] | None = None,
    metrics: Callable[[], Metrics] | None = None,
    resume: bool = False,
    jobs: int = -1,
    dask: str | None = None,
    progress_bar: bool = True,
    **config_kwargs: Any,
) -> Results:
    """Train the variants over seeds, measure score and gap, and write ``out/report.html``.

    Each run is saved as it ends. Call this again to complete a study, to retry its failed runs, or to add
    seeds, variants or swept values.

    :param env: An env id, a function that returns a new ``gym.Env``, or a ``Config``.
    :param out: A new or empty folder, or one that holds this same study.
    :param seeds: How many seeds, counted from 0.
    :param steps: Env steps a run. By default the hyperparameters' ``n_timesteps``, or 100,000.
    :param episodes: Stop each run after this many episodes, if that comes before ``steps``.
    :param variants: Any of ``"dqn"``, ``"double"``, ``"dueling"`` and ``"both"``.
    :param sweep: One setting and its values, like ``{"gamma": [0.9, 0.99]}`` or
        ``{"env_kwargs.noise": [0, 1]}``.
    :param hyperparams: A preset's name, a file in rl_zoo3's format, or a dict. By default the env's preset
        if there is one, and otherwise SB3's defaults.
    :param evaluations: How many times each run is measured.
    :param gap_kwargs: Arguments of ``measure_prediction_gap``.
    :param metrics: A subclass of ``Metrics``, to record more in each run.
    :param resume: Reuse the runs in ``out`` also where it cannot be told that the env is unchanged.
    :param jobs: How many runs at once; -1 is one a core.
    :param dask: The address of a Dask scheduler, to run on its workers.
    :param progress_bar: Whether to show one.
    :param config_kwargs: ``algo``, ``overrides``, ``env_kwargs``, ``wrappers`` and ``imports``, as for
        ``load_config``.
    :return: The results, with any failed runs in ``failures``.
    """
    check_names(config_kwargs, [*parameters(ablate), *list(parameters(load_config))[2:]], "argument")
    gap_settings = complete_settings(**gap_kwargs or {})
    if "seed" in (gap_kwargs or {}):
        raise ValueError("Each run seeds its own measurements: remove seed from gap_kwargs.")
    if metrics is not None and not callable(metrics):
        raise ValueError("Every run needs new metrics: give the Metrics subclass itself, not an instance.")
    if isinstance(env, Config) and (hyperparams is not None or config_kwargs):
        raise ValueError("A Config holds its own settings: change them with its `updated` method.")
    config = env if isinstance(env, Config) else load_config(env, hyperparams, **config_kwargs)
    kept = {key: value for key, value in config.hyperparams.items() if key not in _IGNORED}
    steps = config.n_timesteps if steps is None else count(1).check("steps", steps)
    config = replace(config, hyperparams=kept | {"n_timesteps": steps})

    swept, configs = _sweep(config, sweep)
    variants = list(dict.fromkeys(as_list(variants)))
    check_names(variants or [""], VARIANTS, "variant")
    if count(1).check("seeds", seeds) * len(variants) * len(configs) > MAX_RUNS:
        raise ValueError(f"A study may have at most {MAX_RUNS:,} runs: use fewer seeds or values.")
    if jobs == 0:
        raise ValueError("jobs must be a number of processes, or -1 for one a core.")
    episodes = None if episodes is None else count(1).check("episodes", episodes)
    evaluations = min(count(1).check("evaluations", evaluations), steps, episodes or steps)
    # Seed by seed, so that an interrupted study is balanced.
    runs = [
        Run(configs[setting], setting, variant, seed, evaluations, episodes, metrics, gap_settings)
        for seed, setting, variant in product(range(int(seeds)), configs, variants)
    ]
    for run in runs[: len(configs) * len(variants)]:
        # What the env, a wrapper or the model refuses should be said once, before any run starts.
        with closing(run.config.make_env(0)) as trial_env:
            run.make_model(trial_env)
        run.config.make_callbacks()

    # A function's name says nothing about the env that it makes.
    definition = config.to_record() | ({} if isinstance(config.env, str | type) else {"env": "a custom env"})
    definition |= dict(sweep=swept, episodes=episodes, evaluations=evaluations, env_seeds="seed * n_envs + i")
    definition |= describe({"gap_kwargs": gap_kwargs or {}, "metrics": metrics})
    with (folder := StudyFolder(out)).locked():
        finished, old = folder.extendable(definition)
        new = {setting: fingerprint(each, metrics) for setting, each in configs.items()}
        if old and not old.keys() & new.keys() and "#" not in min(old):  # compare at a value swept before
            new[min(old)] = fingerprint(config.updated({str(swept): read_value(min(old))}), metrics)
        for setting in old.keys() & new.keys() or old:
            check_unchanged(old[setting], new.get(setting), folder.path, resume)
        folder.save_study(definition, config.origin, finished | {r.name: r.setting for r in runs}, old | new)
        runs = [run for run in runs if run.name not in finished]
        runs = runs if resume else [replace(run, fingerprint=new[run.setting]) for run in runs]
        print(f"Reused {len(finished)} finished runs, and {len(runs)} are left to run.", file=sys.stderr)
        with closing(run_on_dask(runs, dask) if dask and runs else run_locally(runs, jobs)) as outcomes:
            for name, outcome in tqdm(outcomes, total=len(runs), unit="run", disable=not progress_bar):
                folder.save_outcome(name, outcome)
                if isinstance(outcome, dict):
                    write_events(folder.path, name, outcome)
        write_report(results := Results(folder.path))
    return results


def _sweep(config: Config, sweep: Mapping[str, Iterable] | None) -> tuple[str | None, dict[str, Config]]:
    """The swept key, and a config for each of its values, by the value as text."""
    if not sweep:
        return None, {"": config}
    if not isinstance(sweep, Mapping) or len(sweep) != 1:
        raise ValueError('A sweep is one setting and its values, like {"gamma": [0.9, 0.99]}.')
    ((key, values),) = sweep.items()
    if key in _IGNORED:
        raise ValueError(f"Cannot sweep {key}. Choose among Double and Dueling with `variants`.")
    if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
        raise ValueError(f"The sweep of {key} needs a list of values.")
    known = {*parameters(config.model_class), *RUN_KEYS}
    check_names([key.partition(".")[0]], known, f"setting to sweep (for the env's, write env_kwargs.{key})")
    found: dict[str, Any] = {}
    for value in values:
        first = found.setdefault(label := _label(value), value)
        if first is not value and ("#" in label or first != value):
            raise ValueError(f"Two swept values of {key} cannot be told apart: both are {label}.")
    return key, {label: config.updated({key: value}) for label, value in found.items()}


def _label(value: Any) -> str:
    """The value as text, with a digest of its contents if the text does not say all."""
    plain = describe(value)
    shown = int(plain) if isinstance(plain, float) and plain.is_integer() else plain
    text = shown if isinstance(shown, str) and shown else json.dumps(shown, ensure_ascii=False)
    with suppress(TypeError):
        if isinstance(value, type | Enum | np.generic) or json.dumps(value):
            return text
    return f"{text}#{joblib.hash([(contents := Contents()).read(value), contents.parts])[:8]}"
