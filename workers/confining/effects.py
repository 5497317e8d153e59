"""Keeps a replay from repeating an effect outside its process: a file written, a connection made, a program run.

It sees what goes through Python, by its audit events.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from isolate._system import system
from isolate.errors import NotReplayable

#: For each event, which arguments are the paths that it changes, and which the folders that those are relative to.
ON_PATHS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "sqlite3.connect": [(0, None)],
}
_HARMLESS_DATABASE = re.compile(r"\A(?:file:)?(?::memory:|\Z)|\Afile:.*[?&](?:mode=ro|mode=memory|immutable=1)(?:&|\Z)")
_ON_SOCKETS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_ON_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_EVENTS = frozenset({*ON_PATHS, *_ON_SOCKETS, *_ON_PROGRAMS})

_is_own: Callable[[str], bool] | None = None  # of a path, while effects are forbidden
_refused: list[str] = []


@contextlib.contextmanager
def forbidden(is_own: Callable[[str], bool]) -> Iterator[None]:
    """Raise `NotReplayable` for an effect in this block, whatever the environment makes of being refused it."""
    global _is_own
    _listen()
    _is_own = is_own
    try:
        yield
    finally:
        _is_own = None
        if _refused:
            reason = f"Its replay would {_refused[0]} a second time. If that does no harm, pass replayable=True."
            error = NotReplayable(reason)
            error.reason = reason
            raise error from None


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _is_own is None or event not in _EVENTS:
        return
    if event in _ON_SOCKETS:
        effect = None if arguments[1] is None else f"reach {arguments[1]!r}"
    elif event in _ON_PROGRAMS:
        effect = f"run {arguments[0]!r}"
    else:
        effect = next((f"write {path!r}" for path in written(event, arguments) if _is_outside(path, _is_own)), None)
    if effect is not None and not is_importing():
        _refused.append(effect)
        raise PermissionError(f"a replay mustn't {effect}")


def written(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    if isinstance(arguments[0], int) or (event == "open" and not arguments[2] & os.O_ACCMODE):
        return
    if arguments[0] in ("/dev/stdout", "/dev/stderr"):
        return
    if event == "sqlite3.connect" and _HARMLESS_DATABASE.search(os.fsdecode(arguments[0])):
        return
    for path, folder in ON_PATHS[event]:
        fd = -1 if folder is None else arguments[folder]
        try:
            start = (system.path_of(fd) or "") if fd >= 0 else ""
        except OSError:  # the folder is too deep to have a path
            continue
        parent, name = os.path.split(os.path.join(start, os.fsdecode(arguments[path])))
        whole = os.path.join(os.path.realpath(parent), name)
        yield os.path.realpath(whole) if folder is None else whole  # the others act on a link itself


def _is_outside(path: str, is_own: Callable[[str], bool]) -> bool:
    return not (is_own(path) or path.startswith(("/dev/", "/memfd:")))


def is_importing() -> bool:
    """An import, with its caches and probes, is what every new process does."""
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(None))
