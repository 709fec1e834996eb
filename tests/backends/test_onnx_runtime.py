"""Traced functions against torch, on inputs that the trace did not see."""

import random

import pytest
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN
from sb3_double_dueling.backends import EagerFallbackWarning, operators, tracing
from sb3_double_dueling.backends.accelerator import Unsupported
from sb3_double_dueling.backends.cpu import Session
from tests.backends.test_fast_paths import assert_paths_agree, extractor
from tests.helpers import Counter, Sampled, assert_same_weights, documented, image, make, masked_env

pytestmark = pytest.mark.filterwarnings("error::sb3_double_dueling.backends.EagerFallbackWarning")


def assert_traces(function, *shapes, gradient=True):
    def with_gradients(*inputs):
        inputs = [part.detach().requires_grad_(gradient) for part in inputs]
        result = function(*inputs)
        if not result.requires_grad:
            return [result]
        weights = th.arange(1.0, result.numel() + 1).view(result.shape).sin()
        return [result.detach(), *th.autograd.grad((result * weights).sum(), inputs)]

    th.manual_seed(0)
    seen = [th.randn(shape) for shape in shapes]
    session = Session(lambda: with_gradients(*seen), seen, [])
    for seed in (1, 2):
        fresh = [th.randn(shape) * 2 for shape in shapes]
        th.manual_seed(seed)
        expected = with_gradients(*fresh)
        th.manual_seed(seed)
        th.testing.assert_close([*map(th.tensor, session(fresh))], expected, atol=1e-4, rtol=1e-4)


def written(x):
    result = x.clone()
    row = result[1]
    result[:, 2:4] *= 3
    result[0].zero_()
    result.T[0] = 7
    return result + row.relu_()


FUNCTIONS = {
    **{
        name: getattr(F, name)
        for name in (
            "relu",
            "leaky_relu",
            "elu",
            "selu",
            "celu",
            "gelu",
            "silu",
            "mish",
            "softplus",
            "softsign",
        )
    },
    **{
        name: getattr(F, name) for name in ("tanh", "sigmoid", "relu6", "hardswish", "hardsigmoid", "dropout")
    },
    "gelu, approximated": lambda x: F.gelu(x, approximate="tanh"),
    "layer norm": lambda x: F.layer_norm(x, [6], x[0], x[1]) + F.layer_norm(x, [4, 6]),
    "rms norm": lambda x: F.rms_norm(x, [6]),
    "group norm": lambda x: F.group_norm(x, 2),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(1, True),
    "masked": lambda x: x.masked_fill(x < x.mean(1, True), -th.inf).softmax(1),
    "extremes": lambda x: x.max(1).values + x.amin(1) + x.max() + x.argmax() + x.argmin(1),
    "moments": lambda x: x.var(0) + x.std() + x.norm(dim=0) + x.norm() + x.norm(1),
    "other norms": lambda x: F.normalize(x, th.inf) + x.norm(-th.inf) + x.norm(3, 0),
    "a norm that keeps its axes": lambda x: th.cat([th.linalg.vector_norm(x, keepdim=True), x[:1]], 1),
    "powers of bytes": lambda x: (x.abs() * 20).byte() ** 2.0,
    "one index": lambda x: x.detach().index_select(0, x.argmax(0)[0]),
    "clamps": lambda x: x.clamp(-1, 0.5) + x.clamp(min=x[0]) + x.clamp_max(0) + th.maximum(x, -x / 2),
    "arithmetic": lambda x: (
        (2 - x).pow(3) + x.abs() ** 0.7 + 2**x + th.sub(x, x.cos(), alpha=2) / (1 + x * x)
    ),
    "whole numbers": lambda x: (x > 0).sum(1) / 4 + (x > 0).long().sum() * 0.5 + x.long().sum(1),
    "logic": lambda x: ((x > 0) & ~(x >= 1) | (x != x[0])).float() + (x > 3).any() + (x > -1).all(0),
    "indexing": lambda x: x[th.arange(4), x.argmax(1)] + x[x.argmin(0)].sum() + x[1:, ::2].sum(),
    "embedding": lambda x: F.embedding(x.argmax(0), x) + F.one_hot(x.argmin(0), num_classes=6),
    "joining": lambda x: th.cat([x, x.T.reshape(4, 6)], 1)[:, 3:9] + th.stack(x.unbind(1), 1),
    "products": lambda x: x @ x.T @ x + th.outer(x[:, 0], x[0]) + (x.view(2, 2, 6) @ x.view(2, 6, 2)).sum(),
    "losses": lambda x: (
        F.huber_loss(x, -x) + F.mse_loss(x, x[:1].expand(4, 6)) + F.cross_entropy(x, x.argmin(1))
    ),
    "writes through views": written,
    "random": lambda x: x * th.rand_like(x) + th.randn(6) + th.empty(4, 1).uniform_(),
    "an input itself": lambda x: x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_equal_torchs(name):
    assert_traces(FUNCTIONS[name], (4, 6), gradient=name not in ("writes through views", "group norm"))


UNTRACEABLE = {
    "alpha": lambda x: th.addmm(x[:, :4], x, x.T, alpha=2),
    "calls tensor": lambda x: th.tensor([[x[0, 0], x[1, 1]]]),
    "calls new_tensor": lambda x: x.new_tensor([x[0, 0]]),
    "calls __float__": lambda x: th.FloatTensor([x[0, 0]]),
    "calls as_strided": lambda x: (x.T * 2).as_strided((2, 2), (1, 6)),
    "calls resize_": lambda x: (x * 2).resize_(5, 6)[:4],
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_a_graph_would_get_wrong_is_refused(reason):
    with pytest.raises(Unsupported, match=reason):
        assert_traces(UNTRACEABLE[reason], (4, 6), gradient=False)


def test_a_graph_that_fails_only_when_it_runs_falls_back(monkeypatch):
    def one_short(call, x):
        return call.node("Concat", call.read(x[:, 1:]), axis=0)

    monkeypatch.setitem(operators.NODES, "sin", one_short)
    x = th.ones(2, 3)
    with pytest.raises(RuntimeError, match="Concat"):
        Session(lambda: [x.sin()], [x], [])


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_views(seed):
    def view(x):
        rng = random.Random(seed)
        for _ in range(4):
            axis, size = rng.choice([*enumerate(x.shape)])
            order, start, step = rng.sample(range(x.dim()), x.dim()), rng.randrange(size), rng.randint(1, 2)
            x = rng.choice(
                [
                    x.permute(order),
                    x[(slice(None),) * axis + (slice(start, None, step),)],
                    x.narrow(axis, 0, start + 1),
                    x.unsqueeze(0).expand(2, *x.shape),
                    x.unfold(axis, start + 1, step),
                    x.reshape(-1, size),
                ]
            )
        return x + 1

    assert_traces(view, (3, 4, 6), gradient=False)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 0), (4, 2, 0), ((2, 3), (3, 2), (1, 2)), (8, 1, 0)]
)
def test_convolutions(count, kernel, stride, padding):
    layer = nn.Conv2d(2, 3, kernel, stride, padding)

    def convolve(images, weight, bias):
        return layer._conv_forward(images, weight, bias)

    assert_traces(convolve, (count, 2, 8, 8), layer.weight.shape, (3,))
    assert_traces(th.no_grad()(convolve), (count, 2, 8, 8), layer.weight.shape, (3,))


def test_tracing_changes_nothing_and_a_call_changes_the_state():
    count, argument, rng = th.zeros(3), th.ones(2), th.get_rng_state()
    session = Session(lambda: [count[1:].add_(argument + 0 * th.rand(2)) * 2], [argument], [count])
    assert count.tolist() == [0, 0, 0] and th.equal(th.get_rng_state(), rng)
    assert [session([th.tensor([1.0, 2.0])])[0].tolist() for _ in range(2)] == [[2, 4], [4, 8]]
    assert count.tolist() == [0, 2, 4]


MIXED = spaces.Dict(
    a=spaces.Box(-5, 5, (2, 2), float),
    b=spaces.Discrete(3, start=2),
    c=spaces.MultiDiscrete([2, 3], start=[1, 0]),
    d=spaces.MultiBinary(2),
    e=spaces.Box(0, 9, (), int),
    f=image(1, 6, 6),
)
OPTIONS = {
    "plain": dict(double=False, dueling=False),
    "squared loss": dict(loss="mse"),
    "streams": dict(policy_kwargs={"stream_arch": [6], "trunk_grad_scale": 0.5}),
    "noise": dict(noisy=True),
    "layer norm": dict(layer_norm=True),
    "scaling": dict(normalize_observations=True, normalize_rewards=True),
    "priorities": dict(prioritized_replay=True),
    "returns": dict(n_steps=3, cut_returns=True, exploration_repeat=5),
    "masks": dict(action_masking=True),
    "no clip": dict(max_grad_norm=None),
    "RMSprop": dict(policy_kwargs={"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-3}}),
}
OPTIONS["all"] = {key: value for name in [*OPTIONS][2:-1] for key, value in OPTIONS[name].items()}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DoubleDuelingQRDQN])
def test_every_option_trains_as_it_does_eagerly(cls, name):
    def run(compile):
        options = OPTIONS[name] | {"compile": compile, "learning_rate": 1e-4}
        env, policy = (
            (masked_env(), "MlpPolicy")
            if "action_masking" in options
            else (Sampled(MIXED), "MultiInputPolicy")
        )
        if cls is DoubleDuelingQRDQN:
            options |= {
                "loss": "huber",
                "policy_kwargs": options.get("policy_kwargs", {}) | {"n_quantiles": 7},
            }
        return make(env, cls, policy, **options).learn(72)

    assert_paths_agree(run, atol=2e-5)


@pytest.mark.parametrize("name", ["Munchausen", "CQL"])
def test_the_manuals_objectives_are_captured(name):
    objective = documented("extending.md", name)
    options = dict(action_masking=True, learning_rate=1e-4)
    assert_paths_agree(
        lambda compile: make(masked_env(), objective=objective(), compile=compile, **options).learn(60)
    )


@pytest.mark.parametrize("dtype", ["float16", "uint16", "uint32", "uint64"])
def test_rarer_types_of_observation_are_captured(dtype):
    space = spaces.Box(0, 3, (3,), dtype)
    assert_paths_agree(lambda compile: make(Sampled(space), compile=compile).learn(32))


def test_an_infinity_that_torch_drops_is_no_error():
    class Root(nn.Module):
        def forward(self, x):
            return x.relu().sqrt()

    options = dict(policy_kwargs={"activation_fn": Root}, learning_rate=1e-4)
    assert_paths_agree(lambda compile: make(compile=compile, **options).learn(32))


def test_memory_that_moves_to_be_shared_is_followed():
    def run(compile):
        model = make(compile=compile)
        for _ in range(3):  # the weights move only the first time
            model.learn(32, reset_num_timesteps=False).policy.share_memory()
            for state in model.policy.optimizer.state.values():
                state["step"].share_memory_()
        return model

    assert_paths_agree(run)


@pytest.mark.parametrize("compile", [False, True])
def test_a_layer_that_writes_to_its_input_spoils_no_observation(compile):
    options = extractor(lambda self, obs: obs.mul_(0.5).repeat(1, 2))
    model = make(Counter(99), compile=compile, policy_kwargs=options, exploration_schedule=lambda _: 0.0)
    assert model.learn(30).replay_buffer.observations[:30, 0, 1].tolist() == [*range(30)]
    obs = th.ones(2).numpy()
    model.predict(obs, deterministic=True)
    model.agent().act(obs)
    assert obs.tolist() == [1, 1]


def annealed(self, obs):
    self.scale *= 0.99
    return obs * self.scale


@pytest.mark.parametrize("forward", [annealed, lambda self, obs: obs * random.random()])
def test_a_layer_with_state_outside_torch_is_not_frozen(forward):
    with pytest.warns(EagerFallbackWarning, match="own attributes, or draws"):
        assert make(compile=True, policy_kwargs=extractor(forward)).learn(32).backend.name == "eager"


def test_an_unknown_operator_is_named():
    options = {"policy_kwargs": extractor(lambda self, obs: obs.sort().values)}
    with pytest.warns(EagerFallbackWarning):
        model = make(compile=True, **options).learn(60)
    assert model.backend == ("eager", "ONNX Runtime has no counterpart of aten.sort.default")
    assert_same_weights(model, make(compile=False, **options).learn(60))


def test_large_convolutions_are_left_to_torch_without_a_warning(monkeypatch):
    monkeypatch.setattr(tracing, "LARGEST_PATCHES", 100)
    model = make(Sampled(image(1, 8, 8)), policy="CnnPolicy", compile=True).learn(40)
    assert model.backend == ("eager", "torch is as fast on convolutions of this size")


def test_two_threads_repeat_and_stay_two():
    options = dict(compile=True, batch_size=128, policy_kwargs={"net_arch": [256, 256]})
    th.set_num_threads(2)
    try:
        assert_same_weights(make(**options).learn(60), make(**options).learn(60))
        assert th.get_num_threads() == 2
    finally:
        th.set_num_threads(1)
