"""A worker's loop. It takes each call through its deadline, its execution and the journal, and only then answers.

Every call starts on cold caches, where each function on its way costs about a microsecond. So the way of a step or a
method is written out in `serve`, and the methods below it are for what is rarer.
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
from isolate._protocol.messages import decode_call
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

from ..interpreter import notices
from ..process import Process
from ..running.executor import Executor, Result
from ..running.renewal import give_up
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
        self._latest_call: bytes | memoryview = b""  # in the journal
        self._latest_answer: Any = None

    def serve(self, listener: Listener) -> None:
        """Answer calls until the supervisor has an instruction."""
        executor, journal, checkpoints, status = self._executor, self._journal, self._checkpoints, self._process.status
        usual: dict[type, Callable[[Any], Result]] = {p.StepCall: executor.step, p.Invoke: executor.invoke}
        call: Any
        answer: Any
        while True:
            raw = listener.receive(executor.adapter.loop)
            if raw is None:
                return
            try:
                call = decode_call(raw)
            except _MALFORMED as error:
                self._send(listener, self._refusal(ProtocolError(f"The worker got a malformed call: {error}")))
                continue
            execute = usual.get(type(call)) if call.seq == executor.seq + 1 and len(raw) < journal.room else None
            if execute is None and self._answered_at_once(listener, call, raw):
                continue

            started = monotonic()
            status[IN_CALL] = 1.0
            status[LIMIT] = timeout = call.timeout or 0.0
            status[DEADLINE] = deadline = timeout and started + timeout
            try:
                answer, outcome = execute(call) if execute else self._prepare_and_execute(call, len(raw))
            except IsolateError as error:  # nothing has been executed
                answer, outcome = self._refusal(error), None

            if outcome is not None:
                status[CALLS] = call.seq
                status[STEPS] = executor.index
                status[OVER] = executor.over
                try:
                    journal.append(raw, answer, outcome)
                except (OSError, EpisodeTaken) as error:
                    self._give_up(listener, error)
                self._latest_call, self._latest_answer = raw, answer
                if journal.config.metered:
                    self._meter(answer, monotonic() - started)
                checkpoints.due_in -= checkpoints.per_call or monotonic() - started
                if checkpoints.due_in <= 0:
                    checkpoints.make()

            status[DEADLINE] = 0.0
            if status[KILL_PENDING] == deadline and deadline:
                self._process.await_death(deadline)
            status[IN_CALL] = 0.0
            if notices.waiting is None:
                listener.send(answer)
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
            self._latest_call = b""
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

    def _answered_at_once(self, listener: Listener, call: Any, raw: bytes | memoryview) -> bool:
        """Deal with a call that isn't to be executed, and return whether this is one."""
        kind, expected = type(call), self._executor.seq + 1
        if kind in _UNNUMBERED or (kind in _NUMBERED and call.seq == expected):
            return False
        if kind is p.SetLevels:
            notices.set_levels(call.levels)
        elif kind is p.GetPosition or raw == self._latest_call:  # which has then been sent twice
            self._checkpoints.announce()
            self._send(listener, self._executor.position() if kind is p.GetPosition else self._latest_answer)
        else:
            self._send(listener, self._refusal(ProtocolError(f"Call {call.seq} is out of order: {expected} is next.")))
        return True

    def _refusal(self, error: IsolateError) -> p.Failed:
        return p.Failed(self._executor.seq, failure_of(error))

    def _send(self, listener: Listener, answer: p.AnyAnswer) -> None:
        """Send an answer with whatever notices are waiting."""
        said = notices.take()
        if listener.send(replace(answer, notices=said)) and said is not None and said.checkpoint:
            self._checkpoints.drop_earlier()

    def _give_up(self, listener: Listener, error: OSError | IsolateError) -> None:
        """The environment has moved and the journal hasn't, so this worker can serve no more."""
        failure = failure_of(self._journal.unwritable(error) if isinstance(error, OSError) else error)
        self._send(listener, p.Failed(self._executor.seq - 1, failure, fatal=True))
        os._exit(1)

    def _meter(self, answer: p.AnyAnswer, seconds: float) -> None:
        if type(answer) is p.Stepped:
            histogram = STEP_TIMES if answer.index else RESET_TIMES
            self._process.status[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
            self._process.status[histogram + len(BUCKETS)] += seconds
