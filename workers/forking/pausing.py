"""Makes a paused process of a worker, and wakes a copy of that: memory by forking, and all else by its `Resource`."""

from __future__ import annotations

import contextlib
import gc
import os
import struct
from collections.abc import Callable, Collection

from isolate._protocol.failures import describe
from isolate._system import system
from isolate._system.shortage import shortage
from isolate.errors import EpisodeOver, IsolateError
from isolate.plugins import Adapter, Resource

from ..confining.file_use import Appended
from ..confining.folders import Folder
from ..process import Message, Process
from ..running import families
from ..seeding import external
from . import threads
from .blockers import Blocker, Holdings
from .git_index import Indexes
from .open_files import OpenFiles
from .resources import Alarms, EndedChildren, EventLoops, IdleConnections, Owners, Services
from .saved_files import SavedFiles

_OUTCOME = struct.Struct("<I?")  # the paused process's id, and whether files had gone. Any problem follows as text


class Image:
    """All that a paused process keeps besides memory. It is made in the worker, and raises `Blocker` if it can't be."""

    def __init__(self, adapter: Adapter, folder: Folder, holdings: Holdings, ours: Collection[int], *, patient: bool):
        """If it is `patient`, it waits a moment for threads to end, and collects garbage before it gives up."""
        if not families.forkable(adapter.env):
            raise Blocker("has a simulator that forks can't share")
        for record in list(external.under_way.values()):
            raise Blocker(f"is waiting for {record.name}")
        self._folder = folder
        self._saved: SavedFiles
        try:
            self._prepare(adapter, holdings, set(ours), patient)
        except Blocker:
            if not (patient and holdings.new_files(ours)):
                raise
            gc.collect()
            self._prepare(adapter, holdings, set(ours), patient=False)
        #: Why it can't be woken beside its own session.
        self.copy_blocker = folder.copy_blocker()

    def pause(self, process: Process, message: Message, let_go: Callable[[], None]) -> int | None:
        """Return the paused process's id, and None in that process, which first has to `let_go` of our own files."""
        with contextlib.ExitStack() as ends, contextlib.ExitStack() as pipe:
            for fd in message.ends:
                ends.callback(os.close, fd)
            reading, writing = os.pipe()
            outcome, report = (
                pipe.enter_context(open(*end, buffering=0)) for end in ((reading, "rb"), (writing, "wb"))
            )
            if process.fork_apart(message):
                ends.pop_all()
                let_go()
                problem, has_gone = self._save(process.folder)
                report.write(_OUTCOME.pack(os.getpid(), has_gone) + problem.encode(errors="replace")[:2000])
                return None
            report.close()
            data = outcome.read(4096)  # the files mustn't change until they have been saved
        if len(data) < _OUTCOME.size:
            raise Blocker("had a copy that was killed as it was being made")
        pid, has_gone = _OUTCOME.unpack_from(data)
        if problem := data[_OUTCOME.size :].decode(errors="replace"):
            raise Unsaved(problem, pid, has_gone=has_gone)
        return int(pid)

    def wake(self, folder: str) -> None:
        try:
            self._saved.restore(folder)
            self._folder.move_to(folder)
            self._git.bring_up_to_date(self._folder.path_of)
            for resource in self._resources:
                resource.wake()
        except (Blocker, EpisodeOver):
            raise
        except Exception as error:
            raise shortage(error) or IsolateError(f"A paused process can't be woken: {describe(error)}") from error
        del self._saved, self._git, self._resources

    def _prepare(self, adapter: Adapter, holdings: Holdings, carried: set[int], patient: bool) -> None:
        files = OpenFiles(adapter, self._folder, has_logs=holdings.has_logs)
        plugged_in = [kind(adapter) for kind in families.resources()]
        self._resources: list[Resource] = [
            *plugged_in,
            threads.IdleThreads(adapter, patient=patient),
            EndedChildren(adapter),
            files,
            EventLoops(adapter),
            IdleConnections(adapter),
            Alarms(adapter),
            Owners(adapter),
            Appended(adapter),
            services := Services(adapter),
        ]
        left = holdings.new_files(carried)
        for resource in self._resources:
            try:
                carried.update(claimed := resource.prepare(left))
            except Blocker:
                raise
            except Exception as error:
                raise Blocker(f"holds what {type(resource).__name__} can't carry ({describe(error)})") from error
            left = holdings.new_files(carried) if resource in plugged_in else left.difference(claimed)
        holdings.check(
            carried, files.writable_mappings, lambda pid: system.state_of(pid) == "ended" or services.has(pid)
        )
        self._mapped = files.mapped

    def _save(self, store: str) -> tuple[str, bool]:
        """Return what went wrong, if anything did, and whether that is because files have gone."""
        try:
            for resource in self._resources:
                resource.pause()
            with self._folder.leaving() as as_seen:
                self._saved = SavedFiles(self._folder.real, store, self._mapped)
                self._git = Indexes(self._saved.found, as_seen)
            self._saved.found = {}
        except Blocker as blocker:
            return str(blocker), False
        except Exception as error:
            return f"has files that can't be saved ({describe(error)})", isinstance(error, FileNotFoundError)
        return "", False


class Unsaved(Blocker):
    """The paused process was made, and is of no use."""

    def __init__(self, reason: str, pid: int, *, has_gone: bool) -> None:
        super().__init__(reason)
        self.pid, self.has_gone = pid, has_gone
