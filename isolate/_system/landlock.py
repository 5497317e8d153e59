"""Landlock, which keeps a process from files where namespaces are forbidden. It can only refuse, and never copy."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Collection, Iterator

from isolate._system.posix import syscall
from isolate._system.seccomp import renounce_privileges

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_LEAST_VERSION = 3  # Linux 6.2. Before it, any file could be truncated
_WRITE, _READ, _TRUNCATE = 1 << 1, 1 << 2, 1 << 14
_OF_FILES = _WRITE | _READ | _TRUNCATE
_ALL = (1 << 15) - 1 & ~(1 << 0 | 1 << 3)  # but to execute and to list, which Python needs wherever it imports


def available() -> bool:
    with contextlib.suppress(OSError):
        return syscall(_CREATE, 0, 0, 1) >= _LEAST_VERSION
    return False


def restrict(writable: Collection[str], hidden: Collection[str]) -> None:
    """Let this process and all that it starts write only there, and read all that isn't hidden."""
    rules = syscall(_CREATE, struct.pack("Q", _ALL), 8, 0)
    try:
        for paths, rights in ((_all_but(hidden), _READ), (writable, _ALL)):
            for path in paths:
                _allow(rules, path, rights)
        renounce_privileges()
        syscall(_RESTRICT, rules, 0)
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    try:
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, PermissionError):
        return
    try:
        if not stat.S_ISLNK(mode := os.fstat(fd).st_mode):  # a link is judged by where it leads
            syscall(
                _ADD_RULE, rules, 1, struct.pack("<Qi", rights if stat.S_ISDIR(mode) else rights & _OF_FILES, fd), 0
            )
    finally:
        os.close(fd)


def _all_but(hidden: Collection[str], folder: str = "") -> Iterator[str]:
    """A rule holds for all that is below its path, so each folder on the way to a hidden one is taken apart."""
    on_the_way = {each[len(folder) + 1 :].partition("/")[0] for each in hidden if each.startswith(f"{folder}/")}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder or "/"):
            if name not in on_the_way:
                yield f"{folder}/{name}"
            elif f"{folder}/{name}" not in hidden:
                yield from _all_but(hidden, f"{folder}/{name}")
