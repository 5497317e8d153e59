"""Keeps a replay from repeating an effect outside its process: a file written, a connection made, a program run.

It sees what goes through Python, by its audit events. A worker that never replays has no such hook.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from isolate.errors import NotReplayable

_ON_PATHS = ("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink", "sqlite3.connect")
_ON_SOCKETS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_ON_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_EVENTS = frozenset({"open", *_ON_PATHS, *_ON_SOCKETS, *_ON_PROGRAMS})

_own_folder: str | None = None  # while effects are forbidden
_refused: list[str] = []


@contextlib.contextmanager
def forbidden(own_folder: str) -> Iterator[None]:
    """Raise `NotReplayable` for an effect in this block, whatever the environment makes of being refused it."""
    global _own_folder
    _listen()
    _own_folder = own_folder
    try:
        yield
    finally:
        _own_folder = None
        if _refused:
            reason = f"Its replay would {_refused[0]} a second time. If that does no harm, pass replayable=True."
            error = NotReplayable(reason)
            error.reason = reason
            raise error from None


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _own_folder is None or event not in _EVENTS:
        return
    if event in _ON_SOCKETS:
        effect = None if arguments[1] is None else f"reach {arguments[1]!r}"
    elif event in _ON_PROGRAMS:
        effect = f"run {arguments[0]!r}"
    else:
        only_reads = event == "open" and not arguments[2] & os.O_ACCMODE
        effect = None if only_reads or not _is_outside(arguments[0], _own_folder) else f"write {arguments[0]!r}"
    if effect is not None and not _is_importing():
        _refused.append(effect)
        raise PermissionError(f"a replay mustn't {effect}")


def _is_outside(path: Any, own_folder: str) -> bool:
    if isinstance(path, int) or path in (":memory:", ""):
        return False
    return not f"{os.path.abspath(os.fsdecode(path))}/".startswith((f"{own_folder}/", "/dev/"))


def _is_importing() -> bool:
    """An import, with its caches and probes, is what every new process does."""
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(None))
