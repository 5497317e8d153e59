"""The supervisor's handle on one process, and the account of how that process ended."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import errno
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from isolate._broker.processes import output
from isolate._protocol import pipes, status_table
from isolate._protocol.failures import printable
from isolate._protocol.framing import Frames, frame
from isolate._protocol.messages import Failure, Logged, Notices
from isolate._protocol.supervisor_messages import Errand, ErrandRun, Guarded, Instruction, Quit, Report, Unasked, Unsafe
from isolate._system import errands
from isolate.errors import ProtocolError

#: How long a process may take to go, once it has been killed or has closed its socket.
DYING_TIMEOUT = 5.0

_FENCE = threading.Lock()
_UNASKED = (b"\x91\x78", b"\x92\x79", b"\x93\x7a", b"\x94\x7b")  # how those messages start
_decode_unasked = msgspec.msgpack.Decoder(Unasked).decode
decode_report: Callable[[Any], Report] = msgspec.msgpack.Decoder(Report).decode
OnReply = Callable[[memoryview | None], None]  # None if the process died first


@dataclass
class Death(Exception):
    cause: str  # timeout, memory, signal or exit
    signal: int | None = None
    exit_code: int | None = None
    output: str = ""
    in_call: bool = False
    limit: float = 0.0
    notices: Notices | None = None  # of the call that it was in

    @property
    def accidental(self) -> bool:
        """Was it killed from outside, so that another try may go better?"""
        return self.cause == "signal" and self.signal == signal.SIGKILL

    def summary(self) -> str:
        if self.cause == "timeout":
            return f"was killed at its deadline of {self.limit:g} s"
        if self.cause == "memory":
            return "ran out of memory: it went past its memory_limit"
        if self.signal is None:
            return f"exited with code {self.exit_code}"
        name = {known.value: known.name for known in signal.Signals}.get(self.signal, self.signal)
        hint = " (the kernel sends that when memory runs out)" if self.accidental else ""
        return f"was killed by signal {name}{hint}"

    def failure(self, subject: str = "The worker", kind: str | None = None, advice: str = "") -> Failure:
        message = f"{subject} {self.summary()}.{advice}{_quoted(self.output)}"
        if kind is None and self.cause == "timeout":
            return Failure("StepTimeout", message)
        details: Any = {"signal": self.signal, "exit_code": self.exit_code, "stderr": self.output}
        return Failure(kind or "WorkerDied", message, details=details)


class Child:
    """Messages to a process are answered in order. None of this ever blocks the broker."""

    def __init__(
        self,
        slot: int,
        table: status_table.StatusTable,
        folder: str,
        sockets: str,
        mark: int,
        on_ending: Callable[[Child], None],
        on_guarded: Callable[[int, Guarded], None],
    ) -> None:
        """`on_ending` is called at each sign that the process is about to end."""
        self.slot = slot
        self.status = table.slot(slot)
        self.name = table.name(slot)
        self.episodes_seen = self.rests_seen = self.namings_seen = 0.0
        self.mark = mark
        self.on_unasked: Callable[[Unasked], None] = lambda message: None
        #: What went wrong as the environment was being closed.
        self.close_problem: str | None = None
        self.close_timeout = 0.0  # that it has been given
        self.suspended_time = 0.0, 0.0  # a deadline, and for how much of its time the job was suspended
        self.levels: dict[str, int] | None = None  # as last relayed
        self._sockets = sockets
        self._on_ending, self._on_guarded = on_ending, on_guarded
        self._received: list[int] = []  # descriptors
        self._lent: set[int] = set()  # which are closed once they have been sent
        self.folder = folder  # which it makes if it needs one
        self.output_path = f"{folder}.out"
        self.shown: str | None = None  # where a worker's client finds its session's files
        self.pid: int | None = None
        self.death: Death | None = None
        self.timed_out = self.was_pausing = False
        self.retired = False  # we asked it to end, so its death is no fault
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Death] = self._loop.create_future()
        self._socket, far_socket = socket.socketpair()
        far_lifeline, self._lifeline = os.pipe()
        pipes.resize(self._lifeline)  # nothing is ever written to it
        #: The process's own ends. They are closed here only once it has them, or macOS might drop them on the way.
        self.far_ends = (far_socket.detach(), far_lifeline)
        self._socket.setblocking(False)
        self._frames = Frames()
        self._waiting: collections.deque[OnReply] = collections.deque()
        self._outbox: collections.deque[tuple[memoryview, Sequence[int]]] = collections.deque()
        self._loop.add_reader(self._socket.fileno(), self._read)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self.status[status_table.IN_CALL])

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    @property
    def rests(self) -> bool:
        """Is it a warm worker, whose session has been closed?"""
        return bool(self.status[status_table.RESTS_UNTIL])

    def read_name(self) -> status_table.Name | None:
        return status_table.read_name(self.name) if self.status[status_table.NAMINGS] else None

    def evict(self) -> bool:
        """Keep a warm worker from being reopened, unless that has just happened. It looks for this as it wakes."""
        self.status[status_table.EVICTED] = 1.0
        with _FENCE:  # taking a lock keeps the processor from reading before it has written
            rests = self.rests
        self.status[status_table.EVICTED] = rests
        return rests

    def socket_for(self, session: str) -> str:
        """Return where it listens for this session. Only the holder knows the name."""
        return f"{self._sockets}.{session}"

    def leave_table(self) -> None:
        """Keep its last status, as its slot is to be used again."""
        self.status = memoryview(bytearray(self.status)).cast("d")
        self.name = memoryview(bytes(self.name)) if self.status[status_table.NAMINGS] else self.name

    def last_notices(self) -> Notices | None:
        """Return what it had logged and not yet sent."""
        with contextlib.suppress(OSError, ValueError, ProtocolError), open(f"{self.folder}.log", "rb") as file:
            return Notices([msgspec.msgpack.decode(each, type=Logged) for each in Frames().feed(file.read())])
        return None

    def printed(self) -> str:
        """Return the end of its output."""
        return output.read(self.output_path) if self.death is None else self.death.output

    def send(
        self, message: object, on_reply: OnReply | None = None, fds: Sequence[int] = (), *, awaited: bool = False
    ) -> None:
        """Queue a message, with descriptors to pass. One that is `awaited` is replied to ahead of all the others."""
        if on_reply is not None:
            self._waiting.appendleft(on_reply) if awaited else self._waiting.append(on_reply)
        self._outbox.append((memoryview(frame(message)), fds))
        if self.death is not None:
            self._abandon()
        elif len(self._outbox) == 1 and not self._write():
            self._loop.add_writer(self._socket.fileno(), self._write_more)

    async def ask(self, instruction: Instruction, timeout: float | None) -> Report:
        """Return the process's report, or raise its `Death`."""
        reply: asyncio.Future[memoryview | None] = self._loop.create_future()
        self.set_deadline(timeout)
        self.send(instruction, lambda data: None if reply.done() else reply.set_result(data))
        data = await reply
        if data is None:
            assert self.death is not None
            raise self.death
        report = decode_report(data)
        if isinstance(report, Failure) and report.trace:  # the environment raised, and no session has its output
            report.message += _quoted(self.printed())
        return report

    def set_deadline(self, timeout: float | None) -> None:
        """Set a deadline for the process to take up a message. From there on it sets its own."""
        if (
            timeout
            and self.death is None
            and not (self.status[status_table.DEADLINE] or self.status[status_table.IN_CALL])
        ):
            self.status[status_table.LIMIT] = timeout
            self.status[status_table.DEADLINE] = time.monotonic() + timeout

    def retire(self, close_timeout: float | None = None, *, replaced: bool = False) -> None:
        """End the process. If it is idle and has a `close_timeout`, its environment is closed first."""

        def on_reply(data: memoryview | None) -> None:
            if data is not None and isinstance(report := decode_report(data), Unsafe):
                self.close_problem = report.reason

        if self.death is None and not self.retired:
            self.retired = True
            if self.busy or close_timeout is None:
                self.kill()
            else:
                self.close_timeout = close_timeout
                self.set_deadline(close_timeout)
                self.send(Quit(replaced), on_reply)

    def kill(self) -> None:
        if self.death is not None:
            return
        if self.pid is None:
            self.end(
                Death("timeout" if self.timed_out else "signal", signal.SIGKILL, limit=self.status[status_table.LIMIT])
            )
        else:
            kill_group(self.pid)
            self._loop.call_soon(self._on_ending, self)

    def end(self, death: Death) -> None:
        """Record the death, and fail whatever still waits for an answer."""
        if self.death is None:
            while self._read():
                pass
            self.death = death
            if self.close_timeout and self.timed_out:
                self.close_problem = (
                    f"An environment's close() or exit handler was cut short after {self.close_timeout:g} s. "
                    "If it needs longer, raise the spec's close_timeout."
                )
            self._loop.remove_reader(self._socket.fileno())
            if self._outbox:
                self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            os.close(self._lifeline)
            self._abandon()
            self.ended.set_result(death)

    def _abandon(self) -> None:
        self._outbox.clear()
        while self._lent:
            os.close(self._lent.pop())
        while self._waiting:
            self._waiting.popleft()(None)

    def _read(self) -> bool:
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, self._frames.want, 1)
            self._received += fds
            messages = self._frames.feed(data)
        except BlockingIOError:
            return False
        except (OSError, ProtocolError):
            data = b""
        if not data:
            self._loop.remove_reader(self._socket.fileno())
            self.set_deadline(DYING_TIMEOUT)  # a child that has closed this socket is dying, or of no more use
            self._loop.call_soon(self._on_ending, self)
            return False
        for message in messages:
            if message[:2] in _UNASKED:
                self._on_unasked(_decode_unasked(message))
            elif self._waiting:
                self._waiting.popleft()(message)
        return True

    def _on_unasked(self, message: Unasked) -> None:
        if isinstance(message, Guarded) and self._received:
            os.set_inheritable(self._received[-1], False)
            self._on_guarded(self._received.pop(), message)
        elif isinstance(message, Guarded):
            self.kill()  # we had no descriptor to spare for its listener
        elif isinstance(message, Errand):
            self._run(message)
        else:
            self.on_unasked(message)

    def _run(self, errand: Errand) -> None:
        try:
            result = errands.run(errand.name, *errand.arguments)
        except OSError as error:
            self.send(ErrandRun(errno=error.errno or errno.EINVAL))
            return
        fds = [result] if errand.name in errands.OPENING else []
        self._lent.update(fds)
        self.send(ErrandRun(result, has_file=bool(fds)), fds=fds)

    def _write(self) -> bool:
        """Send what the socket will take. Return whether that was all."""
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                sent = socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
            except BlockingIOError:
                return False
            except OSError:
                sent = len(data)  # the child is dying, and its waiters will hear of that
            for fd in self._lent.intersection(fds):
                self._lent.remove(fd)
                os.close(fd)
            if sent < len(data):
                self._outbox[0] = data[sent:], ()
            else:
                self._outbox.popleft()
        return True

    def _write_more(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket.fileno())


def _quoted(text: str) -> str:
    return f"\nThe end of its output:\n{printable(text[-2000:].rstrip())}" if text.strip() else ""


def kill_group(pid: int) -> None:
    """Kill a process that we haven't yet let be reaped, so that its id is still its own, and its group."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
