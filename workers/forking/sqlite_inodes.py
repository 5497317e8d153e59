"""SQLite refuses to write once a database's path has another inode than the one that it opened.

A file that has been put back or copied does have another. So from then on SQLite is told the number that it knows.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from ..running import sqlite_vfs

_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, use_errno=True)

Identity = tuple[int, int]  # a device and an inode, with which `struct stat` begins on every 64-bit Linux

_told: dict[Identity, Identity] = {}  # what SQLite gets for each real one. No two get the same
_hooks: list[Any] = []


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
    vfs = sqlite_vfs.default()
    original = _CALL(vfs.xGetSystemCall(ctypes.addressof(vfs), name))

    def translated(file: int | None, status: int) -> int:
        if not (result := original(file, status)):
            numbers = (ctypes.c_uint64 * 2).from_address(status)
            numbers[0], numbers[1] = _told.get(real := (numbers[0], numbers[1]), real)
        return int(result)

    _hooks.append(hook := _CALL(translated))
    vfs.xSetSystemCall(ctypes.addressof(vfs), name, hook)
