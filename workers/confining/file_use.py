"""Sees which files an environment's own Python code opens, so that none is lost or shared in silence."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Collection
from typing import Any

from xxhash import xxh3_128_hexdigest

from isolate._journal import parents_of
from isolate._protocol.supervisor_messages import SessionConfig
from isolate._system.trees import is_within
from isolate._system.worker_environ import stamp_of
from isolate.errors import SpecError
from isolate.plugins import Resource

from ..interpreter import notices
from . import effects
from .folders import Folder
from .sandbox import Sandbox

_CURE = "Pass sandbox=True or private_cwd, which give each session files of its own"

_is_paused = False  # then what is opened is ours
_logs: set[str] = set()  # that this session has appended to
_ahead: set[str] = set()  # those that have what was appended after the place that it has gone back to


class FileUse:
    def __init__(self, folder: Folder, target: str) -> None:
        self._folder, self._target = folder, target
        self._made: set[str] = set()  # and so no log, even if it is appended to

    def begin(self) -> None:
        events, on_event = effects.ON_PATHS, self._on_event

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in events and not _is_paused:
                on_event(event, arguments)

        sys.addaudithook(hook)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        raise NotImplementedError


class Logs(FileUse):
    """Under a sandbox that nobody asked for, what is written in the working folder ends with the session."""

    def __init__(self, folder: Folder, target: str, sandbox: Sandbox) -> None:
        super().__init__(folder, target)
        self._sandbox = sandbox
        self._lasting = [os.getcwd(), os.path.realpath(os.path.expanduser("~"))]

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        for path in effects.written(event, arguments) if event in ("open", "sqlite3.connect") else ():
            if not self._sandbox.holds(path) or is_within(path, [self._folder.seen]) or effects.is_importing():
                continue
            cure = f"Pass sandbox=isolate.Sandbox(shared=[{os.path.dirname(path)!r}]) to write there for real"
            if event == "open" and arguments[2] & os.O_APPEND and path not in self._made:
                problem = f"{self._target} appends to {path!r}, which its sandbox would lose. {cure}, or sandbox=True."
                notices.pending().advice.append(problem)
                raise PermissionError(problem)
            self._made.add(path)
            if len(self._made) == 1 and is_within(path, self._lasting):
                notices.pending().advice.append(f"{self._target} writes files that end with its sandbox.\n{cure}.")


class SharedFiles(FileUse):
    """With no sandbox, sessions share the working folder. Beside their own folders is a link for each file written."""

    def __init__(self, folder: Folder, target: str, config: SessionConfig) -> None:
        super().__init__(folder, target)
        self._cwd, self._writers = os.getcwd(), f"{config.ours[0]}/writers"
        journals = [config.journals, parents_of(config.journals)] if config.journals else []
        virtualenv = [] if is_within(self._cwd, [os.path.realpath(sys.prefix)]) else [sys.prefix]  # which may be /usr
        self._exempt = list(map(os.path.realpath, [config.ours[0], *virtualenv, *journals]))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        flags = arguments[2] if event == "open" else os.O_RDWR if event == "sqlite3.connect" else os.O_WRONLY
        if not flags & (os.O_WRONLY | os.O_TRUNC) and not isinstance(arguments[0], int):
            self._before_reading(arguments[0])
        is_log = bool(flags & os.O_APPEND and flags & os.O_WRONLY)
        for path in effects.written(event, arguments):
            if self._is_shared(path):
                self._note(path, is_log=is_log and path not in self._made)

    def _is_shared(self, path: str) -> bool:
        is_ours = self._folder.holds(path) or is_within(path, self._exempt) or path.startswith(("/dev/", "/proc/"))
        return is_within(path, [self._cwd]) and not is_ours and not effects.is_importing()

    def _before_reading(self, name: Any) -> None:
        if not os.access(self._writers, os.F_OK):  # as it is in most runs
            return
        with contextlib.suppress(OSError, ValueError):
            writer = os.readlink(self._link_for(path := os.path.realpath(os.fsdecode(name))))
            is_anothers = writer != self._folder.real and os.path.isdir(f"{writer}/tmp") and self._is_shared(path)
            if is_anothers or path in _ahead:
                author = "another live session" if is_anothers else "a branch that it has left"
                problem = f"{self._target} reads {path!r}, which {author} has written. {_CURE}."
                notices.pending().advice.append(problem)  # since it may catch this
                raise SpecError(problem)

    def _note(self, path: str, *, is_log: bool) -> None:
        with contextlib.suppress(OSError):  # our folders have been removed, or the disk is full
            os.makedirs(self._writers, exist_ok=True)
            os.symlink(self._folder.real, draft := f"{self._writers}/{os.getpid()}.{threading.get_ident()}")
            os.rename(draft, self._link_for(path))
            if is_log:  # which no restore is meant to undo
                _logs.add(path)
            else:
                self._made.add(path)
                with open(f"{self._folder.real}.wrote", "ab") as wrote:
                    wrote.write(os.fsencode(path) + b"\0")

    def _link_for(self, path: str) -> str:
        return f"{self._writers}/{xxh3_128_hexdigest(os.fsencode(path))}"


class Appended(Resource):
    """A log goes on across a restore. That does no harm until it is read."""

    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._stamps = {path: stamp_of(path) for path in _logs}
        return ()

    def pause(self) -> None:
        global _is_paused
        _is_paused = True

    def wake(self) -> None:
        global _is_paused
        _is_paused = False
        _ahead.update(path for path, stamp in self._stamps.items() if stamp_of(path) != stamp)
