import itertools
import pickle
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pygame
import pytest
import torch
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_checker import check_env as sb3_check
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_double_dueling.envs import find_spec, make_env
from sb3_double_dueling.envs.drug_dosing import Patient

ENV_IDS = ["MaxBiasMDP-v0", "MiniPong-v0", "Corridor-v0", "DrugDosing-v0"]
TUTORIAL_PONG = {"board_size": 20, "cell_size": 1, "n_frames": 4, "max_episode_steps": 360}
every_env = pytest.mark.parametrize("env_id", ENV_IDS)
both_pongs = pytest.mark.parametrize("kwargs", [{}, TUTORIAL_PONG], ids=["default", "tutorial"])


def play(env, policy, seed):
    """Return one episode's rewards and its last info."""
    observation, _ = env.reset(seed=seed)
    rewards, done = [], False
    while not done:
        observation, reward, terminated, truncated, info = env.step(policy(observation))
        rewards.append(reward)
        done = terminated or truncated
    return np.array(rewards), info


def naive_q_values(env, key, gamma, seeds):
    """Explore a deterministic env through `step` alone, and solve what was found by value iteration."""
    frontier, found = [], {}
    for seed in seeds:
        frontier.append((env.reset(seed=seed)[0], pickle.dumps(env)))
    while frontier:
        observation, saved = frontier.pop()
        if key(observation) in found:
            continue
        edges = []
        for action in range(env.action_space.n):
            copy = pickle.loads(saved)
            after, reward, terminated, _, _ = copy.step(action)
            edges.append((reward, None if terminated else key(after)))
            if not terminated and key(after) not in found:
                frontier.append((after, pickle.dumps(copy)))
        found[key(observation)] = observation, edges
    index = {name: number for number, name in enumerate([*found, None])}
    rewards = np.array([[reward for reward, _ in edges] for _, edges in found.values()])
    successors = np.array([[index[after] for _, after in edges] for _, edges in found.values()])
    q = np.zeros_like(rewards)
    for _ in range(400):
        q = rewards + gamma * np.append(q.max(axis=1), 0)[successors]
    return np.array([observation for observation, _ in found.values()]), q


@every_env
@pytest.mark.filterwarnings("error")
def test_both_checkers_pass_without_a_warning(env_id):
    gymnasium_check(gym.make(env_id).unwrapped)
    sb3_check(gym.make(env_id, render_mode="rgb_array"), skip_render_check=False)


@every_env
def test_the_window_shows_the_rgb_frame_and_does_not_break_pickling(env_id):
    env = gym.make(env_id, render_mode="human")
    env.reset(seed=0)
    env.step(0)
    copy = pickle.loads(pickle.dumps(env)).unwrapped
    copy.render_mode = "rgb_array"
    shown = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    np.testing.assert_array_equal(shown, copy.render())
    env.close()
    assert not pygame.display.get_init()


@every_env
def test_a_pickled_env_goes_on_as_the_original_does(env_id):
    env = gym.wrappers.Autoreset(gym.make(env_id))
    env.reset(seed=1)
    env.step(0)
    copy = pickle.loads(pickle.dumps(env))
    for action in np.random.default_rng(0).integers(3, size=100):
        np.testing.assert_equal(copy.step(action), env.step(action))


@every_env
def test_exact_values_take_one_observation_or_any_batch(env_id):
    env = gym.make(env_id).unwrapped
    q_values = env.optimal_q_values(0.9)
    observation, _ = env.reset(seed=0)
    assert q_values(observation).shape == (env.action_space.n,)
    np.testing.assert_array_equal(q_values([[observation] * 3] * 2), [[q_values(observation)] * 3] * 2)
    with pytest.raises(ValueError, match="shape"):
        q_values(observation[1:])
    with pytest.raises(ValueError, match="gamma"):
        env.optimal_q_values(1.5)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("MaxBiasMDP-v0", {"noise": 0, "mean": 0.5, "n_actions": 3}),
        ("MiniPong-v0", {"board_size": 10}),
        ("MiniPong-v0", {"board_size": 9, "cell_size": 1}),
        ("Corridor-v0", {"n_noops": 6}),
        ("Corridor-v0", {"n_noops": 0, "vertical": 1, "horizontal": 1}),
    ],
)
def test_exact_values_equal_value_iteration_over_the_real_env(env_id, kwargs):
    env = gym.make(env_id, **kwargs).unwrapped
    observations, expected = naive_q_values(env, np.ndarray.tobytes, 0.9, seeds=range(20))
    np.testing.assert_allclose(env.optimal_q_values(0.9)(observations), expected, atol=1e-12)


def test_max_bias_pays_the_stated_normal_reward_after_left_only():
    env = gym.make("MaxBiasMDP-v0", mean=-0.5, noise=2)
    episodes = [play(env, lambda _: 0, seed) for seed in range(2000)]
    rewards = np.array([rewards for rewards, _ in episodes])
    assert all(info["left"] for _, info in episodes)
    assert not rewards[:, 0].any()
    assert (rewards[:, 1].mean(), rewards[:, 1].std()) == pytest.approx((-0.5, 2), abs=0.15)
    for action in range(1, 8):
        np.testing.assert_equal(play(env, lambda _, action=action: action, 0), ([0], {"left": False}))


def track_the_ball(observation):
    ball = np.nonzero(observation[-1, :, :-2].any(axis=1))[0]
    paddle = np.nonzero(observation[-1, :, -1])[0]
    if len(ball) == 0 or abs(ball.mean() - paddle.mean()) < len(paddle) / 4:
        return 0
    return 1 if ball.mean() < paddle.mean() else 2


@both_pongs
def test_a_tracker_and_the_exact_values_both_play_ten_rallies(kwargs):
    env = gym.make("MiniPong-v0", **kwargs)
    q_values = env.unwrapped.optimal_q_values(0.99)
    for policy, seed in itertools.product([track_the_ball, lambda obs: q_values(obs).argmax()], range(10)):
        rewards, info = play(env, policy, seed)
        assert rewards.sum() == info["rallies"] == 10


@both_pongs
@pytest.mark.parametrize("actions", [[0], [1], [2], [0, 1, 2]], ids=["stay", "up", "down", "random"])
def test_blind_play_loses_at_pong(kwargs, actions):
    env, rng = gym.make("MiniPong-v0", **kwargs), np.random.default_rng(0)
    episodes = [play(env, lambda _: actions[rng.integers(len(actions))], seed) for seed in range(1000)]
    assert all(rewards[-1] == -1 for rewards, _ in episodes)
    assert np.mean([info["rallies"] for _, info in episodes]) < 0.6


@both_pongs
def test_pong_frames_move_along_by_one(kwargs):
    env = gym.make("MiniPong-v0", **kwargs)
    before, _ = env.reset(seed=0)
    assert before.shape == ((4, 20, 20) if kwargs else (2, 36, 36))
    np.testing.assert_array_equal(env.step(1)[0][:-1], before[1:])


def test_pong_refuses_values_that_do_not_exist():
    with pytest.raises(ValueError, match="gamma < 1"):
        gym.make("MiniPong-v0").unwrapped.optimal_q_values(1)
    with pytest.raises(ValueError, match="n_frames"):
        gym.make("MiniPong-v0", n_frames=1).unwrapped.optimal_q_values(0.9)


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [(DQN, {"buffer_size": 100, "learning_starts": 32}), (PPO, {"n_steps": 64, "n_epochs": 1})],
)
def test_stock_algorithms_train_on_pong(algorithm, kwargs):
    model = algorithm("CnnPolicy", "MiniPong-v0", seed=0, **kwargs)
    before = next(model.policy.parameters()).clone()
    after = next(model.learn(64).policy.parameters())
    assert after.isfinite().all()
    assert not torch.equal(before, after)


def test_the_corridor_is_69_steps_long_and_lists_its_states():
    env = gym.make("Corridor-v0", n_noops=16)
    assert env.action_space.n == 20
    visited = [env.reset(seed=0)[0]]
    for action in [0] * 10 + [3] * 49 + [0] * 9:
        visited.append(env.step(action)[0])
    assert env.step(0)[1:3] == (1, True)
    np.testing.assert_array_equal(env.unwrapped.all_observations(), visited)


def test_random_starts_cover_the_corridor_but_not_its_goal():
    env = gym.make("Corridor-v0", random_start=True)
    assert {env.reset(seed=seed)[0].argmax() for seed in range(1000)} == set(range(69))


def test_a_day_of_dosing_follows_the_stated_model():
    env = gym.make("DrugDosing-v0", noise=0).unwrapped
    env.reset(seed=0)
    days = []
    for _ in range(4000):
        env.patient = Patient(inflammation=5, concentration=6, risk=2, dose=3)
        observation, reward, terminated, _, info = env.step(2)
        assert terminated == info["toxicity"]
        np.testing.assert_allclose(observation[1:], [1, 1, 1, 0.8])
        days.append((env.patient.inflammation, info["toxicity"], reward))
    # The inflammation falls by 1.8 * 0.8 - 0.5 = 0.94.
    np.testing.assert_allclose(np.mean(days, axis=0), [4.06, 0.3, 0.094 - 0.03 - 0.04 - 0.3], atol=0.02)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_dosing_values_equal_the_returns_of_their_greedy_policy(gamma):
    env = gym.make("DrugDosing-v0", noise=0.01)
    q_values = env.unwrapped.optimal_q_values(gamma)
    errors = []
    for seed in range(1000):
        rewards, _ = play(env, lambda observation: q_values(observation).argmax(), seed)
        errors.append(q_values(env.reset(seed=seed)[0]).max() - rewards @ gamma ** np.arange(len(rewards)))
    assert abs(np.mean(errors)) < 3 * np.std(errors) / np.sqrt(len(errors)) < 0.03


def test_the_best_dosing_beats_both_the_largest_dose_and_none():
    env = gym.make("DrugDosing-v0")
    q_values = env.unwrapped.optimal_q_values(0.99)

    def score_and_toxicity(policy):
        episodes = [play(env, policy, seed) for seed in range(200)]
        return np.mean([(rewards.sum(), info["toxicity"]) for rewards, info in episodes], axis=0)

    best = score_and_toxicity(lambda observation: q_values(observation).argmax())
    largest, none = score_and_toxicity(lambda _: 2), score_and_toxicity(lambda _: 0)
    assert best[0] > 0 > largest[0] > none[0]
    assert none[1] == 0 <= best[1] < 0.02 < 0.8 < largest[1]


def test_envs_run_in_a_fresh_worker_process():
    workers = SubprocVecEnv([partial(gym.make, "sb3_double_dueling:MiniPong-v0")], start_method="spawn")
    workers.seed(3)
    local = gym.make("MiniPong-v0")
    np.testing.assert_array_equal(workers.reset()[0], local.reset(seed=3)[0])
    np.testing.assert_array_equal(workers.step(np.array([1]))[0][0], local.step(1)[0])
    workers.close()


def test_envs_import_neither_torch_nor_pygame():
    code = "import sys, sb3_double_dueling.envs; print({'torch', 'pygame'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@every_env
@pytest.mark.parametrize("action", [-1, 99])
def test_an_action_out_of_range_is_refused(env_id, action):
    env = gym.make(env_id).unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action must be"):
        env.step(action)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("MaxBiasMDP-v0", {"n_actions": 1}, "n_actions must be"),
        ("MaxBiasMDP-v0", {"mean": float("nan")}, "mean must be"),
        ("MiniPong-v0", {"board_size": 10**9}, "board_size must be"),
        ("MiniPong-v0", {"cell_size": 1.5}, "cell_size must be"),
        ("MiniPong-v0", {"frames": 4}, "unexpected keyword argument 'frames'"),
        ("Corridor-v0", {"random_start": "no"}, "random_start must be"),
        ("DrugDosing-v0", {"noise": -1}, "noise must be"),
        ("minipong", {}, "Did you mean 'MiniPong-v0'"),
        ("MiniPong-v1", {}, "Did you mean 'MiniPong-v0'"),
        ("LunarLander-v2", {}, "Did you mean 'LunarLander-v3'"),
        ("MinAtar/Brekout-v1", {}, "Did you mean 'MinAtar/Breakout-v1'"),
        ("Xyzzy-v0", {}, "module:Xyzzy-v0"),
        ("no_such_module:Thing-v0", {}, "no_such_module"),
        ("not an id", {}, "Malformed"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_bad_ids_and_arguments_are_named(env_id, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env(env_id, **kwargs)


@pytest.mark.parametrize(
    ("env_id", "shape"),
    [("MinAtar/Breakout-v1", (10, 10, 4)), ("Pong-v4", (210, 160, 3)), ("PongNoFrameskip-v4", (210, 160, 3))],
)
def test_minatar_and_atari_need_no_registration_by_hand(env_id, shape):
    assert make_env(env_id).reset(seed=0)[0].shape == shape


@pytest.mark.parametrize("env_id", ["CartPole", "CartPole-v1", "gymnasium.envs:CartPole"])
def test_ids_mean_what_they_mean_to_gymnasium(env_id):
    assert find_spec(env_id) is gym.spec("CartPole-v1")


def test_a_render_mode_is_given_only_to_an_env_that_takes_one():
    assert make_env("CartPole-v1", render_if_possible=True).render_mode == "rgb_array"
    plain = gym.envs.registration.EnvSpec("Plain-v0", lambda: gym.make("CartPole-v1").unwrapped)
    assert make_env(plain, render_if_possible=True).render_mode is None


def test_bugs_in_an_envs_own_code_are_not_reworded(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="has no len"):
        make_env(gym.envs.registration.EnvSpec("Buggy-v0", lambda: len(3)), render_if_possible=True)
    with pytest.raises(ValueError, match=r"missing 1 required.*'size'"):
        make_env(gym.envs.registration.EnvSpec("Needy-v0", lambda size: None))
    (tmp_path / "needs_more.py").write_text("import absent_package")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        find_spec("needs_more:Thing-v0")
