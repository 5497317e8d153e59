"""The state folder: its lock, its journals, their parents and large arguments, and those of crashes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import shutil
import time
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from isolate import _journal as journal
from isolate._files.settings import Settings
from isolate._protocol.messages import Parent
from isolate._system import run_folder
from isolate.errors import ConfigError, JournalError


class Store:
    def __init__(self, settings: Settings, folder: str, *, shared: bool) -> None:
        self._fsync = settings.fsync
        #: Set when there may be something for retention to remove.
        self.changed = asyncio.Event()
        self.keeps_journals = settings.journal
        self.temporary = settings.state_dir is None
        root = Path(settings.state_dir or folder)
        self.journals = str(root / "journals")
        # Without a state folder, crashes go to the user's own, so that their commands outlive the runtime.
        home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "isolate")
        self.crashes = str((home if self.temporary else root) / "crashes")
        try:
            os.makedirs(self.journals, mode=0o700, exist_ok=True)
            # A broker that was killed a moment ago may still be going down.
            if not (self.temporary or shared) and run_folder.lock(str(root / "lock"), patience=2.0) is None:
                raise ConfigError(f"Another broker is using the state folder {str(root)!r}. Connect to that one.")
        except OSError as error:
            raise ConfigError(f"Setting `state_dir`: {str(root)!r} can't be used: {error.strerror}.") from None

    def path(self, owner: str, episode_id: str) -> str:
        return journal.path_of(self.journals, owner, episode_id)

    def journal_of(self, owner: str, episode_id: str | None, session: str) -> str:
        return journal.draft_of(self.journals, session) if episode_id is None else self.path(owner, episode_id)

    def parent(self, parent: Parent) -> str:
        return os.path.join(journal.parents_of(self.journals), parent.name)

    def arguments(self, owner: str) -> str:
        return journal.arguments_of(self.journals, owner)

    def deposit(self, owner: str, data: bytes) -> None:
        """Store a large argument under its digest, unless it is there."""
        path = Path(self.arguments(owner), xxh3_128_hexdigest(data))
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            if not path.exists():
                os.makedirs(path.parent, mode=0o700, exist_ok=True)
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(data)
                    if self._fsync:
                        file.flush()
                        os.fsync(file.fileno())
                draft.replace(path)
        except OSError as error:
            remove(str(draft))
            raise JournalError(f"A large argument can't be stored in {str(path.parent)!r}: {error.strerror}.") from None

    async def keep_crash(self, path: str, size: int, fatal: journal.Fatal) -> str | None:
        """Keep the start of a journal with the fatal call added, and return the command to replay that."""
        with contextlib.suppress(JournalError), journal.Reader(path) as reader:
            command = await asyncio.to_thread(self._write_crash, reader, size, fatal)
            self.changed.set()
            return command
        return None

    def _write_crash(self, reader: journal.Reader, size: int, fatal: journal.Fatal) -> str | None:
        header = reader.header
        path = os.path.join(self.crashes, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}{journal.SUFFIX}")
        try:
            os.makedirs(self.crashes, mode=0o700, exist_ok=True)
            for name in header.spec.stored.values():
                if not (copy := Path(journal.arguments_of(self.crashes, header.owner), name)).exists():
                    os.makedirs(copy.parent, mode=0o700, exist_ok=True)
                    os.replace(shutil.copy(Path(self.arguments(header.owner), name), f"{copy}.{os.getpid()}"), copy)
            with contextlib.closing(journal.Writer(path, fsync=self._fsync)) as writer:
                if self.temporary:  # it is to outlive the folder that has the journal
                    writer.start_as_copy(reader, size)
                else:
                    writer.start_from(reader.file, size)
                writer.write(journal.pack(fatal))
        except (OSError, JournalError):
            remove(path)
            return None
        return journal.replay_command(path, header)


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
