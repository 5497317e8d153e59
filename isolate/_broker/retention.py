"""Removes finished journals that are too old or don't fit, and the large arguments that none needs any more."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isolate import _journal as journal
from isolate._broker.store import Store, remove
from isolate._files.settings import Settings
from isolate.errors import JournalError

_CRASH_BYTES = 256 << 20  # in the user's own folder, where there is no state folder
_JUST_DEPOSITED = 5.0  # seconds in which the request that needs an argument follows it
_SELDOM = 5.0  # workers finish most journals with no word to the broker, so look this often in any case


@dataclass
class Live:
    journals: Collection[str]
    arguments: Collection[str]


class Retention:
    def __init__(self, settings: Settings, store: Store, live: Callable[[], Live], *, first: bool) -> None:
        """A broker that may not be the `first` gives the clients of the last one a lease to say what is live."""
        self._settings = settings
        self._store = store
        self._live = live
        self._started = time.time()
        self._patience = 0.0 if first else settings.lease

    async def run(self) -> None:
        """Apply retention as journals are finished, spending at most a fiftieth of the time on it."""
        while True:
            started = time.monotonic()
            self._store.changed.clear()
            await self.prune()
            await asyncio.sleep(max(0.5, 50 * (time.monotonic() - started)))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._store.changed.wait(), min(_SELDOM, self._settings.keep_seconds / 2))

    async def prune(self) -> None:
        store, size = self._store, self._settings.keep_bytes
        groups = [([store.journals, store.crashes], size)]
        if store.temporary:
            groups = [([store.journals], size), ([store.crashes], _CRASH_BYTES)]
        since = self._started if time.time() < self._started + self._patience else 0.0
        for folders, limit in groups:
            await asyncio.to_thread(_prune, folders, self._settings.keep_seconds, limit, self._live(), since)


def _prune(folders: list[str], max_age: float, max_size: int, live: Live, since: float) -> None:
    """Remove journals that were finished `since` then, oldest first, until the rest are young enough and fit.

    There may be millions, so one pass keeps only two numbers for each, and a second does the removing.
    """

    def finished() -> Iterator[tuple[float, int, str]]:
        return (each for each in _journals(folders) if each[0] >= since and each[2] not in live.journals)

    arguments = _finished_arguments(journal.arguments_of(folders[0]), live)
    found = np.fromiter(((changed, size) for changed, size, _ in finished()), (float, 2))
    if arguments and found[:, 1].sum() + sum(arguments.values()) > max_size:
        newest: dict[str, float] = {}  # an argument is as old as the newest journal that needs it
        for path, modified in _needs(folders):
            newest[path] = max(modified, newest.get(path, modified))
        found = np.vstack([found, *([newest[path], size] for path, size in arguments.items() if path in newest)])
    changed, sizes = found[np.argsort(-found[:, 0])].T
    last = max([time.time() - max_age, *changed[np.cumsum(sizes) > max_size][:1]])
    excess = sizes[changed >= last].sum() - max_size  # many may have that very time, and not all of them need go
    for modified, size, path in finished() if (changed <= last).any() else ():
        if (modified < last or (modified == last and excess > 0)) and not journal.in_use(path):
            excess -= size if modified == last else 0
            remove(path)
    needs = _needs(folders)
    while arguments and (need := next(needs, None)):
        arguments.pop(need[0], None)
    for path in arguments:
        if _age(path) > _JUST_DEPOSITED:
            remove(path)


def _needs(folders: list[str]) -> Iterator[tuple[str, float]]:
    """Yield the path of each large argument that a journal names, with the time of that journal."""
    for modified, _, path in _journals(folders):
        with contextlib.suppress(JournalError), journal.Reader(path) as reader:
            folder = journal.arguments_of(folders[0], reader.header.owner)
            yield from ((f"{folder}/{name}", modified) for name in reader.header.recipe.stored.values())


def _finished_arguments(folder: str, live: Live) -> dict[str, int]:
    sizes = {}
    for path in Path(folder).rglob("*"):
        with contextlib.suppress(OSError):
            if path.is_file() and str(path) not in live.arguments:
                sizes[str(path)] = _on_disk(path.stat())
    return sizes


def _journals(folders: list[str]) -> Iterator[tuple[float, int, str]]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith((journal.SUFFIX, ".draft")):
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        yield status.st_mtime, _on_disk(status), entry.path


def _on_disk(status: os.stat_result) -> int:
    return max(status.st_size, status.st_blocks * 512)


def _age(path: str) -> float:
    with contextlib.suppress(OSError):
        return time.time() - os.stat(path).st_mtime
    return 0.0
