"""Values to bytes and back, so that they arrive as they left.

The format is MessagePack with extension types for what it lacks (`docs/protocol.md` lists them). Equal
values give equal bytes, pickles apart, which is what lets a journal keep digests of them.
"""

from __future__ import annotations

import enum
import functools
import reprlib
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.msgpack import Ext

from isolate._values import arrays, classes, pickles
from isolate._values.arrays import ARRAY, SCALAR, TABLE
from isolate.errors import EncodeError

MAX_SIZE = 256 << 20
MAX_DEPTH = 100

TUPLE, SET, FROZENSET, BIG_INT, TEXT, BYTEARRAY, COMPLEX = range(1, 8)
DTYPE, ENUM, OBJECT, PICKLE = range(10, 14)

_AS_IS = frozenset({type(None), bool, int, float})
_SHORT = 1 << 12
_DIRECT_DEPTH = 2
_SIMPLE = _AS_IS | {str}
_NOT_DIRECT = (KeyError, OverflowError, TypeError, ValueError)


class _Key:
    """Lets an extension value, which has no hash, be a dict key."""

    __slots__ = ("ext",)

    def __init__(self, ext: Ext | Raw) -> None:
        self.ext = ext


_pack = msgspec.msgpack.Encoder(enc_hook=lambda key: key.ext).encode


class CantCopy(EncodeError):
    """A value can't be copied because of its kind, and not its size."""


class _Unfit(Exception):
    """Carries a refusal up through the containers, each of which adds its key to the path."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []


class Codec:
    """Encodes for one kind of peer. Only a `local` one, on this machine, may send or get pickles."""

    def __init__(self, *, local: bool, in_worker: bool = False) -> None:
        self.local = local
        self._in_worker = in_worker
        #: As `decode`, for a caller that has many values. What it raises is for `undecodable`.
        self.unpack = msgspec.msgpack.Decoder(ext_hook=self._raise_ext).decode
        self._lowered_enums: dict[int, tuple[enum.Enum, Ext]] = {}
        self._raised: dict[bytes, Any] = {}  # enum members and numpy scalars, which recur and never change

    def encode(self, value: object, name: str = "value") -> Raw:
        """Return the bytes of `value`. An error calls it `name`."""
        try:
            data = _DIRECT[type(value)](value)
        except _NOT_DIRECT:
            return self._encode_any(value, name)
        return Raw(data) if len(data) <= MAX_SIZE else self._encode_any(value, name)  # which says what is too large

    def encode_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Raw:
        """Return the bytes of `[args, kwargs]`."""
        if not kwargs:
            return Raw(_pack((self.encode(args, "arguments[0]"), kwargs)))
        return self._encode_any([args, kwargs], "arguments")

    def encode_as_pickle(self, value: object) -> Raw:
        """A pickle keeps a part that is there twice as one object."""
        return Raw(_pack(Ext(PICKLE, pickles.dump(value, self._in_worker))))

    def _encode_any(self, value: object, name: str) -> Raw:
        try:
            lowered = self._lower(value, MAX_DEPTH, [MAX_SIZE])
            data = lowered if type(lowered) is Raw else Raw(_pack(lowered))
            if len(data) > MAX_SIZE:
                raise _Unfit(_TOO_BIG)
        except _Unfit as unfit:
            path = unfit.path[::-1]
            where = "".join(path) if len(path) <= 8 else "".join(path[:8]) + "..."
            kind = EncodeError if unfit.reason in (_TOO_BIG, _TOO_DEEP) else CantCopy
            raise kind(f"{name}{where} can't cross between processes: {unfit.reason}.") from None
        return data

    def decode(self, data: Raw | bytes) -> Any:
        try:
            return self.unpack(data)
        except Exception as error:
            raise undecodable(error) from error

    def decode_all(self, each: list[Raw]) -> list[Any]:
        return self.decode(_pack(each))  # type: ignore[no-any-return]

    def _lower(self, value: Any, depth: int, room: list[int]) -> Any:
        """Rewrite `value` in MessagePack's own types. `room` counts down, so a huge value fails early.

        Every step comes through here with cold caches, so containers deal with their small items in place.
        """
        kind = type(value)
        if kind is list or kind is tuple or kind is dict:
            room[0] -= len(value)
            if not depth or room[0] < 0:
                raise _Unfit(_TOO_BIG if depth else _TOO_DEEP)
            items: list[Any] = []
            try:
                for item in value.values() if kind is dict else value:
                    part = type(item)
                    if part is str and len(item) < _SHORT and item.isascii():
                        room[0] -= len(item)
                    elif not (part is float or part is bool or (part is int and -_SHORT < item < _SHORT)):
                        if part is np.ndarray and kind is dict and not items and (table := _table(value, room)):
                            return table
                        known = self._lowered_enums.get(id(item))
                        item = known[1] if known else self._lower(item, depth - 1, room)
                    items.append(item)
            except _Unfit as unfit:
                unfit.path.append(f"[{reprlib.repr(list(value)[len(items)]) if kind is dict else len(items)}]")
                raise
            if kind is not dict:
                return items if kind is list else Ext(TUPLE, _pack(items))
            for key in value:
                if type(key) is not str or not key.isascii():
                    keys = self._lower(list(value), depth, room)
                    keys = [_Key(key) if type(key) in (Ext, Raw) else key for key in keys]
                    return dict(zip(keys, items, strict=True))
            return dict(zip(value, items))  # noqa: B905 (a keyword would double the cost)
        if kind is np.ndarray:
            _spend(room, value.nbytes)
            if packed := arrays.pack(ARRAY, value):
                return packed
        elif isinstance(value, np.generic):
            if value.itemsize and (packed := arrays.pack(SCALAR, value)):
                return packed
        elif kind is str:
            _spend(room, len(value))
            return value if value.isascii() else _lower_text(value)
        elif kind is int and not -(1 << 63) <= value < 1 << 64:
            return Ext(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
        elif kind in _AS_IS or kind is Raw:  # a `Raw` has been encoded already
            return value
        return self._lower_rare(value, depth, room)

    def _lower_rare(self, value: Any, depth: int, room: list[int]) -> Any:
        kind = type(value)
        if kind is bytes or kind is bytearray:
            _spend(room, len(value))
            return value if kind is bytes else Ext(BYTEARRAY, value)
        if kind is set or kind is frozenset:
            members = sorted(_pack(item) for item in self._lower(list(value), depth, room))
            return Ext(SET if kind is set else FROZENSET, _pack([Raw(member) for member in members]))
        if kind is complex:
            return Ext(COMPLEX, _pack((value.real, value.imag)))
        if isinstance(value, np.dtype) and value.kind in arrays.KINDS:
            return Ext(DTYPE, value.str.encode())
        # A worker has only those of a script's classes that came with its callable, so a pickle is surer.
        name = classes.name_of(value.__class__, from_script=self._in_worker or not self.local)
        if isinstance(value, enum.Enum) and (name or not self.local):
            parts = [name or classes.dotted(kind), value.name, value.value]
            ext = Ext(ENUM, _pack(self._lower(parts, depth, room)))
            self._lowered_enums[id(value)] = value, ext
            return ext
        if name and (state := classes.take_apart(value)) is not None:
            return Ext(OBJECT, _pack([name, self._lower(state, depth, room)]))
        if not self.local:
            raise _Unfit(f"a {kind.__name__} would need a pickle, which never travels over TCP")
        try:
            data = pickles.dump(value, self._in_worker)
        except Exception as error:
            raise _Unfit(f"a {kind.__name__} can't be pickled ({error}); send plain data") from None
        _spend(room, len(data))
        return Ext(PICKLE, data)

    def _raise_ext(self, code: int, data: memoryview) -> Any:
        if code == SCALAR and (value := self._raised.get(data.tobytes())) is not None:
            return value
        if code == TUPLE:
            return tuple(self.unpack(data))
        if code == ARRAY:
            return arrays.view(data).copy()
        if code == TABLE:
            return {key: array.copy() for key, array in arrays.view_table(data).items()}
        if code in (ENUM, SCALAR):
            value = self._raised.get(key := data.tobytes())
            if value is None:
                if code == SCALAR:
                    value = arrays.view(data)[()]
                else:
                    name, label, number = self.unpack(data)
                    value = classes.enum_member(name, label, number, self._may_import(name))
                if len(self._raised) < 256 and len(key) < 256:
                    self._raised[key] = value
            return value
        if code == OBJECT:
            name, state = self.unpack(data)
            return classes.put_together(classes.find(name, self._may_import(name)), state)
        if code == PICKLE:
            if not self.local:
                raise EncodeError("A pickle came over TCP and was not opened. Send plain data.")
            return pickles.load(data)
        return raise_plain(self.unpack, code, data)

    def _may_import(self, name: str) -> bool:
        return self.local or classes.is_library(name)


def undecodable(error: Exception) -> EncodeError:
    if isinstance(error, EncodeError):
        return type(error)(*error.args)
    return EncodeError(f"A value can't be decoded here: {type(error).__name__}: {error}")


def is_plain(data: Raw | bytes) -> bool:
    """Is this a value that names no class, and so runs no code as it is decoded?"""

    def hook(code: int, payload: memoryview) -> Any:
        return raise_plain(unpack, code, payload)

    unpack: Callable[[Any], Any] = msgspec.msgpack.Decoder(ext_hook=hook).decode
    try:
        unpack(data)
    except Exception:
        return False
    return True


_TOO_BIG = f"it is past the size limit of {MAX_SIZE >> 20} MiB"
_TOO_DEEP = f"it is past the depth limit of {MAX_DEPTH} levels, or holds itself"


def _spend(room: list[int], size: int) -> None:
    room[0] -= size
    if room[0] < 0:
        raise _Unfit(_TOO_BIG)


def _pack_dict(value: dict[Any, Any], depth: int = _DIRECT_DEPTH) -> bytes:
    """Pack a dict of numbers, texts and such dicts, as most `info` is, with no copy made of it."""
    for key, item in value.items():
        if type(key) not in _SIMPLE:
            raise TypeError
        if type(item) not in _SIMPLE:
            if type(item) is not dict or not depth:
                raise TypeError
            _pack_dict(item, depth - 1)
    return _pack(value)


def _pack_tuple(value: tuple[Any, ...]) -> bytes:
    for item in value:
        if type(item) not in _SIMPLE:
            raise TypeError
    return _pack(Ext(TUPLE, _pack(value)))


#: The values of nearly every step need no rewriting. Each function raises one of `_NOT_DIRECT` for the rest.
_DIRECT: dict[type, Callable[[Any], bytes]] = {
    **dict.fromkeys(_SIMPLE, _pack),
    **dict.fromkeys((np.int64, np.int32, np.bool_), functools.lru_cache(4096, typed=True)(arrays.pack_number)),
    **dict.fromkeys((np.float64, np.float32), arrays.pack_number),
    np.ndarray: arrays.pack_numbers,
    dict: _pack_dict,
    tuple: _pack_tuple,
}


def _table(value: dict[Any, Any], room: list[int]) -> Raw | None:
    return arrays.pack_table(value, functools.partial(_spend, room))


def _lower_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:
        return Ext(TEXT, text.encode("utf-8", "surrogatepass"))
    return text


def raise_plain(unpack: Callable[[Any], Any], code: int, data: memoryview) -> Any:
    """Decode an extension value of a type that names no class."""
    if code == TUPLE:
        return tuple(unpack(data))
    if code in (ARRAY, SCALAR):
        return arrays.view(data)[()]
    if code == TABLE:
        return arrays.view_table(data)
    if code == SET:
        return set(unpack(data))
    if code == FROZENSET:
        return frozenset(unpack(data))
    if code == BIG_INT:
        return int.from_bytes(data, "big", signed=True)
    if code == TEXT:
        return str(data, "utf-8", "surrogatepass")
    if code == BYTEARRAY:
        return bytearray(data)
    if code == COMPLEX:
        return complex(*unpack(data))
    if code == DTYPE:
        return arrays.dtype_of(str(data, "ascii"))
    raise ValueError(f"unknown extension type {code}")
