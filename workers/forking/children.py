"""Child processes that have ended, and that nobody has waited for. A copy couldn't, as they aren't its own."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Collection
from typing import Any

from isolate._system import system
from isolate.plugins import Resource

from ..running.modules import replace_everywhere
from . import heap

_MOMENT = 0.25  # for one that has closed its output to end

_inherited: dict[int, int] = {}  # the status of each child that ended in the process that this is a copy of


class EndedChildren(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        deadline = time.monotonic() + _MOMENT
        while "running" in (states := list(map(system.state_of, system.children()))) and time.monotonic() < deadline:
            time.sleep(0.0005)
        processes = list(getattr(sys.modules.get("multiprocessing.process"), "_dangling", ()))
        ended = [each._popen for each in processes if each._popen and each._popen.poll() is not None]
        self._finalizers = [each.finalizer for each in ended if each.finalizer.still_active()]
        self._statuses: dict[int, int] = {}
        if "ended" in states:
            for child in heap.instances(subprocess.Popen):
                child.poll()  # or in a copy it would take every exit code for 0
            vars(subprocess)["_cleanup"]()  # it keeps those that were dropped while they ran, with their pipes
            for pid in system.children():
                if found := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    self._statuses[pid] = found.si_status << 8 * (found.si_code == os.CLD_EXITED)
        return [fd for each in self._finalizers for fd in each._args]  # pipes whose other ends have closed

    def wake(self) -> None:
        for finalizer in self._finalizers:
            finalizer._pid = os.getpid()
        if self._statuses:
            _inherited.update(self._statuses)
            replace_everywhere({os.waitpid: _waitpid})


def _waitpid(pid: int, options: int, /) -> Any:
    return (pid, _inherited.pop(pid)) if pid in _inherited else os.waitpid(pid, options)
