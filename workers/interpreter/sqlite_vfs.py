"""The table of functions through which Python's SQLite reaches the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, use_errno=True)

Identity = tuple[int, int]  # a device and an inode, with which `struct stat` begins on every 64-bit Linux

_told: dict[Identity, Identity] = {}  # what SQLite gets for each real one. No two get the same
_hooks: list[Any] = []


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


# SQLite refuses to write once a database's path has another inode than the one that it opened.
#
# A file that has been put back or copied does have another. So from then on SQLite is told the number that it knows.


def translate(files: list[tuple[os.stat_result, os.stat_result]]) -> None:
    """`files` has the status of each open file, and the one that it had in the process that was paused."""
    earlier = {(now.st_dev, now.st_ino): (then.st_dev, then.st_ino) for now, then in files}
    if "_sqlite3" not in sys.modules:
        return
    known = {now: _told.get(then, then) for now, then in earlier.items()}
    # A new file may get a number that SQLite has for an old one, and is then given one of those left over.
    taken, spare = set(known.values()) - known.keys(), known.keys() - set(known.values())
    _told.clear()
    _told.update({real: told for real, told in (*known.items(), *zip(taken, spare, strict=False)) if real != told})
    if _told and not _hooks:
        _hook(b"stat")
        _hook(b"fstat")


def _hook(name: bytes) -> None:
    vfs = default()
    original = _CALL(vfs.xGetSystemCall(ctypes.addressof(vfs), name))

    def translated(file: int | None, status: int) -> int:
        if not (result := original(file, status)):
            numbers = (ctypes.c_uint64 * 2).from_address(status)
            numbers[0], numbers[1] = _told.get(real := (numbers[0], numbers[1]), real)
        return int(result)

    _hooks.append(hook := _CALL(translated))
    vfs.xSetSystemCall(ctypes.addressof(vfs), name, hook)
