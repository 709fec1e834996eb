import json
import os
import subprocess
import sys
import time
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import pandas as pd
import psutil
import pytest
import torch
from stable_baselines3.common import base_class

from sb3_double_dueling import ablate
from sb3_double_dueling.cli import main
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.report import figures

SMALL = {"learning_starts": 20, "policy_kwargs": {"net_arch": [8]}, "compile": False}
TINY = {
    "seeds": 2,
    "steps": 60,
    "variants": ["dqn", "both"],
    "evaluations": 3,
    "hyperparams": SMALL,
    "gap_kwargs": {"n_streams": 2, "n_states": 10},
    "jobs": 1,
    "progress_bar": False,
}


def undrawn():
    """The figures would take most of the time."""
    return patch.multiple(figures, overview=lambda *_: (), training=lambda *_: ())


def study(out, env="MaxBiasMDP-v0", **changes):
    with undrawn():
        return ablate(env, out, **TINY | changes)


def modified(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_runs_leave_the_gpu_alone_unless_told(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(base_class, "get_device", lambda name: asked.append(name) or torch.device("cpu"))
    study(tmp_path / "default", seeds=1)
    assert set(asked) == {"cpu"}
    study(tmp_path / "told", seeds=1, overrides={"device": "cuda"})
    assert asked[-2:] == ["cuda", "cuda"]


class Steady(gym.Env):
    """Episodes of three steps that pay ``reward`` each, whatever the agent does."""

    observation_space = gym.spaces.Discrete(4)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, self.reward, self.time == 3, False, {}


class Mishap(Metrics):
    """Fails or kills the last run, while a file exists."""

    def __init__(self, flag, kill=False):
        super().__init__()
        self.flag, self.kill = flag, kill

    def _on_step(self):
        if self.model.seed == 1 and self.model.double and self.num_timesteps == 30 and self.flag.exists():
            if self.kill:
                os.kill(os.getpid(), 9)
            raise RuntimeError("the simulator <b>broke</b>")
        return True


class Witness(Metrics):
    def _on_training_start(self):
        self.record("switches", 0, self.model.double + 2 * self.model.dueling)
        self.record("threads", 0, torch.get_num_threads())


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return study(tmp_path_factory.mktemp("reference"))


def test_a_sweep_over_a_factory_measures_the_known_returns(tmp_path):
    variants = ["dqn", "double", "dueling", "both"]
    results = study(
        tmp_path,
        Steady,
        seeds=1,
        steps=10_000,
        episodes=12,
        variants=variants,
        sweep={"env_kwargs.reward": [2.0, -1]},
        overrides={"gamma": 0.5},
        gap_kwargs={"n_streams": 2, "n_states": 3},
        metrics=Witness,
    )
    assert results.settings == ["-1", "2"]
    assert results.runs["score"].tolist() == [-3] * 4 + [6] * 4
    evaluations = pd.read_csv(tmp_path / "evaluations.csv")
    assert evaluations[["step", "episode"]].to_numpy().tolist() == [[12, 4], [24, 8], [36, 12]] * 8
    assert evaluations["realized"].tolist() == pytest.approx(evaluations["setting"] * (1.75 + 1.5 + 1) / 3)
    assert evaluations["gap"].tolist() == pytest.approx(evaluations["predicted"] - evaluations["realized"])
    recorded = results.metrics.groupby("metric")["value"].agg(list)
    assert recorded.to_dict() == {"switches": [0, 1, 2, 3] * 2, "threads": [1] * 8}
    assert results.effects["", "score"]["env_kwargs.reward=2 vs env_kwargs.reward=-1"].estimate == 9
    assert results.runs["parameters"][0] == (4 + 1) * 8 + (8 + 1) * 2


def test_tensorboard_has_every_evaluation(reference):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(reference.path / "tensorboard" / "both_seed1")).Reload().Scalars("gap/mean")
    assert [event.step for event in events] == [20, 40, 60]
    assert [event.value for event in events] == pytest.approx(reference.evaluations["gap"].tail(3))


def test_a_study_grows_without_repeating_a_run(tmp_path, reference, capsys):
    study(tmp_path, seeds=1, variants=["both"])
    before = modified(tmp_path / "runs")
    results = study(tmp_path)
    assert before.items() < modified(tmp_path / "runs").items()
    assert "Reused 1 finished runs, and 3 are left" in capsys.readouterr().err
    pd.testing.assert_frame_equal(results.evaluations, reference.evaluations, check_exact=True)


def test_a_failed_run_is_reported_and_tried_again(tmp_path, reference):
    (flag := tmp_path / "flag").touch()
    results = study(tmp_path / "out", metrics=partial(Mishap, flag))
    assert list(results.failures) == ["both_seed1"] and len(results.runs) == 3
    assert "the simulator &lt;b&gt;broke" in (results.path / "report.html").read_text()
    flag.unlink()
    results = study(tmp_path / "out", metrics=partial(Mishap, flag))
    assert not results.failures
    pd.testing.assert_frame_equal(results.evaluations, reference.evaluations, check_exact=True)


def test_workers_give_the_same_results_and_survive_a_crash(tmp_path, reference):
    (flag := tmp_path / "flag").touch()
    results = study(tmp_path / "out", jobs=2, metrics=partial(Mishap, flag, kill=True))
    assert list(results.failures) == ["both_seed1"] and "process died" in results.failures["both_seed1"]
    expected = reference.evaluations.query("variant == 'dqn' or seed == 0").reset_index(drop=True)
    pd.testing.assert_frame_equal(results.evaluations, expected, check_exact=True)


def cluster(**options):
    distributed = pytest.importorskip("distributed")
    options |= {"n_workers": 1, "host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    return distributed.LocalCluster(**options, scheduler_kwargs={"dashboard": False})


def test_a_dask_worker_with_threads_gives_the_same_results(tmp_path, reference):
    with cluster(threads_per_worker=2, processes=False) as threads:
        results = study(tmp_path, dask=threads.scheduler_address, metrics=Witness)
    pd.testing.assert_frame_equal(results.evaluations, reference.evaluations, check_exact=True)


class Roll(Metrics):
    """Notes each run's start in a file. The third run to start kills its worker."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_training_start(self):
        with open(self.path, "a") as file:
            print(self.model.seed, self.model.double, file=file)
        if len(self.path.read_text().splitlines()) == 3:
            time.sleep(1)  # for the earlier results to be fetched
            os.kill(os.getpid(), 9)


def test_dask_repeats_only_the_run_that_a_dead_worker_was_on(tmp_path, reference, monkeypatch):
    with cluster(threads_per_worker=1) as process:
        monkeypatch.chdir(tmp_path)  # the folder is relative to a directory that the worker is not in
        results = study("out", dask=process.scheduler_address, metrics=partial(Roll, tmp_path / "roll"))
    assert not results.failures and len((tmp_path / "roll").read_text().splitlines()) == 5
    pd.testing.assert_frame_equal(results.evaluations, reference.evaluations, check_exact=True)


def test_a_running_study_holds_its_folder_until_it_is_killed_and_its_workers_end_with_it(tmp_path, capsys):
    arguments = ["ablate", "MaxBiasMDP-v0", "--out", str(tmp_path), "--seeds", "1", "--variants", "dqn,both"]
    endless = [sys.executable, "-m", "sb3_double_dueling", *arguments, "--steps", "1e9", "--jobs", "2"]
    short = [*arguments, "--steps", "8", "--jobs", "1", "--evaluations", "1"]
    process, workers = psutil.Popen(endless), []
    try:
        while process.poll() is None and sum(child.num_threads() > 1 for child in workers) < 2:
            time.sleep(0.2)
            workers = [child for child in process.children() if "LokyProcess" in str(child.cmdline())]
        assert main(short) == 2 and "A study is running" in capsys.readouterr().err
        assert main(["report", str(tmp_path)]) == 0
        process.terminate()
        process.wait()
        alive = psutil.wait_procs(workers, timeout=10)[1]
        assert len(workers) == 2 and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    finally:
        for each in (process, *workers):
            if each.is_running():
                each.kill()
    with undrawn():
        assert main(short) == 0


class Seeded(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.seed = getattr(self, "seed", seed)
        return super().reset(seed=seed, options=options)


class Seeds(Metrics):
    def _on_training_end(self):
        for index, seed in enumerate(self.training_env.get_attr("seed")):
            self.record("seed", index, seed)


def test_no_two_seeds_share_an_env_stream(tmp_path):
    results = study(tmp_path, variants=["dqn"], overrides={"n_envs": 3}, wrappers=[Seeded], metrics=Seeds)
    assert results.metrics["value"].tolist() == [0, 1, 2, 3, 4, 5]


def test_heads_have_matched_parameter_counts_unless_told(tmp_path):
    narrow = {"policy_kwargs.net_arch": [32, 32]}
    plain, matched = study(tmp_path / "a", seeds=1, overrides=narrow).runs["parameters"]
    told = narrow | {"policy_kwargs.match_parameters": False}
    assert matched == pytest.approx(plain, rel=0.1)
    assert study(tmp_path / "b", seeds=1, overrides=told).runs["parameters"][1] > 1.5 * plain


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"steps": 80}, "n_timesteps is 60 there and 80 here"),
        ({"env_kwargs": {"noise": 2}}, "env_kwargs is unset there"),
        ({"env": "Corridor-v0"}, "env is 'MaxBiasMDP-v0' there"),
        ({"sweep": {"gamma": [0.9]}}, "sweep is unset there"),
    ],
)
def test_a_folder_with_another_study_is_refused(reference, changes, message):
    before = modified(reference.path)
    with pytest.raises(ValueError, match=message):
        study(reference.path, **changes)
    assert modified(reference.path) == before


@pytest.mark.parametrize("name", ["report.html", "study.json"])
def test_a_folder_with_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match="folder"):
        study(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"variants": ["dqn", "duelling"]}, "Did you mean 'dueling'"),
        ({"seed": 3}, "Did you mean 'seeds'"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": 10**9}, "at most 100,000 runs"),
        ({"sweep": {"double": [True, False]}}, "Cannot sweep double"),
        ({"sweep": {"noise": [0, 1]}}, "env_kwargs.noise"),
        ({"sweep": {"env_kwargs.nois": [0, 1]}}, "Did you mean 'noise'"),
        ({"sweep": {"env_kwargs.noise": [0, -1]}}, "noise must be"),
        ({"gap_kwargs": {"epsilion": 0.1}}, "Did you mean 'epsilon'"),
        ({"gap_kwargs": {"epsilon": 5}}, "epsilon must be"),
        ({"gap_kwargs": {"seed": 5}}, "remove seed"),
        ({"metrics": Witness()}, "not an instance"),
        ({"overrides": {"action_masking": True}}, "action_masks"),
        ({"overrides": {"callback": "sb3_double_dueling.RollingCheckpointCallback"}}, "save_freq"),
        ({"env": "Pendulum-v1"}, "Discrete"),
        ({"env": Steady()}, "give an env id, or a function"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        study(tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def test_the_commands(tmp_path, capsys):
    options = "--seeds 2 --steps 4e1 --evaluations 1 --variants dqn,double --jobs 1 --set learning_starts=50"
    sweep = ["--sweep", "policy_kwargs.net_arch=[4],[4,4]"]
    assert main(["ablate", "MaxBiasMDP-v0", "--out", str(tmp_path), *options.split(), *sweep]) == 0
    printed = capsys.readouterr().out
    assert "before their first update" in printed
    assert "Double at policy_kwargs.net_arch=[4, 4]: indistinguishable." in printed
    assert "policy_kwargs.net_arch=[4] vs policy_kwargs.net_arch=[4, 4]: indistinguishable." in printed
    assert json.loads((tmp_path / "study.json").read_text())["definition"]["hyperparams"]["n_timesteps"] == 40

    page = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    script = "import sys; from sb3_double_dueling.cli import main; main(); assert 'torch' not in sys.modules"
    rebuilt = subprocess.run(
        [sys.executable, "-c", script, "report", tmp_path], capture_output=True, text=True
    )
    assert (rebuilt.returncode, rebuilt.stdout) == (0, printed)
    assert (tmp_path / "report.html").read_bytes() == page
