"""Takes a call through a worker: its number, its deadline, its execution, the journal, and only then the answer."""

from __future__ import annotations

import bisect
import os
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from isolate._journal import Executed, Outcome
from isolate._protocol import messages as p
from isolate._protocol.failures import failure_of
from isolate._protocol.framing import LENGTH, frame
from isolate._protocol.messages import decode_call
from isolate._protocol.status_table import (
    BEGAN,
    BUCKETS,
    CALLS,
    DEADLINE,
    EPISODES,
    IN_CALL,
    JOURNAL_SIZE,
    KILL_PENDING,
    LIMIT,
    OVER,
    RESET_TIMES,
    STEP_TIMES,
    STEPS,
    write_name,
)
from isolate.errors import EpisodeTaken, IsolateError, ProtocolError

from ..forking.process import Process
from ..running.executor import Executor, Result
from ..running.renewal import give_up
from . import notices
from .checkpoints import Checkpoints
from .journaling import Journal

Bytes = bytes | memoryview
#: What waits for any socket, what that returns when only the peer's is readable, and how much to read then.
More = tuple[Callable[[], Any], Any, int]
#: Gets each call that has been executed: its bytes, its answer and its outcome.
After = Callable[[Bytes, Any, Outcome], None]

_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)
_encode, _length = msgspec.msgpack.Encoder().encode, LENGTH.pack
_MOVED = "It has moved to another node. attach() takes it back."


class Calls:
    def __init__(
        self,
        process: Process,
        executor: Executor,
        journal: Journal,
        checkpoints: Checkpoints,
        renew: Callable[[p.Renew], p.Declined | None],
    ) -> None:
        self.executor = executor
        self._process = process
        self._status = process.status
        self._journal = journal
        self._checkpoints = checkpoints
        self._renew = renew
        self._latest_call: Bytes | None = None  # in the journal
        self._latest_answer: Any = None
        self._started = 0.0
        config = journal.config
        wanted: list[tuple[object, After]] = [
            (config.journals and config.record, self._record),
            (config.shared, self._check_still_ours),
            (config.metered, self._meter),
        ]
        self._after = [after for used, after in wanted if used]
        self._appends = bool(config.journals) and not config.record
        self._usual: dict[type, Callable[[Any], Result]] = {p.StepCall: executor.step, p.Invoke: executor.invoke}

    def take(self, peer: socket.socket, call: Any, raw: Bytes, more: More | None = None) -> bytes | None:
        """Answer this call, and those that follow it for as long as there is nothing else to see to.

        Every step starts on cold caches, where each function call costs microseconds. So the whole way is in this one
        loop. Return what it has received and not understood: a part of a call, or several, or the end of the stream.
        """
        executor, status, checkpoints, usual = self.executor, self._status, self._checkpoints, self._usual
        inbox, file, after_each, appends = self._process.inbox, self._journal.file, self._after, self._appends
        wait, only_the_peer, want = more or (tuple, None, 0)
        receive, send = peer.recv, peer.sendall
        while True:
            execute = usual.get(type(call)) if call.seq - 1 == executor.seq and len(raw) < file.room else None
            if execute is None and self._answered_at_once(peer, call, raw):
                return None
            status[IN_CALL] = 1.0
            status[LIMIT] = timeout = call.timeout or 0.0
            self._started = started = monotonic()
            status[DEADLINE] = deadline = timeout and started + timeout
            try:
                answer, outcome = execute(call) if execute else self._execute(call, len(raw))
            except IsolateError as error:
                answer, outcome = p.Failed(executor.seq, failure_of(error)), None
            if execute is None:
                file = self._journal.file
            if outcome is not None:
                status[CALLS], status[STEPS], status[OVER] = executor.seq, executor.index, executor.over
                self._latest_call, self._latest_answer = raw, answer
                try:
                    if appends:
                        began = None if execute else self._journal.take_time()
                        file.append(Executed(Raw(raw), outcome, began))  # type: ignore[arg-type]
                    for after in after_each:
                        after(raw, answer, outcome)
                except (OSError, EpisodeTaken) as error:
                    self._give_up(peer, error)
                checkpoints.due_in = left = checkpoints.due_in - (checkpoints.per_call or monotonic() - started)
                if left <= 0:
                    checkpoints.make()
            status[DEADLINE] = 0.0
            if status[KILL_PENDING] == deadline != 0.0:
                self._process.await_death(deadline)
            status[JOURNAL_SIZE] = file.size
            status[IN_CALL] = 0.0
            if notices.waiting is not None:
                self._send_with_notices(peer, answer)
                return None
            try:
                send(_length(len(data := _encode(answer))) + data, _QUIETLY)
            except OSError:
                return None  # the caller has gone, and will ask again if it comes back
            if inbox or executor.adapter.loop or wait() != only_the_peer:
                return None
            try:
                call = decode_call(raw := (data := receive(want))[4:])
            except msgspec.DecodeError:
                return data

    def refuse(self, peer: socket.socket, error: IsolateError) -> None:
        self._send_with_notices(peer, p.Failed(self.executor.seq, failure_of(error)))

    def position(self) -> p.Position:
        self._checkpoints.announce()
        return replace(self.executor.position(), notices=notices.take())

    def _answered_at_once(self, peer: socket.socket, call: Any, raw: Bytes) -> bool:
        """Deal with a call that isn't to be executed."""
        kind, expected = type(call), self.executor.seq + 1
        if kind is p.SetLevels:
            notices.set_levels(call.levels)
        elif kind is p.GetPosition:
            self._checkpoints.announce()
            self._send_with_notices(peer, self.executor.position())
        elif call.seq == expected or kind is p.Get or kind is p.Renew:
            return False
        elif raw == self._latest_call:  # it was sent twice
            self._checkpoints.announce()
            self._send_with_notices(peer, self._latest_answer)
        else:
            self.refuse(peer, ProtocolError(f"Call {call.seq} is out of order: {expected} is next."))
        return True

    def _execute(self, call: Any, length: int) -> tuple[Any, Outcome | None]:
        """Execute a rarer call, or one that needs room first. The outcome is None if it isn't to be journaled."""
        executor, journal, kind = self.executor, self._journal, type(call)
        argument = None if kind in self._usual else executor.argument(call)
        if kind is p.Get:
            return executor.execute(call, None)[0], None
        if kind is p.Renew and (declined := self._renew(call)):
            return declined, None
        episode_id = call.episode_id if kind is p.Reset or kind is p.Renew else None
        is_reset = episode_id is not None or kind is p.UnseededReset
        if is_reset or length >= journal.file.room:
            if kind is p.Reset and journal.has_moved():
                raise EpisodeTaken(_MOVED)
            try:
                journal.prepare(length, is_reset=is_reset, episode_id=episode_id, afresh=kind is p.Renew)
            except OSError as error:
                if kind is not p.Renew:
                    raise journal.unwritable(error) from None
                give_up(executor)  # a new worker will run into the same, and say so
                return p.Declined(executor.seq, closed=True), None
            self._status[JOURNAL_SIZE] = journal.size
        if episode_id is not None:
            write_name(self._process.name, episode_id, call.seed)
            self._status[BEGAN] = self._started
            self._status[EPISODES] += 1
        return self._usual[kind](call) if kind in self._usual else executor.execute(call, argument)

    def _send_with_notices(self, peer: socket.socket, answer: Any) -> None:
        said = notices.take()
        try:
            peer.sendall(frame(replace(answer, notices=said)), _QUIETLY)
        except OSError:
            return
        if said is not None and said.checkpoint:
            self._checkpoints.drop_earlier()

    def _give_up(self, peer: socket.socket, error: OSError | IsolateError) -> None:
        """The environment has moved and the journal hasn't, so this worker can serve no more."""
        failure = failure_of(self._journal.unwritable(error) if isinstance(error, OSError) else error)
        self._send_with_notices(peer, p.Failed(self.executor.seq - 1, failure, fatal=True))
        os._exit(1)

    # What may follow a call

    def _record(self, raw: Bytes, answer: Any, outcome: Outcome) -> None:
        self._journal.append_recorded(self.executor.adapter.player, raw, answer, outcome)

    def _check_still_ours(self, raw: Bytes, answer: Any, outcome: Outcome) -> None:
        if self._journal.has_moved():
            raise EpisodeTaken(_MOVED)

    def _meter(self, raw: Bytes, answer: Any, outcome: Outcome) -> None:
        if type(answer) is p.Stepped:
            histogram, seconds = STEP_TIMES if answer.index else RESET_TIMES, monotonic() - self._started
            self._status[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
            self._status[histogram + len(BUCKETS)] += seconds
