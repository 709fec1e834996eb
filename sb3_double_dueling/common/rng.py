"""The state of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch as th

#: NumPy's global generator, which has the same methods. A single run draws from it, as SB3 does.
GLOBAL = cast(np.random.RandomState, np.random)
CPU = th.device("cpu")


def get_rng_state(device: th.device = CPU) -> dict[str, Any]:
    """Python's, NumPy's and torch's state, and that of ``device`` if it is a CUDA GPU."""
    cuda = th.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": th.get_rng_state().numpy(),
        "cuda": cuda,
    }


def set_rng_state(state: dict[str, Any], device: th.device = CPU) -> None:
    """Restore what :func:`get_rng_state` gave, perhaps for another device."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(th.tensor(state["torch"]))
    if device.type == "cuda" and state["cuda"] is not None:
        th.cuda.set_rng_state(th.tensor(state["cuda"]), device)


def seed_global_rngs(seed: int) -> None:
    """Seed the generators that an env may use in place of its own."""
    random.seed(seed)
    np.random.seed(seed)
    th.default_generator.manual_seed(seed)


@contextmanager
def private_rngs(seed: int, device: th.device) -> Iterator[None]:
    """Seed the global generators for the block, and put their states back after it."""
    state = get_rng_state(device)
    seed_global_rngs(seed)
    try:
        yield
    finally:
        set_rng_state(state, device)
