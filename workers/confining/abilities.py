"""What this system lets this user do. A template finds that out once, for all its forks."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Literal

from isolate._system import landlock, namespaces, seccomp, system
from isolate._system.linux import Linux
from isolate._system.trees import remove_tree

Level = Literal["namespaces", "landlock", "neither"]

NO_NAMESPACES = "this system gives this user no mount namespaces"
WHAT_IT_TAKES = "It takes Linux with user namespaces, which Docker's default profile and Ubuntu's AppArmor rules forbid"

#: Where views are tried. It must be on the file system of the sessions' folders.
folder: str | None = None


@functools.cache
def can_bind() -> bool:
    def bind() -> None:
        with namespaces.entering():
            namespaces.bind("/", "/")

    return can_view() or _works(bind)


@functools.cache
def can_view() -> bool:
    def view() -> None:
        with namespaces.entering(namespaces.USERS | namespaces.NETWORK | namespaces.IPC):
            os.chdir(scratch)
            namespaces.overlay("lower", "upper", "work", "lower")
            os.rmdir("lower/inner")  # which takes a whiteout
            os.mkdir("lower/inner")  # and this an extended attribute
            namespaces.change("/", add=namespaces.READ_ONLY, recursive=True)

    with contextlib.suppress(OSError):
        scratch = tempfile.mkdtemp(dir=folder)
        try:
            for name in ("lower/inner", "upper", "work"):
                os.makedirs(f"{scratch}/{name}")
            return _works(view)
        finally:
            remove_tree(scratch)
    return False


@functools.cache
def can_filter() -> bool:
    return _works(lambda: seccomp.install(["ptrace"]))


def level() -> Level:
    if can_view() and can_filter():
        return "namespaces"
    return "landlock" if isinstance(system, Linux) and landlock.available() else "neither"


def lacking() -> str | None:
    """Say how a sandbox here falls short of a whole one."""
    if level() == "namespaces":
        return None
    cause = "views can't be mounted in the temporary folder" if can_bind() else NO_NAMESPACES
    if can_view():
        cause = "this system lets no process supervise another's calls"
    files = "a write outside a session's own folder fails, where it would have been private"
    if level() == "neither":
        files = "a session can read and write whatever its user can"
    rest = "sessions share the machine's ports" + (
        "" if can_filter() else " and can signal any of the user's processes"
    )
    return f"{cause}. So {files}, and {rest}"


def _works(attempt: Callable[[], object]) -> bool:
    """Try it in a child: some systems grant the namespace and refuse the mount, and there is no way back out."""
    if not isinstance(system, Linux):
        return False
    if not (pid := os.fork()):
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
