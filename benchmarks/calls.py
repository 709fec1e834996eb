"""Milliseconds for the calls other than learn(), beside the simple subclass and SB3's DQN."""

import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import DQN

from benchmarks.speed.contenders import SimpleSubclass, build
from benchmarks.speed.workloads import MAIN
from sb3_double_dueling import DoubleDuelingDQN

CLASSES = {"SB3": DQN, "simple subclass": SimpleSubclass, "ours": DoubleDuelingDQN}


def row(name: str, calls: list[Callable[[], Any]], number: int, rounds: int = 7) -> None:
    times = [[timeit.timeit(call, number=number) / number * 1e3 for call in calls] for _ in range(rounds)]
    cells = [f"{statistics.median(column):.4g}" for column in zip(*times, strict=True)]
    print(f"| {name} | {' | '.join(cells)} |")


def compare(key: str, folder: str) -> None:
    models = [build(cls, MAIN[key], "cpu").learn(120) for cls in CLASSES.values()]
    for size in (1, 256):
        obs = np.repeat(models[0]._last_obs, size, axis=0)
        row(
            f"{key}: predict {size}",
            [lambda m=m, obs=obs: m.predict(obs, deterministic=True) for m in models],
            200 // size + 1,
        )
    paths = {model: f"{folder}/{type(model).__name__}" for model in models}
    row(f"{key}: save", [lambda m=m: m.save(paths[m]) for m in models], 1)
    row(f"{key}: load", [lambda m=m: type(m).load(paths[m], device="cpu") for m in models], 1)


def main() -> None:
    th.set_num_threads(1)
    print(f"| ms | {' | '.join(CLASSES)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for key in ("cartpole-default", "atari"):
            compare(key, folder)
    imports = ["from stable_baselines3 import DQN"] * 2 + ["from sb3_double_dueling import DoubleDuelingDQN"]
    row(
        "import",
        [lambda line=line: subprocess.run([sys.executable, "-c", line], check=True) for line in imports],
        1,
        3,
    )


if __name__ == "__main__":
    main()
