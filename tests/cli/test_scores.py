"""What `train` measures and keeps, how a run is extended, and `evaluate`."""

import json
import re
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_double_dueling import Agent, DoubleDuelingDQN, evaluate, load_model
from sb3_double_dueling.checkpoint import latest_checkpoint
from sb3_double_dueling.cli.runs import RunFolder
from tests.cli.test_commands import QUICK, cli, fix_q_values, in_a_temporary_folder  # noqa: F401
from tests.cli.test_user_code import FIXTURES, register  # noqa: F401
from tests.helpers import assert_same_weights

RUN = Path("runs/My-v0_1")
QUIET = "--no-gif --no-progress"
# No update is made, so that a run is quick and only `Script` changes the policy.
IDLE = f"{QUIET} --set learning_starts=1e6 --set dueling=false --set n_envs=1"
SCRIPT = f"--set callback={__name__}.Script"


class Tally(gym.Env):
    """Pays its action and some noise. The class counts the steps of all instances and copies."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)
    steps = 0

    def __init__(self, length=5, noise=0.0, cost=0.0):
        self.length, self.noise, self.cost = length, noise, cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Tally.steps, self.time = Tally.steps + 1, self.time + 1
        reward = action - self.cost + self.noise * self.np_random.normal()
        return np.zeros(1, np.float32), float(reward), self.time >= self.length, False, {}


class Script(BaseCallback):
    """At each step that `events` names, makes an action the greedy one, or calls a function."""

    events: dict = {}  # noqa: RUF012

    def _on_step(self):
        event = self.events.get(self.num_timesteps)
        if callable(event):
            event()
        elif event is not None:
            fix_q_values(self.model, np.eye(3)[event].tolist())
        return True


def stop():
    signal.raise_signal(signal.SIGTERM)


def fail():
    raise RuntimeError("the env broke")


@pytest.fixture(autouse=True)
def tally(register, monkeypatch):  # noqa: F811
    register(Tally)
    monkeypatch.setattr(Tally, "steps", 0)
    monkeypatch.setattr(Script, "events", {})
    # The plot takes longer than these runs.
    monkeypatch.setattr("sb3_double_dueling.gap.output._calibration_image", lambda _: np.zeros((1, 1, 3)))


def logged(tag):
    return {event.step: event.value for event in EventAccumulator(str(RUN)).Reload().Scalars(tag)}


@pytest.mark.parametrize(("steps", "length"), [(5, 5), (300, 5), (300, 1e9), (10_000, 5), (10_000, 400)])
def test_measuring_takes_at_most_a_tenth_of_the_steps_and_says_how_many(steps, length, capsys):
    assert cli(f"train My-v0 --steps {steps} --env-arg length={length} {IDLE} --set train_freq=1") == 0
    printed, measured = capsys.readouterr().out, Tally.steps - steps
    assert steps // 20 <= measured <= steps / 10
    assert f"Measured for {measured:,} steps" in printed
    assert ("unfinished, cut at" in printed) == (length > steps)
    assert ("For a more precise score" in printed) == ((steps, length) != (10_000, 5))


def test_no_eval_measures_nothing_and_changes_no_weight(capsys, monkeypatch):
    monkeypatch.setattr("sb3_double_dueling.evaluation.keeper.MIN_STEPS", 0)
    monkeypatch.setattr("sb3_double_dueling.evaluation.keeper.PERIODIC_SHARE", 2)
    assert cli(f"train My-v0 {QUICK} --env-arg noise=1 --no-gif --no-eval") == 0
    assert Tally.steps == 200 and "Score" not in capsys.readouterr().out
    assert not (RUN / "best_model.zip").exists()
    assert cli(f"train My-v0 {QUICK} --env-arg noise=1 --no-gif") == 0
    assert Tally.steps > 700
    assert_same_weights(load_model(RUN / "model.zip"), load_model("runs/My-v0_2/model.zip"))


def test_the_best_model_is_kept_through_a_stop_and_scored_beside_the_last(capsys):
    Script.events |= {1: 0, 7_000: 2, 9_000: 1, 11_000: stop}
    assert cli(f"train My-v0 --steps 22000 {IDLE} {SCRIPT}") == 143
    assert cli(f"train --resume {QUIET}") == 0
    closing = capsys.readouterr().out.partition("of 22,000\n")[2]
    assert closing.startswith("Score:      5 (the same in all")
    assert "Earlier:    10 (" in closing and "from step 8,800\nBest model: the earlier one" in closing
    assert Agent.load(RUN / "best_model.zip").act([0.0]) == 2
    assert Tally.steps <= 1.1 * 22_000
    assert logged("eval/mean_reward").items() >= {6_600: 0, 8_800: 10, 22_000: 5}.items()
    assert logged("gap/score") == logged("eval/mean_reward")


def test_the_best_models_score_is_not_the_lucky_one_that_chose_it(capsys):
    Script.events |= {1: 2, 9_500: 0}
    assert cli(f"train My-v0 --steps 10000 --env-arg noise=1 {IDLE} {SCRIPT}") == 0
    found = re.search(r"Earlier: +(\S+) .*interval (\S+) to (\S+),", capsys.readouterr().out)
    fresh, low, high = map(float, found.groups())
    assert low < 10 < high and abs(fresh - max(logged("eval/mean_reward").values())) > 0.05


@pytest.mark.parametrize(("cost", "first", "then"), [(3, 2, 0), (0, 0, 2)])
def test_part_of_an_episode_never_decides_which_model_is_best(cost, first, then, capsys):
    """The extension has room for one episode of the last model, and for none of the earlier."""
    Script.events |= {1: first, 2_001: then}
    cli(f"train My-v0 --steps 2000 --env-arg length=50 --env-arg cost={cost} {IDLE} {SCRIPT}")
    assert "no earlier one was measured" in capsys.readouterr().out
    cli(f"train --resume {RUN} --steps 3000 {QUIET}")
    assert Agent.load(RUN / "best_model.zip").act([0.0]) == 2


def test_cut_episodes_are_comparable_and_training_gives_a_second_opinion(capsys):
    Script.events[1] = 2
    cli(f"train My-v0 --steps 600 --env-arg length=100 {IDLE} {SCRIPT}")
    score, random, training = re.findall(r"(?:Score|Random|Training): .*", capsys.readouterr().out)
    assert score.endswith("cut at 30 steps; 2 a step") and "cut at 30 steps" in random
    assert "its last 6 episode(s), with exploration" in training


def test_an_env_without_rendering_gets_a_plain_note(capsys):
    cli(f"train My-v0 {QUICK}")
    assert 'GIF:    none. The env has no "rgb_array" render mode' in capsys.readouterr().out


def test_the_first_command_can_be_repeated_on_an_extended_run(capsys):
    line = f"train My-v0 --set gamma=0.9 --no-eval {QUIET} {SCRIPT}"
    assert cli(f"{line} --steps 40") == 0
    Script.events[100] = stop
    assert cli(f"{line} --resume {RUN} --steps 80") == 0
    assert cli(f"{line} --resume {RUN} --steps 120") == 143
    assert cli(f"{line} --resume") == 0
    assert cli(f"{line} --resume {RUN} --steps 200 --set gamma=0.8") == 2
    error = capsys.readouterr().err
    assert "other settings (gamma)" in error and error.endswith("--steps 200\n")


def test_train_prints_findings_and_no_verdict(capsys):
    assert cli(f"train My-v0 --steps 2000 {IDLE}") == 0
    printed = capsys.readouterr().out
    assert "Gap: " in printed and "Verdict" not in printed and "Set learning_starts=" in printed


class SelfTruncating(Tally):
    def step(self, action):
        obs, reward, is_over, _, info = super().step(action)
        return obs, reward, False, is_over, info


@pytest.mark.parametrize(
    ("env", "options", "reason", "advice"),
    [
        (Tally, "length=1e9", "two episodes", "run: sb3-double-dueling gap"),
        (Tally, "length=1e9 --env-arg max_episode_steps=5", "gamma=0.99", "run: sb3-double-dueling gap"),
        (SelfTruncating, "length=5", "gamma=0.99", "truncates by itself"),
    ],
)
def test_train_says_why_there_is_no_gap(env, options, reason, advice, register, capsys):  # noqa: F811
    register(env)
    Script.events[1] = 2
    assert cli(f"train My-v0 --steps 600 --env-arg {options} --set gamma=0.99 {IDLE} {SCRIPT}") == 0
    why, what_to_do = capsys.readouterr().out.partition("No prediction gap: ")[2].splitlines()[:2]
    assert reason in why and advice in what_to_do


def test_a_finished_run_is_extended_as_a_longer_run_would_go_on(capsys):
    settings = "--set learning_rate=lin_1e-3 --set exploration_fraction=0.8 --set buffer_size=1000"
    cli(f"train My-v0 {QUICK} {settings} --no-gif {SCRIPT}")
    first = (RUN / "model.zip").read_bytes()
    assert cli(f"train --resume {RUN} --steps 150") == 2
    assert "--steps 400" in capsys.readouterr().err

    Script.events[300], Tally.steps = stop, 0
    assert cli(f"train --resume {RUN} --steps 600 {QUIET}") == 143
    assert (RUN / "model.zip").read_bytes() == first
    midway = load_model(latest_checkpoint(RUN / "checkpoints"))
    assert midway.policy.optimizer.param_groups[0]["lr"] == pytest.approx(5e-4, rel=0.1)
    final = midway.exploration_final_eps
    assert midway.exploration_rate == pytest.approx(1 - (1 - final) * 300 / 480, abs=0.01)

    Script.events[400] = fail
    with pytest.raises(RuntimeError):
        cli(f"train --resume {QUIET}")
    assert (RUN / "model.zip").read_bytes() == first and "finished" not in capsys.readouterr().out

    Script.events.clear()
    assert cli(f"train --resume {QUIET}") == 0
    assert Tally.steps <= 400 + 100 + 40  # the steps that the failure lost, and a tenth of the new ones
    assert (RUN / "model_200_steps.zip").read_bytes() == first
    env = RunFolder.open(RUN).config.make_env(0)
    last = DoubleDuelingDQN.load_checkpoint(latest_checkpoint(RUN / "checkpoints"), env)
    assert last.num_timesteps == last.replay_buffer.size() * last.n_envs == 600
    assert_same_weights(last, load_model(RUN / "model.zip"))
    assert json.loads((RUN / "config.json").read_text())["format_version"] == 1
    assert cli(f"train --resume {RUN}") == 2


def test_a_released_run_is_extended_and_scored(capsys):
    run = shutil.copytree(FIXTURES / "normalized_run_1", "run")
    assert cli(f"train --resume {run} --steps 400 {QUIET}") == 0
    assert load_model(f"{run}/model.zip").num_timesteps == 400
    assert cli(f"evaluate {run}/best_model.zip --episodes 12 --seed 3") == 0
    expected = evaluate(Agent.load(f"{run}/model.zip"), "CartPole-v1", 12, seed=3)
    assert capsys.readouterr().out.endswith(f"{expected}\n")


def test_a_run_without_its_checkpoints_is_left_as_it_was(capsys):
    cli(f"train My-v0 {QUICK} --no-gif")
    shutil.rmtree(RUN / "checkpoints")
    before = {path: path.read_bytes() for path in RUN.iterdir()}
    assert cli(f"train --resume {RUN} --steps 400") == 2
    assert "no checkpoint" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in RUN.iterdir()} == before


def test_evaluate_takes_a_stock_file_and_cuts_where_it_is_told(capsys):
    fix_q_values(DQN("MlpPolicy", Tally()), [0.0, 0.0, 1.0]).save("stock.zip")
    assert cli("evaluate stock.zip My-v0 --env-arg length=1e9 --episodes 4 --max-episode-steps 7") == 0
    assert (
        "14 (the same in all 4 episodes); 4 unfinished, cut at 7 steps; 2 a step" in capsys.readouterr().out
    )
