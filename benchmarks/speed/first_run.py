"""A user's first run at SB3's defaults, on one core: a new process, empty caches and no compiler."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec

from benchmarks.speed import print_table

#: The module of each contender, and its class. Tianshou has no such class.
CONTENDERS = {
    "SB3": ("stable_baselines3", "DQN"),
    "ours": ("sb3_double_dueling", "DoubleDuelingDQN"),
    "SBX": ("sbx", "DQN"),
    "Tianshou": ("tianshou", None),
}
#: The env, the steps and the layers.
RUNS = {
    "CartPole, 20,000 steps": ("CartPole-v1", 20_000, [64, 64]),
    "CartPole, 100,000 steps": ("CartPole-v1", 100_000, [64, 64]),
    "CartPole, [256, 256], 20,000 steps": ("CartPole-v1", 20_000, [256, 256]),
    "Acrobot, [128, 128, 128], 20,000 steps": ("Acrobot-v1", 20_000, [128, 128, 128]),
}


def train(name: str, run: str) -> None:
    """In the new process. It imports only what this contender's user would."""
    (module, cls), (env, steps, layers) = CONTENDERS[name], RUNS[run]
    options = {"policy_kwargs": {"net_arch": layers}}
    if cls is None:
        from benchmarks.speed.contenders import tianshou
        from benchmarks.speed.workloads import Workload

        learn = tianshou(Workload(env, steps, settings=options), "cpu")
    else:
        learn = getattr(import_module(module), cls)("MlpPolicy", env, seed=0, device="cpu", **options).learn
    start = time.perf_counter()
    learn(steps)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([time.perf_counter() - start, megabytes]))


def measure(name: str, run: str) -> tuple[float, float, float]:
    """The seconds of learn(), those of the whole process, and its peak memory."""
    with tempfile.TemporaryDirectory() as empty:
        folders = dict.fromkeys(["PATH", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "TMPDIR"], empty)
        variables = os.environ | folders | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
        # Matplotlib, which SB3 imports, would otherwise list the machine's fonts anew.
        variables["MPLCONFIGDIR"] = import_module("matplotlib").get_cachedir()
        script = f"from benchmarks.speed.first_run import train; train({name!r}, {run!r})"
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    learning, megabytes = json.loads(output.splitlines()[-1])
    return learning, time.perf_counter() - start, megabytes


def main() -> None:
    installed = [name for name, (module, _) in CONTENDERS.items() if find_spec(module)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.first_run", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed, help="besides SB3")
    names = list(dict.fromkeys(["SB3", *parser.parse_args().contenders]))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])  # JAX has no setting for its threads
    results = {run: {name: measure(name, run) for name in names} for run in RUNS}
    for column, title in enumerate(["Seconds of learn()", "Seconds of the whole process"]):
        rows = {
            run: {name: f"{x[column]:.1f} ({row['SB3'][column] / x[column]:.2f}x)" for name, x in row.items()}
            for run, row in results.items()
        }
        print_table(title, rows)
    print_table(
        "Peak MB", {run: {name: f"{x[2]:.0f}" for name, x in row.items()} for run, row in results.items()}
    )


if __name__ == "__main__":
    main()
