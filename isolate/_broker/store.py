"""The state folder: its lock, its journals, their parents and large arguments, and those of crashes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from xxhash import xxh3_128_hexdigest

from isolate import _journal as journal
from isolate._broker import resuming
from isolate._files.settings import Settings
from isolate._protocol.addresses import state_home
from isolate._protocol.messages import Get, LocateCall, Parent, Point, TagClosed
from isolate._system import run_folder
from isolate._system.trees import is_within
from isolate.errors import ConfigError, EpisodeTaken, JournalError

T = TypeVar("T")

_LOCATED_SECONDS = 3600.0


class Store:
    def __init__(self, settings: Settings, folder: str, *, shared: bool) -> None:
        self._fsync = settings.fsync
        #: Set when there may be something for retention to remove.
        self.changed = asyncio.Event()
        self._located: list[tuple[float, Parent | None]] = []
        self.keeps_journals = settings.journal
        self.temporary = settings.state_dir is None
        root = Path(settings.state_dir or folder)
        self.journals = str(root / "journals")
        # Without a state folder, crashes go to the user's own, so that their commands outlive the runtime.
        self.crashes = str((state_home() if self.temporary else root) / "crashes")
        try:
            os.makedirs(self.journals, mode=0o700, exist_ok=True)
            # A broker that was killed a moment ago may still be going down.
            if not (self.temporary or shared) and run_folder.lock(str(root / "lock"), patience=2.0) is None:
                raise ConfigError(f"Another broker is using the state folder {str(root)!r}. Connect to that one.")
        except OSError as error:
            raise ConfigError(f"Setting `state_dir`: {str(root)!r} can't be used: {error.strerror}.") from None

    def folders(self) -> list[str]:
        """Return those that a sandbox is to hide. A state folder that people also work in is hidden in parts."""
        root = os.path.dirname(self.journals)
        if not any(is_within(os.path.realpath(path), [os.path.realpath(root)]) for path in (".", sys.prefix)):
            return [root, self.crashes]
        parts = [self.journals, journal.parents_of(self.journals), journal.copies_of(self.journals), self.arguments("")]
        for path in (*parts, self.crashes):
            os.makedirs(path, mode=0o700, exist_ok=True)
        return [*parts, self.crashes]

    def path(self, owner: str, episode_id: str) -> str:
        return journal.path_of(self.journals, owner, episode_id)

    def journal_of(self, owner: str, episode_id: str | None, session: str) -> str:
        return journal.draft_of(self.journals, session) if episode_id is None else self.path(owner, episode_id)

    def series(self, owner: str, episode_id: str) -> str:
        return journal.series.series_of(self.journals, owner, episode_id)

    async def own_file(self, owner: str, episode_id: str | None, session: str) -> str:
        """As `journal_of`, once the episode has been moved there from any series. Its worker must have gone."""
        if episode_id is not None and os.path.exists(series := self.series(owner, episode_id)):
            await _writing(journal.series.own_file, self.journals, owner, episode_id, fsync=self._fsync)
            if self.temporary and not journal.in_use(series):
                remove(series)
        return self.journal_of(owner, episode_id, session)

    async def file_to_show(self, owner: str, episode_id: str) -> str:
        return await _writing(journal.series.file_to_show, self.journals, owner, episode_id)

    async def locate_call(self, owner: str, request: LocateCall) -> Point:
        path = await self.file_to_show(owner, request.episode_id)
        point = await _writing(resuming.point_of, path, request.calls, fsync=self._fsync)
        self._located.append((time.monotonic(), point.parent))
        return point

    def located(self) -> list[Parent | None]:
        """Return the parents that a session may be about to begin with, once its environment has been imported."""
        self._located = [each for each in self._located if each[0] > time.monotonic() - _LOCATED_SECONDS]
        return [parent for _, parent in self._located]

    async def tag_closed(self, owner: str, request: TagClosed) -> None:
        def append(path: str) -> None:
            with journal.Reader(path) as reader:
                extent = reader.extent()
                if extent.session != request.session or extent.calls - request.seq not in (0, 1):  # one was cut off
                    raise EpisodeTaken("Another session has taken its id, or has attached to it.")
                journal.append_to_finished(reader, journal.Tagged(request.tags), fsync=self._fsync)

        if self.keeps_journals and not self.temporary:  # or else nothing is left of the episode for anyone to read
            await _writing(append, await self.own_file(owner, request.episode_id, request.session))

    def after_worker(self, file_name: str | None) -> None:
        """A worker has ended, which had this journal open."""
        if file_name is not None and not self.temporary:
            journal.trim(os.path.join(self.journals, file_name))

    def parent(self, parent: Parent) -> str:
        return os.path.join(journal.parents_of(self.journals), parent.name)

    def arguments(self, owner: str) -> str:
        return journal.arguments_of(self.journals, owner)

    def deposit(self, owner: str, data: bytes) -> None:
        """Store a large argument under its digest, unless it is there."""
        path = Path(self.arguments(owner), xxh3_128_hexdigest(data))
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            if not path.exists():
                os.makedirs(path.parent, mode=0o700, exist_ok=True)
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(data)
                    if self._fsync:
                        file.flush()
                        os.fsync(file.fileno())
                draft.replace(path)
        except OSError as error:
            remove(str(draft))
            raise JournalError(f"A large argument can't be stored in {str(path.parent)!r}: {error.strerror}.") from None

    async def keep_crash(self, path: str, fatal: journal.Fatal) -> str | None:
        """Keep the start of a journal with the fatal call added, and return the command to replay that."""
        with contextlib.suppress(JournalError), journal.Reader(path) as reader:
            command = await asyncio.to_thread(self._write_crash, reader, fatal)
            self.changed.set()
            return command
        return None

    def _write_crash(self, reader: journal.Reader, fatal: journal.Fatal) -> str | None:
        header = reader.header
        size = reader.extent(None if isinstance(fatal.call, Get) else fatal.call.seq - 1).before_next
        path = os.path.join(self.crashes, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}{journal.SUFFIX}")
        try:
            os.makedirs(self.crashes, mode=0o700, exist_ok=True)
            for name in header.spec.stored.values():
                if not (copy := Path(journal.arguments_of(self.crashes, header.owner), name)).exists():
                    os.makedirs(copy.parent, mode=0o700, exist_ok=True)
                    os.replace(shutil.copy(Path(self.arguments(header.owner), name), f"{copy}.{os.getpid()}"), copy)
            with contextlib.closing(journal.Writer(path, fsync=self._fsync)) as writer:
                if self.temporary:  # the copy is to outlive the folder that has the journal
                    writer.start_as_copy(reader, size)
                else:
                    writer.start_from(reader.file, size)
                writer.append(fatal)
        except (OSError, JournalError):
            remove(path)
            return None
        return journal.replay_command(path, header)


async def _writing(work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    try:
        return await asyncio.to_thread(work, *args, **kwargs)
    except OSError as error:
        raise JournalError(f"The episode's journal can't be written: {error.strerror}.") from None


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
