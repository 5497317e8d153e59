"""Finds what no seed reaches, and the option that cures it, by trying each."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

from isolate._audit.trials import Conditions, Run, Trials, faulted, first_episode, parting
from isolate.errors import IsolateError

_CLOCK = datetime.datetime(2020, 1, 1)
_SHIFT = datetime.timedelta(days=1402, seconds=20_011)  # to another year, month, weekday, hour, minute and second
_NO_CURE = "it differs with every seed pinned: addresses, files, a monotonic clock, the process id or threads"
_FILES = "it reads what it wrote to the working directory"
_CURES: list[tuple[dict[str, Any], str]] = [
    ({"seed_entropy": True}, "it takes OS entropy"),
    ({"clock": _CLOCK}, "it reads the clock"),
    ({"seed_entropy": True, "clock": _CLOCK}, "it takes OS entropy, and it reads the clock"),
    ({"renew": False, "reuse_worker": False}, "a worker that is kept has something left of earlier episodes"),
    ({"private_cwd": True}, _FILES),
]
_CURES += [({**changes, "private_cwd": True}, f"{cause}, and {_FILES}") for changes, cause in _CURES[:3]]


class Cures:
    """For one seed and its actions."""

    def __init__(self, trials: Trials, seed: int, actions: list[Any]) -> None:
        self._trials = trials
        self._seed = seed
        self._actions = actions

    def varies(self, run: Run, **changes: Any) -> tuple[int, str] | None:
        """Return where it parts from `run` under isolate: in another interpreter, twice, or on another day."""
        with self._trials.open(twin=True, **changes) as session:
            for _ in range(2):
                if where := parting(run, self._trials.isolated(session, self._seed, self._actions, run)):
                    return where
        if self._trials.spec.clock is None and "clock" not in changes:
            with contextlib.suppress(IsolateError):  # it may not start at all on that day, which proves nothing
                later = self._play(run, clock=datetime.datetime.now() + _SHIFT, **changes)
                return None if faulted(later) else parting(run, later)
        return None

    def explain(self, others: Sequence[Cures] = ()) -> tuple[str, str | None]:
        """Return why it varies, and the cure if there is one that works for these `others` too."""
        for changes, cause in () if self._depends_on_addresses() else _CURES:
            spec = self._trials.spec
            needed = {name: value for name, value in changes.items() if bool(getattr(spec, name)) != bool(value)}
            if needed and all(each.cured_by(needed) for each in (self, *others)):
                return cause, ", ".join(f"{name}={value!r}" for name, value in needed.items())
        return _NO_CURE, None

    def cured_by(self, changes: dict[str, Any]) -> bool:
        try:
            run = self._play(None, **changes)
            return not (faulted(run) or "error" in run[0] or self.varies(run, **changes))
        except IsolateError:
            return False

    def file_written(self, conditions: Conditions) -> str | None:
        """Name a file that it writes to the working directory. An empty one shows what any language writes."""
        episode = first_episode(self._actions)
        for private in (True, False):
            with contextlib.suppress(IsolateError), self._trials.baseline(conditions, private_cwd=private) as baseline:
                baseline.call("watch_writes")
                run = self._trials.play(baseline, conditions, episode, None)
                if len(self._actions) > len(episode) and not faulted(run):
                    with contextlib.suppress(IsolateError):  # the same instance goes on to a second episode
                        self._trials.play(baseline, conditions, episode, None, construct=False)
                if (written := baseline.call("written")) or "error" not in run[-1]:
                    return next(iter(written), None)
        return None

    def _depends_on_addresses(self) -> bool:
        """Two workers may lay their objects out alike by chance, and then any cure would seem to work."""
        runs = []
        for layout in (1, 2):
            conditions = Conditions(self._seed, (self._seed,) * 3, (self._seed,) * 3, shuffle_heap=layout)
            try:
                with self._trials.baseline(conditions, seed_entropy=True, clock=_CLOCK, private_cwd=True) as baseline:
                    runs.append(self._trials.play(baseline, conditions, first_episode(self._actions), None))
            except IsolateError:
                return False
        return parting(*runs) is not None

    def _play(self, against: Run | None, **changes: Any) -> Run:
        with self._trials.open(**changes) as session:
            return self._trials.isolated(session, self._seed, self._actions, against)
