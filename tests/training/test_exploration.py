"""Random actions, their repeats, and the returns that they cut."""

from itertools import groupby

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_double_dueling import DoubleDuelingDQN
from sb3_double_dueling.training.exploration import Exploration
from tests.helpers import Counter, assert_same_weights, drawn, make, masked_env


def test_it_explores_by_its_own_generator():
    space, state = Counter().action_space, np.random.get_state()[1].copy()
    explored = np.random.RandomState(0).random(50) < 0.3
    only_last = np.tile([False, False, True], (50, 1))
    actions = Exploration().choose(
        space, 0.3, lambda: np.zeros(50, int), 50, only_last, rng=np.random.RandomState(0)
    )
    assert actions.tolist() == (2 * explored).tolist()
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize("epsilon", [0.1, 0.6])
def test_epsilon_is_the_share_of_steps_and_lengths_fall_off_as_their_inverse(epsilon):
    exploration, rng = Exploration(), np.random.RandomState(0)
    space = spaces.Discrete(10**9, start=1, seed=0)  # so that two draws differ, and 0 is the greedy action
    steps = [
        exploration.choose(space, epsilon, lambda: np.zeros(50, int), 50, None, 8, rng) for _ in range(2000)
    ]
    assert np.mean(np.array(steps) > 0) == pytest.approx(epsilon, rel=0.05)
    lengths = np.array([len([*run]) for env in np.array(steps).T for action, run in groupby(env) if action])
    assert [np.mean(lengths >= k) for k in (2, 4, 8, 9)] == pytest.approx([1 / 2, 1 / 4, 1 / 8, 0], abs=0.02)


def test_a_repeat_ends_with_its_episode_and_obeys_masks():
    model = make(Counter(1), exploration_repeat=40, learning_starts=10**6, buffer_size=900).learn(900)
    actions = model.replay_buffer.actions.ravel()
    assert np.mean(actions[1:] == actions[:-1]) == pytest.approx(1 / 3, abs=0.06)
    model = make(masked_env(), exploration_repeat=40, action_masking=True, exploration_final_eps=0.5)
    assert model.learn(300).num_timesteps == 300  # the env fails on an illegal action


class AlwaysFirst(DoubleDuelingDQN):
    def predict(self, observation, **kwargs):
        return np.zeros(len(observation), int), None


@pytest.mark.parametrize("repeat", [1, 5])
def test_returns_end_before_a_random_action(repeat):
    def env():
        counter = Counter(50)
        counter.action_space = spaces.Discrete(10_000)  # a random action is then never the greedy 0
        return counter

    options = dict(exploration_final_eps=0.3, exploration_repeat=repeat, gradient_steps=0, gamma=1.0)
    model = make(make_vec_env(env, 2), AlwaysFirst, n_steps=4, cut_returns=True, **options).learn(96)
    is_random = model.replay_buffer.actions[:48, :, 0] > 0
    ahead = [[[*is_random[row + 1 : row + 4, env], True] for env in range(2)] for row in range(48)]
    expected = {(row, later.index(True) + 1) for row in range(48) for later in ahead[row]}
    batch = drawn(model.replay_buffer, 3000)
    assert {*zip(batch.observations[:, 1].tolist(), batch.returns.tolist(), strict=True)} == expected
    assert (batch.next_observations[:, 1] - batch.observations[:, 1]).tolist() == batch.returns.tolist()
    assert {length for _, length in expected} == {1, 2, 3, 4}


def test_cutting_needs_our_buffer():
    with pytest.raises(ValueError, match="cut_returns=True needs the default buffer"):
        make(cut_returns=True, replay_buffer_class=ReplayBuffer)


def test_a_run_resumes_in_the_middle_of_a_repeat(tmp_path):
    def stop(seen, _):
        if seen["self"].num_timesteps > 60 and seen["self"].collector.rollout.exploration.repeats:
            seen["self"].save_checkpoint(tmp_path / "run")
            return False
        return True

    options = dict(
        n_steps=3, cut_returns=True, exploration_repeat=10, exploration_final_eps=0.5, layer_norm=True
    )
    make(**options).learn(200, stop)
    resumed = DoubleDuelingDQN.load_checkpoint(tmp_path / "run", "CartPole-v1").resume()
    whole = make(**options).learn(200)
    assert_same_weights(resumed, whole)
    assert resumed.training_scores == whole.training_scores


def test_a_model_keeps_the_scores_of_its_training(tmp_path):
    make(Counter(400), gradient_steps=0).learn(2100).save(tmp_path / "model")
    assert DoubleDuelingDQN.load(tmp_path / "model").training_scores == [[800, 400, 2], [2000, 400, 3]]
