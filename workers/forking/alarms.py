"""A pending `signal.alarm`, and the other timers of `setitimer`. A fork would lose them."""

from __future__ import annotations

import signal
from collections.abc import Collection

from isolate.plugins import Resource

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Alarms(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        self._left = {timer: signal.getitimer(timer) for timer in _TIMERS}
        return ()

    def wake(self) -> None:
        for timer, (delay, interval) in self._left.items():
            if delay:
                signal.setitimer(timer, delay, interval)
