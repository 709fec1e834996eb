"""The gap is of the env as it is now, and leaves training alone."""

import random
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.gap_processes import Leaky, constant, known_model
from sb3_double_dueling import DoubleDuelingDQN, PredictionGapCallback, measure_prediction_gap
from tests.gap.test_envs import FEW, FORKED

SMALL = {"buffer_size": 200, "learning_starts": 500, "seed": 0, "gamma": 1}
WORLDS = [SimpleNamespace(floor=0)]
JITTER = random.Random()


class Lift(gym.Env):
    """Rises one floor a step, for a reward of 1, up to the fifth. It keeps the floor in the first world."""

    observation_space, action_space = gym.spaces.Box(-9, 99, (1,)), gym.spaces.Discrete(2)
    client = 0

    @property
    def world(self):
        return WORLDS[self.client]

    def observe(self):
        return np.float32([self.world.floor])

    def reset(self, *, seed=None, options=None):
        self.world.floor = 0
        return self.observe(), {}

    def step(self, action):
        self.world.floor += 1
        return self.observe(), 1.0, self.world.floor >= 5, False, {}

    def close(self):
        self.world.floor = None


class ClassLift(Lift):
    world: ClassVar = SimpleNamespace(floor=0)


class BlindLift(Lift):
    def observe(self):
        return np.zeros(1, np.float32)


class ShakyLift(Lift):
    def observe(self):
        return super().observe() + JITTER.random()


class FileWorld:
    @property
    def floor(self):
        return int(Path("floor").read_text())

    @floor.setter
    def floor(self, floor):
        with open("floor", "r+" if Path("floor").exists() else "w") as file:  # truncating is slow
            file.write(f"{floor:<20}")


class FileLift(Lift):
    """Its world is one for all processes, like a server."""

    world = FileWorld()

    def close(self):
        pass


class OwnLift(Lift):
    """Connects to a world of its own, which it knows by a number."""

    def __init__(self):
        self.client = len(WORLDS)
        WORLDS.append(SimpleNamespace(floor=0))


class RebuiltLift(OwnLift, gym.utils.EzPickle):
    def __init__(self):
        OwnLift.__init__(self)
        gym.utils.EzPickle.__init__(self)


def assert_rose_floor_by_floor(model):
    assert model.replay_buffer.next_observations[:40].ravel().tolist() == [1, 2, 3, 4, 5] * 8


@pytest.mark.parametrize("env", [Lift, ClassLift, BlindLift, ShakyLift, OwnLift])
@pytest.mark.parametrize("as_instance", [False, True])
def test_a_shared_simulator_is_refused_before_training_and_stays_open(env, as_instance):
    model = DoubleDuelingDQN("MlpPolicy", env(), **SMALL)
    with pytest.raises(ValueError, match=r"share state.*SubprocVecEnv"):
        model.learn(40, PredictionGapCallback(env() if as_instance else None, **FEW))
    assert model.num_timesteps == 0 and model.env.envs[0].unwrapped.world.floor is not None
    model.learn(40, reset_num_timesteps=False)
    assert model.replay_buffer.dones[:40].ravel().tolist() == [0, 0, 0, 0, 1] * 8


def test_new_instances_on_the_training_simulator_are_refused_too():
    with pytest.raises(ValueError, match="share state"):
        DQN("MlpPolicy", Lift(), **SMALL).learn(40, PredictionGapCallback(Lift, **FEW))
    assert WORLDS[0].floor is not None


@pytest.mark.parametrize(
    ("env", "eval_env"),
    [(Lift, lambda: make_vec_env(Lift, 2, **FORKED)), (OwnLift, OwnLift), (RebuiltLift, None)],
    ids=["processes", "own simulators", "rebuilt"],
)
def test_the_remedies_measure_rightly_and_leave_training_alone(env, eval_env):
    callback = PredictionGapCallback(eval_env, eval_freq=7, **FEW)
    assert_rose_floor_by_floor(DoubleDuelingDQN("MlpPolicy", env(), **SMALL).learn(40, callback))
    assert {result.realized for _, result in callback.history} == {3}


@pytest.mark.parametrize("source", [lambda: None, Lift, lambda: Lift, lambda: DummyVecEnv([Lift] * 3)])
def test_after_training_a_shared_simulator_plays_one_stream_at_a_time(source):
    model = DoubleDuelingDQN("MlpPolicy", Lift(), **SMALL).learn(12)
    result = measure_prediction_gap(model, source(), n_streams=3, n_states=5)
    assert result.returns.tolist() == [5, 4, 3, 2, 1] * 3
    buffer = model.learn(8, reset_num_timesteps=False).replay_buffer
    assert (buffer.next_observations[:20] == buffer.observations[:20] + 1).all()


class Unseeded(Leaky):
    def step(self, action):
        return np.ones(1, np.float32), JITTER.random(), JITTER.random() < 0.05, False, {}


class Alternating(Leaky):
    sign = 1

    def reset(self, **kwargs):
        self.sign = -self.sign
        return super().reset(**kwargs)

    def step(self, action):
        return np.ones(1, np.float32), self.sign, False, False, {}


@pytest.mark.parametrize("env", [Unseeded, Alternating])
def test_noise_and_memory_are_not_taken_for_sharing(env):
    JITTER.seed(0)
    callback = PredictionGapCallback(max_steps=100, **FEW)
    DQN("MlpPolicy", env(), **SMALL).learn(4, callback)
    assert len(callback.history) == 1


class Wage(Leaky):
    """One step, which pays what any of several places says."""

    bonus = 0.0

    def __init__(self, terms=None):
        super().__init__()
        self.terms, self.table = terms or SimpleNamespace(extra=0.0), np.zeros(2)

    def step(self, action):
        pay = self.reward + self.terms.extra + self.table[0] + self.bonus
        return np.ones(1, np.float32), pay, True, False, {}

    def promote(self):
        self.reward = 3.0


class RebuiltWage(Wage, gym.utils.EzPickle):
    def __init__(self):
        Wage.__init__(self)
        gym.utils.EzPickle.__init__(self)
        self.engine = threading.Lock()


class At(BaseCallback):
    def __init__(self, step, change):
        super().__init__()
        self.step, self.change = step, change

    def _on_step(self):
        if self.num_timesteps == self.step:
            self.change(self.model)
        return True


def realized_over_time(env, change, algorithm=DoubleDuelingDQN):
    callback = PredictionGapCallback(eval_freq=8, **FEW)
    algorithm("MlpPolicy", env, **SMALL).learn(24, [At(12, change), callback]).env.close()
    return [result.realized for _, result in callback.history]


@pytest.mark.parametrize("env", [Wage, RebuiltWage])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.env.env_method("promote"),
        lambda model: setattr(model.env.get_attr("terms")[0], "extra", 2.0),
        lambda model: model.env.get_attr("table")[0].fill(2),
        lambda model: model.env.env_method("set_wrapper_attr", "bonus", 2.0),
    ],
    ids=["attribute", "object", "array", "new attribute"],
)
def test_the_gap_follows_a_curriculum(env, change):
    assert realized_over_time(env(), change) == [1, 3, 3]


@pytest.mark.parametrize("env", [Wage, RebuiltWage])
def test_the_gap_follows_a_curriculum_in_workers(env):
    venv = make_vec_env(env, 2, **FORKED)
    assert realized_over_time(venv, lambda model: model.env.env_method("promote"), DQN) == [1, 3, 3]


def test_the_gap_follows_set_attr_and_set_env():
    assert realized_over_time(DummyVecEnv([Wage]), lambda model: model.env.set_attr("reward", 3)) == [1, 3, 3]
    harder = Wage(SimpleNamespace(extra=2))
    assert realized_over_time(Wage(), lambda model: model.set_env(harder)) == [1, 3, 3]


def test_lunar_lander_is_measured_with_what_was_set_on_it():
    pytest.importorskip("Box2D")

    def score(env):
        return measure_prediction_gap(known_model(env, constant(1, 0, 0, 0)), **FEW).score

    env = gym.make("LunarLander-v3")
    env.reset(seed=0)
    env.unwrapped.gravity = -3.0
    assert score(env) == score(gym.make("LunarLander-v3", gravity=-3.0)) != score("LunarLander-v3")


def test_an_env_that_opens_something_later_does_not_end_the_run():
    with pytest.warns(UserWarning, match="no longer be copied"):
        assert (
            realized_over_time(Wage(), lambda model: model.env.set_attr("log", threading.Lock())) == [1] * 3
        )


def test_workers_on_one_simulator_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workers = make_vec_env(FileLift, 2, **FORKED)
    with pytest.raises(ValueError, match="share state"):
        DQN("MlpPolicy", FileLift(), **SMALL).learn(40, PredictionGapCallback(workers, **FEW))
    workers.close()


class Sparring(Leaky):
    """Pays what its opponent plays."""

    def step(self, action):
        observation = np.ones(1, np.float32)
        return observation, float(self.opponent.predict(observation)[0]), True, False, {}


@pytest.mark.parametrize("algorithm", [DQN, DoubleDuelingDQN])
def test_an_env_that_holds_the_model_is_measured_and_training_is_the_same(algorithm):
    def rewards(callback):
        env = Sparring()
        env.opponent = algorithm("MlpPolicy", env, exploration_final_eps=1.0, **SMALL)
        return env.opponent.learn(60, callback).replay_buffer.rewards[:60].tolist()

    callback = PredictionGapCallback(eval_freq=20, **FEW)
    assert rewards(callback) == rewards(None)
    assert len(callback.history) == 3 and 0 < callback.history[-1][1].realized < 1


@pytest.mark.parametrize("options", [{}, FORKED], ids=["dummy", "subproc"])
def test_the_gap_follows_a_curriculum_after_the_env_has_opened_something(options):
    class Logging(Wage):
        def promote(self):
            self.log, self.reward = threading.Lock(), 3.0

    venv = make_vec_env(Logging, 2, **options)
    assert realized_over_time(venv, lambda model: model.env.env_method("promote")) == [1, 3, 3]
