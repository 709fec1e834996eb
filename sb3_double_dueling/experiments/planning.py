"""Which runs train together, and on which device. It goes by rough estimates of time and memory."""

import math
from collections.abc import Hashable, Sequence
from contextlib import closing
from operator import attrgetter, itemgetter
from typing import NamedTuple

import cloudpickle
import joblib
import numpy as np
import psutil
import torch as th
from stable_baselines3.common.utils import get_device
from torch.utils.flop_counter import FlopCounterMode

from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.common.trees import by_key
from sb3_double_dueling.experiments.pair import Pair, step_seconds
from sb3_double_dueling.experiments.run import Run
from sb3_double_dueling.experiments.worker import Job
from sb3_double_dueling.gap.streams import horizon_for
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from sb3_double_dueling.sb3.lockstep import obstacle
from sb3_double_dueling.training.population import SCALARS, buffer_rows

#: A population is saved when it ends, so this is about the most that an interruption loses.
MOST_SECONDS = 240
#: More members than this gain nothing on a CPU, as they no longer fit in its cache.
MOST_MEMBERS = {"cpu": 64, "cuda": 256}
# A core's seconds for a step beside the env's, an update beside its arithmetic, and an operation of that.
_STEP_SECONDS, _UPDATE_SECONDS, _FLOP_SECONDS = 10e-6, 50e-6, 1 / 40e9
# The workers take turns on a GPU: the seconds of one turn, and the bytes of one worker's context.
_GPU_TURN, _GPU_CONTEXT = 1e-3, 1e9


class Cost(NamedTuple):
    """Of one member."""

    #: Runs with equal keys can be stacked.
    key: Hashable
    #: What the user has set, or None.
    device: str | None
    has_convolutions: bool
    n_envs: int
    updates: float
    #: Those of its measurements too.
    env_steps: float
    arithmetic_seconds: float
    buffer_bytes: float
    network_bytes: float
    #: Of one env, once that has been tried.
    step_seconds: float = 0.0
    env_bytes: float = 0.0

    def seconds(self, device: str) -> float:
        host = self.env_steps * (self.step_seconds + _STEP_SECONDS) + self.updates * _UPDATE_SECONDS
        return host + self.arithmetic_seconds * (device == "cpu")

    def most(self, device: str, memory: float) -> int:
        """The size of the largest population."""
        by_memory = memory / (self.buffer_bytes + self.network_bytes + self.n_envs * self.env_bytes)
        return int(min(MOST_MEMBERS[th.device(device).type], MOST_SECONDS / self.seconds(device), by_memory))


class _Group(NamedTuple):
    """Runs that any number of populations may share out."""

    runs: list[Run]
    device: str
    fewest_populations: int
    seconds: float


def plan(runs: Sequence[Run], workers: int, local: bool = True) -> list[Job]:
    """Jobs for this many workers, in the order in which to start them.

    :param local: Whether they run on this machine, and so may use its GPU.
    """
    costs: dict[int, Cost | str] = {}
    alike: dict[Hashable, list[tuple[Run, Cost]]] = {}
    singles: list[Job] = []
    groups: list[_Group] = []
    for run in runs:
        if id(run.arm) not in costs:
            costs[id(run.arm)] = _cost(run)
        if isinstance(cost := costs[id(run.arm)], str):
            singles.append(Job([run], alone=cost))
        else:
            alike.setdefault(cost.key, []).append((run, cost))
    for pairs in alike.values():
        own, dearest = (
            [run for run, _ in pairs],
            max((cost for _, cost in pairs), key=attrgetter("env_steps")),
        )
        if isinstance(group := _group(own, dearest, workers, local), str):
            singles += Job(own).split(group)
        else:
            groups.append(group)
    return _shared_out(groups, workers) + sorted(singles, key=lambda job: job.runs[0].seed)


def _shared_out(groups: list[_Group], workers: int) -> list[Job]:
    """Enough populations that no worker is idle in the last round."""
    slots = math.ceil(sum(group.fewest_populations for group in groups) / workers) * workers
    total, jobs = sum(group.seconds for group in groups), []
    for runs, device, fewest, seconds in groups:
        count = min(max(fewest, round(slots * seconds / total)), len(runs))
        parts = np.array_split(range(len(runs)), count)
        jobs += [(index / count, Job([runs[i] for i in part], device)) for index, part in enumerate(parts)]
    # The first seeds of every arm come first, so that an interrupted study is balanced.
    return [job for _, job in sorted(jobs, key=itemgetter(0))]


def _group(runs: list[Run], cost: Cost, workers: int, local: bool) -> _Group | str:
    """How runs that are alike train together, or why they do not."""
    memory = psutil.virtual_memory().available / 2 / min(workers, joblib.cpu_count())
    if cost.device and th.device(cost.device).type not in MOST_MEMBERS:
        return f"device={cost.device}"
    try:
        with private_rngs(0, CPU), closing(Pair(runs[0].config)) as pair:
            cost = cost._replace(step_seconds=step_seconds(pair.venv), env_bytes=pair.bytes_each())
            device = _device(cost, len(runs), workers, memory) if local else cost.device or "cpu"
            if device == "cpu" and cost.has_convolutions:
                return "on a CPU, convolutions are slower when stacked"
            if (most := cost.most(device, memory)) < 2:
                return "two such runs would take too long or too much memory"
            if shared := pair.shared():
                return f"two instances of the env share {shared}"
    except Exception:
        return "a process cannot hold two instances of the env"
    return _Group(runs, device, math.ceil(len(runs) / most), len(runs) * cost.seconds(device))


def _device(cost: Cost, n_runs: int, workers: int, memory: float) -> str:
    if cost.device:
        return str(get_device(cost.device))  # as in SB3, the CPU stands in for a missing GPU
    size, sharers = min(cost.most("cuda", memory), math.ceil(n_runs / workers)), min(workers, n_runs)
    is_faster = size * cost.arithmetic_seconds > sharers * _GPU_TURN * cost.updates
    needed = sharers * (_GPU_CONTEXT + size * cost.network_bytes)
    return "cuda" if is_faster and needed < _gpu_bytes() else "cpu"


def _gpu_bytes() -> int:
    try:
        return th.cuda.mem_get_info()[0] if th.cuda.is_available() else 0
    except RuntimeError:  # it is full, or another process has it to itself
        return 0


def _cost(run: Run) -> Cost | str:
    """What a run would cost in a population, or why it cannot be in one."""
    if run.has_callbacks:
        return "it has callbacks, which may look at any step"
    try:
        with private_rngs(0, CPU), closing(run.config.make_env(0)) as env:
            model = run.make_model(env, device="cpu")
            return obstacle(model, run.config.n_timesteps) or estimate(run, model)
    except Exception as error:  # alone, the run will either work or report it
        return f"its trial failed ({type(error).__name__})"


def estimate(run: Run, model: DoubleDuelingBase) -> Cost:
    steps, settings, net = run.config.n_timesteps, model.watcher.settings, model._online_net()
    with FlopCounterMode(display=False) as counter, th.no_grad():
        net(net.obs_to_tensor(model.observation_space.sample())[0])
    flops = 5 * counter.get_total_flops() * settings.batch_size  # three passes forward, and one back
    updates, rows = settings.work(0, steps, model.n_envs)[0], buffer_rows(settings, steps, model.n_envs)
    parts = by_key(model.observation_space).values()
    observation = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    weights, gap = sum(weight.numel() for weight in net.parameters()), run.gap_kwargs
    stream = gap["n_states"] + horizon_for(settings.gamma, gap["tolerance"])

    given, env = run.config.resolved().hyperparams | run.arm.arguments, run.config.env
    device = None if given.get("device") in (None, "auto") else str(given["device"])
    shared = given | vars(settings) | {name: getattr(model, name) for name in ("policy_kwargs", "n_envs")}
    shared |= {"buffer_size": rows, "algo": type(model), "policy": model.policy_class, "device": device}
    key = {name: joblib.hash(cloudpickle.dumps(shared[name])) for name in shared.keys() - SCALARS}
    return Cost(
        # A script's class is pickled with its variables, which the trials may have changed.
        key=(env if isinstance(env, str) else id(env), frozenset(key.items())),
        device=device,
        has_convolutions=any(isinstance(layer, th.nn.Conv2d) for layer in net.modules()),
        n_envs=model.n_envs,
        updates=updates,
        env_steps=steps + run.evaluations * min(gap["max_steps"], gap["n_streams"] * stream),
        arithmetic_seconds=updates * flops * _FLOP_SECONDS,
        buffer_bytes=rows * model.n_envs * (2 * observation + 32),
        network_bytes=64 * weights + 256 * settings.batch_size * observation,
    )
