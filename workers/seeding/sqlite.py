"""SQLite reads the time and draws random numbers in C. This has it follow the spec's `clock` and `seed_entropy`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
import time
from typing import Any

from ..interpreter import sqlite_vfs
from ..interpreter.modules import replace_everywhere
from . import entropy

_EPOCH = 210_866_760_000_000  # 1970, in milliseconds of the Julian day number
_LONGEST_BLOB = 1_000_000_000  # SQLite's own limit
_HARMLESS = 1 | 0x200000  # SQLITE_UTF8 and SQLITE_INNOCUOUS
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


def take_over(*, random: bool, clock: bool) -> None:
    with contextlib.suppress(ImportError):  # a Python that was built without it
        connect = importlib.import_module("sqlite3").connect
        if clock:
            sqlite_vfs.default().xCurrentTimeInt64 = ctypes.cast(_now, ctypes.c_void_p)
        if random:
            replace_everywhere({connect: functools.wraps(connect)(functools.partial(_connect, connect))})


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))  # type: ignore[untyped-decorator]
def _now(vfs: int, result: Any) -> int:
    result[0] = _EPOCH + time.time_ns() // 1_000_000
    return 0


def _connect(connect: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace the functions, since SQLite's own generator also serves its journals, and starts again in a fork."""
    connection = connect(*args, **kwargs)
    if (library := _library()) is None:
        connection.create_function("random", 0, _random)
        connection.create_function("randomblob", 1, _blob)
    else:  # Python can't mark a function as harmless, which a schema may insist on
        handle = ctypes.c_void_p(sqlite_vfs.handle_of(connection))
        library.sqlite3_create_function(handle, b"random", 0, _HARMLESS, None, _random_in_c, None, None)
        library.sqlite3_create_function(handle, b"randomblob", 1, _HARMLESS, None, _blob_in_c, None, None)
    return connection


@functools.cache
def _library() -> Any:
    """Some builds of Python hide SQLite's symbols."""
    library = ctypes.CDLL(getattr(sys.modules["_sqlite3"], "__file__", None))
    if not hasattr(library, "sqlite3_create_function"):
        return None
    library.sqlite3_value_double.restype = ctypes.c_double
    return library


@_FUNCTION  # type: ignore[untyped-decorator]
def _random_in_c(context: int, count: int, values: Any) -> None:
    _library().sqlite3_result_int64(ctypes.c_void_p(context), ctypes.c_int64(_random()))


@_FUNCTION  # type: ignore[untyped-decorator]
def _blob_in_c(context: int, count: int, values: Any) -> None:
    library, to_be_copied = _library(), ctypes.c_void_p(-1)
    try:
        blob = _blob(library.sqlite3_value_double(ctypes.c_void_p(values[0])))
        library.sqlite3_result_blob(ctypes.c_void_p(context), blob, len(blob), to_be_copied)
    except (OverflowError, MemoryError):
        library.sqlite3_result_error_toobig(ctypes.c_void_p(context))


def _random() -> int:
    return int.from_bytes(entropy.draw(8, "sqlite3"), signed=True)


def _blob(size: Any) -> bytes:
    try:
        wanted = max(1, int(float(size)))
    except (TypeError, ValueError):
        wanted = 1
    if wanted > _LONGEST_BLOB:
        raise OverflowError  # which SQLite reports as its own "string or blob too big"
    return entropy.draw(wanted, "sqlite3")
