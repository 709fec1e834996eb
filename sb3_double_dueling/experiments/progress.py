"""A bar that moves while populations train, although their runs all end at once."""

import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

_FORMAT = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"


class Share(NamedTuple):
    """A job's place in a file of numbers, which another process on this machine can write."""

    file: Path
    place: int

    def set(self, runs: float) -> None:
        """Say how many runs' worth of the job is done."""
        with self.file.open("r+b") as file:
            file.seek(8 * self.place)
            file.write(np.float64(runs).tobytes())


class Progress(ExitStack):
    """Counts the runs that have ended, and the shares of those under way. Close it."""

    def __init__(self, runs: int) -> None:
        super().__init__()
        self._runs, self._ended = runs, 0
        self._file = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "done")
        self._file.write_bytes(bytes(8 * runs))
        self._bar = self.enter_context(tqdm(total=runs, bar_format=_FORMAT))
        self._is_over, thread = threading.Event(), threading.Thread(target=self._follow, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._is_over.set)

    def share(self, place: int) -> Share:
        return Share(self._file, place)

    def end(self, place: int, runs: int) -> None:
        """Note that a job is over, and how many runs need not be repeated."""
        self.share(place).set(0)
        self._ended += runs

    def _follow(self) -> None:
        is_over = False
        while not is_over:
            is_over = self._is_over.wait(1)
            self._bar.n = min(self._ended + np.fromfile(self._file).sum(), self._runs)
            self._bar.refresh()
