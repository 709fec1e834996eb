"""Are there better settings for this env?"""

import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import uuid4

from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.common.rules import count, real
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import load_config
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.names import parameters
from sb3_double_dueling.experiments.arms import Arm, Base, Env
from sb3_double_dueling.experiments.comparison import compare
from sb3_double_dueling.experiments.design import FIRST_LOOK
from sb3_double_dueling.experiments.fingerprint import fingerprint
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.runner import count_workers, execute
from sb3_double_dueling.experiments.tuning import clock
from sb3_double_dueling.experiments.tuning.default_space import default_space
from sb3_double_dueling.experiments.tuning.folder import Plan, SearchFolder
from sb3_double_dueling.experiments.tuning.report import trials_table, write_report
from sb3_double_dueling.experiments.tuning.result import START, TUNED, Tuning, Verdict
from sb3_double_dueling.experiments.tuning.search import Search
from sb3_double_dueling.experiments.tuning.settings_file import write_settings
from sb3_double_dueling.experiments.tuning.space import read_space
from sb3_double_dueling.experiments.tuning.trials import MAX_TRIALS, SEED_BLOCK, Trials, make_run, measuring

DEFAULT_TRIALS = 50


@private_rngs(0, CPU)  # each model that is built seeds the global generators
def tune(
    env: Env,
    out: str | os.PathLike,
    trials: int | None = None,
    *,
    minutes: float | None = None,
    space: Mapping[str, Any] | str | os.PathLike | None = None,
    steps: int | None = None,
    hyperparams: str | os.PathLike | Mapping[str, Any] | None = None,
    max_seeds: int = 40,
    first_seed: int = 1_000,
    gap_kwargs: Mapping[str, Any] | None = None,
    resume: bool = False,
    populations: bool = True,
    jobs: int = -1,
    dask: str | None = None,
    progress_bar: bool = True,
    **config_kwargs: Any,
) -> Tuning:
    """Tune hyperparameters with Optuna, check the winner on fresh seeds, and write ``best.yml``.

    That file holds the starting hyperparameters unless the winner is ahead of them on those seeds. Call this
    again to finish an interrupted search, or with higher limits to extend it. The arguments that are not
    listed here are as in ``compare``.

    :param out: A new or empty folder, or one that holds this same search.
    :param trials: The total number of trials, of which the first has the starting hyperparameters. By default
        50, or what ``minutes`` allows.
    :param minutes: The total time budget, over all calls with this folder.
    :param space: The search space: a dict or a YAML file that gives each hyperparameter a list of values, or
        a range like ``{"low": 1e-4, "high": 1e-2, "log": True}``. By default, values near the recipe's and
        the starting ones.
    :param hyperparams: The starting hyperparameters. By default the env's preset if there is one, and
        otherwise the general-purpose recipe.
    :param max_seeds: The maximum number of fresh seeds for the final comparison.
    :param first_seed: The lowest seed to use, so that the usual small seeds stay unused. It also seeds
        Optuna.
    """
    started = clock.now()
    check_names(config_kwargs, [*parameters(tune), *list(parameters(load_config))[2:]], "argument")
    trials = DEFAULT_TRIALS if trials is None and minutes is None else trials
    trials = None if trials is None else count(2, MAX_TRIALS).check("trials", trials)
    minutes = None if minutes is None else float(real(0).check("minutes", minutes))
    max_seeds = count(FIRST_LOOK, SEED_BLOCK).check("max_seeds", max_seeds)
    first_seed, given = count(0, 10**6).check("first_seed", first_seed), dict(gap_kwargs or {})
    workers = count_workers(jobs, dask)

    base = Base(env, hyperparams, config_kwargs, steps, False)
    start = base.config.resolved()
    start.make_callbacks()
    chosen = default_space(start) if space is None else read_space(start, space)
    definition = base.to_record() | describe({"hyperparams": start.hyperparams, "gap_kwargs": given})
    definition["first_seed"] = first_seed
    definition["space"] = {key: axis.to_record() for key, axis in chosen.axes.items()}
    run_of = partial(make_run, chosen, evaluations=1, given=given)
    clock_for = partial(clock.Clock, minutes=minutes, workers=workers, started=started, run_of=run_of)
    run_of({})  # to refuse bad gap_kwargs

    folder, new = SearchFolder(out), Plan(definition, fingerprint(Arm(start), None))
    if not folder.finished():  # to refuse before the folder is made
        clock_for(new).check_enough(chosen.guesses[0])
    options: dict[str, Any] = dict(jobs=jobs, dask=dask, populations=populations, progress_bar=progress_bar)
    with folder.locked():
        plan = folder.plan(new, resume)
        runs = Trials(chosen, folder, plan, clock_for(plan), given, partial(execute, pool=uuid4(), **options))
        search = Search(runs, trials, minutes, max_seeds)
        search.run_trials()
        verdict = None
        if winner := search.choose_winner(plan.kept):
            options["resume"] = resume
            verdict = _judge(search, winner, measuring(base.steps, 1, 0.01) | given, options)
        return _conclude(runs, verdict)


def _judge(search: Search, winner: int, gap_kwargs: dict[str, Any], options: dict[str, Any]) -> Verdict:
    space, (first_seed, record) = search.space, search.plan_comparison(winner)
    print(f"Trial {winner} won. Comparing it with the starting settings on fresh seeds.", file=sys.stderr)
    results = compare(
        space.start.env,
        {TUNED: space.settings(search.plan.trials[winner]), START: space.settings(space.guesses[0])},
        search.trials.folder.comparison(winner),
        first_seed=first_seed,
        descriptive=True,
        hyperparams=space.start.hyperparams,
        algo=space.start.algo,
        imports=space.start.imports,
        evaluations=1,
        gap_kwargs=gap_kwargs,
        **record["seeds"] | options,
    )
    verdict = Verdict(winner, results)
    is_settled = verdict.is_better or (verdict.effect and verdict.effect.decided)
    record["found"] = verdict.is_better if is_settled else None
    record["ahead"] = verdict.is_ahead
    return verdict


def _conclude(runs: Trials, verdict: Verdict | None) -> Tuning:
    space, plan, folder = runs.space, runs.plan, runs.folder
    kept = verdict if verdict and verdict.trial == plan.kept else None
    if plan.kept and not kept:
        kept = Verdict(plan.kept, Results(folder.comparison(plan.kept)))
    if verdict:
        comment = f"Trial {verdict.trial}. {verdict.headline}"
        write_settings(folder.path / "winner.yml", space.config(plan.trials[verdict.trial]), comment)
    best = plan.trials[kept.trial] if kept else {}
    comment = (
        f"{kept.headline} {kept.detail}"
        if kept
        else "The starting settings: no trial was shown to be better."
    )
    missing = write_settings(folder.path / "best.yml", config := space.config(best), comment)
    plan.seconds_at_verdict = runs.clock.spent
    runs.save()
    folder.drop_checkpoints()
    tuning = Tuning(
        path=folder.path,
        verdict=verdict,
        kept=kept,
        settings=config.hyperparams,
        changes=space.changes(best),
        missing=missing,
        trials=trials_table(runs),
        failures=runs.failures,
        minutes=plan.seconds / 60,
    )
    write_report(tuning, runs)
    return tuning
