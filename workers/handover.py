"""How a journal passes to a new worker, a new session or a fork, with never two writers."""

from __future__ import annotations

import contextlib
import os

from isolate._wire import journal
from isolate._wire.orders import Adopt, Holder, Replay
from isolate.errors import EpisodeTaken, JournalError, NotReplayable


def take_over(order: Replay) -> journal.Writer:
    """Copy the source's first calls to this episode's journal.

    Even to go on with the same episode we write a new file and rename it over the old. A writer that we
    can't reach, on a node that is cut off, is then left with a file that has no name, and sees that.
    """
    holder = order.holder
    with journal.Reader(order.source) as reader:
        extent = reader.extent(order.seq)
        if order.expect not in (None, extent.session):
            raise EpisodeTaken("Another session has attached to it. attach() takes it back, or reset().")
        if extent.sealed:
            raise NotReplayable(f"Its journal passed {journal.MAX_SIZE >> 20} MiB and stopped. Call reset().")
        if order.seq not in (None, extent.calls):
            raise JournalError(
                f"The journal {order.source!r} ends after {extent.calls} of the episode's {order.seq} calls. "
                "attach() goes on from there; fsync=True prevents this."
            )
        try:
            writer = _copy(holder, reader.file.fileno(), extent.size, order.episode_id)
            if order.seq is None:  # the old writer may have acknowledged more, up to the rename
                writer.copy(reader.file.fileno(), reader.extent().size)
            writer.append(journal.Handover(holder.session, holder.local, order.episode_id))
        except OSError as error:
            raise unwritable(holder, error) from None
    return writer


def adopt(order: Adopt, writer: journal.Writer, forked_at: int | None) -> journal.Writer:
    """Record a live episode's new holder. A fork first leaves its parent's journal for a copy."""
    holder = order.holder
    try:
        if forked_at is not None:
            parent, writer = writer, _copy(holder, writer.fd, forked_at, order.episode_id)
            parent.close()
        writer.append(journal.Handover(holder.session, holder.local, order.episode_id))
    except OSError as error:
        raise unwritable(holder, error) from None
    return writer


def unwritable(holder: Holder, error: OSError) -> JournalError:
    return JournalError(
        f"The journal can't be written in {holder.journals!r}: {error.strerror}. The call had no effect on "
        "the episode; make room and call again."
    )


def _copy(holder: Holder, source: int, size: int, episode_id: str) -> journal.Writer:
    writer = journal.Writer(journal.draft_of(holder.journals, holder.session), fsync=holder.fsync)
    try:
        writer.copy(source, size)
        writer.move(journal.path_of(holder.journals, holder.owner, episode_id))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(writer.path)
        raise
    return writer
