"""Values to bytes and back, so that they arrive as they left.

The format is MessagePack with extension types for what it lacks (`docs/protocol.md` lists them). Equal
values give equal bytes, pickles apart, which is what lets a journal keep digests of them.
"""

from __future__ import annotations

import enum
import functools
import pickle
import reprlib
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.msgpack import Ext

from isolate._wire import classes
from isolate.errors import EncodeError

MAX_SIZE = 256 << 20
MAX_DEPTH = 100

TUPLE, SET, FROZENSET, BIG_INT, TEXT, BYTEARRAY, COMPLEX, ARRAY, SCALAR, DTYPE, ENUM, OBJECT, PICKLE = range(1, 14)

_AS_IS = frozenset({type(None), bool, float})
_ARRAY_KINDS = "biufcSUMm"  # dtypes that a short string describes, with no pointers in their data
_ARRAY_HEAD = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...]])


class _Key:
    """Lets an extension value, which has no hash, be a dict key."""

    __slots__ = ("ext",)

    def __init__(self, ext: Ext) -> None:
        self.ext = ext


_pack = msgspec.msgpack.Encoder(enc_hook=lambda key: key.ext).encode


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
        self._unpack = msgspec.msgpack.Decoder(ext_hook=self._raise_ext).decode
        self._lowered_enums: dict[int, tuple[enum.Enum, Ext]] = {}
        self._raised_enums: dict[bytes, Any] = {}

    def encode(self, value: Any, name: str = "value") -> Raw:
        """Return the bytes of `value`. An error calls it `name`."""
        try:
            data = _pack(self._lower(value, MAX_DEPTH, [MAX_SIZE]))
            if len(data) > MAX_SIZE:
                raise _Unfit(_TOO_BIG)
        except _Unfit as unfit:
            path = unfit.path[::-1]
            where = "".join(path) if len(path) <= 8 else "".join(path[:8]) + "..."
            raise EncodeError(f"{name}{where} can't cross between processes: {unfit.reason}.") from None
        return Raw(data)

    def decode(self, data: Raw | bytes) -> Any:
        try:
            return self._unpack(data)
        except EncodeError:
            raise
        except Exception as error:
            raise EncodeError(f"A value can't be decoded here: {type(error).__name__}: {error}") from error

    def _lower(self, value: Any, depth: int, room: list[int]) -> Any:
        """Rewrite `value` in MessagePack's own types. `room` counts down, so a huge value fails early."""
        kind = type(value)
        if kind is str:
            room[0] -= len(value)
            if room[0] < 0:
                raise _Unfit(_TOO_BIG)
            return value if value.isascii() else _lower_text(value)
        if kind is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            return Ext(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
        if kind in _AS_IS:
            return value
        if kind is dict:
            return self._lower_dict(value, depth, room) if value else value
        if kind is list:
            return self._lower_items(value, depth, room)
        if kind is tuple:
            return Ext(TUPLE, _pack(self._lower_items(value, depth, room)))
        if kind is np.ndarray and value.dtype.kind in _ARRAY_KINDS:
            _spend(room, value.nbytes)
            return Ext(ARRAY, _array_head(value.dtype, value.shape) + value.tobytes())
        known = self._lowered_enums.get(id(value))
        return known[1] if known else self._lower_rare(value, depth, room)

    def _lower_items(self, items: Any, depth: int, room: list[int]) -> list[Any]:
        room[0] -= len(items)
        if not depth or room[0] < 0:
            raise _Unfit(_TOO_BIG if depth else _TOO_DEEP)
        lowered: list[Any] = []
        try:
            for item in items:
                lowered.append(item if type(item) in _AS_IS else self._lower(item, depth - 1, room))
        except _Unfit as unfit:
            unfit.path.append(f"[{len(lowered)}]")
            raise
        return lowered

    def _lower_dict(self, mapping: dict[Any, Any], depth: int, room: list[int]) -> Any:
        room[0] -= len(mapping)
        if not depth or room[0] < 0:
            raise _Unfit(_TOO_BIG if depth else _TOO_DEEP)
        lowered = {}
        for key, item in mapping.items():
            try:
                low_key = key if type(key) is str and key.isascii() else self._lower(key, depth - 1, room)
                lowered[_Key(low_key) if type(low_key) is Ext else low_key] = self._lower(item, depth - 1, room)
            except _Unfit as unfit:
                unfit.path.append(f"[{reprlib.repr(key)}]")
                raise
        return lowered

    def _lower_rare(self, value: Any, depth: int, room: list[int]) -> Any:
        kind = type(value)
        if isinstance(value, np.generic) and value.dtype.kind in _ARRAY_KINDS and value.dtype.itemsize:
            return Ext(SCALAR, _array_head(value.dtype, ()) + value.tobytes())
        if kind is bytes or kind is bytearray:
            _spend(room, len(value))
            return value if kind is bytes else Ext(BYTEARRAY, value)
        if kind is set or kind is frozenset:
            members = sorted(_pack(item) for item in self._lower_items(value, depth, room))
            return Ext(SET if kind is set else FROZENSET, _pack([Raw(member) for member in members]))
        if kind is complex:
            return Ext(COMPLEX, _pack((value.real, value.imag)))
        if isinstance(value, np.dtype) and value.kind in _ARRAY_KINDS:
            return Ext(DTYPE, value.str.encode())
        name = classes.name_of(kind, self._in_worker)
        if isinstance(value, enum.Enum) and (name or not self.local):
            parts = [name or classes.dotted(kind), value.name, value.value]
            ext = Ext(ENUM, _pack(self._lower_items(parts, depth, room)))
            self._lowered_enums[id(value)] = value, ext
            return ext
        if name and (state := classes.take_apart(value)) is not None:
            return Ext(OBJECT, _pack([name, self._lower(state, depth, room)]))
        if not self.local:
            raise _Unfit(f"a {kind.__name__} would need a pickle, which never travels over TCP")
        try:
            data = classes.dump_pickle(value, self._in_worker)
        except Exception as error:
            raise _Unfit(f"a {kind.__name__} can't be pickled ({error}); send plain data") from None
        _spend(room, len(data))
        return Ext(PICKLE, data)

    def _raise_ext(self, code: int, data: memoryview) -> Any:
        if code == TUPLE:
            return tuple(self._unpack(data))
        if code == ENUM:
            key = data.tobytes()
            member = self._raised_enums.get(key)
            if member is None:
                name, label, value = self._unpack(data)
                member = classes.enum_member(name, label, value, self._may_import(name))
                if len(self._raised_enums) < 4096:
                    self._raised_enums[key] = member
            return member
        if code == OBJECT:
            name, state = self._unpack(data)
            return classes.put_together(classes.find(name, self._may_import(name)), state)
        if code == PICKLE:
            if not self.local:
                raise EncodeError("A pickle came over TCP and was not opened. Send plain data.")
            return pickle.loads(data)
        return _raise_plain(self._unpack, code, data)

    def _may_import(self, name: str) -> bool:
        return self.local or classes.is_library(name)


def is_plain(data: Raw | bytes) -> bool:
    """Is this a value that names no class, and so runs no code as it is decoded?"""

    def hook(code: int, payload: memoryview) -> Any:
        return tuple(unpack(payload)) if code == TUPLE else _raise_plain(unpack, code, payload)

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


def _lower_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:
        return Ext(TEXT, text.encode("utf-8", "surrogatepass"))
    return text


@functools.lru_cache(maxsize=1024)
def _array_head(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    head = _pack((dtype.str, shape))
    return bytes([len(head)]) + head


@functools.lru_cache(maxsize=1024)
def _array_layout(head: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    text, shape = _ARRAY_HEAD.decode(head)
    return _dtype(text), shape


def _dtype(text: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(text)
    if dtype.kind not in _ARRAY_KINDS:
        raise ValueError(f"dtype {text!r} is not plain data")
    return dtype


def _raise_plain(unpack: Callable[[Any], Any], code: int, data: memoryview) -> Any:
    if code in (ARRAY, SCALAR):
        start = data[0] + 1
        dtype, shape = _array_layout(data[1:start].tobytes())
        array = np.ndarray(shape, dtype, data, start)
        return array.copy() if code == ARRAY else array[()]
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
        return _dtype(str(data, "ascii"))
    raise ValueError(f"unknown extension type {code}")
