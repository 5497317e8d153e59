"""Decodes a stored value without importing a module, running a class's code or opening a pickle."""

from __future__ import annotations

import collections
import contextlib
import pickletools
from typing import Any

import msgspec
from msgspec import Raw

from isolate._values import classes
from isolate._values.codec import ENUM, OBJECT, PICKLE, raise_plain
from isolate.errors import EncodeError

_COLLECTIONS = {classes.dotted(kind): kind for kind in (collections.defaultdict, collections.deque)}


class _Fields(dict[Any, Any]):
    """Of a record, which may have been a key or a member of a set."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class _Pickled(str):
    """A text that names a pickled value's class. Two that stand for different values are different keys."""

    _data: bytes

    def __new__(cls, data: Any) -> Any:
        if isinstance(data, str):  # a `_Pickled` is being copied
            return data
        placeholder = super().__new__(cls, f"<pickled {_type_in(data)}>")
        placeholder._data = data
        return placeholder

    def __eq__(self, other: object) -> bool:
        return self._data == other._data if isinstance(other, _Pickled) else super().__eq__(other)

    __hash__ = str.__hash__


def decode(data: Raw | bytes) -> Any:
    """An enum becomes its name, a record or a model its fields, and a pickle a placeholder."""
    try:
        return _unpack(data)
    except Exception as error:
        raise EncodeError(f"A stored value can't be decoded: {type(error).__name__}: {error}") from None


def holds_a_pickle(data: Raw | bytes) -> bool:
    found = []

    def look(code: int, payload: memoryview) -> Any:
        found.append(code == PICKLE)
        return (
            None
            if code in (PICKLE, ENUM)
            else str(unpack(payload))
            if code == OBJECT
            else raise_plain(unpack, code, payload)
        )

    unpack: Any = msgspec.msgpack.Decoder(ext_hook=look).decode
    unpack(data)
    return any(found)


def may_hold_arguments(factory: bytes) -> bool:
    """Is it a pickle of a `functools.partial`, or of a function that comes with its closure and its globals?"""
    with contextlib.suppress(ValueError):
        words = [argument for _, argument, _ in pickletools.genops(factory) if isinstance(argument, str)]
        return words[:2] == ["functools", "partial"] or words[1:2] == ["_make_function"]
    return False


def texts_in(value: object) -> list[str]:
    """If it stands for a pickle, return the texts in that, in their order."""
    with contextlib.suppress(ValueError):
        if isinstance(value, _Pickled):
            return [argument for _, argument, _ in pickletools.genops(value._data) if isinstance(argument, str)]
    return []


def _raise_ext(code: int, data: memoryview) -> Any:
    if code == PICKLE:
        return _Pickled(bytes(data))
    if code == ENUM:
        _, label, value = _unpack(data)
        return label or value
    if code != OBJECT:
        return raise_plain(_unpack, code, data)
    name, state = _unpack(data)
    if name in _COLLECTIONS:
        return classes.put_together(_COLLECTIONS[name], state)
    if isinstance(state, dict) and "__pydantic_extra__" in state:
        state = {**state["__dict__"], **(state["__pydantic_extra__"] or {})}
    return tuple(state) if isinstance(state, list) else _Fields(state)


def _type_in(pickled: bytes) -> str:
    """Read the name of a pickle's class from its opcodes. It is the first name that isn't of pickling's own."""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        for opcode, argument, _ in pickletools.genops(pickled):
            if isinstance(argument, str):
                words.append(argument)
            if words[-2:-1] == ["type"] and "_make_skeleton_class" in words:  # a class that is pickled by value
                return words[-1]
            if opcode.name == "STACK_GLOBAL" and not (words[-1].startswith("_") or words[-1] == "type"):
                return words[-1]
    return "object"


_unpack = msgspec.msgpack.Decoder(ext_hook=_raise_ext).decode
