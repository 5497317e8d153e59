"""The blocking engine: it takes a batch of operations, of which a single call is the smallest.

Nearly every batch is one call for each worker, on its own socket, and is simply answered. That round is made for all
at once, by loops that run in C. From wherever it goes otherwise, each session's driver takes over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from itertools import repeat, zip_longest
from operator import add, attrgetter, is_, itemgetter
from socket import MSG_PEEK, socket
from typing import Any, get_args

import msgspec

from isolate._client import notices
from isolate._client.channel import decode_answer
from isolate._client.driver import Driver
from isolate._client.machine import Machine, Operation
from isolate._client.waiting import drive, drive_all
from isolate._client.worker_sockets import QUIETLY
from isolate._protocol import messages as p
from isolate._protocol.framing import LENGTH
from isolate.errors import IsolateError

_CALLS = frozenset(get_args(p.AnyCall))
_RESULTS = frozenset({p.Stepped, p.Returned})
_IDLE = frozenset({"idle"})

_encode = msgspec.msgpack.Encoder().encode
_machine, _state, _notices = attrgetter("machine"), attrgetter("state"), attrgetter("notices")
_socket, _levels, _want = attrgetter("channel.direct"), attrgetter("channel.levels"), attrgetter("channel.frames.want")
_view: Callable[[bytes], memoryview] = memoryview
_body = itemgetter(slice(LENGTH.size, None))


def run_one(driver: Driver, operation: Operation) -> Any:
    """As `run_all` for a batch of one, whose lists would cost as much as all the rest. An error is raised."""
    channel, machine = driver.channel, driver.machine
    if (worker := channel.direct) is None or machine.state != "idle" or channel.levels is not notices.levels():
        return drive(driver.run(operation))
    if type(action := machine.start(operation)) not in _CALLS:
        return drive(driver.carry_out(action))
    frame, sent, received = LENGTH.pack(len(payload := _encode(action))) + payload, 0, b""
    try:
        if (sent := worker.send(frame, QUIETLY)) != len(frame):
            raise BlockingIOError
        answer = decode_answer(_view(received := worker.recv(channel.frames.want))[4:])
    except (OSError, msgspec.DecodeError):
        pass  # outside this block, or every error from here on would show that one too
    else:
        if type(result := machine.handle(answer)) in _RESULTS and answer.notices is None:
            return result
        return drive(driver.carry_out(result, None, [answer.notices]))
    return drive(_resume(driver, action, frame, sent, received))


def run_all(drivers: Sequence[Driver], operations: Sequence[Operation | IsolateError]) -> list[Any]:
    """Run them side by side, and return each one's result or error. An error among the operations stays there."""
    machines, sockets = list(map(_machine, drivers)), list(map(_socket, drivers))
    if not (
        all(sockets)
        and _IDLE.issuperset(map(_state, machines))
        and all(map(is_, map(_levels, drivers), repeat(notices.levels())))
        and not any(map(isinstance, operations, repeat(IsolateError)))
    ):
        return drive_all(list(map(_run, drivers, operations)))
    actions: list[Any] = list(map(Machine.start, machines, operations))  # type: ignore[arg-type]
    if not _CALLS.issuperset(map(type, actions)):
        return drive_all(list(map(Driver.carry_out, drivers, actions)))

    payloads = list(map(_encode, actions))
    frames = list(map(add, map(LENGTH.pack, map(len, payloads)), payloads))
    sent: list[int] = []
    received: list[bytes] = []
    try:
        sent += map(socket.send, sockets, frames, repeat(QUIETLY))
        if sent != list(map(len, frames)):
            raise BlockingIOError
        if len(sockets) > 2:  # most answers are in by the time that this one is, so we are woken once
            with contextlib.suppress(BlockingIOError):
                sockets[3 * len(sockets) // 4].recv(1, MSG_PEEK)
        received += map(socket.recv, sockets, map(_want, drivers))
        answers = list(map(decode_answer, map(_body, map(_view, received))))
    except (OSError, msgspec.DecodeError):  # a worker has gone or is slow, or an answer has come in parts
        return drive_all([_resume(*each) for each in zip_longest(drivers, actions, frames, sent, received)])

    results = list(map(Machine.handle, machines, answers))
    if _RESULTS.issuperset(map(type, results)) and not any(map(_notices, answers)):
        return results
    return drive_all(list(map(Driver.carry_out, drivers, results, repeat(None), zip(map(_notices, answers)))))


async def _run(driver: Driver, operation: Operation | IsolateError) -> Any:
    return operation if isinstance(operation, IsolateError) else await driver.run(operation)


async def _resume(driver: Any, call: Any, frame: Any, sent: int | None, received: bytes | None) -> Any:
    return await driver.carry_out(call, driver.channel.exchange(call, frame[sent or 0 :], received or b""))
