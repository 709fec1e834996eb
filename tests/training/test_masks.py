import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from tests.helpers import Counter, Masked, drawn, make, masked_env
from tests.test_checkpoints import Checkpoints, assert_resumes_exactly

FORK = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}


@pytest.mark.parametrize(
    ("cls", "workers"), [(DoubleDuelingDQN, {}), (DoubleDuelingDQN, FORK), (DoubleDuelingQRDQN, {})]
)
def test_only_legal_actions_are_played_and_bootstrapped_from(cls, workers):
    env = make_vec_env(masked_env, 2, **workers)  # it fails on an illegal action
    evaluation = MaskableEvalCallback(make_vec_env(masked_env), eval_freq=40, verbose=0, warn=False)
    model = make(env, cls, action_masking=True, n_steps=3, exploration_fraction=0.8).learn(200, evaluation)
    batch = drawn(model.replay_buffer, 2000)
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
    batch = drawn(make(env, action_masking=True).learn(60).replay_buffer, 200)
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


class InInfo(gym.Env):
    """Has no method, and gives its mask as Gymnasium's envs do."""

    def __init__(self):
        self.game = masked_env()
        self.observation_space, self.action_space = self.game.observation_space, self.game.action_space

    def reset(self, *, seed=None, options=None):
        obs, _ = self.game.reset(seed=seed)
        return obs, {"action_mask": obs.astype(np.int8)}

    def step(self, action):
        *outcome, _ = self.game.step(action)
        return *outcome, {"action_mask": outcome[0].astype(np.int8)}


@pytest.mark.parametrize("workers", [{}, FORK])
def test_masks_in_infos_are_played_stored_and_resumed(workers):
    def env():
        return make_vec_env(InInfo, 2, **workers)

    model = assert_resumes_exactly(env, Checkpoints([30, 32], ("step", "rollout_end")), action_masking=True)
    batch = drawn(model.replay_buffer, 2000)
    live = batch.discounts > 0
    assert model.replay_buffer.timeouts.any() and (batch.weights == 1).all()
    assert (batch.next_masks[live] == batch.next_observations[live].bool()).all()
    assert (batch.masks == batch.observations.bool()).all()


def test_masks_in_infos_can_be_switched_on_in_mid_episode():
    model = make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3").learn(20)
    model.action_masking = True
    rewards = model.learn(100, reset_num_timesteps=False).replay_buffer.rewards
    assert (rewards[:20].min(), rewards[20:].min()) == (-10, -1)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_masked_model_refuses_to_act_without_masks(deterministic):
    model = make(masked_env(), action_masking=True)
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.ones(4), deterministic=deterministic)


@pytest.mark.parametrize(
    "mask",
    [[0, -np.inf, 0], [0, -1e9, 0], [0.5, 0.5, 0], [0, 1, 2], [np.nan, 1, 1], ["a", "", ""], [None, 1, 1]],
)
def test_a_mask_of_other_values_is_refused(mask):
    with pytest.raises(ValueError, match="Give True or 1"):
        make(ActionMasker(Counter(), lambda _: mask), action_masking=True).learn(8)
    with pytest.raises(ValueError, match="Give True or 1"):
        make(Counter()).predict(np.ones(2), action_masks=mask)


def test_a_mask_may_be_a_reversed_view():
    mask = np.array([True, False, False, False])[::-1]
    model = make(masked_env(), action_masking=True)
    assert model.predict(np.ones(4), deterministic=True, action_masks=mask)[0] == 3
