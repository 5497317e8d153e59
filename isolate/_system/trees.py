"""Folders of ours, whatever an environment has done to them."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable

_TO_STAND_IN = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_USUAL_MODE = stat.S_IFDIR | 0o755


def remove_tree(path: str | os.PathLike[str]) -> None:
    """Remove a tree of any depth and any length of path. This follows no link, and raises nothing."""
    parent, name = os.path.split(os.fspath(path).rstrip("/"))
    with contextlib.suppress(OSError):
        here = os.open(parent or ".", _TO_STAND_IN)
        try:
            levels = [(os.fstat(here), [name])]  # each folder on the way, with what is left in it
            while len(levels) > 1 or levels[0][1]:
                if not (names := levels[-1][1]):
                    levels.pop()
                    here = _go(here, os.open("..", _TO_STAND_IN, dir_fd=here))
                    if not os.path.samestat(os.fstat(here), levels[-1][0]):  # the folder has been moved meanwhile
                        return
                    with contextlib.suppress(OSError):
                        os.rmdir(levels[-1][1].pop(), dir_fd=here)
                elif (inner := _remove_or_open(names[-1], here)) is None:
                    names.pop()
                else:
                    here = _go(here, inner)
                    levels.append((os.fstat(here), os.listdir(here)))
        finally:
            os.close(here)


def _remove_or_open(name: str, here: int) -> int | None:
    """Return a descriptor if it is a folder."""
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=here)
        return None
    with contextlib.suppress(OSError):
        if stat.S_ISDIR(mode := os.lstat(name, dir_fd=here).st_mode):
            if ~mode & 0o700:
                os.chmod(name, 0o700, dir_fd=here)
            return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
    return None


def _go(old: int, new: int) -> int:
    os.close(old)
    return new


def make_temporary(folder: str) -> None:
    """Give a session's folder its `tmp`, which is the same under any umask."""
    os.makedirs(f"{folder}/tmp", exist_ok=True)
    os.chmod(f"{folder}/tmp", stat.S_IMODE(_USUAL_MODE))


def is_untouched(folder: str) -> bool:
    """Is a session's folder as `make_temporary` has left it?"""
    with contextlib.suppress(OSError):
        is_usual = os.listdir(folder) == ["tmp"] and os.lstat(f"{folder}/tmp").st_mode == _USUAL_MODE
        return is_usual and not os.listdir(f"{folder}/tmp")
    return False


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Is it one of these, or below one? All are real, absolute paths."""
    return any(path == folder or path.startswith(f"{folder.rstrip('/')}/") for folder in folders)
