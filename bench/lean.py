"""The lean floor: the least that keeps the promise, with none of isolate in it.

Each session has a process, a deadline in shared memory, and a mapped journal that gets the call and a digest before the
answer leaves. Each episode has a new copy of its game, under seeded generators. There is no recovery, nothing is
checked, and both sides know the types that they send. Its workers are forks of a small process: this module, run as a
program.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import mmap
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

_encode = msgspec.msgpack.Encoder(enc_hook=lambda value: value.tolist()).encode
_decode = msgspec.msgpack.Decoder().decode
_HEAD = struct.Struct("<IQ")
_JOURNAL = 1 << 20  # bytes, after which it is used again
_LONGEST = 1 << 16
_TIMEOUT = 60.0


class Result(msgspec.Struct, array_like=True):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any


_decode_result = msgspec.msgpack.Decoder(Result).decode


class Session:
    """The client's end of one worker."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self._waiter: asyncio.Future[Result]

    def send(self, action: Any, seed: int | None = None) -> None:
        self.end.send(_encode((action, seed)))

    def receive(self) -> Result:
        return _decode_result(self.end.recv(_LONGEST))

    def listen_on(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.add_reader(self.end, lambda: self._waiter.set_result(self.receive()))

    def ask(self, action: Any, seed: int | None = None) -> asyncio.Future[Result]:
        self.send(action, seed)
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter


class Games:
    """Sessions of a TextArena game. Session `n` is seeded with `n` plus the seed of the reset."""

    def __init__(self, ends: list[socket.socket]) -> None:
        self.sessions = [Session(end) for end in ends]

    def reset(self, seed: int) -> list[Any]:
        for number, session in enumerate(self.sessions):
            session.send(None, seed + number)
        return self._observations()

    def step(self, action: Any) -> list[Any]:
        for session in self.sessions:
            session.send(action)
        return self._observations()

    def _observations(self) -> list[Any]:
        backwards = [session.receive().observation for session in reversed(self.sessions)]  # so that we are woken once
        return backwards[::-1]


class Vector:
    """Gymnasium environments, whose actions and results lie in one shared table."""

    def __init__(self, ends: list[socket.socket], table: np.ndarray[Any, Any]) -> None:
        self._ends, self._table = ends, table

    def reset(self, seed: int) -> tuple[Any, ...]:
        for number, end in enumerate(self._ends):
            end.send(b"%d" % (seed + number))
        return self._results()

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._table["action"] = actions
        for end in self._ends:
            end.send(b"-")
        return self._results()

    def _results(self) -> tuple[Any, ...]:
        infos = [_decode(end.recv(_LONGEST)) for end in reversed(self._ends)][::-1]
        columns = [self._table[name].copy() for name in ("observation", "reward", "terminated", "truncated")]
        return *columns, {key: np.array([info.get(key, 0) for info in infos]) for key in infos[0]}


@contextlib.contextmanager
def games(env_id: str, count: int, players: int = 1, **kwargs: Any) -> Iterator[Games]:
    with _workers(count, "textarena", env_id, {"players": players, **kwargs}) as (ends, _):
        yield Games(ends)


@contextlib.contextmanager
def vector(env_id: str, count: int, **kwargs: Any) -> Iterator[Vector]:
    import gymnasium

    with _workers(count, "gym", env_id, kwargs) as (ends, shared):
        yield Vector(ends, _table_for(gymnasium.make(env_id, **kwargs), count, shared))


@contextlib.contextmanager
def _workers(count: int, family: str, env_id: str, kwargs: Any) -> Iterator[tuple[list[socket.socket], int]]:
    with contextlib.ExitStack() as stack, tempfile.TemporaryFile() as shared:
        ours, theirs = zip(*(socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(count)), strict=True)
        fds = [shared.fileno(), *(end.fileno() for end in theirs)]
        words = [sys.executable, "-m", "bench.lean", family, env_id, msgspec.json.encode(kwargs), *map(str, fds)]
        stack.enter_context(subprocess.Popen(words, pass_fds=fds))  # it ends when its workers have
        for end in ours:
            stack.enter_context(end)
            stack.callback(end.shutdown, socket.SHUT_RDWR)  # another runner's forks may hold a copy of it
        for end in theirs:
            end.close()
        for end in ours:
            if not end.recv(1):
                raise RuntimeError("the lean floor didn't start")
        yield list(ours), shared.fileno()


def _table_for(env: Any, count: int, fd: int) -> np.ndarray[Any, Any]:
    seen, acted = env.observation_space, env.action_space
    results = [("reward", "f8"), ("terminated", "?"), ("truncated", "?")]
    row = np.dtype([("action", acted.dtype, acted.shape), ("observation", seen.dtype, seen.shape), *results])
    os.ftruncate(fd, count * row.itemsize)
    return np.frombuffer(mmap.mmap(fd, 0), row)


def _copy_of(game: Any) -> Any:
    """This is enough for the games that are measured: every layer is new, and so are its own dicts."""
    twin = object.__new__(type(game))
    attributes = vars(twin)
    for name, value in vars(game).items():
        if name == "env":
            value = _copy_of(value)
        elif type(value) is dict:
            value = value.copy()
        attributes[name] = value
    return twin


def _game_calls(first: Any, players: int) -> Callable[[bytes], bytes]:
    game, seed_c = first, ctypes.CDLL(None).srandom

    def execute(call: bytes) -> bytes:
        nonlocal game
        action, seed = _decode(call)
        done, info, reward = False, {}, 0.0
        if seed is None:
            done, info = game.step(action)
        else:
            game = _copy_of(first)
            random.seed(seed), np.random.seed(seed), seed_c(seed)
            game.reset(num_players=players, seed=seed)
        player, observation = game.get_observation()
        info = {**info, "player_id": player}
        if done:
            info["rewards"], info["game_info"] = game.close()
            reward = info["rewards"][player]
        return _encode((observation, reward, done, False, info))

    return execute


def _vector_calls(env: Any, row: np.ndarray[Any, Any]) -> Callable[[bytes], bytes]:
    actions, is_over = row["action"], False

    def execute(call: bytes) -> bytes:
        nonlocal is_over
        reward, terminated, truncated = 0.0, False, False
        if call != b"-" or is_over:
            observation, info = env.reset(seed=None if call == b"-" else int(call))
        else:
            observation, reward, terminated, truncated, info = env.step(actions[0].copy())
        is_over = terminated or truncated
        row[0] = actions[0], observation, reward, terminated, truncated
        return _encode(info)

    return execute


def _serve(end: socket.socket, execute: Callable[[bytes], bytes], deadline: memoryview[float], row: Any) -> None:
    """`row` has what else the journal's digest is to cover."""
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, _JOURNAL)
        journal = mmap.mmap(file.fileno(), 0)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    end.send(b".")
    while True:
        if not (call := end.recv(4096)):
            return
        deadline[0] = time.monotonic() + _TIMEOUT
        answer = execute(call)
        if journal.tell() > _JOURNAL - 8192:
            journal.seek(0)
        journal.write(_HEAD.pack(len(call), xxh3_64_intdigest(answer, xxh3_64_intdigest(row))) + call)
        deadline[0] = 0.0
        end.send(answer)


def main(family: str, env_id: str, arguments: str, shared: str, *ends: str) -> None:
    kwargs, table = msgspec.json.decode(arguments), None
    if family == "gym":
        import gymnasium

        table = _table_for(env := gymnasium.make(env_id, **kwargs), len(ends), int(shared))
    else:
        import nltk
        import textarena

        nltk.download = lambda *args, **kwargs: True
        players = kwargs.pop("players")
        env = textarena.make(env_id, **kwargs)
    deadlines = memoryview(mmap.mmap(-1, 64 * len(ends))).cast("d")
    gc.freeze()
    for number, fd in enumerate(map(int, ends)):
        if not os.fork():
            try:
                row = None if table is None else table[number : number + 1]
                execute = _game_calls(env, players) if row is None else _vector_calls(env, row)
                _serve(
                    socket.socket(fileno=fd), execute, deadlines[8 * number :], b"" if row is None else row.view("u1")
                )
            finally:
                os._exit(0)
        os.close(fd)
    for _ in ends:
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
