"""Everything but throughput: opening, memory, tail latency, journals, forks and replays."""

from __future__ import annotations

import copy
import dataclasses
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import isolate
from bench.rig import Rig, Server
from bench.runners import new_actor, openenv_client
from bench.work import SOKOBAN, WORKS, Game, Locked
from isolate._cli.bench import memory_of

WORDLE, BANDIT = WORKS["wordle"].spec, WORKS["bandit"].spec


def clock(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - started, result


def _one_more(
    open_one: Callable[[], Any], size: Callable[[list[Any]], int], count: int
) -> tuple[dict[str, float], list[Any]]:
    """Open a first session, and then measure `count` more, one straight after another."""
    held = [open_one()]
    before = size(held)
    times = []
    for _ in range(count):
        seconds, session = clock(open_one)
        times.append(seconds), held.append(session)
    return {"seconds": statistics.median(times), "bytes": (size(held) - before) / count}, held


def _opener(client: isolate.Client, spec: Any = WORDLE) -> Callable[[], isolate.Session]:
    def open_one() -> isolate.Session:
        session = client.open(spec)
        session.reset(1)
        return session

    return open_one


def opening(rig: Rig, few: int, many: int) -> dict[str, dict[str, float]]:
    """Open and reset one more Wordle."""

    def locked() -> Locked:
        env = Locked(WORKS["wordle"].plain)
        env.reset(1)
        return env

    async def connect(server: Server) -> Any:
        env = await openenv_client(server).__aenter__()
        await env.reset(seed=1, work="wordle")
        return env

    rows = {}
    with isolate.Runtime() as runtime:
        rows["isolate"], _ = _one_more(_opener(runtime), lambda _: memory_of(runtime.broker_pid), many)
    rows["lock"], _ = _one_more(locked, lambda _: memory_of(os.getpid(), below=False), few)
    ours = rig.serve("isolate", "openenv", str(WORDLE.target), "--port", "{port}")
    for name, server, count in (("OpenEnv", rig.stock, few), ("OpenEnv on isolate", ours, 8 * many)):
        rows[name], held = _one_more(lambda s=server: rig.run(connect(s)), lambda _, s=server: memory_of(s.pid), count)
        rows[name]["sessions"] = sum(rig.run(_finish(env, name)) for env in held)
    return rows


async def _finish(env: Any, name: str) -> bool:
    """Step a session that has been open beside all the others, and close it."""
    result = await env.step({"move" if name == "OpenEnv" else "message": "[crane]"})
    await env.__aexit__(None, None, None)
    return "Feedback" in str(result.observation)


def opening_on_ray(rig: Rig, few: int, many: int) -> dict[str, dict[str, float]]:
    import ray

    def actor() -> Any:
        handle = new_actor(rig, "wordle")
        ray.get(handle.reset.remote(1))
        return handle

    client = rig.cluster
    ours, held = _one_more(_opener(client), lambda _: memory_of(client.broker_pid), many)
    resets = [[clock(held[0].reset, 1, name)[0] for name in (None, "named")] for _ in range(many)]
    ours["reset"], ours["named reset"] = np.median(resets, axis=0)
    view = client._pool._view
    ours["coordinator call"] = statistics.median(clock(view.refresh)[0] for _ in range(many))
    theirs, _ = _one_more(actor, lambda held: memory_of(*ray.get([each.pid.remote() for each in held])), few)
    return {"isolate on Ray": ours, "Ray actors": theirs}


def _p99(step: Callable[[], Any], reset: Callable[[int], Any], seconds: float) -> float:
    """Step every 5 ms, as a trainer might, while another thread resets without a pause."""
    done, samples = threading.Event(), []

    def keep_resetting() -> None:
        seed = 0
        while not done.is_set():
            reset(seed := seed + 1)

    with ThreadPoolExecutor(1) as pool:
        resetting, deadline = pool.submit(keep_resetting), time.monotonic() + seconds
        while not samples or time.monotonic() < deadline:
            time.sleep(0.005)
            samples.append(clock(step)[0])
        done.set()
        resetting.result()
    return float(np.percentile(samples, 99))


def tail(rig: Rig, seconds: float) -> dict[str, float]:
    """The p99 of a Bandit step, beside a session that keeps resetting Sokoban."""
    rows = {}
    pairs = {"isolate": (rig.runtime.open(BANDIT), rig.runtime.open(SOKOBAN.spec))}
    pairs["lock"] = Locked(WORKS["bandit"].plain), Locked(SOKOBAN.plain)
    for name, (bandit, sokoban) in pairs.items():
        bandit.reset(1)
        rows[name] = _p99(lambda bandit=bandit: bandit.step("[red]"), sokoban.reset, seconds)
    for name, server in (("OpenEnv", rig.stock), ("OpenEnv on isolate", rig.backed)):
        with openenv_client(server).sync() as bandit, openenv_client(server).sync() as sokoban:
            bandit.reset(seed=1)
            rows[name] = _p99(
                lambda: bandit.step({"move": "[red]"}), lambda seed: sokoban.reset(seed=seed, work="sokoban"), seconds
            )
    return rows


def lifecycle(scale: float) -> dict[str, float]:
    """Seconds, apart from the ratios and bytes that say so."""
    count, rows = max(3, int(100 * scale)), {}
    with isolate.Runtime() as runtime:
        rows["open the first game (Bandit)"], _ = clock(_opener(runtime, BANDIT))
        rows["open a second game (Nim)"], _ = clock(_opener(runtime, "textarena:Nim-v0"))
        raw = isolate.Spec("textarena:Wordle-v0-raw", renew=False, checkpoint=0)
        session = _opener(runtime, raw)()
        rows["sustained Wordle reset, with a new process"] = (
            clock(lambda: [session.reset(seed) for seed in range(count)])[0] / count
        )
        rows["open and reset a Wordle"] = clock(lambda: [_opener(runtime, raw)() for _ in range(count)])[0] / count
        session.set("state.error_allowance", 10**6)
        for steps in (3, int(1000 * scale)):
            while session.last.index < steps:
                session.step("[crane]")
            rows[f"fork a Wordle at step {steps}"] = clock(lambda: [session.fork() for _ in range(count)])[0] / count
        rows["replay that Wordle"] = time_recovery(session)
        game = Game("Wordle-v0-raw")
        game.reset(1), game.step("[crane]")
        rows["copy.deepcopy of a Wordle"], _ = clock(copy.deepcopy, game)
        session = _opener(runtime, dataclasses.replace(BANDIT, checkpoint=0))()
        for steps in (int(1000 * scale), int(10_000 * scale)):
            while session.last.index < steps:
                session.step("[red]")
            rows[f"replay {steps} Bandit steps"] = statistics.median(time_recovery(session) for _ in range(3))
        session = _opener(runtime, "gym:Pendulum-v1")()
        session.set("_max_episode_steps", 10**9)
        sizes = []
        for steps in (int(2000 * scale), int(20_000 * scale)):
            while session.last.index < steps:
                session.step([0.0])
            sizes.append(memory_of(session.pid))
        rows["worker's growth from step 2,000 to 20,000 (bytes)"] = sizes[1] - sizes[0]
    return rows | _journal_cost(scale)


def time_recovery(session: isolate.Session, path: str = "state.turn") -> float:
    os.kill(session.pid, 9)
    return clock(session.get, path)[0]


def _journal_cost(scale: float) -> dict[str, float]:
    with isolate.Runtime() as on, isolate.Runtime(journal=False) as off:
        groups = {client: [(_opener(client, BANDIT)(), "[red]") for _ in range(16)] for client in (on, off)}
        rounds = range(max(1, int(60 * scale)))
        times = [[clock(lambda c=c: [c.step_many(groups[c]) for _ in rounds])[0] for c in groups] for _ in range(31)]
    return {"Bandit's rate with the journal, over that without (ratio)": statistics.median(b / a for a, b in times)}


def crowd(count: int) -> dict[str, float]:
    """Is opening as quick with many sessions live, and what does each cost the broker?"""
    with isolate.Runtime() as runtime, isolate.Runtime() as empty:
        open_one, open_elsewhere = _opener(runtime, BANDIT), _opener(empty, BANDIT)
        held, before = [open_one(), open_elsewhere()], memory_of(runtime.broker_pid, below=False)
        held += [clock(open_one) for _ in range(count)]
        times, part = [seconds for seconds, _ in held[2:]], max(1, count // 8)
        held += [clock(open_elsewhere) for _ in range(part)]  # the control: the same machine, and no crowd
        return {
            f"open a Bandit, first eighth of {count}": statistics.median(times[:part]),
            f"open a Bandit, last eighth of {count}": statistics.median(times[-part:]),
            "open a Bandit after that, in an empty runtime": statistics.median(seconds for seconds, _ in held[-part:]),
            "broker's memory for each session (bytes)": (memory_of(runtime.broker_pid, below=False) - before) / count,
        }
