"""Many runs of CartPole on one core: through ``compare``, as a loop over SB3's DQN, and in rejax.

Each figure comes from a new process. ``speed`` counts all of that process: imports, the 10 measurements of
each run, and the report. SB3's loop only trains, and is timed on a few runs and scaled.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from typing import Any

from benchmarks.speed import print_table

ENV, RUNS, STEPS, SB3_RUNS = "CartPole-v1", 64, 100_000, 2
ARMS = {"double": {}, "single": {"double": False}}


def sb3_loop(runs: int, steps: int) -> float:
    from stable_baselines3 import DQN

    DQN("MlpPolicy", ENV, device="cpu").learn(200)  # torch imports much on its first use
    start = time.perf_counter()
    for seed in range(runs):
        DQN("MlpPolicy", ENV, seed=seed, device="cpu").learn(steps)
    return (time.perf_counter() - start) / runs


def study(runs: int, steps: int, arms: dict | None, options: dict[str, Any]) -> float:
    """The mean seconds of a run. Without arms, it is the 2x2."""
    from sb3_double_dueling import ablate, compare

    options = options | dict(steps=steps, jobs=1, descriptive=True, overrides={"device": "cpu"})
    with tempfile.TemporaryDirectory() as out:
        if arms:
            results = compare(ENV, arms, out, seeds=runs // len(arms), progress_bar=False, **options)
        else:
            results = ablate(ENV, out, seeds=runs // 4, progress_bar=False, **options)
    assert len(results.runs) == runs, results.failures
    print(dict(results.runs.ran.value_counts()), file=sys.stderr)
    return results.runs.seconds.mean()


def rejax(runs: int, steps: int) -> float:
    """Its Double and dueling DQN on gymnax's CartPole. It has no train_freq, so 4 envs give the same pace.

    Its time grows with the size of its buffer, so that is small.
    """
    import jax
    from rejax import DQN

    settings = dict(total_timesteps=steps, eval_freq=steps // 10, num_envs=4, batch_size=32, fill_buffer=100)
    settings |= dict(learning_rate=1e-4, buffer_size=1_000, target_update_freq=10_000, polyak=0.0)
    agent = DQN.create(env=ENV, agent="DuelingQNetwork", agent_kwargs={"activation": "relu"}, **settings)
    agent = agent.replace(eval_callback=lambda *_: 0)  # like SB3's loop, it only trains
    train = jax.jit(jax.vmap(lambda key: agent.train(key)[0].q_ts.params))
    jax.block_until_ready(train(jax.random.split(jax.random.PRNGKey(0), runs)))
    return 0.0


def one_population(size: int, steps: int) -> list[float]:
    """Its seconds, and the megabytes that it adds to the process."""
    from sb3_double_dueling import DoubleDuelingDQN
    from sb3_double_dueling.sb3.lockstep import Lockstep

    def train(size: int, steps: int) -> None:
        lockstep = Lockstep()
        for seed in range(size):
            lockstep.add(DoubleDuelingDQN("MlpPolicy", ENV, seed=seed, device="cpu"))
        lockstep.learn(steps)

    train(1, 200)
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    train(size, steps)
    return [time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024]


def in_new_process(function: Any, *arguments: Any) -> tuple[Any, float]:
    """What the function returns, and the seconds of the whole process."""
    name, start = function.__name__, time.perf_counter()
    script = f"import json, benchmarks.populations as b; print(json.dumps(b.{name}(*{arguments!r})))"
    with tempfile.TemporaryDirectory() as empty:  # SB3 leaves a folder for each run
        variables = os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "TMPDIR": empty}
        output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    return json.loads(output.splitlines()[-1]), time.perf_counter() - start


def speed(steps: int) -> None:
    loop = RUNS * in_new_process(sb3_loop, SB3_RUNS, steps)[0]
    seconds = {"A loop over SB3's DQN": loop}
    for name, arms in {"compare, with and without Double": ARMS, "ablate": None}.items():
        seconds[name] = in_new_process(study, RUNS, steps, arms, {"hyperparams": "sb3"})[1]
    if find_spec("rejax"):
        seconds["rejax"] = in_new_process(rejax, RUNS, steps)[1]
    rows = {name: {"Seconds": f"{x:,.0f}", "Speed": f"{loop / x:.1f}x"} for name, x in seconds.items()}
    print_table(f"{RUNS} runs of {steps:,} steps", rows)


def recipe(steps: int) -> None:
    alone = in_new_process(study, 2, steps, ARMS, {"populations": False})[0]
    seconds = {"Alone": alone, "In populations": in_new_process(study, 8, steps, ARMS, {})[0]}
    rows = {name: {"Seconds a run": f"{x:.1f}", "Speed": f"{alone / x:.2f}x"} for name, x in seconds.items()}
    print_table(f"The recipe, {steps:,} steps", rows)


def sizes(steps: int) -> None:
    rows = {}
    for size in (8, 32, 128, 512):
        (seconds, megabytes), _ = in_new_process(one_population, size, steps // 40)
        rows[str(size)] = {"Seconds each": f"{seconds / size:.3f}", "MB each": f"{megabytes / size:.2f}"}
    print_table(f"Members, {steps // 40:,} steps", rows)


def main() -> None:
    parts = {part.__name__: part for part in (speed, recipe, sizes)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.populations", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--steps", type=int, default=STEPS, help="fewer for a quick look")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])  # JAX has no setting for its threads
    for name in args.parts:
        parts[name](args.steps)


if __name__ == "__main__":
    main()
