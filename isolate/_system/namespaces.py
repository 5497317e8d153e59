"""Linux's mount namespaces, with which two processes see different folders at one path."""

from __future__ import annotations

import ctypes
import functools
import os

from isolate._system.posix import libc

_NEW_MOUNTS, _NEW_USERS = 0x2_0000, 0x1000_0000
_BIND, _RECURSIVE, _FOLLOWER = 0x1000, 0x4000, 0x8_0000
_DETACH = 2
_CAPABILITIES_VERSION = 0x2008_0522


@functools.cache
def work() -> bool:
    """Try it in a child: some systems grant the namespace and refuse the mount, and there is no way back out."""
    if not (pid := os.fork()):
        try:
            bind("/", "/")
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def bind(folder: str, seen_at: str, *, again: bool = False) -> None:
    """A process that has a user namespace already makes no other, since they nest only 32 deep."""
    before = _capabilities()
    _use(before[1], before[4])
    if libc.unshare(_NEW_MOUNTS):
        uid, gid = os.geteuid(), os.getegid()
        _check(libc.unshare(_NEW_USERS | _NEW_MOUNTS))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _check(libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _FOLLOWER), None))  # so that ours stays ours
    if again:  # what we had there may hide the very folder
        _check(libc.umount2(os.fsencode(seen_at), _DETACH))
    _check(libc.mount(os.fsencode(folder), os.fsencode(seen_at), None, ctypes.c_ulong(_BIND | _RECURSIVE), None))
    _use(before[0], before[3])  # or the environment could read what its parent couldn't


def _capabilities() -> ctypes.Array[ctypes.c_uint32]:
    """Return the effective, permitted and inheritable ones: their low words, and then their high words."""
    _check(libc.capget((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), sets := (ctypes.c_uint32 * 6)()))
    return sets


def _use(low: int, high: int) -> None:
    sets = _capabilities()
    sets[0], sets[3] = low, high
    _check(libc.capset((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), sets))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
