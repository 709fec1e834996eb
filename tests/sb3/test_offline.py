import io

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure

from sb3_double_dueling import DoubleDuelingDQN, load_model
from tests.helpers import Counter, Sampled, assert_same_weights, documented, make, weights
from tests.test_checkpoints import Checkpoints


class Untouchable(Counter):
    def reset(self, **_):
        raise AssertionError("the env was used")


def with_a_log(**settings):
    """A chain of three states, where action 2 pays 100 at the end and the others end the episode."""
    model = make(Untouchable(), **{"gamma": 0.5, "target_update_interval": 20} | settings)
    for state in range(3):
        for action in range(3):
            goes_on = action == 2 and state < 2
            pay = 100.0 * (action == 2 and state == 2)
            model.replay_buffer.add([900, state], [900, state + 1], action, pay, not goes_on, [{}])
    return model


def test_it_learns_the_logs_q_values_through_target_copies(tmp_path):
    options = {"normalize_observations": True, "normalize_rewards": True, "batch_size": 32}
    model = with_a_log(learning_rate=lambda left: 3e-3 * left, **options)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn_offline(500, log_interval=200, progress_bar=True)
    expected = np.array([[0, 0, 25], [0, 0, 50], [0, 0, 100]])
    assert model.q_values(np.array([[900, state] for state in range(3)])) == pytest.approx(expected, abs=2)
    log = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True)
    assert log["timetotal_timesteps"].tolist() == log["trainn_updates"].tolist() == [200, 400, 500]
    assert log["trainlearning_rate"] == pytest.approx(3e-3 * (1 - np.array([199, 399, 499]) / 500))


def test_cql_keeps_unlogged_actions_down_and_is_saved():
    def trained(objective):
        model = make(
            Sampled(spaces.Discrete(1)), objective=objective, learning_rate=1e-2, prioritized_replay=True
        )
        model.replay_buffer.add(0, 0, 1, -1.0, True, [{}])
        model.learn_offline(100).save(file := io.BytesIO())
        return load_model(file)

    cautious = trained(documented("extending.md", "CQL")(alpha=0.5))
    assert cautious.q_values(0).argmax() == 1 != trained(None).q_values(0).argmax()
    assert cautious.objective.alpha == 0.5


def test_callbacks_stop_it_and_a_checkpoint_resumes_it():
    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps != 30

    unbroken = weights(with_a_log().learn_offline(60))
    stopped = with_a_log().learn_offline(60, Stop())
    assert stopped._n_updates == 30
    assert_same_weights(stopped.resume(), unbroken)
    with_a_log().learn_offline(60, checkpoints := Checkpoints([20]))
    assert_same_weights(DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], Counter()).resume(), unbroken)


def test_a_loaded_model_needs_no_env_and_goes_on_online():
    source = make(Counter()).learn(40)
    source.save(file := io.BytesIO())
    model = DoubleDuelingDQN.load(file)
    model.replay_buffer = source.replay_buffer
    model.learn_offline(10, progress_bar=True).set_env(Counter())
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 60


def test_extend_takes_what_add_does():
    source, model = make(Counter(truncate=True)).learn(20).replay_buffer, make(Counter())
    columns = (source.observations, source.next_observations, source.actions, source.rewards, source.dones)
    infos = [[{"TimeLimit.truncated": row}] for row in source.timeouts[:20]]
    model.replay_buffer.extend(*(column[:20] for column in columns), infos)
    for name in ("timeouts", "dones", "continues", "next_observations"):
        assert np.array_equal(getattr(model.replay_buffer, name), getattr(source, name))
    model.train(2, 4)
    assert model._n_updates == 2


def test_bad_input():
    with pytest.raises(ValueError, match="buffer is empty"):
        make(normalize_rewards=True).learn_offline(1)
    with pytest.raises(ValueError, match="n_updates must be"):
        make().learn_offline(-1)
    with pytest.raises(ValueError, match=r"instance of a td\.Objective"):
        make(objective=documented("extending.md", "CQL"))
