"""Which of these settings is better on this env?"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any
from uuid import uuid4

from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.common.rules import count, real
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import load_config
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import as_list
from sb3_double_dueling.config.names import parameters
from sb3_double_dueling.config.parsing import read_value
from sb3_double_dueling.experiments.arms import ArmSettings, Base, Env, grid, read_arms
from sb3_double_dueling.experiments.design import MIN_BUDGET, VARIANTS, Cell, Design, looks_up_to
from sb3_double_dueling.experiments.fingerprint import Fingerprint, check_unchanged, fingerprint
from sb3_double_dueling.experiments.folder import StudyFolder
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.report.page import write_events, write_report
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.run import Run, gap_settings
from sb3_double_dueling.experiments.runner import count_workers, execute
from sb3_double_dueling.experiments.timetable import has_gap

MAX_RUNS = 100_000


def compare(
    env: Env,
    arms: Mapping[str, ArmSettings] | None,
    out: str | os.PathLike,
    *,
    seeds: int | None = None,
    max_seeds: int | None = None,
    first_seed: int = 0,
    margin: float | None = None,
    descriptive: bool = False,
    steps: int | None = None,
    episodes: int | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    hyperparams: str | os.PathLike | Mapping[str, Any] | None = None,
    evaluations: int = 10,
    gap_kwargs: Mapping[str, Any] | None = None,
    metrics: Callable[[], Metrics] | None = None,
    keep_models: bool = False,
    resume: bool = False,
    populations: bool = True,
    jobs: int = -1,
    dask: str | None = None,
    progress_bar: bool = True,
    **config_kwargs: Any,
) -> Results:
    """Compare hyperparameters or algorithms over many seeds, and write ``out/report.html``.

    Each configuration is called an arm. Seeds are added until it is clear which arm is better. Each run is
    saved when it ends, so call this again to finish an interrupted study, retry failed runs, or add seeds,
    arms or swept values.

    :param env: An env id, or a function that returns a new ``gym.Env``.
    :param arms: A dict from each arm's name to the hyperparameters that it overrides, such as ``{"gamma":
        0.9}``, ``{"preset": "best.yml"}`` or ``{"algo": PPO}``. A preset, a file, a class or an objective may
        replace the inner dict. None compares only the swept values.
    :param out: A new or empty folder, or one that holds this same study.
    :param seeds: Run exactly this many seeds, and test the differences once.
    :param max_seeds: Without ``seeds``, test after 5, 10, 20, ... seeds, up to this many. The default is
        enough to detect a difference of one standard deviation: 60 for two arms, 40 for ``ablate``, and more
        for more arms.
    :param first_seed: The first seed.
    :param margin: The largest difference in score that does not matter. By default 5% of the score.
    :param descriptive: Run the study even if it has too few seeds for a verdict.
    :param steps: Timesteps per run. By default the hyperparameters' ``n_timesteps``, or 100,000.
    :param episodes: Stop each run after this many episodes, if that comes before ``steps``.
    :param sweep: A grid of values, like ``{"gamma": [0.9, 0.99], "env_kwargs.noise": [0, 1]}``. Each arm runs
        with every combination.
    :param hyperparams: A preset's name, a YAML file in rl_zoo3's format, or a dict. By default the env's
        preset if there is one, and otherwise the general-purpose recipe.
    :param evaluations: The number of evaluations per run.
    :param gap_kwargs: Arguments for ``measure_prediction_gap``, whose episodes also give the score.
    :param metrics: A subclass of ``Metrics``, to record your own values in each run.
    :param keep_models: Whether to save each run's model in ``out/models``. Runs that lack one are repeated.
    :param resume: Reuse the runs in ``out`` even if the env may have changed since they were made.
    :param populations: Whether a process may train many runs together, which is faster.
    :param jobs: The number of worker processes; -1 starts one per core.
    :param dask: The address of a Dask scheduler, to run on its workers.
    :param progress_bar: Whether to show a progress bar.
    :param config_kwargs: ``algo`` ("dddqn" or "ddqrdqn"), ``overrides`` (a dict of hyperparameters),
        ``env_kwargs``, ``wrappers`` (for the env) and ``imports`` (modules to import first).
    :return: The results, with any failed runs in ``failures``.
    """
    check_names(config_kwargs, [*parameters(compare), *list(parameters(load_config))[2:]], "argument")
    measuring = gap_settings(gap_kwargs or {})
    if metrics is not None and not callable(metrics):
        raise ValueError("Every run needs new metrics: give the Metrics subclass itself, not an instance.")
    count_workers(jobs)  # to refuse a bad number
    given, first_seed = _looks(seeds, max_seeds), count(0, 10**7).check("first_seed", first_seed)
    margin = None if margin is None else float(real(0).check("margin", margin))
    episodes = None if episodes is None else count(1).check("episodes", episodes)
    variants = read_arms(arms)
    is_ablation = all(VARIANTS.get(name) == settings for name, settings in variants.items())
    base = Base(env, hyperparams, config_kwargs, steps, is_ablation)
    evaluations = min(count(1).check("evaluations", evaluations), base.steps, episodes or base.steps)
    combinations = list(islice(grid(sweep), MAX_RUNS + 1))
    if max(given, default=MIN_BUDGET) * len(variants) * len(combinations) > MAX_RUNS:
        raise ValueError(f"A study may have at most {MAX_RUNS:,} runs: use fewer seeds or values.")

    cells, firsts = {}, {}
    for texts, values in combinations:
        for variant, settings in variants.items():
            cell, arm = Cell(variant, texts), base.arm(settings, values)
            run = Run(arm, cell.setting, variant, first_seed, evaluations, episodes, metrics, measuring)
            cells[cell.arm] = replace(cell, has_gap=_try_out(run), config=arm.to_record())
            firsts[cell.arm] = run

    definition = base.to_record() | {"sweep": ", ".join(sweep or ()) or None, "ablation": is_ablation}
    definition |= dict(episodes=episodes, evaluations=evaluations, first_seed=first_seed)
    definition |= describe({"gap_kwargs": gap_kwargs or {}, "metrics": metrics})
    folder = StudyFolder(out)
    if not folder.finished():  # to refuse before the folder is made
        _plan(Design([*cells.values()], is_ablation), given, descriptive)
    with folder.locked():
        design, old = folder.extendable(definition, cells)
        design, looks = _plan(replace(design, margin=margin), given, descriptive)
        new = {name: fingerprint(run.arm, metrics) for name, run in firsts.items()}
        if old and not old.keys() & new.keys():
            new |= _old_arm_now(design.cells[0], base, VARIANTS if is_ablation else variants, metrics)
        for name in old.keys() & new.keys() or old:
            check_unchanged(old[name], new.get(name), folder.path, resume)
        for name, run in firsts.items():
            identity = [definition, cells[name].config, new[name]["parts"], (new[name]["trial"] or [])[:5]]
            held_to, checkpoints = None if resume else new[name], folder.checkpoints(identity)
            firsts[name] = replace(run, fingerprint=held_to, keeps_model=keep_models, checkpoints=checkpoints)

        runner = partial(
            execute, jobs=jobs, dask=dask, populations=populations, progress_bar=progress_bar, pool=uuid4()
        )
        wanted, planned = set(firsts), set()
        print(_opening_words(design, looks, len(firsts)), file=sys.stderr)
        for look in looks:
            # Seed by seed, so that an interrupted study is balanced.
            starts = [run for name, run in firsts.items() if name in wanted]
            runs = [replace(run, seed=first_seed + index) for index in range(look) for run in starts]
            planned |= {run.name for run in runs}
            folder.save_study(definition, base.config.origin, design, planned, old | new)
            _complete(folder, runs, look, runner)
            results = Results(folder.path)
            if not (wanted := design.open_arms(results.by_seed("score"), look)):
                break
        folder.drop_checkpoints()
        write_report(results)
    return results


def ablate(
    env: Env, out: str | os.PathLike, *, variants: Sequence[str] = tuple(VARIANTS), **options: Any
) -> Results:
    """Find out whether Double and Dueling help: :func:`compare` on DQN, Double, Dueling and both.

    :param variants: Any of ``"dqn"``, ``"double"``, ``"dueling"`` and ``"both"``.
    :param options: As for :func:`compare`, but a study that is too small for a verdict runs by default.
    """
    check_names(as_list(variants) or [""], VARIANTS, "variant")
    arms = {name: VARIANTS[name] for name in as_list(variants)}
    options.setdefault("descriptive", True)
    return compare(env, arms, out, **options)


def _looks(seeds: int | None, max_seeds: int | None) -> list[int]:
    """Those that the user asked for, if any."""
    if seeds is None:
        return [] if max_seeds is None else looks_up_to(count(1).check("max_seeds", max_seeds))
    if max_seeds is not None:
        raise ValueError("Give seeds to run exactly that many, or max_seeds to stop sooner, but not both.")
    return [count(1).check("seeds", seeds)]


def _try_out(run: Run) -> bool:
    """Whether the run's model has a gap. What it or its env refuses is said once, before any run starts."""
    run.config.make_callbacks()
    with private_rngs(0, CPU), closing(run.config.make_env(0)) as env:
        return has_gap(run.make_model(env))


def _plan(design: Design, given: list[int], descriptive: bool) -> tuple[Design, list[int]]:
    """The design with this call's looks, and those looks. Ones that cannot reach a verdict are refused."""
    *early, last = given or looks_up_to(min(design.budget(), MAX_RUNS // len(design.cells)))
    planned = design.with_looks([*early, last])
    if descriptive or planned.can_decide(last):
        return planned, [look for look in early if look in planned.looks or not design.questions] + [last]
    remedy = "or add --descriptive (descriptive=True) for a report without verdicts"
    if not design.questions:
        raise ValueError(f"There is nothing to compare: give two arms or two swept values, {remedy}.")
    enough = next(more for more in range(last + 1, MAX_RUNS) if design.with_looks([more]).can_decide(more))
    raise ValueError(
        f"With {last} seeds, luck could explain any outcome of this study. Use at least {enough}, "
        f"leave seeds out to add them until there is a verdict, {remedy}."
    )


def _old_arm_now(
    cell: Cell, base: Base, variants: Mapping[str, Mapping], metrics: Callable[[], Metrics] | None
) -> dict[str, Fingerprint]:
    """For a call that repeats none of the folder's arms: one of them built again, if it can be."""
    if cell.variant not in variants or "#" in cell.swept:
        return {}
    values = {key: read_value(text) for key, text in cell.values.items()}
    return {cell.arm: fingerprint(base.arm(variants[cell.variant], values), metrics)}


def _opening_words(design: Design, looks: list[int], arms: int) -> str:
    if not design.can_decide(looks[-1]):
        return "This study is too small for a verdict, so it only reports the scores."
    return (
        f"Testing for a difference after {', '.join(map(str, looks))} seeds: at most {arms * looks[-1]:,} "
        "runs."
    )


def _complete(folder: StudyFolder, runs: list[Run], look: int, runner: Callable) -> None:
    finished = folder.finished()
    lacks_model = {run.name for run in runs if run.keeps_model and not folder.model_file(run.name).exists()}
    left = [run for run in runs if run.name not in finished or run.name in lacks_model]
    reused = f"Reused {len(runs) - len(left)} finished runs"
    print(f"Seeds: {look}. {reused}, and {len(left)} are left to run.", file=sys.stderr)
    with closing(runner(left)) as outcomes:
        for name, outcome in outcomes:
            folder.save_outcome(name, outcome)
            if isinstance(outcome, dict):
                write_events(folder.path, name, outcome)
