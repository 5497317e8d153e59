"""Reads a journal, and checks it as it goes."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from isolate._journal.records import (
    ALL_BITS,
    END,
    GONE,
    HEAD,
    MAGIC,
    SERIES,
    VERSION,
    WHOLE,
    Episode,
    Executed,
    External,
    Header,
    NewHolder,
    Record,
    Sealed,
    Tagged,
    decode,
    digest,
    parents_of,
)
from isolate._protocol.messages import Parent
from isolate._system import errands
from isolate._system.shortage import shortage
from isolate.errors import IsolateError, JournalError

_PREAMBLES = {version: MAGIC + b"%d\n" % version for version in range(VERSION, 0, -1)}
_BLOCK = 64 << 10


@dataclass
class Extent:
    """The start of a journal, up to some call."""

    size: int
    calls: int
    session: str | None  # the last holder in all that was read
    folder: str | None  # as it was seen at that call
    sealed: bool = False
    before_next: int = 0  # the journal's size with the external results that the next call has had


class Reader:
    """Reads up to the last whole record, and raises `JournalError` for anything that isn't just a cut.

    A journal that has a parent reads as if it began with the parent's records, and its sizes count those too.
    """

    def __init__(self, path: str | os.PathLike[str], start: int | None = None, *, fd: int | None = None) -> None:
        """`start` is the size that the journal had when the records that matter were still to come.

        An episode of a series is read at its address, `PATH#PLACE`. With `fd`, the file needn't have its name any more.
        """
        self.path = os.fspath(path)
        #: `place` is where its episode is in a series, or else 0.
        file, self.place = split_address(self.path)
        self.file = File(file, fd)
        self.header = self.file.header
        self._start = start or 0
        try:
            if self.place:
                self._enter_episode()
        except BaseException:
            self.file.close()
            raise
        #: The end of the record that was read last.
        self.position = max(self._start, self.file.first) if self.place else self.file.first

    def _enter_episode(self) -> None:
        episode, self._start = next(self.file.records(self.place), (None, 0))
        if not isinstance(episode, Episode):
            raise JournalError(f"No episode begins at {self.path!r}.")
        self.header = replace(self.header, seed=episode.seed, session=episode.session, local=episode.local)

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
        yield from self.own_records()

    def own_records(self) -> Iterator[Record]:
        """Yield those that aren't its parent's."""
        for record, end in self.file.records(max(self._start, self.file.first)):
            if type(record) is Episode:
                if self.place:
                    return
                raise JournalError(
                    f"{self.path!r} is a series of many episodes. `isolate show` says where one's journal is."
                )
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
            elif isinstance(record, External):
                if within:
                    extent.before_next = self.position
                continue  # an external result counts only with its call
            elif isinstance(record, Executed) and extent.calls != calls:
                extent.calls += 1
            elif not isinstance(record, Tagged):
                within = False
            if within:
                extent.size = extent.before_next = self.position
        return extent

    def path_of(self, ancestor: Parent) -> str:
        if not errands.exists(path := os.path.join(parents_of(os.path.dirname(self.path)), ancestor.name)):
            raise JournalError(
                f"The journal {self.path!r} begins with {path!r}, which is missing. Keep the whole state folder, "
                "or copy one journal out of it with `isolate replay JOURNAL --copy-to FILE`."
            )
        return path

    def _ancestors(self) -> Iterator[tuple[str, int]]:
        """Yield the files that have records after the start, latest first, each with the size that counts."""
        parent = self.header.parent
        while parent is not None and parent.size > self._start:
            yield (path := self.path_of(parent)), (size := parent.size)
            with contextlib.closing(File(path)) as file:
                if (parent := file.header.parent) is not None and parent.size >= size:
                    raise JournalError(f"The journal {path!r} is damaged: it begins with itself.")


class File:
    """One file of a journal. A place in it is given as the size of the whole journal up to there."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        self.path = path
        self.cut_short = False
        self.version = VERSION
        #: That of the record that was read last.
        self.state = WHOLE
        #: How much larger a size is than its offset in this file.
        self.shift = 0
        try:
            # A named pipe is refused, and not waited on.
            self.fd = errands.run("open", path, os.O_RDONLY | os.O_NONBLOCK) if fd is None else os.dup(fd)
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
            header.spec = replace(header.spec, seeding=header.seeding)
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
        for number, known in _PREAMBLES.items():
            if known.startswith(line):
                self.version = number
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
        edge = 1 if self.version > 3 else 0  # the bytes of a record's state, and those of its end
        block, offset, at = self._first_block, 0, start - self.shift  # the block's offset, and ours in the block
        asked = 0  # for how many bytes, if the block was read for this very record
        while True:
            payload, needed = self._payload(block, at, edge)
            if payload is not None:
                record = self._decode(payload, offset + at)
                at, asked = at + needed, 0
                yield record, offset + at + self.shift
            elif needed > asked:  # the block may end too soon, or be older than what a live writer has stored
                offset, at, asked = offset + at, 0, max(needed, _BLOCK)
                block = self._read(offset, asked)
            else:
                self._check_end(block, offset, needed, edge)
                return

    def _payload(self, block: bytes, at: int, edge: int) -> tuple[bytes | None, int]:
        """Return the payload of the record there, if that is whole and sound, and the bytes that it seems to take."""
        body = at + edge + HEAD.size
        if body > len(block):
            return None, body - at
        length, complement, checksum = HEAD.unpack_from(block, at + edge)
        if length ^ complement != ALL_BITS:
            return None, body - at
        end = body + length
        payload = block[body:end]
        sound = len(payload) == length and digest(payload) == checksum
        if edge:
            self.state = block[at]
            sound = sound and self.state in (WHOLE, GONE) and block[end : end + 1] == END
        return payload if sound else None, end + edge - at

    def _check_end(self, block: bytes, offset: int, needed: int, edge: int) -> None:
        """The block starts with no sound record. Raise, unless that is what a kill or a power cut may leave."""
        if edge and block[:1] == b"\0":  # here is the room that its writer had set aside
            self.cut_short = not self._only_zeros_from(offset)
        elif len(block) < needed:
            self.cut_short = bool(block)
        elif self._only_zeros_from(offset + needed - 1 if edge else offset):
            self.cut_short = True
        else:
            raise self._damaged(offset)

    def _decode(self, payload: bytes, offset: int) -> Record:
        try:
            return decode(payload)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise JournalError(
                f"The journal {self.path!r} has a whole record at byte {offset} that this release can't read "
                f"({error}). A newer one may have written it: upgrade isolate."
            ) from None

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


def split_address(address: str) -> tuple[str, int]:
    """Return the path of a journal's file, and the place of its episode there if the file is a series, or else 0."""
    path, _, place = address.rpartition("#")
    return (path, int(place)) if path.endswith(SERIES) and place.isdecimal() else (address, 0)
