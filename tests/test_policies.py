import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn import MlpPolicy as StockPolicy
from torch import nn

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN, SmallCNN
from tests.helpers import Sampled, assert_same_weights, image, make

VECTOR = spaces.Box(-1, 1, (4,))
GRID = spaces.Box(0, 1, (10, 10, 4), bool)
CASES = {
    "vector": ("MlpPolicy", VECTOR),
    "discrete": ("MlpPolicy", spaces.Discrete(5)),
    "image": ("CnnPolicy", image(2, 36, 36)),
    "small image": ("CnnPolicy", image(20, 24, 3)),
    "tiny image": ("CnnPolicy", image(1, 2, 2)),
    "grid": ("CnnPolicy", GRID),
    "dict": (
        "MultiInputPolicy",
        spaces.Dict(big=image(1, 36, 36), small=image(1, 8, 8), n=spaces.Discrete(3)),
    ),
}


def count(model):
    return sum(parameter.numel() for parameter in model.policy.parameters())


@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DoubleDuelingQRDQN])
@pytest.mark.parametrize(("policy", "space"), CASES.values(), ids=CASES)
def test_trains_and_its_policy_saves(cls, policy, space, tmp_path):
    model = make(Sampled(space), cls, policy).learn(32)
    model.policy.save(tmp_path / "policy.pt")
    loaded = type(model.policy).load(tmp_path / "policy.pt", device="cpu")
    assert_same_weights(loaded.state_dict(), model)
    obs = space.sample()
    assert loaded.predict(obs)[0] == model.q_values(obs).argmax()


@pytest.mark.parametrize("cls", [DoubleDuelingDQN, DoubleDuelingQRDQN])
@pytest.mark.parametrize("n_actions", [2, 18, 100])
@pytest.mark.parametrize("case", ["vector", "image", "grid"])
def test_dueling_can_keep_the_parameter_count(cls, n_actions, case):
    (policy, space), matched = CASES[case], {"policy_kwargs": {"match_parameters": True}}
    plain, dueling = (
        count(make(Sampled(space, spaces.Discrete(n_actions)), cls, policy, dueling=on, **matched))
        for on in (False, True)
    )
    assert 0.9 <= dueling / plain <= 1.1


def test_each_stream_has_its_own_hidden_units():
    model, obs = make(Sampled(VECTOR)), VECTOR.sample()
    value, advantage = model.value_and_advantage(obs)
    model.q_net.q_net[2].bias.data[:32] += 1
    new_value, new_advantage = model.value_and_advantage(obs)
    assert new_value != value
    assert new_advantage == pytest.approx(advantage, abs=1e-6)


@pytest.mark.parametrize("noisy", [False, True])
def test_the_papers_form(noisy, tmp_path):
    options = {"stream_arch": [512], "trunk_grad_scale": 2**-0.5}
    model = make(
        Sampled(image(4, 84, 84)), policy="CnnPolicy", policy_kwargs=options, buffer_size=10, noisy=noisy
    )
    shapes = [
        tuple(value.shape)
        for name, value in model.q_net.named_parameters()
        if value.ndim == 2 and "sigma" not in name
    ]
    assert shapes == [(512, 3136), (1, 512), (512, 3136), (3, 512)]
    model.q_net.save(tmp_path / "net.pt")
    assert_same_weights(
        type(model.q_net).load(tmp_path / "net.pt", device="cpu").state_dict(), model.q_net.state_dict()
    )


class Doubling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)

    def forward(self, obs):
        return th.cat([obs, -obs], dim=1)


@pytest.mark.parametrize("net_arch", [[], [16]])
def test_both_streams_see_all_of_a_custom_extractors_features(net_arch):
    model = make(
        Sampled(VECTOR), policy_kwargs={"features_extractor_class": Doubling, "net_arch": net_arch}
    ).learn(40)
    value, advantage = model.value_and_advantage(np.vstack([np.zeros(4), np.eye(4)]))
    assert (value[1:] != value[0]).all()
    assert (advantage[1:] != advantage[0]).any(axis=1).all()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["lazy", "sparse", "script"])
def test_unusual_layers_train(kind):
    class Unusual(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = nn.LazyLinear(4) if kind == "lazy" else nn.Linear(4, 4)
            self.layer = th.jit.script(self.layer) if kind == "script" else self.layer
            self.register_buffer("links", th.eye(4).to_sparse() if kind == "sparse" else th.eye(4))

        def forward(self, obs):
            return self.layer((self.links @ obs.T).T)

    model = make(policy_kwargs={"features_extractor_class": Unusual})
    before = model.q_net.features_extractor.layer.weight.clone()
    assert not th.equal(model.learn(28).q_net.features_extractor.layer.weight, before)


def test_a_policy_that_contradicts_dueling_is_refused():
    with pytest.raises(ValueError, match=r"dueling=True, but .* is not dueling"):
        make(policy=StockPolicy)
    with pytest.raises(ValueError, match=r"dueling=False, but .* is dueling"):
        make(dueling=False, policy_kwargs={"dueling": True})
    with pytest.raises(ValueError, match="stream_arch"):
        make(policy_kwargs={"trunk_grad_scale": 0.5})
    assert_same_weights(make(policy=StockPolicy, dueling=False), make(dueling=False))


@pytest.mark.parametrize("shape", [(1, 20, 20), (2, 13, 14), (3, 35, 35), (10, 10, 10), (10, 10, 7)])
def test_small_cnn_sees_every_pixel(shape):
    cnn = SmallCNN(spaces.Box(0, 1, shape, bool))
    for parameter in cnn.parameters():
        nn.init.constant_(parameter, 0.1)
    pixels = th.ones(1, *shape, requires_grad=True)
    cnn(pixels).sum().backward()
    assert (pixels.grad > 0).all()
    assert cnn.channels_last == (shape[0] == 10)


def test_small_cnn_serves_other_algorithms():
    options = {"features_extractor_class": SmallCNN}
    model = PPO("CnnPolicy", Sampled(GRID), n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=options).learn(
        8
    )
    assert model.policy.features_extractor.cnn[0].in_channels == 4


@pytest.mark.parametrize(
    ("width", "split"), [(1, (1, 1)), (64, (32, 96)), (200, (64, 192)), (256, (128, 128)), (512, (256, 256))]
)
def test_a_narrow_last_layer_is_doubled_and_a_wide_one_is_shared_out(width, split):
    head = make(Sampled(VECTOR), policy_kwargs={"net_arch": [width, width]}).learn(24).q_net.q_net[-1]
    assert (head.value.in_features, head.advantage.in_features) == split


@pytest.mark.parametrize(
    ("policy", "space", "options", "widths"),
    [
        ("MlpPolicy", spaces.Box(0, 1, (3,)), {}, [64, 128]),
        ("MlpPolicy", spaces.Box(0, 1, (3,)), {"net_arch": [8], "stream_arch": [5]}, [8, 5, 5]),
        ("CnnPolicy", image(1, 10, 10), {}, [128]),
    ],
)
def test_layer_norm_precedes_each_dense_activation(policy, space, options, widths, tmp_path):
    model = make(Sampled(space), policy=policy, layer_norm=True, noisy=True, policy_kwargs=options).learn(40)
    layers = [layer for layer in model.q_net.modules() if not [*layer.children()]]
    found = [index for index, layer in enumerate(layers) if isinstance(layer, th.nn.LayerNorm)]
    assert [layers[index].normalized_shape[0] for index in found] == widths
    assert all(isinstance(layers[index + 1], th.nn.ReLU) for index in found)
    model.save(tmp_path / "model")
    obs = space.sample()
    assert (type(model).load(tmp_path / "model").q_values(obs) == model.q_values(obs)).all()
