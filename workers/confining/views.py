"""Copy-on-write views of the machine's folders. What a session writes to one lies in its own folder."""

from __future__ import annotations

import contextlib
import os
import stat

from xxhash import xxh3_64_hexdigest

from isolate._system import namespaces
from isolate._system.trees import is_within, remove_tree


class Views:
    """Makes one set of mounts. Each may cover what the next is made from, so that is reached by a descriptor."""

    def __init__(self, real: str) -> None:
        self._fds: list[int] = []
        #: The session's folder.
        self.real = self.pin(real)
        #: Where each view is, and where in the session's folder its files are.
        self.uppers: dict[str, str] = {}
        self.writable: list[str] = []
        self._scratch = f"{self.pin(os.path.dirname(real))}/{os.path.basename(real)}.work"
        self._points = namespaces.mount_points()
        remove_tree(self._scratch)  # of an earlier worker

    def pin(self, path: str) -> str:
        self._fds.append(os.open(path, os.O_PATH))
        return f"/proc/self/fd/{self._fds[-1]}"

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def bind(self, source: str, at: str) -> None:
        namespaces.bind(source, at)
        self.writable.append(at)

    def show(self, lower: str, upper: str, at: str) -> None:
        """`upper` is a path in the session's folder."""
        if not os.path.isdir(path := f"{self.real}/{upper}"):
            status = os.stat(lower)
            os.makedirs(path)
            os.chmod(path, stat.S_IMODE(status.st_mode) | 0o700)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            with contextlib.suppress(OSError):  # only root can
                os.chown(path, status.st_uid, status.st_gid)
        os.makedirs(work := f"{self._scratch}/{len(self.uppers)}", exist_ok=True)
        namespaces.overlay(lower, path, work, at)
        self.uppers[at] = upper
        self.writable.append(at)

    def show_all(self, folder: str) -> None:
        """Linux gives no view of a folder that has mounts below it. So each of its folders gets one."""
        if not has_mounts_below(folder, self._points):
            self.show(self.pin(folder), f"views/{xxh3_64_hexdigest(os.fsencode(folder))}", folder)
            return
        for entry in list(os.scandir(folder)):
            with contextlib.suppress(OSError):  # an entry that can't be covered stays read-only
                if entry.is_dir(follow_symlinks=False):
                    self.show_all(entry.path)


def has_mounts_below(folder: str, points: list[str]) -> bool:
    return any(point != folder and is_within(point, [folder]) for point in points)
