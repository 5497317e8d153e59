"""The addresses at which a broker listens."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

from isolate.errors import ConfigError

_MAX_SOCKET_PATH = 107 if sys.platform == "linux" else 103
_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:]+\]|[\w.*-]+):(\d{1,5}|\*)", re.ASCII)


def default_address() -> str:
    if address := os.environ.get("ISOLATE_ADDRESS", "").strip():
        return address
    folder = Path(os.environ.get("XDG_RUNTIME_DIR") or short_temp(), f"isolate-{os.getuid()}")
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


def state_home() -> Path:
    """Return this user's own folder for what outlives a runtime that has no state folder."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "isolate")


def short_temp() -> str:
    """Return the temporary folder, unless its name leaves no room for those of sockets."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _MAX_SOCKET_PATH - 60 else "/tmp"
