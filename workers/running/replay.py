"""Executes a journal's calls again, and checks each result against its digests."""

from __future__ import annotations

import inspect
import itertools
import os
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from isolate import _journal as journal
from isolate._journal import earlier
from isolate._protocol.failures import error_of, failure_of
from isolate._protocol.messages import RESETS, EncodedSpec, Failed, Invoke, StepCall, Stepped
from isolate._values import inert
from isolate.errors import EncodeError, IsolateError, NotReplayable, ReplayDiverged

from ..seeding import external
from .builder import Builder
from .executor import Executor, Result, verb_of

_FIELDS = ("observation", "reward", "info", "terminated", "truncated")
_AROUND = 60  # characters on each side of the first difference
_A_TIME = r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|\b1\d{9}(\d{3})*\b"
_AN_ID = r"\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,}\b"
#: A field of a spec, what the text that it pins looks like, and the words in a source that it reaches.
_CURES = (
    ("stable_paths", "/isolate-run-", ""),
    ("clock", _A_TIME, r"\b(utcnow|now|today|time|time_ns|strftime|ctime)\(|(?i:current_timestamp|'now')"),
    ("clock", _AN_ID, r"\bgit\b.*\bcommit\b"),
    ("seed_entropy", _AN_ID, r"\b(uuid4|urandom|token_\w+|SystemRandom|(?i:randomblob))\("),
    ("external", "", r"\b(openai|anthropic|litellm|httpx|aiohttp|requests|urlopen)\b"),
)
#: Times that no `clock` reaches: those of files, and a child process's own.
_OTHER_TIMES = r"st_[acm]time|get[acm]time|\bls\b.* -\w*l|[\"' ;](date|stat)[\"' ;]"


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
            raise NotReplayable(earlier.SEALED)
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


# Says where a replay left its journal, how the two differ, and what would have prevented that.


def divergence(
    reader: journal.Reader, record: journal.Executed, step: int, result: Result, builder: Builder, env: object
) -> ReplayDiverged:
    (answer, outcome), recorded, before, now = result, record.outcome, None, ""
    if isinstance(answer, Failed):
        field, what = answer.failure.details.get("field", "error"), f"it now fails: {error_of(answer.failure)}"
    elif isinstance(recorded, str):
        field, what = "error", f"it no longer raises {recorded}"
    else:
        field, what = "value", "its value differs"
        if isinstance(answer, Stepped) and isinstance(recorded, tuple) and isinstance(outcome, tuple):
            field = next(name for name, old, new in zip(_FIELDS, recorded, outcome, strict=True) if old != new)
            what = f"{field} differs"
        if field in ("value", *_FIELDS[:3]):
            before, now = _recorded_text(reader, field), _text(getattr(answer, field))
    if before is not None:
        start = max(0, len(os.path.commonprefix([before, now])) - _AROUND)
        before, now = before[start : start + 2 * _AROUND], now[start : start + 2 * _AROUND]
        what = f"{what}. It was {before!r}, and is {now!r}"
    changed = [
        f"{name} was {old} and is {builder.versions[name]}"
        for name, old in reader.header.versions.items()
        if builder.versions.get(name, old) != old
    ]
    cause = f"Versions changed: {'; '.join(changed)}." if changed else "No package version changed."
    cure = _likely_cure(f"{before} {now}", builder.spec, _sources(reader, env))
    error = ReplayDiverged(
        f"The replay left the journal at step {step} ({verb_of(record.call)}): {what.rstrip('.')}. {cause} "
        f"{cure}`isolate check` finds what no seed reaches; reset() starts afresh."
    )
    error.step, error.field = step, field
    return error


def _recorded_text(reader: journal.Reader, field: str) -> str | None:
    """Return what the call that was read last gave, if the run was recorded."""
    values = journal.RecordedValues()
    with journal.Reader(reader.path) as again:
        for record in again:
            if isinstance(record, journal.Executed) and record.recorded is not None:
                value = values.next(record.recorded)
                if again.position == reader.position:
                    return _text(getattr(record.recorded, field, value))
            if again.position >= reader.position:
                break
    return None


def _text(encoded: Any) -> str:
    try:
        return value if isinstance(value := inert.decode(encoded), str) else repr(value)
    except (EncodeError, ValueError):
        return reprlib.repr(bytes(encoded))


def _sources(reader: journal.Reader, env: object) -> str:
    """Return the words of the environment's own class and of its calls, which may be commands."""
    words = []
    for function in (each for cls in type(env).__mro__ for each in vars(cls).values() if inspect.isfunction(each)):
        for code in (pending := [function.__code__]):
            pending += (each for each in code.co_consts if inspect.iscode(each))
            words += [f"{name}(" for name in code.co_names] + [repr(each) for each in code.co_consts]
    with journal.Reader(reader.path) as again:
        for record in itertools.takewhile(lambda _: again.position <= reader.position, again):
            if isinstance(record, journal.Executed) and isinstance(call := record.call, Invoke | StepCall):
                words.append(_text(call.arguments if isinstance(call, Invoke) else call.action))
    return "\n".join(words)


def _likely_cure(text: str, spec: EncodedSpec, sources: str) -> str:
    """Name a field only if the text has the sign of it, and the environment uses something that it reaches."""
    has_other_times = re.search(_OTHER_TIMES, sources)
    options = [
        f"`{name}`"
        for name, sign, cause in _CURES
        if re.search(sign, text) and re.search(cause, sources) and not getattr(spec, name)
        if not (sign is _A_TIME and has_other_times)
    ]
    return f"The likely cure is the spec's {' and '.join(dict.fromkeys(options))}. " if options else ""
