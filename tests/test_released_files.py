"""Files that a release wrote. They must open in every later one, so never write these fixtures again."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_double_dueling import load_model
from sb3_double_dueling.cli import main
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.policies import MlpPolicy
from tests.helpers import drawn

FIXTURES = Path(__file__).parent / "fixtures"


def each(pattern):
    return pytest.mark.parametrize("folder", sorted(FIXTURES.glob(pattern)), ids=lambda folder: folder.name)


@each("format_*")
def test_model_buffer_and_checkpoint(folder):
    expected = json.loads((folder / "expected.json").read_text())
    model = load_model(folder / "model.zip")
    model.load_replay_buffer(folder / "buffer.pkl")
    resumed = type(model).load_checkpoint(folder / "checkpoint.ckpt", make_vec_env(**expected["env"]))
    for loaded in (model, resumed):
        buffer = loaded.replay_buffer
        assert loaded.q_values(buffer.observations[0, 0]) == pytest.approx(expected["q_values"], abs=1e-5)
        assert (
            buffer.next_observations[: buffer.size(), 0, -1].sum(axis=2).argmax(axis=1).tolist()
            == expected["rows"]
        )
        assert buffer.priorities()[0].tolist() == expected["priorities"]
    resumed.resume()
    assert resumed.q_values(resumed._last_obs)[0] == pytest.approx(expected["final_q_values"], abs=1e-3)


@each("study_*")
def test_study(folder, tmp_path):
    study = shutil.copytree(folder, tmp_path / "study")
    assert main(["report", str(study)]) == 0
    assert Results(study).runs[["variant", "steps"]].values.tolist() == [["dqn", 40], ["double", 40]]
    (study / "study.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99"):
        Results(study)


@each("run_*")
def test_unfinished_run(folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    assert main(["train", "--resume", str(run), "--no-gif", "--no-progress"]) == 0
    assert load_model(run / "model.zip").num_timesteps == 40


MODELS = json.loads((FIXTURES / "models_1" / "expected.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_network_predicts_as_it_did_and_trains_on(name):
    env = make_vec_env(lambda: gym.make(**MODELS[name]["env"]), seed=0)
    if name == "vec_normalize":
        env = VecNormalize.load(FIXTURES / "models_1" / "statistics.pkl", env)
        env.training = False
    model = load_model(FIXTURES / "models_1" / name, env)
    obs = env.reset()[0]
    assert model.q_values(obs) == pytest.approx(MODELS[name]["q_values"], abs=1e-5)
    assert model.learn(20).q_values(obs) != pytest.approx(MODELS[name]["q_values"], abs=1e-5)


@pytest.mark.parametrize("name", ["normalize_options", "vec_normalize"])
def test_version_2_plays_on_raw_observations_and_trains_on(name):
    expected = json.loads((FIXTURES / "models_2" / "expected.json").read_text())[name]
    obs = gym.make("CartPole-v1").reset(seed=0)[0]
    model = load_model(FIXTURES / "models_2" / name, "CartPole-v1")
    assert model.agent().step(obs[None])[1][0] == pytest.approx(expected, abs=1e-5)
    assert model.learn(20).agent().step(obs[None])[1][0] != pytest.approx(expected, abs=1e-5)


def test_a_version_1_buffer_gains_the_masks_that_it_implies():
    """It has wrapped around. Its env shows the mask as the observation."""
    buffer = pickle.loads((FIXTURES / "masked_buffer_1.pkl").read_bytes())
    is_first = np.roll(buffer.dones, 1, axis=0) == 1
    is_first[buffer.pos] = True  # the step before the oldest one is gone
    assert buffer.full and 0 < is_first.mean() < 0.5
    assert np.array_equal(buffer.masks, (buffer.observations == 1) & ~is_first[..., None])
    assert drawn(buffer, 64).masks.any(dim=1).all()


def test_policy_saved_alone():
    policy = MlpPolicy.load(FIXTURES / "models_1" / "noisy_policy.pt", device="cpu").eval()
    obs = policy.obs_to_tensor(gym.make("CartPole-v1").reset(seed=0)[0])[0]
    assert policy.q_net(obs)[0].tolist() == pytest.approx(MODELS["noisy"]["q_values"], abs=1e-5)


@pytest.mark.parametrize("finished", [True, False])
def test_run_under_vec_normalize(finished, tmp_path):
    run = shutil.copytree(FIXTURES / "normalized_run_1", tmp_path / "run")
    if not finished:
        (run / "model.zip").unlink()
        (run / "vecnormalize.pkl").unlink()
        assert main(["train", "--resume", str(run), "--no-gif", "--no-progress"]) == 0
    env = VecNormalize.load(run / "vecnormalize.pkl", VecFrameStack(make_vec_env("CartPole-v1", seed=0), 2))
    env.training = False
    expected = json.loads((run / "expected.json").read_text())["q_values"]
    assert load_model(run / "model.zip").q_values(env.reset())[0] == pytest.approx(expected, abs=1e-4)
    assert main(["gap", str(run), "--n-states", "5"]) == 0
