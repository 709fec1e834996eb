"""What the studies record besides score and gap."""

import gymnasium as gym
import numpy as np

from sb3_double_dueling.envs.max_bias import LEFT, OBSERVATIONS, A
from sb3_double_dueling.experiments.metrics import Metrics


class ByEpisode(Metrics):
    """Hands the last infos of each ``window`` training episodes to ``on_window``."""

    window = 25

    def __init__(self) -> None:
        super().__init__()
        self.episodes = 0
        self.infos: list[dict] = []

    def _on_step(self) -> bool:
        if self.locals["dones"][0]:
            self.episodes += 1
            self.infos.append(self.locals["infos"][0])
            if len(self.infos) == self.window:
                self.on_window(self.infos)
                self.infos = []
        return True

    def on_window(self, infos: list[dict]) -> None:
        self.record("Training return", self.episodes, np.mean([info["episode"]["r"] for info in infos]))


class LeftRate(ByEpisode):
    window = 10

    def on_window(self, infos: list[dict]) -> None:
        self.record("LEFT (%)", self.episodes, 100 * np.mean([info["left"] for info in infos]))
        self.record("Q(A, LEFT)", self.episodes, self.model.q_values(OBSERVATIONS[A])[LEFT])


class ExactValueError(Metrics):
    """The mean squared error against Q*, over every state and action."""

    every = 500

    def _on_training_start(self) -> None:
        env = self.training_env.envs[0].unwrapped
        self.observations = env.all_observations()
        self.exact = env.optimal_q_values(self.model.gamma)(self.observations)

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            errors = self.model.q_values(self.observations) - self.exact
            self.record("Squared error", self.num_timesteps, np.mean(errors**2))
        return True


class Toxicity(Metrics):
    """Toxicity events during training, and how often the final greedy policy causes one."""

    every = 500
    patients = 200

    def _on_training_start(self) -> None:
        self.events = 0

    def _on_step(self) -> bool:
        self.events += self.locals["infos"][0]["toxicity"]
        if self.num_timesteps % self.every == 0:
            self.record("Toxicity events in training", self.num_timesteps, self.events)
        return True

    def _on_training_end(self) -> None:
        # The noise is only in the rewards, which this does not read.
        with gym.make("DrugDosing-v0") as env:
            events = sum(self._poisons(env, seed=1_000_000 + patient) for patient in range(self.patients))
        self.record("Greedy toxicity (%)", self.num_timesteps, 100 * events / self.patients)

    def _poisons(self, env, seed: int) -> bool:
        observation, _ = env.reset(seed=seed)
        while True:
            observation, _, terminated, truncated, info = env.step(self.model.q_values(observation).argmax())
            if terminated or truncated:
                return info["toxicity"]
