"""Everything that only Linux offers. Brokers and workers need it; a TCP client doesn't."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import resource
import signal
import sys
import time

from isolate.errors import ConfigError

_PR_SET_CHILD_SUBREAPER = 36
_FALLOC_FL_KEEP_SIZE = 1
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_COLLAPSE_SECONDS = 1.0
_HEAP = rb"(?ms)^(\w+)-(\w+) rw-p 0+ 00:00 0 +(?:\[heap\])?$.*?^Private_Dirty: +(\d+)"

_libc = ctypes.CDLL(None, use_errno=True)
if sys.platform == "linux":
    _prctl = _libc.prctl
    _fallocate = _libc.fallocate
    _fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def require() -> None:
    try:
        os.close(watch(os.getpid()))
    except (AttributeError, OSError) as error:
        raise ConfigError(
            f"A broker needs Linux 5.3 or later ({error}). Run `isolate serve` on such a machine, and "
            "connect to it over TCP."
        ) from None


def watch(pid: int) -> int:
    """Return a descriptor that becomes readable when `pid` ends."""
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    if sys.platform != "linux":
        raise OSError(f"this is {sys.platform}")
    fd: int = _libc.syscall(434, pid, 0)  # Python built against older headers, as conda's is
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def shared_memory(size: int) -> int:
    fd: int = _libc.memfd_create(b"isolate-board", 1)
    os.ftruncate(fd, size)
    return fd


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def let_wakers_run() -> None:
    """Don't preempt whoever wakes this process, so that a client sends a whole batch before any of it runs."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the other end of the pipe `lifeline` closes.

    It works while the process spins in C, and unlike PR_SET_PDEATHSIG it follows the broker, not the parent.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def children() -> list[int]:
    pids: list[int] = []
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            pids += map(int, _read(f"/proc/self/task/{thread}/children").split())
    return pids


def post_mortem(pid: int) -> tuple[int, int] | None:
    """Return the parent and the wait status of a dead process that nobody has reaped."""
    try:
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return int(fields[1]), int(fields[49])
    except (OSError, IndexError):
        return None


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def open_files() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}  # less the listing's own


def shared_mappings() -> int:
    return _read("/proc/self/maps").count(b" rw-s ")


def limit_memory(extra: int) -> None:
    """Let this process add `extra` bytes to its heap. RLIMIT_AS misfires and RLIMIT_RSS does nothing."""
    limit = int(_read("/proc/self/statm").split()[5]) * resource.getpagesize() + extra
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limit, sys.maxsize if hard < 0 else hard), hard))


def use_huge_pages() -> None:
    """Move the heap onto huge pages, so that forks have few page tables to copy and free. It needs Linux 6.1.

    Moving makes a private copy, so a mapping that is mostly shared or untouched stays as it is.
    """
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
                    _libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def flush_c_streams() -> None:
    _libc.fflush(None)


def raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 17 if hard < 0 else min(hard, 1 << 17)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def reserve(fd: int, start: int, end: int) -> None:
    """Set disk space aside without growing the file, where the file system can."""
    if _fallocate(fd, _FALLOC_FL_KEEP_SIZE, start, end - start):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
