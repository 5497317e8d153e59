"""Tree search on a coding task, in a git repository with a database. Each node of the tree is a snapshot.

A list of edits stands in for a model's proposals. One drops a table, and one crashes the process.
"""

import ctypes
import heapq
import itertools
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import isolate

REPORT = """import sqlite3
rows = sqlite3.connect("shop.db").execute("select price, count from orders").fetchall()
print(len(rows), sum(price + count for price, count in rows), max(rows)[1])
"""
WANTED = ["2", "26", "5"]  # the orders, their total and the highest price
PROPOSALS = [
    ("sql", "drop table orders"),
    ("edit", "price + count", "price * count"),
    ("profile",),
    ("sql", "delete from orders where count = 0"),
    ("edit", "len(rows)", "rows"),
    ("edit", "max(rows)[1]", "max(rows)[0]"),
]


class Repository:
    def reset(self, seed: int | None = None) -> None:
        self.root = Path(tempfile.mkdtemp())
        self.db = sqlite3.connect(self.root / "shop.db", isolation_level=None)
        self.db.executescript("create table orders(price, count); insert into orders values (5, 4), (3, 2), (1, 0)")
        (self.root / "report.py").write_text(REPORT)
        self.run("git init -q && git config user.name agent && git config user.email agent@localhost")
        self.run("git add . && git commit -qm 'Start'")

    def edit(self, old: str, new: str) -> None:
        (path := self.root / "report.py").write_text(path.read_text().replace(old, new))
        self.run(f"git commit -qam 'Use {new}'")

    def sql(self, statement: str) -> None:
        self.db.execute(statement)
        self.run(f"git commit -qam 'Run {statement}'")

    def profile(self) -> None:
        (self.root / "report.py").unlink()
        ctypes.string_at(0)

    def run(self, command: str) -> str:
        return subprocess.run(command, shell=True, cwd=self.root, capture_output=True, text=True).stdout

    def score(self) -> int:
        printed = self.run(f"{sys.executable} -S report.py").split()
        return sum(got == wanted for got, wanted in zip(printed, WANTED, strict=False))


repository = isolate.isolated(Repository, step_timeout=30)()
repository.reset(seed=0)
session, order = isolate.session_of(repository), itertools.count()
frontier = [(-repository.score(), next(order), session.snapshot())]
while -frontier[0][0] < len(WANTED):
    worth, _, node = heapq.heappop(frontier)
    for tool, *arguments in PROPOSALS:
        session.restore(node)
        try:
            getattr(repository, tool)(*arguments)
        except isolate.WorkerDied:
            continue  # the next restore takes that back too
        if (score := repository.score()) > -worth:
            heapq.heappush(frontier, (-score, next(order), session.snapshot()))
session.restore(frontier[0][2])
print(repository.run("git log --reverse --format=%s"), f"score: {repository.score()} of {len(WANTED)}", sep="")
