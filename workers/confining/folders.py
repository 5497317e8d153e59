"""A session's folder, as its worker sees it.

It has `tmp` for temporary files, `cwd` if the session has a `private_cwd`, and `views` for what it writes in a sandbox.
"""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from isolate._protocol.messages import EncodedSpec
from isolate._system import namespaces
from isolate._system.shortage import shortage
from isolate._system.trees import is_untouched, is_within, make_temporary, remove_tree
from isolate.errors import IsolateError, SpecError

from .. import process
from ..seeding import entropy
from . import abilities
from .abilities import NO_NAMESPACES
from .sandbox import Sandbox
from .views import Views, has_mounts_below

#: With `stable_paths`. It has to exist already, and is hidden from the session.
STABLE = "/var/tmp"
#: Where every sandboxed session sees its folder. It is made in the session's view.
IN_A_SANDBOX = "/tmp/session"
_SWEEPS = 3


class Folder:
    def __init__(
        self, real: str, spec: EncodedSpec, seen_so_far: str | None = None, sandbox: Sandbox | None = None
    ) -> None:
        """Empty it, and use it. An episode that has seen it at another path goes on doing so, where that can be."""
        self.real = self.seen = real
        self.private_cwd = bool(spec.private_cwd)
        self._sandbox = sandbox if sandbox is not None and sandbox.level == "namespaces" else None
        self._source = os.path.realpath(spec.private_cwd) if isinstance(spec.private_cwd, str) else None
        self._used, self._children_seen = self.private_cwd, _children_use()
        #: Where each view is, and where in this folder its files are.
        self._uppers: dict[str, str] = {}
        #: Does this process have mounts of its own?
        self.is_mounted = False
        empty(real)
        if spec.stable_paths:
            _check_stable(real, spec)
            self.seen = STABLE
        elif self._sandbox is not None:
            self.seen = IN_A_SANDBOX
        elif seen_so_far not in (None, real) and abilities.can_bind() and os.path.isdir(seen_so_far or ""):
            self.seen = str(seen_so_far)
        try:
            self._has_view = self._fill_cwd()
            links = list(_links_in(self._source)) if self._source else []  # a view is much slower to list
            self._mount(None)
            for link in links:
                _keep_inside(link, str(self._source), self.cwd)
            if sandbox is not None:
                sandbox.arrange(self._source, self.cwd)
        except OSError as error:
            what = f"private_cwd={spec.private_cwd!r}" if self._source else "Its own view of the files"
            raise shortage(error) or SpecError(f"{what} can't be had: {error}.") from None

    @property
    def temporary(self) -> str:
        return f"{self.seen}/tmp"

    @property
    def cwd(self) -> str:
        return f"{self.seen}/cwd"

    @property
    def shown(self) -> str:
        """Where another process finds the session's files. Only this one's mounts show the whole of a view."""
        if self._has_view:
            return f"/proc/{os.getpid()}/root{self.cwd}"
        return f"{self.real}/{'cwd' if self.private_cwd else 'tmp'}"

    @property
    def names(self) -> tuple[bytes, bytes] | None:
        """If it is seen at the path of another session's folder: the random name of that one, and its own."""
        (parent, seen), (real_parent, real) = os.path.split(self.seen), os.path.split(self.real)
        return (seen.encode(), real.encode()) if parent == real_parent and seen != real else None

    def enter_private_cwd(self) -> None:
        os.chdir(self.cwd)
        os.environ["PWD"] = self.cwd

    def has_files(self) -> bool:
        if self.private_cwd or self._sandbox is not None:
            return True
        return not is_untouched(self.seen) and os.access(self.temporary, os.F_OK)  # a cleaner may have come

    def holds(self, path: str) -> bool:
        return is_within(path, [self.seen]) or (self._sandbox is not None and self._sandbox.holds(path))

    def place_of(self, path: str) -> str:
        """Return where in this folder a file that it `holds` is, once it has been written."""
        places = {**self._uppers, self.seen: ""}
        at = max((at for at in places if is_within(path, [at])), key=len)
        return f"{places[at]}{path.removeprefix(at)}".removeprefix("/")

    def path_of(self, place: bytes) -> bytes:
        """Return the path at which the session sees a place in this folder."""
        for at, upper in self._uppers.items():
            if place.startswith(start := os.fsencode(f"{upper}/")):
                return os.fsencode(f"{at}/") + place.removeprefix(start)
        return os.fsencode(f"{self.seen}/") + place

    def copy_blocker(self) -> str | None:
        """The folder's path may be anywhere once the environment, or a program that it ran, could have read it."""
        self._used = self._used or "TMPDIR" in process.looked_up or _children_use() > self._children_seen
        self._used = self._used or self.has_files()
        if self._used and not abilities.can_bind():
            return f"has used its own folder, and {NO_NAMESPACES}, in which a copy would find its files at those paths"
        return None

    def after_own_fork(self) -> None:
        self._children_seen = _children_use()

    @contextlib.contextmanager
    def leaving(self) -> Iterator[Callable[[bytes], os.stat_result | None]]:
        """In a process that is being paused: let go of the mounts, which shows it the real folder.

        Yield what gives the status that a place in this folder had in its view, if it is in one.
        """
        views = {os.fsencode(f"{upper}/"): os.open(at, os.O_PATH) for at, upper in self._uppers.items()}

        def status_in_view(place: bytes) -> os.stat_result | None:
            for upper, fd in views.items():
                if place.startswith(upper):
                    with contextlib.suppress(OSError):  # the entry stands for a file that has been removed
                        return os.lstat(place.removeprefix(upper), dir_fd=fd)
            return None

        try:
            if self.is_mounted:
                self._cwd = os.getcwd()
                namespaces.leave()
            yield status_in_view
        finally:
            for fd in views.values():
                os.close(fd)

    def move_to(self, real: str) -> None:
        """In a process that has been woken: take this folder in place of the one that it was paused in."""
        self.after_own_fork()
        if not (self._used or self.is_mounted):
            self.seen = real
        self.real = real
        self._mount(self._cwd if self.is_mounted else None)

    def _fill_cwd(self) -> bool:
        """Return whether it is to be a view."""
        if self._source is None:
            if self.private_cwd:
                os.mkdir(f"{self.real}/cwd")
            return False
        if abilities.can_view() and not has_mounts_below(self._source, namespaces.mount_points()):
            return True
        shutil.copytree(self._source, f"{self.real}/cwd", symlinks=True)
        return False

    def _mount(self, cwd: str | None) -> None:
        if self.seen != self.real or self._has_view or self.is_mounted:
            with contextlib.suppress(FileNotFoundError):
                cwd = cwd or os.getcwd()
            with (
                namespaces.entering(self._sandbox.kinds if self._sandbox else 0),
                contextlib.closing(Views(self.real)) as views,
            ):
                self._make_mounts(views)
            self.is_mounted = self._used = True
            self._uppers = views.uppers
            os.chdir(cwd if cwd and os.path.isdir(cwd) else self.temporary)
        if entropy.own_folder != f"{self.seen}/":
            process.use_as_temporary(self.temporary)
            entropy.own_folder = f"{self.seen}/"

    def _make_mounts(self, views: Views) -> None:
        lower = views.pin(self._source) if self._source and self._has_view else None
        if self._sandbox is None:
            views.bind(views.real, self.seen)
        else:
            self._sandbox.mount(views)
            self._make_mount_points(views)
            views.bind(f"{views.real}/tmp", self.temporary)
            if self.private_cwd and lower is None:
                views.bind(f"{views.real}/cwd", self.cwd)
        if lower is not None:
            views.show(lower, "cwd", self.cwd)
        if self._sandbox is not None:
            self._sandbox.seal(views)

    def _make_mount_points(self, views: Views) -> None:
        if self.seen == IN_A_SANDBOX and "/tmp" not in views.uppers:
            self.seen = STABLE  # or the folder would be made in the machine's own
        if self.seen == IN_A_SANDBOX and not os.path.isdir(self.seen):
            times = os.stat("/tmp")
            os.mkdir(self.seen)
            os.utime("/tmp", ns=(times.st_atime_ns, times.st_mtime_ns))
        namespaces.mount_empty(self.seen)
        os.mkdir(self.temporary)
        if self.private_cwd:
            os.mkdir(self.cwd)


def empty(real: str) -> None:
    """Leave nothing but an empty `tmp`. The folder itself stays, since forks may have theirs mounted on it."""
    for _ in range(_SWEEPS):
        if is_untouched(real):
            return
        with contextlib.suppress(FileNotFoundError):  # a cleaner of temporary files is at work on it
            os.makedirs(real, exist_ok=True)
            os.chmod(real, 0o700)
            for name in os.listdir(real):
                remove_tree(f"{real}/{name}")
            make_temporary(real)
    if not is_untouched(real):
        raise IsolateError(f"The session's folder {real!r} can't be emptied, so no episode can start in it.")


def _children_use() -> int:
    """This grows with each child process that has ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _check_stable(real: str, spec: EncodedSpec) -> None:
    if not abilities.can_bind():
        raise SpecError(f"stable_paths can't be had: {NO_NAMESPACES}. {abilities.WHAT_IT_TAKES}.")
    needed = (real, sys.prefix, *(spec.path or ()), spec.cwd, spec.private_cwd, spec.stored_in)
    for path in (each for each in needed if isinstance(each, str) and Path(each).is_relative_to(STABLE)):
        raise SpecError(f"stable_paths shows the session its own files at {STABLE}, which would hide {path!r}.")


def _keep_inside(original: str, source: str, folder: str) -> None:
    """Have a link lead in a copy or a view where it did, but never back into `source`."""
    link = Path(folder, os.path.relpath(original, source))
    written, target = link.readlink(), Path(os.path.realpath(original))
    if target.is_relative_to(source) == written.is_absolute():
        link.unlink()
        link.symlink_to(Path(folder, target.relative_to(source)) if written.is_absolute() else target)


def _links_in(folder: str) -> Iterator[str]:
    for each in (pending := [folder]):
        with os.scandir(each) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path
                elif entry.is_dir():
                    pending.append(entry.path)
