"""Reads a journal, and checks it as it goes."""

from __future__ import annotations

import contextlib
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
    External,
    Header,
    NewHolder,
    Record,
    Sealed,
    decode,
    digest,
    parents_of,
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
    session: str | None  # the last holder in all that was read
    folder: str | None  # as it was seen at that call
    sealed: bool = False


class Reader:
    """Reads up to the last whole record, and raises `JournalError` for anything that isn't just a cut.

    A journal that has a parent reads as if it began with the parent's records, and its sizes count those too.
    """

    def __init__(self, path: str | os.PathLike[str], start: int | None = None) -> None:
        """`start` is the size that the journal had when the records that matter were still to come."""
        self.file = File(os.fspath(path))
        self.path, self.header = self.file.path, self.file.header
        #: The end of the record that was read last.
        self.position = self.file.first
        self._start = start or 0

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.file.close()

    @property
    def cut_short(self) -> bool:
        """Did the last reading end in the middle of a record?"""
        return self.file.cut_short

    def __iter__(self) -> Iterator[Record]:
        """Yield the records after the header."""
        for path, end in reversed(list(self._ancestors())):
            with contextlib.closing(File(path)) as ancestor:
                self.position = max(self._start, ancestor.first)
                records = ancestor.records(self.position)
                while self.position < end:
                    if (found := next(records, None)) is None:
                        raise JournalError(f"The journal {path!r}, with which {self.path!r} begins, is cut short.")
                    record, self.position = found
                    yield record
        for record, end in self.file.records(max(self._start, self.file.first)):
            self.position = end
            yield record

    def extent(self, calls: int | None = None) -> Extent:
        """Check the whole journal, and measure it up to its first `calls` calls."""
        extent = Extent(self._start, 0, None if self._start else self.header.session, self.header.folder)
        within = True
        for record in self:
            if isinstance(record, NewHolder):
                extent.session, extent.folder = record.session, record.folder if within else extent.folder
            elif isinstance(record, Sealed):
                extent.sealed = True
            elif isinstance(record, Executed | External) and extent.calls != calls:
                if isinstance(record, External):
                    continue  # it counts only with its call
                extent.calls += 1
            else:
                within = False
            if within:
                extent.size = self.position
        return extent

    def _ancestors(self) -> Iterator[tuple[str, int]]:
        """Yield the files that have records after the start, latest first, each with the size that counts."""
        parent, folder = self.header.parent, parents_of(os.path.dirname(self.path))
        while parent is not None and parent.size > self._start:
            if not os.path.exists(path := os.path.join(folder, parent.name)):
                raise JournalError(
                    f"The journal {self.path!r} begins with {path!r}, which is missing. Keep the whole state folder, "
                    "or copy one journal out of it with `isolate replay JOURNAL --copy-to FILE`."
                )
            yield path, (size := parent.size)
            with contextlib.closing(File(path)) as file:
                if (parent := file.header.parent) is not None and parent.size >= size:
                    raise JournalError(f"The journal {path!r} is damaged: it begins with itself.")


class File:
    """One file of a journal. A place in it is given as the size of the whole journal up to there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.cut_short = False
        #: How much larger a size is than its offset in this file.
        self.shift = 0
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe is refused, and not waited on
        except OSError as error:
            raise self._unreadable(error) from None
        try:
            self._first_block = self._read(0, _BLOCK)  # which is all of most journals
            header, end = next(self.records(self._check_preamble()), (None, 0))
            if not isinstance(header, Header):
                raise JournalError(f"The journal {path!r} is cut short before its first record.")
        except BaseException:
            self.close()
            raise
        if header.spec.seeding != header.seeding:
            header.spec = msgspec.structs.replace(header.spec, seeding=header.seeding)
        self.header = header
        #: The place of its first record after the header.
        self.first = end if header.parent is None else header.parent.size
        self.shift = self.first - end

    def close(self) -> None:
        os.close(self.fd)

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

    def records(self, start: int) -> Iterator[tuple[Record, int]]:
        """Yield each record from that place on, with the place of its end."""
        block, offset, at = self._first_block, 0, start - self.shift  # the block's offset, and ours in the block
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
            at = end
            yield record, offset + end + self.shift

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
