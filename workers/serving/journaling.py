"""A worker's journal: how one is begun, and how it passes to a new worker or holder with never two writers."""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from isolate import _journal as journal
from isolate._journal import Executed, Outcome
from isolate._protocol.messages import Failed, Parent, Stepped
from isolate._protocol.supervisor_messages import Destination, SessionConfig
from isolate._values import delta
from isolate.errors import EpisodeTaken, JournalError, NotReplayable, UnknownEpisode

from ..seeding import external
from ..seeding.clock import real_time
from . import notices

_SEALED = (
    "A journal has reached its limit of 1 GiB. Until its next seeded reset, that session isn't recorded or replayable."
)
_UNRECORDED = "The disk is too full to record what a call gave. The journal has the call itself."
_MOVED = "Another session has attached to it. attach() takes it back, or reset()."


class Journal:
    def __init__(self, config: SessionConfig) -> None:
        self.config = config
        #: For the next file that is begun.
        self.header: journal.Header
        self.writer: journal.Writer | None = None
        self._no_file = SimpleNamespace(size=0, room=-1 if config.journals else sys.maxsize)
        self._started: float | None = None  # of the reset that is under way
        self._latest: dict[int, bytes] = {}  # observation of each player, if it is recorded

    @property
    def file(self) -> Any:
        """It has the `size` so far, and the `room` for a call that needs no `prepare`."""
        return self.writer or self._no_file

    @property
    def size(self) -> int:
        return self.file.size  # type: ignore[no-any-return]

    # Calls

    def prepare(self, length: int, *, is_reset: bool, episode_id: str | None, afresh: bool) -> None:
        """See that a call has room, and that a reset's file is under its id before it can crash. Raises `OSError`."""
        if not self.config.journals:
            external.unwritten.clear()
            return
        if (writer := self.writer) is None or afresh:
            writer = self._begin(episode_id)
        elif episode_id is not None:  # a continued environment has one journal for all its episodes
            writer.reserve(length)
            if (path := self._path(episode_id)) != writer.path:
                if not self.config.temporary and os.path.exists(path):
                    self._make_way(path)
                writer.move(path)
        if writer.room < length:
            writer.reserve(length)
        self._started = real_time() if is_reset else None

    def take_time(self) -> float | None:
        """Return when the call that has just been executed began, if it is a reset."""
        started, self._started = self._started, None
        return started

    def append_recorded(self, player: int, raw: bytes | memoryview, answer: Any, outcome: Outcome) -> None:
        """Also store what the call gave. An observation is stored as a change to the last one that its player saw."""
        if type(answer) is Stepped:
            old, self._latest[player] = self._latest.get(player, b""), (new := bytes(answer.observation))
            recorded = journal.RecordedResult(player, delta.pieces(old, new), answer.reward, answer.info)
        elif type(answer) is Failed:
            recorded = journal.RecordedResult(-1, [], error=answer.failure.message)
        else:
            recorded = journal.RecordedResult(-1, [bytes(answer.value)])
        assert self.writer is not None
        before, record = self.writer.size, Executed(Raw(raw), outcome, self.take_time(), recorded)  # type: ignore[arg-type]
        try:
            self.writer.append(record)
        except OSError:  # it is larger than any so far, and so than the room that was set aside
            self._latest.clear()
            self.writer.append(replace(record, recorded=None))
            self.writer.room = 0
            notices.pending().advice.append(_UNRECORDED)
        self.writer.overhead = max(self.writer.overhead, 2 * (self.writer.size - before - len(raw)))

    def append_external(self, record: journal.External) -> None:
        if self.writer is None:
            external.unwritten.append(record)
        else:
            self.writer.append(record)

    def has_moved(self) -> bool:
        """Has a worker on another machine taken it over?"""
        return self.config.shared and not self.config.temporary and self.writer is not None and self.writer.replaced()

    def keep(self) -> Parent | None:
        try:
            return None if self.writer is None else self.writer.keep()
        except OSError as error:
            raise self.unwritable(error) from None

    def unwritable(self, error: OSError) -> JournalError:
        return JournalError(
            f"The journal can't be written in {self.config.journals!r}: {error.strerror}. The call had no effect on "
            "the episode; make room and call again."
        )

    # Changing hands

    def take_over(self, destination: Destination, episode_id: str | None, folder: str, known: tuple[int, int]) -> None:
        """Begin a file that goes on from the destination. This process has the `known` calls and bytes of it.

        Even to go on with the same episode we write a new file and rename it over the old. A writer that we
        can't reach, on a node that is cut off, then sees that its file has lost its name.
        """
        assert destination.journal is not None
        with journal.Reader(destination.journal, start=known[1]) as source:
            size = destination.size or _checked_size(source, destination, known[0])
            self._go_on_from(source, size, episode_id, folder)
            if destination.seq is None and (more := source.extent().size) > size:  # acknowledged up to the rename
                self.close()
                self._go_on_from(source, more, episode_id, folder)

    def note_holder(self, episode_id: str | None, folder: str) -> None:
        if self.writer is not None:
            config = self.config
            self.writer.append(journal.NewHolder(config.session, config.local, episode_id or "", real_time(), folder))

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
            self._no_file.size, self.writer = self.writer.size, None

    def _go_on_from(self, source: journal.Reader, size: int, episode_id: str | None, folder: str) -> None:
        config = self.config
        try:
            draft = journal.draft_of(config.journals, f"{config.session}.{os.getpid()}")
            self.writer = writer = journal.Writer(draft, fsync=config.fsync, on_seal=_say_sealed)
            try:
                writer.start_from(source.file, size)
                self.note_holder(episode_id, folder)  # first, or it could be taken for the source
                writer.move(self._path(episode_id))
            except OSError:
                writer.discard()
                raise
        except OSError as error:
            raise self.unwritable(error) from None

    def _begin(self, episode_id: str | None) -> journal.Writer:
        """A renewed worker's old file is finished, and if it is temporary it is used again."""
        path, config, old = self._path(episode_id), self.config, self.writer
        if old is not None and config.temporary and not old.is_parent:
            (writer := old).move(path)
        else:
            try:
                writer = journal.Writer(path, fsync=config.fsync, on_seal=_say_sealed)
            except FileExistsError:
                self._make_way(path)
                writer = journal.Writer(path, fsync=config.fsync, on_seal=_say_sealed)
            writer.sync_folder()
        try:
            writer.start(self.header)
            for record in external.unwritten:
                writer.append(record)
        except OSError:
            if writer is not old:
                writer.discard()
            raise
        if old is not None and old is not writer:
            old.discard() if config.temporary and old.path != path else old.close()
            writer.overhead = old.overhead
        external.unwritten.clear()
        self._latest.clear()
        self.writer = writer
        return writer

    def _path(self, episode_id: str | None) -> str:
        if episode_id is None:
            return journal.draft_of(self.config.journals, self.config.session)
        return journal.path_of(self.config.journals, self.config.owner, episode_id)

    def _make_way(self, path: str) -> None:
        """An id is being used again: set the earlier episode's journal aside."""
        if self.config.temporary or not path.endswith(journal.SUFFIX):
            os.unlink(path)
        else:
            os.rename(path, f"{path.removesuffix(journal.SUFFIX)}.{int(real_time() * 1e9)}{journal.SUFFIX}")


def _checked_size(source: journal.Reader, destination: Destination, known_calls: int) -> int:
    extent = source.extent(None if destination.seq is None else destination.seq - known_calls)
    if destination.holder is not None and extent.session not in (None, destination.holder):
        raise EpisodeTaken(_MOVED)
    if extent.sealed:
        raise NotReplayable("Its journal reached the limit of its size, and stopped. Call reset().")
    if destination.seq not in (None, calls := known_calls + extent.calls):
        raise JournalError(
            f"The journal {source.path!r} ends after {calls} of the episode's {destination.seq} calls. "
            "attach() goes on from there; fsync=True prevents this."
        )
    if not calls:
        raise UnknownEpisode("Its reset never finished, so there is nothing to go on from.")
    return extent.size


def _say_sealed() -> None:
    notices.pending().advice.append(_SEALED)
