"""Appends to a journal through a mapping of its end, and begins one with the start of another."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import mmap
import os
import struct
from typing import Any

from msgspec.structs import replace

from isolate._journal.reader import File, Reader
from isolate._journal.records import (
    ALL_BITS,
    END,
    HEAD,
    PREAMBLE,
    VERSION,
    WHOLE,
    Header,
    Record,
    digest,
    encode,
    pack,
    parents_of,
)
from isolate._protocol.messages import Parent
from isolate._system import errands, system

#: A journal goes on in a new file once it has so many bytes in one.
MAX_FILE = 256 << 20
#: Records of up to this many bytes are copied, since a file that refers to them would take as much disk.
SHORT = 4096
_PAGE = mmap.ALLOCATIONGRANULARITY
_LEAST_SPARE, _MOST_SPARE = 4 << 10, 64 << 10  # that is set aside beyond what is needed
_PIECE = 1 << 20
_head = struct.Struct(f"<B{HEAD.format[1:]}").pack  # with the state before it
_urandom = functools.partial(os.urandom)  # out of reach of `seed_entropy`, which replaces the function


class Writer:
    """The one writer of a journal. It locks the file, which also tells retention that it is live.

    The file is longer than its records, by zeros that have been written. So a store into them can't find the disk full.
    """

    def __init__(self, path: str, *, fsync: bool = False) -> None:
        self.path = path
        #: How many more bytes the mapping has.
        self.room = 0
        #: The journal that this one begins with.
        self.parent: Parent | None = None
        self._kept: str | None = None  # this journal's own name among the parents
        self._shift = 0  # how much larger a size is than its offset in this file
        self._zeros_end = 0  # as an offset
        self._window: Any = None  # a mapping of the file's end, whose position is that of the next record
        self._window_start = 0  # as an offset. With no window, it is the length
        self._fsync = fsync
        self.fd = _create(path)

    @property
    def length(self) -> int:
        """Of this file's own records."""
        return self._window_start + (0 if self._window is None else self._window.tell())

    @property
    def size(self) -> int:
        """Of the whole journal, with what it has of its parent."""
        return self.length + self._shift

    def start(self, header: Header) -> None:
        self.parent = header.parent
        self._write(PREAMBLE + pack(header))

    def start_from(self, source: File, size: int) -> None:
        """Begin with the first `size` bytes of another journal of the same state folder."""
        size = max(size, source.first)
        if size - source.first <= SHORT and source.version == VERSION:
            self._copy(source.fd, size - source.shift)
            self.parent = source.header.parent
        else:
            name = keep(source.path, source.fd, size - source.shift, fsync=self._fsync)
            self.start(replace(source.header, parent=Parent(name, size)))
        self._shift = size - self.length

    def start_as_copy(self, reader: Reader, size: int | None = None) -> None:
        """Begin with another journal's records themselves, so that this file needs no other."""
        self.start(replace(reader.header, parent=None))
        for record in reader:
            if size is not None and reader.position > size:
                break
            self.append(record)

    def append(self, record: Record) -> None:
        """A kill at any moment leaves all of it, or what reads as none of it, since its first byte comes last."""
        payload = encode(record)
        length = len(payload)
        data = _head(0, length, length ^ ALL_BITS, digest(payload)) + payload + END
        window = self._window if len(data) <= self.room else self.reserve(len(data))
        at = window.tell()
        self.room -= window.write(data)
        window[at] = WHOLE
        if self._fsync:
            window.flush()
            system.sync(self.fd)

    def reserve(self, needed: int) -> mmap.mmap:
        """Make so much `room`, or raise `OSError`. Ahead of a call, this lets a full disk fail it unexecuted."""
        length = self.length
        if length + needed > self._zeros_end:
            spare = min(max(length // 4, _LEAST_SPARE), _MOST_SPARE)
            self._write_zeros((length + needed + spare) // _PAGE * _PAGE + _PAGE)
        self.unmap()
        start = length // _PAGE * _PAGE
        self._window = mmap.mmap(self.fd, self._zeros_end - start, offset=start)
        self._window.seek(length - start)
        self._window_start, self.room = start, self._zeros_end - length
        return self._window  # type: ignore[no-any-return]

    def unmap(self) -> None:
        """Hold no mapping until the next record, so that none is taken for the environment's, or goes into a fork."""
        if self._window is not None:
            self._window_start = self.length
            self._window.close()
        self._window, self.room = None, 0

    def mark(self, place: int, state: int) -> None:
        """Change the first byte of the record at this place."""
        offset = place - self._shift
        if self._window is not None and offset >= self._window_start:
            self._window[offset - self._window_start] = state
        else:
            os.pwrite(self.fd, bytes([state]), offset)

    def keep(self) -> Parent:
        """Keep this journal as far as it goes now, whatever becomes of its name."""
        os.fchmod(self.fd, 0o600)  # retention leaves a parent whose inode has just changed
        if self._kept is None or not _is_at(f"{parents_of(os.path.dirname(self.path))}/{self._kept}", self.fd):
            self._kept = keep(self.path, self.fd, self.length, fsync=self._fsync)
        return Parent(self._kept, self.size)

    def move(self, path: str) -> None:
        try:
            errands.run("rename", self.path, path)
        except FileNotFoundError:  # a cleaner has removed it, and only our descriptor is left
            if errands.exists(os.path.dirname(path)):  # or else the next reset tries again
                self.unmap()
                old, length, self.fd = self.fd, self.length, _create(path)
                self._window_start = 0
                self._copy(old, length)
                os.close(old)
        self.path = path
        self.sync_folder()

    def sync_folder(self) -> None:
        if self._fsync:
            _sync_folder_of(self.path)

    def replaced(self) -> bool:
        """Has another worker put a file of its own in this one's place?"""
        return not _is_at(self.path, self.fd)

    def let_go(self) -> None:
        """Close it and change nothing, as a fork of its writer must."""
        self.unmap()
        os.close(self.fd)

    def close(self) -> None:
        """Give back the room that wasn't used."""
        self.unmap()
        with contextlib.suppress(OSError):  # zeros at the end do no harm
            os.ftruncate(self.fd, self.length)
        os.close(self.fd)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            errands.run("unlink", self.path)
        self.let_go()

    def _write(self, data: bytes) -> None:
        """Write the start of a file, before any of it is mapped."""
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.fd, rest, self.length)
            self._window_start += written
            rest = rest[written:]
        self._zeros_end = self.length
        if self._fsync:
            system.sync(self.fd)

    def _write_zeros(self, end: int) -> None:
        while self._zeros_end < end:
            self._zeros_end += os.pwrite(self.fd, bytes(min(end - self._zeros_end, _PIECE)), self._zeros_end)

    def _copy(self, fd: int, length: int) -> None:
        while self.length < length and (data := os.pread(fd, min(_PIECE, length - self.length), self.length)):
            self._write(data)


def new_name() -> str:
    return _urandom(12).hex()


def in_use(path: str) -> bool:
    """Does a writer hold this file, on this machine or another?"""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def trim(path: str) -> None:
    """Give back the room that a writer had set aside when it was killed."""
    # The file may be gone, or have a new writer.
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if file.read(len(PREAMBLE)) != PREAMBLE:
            return
        end, tail = os.fstat(file.fileno()).st_size, b""
        while not tail:
            start = max(0, end - _PIECE)
            tail = os.pread(file.fileno(), end - start, start).rstrip(b"\0")
            end = start
        if tail.endswith(END):  # as every record does
            file.truncate(start + len(tail))


def append_to_finished(reader: Reader, record: Record, *, fsync: bool) -> None:
    """Add a record to a journal that has no writer, and that has been read to its end."""
    with open(reader.path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(file.seek(max(reader.position, reader.file.first) - reader.file.shift))
        file.write(pack(record))
        file.flush()
        if fsync:
            system.sync(file.fileno())


def keep(path: str, fd: int, length: int, *, fsync: bool) -> str:
    """Give an open journal a name in `parents/`, and return that. It is copied only where it can't be linked."""
    if (folder := parents_of(os.path.dirname(path))) == os.path.dirname(path):
        return os.path.basename(path)
    errands.run("make_folder", folder)
    kept = os.path.join(folder, new_name())
    with contextlib.suppress(OSError):
        errands.run("link", path, kept)
        if not _is_at(kept, fd):
            errands.run("unlink", kept)
    if not errands.exists(kept):
        with contextlib.closing(Writer(kept, fsync=fsync)) as copy:
            copy._copy(fd, length)
    if fsync:
        _sync_folder_of(kept)
    return os.path.basename(kept)


def _create(path: str) -> int:
    fd: int = errands.run("open", path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    fcntl.flock(fd, fcntl.LOCK_EX)  # the file is new, so at most `in_use` or `trim` is ahead of us
    return fd


def _is_at(path: str, fd: int) -> bool:
    status = os.fstat(fd)
    return bool(errands.run("identify", path) == [status.st_dev, status.st_ino])


def _sync_folder_of(path: str) -> None:
    folder = errands.run("open", os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
