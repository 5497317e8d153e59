"""The supervision loop: start, fork, kill at the deadline, reap, and leave nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping

from isolate._broker.processes import output
from isolate._broker.processes.child import CLOSE_TIMEOUT, Child, Death, decode_report, kill_group
from isolate._wire import board, linux, places
from isolate._wire.orders import Ready, Reap, Report, Spawn
from isolate.errors import AtCapacity

_TICK = 0.025
_FORK_TIMEOUT = 30.0
_MODULES = re.compile(r"\nExtension modules: .*\n?\Z")  # faulthandler's long last line would crowd out the stack


class Supervisor:
    def __init__(self, folder: str, on_end: Callable[[Child], None]) -> None:
        linux.adopt_orphans()
        self._folder = folder
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._board_fd = linux.shared_memory(board.SIZE)
        self._board = board.Board(self._board_fd)
        self._free: list[int] = []
        self._slots = 0
        self._serial = itertools.count()
        self.children: dict[int, Child] = {}  # by slot
        self._by_pid: dict[int, Child] = {}
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        self._sweep_due = False

    def start(self, python: str, environ: Mapping[str, str]) -> Child:
        """Start a new interpreter. A template is never forked from a process with threads."""
        child = self._new_child()
        fds = (*child.far_ends, self._board_fd)
        command = [python, "-u", "-P", places.BOOT, "template", *map(str, (*fds, child.slot)), child.folder]
        try:
            with open(child.output_path, "ab") as file:
                process = subprocess.Popen(
                    command,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    pass_fds=fds,
                    start_new_session=True,
                )
        except (OSError, ValueError):
            self._release(child)
            raise
        finally:
            for fd in child.far_ends:
                os.close(fd)
        self._started[process.pid] = process
        self._watch(child, process.pid)
        return child

    def fork(self, parent: Child) -> tuple[Child, asyncio.Future[Report | None]]:
        """Have `parent` fork. The child takes orders at once; the future is the parent's report, if any."""
        child = self._new_child()
        born: asyncio.Future[Report | None] = self._loop.create_future()

        def on_reply(data: memoryview | None) -> None:
            report = None if data is None else decode_report(data)
            if isinstance(report, Ready) and report.pid is not None:
                self._watch(child, report.pid)
            else:
                self._release(child)
            if not born.done():
                born.set_result(report)

        parent.allow(_FORK_TIMEOUT)
        parent.send(Spawn(child.slot, child.folder), on_reply, child.far_ends)
        return child, born

    async def run(self) -> None:
        for tick in itertools.count():
            await asyncio.sleep(_TICK if self.children else 10 * _TICK)
            for slot in self._board.overdue(self._slots, time.monotonic()):
                if child := self.children.get(slot):
                    child.timed_out = True
                    child.kill()
            if tick % 40 == 0:
                self._sweep()  # not on SIGCHLD, as thousands at once would overflow the loop's wake-up socket
                self._loop.run_in_executor(None, output.trim, [child.output_path for child in self.children.values()])

    async def stop(self) -> None:
        for child in list(self.children.values()):
            child.retire()
        if endings := [child.ended for child in self.children.values()]:
            await asyncio.wait(endings, timeout=CLOSE_TIMEOUT)
        deadline = time.monotonic() + CLOSE_TIMEOUT
        while linux.children() and time.monotonic() < deadline:
            for child in list(self.children.values()):
                child.kill()
            self._sweep()
            await asyncio.sleep(0.005)

    def _new_child(self) -> Child:
        slot = heapq.heappop(self._free) if self._free else self._slots
        self._slots = max(self._slots, slot + 1)
        folder = os.path.join(self._folder, f"{next(self._serial):x}")
        try:
            if slot >= board.SLOTS:
                raise OSError("the board is full")
            os.mkdir(folder)
            self.children[slot] = child = Child(slot, self._board.slot(slot), folder)
        except OSError as error:
            heapq.heappush(self._free, slot)
            raise AtCapacity(f"The broker can't start another process: {error}. Close some sessions.") from None
        return child

    def _watch(self, child: Child, pid: int) -> None:
        child.pid = pid
        try:
            pidfd = linux.watch(pid)
        except OSError:  # its parent died, and it has been swept up as a stray
            self._release(child)
            return
        self._by_pid[pid] = child
        self._loop.add_reader(pidfd, self._reap, child, pidfd)
        if child.death is not None:
            kill_group(pid)

    def _reap(self, child: Child, pidfd: int) -> None:
        """Read a dead process's status, which its parent has left for us, and only then have it collected."""
        assert child.pid is not None
        self._loop.remove_reader(pidfd)
        os.close(pidfd)
        del self._by_pid[child.pid]
        status: int = signal.SIGKILL
        if found := linux.post_mortem(child.pid):
            parent, status = found
            kill_group(child.pid)
            if process := self._started.pop(child.pid, None):
                process.wait()
            elif parent == os.getpid():
                os.waitpid(child.pid, os.WNOHANG)
            elif parent in self._by_pid:
                self._by_pid[parent].send(Reap(child.pid))
        child.end(_account(child, status))
        self._on_end(child)
        self._release(child)

    def _release(self, child: Child) -> None:
        child.end(Death("signal", signal.SIGKILL))
        child.cells = memoryview(bytearray(child.cells)).cast("d")  # its last status, as the slot is reused
        del self.children[child.slot]
        self._board.clear(child.slot)
        heapq.heappush(self._free, child.slot)
        with contextlib.suppress(OSError):
            os.unlink(child.output_path)
        try:
            os.rmdir(child.folder)
        except OSError:
            self._loop.run_in_executor(None, shutil.rmtree, child.folder, True)
        self._sweep_soon()

    def _sweep_soon(self) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(0.02, self._sweep)

    def _sweep(self) -> None:
        """End what dead workers left: it comes to us as orphans, even if it left their process group."""
        self._sweep_due = False
        for pid in linux.children():
            if pid not in self._by_pid:
                with contextlib.suppress(OSError):
                    if os.getsid(pid) not in self._by_pid:  # or else a live worker's background job
                        os.kill(pid, signal.SIGKILL)
                        self._sweep_soon()  # to reap it, and to end its own children
                    os.waitpid(pid, os.WNOHANG)


def _account(child: Child, status: int) -> Death:
    code = os.waitstatus_to_exitcode(status)
    cause = "signal" if code < 0 else "exit"
    if child.timed_out:
        cause = "timeout"
    elif child.cells[board.OUT_OF_MEMORY]:
        cause = "memory"
    return Death(
        cause,
        signal=-code if code < 0 else None,
        exit_code=code if code >= 0 else None,
        output="" if child.retired else _MODULES.sub("", child.printed()),
        in_call=bool(child.cells[board.IN_CALL]) or child.timed_out,
        limit=child.cells[board.LIMIT],
    )
