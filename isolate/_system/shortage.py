"""Names what has run out, and the remedy."""

from __future__ import annotations

import errno

from isolate.errors import AtCapacity

FILES = "file descriptors. Close some sessions, or raise the hard limit on open files (`ulimit -Hn`)"
PROCESSES = "processes and threads. Close some sessions, or raise `ulimit -u` or the container's pids limit"
_DISK = "disk space for temporary files. Make room, or point TMPDIR elsewhere"
_RESOURCES = {
    errno.EMFILE: FILES,
    errno.ENFILE: FILES,
    errno.EAGAIN: PROCESSES,
    errno.ENOMEM: "memory. Close some sessions, or give the job more",
    errno.ENOSPC: _DISK,
    errno.EDQUOT: _DISK,
}


def out_of(resource: str) -> AtCapacity:
    return AtCapacity(f"isolate has run out of {resource}.")


def shortage(error: BaseException) -> AtCapacity | None:
    """Return the refusal for an error that says that something has run out."""
    resource = _RESOURCES.get(getattr(error, "errno", None) or 0)
    return None if resource is None else out_of(resource)
