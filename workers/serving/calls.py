"""A worker's loop. It takes each call through its deadline, its execution and the journal, and only then answers.

Every call starts on cold caches, where each function on its way costs about a microsecond. So the way of a step is
written out in `serve`, and the methods below it are for what is rarer.
"""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from isolate._protocol import messages as p
from isolate._protocol.failures import failure_of
from isolate._protocol.framing import LENGTH, frame
from isolate._protocol.messages import StepCall, decode_call
from isolate._protocol.status_table import (
    BEGAN,
    BUCKETS,
    CALLS,
    DEADLINE,
    EPISODES,
    IN_CALL,
    KILL_PENDING,
    LIMIT,
    OVER,
    RESET_TIMES,
    STEP_TIMES,
    STEPS,
)
from isolate.errors import EpisodeTaken, IsolateError, ProtocolError

from ..forking.process import Process
from ..running.executor import Executor, Result
from ..running.renewal import give_up
from . import notices
from .checkpoints import Checkpoints
from .journaling import Journal
from .listener import Listener

_NUMBERED = frozenset({p.StepCall, p.Invoke, p.Reset, p.UnseededReset, p.Set, p.Tag})
_UNNUMBERED = frozenset({p.Renew, p.Get, p.Rest, p.Reopen})
_MALFORMED = (msgspec.DecodeError, RecursionError, UnicodeError)


class Life(Protocol):
    """What a worker does between one environment and the next. Each returns None if it went as asked."""

    def renew(self, call: p.Renew) -> p.Declined | None: ...
    def rest(self, call: p.Rest) -> p.Declined | None: ...
    def reopen(self, call: p.Reopen) -> p.Declined | None: ...
    def publish(self, episode_id: str | None, seed: int | None) -> None: ...


class Calls:
    def __init__(
        self, process: Process, executor: Executor, journal: Journal, checkpoints: Checkpoints, life: Life
    ) -> None:
        self._process = process
        self._executor = executor
        self._journal = journal
        self._checkpoints = checkpoints
        self._life = life
        self._latest: tuple[bytes | memoryview, Any] = b"", None  # call in the journal, and its answer

    def serve(self, listener: Listener, before_each: Callable[[], None] | None) -> None:
        """Answer calls until the supervisor has an instruction."""
        executor, journal, checkpoints, status = self._executor, self._journal, self._checkpoints, self._process.status
        encode, length_of, metered = msgspec.msgpack.Encoder().encode, LENGTH.pack, journal.config.metered
        while (raw := listener.receive(executor.adapter.loop)) is not None:
            if before_each is not None:
                before_each()
            try:
                call = decode_call(raw)
            except _MALFORMED as error:
                self._send(listener, self._refusal(ProtocolError(f"The worker got a malformed call: {error}")))
                continue
            kind = type(call)
            if not (call.seq == executor.seq + 1 and kind in _NUMBERED) and kind not in _UNNUMBERED:
                self._answer_at_once(listener, call, raw)
                continue

            started, timeout = monotonic(), call.timeout or 0.0
            deadline = timeout and started + timeout
            status[IN_CALL] = 1.0
            status[LIMIT] = timeout
            status[DEADLINE] = deadline
            answer: Any
            try:
                if kind is StepCall and len(raw) < journal.room:
                    answer, outcome = executor.step(call)  # type: ignore[arg-type]
                else:
                    answer, outcome = self._prepare_and_execute(call, len(raw))
            except IsolateError as error:  # nothing has been executed
                answer, outcome = self._refusal(error), None

            if outcome is not None:
                status[CALLS] = executor.seq
                status[STEPS] = executor.index
                status[OVER] = executor.over
                try:
                    journal.append(raw, answer, outcome, executor)
                except (OSError, EpisodeTaken) as error:
                    self._give_up(listener, error)
                self._latest = raw, answer
                seconds = monotonic() - started
                if metered:
                    self._meter(answer, seconds)
                checkpoints.due_in -= checkpoints.per_call or seconds
                if checkpoints.due_in <= 0:
                    checkpoints.make()

            status[DEADLINE] = 0.0
            if deadline and status[KILL_PENDING] == deadline:
                self._process.await_death(deadline)
            status[IN_CALL] = 0.0
            if notices.waiting is None:
                data = encode(answer)
                listener.send(length_of(len(data)) + data)
            else:
                self._send(listener, answer)

    def position(self) -> p.Position:
        self._checkpoints.announce()
        return replace(self._executor.position(), notices=notices.take())

    def _prepare_and_execute(self, call: Any, length: int) -> Result | tuple[p.AnyAnswer, None]:
        """The outcome is None for a call that isn't to be journaled."""
        executor, journal, kind = self._executor, self._journal, type(call)
        if kind is p.Get:
            return executor.execute(call, None)[0], None
        if kind is p.Rest or kind is p.Reopen:
            self._latest = b"", None
            declined = self._life.rest(call) if kind is p.Rest else self._life.reopen(call)
            return declined or p.Returned(0, p.NOTHING), None
        argument = executor.argument(call)
        if kind is p.Renew and (declined := self._life.renew(call)):
            return declined, None
        try:
            if kind is p.Reset or kind is p.Renew:
                journal.begin_episode(call, length, afresh=not executor.seq)
                self._process.status[BEGAN] = monotonic()
                self._process.status[EPISODES] += 1
                self._life.publish(call.episode_id, call.seed)
            elif length >= journal.room:
                journal.make_room(length)
        except OSError as error:
            if kind is not p.Renew:
                raise journal.unwritable(error) from None
            give_up(executor)  # a new worker will run into the same, and say so
            return p.Declined(executor.seq, closed=True), None
        if isinstance(call, p.RESETS):
            journal.note_start()
        return executor.execute(call, argument)

    def _answer_at_once(self, listener: Listener, call: Any, raw: bytes | memoryview) -> None:
        """Deal with a call that isn't to be executed."""
        if type(call) is p.SetLevels:
            notices.set_levels(call.levels)
        elif type(call) is p.GetPosition or raw == self._latest[0]:  # which has then been sent twice
            self._checkpoints.announce()
            self._send(listener, self._executor.position() if type(call) is p.GetPosition else self._latest[1])
        else:
            error = ProtocolError(f"Call {call.seq} is out of order: {self._executor.seq + 1} is next.")
            self._send(listener, self._refusal(error))

    def _refusal(self, error: IsolateError) -> p.Failed:
        return p.Failed(self._executor.seq, failure_of(error))

    def _send(self, listener: Listener, answer: Any) -> None:
        """Send an answer with whatever notices are waiting."""
        said = notices.take()
        if listener.send(frame(replace(answer, notices=said))) and said is not None and said.checkpoint:
            self._checkpoints.drop_earlier()

    def _give_up(self, listener: Listener, error: OSError | IsolateError) -> None:
        """The environment has moved and the journal hasn't, so this worker can serve no more."""
        failure = failure_of(self._journal.unwritable(error) if isinstance(error, OSError) else error)
        self._send(listener, p.Failed(self._executor.seq - 1, failure, fatal=True))
        os._exit(1)

    def _meter(self, answer: Any, seconds: float) -> None:
        if type(answer) is p.Stepped:
            histogram = STEP_TIMES if answer.index else RESET_TIMES
            self._process.status[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
            self._process.status[histogram + len(BUCKETS)] += seconds
