"""Subclasses, loops, hooks and envs that were written against SB3's DQN."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.dqn.policies import QNetwork

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from sb3_double_dueling.policies import MlpPolicy
from tests.helpers import Counter, Sampled, assert_same_weights, make, masked_env

PLAIN = {"double": False, "dueling": False}


def own_loop(model, steps):
    _, callback = model._setup_learn(steps)
    while model.num_timesteps < steps:
        model.collect_rollouts(
            model.env, callback, model.train_freq, model.replay_buffer, None, model.learning_starts
        )
        if model.num_timesteps > model.learning_starts:
            model.train(1, model.batch_size)
    return model


@pytest.mark.parametrize("loop", [own_loop, OffPolicyAlgorithm.learn])
def test_a_loop_of_ones_own_equals_learn(loop):
    assert_same_weights(loop(make(), 80), make().learn(80))
    assert (
        loop(make(masked_env(), action_masking=True), 80).replay_buffer.next_masks[:80].any(2).mean() > 0.85
    )


def test_a_loop_of_ones_own_stores_the_true_last_state_under_vec_normalize():
    model = own_loop(make(VecNormalize(make_vec_env(Counter), clip_obs=0.1)), 8)
    assert model.replay_buffer.next_observations[6, 0].tolist() == [1, 7]


class StockRollouts(DoubleDuelingDQN):
    collect_rollouts = OffPolicyAlgorithm.collect_rollouts


def test_sb3s_own_rollouts_store_raw_values_and_masks():
    def run(cls):
        env = VecNormalize(make_vec_env(masked_env))
        return make(env, cls, action_masking=True).learn(60).replay_buffer

    for name in ("observations", "next_observations", "rewards", "next_masks"):
        assert np.array_equal(getattr(run(StockRollouts), name), getattr(run(DoubleDuelingDQN), name))


class StockUpdate(DoubleDuelingDQN):
    train = DQN.train


class StockNetwork(MlpPolicy):
    def make_q_net(self):
        return QNetwork(**self._update_features_extractor(self.net_args))


@pytest.mark.parametrize("options", [{"cls": StockUpdate}, {"policy": StockNetwork}])
def test_sb3s_own_update_or_network_trains_as_in_sb3(options):
    assert_same_weights(make(**PLAIN, **options).learn(80), make(cls=DQN).learn(80), atol=1e-5)


class Annealed(DoubleDuelingDQN):
    gamma = property(lambda self: 0.5 if self.num_timesteps >= 40 else 0.99, lambda self, value: None)


class WithADefault(DoubleDuelingDQN):
    gamma = 0.99


def test_a_setting_may_be_a_property_or_have_a_default_in_the_class():
    def lower(local, _):
        if local["self"].num_timesteps == 40:
            local["self"].gamma = 0.5
        return True

    expected = make().learn(60, lower)
    assert expected.replay_buffer.gamma == 0.5
    assert_same_weights(make(cls=Annealed).learn(60), expected)
    assert_same_weights(make(cls=WithADefault).learn(60, lower), expected)


def test_a_new_exploration_schedule_applies_in_mid_rollout():
    def replace(local, _):
        local["self"].exploration_schedule = lambda _: 0.25
        return False

    assert make(train_freq=50).learn(50, replace).exploration_rate == 0.25


@pytest.mark.parametrize("duplicate", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_in_a_callback_trains_apart(duplicate):
    def keep(local, _):
        copies.extend([duplicate(local["self"])] if local["self"].num_timesteps == 30 else [])
        return True

    copies = []
    model, expected = make(Counter()).learn(60, keep), make(Counter()).learn(60)
    copies[0].train(1, 8)
    assert copies[0].resume().num_timesteps == 60
    assert copies[0].replay_buffer.observations[59, 0].tolist() == [9, 3]
    assert_same_weights(model, expected)


def test_a_shared_optimizer_moves_only_the_model_that_trains():
    first, second = make(), make(seed=1)
    both = th.optim.Adam([*first.q_net.parameters(), *second.q_net.parameters()])
    first.policy.optimizer = second.policy.optimizer = both
    before = first.learn(40).policy.parameters_to_vector()
    second.learn(40)
    assert np.array_equal(first.policy.parameters_to_vector(), before)


def test_a_hook_after_accumulation_can_prune():
    def prune(weight):
        weight.grad[:10] = 0

    model = make()
    before = (weight := model.q_net.q_net[0].weight).clone()
    weight.register_post_accumulate_grad_hook(prune)
    model.learn(40)
    assert th.equal(weight[:10], before[:10]) and not th.equal(weight, before)


def test_a_setting_that_was_left_out_of_the_file_takes_its_default(tmp_path):
    make().save(tmp_path / "model", exclude=["seed"])
    assert DoubleDuelingDQN.load(tmp_path / "model").seed is None


def test_a_vec_env_may_return_lists():
    class Lists(DummyVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            return obs, rewards.tolist(), dones.tolist(), infos

    model = make(Lists([Counter]), normalize_rewards=True).learn(28)
    assert [episode["r"] for episode in model.ep_info_buffer] == [7] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": ActorCriticPolicy}, "another algorithm"),
        ({"policy": MlpPolicy, "cls": DoubleDuelingQRDQN}, "another algorithm"),
        ({"policy_kwargs": {"n_quantiles": 0}, "cls": DoubleDuelingQRDQN}, "n_quantiles must"),
        ({"policy_kwargs": {"optimizer_class": "Adam"}}, "optimizer_class must"),
        ({"env": Sampled(spaces.Box(0, 1, (0,)))}, "is empty"),
    ],
)
def test_what_no_network_can_be_built_from_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_a_masked_model_refuses_to_learn_offline_without_masks():
    model = make(masked_env(), action_masking=True)
    model.replay_buffer.add(np.ones(4), np.ones(4), 0, 1.0, False, [{}])
    with pytest.raises(ValueError, match="set_next_masks"):
        model.learn_offline(1)


class Lines(KVWriter):
    count = 0

    def write(self, *_):
        self.count += 1


@pytest.mark.parametrize(("options", "n_lines"), [({}, 3), ({"log_interval": None}, 0)])
def test_resume_logs_unless_told_not_to(options, n_lines):
    model = make(Counter(5)).learn(60, lambda *_: False)
    model.set_logger(Logger(None, [lines := Lines()]))
    model.resume(**options)
    assert lines.count == n_lines


@pytest.mark.parametrize("dtype", [float, object])
def test_an_observation_may_be_a_row_of_a_data_frame(dtype):
    class Rows(Counter):
        def observe(self):
            return pd.Series({"episode": self.episode, "time": self.time}, dtype=dtype)

    assert make(Rows()).learn(8).replay_buffer.next_observations[6, 0].tolist() == [1, 7]


def test_the_few_steps_before_an_early_update_do_not_outweigh_the_rest():
    model = make(Counter(), normalize_observations=True, learning_starts=0).learn(128)
    assert model.q_net.scaler.parts[0].mean[0].item() == pytest.approx(9.4, abs=0.2)


@pytest.mark.parametrize("compile", [False, True])
def test_a_run_that_nothing_watches_equals_one_with_a_callback(compile):
    def run(callback):
        options = dict(
            action_masking=True, n_steps=3, cut_returns=True, exploration_repeat=5, compile=compile
        )
        return make(make_vec_env(masked_env, 2), **options).learn(200, callback)

    unwatched, watched = run(None), run(lambda *_: True)
    assert_same_weights(unwatched, watched)
    assert unwatched.logger.name_to_value["train/loss"] == watched.logger.name_to_value["train/loss"] > 0
