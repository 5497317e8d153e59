"""A worker's journal: how one is begun, and how it passes to a new worker, holder or fork with never two writers."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from isolate import _journal as journal
from isolate._protocol.messages import Failed, Stepped
from isolate._protocol.supervisor_messages import Holder, Replay
from isolate._values import delta
from isolate.errors import EpisodeTaken, JournalError, NotReplayable, UnknownEpisode

from .clock import real_time

SEALED = (
    "A journal has reached its limit of 1 GiB. Until its next seeded reset, that session isn't recorded or replayable."
)
_MOVED = "Another session has attached to it. attach() takes it back, or reset()."


def begin(holder: Holder, header: journal.Header, episode_id: str | None, old: journal.Writer | None) -> journal.Writer:
    """Start a journal. A renewed worker's `old` one is finished, and if it is temporary its file is used again."""
    path = _path(holder, episode_id)
    if old is not None and holder.temporary:
        (writer := old).move(path)
    else:
        try:
            writer = journal.Writer(path, fsync=holder.fsync)
        except FileExistsError:
            _make_way(holder, path)
            writer = journal.Writer(path, fsync=holder.fsync)
        writer.sync_folder()
    try:
        writer.start(header)
    except OSError:
        if writer is not old:
            _discard(writer)
        raise
    if old is not None and old is not writer:
        old.close()
    return writer


def rename(holder: Holder, writer: journal.Writer, episode_id: str) -> None:
    """A continued environment has one journal for all its episodes, under the latest id."""
    if (path := _path(holder, episode_id)) != writer.path:
        if not holder.temporary and os.path.exists(path):
            _make_way(holder, path)
        writer.move(path)


def take_over(replay: Replay) -> journal.Writer:
    """Copy the source's first calls to this episode's journal.

    Even to go on with the same episode we write a new file and rename it over the old. A writer that we
    can't reach, on a node that is cut off, is then left with a file that has no name, and sees that.
    """
    with journal.Reader(replay.source) as reader:
        extent = _checked_extent(reader, replay, 0)
        try:
            writer = _copy(replay.holder, reader.fd, extent, replay.episode_id)
            if replay.seq is None:  # the old writer may have acknowledged more, up to the rename
                writer.copy(reader.fd, reader.extent().size)
            note_holder(replay.holder, writer, replay.episode_id)
        except OSError as error:
            raise unwritable(replay.holder, error) from None
    return writer


def resume(replay: Replay, writer: journal.Writer, calls: int) -> None:
    """In a checkpoint that has `calls` calls: go on in the dead worker's own file, however long that is."""
    if replay.holder.shared and writer.replaced():
        raise EpisodeTaken(_MOVED)
    try:
        size, writer.path = writer.size, replay.source
        if replay.seq != calls:
            with journal.Reader(replay.source, start=size) as reader:
                size = _checked_extent(reader, replay, calls)
        writer.cut(size)
        if replay.episode_id is not None:
            rename(replay.holder, writer, replay.episode_id)
        note_holder(replay.holder, writer, replay.episode_id)
    except OSError as error:
        raise unwritable(replay.holder, error) from None


def leave_parent(holder: Holder, parents: journal.Writer, episode_id: str) -> journal.Writer:
    """In a live fork: copy as much of the parent's journal as there was when we were forked."""
    with contextlib.closing(parents):
        return _copy(holder, parents.fd, parents.size, episode_id)


def note_holder(holder: Holder, writer: journal.Writer, episode_id: str | None) -> None:
    writer.append(journal.NewHolder(holder.session, holder.local, episode_id or "", real_time()))


def unwritable(holder: Holder, error: OSError) -> JournalError:
    return JournalError(
        f"The journal can't be written in {holder.journals!r}: {error.strerror}. The call had no effect on "
        "the episode; make room and call again."
    )


class Recorder:
    """Notes what each call gave. An observation is stored as a change to the last one that its player saw."""

    def __init__(self) -> None:
        self._last: dict[int, bytes] = {}

    def seen(self, answer: Any, stream: int) -> journal.Seen:
        if type(answer) is Stepped:
            old, self._last[stream] = self._last.get(stream, b""), (new := bytes(answer.observation))
            return journal.Seen(stream, delta.pieces(old, new), answer.reward, answer.info)
        if type(answer) is Failed:
            return journal.Seen(-1, [], error=answer.failure.message)
        return journal.Seen(-1, [bytes(answer.value)])


def _checked_extent(reader: journal.Reader, replay: Replay, skipped: int) -> int:
    extent = reader.extent(None if replay.seq is None else replay.seq - skipped)
    if replay.expect not in (None, extent.session):
        raise EpisodeTaken(_MOVED)
    if extent.sealed:
        raise NotReplayable("Its journal reached the limit of its size, and stopped. Call reset().")
    if replay.seq not in (None, calls := skipped + extent.calls):
        raise JournalError(
            f"The journal {replay.source!r} ends after {calls} of the episode's {replay.seq} calls. "
            "attach() goes on from there; fsync=True prevents this."
        )
    if not calls:
        raise UnknownEpisode("Its reset never finished, so there is nothing to go on from.")
    return extent.size


def _path(holder: Holder, episode_id: str | None) -> str:
    if episode_id is None:
        return journal.draft_of(holder.journals, holder.session)
    return journal.path_of(holder.journals, holder.owner, episode_id)


def _make_way(holder: Holder, path: str) -> None:
    """An id is being used again: set the earlier episode's journal aside."""
    if holder.temporary or not path.endswith(journal.SUFFIX):
        os.unlink(path)
    else:
        os.rename(path, f"{path.removesuffix(journal.SUFFIX)}.{int(real_time() * 1e9)}{journal.SUFFIX}")


def _copy(holder: Holder, source: int, size: int, episode_id: str | None) -> journal.Writer:
    writer = journal.Writer(journal.draft_of(holder.journals, f"{holder.session}.{os.getpid()}"), fsync=holder.fsync)
    try:
        writer.copy(source, size)
        writer.move(_path(holder, episode_id))
    except OSError:
        _discard(writer)
        raise
    return writer


def _discard(writer: journal.Writer) -> None:
    with contextlib.suppress(OSError):
        os.unlink(writer.path)
    writer.close()
