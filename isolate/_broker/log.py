"""The broker's log. A thread writes it, so that a reader who stalls costs lines, and not every deadline."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import threading

_MOST_WAITING = 4096
_STDERR = 2


class Log:
    def __init__(self) -> None:
        self.dropped = 0
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._run, name="isolate-log", daemon=True)
        self._writer.start()

    def write(self, line: str) -> None:
        try:
            self._lines.put_nowait(f"{line}\n".encode(errors="backslashreplace"))
        except queue.Full:
            self.dropped += 1

    def close(self) -> None:
        """Give the last lines a moment to be written."""
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=1)
            self._writer.join(1)

    def _run(self) -> None:
        for line in iter(self._lines.get, b""):
            try:
                while line:
                    select.select([], [_STDERR], [])  # it may have been made non-blocking
                    line = line[os.write(_STDERR, line) :]
            except OSError:
                self.dropped += 1
