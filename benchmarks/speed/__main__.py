"""Env steps per second of learn(), at the final epsilon. The contenders take turns; medians are shown."""

import argparse
import os
import statistics
import tempfile
import time
from importlib.util import find_spec

import torch as th

from benchmarks.speed.contenders import CONTENDERS, build_ours
from benchmarks.speed.limit import limit
from benchmarks.speed.workloads import MAIN, WIDE, Workload

PEERS = {"SBX": "sbx", "Tianshou": "tianshou"}
WARM_UP_STEPS = 200


def measure(
    workload: Workload, names: list[str], rounds: int, device: str
) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's median speed, and the seconds that it loses before it reaches that speed."""
    agents, first_seconds, speeds = {}, {}, {name: [] for name in names}
    first_steps = max(WARM_UP_STEPS * workload.n_envs, 2 * workload.settings.get("train_freq", 4))
    for name in names:
        start = time.perf_counter()
        if (advance := CONTENDERS[name](workload, device)) is not None:
            advance(first_steps)
            agents[name], first_seconds[name] = advance, time.perf_counter() - start
    for _ in range(rounds):
        for name, advance in agents.items():
            start = time.perf_counter()
            advance(workload.steps)
            speeds[name].append(workload.steps / (time.perf_counter() - start))
    medians = {name: statistics.median(speeds[name]) for name in agents}
    return medians, {name: max(first_seconds[name] - first_steps / medians[name], 0) for name in agents}


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.get(column, '') for column in columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {[*MAIN, *WIDE]} (default: the first five)")
    parser.add_argument("--wide", action="store_true", help="time the other settings and each feature")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), help="besides SB3")
    parser.add_argument("--threads", type=int, help="cores to use (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cold", action="store_true", help="start with empty compiler caches")
    args = parser.parse_args()
    if args.threads:
        th.set_num_threads(args.threads)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])  # JAX has no such setting
    os.environ.setdefault("JAX_PLATFORMS", args.device)
    names = args.contenders or [
        name
        for name in CONTENDERS
        if "bfloat16" not in name and (name not in PEERS or (find_spec(PEERS[name]) and not args.wide))
    ]
    names = list(dict.fromkeys(["SB3", *names]))

    speed_rows, time_rows = {}, {}
    with tempfile.TemporaryDirectory() as caches:
        if args.cold:
            os.environ.update(XDG_CACHE_HOME=caches, TORCHINDUCTOR_CACHE_DIR=caches)
        for key in args.workloads or (WIDE if args.wide else MAIN):
            workload = (MAIN | WIDE)[key]
            planned = build_ours(workload, args.device).learn(workload.run_length, lambda *_: False)
            speeds, start_ups = measure(workload, names, args.rounds, args.device)
            stock = speeds["SB3"]
            speeds["limit"] = limit(workload, args.device)
            speed_rows[key] = {name: f"{speed / stock:.2f}x" for name, speed in speeds.items()} | {
                "SB3": f"{stock:,.0f}"
            }
            time_rows[key] = {
                "Steps": f"{workload.run_length:,}",
                "auto compiles": "yes" if planned.backend.name != "eager" else "no",
            }
            for name, seconds in start_ups.items():
                time_rows[key][name] = f"{seconds + workload.run_length / speeds[name]:,.0f} ({seconds:.1f})"
    print(f"{args.device}, {th.get_num_threads()} thread(s), torch {th.__version__}")
    print_table("Steps per second", speed_rows)
    print_table("Seconds for a run at that speed (of which start-up)", time_rows)


if __name__ == "__main__":
    main()
