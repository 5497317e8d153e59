"""Tool classes that hold more than memory. Each has `add`, which changes its state, and `read`, which shows it all."""

import asyncio
import contextlib
import fcntl
import json
import logging
import mmap
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import isolate
from tests.envs import fault


class Notes:
    """Keeps notes."""

    def reset(self, seed=None, **row):
        self.notes, self.row = [], row
        self._begin()
        return f"Notebook {random.randrange(10**6)}."

    def add(self, text: str, times: int = 1) -> str:
        """Add a note.

        Args:
            text: What it says.
            times: How often.
        """
        self._store(f"{text * times} {random.randrange(1000)}")
        return "Noted."

    def read(self) -> str:
        """Show the notes."""
        return " | ".join(self.notes)

    def fail(self, how: str) -> str:
        """Add a note, and then fail.

        Args:
            how: The kind of fault.
        """
        self.add("doomed")
        fault(how)

    def get_reward(self) -> float:
        return float(self.read().count("pear"))

    def _begin(self):
        pass

    def _store(self, note):
        self.notes.append(note)


class Database(Notes):
    """Its transaction stays open for two notes in three, and its schema stamps each row."""

    def __init__(self, mode="delete", where="temporary", stamps=False):
        self.mode, self.where, self.stamps = mode, where, stamps

    def _begin(self):
        path = os.path.join(tempfile.mkdtemp(), "notes.db") if self.where == "temporary" else self.where
        self.db = sqlite3.connect(path)
        stamp = "(current_timestamp || datetime('now') || random() || hex(randomblob(3)))" if self.stamps else "''"
        self.db.executescript(f"pragma journal_mode={self.mode}; pragma cache_size=2")
        self.db.execute(f"create table notes(text, stamp default {stamp}, padding default (zeroblob(9000)))")

    def _store(self, note):
        if not self.db.execute("insert into notes(text) values (?)", (note,)).lastrowid % 3:
            self.db.commit()

    def read(self) -> str:
        assert self.db.execute("pragma integrity_check").fetchall() == [("ok",)]
        return str(self.db.execute("select text, stamp from notes").fetchall())


class OpenFile(Notes):
    def _begin(self):
        self.file = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def _store(self, note):
        self.file.write(note)  # and it stays in the buffer

    def read(self) -> str:
        self.file.flush()
        with open(self.file.name) as again:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(again, fcntl.LOCK_SH | fcntl.LOCK_NB)
                raise AssertionError("the lock is lost")
            return f"{self.file.tell()} {again.read()}"


class UnnamedFile(OpenFile):
    def _begin(self):
        self.file = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def read(self) -> str:
        self.file.flush()
        return os.pread(self.file.fileno(), 1000, 0).decode()


class MappedFile(Notes):
    def _begin(self):
        self.path = Path(tempfile.mkdtemp(), "memory")
        self.path.write_bytes(bytes(4096))
        with self.path.open("r+b") as file:
            self.memory = mmap.mmap(file.fileno(), 0)

    def _store(self, note):
        self.memory.write(note.encode())

    def read(self) -> str:
        return self.path.read_text().rstrip("\0")


class ReadsAndLogs(Notes):
    def _begin(self):
        self.source = open(__file__, "rb", buffering=0)  # noqa: SIM115
        self.log = logging.Logger("notes")
        self.log.addHandler(logging.FileHandler(self.row.get("log", os.devnull)))

    def _store(self, note):
        self.log.error(note.split()[0])
        self.notes.append(f"{note} {self.source.read(8)}")


class Pool(Notes):
    def _begin(self):
        self.pool = ThreadPoolExecutor(2)

    def _store(self, note):
        self.notes.append(self.pool.submit(str, note).result())


class ToThread(Notes):
    def _begin(self):
        self.loop = asyncio.new_event_loop()

    def _store(self, note):
        self.notes.append(self.loop.run_until_complete(asyncio.to_thread(str, note)))


class Anyio(ToThread):
    def _store(self, note):
        import anyio.to_thread

        self.notes.append(self.loop.run_until_complete(anyio.to_thread.run_sync(str, note)))


class Progress(Notes):
    def _store(self, note):
        import tqdm

        self.notes.extend(tqdm.tqdm([note]))


class KeptAlive(Notes):
    def __init__(self, library, url):
        self.url = f"{url}/chat/completions"
        self.client = __import__(library).PoolManager() if library == "urllib3" else __import__(library).Client()

    def _store(self, note):
        reply = self.client.request("POST", self.url, json={"messages": [note]}).json()
        self.notes.append(reply["choices"][0]["message"]["content"])


class Repository(Notes):
    """Its agent sees commit ids, and tracebacks with paths."""

    def _begin(self):
        self.root = Path(tempfile.mkdtemp())
        self._run("git init -q && git config user.name agent && git config user.email agent@localhost")

    def _store(self, note):
        (self.root / "task.py").write_text(f"raise ValueError({note!r})")
        self.notes.append(self._run(f"{sys.executable} -S task.py; git add . && git commit -qm change"))

    def read(self) -> str:
        return super().read() + self._run("git log; cat *.py")

    def _run(self, command):
        return subprocess.run(command, shell=True, cwd=self.root, text=True, stdout=-1, stderr=-2).stdout


class Shell(Notes):
    def _begin(self):
        self.shell = subprocess.Popen(["sh"], stdin=-1, stdout=-1, text=True, bufsize=1)

    def _store(self, note):
        self.shell.stdin.write(f'NOTES="$NOTES {note}"\n')

    def read(self) -> str:
        self.shell.stdin.write("echo $NOTES\n")
        return self.shell.stdout.readline()


def ask(url, text, api_key=None):
    with urllib.request.urlopen(f"{url}/chat/completions", json.dumps({"messages": [text]}).encode()) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


async def ask_later(url, text):
    return await asyncio.to_thread(ask, url, text)


def stream(url, text):
    return iter(ask(url, text))


class Asks(Notes):
    """It has a simulated user, as tau-bench has."""

    def __init__(self, url, ask=ask):
        self.url, self.ask = url, ask  # as a `from` import would, this keeps the function itself

    def _store(self, note):
        self.notes.append(self.ask(self.url, note))

    async def add_later(self, text: str) -> str:
        self.notes.append(await ask_later(self.url, text))

    def add_the_time(self):
        with contextlib.suppress(Exception):
            ask(self.url, str(time.monotonic()))

    def add_a_stream(self):
        self.notes.extend(stream(self.url, "go"))


class AsksOpenAI(Notes):
    def __init__(self, url):
        import openai

        self.client = openai.OpenAI(base_url=url, api_key="secret key", max_retries=0)

    def _store(self, note):
        import openai

        try:
            reply = self.client.chat.completions.create(model="mock", messages=[{"role": "user", "content": note}])
            self.notes.append(reply.choices[0].message.content)
        except openai.BadRequestError as error:
            self.notes.append(f"refused with {error.status_code}")


class Workspace:
    """Random changes to files and to a database, for a comparison with the same changes in a plain folder."""

    def reset(self, seed=None, root=None):
        self.root, self.random = Path(root or tempfile.mkdtemp()), random.Random(seed)
        self.db = sqlite3.connect(self.root / "db")
        self.db.executescript(f"pragma journal_mode={self.random.choice(['wal', 'delete'])}; create table t(x)")
        (self.root / "files").mkdir()
        self.log = (self.root / "log").open("w+b", buffering=0)

    def change(self, crash=False):
        path, other = (
            self.root.joinpath("files", *self.random.choices("ab", k=self.random.randint(1, 2))) for _ in "12"
        )
        data = self.random.randbytes(self.random.choice([4, 4, 70_000]))
        changes = [
            *[lambda: path.write_bytes(data)] * 3,
            *[lambda: self.db.execute("insert into t values (?)", (data,))] * 2,
            lambda: path.mkdir(parents=True),
            lambda: path.unlink(),
            lambda: shutil.rmtree(path),
            lambda: path.symlink_to(os.path.relpath(other, path.parent)),
            lambda: os.link(other, path, follow_symlinks=False),
            lambda: path.rename(other),
            lambda: path.chmod(0o700 if path.is_dir() else self.random.choice([0o400, 0o755])),
            lambda: self.log.write(data[:4]),
            self.db.commit,
            self.db.rollback,
        ]
        for change in self.random.choices(changes, k=4):
            with contextlib.suppress(OSError):
                change()
        if crash:
            fault("segfault")

    def read(self):
        files = {}
        for path in sorted((self.root / "files").rglob("*")):
            mode = (status := path.lstat()).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and hash(tuple(path.read_bytes()))
            files[str(path.relative_to(self.root))] = mode, content, content and status.st_nlink
        rows = self.db.execute("select hex(substr(x, 1, 4)) from t").fetchall()
        return files, rows, self.log.tell(), (self.root / "log").read_bytes()


class Walled:
    DEFAULT_TIMEOUT = 5
    _lock = None
    walls = sorted({1, 2})
    tasks = list(range(1000))  # noqa: RUF012
    timeout = DEFAULT_TIMEOUT
    grid = np.zeros(2)
    letters = ", ".join({"a", "b", "c", "d", "e"})

    def __init__(self):
        type(self)._lock = threading.Lock()


class Walker:
    place = -1

    def reset(self):
        self.place += 1
        return self.place


class Terminal:
    """A shell for a model."""

    def __init__(self, cwd=None):
        self.shell = isolate.Shell(cwd)

    def run(self, command: str) -> str:
        """Run a command."""
        return self.shell.run(command).output.strip()

    def works(self, command: str) -> bool:
        """Say whether a command succeeds."""
        return self.shell.run(command).exit_code == 0

    def serve(self, port: int) -> None:
        """Serve the present folder."""
        self.shell.service(f"{sys.executable} -m http.server -b 127.0.0.1 {port}", port)

    def fetch(self, port: int, name: str) -> str:
        """Get a file from a server."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://localhost:{port}/{name}", timeout=10).read().decode().strip()

    def evaluate(self, source: str):
        """Evaluate Python in the tool's own process."""
        return eval(source)
