"""A toy dose-response task. It is for teaching, and is not a clinical model."""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from .base import BLUE, GREEN, GREY, ORANGE, RED, WHITE, QFunction, SolvedEnv, blank, check_float, enlarge


class Patient(NamedTuple):
    """The state: four levels, each a whole number from 0."""

    inflammation: int
    concentration: int
    risk: int
    dose: int


class Outcome(NamedTuple):
    """One way in which a day can go."""

    probability: float
    patient: Patient
    reward: float
    toxic: bool

    @property
    def terminal(self) -> bool:
        return self.toxic or self.patient.inflammation == 0


TOP = Patient(inflammation=9, concentration=6, risk=3, dose=4)
SHAPE = tuple(level + 1 for level in TOP)
DOSE_CHANGES = (-1, 0, 1)
SAFE_CONCENTRATION = 4
TOXICITY_BY_RISK = (0.0, 0.02, 0.1, 0.3)


def _response(concentration: int) -> float:
    """A Hill curve: half of the full effect at level 3, and less and less for each level above."""
    return concentration**2 / (concentration**2 + 3**2)


def _round_at_random(value: float, top: int) -> list[tuple[int, float]]:
    """The levels next to ``value``, with the probabilities that make it their mean."""
    value = min(max(value, 0), top)
    below = math.floor(value)
    return [(level, p) for level, p in ((below, below + 1 - value), (below + 1, value - below)) if p > 0]


@cache
def _outcomes(patient: Patient, action: int) -> tuple[Outcome, ...]:
    """The whole model, which both ``step`` and the exact values read."""
    outcomes = []
    dose = min(max(patient.dose + DOSE_CHANGES[action], 0), TOP.dose)
    for concentration, p_level in _round_at_random(
        patient.concentration / 2 + 0.75 * dose, TOP.concentration
    ):
        excess = max(concentration - SAFE_CONCENTRATION, 0)
        risk = min(patient.risk + 1, TOP.risk) if excess else max(patient.risk - 1, 0)
        p_toxic = TOXICITY_BY_RISK[risk]
        expected = patient.inflammation + 0.5 - 1.8 * _response(concentration)
        for inflammation, p_marker in _round_at_random(expected, TOP.inflammation):
            after = Patient(inflammation, concentration, risk, dose)
            reward = 0.1 * (patient.inflammation - inflammation) - 0.03 - 0.02 * excess
            outcomes.append(Outcome(p_level * p_marker * (1 - p_toxic), after, reward, False))
            if p_toxic:
                outcomes.append(Outcome(p_level * p_marker * p_toxic, after, reward - 1, True))
    return tuple(outcomes)


class DrugDosingEnv(SolvedEnv):
    """Bring an inflammation marker down to 0 without poisoning the patient. A teaching toy.

    Each day the agent lowers (0), holds (1) or raises (2) the dose, which runs from 0 to 4. Then:

    - The concentration (0 to 6) becomes half its old level plus 0.75 times the dose.
    - The inflammation (0 to 9, from 7 or more) changes by 0.5 - 1.8 * response, where the response is
      c^2 / (c^2 + 9) at concentration c. Both are rounded up or down at random, keeping their mean.
    - The risk (0 to 3) rises by one if the concentration is over 4, and otherwise falls by one.
      A toxicity event follows with probability 0, 0.02, 0.1 or 0.3.

    The reward is 0.1 for each level by which the inflammation fell, less 0.03 for the day, 0.02 for each
    level of concentration over 4 and 1 for a toxicity event, plus normally distributed noise. The episode
    ends at a toxicity event (``info["toxicity"]``) or else when the inflammation is 0 (``info["cured"]``).

    The observation is (inflammation, concentration, risk, dose, response), each scaled to [0, 1].

    :param noise: The standard deviation of the reward's noise. The optimal values do not depend on it.
    :param render_mode: None, "rgb_array" or "human".
    """

    def __init__(self, noise: float = 0.1, render_mode: str | None = None) -> None:
        super().__init__(
            spaces.Box(0, 1, (len(TOP) + 1,), np.float32), ["lower", "hold", "raise"], render_mode
        )
        self.noise = check_float("noise", noise, 0, 1e6)
        self.patient = Patient(TOP.inflammation, 0, 0, 0)
        self.toxic = False

    def _start(self) -> None:
        self.patient = Patient(int(self.np_random.integers(7, TOP.inflammation + 1)), 0, 0, 0)
        self.toxic = False

    def _advance(self, action: int) -> tuple[float, bool]:
        draw = self.np_random.random()
        for outcome in _outcomes(self.patient, action):
            draw -= outcome.probability
            if draw < 0:
                break
        self.patient, self.toxic = outcome.patient, outcome.toxic
        return self.np_random.normal(outcome.reward, self.noise), outcome.terminal

    def _observe(self) -> np.ndarray:
        levels = [level / top for level, top in zip(self.patient, TOP, strict=True)]
        return np.array([*levels, _response(self.patient.concentration)], np.float32)

    def _info(self) -> dict[str, Any]:
        return {"toxicity": self.toxic, "cured": self.patient.inflammation == 0 and not self.toxic}

    def _draw(self) -> np.ndarray:
        image = blank(25, 41)
        if self.toxic:
            image[[0, -1]] = image[:, [0, -1]] = RED
        for gauge, colour in enumerate((ORANGE, BLUE, RED, GREEN)):
            rows = slice(2 + 6 * gauge, 5 + 6 * gauge)
            for level in range(TOP[gauge]):
                image[rows, 3 + 4 * level : 6 + 4 * level] = colour if level < self.patient[gauge] else GREY
        image[7:12, 2 + 4 * SAFE_CONCENTRATION] = WHITE
        return enlarge(image, 8)

    def _solve(self, gamma: float) -> QFunction:
        patients = [Patient(*levels) for levels in np.ndindex(SHAPE)]
        states = {patient: state for state, patient in enumerate(patients)}
        rows = [
            (pair, outcome.probability, states[outcome.patient], outcome.reward, not outcome.terminal)
            for pair, (patient, action) in enumerate(product(patients, range(self.n_actions)))
            if patient.inflammation > 0
            for outcome in _outcomes(patient, action)
        ]
        pairs, probabilities, successors, rewards, goes_on = map(np.array, zip(*rows, strict=True))
        # Value iteration. Every day costs something, so it converges at gamma = 1 too.
        table, change = np.zeros((len(patients), self.n_actions)), math.inf
        while change > 1e-13:
            targets = rewards + gamma * goes_on * table.max(axis=1)[successors]
            updated = np.bincount(pairs, probabilities * targets).astype(float).reshape(table.shape)
            table, change = updated, np.abs(updated - table).max()

        def q_values(observations: np.ndarray) -> np.ndarray:
            levels = np.rint(observations[:, : len(TOP)] * TOP).astype(int)
            return table[np.ravel_multi_index(tuple(levels.T), SHAPE)]

        return q_values
