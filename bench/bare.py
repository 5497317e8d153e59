"""The floor: a process for each session, a journal that is written before each answer, and a digest. Nothing else.

It has no deadlines, no recovery and no renewal, it knows the types that it sends, and it uses one game object for ever.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import struct
import tempfile
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
_DIGEST = struct.Struct("<Q")
_LONGEST = 1 << 16


class Bare:
    def __init__(self, ends: list[int], *, arrays: bool) -> None:
        self._ends, self._arrays = ends, arrays

    def reset(self, seed: int) -> Any:
        for number, end in enumerate(self._ends):
            os.write(end, _encode((True, seed + number)))
        return self._gather()

    def step(self, action: Any) -> Any:
        for end in self._ends:
            os.write(end, _encode((False, action)))
        return self._gather()

    def _gather(self) -> Any:
        answers = [os.read(end, _LONGEST) for end in reversed(self._ends)][::-1]  # so that we are woken once
        if self._arrays:
            return np.frombuffer(b"".join(answers), np.float32).reshape(len(answers), -1)
        return list(map(_decode, answers))


@contextlib.contextmanager
def forks_of(env: Any, count: int, *, arrays: bool) -> Iterator[Bare]:
    pids = []
    gc.freeze()
    with contextlib.ExitStack() as stack:
        ends, folder = [], stack.enter_context(tempfile.TemporaryDirectory())
        try:
            for number in range(count):
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    if not (pid := os.fork()):
                        ours.close()
                        _serve(env, theirs.fileno(), f"{folder}/{number}", np.ndarray.tobytes if arrays else _encode)
                pids.append(pid), ends.append(stack.enter_context(ours).fileno())
            yield Bare(ends, arrays=arrays)
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            for pid in pids:
                os.waitpid(pid, 0)


def _serve(env: Any, end: int, path: str, encode: Any) -> None:
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        journal = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        while call := os.read(end, 256):
            is_reset, value = _decode(call)
            answer = encode(env.reset(value) if is_reset else env.step(value))
            os.write(journal, call + _DIGEST.pack(xxh3_64_intdigest(answer)))
            os.write(end, answer)
    finally:
        os._exit(0)
