"""numpy's values as extension types: a head with dtype and shape, and then the data in C order.

An environment sends the same layouts at every step, so each is worked out once, and data is copied once. The
packers return None for what they can't describe.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

Array = np.ndarray[Any, Any]
Form = tuple[np.dtype[Any], tuple[int, ...]]

ARRAY, SCALAR, TABLE = 8, 9, 14
KINDS = "biufcSUMm"  # dtypes that a short string describes, with no pointers in their data
_NUMBERS = "biufc"
_LARGE = 16 << 10
_MODERATE = 1 << 24
_MOST_COLUMNS = 64
_LONGEST_KEY = 255
_TABLE_STARTS = {0xC7: 3, 0xC8: 4, 0xC9: 6}  # where an extension value's payload is, by its first byte

_pack = msgspec.msgpack.Encoder().encode
_unpack_head = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...]]).decode
_unpack_columns = msgspec.msgpack.Decoder(dict[str, tuple[str, tuple[int, ...]]]).decode
_form_of: Callable[[Array], Form] = operator.attrgetter("dtype", "shape")


def pack(code: int, value: Any) -> Raw | None:
    """Pack an `ARRAY` or a `SCALAR`."""
    dtype = value.dtype
    if (prefix := _prefix(code, dtype, value.shape)) is None:
        return None
    as_it_lies = dtype.kind in _NUMBERS and (code == SCALAR or value.flags.c_contiguous)
    return Raw(b"".join((prefix, value if as_it_lies else value.tobytes())))


def pack_numbers(value: Array) -> bytes:
    """Pack an array of numbers that lies in C order and is of a moderate size. Any other raises."""
    return b"".join((_plain_prefix(value.dtype, value.shape), value))  # type: ignore[arg-type]


def pack_number(value: np.generic) -> bytes:
    return b"".join((_prefix(SCALAR, value.dtype, ()), value))  # type: ignore[arg-type]


def view(data: memoryview) -> Array:
    start = data[0] + 1
    dtype, shape = _layout(data[1:start].tobytes())
    return np.ndarray(shape, dtype, data, start)


def stack(encoded: list[Raw], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array | None:
    """Return these arrays as the rows of a new one. None unless all have that form."""
    if (prefix := _prefix(ARRAY, dtype, shape)) is None:
        return None
    if len(encoded[0]) < _LARGE:  # joining them costs a copy, and saves a loop
        rows = _rows(encoded, prefix, dtype, shape)
        return None if rows is None else rows.copy()
    stacked = np.empty((len(encoded), *shape), dtype)
    for row, each in zip(stacked, encoded, strict=True):
        if memoryview(each)[: len(prefix)] != prefix:
            return None
        row[...] = np.ndarray(shape, dtype, each, len(prefix))
    return stacked


def stack_tables(encoded: list[Raw], forms: dict[str, Form]) -> dict[str, Array] | None:
    """As `stack`, for dicts of arrays, whose keys may be in any one order."""
    first = memoryview(encoded[0])
    start = _TABLE_STARTS.get(first[0])
    if start is None or first[start - 1] != TABLE:
        return None
    end = start + 2 + int.from_bytes(first[start : start + 2], "little")
    keys, record = _table_layout(first[start + 2 : end].tobytes())
    if _forms_in(keys, record) != forms or (rows := _rows(encoded, first[:end].tobytes(), record, ())) is None:
        return None
    return {key: rows[f"f{keys.index(key)}"].copy() for key in forms}


def _rows(encoded: list[Raw], prefix: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array | None:
    """View the values where they lie, if each is this prefix and then data of that form. A prefix has its length."""
    heads, wanted, strides = _row_layout(prefix, dtype, shape, len(encoded))
    if len(data := b"".join(encoded)) != heads.size or heads.unpack(data) != wanted:
        return None
    return np.ndarray((len(encoded), *shape), dtype, data, len(prefix), strides)


@functools.lru_cache(maxsize=64)
def _row_layout(prefix: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], rows: int) -> tuple[Any, ...]:
    row = np.empty(shape, dtype)
    heads = struct.Struct(f"{len(prefix)}s{row.nbytes}x" * rows)
    return heads, (prefix,) * rows, (len(prefix) + row.nbytes, *row.strides)


@functools.lru_cache(maxsize=64)
def _forms_in(keys: tuple[str, ...], record: np.dtype[Any]) -> dict[str, Form]:
    return {key: (record[index].base, record[index].shape) for index, key in enumerate(keys)}


def pack_table(value: dict[Any, Any], spend: Callable[[int], None]) -> Raw | None:
    """Pack a dict of numeric arrays, as many observations are, with no Python run for each of them."""
    columns = value.values()
    if len(value) > _MOST_COLUMNS or set(map(type, columns)) != {np.ndarray} or set(map(type, value)) != {str}:
        return None
    if (plan := _table_plan(tuple(value), tuple(map(_form_of, columns)))) is None:
        return None
    prefix, size = plan
    spend(size)
    parts: list[Any] = [prefix, *map(np.ascontiguousarray, columns)]
    return Raw(b"".join(parts))


def view_table(data: memoryview) -> dict[str, Array]:
    start = 2 + int.from_bytes(data[:2], "little")
    keys, record = _table_layout(data[2:start].tobytes())
    return dict(zip(keys, np.ndarray((), record, data, start).item(), strict=True))


def dtype_of(text: str, kinds: str = KINDS) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(text)
    if dtype.kind not in kinds:
        raise ValueError(f"dtype {text!r} is not plain data")
    return dtype


@functools.lru_cache(maxsize=1024)
def _prefix(code: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    if dtype.kind not in KINDS:
        return None
    head = _pack((dtype.str, shape))
    return _envelope(code, bytes([len(head)]) + head, _size((dtype, shape)))


@functools.lru_cache(maxsize=1024)
def _plain_prefix(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    return _prefix(ARRAY, dtype, shape) if dtype.kind in _NUMBERS and _size((dtype, shape)) < _MODERATE else None


@functools.lru_cache(maxsize=1024)
def _layout(head: bytes) -> Form:
    text, shape = _unpack_head(head)
    return dtype_of(text), shape


@functools.lru_cache(maxsize=64)
def _table_plan(keys: tuple[str, ...], forms: tuple[Form, ...]) -> tuple[bytes, int] | None:
    if not all(key.isascii() and len(key) <= _LONGEST_KEY for key in keys):
        return None
    if not all(dtype.kind in _NUMBERS and shape and all(shape) for dtype, shape in forms):
        return None
    head = _pack({key: (dtype.str, shape) for key, (dtype, shape) in zip(keys, forms, strict=True)})
    size = sum(map(_size, forms))
    return _envelope(TABLE, len(head).to_bytes(2, "little") + head, size), size


@functools.lru_cache(maxsize=64)
def _table_layout(head: bytes) -> tuple[tuple[str, ...], np.dtype[Any]]:
    """A table is one record of a structured dtype, whose fields numpy can view all at once."""
    columns = _unpack_columns(head)
    if not all(shape for _, shape in columns.values()):
        raise ValueError("a table holds an array of no dimensions")
    return tuple(columns), np.dtype([("", dtype_of(text, _NUMBERS), shape) for text, shape in columns.values()])


def _size(form: Form) -> int:
    dtype, shape = form
    return dtype.itemsize * math.prod(shape)


def _envelope(code: int, head: bytes, size: int) -> bytes:
    """Return an extension value's bytes, up to where `size` bytes of data are to follow `head`."""
    if size > 0xFFFF:
        return struct.pack(">BIb", 0xC9, min(len(head) + size, 0xFFFFFFFF), code) + head
    whole = _pack(msgspec.msgpack.Ext(code, head + bytes(size)))
    return whole[: len(whole) - size]
