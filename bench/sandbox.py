"""What a sandbox and a `Shell` cost, beside no sandbox, a copy of the repository, bash and bubblewrap."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import isolate
from bench.costs import clock
from bench.features import interleaved
from isolate._cli.bench import memory_of

_KERNELS = ("Slab", "KernelStack", "PageTables", "Percpu", "VmallocUsed")  # in /proc/meminfo
_BUBBLEWRAP = "bwrap --ro-bind / / --dev /dev --tmpfs /tmp --unshare-user --unshare-net --unshare-ipc --die-with-parent"


class Editor:
    def reset(self) -> None:
        self._shell = isolate.Shell()

    def write(self, name: str) -> str:
        """Change a file."""
        Path(tempfile.gettempdir(), name).write_bytes(random.randbytes(4096))
        return "Done."

    def edit(self) -> None:
        """Change three files of the working folder."""
        for number in range(3):
            Path(f"{number}.py").write_bytes(random.randbytes(4096))

    def run(self) -> int:
        return self._shell.run("true").exit_code

    def get_reward(self) -> float:
        return 1.0


def figures(scale: float) -> dict[str, float]:
    repeats = max(2, int(40 * scale))
    with isolate.Runtime() as runtime, tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch, "repository")
        for number in range(max(10, int(5000 * scale))):
            (folder := repository / (str(number // 50) if number >= 50 else "")).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.py").write_bytes(random.randbytes(4096))
        rows = asyncio.run(_rollouts(repository, repeats))
        rows |= _going_back(runtime, repository, repeats)
        shell = isolate.isolated(Editor, runtime=runtime, sandbox=True)()
        shell.reset()
        commands = {
            "Shell.run in a sandbox": shell.run,
            "subprocess.run of bash": lambda: subprocess.run(["bash", "-c", "true"], check=True),
            "bash in bubblewrap": lambda: subprocess.run([*_BUBBLEWRAP.split(), "bash", "-c", "true"], check=True),
        }
        rows |= interleaved(commands, max(1, int(20 * scale)))
    return rows | _memory(max(2, int(200 * scale)))


async def _rollouts(repository: Path, repeats: int) -> dict[str, float]:
    async def play(rollouts: isolate.aio.Rollouts) -> float:
        started = time.perf_counter()
        await rollouts.start(0, seed=1)
        for number in range(5):
            await rollouts.call(0, "write", {"name": str(number)})
        assert await rollouts.finish(0) == 1.0
        return time.perf_counter() - started

    async def start() -> float:
        started = time.perf_counter()
        await coding.start(0, seed=1)
        seconds = time.perf_counter() - started
        await coding.finish(0)
        return seconds

    async def copy() -> float:
        seconds, path = clock(shutil.copytree, repository, repository.with_name("copy"))
        shutil.rmtree(path)
        return seconds

    async with (
        isolate.aio.Runtime() as runtime,
        isolate.aio.Rollouts(Editor, runtime=runtime) as inside,
        isolate.aio.Rollouts(Editor, runtime=runtime, sandbox=False) as outside,
        isolate.aio.Rollouts(Editor, runtime=runtime, private_cwd=repository) as coding,
    ):
        short = {
            "a short rollout in the default sandbox": lambda: play(inside),
            "the same in none": lambda: play(outside),
        }
        starts = {"starting a rollout on 5,000 files": start, "a copytree of them": copy}
        return await _in_turns(short, 5 * repeats) | await _in_turns(starts, max(2, repeats // 3))


async def _in_turns(calls: dict[str, Callable[[], Awaitable[float]]], repeats: int) -> dict[str, float]:
    rows = [{name: await call() for name, call in calls.items()} for _ in range(repeats + 1)][1:]
    return {name: statistics.median(row[name] for row in rows) for name in calls}


def _going_back(runtime: isolate.Runtime, repository: Path, repeats: int) -> dict[str, float]:
    def there_and_back(editor: Editor) -> None:
        editor.edit()
        with (session := isolate.session_of(editor)).snapshot() as point:
            editor.edit()
            session.restore(point)

    large, small = (
        isolate.isolated(Editor, runtime=runtime, sandbox=True, private_cwd=cwd)() for cwd in (repository, True)
    )
    calls = {
        "a snapshot and a restore on 5,000 files": lambda: there_and_back(large),
        "the same with no repository": lambda: there_and_back(small),
    }
    return interleaved(calls, 1, repeats)


def _memory(count: int) -> dict[str, float]:
    """Nothing is ended until all are measured, since the kernel frees a namespace some time later."""
    with isolate.Runtime() as runtime, contextlib.ExitStack() as stack:

        def session(sandbox: bool) -> None:
            (editor := isolate.isolated(Editor, runtime=runtime, sandbox=sandbox)()).write("0")
            stack.enter_context(isolate.session_of(editor))

        def cat(*before: str) -> None:
            process = subprocess.Popen([*before, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            stack.enter_context(process)
            assert process.stdin and process.stdout and process.stdin.write(b".") and process.stdout.read(1)

        def each_of(start: Callable[[], None]) -> float:
            start()
            before = _in_use()
            for _ in range(count):
                start()
            return (_in_use() - before) / count

        return {
            "what a sandbox adds to a session (bytes)": -each_of(lambda: session(False))
            + each_of(lambda: session(True)),
            "what bubblewrap adds to a process (bytes)": -each_of(cat) + each_of(lambda: cat(*_BUBBLEWRAP.split())),
        }


def _in_use() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return memory_of(os.getpid()) + 1024 * sum(int(fields[name].split()[0]) for name in _KERNELS)
