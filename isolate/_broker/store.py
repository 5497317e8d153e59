"""The folder of journals: its lock, its retention, and the copies kept of crashes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import shlex
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
from msgspec import Raw

from isolate._files.settings import Settings
from isolate._wire import journal, places
from isolate.errors import ConfigError, JournalError

# Without a state folder, crashes go to the user's own, so that their commands outlive the runtime.
_CRASH_BYTES = 256 << 20


class Store:
    def __init__(self, settings: Settings, run_folder: str, *, shared: bool) -> None:
        self._settings = settings
        self._changed = asyncio.Event()
        self.temporary = settings.state_dir is None
        root = Path(settings.state_dir or run_folder)
        self.journals = str(root / "journals")
        home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "isolate")
        self._crashes = (home if self.temporary else root) / "crashes"
        try:
            os.makedirs(self.journals, mode=0o700, exist_ok=True)
            # A broker that was killed a moment ago may still be going down.
            if not (self.temporary or shared) and places.lock(str(root / "lock"), patience=2.0) is None:
                raise ConfigError(f"Another broker is using the state folder {str(root)!r}. Connect to that one.")
        except OSError as error:
            raise ConfigError(f"Setting `state_dir`: {str(root)!r} can't be used: {error.strerror}.") from None

    def path(self, owner: str, episode_id: str) -> str:
        return journal.path_of(self.journals, owner, episode_id)

    def make_way(self, path: str) -> None:
        """An id is being used again: set the earlier episode's journal aside."""
        if self.temporary:
            remove(path)
        elif os.path.exists(path):
            with contextlib.suppress(OSError):
                os.rename(path, f"{path.removesuffix(journal.SUFFIX)}.{time.time_ns()}{journal.SUFFIX}")

    def finish(self, path: str) -> None:
        """An episode has been closed."""
        if self.temporary:
            remove(path)
        else:
            self._changed.set()

    async def keep_crash(self, paths: list[str], seq: int, call: Raw, reason: str) -> str | None:
        """Copy the first of `paths` that exists, add the fatal call, and return the command to replay it."""
        for path in paths:
            with contextlib.suppress(JournalError), journal.Reader(path) as reader:
                command = await asyncio.to_thread(self._copy_crash, reader, seq, journal.Fatal(call, reason))
                self._changed.set()
                return command
        return None

    async def run(self, live: Callable[[], Collection[str]]) -> None:
        """Apply retention as journals are finished, spending at most a fiftieth of the time on it."""
        while True:
            started = time.monotonic()
            self._changed.clear()
            await self.prune(live())
            await asyncio.sleep(max(0.5, 50 * (time.monotonic() - started)))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(60.0, self._settings.keep_seconds / 2))

    async def prune(self, live: Collection[str]) -> None:
        age, size = self._settings.keep_seconds, self._settings.keep_bytes
        crashes = str(self._crashes)
        groups = [([self.journals, crashes], size)]
        if self.temporary:
            groups = [([self.journals], size), ([crashes], _CRASH_BYTES)]
        for folders, limit in groups:
            await asyncio.to_thread(_prune, folders, age, limit, live)

    def _copy_crash(self, reader: journal.Reader, seq: int, fatal: journal.Fatal) -> str | None:
        path = str(self._crashes / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}{journal.SUFFIX}")
        try:
            self._crashes.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.closing(journal.Writer(path, fsync=self._settings.fsync)) as writer:
                writer.copy(reader.file.fileno(), reader.extent(seq).size)
                writer.append(fatal)
        except OSError:
            remove(path)
            return None
        return f"isolate replay {shlex.quote(path)}{'' if reader.header.replayable else ' --force'}"


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _prune(folders: list[str], max_age: float, max_size: int, live: Collection[str]) -> None:
    """Remove finished journals, oldest first, until the rest are young enough and fit.

    There may be millions, so one pass keeps only two numbers for each, and a second does the removing.
    """
    found = np.fromiter(((changed, size) for changed, size, _ in _finished(folders, live)), (float, 2))
    changed, sizes = found[np.argsort(-found[:, 0])].T
    doomed = changed[(np.cumsum(sizes) > max_size) | (changed < time.time() - max_age)]
    for modified, _, path in _finished(folders, live) if len(doomed) else ():
        if modified <= doomed[0] and not journal.in_use(path):
            remove(path)


def _finished(folders: list[str], live: Collection[str]) -> Iterator[tuple[float, int, str]]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith((journal.SUFFIX, ".draft")) and entry.path not in live:
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        yield status.st_mtime, status.st_size, entry.path
