"""A worker's own working directory."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def make(folder: str, source: bool | str) -> None:
    """Make it empty, or as a copy of `source` whose links lead where they did, but never back into `source`."""
    if not isinstance(source, str):
        os.mkdir(folder)
        return
    shutil.copytree(source, folder, symlinks=True)
    original = Path(os.path.realpath(source))
    for link in list(filter(Path.is_symlink, Path(folder).rglob("*"))):
        written = link.readlink()
        target = Path(os.path.realpath(original / link.relative_to(folder)))
        if target.is_relative_to(original) == written.is_absolute():
            link.unlink()
            link.symlink_to(Path(folder, target.relative_to(original)) if written.is_absolute() else target)
