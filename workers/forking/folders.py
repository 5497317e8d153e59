"""A session's folder, as its worker sees it: `tmp` for temporary files, and `cwd` if it has a `private_cwd`."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import sys
from pathlib import Path

from isolate._protocol.messages import EncodedSpec
from isolate._system import system
from isolate._system.shortage import shortage
from isolate._system.trees import remove_tree
from isolate.errors import SpecError

from ..seeding import entropy
from . import process

#: With `stable_paths`. It has to exist already, and is hidden from the session.
STABLE = "/var/tmp"
_SWEEPS = 3
_NO_NAMESPACES = "this system gives this user no mount namespaces"


class Folder:
    def __init__(self, real: str, spec: EncodedSpec, seen_so_far: str | None = None) -> None:
        """Empty it, and use it. An episode that has seen it at another path goes on doing so, where that can be."""
        self.real = self.seen = real
        self.private_cwd = bool(spec.private_cwd)
        self._used, self._bound = self.private_cwd, False
        self._children_seen = _children_use()
        empty(real)
        if spec.stable_paths:
            _check_stable(real, spec)
            self._bind(STABLE)
        elif seen_so_far not in (None, real) and system.can_bind() and os.path.isdir(seen_so_far or ""):
            self._bind(str(seen_so_far))
        self._use()

    @property
    def temporary(self) -> str:
        return f"{self.seen}/tmp"

    @property
    def cwd(self) -> str:
        return f"{self.seen}/cwd"

    def enter_private_cwd(self, source: bool | str) -> None:
        try:
            _copy(source, self.cwd) if isinstance(source, str) else os.mkdir(self.cwd)
            os.chdir(self.cwd)
        except OSError as error:
            raise shortage(error) or SpecError(f"private_cwd={source!r} can't be copied: {error}") from None
        os.environ["PWD"] = self.cwd

    def has_files(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.private_cwd or bool(os.listdir(self.temporary))
        return False

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self.seen}/") or path == self.seen

    def copy_blocker(self) -> str | None:
        """Its path may be anywhere once the environment, or a program that it ran, could have read it."""
        self._used = self._used or "TMPDIR" in process.looked_up or _children_use() > self._children_seen
        self._used = self._used or self.has_files()
        if self._used and not system.can_bind():
            return f"has used its own folder, and {_NO_NAMESPACES}, in which a copy would find its files at those paths"
        return None

    def after_own_fork(self) -> None:
        self._children_seen = _children_use()

    def move_to(self, real: str) -> None:
        """In a process that has been woken: take this folder in place of the one that it was paused in."""
        self.after_own_fork()
        if real != self.real:
            self.real = real
            if self._used:
                self._bind(self.seen)
            else:
                self.seen = real
                self._use()

    def _use(self) -> None:
        process.use_as_temporary(self.temporary)
        entropy.own_folder = f"{self.seen}/"

    def _bind(self, seen: str) -> None:
        system.bind(self.real, seen, again=self._bound)
        self.seen, self._bound, self._used = seen, True, True


def empty(real: str) -> None:
    """Leave nothing but an empty `tmp`. The folder itself stays, since forks may have theirs mounted on it."""
    with contextlib.suppress(OSError):
        if os.listdir(real) == ["tmp"] and not os.path.islink(f"{real}/tmp") and not os.listdir(f"{real}/tmp"):
            return None
    for _ in range(_SWEEPS):
        with contextlib.suppress(FileNotFoundError):  # a cleaner of temporary files is at work on it
            return _make_empty(real)
    return _make_empty(real)


def _make_empty(real: str) -> None:
    os.makedirs(real, mode=0o700, exist_ok=True)
    for name in os.listdir(real):
        remove_tree(f"{real}/{name}")
    os.makedirs(f"{real}/tmp", exist_ok=True)


def _children_use() -> int:
    """This grows with each child process that has ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _check_stable(real: str, spec: EncodedSpec) -> None:
    if not system.can_bind():
        raise SpecError(
            f"stable_paths can't be had: {_NO_NAMESPACES}. It takes Linux with user namespaces, which Docker's default "
            "profile and Ubuntu's AppArmor rules forbid."
        )
    needed = (real, sys.prefix, *(spec.path or ()), spec.cwd, spec.private_cwd, spec.stored_in)
    for path in (each for each in needed if isinstance(each, str) and Path(each).is_relative_to(STABLE)):
        raise SpecError(f"stable_paths shows the session its own files at {STABLE}, which would hide {path!r}.")


def _copy(source: str, folder: str) -> None:
    """Make a copy whose links lead where they did, but never back into `source`."""
    shutil.copytree(source, folder, symlinks=True)
    original = Path(os.path.realpath(source))
    for link in list(filter(Path.is_symlink, Path(folder).rglob("*"))):
        written = link.readlink()
        target = Path(os.path.realpath(original / link.relative_to(folder)))
        if target.is_relative_to(original) == written.is_absolute():
            link.unlink()
            link.symlink_to(Path(folder, target.relative_to(original)) if written.is_absolute() else target)
