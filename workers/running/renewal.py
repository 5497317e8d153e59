"""Gives an episode a new environment in the old process, where that can be shown to equal a new process."""

from __future__ import annotations

import gc
import resource
import sys
from collections.abc import Callable

from isolate._protocol.messages import Declined
from isolate.errors import EpisodeOver, IsolateError
from isolate.plugins import Adapter

from .builder import Builder
from .executor import Executor
from .process_state import ProcessState

_RENEWALS_PER_CHECK = 64  # where renewal is known to be safe
_MOST_GROWTH = (128 << 20) // (1 if sys.platform == "darwin" else 1024)  # in the units of `ru_maxrss`


class Renewal:
    """A renewal is `clear` and then `build`. A warm worker rests between the two."""

    def __init__(self, builder: Builder, holds_anything: Callable[[], bool]) -> None:
        """Make this before the first environment is built."""
        self._builder = builder
        self._holds_anything = holds_anything
        self._state = ProcessState() if builder.spec.renew and builder.prebuilt is None else None
        self._count = 0
        self._first_size = 0
        self._renewable = self._unverified = False

    def note_first(self) -> None:
        """The first environment has been built."""
        self._first_size = _largest_size()
        self._renewable, self._unverified = self._builder.renewable, self._builder.renewal_unverified

    def clear(self, executor: Executor, close: Callable[[], bool]) -> Declined | None:
        """See that the environment leaves nothing behind. `close` closes it, and says whether that went well."""
        unverified, is_closed = self._unverified, type(executor.adapter) is Closed
        if not self._renewable or is_closed or (executor.may_have_changed_shared_state and not unverified):
            return Declined(executor.seq, closed=is_closed)
        self._count += 1
        if unverified:
            closed_well = close()
            give_up(executor)
            gc.collect()  # or its `__del__` would undo what the next constructor does
            if not (closed_well and self._state and self._state.restore()):
                return Declined(executor.seq, closed=True)
        is_due = unverified or not self._count % _RENEWALS_PER_CHECK
        if is_due and (self._holds_anything() or _largest_size() - self._first_size > _MOST_GROWTH):
            return Declined(executor.seq, closed=unverified)
        return None

    def build(self, executor: Executor, seed: int, *, reseeded: bool) -> Declined | None:
        """Put a new environment in the old one's place. If it is `reseeded`, a seeded reset comes next."""
        try:
            adapter = self._builder.build_again(seed, reseeded=reseeded)
        except IsolateError:  # a new worker will run into the same, and say so
            adapter = None
        if adapter is None:
            give_up(executor)  # its modules may be half put back
            return Declined(executor.seq, closed=True)
        executor.start_afresh(adapter)
        return None


class Closed(Adapter):
    """What is left when the environment has gone and no other has come."""

    needs_close = False

    def attribute(self, name: str) -> None:
        raise EpisodeOver("Its environment has been closed. Call reset().")


def give_up(executor: Executor) -> None:
    standing = executor.seq, executor.episode_id, executor.seed
    executor.start_afresh(Closed(None))
    executor.seq, executor.episode_id, executor.seed = standing


def _largest_size() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
