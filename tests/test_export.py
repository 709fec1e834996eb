import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3.common.envs import SimpleMultiObsEnv

from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN

TASKS = {
    "mlp": ("MlpPolicy", lambda: gym.make("DrugDosing-v0")),
    "cnn": ("CnnPolicy", lambda: gym.make("MiniPong-v0")),
    "small-cnn": ("CnnPolicy", lambda: gym.make("MiniPong-v0", board_size=10, cell_size=1)),
    "dict": ("MultiInputPolicy", lambda: SimpleMultiObsEnv(channel_last=False)),
}


class WithValues(torch.nn.Module):
    """Actions alone would agree by accident if a barely trained net always chose the same one."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, obs):
        if hasattr(self.policy, "q_net"):
            return self.policy(obs), self.policy.q_net(obs)
        return self.policy(obs), self.policy.quantile_net(obs).mean(dim=1)


def sample(space, size):
    space.seed(size)
    batch = gym.vector.utils.create_empty_array(space, size)
    return gym.vector.utils.concatenate(space, [space.sample() for _ in range(size)], batch)


def over_keys(function, batch):
    return (
        {key: function(part) for key, part in batch.items()} if isinstance(batch, dict) else function(batch)
    )


def test_a_loaded_noisy_network_exports_without_its_noise(tmp_path):
    DoubleDuelingDQN("MlpPolicy", "CartPole-v1", noisy=True).save(tmp_path / "model")
    model, batch = DoubleDuelingDQN.load(tmp_path / "model", device="cpu"), torch.ones(2, 4)
    values = torch.export.export(model.q_net, (batch,)).module()(batch).detach()
    np.testing.assert_allclose(values, model.q_values(batch.numpy()), atol=1e-6)


@pytest.mark.parametrize(
    ("model_class", "task", "options"),
    [
        (DoubleDuelingDQN, "mlp", {"dueling": False, "noisy": True}),
        (DoubleDuelingDQN, "cnn", {"policy_kwargs": {"stream_arch": [32], "trunk_grad_scale": 0.7}}),
        (DoubleDuelingDQN, "dict", {"noisy": True}),
        (DoubleDuelingQRDQN, "mlp", {}),
        (DoubleDuelingQRDQN, "small-cnn", {"noisy": True}),
        (DoubleDuelingQRDQN, "dict", {"dueling": False}),
    ],
)
def test_exported_policies_give_the_models_actions_and_values(model_class, task, options, tmp_path):
    policy, make = TASKS[task]
    small = {"buffer_size": 64, "learning_starts": 16, "batch_size": 4, "seed": 0}
    model = model_class(policy, make(), device="cpu", **small, **options).learn(32)
    example = over_keys(torch.as_tensor, sample(model.observation_space, 2))
    batch_axis = torch.export.Dim("batch")
    program = torch.export.export(
        WithValues(model.policy).eval(),
        (example,),
        dynamic_shapes=(over_keys(lambda _: {0: batch_axis}, example),),
    )
    torch.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    for size in (1, 33):
        batch = sample(model.observation_space, size)
        feed = {f"obs_{key}": part for key, part in batch.items()} if task == "dict" else {"obs": batch}
        with torch.no_grad():
            exported = program.module()(over_keys(torch.as_tensor, batch))
        for actions, values in (exported, session.run(None, feed)):
            np.testing.assert_array_equal(actions, model.predict(batch, deterministic=True)[0])
            np.testing.assert_allclose(values, model.q_values(batch), atol=1e-5)
