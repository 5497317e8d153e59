"""git's index has each file's inode and time of change, and a file that has been put back or copied has others.

git would take such a file for a changed one. So each entry that was true of a file is made true of its copy.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import struct

_INDEX = re.compile(rb"(?:^|/)\.git/(?:(?:modules|worktrees)/.*/)?index\Z")
#: An entry begins with its time of change, its time of modification, its device, its inode and its mode.
_ENTRY = re.compile(rb"(?s)(.{8})(.{12})(.{4})(?=\0\0(?:\x81[\xa4\xed]|\xa0\0))")
_HASHES = ((hashlib.sha1, 20), (hashlib.sha256, 32))


class Indexes:
    def __init__(self, found: dict[bytes, os.stat_result]) -> None:
        """`found` has the status of all that is in a folder, as it is saved."""
        named = (path for path in found if path.endswith(b"/index") and stat.S_ISREG(found[path].st_mode))
        self._indexes = list(filter(_INDEX.search, named))
        self._paths = {_identity(status): path for path, status in found.items()} if self._indexes else {}

    def bring_up_to_date(self, root: bytes) -> None:
        def renewed(entry: re.Match[bytes]) -> bytes:
            if (path := self._paths.get((entry[1], entry[3]))) is None:
                return entry[0]
            changed, inode = _identity(os.lstat(root + path))
            return changed + entry[2] + inode

        for index in (root + path for path in self._indexes):
            if not os.access(index, os.R_OK | os.W_OK):
                continue
            with open(index, "r+b") as file:
                status, old = os.fstat(file.fileno()), file.read()
                if (new := _ENTRY.sub(renewed, old)) == old:
                    continue
                for function, size in _HASHES:
                    if function(old[:-size]).digest() == old[-size:]:
                        new = new[:-size] + function(new[:-size]).digest()
                os.pwrite(file.fileno(), new, 0)
            os.utime(index, ns=(status.st_atime_ns, status.st_mtime_ns))  # git trusts no entry that is as new as it


def _identity(status: os.stat_result) -> tuple[bytes, bytes]:
    seconds, rest = divmod(status.st_ctime_ns, 10**9)
    return struct.pack(">II", seconds % 2**32, rest), struct.pack(">I", status.st_ino % 2**32)
