"""SQLite refuses to write once a database's path has another inode than the one that it opened.

A file that has been put back or copied does have another. So from then on SQLite is told the number that it knows.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

from ..running import sqlite_vfs

_INODE_OFFSET = 8  # in `struct stat`, on every 64-bit system
_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, use_errno=True)

_told: dict[int, int] = {}  # the number that SQLite gets for each real one. No two get the same
_hooks: list[Any] = []


def translate(earlier: Mapping[int, int]) -> None:
    """`earlier` maps the inode of each open file to the one that it had in the process that was paused."""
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
            inode = ctypes.c_uint64.from_address(status + _INODE_OFFSET)
            inode.value = _told.get(inode.value, inode.value)
        return int(result)

    _hooks.append(hook := _CALL(translated))
    vfs.xSetSystemCall(ctypes.addressof(vfs), name, hook)
