"""The logic runs against made-up scores with a known best, and one tiny search trains for real."""

import json
import math
import shutil
from collections import Counter
from itertools import chain
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium.spaces import Discrete
from stable_baselines3.common.utils import LinearSchedule

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, ExponentialSchedule, load_model, tune
from sb3_double_dueling.cli import main
from sb3_double_dueling.config import load_config
from sb3_double_dueling.experiments import comparison
from sb3_double_dueling.experiments import runner as runner_module
from sb3_double_dueling.experiments.arms import Base, read_arms
from sb3_double_dueling.experiments.tuning import clock, tuner
from sb3_double_dueling.experiments.tuning.default_space import default_space
from sb3_double_dueling.experiments.tuning.folder import Plan
from sb3_double_dueling.experiments.tuning.report import influences
from sb3_double_dueling.experiments.tuning.settings_file import write_settings
from sb3_double_dueling.experiments.tuning.space import is_same, read_space
from sb3_double_dueling.experiments.tuning.trials import make_run
from sb3_double_dueling.presets import recipe as numbers
from tests import helpers
from tests.experiments.test_ablate import cluster

ENV, FRESH = "MaxBiasMDP-v0", 12_000
START = {"gamma": 0.5, "buffer_size": 100, "policy_kwargs": {"net_arch": [4]}}
ADAMW = {"optimizer_class": "th.optim.AdamW", "optimizer_kwargs": {"weight_decay": 0.25}}
SPACE = {"gamma": {"low": 0.1, "high": 0.99}, "tau": [0.25, 0.5, 1.0], "batch_size": [32, 64]}


class Runner:
    """In place of ``execute``. By default only gamma matters, and 0.9 is best."""

    def __init__(self):
        self.calls, self.time, self.stop_after = [], 0.0, math.inf
        self.pools = []
        self.score = lambda gamma, seed: -100 * abs(gamma - 0.9)

    @property
    def runs(self):
        return [run for call in self.calls for run in call]

    def __call__(self, runs, **options):
        self.calls.append([])
        self.pools.append(options["pool"])
        for run in runs:
            if len(self.runs) >= self.stop_after:
                raise KeyboardInterrupt
            self.calls[-1].append(run)
            self.time += run.config.hyperparams.get("gradient_steps", 1)
            try:
                yield run.name, self.record(run)
            except ArithmeticError as error:
                yield run.name, f"Traceback\n{error}"

    def record(self, run):
        gamma, rows = run.config.hyperparams["gamma"], []
        score = self.score(gamma, run.seed) + np.random.default_rng([run.seed, int(gamma * 1e4)]).normal()
        for number in range(1, run.evaluations + 1):
            rows.append({"evaluation": number, "step": number, "episode": 1, "score": score, "gap": 0.0})
            if score < run.cutoffs.get(number, -math.inf):
                break
        record = {key: getattr(run, key) for key in ("setting", "variant", "seed")}
        return record | {"evaluations": rows, "updates": 1, "parameters": 1, "seconds": 1}


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def runner(monkeypatch):
    runner = Runner()
    for module in (tuner, comparison):
        monkeypatch.setattr(module, "execute", runner)
        monkeypatch.setattr(module, "fingerprint", lambda *_: {"trial": ["a"], "parts": {}, "unreadable": []})
    for name in ("write_report", "write_events"):
        monkeypatch.setattr(comparison, name, lambda *_: None)
    return runner


def search(trials=8, env=ENV, out="out", **options):
    usual = {"space": SPACE, "hyperparams": START, "max_seeds": 5, "jobs": 1, "progress_bar": False}
    return tune(env, out, trials, **usual | options)


def gamma_in(name):
    return load_config(ENV, f"out/{name}.yml").hyperparams["gamma"]


def test_it_finds_the_best_and_reports_only_fresh_seeds(runner, tmp_path):
    tuning = search(30)
    assert (
        tuning.is_better
        and abs(gamma_in("best") - 0.9) < 0.05
        and tuning.changes["gamma"] == gamma_in("best")
    )
    assert tuning.verdict.effect.estimate == pytest.approx(40 - 100 * abs(gamma_in("best") - 0.9), abs=2)

    *waves, final, compared = runner.calls
    assert len(set(runner.pools[:-1])) == 1  # workers take seconds to start
    first = waves[0][0]
    assert first.config.hyperparams.items() >= START.items() and not first.cutoffs
    assert [len(wave) for wave in waves] == [6] * 5
    assert all(len({run.config.hyperparams["batch_size"] for run in wave}) == 1 for wave in waves)
    seeds = [{run.seed for run in runs} for runs in (chain(*waves), final, compared)]
    assert [*map(len, seeds)] == [30, 4, 5] and len(set.union(*seeds)) == 39
    assert min(set.union(*seeds)) == 1000

    stopped = tuning.trials[tuning.trials.state.str.startswith("stopped")]
    assert len(stopped) > 2 and stopped.finalist_score.isna().all() and 0 not in stopped.trial.values
    assert tuning.trials.set_index("trial").finalist_score.idxmax() == tuning.verdict.trial
    page = (tmp_path / "out/report.html").read_text()
    order = [tuning.headline, "Which settings mattered", "<strong>gamma", "<strong>tau", "are not results"]
    assert sorted(order, key=page.index) == order


@pytest.mark.parametrize(
    ("on_fresh_seeds", "headline"),
    [
        (lambda seed: 0, "not shown to be better"),
        (lambda seed: -50, "worse than the start"),
        (lambda seed: 50 if seed % 10 else 1 / 0, "fail more often"),
    ],
)
def test_a_winner_that_does_not_hold_up_is_not_handed_over(runner, on_fresh_seeds, headline):
    runner.score = lambda gamma, seed: 0 if gamma == 0.5 else 50 if seed < FRESH else on_fresh_seeds(seed)
    tuning = search(4, max_seeds=10)
    assert headline in str(tuning) and "best.yml holds the start" in str(tuning)
    assert not tuning.is_better and not tuning.changes
    assert gamma_in("best") == tuning.settings["gamma"] == 0.5 != gamma_in("winner")


@pytest.mark.parametrize(("lead", "is_kept"), [(20, True), (5, False)])
def test_an_unproven_winner_is_handed_over_if_it_leads_by_a_standard_error(runner, lead, is_kept):
    def score(gamma, seed):  # on five fresh seeds, the difference has a standard error of 14
        return 0 if gamma == 0.5 else 50 if seed < FRESH else lead + 20 * (seed % 5 - 2)

    runner.score = score
    for _ in range(2):
        tuning = search(4)
        assert not tuning.is_better and "not shown to be better" in tuning.headline
        assert (gamma_in("best") != 0.5) == ("may be luck" in str(tuning)) == bool(tuning.changes) == is_kept


def test_a_proven_winner_is_kept_over_a_later_one_that_is_only_ahead():
    records = [(1, False, False), (2, True, True), (3, None, True), (4, None, False)]
    first, proven, ahead, behind = (dict(zip(("trial", "found", "ahead"), x, strict=True)) for x in records)
    histories = [first, proven, ahead, behind], [first, ahead, behind], [first, behind]
    assert [Plan({}, {}, comparisons=history).kept for history in histories] == [2, 3, None]


def test_a_winner_that_works_beats_a_start_that_always_fails(runner):
    runner.score = lambda gamma, seed: 1 / (gamma != 0.5)
    assert search(2).is_better and gamma_in("best") != 0.5


def test_an_interrupted_search_ends_as_an_unbroken_one(runner):
    whole = search(out="whole")
    names, runner.calls = [run.name for run in runner.runs], []
    for runner.stop_after in (2, 11, len(names) - 3):  # among the trials, the finalists and the comparison
        with pytest.raises(KeyboardInterrupt):
            search()
    runner.stop_after = math.inf
    for _ in range(2):
        resumed = search()
        assert [run.name for run in runner.runs] == names
        assert resumed.trials.equals(whole.trials) and resumed.verdict.effect == whole.verdict.effect


def test_more_trials_get_new_fresh_seeds_and_do_not_lose_a_proven_winner(runner):
    runner.score = lambda gamma, seed: 0 if gamma == 0.5 else 50
    first = search(4)
    known, used = set(first.trials.gamma), {run.seed for run in runner.runs}
    runner.calls = []
    runner.score = lambda gamma, seed: -50 if seed >= FRESH and gamma not in known else 100 * (gamma != 0.5)
    second = search(8)
    assert len(second.trials) == 8 and second.verdict.trial >= 4 and "worse" in second.headline
    assert not used & {run.seed for run in runner.calls[-1]}
    assert second.kept.trial == first.verdict.trial and gamma_in("best") == first.changes["gamma"]


def test_failed_and_diverged_trials_rank_last_and_their_text_is_escaped(runner, tmp_path):
    def score(gamma, seed):
        if seed == 1001:
            raise ArithmeticError("<script>alert(1)</script>")
        return math.nan if seed == 1002 else gamma

    runner.score = score
    tuning = search()
    assert tuning.trials.state.tolist()[-2:] == ["failed"] * 2 and set(tuning.trials.trial[-2:]) == {1, 2}
    assert len(tuning.trials) == 8 and tuning.verdict and "failed: 2" in str(tuning)
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


def test_a_search_in_which_all_fails_gives_up_and_can_start_again(runner, capsys, tmp_path):
    runner.score = lambda gamma, seed: 1 / 0
    (tmp_path / "space.yml").write_text("gamma: {low: 0.1, high: 0.9}")
    line = ["tune", ENV, "--space", "space.yml", "--jobs", "1", "--out", "out"]
    assert main([*line, "--trials", "999"]) == 1
    assert len(runner.runs) == 32 and "Nothing was found: the trials failed" in capsys.readouterr().out
    runner.score = lambda gamma, seed: 100 * gamma
    assert main([*line, "--trials", "4", "--set", "gamma=0.1"]) == 0
    assert "failed" not in capsys.readouterr().out and gamma_in("best") > 0.1


def test_a_small_space_is_tried_once(runner):
    tuning = search(50, space={"gamma": [0.5, 0.7, 0.9], "batch_size": [32, 64]})
    assert (
        sorted(Counter(zip(tuning.trials.gamma, tuning.trials.batch_size, strict=True)).values()) == [1] * 6
    )


def test_a_time_budget_covers_everything_and_skips_what_would_blow_it(runner, monkeypatch):
    def cost(self, draw):  # a quarter of the truth, which the first wave must correct
        return 0, space["gradient_steps"][draw["gradient_steps"]] / 4

    monkeypatch.setattr(clock, "now", lambda: runner.time)
    monkeypatch.setattr(clock.Clock, "_cost", cost)
    space = {"gamma": SPACE["gamma"], "gradient_steps": [1, 300, 400, 500]}
    with pytest.raises(ValueError, match="Allow more minutes"):
        search(None, minutes=0.1, space=space)
    assert not runner.calls
    for minutes in (1, 1, 2):  # the total, so the second call adds nothing
        tuning = search(None, minutes=minutes, space=space, max_seeds=20)
        assert 0.6 * minutes < runner.time / 60 == tuning.minutes <= minutes
        assert tuning.is_better and len(tuning.trials) > 20 * minutes
    assert set(tuning.trials.gradient_steps) == {1}


def test_a_short_budget_tries_the_recipe_first_though_its_populations_are_small(runner, monkeypatch):
    def cost(self, draw):
        return 7, 9 if space.settings(draw)["batch_size"] > 32 else 4

    space = default_space(load_config("CartPole-v1", "sb3"))
    monkeypatch.setattr(clock, "now", lambda: runner.time)
    monkeypatch.setattr(clock.Clock, "_cost", cost)
    monkeypatch.setattr(clock.Clock, "note", lambda *_: None)
    runner.stop_after = 7
    with pytest.raises(KeyboardInterrupt):
        search(None, "CartPole-v1", minutes=5, space=None, hyperparams="sb3", overrides={"gamma": 0.99})
    trials = json.loads(Path("out/tune.json").read_text())["trials"]
    assert [trials[0], trials[1], trials[len(runner.calls[0])]] == space.guesses


def test_it_runs_on_the_cluster_of_joblibs_dask_backend_and_counts_its_workers():
    distributed = pytest.importorskip("distributed")
    with cluster(threads_per_worker=3, processes=False) as own, distributed.Client(own) as client:
        assert runner_module.count_workers(8, own.scheduler_address) == 1
        with joblib.parallel_config("dask"), distributed.get_task_stream(client) as tasks:
            assert runner_module.count_workers(-1) == 1
            run = make_run(read_space(load_config(ENV, START | {"n_timesteps": 8}), SPACE), {}, 1, {})
            ((_, record),) = runner_module.execute([run])
    assert len(tasks.data) == len(record["evaluations"]) == 1


def test_the_clock_knows_which_settings_are_slow():
    space = read_space(load_config(ENV, START), {"gradient_steps": [1, 8]})
    own = clock.Clock(Plan({}, {}), 1, 1, 0, lambda draw: make_run(space, draw, 1, {}))
    small, often = (own.seconds([(draw, 8)]) for draw in ({}, {"gradient_steps": 1}))
    assert 0 < small < often / 2 and small < own.seconds([({}, 16)]) < 2 * small


def test_a_folder_takes_only_its_own_search(runner, tmp_path):
    search(2)
    for other in ({"env": "Corridor-v0"}, {"steps": 5}, {"space": {"tau": [0.5]}}, {"first_seed": 0}):
        with pytest.raises(ValueError, match="holds a different search"):
            search(2, **other)
    with pytest.raises(ValueError, match="`tune` did not write"):
        search(2, out=".")
    saved = json.loads((path := tmp_path / "out/tune.json").read_text())
    path.write_text(json.dumps(saved | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        search(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"space": {"gamma": {"low": 0.5, "high": 2}}}, "gamma=2.0 cannot be used"),
        ({"space": {"gamma": 0.9}}, "needs a list"),
        ({"space": {"gamma": (0.5, 0.9)}}, "needs a list"),
        ({"space": {"gamma": []}}, "1 to 100 values"),
        ({"space": {"gamma": {"min": 0, "max": 1}}}, "Choose from: high, log, low"),
        ({"space": {"gamma": {"low": 0.9, "high": 0.1}}}, "low the smaller"),
        ({"space": {"gamma": {"low": 0.9, "high": 0.9}}}, "holds one value"),
        ({"space": {"env_kwargs": {"noise": [0, 1]}}}, "changes the task"),
        ({"jobs": 0}, "jobs must be"),
        ({"gap_kwargs": {"seed": 1}}, "remove seed"),
        ({"space": {"tau": {"low": 0, "high": 1, "log": True}}}, "above 0"),
        ({"space": {"learning_rate": {"low": "lin_1e-4", "high": 1e-2}}}, "both ends"),
        ({"space": {"policy_kwargs.net_arch": [64, 64]}}, "list of layer sizes"),
        ({"space": {"env_kwargs.noise": [0, 1]}}, "changes the task"),
        ({"space": {"gamma": [0.5]}}, "only the starting values"),
        ({"space": "missing.yml"}, "not a file"),
        ({"trials": 1}, "trials must be"),
        ({"minutes": -1}, "minutes must be"),
        ({"max_seeds": 2}, "max_seeds must be"),
        ({"gap_kwargs": {"n_state": 1}}, "Did you mean 'n_states'"),
        ({"minute": 1}, "Did you mean 'minutes'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        search(**options)
    assert not any(tmp_path.iterdir())


def test_a_spaces_file_is_read_as_meant(tmp_path):
    (tmp_path / "space.yml").write_text(
        "learning_rate: {low: lin_1e-4, high: lin_1e-2, log: yes}\nbuffer_size: {low: 1e3, high: 1e4}\n"
        "tau: {low: 0, high: 1}\ndueling: [yes, no]\nn_steps: [5, 1, 3]\n"
        "policy_kwargs.net_arch: [[8], [64, 64]]"
    )
    space = read_space(load_config(ENV, {"learning_rate": "lin_1e-3"}), "space.yml")
    assert {key: repr(axis.values) for key, axis in space.axes.items()} == {
        "learning_rate": "['lin_0.0001', 'lin_0.01']",
        "buffer_size": "[1000, 10000]",
        "tau": "[0.0, 1.0]",
        "dueling": "[True, False]",
        "n_steps": "[1, 3, 5]",
        "policy_kwargs.net_arch": "[[8], [64, 64]]",
    }
    at_start = {"learning_rate": "lin_0.001", "tau": 1, "dueling": True, "n_steps": 1}  # its buffer is larger
    assert space.settings(space.guesses[0]) == at_start | {"policy_kwargs.net_arch": [64, 64]}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('\ufeffpolicy_kwargs.optimizer_kwargs.weight_decay: ["1e-3", 0.25]\r\n', "[0.001, 0.25]"),
        ("policy_kwargs:\n  optimizer_kwargs:\n    weight_decay: {low: 0, high: 1}", "[0.0, 1.0]"),
    ],
)
def test_an_inner_value_is_read_as_the_starts_is(text, values, tmp_path):
    (tmp_path / "space.yml").write_bytes(text.encode())
    space = read_space(load_config(ENV, {"policy_kwargs": ADAMW}), "space.yml")
    assert [repr(axis.values) for axis in space.axes.values()] == [values]
    assert space.settings(space.guesses[0]) == {"policy_kwargs.optimizer_kwargs.weight_decay": 0.25}


def test_trials_get_the_recipes_optimizer_unless_the_start_sets_one(monkeypatch):
    monkeypatch.setitem(numbers.VECTORS, "policy_kwargs", {"net_arch": [8]} | ADAMW)
    space = default_space(load_config(ENV, "sb3"))
    start, _, full = (space.config(draw).hyperparams["policy_kwargs"] for draw in space.guesses)
    assert start == {"net_arch": [64, 64]} and full == {"net_arch": [8]} | ADAMW
    own = load_config(ENV, {"policy_kwargs": {"optimizer_kwargs": {"eps": 0.1}}})
    assert not any("optimizer" in key for key in default_space(own).axes)


def test_the_default_space_holds_the_start_and_the_recipe():
    space = default_space(load_config("CartPole-v1", "sb3"))
    start, small, full = map(space.settings, space.guesses)
    recipe = load_config("CartPole-v1", "recipe").resolved().hyperparams
    assert full.keys() == space.axes.keys() and not space.changes(space.guesses[0])
    lacking = {key for key in full.keys() - start.keys() if "optimizer" not in key}
    assert lacking == {"learning_rate", "target_update_interval", "learning_starts"}
    assert small == full | {"batch_size": 32, "policy_kwargs.net_arch": [64, 64]}
    tried = space.config(space.guesses[2]).hyperparams
    assert all(is_same(key, tried[key], recipe[key]) for key in {key.partition(".")[0] for key in full})


def test_the_default_space_leaves_out_what_the_start_excludes():
    own = {"normalize": {"clip_obs": 5}, "exploration_schedule": lambda left: left, "learning_rate": 7e-5}
    axes = default_space(load_config(ENV, own, "ddqrdqn")).axes
    assert not axes.keys() & {"loss", "normalize_observations", "normalize_rewards", "exploration_fraction"}
    assert {"layer_norm", "n_steps", "policy_kwargs.net_arch"} <= axes.keys() and 7e-5 in axes[
        "learning_rate"
    ].values


def test_influence_is_the_share_of_the_order_beyond_chance():
    space = read_space(
        load_config(ENV, START), {key: [False, True] for key in ("double", "dueling", "noisy")}
    )
    ranked = [
        {"double": place < 8, "dueling": place >= 8, "noisy": place % 4 in (0, 3)} for place in range(16)
    ]
    double, _, noisy = influences(space, [{key: int(x) for key, x in draw.items()} for draw in ranked])
    assert double.share == pytest.approx(1 - (2 * 42 / 14) / (340 / 15)) and double.twins == ["dueling"]
    assert double.values == [("False", 8, pytest.approx(3.5 / 15)), ("True", 8, pytest.approx(11.5 / 15))]
    assert (noisy.key, noisy.share, noisy.twins) == ("noisy", 0, [])


def test_every_command_reads_the_file(tmp_path):
    settings = {"n_timesteps": 16, "learning_rate": "lin_1e-3", "train_freq": (2, "step"), "buffer_size": 99}
    settings["policy_kwargs"] = {"net_arch": [8], "activation_fn": th.nn.Tanh, "n_quantiles": 3} | ADAMW
    settings["env_wrapper"] = {gym.wrappers.TimeLimit: {"max_episode_steps": 9}}
    config = load_config("Blackjack-v1", settings, env_kwargs={"natural": True})
    assert write_settings(tmp_path / "best.yml", config, "A comment") == []
    text = yaml.safe_load((tmp_path / "best.yml").read_text())["Blackjack-v1"]["policy_kwargs"]
    assert text.startswith("dict(net_arch=[8], activation_fn=") and "=th.optim.AdamW," in text

    quiet = ["--no-eval", "--no-gif", "--no-progress"]
    assert main(["train", "Blackjack-v1", "--preset", "best.yml", *quiet]) == 0
    zoo = ["--env", "Blackjack-v1", "--algo", "ddqrdqn", "--conf-file", "best.yml", "--eval-freq", "-1"]
    assert main(["zoo", "train", *zoo]) == 0
    arm = Base("Blackjack-v1", None, {}, 16, False).arm(read_arms({"a": "best.yml"})["a"], {})
    models = [load_model(next(tmp_path.glob(path))) for path in ("runs/*/model.zip", "logs/*/*/*.zip")]
    models += [
        DoubleDuelingQRDQN.from_preset("Blackjack-v1", "best.yml"),
        arm.make_model(arm.config.make_env(0), 0),
    ]
    for model in models:
        assert type(model.policy.optimizer) is th.optim.AdamW
        assert model.policy.optimizer.defaults["weight_decay"] == 0.25
        assert model.lr_schedule(0.5) == pytest.approx(5e-4) and model.train_freq.frequency == 2
        assert (model.policy.net_arch, model.policy.activation_fn, model.n_quantiles) == ([8], th.nn.Tanh, 3)
    assert all(
        model.env.get_attr("natural") + model.env.get_attr("_max_episode_steps") == [True, 9]
        for model in models[2:]
    )


def test_the_file_holds_objects_as_text_and_names_what_it_cannot_hold(tmp_path):
    schedule = ExponentialSchedule(1.0, 0.1, 50)
    settings = {"learning_rate": LinearSchedule(1e-3, 1e-4, 0.5), "exploration_schedule": schedule}
    settings |= {"priority_beta": lambda left: 1.0, "env_kwargs": {"shape": (2, 3), "table": np.zeros(2)}}
    config = load_config(lambda **_: helpers.Counter(), settings)
    assert write_settings(tmp_path / "best.yml", config, "") == ["priority_beta", "env_kwargs.table"]

    given = {}
    model = DoubleDuelingDQN.from_preset(lambda **own: given.update(own) or helpers.Counter(), "best.yml")
    assert model.exploration_schedule == schedule and model.lr_schedule(0.5) == pytest.approx(1e-4)
    assert given == {"shape": (2, 3)} and "env_kwargs.table" in (tmp_path / "best.yml").read_text()


def test_a_real_search_beats_a_start_that_cannot_learn_and_knows_its_env():
    def bandit(arms):
        return lambda: gym.wrappers.TimeLimit(helpers.Sampled(Discrete(1), Discrete(arms)), 1)

    start = START | {"gamma": 0.0, "learning_rate": 0.0, "learning_starts": 160, "dueling": False}
    options = {"space": {"learning_rate": [0.1]}, "hyperparams": start, "steps": 240, "max_seeds": 10}
    np.random.seed(7)
    tuning = search(env=bandit(16), **options)
    assert np.random.get_state()[1][0] == 7
    assert tuning.changes == {"learning_rate": 0.1} and tuning.verdict.effect.low > 0
    assert (
        DoubleDuelingDQN.from_preset(bandit(16), "out/best.yml").learn().predict(0, deterministic=True)[0]
        == 0
    )
    with pytest.raises(ValueError, match="runs of another"):
        search(env=bandit(3), **options)


def stored_search(out):
    """The call that wrote ``fixtures/search_1``."""
    options = {"space": {"gamma": [0.9]}, "hyperparams": START, "steps": 20, "max_seeds": 5, "jobs": 1}
    return tune(ENV, out, 2, gap_kwargs={"n_streams": 2, "n_states": 4}, resume=True, **options)


@pytest.mark.parametrize("folder", sorted((Path(__file__).parents[1] / "fixtures").glob("search_*")))
def test_a_stored_search_opens_whole_and_runs_nothing_again(folder, monkeypatch):
    monkeypatch.setattr(runner_module, "plan", None)
    monkeypatch.setattr(comparison, "write_report", lambda _: None)
    tuning = stored_search(shutil.copytree(folder, "copy"))
    assert (len(tuning.trials), tuning.verdict.trial, tuning.verdict.effect.seeds) == (2, 1, 5)
    assert load_config(ENV, "copy/best.yml") == load_config(ENV, folder / "best.yml")
