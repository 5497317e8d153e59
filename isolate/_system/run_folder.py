"""A runtime's private folder, and the locks that keep two brokers apart."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

from isolate._protocol.addresses import short_temp
from isolate._system import system
from isolate._system.posix import MARKS
from isolate._system.shortage import shortage
from isolate._system.trees import remove_tree
from isolate.errors import ConfigError

_RUN_PREFIX = "isolate-run-"
_SWEEPS = 8


def lock(path: str, patience: float = 0.0) -> int | None:
    """Lock a file or folder for as long as the returned descriptor is open. None if another holds it."""
    fd = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(fd)
                return None
            time.sleep(0.02)


class RunFolder:
    """A private folder for temporary files, locked by whoever made it. Sockets get another if its path is too long."""

    def __init__(self) -> None:
        self._locks: dict[str, int | None] = {}
        try:
            for base in dict.fromkeys((tempfile.gettempdir(), short_temp())):
                _remove_abandoned(base)
                folder = tempfile.mkdtemp(prefix=_RUN_PREFIX, dir=base)
                self._locks[folder] = lock(folder, patience=5.0)
                os.mkdir(os.path.join(folder, "journals"))  # last, as the sign that the folder has been locked
        except OSError as error:
            self.remove()
            raise shortage(error) or ConfigError(f"No temporary folder can be made: {error}.") from None
        self.path, self.sockets = next(iter(self._locks)), folder

    def remove(self) -> None:
        while self._locks:
            folder, fd = self._locks.popitem()
            remove_tree(folder)
            if fd is not None:
                os.close(fd)


def number_of(folder: str) -> int:
    """Return the number in the mark of each process that runs in this folder."""
    return int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:5]) >> 4 | 1 << 36


def end_strays(folder: str) -> None:
    """End what environments started under this folder's broker, which was killed before it could."""
    number = number_of(folder)
    for _ in range(_SWEEPS):  # one may be starting another
        strays = [pid for pid in psutil.pids() if (system.mark_of(pid) or 0) // MARKS == number]
        if not (strays := [pid for pid in strays if not system.has_ended(pid)]):
            return
        for pid in strays:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _remove_abandoned(base: str) -> None:
    """Remove run folders whose broker and host were both killed, so that neither could."""
    for folder in Path(base).glob(f"{_RUN_PREFIX}*"):
        with contextlib.suppress(OSError):
            ours = folder.lstat().st_uid == os.getuid() and (folder / "journals").is_dir()
            if ours and (fd := lock(str(folder))) is not None:
                end_strays(str(folder))
                remove_tree(folder)
                os.close(fd)
