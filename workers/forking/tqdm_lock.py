"""tqdm's lock between processes would be shared by forks, and on Python 3.14 it also starts a helper process."""

from __future__ import annotations

import sys


def do_without() -> None:
    """As tqdm does on a system that has no such locks. Nobody watches a worker's bars."""
    sys.modules["tqdm.std"].TqdmDefaultWriteLock.mp_lock = None
