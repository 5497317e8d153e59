"""tqdm's lock between processes. Forks would share it, and one that died holding it would stop the others."""

from __future__ import annotations

import sys
from collections.abc import Collection

from isolate.plugins import Resource

from . import heap


class ProgressBars(Resource):
    def prepare(self, files: Collection[int]) -> Collection[int]:
        kind = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
        if kind is not None and (shared := getattr(kind, "mp_lock", None)) is not None:
            kind.mp_lock = None  # as on a system that has no such locks
            for lock in heap.instances(kind):
                lock.locks = [each for each in lock.locks if each is not shared]
        return ()
