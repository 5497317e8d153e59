"""Reads a journal, and checks it as it goes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

from isolate._journal.records import (
    ALL_BITS,
    HEAD,
    MAGIC,
    VERSION,
    Executed,
    Header,
    NewHolder,
    Record,
    Sealed,
    decode,
    digest,
)
from isolate._system.shortage import shortage
from isolate.errors import JournalError

_PREAMBLES = [MAGIC + b"%d\n" % version for version in range(VERSION, 0, -1)]


@dataclass
class Extent:
    """The start of a journal, up to some call."""

    size: int
    calls: int
    session: str  # the last holder in the whole file
    sealed: bool


class Reader:
    """Reads up to the last whole record, and raises `JournalError` for anything that isn't just a cut."""

    def __init__(self, path: str | os.PathLike[str], start: int | None = None) -> None:
        """`start` is the size that the journal had when the records that matter were still to come."""
        self.path = os.fspath(path)
        #: Did the last reading end in the middle of a record?
        self.cut_short = False
        try:
            # Non-blocking, so that a named pipe is refused instead of waited on.
            self.file: BinaryIO = open(  # noqa: SIM115
                self.path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
            )
        except OSError as error:
            unopened = JournalError(f"The journal {self.path!r} can't be opened: {error.strerror}.")
            raise shortage(error) or unopened from None
        try:
            self._check_preamble()
            header = next(self._records(), None)
            if not isinstance(header, Header):
                raise JournalError(f"The journal {self.path!r} is cut short before its first record.")
        except BaseException:
            self.file.close()
            raise
        header.recipe = msgspec.structs.replace(header.recipe, seeding=header.seeding)
        self.header = header
        self._start = start or self.file.tell()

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
            if isinstance(record, NewHolder):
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
        if any(known.startswith(line) for known in _PREAMBLES):
            return
        version = line.removeprefix(MAGIC).rstrip(b"\n")
        if line.startswith(MAGIC) and version.isdigit():
            raise JournalError(
                f"The journal {self.path!r} has format version {int(version)}, and this release reads "
                f"up to version {VERSION}. Upgrade isolate."
            )
        raise JournalError(f"{self.path!r} is not an isolate journal.")

    def _records(self) -> Iterator[Record]:
        read, start = self.file.read, self.file.tell()
        while len(head := read(HEAD.size)) == HEAD.size:
            length, complement, checksum = HEAD.unpack(head)
            if length ^ complement != ALL_BITS:
                if not any(head) and self._only_zeros_follow():
                    break  # what a power cut leaves of a write
                raise self._damaged(start)
            if len(payload := read(length)) < length:
                break
            if digest(payload) != checksum:
                raise self._damaged(start)
            try:
                record = decode(payload)
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                raise JournalError(
                    f"The journal {self.path!r} has a whole record at byte {start} that this release can't read "
                    f"({error}). A newer one may have written it: upgrade isolate."
                ) from None
            start += HEAD.size + length
            yield record
        self.cut_short = bool(head)

    def _only_zeros_follow(self) -> bool:
        return not any(block.strip(b"\0") for block in iter(lambda: self.file.read(1 << 16), b""))

    def _damaged(self, offset: int) -> JournalError:
        return JournalError(
            f"The journal {self.path!r} is damaged at byte {offset}. Restore it from a copy, or cut the "
            "file there to keep the steps before it."
        )
