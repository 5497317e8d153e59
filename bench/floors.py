"""What the machine allows, with no runtime at all. Each figure is in seconds: `python -m bench.floors SCALE`."""

from __future__ import annotations

import gc
import json
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import zmq

from bench.work import WORKS, fork_and_wait
from isolate._system import system


def timed(call: Callable[[], Any], times: int, repeats: int = 5) -> float:
    samples = []
    for _ in range(repeats):
        started = time.perf_counter()
        for _ in range(max(1, times)):
            call()
        samples.append((time.perf_counter() - started) / max(1, times))
    return statistics.median(samples)


def _echoes(count: int, serve: Callable[[int], Any], connect: Callable[[int], Any], rounds: int) -> float:
    """Return the time of one round trip, with `count` echoing processes all sent to and then all read."""
    pids = []
    for number in range(count):
        if not (pid := os.fork()):
            end = serve(number)
            while (message := end.recv(*_recv_arguments(end))) != b"stop":
                end.send(message)
            os._exit(0)
        pids.append(pid)
    ends = [connect(number) for number in range(count)]
    size = _recv_arguments(ends[0])
    seconds = timed(
        lambda: ([end.send(bytes(100)) for end in ends], [end.recv(*size) for end in ends]), rounds // count
    )
    for end, pid in zip(ends, pids, strict=True):
        end.send(b"stop")
        os.waitpid(pid, 0)
        end.close()
    return seconds / count


def _recv_arguments(end: Any) -> tuple[int, ...]:
    return (4096,) if isinstance(end, socket.socket) else ()


def _over_socketpairs(count: int, rounds: int) -> float:
    pairs = [socket.socketpair() for _ in range(count)]
    return _echoes(count, lambda number: pairs[number][1], lambda number: pairs[number][0], rounds)


def _over_zeromq(count: int, rounds: int) -> float:
    def end(verb: str, number: int) -> Any:
        dealer = zmq.Context.instance().socket(zmq.DEALER)
        getattr(dealer, verb)(f"ipc://{folder}/{number}")
        return dealer

    with tempfile.TemporaryDirectory() as folder:
        seconds = _echoes(count, lambda number: end("bind", number), lambda number: end("connect", number), rounds)
    zmq.Context.instance().term()
    return seconds


def main(scale: float) -> dict[str, float]:
    rounds, floors = int(3000 * scale), {}
    for count in (1, 16):
        floors[f"socketpair round trip, {count} at once"] = _over_socketpairs(count, rounds)
        floors[f"ZeroMQ round trip, {count} at once"] = _over_zeromq(count, rounds)
    wordle = WORKS["wordle"].plain()
    gc.freeze()
    system.use_huge_pages()  # both as a template does
    floors["fork, exit and wait of a process that holds Wordle"] = timed(fork_and_wait, int(30 * scale))
    floors["wordle: its own step"] = (
        timed(lambda: [wordle.reset(0), *map(wordle.step, WORKS["wordle"].actions)], 20) / 6
    )
    for name in ("bandit", "cartpole", "nethack"):
        env, actions = WORKS[name].plain(), WORKS[name].actions
        env.reset(0)
        floors[f"{name}: its own step"] = timed(
            lambda env=env, actions=actions: list(map(env.step, actions)), 50
        ) / len(actions)
    return floors


if __name__ == "__main__":
    print(json.dumps(main(float(sys.argv[1]))))
