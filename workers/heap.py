"""Lays a template's heap out for its forks."""

from __future__ import annotations

_LARGEST = 512  # of the objects that Python's own allocator serves, in pools of one size each
_UNUSED_POOL = 12 << 10  # so many bytes in a row can only come from a new pool
_MOST = 50_000  # of one size, for an interpreter with another allocator

_fillers: list[object] = []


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
