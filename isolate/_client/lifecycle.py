"""Every state that a session can be in, as its client knows it, and the moves between them.

A `begin` that is refused is undone, rather than followed by a move.
"""

from __future__ import annotations

from typing import Literal

State = Literal["empty", "starting", "idle", "busy", "lost", "closed"]
Event = Literal["begin", "grant", "send", "answer", "lose", "forget", "close"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    # No worker, and nothing to replay.
    "empty": {"begin": "starting", "grant": "idle", "forget": "empty", "close": "closed"},
    # The broker has been asked for a new worker. Found so by a later call, the request was interrupted.
    "starting": {"begin": "starting", "grant": "idle", "forget": "empty", "close": "closed"},
    "idle": {"begin": "starting", "send": "busy", "lose": "lost", "forget": "empty", "close": "closed"},
    # A call is out. Found so by a later call, it was interrupted, and the worker is asked where it stands.
    "busy": {
        "begin": "starting",
        "send": "busy",
        "answer": "idle",
        "lose": "lost",
        "forget": "empty",
        "close": "closed",
    },
    # The worker is gone, and the journal has every call that was answered.
    "lost": {"begin": "starting", "grant": "idle", "forget": "empty", "close": "closed"},
    # Another thread may close a session at any moment, so the call that it cuts short finds this.
    "closed": dict.fromkeys(("begin", "grant", "send", "answer", "lose", "forget", "close"), "closed"),
}
