"""The services of a `Shell`. They go on in the worker, and each process that is woken starts its own."""

from __future__ import annotations

import sys
from collections.abc import Collection

from isolate.plugins import Resource


class Services(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._shells = sys.modules.get("isolate._shell")
        self._running = self._shells.running_services() if self._shells else []
        return ()

    def wake(self) -> None:
        if self._shells is not None:
            self._shells.start_again(self._running)

    def has(self, pid: int) -> bool:
        return self._shells is not None and bool(self._shells.is_of_a_service(pid))
