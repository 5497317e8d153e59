"""The services of a `Shell`. They go on in the worker, and each process that is woken starts its own."""

from __future__ import annotations

import sys
from collections.abc import Collection

from isolate.errors import ConfigError
from isolate.plugins import Resource

from ..serving import notices


class Services(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._shells = sys.modules.get("isolate._shell")
        self._running = self._shells.running_services() if self._shells else []
        return ()

    def wake(self) -> None:
        for service, is_listening in self._running:
            assert self._shells is not None
            try:
                self._shells.start_again(service, is_listening=is_listening)
            except (ConfigError, FileNotFoundError) as error:  # as when the agent has broken its source since
                notices.pending().advice.append(f"A service didn't start again after a fork or a restore. {error}")

    def has(self, pid: int) -> bool:
        return self._shells is not None and bool(self._shells.is_of_a_service(pid))
