"""A shell for a tool class to hold. It keeps no process between commands, so its session can still be forked."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import math
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from dataclasses import dataclass
from numbers import Real
from typing import IO, Any

from isolate._system import system
from isolate._system.ports import listens
from isolate._system.posix import COMMAND_MARK
from isolate.errors import ConfigError

#: Those that have services, which a copy of this process has to start again.
with_services: weakref.WeakSet[Shell] = weakref.WeakSet()

#: isolate gives a fork other values of these, so they are the process's unless a command has changed them.
_OF_THE_PROCESS = (b"TMPDIR", b"ISOLATE_SLOT", b"ISOLATE_MARK")
#: A line of `export -p`. Its `text` is the value, unless that has an escape in it.
_DECLARATION = re.compile(rb"""declare -x (?P<name>\w+)(?:="(?P<text>[^"\\]*)"|="(?:[^"\\]|\\.)*")?\n""")
_POLL, _PORT_PATIENCE, _DYING_PATIENCE = 0.02, 2.0, 5.0
_LOWEST_FD = 211  # of ours in bash. Scripts name the first few, and 200
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Done:
    """What came of a command. After a timeout its `exit_code` is 124, and after a signal 128 more than that one's."""

    output: str
    exit_code: int
    timed_out: bool


@dataclass
class _Service:
    command: str
    port: int
    timeout: float
    cwd: str
    variables: bytes
    pid: int = 0
    mark: int = 0


class Shell:
    """Runs commands in bash. Its working folder and its exported variables last from one to the next."""

    def __init__(self, cwd: str | os.PathLike[str] | None = None, timeout: float = 30.0, max_output: int = 16_000):
        self.cwd = os.path.abspath("." if cwd is None else cwd)
        if not os.path.isdir(self.cwd):
            raise ConfigError(f"A Shell's cwd must be a folder, and {self.cwd!r} is none.")
        self._timeout, self._max_output = _positive("timeout", timeout), int(_positive("max_output", max_output))
        self._variables = b""  # as a script. Until the first command has run, they are this process's
        self._services: dict[int, _Service] = {}

    def run(self, command: str, timeout: float | None = None, max_output: int | None = None) -> Done:
        """Run a command with no input. Whatever it has started ends with it."""
        deadline = time.monotonic() + (self._timeout if timeout is None else _positive("timeout", timeout))
        output = _Output(self._max_output if max_output is None else int(_positive("max_output", max_output)))
        if "\0" in command:
            return Done("A command can't have a NUL character in it.\n", 2, False)
        if not os.access(f"{self.cwd}/.", os.X_OK):
            gone = self.cwd
            while not os.access(f"{self.cwd}/.", os.X_OK):
                self.cwd = os.path.dirname(self.cwd)
            return Done(f"The command wasn't run, since {gone} is gone. The folder is {self.cwd} now.\n", 1, False)
        with _scratch() as state:
            process, mark = _start(command, self.cwd, self._variables, subprocess.PIPE, state)
            with process:
                timed_out = True
                try:
                    timed_out = _read_until_it_ends(process, output, deadline)
                finally:
                    if timed_out or not system.has_left_nothing(process.pid):
                        _end(process.pid, mark)
                        _collect_orphans_of_services()
                assert process.stdout is not None
                while select.select([process.stdout], [], [], 0)[0] and output.read(process.stdout.fileno()):
                    pass
            state.seek(0)
            if len(kept := state.read().split(b"\0")) > 2 and not timed_out:
                cwd = os.fsdecode(kept[-3])
                self.cwd, self._variables = cwd if os.path.isabs(cwd) else self.cwd, kept[-2] or b":"
        code = process.returncode
        return Done(output.text(), 124 if timed_out else code if code >= 0 else 128 - code, timed_out)

    def service(self, command: str, port: int, timeout: float | None = None) -> None:
        """Start a command that is to go on running, in place of any earlier one on that port, and wait for the port."""
        if not (isinstance(port, int) and 0 < port < 65536):
            raise ConfigError(f"A service's port is a number from 1 to 65535, not {port!r}.")
        if (earlier := self._services.pop(port, None)) is not None:
            _stop(earlier)
        patience = self._timeout if timeout is None else _positive("timeout", timeout)
        _launch(service := _Service(command, port, patience, self.cwd, self._variables))
        self._services[port] = service
        if self not in with_services:
            with_services.add(self)
            weakref.finalize(self, _stop_all, self._services)

    def close(self) -> None:
        """End its services. They also end with this object, and with the session."""
        _stop_all(self._services)

    def __repr__(self) -> str:
        return f"<Shell in {self.cwd}>"


def is_of_a_service(pid: int) -> bool:
    return any(_belongs(pid, service.pid, service.mark) for service in _all_services())


def running_services() -> list[tuple[_Service, bool]]:
    """Also say whether each is listening."""
    if not (services := _all_services()):
        return []
    alive = [pid for pid in system.descendants(os.getpid()) if system.state_of(pid) != "ended"]
    running = (each for each in services if any(_belongs(pid, each.pid, each.mark) for pid in alive))
    return [(each, listens(os.getpid(), each.port)) for each in running]


def start_again(service: _Service, *, is_listening: bool) -> None:
    _launch(service, "a+b", waits=is_listening)


def _all_services() -> list[_Service]:
    return sorted((each for shell in with_services for each in shell._services.values()), key=lambda each: each.mark)


class _Output:
    """Keeps the start and the end. A character may take four bytes."""

    def __init__(self, most: int) -> None:
        self._most, self._size = most, 0
        self._head, self._tail = bytearray(), bytearray()

    def read(self, fd: int) -> bool:
        self._size += len(data := os.read(fd, 1 << 16))
        room = max(0, 4 * self._most - len(self._head))
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -4 * self._most]
        return bool(data)

    def text(self) -> str:
        whole = (self._head + self._tail).decode(errors="replace")
        if len(whole) <= self._most:
            return whole
        half = max(0, self._most - len(_cut(self._size))) // 2
        start, end = whole[:half], whole[len(whole) - half :]
        return f"{start}{_cut(max(1, self._size - len(f'{start}{end}'.encode())))}{end}"


def _cut(size: int) -> str:
    return f"\n[... {size:,} bytes cut ...]\n"


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"A Shell's {name} must be a positive number, not {value!r}.")
    return float(value)


def _scratch() -> IO[bytes]:
    """Return a file with no name, which is therefore none of the session's files."""
    fd, lowest = system.shared_memory(0), min(_LOWEST_FD, os.sysconf("SC_OPEN_MAX") * 7 // 8)
    try:
        return open(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest), "r+b", buffering=0)
    finally:
        os.close(fd)


def _start(
    command: str, cwd: str, variables: bytes, output: Any, state: IO[bytes] | None
) -> tuple[subprocess.Popen[bytes], int]:
    """The command comes in a file, since an argument's length is limited. Our script is one line long."""
    mark, ours = next(_numbers), vars(os.environb)["_data"]  # the mapping itself is slow to go through
    environ, declarations = _environ_and_script(variables, tuple(ours.items()))
    own = {name.decode(): os.fsdecode(ours[name]) for name in _OF_THE_PROCESS if name in ours}
    with _scratch() as source:
        fd, script, last = source.fileno(), "", "exit"  # bash stays, to collect a service that is killed
        source.write(declarations + b"\0" + command.encode(errors="replace") + b"\0")
        source.seek(0)
        if state is not None:
            unchanged = "".join(f"[[ ${name} == {shlex.quote(text)} ]] && unset {name}; " for name, text in own.items())
            last = "{ __keep $?; } 2>/dev/null"  # the command may set a trap of its own, or exit
            script = (
                f"__keep() {{ set +aeux; [[ $__kept ]] && return $1; __kept=1; "
                f"{unchanged} unset {COMMAND_MARK} SHLVL; export -n PWD; printf '%s\\0' \"$PWD\"; "
                f"export -p; export -pf; printf '\\0'; return $1; }} >&{state.fileno()}; trap '{last}' EXIT; "
            )
        script += f"{system.bash_that_marks(mark)}; "
        script += f'IFS= read -rd "" -u {fd} __text; eval "$__text" 2>/dev/null; '
        script += f'IFS= read -rd "" -u {fd} __text; exec {fd}<&-; eval "$__text"; {last}'
        process = subprocess.Popen(
            ["bash", "--norc", "-c", script],
            cwd=cwd,
            env={**environ, b"PWD": os.fsencode(cwd)},
            executable=_bash(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[fd] if state is None else [fd, state.fileno()],
            start_new_session=True,
        )
    return process, mark


@functools.lru_cache(maxsize=1)
def _environ_and_script(
    variables: bytes, inherited: tuple[tuple[bytes, bytes], ...]
) -> tuple[dict[bytes, bytes], bytes]:
    """bash is slow to declare variables. So it inherits those that are still as this process has them."""
    ours = dict(inherited)
    if not variables:
        return ours, b""
    environ = {name: ours[name] for name in _OF_THE_PROCESS if name in ours}
    declarations, at = [], 0
    while found := _DECLARATION.match(variables, at):
        if found["text"] is not None and ours.get(found["name"]) == found["text"]:
            environ[found["name"]] = found["text"]
        else:
            declarations.append(found[0])
        at = found.end()
    return environ, b"".join(declarations) + variables[at:]


@functools.cache
def _bash() -> str:
    if (path := shutil.which("bash")) is None:
        raise ConfigError("A Shell needs bash, and there is none on the PATH.")
    return path


def _read_until_it_ends(process: subprocess.Popen[bytes], output: _Output, deadline: float) -> bool:
    """Return whether it ran out of time. What it has started may hold its output open, or it may have closed that."""
    assert process.stdout is not None
    poll = select.poll()
    poll.register(process.stdout, select.POLLIN)
    if (ended := system.exit_descriptor(process.pid)) is not None:
        poll.register(ended, select.POLLIN)
    try:
        while (left := deadline - time.monotonic()) > 0:
            ready = [fd for fd, _ in poll.poll(1000 * min(left, _POLL if ended is None else 3600))]
            if process.stdout.fileno() in ready and not output.read(process.stdout.fileno()):
                poll.unregister(process.stdout)
            if ended in ready or (ended is None and system.has_ended(process.pid)):
                return False
        return True
    finally:
        if ended is not None:
            os.close(ended)


def _end(leader: int, mark: int) -> None:
    """End a bash that hasn't been reaped, and all that it has started, even in a session of its own."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGSTOP)  # or one would go on to its next statement when its child is killed
    for _ in range(100):  # one may be starting another
        below = set(system.descendants(leader))
        others = (pid for pid in system.descendants(os.getpid()) if pid != leader)
        doomed = [pid for pid in others if pid in below or _belongs(pid, leader, mark)]
        for signum, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), doomed):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signum)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
        if not doomed:
            return
        for pid in doomed:
            system.await_end(pid, _DYING_PATIENCE)
            with contextlib.suppress(ChildProcessError):  # a worker adopts orphans, and any other process doesn't
                os.waitpid(pid, 0)
        time.sleep(0.001)


def _collect_orphans_of_services() -> None:
    leaders = {service.pid for service in _all_services()}
    for pid in system.children() if leaders else ():
        if pid not in leaders and is_of_a_service(pid):
            with contextlib.suppress(ChildProcessError):  # another thread has been quicker
                os.waitpid(pid, os.WNOHANG)


def _belongs(pid: int, leader: int, mark: int) -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getsid(pid) == leader or system.is_of_command(pid, mark)
    return False


def _launch(service: _Service, mode: str = "w+b", *, waits: bool = True) -> None:
    deadline = time.monotonic() + _PORT_PATIENCE  # for one that is being ended
    while listens(os.getpid(), service.port):
        if time.monotonic() > deadline:
            raise ConfigError(f"Port {service.port} is in use. In a sandbox, each session has ports of its own.")
        time.sleep(_POLL)
    with open(os.path.join(tempfile.gettempdir(), f"service-{service.port}.log"), mode, buffering=0) as log:
        process, service.mark = _start(service.command, service.cwd, service.variables, log, None)
        service.pid, process.returncode = process.pid, 0  # this process waits for the service, and no copy does
        deadline = time.monotonic() + service.timeout
        while waits and not listens(os.getpid(), service.port):
            ended = os.waitid(os.P_PID, service.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if (ended is not None and ended.si_status) or time.monotonic() > deadline:
                _stop(service)
                said = os.pread(log.fileno(), 2000, max(0, log.seek(0, os.SEEK_END) - 2000)).decode(errors="replace")
                how = "has ended" if ended and ended.si_status else f"didn't open its port in {service.timeout:g} s"
                raise ConfigError(f"The service for port {service.port} {how}. Its output ends with: {said}")
            time.sleep(_POLL / 4)


def _stop_all(services: dict[int, _Service]) -> None:
    while services:
        _stop(services.popitem()[1])


def _stop(service: _Service) -> None:
    if service.pid in system.children():
        _end(service.pid, service.mark)
        os.waitpid(service.pid, 0)
