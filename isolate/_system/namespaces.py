"""Linux's namespaces, in which a process has mounts and a network of its own. They need no privilege.

A process that has any keeps a way back to the mounts that it began with, and makes each new set from those. Its copies
keep its user namespace, since those nest only 32 deep.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from isolate._system.posix import checked, libc, syscall

MOUNTS, IPC, USERS, NETWORK = 0x2_0000, 0x800_0000, 0x1000_0000, 0x4000_0000
READ_ONLY, NO_DEVICES = 1, 4

_BIND, _RECURSIVE, _FOLLOWER = 0x1000, 0x4000, 0x8_0000
_MOUNT_SETATTR, _HERE, _AT_RECURSIVE = 442, -100, 0x8000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_CAPABILITIES_VERSION = 0x2008_0522
_DROP_FROM_BOUNDING_SET = 24
#: What root keeps in a sandbox: its rights over files and ids, and its low ports.
_HARMLESS = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 10))
_OCTAL, _RANGE = re.compile(rb"\\(\d{3})"), re.compile(r"(\d+) +\d+ +")  # once, and not in each worker
_WRITE_MAPS = 'read _; printf %s "$1" > /proc/$PPID/uid_map; printf %s "$2" > /proc/$PPID/gid_map'

_first_mounts: int | None = None


def own_files() -> list[int]:
    return [] if _first_mounts is None else [_first_mounts]


@contextlib.contextmanager
def entering(others: int = 0) -> Iterator[None]:
    """Take new mounts, which the block may change, and these other namespaces. With `USERS`, root is confined too."""
    global _first_mounts
    effective = _capabilities()[0]
    if _first_mounts is None:
        if others & USERS or libc.unshare(MOUNTS):
            _enter_users()
        if others & USERS:
            effective &= _HARMLESS
            for number in range(64 if os.geteuid() == 0 else 0):  # or its programs would get them all back
                if not _HARMLESS >> number & 1:
                    libc.prctl(_DROP_FROM_BOUNDING_SET, ctypes.c_ulong(number), 0, 0, 0)
        _mount(None, "/", None, _RECURSIVE | _FOLLOWER)  # so that ours stay ours
        _first_mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    leave()
    _use(_capabilities()[1])
    try:
        checked(libc.unshare(MOUNTS | others & ~USERS))
        if others & NETWORK:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
                fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        yield
    finally:
        _use(effective)  # or the environment could read what its parent couldn't


def leave() -> None:
    """Go back to the first mounts. That changes the working folder to the root."""
    if _first_mounts is not None:
        effective, permitted = _capabilities()
        _use(permitted)
        checked(libc.setns(_first_mounts, MOUNTS))
        _use(effective)


def bind(source: str, at: str) -> None:
    _mount(source, at, None, _BIND | _RECURSIVE)


def overlay(lower: str, upper: str, work: str, at: str) -> None:
    """Show `lower` there, and keep what is written to it in `upper`. None of the three may have a comma or a colon."""
    _mount("overlay", at, "overlay", 0, f"lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile")


def mount_empty(at: str) -> None:
    _mount("tmpfs", at, "tmpfs", 0, "size=4k,mode=755")


def mount_terminals() -> None:
    _mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666")


def change(path: str, *, add: int = 0, remove: int = 0, recursive: bool = False) -> None:
    attributes = struct.pack("4Q", add, remove, 0, 0)
    syscall(_MOUNT_SETATTR, _HERE, os.fsencode(path), _AT_RECURSIVE * recursive, attributes, len(attributes))


def mount_points() -> list[str]:
    points = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(_OCTAL.sub(lambda code: bytes([int(code[1], 8)]), each)) for each in points]


def _mount(source: str | None, at: str, kind: str | None, flags: int, options: str | None = None) -> None:
    names = (each and os.fsencode(each) for each in (source, at, kind))
    checked(libc.mount(*names, ctypes.c_ulong(flags), options and options.encode()), at)


def _enter_users() -> None:
    """Keep our own ids. Root keeps everyone's, which only a process that stays outside can grant."""
    uid, gid = os.geteuid(), os.getegid()
    with _mapping_everyone() if uid == 0 else contextlib.nullcontext():
        checked(libc.unshare(USERS | MOUNTS))
    if not Path("/proc/self/uid_map").read_text():
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    if not Path("/proc/self/gid_map").read_text():
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")


@contextlib.contextmanager
def _mapping_everyone() -> Iterator[None]:
    maps = [
        _RANGE.sub(lambda ids: f"{ids[1]} {ids[1]} ", Path(f"/proc/self/{kind}_map").read_text())
        for kind in ("uid", "gid")
    ]
    reading, writing = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, reading, 0), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    helper = os.posix_spawn("/bin/sh", ["sh", "-c", _WRITE_MAPS, "sh", *maps], {}, file_actions=actions)
    try:
        yield
    finally:
        os.close(reading)
        os.close(writing)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(helper, 0)


def _capabilities() -> tuple[int, int]:
    """Return the effective ones and the permitted ones."""
    checked(libc.capget((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), words := (ctypes.c_uint32 * 6)()))
    return words[3] << 32 | words[0], words[4] << 32 | words[1]


def _use(effective: int) -> None:
    checked(libc.capget(header := (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), words := (ctypes.c_uint32 * 6)()))
    words[3], words[0] = divmod(effective, 1 << 32)
    checked(libc.capset(header, words))
