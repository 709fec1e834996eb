"""Env steps per second of learn(), at the final epsilon. The contenders take turns; medians are shown."""

import argparse
import os
import statistics
import time
from importlib.util import find_spec

import torch as th

from benchmarks.speed import print_table
from benchmarks.speed.contenders import CONTENDERS, PEERS
from benchmarks.speed.limit import limit
from benchmarks.speed.workloads import MAIN, WIDE, Workload

WARM_UP_STEPS = 200


def measure(workload: Workload, names: list[str], rounds: int, device: str) -> dict[str, float]:
    """Each contender's median speed."""
    agents, speeds = {}, {name: [] for name in names}
    for name in names:
        if (advance := CONTENDERS[name](workload, device)) is not None:
            advance(max(WARM_UP_STEPS * workload.n_envs, 2 * workload.settings.get("train_freq", 4)))
            agents[name] = advance
    for _ in range(rounds):
        for name, advance in agents.items():
            start = time.perf_counter()
            advance(workload.steps)
            speeds[name].append(workload.steps / (time.perf_counter() - start))
    return {name: statistics.median(speeds[name]) for name in agents}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {[*MAIN, *WIDE]} (default: the first five)")
    parser.add_argument("--wide", action="store_true", help="time the other settings and each feature")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), help="besides SB3")
    parser.add_argument("--threads", type=int, help="cores to use (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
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

    rows = {}
    for key in args.workloads or (WIDE if args.wide else MAIN):
        workload = (MAIN | WIDE)[key]
        speeds = measure(workload, names, args.rounds, args.device) | {"limit": limit(workload, args.device)}
        ratios = {name: f"{speed / speeds['SB3']:.2f}x" for name, speed in speeds.items()}
        rows[key] = ratios | {"SB3": f"{speeds['SB3']:,.0f}"}
    print(f"{args.device}, {th.get_num_threads()} thread(s), torch {th.__version__}")
    print_table("Steps per second", rows)


if __name__ == "__main__":
    main()
