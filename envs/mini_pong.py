"""One-player Pong from pixels."""

from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces

from .base import BLUE, GREY, WHITE, QFunction, SolvedEnv, blank, check_int, enlarge

PADDLE_LENGTH = 4
PADDLE_SPEED = 2
MOVES = (0, -PADDLE_SPEED, PADDLE_SPEED)


def _position(phase: Any, far_end: int) -> Any:
    """Where something that bounces between 0 and ``far_end`` is, ``phase`` steps after leaving 0."""
    return far_end - abs(phase % (2 * far_end) - far_end)


def _phase(before: np.ndarray, now: np.ndarray, far_end: int) -> np.ndarray:
    """The inverse of ``_position``, from two positions in a row."""
    return np.where(now > before, now, -now % (2 * far_end))


class MiniPongEnv(SolvedEnv):
    """Keep a ball in play with a paddle, seeing only pixels.

    A paddle of 4 cells stands in the last column. The actions are 0 (stay), 1 (up) and 2 (down); a
    move is 2 cells. The ball is served toward the paddle from a random cell in the left half, and
    from then on moves one cell diagonally a step, with no randomness. When it reaches the column in
    front of the paddle it is returned for +1, or missed for -1 and the end of the episode.

    A rally takes ``2 * (board_size - 2)`` steps, so the registered limit of 320 steps is 10 rallies on
    the default board. The ball's vertical period is 2 steps longer: it arrives at another height each
    time, and a still paddle loses on every board size.

    The observation is the last ``n_frames`` frames, oldest first, as uint8 of shape (n_frames, side,
    side). ``info["rallies"]`` counts this episode's returns.

    :param board_size: The board's side in cells.
    :param cell_size: A cell's side in pixels.
    :param n_frames: The number of frames in an observation. It takes two to see the ball's direction.
    :param render_mode: None, "rgb_array" or "human".
    """

    metadata = SolvedEnv.metadata | {"render_fps": 25}

    def __init__(
        self, board_size: int = 18, cell_size: int = 2, n_frames: int = 2, render_mode: str | None = None
    ) -> None:
        self.board_size = check_int("board_size", board_size, 8, 128)
        self.cell_size = check_int("cell_size", cell_size, 1, 16)
        self.n_frames = check_int("n_frames", n_frames, 1, 8)
        side = self.board_size * self.cell_size
        frames = spaces.Box(0, 255, (self.n_frames, side, side), np.uint8)
        super().__init__(frames, ["stay", "up", "down"], render_mode)
        self.last_row = self.board_size - 1
        self.turning_column = self.board_size - 2
        self.lowest_paddle = self.board_size - PADDLE_LENGTH
        self.row_phase = self.column_phase = self.paddle = self.rallies = 0
        # The ball's row, its column and the paddle's top row, for each frame.
        self.history: deque[tuple[int, int, int]] = deque(maxlen=self.n_frames)

    def _start(self) -> None:
        self.column_phase = int(self.np_random.integers(2, self.board_size // 2))
        self.row_phase = int(self.np_random.integers(2 * self.last_row))
        self.paddle = self.lowest_paddle // 2
        self.rallies = 0
        # The older frames show where the ball came from, so the first observation has its direction too.
        self.history.extend(self._cells(age) for age in reversed(range(self.n_frames)))

    def _cells(self, age: int = 0) -> tuple[int, int, int]:
        row = _position(self.row_phase - age, self.last_row)
        return row, _position(self.column_phase - age, self.turning_column), self.paddle

    def _advance(self, action: int) -> tuple[float, bool]:
        self.paddle = min(max(self.paddle + MOVES[action], 0), self.lowest_paddle)
        self.row_phase += 1
        self.column_phase += 1
        row, column, paddle = cells = self._cells()
        self.history.append(cells)
        if column != self.turning_column:
            return 0.0, False
        if not paddle <= row < paddle + PADDLE_LENGTH:
            return -1.0, True
        self.rallies += 1
        return 1.0, False

    def _observe(self) -> np.ndarray:
        size = self.cell_size
        frames = np.zeros(self.observation_space.shape, np.uint8)
        for index, (row, column, paddle) in enumerate(self.history):
            frames[index, row * size : (row + 1) * size, column * size : (column + 1) * size] = 255
            frames[index, paddle * size : (paddle + PADDLE_LENGTH) * size, -size:] = 255
        return frames

    def _info(self) -> dict[str, Any]:
        return {"rallies": self.rallies}

    def _draw(self) -> np.ndarray:
        image = blank(self.board_size, self.board_size)
        image[self._cells(age=1)[:2]] = GREY
        image[self._cells()[:2]] = WHITE
        image[self.paddle : self.paddle + PADDLE_LENGTH, -1] = BLUE
        return enlarge(image, 288 // self.board_size)

    def _solve(self, gamma: float) -> QFunction:
        if self.n_frames < 2:
            raise ValueError("One frame does not show the ball's direction: exact values need n_frames >= 2")
        if gamma == 1:
            raise ValueError("Perfect play never ends, so MiniPong's values are finite only for gamma < 1")
        rally_steps = 2 * self.turning_column
        # A rally is long enough to cross the board, so whoever returns one ball can return them all.
        endless_play = 1 / (1 - gamma**rally_steps)

        def q_values(observations: np.ndarray) -> np.ndarray:
            row_phase, column_phase, paddle = (part[:, None] for part in self._decode(observations))
            # Steps left after this action, until the ball is in front of the paddle.
            wait = (self.turning_column - column_phase - 1) % rally_steps
            row = _position(row_phase + 1 + wait, self.last_row)
            top = np.clip(paddle + np.array(MOVES), 0, self.lowest_paddle)
            reach = PADDLE_SPEED * wait
            in_reach = (top - reach <= row) & (row < top + PADDLE_LENGTH + reach)
            return gamma**wait * np.where(in_reach, endless_play, -1.0)

        return q_values

    def _decode(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read the ball's phases and the paddle's top row from a batch of observations."""
        cells = observations[:, -2:, :: self.cell_size, :: self.cell_size]
        court = cells[..., :-1]
        rows, columns = court.max(axis=3).argmax(axis=2), court.max(axis=2).argmax(axis=2)
        return (
            _phase(rows[:, 0], rows[:, 1], self.last_row),
            _phase(columns[:, 0], columns[:, 1], self.turning_column),
            cells[:, 1, :, -1].argmax(axis=1),
        )
