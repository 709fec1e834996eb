"""The evaluation env: in the units of training, in any form, and given back as it was."""

import random
import threading
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import wrappers
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from benchmarks.gap_processes import Leaky, constant, known_model
from sb3_double_dueling import Agent, DoubleDuelingDQN, load_model, measure_prediction_gap
from sb3_double_dueling.envs import window

FEW = {"n_streams": 2, "n_states": 20}
FORKED = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}


def steady(reward=1.0):
    """Worth ten times its reward at gamma 0.9."""
    return wrappers.TimeLimit(Leaky(reward=reward), 30)


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=8)


def net(env, **kwargs):
    return DQN("MlpPolicy", env, buffer_size=100, seed=0, device="cpu", **kwargs)


class GlobalNoise(Leaky):
    def step(self, action):
        reward = random.random() + np.random.rand() + th.rand(1).item()
        return np.ones(1, np.float32), reward, True, False, {}


class VecDouble(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, 2 * rewards, dones, infos


@pytest.mark.parametrize(
    "source",
    [
        cartpole,
        lambda: cartpole,
        lambda: make_vec_env(cartpole, 3),
        lambda: make_vec_env(cartpole, 2, **FORKED),
        lambda: lambda: make_vec_env(cartpole, 6),
        lambda: lambda env=cartpole(): env,  # noqa: B008
    ],
    ids=["env", "factory", "dummy", "subproc", "vec factory", "one instance"],
)
def test_every_form_of_env_gives_the_same_result(source):
    model, env = net(cartpole()), source()
    expected = measure_prediction_gap(model, seed=1, n_streams=6, n_states=20, epsilon=0.3)
    result = measure_prediction_gap(model, env, seed=1, n_streams=6, n_states=20, epsilon=0.3)
    assert result.scalars() == pytest.approx(expected.scalars(), rel=1e-5)
    assert (result.score, result.distinct_streams) == (8, 6)
    assert result.returns.max() > 8
    getattr(env, "close", lambda: None)()


def test_an_id_and_its_misspelling():
    model = net("CartPole-v1")
    assert measure_prediction_gap(model, "CartPole-v1", **FEW).gap == measure_prediction_gap(model, **FEW).gap
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        measure_prediction_gap(model, "Cartpole-v1")
    with pytest.raises(ValueError, match="observation_space"):
        measure_prediction_gap(model, "Acrobot-v1")
    for wrong in (3, lambda: 3):
        with pytest.raises(ValueError, match=r"gymnasium\.Env"):
            measure_prediction_gap(model, wrong)


def test_streams_are_rounded_up_to_the_size_of_a_vec_env():
    assert measure_prediction_gap(net(cartpole()), make_vec_env(cartpole, 4), n_states=5).n_streams == 12


def test_unwrapped_envs_in_subprocesses():
    venv = SubprocVecEnv([lambda: Leaky(end_chance=1, reward=3)] * 2, "fork")
    result = measure_prediction_gap(known_model(Leaky(), constant(4, 0)), venv, **FEW)
    assert (result.gap, result.score, len(result.returns)) == (1, 3, 40)
    with pytest.raises(ValueError, match="Pass an evaluation env"):
        measure_prediction_gap(known_model(venv, constant(4, 0)))
    venv.close()


@pytest.mark.parametrize("options", [{}, FORKED], ids=["dummy", "subproc"])
def test_the_env_comes_back_as_found(tmp_path, options):
    inner = make_vec_env(steady, 2, monitor_dir=tmp_path, **options)
    venv = VecNormalize(inner, norm_obs=False, norm_reward=False)
    venv.ret_rms.update(np.arange(5.0))
    files = {path: path.read_text() for path in tmp_path.iterdir()}
    seeds, statistics = inner.seed(5), deepcopy(vars(venv.ret_rms))
    model = known_model(steady(), constant(10, 0), gamma=0.9)
    model.env = None
    result = measure_prediction_gap(model, venv, **FEW)
    assert result.gap == pytest.approx(0, abs=1e-5) and "norm_reward=False" in result.summary()
    assert {path: path.read_text() for path in tmp_path.iterdir()} == files
    assert (venv.training, vars(venv.ret_rms), inner._seeds) == (True, statistics, seeds)
    assert venv.get_attr("total_steps") == [0, 0]
    venv.reset()
    steps = [venv.step(np.zeros(2, int)) for _ in range(30)]
    assert [dones[0] for _, _, dones, _ in steps] == [False] * 29 + [True]
    assert set(steps[-1][3][0]) == {"episode", "terminal_observation", "TimeLimit.truncated"}
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 3
    venv.close()


@pytest.mark.parametrize("held", [None, threading.Lock()], ids=["copied", "borrowed"])
def test_the_env_comes_back_after_an_error(held):
    env, model = Monitor(steady(), allow_early_resets=False), known_model(steady(), lambda _: 1 / 0)
    env.unwrapped.held = held
    generator = env.np_random
    with pytest.raises(ZeroDivisionError):
        measure_prediction_gap(model, env)
    assert env.env._max_episode_steps == 30 and env.np_random is generator
    assert "step" not in {**vars(env), **vars(env.unwrapped)}
    env.reset()


def test_the_model_and_the_global_generators_are_left_alone():
    model = net(GlobalNoise())
    model.q_net.q_net.insert(1, th.nn.BatchNorm1d(64))
    model.q_net.q_net.insert(2, th.nn.Dropout())
    model.policy.set_training_mode(True)

    def state():
        return repr(
            [
                random.getstate(),
                np.random.get_state(),
                th.get_rng_state().tolist(),
                model.action_space.np_random.bit_generator.state,
                [module.training for module in model.policy.modules()],
                [buffer.tolist() for buffer in model.policy.buffers()],
            ]
        )

    before = state()
    first = measure_prediction_gap(model, epsilon=0.5, **FEW)
    assert state() == before
    random.seed(1), np.random.seed(1), th.manual_seed(1)
    assert measure_prediction_gap(model, epsilon=0.5, **FEW).scalars() == first.scalars()
    assert measure_prediction_gap(model, seed=1, epsilon=0.5, **FEW).gap != first.gap


def normalized(envs=1):
    venv = VecNormalize(make_vec_env(steady, envs) if isinstance(envs, int) else envs)
    venv.obs_rms.mean[:], venv.obs_rms.var[:] = 0.5, 0.25**2  # the observation 1 becomes 2
    venv.ret_rms.var, venv.ret_rms.count = 16.0, 100  # the reward 1 becomes 0.25
    return venv


@pytest.mark.parametrize(
    "source",
    [lambda: None, steady, lambda: steady, lambda: VecNormalize(make_vec_env(steady), norm_reward=False)],
)
def test_vec_normalize_uses_the_frozen_training_statistics(source):
    training = normalized(3)
    model = known_model(training, lambda observations: observations * [1.25, 0], gamma=0.9)
    result = measure_prediction_gap(model, source(), **FEW)
    assert (result.predicted, result.realized, result.reward_scale) == pytest.approx((2.5, 2.5, 0.25))
    assert result.score == 30
    assert (training.training, training.ret_rms.count, training.obs_rms.mean[0]) == (True, 100, 0.5)


@pytest.mark.parametrize(("scaled", "reward"), [(True, 0.25), (False, 1.0)])
def test_a_loaded_model_is_measured_in_the_units_that_it_learnt(scaled, reward, tmp_path):
    env = normalized(1)
    env.training, env.norm_reward = False, scaled
    DoubleDuelingDQN("MlpPolicy", env, gamma=0.9, learning_starts=0).learn(8).save(tmp_path / "model")
    env.norm_reward = not scaled
    result = measure_prediction_gap(DoubleDuelingDQN.load(tmp_path / "model"), env, **FEW)
    assert result.realized == pytest.approx(10 * reward, rel=0.01)
    assert "norm_reward" not in result.summary() and env.norm_reward is not scaled


def test_a_loaded_model_uses_the_statistics_that_it_is_given():
    model = known_model(steady(), lambda observations: observations * [1.25, 0], gamma=0.9)
    model.env = None
    assert measure_prediction_gap(model, normalized(), **FEW).gap == pytest.approx(0, abs=1e-5)
    with pytest.raises(ValueError, match="no statistics"):
        measure_prediction_gap(model, VecNormalize(make_vec_env(steady)))
    with pytest.raises(ValueError, match="no training env"):
        measure_prediction_gap(model)


def test_gymnasium_normalization_uses_the_frozen_training_statistics():
    training, evaluation = wrappers.NormalizeReward(steady()), wrappers.NormalizeReward(steady())
    training.return_rms.var = 16.0
    result = measure_prediction_gap(known_model(training, constant(2.5, 0), gamma=0.9), evaluation, **FEW)
    assert result.gap == pytest.approx(0, abs=1e-5)
    assert (training.return_rms.var, evaluation.return_rms.var) == (16, 1)
    assert evaluation.update_running_mean


@pytest.mark.parametrize("env", [None, steady])
def test_frame_stacks_are_rebuilt(env):
    training = VecMonitor(VecFrameStack(DummyVecEnv([steady] * 3), 3))
    model = known_model(training, lambda stacks: stacks.sum(axis=1, keepdims=True) * [1, 0])
    result = measure_prediction_gap(model, env, n_streams=2, n_states=4)
    assert result.predictions.tolist() == [1, 2, 3, 3] * 2


class Lives(Leaky):
    """Three lives of two steps, each paying 10."""

    @property
    def ale(self):
        return self

    def lives(self):
        return 3 - self.age // 3

    def reset(self, **kwargs):
        self.age = 1  # after a lost life, EpisodicLifeEnv spends a step on the reset
        return super().reset(**kwargs)

    def step(self, action):
        self.age += 1
        return np.ones(1, np.float32), 10.0 * (self.age % 3 != 1), self.age == 9, False, {}


def test_returns_are_clipped_and_per_life_and_the_score_is_raw_and_per_game():
    def build():
        return ClipRewardEnv(EpisodicLifeEnv(Lives()))

    model = known_model(build(), constant(2, 0), gamma=1)
    result = measure_prediction_gap(model, build(), n_streams=3, n_states=8)
    assert result.returns.tolist() == [2, 1] * 12
    assert (result.score, result.start_gap) == (60, 0)


def test_atari_is_copied_with_its_wrapper_arguments():
    gym.register_envs(pytest.importorskip("ale_py"))
    options = {"screen_size": 36, "noop_max": 3}
    venv = VecFrameStack(make_atari_env("SpaceInvadersNoFrameskip-v4", wrapper_kwargs=options), 2)
    model = known_model(venv, constant(0, 1, 0, 0, 0, 0), "CnnPolicy", gamma=0)
    result = measure_prediction_gap(model, n_streams=2, n_states=100, max_steps=400)
    assert set(result.returns) == {0, 1}
    assert result.score >= 5 * result.returns.sum() / 2  # an invader is worth 5 or more


def scaled(factor):
    return wrappers.TransformReward(steady(), lambda reward: factor * reward)


@pytest.mark.parametrize(
    ("training", "evaluation", "cause"),
    [
        (lambda: ClipRewardEnv(steady()), steady, "ClipRewardEnv"),
        (steady, lambda: ClipRewardEnv(steady()), "ClipRewardEnv"),
        (lambda: scaled(2), lambda: scaled(3), "TransformReward has other arguments"),
        (steady, normalized, "VecNormalize"),
        (lambda: VecDouble(make_vec_env(steady)), steady, "VecDouble"),
    ],
)
def test_other_units_are_refused(training, evaluation, cause):
    with pytest.raises(ValueError, match=cause):
        measure_prediction_gap(known_model(training(), constant(0, 0)), evaluation())


def test_the_same_custom_wrappers_are_accepted_and_the_check_can_be_waived():
    model = known_model(VecDouble(make_vec_env(lambda: scaled(2))), constant(40, 0), gamma=0.9)
    result = measure_prediction_gap(model, VecDouble(make_vec_env(lambda: scaled(2))), **FEW)
    assert (result.realized, result.score) == pytest.approx((40, 30))
    other = VecDouble(make_vec_env(lambda: steady(2)))
    assert measure_prediction_gap(model, other, check_wrappers=False, **FEW).realized == pytest.approx(40)


@pytest.mark.parametrize("options", [{}, FORKED], ids=["dummy", "subproc"])
def test_copies_keep_settings_and_leave_the_training_env_alone(tmp_path, options):
    venv = make_vec_env(lambda: scaled(2), 2, monitor_dir=tmp_path, **options)
    venv.env_method("set_wrapper_attr", "_max_episode_steps", 25)
    venv.reset()
    result = measure_prediction_gap(known_model(venv, constant(20, 0), gamma=0.9), venv, **FEW)
    assert (result.realized, result.score) == pytest.approx((20, 25))
    assert [venv.step(np.zeros(2, int))[2][0] for _ in range(25)] == [False] * 24 + [True]
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 3
    venv.close()


def test_copies_are_independent_even_if_the_env_ignores_its_seed():
    class OwnGenerator(Leaky):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng()

        def step(self, action):
            return np.ones(1, np.float32), self.rng.random(), True, False, {}

    assert measure_prediction_gap(net(OwnGenerator()), n_states=2).distinct_streams == 10


@pytest.mark.parametrize("options", [{}, FORKED], ids=["dummy", "subproc"])
def test_an_env_that_cannot_be_copied_says_what_to_pass(options):
    def locked():
        env = steady()
        env.unwrapped.lock = threading.Lock()
        return env

    venv = make_vec_env(locked, **options)
    with pytest.raises(ValueError, match=r"cannot be copied.*lock.*Pass an evaluation env"):
        measure_prediction_gap(net(venv))
    assert venv.reset().tolist() == [[1]]
    venv.close()


@pytest.mark.parametrize("render_mode", ["human", "rgb_array"])
def test_no_window_opens(monkeypatch, render_mode):
    pytest.importorskip("pygame")
    env = gym.make("CartPole-v1", render_mode=render_mode, max_episode_steps=8)
    env.reset()
    env.render()  # now it holds a surface, which cannot be copied
    monkeypatch.setattr(type(env.unwrapped), "render", lambda _: pytest.fail("rendered"))
    for source in (None, lambda: gym.make("CartPole-v1", render_mode=render_mode, max_episode_steps=8)):
        assert measure_prediction_gap(net(env), source, **FEW).score == 8
    assert env.unwrapped.screen is not None
    env.close()


def test_a_copy_neither_draws_in_nor_closes_the_training_window(monkeypatch):
    model = net(gym.make("MaxBiasMDP-v0", render_mode="human"))
    calls = []
    for name in ("show", "close"):
        monkeypatch.setattr(window, name, lambda *args, name=name: calls.append(name))
    measure_prediction_gap(model, **FEW)
    measure_prediction_gap(model, lambda: gym.make("MaxBiasMDP-v0", render_mode="human"), **FEW)
    model.env.close()
    assert calls == ["close"]


@pytest.mark.parametrize(
    "build", [lambda: BitFlippingEnv(4), lambda: VecFrameStack(make_vec_env(SimpleMultiObsEnv, 2), 2)]
)
def test_dict_envs_are_copied_with_their_stacks_and_transposed_images(build):
    model = known_model(build(), lambda obs: np.ones((len(next(iter(obs.values()))), 4)), "MultiInputPolicy")
    assert measure_prediction_gap(model, **FEW).predicted == 1


def test_built_envs_are_closed_and_spare_the_monitor_file(tmp_path, monkeypatch):
    def build():
        return Monitor(steady(), str(tmp_path))

    closed = []
    monkeypatch.setattr(Leaky, "close", lambda env: closed.append(env))
    model = net(build()).learn(60)
    log = (tmp_path / "monitor.csv").read_text()
    for source, total in [(build, 2), (None, 2), (steady(), 2)]:  # a pickled copy has opened nothing
        measure_prediction_gap(model, source, **FEW)
        assert len(closed) == total
    assert (tmp_path / "monitor.csv").read_text() == log
    model.env.close()


def test_an_env_that_can_be_copied_is_never_stepped():
    env = cartpole()
    state = env.reset(seed=0)[0]
    measure_prediction_gap(net(cartpole()), env, **FEW)
    assert env.unwrapped.state == pytest.approx(state)


def test_an_env_that_cannot_be_copied_is_played_past_its_limit_and_keeps_its_records():
    env = Monitor(steady())
    env.unwrapped.lock = threading.Lock()
    result = measure_prediction_gap(known_model(steady(), constant(10, 0), gamma=0.9), env, **FEW)
    assert (result.realized, result.score) == pytest.approx((10, 30))
    assert env.get_total_steps() == 0
    env.reset()
    assert [env.step(0)[3] for _ in range(30)] == [False] * 29 + [True]


@pytest.mark.parametrize(
    "wrap",
    [lambda venv: VecDouble(normalized(venv)), lambda venv: normalized(VecDouble(venv))],
    ids=["above", "below"],
)
def test_a_custom_vec_wrapper_is_copied_in_its_place(wrap):
    training = wrap(make_vec_env(steady, 2))
    model = known_model(training, lambda observations: observations * [2.5, 0], gamma=0.9)
    result = measure_prediction_gap(model, n_streams=3, n_states=5)
    assert (result.predicted, result.realized, result.reward_scale) == pytest.approx((5, 5, 0.25))
    assert result.n_streams == 4 and model.get_vec_normalize_env().ret_rms.count == 100


def test_a_saved_model_brings_its_frame_stack_and_statistics(tmp_path):
    env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", seed=0), 3))
    model = DoubleDuelingDQN("MlpPolicy", env, learning_starts=50, seed=0).learn(100)
    model.save(tmp_path / "model")
    expected = measure_prediction_gap(model, **FEW)
    assert expected.reward_scale == pytest.approx(env.ret_rms.var**-0.5)
    for source in (load_model(tmp_path / "model"), Agent.load(tmp_path / "model")):
        assert measure_prediction_gap(source, "CartPole-v1", **FEW).scalars() == expected.scalars()


def test_a_released_model_without_its_statistics_is_refused_until_it_gets_them():
    folder = Path(__file__).parents[1] / "fixtures" / "models_1"
    model = load_model(folder / "vec_normalize.zip")
    with pytest.raises(ValueError, match="VecNormalize"):
        measure_prediction_gap(model, "CartPole-v1", **FEW)
    env = VecNormalize.load(folder / "statistics.pkl", make_vec_env("CartPole-v1"))
    env.norm_reward = False  # as is usual for evaluation
    assert measure_prediction_gap(model, env, **FEW).reward_scale == pytest.approx(env.ret_rms.var**-0.5)


def test_statistics_inside_a_model_leave_the_gap_in_the_envs_units():
    options = {"normalize_observations": True, "normalize_rewards": True, "learning_starts": 10, "gamma": 0.5}
    model = DoubleDuelingDQN("MlpPolicy", Leaky(end_chance=1, reward=50), **options).learn(40)
    result = measure_prediction_gap(model, **FEW)
    assert (result.realized, result.reward_scale) == (50, 1)
    assert result.predicted == pytest.approx(model.q_values(np.ones(1, np.float32)).max())


class Opaque(VecEnvWrapper):
    """Wraps a Gymnasium vector env, which has no ``seed``, as SuperSuit's adapter does."""

    def __init__(self, venv):
        self.venv, self.num_envs = venv, venv.num_envs
        self.observation_space, self.action_space = venv.single_observation_space, venv.single_action_space

    def getattr_depth_check(self, name, already_found):
        raise AttributeError(name)

    def reset(self):
        return self.venv.reset()[0]

    def step(self, actions):
        return *self.venv.step(actions)[:3], [{}] * self.num_envs

    step_wait = None


def test_another_librarys_vec_env_is_played_through_its_public_interface():
    envs = [lambda: Leaky(end_chance=1, reward=3)] * 2
    venv = Opaque(gym.vector.SyncVectorEnv(envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP))
    result = measure_prediction_gap(known_model(Leaky(), constant(4, 0)), venv, **FEW)
    assert (result.gap, result.score) == (1, 3)
