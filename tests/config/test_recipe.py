"""The general recipe fits itself to an env and a run, and gives way to the user."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, SmallCNN
from sb3_double_dueling.cli import main
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.presets.recipe import MAX_BUFFER_BYTES, VECTORS
from tests.helpers import Counter, Masked, Sampled, assert_same_weights, image, masked_env

QUICK = {"n_timesteps": 64, "learning_starts": 32, "batch_size": 8, "verbose": 0, "compile": False}

NETWORK = VECTORS["policy_kwargs"] | {"optimizer_class": th.optim.AdamW}
DECAY = NETWORK["optimizer_kwargs"]["weight_decay"]


def build(env="FrozenLake-v1", cls=DoubleDuelingDQN, **overrides):
    return cls.from_preset(env, **QUICK | overrides)


class Showing(Sampled):
    """Starts with one value everywhere."""

    def __init__(self, space, value):
        super().__init__(space)
        self.value = value

    def reset(self, **kwargs):
        return np.full_like(super().reset(**kwargs)[0], self.value), {}


@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DoubleDuelingQRDQN])
def test_an_env_without_an_entry_gets_the_recipe_and_its_length(cls, capsys):
    model = cls.from_preset("FrozenLake-v1", n_timesteps=48).learn()
    assert type(model) is cls and model.num_timesteps == 48 and model._n_updates > 0
    assert model.layer_norm and model.cut_returns and model.normalize_rewards
    assert (model.n_envs, model.exploration_repeat) == (VECTORS["n_envs"], VECTORS["exploration_repeat"])
    first, second = capsys.readouterr().out.splitlines()
    assert "general recipe for vectors" in first and "48 steps" in first and "learning_rate" in second
    build()
    assert not capsys.readouterr().out


def test_from_preset_builds_what_train_builds_and_the_record_outlives_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--steps=120", "--seed=3", "--no-gif", "--no-progress", "--set=gamma=0.5"]
    assert main(["train", "FrozenLake-v1", *options]) == 0
    model = DoubleDuelingDQN.from_preset("FrozenLake-v1", seed=3, n_timesteps=120, gamma=0.5).learn()
    assert_same_weights(model, DoubleDuelingDQN.load("runs/FrozenLake-v1_1/model.zip"))

    record = json.loads(Path("runs/FrozenLake-v1_1/config.json").read_text())
    monkeypatch.setitem(VECTORS, "n_steps", model.n_steps + 1)
    config = Config.from_dict(record)
    assert_same_weights(model, config.make_model(config.make_env(3), 3).learn())


def test_the_constructors_defaults_have_a_name():
    ours, stock = DoubleDuelingDQN.from_preset("CartPole-v1", "sb3"), DQN("MlpPolicy", "CartPole-v1")
    for name in ("learning_rate", "n_envs", "n_steps", "buffer_size", "target_update_interval"):
        assert getattr(ours, name) == getattr(stock, name)


@pytest.mark.parametrize("preset", [None, {"n_envs": 4, "train_freq": 1, "gradient_steps": 2}])
def test_any_number_of_envs_gets_as_many_updates_per_step(preset):
    envs = ["FrozenLake-v1", Counter, Counter(), make_vec_env(Counter, 8), make_vec_env(Counter, 3)]
    models = [build(env, preset=preset, learning_starts=0, n_timesteps=48).learn() for env in envs]
    assert [model.n_envs for model in models] == [4, 4 if preset else 1, 1, 8, 3]
    assert len({model._n_updates for model in models}) == 1


def test_an_env_of_the_users_is_made_once():
    made = []
    config = load_config(lambda: made.append(Counter()) or made[-1])
    assert not made
    config.make_model(config.make_env(0), 0)
    assert "1 env" in config.origin and config.to_record()["hyperparams"]["n_envs"] == len(made) == 1


def test_the_length_of_the_run_sets_the_start_the_target_and_the_buffer():
    def settings(steps, space=None):
        env = lambda: Sampled(space or spaces.Discrete(2))  # noqa: E731
        return load_config(env, overrides={"n_timesteps": steps}).resolved().hyperparams

    short, long = settings(2_000), settings(10**7)
    assert short["learning_starts"] <= 200 and 2_000 / short["target_update_interval"] >= 40
    assert long["target_update_interval"] >= 1_000 and long["buffer_size"] == 10**6
    assert settings(10**7, image(4, 84, 84))["buffer_size"] * 4 * 84 * 84 <= MAX_BUFFER_BYTES


@pytest.mark.parametrize(
    ("steps", "gamma", "start"),
    [(1_000, 0.95, 250), (100_000, 0.95, 10_000), (400_000, 0.975, 20_000), (10**7, 0.99, 100_000)],
)
def test_a_grids_horizon_grows_with_the_run_and_a_short_run_still_learns(steps, gamma, start):
    config = load_config(lambda: Showing(image(7, 7, 3), 5), overrides={"n_timesteps": steps}).resolved()
    assert (config.hyperparams["gamma"], config.hyperparams["learning_starts"]) == (gamma, start)


@pytest.mark.parametrize(
    ("space", "value", "seen"),
    [
        (image(7, 7, 3), 5, 5),
        (image(7, 7, 3), 0, 0),
        (image(7, 7, 3), 255, 1),
        (image(40, 40, 1), 1, 1),
        (image(40, 40, 1), 51, 0.2),
        (spaces.Box(0, 1, (10, 10, 4), bool), 1, 1),
        (spaces.Box(0, 3, (2, 5, 5), np.int8), 3, 3),
    ],
)
def test_pixels_are_divided_by_255_and_codes_are_not(space, value, seen):
    model, inputs = build(Showing(space, value)), []
    convolution = next(layer for layer in model.q_net.modules() if isinstance(layer, th.nn.Conv2d))
    convolution.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model.q_values(np.full(space.shape, value, space.dtype))
    assert inputs[0].unique().tolist() == pytest.approx([seen]) and not model.normalize_observations


def test_a_grid_in_a_dict_gets_a_cnn_and_its_neighbours_are_scaled():
    space = spaces.Dict(grid=spaces.Box(0, 1, (5, 5, 2), bool), fuel=spaces.Box(0, 1e4, (1,)))
    net = build(Sampled(space)).learn().q_net
    assert isinstance(net.features_extractor.extractors["grid"], SmallCNN) and net.scaler.keys == ["fuel"]


class MaskedByInfo(Masked):
    action_masks = property()  # which hasattr does not find

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": self.mask}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask}


def test_masks_are_switched_on_where_the_env_has_them():
    workers = make_vec_env(
        MaskedByInfo, 1, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    for env in (masked_env, MaskedByInfo, workers):  # each fails on an illegal action
        assert build(env).learn().action_masking
    workers.close()
    assert not build(Counter).action_masking and not build(masked_env, action_masking=False).action_masking


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"n_envs": 1}, {"n_envs": 1}),
        ({"normalize": False}, {"normalize_observations": False, "normalize_rewards": False}),
        ({"normalize": True}, {"normalize_rewards": True, "trained_with_vec_normalize": False}),
        ({"normalize": {"clip_obs": 5}}, {"normalize_rewards": False, "trained_with_vec_normalize": True}),
        ({"train_freq": (1, "episode")}, {"n_envs": 1, "gradient_steps": -1}),
        ({"replay_buffer_class": ReplayBuffer}, {"cut_returns": False, "n_steps": 1}),
        ({"optimize_memory_usage": True}, {"optimize_memory_usage": True}),
        ({"policy": DQNPolicy}, {"layer_norm": False}),
        ({"prioritized_replay": True, "noisy": True, "frame_stack": 2}, {"cut_returns": True}),
        (
            {"policy_kwargs": {"activation_fn": th.nn.Tanh}},
            {"policy_kwargs": NETWORK | {"activation_fn": th.nn.Tanh}},
        ),
        ({"policy_kwargs": "dict(net_arch=[8])"}, {"policy_kwargs": NETWORK | {"net_arch": [8]}}),
    ],
)
def test_an_override_wins_and_collides_with_nothing(overrides, expected):
    model = build("CartPole-v1", preset="recipe", **overrides).learn()
    assert {name: getattr(model, name) for name in expected} == expected and model._n_updates


@pytest.mark.parametrize(
    ("options", "kind", "decay", "eps"),
    [
        ({}, th.optim.AdamW, DECAY, 1e-8),
        ({"optimizer_kwargs": {"eps": 1e-4}}, th.optim.AdamW, DECAY, 1e-4),
        ({"optimizer_kwargs": "dict(weight_decay=0)"}, th.optim.AdamW, 0, 1e-8),
        ({"optimizer_class": th.optim.Adam}, th.optim.Adam, 0, 1e-8),
        ({"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"eps": 0.1}}, th.optim.RMSprop, 0, 0.1),
    ],
)
def test_the_weight_decay_is_for_the_recipes_optimizer_alone(options, kind, decay, eps):
    optimizer = build("CartPole-v1", preset="recipe", policy_kwargs=options).policy.optimizer
    assert type(optimizer) is kind
    assert (optimizer.defaults["weight_decay"], optimizer.defaults["eps"]) == (decay, eps)


def test_hindsight_replay_and_a_users_own_statistics():
    env = BitFlippingEnv(4, continuous=False, max_steps=4)
    model = build(env, replay_buffer_class=HerReplayBuffer).learn()
    assert model._n_updates and not model.normalize_observations
    assert not build(VecNormalize(make_vec_env(Counter))).learn().normalize_observations


def test_a_subclass_gets_its_own_arguments():
    class Mine(DoubleDuelingDQN):
        def __init__(self, *args, bonus=0, **kwargs):
            super().__init__(*args, **kwargs)
            self.bonus = bonus

    assert build(cls=Mine, bonus=2).bonus == 2


@pytest.mark.parametrize(
    ("env", "overrides", "cause"),
    [
        (Counter(), {"n_envs": 4}, "already exists"),
        (Counter(), {"env_kwargs": {"length": 2}}, "already exists"),
        (Counter, {"gama": 0.9}, "gamma"),
        (Counter, {"preset": "rainbow"}, "DoubleDuelingQRDQN"),
        (Counter, {"preset": "recipie"}, "'recipe'"),
        (Counter, {"train_freq": "often"}, "train_freq"),
        ("Pendulum-v1", {}, "Discrete"),
        (gym.make_vec("CartPole-v1"), {}, "make_vec_env"),
        (None, {}, "env must be"),
    ],
)
def test_bad_input_names_its_cause(env, overrides, cause):
    with pytest.raises(ValueError, match=cause):
        build(env, **overrides)
