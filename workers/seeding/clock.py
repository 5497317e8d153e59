"""The date and time that an environment sees, if its spec has a `clock`."""

from __future__ import annotations

import datetime
import os
import time
from typing import Any

from isolate._system.posix import set_variable
from isolate.errors import SpecError

from . import generators

_EPOCH = time.time() - time.monotonic()


def real_time() -> float:
    return _EPOCH + time.monotonic()


class Clock:
    """A clock that stands still but for `set`. Monotonic clocks and `sleep` stay real."""

    def __init__(self, start: str) -> None:
        try:
            import time_machine
        except ImportError:
            raise SpecError("A spec with a `clock` needs time-machine in its workers' interpreter.") from None
        moment = datetime.datetime.fromisoformat(start)
        west = -int((moment.utcoffset() or datetime.timedelta()).total_seconds())
        os.environ["TZ"] = f"UTC{'-' if west < 0 else '+'}{datetime.timedelta(seconds=abs(west))}"  # on any machine
        time.tzset()
        self._start, self._zone = moment.timestamp(), moment.strftime("%z")[:5]
        self._traveller: Any = time_machine.travel(self._start, tick=False).start()
        self.set(0)

    def set(self, seconds: int) -> None:
        self._traveller.move_to(self._start + seconds)
        self.seconds = seconds
        if generators.rules.pins_real_tools:  # for child processes, whose own clocks stay real
            now = int(self._start + seconds)
            date = f"@{now} {self._zone}"
            set_variable("SOURCE_DATE_EPOCH", str(now))
            set_variable("GIT_AUTHOR_DATE", date)
            set_variable("GIT_COMMITTER_DATE", date)

    def tick(self) -> None:
        self.set(self.seconds + 1)
