"""Settings mean what their author meant, or are refused."""

import json
import shutil
import traceback
from pathlib import Path

import gymnasium as gym
import pytest
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling import DoubleDuelingDQN
from sb3_double_dueling.cli import main
from sb3_double_dueling.config import Config, load_config
from sb3_double_dueling.config.parsing import read_value


def market(size: int = 1, price: float = 1.0, short=False, country="DE", **others):
    return gym.make("CartPole-v1")


@pytest.fixture
def read(tmp_path):
    def read(text, env=market, name="mine.yml", **options):
        (tmp_path / name).write_text(text, "utf-8")
        return load_config(env, tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    "text, expected",
    [
        ("batch_size: 064", {"batch_size": 64}),
        ("gamma: 1.000", {"gamma": 1.0}),
        ("noisy: 'False'", {"noisy": False}),
        ("noisy: 'no'\ncompile: off", {"noisy": False, "compile": False}),
        ("policy_kwargs: {net_arch: [064, 010]}", {"policy_kwargs": {"net_arch": [64, 10]}}),
        ("policy_kwargs: {normalize_images: 'no'}", {"policy_kwargs": {"normalize_images": False}}),
        ("env_kwargs: {short: 'off', size: '3'}", {"env_kwargs": {"short": False, "size": 3}}),
        ("env_kwargs: {country: NO, price: 9.807}", {"env_kwargs": {"country": "NO", "price": 9.807}}),
        ("env_kwargs: {country: 007, opens: 9:30}", {"env_kwargs": {"country": "007", "opens": "9:30"}}),
        ("env_kwargs: {a: 'false', b: 'off', c: off}", {"env_kwargs": {"a": False, "b": "off", "c": False}}),
        (
            "replay_buffer_kwargs: {handle_timeout_termination: 'no'}",
            {"replay_buffer_kwargs": {"handle_timeout_termination": False}},
        ),
        ("normalize: 'false'", {}),
        ("normalize: yes", {"normalize_observations": True, "normalize_rewards": True}),
        ("normalize: {norm_obs: 'false'}", {"normalize_observations": False, "normalize_rewards": True}),
        (
            "normalize: dict(norm_reward='False')",
            {"normalize_observations": True, "normalize_rewards": False},
        ),
        ("normalize: {norm_obs: no, clip_reward: 1}", {"normalize": {"norm_obs": False, "clip_reward": 1}}),
    ],
)
def test_text_is_read_as_what_its_parameter_takes(read, text, expected):
    assert repr(read(text).hyperparams) == repr(expected)


@pytest.mark.parametrize(
    "text, message",
    [
        ("n_timesteps: 50.000", "n_timesteps.*50.000"),
        ("n_timesteps: !!float 50.000", "50.000"),
        ("learning_starts: '1.024'", "1.024"),
        ("buffer_size: 1.000.000", "1.000.000"),
        ("buffer_size: 100 000", "100 000"),
        ("target_update_interval: 1:30", "1:30"),
        ("exploration_schedule: ExponentialSchedule(1.0, 0.1, 30.000)", "30.000"),
        ("exploration_schedule: ExponentialSchedule(1.000, 0.1, 2.500)", "2.500 can"),
        ("exploration_schedule: ExponentialSchedule(1.0, 0.1, 1.000)", "1.000 can"),
        ("policy_kwargs: {net_arch: [1,024]}", "without commas"),
        ("env_kwargs: {price: 2.500}", "price.*2.500"),
        ("env_kwargs:\n  price: 0,5", "price.*0,5"),
        ("env_kwargs:\n  cash: 100,000", "cash.*100,000"),
        ("env_kwargs: {short: flase}", "short must be True or False"),
        ("env_wrapper: {gymnasium.wrappers.TimeLimit: {max_episode_steps: 1.024}}", "max_episode_steps"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_the_command_line_and_python_are_read_as_a_file_is():
    typed = {
        "batch_size": read_value("032"),
        "env_kwargs.country": read_value("no"),
        "env_kwargs.short": "false",
    }
    expected = {"batch_size": 32, "env_kwargs": {"country": "no", "short": False}}
    assert load_config(market, {}, overrides=typed).hyperparams == expected
    with pytest.raises(ValueError, match="without commas"):
        read_value("[10,000,50,000]")


@pytest.mark.parametrize(
    "setting",
    [{"buffer_size": 1e3}, {"target_update_interval": 0}, {"gamma": 1.5}, {"tau": True}, {"loss": "l1"}],
)
def test_a_file_and_the_constructor_accept_the_same(setting):
    def outcome(function, *args, **kwargs):
        try:
            function(*args, **kwargs)
        except ValueError as error:
            return str(error)

    model = outcome(DoubleDuelingDQN, "MlpPolicy", "CartPole-v1", **setting)
    assert outcome(load_config, "CartPole-v1", setting) == model


@pytest.mark.parametrize(
    "key",
    ["cartpole-v1", "CARTPOLE-V1", "CartPole", "CartPole-v0", "CartPole_v1", "gym/CartPole-v1", "Cartpol-v1"],
)
def test_a_near_miss_of_the_id_does_not_fall_through_to_default(read, key):
    with pytest.raises(ValueError, match=f"entry for '{key}', but none for 'CartPole-v1'"):
        read(f"default: {{}}\n{key}: {{gamma: 0.5}}", "CartPole-v1")


def test_other_envs_entries_are_no_near_miss(read):
    pytest.importorskip("ale_py")
    text = "atari: {gamma: 0.5}\nMinAtar/Breakout-v1: {}\nALE/Pong-v5: {}"
    assert read(text, "ALE/Breakout-v5").hyperparams == {"gamma": 0.5}
    assert load_config("CartPole-v0").origin == "the general recipe"


def test_a_qrdqn_file_never_trains_plain_dqn_unasked(read):
    text = "default: {}\nCartPole-v1: {policy_kwargs: dict(n_quantiles=5)}"
    assert read(text, name="my_qrdqn.yaml").algo == "ddqrdqn"
    assert read(text, algo="dddqn").algo == "dddqn"
    with pytest.raises(ValueError, match="Give --algo"):
        read(text)


def test_normalize_goes_over_a_presets_options():
    def options(**overrides):
        config = load_config("CartPole-v1", {"normalize_observations": True}, overrides=overrides)
        model = config.make_model(config.make_env(0), 0)
        assert model.get_vec_normalize_env() is None
        return model.normalize_observations, model.normalize_rewards

    assert options() == (True, False)
    assert options(normalize=False) == (False, False)
    assert options(**{"normalize.norm_reward": True}) == (True, True)


def test_a_run_of_the_first_release_resumes_with_its_first_command(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "normalized_run_1", tmp_path / "run")
    (run / "model.zip").unlink()
    (tmp_path / "first.yml").write_text(
        json.dumps(json.loads((run / "config.json").read_text())["hyperparams"])
    )
    options = ["--hyperparams", str(tmp_path / "first.yml"), "--no-gif", "--no-progress"]
    assert main(["train", "CartPole-v1", *options, "--resume", str(run)]) == 0


def test_steps_with_a_thousands_point_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["ablate", "CartPole-v1", "--steps", "50.000"])
    assert "'50.000'" in capsys.readouterr().err


def test_a_recorded_normalize_stays_a_vec_normalize():
    record = {"env": "CartPole-v1", "algo": "dddqn", "hyperparams": {"normalize": True}, "imports": []}
    assert isinstance(Config.from_dict(record).updated({"n_timesteps": 5}).make_env(0), VecNormalize)


@pytest.mark.parametrize(
    "module, body, options",
    [
        ("bad_import", "import not_installed", {"imports": ["kit.bad_import"]}),
        ("bad_module", "import not_installed", {"wrappers": ["kit.bad_module.Thing"]}),
        ("bad_wrapper", "def wrap(env): {}['key']", {"wrappers": ["kit.bad_wrapper.wrap"]}),
    ],
)
def test_a_bug_in_the_users_code_keeps_its_traceback(tmp_path, monkeypatch, module, body, options):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / f"{module}.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises((ValueError, ImportError)) as caught:
        load_config("CartPole-v1", {}, **options).make_env(0)
    assert f'{module}.py", line 1' in "".join(traceback.format_exception(caught.value))
