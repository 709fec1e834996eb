"""A short trial of two instances of an env, to tell whether a process can train on many."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import psutil
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.common.rng import seed_global_rngs
from sb3_double_dueling.common.wrappers import layers
from sb3_double_dueling.config import Config
from sb3_double_dueling.experiments.contents import Contents
from sb3_double_dueling.gap.trials import random_play, share_state
from sb3_double_dueling.sb3.patches import intercept

_STEPS, _SECONDS = 60, 0.2


class Pair:
    """The first env is watched while the second plays. That changes the global generators."""

    def __init__(self, config: Config) -> None:
        self._memory_before = psutil.Process().memory_info().rss
        env = config.make_env(0, n_envs=2)
        self.venv, self.close = layers(env)[-1], env.close

    def bytes_each(self) -> float:
        return max(psutil.Process().memory_info().rss - self._memory_before, 0) / 2

    def shared(self) -> str | None:
        """What the two share and change. Some of it, like a curriculum's counter, shows only much later."""
        if share_state(self.venv)[0]:
            return "state"
        self.venv.action_space.seed(_STEPS)  # not a seed that a reset gets
        before = self._contents()
        list(islice(random_play(self.venv, 1), _STEPS))
        return next((name for name, part in self._contents().items() if part != before.get(name)), None)

    def _contents(self) -> dict[str, object]:
        seed_global_rngs(0)  # each member has its own
        contents = Contents()
        contents.read(self.venv.envs[0])
        return {**contents.parts, "action_space": self.venv.action_space.np_random.bit_generator.state}


def step_seconds(env: VecEnv) -> float:
    """What a step of the last env takes, with its share of the resets."""
    venv, index = layers(env)[-1], env.num_envs - 1
    steps: list[float] = []
    resets: list[float] = []
    intercept(venv.envs[index], step=partial(_timed, steps), reset=partial(_timed, resets))
    venv.env_method("reset", indices=index)  # the first is often slow
    for _ in islice(random_play(venv, index), _STEPS):
        if len(steps) > 2 and sum(steps + resets[1:]) > _SECONDS:
            break
    return median(steps) + min(resets) * (len(resets) - 1) / len(steps)


def _timed(times: list[float], method: Callable, *args: Any, **kwargs: Any) -> Any:
    start = time.perf_counter()
    result = method(*args, **kwargs)
    times.append(time.perf_counter() - start)
    return result
