"""What is new in an observation that grows: to store it in linear space, and to show it."""

from __future__ import annotations

import os

Piece = bytes | tuple[int, int]  # new bytes, or the start and end of old ones

_PROBE = 24
_NEAR = 4096  # how far past the last match the next is looked for
_SEARCHES = 16  # of all the old value. With no limit, time would grow with the square of its size
_SKIP = 8  # an encoded value starts with its length, which changes


def pieces(old: bytes, new: bytes) -> list[Piece]:
    found: list[Piece] = []
    done, at, stride, resume, searches = 0, _SKIP, _PROBE, 0, _SEARCHES
    while at + _PROBE <= len(new) and len(old) >= _PROBE:
        probe = new[at : at + _PROBE]
        start = old.find(probe, resume, resume + at - done + _NEAR)
        if start < 0 and (searches := searches - 1) >= 0:
            start = old.find(probe)
        if start < 0:
            at, stride = at + stride, 2 * stride  # most of what is left may be new, so look ever less closely
            continue
        length = _shared_length(old, start, new, at)
        found += new[done:at], (start, start + length)
        done, resume = at + length, start + length
        if resume == len(old):
            break
        at, stride = done + _SKIP, _PROBE if length > 4 * _PROBE else 2 * stride
    return [*found, new[done:]]


def joined(old: bytes, parts: list[Piece]) -> bytes:
    return b"".join(part if isinstance(part, bytes) else old[part[0] : part[1]] for part in parts)


def new_text(old: str, new: str) -> str:
    """Return what was added to the end, or else all from the first line that differs."""
    if new.startswith(old) and new != old:
        return new[len(old) :].removeprefix("\n") if old else new
    return new[os.path.commonprefix([old, new]).rfind("\n") + 1 :]


def _shared_length(old: bytes, start: int, new: bytes, at: int) -> int:
    rest = memoryview(old)[start:]
    if new.startswith(rest, at):
        return len(rest)
    low, high = _PROBE, min(len(rest), len(new) - at + 1)  # `low` bytes are alike, and `high` are not
    while high - low > _SKIP:
        middle = (low + high) // 2
        low, high = (middle, high) if new.startswith(rest[low:middle], at + low) else (low, middle)
    return low
