"""What renewal, isolated objects, checkpoints and recorded runs cost. Each function gives named figures."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import isolate
from bench.costs import clock, time_recovery
from bench.work import WORKS, Counter
from isolate._cli.bench import memory_of

COUNTER = "python:bench.work:Counter"
_NEVER_RUN = ("Debate", "ScenarioPlanning", "TwentyQuestions", "GuessWho")  # they call an LLM
_BARE_READ = "import os, sys\nfor entry in os.scandir(sys.argv[1]): open(entry.path, 'rb').read()"


def interleaved(calls: dict[str, Callable[[], Any]], times: int, repeats: int = 15) -> dict[str, float]:
    """Return the median seconds of each call, whose repeats take turns."""
    rows = [
        {name: clock(lambda c=call: [c() for _ in range(times)])[0] for name, call in calls.items()}
        for _ in range(repeats)
    ]
    return {name: statistics.median(row[name] for row in rows) / times for name in calls}


def renewal(scale: float) -> dict[str, float]:
    from textarena.envs.registration import ENV_REGISTRY

    def keeps_its_worker(name: str) -> bool | None:
        with contextlib.suppress(isolate.IsolateError), runtime.open(f"textarena:{name}") as session:
            pids = set()
            for seed in range(3):
                session.reset(seed), session.step(session.get("@suggest"))
                pids.add(session.pid)
            return len(pids) == 1
        return None

    games = [name for name in ENV_REGISTRY if name.endswith("-v0") and not name.startswith(_NEVER_RUN)]
    wordle, tasks = WORKS["wordle"], iter(range(1, 10**9))
    with isolate.Runtime() as runtime:
        rows = interleaved(
            {
                "open and reset, with the same kwargs": lambda: _open(runtime, 0),
                "open and reset, with new kwargs": lambda: _open(runtime, next(tasks)),
            },
            max(1, int(10 * scale)),
        )
        runtime.open(wordle.spec).close()
        before, group = memory_of(runtime.broker_pid), [runtime.open(wordle.spec) for _ in range(8)]
        for episodes in (1000, 3000):
            _play(runtime, group, int((1000 if episodes == 1000 else 2000) * scale))
            rows[f"one more Wordle after {episodes:,} episodes (bytes)"] = (memory_of(runtime.broker_pid) - before) / 8
        with ThreadPoolExecutor(2) as pool:
            kept = [
                each
                for each in pool.map(keeps_its_worker, games[: max(2, int(len(games) * scale))])
                if each is not None
            ]
    return {
        **rows,
        "TextArena games that run (count)": len(kept),
        "TextArena games that keep their worker (count)": sum(kept),
    }


def objects(scale: float) -> dict[str, float]:
    class Manager(BaseManager):
        pass

    Manager.register("Counter", Counter)
    with Manager() as manager, isolate.Runtime() as runtime:
        session, managed = runtime.open(COUNTER), manager.Counter()  # type: ignore[attr-defined]
        session.reset()
        plain, saved = (isolate.isolated(Counter, runtime=runtime, checkpoint=every)() for every in (0, 1))
        calls = {
            "a step": lambda: session.step(1),
            "a method call through isolated": lambda: plain.add(1),
            "a method call through a multiprocessing manager": lambda: managed.add(1),
        }
        rows = interleaved(calls, max(1, int(1000 * scale)))
        calls = {"a method call with checkpoint=1": lambda: saved.add(1), "a bare fork of such a worker": plain.fork}
        rows |= interleaved(calls, max(1, int(30 * scale)))
        for every in (None, 1000):
            session = runtime.open(isolate.Spec(COUNTER, replayable=True, checkpoint=every))
            session.reset()
            for steps in (int(1000 * scale), int(100_000 * scale)):
                while session.last.index < steps:
                    session.step(1)
                rows[f"recovery at step {steps:,}, checkpoint={every}"] = time_recovery(session, "count")
    return rows


def opening_objects(scale: float) -> dict[str, float]:
    def in_a_row() -> float:
        seconds, held = clock(lambda: [(each := cls(), each.reset(seed))[0] for seed in range(count)])
        for each in held:
            isolate.session_of(each).close()
        return seconds / count

    count = max(2, int(500 * scale))
    with isolate.Runtime() as runtime:
        floor = (cls := isolate.isolated(Counter, runtime=runtime))()
        samples = [(in_a_row(), floor.build_in_forks(count)) for _ in range(5 if scale == 1 else 1)]
    names = ("an isolated object opened and reset, 500 in a row", "the same in a bare fork")
    return dict(zip(names, map(statistics.median, zip(*samples, strict=True)), strict=True))


def method_on_ray(scale: float) -> dict[str, float]:
    import ray

    actor = ray.remote(Counter).options(num_cpus=0).remote()
    with isolate.Runtime() as runtime:
        ours = isolate.isolated(Counter, runtime=runtime)()
        calls = {"isolated": lambda: ours.add(1), "a Ray actor": lambda: ray.get(actor.add.remote(1))}
        return interleaved(calls, max(1, int(200 * scale)))


def runs(scale: float) -> dict[str, float]:
    rows: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        with isolate.Runtime(f"{folder}/on", record=True) as on, isolate.Runtime(f"{folder}/off") as off:
            groups = {client: [client.open(WORKS["wordle"].spec) for _ in range(16)] for client in (on, off)}
            calls = {name: lambda c=client: _play(c, groups[c], 1) for name, client in (("with", on), ("without", off))}
            for name, seconds in interleaved(calls, max(1, int(15 * scale)), 21).items():
                rows[f"a Wordle episode {name} recording"] = seconds / 16
        with isolate.Runtime(run := f"{folder}/run", record=True) as runtime:
            _play(runtime, [runtime.open(WORKS["wordle"].spec) for _ in range(10)], int(1000 * scale))
        played, episodes = list(Path(run, "journals").iterdir()), 10 * int(1000 * scale)
        for copies in (0, 9):  # the larger run is ten copies of the smaller
            for copy, path in itertools.product(range(copies), played):
                shutil.copyfile(path, path.with_stem(f"{path.stem}-{copy}"))
            size, out = episodes * (1 + copies), Path(folder, "run.jsonl")
            commands = {
                f"ls of {size:,} episodes": lambda: _run("-m", "isolate", "ls", run),
                f"a bare read of the journals of {size:,} episodes": lambda: _run("-c", _BARE_READ, f"{run}/journals"),
            }
            rows |= interleaved(commands, 1, 3 if scale == 1 else 1)
            rows[f"peak memory to export {size:,} episodes (bytes)"] = _run(
                "-m", "isolate", "export", run, "--out", out
            )
            out.unlink()
            rows[f"view of {size:,} episodes"], _ = clock(_run, "-m", "isolate", "view", run, "--out", out)
            rows[f"the page of {size:,} episodes (bytes)"] = out.stat().st_size
            out.unlink()
    return rows


def _run(*words: Any) -> int:
    """Run Python, and return its peak memory."""
    peak = "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]"
    report = f"import atexit; atexit.register(lambda: print({peak}))"
    start = words[1] if words[0] == "-c" else "from isolate.__main__ import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", f"{report}\n{start}", *map(os.fspath, words[2:])], check=True, stdout=subprocess.PIPE
    )
    return int(done.stdout.rsplit(None, 1)[-1]) << 10


def _open(runtime: isolate.Runtime, task: int) -> None:
    with runtime.open(isolate.Spec("textarena:Bandit-v0", {"num_turns": 20 + task})) as session:
        session.reset(1)


def _play(client: isolate.Client, group: list[isolate.Session], episodes: int) -> None:
    for seed in range(episodes):
        client.reset_many((session, seed) for session in group)
        for action in WORKS["wordle"].actions:
            client.step_many((session, action) for session in group)
