"""The commands on users' own envs, wrappers, files and terminals."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_double_dueling import Agent, DoubleDuelingDQN
from sb3_double_dueling.checkpoint import latest_checkpoint
from tests.cli.test_commands import QUICK, SIGNALLED, cli, fix_q_values, in_a_temporary_folder  # noqa: F401
from tests.gap.test_training_env import At, FileLift, Lift, OwnLift, RebuiltWage

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def register(monkeypatch):
    return lambda cls: monkeypatch.setitem(gym.registry, "My-v0", gym.envs.registration.EnvSpec("My-v0", cls))


def realized():
    return [event.value for event in EventAccumulator("runs/My-v0_1").Reload().Scalars("gap/realized")]


class Promotion(At):
    def __init__(self):
        super().__init__(100, lambda model: model.env.env_method("promote"))


def test_train_measures_the_env_as_a_curriculum_has_left_it(register):
    register(RebuiltWage)
    assert cli(f"train My-v0 {QUICK} --no-gif --gap-every 80 --set callback={__name__}.Promotion") == 0
    assert realized() == [1, 3, 3]


@pytest.mark.parametrize(("env", "measurements"), [(FileLift, 1), (Lift, 3), (OwnLift, 3)])
def test_train_trains_on_a_simulator_without_disturbing_it(env, measurements, register):
    register(env)
    assert cli(f"train My-v0 {QUICK} --no-gif --gap-every 80 --checkpoint-every 200") == 0
    checkpoint = latest_checkpoint("runs/My-v0_1/checkpoints")
    buffer = DoubleDuelingDQN.load_checkpoint(checkpoint, env()).replay_buffer
    assert buffer.next_observations[:200].ravel().tolist() == [1, 2, 3, 4, 5] * 40
    assert realized() == pytest.approx([np.mean([2 - 0.5**left for left in range(5)])] * measurements)
    assert cli("gap runs/My-v0_1 --n-states 5") == 0


@pytest.mark.parametrize(
    "source",
    [
        "class Mine(gym.Wrapper):\n    def step(self, action):\n        int('x')",
        "class Mine(gym.Wrapper):\n    def __init__(self, env):\n        open('absent.csv')",
        "class Mine(gym.Wrapper):\n    def __init__(self, env):\n        {}['key']",
        "\n\nimport absent_package",
    ],
    ids=["step", "file", "constructor", "import"],
)
def test_a_bug_in_the_users_code_keeps_its_traceback(source, monkeypatch):
    Path("buggy.py").write_text(f"import gymnasium as gym\n{source}")
    monkeypatch.delitem(sys.modules, "buggy", raising=False)
    with pytest.raises(Exception) as caught:
        cli(f"train MaxBiasMDP-v0 {QUICK} --wrapper buggy.Mine")
    sys.modules.pop("buggy", None)
    assert "buggy.py:4" in str(caught.getrepr(style="short"))


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_closing_the_terminal_leaves_a_checkpoint():
    terminal, screen = os.openpty()
    line = "train CartPole-v1 --steps 1e7 --set verbose=1 --set compile=false --set buffer_size=100"
    # The child takes the terminal as its own, so that the kernel hangs up on it.
    code = f"import os; os.open({os.ttyname(screen)!r}, os.O_RDWR); import sb3_double_dueling.cli as c"
    command = [sys.executable, "-c", f"{code}; exit(c.main())", *line.split()]
    with subprocess.Popen(command, stdout=screen, stderr=screen, start_new_session=True) as process:
        try:
            os.close(screen)
            shown, deadline = b"", time.monotonic() + 120
            while b"ep_rew_mean" not in shown and time.monotonic() < deadline:
                shown += os.read(terminal, 10_000)
            os.close(terminal)
            assert process.wait(120) == 129
        finally:
            process.kill()
    assert latest_checkpoint("runs/CartPole-v1_1/checkpoints")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
def test_a_run_under_nohup_goes_on(monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGHUP")
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert cli(f"train MaxBiasMDP-v0 {QUICK} --no-gif {SIGNALLED}") == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


class Tenfold(gym.RewardWrapper):
    def __init__(self, env, factor=10):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return float(self.factor * reward)


@pytest.mark.parametrize(
    ("wrapper", "printed"),
    [
        ("Tenfold", "Realized:   60"),
        ("[{Tenfold: dict(factor=np.float64(2))}]", "Realized:   12"),
        ("Local", None),
    ],
)
def test_gap_keeps_or_refuses_the_classes_in_a_zoo_run(wrapper, printed, capsys):
    pytest.importorskip("rl_zoo3")
    Path("conf.py").write_text(
        f"import numpy as np\nfrom {__name__} import Tenfold\nclass Local(Tenfold): pass\n"
        f"hyperparams = {{'default': dict(policy='MlpPolicy', n_timesteps=8, env_wrapper={wrapper},"
        "gamma=1.0, env_kwargs=dict(mean=6, noise=0))}"
    )
    assert cli("zoo train --algo dqn --env MaxBiasMDP-v0 --conf-file conf.py --eval-freq -1") == 0
    path = "logs/dqn/MaxBiasMDP-v0_1/MaxBiasMDP-v0.zip"
    model = DQN.load(path)
    fix_q_values(model, [1.0] + [0.0] * 7).save(path)
    assert cli(f"gap {path}") == (0 if printed else 2)
    output = capsys.readouterr()
    assert printed in output.out if printed else "Local" in output.err


def test_export_writes_a_runs_model_for_the_envs_own_images(capsys):
    cli(f"train MinAtar/Breakout-v1 {QUICK} --no-gif --set frame_stack=2")
    run = Path("runs/MinAtar-Breakout-v1_1")
    assert cli(f"export {run}") == 0
    obs = gym.make("MinAtar/Breakout-v1").reset(seed=0)[0][None]
    feed = {"obs": obs, "state": np.zeros((1, 10, 10, 8), bool)}
    q_values = onnxruntime.InferenceSession(run / "model.onnx").run(["q"], feed)[0]
    assert q_values == pytest.approx(Agent.load(run / "model.zip").step(obs)[1], abs=1e-5)
    assert cli(f"export {run}") == 2
    assert "--force" in capsys.readouterr().err


def test_export_needs_no_env_and_takes_a_stock_files_statistics():
    env = VecNormalize(make_vec_env("CartPole-v1", seed=0))
    model = DQN("MlpPolicy", env, seed=0).learn(50)
    model.save("stock")
    env.save("vecnormalize.pkl")
    assert cli("export stock.zip") == 2
    assert cli("export stock.zip --vec-normalize vecnormalize.pkl --out a.onnx") == 0
    obs = env.get_original_obs()
    expected = model.q_net(model.policy.obs_to_tensor(env.normalize_obs(obs))[0]).detach().numpy()
    assert onnxruntime.InferenceSession("a.onnx").run(["q"], {"obs": obs})[0] == pytest.approx(
        expected, abs=1e-5
    )


def test_a_model_saved_from_python_needs_only_its_envs_id(capsys):
    env = VecNormalize(VecFrameStack(make_vec_env("DrugDosing-v0"), 3))
    DoubleDuelingDQN("MlpPolicy", env, gamma=0.5).learn(50).save("mine")
    assert cli("gap mine.zip DrugDosing-v0 --n-states 5") == 0
    assert f"rewards times {env.ret_rms.var**-0.5:.3g}" in capsys.readouterr().out
    assert cli("watch mine.zip DrugDosing-v0 --gif a.gif --max-steps 3") == 0


def test_a_released_checkpoint_plays_with_its_runs_set_up(capsys):
    run = shutil.copytree(FIXTURES / "normalized_run_1", "run")
    assert cli(f"gap {latest_checkpoint(f'{run}/checkpoints')} --n-states 5") == 0
    assert "frame_stack=2, normalize=True" in capsys.readouterr().out


@pytest.mark.parametrize(("setting", "has_file"), [("normalize=true", False), ("normalize.clip_obs=5", True)])
def test_only_a_run_under_vec_normalize_gets_a_file_of_statistics(setting, has_file):
    assert cli(f"train MaxBiasMDP-v0 {QUICK} --no-gif --set {setting}") == 0
    assert Path("runs/MaxBiasMDP-v0_1/vecnormalize.pkl").exists() == has_file
    assert cli("gap runs/MaxBiasMDP-v0_1 --n-states 5") == 0
