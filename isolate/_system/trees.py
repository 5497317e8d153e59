"""Removes a folder of ours, whatever an environment has done to the modes in it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable


def remove_tree(path: str | os.PathLike[str]) -> None:
    """It follows no link, and raises nothing."""
    with contextlib.suppress(OSError):
        os.unlink(path)
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
        pending = [os.fspath(path)] if os.path.lexists(path) else []
        while pending:
            with contextlib.suppress(OSError):
                os.chmod(folder := pending.pop(), 0o700)
                with os.scandir(folder) as entries:
                    pending += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
            if not pending:
                shutil.rmtree(path, ignore_errors=True)


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Is it one of these, or below one? All are real, absolute paths."""
    return any(path == folder or path.startswith(f"{folder.rstrip('/')}/") for folder in folders)
