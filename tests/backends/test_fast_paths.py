"""ONNX Runtime and CUDA graphs against the eager path."""

import gc
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, td
from sb3_double_dueling.backends import EagerFallbackWarning, accelerator, cpu
from sb3_double_dueling.training import learner
from tests.helpers import Counter, assert_same_weights, make, masked_env, weights
from tests.test_checkpoints import Checkpoints

needs_cuda = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
pytestmark = pytest.mark.filterwarnings("error::sb3_double_dueling.backends.EagerFallbackWarning")
RANDOM_PLAY = {"exploration_schedule": lambda _: 1.0}  # which spares capturing the actor


def assert_paths_agree(run, atol=1e-5, compile=True):
    eager = run(False)
    eager_rng = th.get_rng_state()
    captured = run(compile)
    assert captured.backend.name == ("cuda graph" if captured.device.type == "cuda" else "onnxruntime")
    assert th.equal(th.get_rng_state(), eager_rng)
    assert_same_weights(captured, eager, atol)
    for ours, theirs in zip(captured.policy.parameters(), eager.policy.parameters(), strict=True):
        th.testing.assert_close(ours.grad, theirs.grad, atol=100 * atol, rtol=0)
    assert dict(captured.logger.name_to_value) == pytest.approx(
        dict(eager.logger.name_to_value), abs=100 * atol
    )
    return captured


def assign(model, **settings):
    for name, value in settings.items():
        setattr(model, name, value)


def reload(model):
    model.save(file := io.BytesIO())
    return DoubleDuelingDQN.load(file, "CartPole-v1", device=model.device)


CHANGES = {
    "nothing": lambda model: None,
    "set_parameters": lambda model: model.set_parameters(make(seed=5).learn(40).get_parameters()),
    "load_from_vector": lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() / 2),
    "another optimizer": lambda model: setattr(
        model.policy, "optimizer", th.optim.SGD(model.q_net.parameters(), 1, 0.9)
    ),
    "cleared state": lambda model: model.policy.optimizer.state.clear(),
    "one cleared state": lambda model: next(iter(model.policy.optimizer.state.values())).clear(),
    "settings": lambda model: assign(
        model, gamma=0.5, max_grad_norm=0.01, tau=0.5, gradient_steps=3, n_steps=2
    ),
    "train mode": lambda model: model.policy.set_training_mode(True),
    "save and load": reload,
}


@on_each_device
def test_captured_equals_eager_through_changes(device):
    for change in CHANGES.values():

        def run(compile, change=change):
            model = make(
                compile=compile, device=device, learning_rate=lambda remaining: 1e-3 * (remaining + 0.1)
            ).learn(80)
            return (change(model) or model).learn(80, reset_num_timesteps=False)

        assert_paths_agree(run)

    checkpoints = Checkpoints([41])
    unbroken = make(compile=True, device=device).learn(96, checkpoints)
    resumed = DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], "CartPole-v1", device=device).resume()
    assert_same_weights(resumed, unbroken, atol=0 if device == "cpu" else 1e-6)


class Regularized(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.3))

    def forward(self, obs):
        return self.layers(obs)


REGULARIZED = {"policy_kwargs": {"features_extractor_class": Regularized, "net_arch": [8]}}


@on_each_device
def test_batch_norm_dropout_priorities_and_frozen_parameters(device):
    def run(compile):
        model = make(compile=compile, device=device, prioritized_replay=True, **REGULARIZED, **RANDOM_PLAY)
        model.q_net.features_extractor.layers[0].requires_grad_(False)
        return model.learn(80)

    initial = make(device=device, **REGULARIZED).q_net.features_extractor.layers
    model = assert_paths_agree(run)
    layers = model.q_net.features_extractor.layers
    assert th.equal(layers[0].weight, initial[0].weight)
    assert layers[2].num_batches_tracked == model._n_updates  # the selection pass and warm-up left no trace


@on_each_device
def test_quantiles_noise_and_masks(device):
    settings = dict(
        noisy=True, action_masking=True, n_steps=3, policy_kwargs={"n_quantiles": 5, "net_arch": [8]}
    )
    assert_paths_agree(
        lambda compile: make(
            masked_env(), DoubleDuelingQRDQN, compile=compile, device=device, **settings
        ).learn(80)
    )


@on_each_device
def test_convolutions(device):
    assert_paths_agree(
        lambda compile: make(
            "MiniPong-v0", policy="CnnPolicy", compile=compile, device=device, learning_rate=1e-5
        ).learn(48)
    )


@pytest.fixture
def traces(monkeypatch):
    """The captures that are made on a CPU."""
    made, build = [], cpu.Session
    monkeypatch.setattr(cpu, "Session", lambda *arguments: made.append(arguments) or build(*arguments))
    return made


def extractor(forward):
    def init(self, space):
        BaseFeaturesExtractor.__init__(self, space, 4)
        self.scale, self.options, self.offset, self.dropout = (
            1.0,
            {"scale": 1.0},
            th.zeros(4),
            nn.Dropout(0.0),
        )

    return {
        "features_extractor_class": type(
            "Custom", (BaseFeaturesExtractor,), {"__init__": init, "forward": forward, "gain": 1.0}
        )
    }


@pytest.fixture
def auto_pays(monkeypatch):
    monkeypatch.setattr(learner, "BREAK_EVEN", 0)


def at_step_40(edit):
    def callback(local, _):
        if local["self"].num_timesteps == 40:
            edit(local["self"])
        return True

    return callback


def reset_the_first_layers_moments(model):
    for part in model.policy.optimizer.state[model.q_net.q_net[0].weight].values():
        part.zero_()


def add_an_idle_weight(model):
    for net in (model.q_net, model.q_net_target):
        net.q_net[4].value.idle = nn.Parameter(th.ones(2, device=model.device))
    model.policy.optimizer = th.optim.AdamW(model.q_net.parameters(), weight_decay=5)


EDITS = {
    "one weight's moments": reset_the_first_layers_moments,
    "a weight that the loss does not use": add_an_idle_weight,
    "dropout": lambda model: model.q_net.q_net.insert(1, nn.Dropout()),
    "a layer's setting": lambda model: setattr(model.q_net.q_net[1], "negative_slope", 0.5),
    "a layer": lambda model: model.q_net.q_net.__setitem__(1, nn.Tanh()),
    "freezing": lambda model: model.q_net.q_net[0].requires_grad_(False),
    "the algorithm": lambda model: assign(model, double=False, loss="mse", batch_size=5),
    "betas": lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.5, 0.6)),
    "weight decay": lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=0.5),
    "AdamW": lambda model: setattr(
        model.policy, "optimizer", th.optim.AdamW(model.q_net.parameters(), weight_decay=5)
    ),
    "a rate for a layer": lambda model: setattr(
        model.policy,
        "optimizer",
        th.optim.Adam([{"params": layer.parameters()} for layer in model.q_net.q_net[::2]]),
    ),
}


@on_each_device
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_auto_sees_edits_to_known_layers(edit, device, traces, auto_pays):
    def run(compile):
        model = make(
            compile=compile, device=device, policy_kwargs={"activation_fn": nn.LeakyReLU}, **RANDOM_PLAY
        )
        return model.learn(64, at_step_40(edit))

    assert_paths_agree(run, compile="auto")


class Meddling(gym.Wrapper):
    """Edits the model with no callback's help."""

    model = None

    def step(self, action):
        if self.model.num_timesteps == 40:
            self.model.q_net.q_net[1] = nn.Tanh()
            self.model.policy.optimizer.param_groups[0]["params"].pop()
        return super().step(action)


def test_auto_sees_edits_that_an_env_makes(traces, auto_pays):
    def run(compile):
        env = Meddling(gym.make("CartPole-v1"))
        env.model = make(env, compile=compile, **RANDOM_PLAY)
        return env.model.learn(44)

    dropped = assert_paths_agree(run, compile="auto").q_net.q_net[4].advantage.bias
    th.testing.assert_close(dropped, make(**RANDOM_PLAY).learn(40).q_net.q_net[4].advantage.bias)


def test_a_layer_replaced_before_the_first_action_misleads_no_later_model(traces, auto_pays):
    class Replace(ConvertCallback):
        def _on_training_start(self):
            self.model.q_net.q_net[3] = nn.Threshold(np.inf, -50.0)

    def run(compile, callback=None):
        model = make(
            compile=compile, learning_starts=0, gradient_steps=0, exploration_schedule=lambda _: 0.0, seed=1
        )
        return model.learn(60, callback).replay_buffer.actions[:60].tolist()

    assert run("auto", Replace(None)) == run(False, Replace(None)) != run(False) == run("auto")


FAR_AWAY = {"gain": 1.0}


def gain():
    return FAR_AWAY["gain"]


class Amplified(nn.ReLU):
    def forward(self, inputs):
        return super().forward(inputs) * gain()


class Stretched(td.Objective):
    def target(self, q, batch):
        return super().target(q, batch) * gain()


def with_its_own_forward(model):
    model.q_net.q_net[1].forward = lambda inputs: inputs.relu() * gain()


CUSTOM = {
    "an extractor": ({"policy_kwargs": extractor(lambda self, obs: obs * gain())}, None, "Custom"),
    "an activation": ({"policy_kwargs": {"activation_fn": Amplified}}, None, "Amplified"),
    "an objective": ({"objective": Stretched()}, None, "Stretched"),
    "a replaced method": ({}, with_its_own_forward, "ReLU"),
    "a layer put in later": ({}, lambda model: model.q_net.q_net.__setitem__(1, Amplified()), "Amplified"),
}


@pytest.mark.parametrize(("settings", "edit", "name"), CUSTOM.values(), ids=CUSTOM)
def test_auto_leaves_custom_code_eager_and_says_why(settings, edit, name, traces, auto_pays):
    def run(compile):
        def turn_up(model):
            FAR_AWAY["gain"] = 1 + model.num_timesteps / 10
            return (edit(model) if edit and model.num_timesteps == 40 else None) or True

        return make(compile=compile, **settings).learn(64, lambda local, _: turn_up(local["self"]))

    model = run("auto")
    assert model.backend == ("eager", f"{name} is custom code, which is compiled only with compile=True")
    assert_same_weights(model, run(False), atol=1e-5)


class Tilted(td.Objective):
    def __init__(self):
        super().__init__()
        self.register_buffer("tilt", th.tensor(0.0))

    def loss(self, q, batch, target):
        spread = (q.online - q.target).square().mean(dim=(1, 2))
        return super().loss(q, batch, target) + self.tilt * spread, {"spread": spread}


@on_each_device
def test_a_custom_objective_and_its_buffers_are_captured_on_request(device, traces):
    def run(compile):
        model = make(
            compile=compile, device=device, objective=Tilted(), prioritized_replay=True, **RANDOM_PLAY
        )
        return model.learn(64, at_step_40(lambda model: model.objective.tilt.fill_(5)))

    assert assert_paths_agree(run).logger.name_to_value["train/spread"] > 0
    assert len(traces) == (device == "cpu")


@on_each_device
def test_statistics_are_inputs_of_a_capture(device, traces):
    options = {"normalize_observations": True, "normalize_rewards": True}
    assert_paths_agree(lambda compile: make(compile=compile, device=device, **options).learn(200), atol=1e-4)
    assert len(traces) == 2 * (device == "cpu")


def test_a_skipped_update_changes_nothing_in_compiled_code():
    model = make(compile=True, **RANDOM_PLAY).learn(40)
    before = deepcopy(model.get_parameters())
    model.replay_buffer.rewards[:] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        model.train(3, 8)
    after = model.get_parameters()
    assert_same_weights(after["policy"], before["policy"])
    th.testing.assert_close(
        after["policy.optimizer"]["state"], before["policy.optimizer"]["state"], rtol=0, atol=0
    )


def test_load_obeys_compile_without_learn(traces):
    make(compile=True, **RANDOM_PLAY).learn(40).save(file := io.BytesIO())
    for compile, name in [(False, "eager"), (True, "onnxruntime")]:
        model = DoubleDuelingDQN.load(file, compile=compile, device="cpu")
        model.replay_buffer = make().learn(40).replay_buffer
        model.train(1, 5)
        assert (model.backend.name, len(traces)) == (name, 1 + compile)


def test_eager_training_needs_no_private_part_of_torch():
    script = "import sys, tests.helpers as h; h.make(compile=False).learn(40)"
    script += "; assert not {f'sb3_double_dueling.backends.{x}' for x in ('cpu', 'cuda')} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


@on_each_device
def test_discrete_observations_are_captured(device, traces):
    assert_paths_agree(lambda compile: make("FrozenLake-v1", compile=compile, device=device).learn(64))


def test_a_skipped_update_leaves_batch_norm_alone():
    model = make(**REGULARIZED).learn(40)
    model.replay_buffer.observations = model.replay_buffer.observations * np.nan
    before = model.q_values(np.ones(4))
    with pytest.raises(ValueError, match="not finite"):
        model.train(1, 8)
    assert np.array_equal(model.q_values(np.ones(4)), before)


UNCAPTURABLE = {
    "size depends": lambda self, obs: obs / (1 + len(obs[obs > 0])),
    "numpy": lambda self, obs: th.tensor(np.sin(obs.numpy())),
    "Running eagerly": lambda self, obs: obs if obs.sum() > 0 else -obs,
}


@pytest.mark.parametrize("reason", UNCAPTURABLE)
def test_a_net_that_cannot_be_captured_trains_eagerly_and_says_so_once(reason, traces):
    custom = extractor(UNCAPTURABLE[reason])
    with pytest.warns(EagerFallbackWarning, match=reason) as caught:
        model = make(compile=True, policy_kwargs=custom).learn(64)
    assert len(caught) == 1 and model.backend.name == "eager"
    assert_same_weights(model, make(compile=False, policy_kwargs=custom).learn(64))


@needs_cuda
@pytest.mark.parametrize("reason", ["size depends", "Running eagerly"])
def test_a_net_that_cannot_be_recorded_trains_eagerly_and_spoils_no_later_recording(reason):
    settings = {"device": "cuda", "policy_kwargs": extractor(UNCAPTURABLE[reason])}
    with pytest.warns(EagerFallbackWarning) as caught:
        model = make(compile=True, **settings).learn(64)
    assert len(caught) == 1
    assert_same_weights(model, make(compile=False, **settings).learn(64))
    assert_paths_agree(lambda compile: make(compile=compile, device="cuda").learn(64))


def test_hooks_added_later_fire(traces):
    model, calls = make(compile=True).learn(40), []
    model.q_net.q_net[0].weight.register_hook(lambda _: calls.append("gradient"))
    model.q_net_target.register_forward_hook(lambda *_: calls.append("forward"))
    model.policy.optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    with pytest.warns(EagerFallbackWarning, match="hooks"):
        model.train(2, 8)
    assert calls == ["forward", "gradient", "step"] * 2


def test_a_net_that_keeps_changing_stops_being_compiled(traces):
    def anneal(local, _):
        local["self"].q_net.features_extractor.scale *= 0.99
        return True

    with pytest.warns(EagerFallbackWarning, match="keeps changing"):
        make(compile=True, policy_kwargs=extractor(lambda self, obs: obs * self.scale)).learn(240, anneal)
    assert len(traces) == accelerator.FREE_CAPTURES


def test_runs_in_several_threads_are_captured():
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(lambda _: make(compile=True).learn(200), range(3)))
    assert [model.backend.name for model in models] == ["onnxruntime"] * 3


@needs_cuda
def test_a_run_beside_another_threads_is_eager_on_a_gpu(device="cuda"):
    def train_in_a_thread(*_):
        with ThreadPoolExecutor() as pool:
            pool.submit(make(compile=True, device=device).learn, 40).result()
        return False

    with pytest.warns(EagerFallbackWarning, match="another thread"):
        make().learn(1, train_in_a_thread)
    assert_paths_agree(lambda compile: make(compile=compile, device=device).learn(40))


def test_it_needs_no_compiler_keeps_no_file_and_reports_to_nobody(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "PATH", "CXX"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = "import os, tests.helpers as h; print(h.make().learn(900).backend.name)"
    script += "; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["onnxruntime", "1"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "matplotlib" not in path.parts]


@pytest.mark.parametrize(
    ("steps", "settings", "expected"),
    [
        (400, {}, "eager"),
        (600, {}, "onnxruntime"),
        (250, {"train_freq": 1}, "onnxruntime"),
        (100_000, {"compile": False}, "eager"),
    ],
)
def test_auto_decides_by_the_planned_counts(steps, settings, expected):
    assert make(Counter(), **settings).learn(steps, lambda *_: False).backend.name == expected


def test_auto_counts_earlier_runs_but_not_those_before_loading(traces, monkeypatch):
    monkeypatch.setattr(learner, "BREAK_EVEN", 20)
    model = make(train_freq=1)
    assert [model.learn(32).backend.name for _ in range(2)] == ["eager", "onnxruntime"]
    assert reload(model).learn(32).backend.name == "eager"


def test_a_torch_that_cannot_tell_of_bfloat16_trains_in_float32(monkeypatch):
    monkeypatch.setattr(th.ops, "mkldnn", object())
    with pytest.warns(UserWarning, match="no bfloat16"):
        assert_same_weights(make(mixed_precision=True).learn(40), make().learn(40))


def test_mixed_precision_stays_close_and_is_off_by_default(monkeypatch):
    monkeypatch.setattr(DoubleDuelingDQN, "_has_bfloat16", lambda self: True)
    full, mixed = (make(mixed_precision=on, **RANDOM_PLAY).learn(60) for on in (False, True))
    obs = np.ones(4)
    assert mixed.q_values(obs) == pytest.approx(full.q_values(obs), abs=0.01)
    assert mixed.q_values(obs).tolist() != full.q_values(obs).tolist()
    assert {value.dtype for value in weights(mixed).values()} == {th.float32}
    monkeypatch.setattr(DoubleDuelingDQN, "_has_bfloat16", lambda self: False)
    with pytest.warns(UserWarning, match="no bfloat16"):
        assert_same_weights(make(mixed_precision=True, **RANDOM_PLAY).learn(60), full)


@needs_cuda
@pytest.mark.parametrize("net_arch", [[64, 64], [1024, 1024]])
def test_a_host_far_ahead_of_the_gpu_changes_nothing(net_arch):
    def run(compile):
        settings = {"batch_size": 256, "gradient_steps": 10, "policy_kwargs": {"net_arch": net_arch}}
        model = make(compile=compile, device="cuda", **settings).learn(40)
        for _ in range(10):
            th.cuda._sleep(10**7)  # clock cycles, in which the host could queue every update
            model.train(10, 256)
        return model.learn(20, reset_num_timesteps=False)

    assert_paths_agree(run, atol=0)


@needs_cuda
def test_mixed_precision_is_recorded():
    settings = {"policy": "CnnPolicy", "device": "cuda", "mixed_precision": True}
    assert_paths_agree(lambda compile: make("MiniPong-v0", compile=compile, **settings).learn(48))


@needs_cuda
def test_a_buffer_that_samples_onto_the_gpu():
    assert_paths_agree(
        lambda compile: make(compile=compile, device="cuda", replay_buffer_class=ReplayBuffer).learn(80)
    )


@needs_cuda
def test_a_graph_borrows_no_memory_that_others_may_free():
    def run(compile):
        settings = {"batch_size": 64, "policy_kwargs": {"net_arch": [256, 256]}}
        model = make(compile=compile, device="cuda", **settings).learn(40)
        th._C._cuda_clearCublasWorkspaces()  # as dropping a graph does, in some versions of torch
        th.cuda.empty_cache()
        bystanders = [th.ones(1 << 18, device="cuda") for _ in range(500)]
        model.learn(40, reset_num_timesteps=False)
        assert all(tensor.eq(1).all() for tensor in bystanders)
        return model

    assert_paths_agree(run)


@needs_cuda
def test_dropped_models_give_their_gpu_memory_back():
    def used_after_a_model():
        make(compile=True, device="cuda").learn(40)
        gc.collect()
        return th.cuda.memory_allocated()

    assert used_after_a_model() == used_after_a_model() == used_after_a_model()


@needs_cuda
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_files_move_between_devices(first, second):
    checkpoints = Checkpoints([41])
    unbroken = make(compile=True, device=first).learn(96, checkpoints)
    resumed = DoubleDuelingDQN.load_checkpoint(checkpoints.files[0], "CartPole-v1", device=second).resume()
    assert_same_weights(resumed, unbroken, atol=1e-4)
