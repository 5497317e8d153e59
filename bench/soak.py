"""A bounded soak of a standalone broker: are its memory, descriptors and processes flat?

python -m bench.soak --clients 8 --sessions 1000 --episodes 50000
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
import time
from typing import Any

import psutil

import isolate
from bench.rig import Rig
from isolate._cli.bench import memory_of

_TARGET = "python:bench.soak:Coin"


class Coin:
    def reset(self, seed: int) -> tuple[int, dict[str, Any]]:
        return seed, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return action, 0.0, False, False, {}


def _client(address: str, count: int, episodes: int) -> int:
    """Keep `count` sessions live, every other one renewed, and play on them in turn. Count the wrong results."""
    with isolate.connect(address, timeout=60) as client:
        specs = [isolate.Spec(_TARGET, renew=bool(number % 2)) for number in range(count)]
        sessions, wrong = list(map(client.open, specs)), 0
        for number in range(episodes):
            if number % 50 == 49:
                sessions[number % count].close()
                sessions[number % count] = client.open(specs[number % count])
            session = sessions[number % count]
            wrong += [session.reset(number).observation, session.step(1).observation, session.step(2).index] != [
                number,
                1,
                2,
            ]
        return wrong


def soak(clients: int, sessions: int, episodes: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig() as rig,
        multiprocessing.get_context("spawn").Pool(clients) as pool,
    ):
        flags = ["--bind", "tcp://127.0.0.1:{port}", "--allow", _TARGET, "--state-dir", folder]
        server = rig.serve("isolate", "serve", *flags)
        broker, started, samples = psutil.Process(server.pid), time.monotonic(), []
        work = pool.starmap_async(
            _client, [(f"tcp://127.0.0.1:{server.port}", sessions // clients, episodes // clients)] * clients
        )
        while not work.ready() and time.monotonic() - started < 3600:
            size = memory_of(server.pid, below=False)
            samples.append(
                {
                    "MiB": round(size / 2**20, 2),
                    "descriptors": broker.num_fds(),
                    "processes": len(broker.children(True)),
                }
            )
            work.wait(1)
        wrong = sum(work.get(timeout=1))
    at = {f"at {percent}%": samples[len(samples) * percent // 100] for percent in range(10, 100, 10)}
    return {
        "episodes": episodes // clients * clients,
        "wrong": wrong,
        "seconds": round(time.monotonic() - started),
        **at,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("clients", 8), ("sessions", 1000), ("episodes", 50_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    print(json.dumps(soak(**vars(parser.parse_args()))))
