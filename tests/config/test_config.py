import argparse
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_double_dueling.cli.arguments import add_config_arguments, config_from_arguments
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import model_arguments
from sb3_double_dueling.config.parsing import evaluate

FILE = """\
CartPole-v1: &base
  n_timesteps: !!float 1e5
  learning_rate: 1e-4
  buffer_size: 5e3
  train_freq: [2, episode]
  policy_kwargs: "dict(net_arch=[16, 8], activation_fn=nn.Tanh)"
Acrobot-v1:
  <<: *base
  learning_rate: lin_1e-3
default:
  gamma: 0.5
"""


def write(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "settings.yml"
    path.write_bytes(text.encode(encoding))
    return path


def arguments(config):
    return model_arguments(config.algo, config.hyperparams)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    config = load_config("CartPole-v1", write(tmp_path, FILE.replace("\n", line_end), encoding))
    assert config.n_timesteps == 100_000
    assert arguments(config) == {
        "learning_rate": 1e-4,
        "buffer_size": 5000,
        "train_freq": (2, TrainFrequencyUnit.EPISODE),
        "policy_kwargs": {"net_arch": [16, 8], "activation_fn": torch.nn.Tanh},
    }
    assert type(arguments(config)["buffer_size"]) is int


def test_quoted_numbers_and_pasted_spaces(tmp_path):
    text = "gamma: '0.9'\nbuffer_size: \"1e3\"\npolicy_kwargs: dict(net_arch=[4,\N{NO-BREAK SPACE}4])"
    expected = {"gamma": 0.9, "buffer_size": 1000, "policy_kwargs": {"net_arch": [4, 4]}}
    assert arguments(load_config("CartPole-v1", write(tmp_path, text))) == expected


def test_entries_merge_and_fall_back_to_default(tmp_path):
    path = write(tmp_path, FILE)
    acrobot = arguments(load_config("Acrobot-v1", path))
    assert acrobot["buffer_size"] == 5000
    assert [acrobot["learning_rate"](left) for left in (1, 0.25, 0)] == pytest.approx([1e-3, 2.5e-4, 0])
    assert load_config("MountainCar-v0", path).hyperparams == {"gamma": 0.5}
    assert load_config(lambda: gym.make("CartPole-v1"), path).hyperparams == {"gamma": 0.5}


@pytest.mark.parametrize("name, algo", [("dqn", "dddqn"), ("qrdqn", "ddqrdqn")])
def test_every_entry_of_the_zoos_own_files(name, algo):
    from importlib.util import find_spec

    if not (find_spec("rl_zoo3") and find_spec("ale_py")):
        pytest.skip("needs rl_zoo3 and ale-py")
    path = Path(find_spec("rl_zoo3").origin).parent / "hyperparams" / f"{name}.yml"
    for key, entry in yaml.safe_load(path.read_text()).items():
        env_id = {"default": "FrozenLake-v1", "atari": "PongNoFrameskip-v4"}.get(key, key)
        config = load_config(env_id, path)
        assert (config.algo, config.hyperparams) == (algo, entry)
        if key != "LunarLander-v3":  # Box2D is optional
            model = config.make_model(config.make_env(0), 0, buffer_size=10)
            assert model.gamma == entry.get("gamma", 0.99)
            assert key != "atari" or model.observation_space.shape == (4, 84, 84)


def test_a_config_survives_json_and_builds_what_it_says():
    from sb3_double_dueling import ExponentialSchedule

    settings = {
        "n_envs": 2,
        "frame_stack": 3,
        "gamma": 0.9,
        "normalize": "dict(norm_reward=False, clip_obs=5)",
        "exploration_schedule": ExponentialSchedule(1.0, 0.1, 500),
        "policy_kwargs": {"activation_fn": torch.nn.ELU, "optimizer_class": "th.optim.SGD"},
        "env_wrapper": [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}}],
    }
    data = json.loads(json.dumps(load_config("CartPole-v1", settings).to_record()))
    config = Config.from_dict(data)
    env = config.make_env(0)
    model = config.make_model(env, 0)
    assert isinstance(env, VecNormalize) and isinstance(env.venv, VecFrameStack)
    assert (env.gamma, env.norm_reward, env.clip_obs, env.reset().shape) == (0.9, False, 5, (2, 12))
    assert [env.step(np.zeros(2, int))[2].all() for _ in range(3)] == [False, False, True]
    assert model.learn(120).replay_buffer.sample(5).observations.shape == (5, 12)
    assert isinstance(model.policy.optimizer, torch.optim.SGD)
    assert any(isinstance(layer, torch.nn.ELU) for layer in model.policy.modules())
    assert "ExponentialSchedule(" in data["hyperparams"]["exploration_schedule"]
    assert describe(arguments(config)["exploration_schedule"]) == data["hyperparams"]["exploration_schedule"]


def test_the_source_chooses_the_algorithm(tmp_path):
    assert load_config("CartPole-v1", {"policy_kwargs": "dict(n_quantiles=5)"}).algo == "ddqrdqn"
    assert load_config("CartPole-v1", write(tmp_path, "algo: ddqrdqn\ndefault: {}")).algo == "ddqrdqn"
    assert load_config("CartPole-v1", {}).algo == "dddqn"


def test_minatar_needs_no_registering():
    pytest.importorskip("minatar")
    assert load_config("MinAtar/Breakout-v1", {}).make_env(0).action_space.n == 3


@pytest.mark.parametrize(
    "text, message",
    [
        ("lerning_rate: 1e-3", "Did you mean 'learning_rate'"),
        ("policy: MLPPolicy", "Did you mean 'MlpPolicy'"),
        ("policy_kwargs: dict(netarch=[4])", "Did you mean 'net_arch'"),
        ("policy_kwargs: dict(activation_fn=nn.Relu)", "Did you mean 'ReLU'"),
        ("policy_kwargs: dict(net_arch=[4]", "never closed"),
        ("normalize: {norm_rewards: true}", "Did you mean 'norm_reward'"),
        ("env_wrapper: gymnasium.wrappers.TimeLimt", "Did you mean 'TimeLimit'"),
        ("CartPol-v1: {gamma: 0.9}\ndefault: {}", "entry for 'CartPol-v1'"),
        ("Acrobot-v1: {gamma: 0.9}", "no entry for CartPole-v1"),
        ("CartPole-v1: {gamma: 0.9}\nbatch_size: 8", "indent every setting"),
        ("gamma: 0,99", "gamma must be a number"),
        ("buffer_size: 100,000", "buffer_size must be a whole number"),
        ("batch_size: 0.5", "batch_size must be a whole number"),
        ("double: maybe", "True or False"),
        ("gamma: 0.9\ngamma: 0.8", "given twice at line 2"),
        ("CartPole-v1:\n\tgamma: 0.9", "line 2"),
        ("seed: 3", "not a hyperparameter"),
        ("", "should hold"),
        ("gamma: &loop [*loop]", "recursive"),
        pytest.param(f"a: &a {[0] * 400}\nb: [{'*a, ' * 400}]", "more than 100,000 values", id="aliases"),
        pytest.param("#" * 1_000_001, "too large", id="huge"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_config("CartPole-v1", write(tmp_path, text))


def test_misspelt_names_get_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        load_config("Cartpole-v1")
    with pytest.raises(ValueError, match="Did you mean 'dddqn'"):
        load_config("CartPole-v1", "ddqn")
    with pytest.raises(ValueError, match="Did you mean 'is_slippery'"):
        load_config("FrozenLake-v1", {}, env_kwargs={"slippery": False}).make_env(0)


@pytest.mark.parametrize(
    "text", ["open({!r}, 'w')", "dict(a=pathlib.Path({!r}).touch())", "[open({!r}, 'w')]"]
)
def test_expressions_are_never_run(tmp_path, text):
    with pytest.raises(ValueError, match="would have to be run"):
        evaluate(text.format(str(tmp_path / "made")))
    assert not (tmp_path / "made").exists()


def test_command_line_options_go_over_the_file(tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("env")
    add_config_arguments(parser)
    options = [
        "--set",
        "gamma=5e-1",
        "--set",
        "policy_kwargs.net_arch=[4,4]",
        "--env-arg",
        "sutton_barto_reward=True",
    ]
    wrapper = "gymnasium.wrappers.TimeLimit: {max_episode_steps: 1}"
    path = str(write(tmp_path, FILE))
    config = config_from_arguments(
        parser.parse_args(["CartPole-v1", "--preset", path, "--wrapper", wrapper, *options])
    )
    assert arguments(config)["gamma"] == 0.5
    assert arguments(config)["policy_kwargs"] == {"net_arch": [4, 4], "activation_fn": torch.nn.Tanh}
    env = config.make_env(0)
    env.reset()
    _, rewards, dones, _ = env.step(np.zeros(1, int))
    assert (rewards[0], dones[0]) == (0, True)


@pytest.mark.parametrize("entry_point", ["gymnasium.envs.toy_text:FrozenLakeEnv", lambda is_slippery: None])
def test_a_misspelt_env_argument_gets_a_suggestion_for_any_entry_point(entry_point, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", entry_point))
    with pytest.raises(ValueError, match="Did you mean 'is_slippery'"):
        load_config("Mine-v0", env_kwargs={"slippery": False}).make_env(0)
