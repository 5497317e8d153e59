"""Open and mapped files, and the working directory. A woken process opens each again, with its offset and locks."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import stat
import struct
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import IO

from isolate._system import system
from isolate._system.posix import Lock, Mapping, checked, libc
from isolate._system.trees import is_within
from isolate.plugins import Adapter, Resource

from ..confining.folders import Folder
from ..interpreter import heap, sqlite_vfs
from ..seeding.entropy import real_seed
from .blockers import Blocker
from .saved_files import MOST_BYTES, open_anyway

_MEMORY_DEVICES = 1  # the major number of /dev/null, /dev/urandom and their like
_MAP_FIXED = 0x10
_FLOCK = struct.Struct("hhqqi4x")
_ONLY_AT_FIRST = os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_NOFOLLOW | getattr(os, "O_TMPFILE", 0)


@dataclass
class _File:
    """One opening of a file, which several descriptors may share."""

    path: str | None  # None unless it has a name in the session's folder
    flags: int
    offset: int
    status: os.stat_result
    locks: list[Lock]
    fds: dict[int, bool] = field(default_factory=dict)  # and whether each is inheritable


class OpenFiles(Resource):
    def __init__(self, adapter: Adapter, folder: Folder, *, has_logs: bool) -> None:
        super().__init__(adapter)
        self._folder = folder
        self._has_logs = has_logs
        self._files: list[_File] = []
        self._mappings: dict[Mapping, dict[int, bytes]] = {}  # each with the pages that are its own
        self._logs: list[os.stat_result] = []
        self._unnamed: dict[int, IO[bytes]] = {}  # a copy of each file that has no name, by its inode
        self._cwd: str | None = None
        #: The files that it maps, by their paths in the session's folder.
        self.mapped: set[bytes] = set()
        self.writable_mappings = 0

    def prepare(self, files: Collection[int]) -> Collection[int]:
        claimed = [fd for fd in sorted(files) if self._claim(fd)]
        if self._has_logs:  # or each copy would write what is held back
            heap.flush(lambda fd: not any(fd in each.fds for each in self._files))
        try:
            self._cwd = cwd if self._folder.holds(cwd := os.getcwd()) else None
        except FileNotFoundError:
            raise Blocker("has a working folder that has been removed") from None
        for file in self._files:
            if any(os.path.samestat(file.status, log) for log in self._logs):
                raise Blocker(
                    f"both reads and appends to {system.path_of(min(file.fds))!r}, which is outside its folder"
                )
        if self._files or self._folder.has_files():
            self._claim_mappings()
        return claimed

    def pause(self) -> None:
        for mapping in self._mappings:  # now, since they are lost if the worker cuts the file short
            self._mappings[mapping] = {} if mapping.is_shared else system.written_pages(mapping)
        for file in self._files:
            first = next(iter(file.fds))
            if file.path is not None:  # we would hold on to its `flock`, and to its space once it is removed
                _put(os.open(os.devnull, os.O_RDONLY), file)
            elif not file.status.st_nlink and file.status.st_ino not in self._unnamed:
                with open(f"/proc/self/fd/{first}", "rb") as original:
                    self._unnamed[file.status.st_ino] = self._copy_of(original)

    def wake(self) -> None:
        if self._cwd is not None:
            os.chdir(self._cwd)
        for mapping, pages in self._mappings.items():  # first, since closing a descriptor drops the locks on its file
            _map_again(mapping, pages)
        with contextlib.ExitStack() as stack:
            copies = {}
            for inode, saved in self._unnamed.items():
                copies[inode] = stack.enter_context(self._copy_of(stack.enter_context(saved))).fileno()
            for file in self._files:
                _open_again(file, copies.get(file.status.st_ino, next(iter(file.fds))))
            for status in (each.status for each in self._files if each.status.st_ino in copies):
                os.fchmod(copies[status.st_ino], stat.S_IMODE(status.st_mode))
                os.utime(copies[status.st_ino], ns=(status.st_atime_ns, status.st_mtime_ns))
        named = [each for each in self._files if each.path is not None]
        sqlite_vfs.translate([(os.fstat(next(iter(each.fds))), each.status) for each in named])
        for file in self._files:
            for lock in file.locks:
                _lock(next(iter(file.fds)), lock)

    def _claim_mappings(self) -> None:
        mappings = system.mappings()
        libraries = {each.path for each in mappings if each.protection & mmap.PROT_EXEC}
        unnamed = {system.path_of(min(each.fds)) for each in self._files if not each.status.st_nlink}
        own = {path for path in {each.path for each in mappings} if self._folder.holds(path)}
        own -= {path for path in libraries if not is_within(path, [self._folder.seen])}  # which a view never changes
        for mapping in (each for each in mappings if each.path in own):
            if os.path.exists(mapping.path):
                self._mappings[mapping] = {}
            elif mapping.is_shared or mapping.path in unnamed:  # or else nothing can write to it any more
                raise Blocker(f"maps the file {mapping.path!r}")
            if mapping.is_shared:
                self.mapped.add(os.fsencode(self._folder.place_of(mapping.path)))
                self.writable_mappings += bool(mapping.protection & mmap.PROT_WRITE)

    def _claim(self, fd: int) -> bool:
        try:
            status, flags, path = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL), system.path_of(fd)
        except OSError:  # a thread has closed it as it ended
            return False
        if stat.S_ISCHR(status.st_mode):
            return os.major(status.st_rdev) == _MEMORY_DEVICES
        if path is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return False
        locks, access = system.locks_of(fd), flags & os.O_ACCMODE
        if not self._folder.holds(path):
            if locks:
                raise Blocker(f"has locked the file {path!r}, which is outside its own folder")
            if access == os.O_RDWR or (access == os.O_WRONLY and not flags & os.O_APPEND):
                raise Blocker(f"has the file {path!r} open for writing, which is outside its own folder")
            if access == os.O_WRONLY:
                self._has_logs = True
                self._logs.append(status)
                return True
        elif not status.st_nlink and status.st_size > MOST_BYTES:
            raise Blocker(f"has a temporary file open that is past the limit of {MOST_BYTES >> 30} GiB")
        file = next((each for each in self._files if _is_same_opening(fd, status, each)), None)
        if file is None:
            name = path if status.st_nlink and self._folder.holds(path) else None
            if name is not None and not os.path.lexists(name):
                raise Blocker(f"has the file {path!r} open under a name that it has lost")
            offset = 0 if flags & getattr(os, "O_PATH", 0) else os.lseek(fd, 0, os.SEEK_CUR)
            self._files.append(file := _File(name, flags, offset, status, locks))
        file.fds[fd] = os.get_inheritable(fd)
        return True

    def _copy_of(self, original: IO[bytes]) -> IO[bytes]:
        """The copy is made where the worker's own would be, so that it counts as the session's at the next pause."""
        times = os.stat(self._folder.temporary)
        path = f"{self._folder.temporary}/{real_seed():x}"
        copy = open(path, "x+b")  # noqa: SIM115
        os.unlink(path)
        os.utime(self._folder.temporary, ns=(times.st_atime_ns, times.st_mtime_ns))
        while block := os.pread(original.fileno(), 1 << 20, copy.tell()):
            copy.write(block)
        copy.flush()
        return copy


def _is_same_opening(fd: int, status: os.stat_result, file: _File) -> bool:
    """Descriptors that `dup` made share their flags, so a change to one shows in the other."""
    if not os.path.samestat(status, file.status) or file.flags & getattr(os, "O_PATH", 0):
        return False
    fcntl.fcntl(first := next(iter(file.fds)), fcntl.F_SETFL, file.flags ^ os.O_NONBLOCK)
    changed = fcntl.fcntl(fd, fcntl.F_GETFL)
    fcntl.fcntl(first, fcntl.F_SETFL, file.flags)
    return changed != fcntl.fcntl(fd, fcntl.F_GETFL)


def _map_again(mapping: Mapping, pages: dict[int, bytes]) -> None:
    writes = mapping.is_shared and mapping.protection & mmap.PROT_WRITE
    fd = open_anyway(mapping.path, os.O_RDWR if writes else os.O_RDONLY)
    place = ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.length)
    rights = mmap.PROT_READ | mmap.PROT_WRITE if pages else mapping.protection
    kind = mmap.MAP_SHARED if mapping.is_shared else mmap.MAP_PRIVATE
    if libc.mmap(*place, rights, kind | _MAP_FIXED, fd, ctypes.c_long(mapping.offset)) == -1:
        checked(-1, mapping.path)
    os.close(fd)
    for address, page in pages.items():
        ctypes.memmove(address, page, len(page))
    checked(libc.mprotect(*place, mapping.protection), mapping.path)


def _open_again(file: _File, unnamed: int) -> None:
    flags = file.flags & ~_ONLY_AT_FIRST
    fd = os.open(f"/proc/self/fd/{unnamed}", flags) if file.path is None else open_anyway(file.path, flags)
    if file.offset:
        os.lseek(fd, file.offset, os.SEEK_SET)
    _put(fd, file)


def _put(fd: int, file: _File) -> None:
    for number, inheritable in file.fds.items():
        os.dup2(fd, number, inheritable)
    os.close(fd)


def _lock(fd: int, lock: Lock) -> None:
    if lock.kind == "FLOCK":
        fcntl.flock(fd, (fcntl.LOCK_EX if lock.exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    else:
        request = _FLOCK.pack(fcntl.F_WRLCK if lock.exclusive else fcntl.F_RDLCK, 0, lock.start, lock.length, 0)
        fcntl.fcntl(fd, fcntl.F_SETLK if lock.kind == "POSIX" else fcntl.F_OFD_SETLK, request)
