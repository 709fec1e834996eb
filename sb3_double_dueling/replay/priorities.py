"""Proportional prioritized sampling (Schaul et al. 2016)."""

import math

import numpy as np

from sb3_double_dueling.common.rng import GLOBAL

#: Added to each TD error, so that no transition becomes impossible to draw.
MIN_PRIORITY = 1e-6
# A wide, shallow tree needs a few NumPy calls per batch, where a binary one needs a few per level.
FAN_OUT = 32
MAX_ROOTS = 1024
_ONES = np.ones(FAN_OUT)
# Column j sums the first j children. A product with it is several times faster than cumsum.
_PREFIX_SUMS = np.triu(np.ones((FAN_OUT, FAN_OUT + 1)), 1)


class SumTree:
    """Non-negative weights, with batched updates and batched search by cumulative weight."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > MAX_ROOTS * FAN_OUT**depth:
            depth += 1
        n_roots = -(-size // FAN_OUT**depth)
        #: From the leaves up to the roots.
        self.levels = [np.zeros(n_roots * FAN_OUT**level) for level in range(depth, -1, -1)]
        self._families = [level.reshape(-1, FAN_OUT) for level in self.levels[:-1]]
        self._root_bounds = np.zeros(n_roots + 1)

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        self.levels[0][leaves] = weights
        nodes = leaves
        for children, parents in zip(self._families, self.levels[1:], strict=True):
            nodes = nodes // FAN_OUT
            # Summed afresh: adding differences would let rounding errors build up.
            parents[nodes] = children.take(nodes, 0).dot(_ONES)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at each fraction, in [0, 1), of the total weight. Rounding may miss at either end."""
        bounds = self._root_bounds
        np.add.accumulate(self.levels[-1], out=bounds[1:])
        mass = fractions * bounds[-1]
        nodes = bounds[1:-1].searchsorted(mass, "right")
        before = bounds.take(nodes)
        for families in reversed(self._families):
            mass -= before
            bounds = families.take(nodes, 0).dot(_PREFIX_SUMS)
            child = (bounds <= mass[:, None]).argmin(1) - 1
            nodes = nodes * FAN_OUT + child
            if families is not self._families[0]:
                before = bounds[np.arange(len(child)), child]
        return nodes


class PrioritizedSampler:
    """Draws slot i with a chance proportional to ``priority[i] ** alpha``.

    :param size: The number of slots.
    :param alpha: 0 draws uniformly, 1 in full proportion to the TD error.
    """

    def __init__(self, size: int, alpha: float) -> None:
        self.priorities = np.zeros(size, np.float32)
        self.max_priority = 1.0
        self.alpha = alpha
        self._tree = SumTree(size)
        self._new: list[int] = []

    def add(self, start: int, stop: int) -> None:
        """Give new slots the highest priority so far, so that each is soon drawn."""
        self._new += range(start, stop)
        if len(self._new) > 4096:
            self.flush()

    def flush(self) -> None:
        """Enter the new slots. Doing so once per batch is cheaper than once per step."""
        if self._new:
            self._set(np.array(self._new), np.float32(self.max_priority))
            self._new = []

    def _set(self, slots: np.ndarray, priorities: np.ndarray | np.float32) -> None:
        self.priorities[slots] = priorities
        self._tree.set(slots, np.power(priorities, self.alpha, dtype=np.float64))

    def restore(self, priorities: np.ndarray, max_priority: float) -> None:
        """Set the priorities of the first slots."""
        self.max_priority = max_priority
        for start in range(0, len(priorities), 65536):
            part = priorities[start : start + 65536]
            self._set(np.arange(start, start + len(part)), part)

    def sample(
        self, batch_size: int, beta: float, n_filled: int, rng: np.random.RandomState = GLOBAL
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots, one from each equal share of the total, and importance weights whose largest is 1."""
        self.flush()
        fractions = (np.arange(batch_size) + rng.random(batch_size)) / batch_size
        slots = self._tree.find(fractions) % n_filled  # rounding must not lead to an empty slot
        chances = self._tree.levels[0].take(slots)
        return slots, np.power(min(chances.tolist()) / chances, beta, dtype=np.float32)

    def update(self, slots: np.ndarray, errors: list[float]) -> None:
        """Set priorities from absolute TD errors. A batch with a non-finite error is passed over."""
        if math.isfinite(sum(errors)):
            self.max_priority = max(self.max_priority, max(errors) + MIN_PRIORITY)
            self._set(slots, np.array(errors, np.float32) + MIN_PRIORITY)
