"""The supervision loop: start, fork, kill at the deadline, reap, and leave nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping

from isolate._broker.processes import output
from isolate._broker.processes.child import DYING_TIMEOUT, Child, Death, decode_report, kill_group
from isolate._broker.processes.guard import Guard
from isolate._protocol import status_table
from isolate._protocol.status_table import DEADLINE, KILL_PENDING
from isolate._protocol.supervisor_messages import ForkProcess, Pause, Paused, Ready, Reap, Report
from isolate._system import run_folder, system, worker_environ
from isolate._system.posix import MARKS
from isolate._system.shortage import FILES, PROCESSES, out_of, shortage
from isolate._system.trees import remove_tree
from isolate.errors import AtCapacity

_TICK = 0.025
_STALL = 0.25  # a tick this late means that the whole job was suspended
_FORK_TIMEOUT = 30.0
_STATUS_TIMEOUT = 2.0  # for a parent, which may be a busy worker, to say how its child ended
_FILES_PER_PROCESS = 4
_FILES_FOR_CLIENTS = 100  # ZeroMQ aborts if it has no descriptor for a new connection
_CRASHES = {"Segm": signal.SIGSEGV, "Abort": signal.SIGABRT, "Bus": signal.SIGBUS, "Illegal": signal.SIGILL}
_MODULES = re.compile(r"\nExtension modules: .*\n?\Z")  # faulthandler's long last line would crowd out the stack


class Supervisor:
    def __init__(self, folder: str, sockets: str, on_end: Callable[[Child], None]) -> None:
        system.adopt_orphans()
        self._roots = list(dict.fromkeys((folder, sockets)))
        self._folder = _new_folder(folder)
        self._sockets = os.path.join(sockets, os.path.basename(self._folder))
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._file_limit = system.raise_file_limit()
        self._table_fd = system.shared_memory(status_table.SIZE)
        self.table = status_table.StatusTable(self._table_fd)
        self._free: list[int] = []
        self._slots = 0
        self._serial = itertools.count()
        self._run_mark = run_folder.number_of(folder) * MARKS
        self.children: dict[int, Child] = {}  # by slot
        self._by_pid: dict[int, Child] = {}
        self.guard = Guard(self._by_pid)
        self._polled: set[Child] = set()  # those for whose end no descriptor stands
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        self._sweep_due = False
        self._sweep_cost = 0.0
        self._fence = threading.Lock()

    def start(self, python: str, environ: Mapping[str, str]) -> Child:
        """Start a new interpreter. A template is never forked from a process with threads."""
        child = self._new_child()
        fds = (*child.far_ends, self._table_fd)
        arguments = [*map(str, (*fds, child.slot, child.mark)), child.folder]
        try:
            with open(child.output_path, "ab") as file:
                process = subprocess.Popen(
                    [python, "-u", "-P", worker_environ.BOOT, "template", *arguments],
                    env={**environ, "ISOLATE_MARK": str(self._run_mark)},  # all that a fork of it shows, if portable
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
        """Have `parent` fork. The child takes instructions at once; the future is the parent's report, if any."""
        child = self._new_child()
        born: asyncio.Future[Report | None] = self._loop.create_future()
        instruction = ForkProcess(child.slot, child.folder, child.mark)
        self._have_made(parent, child, instruction, lambda report: None if born.done() else born.set_result(report))
        return child, born

    def pause(
        self, worker: Child, on_report: Callable[[Report | None], None], beside: str, *, checkpoint: bool
    ) -> Child:
        """Have a worker leave a paused process, with its files `beside` this folder. There may be none."""
        child = self._new_child()
        child.folder = f"{beside}.{child.mark:x}"
        self._have_made(worker, child, Pause(child.slot, child.folder, child.mark, checkpoint), on_report)
        return child

    def _have_made(
        self, maker: Child, child: Child, instruction: ForkProcess, on_report: Callable[[Report | None], None]
    ) -> None:
        def on_reply(data: memoryview | None) -> None:
            for fd in child.far_ends:
                os.close(fd)
            report = None if data is None else decode_report(data)
            maker.was_pausing &= report is None
            if isinstance(report, Ready | Paused) and report.pid is not None:
                self._watch(child, report.pid)
            else:
                self._release(child)
            on_report(report)

        maker.was_pausing = isinstance(instruction, Pause)
        maker.set_deadline(_FORK_TIMEOUT)
        maker.send(instruction, on_reply, child.far_ends, awaited=getattr(instruction, "checkpoint", False))

    def mend_folders(self) -> None:
        """Make our folders again, if a cleaner of temporary files has removed some or all of them."""
        with contextlib.suppress(OSError):
            for root in self._roots:
                if not os.path.isdir(journals := os.path.join(root, "journals")):
                    os.makedirs(root, mode=0o700, exist_ok=True)
                    run_folder.lock(root)
                    os.mkdir(journals, mode=0o700)
            if not os.path.isdir(self._folder):
                os.mkdir(self._folder)

    def files_left(self) -> int:
        try:
            return self._file_limit - len(os.listdir("/dev/fd"))
        except OSError:
            return 0

    async def run(self) -> None:
        then = time.monotonic()
        for tick in itertools.count():
            await asyncio.sleep(pause := _TICK if self.children else 10 * _TICK)
            now = time.monotonic()
            stall, then = now - then - pause, now
            for slot, deadline in self.table.deadlines(self._slots).items():
                if child := self.children.get(slot):
                    self._enforce(child, deadline, now, stall if stall > _STALL else 0.0)
            if tick % 40 == 0:
                self.mend_folders()
                self._sweep_soon()  # not on SIGCHLD, as thousands at once would overflow the loop's wake-up socket
                self._loop.run_in_executor(None, output.trim, [child.output_path for child in self.children.values()])
                for child in list(self._polled):  # a child's own child may keep its control socket open
                    self._poll(child, again=None)

    async def stop(self) -> None:
        """Wait for the workers that are closing their environments, and end everything else."""
        for child in list(self.children.values()):
            child.retire()
        if children := list(self.children.values()):
            patience = DYING_TIMEOUT + max(child.close_timeout for child in children)
            await asyncio.wait([child.ended for child in children], timeout=patience)
        deadline = time.monotonic() + DYING_TIMEOUT
        while (self.sweep() or self.children) and time.monotonic() < deadline:
            for child in list(self.children.values()):
                child.kill()
            await asyncio.sleep(0.005)

    def _enforce(self, child: Child, deadline: float, now: float, stall: float) -> None:
        suspended_time = stall + (child.suspended_time[1] if child.suspended_time[0] == deadline else 0.0)
        child.suspended_time = deadline, suspended_time
        if deadline + suspended_time < now:
            # A worker clears its deadline and then looks for this, so either it doesn't answer or we don't kill it.
            child.status[KILL_PENDING] = deadline
            with self._fence:  # taking a lock keeps the processor from reading before it has written
                late = child.status[DEADLINE] == deadline
            if late:
                child.timed_out = True
                child.kill()

    def _new_child(self) -> Child:
        crowded = len(self.children) * (_FILES_PER_PROCESS + 2) + 4 * _FILES_FOR_CLIENTS > self._file_limit
        if crowded and self.files_left() < min(_FILES_FOR_CLIENTS, self._file_limit // 8):
            raise out_of(FILES)
        if len(self.children) >= status_table.SLOTS:
            raise out_of(PROCESSES)
        self.mend_folders()
        slot = heapq.heappop(self._free) if self._free else self._slots
        self._slots = max(self._slots, slot + 1)
        serial = next(self._serial) % (MARKS - 1) + 1
        folder, sockets = os.path.join(self._folder, f"{serial:x}"), f"{self._sockets}.{serial:x}"
        try:
            child = Child(slot, self.table, folder, sockets, self._run_mark + serial, self._poll, self.guard.watch)
        except OSError as error:
            heapq.heappush(self._free, slot)
            raise shortage(error) or AtCapacity(f"The broker can't start another process: {error}.") from None
        self.children[slot] = child
        return child

    def _watch(self, child: Child, pid: int) -> None:
        child.pid, self._by_pid[pid] = pid, child
        if (fd := system.exit_descriptor(pid)) is None:
            self._polled.add(child)
            self._poll(child, again=None)
        else:
            self._loop.add_reader(fd, self._on_exit, child, fd)
        if child.death is not None:
            kill_group(pid)
            self._poll(child)

    def _on_exit(self, child: Child, fd: int) -> None:
        self._loop.remove_reader(fd)
        os.close(fd)
        self._reap(child)

    def _poll(self, child: Child, again: float | None = 0.001) -> None:
        """Look for the end of a process that seems to be ending, ever less often."""
        if child in self._polled and child.pid is not None:
            if system.has_ended(child.pid):
                self._polled.remove(child)
                self._reap(child)
            elif again is not None and again < 1:
                self._loop.call_later(again, self._poll, child, 1.5 * again)

    def _reap(self, child: Child) -> None:
        """Find out how a process ended. Its parent leaves it unreaped until then, so its id is still its own."""
        pid = child.pid
        assert pid is not None
        del self._by_pid[pid]
        parent, status = system.post_mortem(pid) or (0, None)
        if parent:
            kill_group(pid)
        if child.was_pausing and parent in self._by_pid:
            self._loop.call_later(_STATUS_TIMEOUT, self._reap_unreported, self._by_pid[parent])
        if process := self._started.pop(pid, None):
            code = process.wait()
            status = -code if code < 0 else code << 8
        elif parent == os.getpid():
            status = os.waitpid(pid, 0)[1]
        elif parent in self._by_pid and (status is not None or child.retired or child.timed_out):
            self._by_pid[parent].send(Reap(pid))
        elif parent in self._by_pid:

            def on_reply(data: memoryview | None) -> None:
                self._account(child, None if data is None else getattr(decode_report(data), "status", None))

            self._by_pid[parent].send(Reap(pid, report=True), on_reply)
            self._loop.call_later(_STATUS_TIMEOUT, self._account, child, None)
            return
        self._account(child, status)

    def _reap_unreported(self, parent: Child) -> None:
        """A worker's paused copy is its sibling. If the worker died before it reported one, nobody waits for that."""
        if parent.death is None and parent.pid is not None:
            for pid in system.descendants(parent.pid):
                if (
                    pid not in self._by_pid
                    and (system.post_mortem(pid) or (0,))[0] == parent.pid
                    and system.has_ended(pid)
                ):
                    parent.send(Reap(pid))

    def _account(self, child: Child, status: int | None) -> None:
        if self.children.get(child.slot) is child:
            child.end(_death_of(child, _signal_in(child.printed()) if status is None else status))
            self._on_end(child)
            self._release(child)

    def _release(self, child: Child) -> None:
        child.end(Death("signal", signal.SIGKILL))
        child.leave_table()
        del self.children[child.slot]
        self.table.clear(child.slot)
        heapq.heappush(self._free, child.slot)
        for path in (child.output_path, f"{child.folder}.log"):
            with contextlib.suppress(OSError):
                os.unlink(path)
        if os.path.lexists(child.folder):
            self._loop.run_in_executor(None, remove_tree, child.folder)
        self._sweep_soon()

    def _sweep_soon(self) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(max(0.02, 20 * self._sweep_cost), self.sweep)

    def sweep(self) -> bool:
        """End what dead workers left, even if it left their process group. Return whether there was any."""
        self._sweep_due, found, started = False, False, time.monotonic()
        live = {self._run_mark, *(child.mark for child in self.children.values())}
        try:
            ours, suspects = set(system.children()), set(system.suspects())
        except OSError:  # there is no descriptor to look with
            self._sweep_soon()
            return False
        for pid in suspects - self._by_pid.keys():
            mark = system.mark_of(pid) or 0
            with contextlib.suppress(OSError):
                marked = mark // MARKS * MARKS == self._run_mark
                if mark not in live if marked else pid in ours and os.getpgid(pid) not in self._by_pid:
                    os.kill(pid, signal.SIGKILL)
                    found = True
                if pid in ours:
                    os.waitpid(pid, os.WNOHANG)
        self._sweep_cost = time.monotonic() - started
        if found:
            self._sweep_soon()  # to reap it, and to end its own children
        return found


def _new_folder(parent: str) -> str:
    """Return a folder that is new, as an embedded broker may follow a killed one in the same run folder."""
    os.makedirs(parent, mode=0o700, exist_ok=True)
    for number in range(1 << 20):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path := os.path.join(parent, f"{number:x}"))
            break
    return path


def _signal_in(printed: str) -> int:
    """An orphan's status is lost on the portable path. But one that crashed has said how, and any other was killed."""
    return next(
        (signum for text, signum in _CRASHES.items() if f"Fatal Python error: {text}" in printed), signal.SIGKILL
    )


def _death_of(child: Child, status: int) -> Death:
    code = os.waitstatus_to_exitcode(status)
    cause = "signal" if code < 0 else "exit"
    if child.timed_out:
        cause = "timeout"
    elif child.status[status_table.OUT_OF_MEMORY]:
        cause = "memory"
    return Death(
        cause,
        signal=-code if code < 0 else None,
        exit_code=code if code >= 0 else None,
        output="" if child.retired else _MODULES.sub("", child.printed()),
        in_call=bool(child.status[status_table.IN_CALL]) or child.timed_out,
        limit=child.status[status_table.LIMIT],
        notices=None if child.retired else child.last_notices(),
    )
