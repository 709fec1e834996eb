"""Memory, file size, and add and sample times on real Atari frames, and what priorities cost.

A recording of random Pong is played into each buffer, again from its start when it runs out. Frames are
shared only between neighbouring steps, so the repeats save nothing. Needs Linux, and 10 GB of free memory.
"""

import argparse
import multiprocessing
import pickle
import resource
import statistics
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.speed.contenders import build_ours
from benchmarks.speed.workloads import MAIN
from sb3_double_dueling.replay import TransitionBuffer
from sb3_double_dueling.training.collector import with_final_observations

BUFFERS: dict[str, tuple[type, dict[str, Any]]] = {
    "ours": (TransitionBuffer, {}),
    "SB3": (ReplayBuffer, {}),
    "SB3, optimize_memory_usage": (
        ReplayBuffer,
        {"optimize_memory_usage": True, "handle_timeout_termination": False},
    ),
}
STACK_BYTES = 4 * 84 * 84


def record(n_steps: int) -> list[tuple[Any, ...]]:
    env, steps = MAIN["atari"].make_env(), []
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(n_steps):
        action = np.array([env.action_space.sample()])
        new_obs, rewards, dones, infos = env.step(action)
        pair = (obs, with_final_observations(new_obs, dones, infos))
        steps.append(
            (*(stack.transpose(0, 3, 1, 2) for stack in pair), action, rewards, dones, [{}])
        )  # as SB3 gives them
        obs = new_obs
    return steps


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class CountingFile:
    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def measure(name: str, size: int, steps: list[tuple[Any, ...]]) -> None:
    cls, options = BUFFERS[name]
    before = resident_bytes()
    buffer = cls(size, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), "cpu", **options)
    start = time.perf_counter()
    for index in range(size):
        buffer.add(*steps[index % len(steps)])
    add, memory = (time.perf_counter() - start) / size, resident_bytes() - before
    sample = statistics.median(timeit.repeat(lambda: buffer.sample(32), number=1, repeat=1000))
    pickle.dump(buffer, file := CountingFile(), pickle.HIGHEST_PROTOCOL)
    cells = f"{memory / 1e9:.2f} | {file.size / 1e9:.2f} | {add * 1e6:.0f} | {sample * 1e6:.0f}"
    print(f"| {size:,} | {name} | {cells} |", flush=True)


def priority_cost(size: int = 1_000_000) -> None:
    models, rng = [], np.random.default_rng(0)
    for prioritized in (False, True):
        model = build_ours(
            MAIN["cartpole-zoo"], "cpu", buffer_size=size, prioritized_replay=prioritized, compile=True
        )
        buffer = model.learn(512).replay_buffer
        for array in (buffer.observations, buffer.next_observations):
            array[:] = rng.normal(size=array.shape)
        buffer.full = True
        if prioritized:
            buffer.sampler.restore(rng.exponential(size=size).astype(np.float32), 10.0)
        models.append(model)
    rounds = [
        [timeit.timeit(lambda m=m: m.train(128, 64), number=1) / 128 for m in models] for _ in range(15)
    ]
    plain, prioritized = (statistics.median(column) * 1e6 for column in zip(*rounds, strict=True))
    print(
        f"\nA compiled [256, 256] update at batch 64, {size:,} transitions: {plain:.0f} us uniform, ", end=""
    )
    print(f"{prioritized:.0f} us with priorities ({prioritized / plain - 1:+.0%}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--recording", type=int, default=10_000, help="steps of Pong to record")
    parser.add_argument("--memory", type=float, default=16, help="GB that a buffer may take")
    args = parser.parse_args()
    th.set_num_threads(1)
    steps = record(args.recording) if args.sizes else []
    print("| Transitions | Buffer | Memory, GB | File, GB | add, us | sample(32), us |")
    print("|---|---|---|---|---|---|")
    for size in args.sizes:
        for name, (cls, options) in BUFFERS.items():
            needed = size * STACK_BYTES * (1 if options else 2) / 1e9
            if cls is ReplayBuffer and needed > args.memory:
                print(f"| {size:,} | {name} | not run: its arrays are {needed:.1f} | | | |", flush=True)
                continue
            # A process of its own starts with no memory that another buffer freed.
            process = multiprocessing.get_context("fork").Process(target=measure, args=(name, size, steps))
            process.start()
            process.join()
    priority_cost()


if __name__ == "__main__":
    main()
