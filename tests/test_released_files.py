"""Files that a release wrote. They must open in every later one, so never write these fixtures again."""

import json
import shutil
from pathlib import Path

import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_double_dueling import load_model
from sb3_double_dueling.cli import main
from sb3_double_dueling.experiments.results import Results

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
