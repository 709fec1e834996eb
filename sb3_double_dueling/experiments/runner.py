"""Execute runs on this machine's cores or on a Dask cluster, and yield each as it ends."""

import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.externals.loky import BrokenProcessPool
from joblib.parallel import get_active_backend

from sb3_double_dueling.experiments.planning import plan
from sb3_double_dueling.experiments.progress import Progress
from sb3_double_dueling.experiments.run import Outcome, Run
from sb3_double_dueling.experiments.worker import Job, attempt

#: Gives each job's place in the list, and what :func:`attempt` returned or else how its process failed.
Executor = Callable[[list[Job]], Iterator[tuple[int, list[Outcome] | str]]]


def count_workers(jobs: int, dask: str | None = None) -> int:
    """How many processes :func:`execute` would use."""
    if jobs == 0:
        raise ValueError("jobs must be a number of processes, or -1 for one per core.")
    if address := _scheduler(dask):
        with _dask_client(address) as client:
            return len(client.nthreads()) or 1
    with parallel_config("loky"):  # another active backend would count its own workers
        return effective_n_jobs(jobs)


def _scheduler(dask: str | None) -> str | None:
    """The address given, or else that of joblib's Dask backend, if it is active."""
    client = getattr(get_active_backend()[0], "client", None)
    return dask or (client.scheduler.address if client else None)


def execute(
    runs: Sequence[Run],
    jobs: int = -1,
    dask: str | None = None,
    populations: bool = True,
    progress_bar: bool = False,
    pool: Hashable = None,
) -> Generator[Outcome, None, None]:
    """The runs of a population that fails as a whole are repeated one by one.

    :param jobs: How many processes, as in joblib: -1 is one a core, and 1 stays in this process.
    :param dask: The address of a scheduler, whose workers are used instead.
    :param populations: Whether runs may train together.
    :param pool: Calls that give the same one share their processes, which take seconds to start.
    """
    if not runs:
        return
    with ExitStack() as opened:
        workers = count_workers(jobs, dask)
        executor: Executor = partial(_locally, workers, pool or uuid4())
        if dask := _scheduler(dask):
            executor = partial(_on_dask, opened.enter_context(_dask_client(dask)))
            runs = [replace(run, checkpoints=None) for run in runs]  # no disk is shared
        pending = plan(runs, workers, not dask) if populations else Job([*runs]).split("populations=False")
        progress = opened.enter_context(Progress(len(runs))) if progress_bar else None
        while pending:
            started, pending = pending, []
            if progress and not dask:
                started = [job._replace(share=progress.share(i)) for i, job in enumerate(started)]
            for index, result in executor(started):
                if not isinstance(result, str):
                    outcomes = result
                elif (job := started[index]).alone:
                    outcomes = [(job.runs[0].name, result)]
                else:
                    pending += job.split(f"its population failed: {result.splitlines()[0]}")
                    outcomes = []
                if progress:
                    progress.end(index, len(outcomes))
                yield from outcomes


def _locally(workers: int, pool: Hashable, jobs: list[Job]) -> Iterator[tuple[int, list[Outcome] | str]]:
    pending = dict(enumerate(jobs))
    while pending:
        try:
            for index, result in _in_pool(dict(pending), workers, pool):
                del pending[index]
                yield index, result
        except BrokenProcessPool:
            # A dead worker takes the pool down. Repeat the jobs in progress one by one to find the cause.
            for index in list(pending)[:workers]:
                try:
                    yield from _in_pool({index: pending.pop(index)}, workers, pool)
                except BrokenProcessPool as error:
                    yield index, f"Its process died: a crash, or too little memory.\n{error}"


def _numbered(index: int, job: Job) -> tuple[int, list[Outcome] | str]:
    return index, attempt(job)


def _in_pool(jobs: dict[int, Job], workers: int, pool: Hashable) -> Iterator[tuple[int, list[Outcome] | str]]:
    # A new pool makes joblib start new workers. Old ones would keep the user's modules as they once were.
    start = {"initializer": _end_with_parent, "initargs": (os.getpid(), pool)}
    with parallel_config("loky", inner_max_num_threads=1, **start):
        # Batches of one, so that no finished run waits unsaved for another.
        parallel = Parallel(workers, batch_size=1, return_as="generator_unordered")
        return parallel(delayed(_numbered)(index, job) for index, job in jobs.items())


def _end_with_parent(parent: int, _pool: Hashable) -> None:
    """In a worker. Whatever signal ends the study, its runs could not be saved any more."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _dask_client(address: str) -> Any:
    """Dask's own client, because joblib would run the study here if the cluster had one thread."""
    try:
        import distributed
    except ImportError as error:
        raise ValueError('A cluster needs Dask: pip install "sb3-double-dueling[dask]"') from error
    return distributed.Client(address, set_as_default=False)


def _on_dask(client: Any, jobs: list[Job]) -> Iterator[tuple[int, list[Outcome] | str]]:
    """Results come back over the network, and the scheduler repeats the jobs of a worker that dies."""
    from distributed import as_completed

    places = {client.submit(partial(attempt, job), pure=False): index for index, job in enumerate(jobs)}
    for future in as_completed(places, loop=client.loop):
        try:
            result = future.result()
        except Exception as error:  # killed too many workers, or could not be loaded by one
            result = f"{type(error).__name__}: {error}"
        future.release()  # or the scheduler would run it again when the worker with the result dies
        yield places[future], result
