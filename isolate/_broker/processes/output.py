"""What a process prints. It goes to a file beside the process's folder, of which only the end is kept."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

_KEPT = 8 << 10
_LIMIT = 1 << 20


def read(path: str) -> str:
    return _tail(path).decode(errors="replace")


def trim(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            if os.stat(path).st_size > _LIMIT:
                tail = _tail(path)
                with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_APPEND), "ab") as file:
                    file.write(tail)


def _tail(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT))
            return file.read(_KEPT)
    except OSError:
        return b""
