"""What a worker has to do among isolate's own files. A sandboxed one can't see those, so its supervisor does it."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import Any

#: These return a descriptor.
OPENING = ("open", "listen")
#: In a sandboxed worker: has the supervisor run an errand.
deputy: Callable[[str, tuple[Any, ...]], Any] | None = None


def run(name: str, *arguments: Any) -> Any:
    return _ERRANDS[name](*arguments) if deputy is None else deputy(name, arguments)


def exists(path: str) -> bool:
    return run("identify", path) is not None


def _identify(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_dev, status.st_ino]


def _listen(path: str, backlog: int) -> int:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(backlog)
        return listener.detach()


_ERRANDS: dict[str, Callable[..., Any]] = {
    "open": lambda path, flags, _open=os.open: _open(path, flags, 0o600),
    "make_folder": lambda path: os.makedirs(path, mode=0o700, exist_ok=True),
    "rename": os.rename,
    "link": os.link,
    "unlink": os.unlink,
    "identify": _identify,
    "listen": _listen,
}
