"""A supervised process: its line to the supervisor, its place on the board, and how it forks."""

from __future__ import annotations

import array
import collections
import contextlib
import gc
import os
import random
import socket
import tempfile
from collections.abc import Collection
from time import monotonic
from typing import Any

import msgspec

from isolate._wire import board, linux
from isolate._wire.framing import Frames, frame
from isolate._wire.orders import AnyOrder, Ready, Report, Spawn
from isolate._wire.protocol import AnyCall, Failure

_decode = msgspec.msgpack.Decoder(AnyOrder | AnyCall).decode
_FD_SPACE = socket.CMSG_SPACE(8)


class Process:
    def __init__(self, control: int, lifeline: int, board_fd: int, slot: int, folder: str) -> None:
        self._board = board.Board(board_fd)
        os.close(board_fd)
        self._settle(control, lifeline, slot, folder)
        self.take_stock()

    def receive(self) -> tuple[Any, memoryview]:
        """Wait for the supervisor's next message, and return it with its bytes."""
        while not self.inbox:
            data, extras, _, _ = self.control.recvmsg(self._frames.want, _FD_SPACE, socket.MSG_CMSG_CLOEXEC)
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
        self.cells[board.LIMIT] = timeout or 0.0
        self.cells[board.DEADLINE] = monotonic() + timeout if timeout else 0.0

    def rest(self) -> None:
        self.cells[board.DEADLINE] = 0.0

    def spawn(self, order: Spawn, *, keep_random: bool = False) -> bool:
        """Fork. Return True in the child, which has its own control socket, slot and folder by then."""
        control, lifeline = self._fds.popleft(), self._fds.popleft()
        state = random.getstate() if keep_random else None
        try:
            pid = os.fork()
        except OSError as error:
            self.report(Failure("AtCapacity", f"The system refuses another process ({error.strerror})."))
        else:
            if pid == 0:
                if state is not None:
                    random.setstate(state)  # CPython reseeds `random` in a child
                self.control.close()
                for fd in (self._lifeline, *self._fds):
                    os.close(fd)
                self._settle(control, lifeline, order.slot, order.folder)
                return True
            self.report(Ready(pid))
        os.close(control)
        os.close(lifeline)
        return False

    def refuse_spawn(self, report: Report) -> None:
        os.close(self._fds.popleft())
        os.close(self._fds.popleft())
        self.report(report)

    def reap(self, pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)

    def take_stock(self) -> None:
        """Note the files and mappings held now, which `hazard` then overlooks."""
        self._inherited = linux.open_files() - self._own()
        self._mappings = linux.shared_mappings()

    def new_files(self, ours: Collection[int] = ()) -> set[int]:
        """Return the descriptors opened since `take_stock`, other than `ours`, that are still in use."""
        known = {*self._inherited, *self._own(), *ours}
        if linux.open_files() <= known:
            return set()
        gc.collect()
        return linux.open_files() - known

    def hazard(self, ours: Collection[int] = (), forks: Collection[int] = ()) -> str | None:
        """Say what a fork would share or lose, given our own descriptors and child processes."""
        if linux.thread_count() > 1:
            return "runs threads"
        if self.new_files(ours):
            return "holds open files or sockets"
        if any(pid not in forks for pid in linux.children()):
            return "has child processes"
        if os.listdir(self.folder):
            return "keeps temporary files"
        if linux.shared_mappings() > self._mappings:
            return "maps shared memory"
        return None

    def _own(self) -> set[int]:
        return {self.control.fileno(), self._lifeline, *self._fds}

    def _settle(self, control: int, lifeline: int, slot: int, folder: str) -> None:
        if os.getsid(0) != os.getpid():
            os.setsid()
        linux.die_with(lifeline)
        os.set_inheritable(control, False)
        os.set_inheritable(lifeline, False)
        self._lifeline = lifeline
        self.control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, control)
        self.control.setblocking(True)
        self.inbox: collections.deque[memoryview] = collections.deque()
        self._frames = Frames()
        self._fds: collections.deque[int] = collections.deque()
        self.cells = self._board.slot(slot)
        self.folder = os.environ["TMPDIR"] = tempfile.tempdir = folder
        # A file, since a pipe could fill up and block. The supervisor trims it.
        output = os.open(f"{folder}.out", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
