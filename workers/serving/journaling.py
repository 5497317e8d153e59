"""A worker's journal: which file an episode is in, and how it changes hands with never two writers."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from isolate import _journal as journal
from isolate._journal import Executed, Outcome, earlier, series
from isolate._protocol.messages import Failed, Parent, Reset, Stepped, decode_call
from isolate._protocol.supervisor_messages import Destination, SessionConfig
from isolate._system import errands
from isolate._values import delta, results
from isolate.errors import EpisodeTaken, JournalError, NotReplayable, UnknownEpisode

from ..interpreter import notices
from ..seeding import external
from ..seeding.clock import real_time

MOVED = "It has moved to another node. attach() takes it back."
_ATTACHED = "Another session has attached to it. attach() takes it back, or reset()."
_UNRECORDED = "The disk is too full to record what a call gave. The journal has the call itself."
_LEAST_OVERHEAD, _MOST_OVERHEAD = 256, 1 << 20


class Journal:
    """A worker's journal. The methods that write raise `OSError`."""

    def __init__(self, config: SessionConfig, on_new_file: Callable[[], None], player: Callable[[], int]) -> None:
        self.config = config
        #: For the next file or episode that is begun.
        self.header: journal.Header
        #: May its episodes share a series? Only if the worker has many, and no other machine may take one over.
        self.uses_series = False
        self.writer: journal.Writer | None = None
        #: Of the journal as it was when this process let go of it.
        self.size_left_at = 0
        #: A call that is shorter than this needs no `make_room`.
        self.room = 0 if config.journals else sys.maxsize
        #: Of the file that it writes.
        self.file_name: str | None = None
        self._player = player
        self._on_new_file = on_new_file
        self._series: str | None = None  # the key of the one that `writer` writes
        self._episode: tuple[str, int] | None = None  # the episode's id and place, while it is in that series
        self._overhead = _LEAST_OVERHEAD  # what a record is expected to take besides its call
        self._started: float | None = None  # when the call that is under way did, if it is a reset
        self._latest: dict[int, bytes] = {}  # observation of each player, if it is recorded

    # Calls

    def make_room(self, length: int) -> None:
        """See that a call of so many bytes can be appended, before it is executed."""
        writer = self.writer
        if writer is None or (self._series and not self._episode):  # a call has come before the first reset
            self._begin_file(journal.draft_of(self.config.journals, self.config.session))
            self._append_unwritten(length)
        elif writer.room < length + self._overhead:
            if self._episode and writer.size + length - self._episode[1] > series.LONGEST_EPISODE:
                self.leave_series()
            elif writer.length > journal.MAX_FILE:
                self._go_on_in_new_file(writer)
            assert self.writer is not None
            self.writer.reserve(length + self._overhead)

    def begin_episode(self, call: Reset, length: int, *, afresh: bool) -> None:
        """Have the journal under the reset's id, before that can crash. It is `afresh` if it has no earlier call."""
        if not self.config.journals:
            external.unwritten.clear()
            return
        if afresh:
            self.end_episode()
            if not (self.uses_series and call.generated and self._join_series(call.episode_id)):
                self._begin_file(self._path(call.episode_id))
            self._append_unwritten(length)
            return
        if self.has_moved():
            raise EpisodeTaken(MOVED)
        self.leave_series()  # a continued environment has one journal for all its episodes
        self.make_room(length)  # first, or a reset that is refused would have renamed the episode before it
        assert self.writer is not None
        path = self._path(call.episode_id)
        if path != self.writer.path:
            if not self.config.temporary and errands.exists(path):
                self._make_way(path)
            self.writer.move(path)
            self._note_name()

    def note_start(self) -> None:
        self._started = real_time()
        self._latest.clear()  # so that the episode can be read by itself

    def append(self, raw: bytes | memoryview, answer: Any, outcome: Outcome) -> None:
        writer, config = self.writer, self.config
        if writer is None:
            return
        record = Executed(Raw(raw), outcome, self._started)  # type: ignore[arg-type]
        self._started = None
        if config.record:
            self._append_recorded(writer, record, raw, answer)
        else:
            writer.append(record)
        self.room = writer.room - self._overhead
        if config.shared and self.has_moved():
            raise EpisodeTaken(MOVED)

    def append_external(self, record: journal.External) -> None:
        if self.writer is not None and (self._episode or not self._series):
            self.writer.append(record)
        elif self.config.journals:
            external.unwritten.append(record)

    def end_episode(self) -> None:
        """Nothing more will come of this environment. A temporary journal goes with it."""
        if self.writer is not None and self._series is None:
            self._put_away()
        elif self.writer is not None and self._episode is not None and self.config.temporary:
            self.writer.mark(self._episode[1], journal.GONE)
        self._episode = None
        self._latest.clear()
        self._lose_room()

    def leave_series(self) -> None:
        """Give the episode a file of its own, which others can begin with or take over."""
        if self.writer is None or self._series is None:
            return
        own = None
        if self._episode is not None:
            episode_id, place = self._episode
            with journal.Reader(f"{self.writer.path}#{place}", fd=self.writer.fd) as reader:
                own = series.move_out(reader, self._path(episode_id), fsync=self.config.fsync)
        self._put_away(own)

    def has_moved(self) -> bool:
        """Has a worker on another machine taken it over?"""
        return self.config.shared and not self.config.temporary and self.writer is not None and self.writer.replaced()

    def unwritable(self, error: OSError) -> JournalError:
        return JournalError(
            f"The journal can't be written in {self.config.journals!r}: {error.strerror}. The call had no effect on "
            "the episode; make room and call again."
        )

    # Pausing

    def files(self) -> list[int]:
        """Return its descriptor, and hold nothing else for now, so that the rest is known to be the environment's."""
        if self.writer is None:
            return []
        self.writer.unmap()
        self._lose_room()
        return [self.writer.fd]

    def keep(self) -> Parent | None:
        self.leave_series()
        return None if self.writer is None else self.writer.keep()

    def let_go(self) -> None:
        """In a paused copy of the worker."""
        if self.writer is not None:
            self.writer.let_go()
            self.size_left_at, self.writer = self.writer.size, None

    # Changing hands

    def take_over(self, destination: Destination, episode_id: str | None, folder: str, known: tuple[int, int]) -> None:
        """Begin a file that goes on from the destination. This process has the `known` calls and bytes of it.

        Even to go on with the same episode we write a new file and rename it over the old. A writer that we
        can't reach, on a node that is cut off, then sees that its file has lost its name.
        """
        assert destination.journal is not None
        holder = self._holder(episode_id, folder)  # which comes first, or the file could be taken for its source
        with journal.Reader(destination.journal, start=known[1]) as source:
            size = destination.size or _checked_size(source, destination, known[0])
            self._go_on_from(source.file, size, self._path(episode_id), holder)
            if destination.seq is None and (more := source.extent().size) > size:  # acknowledged up to the rename
                self._go_on_from(source.file, more, self._path(episode_id), holder)

    def note_holder(self, episode_id: str | None, folder: str) -> None:
        self.leave_series()
        if self.writer is not None:
            self.writer.append(self._holder(episode_id, folder))

    def _holder(self, episode_id: str | None, folder: str) -> journal.NewHolder:
        return journal.NewHolder(self.config.session, self.config.local, episode_id or "", real_time(), folder)

    # Files

    def _join_series(self, episode_id: str) -> bool:
        """Return False if that series isn't ours to write, as when we have left it."""
        key, header = episode_id[-series.KEY_LENGTH :], self.header
        if self.writer is None or key != self._series or not os.access(self.writer.path, os.F_OK):
            try:
                self._begin(series.series_of(self.config.journals, self.config.owner, episode_id))
            except FileExistsError:
                return False
            self._series = key
        assert self.writer is not None
        place = self.writer.size
        self.writer.append(journal.Episode(episode_id, header.seed, header.session, header.local))
        self._episode = episode_id, place
        return True

    def _begin_file(self, path: str) -> None:
        try:
            self._begin(path)
        except FileExistsError:
            self._make_way(path)
            self._begin(path)

    def _begin(self, path: str) -> None:
        writer = journal.Writer(path, fsync=self.config.fsync)
        try:
            writer.start(self.header)
            writer.sync_folder()
        except OSError:
            writer.discard()
            raise
        self._put_away(writer)

    def _go_on_in_new_file(self, old: journal.Writer) -> None:
        if self.has_moved():
            raise EpisodeTaken(MOVED)
        with contextlib.closing(journal.File(old.path, old.fd)) as source:
            self._go_on_from(source, old.size, old.path, None)

    def _go_on_from(self, source: journal.File, size: int, path: str, holder: journal.NewHolder | None) -> None:
        draft = journal.draft_of(self.config.journals, f"{self.config.session}.{os.getpid()}")
        writer = journal.Writer(draft, fsync=self.config.fsync)
        try:
            writer.start_from(source, size)
            if holder is not None:
                writer.append(holder)
            writer.move(path)
        except OSError:
            writer.discard()
            raise
        self._put_away(writer)

    def _put_away(self, successor: journal.Writer | None = None) -> None:
        """Finish the present file, and go on with another or with none."""
        old, self.writer, self._series, self._episode = self.writer, successor, None, None
        self._lose_room()
        self._note_name()
        if old is not None and self.config.temporary and not old.replaced():
            old.discard()
        elif old is not None:
            old.close()

    def _lose_room(self) -> None:
        if self.config.journals:
            self.room = 0

    def _note_name(self) -> None:
        self.file_name = None if self.writer is None else os.path.basename(self.writer.path)
        self._on_new_file()

    def _append_unwritten(self, length: int) -> None:
        """Append what the constructor got from outside, and make room for the first call."""
        assert self.writer is not None
        for record in external.unwritten:
            self.writer.append(record)
        if self.writer.room < length + self._overhead:
            self.make_room(length)
        external.unwritten.clear()

    def _append_recorded(self, writer: journal.Writer, record: Executed, raw: bytes | memoryview, answer: Any) -> None:
        """Also store what the call gave. An observation is stored as a change to the last one that its player saw."""
        if type(answer) is Stepped:
            observation, player = bytes(answer.observation), self._player()
            pieces = delta.pieces(self._latest.get(player, b""), observation)
            self._latest[player] = observation
            record.recorded = journal.RecordedResult(player, pieces, answer.reward, answer.info)
        elif type(answer) is Failed:
            shown = results.shown_of(decode_call(raw), answer.failure)
            record.recorded = journal.RecordedResult(-1, [], error=answer.failure.message, shown=shown)
        else:
            record.recorded = journal.RecordedResult(-1, [bytes(answer.value)])
        before = writer.size
        try:
            writer.append(record)
        except OSError:  # the record is larger than any so far, and so than the room that was set aside
            self._latest.clear()
            record.recorded = None
            writer.append(record)
            notices.pending().advice.append(_UNRECORDED)
        if 2 * (writer.size - before) > self._overhead:
            self._overhead = min(2 * (writer.size - before), _MOST_OVERHEAD)

    def _path(self, episode_id: str | None) -> str:
        if episode_id is None:
            return journal.draft_of(self.config.journals, self.config.session)
        return journal.path_of(self.config.journals, self.config.owner, episode_id)

    def _make_way(self, path: str) -> None:
        """An id is being used again: set the earlier episode's journal aside."""
        if self.config.temporary or not path.endswith(journal.SUFFIX):
            errands.run("unlink", path)
        else:
            errands.run("rename", path, f"{path.removesuffix(journal.SUFFIX)}.{int(real_time() * 1e9)}{journal.SUFFIX}")


def _checked_size(source: journal.Reader, destination: Destination, known_calls: int) -> int:
    extent = source.extent(None if destination.seq is None else destination.seq - known_calls)
    if destination.holder is not None and extent.session not in (None, destination.holder):
        raise EpisodeTaken(_ATTACHED)
    if extent.sealed:
        raise NotReplayable(earlier.SEALED)
    if destination.seq not in (None, calls := known_calls + extent.calls):
        raise JournalError(
            f"The journal {source.path!r} ends after {calls} of the episode's {destination.seq} calls. "
            "attach() goes on from there; fsync=True prevents this."
        )
    if not calls:
        raise UnknownEpisode("Its reset never finished, so there is nothing to go on from.")
    return extent.size
