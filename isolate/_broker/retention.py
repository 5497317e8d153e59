"""Removes finished journals that are too old or don't fit, and the parents and arguments that none needs any more."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isolate import _journal as journal
from isolate._broker.store import Store, remove
from isolate._files.settings import Settings
from isolate._protocol.failures import describe
from isolate.errors import JournalError

_USUAL_SECONDS, _USUAL_BYTES = 7 * 24 * 3600.0, 10 << 30  # for journals that nobody has meant to keep
_CRASH_BYTES = 256 << 20  # in the user's own folder, where there is no state folder
_JUST_ASKED_FOR = 5.0  # seconds in which the journal that needs a parent or an argument follows it
_ASKED_FOR_ELSEWHERE = 600.0  # on shared storage, where each broker keeps touching the parents that it needs
_ANY = "*"  # what a journal needs whose header can't be read
_SELDOM = 5.0  # workers finish most journals with no word to the broker, so look this often in any case


@dataclass
class Live:
    journals: Collection[str]
    arguments: Collection[str]
    parents: Collection[str]


class Retention:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        live: Callable[[], Live],
        warn: Callable[[str], None],
        *,
        first: bool,
        shared: bool,
        is_embedded: bool,
    ) -> None:
        """A broker that may not be the `first` gives the clients of the last one a lease to say what is live."""
        is_kept = not store.temporary and _is_kept(store.journals, meant=is_embedded or settings.record)
        self.keep_seconds = settings.keep_seconds or (math.inf if is_kept else _USUAL_SECONDS)
        self.keep_bytes = settings.keep_bytes or (math.inf if is_kept else _USUAL_BYTES)
        self._store = store
        self._live = live
        self._warn = functools.cache(warn)
        self._started = time.time()
        self._patience = 0.0 if first else settings.lease
        self._grace = _ASKED_FOR_ELSEWHERE if shared else _JUST_ASKED_FOR

    def said(self) -> str:
        limits = [f"after {self.keep_seconds / 86_400:g} days"] if self.keep_seconds < math.inf else []
        limits += [f"past {self.keep_bytes / 2**30:g} GiB"] if self.keep_bytes < math.inf else []
        removed = f"removed {', or '.join(limits)}. The settings keep_seconds and keep_bytes change that"
        return f"Finished journals are {removed if limits else 'kept'}."

    async def run(self) -> None:
        """Apply retention as journals are finished, spending at most a fiftieth of the time on it."""
        while True:
            started = time.monotonic()
            self._store.changed.clear()
            await self.prune()
            await asyncio.sleep(max(0.5, 50 * (time.monotonic() - started)))
            with contextlib.suppress(TimeoutError):
                # In Python 3.11 `wait_for` can swallow a cancellation, and the broker would then never stop.
                async with asyncio.timeout(min(_SELDOM, self.keep_seconds / 2)):
                    await self._store.changed.wait()

    async def prune(self) -> None:
        """No failure of this may end the broker."""
        store, size = self._store, self.keep_bytes
        copies = journal.copies_of(store.journals)
        groups = [([store.journals, store.crashes, copies], size)]
        if store.temporary:
            groups = [([store.journals, copies], size), ([store.crashes], _CRASH_BYTES)]
        since = self._started if time.time() < self._started + self._patience else 0.0
        grace = math.inf if since else self._grace
        for folders, limit in groups:
            try:
                await asyncio.to_thread(_prune, folders, self.keep_seconds, limit, self._live(), since, grace)
            except Exception as error:
                self._warn(f"Old journals in {folders[0]!r} can't be removed: {describe(error)}")


def _is_kept(journals: str, *, meant: bool) -> bool:
    """Has a `Runtime`, or a broker that records, ever had this folder? A file there says so, for later brokers."""
    path = Path(journals).with_name("kept")
    said = path.read_bytes().strip() if os.access(path, os.R_OK) else None
    is_kept = meant or (any(_is_recorded(each[2]) for each in _journals([journals])) if said is None else said != b"no")
    if said != (answer := b"yes" if is_kept else b"no"):
        with contextlib.suppress(OSError):  # the disk is full
            path.write_bytes(answer + b"\n")
    return is_kept


def _is_recorded(path: str) -> bool:
    with contextlib.suppress(JournalError), contextlib.closing(journal.File(path)) as file:
        calls = (record for record, _ in file.records(file.first) if isinstance(record, journal.Executed))
        return getattr(next(calls, None), "recorded", None) is not None
    return False


def _prune(folders: list[str], max_age: float, max_size: float, live: Live, since: float, grace: float) -> None:
    """Remove journals that were finished `since` then, oldest first, until the rest are young enough and fit.

    There may be millions, so one pass keeps only two numbers for each, and a second does the removing.
    """

    def finished() -> Iterator[tuple[float, int, str]]:
        return (each for each in _journals(folders) if each[0] >= since and each[2] not in live.journals)

    for path in live.parents:
        with contextlib.suppress(OSError):
            os.chmod(path, 0o600)
    parents = _sizes(journal.parents_of(folders[0]))
    held = [path for path in parents if path in live.parents or _age(path, "st_ctime") < grace]
    shared = _sizes(journal.arguments_of(folders[0])) | parents
    shared = {path: size for path, size in shared.items() if path not in live.arguments and path not in live.parents}
    limited = finished() if min(max_age, max_size) < math.inf else ()
    found = np.fromiter(((changed, size) for changed, size, _ in limited), (float, 2))
    if shared and found[:, 1].sum() + sum(shared.values()) > max_size:
        newest: dict[str, float] = {}  # such a file is as old as the newest journal that needs it
        for path, modified in _needs(folders, ()):
            newest[path] = max(modified, newest.get(path, modified))
        found = np.vstack([found, *([newest[path], size] for path, size in shared.items() if path in newest)])
    changed, sizes = found[np.argsort(-found[:, 0])].T
    last = max([time.time() - max_age, *changed[np.cumsum(sizes) > max_size][:1]])
    excess = sizes[changed >= last].sum() - max_size  # many may have that very time, and not all of them need go
    for modified, size, path in finished() if (changed <= last).any() else ():
        if (modified < last or (modified == last and excess > 0)) and not journal.in_use(path):
            excess -= size if modified == last else 0
            remove(path)
    needs = _needs(folders, held)
    while shared and (need := next(needs, None)):
        shared.clear() if need[0] == _ANY else shared.pop(need[0], None)
    for path in shared:
        if _age(path, "st_ctime") > grace if path in parents else _age(path, "st_mtime") > _JUST_ASKED_FOR:
            remove(path)


def _needs(folders: list[str], held: Collection[str]) -> Iterator[tuple[str, float]]:
    """Yield each file that a journal or one of the `held` parents needs, with the time of that journal."""
    parents = journal.parents_of(folders[0])
    walked: dict[str, float] = {}

    def named_by(path: str) -> tuple[str | None, list[str]]:
        with contextlib.suppress(JournalError), contextlib.closing(journal.File(path)) as file:
            header, folder = file.header, journal.arguments_of(folders[0], file.header.owner)
            parent = f"{parents}/{header.parent.name}" if header.parent else None
            return parent, [f"{folder}/{name}" for name in header.spec.stored.values()]
        with contextlib.suppress(OSError):  # the journal has just been removed
            if os.stat(path).st_size and not path.endswith(".draft"):  # a damaged journal, or one of a later release
                return None, [_ANY]
        return None, []

    for modified, _, path in itertools.chain(((0.0, 0, path) for path in held), _journals(folders)):
        parent, arguments = named_by(path)
        yield from ((each, modified) for each in arguments)
        while parent is not None and walked.get(parent, -1.0) < modified:
            walked[parent] = modified
            yield parent, modified
            parent = named_by(parent)[0]


def _sizes(folder: str) -> dict[str, int]:
    sizes = {}
    for root, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                sizes[f"{root}/{name}"] = _on_disk(os.stat(f"{root}/{name}"))
    return sizes


def _journals(folders: list[str]) -> Iterator[tuple[float, int, str]]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith((journal.SUFFIX, journal.SERIES, ".draft")):
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        yield status.st_mtime, _on_disk(status), entry.path


def _on_disk(status: os.stat_result) -> int:
    """Each name of a file counts for its share."""
    return max(status.st_size, status.st_blocks * 512) // max(1, status.st_nlink)


def _age(path: str, time_field: str) -> float:
    """A parent may be a journal too, whose time of modification has to stay. Linking sets its time of change."""
    with contextlib.suppress(OSError):
        return time.time() - float(getattr(os.stat(path), time_field))
    return 0.0
