"""Kills workers, templates and the broker at random, applies a container's limits, and checks each episode.

python -m bench.chaos --kills 1000
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import logging
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import isolate
from bench.pressures import PRESSURES

SESSIONS = 32
SCARCE = "python:bench.pressures:Scarce"
GAMES = {
    "textarena:Bandit-v0": ["[red]", "[blue]"] * 10,
    "textarena:2048-v0": ["[up]", "[left]", "[down]", "[right]"] * 8,
    "textarena:PigDice-v0": ["[roll]", "[roll]", "[hold]"] * 10,
    "textarena:Blackjack-v0": ["[hit]", "[stand]"] * 10,
    SCARCE: ["go"] * 10,
}


def insist(call: Any, argument: Any, deaths: collections.Counter[str]) -> Any:
    for _ in range(100):
        try:
            return call(argument)
        except isolate.WorkerDied:
            deaths["reported"] += 1
        except isolate.AtCapacity:
            deaths["refused"] += 1
            time.sleep(0.05)
    raise RuntimeError("a call never got through")


def episode(session: isolate.Session, target: str, seed: int, deaths: collections.Counter[str]) -> list[Any]:
    steps = [insist(session.reset, seed, deaths)]
    for action in GAMES[target]:
        if not steps[-1].done:
            steps.append(insist(session.step, action, deaths))
    return [(step.index, step.observation, step.reward, step.done, step.info) for step in steps]


def chaos(kills: int, seed: int) -> dict[str, Any]:
    rng, finished = random.Random(seed), threading.Event()
    killed: collections.Counter[str] = collections.Counter()
    deaths: collections.Counter[str] = collections.Counter()
    work = [(list(GAMES)[number % len(GAMES)], number) for number in range(SESSIONS)]
    pressed: collections.Counter[str] = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as state,
        isolate.Runtime(state, keep_bytes=1 << 20) as runtime,
        ThreadPoolExecutor(SESSIONS) as pool,
    ):
        # The games are renewed. A third of the sessions have checkpoints, and half are opened for each episode.
        specs = [isolate.Spec(target, replayable=True, checkpoint=None if number % 3 else 7) for target, number in work]
        sessions = list(map(runtime.open, specs))
        undisturbed = [episode(session, *job, deaths) for session, job in zip(sessions, work, strict=True)]

        def keep_playing(number: int) -> list[bool]:
            verdicts: list[bool] = []
            while not (verdicts and finished.is_set()):
                if number % 2:
                    insist(isolate.Session.close, sessions[number], deaths)  # a kill that cuts it short is raised
                    sessions[number] = insist(runtime.open, specs[number], deaths)
                verdicts.append(episode(sessions[number], *work[number], deaths) == undisturbed[number])
            return verdicts

        players = [pool.submit(keep_playing, number) for number in range(SESSIONS)]
        try:
            while killed.total() < kills and not any(player.done() for player in players):
                time.sleep(rng.random() * 0.05)
                kind = {19: "broker", 9: "template", 14: "template"}.get(killed.total() % 40, "worker")
                pids = [row.pid for row in runtime.episodes() if row.pid is not None and row.state != "starting"]
                with contextlib.suppress(psutil.NoSuchProcess, IndexError, ValueError):
                    victim = psutil.Process(rng.choice(pids))  # so there is always work under way
                    ancestors = victim.parents()
                    broker = [process.pid for process in ancestors].index(runtime.broker_pid)  # or it isn't ours
                    if kind != "worker":
                        victim = ancestors[broker] if kind == "broker" else rng.choice(ancestors[:broker])
                    victim.kill()
                    killed[kind] += 1
                    if killed.total() % 8 == 0:
                        name = list(PRESSURES)[pressed.total() % len(PRESSURES)]
                        pressed[name] += 1
                        with PRESSURES[name](runtime):
                            time.sleep(0.1)
        finally:
            finished.set()
        verdicts = [verdict for player in players for verdict in player.result()]
    return {
        "kills": dict(killed),
        "pressures": dict(pressed),
        "refusals": deaths["refused"],
        "episodes": len(verdicts),
        "wrong": verdicts.count(False),
        "deaths_in_a_call": deaths["reported"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    logging.getLogger("isolate").setLevel(logging.ERROR)
    print(json.dumps(chaos(**vars(parser.parse_args()))))
