import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_double_dueling import DoubleDuelingDQN, compare, td
from sb3_double_dueling.cli import main
from sb3_double_dueling.experiments import comparison
from sb3_double_dueling.experiments.metrics import Metrics
from sb3_double_dueling.experiments.policy_agent import PolicyAgent
from sb3_double_dueling.experiments.report import page

TINY = {"steps": 8, "evaluations": 1, "jobs": 1, "progress_bar": False}
TINY |= {"hyperparams": {"learning_starts": 4, "buffer_size": 10, "policy_kwargs": {"net_arch": [4]}}}
TINY |= {"gap_kwargs": {"n_streams": 2, "n_states": 2}, "overrides": {"compile": False}}
ONCE = {"seeds": 1, "descriptive": True}
ROLLOUT = {"n_steps": 4, "batch_size": 4, "n_epochs": 1}


class Lottery(gym.Env):
    """Episodes of one step, which pay ``pay`` and some luck whatever the agent does."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay=0.0, luck=1.0, masked=False):
        self.pay, self.luck, self.masked = pay, luck, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action == 1 or not self.masked
        return np.zeros(1, np.float32), self.pay + self.luck * self.np_random.normal(), True, False, {}

    def action_masks(self):
        return np.array([not self.masked, True])


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "write_report", lambda results: None)
    return lambda arms, **changes: compare(Lottery, arms, tmp_path / "study", **TINY | changes)


@pytest.fixture
def batches(monkeypatch):
    """The runs that the runner gets, which then score their pay and some luck without training."""
    found = []

    def execute(runs, **_):
        found.append(pickle.loads(pickle.dumps(runs)))
        for run in runs:
            env = Lottery(**run.config.hyperparams.get("env_kwargs", {}))
            env.reset(seed=run.seed)
            row = {"evaluation": 1, "step": 8, "episode": 8, "score": env.step(0)[1], "gap": 0}
            record = {"setting": run.setting, "variant": run.variant, "seed": run.seed, "evaluations": [row]}
            yield run.name, "Error" if env.pay < 0 else record | {"updates": 1, "parameters": 1, "seconds": 1}

    monkeypatch.setattr(comparison, "execute", execute)
    monkeypatch.setattr(comparison, "write_events", lambda *_: None)
    monkeypatch.setattr(comparison, "fingerprint", lambda *_: {"trial": ["a"], "parts": {}, "unreadable": []})
    return found


def paying(**pays):
    return {name: {"env_kwargs.pay": pay} for name, pay in pays.items()}


def test_a_clear_difference_stops_at_the_first_look(study, batches, capsys):
    results = study(paying(a=0, b=100), first_seed=1000)
    assert "after 5, 10, 20, 40, 60 seeds: at most 120 runs" in capsys.readouterr().err
    assert [(run.variant, run.seed) for run in batches[0]] == [
        (a, s) for s in range(1000, 1005) for a in "ab"
    ]
    assert len(batches) == 1 and results.effects["", "score"]["a vs b"].sign == -1
    assert results.scores["arm"].tolist() == ["b", "a"]


def test_only_the_arms_of_open_questions_get_more_seeds_and_a_second_call_adds_none(study, batches):
    for _ in range(2):
        results = study(paying(a=50, b=50, c=0))
    assert [len(runs) for runs in batches] == [30, 20, 40, 0, 0, 0]
    assert results.runs["arm"].value_counts().to_dict() == {"a": 40, "b": 40, "c": 10}
    found = {name: (e.sign, e.negligible, e.seeds) for name, e in results.effects["", "score"].items()}
    assert found == {"a vs b": (0, True, 40), "a vs c": (1, False, 10), "b vs c": (1, False, 10)}


def test_an_open_question_gets_the_default_budget_which_a_new_arm_does_not_change(study, batches):
    for count in (2, 3):
        arms = {str(luck): {"env_kwargs.luck": luck} for luck in range(count)}
        results = study(arms)
        assert results.scores["seeds"].tolist() == [60] * len(arms) and len(results.design.plans) == 1


def test_a_new_arm_gets_no_seeds_that_the_absent_arms_could_not_match(study, batches):
    study(paying(a=0, b=100))
    assert study(paying(c=0), resume=True).runs["arm"].value_counts().to_dict() == {"a": 5, "b": 5, "c": 10}


def test_the_budget_ends_an_open_question_and_a_margin_can_close_it(study, batches):
    arms = {"a": {}, "b": {"env_kwargs.luck": 2}}
    effect = study(arms, max_seeds=30).effects["", "score"]["a vs b"]
    assert [len(runs) for runs in batches] == [10, 10, 20, 20] and not effect.decided
    assert study(arms, max_seeds=30, margin=2).effects["", "score"]["a vs b"].negligible


def test_seeds_that_are_added_later_get_a_smaller_share_of_the_error_rate(study, batches):
    alphas = [study(paying(a=0, b=0), seeds=n).effects["", "score"]["a vs b"].alpha for n in (5, 5, 10, 20)]
    assert alphas == pytest.approx([0.035, 0.035, 0.035 / 8, 0.035 / 16])


def test_an_arm_that_always_fails_gets_no_more_seeds(study, batches):
    results = study(paying(a=0, b=-1))
    assert len(batches) == 1 and len(results.failures) == 5 and not results.effects["", "score"]


def test_a_study_with_no_question_stops_at_the_first_look(study, batches, capsys):
    assert len(study({"a": {}}, descriptive=True).runs) == 5
    assert "too small for a verdict" in capsys.readouterr().err


def test_a_grid_compares_the_values_of_each_key(study, batches):
    results = study(None, seeds=5, sweep={"env_kwargs.pay": [0, 100], "gamma": [0.9, 0.5]})
    assert results.runs["arm"].nunique() == 4 and results.runs["arm"][0] == "env_kwargs.pay=0, gamma=0.9"
    assert {name: (round(e.estimate), e.sign) for name, e in results.effects["", "score"].items()} == {
        "env_kwargs.pay=0 vs env_kwargs.pay=100": (-100, -1),
        "gamma=0.9 vs gamma=0.5": (0, 0),
    }


class Mine(DoubleDuelingDQN):
    def __init__(self, *args, mark=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.mark = mark


class Counting(td.Objective):
    def __init__(self, calls=0):
        super().__init__()
        self.calls = calls

    def target(self, q, batch):
        self.calls += 1
        return super().target(q, batch)


def test_every_kind_of_arm_is_built_as_given_and_meets_the_same_episodes(study, tmp_path):
    models = []

    class Keep(Metrics):
        def _on_training_end(self):
            models.append(self.model)

    (file := tmp_path / "mine.yml").write_text("gamma: 0.7\nbuffer_size: 10")
    arms = {
        "settings": {"gamma": 0.5},
        "file": file,
        "preset": {"preset": "recipe", "buffer_size": 10},
        "quantiles": {"algo": "ddqrdqn"},
        "subclass": {"algo": Mine, "mark": 3},
        "objective": (objective := Counting()),
        "named": {"objective": {f"{__name__}.Counting": {"calls": 1000}}},
        "dqn": {"algo": DQN, "buffer_size": 10},
        "ppo": {"algo": PPO, "normalize": True, "policy_kwargs.activation_fn": "nn.ELU", **ROLLOUT},
        "a2c": A2C,
        "lstm": {"algo": "RecurrentPPO", "policy_kwargs.lstm_hidden_size": 4, **ROLLOUT},
        "ars": {"algo": ARS, "n_delta": 2},
    }
    results = study(arms, metrics=Keep, **ONCE)
    assert not results.failures
    runs, model = results.runs.set_index("arm"), dict(zip(arms, models, strict=True))
    assert runs["score"].nunique() == 1 and runs["score"].notna().all()
    assert runs.index[runs["mean_gap"].isna()].tolist() == ["ppo", "a2c", "lstm", "ars"]
    assert (model["settings"].gamma, model["settings"].learning_starts) == (0.5, 4)
    assert (model["file"].gamma, model["file"].learning_starts, model["file"].compile) == (0.7, 100, False)
    assert model["preset"].layer_norm and "QRDQN" in type(model["quantiles"]).__name__
    assert (type(model["subclass"]), model["subclass"].mark, model["subclass"].learning_starts) == (
        Mine,
        3,
        4,
    )
    assert model["objective"].objective.calls > objective.calls == 0
    assert model["named"].objective.calls > 1000
    assert (type(model["dqn"]), model["dqn"].learning_starts) == (DQN, 100)
    assert model["ppo"].policy.activation_fn is torch.nn.ELU and isinstance(model["ppo"].env, VecNormalize)


def test_a_masked_policy_is_scored_with_its_masks(study):
    arms = {"ppo": {"algo": MaskablePPO, **ROLLOUT}}
    results = study(arms, env_kwargs={"masked": True, "luck": 0, "pay": 2}, seeds=4, descriptive=True)
    assert results.runs["score"].tolist() == [2] * 4


@pytest.mark.parametrize("algo, policy", [(PPO, "MlpPolicy"), (RecurrentPPO, "MlpLstmPolicy")])
def test_a_policy_plays_as_its_own_predict_does(algo, policy):
    def wrapped(n_envs):
        return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", n_envs, seed=0), 2))

    model = algo(policy, wrapped(1), n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(32)
    torch.nn.init.zeros_(model.policy.action_net.bias)  # so that both actions occur
    agent, raw, own = PolicyAgent(model), make_vec_env("CartPole-v1", 3, seed=0), wrapped(3)
    own.obs_rms, own.training = model.env.obs_rms, False
    obs, own_obs, state, starts, seen = raw.reset(), own.reset(), None, np.ones(3, bool), set()
    for actions in np.random.default_rng(0).integers(2, size=(60, 3)):
        expected, state = model.predict(own_obs, state, starts, deterministic=True)
        assert agent.step(obs, None, starts)[0].tolist() == expected.tolist()
        obs, (own_obs, _, starts, _) = raw.step(actions)[0], own.step(actions)
        seen |= {*expected}
    assert seen == {0, 1}


def test_an_arm_that_changed_under_its_name_is_refused_and_a_new_one_is_added(study, batches):
    study({"a": {}, "b": {"gamma": 0.5}}, seeds=5)
    with pytest.raises(ValueError, match=r"in b, gamma is 0\.5 there and 0\.6 here"):
        study({"a": {}, "b": {"gamma": 0.6}}, seeds=5, resume=True)
    results = study({"a": {}, "b": {"gamma": 0.5}, "c": {"gamma": 0.6}}, seeds=5)
    assert [run.variant for run in batches[-1]] == ["c"] * 5 and len(results.runs) == 15


@pytest.mark.parametrize(
    "arms, changes, message",
    [
        (paying(a=0, b=1), {"seeds": 3}, "Use at least 4"),
        (paying(a=0, b=1, c=2), {"max_seeds": 4}, "Use at least 5"),
        (paying(a=0, b=1), {"seeds": 5, "max_seeds": 10}, "not both"),
        (paying(a=0, b=1), {"margin": -1}, "margin must be"),
        ({"a": {}}, {}, "nothing to compare"),
        ([{}, {}], {}, "arms must be a dict"),
        ({"a\nb": {}}, {}, "one line"),
        ({"a": 3}, {}, "must be a dict of settings"),
        ({"a": "nowhere.yml"}, {}, "neither a file nor a preset"),
        ({"a": {"gama": 0.9}}, {}, "Did you mean 'gamma'"),
        ({"a": {"algo": "PP0"}}, {}, "Did you mean 'PPO'"),
        ({"a": {"objective": "nowhere.CQL"}}, {}, "nowhere"),
        ({"a": dict}, {}, "class of an SB3 algorithm"),
        ({"a": {"algo": PPO, "double": True}}, {}, "Unknown setting of PPO"),
        ({"a": {"algo": PPO, "batch_size": 1}}, {}, "Cannot make .*PPO"),
        ({"a": {"gamma": 0.9}}, {"sweep": {"gamma": [0.5, 0.6]}}, "an arm sets it"),
        (None, {"sweep": {"batch_size": range(1, 10**12)}}, "1 to 100 values"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(study, tmp_path, arms, changes, message):
    with pytest.raises(ValueError, match=message):
        study(arms, **changes)
    assert not (tmp_path / "study").exists()


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(page, "_image", lambda *_: "")  # drawing would take most of the time
    command = f"compare MaxBiasMDP-v0 --out {tmp_path} --steps 8 --evaluations 1 --jobs 1 --seeds 1".split()
    arms = ["--arm", "ppo", "n_steps=4", "batch_size=4", "--arm", "sb3", "--arm", "my arm", "gamma=0.5"]
    assert main([*command, *arms]) == 2 and "--descriptive" in capsys.readouterr().err
    assert main([*command, *arms, "--descriptive"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Arm ") and "ppo vs my arm: indistinguishable" in printed
    assert "stable_baselines3.ppo.ppo.PPO" in (tmp_path / "report.html").read_text()
    assert main([*command, "--arm", "gamma=0.5"]) == 2 and "a name of its own" in capsys.readouterr().err
    assert main([*command, "--arm", "ours", "--arm", "PP0"]) == 2
    assert "'ours' and 'PP0' have the same settings" in capsys.readouterr().err
