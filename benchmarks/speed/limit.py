"""The speed at which nothing would be left but the matrix products and the env."""

import time
import timeit

import numpy as np
import torch as th
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.contenders import build_ours
from benchmarks.speed.workloads import Workload
from sb3_double_dueling.sb3.patches import patched


def peak_flops(device: str) -> float:
    """Of one large float32 matrix product."""
    size = 1024 if device == "cpu" else 8192
    matrix = th.randn(size, size, device=device)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=5))


def limit(workload: Workload, device: str) -> float:
    """Env steps per second, with every product of ``learn()`` at the peak rate."""
    model = build_ours(workload, device, compile=False, learning_starts=0)
    cycle = model.train_freq.frequency * workload.n_envs
    with FlopCounterMode(display=False) as counter:
        model.learn(cycle)
    steps = max(workload.steps // workload.n_envs, 300)
    actions = np.random.default_rng(0).integers(model.action_space.n, size=(steps, workload.n_envs))
    start = time.perf_counter()
    with patched(model.env, model.collector.check, masking=False):
        for row in actions:
            model.env.step(row)
    env_seconds = (time.perf_counter() - start) / actions.size
    return 1 / (counter.get_total_flops() / cycle / peak_flops(device) + env_seconds)
