"""What the models learn, against the envs' exact Q*."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from sb3_double_dueling.envs.max_bias import LEFT, OBSERVATIONS, A
from tests.helpers import make

RANDOM_PLAY = {"exploration_schedule": lambda _: 1.0, "batch_size": 64, "buffer_size": 5_000}


def error_from_q_star(model, env):
    states = np.unique(model.replay_buffer.observations[: model.replay_buffer.size(), 0], axis=0)
    exact = env.unwrapped.optimal_q_values(model.gamma)(states)
    return np.abs(model.q_values(states) - exact).max() / np.abs(exact).max()


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "options"),
    [
        ("MaxBiasMDP-v0", {"noise": 0, "mean": -1}, {}),
        (
            "MaxBiasMDP-v0",
            {"noise": 0, "mean": -1},
            {"cls": DoubleDuelingQRDQN, "policy_kwargs": {"n_quantiles": 3}},
        ),
        ("Corridor-v0", {"random_start": True}, {"normalize_observations": True, "normalize_rewards": True}),
    ],
)
def test_q_approaches_q_star(env_id, env_kwargs, options):
    env = gym.make(env_id, max_episode_steps=5, **env_kwargs)
    settings = {"gamma": 0.5, "learning_rate": lambda left: 3e-3 * left, "target_update_interval": 100}
    model = make(env, train_freq=2, learning_starts=1_000, **RANDOM_PLAY | settings | options).learn(1_000)
    assert error_from_q_star(model, env) > 0.5
    assert error_from_q_star(model.learn(3_000), env) < 0.1


def test_double_lowers_the_bias_where_rewards_are_noisy():
    def bias(double, seed):
        env = gym.make("MaxBiasMDP-v0", noise=3, n_actions=16)
        settings = {"target_update_interval": 25, "batch_size": 16, "train_freq": 1}
        model = make(env, DoubleDuelingDQN, seed=seed, double=double, dueling=False, **RANDOM_PLAY | settings)
        exact = env.unwrapped.optimal_q_values(model.gamma)(OBSERVATIONS[[A]])[0, LEFT]
        seen = []
        model.learn(300, lambda *_: seen.append(model.q_values(OBSERVATIONS[A])[LEFT]) or True)
        return np.mean(seen[100:]) - exact

    plain, double = np.array([[bias(double, seed) for seed in range(8)] for double in (False, True)])
    assert plain.mean() > 0.5
    assert stats.ttest_rel(double, plain, alternative="less").pvalue < 0.05
