"""Does Double or Dueling help on this env?"""

import inspect
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
from tqdm.auto import tqdm

from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import as_list, count
from sb3_double_dueling.experiments.folder import VARIANTS, StudyFolder
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.report.events import write_events
from sb3_double_dueling.experiments.report.page import write_report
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
    :param jobs: How many runs at once; -1 is one a core.
    :param dask: The address of a Dask scheduler, to run on its workers.
    :param progress_bar: Whether to show one.
    :param config_kwargs: ``algo``, ``overrides``, ``env_kwargs``, ``wrappers`` and ``imports``, as for
        ``load_config``.
    :return: The results, with any failed runs in ``failures``.
    """
    check_names(config_kwargs, [*inspect.signature(ablate).parameters, *_keywords(load_config)], "argument")
    complete_settings(**gap_kwargs or {})
    if "seed" in (gap_kwargs or {}):
        raise ValueError("Each run seeds its own measurements: remove seed from gap_kwargs.")
    if metrics is not None and not callable(metrics):
        raise ValueError("Every run needs new metrics: give the Metrics subclass itself, not an instance.")
    if isinstance(env, Config) and (hyperparams is not None or config_kwargs):
        raise ValueError("A Config holds its own settings: change them with its `updated` method.")
    config = env if isinstance(env, Config) else load_config(env, hyperparams, **config_kwargs)
    kept = {key: value for key, value in config.hyperparams.items() if key not in _IGNORED}
    steps = config.n_timesteps if steps is None else count("steps", steps)
    config = replace(config, hyperparams=kept | {"n_timesteps": steps})

    swept, configs = _settings(config, sweep)
    variants = list(dict.fromkeys(as_list(variants)))
    check_names(variants or [""], VARIANTS, "variant")
    if count("seeds", seeds) * len(variants) * len(configs) > MAX_RUNS:
        raise ValueError(f"A study may have at most {MAX_RUNS:,} runs: use fewer seeds or values.")
    if jobs == 0:
        raise ValueError("jobs must be a number of processes, or -1 for one a core.")
    episodes = None if episodes is None else count("episodes", episodes)
    evaluations = min(count("evaluations", evaluations), steps, episodes or steps)
    # Seed by seed, so that an interrupted study is balanced.
    runs = [
        Run(configs[setting], setting, variant, seed, evaluations, episodes, metrics, gap_kwargs or {})
        for seed in range(int(seeds))
        for setting in configs
        for variant in variants
    ]
    for run in runs[: len(configs) * len(variants)]:
        # What the env, a wrapper or the model refuses should be said once, before any run starts.
        with closing(run.config.make_env(0)) as trial_env:
            run.make_model(trial_env)
        run.config.make_callbacks()

    folder = StudyFolder(out)
    protocol = {"sweep": swept, "episodes": episodes, "evaluations": evaluations}
    protocol |= describe({"gap_kwargs": gap_kwargs or {}, "metrics": metrics})
    folder.claim(config.to_dict() | protocol, config.origin, {run.name: run.setting for run in runs})
    _complete(folder, runs, jobs, dask, progress_bar)
    results = Results(folder.path)
    write_report(results)
    return results


def _keywords(function: Callable) -> set[str]:
    """The names of a function's parameters after the first two."""
    return set(list(inspect.signature(function).parameters)[2:])


def _settings(
    config: Config, sweep: Mapping[str, Iterable[Any]] | None
) -> tuple[str | None, dict[str, Config]]:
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
    try:
        return key, {_label(value): config.updated({key: value}) for value in values}
    except ValueError as error:
        if not str(error).startswith(f"Unknown hyperparameter {key!r}"):
            raise
        raise ValueError(f"{error} To sweep an argument of the env, write env_kwargs.{key}.") from error


def _label(value: Any) -> str:
    value = describe(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _complete(folder: StudyFolder, runs: list[Run], jobs: int, dask: str | None, progress_bar: bool) -> None:
    finished = folder.finished()
    pending = [run for run in runs if run.name not in finished]
    if not pending:
        return
    outcomes = run_on_dask(pending, dask) if dask else run_locally(pending, jobs)
    done = len(runs) - len(pending)
    with closing(outcomes), tqdm(total=len(runs), initial=done, unit="run", disable=not progress_bar) as bar:
        for outcome in outcomes:
            if outcome.record is None:
                folder.save_failure(outcome.name, outcome.error)
                bar.set_postfix_str(f"{outcome.name} failed")
            else:
                folder.save_run(outcome.name, outcome.record)
                write_events(folder.path, outcome.name, outcome.record)
            bar.update()
