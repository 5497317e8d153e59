"""Finds what a process holds besides its memory, and so what a fork would share or lose."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import socket
import stat
import textwrap
import threading
from collections.abc import Callable, Collection

from isolate._system import system

from ..process import Process


class Blocker(Exception):
    """A reason why a process can't be forked, which completes "the environment ..."."""


class Holdings:
    """What a process holds beyond what it had when this was made, which its template has vouched for."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self.inherited = system.open_files() - process.own_files() - {0, 1, 2}
        self.has_logs = any(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY for fd in self.inherited)
        self._mappings = system.shared_mappings()

    def new_files(self, ours: Collection[int] = ()) -> set[int]:
        return system.open_files().difference(
            self._process.own_streams(), self.inherited, self._process.own_files(), ours
        )

    def check(
        self,
        carried: Collection[int] = (),
        carried_mappings: int = 0,
        is_carried: Callable[[int], bool] = lambda child: False,
    ) -> None:
        """Raise a `Blocker` that names something that isn't carried."""
        if system.thread_count() > 1:
            others = [each.name for each in threading.enumerate() if each is not threading.current_thread()]
            raise Blocker(f"runs the thread {others[0]!r}" if others else "runs a thread in native code")
        if children := [pid for pid in system.children() if not is_carried(pid)]:
            raise Blocker(f"has the child process {_command_of(children[0])}")
        if files := self.new_files(carried):
            raise Blocker(f"holds {describe_file(min(files))}")
        if system.shared_mappings() > self._mappings + carried_mappings:
            raise Blocker("maps shared memory")

    def blocker(self, carried: Collection[int] = ()) -> str | None:
        """Return the reason, if there is still one after garbage has been collected."""
        if self.new_files(carried):
            gc.collect()
        try:
            self.check(carried)
        except Blocker as blocker:
            return str(blocker)
        return None


def describe_file(fd: int) -> str:
    if stat.S_ISSOCK(mode := os.fstat(fd).st_mode):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as same:
            for relation, address in (("to", same.getpeername), ("on", same.getsockname)):
                with contextlib.suppress(OSError):
                    if where := address():
                        shown = f"{where[0]}:{where[1]}" if isinstance(where, tuple) else repr(where)
                        return f"a socket {relation} {shown}"
        return "a socket"
    if stat.S_ISFIFO(mode):
        return "a pipe"
    return "an open file" if (path := system.path_of(fd)) is None else f"the file {path!r} open"


def _command_of(pid: int) -> str:
    with contextlib.suppress(Exception):
        import psutil

        child = psutil.Process(pid)
        return repr(textwrap.shorten(" ".join(child.cmdline()) or child.name(), 120))
    return str(pid)
