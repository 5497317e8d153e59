"""The process-wide generators."""

from __future__ import annotations

import random
from typing import Any

import numpy.random


def seed_all(seed: int | None) -> None:
    seed_each(seed, seed)


def seed_each(python_seed: int | None, numpy_seed: int | None) -> None:
    random.seed(python_seed)
    numpy.random.seed(None if numpy_seed is None else numpy_seed % 2**32)


def states() -> tuple[Any, Any]:
    """Return the two generators' states, in a form that compares."""
    state: Any = numpy.random.get_state()
    return random.getstate(), (state[1].tobytes(), *state[2:])
