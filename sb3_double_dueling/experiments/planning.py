"""Which runs train together, and on which device. It goes by rough estimates of time and memory."""

import math
import time
from collections.abc import Hashable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle
import joblib
import numpy as np
import psutil
import torch as th
from torch.utils.flop_counter import FlopCounterMode

from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.experiments.run import Run
from sb3_double_dueling.experiments.worker import Job
from sb3_double_dueling.gap.trials import random_play, share_state
from sb3_double_dueling.sb3.lockstep import obstacle
from sb3_double_dueling.training.population import SCALARS, buffer_rows

#: A population is saved when it ends, so this is about the most that an interruption loses.
MOST_SECONDS = 240
#: More members than this gain nothing on a CPU, as they no longer fit in its cache.
MOST_MEMBERS = {"cpu": 64, "cuda": 256}
# A core's seconds for an update beside its arithmetic, and for an operation of that arithmetic.
_UPDATE_SECONDS, _FLOP_SECONDS = 50e-6, 1 / 40e9
# The workers take turns on a GPU: the seconds of one turn, and the bytes of one worker's context.
_GPU_TURN, _GPU_CONTEXT = 1e-3, 1e9


class _Cost(NamedTuple):
    """Of one member."""

    #: Runs with equal keys can be stacked.
    key: Hashable
    #: What the user has set, or None.
    device: str | None
    has_convolutions: bool
    updates: float
    host_seconds: float
    arithmetic_seconds: float
    buffer_bytes: float
    network_bytes: float

    def seconds(self, device: str) -> float:
        return self.host_seconds + self.arithmetic_seconds * (device == "cpu")


def plan(runs: Sequence[Run], workers: int, local: bool = True) -> list[Job]:
    """Jobs for this many workers, in the order in which to start them.

    :param local: Whether they run on this machine, and so may use its GPU.
    """
    costs: dict[int, _Cost | str] = {}
    singles: list[Job] = []
    alike: dict[Hashable, tuple[_Cost, list[Run]]] = {}
    memory = psutil.virtual_memory().available / 2 / min(workers, joblib.cpu_count())
    for run in runs:
        if id(run.arm) not in costs:
            costs[id(run.arm)] = _cost(run)
        if isinstance(cost := costs[id(run.arm)], str):
            singles.append(Job([run], alone=cost))
        else:
            alike.setdefault(cost.key, (cost, []))[1].append(run)

    groups = []
    for cost, own in alike.values():
        device = _device(cost, len(own), workers, memory, local)
        if reason := _why_alone(own[0], cost, device, memory):
            singles += Job(own).split(reason)
        else:
            groups.append((cost, own, device))
    fewest = [math.ceil(len(own) / _most(cost, device, memory)) for cost, own, device in groups]
    seconds = [len(own) * cost.seconds(device) for cost, own, device in groups]
    slots = math.ceil(sum(fewest) / workers) * workers  # so that no worker is idle in the last round
    jobs = []
    for (_, own, device), least, share in zip(groups, fewest, seconds, strict=True):
        count = min(max(least, round(slots * share / sum(seconds))), len(own))
        parts = np.array_split(range(len(own)), count)
        jobs += [(index / count, Job([own[i] for i in part], device)) for index, part in enumerate(parts)]
    # The first seeds of every arm come first, so that an interrupted study is balanced.
    jobs.sort(key=lambda pair: pair[0])
    return [job for _, job in jobs] + sorted(singles, key=lambda job: job.runs[0].seed)


def _most(cost: _Cost, device: str, memory: float) -> int:
    """The size of the largest population."""
    by_memory = memory / (cost.buffer_bytes + cost.network_bytes)
    return int(min(MOST_MEMBERS[th.device(device).type], MOST_SECONDS / cost.seconds(device), by_memory))


def _device(cost: _Cost, n_runs: int, workers: int, memory: float, local: bool) -> str:
    if cost.device or not local:
        return cost.device or "cpu"
    size, sharers = min(_most(cost, "cuda", memory), math.ceil(n_runs / workers)), min(workers, n_runs)
    is_faster = size * cost.arithmetic_seconds > sharers * _GPU_TURN * cost.updates
    needed = sharers * (_GPU_CONTEXT + size * cost.network_bytes)
    return "cuda" if is_faster and needed < _gpu_bytes() else "cpu"


def _gpu_bytes() -> int:
    return th.cuda.mem_get_info()[0] if th.cuda.is_available() else 0


def _why_alone(run: Run, cost: _Cost, device: str, memory: float) -> str | None:
    """Why runs that could be stacked are not."""
    if device == "cpu" and cost.has_convolutions:
        return "on a CPU, convolutions are slower when stacked"
    if _most(cost, device, memory) < 2:
        return "two such runs would take too long or too much memory"
    try:
        with private_rngs(0, CPU), closing(run.config.make_env(0, n_envs=2)) as pair:
            return "two instances of the env share state" if share_state(layers(pair)[-1])[0] else None
    except Exception:
        return "a process cannot hold two instances of the env"


def _cost(run: Run) -> _Cost | str:
    """What a run would cost in a population, or why it cannot be in one."""
    if run.has_callbacks:
        return "it has callbacks, which may look at any step"
    try:
        with private_rngs(0, CPU), closing(run.config.make_env(0)) as env:
            model = run.make_model(env, device="cpu")
            return obstacle(model, run.config.n_timesteps) or _estimate(run, model)
    except Exception as error:  # alone, the run will either work or report it
        return f"its trial failed ({type(error).__name__})"


def _estimate(run: Run, model: Any) -> _Cost:
    steps, settings, net = run.config.n_timesteps, model.watcher.settings, model._online_net()
    times = [time.perf_counter() for _ in islice(random_play(layers(model.env)[-1], 0), 12)]
    with FlopCounterMode(display=False) as counter, th.no_grad():
        net(net.obs_to_tensor(model.observation_space.sample())[0])
    flops = 5 * counter.get_total_flops() * settings.batch_size  # three passes forward, and one back
    updates, rows = settings.work(0, steps, model.n_envs)[0], buffer_rows(settings, steps, model.n_envs)
    parts = by_key(model.observation_space).values()
    observation = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    weights = sum(weight.numel() for weight in net.parameters())

    shared = run.config.resolved().hyperparams | run.arm.arguments | vars(settings)
    shared |= {"buffer_size": rows, "algo": run.config.algo, "env": run.config.env}
    key = {name: joblib.hash(cloudpickle.dumps(shared[name])) for name in shared.keys() - SCALARS}
    device = shared.get("device")
    return _Cost(
        key=frozenset(key.items()),
        device=None if device in (None, "auto") else str(device),
        has_convolutions=any(isinstance(layer, th.nn.Conv2d) for layer in net.modules()),
        updates=updates,
        host_seconds=steps * float(np.median(np.diff(times))) + updates * _UPDATE_SECONDS,
        arithmetic_seconds=updates * flops * _FLOP_SECONDS,
        buffer_bytes=rows * model.n_envs * (2 * observation + 32),
        network_bytes=64 * weights + 256 * settings.batch_size * observation,
    )
