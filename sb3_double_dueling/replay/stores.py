"""Where observations are kept. A slot is ``row * n_envs + env``."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

#: Below this many bytes, sharing a frame costs more than it saves.
MIN_FRAME_BYTES = 256


class ArrayStore:
    """Two plain arrays, as in SB3. Their rows take up memory once they are written."""

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.observations = np.zeros((n_rows, n_envs, *shape), dtype)
        self.next_observations = np.zeros((n_rows, n_envs, *shape), dtype)
        self._row_shape = (n_envs, *shape)
        self._flat_shape = (-1, *shape)

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> bool | np.ndarray:
        """Store a row. Return whether each env starts where its last row ended; True means all do."""
        observations, next_observations = self.observations, self.next_observations
        if obs.shape != self._row_shape or next_obs.shape != self._row_shape:
            obs, next_obs = obs.reshape(self._row_shape), next_obs.reshape(self._row_shape)
        last = next_observations[row - 1].tobytes()
        observations[row], next_observations[row] = obs, next_obs
        now = obs.tobytes() if obs.dtype is observations.dtype else observations[row].tobytes()
        if now == last:
            return True
        n_envs = self._row_shape[0]
        return (np.frombuffer(now, np.uint8) == np.frombuffer(last, np.uint8)).reshape(n_envs, -1).all(axis=1)

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observations in ``slots``, and the next observations in ``next_slots``."""
        observations = self.observations.reshape(self._flat_shape).take(slots, 0)
        return observations, self.next_observations.reshape(self._flat_shape).take(next_slots, 0)

    def dump(self, n_rows: int) -> Any:
        """The first rows, as plain data."""
        return self.observations[:n_rows], self.next_observations[:n_rows]

    def restore(self, data: Any) -> None:
        self.observations[: len(data[0])], self.next_observations[: len(data[1])] = data


class FrameStore:
    """Keeps each image as a tuple of ``bytes``, one per frame, and reuses those that are equal.

    A frame is shared only after comparing it with the frames of the same env's last image, so nothing
    is assumed about stacking. Python frees a frame with its last user, and pickle writes it once.
    """

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.n_rows, self.n_envs, self.shape, self.dtype = n_rows, n_envs, shape, dtype
        self._channels_last = _frame_axis(shape) == 2
        self._frames_shape = _frames_shape(shape)
        self._images: tuple[list[tuple[bytes, ...]], ...] = ([], [])

    @property
    def observations(self) -> "FrameView":
        return FrameView(self, following=False)

    @property
    def next_observations(self) -> "FrameView":
        return FrameView(self, following=True)

    def _split(self, image: np.ndarray, known: tuple[bytes, ...]) -> tuple[bytes, ...]:
        frames = list(known)
        for frame in image:
            data = frame.tobytes()
            frames.append(next((old for old in frames if old == data), data))
        split = tuple(frames[len(known) :])
        return known if split == known else split

    def _as_frames(self, images: np.ndarray) -> np.ndarray:
        images = np.asarray(images, self.dtype).reshape(self.n_envs, *self.shape)
        if self._channels_last:
            images = images.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(images).reshape(self.n_envs, *self._frames_shape)

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> bool | np.ndarray:
        """Store a row. Return whether each env starts where its last row ended; True means all do."""
        images, next_images = self._images
        start = (row - 1) % self.n_rows * self.n_envs
        last = next_images[start : start + self.n_envs] or [()] * self.n_envs
        now = list(map(self._split, self._as_frames(obs), last))
        slots = slice(row * self.n_envs, (row + 1) * self.n_envs)
        images[slots], next_images[slots] = now, list(map(self._split, self._as_frames(next_obs), now))
        return now == last or np.array([new is old for new, old in zip(now, last, strict=True)])

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observations in ``slots``, and the next observations in ``next_slots``."""
        images, next_images = self._images
        wanted = [images[slot] for slot in slots.tolist()]
        wanted += [next_images[slot] for slot in next_slots.tolist()]
        # One block for both: malloc would give two back to the system, and fault them in again each time.
        array = np.frombuffer(bytearray().join([frame for image in wanted for frame in image]), self.dtype)
        array = array.reshape(-1, *(self._frames_shape if self._channels_last else self.shape))
        if self._channels_last:
            array = array.transpose(0, 2, 3, 1)
        return array[: len(slots)], array[len(slots) :]

    def __len__(self) -> int:
        return len(self._images[0])

    def dump(self, n_rows: int) -> Any:
        """The first rows, as plain data."""
        return tuple(images[: n_rows * self.n_envs] for images in self._images)

    def restore(self, data: Any) -> None:
        self._images = data


class FrameView:
    """Reads like SB3's (rows, envs, ...) array, and builds only the images that are asked for."""

    def __init__(self, store: FrameStore, following: bool) -> None:
        self._store, self._following = store, following
        self.shape = (store.n_rows, store.n_envs, *store.shape)
        self.dtype, self.ndim = store.dtype, len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        cut = next((axis for axis, part in enumerate(index[:2]) if part is Ellipsis), 2)
        outer, inner = index[:cut], index[cut:]
        rows, envs = np.broadcast_arrays(*np.ogrid[: self.shape[0], : self.shape[1]])
        slots = np.asarray(rows[outer] * self.shape[1] + envs[outer])
        images = np.zeros((*slots.shape, *self.shape[2:]), self.dtype)
        written = slots < len(self._store)
        images[written] = self._store.read(slots[written], slots[written])[self._following]
        return images[(slice(None),) * slots.ndim + inner]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _frame_axis(shape: tuple[int, ...]) -> int:
    return 2 if len(shape) == 3 and shape[2] < shape[0] else 0


def _frames_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) < 3:
        return (1, *shape)
    return (shape[2], *shape[:2]) if _frame_axis(shape) == 2 else shape


def make_store(n_rows: int, n_envs: int, space: spaces.Space) -> ArrayStore | FrameStore:
    """The store that suits a space that is not a Dict."""
    shape: Any = get_obs_shape(space)
    dtype = np.dtype(space.dtype)
    frame_bytes = np.prod(_frames_shape(shape)[1:]) * dtype.itemsize
    is_image = len(shape) >= 2 and frame_bytes >= MIN_FRAME_BYTES
    return (FrameStore if is_image else ArrayStore)(n_rows, n_envs, shape, dtype)
