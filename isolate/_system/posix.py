"""What isolate needs of an operating system, with POSIX and psutil only. gVisor and macOS get this.

psutil is imported where it is used, since a Linux interpreter given as `Spec.python` may do without it.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import signal
import sys
import tempfile
import time
from dataclasses import dataclass

#: Every process of a runtime has a mark: the runtime's number times this, plus that of its worker or template.
MARKS = 1 << 26
COMMAND_MARK = "ISOLATE_SHELL"

libc = ctypes.CDLL(None, use_errno=True)
_fork = ctypes.PyDLL(None, use_errno=True).fork  # which keeps the interpreter's lock


def checked(result: int, path: str | None = None) -> int:
    """Return what a function of C's has, or raise its error."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    return result


def syscall(number: int, *arguments: int | bytes) -> int:
    return checked(
        libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)))
    )


def fork_unnoticed() -> int:
    """Fork a process that has one thread. No hook of `os.register_at_fork` runs, so no library forgets anything."""
    return checked(_fork())


def set_variable(name: str, text: str) -> None:
    """Assigning to `os.environ` takes the `os.putenv` that an environment may have replaced."""
    os.putenv(name, text)
    vars(os.environ)["_data"][os.fsencode(name)] = os.fsencode(text)


@dataclass(frozen=True)
class Lock:
    kind: str  # POSIX, OFDLCK or FLOCK
    exclusive: bool
    start: int
    length: int  # 0 for all the rest


@dataclass(frozen=True)
class Mapping:
    address: int
    length: int
    protection: int
    offset: int
    path: str
    is_shared: bool


class Posix:
    # Watching processes

    def exit_descriptor(self, pid: int) -> int | None:
        """Return a descriptor that becomes readable when `pid` ends, or None if `has_ended` must be polled."""
        return None

    def has_ended(self, pid: int) -> bool:
        import psutil

        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except OSError:  # there is no descriptor to look with
            return not _exists(pid)

    def await_end(self, pid: int, patience: float) -> None:
        """A killed process holds its ports and its locks until its last thread has gone."""
        deadline = time.monotonic() + patience
        if (ended := self.exit_descriptor(pid)) is not None:
            (poll := select.poll()).register(ended, select.POLLIN)
            poll.poll(1000 * patience)
            os.close(ended)
        while self.state_of(pid) != "ended" and time.monotonic() < deadline:
            time.sleep(0.001)

    def post_mortem(self, pid: int) -> tuple[int, int | None] | None:
        """Return the parent of a dead process that nobody has reaped, and its wait status if that can be read."""
        import psutil

        try:
            return psutil.Process(pid).ppid(), None
        except (psutil.Error, OSError):
            return None

    # Leaving nothing behind

    def die_with(self, lifeline: int) -> None:
        """Have the kernel end this process group when the other end of the pipe `lifeline` closes.

        It works while the process spins in C, and unlike PR_SET_PDEATHSIG it follows the broker, not the parent.
        """
        if sys.platform != "linux" or signal.getsignal(signal.SIGIO) != signal.SIG_DFL:
            # Elsewhere the signal is discarded by default. A handler runs only between Python's instructions.
            def end_if_closed(signum: int, frame: object) -> None:
                (poll := select.poll()).register(lifeline, select.POLLIN)
                if poll.poll(0):
                    os.killpg(0, signal.SIGKILL)

            signal.signal(signal.SIGIO, end_if_closed)
        signal_when_closed(lifeline)

    def adopt_orphans(self) -> None:
        """Become the parent of any descendant whose own parent ends, so that `suspects` has few to look at."""

    def has_left_nothing(self, child: int) -> bool:
        """Is it certain that this child, which has ended, has left no process running?"""
        return False

    def mark(self, mark: int) -> None:
        """Mark this process, and all that it will start."""
        set_variable("ISOLATE_MARK", str(mark))

    def mark_of(self, pid: int) -> int | None:
        mark = self._variable_of(pid, "ISOLATE_MARK") or ""
        return int(mark) if mark.isdecimal() else None

    def bash_that_marks(self, number: int) -> str:
        """Return a statement that gives a command, and all that it will start, this number."""
        return f"export {COMMAND_MARK}={number}"

    def is_of_command(self, pid: int, number: int) -> bool:
        return self._variable_of(pid, COMMAND_MARK) == str(number)

    def _variable_of(self, pid: int, name: str) -> str | None:
        """Return the value that the process was started with."""
        import psutil

        try:
            return psutil.Process(pid).environ().get(name)
        except (psutil.Error, OSError):
            return None

    def suspects(self) -> list[int]:
        """In the broker: return processes among which are all that dead workers have left."""
        import psutil

        return psutil.pids()

    # Forking

    def fork_apart(self) -> bool:
        """Make a copy of this process that isn't its child. Return True in the copy."""
        if pid := fork_unnoticed():
            with contextlib.suppress(ChildProcessError):  # an environment may ignore SIGCHLD
                os.waitpid(pid, 0)
            return False
        with contextlib.suppress(OSError):
            if not fork_unnoticed():
                return True
        os._exit(0)

    # What a fork would share

    def path_of(self, fd: int) -> str | None:
        """Return the path of an open file, if this system can also tell its `locks_of`."""
        return None

    def locks_of(self, fd: int) -> list[Lock]:
        return []

    def mappings(self) -> list[Mapping]:
        """Return the mappings of files, where they can be listed."""
        return []

    def written_pages(self, mapping: Mapping) -> dict[int, bytes]:
        """Return the pages of a private mapping that are no longer its file's, by their addresses."""
        return {}

    def is_in_memory(self, path: str) -> bool:
        """Is it on a tmpfs?"""
        return False

    def children(self) -> list[int]:
        import psutil

        return [child.pid for child in psutil.Process().children()]

    def descendants(self, pid: int) -> list[int]:
        import psutil

        with contextlib.suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        return []

    def state_of(self, child: int) -> str:
        """Is it `running`, `waiting` or `ended`?"""
        import psutil

        try:
            return {"zombie": "ended", "running": "running"}.get(psutil.Process(child).status(), "waiting")
        except psutil.NoSuchProcess:
            return "ended"

    def thread_count(self) -> int:
        import psutil

        return psutil.Process().num_threads()

    def open_files(self) -> set[int]:
        return {fd for fd in map(int, os.listdir("/dev/fd")) if _is_open(fd)}  # less the listing's own

    def shared_mappings(self) -> int:
        import psutil

        if not hasattr(process := psutil.Process(), "memory_maps"):
            return 0
        return sum(mapping.perms[1::2] == "ws" for mapping in process.memory_maps(grouped=False))

    # Memory and disk

    def shared_memory(self, size: int) -> int:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())

    def limit_memory(self, extra: int) -> None:
        """Let this process add `extra` bytes."""
        import psutil

        lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + extra)

    def memory_of(self, pid: int) -> int | None:
        """Return a process's share of the memory that it uses."""
        import psutil

        try:
            memory = psutil.Process(pid).memory_full_info()
        except (psutil.Error, OSError):
            return None
        return int(getattr(memory, "pss", memory.uss))

    def sync(self, fd: int) -> None:
        """Have a file's bytes on the disk. On macOS, `fsync` leaves them in the drive's cache."""
        if full := getattr(fcntl, "F_FULLFSYNC", None):
            fcntl.fcntl(fd, full)
        else:
            os.fsync(fd)

    def raise_file_limit(self) -> int:
        """macOS has a limit of its own below the hard one, so ask for less until that is granted."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 17 if hard < 0 else min(hard, 1 << 17)
        while wanted > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
            wanted = wanted * 3 // 4
        return soft

    # Speed

    def let_wakers_run(self) -> None:
        """Don't preempt whoever wakes this process, so that a client sends a whole batch before any of it runs."""

    def use_huge_pages(self) -> None:
        """Move the heap onto huge pages, so that forks have few page tables to copy and free."""


def signal_when_closed(pipe: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def lower_limit(kind: int, limit: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (min(limit, sys.maxsize if hard < 0 else hard), hard))


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _is_open(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_GETFD)
    except OSError:
        return False
    return True
