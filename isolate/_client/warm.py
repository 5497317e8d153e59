"""A client's warm workers: those of its closed sessions, each of which waits for the next `open` of the same spec.

The broker ends one when its time is up or its room is needed. The session that finds it gone gets a new one.
"""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from isolate._client.channel import SessionChannel
from isolate._journal.series import Ids
from isolate._protocol.messages import WARM_SECONDS, WorkerAssigned

#: So many specs may have warm workers. A program that gives each session arguments of its own gains nothing by them.
MOST_SPECS = 32


@dataclass(slots=True)
class WarmWorker:
    """Dropping it ends it, as it holds the last reference to its channel."""

    channel: SessionChannel
    assigned: WorkerAssigned
    episode_ids: Ids
    constants: dict[str, Any]
    since: float


class WarmWorkers:
    def __init__(self) -> None:
        self._by_spec: dict[Hashable, collections.deque[WarmWorker]] = {}  # the spec that was used last comes last
        self._lock = threading.Lock()
        #: The closed sessions, by their last episode's id. All of one warm worker have the same name at the broker, so
        #: only the client can tell whether that id still means that episode.
        self.closed: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def put(self, key: Hashable, worker: WarmWorker) -> None:
        with self._lock:
            workers = self._by_spec.pop(key, None) or collections.deque()
            workers.append(worker)
            self._by_spec[key] = workers
            while workers[0].since < worker.since - WARM_SECONDS:
                workers.popleft()
            oldest = next(iter(self._by_spec))
            if len(self._by_spec) > MOST_SPECS or self._by_spec[oldest][-1].since < worker.since - WARM_SECONDS:
                del self._by_spec[oldest]

    def take(self, key: Hashable) -> WarmWorker | None:
        """Return the one that was used last, so that those which aren't needed run out of time."""
        with self._lock:
            if (workers := self._by_spec.get(key)) is None:
                return None
            worker = workers.pop()
            is_stale = worker.since < time.monotonic() - WARM_SECONDS
            if is_stale or not workers:
                del self._by_spec[key]
        return None if is_stale else worker

    def forget(self, *, inherited: bool = False) -> None:
        """Let go of them with no word to the broker: the client is leaving, or this process is a fork of it."""
        by_spec, self._by_spec, self._lock = self._by_spec, {}, threading.Lock()
        for workers in list(by_spec.values()):
            for worker in list(workers):
                worker.channel.forget(inherited=inherited)
