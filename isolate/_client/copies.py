"""The values that a caller has read through a proxy. What it writes into one is sent before its next call."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from isolate._journal import digest
from isolate._values.codec import Codec
from isolate._values.writes import Watch
from isolate.errors import EncodeError

_MOST_CURRENT = 16


class Copy:
    def __init__(self, path: str, value: object, codec: Codec, *, lasting: bool) -> None:
        self.path, self.value, self.lasting = path, value, lasting
        #: The session's episode and number of calls when this last equalled the original.
        self.position: tuple[str | None, int] = None, 0
        self.looked_at = 0
        self._codec = codec
        self.start_again()

    def start_again(self) -> None:
        self.watch = Watch(self.value)
        self.digest = self.digest_of(self.value)
        self._opaque = self._digest_of_opaque() if self.watch.opaque() and not _is_unseeded_space(self.value) else None

    @property
    def has_opaque_change(self) -> bool:
        return self._opaque is not None and self._digest_of_opaque() != self._opaque

    def digest_of(self, value: object) -> int | None:
        with contextlib.suppress(EncodeError):
            return digest(self._codec.encode(value))
        return None

    def _digest_of_opaque(self) -> int | None:
        return self.digest_of(self.watch.opaque())


class Copies:
    """A caller may keep every value that it has read, so only the newest are looked at before each call."""

    def __init__(self) -> None:
        self._current: dict[str, Copy] = {}
        self._earlier: collections.deque[Copy] = collections.deque()  # of which each call looks at two
        self._looks = 0

    def __bool__(self) -> bool:
        return bool(self._current or self._earlier)

    def add(self, copy: Copy) -> Any:
        """Return the value for the caller. That is the one it has already, if the two are equal."""
        if (known := self._current.pop(copy.path, None)) is not None:
            if known.value is copy.value or (known.digest == copy.digest and known.position == copy.position):
                copy = known
            else:
                self._earlier.append(known)
        self._current[copy.path], copy.looked_at = copy, self._looks
        copy.watch.widen()
        if len(self._current) > _MOST_CURRENT:
            self._earlier.append(self._current.pop(next(iter(self._current))))
        return copy.value

    def take(self, path: str, value: object) -> Copy | None:
        """Stop watching this value, if it is what was last read there."""
        known = self._current.get(path)
        return self._current.pop(path) if known is not None and known.value is value else None

    def written(self) -> Iterator[tuple[Copy, bool]]:
        """Yield each that has been written into, and whether that may be an earlier write than the last call.

        A copy that is yielded is watched no longer, unless it is added again.
        """
        self._looks += 1
        earlier = [self._earlier.popleft() for _ in range(min(2, len(self._earlier)))]
        for copy in [*self._current.values(), *earlier]:
            is_late, copy.looked_at = copy.looked_at < self._looks - 1, self._looks
            is_written = _is_written(copy)
            is_done = is_written or not copy.watch.narrow()
            if is_done and self._current.get(copy.path) is copy:
                del self._current[copy.path]
            elif not is_done and copy in earlier:
                self._earlier.append(copy)
            if is_written:
                yield copy, is_late

    def holding(self, value: object) -> Copy | None:
        return next((copy for copy in self._current.values() if copy.value is value), None)


def _is_written(copy: Copy) -> bool:
    return bool(copy.watch.edits()) or copy.has_opaque_change


def _is_unseeded_space(value: object) -> bool:
    """Sampling changes a Gymnasium space, but a copy's samples are as good unless it has been seeded."""
    return getattr(value, "__dict__", {}).get("_np_random", False) is None
