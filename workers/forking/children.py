"""Child processes that have ended, and that nobody has waited for. A copy couldn't, as they aren't its own."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Collection

from isolate._system import system
from isolate.plugins import Resource

from . import heap

_MOMENT = 0.25  # for one that has closed its output to end


class EndedChildren(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        deadline = time.monotonic() + _MOMENT
        while "running" in (states := list(map(system.state_of, system.children()))) and time.monotonic() < deadline:
            time.sleep(0.0005)
        if "ended" in states:
            for child in heap.instances(subprocess.Popen):
                child.poll()  # or in a copy it would take every exit code for 0
            vars(subprocess)["_cleanup"]()  # it keeps those that were dropped while they ran, with their pipes
        return ()
