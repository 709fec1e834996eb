"""What users pass works, or the message names the cause."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pettingzoo
import pytest
import supersuit
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_double_dueling import DoubleDuelingDQN, SmallCNN, load_model
from tests.helpers import Counter, Sampled, assert_same_weights, image, make
from tests.test_inherited_faults import assert_really_happened

VECTOR = spaces.Box(-1, 1, (3,))


def logged(model, steps, folder):
    model.set_logger(configure(str(folder), ["csv"]))
    model.learn(steps)
    return pd.read_csv(folder / "progress.csv")


class Team(pettingzoo.ParallelEnv):
    """Two players, each in a Counter of its own."""

    metadata, render_mode, possible_agents = {"name": "team"}, None, ["left", "right"]

    def __init__(self):
        self.games = {name: Counter() for name in self.possible_agents}

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return self.games[agent].action_space

    def by_player(self, results):
        return tuple(dict(zip(self.games, column, strict=True)) for column in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_player([game.reset() for game in self.games.values()])

    def step(self, actions):
        outcome = self.by_player([game.step(actions[name]) for name, game in self.games.items()])
        self.agents = [] if any(outcome[2].values()) else self.agents
        return outcome


def team():
    players = supersuit.pettingzoo_env_to_vec_env_v1(Team())
    return supersuit.concat_vec_envs_v1(players, 1, base_class="stable_baselines3")


class Minimal(VecEnv):
    """Has the abstract methods and no more, and never calls VecEnv's constructor."""

    num_envs, render_mode = 1, None
    close = get_attr = set_attr = env_method = env_is_wrapped = None

    def __init__(self):
        self.inner = DummyVecEnv([Counter])
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def reset(self):
        return self.inner.reset()

    def step_async(self, actions):
        self.inner.step_async(actions)

    def step_wait(self):
        return self.inner.step_wait()


@pytest.mark.parametrize("env", [team, Minimal, lambda: DummyVecEnv([Counter] * 2)])
def test_other_vec_envs_train_log_scores_and_resume(env, tmp_path):
    model = make(env(), seed=None, gamma=1, n_steps=3)
    log = logged(model, 120, tmp_path)
    assert set(log["rollout/ep_rew_mean"]) == set(log["rollout/ep_len_mean"]) == {7}
    model.save_checkpoint(tmp_path / "run")
    assert_really_happened(
        DoubleDuelingDQN.load_checkpoint(tmp_path / "run", env()).learn(20, reset_num_timesteps=False)
    )


def test_scores_without_a_monitor_are_in_the_envs_units(tmp_path):
    log = logged(make(VecNormalize(DummyVecEnv([Counter]))), 60, tmp_path)
    assert set(log["rollout/ep_rew_mean"]) == {7}


@pytest.mark.parametrize(("steps", "rows"), [(100, [100]), (2_100, [1_000, 2_000, 2_100])])
def test_an_endless_episode_is_logged(steps, rows, tmp_path):
    log = logged(make(Counter(10**9), train_freq=50), steps, tmp_path)
    assert log["time/total_timesteps"].tolist() == rows
    assert set(log["rollout/reward_per_step"]) == {1} and log["train/loss"].notna().all()


@pytest.mark.parametrize("in_dict", [False, True])
def test_a_scalar_box_trains_as_one_of_length_1(in_dict):
    def run(shape):
        space = spaces.Dict(x=spaces.Box(0, 1, shape), y=VECTOR) if in_dict else spaces.Box(0, 1, shape)
        model = make(Sampled(space), policy="MultiInputPolicy" if in_dict else "MlpPolicy").learn(40)
        assert model.predict(space.sample())[0].shape == ()
        return model

    assert_same_weights(run(()), run((1,)))


@pytest.mark.parametrize("shape", [(40, 44, 3), (3, 40, 44)])
def test_large_float_images_get_the_large_cnn(shape, tmp_path):
    env = VecNormalize(make_vec_env(lambda: Sampled(image(*shape))))
    make(env, policy="CnnPolicy").learn(24).save(tmp_path / "model")
    convolution = load_model(tmp_path / "model").q_net.features_extractor.cnn[0]
    assert convolution.weight.shape == (32, 3, 8, 8)
    assert (
        type(make(Sampled(spaces.Box(0, 1, (10, 10, 4))), policy="CnnPolicy").q_net.features_extractor)
        is SmallCNN
    )


def in_dict(**parts):
    return {"env": Sampled(spaces.Dict(parts)), "policy": "MultiInputPolicy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: in_dict(view=VECTOR, note=spaces.Text(5)), "'note'.*FilterObservation"),
        (lambda: in_dict(inner=spaces.Dict(view=VECTOR)), "'inner'.*FlattenObservation"),
        (lambda: in_dict(cards=spaces.Sequence(VECTOR)), "'cards'"),
        (lambda: {"env": "Blackjack-v1"}, "Tuple.*FlattenObservation"),
        (
            lambda: {"env": Sampled(spaces.MultiDiscrete([[2, 2], [2, 2]]))},
            "(?s)MultiDiscrete.*FlattenObservation",
        ),
        (lambda: {"env": gym.make_vec("CartPole-v1", 2)}, "make_vec_env"),
        (lambda: {"env": Counter}, "Call a class"),
        (lambda: {"env": Team()}, "SuperSuit"),
        (lambda: {"policy": "MultiInputPolicy"}, "MlpPolicy"),
        (lambda: {"policy": "MLPPolicy"}, "Did you mean 'MlpPolicy'"),
        (lambda: {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [8]}}}, "net_arch must be a list"),
        (lambda: {"policy_kwargs": {"net_arch": 64}}, "net_arch must be a list"),
        (lambda: {"policy_kwargs": {"net_arch": [64, 0]}}, "net_arch must be a list"),
        (lambda: {"policy_kwargs": {"stream_arch": "64"}}, "stream_arch must be a list"),
        (lambda: {"policy_kwargs": {"activation_fn": th.nn.ReLU()}}, "activation_fn must be a class"),
        (
            lambda: {
                "env": VecNormalize(make_vec_env(lambda: Sampled(spaces.Dict(view=image(3, 40, 40))))),
                "policy": "MultiInputPolicy",
            },
            "'view'.*norm_obs_keys",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        make(**arguments())


class Scripted(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, first, *later):
        self.observation_space, self.first, self.later = space, first, list(later)

    def reset(self, *, seed=None, options=None):
        return self.first

    def step(self, action):
        return self.later.pop(0)


OBS = np.zeros(3, np.float32)
REST = (0.0, False, False, {})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Scripted(spaces.Box(0, 1, (2,)), np.zeros(2)), r"reset\(\) must return \(obs, info\)"),
        (
            Scripted(VECTOR, (OBS, {}), (OBS, 0.0, False, {})),
            r"step\(\) must return \(obs, reward, terminated",
        ),
        (Scripted(VECTOR, (OBS, {}), (OBS, 0.0, False, False, None)), "with info a dict"),
        (Scripted(VECTOR, (OBS, {}), (OBS, None, False, False, {})), "one number or bool as reward"),
        (Scripted(VECTOR, (0.5, {})), r"shape \(\), which does not fit Box"),
        (Scripted(VECTOR, (OBS, {}), (np.zeros(4), *REST)), r"step\(\) is float64 of shape \(4,\)"),
        (Scripted(image(1, 2, 2), (np.full((1, 2, 2), 0.5), {})), "float64.*uint8"),
        (Scripted(spaces.Dict(a=VECTOR), ({"b": OBS}, {})), r"obs\['a'\].*missing"),
        (
            Scripted(spaces.Discrete(3), (0, {}), (1, *REST), (3, *REST)),
            r"3, which is outside Discrete\(3\), at step 2",
        ),
    ],
)
def test_an_env_that_breaks_its_contract_is_named(env, message):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    with pytest.raises(ValueError, match=message):
        make(env, policy=policy).learn(4)
    assert not {"step", "reset"} & vars(env).keys()
