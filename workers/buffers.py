"""What an environment has written to its files, and Python or C still holds back.

A worker doesn't exit in the ordinary way, so that would be lost. And a fork would write it a second time.
"""

from __future__ import annotations

import contextlib
import gc
import io
import weakref
from typing import IO, Any

from isolate._system.posix import libc

_BUFFERED = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}

_files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()


def find() -> None:
    """Note the files among the objects that aren't frozen yet."""
    _files.update(each for each in gc.get_objects() if type(each) in _BUFFERED)


def flush() -> None:
    for file in list(_files):
        with contextlib.suppress(OSError, ValueError):
            file.flush()
    libc.fflush(None)
