"""Time the tutorial's two experiments through ``ablate`` against a plain loop over SB3's DQN.

The plain loop has the same env, network and hyperparameters, and less to do: no Double pass, no second
stream, no gap, no report. It is timed on a sample of the runs, one a core, and credited
with no start-up or idle time. ``ablate`` is timed in full, with its workers' start-up and any compiling.
"""

import argparse
import tempfile
import time
from pathlib import Path

import joblib
import torch
from joblib.externals.loky import get_reusable_executor
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes

from benchmarks.studies.definitions import MAX_BIAS, MINIPONG, Study
from sb3_double_dueling import ablate
from sb3_double_dueling.config import load_config
from sb3_double_dueling.config.hyperparams import model_arguments


def plain_run(study: Study, seed: int) -> float:
    """Seconds for one of the study's runs with SB3's DQN."""
    settings = study.arguments
    config = load_config(settings["env"], settings["hyperparams"], env_kwargs=settings.get("env_kwargs"))
    arguments = {"policy": "MlpPolicy"} | model_arguments(config.algo, config.hyperparams)
    del arguments["compile"]
    if arguments["policy_kwargs"].pop("stream_arch", None):
        arguments["policy_kwargs"]["net_arch"] = []  # SmallCNN ends in the dense layer
    stop = StopTrainingOnMaxEpisodes(settings["episodes"]) if "episodes" in settings else None
    torch.set_num_threads(1)
    DQN(env=config.make_env(seed), **arguments).learn(10)  # PyTorch imports much on its first use
    start = time.perf_counter()
    DQN(env=config.make_env(seed), seed=seed, **arguments).learn(settings["steps"], stop)
    return time.perf_counter() - start


def compare(name: str, study: Study, sample: int, jobs: int, folder: Path) -> tuple[float, float]:
    """Seconds for the whole study by the plain loop and by the tool."""
    each = (
        sum(joblib.Parallel(jobs)(joblib.delayed(plain_run)(study, seed) for seed in range(sample))) / sample
    )
    get_reusable_executor().shutdown()  # the tool starts its own workers
    start = time.perf_counter()
    results = ablate(out=folder / name, jobs=jobs, **study.arguments)
    tool = time.perf_counter() - start
    if results.failures:
        raise RuntimeError(next(iter(results.failures.values())))
    runs = len(results.runs)
    plain = each * runs / jobs
    print(
        f"{name}: {runs} runs. Plain loop: {each:.2f} s a run (sample of {sample}), scaled to {plain:.1f} s."
    )
    print(f"{name}: ablate took {tool:.1f} s, {tool / plain:.2f} of the plain loop's time.", flush=True)
    return plain, tool


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study_speed", description=__doc__)
    parser.add_argument("--jobs", type=int, default=-1, help="cores for both sides (default: all)")
    parser.add_argument("--max-bias-sample", type=int, default=10, help="plain runs to time, of 60")
    parser.add_argument("--minipong-sample", type=int, default=2, help="plain runs to time, of 12")
    parser.add_argument("--minipong-steps", type=int, default=50_000, help="fewer for a quick look")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which the studies can extend")
    args = parser.parse_args()
    if args.keep is not None and args.keep.exists():
        parser.error(f"{args.keep} exists, and its finished runs would not be timed.")
    jobs = joblib.effective_n_jobs(args.jobs)
    minipong = MINIPONG.resized(seeds=3, steps=args.minipong_steps)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        times = [
            compare("max_bias", MAX_BIAS, args.max_bias_sample, jobs, folder),
            compare("minipong", minipong, args.minipong_sample, jobs, folder),
        ]
    plain, tool = map(sum, zip(*times, strict=True))
    print(f"Both, with {jobs} at once: {tool:.0f} s against {plain:.0f} s, a ratio of {tool / plain:.2f}.")


if __name__ == "__main__":
    main()
