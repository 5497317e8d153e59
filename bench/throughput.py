"""Steps a second: every runner on the same script, in interleaved repeats, checked against a reference."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from typing import Any

from bench.rig import Rig
from bench.runners import RUNNERS, solo
from bench.work import WORKS

_SLOW = ("OpenEnv", "OpenEnv on isolate", "Ray actors")  # these play the first quarter of a long script
_SAME_STEP = ("isolate, SB3", "SubprocVecEnv")  # these reset within the step that ends an episode
_CHECKED = 4  # sessions whose trajectories are compared with the reference's


def runners_for(name: str, count: int, *, ray: bool) -> list[str]:
    """A peer is left out where its sessions would take minutes to open, or more memory than there is."""
    if WORKS[name].players > 1:
        return ["isolate", "lean floor", "lock", "AsyncVectorEnv"] if count == 16 and not ray else []
    if ray:
        return ["isolate", "Ray actors", *(["isolate on Ray"] if name == "bandit" else [])] if count == 16 else []
    chosen = ["isolate"]
    if (name == "bandit" and count >= 16) or (name in ("cartpole", "wordle") and count == 16):
        chosen += ["lean floor"]
    if count <= 16 or name != "wordle":
        chosen += ["lock", "AsyncVectorEnv", *(["OpenEnv"] if count <= 16 or name == "bandit" else [])]
    if name == "cartpole":
        chosen += ["SyncVectorEnv", "EnvPool"]
    if count == 16:
        extras = {
            "bandit": ["isolate, asyncio", "isolate, TCP", "OpenEnv on isolate"],
            "cartpole": ["isolate, SB3", "SubprocVecEnv"],
            "5 ms": ["OpenEnv on isolate", "all cores"],
        }
        chosen += extras.get(name, [])
    return chosen


def spread(samples: list[float]) -> dict[str, Any]:
    repeats = [round(sample, 1) for sample in samples]
    return {"median": statistics.median(samples), "low": min(samples), "high": max(samples), "repeats": repeats}


@functools.cache
def _reference(name: str, same_step: bool) -> Any:
    return WORKS[name].plain(right=True, same_step=same_step)


def measure(rig: Rig, name: str, count: int, chosen: list[str], repeats: int, scale: float) -> list[dict[str, Any]]:
    work = WORKS[name]
    rounds = int(work.steps * scale * (4 if count > 16 and work.steps > 1000 else 1) / max(count, 2))
    whole, checked = [("reset", 0), *work.script(rounds)], range(min(count, _CHECKED))
    references = {
        same_step: [solo(_reference(name, same_step), name, number, whole)[1:] for number in checked]
        for same_step in {runner in _SAME_STEP for runner in chosen}
    }
    running = {runner: RUNNERS[runner](rig, name, count) for runner in chosen}
    plays = {runner: next(generator) for runner, generator in running.items()}
    gc.freeze()  # no runner is to pay for collecting the modules that another imported
    rates: dict[str, list[float]] = {runner: [] for runner in chosen}
    right = dict.fromkeys(chosen, True)
    for _ in range(repeats):
        for runner, play in plays.items():
            script = work.script(
                rounds // (16 if name == "nethack" else 4) if runner in _SLOW and work.steps > 1000 else rounds
            )
            # A new process's first steps copy the pages that they touch, so each repeat has a few untimed.
            warm_up = 0 if work.episodic or runner == "all cores" else min(4, len(script) // 2)
            play([("reset", 0), *script[:warm_up]])
            time.sleep(0.2 * scale)  # for the last runner's processes to go quiet
            gc.collect()
            timed = script[warm_up:]
            started = time.perf_counter()
            gists = play(timed)
            seconds = time.perf_counter() - started
            if [len(row) for row in gists] != [len(timed)] * count:
                raise RuntimeError(f"{runner} didn't do the same work as the others")
            rates[runner].append(count * sum(verb == "step" for verb, _ in timed) / seconds)
            right[runner] &= all(
                row == wanted[warm_up : len(script)]
                for row, wanted in zip(gists, references[runner in _SAME_STEP], strict=False)
            )
    for generator in running.values():
        next(generator, None)
    return [
        {"work": name, "sessions": count, "runner": runner, "right": right[runner], **spread(rates[runner])}
        for runner in chosen
    ]
