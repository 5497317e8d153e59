"""Lays a template's heap out for its forks, and finds objects in it."""

from __future__ import annotations

import contextlib
import gc
import io
import threading
import weakref
from collections.abc import Callable
from typing import Any

from isolate._system.posix import libc

_LARGEST = 512  # of the objects that Python's own allocator serves, in pools of one size each
_UNUSED_POOL = 12 << 10  # so many bytes in a row can only come from a new pool
_MOST = 50_000  # of one size, for an interpreter with another allocator

_SOUGHT = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, threading.local)

_fillers: list[object] = []
_frozen: list[weakref.ref[Any]] = []  # those of the kinds that are sought later, since the collector hides them


def freeze() -> None:
    """Hide all objects from the collector, or each fork's first collection would copy every page."""
    _frozen[:] = map(weakref.ref, instances(*_SOUGHT))
    fill_holes()
    gc.freeze()


def instances(*kinds: type) -> list[Any]:
    everything = gc.get_objects()  # a list that is begun before this would hold itself, and so keep all else alive
    everything += [each() for each in _frozen]
    wanted = {kind for kind in set(map(type, everything)) if not set(kinds).isdisjoint(kind.__mro__)}
    return [each for each in everything if type(each) in wanted]


def keep(value: object) -> None:
    """Hold on to something that is no longer needed, since freeing it would leave holes."""
    _fillers.append(value)


def fill_holes() -> None:
    """Use up the gaps that imports have left between objects.

    A worker's own objects then lie side by side on a few new pages. Otherwise they are strewn over hundreds, each of
    which it has to copy, and to find in memory again at every step.
    """
    for size in range(16, _LARGEST + 1, 16):
        row = last = 0
        for _ in range(_MOST):
            _fillers.append(filler := object() if size == 16 else 0j if size == 32 else bytes(size - 33))
            row, last = row + size if abs(id(filler) - last) <= 4 * size else 0, id(filler)  # our integers lie between
            if row > _UNUSED_POOL:
                break


# What an environment has written to its files, and Python or C still holds back.
#
# A worker doesn't exit in the ordinary way, so that would be lost. And a fork would write it a second time.


def flush(wanted: Callable[[int], bool] = lambda fd: True, *, python_too: bool = True) -> None:
    """Flush C's files, and those of Python's whose descriptor is `wanted`."""
    for file in instances(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom) if python_too else ():
        with contextlib.suppress(OSError, ValueError):
            if wanted(file.fileno()):
                file.flush()
    libc.fflush(None)
