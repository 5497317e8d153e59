"""Any value as JSON's types, for people and for clients that speak nothing else."""

from __future__ import annotations

import collections
import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_LONGEST_INT = 14_000  # in bits. Python writes no more than 4,300 digits


def as_json(value: object, enum_values: bool = False) -> Any:
    """Arrays become lists, and numbers that JSON lacks become None. What has no such form becomes its text.

    An enum that is neither a number nor a text becomes its name. A JSON Schema has its value, hence `enum_values`.
    """
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(value).all()):
            return value.tolist()
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return as_json(value.value, enum_values) if enum_values or isinstance(value, int | str) else value.name
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int):
        return value if value.bit_length() < _LONGEST_INT else hex(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return _with_text_keys(value, enum_values)
    if isinstance(value, list | tuple | collections.deque):
        return [as_json(item, enum_values) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(as_json(list(value), enum_values), key=repr)  # a set's order differs from one process to the next
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: as_json(getattr(value, field.name), enum_values) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return as_json(value.model_dump(), enum_values)
    return None if value is None else str(value)


def as_text(value: object) -> str:
    """Return text as it is, and anything else as JSON."""
    return plain if isinstance(plain := as_json(value), str) else json.dumps(plain, ensure_ascii=False)


def _with_text_keys(mapping: Mapping[Any, Any], enum_values: bool) -> dict[str, Any]:
    """Keys that have the same text, as 1 and "1" do, are numbered, so that no entry is lost."""
    result: dict[str, Any] = {}
    for key, item in mapping.items():
        name = hex(key) if isinstance(key, int) and key.bit_length() >= _LONGEST_INT else str(key)
        while name in result:
            name = f"{name} ({len(result) + 1})"
        result[name] = as_json(item, enum_values)
    return result
