"""What a fault means for a rollout, in every trainer: what its model sees, and whether it can go on."""

from __future__ import annotations

import json
import logging
import math
from numbers import Integral
from typing import Any

from isolate._client.lowlevel import Driver
from isolate._journal import digest
from isolate._protocol.failures import printable
from isolate._values.plain import as_json
from isolate.errors import ConfigError, IsolateError, StepTimeout, WorkerDied

log = logging.getLogger("isolate")

# What the model sees. It is the same in every rollout, so it has no id and no path.
CALL_FAILED = "This call failed and was undone. The environment is as it was before it."
ENVIRONMENT_FAILED = "The environment has failed, and can't be used any more."

#: An object's own exceptions arrive with their own types, so each of these is ours, or its memory limit's.
FAULTS = (IsolateError, MemoryError)

#: At a start only these are the rollout's own. Any other would hit each rollout alike, so the trainer must see it.
CRASHES = (WorkerDied, StepTimeout, MemoryError)

_LONGEST_TAG, _MOST_TAGGED = 1024, 32 << 10  # characters of one column, and bytes of them all as JSON


class Fate:
    """Whether a rollout has been lost."""

    def __init__(self) -> None:
        self.lost = False

    def after(self, fault: BaseException, driver: Driver | None = None) -> str:
        """Return what the model is to see. Only a call that its `driver` can undo lets the rollout go on."""
        self.lost = not (driver is not None and isinstance(fault, WorkerDied | StepTimeout) and driver.running)
        log.warning("A rollout %s: %s", "is lost" if self.lost else "goes on after a fault", printable(str(fault)))
        return ENVIRONMENT_FAILED if self.lost else CALL_FAILED


def as_reward(fault_reward: Any) -> float:
    if not (isinstance(fault_reward, int | float) and math.isfinite(fault_reward)):
        raise ConfigError(f"fault_reward must be a finite number, not {fault_reward!r}.")
    return float(fault_reward)


def seed_from(value: Any) -> int:
    """Return the seed that any value stands for, such as a task's name or a whole row."""
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**64:
        return int(value)
    return digest(json.dumps(as_json(value), sort_keys=True).encode()) % 2**31


def tags_of(row: dict[str, Any]) -> dict[str, Any]:
    """Return the plain columns, less the longest of them if together they are too long."""
    tags = {name: value for name, value in row.items() if _is_plain(value)}
    while len(json.dumps(tags)) > _MOST_TAGGED:
        del tags[max(tags, key=lambda name: len(f"{name}{tags[name]}"))]
    return tags


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TAG
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | None)
