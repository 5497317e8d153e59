"""How a write into a copy gets into its original: a method's into its arguments, or a caller's into what it has read.

A part that was changed is changed in place, one that was moved stays the same object, and one that was replaced is
left alone.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from isolate.errors import NotAllowed

#: Values of these types have no parts, and never change.
PLAIN = frozenset({str, int, float, bool, bytes, type(None)})

#: The keys, indexes and attributes that lead from a value to one of its parts.
Place = tuple[Any, ...]

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SEQUENCES = (list, collections.deque)
_CONSTANTS = (enum.Enum, np.generic, type, frozenset, complex, range, types.FunctionType, types.BuiltinFunctionType)
_DEEPEST = 100  # the codec refuses what is deeper
_HELD_BY_A_CALL = sys.version_info < (3, 14)  # later versions only borrow a variable for an argument
_PICKLING = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__")


class Edit(NamedTuple):
    """`put` and `drop` are of a key or an attribute. `fill` gives a container or an array its whole content."""

    place: Place
    how: Literal["put", "drop", "fill"]
    value: Any = None

    @property
    def name(self) -> str:
        """An edit makes earlier ones needless if its name starts theirs."""
        return "".join(f".[].{step!r}" for step in self.place) + ".[]" * (self.how == "fill")


class Moved(NamedTuple):
    """Stands in an edit for a part that the original has too."""

    place: Place
    value: Any


class Watch:
    """Notes what a copy holds, so that it can say later what has been written into it."""

    def __init__(self, value: object) -> None:
        self._places: dict[int, Place] = {}
        self._parts: list[tuple[Place, Any, Any]] = []  # each with what it held
        self._known = collections.Counter({id(value): 1})  # references: one of whoever made this, and the parts' own
        self._note(value, ())
        self._within_reach = self._parts

    def edits(self) -> list[Edit]:
        """Inner parts come first."""
        return [edit for entry in reversed(self._within_reach) for edit in self._edits_of(*entry)]

    def opaque(self) -> list[Any]:
        """Return the parts whose changes no edit can express, such as a generator or a data frame."""
        return [part for _, part, held in self._parts if held is None and not isinstance(part, tuple)]

    def narrow(self) -> bool:
        """Look from now on only at the parts that something else can reach, and return whether there are any."""
        unshared: Any = None, [], None  # which shows how many references the counting itself takes
        overhead, *counts = (sys.getrefcount(entry[1]) for entry in (unshared, *self._within_reach))
        pending = [
            part
            for count, (_, part, _) in zip(counts, self._within_reach, strict=True)
            if count - overhead > self._known[id(part)]
        ]
        if not pending or pending[0] is not self._parts[0][1]:
            reached = set(map(id, pending))
            while pending:
                inner = [item for _, item in _items(pending.pop()) if id(item) in self._places]
                pending += [item for item in inner if id(item) not in reached]
                reached.update(map(id, inner))
            self._within_reach = [entry for entry in self._within_reach if id(entry[1]) in reached]
        return bool(self._within_reach)

    def widen(self) -> None:
        self._within_reach = self._parts

    def _note(self, part: object, place: Place) -> None:
        self._places[id(part)] = place
        self._parts.append((place, part, held := _content(part)))
        for step, item in _items(part):
            if may_change(item):
                self._known[id(item)] += 1 if held is None else 2
                if id(item) not in self._places:
                    self._note(item, (*place, step))

    def _edits_of(self, place: Place, part: object, held: Any) -> Iterator[Edit]:
        now = _content(part)
        if type(now) is dict:
            kept = [key for key in held if key in now]
            if kept != list(now)[: len(kept)]:  # the order of the keys has changed
                yield Edit(place, "fill", self._marked(now))
                return
            yield from (Edit((*place, key), "drop") for key in held if key not in now)
            for key, item in now.items():
                if key not in held or item is not held[key]:
                    yield Edit((*place, key), "put", self._marked(item))
        elif type(now) is list:
            if len(now) != len(held) or not all(map(operator.is_, now, held)):
                yield Edit(place, "fill", self._marked(now))
        elif now != held:
            yield Edit(place, "fill", part)

    def _marked(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._places:
            return Moved(self._places[id(value)], value)
        if type(value) is dict and depth < _DEEPEST:
            return {key: self._marked(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple) and depth < _DEEPEST:
            return type(value)(self._marked(item, depth + 1) for item in value)
        return value


def arguments_of(args: Iterable[Any], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """An argument's name is its position or keyword."""
    return dict((*enumerate(args), *kwargs.items()))


def is_shared(value: object) -> bool:
    """Does anything but the caller's one variable reach a part of it? A view of an array is taken to be shared."""
    watch = Watch(value)
    watch._known[id(value)] += _HELD_BY_A_CALL
    is_view = any(getattr(part, "base", None) is not None for _, part, _ in watch._parts if type(part) is np.ndarray)
    return is_view or watch.narrow()


def has_set_or_repeat(value: object) -> bool:
    """A copy may have a set's members in another order, and two parts where the original has the same one twice."""
    seen, pending = set[int](), [value]
    while pending:
        if isinstance(part := pending.pop(), set | frozenset) or (id(part) in seen and may_change(part)):
            return True
        seen.add(id(part))
        pending += (item for _, item in _items(part) if type(item) not in PLAIN)
    return False


def may_change(value: object) -> bool:
    if type(value) is tuple:
        return any(map(may_change, value))
    return type(value) not in PLAIN and not isinstance(value, _CONSTANTS)


def apply(original: object, edits: Iterable[Edit], *, encode: Any = None, private: bool = True) -> None:
    """With `encode`, this isn't the original that was copied, so its part stands for a moved one only if they're equal.

    Without `private`, no attribute that starts with an underscore may be reached.
    """

    def find(place: Place) -> Any:
        part = original
        for step in place:
            part = _holder(part, step, private)[step]
        return part

    def unmarked(value: Any) -> Any:
        if type(value) is Moved:
            with contextlib.suppress(LookupError, TypeError):
                if encode is None or encode(find(value.place)) == encode(value.value):
                    return find(value.place)
            return value.value
        if type(value) is dict:
            return {key: unmarked(item) for key, item in value.items()}
        return type(value)(map(unmarked, value)) if type(value) in (list, tuple) else value

    # Every place is one of the value as it was, so all are found before any is changed.
    found = [(find(place if how == "fill" else place[:-1]), place, how, unmarked(value)) for place, how, value in edits]
    for part, place, how, value in found:
        if how == "put":
            _holder(part, place[-1], private)[place[-1]] = value
        elif how == "drop":
            _holder(part, place[-1], private).pop(place[-1], None)
        elif isinstance(part, np.ndarray):
            part.shape = value.shape
            part[...] = value
        elif part is None:
            raise LookupError(place)
        else:
            _fill(_holder(part, "_", private), value)


def _fill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def _holder(part: object, step: object, private: bool) -> Any:
    if not _is_record(part):
        return part
    if not private and str(step).startswith("_"):
        raise NotAllowed(f"A TCP client can't write what a {type(part).__name__} keeps under an underscore.")
    return vars(part)


def _is_record(part: object) -> bool:
    """Are its attributes all that it has, and all that a copy of it gets?"""
    kind = type(part)
    plainly = all(getattr(kind, name) is getattr(object, name) for name in _PICKLING)
    return plainly and hasattr(part, "__dict__") and not hasattr(kind, "__setstate__")


def _items(part: Any) -> Iterable[tuple[Any, Any]]:
    if type(part) in _MAPPINGS:
        return part.items()  # type: ignore[no-any-return]
    if type(part) in _SEQUENCES or isinstance(part, tuple):
        return enumerate(part)
    return vars(part).items() if _is_record(part) else ()


def _content(part: Any) -> Any:
    """Return what it holds now, one level deep. None if that can't change, or can't be known."""
    kind = type(part)
    if kind in _SEQUENCES:
        return list(part)
    if kind is np.ndarray and not part.dtype.hasobject:
        return part.shape, part.dtype, part.tobytes()
    if kind in (set, bytearray):
        return part.copy()
    return dict(_items(part)) if kind in _MAPPINGS or _is_record(part) else None
