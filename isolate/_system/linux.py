"""Linux's quicker or surer way to do what `Posix` does. Nothing here is needed."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import resource
import signal
import sys
import time

from isolate._system.posix import (
    COMMAND_MARK,
    Lock,
    Mapping,
    Posix,
    checked,
    libc,
    lower_limit,
    signal_when_closed,
    syscall,
)

_PIDFD_OPEN = 434
_CLONE = {"x86_64": 56, "aarch64": 220}.get(os.uname().machine)
_CLONE_PARENT = 0x8000
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_RLIMIT_LOCKS = 10
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_COLLAPSE_SECONDS = 1.0
_TMPFS = 0x01021994
_PRESENT, _SWAPPED, _OF_A_FILE = 1 << 63, 1 << 62, 1 << 61  # in /proc/self/pagemap
_MAPPED = re.compile(rb"(?m)^(\w+)-(\w+) (.)(.)(.)(.) (\w+) \S+ \d+ +(/.*)$")
_HEAP = rb"(?ms)^(\w+)-(\w+) rw-p 0+ 00:00 0 +(?:\[heap\])?$.*?^Private_Dirty: +(\d+)"


class Linux(Posix):
    def __init__(self) -> None:
        self._holding_the_gil = ctypes.PyDLL(None, use_errno=True).syscall
        self._prctl = libc.prctl

    @staticmethod
    def available() -> bool:
        if sys.platform != "linux" or not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            return False
        try:
            os.close(_pidfd_open(os.getpid()))
        except OSError:
            return False
        return resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY

    def exit_descriptor(self, pid: int) -> int | None:
        try:
            return _pidfd_open(pid)
        except OSError:  # the process is gone already, or we have no descriptor to spare
            return None

    def post_mortem(self, pid: int) -> tuple[int, int | None] | None:
        try:
            fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
            return int(fields[1]), int(fields[49])
        except (OSError, IndexError):
            return None

    def die_with(self, lifeline: int) -> None:
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)  # the usual signal can be caught
        signal_when_closed(lifeline)

    def adopt_orphans(self) -> None:
        self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def has_left_nothing(self, child: int) -> bool:
        self._prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts := ctypes.c_int()), 0, 0, 0)
        return bool(adopts.value) and self.children() == [child]

    def mark(self, mark: int) -> None:
        """Linux has ignored this limit since 2.4. Unlike a variable, it shows in forks, and no program drops it."""
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))

    def mark_of(self, pid: int) -> int | None:
        try:
            mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
        except OSError:
            return None
        return None if mark == resource.RLIM_INFINITY else mark

    def bash_that_marks(self, number: int) -> str:
        """A daemon may write over its variables. So use the limit on resident memory too, which Linux also ignores."""
        return f"{super().bash_that_marks(number)}; ulimit -Sm {_resident_kib_for(number)}"

    def is_of_command(self, pid: int, number: int) -> bool:
        with contextlib.suppress(OSError):
            has_limit = re.search(
                rb"resident set +%d " % (_resident_kib_for(number) << 10), _read(f"/proc/{pid}/limits")
            )
            return bool(has_limit) or f"{COMMAND_MARK}={number}".encode() in _read(f"/proc/{pid}/environ").split(b"\0")
        return False

    def suspects(self) -> list[int]:
        return self.children()

    def fork_apart(self) -> bool:
        """Make it a sibling. No handler of `fork` runs, here or in the copy, which is only ever forked again."""
        if _CLONE is None:
            self._prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
            if not (in_copy := super().fork_apart()):
                self.adopt_orphans()
            return in_copy
        flags = _CLONE_PARENT | signal.SIGCHLD
        return checked(self._holding_the_gil(*map(ctypes.c_long, (_CLONE, flags, 0, 0, 0, 0)))) == 0

    def path_of(self, fd: int) -> str | None:
        return os.readlink(f"/proc/self/fd/{fd}")

    def locks_of(self, fd: int) -> list[Lock]:
        rows = (line.split() for line in _read(f"/proc/self/fdinfo/{fd}").decode().splitlines() if line[:5] == "lock:")
        return [
            Lock(kind, mode == "WRITE", int(first), 0 if last == "EOF" else int(last) - int(first) + 1)
            for _, _, kind, _, mode, *_, first, last in rows
        ]

    def mappings(self) -> list[Mapping]:
        found = []
        for first, last, *rights, kind, offset, path in _MAPPED.findall(_read("/proc/self/maps")):
            bits = zip(rights, (mmap.PROT_READ, mmap.PROT_WRITE, mmap.PROT_EXEC), strict=True)
            protection, start = sum(bit for right, bit in bits if right != b"-"), int(first, 16)
            length = int(last, 16) - start
            found.append(Mapping(start, length, protection, int(offset, 16), os.fsdecode(path), kind == b"s"))
        return found

    def written_pages(self, mapping: Mapping) -> dict[int, bytes]:
        size = mmap.PAGESIZE
        with open("/proc/self/pagemap", "rb") as table, open("/proc/self/mem", "rb", buffering=0) as memory:
            table.seek(mapping.address // size * 8)
            pages = memoryview(table.read(mapping.length // size * 8)).cast("Q")
            own = (n for n, bits in enumerate(pages) if bits & (_PRESENT | _SWAPPED) and not bits & _OF_A_FILE)
            return {(at := mapping.address + n * size): os.pread(memory.fileno(), size, at) for n in own}

    def is_in_memory(self, path: str) -> bool:
        status = (ctypes.c_long * 32)()  # a `struct statfs` begins with its type
        return not libc.statfs(os.fsencode(path), status) and status[0] == _TMPFS

    def sync(self, fd: int) -> None:
        os.fdatasync(fd)

    def children(self) -> list[int]:
        return _children(os.getpid())

    def descendants(self, pid: int) -> list[int]:
        for child in (found := _children(pid)):
            found += _children(child)
        return found

    def state_of(self, child: int) -> str:
        try:
            letter = _read(f"/proc/{child}/stat").rpartition(b") ")[2][:1]
        except OSError:
            return "ended"
        return {b"Z": "ended", b"X": "ended", b"R": "running", b"D": "running"}.get(letter, "waiting")

    def thread_count(self) -> int:
        return len(os.listdir("/proc/self/task"))

    def shared_mappings(self) -> int:
        maps = _read("/proc/self/maps")
        return maps.count(b" rw-s ") + maps.count(b" rwxs ") + maps.count(b" -w-s ")

    def shared_memory(self, size: int) -> int:
        fd = checked(libc.memfd_create(b"isolate", 1))
        os.ftruncate(fd, size)
        return fd

    def limit_memory(self, extra: int) -> None:
        """Count the heap alone. RLIMIT_AS also counts what a library only reserves."""
        lower_limit(resource.RLIMIT_DATA, int(_read("/proc/self/statm").split()[5]) * resource.getpagesize() + extra)

    def let_wakers_run(self) -> None:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def use_huge_pages(self) -> None:
        """This needs Linux 6.1. Moving makes a private copy, so a mapping that is mostly shared or untouched stays."""
        deadline = time.monotonic() + _COLLAPSE_SECONDS
        try:
            mappings = re.findall(_HEAP, _read("/proc/self/smaps"))
        except OSError:  # some sandboxes don't have it
            return
        for first, last, private_kib in mappings:
            start, end = int(first, 16), int(last, 16)
            if int(private_kib) << 10 > (end - start) // 2:
                for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                    if time.monotonic() < deadline:
                        libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def _resident_kib_for(number: int) -> int:
    """Some programs size their buffers by that limit, so a mark stays close below the one that this process has."""
    ours = resource.getrlimit(resource.RLIMIT_RSS)[0]
    return (1 << 40 if ours == resource.RLIM_INFINITY else ours >> 10) - number


def _pidfd_open(pid: int) -> int:
    return syscall(_PIDFD_OPEN, pid, 0)  # `os` lacks it in a Python built against older headers, as conda's is


def _children(pid: int) -> list[int]:
    pids: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                pids += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    return pids


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
