"""SQLite reads the time and draws random numbers in C. This has it follow the spec's `clock` and `seed_entropy`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import time
from typing import Any

from ..running import sqlite_vfs
from ..running.modules import replace_everywhere
from . import entropy

_EPOCH = 210_866_760_000_000  # 1970, in milliseconds of the Julian day number
_LONGEST_BLOB = 1_000_000_000  # SQLite's own limit


def take_over(*, random: bool, clock: bool) -> None:
    with contextlib.suppress(ImportError):  # a Python that was built without it
        connect = importlib.import_module("sqlite3").connect
        if clock:
            sqlite_vfs.default().xCurrentTimeInt64 = ctypes.cast(_now, ctypes.c_void_p)
        if random:
            replace_everywhere(connect, functools.wraps(connect)(functools.partial(_connect, connect)))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))  # type: ignore[untyped-decorator]
def _now(vfs: int, result: Any) -> int:
    result[0] = _EPOCH + time.time_ns() // 1_000_000
    return 0


def _connect(connect: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace the functions, since SQLite's own generator also serves its journals, and starts again in a fork."""
    connection = connect(*args, **kwargs)
    connection.create_function("random", 0, lambda: int.from_bytes(entropy.draw(8, "sqlite3"), signed=True))
    connection.create_function("randomblob", 1, _blob)
    return connection


def _blob(size: Any) -> bytes:
    try:
        wanted = max(1, int(float(size)))
    except (TypeError, ValueError):
        wanted = 1
    if wanted > _LONGEST_BLOB:
        raise OverflowError  # which SQLite reports as its own "string or blob too big"
    return entropy.draw(wanted, "sqlite3")
