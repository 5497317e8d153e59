"""What only the journals of earlier releases need, apart from their framing, which the reader knows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from isolate._values.writes import Edit

#: The service that released references up to format 3. Unlike today's, it moves the clock on.
RELEASE = "release"
#: Up to format 3, a journal stopped at 1 GiB.
SEALED = "Its journal reached the limit of its size, and stopped. Call reset()."


@dataclass(frozen=True, slots=True)
class SeedingRules:
    """A journal replays under the rules that it was made under. Rules 1 seed only `random` and `numpy.random`."""

    number: int
    # Since rules 2:
    seeds_other_generators: bool
    seeds_prebuilt_again: bool
    ignores_durations: bool
    keeps_own_classes: bool
    # Since rules 3:
    pins_real_tools: bool  # temporary names, SQLite, and the time that child processes are given
    awaits_in_one_task: bool


def rules(number: int) -> SeedingRules:
    since_2, since_3 = number >= 2, number >= 3
    return SeedingRules(number, since_2, since_2, since_2, since_2, since_3, since_3)


def filled_arrays(arguments: Mapping[Any, Any], edits: Iterable[Edit]) -> dict[Any, Any]:
    """Up to format 3, only the arrays that a method had filled were sent back, and their digest was journaled."""
    filled = {edit.place for edit in edits if type(edit.value) is np.ndarray and edit.how == "fill"}
    return {name: array for name, array in arguments.items() if (name,) in filled}


def as_shown(error: str) -> str:
    """Up to format 3, a recorded error has only its message."""
    return re.sub(r"^The environment raised in \S+: ", "", error)
