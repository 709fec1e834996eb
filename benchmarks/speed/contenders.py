"""The agents that are timed. Each is built for a workload, and gives a function that takes more steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import NatureCNN
from torch.nn import functional as F

from benchmarks.speed.workloads import Workload
from sb3_double_dueling import DoubleDuelingDQN, DoubleDuelingQRDQN

Advance = Callable[[int], Any]
#: The module that each other library needs.
PEERS = {"SBX": "sbx", "Tianshou": "tianshou"}
EPSILON = 0.05
COMMON = {
    "exploration_initial_eps": EPSILON,
    "exploration_final_eps": EPSILON,
    "buffer_size": 10_000,
    "learning_starts": 100,
    "target_update_interval": 10_000,
    "seed": 0,
}


class SimpleSubclass(DQN):
    """Double and dueling as anyone would add them: our network, in SB3's own loop and update."""

    policy_aliases = DoubleDuelingDQN.policy_aliases

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        for _ in range(gradient_steps):
            data = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            with th.no_grad():
                best = self.q_net(data.next_observations).argmax(dim=1, keepdim=True)
                future = self.q_net_target(data.next_observations).gather(1, best)
                discounts = self.gamma if data.discounts is None else data.discounts
                targets = data.rewards + (1 - data.dones) * discounts * future
            loss = F.smooth_l1_loss(self.q_net(data.observations).gather(1, data.actions.long()), targets)
            self.policy.optimizer.zero_grad()
            loss.backward()
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            self.logger.record_mean("train/loss", loss.item())


def build(cls: Any, workload: Workload, device: str, **options: Any) -> Any:
    return cls(workload.policy, workload.make_env(), device=device, **COMMON | workload.settings | options)


def _advance(model: Any) -> Advance:
    return partial(model.learn, reset_num_timesteps=False)


def build_ours(workload: Workload, device: str, **options: Any) -> Any:
    cls = DoubleDuelingQRDQN if workload.quantiles else DoubleDuelingDQN
    return build(cls, workload, device, **workload.options | options)


def ours(workload: Workload, device: str, **options: Any) -> Advance:
    return _advance(build_ours(workload, device, **options))


def sb3(workload: Workload, device: str) -> Advance:
    return _advance(build(QRDQN if workload.quantiles else DQN, workload, device))


def simple(workload: Workload, device: str) -> Advance | None:
    """With noisy layers, only its updates are noisy: SB3 acts in evaluation mode."""
    noise = {"policy_kwargs": {"noisy": True}} if workload.options.get("noisy") else {}
    return None if workload.quantiles else _advance(build(SimpleSubclass, workload, device, **noise))


def sbx(workload: Workload, device: str) -> Advance:
    """Plain DQN in JAX, with its own CNN."""
    import sbx

    model = build(sbx.DQN, workload, device, policy_kwargs={"net_arch": _net_arch(workload) or [512]})
    return _advance(model)


def _net_arch(workload: Workload) -> list[int]:
    default = [] if workload.policy == "CnnPolicy" else [64, 64]
    return workload.settings.get("policy_kwargs", {}).get("net_arch", default)


def tianshou(workload: Workload, device: str) -> Advance:
    """Its Double DQN with its dueling net, of the same size as ours."""
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    def make() -> gym.Env:
        env = workload.make_one()
        if env.observation_space.shape == (84, 84, 1):
            env = gym.wrappers.FrameStackObservation(gym.wrappers.ReshapeObservation(env, (84, 84)), 4)
        return env

    env = make()
    space, layers = env.observation_space, _net_arch(workload)

    class ImageNet(th.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            cnn = NatureCNN(space)
            self.cnn, self.head = cnn.cnn, dueling_net((cnn.linear[0].in_features,), [512])

        def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
            return self.head(self.cnn(th.as_tensor(obs, device=device) / 255))

    def dueling_net(shape: tuple[int, ...], layers: list[int]) -> Any:
        streams = ({"hidden_sizes": [layers[-1] // 2]},) * 2
        return Net(
            state_shape=shape,
            action_shape=int(env.action_space.n),
            hidden_sizes=layers[:-1],
            dueling_param=streams,
        )

    net = (dueling_net(space.shape, layers) if layers else ImageNet()).to(device)
    policy = DiscreteQLearningPolicy(model=net, action_space=env.action_space, eps_training=EPSILON)
    agent = DQN(
        policy=policy, optim=AdamOptimizerFactory(lr=1e-4), target_update_freq=2500, huber_loss_delta=1.0
    )
    buffer = VectorReplayBuffer(COMMON["buffer_size"], 1)
    collector = Collector(agent, DummyVectorEnv([make]), buffer, exploration_noise=True)
    collector.reset()
    settings = {"train_freq": 4, "gradient_steps": 1, "batch_size": 32} | workload.settings

    def advance(steps: int) -> None:
        with policy_within_training_step(policy):
            for _ in range(steps // settings["train_freq"]):
                collector.collect(n_step=settings["train_freq"])
                for _ in range(settings["gradient_steps"]):
                    agent.update(buffer, settings["batch_size"])

    return advance


#: A timed round is too short for compile="auto" to choose capturing, so both of its choices are timed.
CONTENDERS: dict[str, Callable[[Workload, str], Advance | None]] = {
    "SB3": sb3,
    "simple subclass": simple,
    "ours": partial(ours, compile=True),
    "ours, eager": partial(ours, compile=False),
    "ours, bfloat16": partial(ours, compile=True, mixed_precision=True),
    "SBX": sbx,
    "Tianshou": tianshou,
}
