"""Where things are: addresses, private folders, and the paths and variables that workers start with."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from isolate._wire.protocol import Recipe
from isolate.errors import ConfigError

#: The script that starts a template. It is run by path, never imported.
BOOT = str(Path(__file__).resolve().parents[2] / "workers" / "boot.py")

_MAX_SOCKET_PATH = 107
_RUN_PREFIX = "isolate-run-"
_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:]+\]|[\w.*-]+):(\d{1,5}|\*)", re.ASCII)

_ENVIRON = {
    "PYTHONHASHSEED": "0",
    "MALLOC_ARENA_MAX": "1",
    # Or else each large observation's buffers are mapped, faulted in and given back at every step.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    "ISOLATE_WORKER": "1",
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "BLIS")},
}


def default_address() -> str:
    if address := os.environ.get("ISOLATE_ADDRESS", "").strip():
        return address
    folder = Path(os.environ.get("XDG_RUNTIME_DIR") or _short_temp(), f"isolate-{os.getuid()}")
    with contextlib.suppress(FileNotFoundError):
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise ConfigError(f"{folder} is not a private folder of yours. Remove it, or set ISOLATE_ADDRESS.")
    return f"ipc://{folder}/broker"


def check_address(address: str) -> None:
    if address.startswith("ipc://") and address[6:7] not in ("", "@", "*") and "\0" not in address:
        if len(os.fsencode(address[6:])) > _MAX_SOCKET_PATH:
            raise ConfigError(f"{address!r} is too long: a socket's path is at most {_MAX_SOCKET_PATH} bytes.")
    elif not (match := _TCP.fullmatch(address)) or (match[2] != "*" and int(match[2]) > 65535):
        raise ConfigError(f"{address!r} is not an address. Write tcp://HOST:PORT or ipc://PATH.")


def is_loopback(address: str) -> bool:
    host = address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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
    """A private folder for sockets and temporary files, locked by whoever made it."""

    def __init__(self) -> None:
        base = _short_temp()
        _remove_abandoned(base)
        self.path = tempfile.mkdtemp(prefix=_RUN_PREFIX, dir=base)
        self._lock = lock(self.path, patience=5.0)
        os.mkdir(os.path.join(self.path, "journals"))  # last, as the sign that the folder has been locked

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def module_path(entries: Iterable[str], *, foreign: bool) -> tuple[str, ...]:
    """Return a module path for workers. A `foreign` interpreter gets none of this one's own libraries."""
    libraries = tuple(os.path.join(prefix, sys.platlibdir, "python") for prefix in (sys.prefix, sys.base_prefix))
    paths = (os.path.abspath(entry) for entry in entries if isinstance(entry, str))
    return tuple(
        path
        for path in dict.fromkeys(paths)
        if not (foreign and (path.startswith(libraries) or re.search("(site|dist)-packages", path)))
    )


def relocated(recipe: Recipe, path: Iterable[str], cwd: str) -> Recipe:
    """Return a journal's recipe for this machine: modules from `path` first, then the recorded ones."""
    recorded = recipe.path or ()
    merged = tuple(dict.fromkeys([*module_path(path, foreign=recipe.python is not None), *recorded]))
    return replace(
        recipe,
        path=recipe.path if set(merged) == set(recorded) else merged,  # the same order shares a template
        cwd=recipe.cwd if recipe.cwd and os.path.isdir(recipe.cwd) else cwd,
    )


def worker_environ(recipe: Recipe) -> dict[str, str]:
    ours_alone = () if recipe.python is None else ("PYTHONPATH", "PYTHONHOME")
    return {name: text for name, text in os.environ.items() if name not in ours_alone} | _ENVIRON | recipe.environ


def _short_temp() -> str:
    """Return the temporary folder, unless its name leaves no room for those of sockets."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _MAX_SOCKET_PATH - 60 else "/tmp"


def _remove_abandoned(base: str) -> None:
    """Remove run folders whose broker and host were both killed, so that neither could."""
    for folder in Path(base).glob(f"{_RUN_PREFIX}*"):
        with contextlib.suppress(OSError):
            ours = folder.lstat().st_uid == os.getuid() and (folder / "journals").is_dir()
            if ours and (fd := lock(str(folder))) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(fd)
