"""Decodes a stored value without importing a module, running a class's code or opening a pickle."""

from __future__ import annotations

import contextlib
import pickletools
from typing import Any

import msgspec
from msgspec import Raw

from isolate._values.codec import ENUM, OBJECT, PICKLE, raise_plain
from isolate.errors import EncodeError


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


def _raise_ext(code: int, data: memoryview) -> Any:
    if code == PICKLE:
        return f"<pickled {_type_in(bytes(data))}>"
    if code == ENUM:
        _, label, value = _unpack(data)
        return label or value
    if code != OBJECT:
        return raise_plain(_unpack, code, data)
    _, state = _unpack(data)
    if isinstance(state, dict) and "__pydantic_extra__" in state:
        return {**state["__dict__"], **(state["__pydantic_extra__"] or {})}
    return tuple(state) if isinstance(state, list) else state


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
