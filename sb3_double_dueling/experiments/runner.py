"""Execute runs on this machine's cores or on a Dask cluster, and yield each as it ends."""

from collections.abc import Generator, Iterator, Sequence

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.externals.loky import BrokenProcessPool

from sb3_double_dueling.experiments.run import Outcome, Run, attempt


def run_locally(runs: Sequence[Run], jobs: int) -> Generator[Outcome, None, None]:
    """
    :param jobs: How many runs at once, as in joblib: -1 is one a core, and 1 stays in this process.
    """
    jobs = effective_n_jobs(jobs)
    pending = {run.name: run for run in runs}
    while pending:
        try:
            for outcome in _in_pool(list(pending.values()), jobs):
                del pending[outcome.name]
                yield outcome
        except BrokenProcessPool:
            # A dead worker takes the pool down. Repeat the runs in progress one by one to find the cause.
            for name in list(pending)[:jobs]:
                try:
                    yield from _in_pool([pending.pop(name)], jobs)
                except BrokenProcessPool as error:
                    yield Outcome(name, error=f"{error}\nIts process died: a crash, or too little memory.")


def _in_pool(runs: Sequence[Run], jobs: int) -> Iterator[Outcome]:
    with parallel_config("loky", inner_max_num_threads=1):
        # Batches of one, so that no finished run waits unsaved for another.
        parallel = Parallel(jobs, batch_size=1, return_as="generator_unordered")
        return parallel(delayed(attempt)(run) for run in runs)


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
                yield future.result()
            except Exception as error:  # killed too many workers, or could not be loaded by one
                yield Outcome(names[future], error=f"{type(error).__name__}: {error}")
