"""git's index has each file's inode and time of change, and a file that has been put back or copied has others.

git would take such a file for a changed one. So each entry that was true of a file is made true of its copy.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import struct
from collections.abc import Callable

from .blockers import Blocker

#: An entry begins with its time of change, its time of modification, its device, its inode and its mode.
_ENTRY = re.compile(rb"(?s)(.{8})(.{12})(.{4})(?=\0\0(?:\x81[\xa4\xed]|\xa0\0))")
_SHARED_INDEX = re.compile(rb"/sharedindex\.[0-9a-f]{40,64}\Z")
_HASHES = ((hashlib.sha1, 20), (hashlib.sha256, 32))


class Indexes:
    def __init__(self, found: dict[bytes, os.stat_result], as_seen: Callable[[bytes], os.stat_result | None]) -> None:
        """`found` has all that is in a folder. git knows each file `as_seen` in a view, with another inode."""
        named = (path for path in found if path.endswith(b"/index") and stat.S_ISREG(found[path].st_mode))
        self._indexes = [path for path in named if b"/.git/" in path or path[:-5] + b"HEAD" in found]
        self._paths: dict[tuple[bytes, bytes], bytes] = {}
        for path, status in found.items() if self._indexes else ():
            if _SHARED_INDEX.search(path):  # a shared index is named by its own hash
                raise Blocker("has a git repository with a split index")
            if not stat.S_ISDIR(status.st_mode):
                self._paths[_identity(as_seen(path) or status)] = path

    def bring_up_to_date(self, seen_at: Callable[[bytes], bytes]) -> None:
        def renewed(entry: re.Match[bytes]) -> bytes:
            if (path := self._paths.get((entry[1], entry[3]))) is None or not os.path.lexists(seen_at(path)):
                return entry[0]
            changed, inode = _identity(os.lstat(seen_at(path)))
            return changed + entry[2] + inode

        for index in map(seen_at, self._indexes):
            if not os.access(index, os.R_OK | os.W_OK):
                continue
            with open(index, "r+b") as file:
                status, old = os.fstat(file.fileno()), file.read()
                if not old.startswith(b"DIRC") or (new := _ENTRY.sub(renewed, old)) == old:
                    continue
                for function, size in _HASHES:
                    if function(old[:-size]).digest() == old[-size:]:
                        new = new[:-size] + function(new[:-size]).digest()
                os.pwrite(file.fileno(), new, 0)
            os.utime(index, ns=(status.st_atime_ns, status.st_mtime_ns))  # git trusts no entry that is as new as it


def _identity(status: os.stat_result) -> tuple[bytes, bytes]:
    seconds, rest = divmod(status.st_ctime_ns, 10**9)
    return struct.pack(">II", seconds % 2**32, rest), struct.pack(">I", status.st_ino % 2**32)
