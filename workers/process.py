"""A supervised process: its socket to the supervisor, its slot in the status table, and how it forks."""

from __future__ import annotations

import array
import collections
import contextlib
import io
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from isolate._protocol import status_table
from isolate._protocol.failures import failure_of
from isolate._protocol.framing import Frames, frame
from isolate._protocol.messages import AnyCall, Failure
from isolate._protocol.status_table import DEADLINE, KILL_PENDING, LIMIT
from isolate._protocol.supervisor_messages import (
    AnyInstruction,
    Errand,
    ErrandRun,
    ForkProcess,
    Guarded,
    Ready,
    Reap,
    Report,
    Unasked,
)
from isolate._system import errands, system
from isolate._system.posix import fork_unnoticed, set_variable
from isolate._system.shortage import shortage
from isolate._system.worker_environ import WITHHELD
from isolate.errors import AtCapacity

from .interpreter import own_forks, sqlite_vfs
from .seeding import entropy

_decode = msgspec.msgpack.Decoder(AnyInstruction | AnyCall).decode
_FD_SPACE = socket.CMSG_SPACE(8)

#: Which of the variables that differ between forks, or that a sandbox withholds, have been looked up.
looked_up: set[str] = set()


class Message(NamedTuple):
    content: Any
    raw: memoryview
    ends: tuple[int, ...]  # with a `ForkProcess`: the child's control socket and lifeline


class Process:
    def __init__(self, control: int, lifeline: int, table_fd: int, slot: int, mark: int, folder: str) -> None:
        self.table = status_table.StatusTable(table_fd)
        os.close(table_fd)
        self.inbox: collections.deque[Message] = collections.deque()
        self._settle(control, lifeline, ForkProcess(slot, folder, mark))
        self._streams = {fd: _file_at(fd) for fd in (0, 1, 2)}
        _note_lookups()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = _stream(1), _stream(2)  # type: ignore[misc]

    def receive(self) -> Message:
        """Wait for the supervisor's next message."""
        while not self.inbox:
            self.read()
        return self.inbox.popleft()

    def read(self) -> None:
        """Put what has come from the supervisor into the inbox."""
        data, extras, _, _ = self.control.recvmsg(self._frames.want, _FD_SPACE)
        if not data:
            os._exit(0)
        for _, _, fds in extras:
            self._fds.extend(array.array("i", fds))
        for raw in self._frames.feed(data):
            content = _decode(raw)
            count = 2 if isinstance(content, ForkProcess) else isinstance(content, ErrandRun) and content.has_file
            self.inbox.append(Message(content, raw, tuple(self._fds.popleft() for _ in range(count))))

    def ask(self, message: Unasked, is_reply: Callable[[Any], bool]) -> Message:
        """Tell the supervisor this, and wait for its reply. Other messages stay in the inbox."""
        self.tell(message)
        while (reply := next((each for each in self.inbox if is_reply(each.content)), None)) is None:
            self.read()
        self.inbox.remove(reply)
        return reply

    def run_errand(self, name: str, arguments: tuple[Any, ...]) -> Any:
        encoded = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
        reply = self.ask(Errand(name, encoded), lambda content: isinstance(content, ErrandRun))
        if reply.content.errno is not None:
            raise OSError(reply.content.errno, os.strerror(reply.content.errno), arguments[0])
        for fd in reply.ends:
            os.set_inheritable(fd, False)
        return reply.ends[0] if reply.ends else reply.content.result

    def hand_over(self, rules: Guarded, listener: int) -> None:
        data = frame(rules)
        self.control.sendall(data[socket.send_fds(self.control, [data], [listener]) :])
        os.close(listener)

    def tell(self, message: Report | Unasked) -> None:
        self.control.sendall(frame(message))

    def report(self, report: Report) -> None:
        self.clear_deadline()
        self.tell(report)

    def set_deadline(self, timeout: float | None) -> None:
        """Have the supervisor kill this process unless it clears the deadline within `timeout`."""
        self.status[LIMIT] = timeout or 0.0
        self.status[DEADLINE] = monotonic() + timeout if timeout else 0.0

    def clear_deadline(self) -> None:
        deadline, self.status[DEADLINE] = self.status[DEADLINE], 0.0
        if deadline and self.status[KILL_PENDING] == deadline:
            self.await_death(deadline)

    def await_death(self, deadline: float) -> None:
        """The supervisor has seen that we are late. If we answered now, its kill would hit the next call."""
        self.status[DEADLINE] = deadline
        time.sleep(60)
        os._exit(1)

    def own_files(self) -> set[int]:
        return {self.control.fileno(), self._lifeline, *self._fds, *(fd for each in self.inbox for fd in each.ends)}

    def serve_forks(self, *, is_paused: bool, after_fork: Callable[[], object] = lambda: None) -> Message:
        """As a template or a paused process: fork on demand. Return the first other message, in whichever process."""
        while True:
            if isinstance((message := self.receive()).content, Reap):
                self.reap(message.content)
            elif type(message.content) is not ForkProcess:
                return message
            elif not self._fork(message, fork_unnoticed if is_paused else _fork_of_a_template):
                after_fork()

    def fork_apart(self, message: Message) -> bool:
        """Make a copy that isn't our child, where the environment would see it. Return True in the copy."""
        if in_copy := system.fork_apart():
            self._become_child(message)
        return in_copy

    def reap(self, instruction: Reap) -> None:
        status = None
        with contextlib.suppress(ChildProcessError):
            status = os.waitpid(instruction.pid, 0)[1]  # the child has ended, or has been killed
        if instruction.report:
            self.report(Ready(status=status))

    def _fork(self, message: Message, fork: Callable[[], int]) -> bool:
        """Return True in the child."""
        try:
            pid = fork()
        except OSError as error:
            self.report(refusal_of(error))
        else:
            if pid == 0:
                self._become_child(message)
                return True
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # now, or our own death could take it along before it has had a turn
            self.report(Ready(pid))
        for fd in message.ends:
            os.close(fd)
        return False

    def _become_child(self, message: Message) -> None:
        for fd in self.own_files() - {self.control.fileno()}:
            os.close(fd)
        self.control.close()
        self.inbox.clear()
        self._settle(message.ends[0], message.ends[1], message.content)

    def _settle(self, control: int, lifeline: int, identity: ForkProcess) -> None:
        with contextlib.suppress(PermissionError):  # a new interpreter leads a session already
            os.setpgid(0, 0)
        own_forks.adopt_this_process()
        system.die_with(lifeline)
        system.mark(identity.mark)
        os.set_inheritable(control, False)
        os.set_inheritable(lifeline, False)
        self._lifeline, self.folder = lifeline, identity.folder
        self.control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, control)
        self.control.setblocking(True)
        self._frames = Frames()
        self._fds: collections.deque[int] = collections.deque()
        self.status, self.name = self.table.slot(identity.slot), self.table.name(identity.slot)

    def own_output(self, *, is_woken: bool = False) -> None:
        """Print to a file of our own, since a pipe could fill up and block. The supervisor trims it."""
        fds = self.own_streams() if is_woken else {0, 1, 2}
        with contextlib.suppress(OSError):  # with no room for it, our parent's will do
            output = self.open_beside(".out")
            for fd in fds - {0}:
                os.dup2(output, fd)
            os.close(output)
        self._streams = {fd: _file_at(fd) for fd in fds}

    def own_streams(self) -> set[int]:
        """Return the standard streams that the environment hasn't pointed elsewhere."""
        output = {self._streams.get(1), self._streams.get(2)} - {None}
        return {fd for fd in (0, 1, 2) if (now := _file_at(fd)) in (None, self._streams.get(fd)) or now in output}

    def open_beside(self, suffix: str) -> int:
        return int(errands.run("open", f"{self.folder}{suffix}", os.O_WRONLY | os.O_APPEND | os.O_CREAT))

    def forget_output(self) -> None:
        """What an earlier session has printed is none of the next one's."""
        with contextlib.suppress(OSError):  # this process has no file of its own
            if os.stat(path := f"{self.folder}.out").st_size:
                os.truncate(path, 0)


def _fork_of_a_template() -> int:
    """Libraries are to know of this one, since a worker is another process than the one that imported them."""
    state = random.getstate()
    with entropy.forking_ourselves():
        pid = os.fork()
    if not pid:
        random.setstate(state)  # CPython reseeds `random` in a child
    return pid


def _file_at(fd: int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := os.fstat(fd)).st_dev, status.st_ino
    return None


def use_as_temporary(folder: str) -> None:
    set_variable("TMPDIR", folder)
    sqlite_vfs.use_as_temporary(folder)
    tempfile.tempdir = None
    looked_up.discard("TMPDIR")


def refusal_of(error: OSError) -> Failure:
    return failure_of(shortage(error) or AtCapacity(f"The system refuses another process: {error}"))


def _note_lookups() -> None:
    environ: Any = os.environ
    encode, noted = environ.encodekey, {"TMPDIR", "ISOLATE_SLOT", *os.environ.get(WITHHELD, "").split()}

    def noting(name: str) -> Any:
        if name in noted:
            looked_up.add(name)
        return encode(name)

    environ.encodekey = noting


class _Output(io.FileIO):
    """Drops what a full disk won't take, since `print` would otherwise raise halfway through a step."""

    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            super().write(data)
        return memoryview(data).nbytes


def _stream(fd: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(_Output(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
