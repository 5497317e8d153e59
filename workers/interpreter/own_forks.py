"""Ends a fork that the environment made, if it returns from the environment's code into ours.

It has the worker's socket and journal, so it would answer calls that were meant for its parent.
"""

from __future__ import annotations

import os
import traceback

pid = os.getpid()


def adopt_this_process() -> None:
    """Note that this process is a fork of our own."""
    global pid
    pid = os.getpid()


def end_here(raised: BaseException | None = None) -> None:
    """Exit as a script would at its end, or on this error, unless this process is ours."""
    if os.getpid() != pid:
        if raised is not None:
            traceback.print_exception(raised)
        os._exit(raised is not None)
