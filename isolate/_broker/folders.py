"""The sessions' folders. Each outlasts its session's workers, so that its path stays the same through a recovery."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import secrets

from isolate._system.shortage import shortage
from isolate._system.trees import is_untouched, make_temporary, remove_tree
from isolate.errors import AtCapacity


class SessionFolder:
    """A folder stays while anything holds it: a paused process, or a fork that has mounted its own files there."""

    def __init__(self, path: str, root: str, everyone: dict[str, SessionFolder]) -> None:
        self.path = path
        #: Does a session keep its files here?
        self.taken = False
        self._root, self._everyone = root, everyone
        self._holders = 0
        everyone[path] = self

    def hold(self) -> SessionFolder:
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            del self._everyone[self.path]
            _discard(self.path, self._root)
            family = os.path.dirname(self.path)
            if family != self._root and not any(os.path.dirname(path) == family for path in self._everyone):
                _discard(family, self._root)

    def vacate(self) -> None:
        """Empty the folder, once its session has ended."""
        for part in ("/tmp", "/cwd", "/views", ".saved", ".work"):
            _discard(f"{self.path}{part}", self._root)
        with contextlib.suppress(OSError):
            os.unlink(f"{self.path}.wrote")
        self.taken = False
        self.release()

    def has_files(self) -> bool:
        return not is_untouched(self.path)

    def wrote(self) -> int:
        """This grows with each file that its session, having no sandbox, writes in the working folder."""
        with contextlib.suppress(OSError):
            return os.path.getsize(f"{self.path}.wrote")
        return 0

    def written_since(self, wrote: int) -> str | None:
        with contextlib.suppress(OSError), open(f"{self.path}.wrote", "rb") as paths:
            return os.fsdecode(os.pread(paths.fileno(), 4096, wrote).partition(b"\0")[0]) or None
        return None


class Folders:
    def __init__(self, run_folder: str) -> None:
        self._root = os.path.join(os.path.realpath(run_folder), "files")
        self._folders: dict[str, SessionFolder] = {}

    def take(self, wish: str | None, *, sandboxed: bool) -> SessionFolder:
        """Return a folder for a session: the one that it wishes for, if that is ours and free.

        A sandboxed session and its forks have theirs side by side in one, which is all that Landlock grants them.
        """
        parent = f"{self._root}/{secrets.token_hex(4)}" if sandboxed else self._root
        if (folder := self.at(wish)) is not None and folder.taken:
            parent = os.path.dirname(folder.path) if sandboxed else parent
            folder.release()
            folder = None
        folder = folder or SessionFolder(f"{parent}/{secrets.token_hex(5)}", self._root, self._folders).hold()
        try:
            make_temporary(folder.path)
        except OSError as error:
            folder.release()
            raise shortage(error) or AtCapacity(f"The session's folder can't be made: {error}.") from None
        folder.taken = True
        return folder

    def at(self, path: str | None) -> SessionFolder | None:
        """Hold the folder at this path, if it is one of ours. An earlier broker of the same host may have made it."""
        if path is None or not re.fullmatch(f"{re.escape(self._root)}(/[0-9a-f]+){{1,2}}", path):
            return None
        if path not in self._folders:
            with contextlib.suppress(OSError):
                os.makedirs(path, exist_ok=True)
        return (self._folders.get(path) or SessionFolder(path, self._root, self._folders)).hold()

    async def run(self) -> None:
        """An empty temporary folder is the first that a cleaner takes, so keep making them again."""
        while True:
            await asyncio.sleep(1 + len(self._folders) / 500)
            for folder in self._folders.values():
                if folder.taken and not os.path.lexists(f"{folder.path}/tmp"):
                    with contextlib.suppress(OSError):
                        make_temporary(folder.path)


def _discard(path: str, root: str) -> None:
    """Free the name at once, and leave the slow part to a thread."""
    try:
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError:
        with contextlib.suppress(OSError):
            os.rename(path, aside := f"{root}/{secrets.token_hex(5)}.old")
            path = aside
        asyncio.get_running_loop().run_in_executor(None, remove_tree, path)
