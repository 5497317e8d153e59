"""Appends to a journal, and begins one with the start of another."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable

from msgspec.structs import replace

from isolate._journal.reader import File, Reader
from isolate._journal.records import ALL_BITS, HEAD, PREAMBLE, Header, Record, Sealed, digest, encode, pack, parents_of
from isolate._protocol.messages import Parent
from isolate._system import system

MAX_SIZE = 1 << 30
#: Records of up to this many bytes are copied, since a file that refers to them would take as much disk.
SHORT = 4096
_BLOCK = 4096
_OVERHEAD = 256
_head = HEAD.pack
_urandom = functools.partial(os.urandom)  # out of reach of `seed_entropy`, which replaces the function


class Writer:
    """The one writer of a journal. It locks the file, which also tells retention that it is live."""

    def __init__(self, path: str, *, fsync: bool = False, on_seal: Callable[[], None] = lambda: None) -> None:
        self.path = path
        self._on_seal = on_seal
        #: Of the whole journal, with what it has of its parent.
        self.size = 0
        #: The longest call for which space is set aside.
        self.room = 0
        #: What a record takes besides its call, at most.
        self.overhead = _OVERHEAD
        #: The journal that this one begins with.
        self.parent: Parent | None = None
        self._kept: str | None = None  # its own name among the parents
        self._shift = 0
        self._fsync = fsync
        self.fd = _create(path)

    def start(self, header: Header) -> None:
        """Write the header. A file that is used again is cut back first, which costs half of what a new one does."""
        if self.size:
            os.ftruncate(self.fd, len(PREAMBLE))  # not to nothing, which some file systems answer with a flush
            self.size, self._shift = len(PREAMBLE), 0
        self.parent = header.parent
        self.write(pack(header) if self.size else PREAMBLE + pack(header))
        self.room = -self.size % _BLOCK - self.overhead  # the rest of a block that is begun is ours already

    def start_from(self, source: File, size: int) -> None:
        """Begin with the first `size` bytes of another journal of the same state folder."""
        size = max(size, source.first)
        if size - source.first <= SHORT:
            self._copy(source.fd, size - source.shift)
            self.parent = source.header.parent
        else:
            name = _keep(source.path, source.fd, size - source.shift, fsync=self._fsync)
            self.start(replace(source.header, parent=Parent(name, size)))
        self.size, self._shift, self.room = size, size - self.size, 0

    def start_as_copy(self, reader: Reader, size: int | None = None) -> None:
        """Begin with another journal's records themselves, so that this file needs no other."""
        self.start(replace(reader.header, parent=None))
        for record in reader:
            if size is not None and reader.position > size:
                break
            self.write(pack(record))

    def keep(self) -> Parent:
        """Keep this journal as far as it goes now, whatever becomes of its name."""
        os.fchmod(self.fd, 0o600)  # retention leaves a parent whose inode has just changed
        if self._kept is None or not _is_at(f"{parents_of(os.path.dirname(self.path))}/{self._kept}", self.fd):
            self._kept = _keep(self.path, self.fd, self.size - self._shift, fsync=self._fsync)
        return Parent(self._kept, self.size)

    @property
    def is_parent(self) -> bool:
        """May other journals begin with this file? Then it can't be used again."""
        return self._kept is not None

    def reserve(self, length: int) -> None:
        """Make `room` for a call of `length` bytes, so that a full disk fails it before it is executed."""
        offset = self.size - self._shift
        needed = offset + length + self.overhead
        end = (needed + needed // 8) // _BLOCK * _BLOCK + _BLOCK
        system.reserve(self.fd, offset, end)
        self.room = end - offset - self.overhead

    def append(self, record: Record) -> None:
        """Every call comes through here, so `pack` and the usual case of `write` are written out."""
        length = len(payload := encode(record))
        data = _head(length, length ^ ALL_BITS, digest(payload)) + payload
        if (size := self.size) < MAX_SIZE:
            written = os.write(self.fd, data)
            if written < len(data) or self._fsync:
                self._finish(data, written)
            self.size = size = size + (written := len(data))
            self.room -= written
            if size >= MAX_SIZE:
                self.write(pack(Sealed()))
                self._on_seal()

    def write(self, data: bytes) -> None:
        self._finish(data, 0)
        self.size += len(data)
        self.room -= len(data)

    def _finish(self, data: bytes, written: int) -> None:
        """Write the rest, or else take back what has been written."""
        try:
            while written < len(data):
                written += os.write(self.fd, data[written:])
            if self._fsync:
                system.sync(self.fd)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.fd, self.size - self._shift)
            raise

    def move(self, path: str) -> None:
        try:
            os.rename(self.path, path)
        except FileNotFoundError:  # a cleaner has removed it, and only our descriptor is left
            if os.path.isdir(os.path.dirname(path)):  # or else the next reset tries again
                old, length, self.fd, self.size = self.fd, self.size - self._shift, _create(path), 0
                self._copy(old, length)
                self.size += self._shift
                os.close(old)
        self.path = path
        self.sync_folder()

    def sync_folder(self) -> None:
        if self._fsync:
            _sync_folder_of(self.path)

    def replaced(self) -> bool:
        """Has another worker put a file of its own in this one's place?"""
        return not _is_at(self.path, self.fd)

    def close(self) -> None:
        os.close(self.fd)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        self.close()

    def _copy(self, fd: int, length: int) -> None:
        self.write(PREAMBLE)  # each version reads the records of those before it
        while self.size < length and (data := os.pread(fd, min(1 << 20, length - self.size), self.size)):
            self.write(data)


def in_use(path: str) -> bool:
    """Does a writer hold this file, on this machine or another?"""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def _keep(path: str, fd: int, length: int, *, fsync: bool) -> str:
    """Give an open journal a name in `parents/`, and return that. It is copied only where it can't be linked."""
    if (folder := parents_of(os.path.dirname(path))) == os.path.dirname(path):
        return os.path.basename(path)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    kept = os.path.join(folder, _urandom(12).hex())
    with contextlib.suppress(OSError):
        os.link(path, kept)
        if not _is_at(kept, fd):
            os.unlink(kept)
    if not os.path.exists(kept):
        with contextlib.closing(Writer(kept, fsync=fsync)) as copy:
            copy._copy(fd, length)
    if fsync:
        _sync_folder_of(kept)
    return os.path.basename(kept)


def _create(path: str) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    fcntl.flock(fd, fcntl.LOCK_EX)  # the file is new, so at most `in_use` is ahead of us
    return fd


def _is_at(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except FileNotFoundError:
        return False


def _sync_folder_of(path: str) -> None:
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
