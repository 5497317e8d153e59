"""Executes a journal's calls again, and checks each result against its digests."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from isolate import _journal as journal
from isolate._protocol.failures import failure_of
from isolate._protocol.messages import RESETS, Failed, StepCall
from isolate.errors import IsolateError, NotReplayable

from ..seeding import external
from .builder import Builder
from .divergence import divergence
from .executor import Executor, Result


def build_for(reader: journal.Reader, builder: Builder) -> Executor:
    """Build the environment as the journal's was, even if its constructor called something external."""
    external.begin_replay()
    for record in itertools.takewhile(lambda each: not isinstance(each, journal.Executed | journal.Fatal), reader):
        if isinstance(record, journal.External):
            external.expect(record)
            external.unwritten.append(record)
    return Executor(builder, builder.build(reader.header.seed), local=reader.header.local)


def replay(reader: journal.Reader, executor: Executor, builder: Builder) -> Iterator[tuple[Any, Any]]:
    """Yield each call with None before it is executed, and again with its answer."""
    external.begin_replay()
    known = len(external.unwritten)
    external.unwritten.clear()
    for record in reader:
        if isinstance(record, journal.NewHolder):
            executor.change_holder(record.episode_id, local=record.local)
        elif isinstance(record, journal.Sealed):
            raise NotReplayable("Its journal reached the limit of its size, and stopped. Call reset().")
        elif isinstance(record, journal.External):
            if (known := known - 1) < 0:  # or else the constructor has had it
                external.expect(record)
        elif isinstance(record, journal.Executed | journal.Fatal):
            yield (call := record.call), None
            external.catch_up(executor.adapter.loop, is_over=False)
            step = 0 if isinstance(call, RESETS) else executor.index + isinstance(call, StepCall)
            answer, outcome = execute(executor, call)
            if isinstance(record, journal.Executed) and outcome != record.outcome:
                raise divergence(reader, record, step, (answer, outcome), builder, executor.adapter.env)
            yield call, answer
    external.catch_up(executor.adapter.loop, is_over=True)


def execute(executor: Executor, call: Any) -> Result:
    try:
        return executor.execute(call, executor.argument(call))
    except IsolateError as error:
        return Failed(executor.seq, failure_of(error)), failure_of(error).kind
