"""Appends to a journal."""

from __future__ import annotations

import contextlib
import fcntl
import os

from isolate._journal.records import PREAMBLE, Header, Record, Sealed, pack
from isolate._system import system

MAX_SIZE = 1 << 30
_BLOCK = 4096
_OVERHEAD = 256  # of a record, beyond its call


class Writer:
    """The one writer of a journal. It locks the file, which also tells retention that it is live."""

    def __init__(self, path: str, *, fsync: bool) -> None:
        self.path = path
        self.size = 0
        self.room = 0  # the longest call for which space is set aside
        self._fsync = fsync
        self.fd = _create(path)

    def start(self, header: Header) -> None:
        """Write the header. A file that is used again is cut back first, which costs half of what a new one does."""
        if self.size:
            os.ftruncate(self.fd, len(PREAMBLE))  # not to nothing, which some file systems answer with a flush
            self.size = len(PREAMBLE)
        self._write(pack(header) if self.size else PREAMBLE + pack(header))
        self.room = -self.size % _BLOCK - _OVERHEAD  # the rest of a block that is begun is ours already

    def copy(self, fd: int, end: int) -> None:
        """Append another journal's bytes, from this one's present size up to `end`."""
        if not self.size:
            self._write(PREAMBLE)  # each version reads the records of those before it
        while self.size < end and (data := os.pread(fd, min(1 << 20, end - self.size), self.size)):
            self._write(data)

    def cut(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self.size, self.room = size, 0

    def reserve(self, length: int) -> None:
        """Make `room` for a call of `length` bytes, so that a full disk fails it before it is executed."""
        needed = self.size + length + _OVERHEAD
        end = (needed + needed // 8) // _BLOCK * _BLOCK + _BLOCK
        system.reserve(self.fd, self.size, end)
        self.room = end - self.size - _OVERHEAD

    def append(self, record: Record) -> bool:
        """Return True if this record is the last that there is room for."""
        if self.size < MAX_SIZE:
            self._write(pack(record))
            if self.size >= MAX_SIZE:
                self._write(pack(Sealed()))
                return True
        return False

    def move(self, path: str) -> None:
        try:
            os.rename(self.path, path)
        except FileNotFoundError:  # a cleaner has removed it, and only our descriptor is left
            if os.path.isdir(os.path.dirname(path)):  # or else the next reset tries again
                old, size, self.fd, self.size = self.fd, self.size, _create(path), 0
                self.copy(old, size)
                os.close(old)
        self.path = path
        self.sync_folder()

    def sync_folder(self) -> None:
        if self._fsync:
            folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def replaced(self) -> bool:
        """Has another worker put its own copy in this file's place?"""
        return os.fstat(self.fd).st_nlink == 0

    def fileno(self) -> int:
        return self.fd

    def close(self) -> None:
        os.close(self.fd)

    def _write(self, data: bytes) -> None:
        try:
            written = os.write(self.fd, data)
            while written < len(data):
                written += os.write(self.fd, data[written:])
            if self._fsync:
                os.fdatasync(self.fd)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.fd, self.size)
            raise
        self.size += written
        self.room -= written


def _create(path: str) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    fcntl.flock(fd, fcntl.LOCK_EX)  # the file is new, so at most `in_use` is ahead of us
    return fd


def in_use(path: str) -> bool:
    """Does a writer hold this file, on this machine or another?"""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
