"""A paused process is a cache of a place in a journal. Waking forks it, and so doesn't use it up."""

from __future__ import annotations

from isolate._broker.folders import SessionFolder
from isolate._broker.processes.child import Child
from isolate._protocol.supervisor_messages import Paused, Report


class PausedProcess:
    def __init__(self, instance: object, folder: SessionFolder, seen_folder: SessionFolder | None) -> None:
        self.process: Child
        self.instance = instance
        self.folder = folder
        #: How many calls it has. None until it is there.
        self.seq: int | None = None
        #: Why it can be woken only in its own folder.
        self.copy_blocker: str | None = None
        self._wrote = folder.wrote()
        self._held = [each.hold() for each in (folder, seen_folder) if each is not None]

    @property
    def usable(self) -> bool:
        return self.seq is not None and self.process.death is None and not self.process.retired

    def left_changed(self, folder: SessionFolder | None) -> str | None:
        """Return a file of the working folder that going back to this, in that folder, would leave changed."""
        return self.folder.written_since(self._wrote) if folder is self.folder else None

    def note(self, report: Report | None) -> None:
        if isinstance(report, Paused) and report.blocker is None:
            self.seq, self.copy_blocker = report.seq, report.copy_blocker
        else:
            self.end()

    def end(self) -> None:
        if hasattr(self, "process"):
            self.process.retire()
        while self._held:
            self._held.pop().release()
