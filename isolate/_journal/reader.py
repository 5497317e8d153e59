"""Reads a journal, and checks it as it goes."""

from __future__ import annotations

import errno
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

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
from isolate.errors import IsolateError, JournalError

_PREAMBLES = [MAGIC + b"%d\n" % version for version in range(VERSION, 0, -1)]
_BLOCK = 64 << 10
_HEAD_SIZE = HEAD.size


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
        #: The end of the record that was read last.
        self.position = 0
        try:
            self.fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe is refused, and not waited on
        except OSError as error:
            raise self._unreadable(error) from None
        try:
            self._first_block = self._read(0, _BLOCK)  # which is all of most journals
            header = next(self._records(self._check_preamble()), None)
            if not isinstance(header, Header):
                raise JournalError(f"The journal {self.path!r} is cut short before its first record.")
        except BaseException:
            os.close(self.fd)
            raise
        if header.recipe.seeding != header.seeding:
            header.recipe = msgspec.structs.replace(header.recipe, seeding=header.seeding)
        self.header = header
        self._start = start or self.position

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        os.close(self.fd)

    def __iter__(self) -> Iterator[Record]:
        """Yield the records after the header."""
        return self._records(self._start)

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
                extent.size = self.position
        return extent

    def _check_preamble(self) -> int:
        """Return its length."""
        first = self._first_block[:64]
        line = first[: first.find(b"\n") + 1] or first
        if any(known.startswith(line) for known in _PREAMBLES):
            return len(line)
        version = line.removeprefix(MAGIC).rstrip(b"\n")
        if line.startswith(MAGIC) and version.isdigit():
            raise JournalError(
                f"The journal {self.path!r} has format version {int(version)}, and this release reads "
                f"up to version {VERSION}. Upgrade isolate."
            )
        raise self._not_a_journal()

    def _records(self, start: int) -> Iterator[Record]:
        block, offset, at = self._first_block, 0, start  # the block's place in the file, and ours in the block
        while True:
            end = body = at + _HEAD_SIZE
            if body <= len(block):
                length, complement, checksum = HEAD.unpack_from(block, at)
                if length ^ complement != ALL_BITS:
                    if self._only_zeros_from(offset + at):
                        self.cut_short = True  # it is what a power cut leaves of a write
                        return
                    raise self._damaged(offset + at)
                end += length
            if end > len(block):
                offset, needed = offset + at, end - at
                block, at = self._read(offset, max(needed, _BLOCK)), 0
                if len(block) >= needed:
                    continue
                self.cut_short = bool(block)
                return
            if digest(payload := block[body:end]) != checksum:
                raise self._damaged(offset + at)
            try:
                record = decode(payload)
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                raise JournalError(
                    f"The journal {self.path!r} has a whole record at byte {offset + at} that this release can't read "
                    f"({error}). A newer one may have written it: upgrade isolate."
                ) from None
            self.position, at = offset + end, end
            yield record

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self.fd, size, offset)
        except OSError as error:
            raise self._not_a_journal() if error.errno == errno.ESPIPE else self._unreadable(error) from None

    def _only_zeros_from(self, offset: int) -> bool:
        blocks = (self._read(start, _BLOCK) for start in itertools.count(offset, _BLOCK))
        return not any(block.strip(b"\0") for block in itertools.takewhile(bool, blocks))

    def _not_a_journal(self) -> JournalError:
        return JournalError(f"{self.path!r} is not an isolate journal.")

    def _unreadable(self, error: OSError) -> IsolateError:
        return shortage(error) or JournalError(f"The journal {self.path!r} can't be opened: {error.strerror}.")

    def _damaged(self, offset: int) -> JournalError:
        return JournalError(
            f"The journal {self.path!r} is damaged at byte {offset}. Restore it from a copy, or cut the "
            "file there to keep the steps before it."
        )
