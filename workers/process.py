"""A supervised process: its socket to the supervisor, its slot in the status table, and how it forks."""

from __future__ import annotations

import array
import collections
import contextlib
import gc
import io
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Collection
from time import monotonic
from typing import Any

import msgspec

from isolate._protocol import status_table
from isolate._protocol.failures import failure_of
from isolate._protocol.framing import Frames, frame
from isolate._protocol.messages import AnyCall
from isolate._protocol.status_table import CONDEMNED, DEADLINE, LIMIT
from isolate._protocol.supervisor_messages import AnyInstruction, ForkProcess, Ready, Reap, Report, Unsafe
from isolate._system import system
from isolate._system.posix import MARKS
from isolate._system.shortage import shortage
from isolate.errors import AtCapacity, SpecError

from . import entropy, modules, own_forks, private_cwd

_decode = msgspec.msgpack.Decoder(AnyInstruction | AnyCall).decode
_FD_SPACE = socket.CMSG_SPACE(8)


class Process:
    def __init__(self, control: int, lifeline: int, table_fd: int, slot: int, mark: int, folder: str) -> None:
        self._table = status_table.StatusTable(table_fd)
        os.close(table_fd)
        #: Which of the variables that differ between forks have been looked up.
        self.looked_up: set[str] = set()
        #: Its working directory, if that is its own.
        self.cwd: str | None = None
        self._settle(control, lifeline, slot, mark, folder)
        self._note_lookups()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = _stream(1), _stream(2)  # type: ignore[misc]
        self.take_stock()

    def receive(self) -> tuple[Any, memoryview]:
        """Wait for the supervisor's next message, and return it with its bytes."""
        while not self.inbox:
            data, extras, _, _ = self.control.recvmsg(self._frames.want, _FD_SPACE)
            if not data:
                os._exit(0)
            for _, _, fds in extras:
                self._fds.extend(array.array("i", fds))
            self.inbox.extend(self._frames.feed(data))
        raw = self.inbox.popleft()
        return _decode(raw), raw

    def report(self, report: Report) -> None:
        self.rest()
        self.control.sendall(frame(report))

    def allow(self, timeout: float | None) -> None:
        """Have the supervisor kill this process if it doesn't `rest` within `timeout`."""
        self.cells[LIMIT] = timeout or 0.0
        self.cells[DEADLINE] = monotonic() + timeout if timeout else 0.0

    def rest(self) -> None:
        deadline, self.cells[DEADLINE] = self.cells[DEADLINE], 0.0
        if deadline and self.cells[CONDEMNED] == deadline:
            self.await_death(deadline)

    def await_death(self, deadline: float) -> None:
        """The supervisor has seen that we are late. If we answered now, its kill would hit the next call."""
        self.cells[DEADLINE] = deadline
        time.sleep(60)
        os._exit(1)

    def enter_private_cwd(self, source: bool | str) -> None:
        try:
            private_cwd.make(cwd := os.path.realpath(f"{self.folder}.cwd"), source)
            os.chdir(cwd)
        except OSError as error:
            raise shortage(error) or SpecError(f"private_cwd={source!r} can't be copied: {error}") from None
        self.cwd = os.environ["PWD"] = cwd

    def fork(self, instruction: ForkProcess, *, keep_random: bool = False) -> bool:
        """Return True in the child, which has its own control socket, slot and folders by then."""
        if self.cwd is not None:
            try:
                here = os.path.relpath(os.getcwd(), self.cwd)
                private_cwd.make(cwd := os.path.realpath(f"{instruction.folder}.cwd"), self.cwd)
            except OSError as error:
                short = shortage(error)
                self.refuse_fork(failure_of(short) if short else Unsafe("has files that can't be copied"))
                return False
        control, lifeline = self._fds.popleft(), self._fds.popleft()
        state = random.getstate() if keep_random else None
        try:
            with entropy.forking_ourselves():
                pid = os.fork()
        except OSError as error:
            self.report(failure_of(shortage(error) or AtCapacity(f"The system refuses another process: {error}")))
        else:
            if pid == 0:
                if state is not None:
                    random.setstate(state)  # CPython reseeds `random` in a child
                self.control.close()
                for fd in (self._lifeline, *self._fds):
                    os.close(fd)
                self._settle(control, lifeline, instruction.slot, instruction.mark, instruction.folder)
                if self.cwd is not None:
                    self.cwd = cwd
                    if not here.startswith(".."):
                        os.chdir(os.path.join(cwd, here))
                        os.environ["PWD"] = os.getcwd()
                return True
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # now, or our own death could take it along before it has had a turn
            self._forks.add(pid)
            self.report(Ready(pid))
        os.close(control)
        os.close(lifeline)
        return False

    def refuse_fork(self, report: Report) -> None:
        os.close(self._fds.popleft())
        os.close(self._fds.popleft())
        self.report(report)

    def reap(self, instruction: Reap) -> None:
        self._forks.discard(instruction.pid)
        status = None
        with contextlib.suppress(ChildProcessError):
            status = os.waitpid(instruction.pid, 0)[1]  # it has ended, or has been killed
        if instruction.report:
            self.report(Ready(status=status))

    def take_stock(self) -> None:
        """Note the files and mappings held now, which `hazard` then overlooks."""
        self._inherited = system.open_files() - self._own()
        self._mappings = system.shared_mappings()

    def new_files(self, ours: Collection[int] = ()) -> set[int]:
        """Return the descriptors opened since `take_stock`, other than `ours`, that are still in use."""
        known = {*self._inherited, *self._own(), *ours}
        if system.open_files() <= known:
            return set()
        gc.collect()
        return system.open_files() - known

    def hazard(self, env: Any, harmless: Collection[int] = ()) -> str | None:
        """Say what a fork would share or lose, given the descriptors that it may share."""
        if system.thread_count() > 1:
            return "runs threads"
        if self.new_files(harmless):
            return "holds open files or sockets"
        if any(map(self._is_the_environments, system.children())):
            return "has child processes"
        if system.shared_mappings() > self._mappings:
            return "maps shared memory"
        with contextlib.suppress(FileNotFoundError):
            if os.listdir(self.folder):
                return "keeps temporary files"
        if "TMPDIR" in self.looked_up and (verb := modules.remembers(self.folder, env)):
            return f"{verb} a path in its temporary folder"
        if self.cwd is not None and (verb := modules.remembers(self.cwd, env)):
            return f"{verb} the full path of its private working directory"
        return None

    def _is_the_environments(self, child: int) -> bool:
        """Not so a fork of ours, nor what one of those has left."""
        if child in self._forks:
            return False
        mark = system.mark_of(child) or 0
        return mark == self._mark or mark // MARKS != self._mark // MARKS or not mark % MARKS

    def _own(self) -> set[int]:
        return {self.control.fileno(), self._lifeline, *self._fds}

    def _note_lookups(self) -> None:
        environ: Any = os.environ
        encode = environ.encodekey

        def noting(name: str) -> Any:
            if name in ("TMPDIR", "ISOLATE_SLOT"):
                self.looked_up.add(name)
            return encode(name)

        environ.encodekey = noting

    def _settle(self, control: int, lifeline: int, slot: int, mark: int, folder: str) -> None:
        with contextlib.suppress(PermissionError):  # a new interpreter leads a session already
            os.setpgid(0, 0)
        own_forks.adopt_this_process()
        system.die_with(lifeline)
        system.mark(mark)
        os.set_inheritable(control, False)
        os.set_inheritable(lifeline, False)
        self._lifeline, self._mark = lifeline, mark
        self.control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, control)
        self.control.setblocking(True)
        self.inbox: collections.deque[memoryview] = collections.deque()
        self._frames = Frames()
        self._fds: collections.deque[int] = collections.deque()
        self._forks: set[int] = set()
        self.cells, self.name = self._table.slot(slot), self._table.name(slot)
        self.folder = os.environ["TMPDIR"] = folder
        tempfile.tempdir = None
        self.looked_up.clear()
        with contextlib.suppress(OSError):  # with no room for it, our parent's will do
            # A file, since a pipe could fill up and block. The supervisor trims it.
            output = os.open(f"{folder}.out", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)


class _Output(io.FileIO):
    """Drops what a full disk won't take, since `print` would otherwise raise halfway through a step."""

    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            super().write(data)
        return memoryview(data).nbytes


def _stream(fd: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(_Output(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
