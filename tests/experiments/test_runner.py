"""How a study's runs are grouped, and that the grouping does not change what they find."""

import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

from sb3_double_dueling import Agent, DoubleDuelingDQN, compare
from sb3_double_dueling.cli import main
from sb3_double_dueling.experiments import comparison, pair, planning, worker
from sb3_double_dueling.experiments.arms import Base
from sb3_double_dueling.experiments.folder import StudyFolder
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.planning import plan
from sb3_double_dueling.experiments.progress import Share
from sb3_double_dueling.experiments.run import Run
from sb3_double_dueling.experiments.runner import execute
from sb3_double_dueling.gap.measure import complete_settings
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from tests.sb3.test_lockstep import Walk, state

SETTINGS = {"train_freq": 1, "learning_rate": 3e-3, "target_update_interval": 30, "batch_size": 16}
SETTINGS |= {"policy_kwargs": {"net_arch": [16]}, "device": "cpu"}
GAP = {"n_streams": 3, "n_states": 20}


def runs_of(arms, seeds, env=Walk, steps=400, start=SETTINGS, **fields):
    base, gap = Base(env, start, {}, steps, False), complete_settings(**GAP)
    built = {name: base.arm(settings, {}) for name, settings in arms.items()}
    found = [
        Run(arm, "", name, seed, 2, None, None, gap) for seed in range(seeds) for name, arm in built.items()
    ]
    return [replace(run, **fields) for run in found]


def sizes(jobs):
    return sorted(len(job.runs) for job in jobs)


def test_runs_that_differ_only_in_scalars_share_a_population_and_every_worker_gets_one():
    runs = runs_of({"a": {}, "b": {"gamma": 0.9, "double": False, "dueling": True}}, 6)
    assert sizes(plan(runs, 1)) == [12]
    assert sizes(plan(runs, 4)) == [3] * 4
    assert sizes(plan(runs, 64)) == [1] * 12


@pytest.mark.parametrize(
    "other",
    [{"dueling": False}, {"policy_kwargs.net_arch": [17]}, {"env_kwargs.source": "numpy"}, {"loss": "mse"}],
)
def test_other_shapes_get_another_population(other):
    jobs = plan(runs_of({"a": {}, "b": other}, 2), 1)
    assert [{run.variant for run in job.runs} for job in jobs] == [{"a"}, {"b"}]


def test_populations_fit_in_a_few_minutes_and_in_memory(monkeypatch):
    runs = runs_of({"a": {}}, 40, steps=200_000)
    assert 1 < max(sizes(plan(runs, 1))) < 20
    assert "too long" in plan(runs_of({"a": {}}, 2, steps=10**7), 1)[0].alone
    monkeypatch.setattr(planning.psutil, "virtual_memory", lambda: SimpleNamespace(available=50e6))
    assert max(sizes(plan(runs, 1))) == 2  # each buffer takes 11 MB, and half of the memory may be used


class Slow(Walk):
    """It moves a clock and a memory gauge that stand in for the real ones."""

    def __init__(self, clock, step=0.0, reset=0.0, size=0):
        super().__init__()
        self.clock, self.costs = clock, (step, reset)
        clock.rss += size

    def step(self, action):
        self.clock.now += self.costs[0]
        return super().step(action)

    def reset(self, seed=None, options=None):
        self.clock.now += self.costs[1]
        return super().reset(seed)


@pytest.mark.parametrize(
    "costs, evaluations, most",
    [
        ({}, 1, 40),
        ({"step": 1e-3}, 1, 40),
        ({"step": 1e-3}, 20, 5),
        ({"reset": 0.1}, 1, 11),
        ({"size": 1e9}, 1, 4),
    ],
)
def test_the_size_allows_for_measurements_resets_and_the_envs_memory(monkeypatch, costs, evaluations, most):
    """A run has 400 steps, a measurement up to 2,124, and an episode up to 12."""
    clock = SimpleNamespace(now=0.0, rss=0)
    monkeypatch.setattr(pair, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(
        pair, "psutil", SimpleNamespace(Process=lambda: SimpleNamespace(memory_info=lambda: clock))
    )
    monkeypatch.setattr(pair.Pair, "shared", lambda _: None)  # they do share the clock
    monkeypatch.setattr(planning.psutil, "virtual_memory", lambda: SimpleNamespace(available=9e9))
    runs = runs_of({"a": {}}, 40, lambda: Slow(clock, **costs), evaluations=evaluations)
    assert most // 2 <= max(sizes(plan(runs, 1))) <= most


def test_a_device_that_a_population_cannot_use(monkeypatch):
    monkeypatch.setattr(th.cuda, "is_available", lambda: False)
    (job,) = plan(runs_of({"a": {"device": "cuda"}}, 2), 1)
    assert (job.device, job.alone) == ("cpu", None)
    assert plan(runs_of({"a": {"device": "mps"}}, 1), 1)[0].alone == "device=mps"


def test_a_gpu_is_chosen_where_it_has_room_and_enough_arithmetic(monkeypatch):
    large, small = ({"policy_kwargs": {"net_arch": [width] * 2}, "batch_size": 64} for width in (256, 8))
    monkeypatch.setattr(planning, "_gpu_bytes", lambda: 20e9)

    def devices(start, workers=1, **options):
        return {
            job.device for job in plan(runs_of({"a": {}}, 32, steps=2000, start=start), workers, **options)
        }

    assert devices(large) == {"cuda"}
    assert devices(small) == devices(large | {"device": "cpu"}) == devices(large, local=False) == {"cpu"}
    assert devices(large, workers=16) == {"cpu"}
    monkeypatch.setattr(planning, "_gpu_bytes", lambda: 0.5e9)
    assert devices(large) == {"cpu"}


class OneSimulator(Walk):
    x = property(lambda _: OneSimulator.place, lambda _, value: setattr(OneSimulator, "place", value))


class Curriculum(Walk):
    """It grows harder long after any trial."""

    total = 0

    def step(self, action):
        Curriculum.total += 1
        self.x += Curriculum.total // 10**6
        return super().step(action)


class OneSpace(Walk):
    space = spaces.Discrete(5, start=2)

    def __init__(self, source="own"):
        super().__init__(source=source)
        self.action_space = self.space


def test_arms_that_spell_the_same_differently_and_envs_that_share_a_constant_are_not_split():
    same = {"n_envs": 1, "policy": "MlpPolicy", "policy_kwargs": "dict(net_arch=[16])"}
    assert sizes(plan(runs_of({"a": {}, "b": same}, 2, OneSpace), 1)) == [4]


@pytest.mark.parametrize(
    "runs, reason",
    [
        (partial(runs_of, {"a": {}}, env=OneSimulator), "share state"),
        (partial(runs_of, {"a": {}}, env=Curriculum), "share Curriculum.total"),
        (partial(runs_of, {"a": {"env_kwargs.source": "space"}}, env=OneSpace), "share action_space"),
        (partial(runs_of, {"a": {}}, metrics=Metrics), "callbacks"),
        (partial(runs_of, {"a": {"algo": "DQN"}}), "DQN has a training loop"),
        (partial(runs_of, {"a": {"env_kwargs.kind": "grid", "policy": "CnnPolicy"}}), "convolutions"),
    ],
)
def test_what_cannot_be_stacked_runs_alone_and_says_why(runs, reason):
    assert [reason in job.alone for job in plan(runs(seeds=2), 1)] == [True, True]


def test_a_population_that_fails_as_a_whole_is_repeated_run_by_run():
    for _, record in dict(execute(runs_of({"a": {"env_kwargs.source": "torch"}}, 2), jobs=1)).items():
        assert record["ran"].startswith("alone: its population failed: the env draws from a global generator")


def test_scores_are_distributed_as_those_of_single_runs():
    runs = runs_of({"a": {}}, 10)
    together, alone = (dict(execute(runs, 1, populations=each)) for each in (True, False))
    assert {record["ran"] for record in together.values()} == {"in a population of 10 on cpu"}
    assert {record["ran"] for record in alone.values()} == {"alone: populations=False"}
    ours, theirs = (
        [found[run.name]["evaluations"][-1]["score"] for run in runs] for found in (together, alone)
    )
    assert len(set(ours)) == 10 and stats.ks_2samp(ours, theirs).pvalue > 0.5
    assert np.isclose(ours, theirs).mean() >= 0.8  # rounding may tip a run onto another path


class Maze(Walk):
    """Its constructor draws from NumPy's global generator."""

    def __init__(self):
        super().__init__()
        self.prize = np.random.random()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.prize, *rest


def test_a_member_is_built_and_measured_as_a_single_run_and_the_global_generator_is_left_alone():
    runs = runs_of({"a": {"normalize_rewards": True}}, 2, Maze, steps=384)  # statistics move at step 192
    np.random.seed(0)
    together, alone = dict(execute(runs, 1)), dict(execute(runs[1:], 1, populations=False))
    assert np.random.random() == np.random.RandomState(0).random()
    assert together["a_seed1"]["ran"] == "in a population of 2 on cpu"
    assert together["a_seed1"]["evaluations"][0] == pytest.approx(alone["a_seed1"]["evaluations"][0], 1e-4)


def test_the_bar_moves_while_a_population_trains(monkeypatch, capsys):
    shares, write = [], Share.set
    monkeypatch.setattr(Share, "set", lambda share, runs: shares.append(runs) or write(share, runs))
    list(execute(runs_of({"a": {}}, 2, steps=320), 1, progress_bar=True))
    assert shares == [1.6, 2, 0] and "2.0/2 runs" in capsys.readouterr().err


class Unlucky(Walk):
    """Seed 1 breaks in mid-run."""

    def reset(self, seed=None, options=None):
        self.fault = self.breaks if seed == 1 else self.fault
        return super().reset(seed)

    def breaks(self):
        raise OSError("the simulator is gone")


def test_a_member_fails_or_stops_early_alone():
    runs = runs_of({"a": {}}, 4, Unlucky)
    runs[2] = replace(runs[2], cutoffs={1: 100})
    healthy, broken, weak, _ = dict(execute(runs, 1)).values()
    assert "the simulator is gone" in broken
    assert [row["step"] for row in weak["evaluations"]] == [200] and weak["updates"] == 99
    assert healthy["evaluations"] == next(execute(runs[:1], 1))[1]["evaluations"]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "write_report", lambda results: None)
    options = dict(steps=400, evaluations=4, hyperparams=SETTINGS, gap_kwargs=GAP, jobs=1, descriptive=True)
    return lambda name, **changes: compare(Walk, {"a": {}}, tmp_path / name, **options | changes)


def test_any_member_can_be_kept_as_an_ordinary_model(study):
    first = study("kept", seeds=2)
    assert not (first.path / "models").exists()
    again = study("kept", seeds=2, keep_models=True)
    assert again.evaluations.equals(first.evaluations)
    single = study("single", seeds=2, keep_models=True, populations=False)
    member, alone = (
        DoubleDuelingDQN.load(x.path / "models" / "a_seed1.zip", Walk()) for x in (again, single)
    )
    th.testing.assert_close(state(member), state(alone), atol=1e-3, rtol=1e-3)
    obs = Walk().reset(seed=0)[0]
    assert (
        Agent.load(again.path / "models" / "a_seed1.zip").act(obs)
        == member.predict(obs, deterministic=True)[0]
    )
    assert member.learn(150, reset_num_timesteps=False).num_timesteps == 550


def test_the_commands_play_a_kept_model_on_its_arms_env(tmp_path, capsys):
    runs = runs_of({"a": {"env_kwargs.is_slippery": False}}, 1, "FrozenLake-v1", 10, keeps_model=True)
    (tmp_path / "kept.zip").write_bytes(next(execute(runs, 1))[1]["model"])
    assert main(["evaluate", str(tmp_path / "kept.zip"), "--episodes", "1"]) == 0
    assert "FrozenLake-v1 (env_kwargs={'is_slippery': False})" in capsys.readouterr().out


def test_an_interrupted_single_run_goes_on_from_its_checkpoint_unless_that_is_damaged(study, monkeypatch):
    study = partial(study, seeds=1, populations=False)
    whole, saved, save = study("whole"), [], DoubleDuelingDQN.save_checkpoint

    def save_and_stop(model, path):
        if model.num_timesteps == 250 and path not in saved:
            saved.append(save(model, path) or path)
            raise KeyboardInterrupt

    monkeypatch.setattr(DoubleDuelingDQN, "save_checkpoint", save_and_stop)
    monkeypatch.setattr(worker, "CHECKPOINT_SECONDS", 0)
    # A pause would put the next checkpoint off, past step 250.
    monkeypatch.setattr(worker, "time", SimpleNamespace(time=time.time, monotonic=lambda: 0))
    for name in ("cut [1]*", "damaged"):
        with pytest.raises(KeyboardInterrupt):
            study(name)
    saved[1].write_bytes(saved[1].read_bytes()[:-99])
    assert study("damaged").evaluations.equals(whole.evaluations)

    saved[0].with_name(".a_seed0.ckpt.0123.partial").touch()  # as a killed writer leaves it
    StudyFolder(whole.path.with_name("cut [1]*")).save_outcome("a_seed0", "Its process died.")
    monkeypatch.setattr(DoubleDuelingBase, "learn", None)  # it must not start again
    resumed = study("cut [1]*")
    assert resumed.evaluations.equals(whole.evaluations)
    assert not (resumed.path / "checkpoints").exists()


class TwoPhases(DoubleDuelingDQN):
    def learn(self, *args, **kwargs):
        return super().learn(*args, **kwargs).learn_offline(10, reset_num_timesteps=False)


class Locked(DoubleDuelingDQN):
    def _setup_model(self):
        super()._setup_model()
        self.lock = threading.Lock()


@pytest.mark.parametrize("cls", [TwoPhases, Locked])
def test_a_subclass_that_could_not_go_on_from_a_checkpoint_runs_without(cls, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "CHECKPOINT_SECONDS", 0)
    ((_, record),) = execute(runs_of({"a": {"algo": cls}}, 1, steps=10, checkpoints=tmp_path), 1)
    assert record["evaluations"][-1]["step"] == 10
    assert not any(tmp_path.iterdir())
