"""What an environment has written to its files, and Python or C still holds back.

A worker doesn't exit in the ordinary way, so that would be lost. And a fork would write it a second time.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable

from isolate._system.posix import libc

from . import heap


def flush(wanted: Callable[[int], bool] = lambda fd: True, *, python_too: bool = True) -> None:
    """Flush C's files, and those of Python's whose descriptor is `wanted`."""
    for file in heap.instances(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom) if python_too else ():
        with contextlib.suppress(OSError, ValueError):
            if wanted(file.fileno()):
                file.flush()
    libc.fflush(None)
