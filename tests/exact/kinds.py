"""More tool classes, for the kinds of state in the table of `docs/snapshots.md` that `tests.tools` lacks."""

import asyncio
import contextlib
import decimal
import mmap
import multiprocessing
import os
import random
import signal
import sqlite3
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import isolate
from tests.tools import Notes


class InFolder(Notes):
    def reset(self, seed=None, **row):
        self.root = Path(tempfile.mkdtemp())
        return super().reset(seed, **row)


class Listing(InFolder):
    """Shows its files in the order in which the system lists them."""

    def _begin(self):
        for name in "cadbe":
            (self.root / name).write_text("")

    def _store(self, note):
        (self.root / random.choice("abcde")).write_text(note)
        (self.root / (name := random.choice("abcde"))).rename(self.root / "moved")
        (self.root / "moved").rename(self.root / name)

    def read(self):
        return str([(path.name, path.read_text()) for path in self.root.iterdir()])


class Modes(Notes):
    def _store(self, note):
        self.notes.append(f"{note} {os.stat(tempfile.gettempdir()).st_mode:o}")
        os.chmod(tempfile.gettempdir(), 0o700 | random.randrange(0o100))


class DeepTree(InFolder):
    def _store(self, note):
        self.notes.append(note)
        path = self.root
        for name in ["d"] * 1100 + [note[0]]:
            (path := path / name).mkdir(exist_ok=True)

    def read(self):
        return super().read() + str(sorted(os.listdir(self.root.joinpath(*"d" * 1100))))


class PrivateMapping(InFolder):
    """Its first page is its own, and its second is still the file's."""

    def _begin(self):
        (self.root / "data").write_bytes(bytes(2 * mmap.PAGESIZE))
        self.memory = np.memmap(self.root / "data", mode="c")

    def _store(self, note):
        self.memory[0] += 1
        with open(self.root / "data", "r+b") as file:
            os.pwrite(file.fileno(), note.encode(), mmap.PAGESIZE)

    def read(self):
        return f"{self.memory[0]} {bytes(self.memory[mmap.PAGESIZE :][:12])}"


class ReadOnlyMapping(PrivateMapping):
    def _begin(self):
        super()._begin()
        self.shown = np.memmap(self.root / "data", mode="r")

    def read(self):
        return str(bytes(self.shown[mmap.PAGESIZE :][:12]))


class BriefMapping(InFolder):
    def _begin(self):
        np.save(self.root / "count.npy", np.zeros(1))

    def _store(self, note):
        time.sleep(0.02)  # past the tick of the file system's clock
        self.notes.append(note)
        np.load(self.root / "count.npy", mmap_mode="r+")[0] += 1

    def read(self):
        return f"{super().read()} {np.load(self.root / 'count.npy')}"


class MappedUnnamed(Notes):
    def _begin(self):
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.truncate(100)
        self.memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)

    def _store(self, note):
        self.file.write(note.encode())

    def read(self):
        return str(self.memory[:])


class Redirected(InFolder):
    def _begin(self):
        with open(self.root / "screen", "w") as screen:
            os.dup2(screen.fileno(), 1)

    def _store(self, note):
        os.system(f"echo {note}")

    def read(self):
        return (self.root / "screen").read_text()


class Ledger(InFolder):
    def _begin(self):
        self.file = open(self.root / "ledger", "a+")  # noqa: SIM115

    def _store(self, note):
        self.file.write(note)

    def read(self):
        self.file.seek(0)
        return self.file.read()


class Spills(Notes):
    """Its table is in a temporary file of SQLite's."""

    def _begin(self):
        self.db = sqlite3.connect("")
        self.db.executescript("pragma cache_size=2; create table notes(text, padding default (zeroblob(90000)))")

    def _store(self, note):
        self.db.execute("insert into notes(text) values (?)", (note,))

    def read(self):
        return str(self.db.execute("select text from notes").fetchall())


class Git(InFolder):
    """These commands trust the index, and don't refresh it."""

    def _begin(self):
        self._run("git init -q; echo a > kept; ln -s kept link; git add .")

    def _store(self, note):
        self._run(f"echo {note} >> changed; git add changed")

    def read(self):
        return self._run("git diff-files --name-only; git fsck 2>&1 | grep -i index; cat changed")

    def _run(self, command):
        return subprocess.run(command, shell=True, cwd=self.root, text=True, stdout=subprocess.PIPE).stdout


class GitElsewhere(Git):
    def _begin(self):
        self._run("git init -q --separate-git-dir $(mktemp -d); echo a > kept; git add .")


class SplitIndex(Git):
    def _begin(self):
        self._run("git init -q; git config core.splitIndex true; echo a > kept; git add .")


class FileLock(InFolder):
    def _begin(self):
        import filelock

        self.lock, self.other = (filelock.FileLock(self.root / "lock") for _ in "12")

    def _store(self, note):
        with contextlib.suppress(TimeoutError), self.other.acquire(timeout=0):
            note += " (free)"
        self.notes.append(f"{note} {self.lock.is_locked}")
        self.lock.release() if self.lock.is_locked else self.lock.acquire()


class CurrentLoop(Notes):
    def _begin(self):
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        self.heard = asyncio.Queue()
        loop.add_signal_handler(signal.SIGUSR1, self.heard.put_nowait, "heard")

    def _store(self, note):
        signal.raise_signal(signal.SIGUSR1)
        self.notes.append(f"{note} {asyncio.get_event_loop().run_until_complete(self.heard.get())}")


class PendingSignals(CurrentLoop):
    """Each signal is heard only at the next call."""

    def _begin(self):
        super()._begin()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    def _store(self, note):
        asyncio.get_event_loop().run_until_complete(asyncio.sleep(0.01))
        self.notes.append(f"{note} {self.heard.qsize()} {bool(signal.sigtimedwait([signal.SIGUSR2], 0))}")
        signal.raise_signal(signal.SIGUSR1), signal.raise_signal(signal.SIGUSR2)


class UnnamedMode(Notes):
    def _begin(self):
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        os.utime(self.file.fileno(), (5, 5))

    def _store(self, note):
        self.notes.append(f"{note} {(status := os.fstat(self.file.fileno())).st_mode} {status.st_mtime}")


class Alarm(Notes):
    def _store(self, note):
        self.notes.append(f"{note} {signal.alarm(10**6) > 0}")


class AsyncConnection(Notes):
    def _begin(self):
        import httpx

        self.loop, self.client = asyncio.new_event_loop(), httpx.AsyncClient(trust_env=False)

    def _store(self, note):
        asked = self.client.post(f"{self.row['url']}/chat/completions", json={"messages": [note]})
        self.notes.append(self.loop.run_until_complete(asked).json()["choices"][0]["message"]["content"])


class Connection(Notes):
    def _begin(self):
        self.client = __import__(self.row["library"]).PoolManager() if self.row["library"] == "urllib3" else None
        self.client = self.client or __import__("httpx").Client(trust_env=False)

    def _store(self, note):
        reply = self.client.request("POST", f"{self.row['url']}/chat/completions", json={"messages": [note]})
        self.notes.append(reply.json()["choices"][0]["message"]["content"])


class KilledChild(Notes):
    """It asks after each child only at its next call."""

    process = pid = None

    def _store(self, note):
        if self.process is not None:
            self.process.join()
            note += f" {self.process.exitcode} {os.waitpid(self.pid, 0)[1]}"
        self.notes.append(note)
        self.process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        self.process.start(), self.process.kill()
        self.pid = os.fork() or os._exit(3)
        for pid in (self.process.pid, self.pid):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


class UnpolledChildren(Notes):
    children = ()

    def _store(self, note):
        if self.children:
            polled, waited, _ = self.children
            note += f" {polled.returncode} {polled.poll()} {os.wait4(waited.pid, 0)[1]} {os.wait()[1]}"
        self.notes.append(note)
        self.children = [subprocess.Popen(f"exit {code}", shell=True) for code in (3, 4, 5)]
        for child in self.children:
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)


class Grader(Notes):
    DISABLED = (
        "fork kill killpg chdir getcwd putenv unlink remove rename replace rmdir chmod fchmod truncate open close stat"
    )

    def _store(self, note):
        self.notes.append(f"{note} {os.fork is None}")
        vars(os).update(dict.fromkeys(self.DISABLED.split()))
        __import__("shutil").rmtree = subprocess.Popen = None


class AtFork(Notes):
    def _begin(self):
        os.register_at_fork(after_in_child=self.notes.clear)


class Commands(InFolder):
    def _begin(self):
        self.shell = isolate.Shell(self.root)

    def _store(self, note):
        self.shell.run(f'export NOTES="$NOTES {note}"; mkdir in; cd in')

    def read(self):
        return self.shell.run(f'echo "$NOTES ${{PWD#{self.root}}}"').output


class Precision(Notes):
    def _begin(self):
        self.pool = ThreadPoolExecutor(1)
        self.pool.submit(lambda: setattr(decimal.getcontext(), "prec", 5)).result()

    def _store(self, note):
        self.notes.append(self.pool.submit(lambda: f"{note} {decimal.Decimal(1) / 3}").result())


class Initializer(Precision):
    def _begin(self):
        self.pool = ThreadPoolExecutor(1, initializer=random.random)


class ByIdent(Notes):
    def _begin(self):
        self.pools, self.counts = [ThreadPoolExecutor(1) for _ in range(3)], {}

    def _store(self, note):
        self.notes += (f"{note} {pool.submit(self._count, step).result()}" for step, pool in enumerate(self.pools))

    def _count(self, step):
        self.counts[threading.get_ident()] = count = self.counts.get(threading.get_ident(), 0) + step
        return count


class OnThread(ByIdent):
    def _count(self, step):
        threading.current_thread().count = count = getattr(threading.current_thread(), "count", 0) + step
        return count


class SharedMemory(Notes):
    def _begin(self):
        self.memory = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)


class ThreadsLoop(Notes):
    def _begin(self):
        self.pool, self.loop = ThreadPoolExecutor(1), asyncio.new_event_loop()
        self.pool.submit(asyncio.set_event_loop, self.loop).result()

    def _store(self, note):
        self.notes.append(f"{note} {self.pool.submit(asyncio.get_event_loop).result() is self.loop}")


class ThreadsDatabases(Notes):
    def _begin(self):
        self.pools = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
        self.databases = [pool.submit(sqlite3.connect, ":memory:").result() for pool in self.pools]

    def _store(self, note):
        self.pools.reverse(), self.databases.reverse()
        for pool, database in zip(self.pools, self.databases, strict=True):
            self.notes += pool.submit(lambda each=database: each.execute("select ?", (note,)).fetchone()).result()


class Evaluator(Notes):
    def evaluate(self, source):
        return eval(source)
