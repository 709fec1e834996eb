import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pygame
import pytest
import torch
from PIL import Image
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common import base_class
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_double_dueling import DoubleDuelingDQN, load_model
from sb3_double_dueling.cli import COMMANDS, build_parser, main
from sb3_double_dueling.cli.playback import frames, play
from sb3_double_dueling.cli.saved import SavedModel
from sb3_double_dueling.envs import register_third_party, window

QUICK = "--steps 200 --no-progress --set learning_starts=100 --set batch_size=8 --set gamma=0.5"
SIGNALLED = f"--set n_envs=1 --set callback={__name__}.SignalAt150"


def cli(line):
    return main(shlex.split(line))


def open_agent(line):
    return SavedModel.open(build_parser().parse_args(["gap", *shlex.split(line)]))


def fix_q_values(model, values):
    """Make a plain network answer `values` in every state."""
    last = list((model.quantile_net if isinstance(model, QRDQN) else model.q_net).parameters())[-2:]
    with torch.no_grad():
        last[0].zero_()
        last[1].copy_(torch.tensor(values).repeat(len(last[1]) // len(values)))
    return model


class OnlyRaise(gym.Wrapper):
    def action_masks(self):
        return [False, False, True]

    def step(self, action):
        assert action == 2
        return super().step(action)


class SignalAt150(BaseCallback):
    """Stands in for the user at the keyboard."""

    def _on_step(self):
        if self.num_timesteps == 150 and "SIGNAL" in os.environ:
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])
        return True


class SetsGammaAtTheEnd(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        self.model.gamma = 0.25


class Unseen(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 1.0, True, False, {}


class Blank(Unseen):
    """Offers frames and draws none."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None, **settings):
        self.settings = settings


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def stock():
    fix_q_values(DQN("MlpPolicy", "DrugDosing-v0", gamma=0.5), [0.0, 1.0, 5.0]).save("stock.zip")


def test_help_lists_every_command_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "sb3_double_dueling", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in COMMANDS)
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_train_saves_a_model_a_gif_and_curves_and_says_where(capsys):
    assert cli(f"train MiniPong-v0 {QUICK.replace('--no-progress', '')} --out 'my runs; x'") == 0
    folder, printed = Path("my runs; x/MiniPong-v0_1"), capsys.readouterr().out
    assert load_model(folder / "model.zip").num_timesteps == 200
    with Image.open(folder / "agent.gif") as gif:
        assert gif.n_frames >= 8
    assert shlex.split(printed.partition("Curves:")[2]) == ["tensorboard", "--logdir", str(folder)]
    assert re.search(r"Trained for 200 steps in \d", printed)
    events = EventAccumulator(str(folder)).Reload()
    assert events.Scalars("gap/mean")[-1].step == 200
    assert events.Scalars("rollout/ep_rew_mean")


def test_a_second_run_gets_its_own_folder_and_its_own_algorithm():
    cli(f"train MaxBiasMDP-v0 {QUICK} --no-gif")
    first = Path("runs/MaxBiasMDP-v0_1/model.zip").read_bytes()
    cli(f"train MaxBiasMDP-v0 {QUICK} --no-gif --preset rainbow")
    assert Path("runs/MaxBiasMDP-v0_1/model.zip").read_bytes() == first
    second = load_model("runs/MaxBiasMDP-v0_2/model.zip")
    assert isinstance(second, QRDQN)
    assert second.noisy


def test_minatar_trains_and_renders_in_colour():
    assert cli(f"train MinAtar/Breakout-v1 {QUICK}") == 0
    with Image.open("runs/MinAtar-Breakout-v1_1/agent.gif") as gif:
        assert np.asarray(gif.convert("RGB"))[:, :280].max() > 100


def test_an_env_that_cannot_render_still_trains(capsys, monkeypatch):
    monkeypatch.setitem(gym.registry, "Unseen-v0", gym.envs.registration.EnvSpec("Unseen-v0", Unseen))
    assert cli(f"train Unseen-v0 {QUICK}") == 0
    assert re.search(r"GIF: +none.*render", capsys.readouterr().out)
    assert Path("runs/Unseen-v0_1/model.zip").exists()


def test_the_model_is_kept_if_the_last_measurement_fails(capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise ValueError("the env broke")

    monkeypatch.setattr("sb3_double_dueling.evaluation.keeper.play_episodes", fail)
    with pytest.raises(ValueError, match="the env broke"):
        cli(f"train MaxBiasMDP-v0 {QUICK}")
    assert "model.zip" in capsys.readouterr().out
    assert load_model("runs/MaxBiasMDP-v0_1/model.zip").num_timesteps == 200


def test_the_saved_model_has_a_callbacks_last_change():
    assert cli(f"train MaxBiasMDP-v0 {QUICK} --no-gif --set callback={__name__}.SetsGammaAtTheEnd") == 0
    assert load_model("runs/MaxBiasMDP-v0_1/model.zip").gamma == 0.25


@pytest.mark.filterwarnings("ignore:The render mode is None")
def test_env_arguments_come_back_from_a_run_as_they_were_given(capsys, monkeypatch):
    monkeypatch.setitem(gym.registry, "Blank-v0", gym.envs.registration.EnvSpec("Blank-v0", Blank))
    options = (
        """--set 'env_kwargs=dict(shape=(2, 3), title="a  b")' --env-arg 'costs={0: 5}' """
        "--env-arg start=2020-01-31 --env-arg colour=#fff --checkpoint-every 120"
    )
    expected = {"shape": (2, 3), "title": "a  b", "costs": {0: 5}, "start": "2020-01-31", "colour": "#fff"}
    line = f"train Blank-v0 {QUICK} {options}"
    assert cli(line) == 0
    assert re.search("GIF: +none.*drew no frame", capsys.readouterr().out)
    Path("runs/Blank-v0_1/model.zip").unlink()
    assert cli(f"{line} --resume --no-gif") == 0
    for name in ("", f"{__name__}:Blank-v0"):
        assert open_agent(f"runs/Blank-v0_1 {name}").make_env(seed=0)[1].get_attr("settings") == [expected]


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_signalled_run_resumes_to_the_weights_of_an_unbroken_one(name, code, monkeypatch, capsys):
    line = f"train DrugDosing-v0 {QUICK} --no-gif --set normalize=true {SIGNALLED}"
    handler = signal.getsignal(signal.Signals[name])
    cli(line)
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", name)
        assert cli(line) == code
    assert signal.getsignal(signal.Signals[name]) is handler
    assert not Path("runs/DrugDosing-v0_2/model.zip").exists()
    suggested = capsys.readouterr().out.splitlines()[-1].partition("sb3-double-dueling")[2]

    checkpoint = open_agent("runs/DrugDosing-v0_2/checkpoints/checkpoint_150_steps.ckpt")
    assert checkpoint.config.env == "DrugDosing-v0"

    for change in ("--set gamma=0.9", "--seed 1", "CartPole-v1"):
        assert cli(f"{suggested} {change}") == 2
        assert "other settings" in capsys.readouterr().err
    assert cli(f"{suggested} --no-progress" if name == "SIGINT" else f"{line} --resume") == 0
    unbroken, resumed = (load_model(f"runs/DrugDosing-v0_{number}/model.zip") for number in (1, 2))
    np.testing.assert_array_equal(
        resumed.policy.parameters_to_vector(), unbroken.policy.parameters_to_vector()
    )
    assert cli(suggested) == 2
    assert "has finished" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--device cpu", "--set device=cpu"])
def test_a_resumed_run_keeps_its_device(option, monkeypatch, capsys):
    monkeypatch.setenv("SIGNAL", "SIGTERM")
    cli(f"train DrugDosing-v0 {QUICK} {option} {SIGNALLED}")
    suggested = capsys.readouterr().out.splitlines()[-1].partition("sb3-double-dueling")[2]
    asked = []
    monkeypatch.setattr(base_class, "get_device", lambda name: asked.append(name) or torch.device("cpu"))
    assert cli(f"{suggested} --no-progress --no-gif") == 0
    assert asked == ["cpu"]


def test_a_normalized_run_gets_its_gif():
    assert cli(f"train MountainCar-v0 {QUICK} --set normalize=true") == 0
    with Image.open("runs/MountainCar-v0_1/agent.gif") as gif:
        assert gif.n_frames > 1


def test_a_killed_run_resumes_from_its_periodic_checkpoint(capsys):
    cli(f"train DrugDosing-v0 {QUICK} --no-gif --checkpoint-every 60")
    saved = Path("runs/DrugDosing-v0_1/model.zip")
    expected = load_model(saved).policy.parameters_to_vector()
    saved.unlink()
    Path("runs/DrugDosing-v0_1/checkpoints/checkpoint_200_steps.ckpt").unlink()
    assert cli("train --resume --no-progress --no-gif") == 0
    assert "at step 180" in capsys.readouterr().out
    np.testing.assert_array_equal(load_model(saved).policy.parameters_to_vector(), expected)


def test_the_model_file_alone_rebuilds_its_env():
    wrapper = "--wrapper 'gymnasium.wrappers.FrameStackObservation: {stack_size: 3}'"
    cli(f"train MaxBiasMDP-v0 {QUICK} {wrapper} --env-arg n_actions=3 --set normalize=true")
    model = load_model("runs/MaxBiasMDP-v0_1/model.zip")
    shutil.move("runs/MaxBiasMDP-v0_1/model.zip", "moved.zip")
    shutil.rmtree("runs")
    for line in ("moved", f"moved.zip MaxBiasMDP-v0 {wrapper}"):
        agent, env = open_agent(line).make_env(seed=0)
        obs = env.reset()
        assert agent.step(obs)[1] == pytest.approx(model.q_values(obs), abs=1e-6)
        assert agent.action_space.n == 3


@pytest.mark.parametrize(("model_class", "value", "sign"), [(DQN, 5.0, "+"), (QRDQN, -5.0, "-")])
def test_gap_judges_stock_files_and_keeps_older_plots(model_class, value, sign, capsys):
    fix_q_values(model_class("MlpPolicy", "DrugDosing-v0", gamma=0.5), [value] * 3).save("stock.zip")
    Path("stock_gap.png").write_text("mine")
    assert cli("gap stock.zip DrugDosing-v0 --n-streams 20 --n-states 5") == 0
    expected = rf"interval \{sign}\S+ to \{sign}.*100 states of 20 streams.*\n\n.*0 gradient steps"
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)
    assert Path("stock_gap.png").read_text() == "mine"
    with Image.open("stock_gap_2.png") as plot:
        assert plot.format == "PNG"


def test_gap_works_in_the_units_of_a_stock_models_statistics(capsys):
    env = VecNormalize(VecFrameStack(make_vec_env("MaxBiasMDP-v0"), 2))
    env.ret_rms.var, env.ret_rms.count = 4.0, 100
    env.save("vec_normalize.pkl")
    # LEFT pays 0 and then 6, which is 3 in training units: the returns are 3 from both states.
    fix_q_values(DQN("MlpPolicy", env, gamma=1), [10.0] + [0.0] * 7).save("stock.zip")
    line = "gap stock.zip MaxBiasMDP-v0 --set frame_stack=2 --env-arg mean=6 --env-arg noise=0"
    assert cli(line) == 2
    assert "--vec-normalize" in capsys.readouterr().err
    for statistics, gap in (("vec_normalize.pkl", "+7"), ("none", "+4")):
        assert cli(f"{line} --vec-normalize {statistics}") == 0
        assert gap in capsys.readouterr().out


def test_a_stock_atari_file_gets_the_atari_wrappers():
    register_third_party("PongNoFrameskip-v4")
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    model = DQN("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": []})
    model.save("pong.zip")
    expected = model.q_net(model.policy.obs_to_tensor(env.reset())[0]).detach().numpy()
    own = "--wrapper 'stable_baselines3.common.atari_wrappers.AtariWrapper: {clip_reward: false}'"
    for options in ("", own):
        agent, env = open_agent(f"pong.zip PongNoFrameskip-v4 {options}").make_env(seed=0)
        assert agent.step(env.reset())[1] == pytest.approx(expected, abs=1e-5)


def test_playback_shows_the_envs_own_score_and_stops_on_time():
    kwargs = {"mean": 6, "noise": 0}
    env = VecNormalize(make_vec_env("MaxBiasMDP-v0", env_kwargs=kwargs))
    model = fix_q_values(DoubleDuelingDQN("MlpPolicy", env, dueling=False), [1.0] + [0.0] * 7)
    moments = list(play(model.agent(), env.venv, episodes=2, max_steps=99))
    assert [(moment.episode, moment.step) for moment in moments] == [(1, 0), (1, 1), (2, 0), (2, 1)]

    env = VecNormalize(make_vec_env("DrugDosing-v0", env_kwargs={"noise": 0}, seed=0))
    model = fix_q_values(DoubleDuelingDQN("MlpPolicy", env, dueling=False), [1.0, 0.0, 0.0])
    *_, last = play(model.agent(), env.venv, episodes=1, max_steps=41)
    rise = 9 - make_vec_env("DrugDosing-v0", seed=0).reset()[0, 0] * 9
    assert (last.step, last.score) == (40, pytest.approx(-0.03 * 40 - 0.1 * rise))


def test_playback_never_plays_an_illegal_action():
    env = make_vec_env("DrugDosing-v0", wrapper_class=OnlyRaise)
    model = fix_q_values(
        DoubleDuelingDQN("MlpPolicy", env, dueling=False, action_masking=True), [9.0, 5.0, 0.0]
    )
    assert {moment.choice for moment in play(model.agent(), env, episodes=2, max_steps=20)} == {2}
    assert len(list(frames(model.agent(), env, episodes=9, max_steps=3))) == 3


@pytest.mark.usefixtures("stock")
def test_watch_writes_the_frames_asked_for_and_replaces_nothing_unasked(capsys):
    line = "watch stock.zip DrugDosing-v0 --gif out/agent.gif --fps 5 --max-steps"
    assert cli(f"{line} 4") == 0
    assert cli(f"{line} 2") == 2
    assert "--force" in capsys.readouterr().err
    with Image.open("out/agent.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (4, 200)
    assert cli(f"{line} 2 --force") == 0
    with Image.open("out/agent.gif") as gif:
        assert gif.n_frames == 2


@pytest.mark.usefixtures("stock")
def test_watch_ends_when_its_window_is_closed(monkeypatch):
    shown, show = [], window.show

    def close_at_the_third_frame(frame, title, fps):
        shown.append(frame)
        if len(shown) == 3:
            pygame.event.post(pygame.event.Event(pygame.QUIT))
        return show(frame, title, fps)

    monkeypatch.setattr(window, "show", close_at_the_third_frame)
    assert cli("watch stock.zip DrugDosing-v0 --fps 1000") == 0
    assert len(shown) == 3
    assert not pygame.display.get_init()


def test_watch_without_a_display_suggests_a_gif(monkeypatch, capsys):
    window.close()
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")
    assert cli("watch stock.zip DrugDosing-v0") == 2
    assert "--gif" in capsys.readouterr().err
    window.close()


@pytest.mark.usefixtures("stock")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name an env"),
        ("train minipong", "MiniPong-v0"),
        ("train Pendulum-v1", "Discrete"),
        ("train MiniPong-v0 --set gama=0.9", "gamma"),
        ("train MiniPong-v0 --env-arg board_size=2", "board_size"),
        ("train FrozenLake-v1 --env-arg map_name=9x9", "9x9"),
        ("train FrozenLake-v1 --set frame_stack=2", "VecFrameStack"),
        ("train FrozenLake-v1 --set device=gpu", "gpu"),
        ("train FrozenLake-v1 --set action_masking=true", "action_masks"),
        ("train FrozenLake-v1 --set monitor_kwargs.info_keyword=[a]", "info_keywords"),
        ("train FrozenLake-v1 --set callback=sb3_double_dueling.RollingCheckpointCallback", "save_freq"),
        ("train FrozenLake-v1 --wrapper stable_baselines3.common.vec_env.VecNormalize", "VecNormalize"),
        ("gap stock.zip DrugDosing-v0 --set gamma=0.9", "its own gamma, 0.5"),
        ("train --resume", "No unfinished run"),
        ("train --resume stock.zip", "config.json"),
        ("gap missing.zip CartPole-v1", "missing.zip"),
        ("gap notes.txt CartPole-v1", "notes.txt"),
        ("gap stock.zip", "Give the env's id"),
        ("gap stock.zip CartPole-v1", r"shape \(5,\).*\(4,\)"),
        ("gap stock.zip DrugDosing-v0 --set normalize=true", "no statistics"),
        ("gap stock.zip DrugDosing-v0 --vec-normalize notes.txt", "VecNormalize.save"),
        ("gap stock.zip DrugDosing-v0 --plot stock.zip --force", "must end in"),
        ("watch stock.zip DrugDosing-v0 --gif a.gif --max-steps 1e6", "at most 5000"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(line, message, capsys):
    Path("notes.txt").write_text("not a model")
    assert cli(line) == 2
    assert re.fullmatch(f"sb3-double-dueling .*: error: .*{message}.*\n", capsys.readouterr().err)
    assert sorted(os.listdir()) == ["notes.txt", "stock.zip"]


@pytest.mark.parametrize("option", ["--steps 0", "--steps 1.5", "--steps many", "--seed -1", "--device gpu"])
def test_bad_option_values_are_refused_by_name(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli(f"train MiniPong-v0 {option}")
    assert f"argument {option.split()[0]}" in capsys.readouterr().err


def test_an_output_file_may_start_with_a_tilde():
    assert build_parser().parse_args(["watch", "m.zip", "--gif=~/a.gif"]).gif == Path.home() / "a.gif"
