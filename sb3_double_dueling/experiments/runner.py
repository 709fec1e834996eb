"""Execute runs on this machine's cores or on a Dask cluster, and yield each as it ends."""

import os
import threading
import time
from collections.abc import Generator, Iterator, Sequence

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.externals.loky import BrokenProcessPool

from sb3_double_dueling.experiments.run import Outcome, Run, attempt


def run_locally(runs: Sequence[Run], jobs: int) -> Generator[Outcome, None, None]:
    """``jobs`` runs at once, as in joblib: -1 is one a core, and 1 stays in this process."""
    jobs = effective_n_jobs(jobs)
    pending = {run.name: run for run in runs}
    while pending:
        try:
            for outcome in _in_pool(list(pending.values()), jobs):
                del pending[outcome[0]]
                yield outcome
        except BrokenProcessPool:
            # A dead worker takes the pool down. Repeat the runs in progress one by one to find the cause.
            for name in list(pending)[:jobs]:
                try:
                    yield from _in_pool([pending.pop(name)], jobs)
                except BrokenProcessPool as error:
                    yield name, f"{error}\nIts process died: a crash, or too little memory."


def _in_pool(runs: Sequence[Run], jobs: int) -> Iterator[Outcome]:
    # The time makes joblib start new workers. Old ones would keep the user's modules as they once were.
    start = {"initializer": _end_with_parent, "initargs": (os.getpid(), time.time())}
    with parallel_config("loky", inner_max_num_threads=1, **start):
        # Batches of one, so that no finished run waits unsaved for another.
        parallel = Parallel(jobs, batch_size=1, return_as="generator_unordered")
        return parallel(delayed(attempt)(run) for run in runs)


def _end_with_parent(parent: int, _started: float) -> None:
    """In a worker. Whatever signal ends the study, its runs could not be saved any more."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def run_on_dask(runs: Sequence[Run], address: str) -> Generator[Outcome, None, None]:
    """Results come back over the network, and the scheduler repeats the runs of a worker that dies.

    This uses Dask's own client, because joblib would run the study here if the cluster had one thread.
    """
    try:
        import distributed
    except ImportError as error:
        raise ValueError('A cluster needs Dask: pip install "sb3-double-dueling[dask]"') from error

    with distributed.Client(address, set_as_default=False) as client:
        names = {client.submit(attempt, run, pure=False): run.name for run in runs}
        for future in distributed.as_completed(names, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:  # killed too many workers, or could not be loaded by one
                outcome = names[future], f"{type(error).__name__}: {error}"
            future.release()  # or the scheduler would run it again when the worker with the result dies
            yield outcome
