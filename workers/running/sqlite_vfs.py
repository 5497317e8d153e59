"""The table of functions through which Python's SQLite reaches the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
from ctypes import c_char_p, c_int, c_void_p


class Vfs(ctypes.Structure):
    """`sqlite3_vfs`, in its third version."""

    _fields_ = (
        *((name, c_int) for name in ("iVersion", "szOsFile", "mxPathname")),
        ("pNext", c_void_p),
        ("zName", c_char_p),
        ("others", c_void_p * 13),
        ("xCurrentTimeInt64", c_void_p),
        ("xSetSystemCall", ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p)),
        ("xGetSystemCall", ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)),
    )


@functools.cache
def default() -> Vfs:
    """Some builds of Python hide SQLite's symbols. In all, a connection starts with its handle, and that with this."""
    with contextlib.closing(importlib.import_module("_sqlite3").Connection(":memory:")) as connection:
        vfs = Vfs.from_address(c_void_p.from_address(handle_of(connection)).value or 0)
    if vfs.iVersion < 3 or not vfs.zName.startswith(b"unix"):
        raise RuntimeError("this SQLite doesn't use its usual way to the operating system")
    return vfs


def handle_of(connection: object) -> int:
    return c_void_p.from_address(id(connection) + object.__basicsize__).value or 0


def use_as_temporary(folder: str) -> None:
    """SQLite reads TMPDIR only as it is imported."""
    if (module := sys.modules.get("_sqlite3")) is not None:
        with contextlib.suppress(module.Error, UnicodeError), contextlib.closing(module.Connection(":memory:")) as each:
            each.execute("pragma temp_store_directory = '{}'".format(folder.replace("'", "''")))
