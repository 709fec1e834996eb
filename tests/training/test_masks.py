import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from tests.helpers import Counter, Masked, make, masked_env

FORK = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}


@pytest.mark.parametrize(
    ("cls", "workers"), [(DoubleDuelingDQN, {}), (DoubleDuelingDQN, FORK), (DoubleDuelingQRDQN, {})]
)
def test_only_legal_actions_are_played_and_bootstrapped_from(cls, workers):
    env = make_vec_env(masked_env, 2, **workers)  # it fails on an illegal action
    evaluation = MaskableEvalCallback(make_vec_env(masked_env), eval_freq=40, verbose=0, warn=False)
    model = make(env, cls, action_masking=True, n_steps=3, exploration_fraction=0.8).learn(200, evaluation)
    batch = next(model.replay_buffer.uniform_batches(1, 2000))
    live = batch.discounts > 0
    assert model.replay_buffer.timeouts.sum() > 10
    assert (batch.next_masks[live] == batch.next_observations[live].bool()).all()  # the env shows its mask
    assert (batch.weights == 1).all()
    assert evaluate_policy(model, env, 4)[0] > 0
    env.close()


def test_a_truncated_state_whose_mask_is_out_of_reach_is_not_bootstrapped_from():
    class Truncating(Masked):
        def step(self, action):
            return *super().step(action)[:2], False, bool(action == 0), {}

    env = SubprocVecEnv([Truncating], start_method="fork")  # with no wrapper, a worker cannot be reached
    batch = next(make(env, action_masking=True).learn(60).replay_buffer.uniform_batches(1, 200))
    env.close()
    assert (batch.weights == (batch.actions != 0)).all()
    assert (batch.weights == 0).any()


def test_action_masker_on_taxi():
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    env = ActionMasker(
        gym.make(taxi, max_episode_steps=9), lambda env: env.unwrapped.action_mask(env.unwrapped.s)
    )
    model = make(env, action_masking=True).learn(200)
    assert model.replay_buffer.rewards.min() == -1  # an illegal pick-up or drop-off costs 10
    assert "step" not in vars(model.get_env().envs[0])


def test_predict_takes_masks():
    model = make(Counter(first_action=5))
    model.exploration_rate = 0.5
    for deterministic in (False, True):
        assert model.predict(np.ones((3, 2)), deterministic=deterministic, action_masks=np.eye(3))[
            0
        ].tolist() == [5, 6, 7]
        assert model.predict(np.ones(2), deterministic=deterministic, action_masks=[0, 1, 0])[0] == 6
    with pytest.raises(ValueError, match="one True or False per action"):
        model.predict(np.ones(2), action_masks=[1, 1])


def test_missing_masks_are_clear_errors():
    with pytest.raises(ValueError, match="ActionMasker"):
        make(action_masking=True).learn(1)
    stuck = DummyVecEnv([lambda: ActionMasker(Counter(), lambda env: [env.time != 3] * 3)])
    with pytest.raises(ValueError, match="No action is legal in env 0"):
        make(stuck, action_masking=True).learn(8)


def test_a_terminal_state_needs_no_legal_action():
    env = ActionMasker(Counter(), lambda env: [env.time < 7] * 3)
    assert np.isfinite(make(env, action_masking=True).learn(60).q_values(np.ones(2))).all()
