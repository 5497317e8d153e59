"""How what a method has written into its arguments gets back into the caller's own objects.

Both sides give the same names to the parts of the arguments. So a part that was changed is changed in place, one that
was moved stays the same object, and one that was replaced is left alone.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

#: Values of these types have no parts, and never change.
PLAIN = frozenset({str, int, float, bool, bytes, type(None)})

Parts = dict[int | str, Any]


def arguments_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Parts:
    """An argument's name is its position or keyword."""
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def parts_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Parts:
    parts: Parts = {}

    def add(name: int | str, value: Any, within: frozenset[int]) -> None:
        parts[name] = value
        if type(value) in (list, tuple, dict) and id(value) not in within:
            inside = within | {id(value)}
            for item in value.values() if type(value) is dict else value:
                if type(item) not in PLAIN:
                    add(f"#{len(parts)}", item, inside)

    for name, value in arguments_of(args, kwargs).items():
        add(name, value, frozenset())
    return parts


class Watch:
    """The worker's side, which is made before the call."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._before = {name: _content(part) for name, part in parts.items()}

    def changes(self) -> Parts:
        names = {id(part): name for name, part in self._parts.items() if type(part) not in PLAIN}
        changes: Parts = {}
        for name, part in self._parts.items():
            before, now = self._before[name], _content(part)
            if type(now) is not list:
                if now != before:
                    changes[name] = part
            elif len(now) != len(before) or not all(map(operator.is_, now, before)):
                kept = {place: names[id(item)] for place, item in enumerate(now) if id(item) in names}
                changes[name] = [None if place in kept else item for place, item in enumerate(now)], kept
        return changes


def fill(parts: Parts, changes: Parts) -> None:
    """The caller's side."""
    for name, change in changes.items():
        part = parts[name]
        if type(part) is np.ndarray:
            part[...] = change
        elif type(part) is bytearray:
            part[:] = change
        elif type(part) is set:
            part.intersection_update(change)
            part.update(change)
        else:
            sent, kept = change
            items = [parts[kept[place]] if place in kept else item for place, item in enumerate(sent)]
            part.clear()
            part.extend(items) if type(part) is list else part.update(_pairs(items))


def _content(part: Any) -> Any:
    """Return what it holds now, one level deep. A dict's keys and values alternate."""
    kind = type(part)
    if kind is dict:
        return [each for pair in part.items() for each in pair]
    if kind is np.ndarray:
        return part.tobytes()
    return part.copy() if kind in (list, set, bytearray) else None


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)
