"""The corridor of the dueling paper."""

import numpy as np
from gymnasium import spaces

from .base import GREEN, GREY, WHITE, QFunction, SolvedEnv, blank, check_int, enlarge

# Up, down, left and right, as (row, column) offsets. Every further action does nothing.
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


class CorridorEnv(SolvedEnv):
    """A long corridor in which most actions do the same thing, after Wang et al. (2016).

    The corridor runs up, right, and up again. The agent starts at the bottom left. Entering the cell at
    the top right pays +1 and ends the episode; nothing else pays. The actions are 0 (up), 1 (down),
    2 (left), 3 (right) and then the no-ops. Walking into a wall does nothing. A dueling head shares
    one state value between all these equal actions, where a plain head learns each by itself.

    The observation is one-hot over the cells, in the order in which they are walked.

    :param n_noops: The number of no-op actions: 1, 6 and 16 give the paper's 5, 10 and 20 actions.
    :param vertical: The number of cells in each vertical section.
    :param horizontal: The number of cells in the horizontal section.
    :param random_start: Start anywhere but at the goal. From the far end, random play seldom finds it.
    :param render_mode: None, "rgb_array" or "human".
    """

    metadata = SolvedEnv.metadata | {"render_fps": 20}

    def __init__(
        self,
        n_noops: int = 1,
        vertical: int = 10,
        horizontal: int = 50,
        random_start: bool = False,
        render_mode: str | None = None,
    ) -> None:
        n_noops = check_int("n_noops", n_noops, 0, 1000)
        vertical = check_int("vertical", vertical, 1, 200)
        horizontal = check_int("horizontal", horizontal, 1, 1000)
        if random_start not in (True, False):
            raise ValueError(f"random_start must be True or False, not {random_start!r}")
        self.cells = [
            *((row, 0) for row in range(2 * vertical, vertical, -1)),
            *((vertical, column) for column in range(horizontal)),
            *((row, horizontal - 1) for row in range(vertical - 1, -1, -1)),
        ]
        names = ["up", "down", "left", "right"] + ["no-op"] * n_noops
        super().__init__(spaces.Box(0, 1, (len(self.cells),), np.float32), names, render_mode)
        self.random_start = random_start
        self.goal = len(self.cells) - 1
        self.state = 0
        states = {cell: state for state, cell in enumerate(self.cells)}
        self.successors = [
            [states.get((row + down, column + right), state) for down, right in MOVES] + [state] * n_noops
            for state, (row, column) in enumerate(self.cells)
        ]

    def all_observations(self) -> np.ndarray:
        """Return the observation of every state in which the agent acts (all but the goal), as a batch."""
        return np.eye(self.goal, len(self.cells), dtype=np.float32)

    def _start(self) -> None:
        self.state = int(self.np_random.integers(self.goal)) if self.random_start else 0

    def _advance(self, action: int) -> tuple[float, bool]:
        self.state = self.successors[self.state][action]
        arrived = self.state == self.goal
        return float(arrived), arrived

    def _observe(self) -> np.ndarray:
        observation = np.zeros(len(self.cells), np.float32)
        observation[self.state] = 1
        return observation

    def _draw(self) -> np.ndarray:
        rows, columns = np.array(self.cells).T + 1
        image = blank(rows.max() + 2, columns.max() + 2)
        image[rows, columns] = GREY
        image[rows[self.goal], columns[self.goal]] = GREEN
        image[rows[self.state], columns[self.state]] = WHITE
        return enlarge(image, max(1, 416 // max(image.shape[:2])))

    def _solve(self, gamma: float) -> QFunction:
        table = gamma ** (self.goal - np.array(self.successors))
        table[self.goal] = 0
        return lambda observations: table[observations.argmax(axis=1)]
