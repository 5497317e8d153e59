"""What snapshots and restores cost, beside a copy of the workspace and beside a bare fork."""

from __future__ import annotations

import os
import random
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import isolate
from bench.costs import clock
from bench.work import Counter


class Workspace:
    """Files of 4 KiB, fifty to a folder, and an open database. A call changes three files and adds a row."""

    def __init__(self, files: int) -> None:
        root = Path(tempfile.gettempdir())
        self._paths = [root / str(number // 50) / f"{number}.py" for number in range(files)]
        for path in self._paths:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(random.randbytes(4096))
        self._db = sqlite3.connect(root / "db", isolation_level=None)
        self._db.executescript("pragma synchronous=off; create table changes(x)")

    def change(self) -> None:
        for path in random.sample(self._paths, 3):
            path.write_bytes(random.randbytes(4096))
        self._db.execute("insert into changes values (1)")


def figures(scale: float) -> dict[str, float]:
    rows, repeats = {}, max(2, int(25 * scale))
    with isolate.Runtime() as runtime, tempfile.TemporaryDirectory() as scratch:
        for files in (500, 5000):
            workspace = isolate.isolated(Workspace, runtime=runtime)(max(10, int(files * scale)))
            session = isolate.session_of(workspace)

            def copy(folder: Any = session.folder) -> float:
                seconds, _ = clock(shutil.copytree, folder, f"{scratch}/copy")
                shutil.rmtree(f"{scratch}/copy")
                return seconds

            rows[f"the first snapshot of {files:,} files"], point = clock(session.snapshot)
            times = _in_turns(session, workspace.change, copy, repeats)
            rows |= {f"{name} of {files:,} files": each for name, each in zip(_TURNS, times, strict=True)}
            point.close(), session.close()
        rows |= _disk(runtime, max(2, int(100 * scale)))
        counter = isolate.isolated(Counter, runtime=runtime, checkpoint=0, replayable=True)()
        session, points = isolate.session_of(counter), {}
        times = _in_turns(session, lambda: counter.add(1), lambda: clock(counter.fork)[0], 4 * repeats)
        rows |= dict(zip(("a snapshot with no files", "a restore with no files", "a bare fork"), times, strict=True))
        for calls in (10, 1000):
            session.reset(1)
            for _ in range(calls):
                counter.add(1)
            points[f"a restore after {calls:,} calls"] = session.snapshot()
        samples = [{name: _settled(session.restore, at)[0] for name, at in points.items()} for _ in range(4 * repeats)]
    return rows | {name: statistics.median(sample[name] for sample in samples) for name in points}


_TURNS = ("a snapshot", "a restore", "a copytree")


def _in_turns(session: isolate.Session, change: Callable[[], Any], peer: Callable[[], float], repeats: int) -> Any:
    samples = []
    for _ in range(repeats):
        change()
        taking, point = _settled(session.snapshot)
        change()
        restoring, _ = _settled(session.restore, point)
        point.close()
        samples.append((taking, restoring, _settled(peer)[1]))
    return list(map(statistics.median, zip(*samples, strict=True)))


def _settled(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    time.sleep(0.01)  # for the process that the last turn ended to be gone
    return clock(call, *args)


def _disk(runtime: isolate.Runtime, count: int) -> dict[str, float]:
    def used(root: Path) -> int:
        found = (
            os.lstat(os.path.join(folder, name)) for folder, names, files in os.walk(root) for name in names + files
        )
        return 512 * sum({each.st_ino: each.st_blocks for each in found}.values())

    workspace = isolate.isolated(Workspace, runtime=runtime)(500)
    with isolate.session_of(workspace) as session:
        time.sleep(count / 100)  # for the earlier folders to be removed
        run_folder, points = session.folder.parents[2], []
        before, size = used(run_folder), used(session.folder)
        for _ in range(count):
            workspace.change(), points.append(session.snapshot())
        return {
            "a workspace of 500 files (bytes)": size,
            "what 100 calls change in it (bytes)": count * (3 * 4096 + (session.folder / "db").stat().st_size),
            "disk for a snapshot after each (bytes)": used(run_folder) - before,
        }
