"""Libraries that remember which process made a thing, and take any other for a child that mustn't use it."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Collection
from typing import Any

from isolate.plugins import Resource

_FIELDS = ("_parent_pid", "_creator_pid", "creator_pid", "process_identity")


class Owners(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._pid = os.getpid()
        return ()

    def wake(self) -> None:
        vars(threading.current_thread())["_native_id"] = threading.get_native_id()
        for each in (*getattr(sys.modules.get("multiprocessing.process"), "_dangling", ()), *_of_filelock()):
            for name in _FIELDS:
                value = getattr(each, name, None)
                if value == self._pid:
                    object.__setattr__(each, name, os.getpid())
                elif type(value) is tuple and value[:1] == (self._pid,):
                    object.__setattr__(each, name, (os.getpid(), *value[1:]))


def _of_filelock() -> list[Any]:
    if "filelock" not in sys.modules:
        return []
    modules = [module for name, module in sys.modules.items() if name.startswith("filelock.")]
    everything = gc.get_objects() + [each for module in modules for each in vars(module).values()]
    everything += [lock for module in modules for lock in vars(module).get("_FORK_OBJECTS", {}).values()]
    kinds = {kind for kind in set(map(type, everything)) if any(map(_is_filelocks, kind.__mro__))}
    return [each for each in everything if type(each) in kinds and not isinstance(each, type)]


def _is_filelocks(kind: type) -> bool:
    return str(kind.__module__).startswith("filelock.")
