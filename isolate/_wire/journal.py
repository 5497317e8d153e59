"""The journal: an append-only file of a worker's calls, each with digests of its result.

`docs/journals.md` gives the format. Released journals must open for ever: add fields last, with defaults.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from isolate._wire import linux
from isolate._wire.protocol import Recipe, decode_call
from isolate.errors import JournalError

VERSION = 1
SUFFIX = ".journal"
MAX_SIZE = 1 << 30

digest = xxh3_64_intdigest

_MAGIC = b"isolate journal "
_PREAMBLE = _MAGIC + b"%d\n" % VERSION
# A record's length, its complement and the payload's checksum. The complement tells a damaged length from
# a record that was cut short.
_HEAD = struct.Struct("<IIQ")
_ALL_BITS = 0xFFFFFFFF
_BLOCK = 4096
_OVERHEAD = 256  # of a record, beyond its call


class Header(Struct, tag=0, array_like=True):
    recipe: Recipe
    seed: int  # the one that the environment was built under
    replayable: bool
    versions: dict[str, str]
    owner: str
    session: str
    local: bool


class Executed(Struct, tag=1, array_like=True):
    call: Raw
    # A step: digests of observation, reward and info, then terminated and truncated. A value: its digest.
    # A failure: the name of what was raised.
    outcome: tuple[int, int, int, bool, bool] | int | str


class Handover(Struct, tag=2, array_like=True):
    """From here on another session holds the episode. A fork also has an id of its own."""

    session: str
    local: bool
    episode_id: str


class Fatal(Struct, tag=3, array_like=True):
    """The call in which the worker died. It ends the copy that is kept of a crash."""

    call: Raw
    reason: str


class Sealed(Struct, tag=4, array_like=True):
    """The journal reached `MAX_SIZE`, and the episode went on without it."""


Record = Header | Executed | Handover | Fatal | Sealed

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


def path_of(folder: str, owner: str, episode_id: str) -> str:
    """Name the file by a hash, since an episode id is any text."""
    return os.path.join(folder, hashlib.sha256(_encode((owner, episode_id))).hexdigest()[:32] + SUFFIX)


def draft_of(folder: str, session: str) -> str:
    """Name the journal of a session that has been called but not yet reset."""
    return os.path.join(folder, f"{session}.draft")


def pack(record: Record) -> bytes:
    payload = _encode(record)
    return _HEAD.pack(len(payload), len(payload) ^ _ALL_BITS, digest(payload)) + payload


@dataclass
class Extent:
    """The start of a journal, up to some call."""

    size: int
    calls: int
    session: str  # the last holder in the whole file
    sealed: bool


class Reader:
    """Reads up to the last whole record, and raises `JournalError` for anything that isn't just a cut."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        try:
            # Non-blocking, so that a named pipe is refused instead of waited on.
            self.file: BinaryIO = open(  # noqa: SIM115
                self.path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
            )
        except OSError as error:
            raise JournalError(f"The journal {self.path!r} can't be opened: {error.strerror}.") from None
        try:
            self._check_preamble()
            header = next(self._records(), None)
            if not isinstance(header, Header):
                raise JournalError(f"The journal {self.path!r} is cut short before its first record.")
        except BaseException:
            self.file.close()
            raise
        self.header = header
        self._start = self.file.tell()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.file.close()

    def __iter__(self) -> Iterator[Record]:
        """Yield the records after the header."""
        self.file.seek(self._start)
        return self._records()

    def extent(self, calls: int | None = None) -> Extent:
        """Check the whole file, and measure it up to its first `calls` calls."""
        extent = Extent(self._start, 0, self.header.session, sealed=False)
        within = True
        for record in self:
            if isinstance(record, Handover):
                extent.session = record.session
            elif isinstance(record, Sealed):
                extent.sealed = True
            elif isinstance(record, Executed) and extent.calls != calls:
                extent.calls += 1
            else:
                within = False
            if within:
                extent.size = self.file.tell()
        return extent

    def _check_preamble(self) -> None:
        line = self.file.readline(64) if self.file.seekable() else b"a stream"
        if line == _PREAMBLE or _PREAMBLE.startswith(line):
            return
        version = line.removeprefix(_MAGIC).rstrip(b"\n")
        if line.startswith(_MAGIC) and version.isdigit():
            raise JournalError(
                f"The journal {self.path!r} has format version {int(version)}, and this release reads "
                f"version {VERSION}. Upgrade isolate."
            )
        raise JournalError(f"{self.path!r} is not an isolate journal.")

    def _records(self) -> Iterator[Record]:
        while len(head := self.file.read(_HEAD.size)) == _HEAD.size:
            start = self.file.tell() - _HEAD.size
            length, complement, checksum = _HEAD.unpack(head)
            if length ^ complement != _ALL_BITS:
                if not any(head) and self._only_zeros_follow():
                    return  # what a power cut leaves of a write
                raise self._damaged(start)
            if len(payload := self.file.read(length)) < length:
                return
            if digest(payload) != checksum:
                raise self._damaged(start)
            try:
                record = _decode(payload)
                if isinstance(record, Executed | Fatal):
                    decode_call(record.call)
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                raise JournalError(
                    f"The journal {self.path!r} has a whole record at byte {start} that this release can't read "
                    f"({error}). A newer one may have written it: upgrade isolate."
                ) from None
            yield record

    def _only_zeros_follow(self) -> bool:
        return not any(block.strip(b"\0") for block in iter(lambda: self.file.read(1 << 16), b""))

    def _damaged(self, offset: int) -> JournalError:
        return JournalError(
            f"The journal {self.path!r} is damaged at byte {offset}. Restore it from a copy, or cut the "
            "file there to keep the steps before it."
        )


class Writer:
    """The one writer of a journal. It locks the file, which also tells retention that it is live."""

    def __init__(self, path: str, *, fsync: bool) -> None:
        self.path = path
        self.size = 0
        self.room = 0  # the longest call for which space is set aside
        self._fsync = fsync
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(self.fd, fcntl.LOCK_EX)  # the file is new, so at most `in_use` is ahead of us

    def start(self, header: Header) -> None:
        self._write(_PREAMBLE + pack(header))

    def copy(self, fd: int, end: int) -> None:
        """Append another journal's bytes, from this one's present size up to `end`."""
        while self.size < end and (data := os.pread(fd, min(1 << 20, end - self.size), self.size)):
            self._write(data)

    def reserve(self, length: int) -> None:
        """Make `room` for a call of `length` bytes, so that a full disk fails it before it is executed."""
        needed = self.size + length + _OVERHEAD
        end = (needed + needed // 8) // _BLOCK * _BLOCK + _BLOCK
        linux.reserve(self.fd, self.size, end)
        self.room = end - self.size - _OVERHEAD

    def append(self, record: Record) -> None:
        if self.size < MAX_SIZE:
            self._write(pack(record))
            if self.size >= MAX_SIZE:
                self._write(pack(Sealed()))

    def move(self, path: str) -> None:
        os.rename(self.path, path)
        self.path = path
        if self._fsync:
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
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


def in_use(path: str) -> bool:
    """Does a writer hold this file, on this machine or another?"""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
