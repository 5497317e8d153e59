"""`isolate bench`."""

from __future__ import annotations

import sys
import time
from typing import Any

import click
import numpy as np
import psutil

from isolate._cli import terminal
from isolate._client.lowlevel import Driver, Runtime, Session, open_baseline, open_many, succeeded, wait
from isolate._protocol.failures import printable
from isolate._spec import Spec
from isolate._system import system
from isolate.errors import ConfigError, EnvError

_LONGEST = 200


@click.command()
@click.argument("target")
@click.option("--sessions", type=click.IntRange(1, 4096), default=16)
@click.option("--seconds", type=click.FloatRange(0, 3600, min_open=True), default=2.0, help="For each of three phases.")
@click.option("--seed", type=terminal.SEED, default=0)
@terminal.actions_option
@terminal.kwarg_option
@click.option("--prebuild", is_flag=True, default=None, help="Construct once, and fork from that.")
@click.option("--reuse-worker", is_flag=True, help="Keep each worker across resets.")
@terminal.json_option
@click.option("--renew", is_flag=True, default=None, help="Keep each worker, and give each episode a new environment.")
def bench(
    target: str, sessions: int, seconds: float, seed: int, actions: str | None, as_data: bool, **options: Any
) -> None:
    """Measure TARGET under isolate, and against the same episode in an ordinary process."""
    spec, given = Spec(target, **options), terminal.read_actions(actions, target)
    with terminal.progress(f"Starting {target}") as show, Runtime() as runtime:
        with runtime.open(spec) as session:
            script = _script(session, seed, given)
        before = memory_of(runtime.broker_pid)
        group = open_many(runtime, [spec] * sessions)
        show(f"Stepping {sessions} sessions")
        step_rate, reset_rate = _throughput(runtime, group, seed, script, seconds)
        memory = (memory_of(runtime.broker_pid) - before) / sessions
        show("Timing one session")
        steps, resets = _latencies(group[0], seed, script, seconds)
        show("Timing the environment by itself")
        plain_step, plain_reset = _in_process(runtime, spec, seed, script, seconds)
    step_ms = {name: float(np.percentile(steps, int(name[1:]))) * 1e3 for name in ("p50", "p90", "p99")}
    result = {
        "target": target,
        "sessions": sessions,
        "episode_steps": len(script),
        "steps_per_second": step_rate,
        "resets_per_second": reset_rate,
        "step_ms": step_ms,
        "reset_ms": float(np.median(resets)) * 1e3,
        "memory_per_session": max(0, int(memory)),
        "in_process": {"step_ms": plain_step * 1e3, "reset_ms": plain_reset * 1e3},
        "overhead_ms": (float(np.mean(steps)) - plain_step) * 1e3,
    }
    if as_data:
        terminal.print_json(result)
        return
    rows = [
        (f"steps a second, {sessions} sessions", f"{step_rate:,.0f}", f"{1 / plain_step:,.0f}"),
        (f"resets a second, {sessions} sessions", f"{reset_rate:,.0f}", f"{1 / plain_reset:,.0f}"),
        *((f"step latency, {name}", f"{value:.3f} ms", None) for name, value in step_ms.items()),
        ("step latency, mean", f"{np.mean(steps) * 1e3:.3f} ms", f"{plain_step * 1e3:.3f} ms"),
        ("overhead of a step", f"{result['overhead_ms']:.3f} ms", None),
        ("reset latency, p50", f"{result['reset_ms']:.3f} ms", f"{plain_reset * 1e3:.3f} ms"),
        ("memory of a session (PSS)", terminal.mebibytes(max(0, memory)), None),
    ]
    terminal.print_table([f"episodes of {len(script)} steps", "isolate", "in-process, one core"], rows)


def _script(session: Session, seed: int, given: list[Any] | None) -> list[Any]:
    """Play one episode, and return its actions, which every measurement then repeats."""
    script: list[Any] = []
    step = session.reset(seed)
    while not step.done and len(script) < (_LONGEST if given is None else len(given)):
        action = session.get("@suggest") if given is None else given[len(script)]
        try:
            step = session.step(action)
        except EnvError as error:
            if not script:
                raise
            print(printable(f"Step {len(script) + 1} failed, so episodes stop before it. {error}"), file=sys.stderr)
            break
        script.append(action)
    if not script:
        raise ConfigError("The episode is over before its first step, so there is nothing to measure.")
    return script


def _throughput(
    runtime: Runtime, group: list[Session], seed: int, script: list[Any], seconds: float
) -> tuple[float, float]:
    stepping = resetting = 0.0
    steps = resets = 0
    while not resets or stepping + resetting < seconds:
        started = time.perf_counter()
        resets += len(succeeded(runtime.reset_many((session, seed) for session in group)))
        middle = time.perf_counter()
        for action in script:
            steps += len(succeeded(runtime.step_many((s, action) for s in group if s.last and not s.last.done)))
        resetting, stepping = resetting + middle - started, stepping + time.perf_counter() - middle
    return steps / stepping, resets / resetting


def _latencies(session: Session, seed: int, script: list[Any], seconds: float) -> tuple[list[float], list[float]]:
    steps: list[float] = []
    resets: list[float] = []
    deadline = time.perf_counter() + seconds
    while not resets or time.perf_counter() < deadline:
        started = time.perf_counter()
        step = session.reset(seed)
        resets.append(time.perf_counter() - started)
        for action in script:
            if not step.done:
                started = time.perf_counter()
                step = session.step(action)
                steps.append(time.perf_counter() - started)
    return steps, resets


def _in_process(runtime: Runtime, spec: Spec, seed: int, script: list[Any], seconds: float) -> tuple[float, float]:
    timings: list[tuple[float, float]] = []
    with open_baseline(runtime, spec) as baseline:
        deadline = time.perf_counter() + seconds
        while len(timings) < 2 or time.perf_counter() < deadline:
            timings.append(wait(baseline, Driver.invoke, "time_episode", (seed, script), None, 3600.0))
    reset, steps = np.median(timings, axis=0)
    return float(steps) / len(script), float(reset)


def memory_of(*pids: int, below: bool = True) -> int:
    """Return the PSS of these processes, and of all below them."""
    roots = [psutil.Process(pid) for pid in pids]
    processes = {*roots, *(child for root in roots if below for child in root.children(recursive=True))}
    return sum(system.memory_of(process.pid) or 0 for process in processes)
