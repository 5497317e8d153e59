"""Says where a replay left its journal, how the two differ, and what would have prevented that."""

from __future__ import annotations

import os
import re
import reprlib
from typing import Any

from isolate import _journal as journal
from isolate._protocol.failures import error_of
from isolate._protocol.messages import EncodedSpec, Failed, Stepped
from isolate._values import inert
from isolate.errors import EncodeError, ReplayDiverged

from .builder import Builder
from .executor import Result, verb_of

_FIELDS = ("observation", "reward", "info", "terminated", "truncated")
_AROUND = 60  # characters on each side of the first difference
#: What text that varies may look like, and the fields of a spec that pin it.
_SIGNS = (
    (r"/isolate-run-", ("stable_paths",)),
    (r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|\b1\d{9}(\d{3})*\b", ("clock",)),
    (r"\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,}\b", ("seed_entropy", "clock")),
)


def divergence(reader: journal.Reader, record: journal.Executed, step: int, result: Result, builder: Builder) -> Any:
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
    error = ReplayDiverged(
        f"The replay left the journal at step {step} ({verb_of(record.call)}): {what.rstrip('.')}. {cause} "
        f"{_likely_cure(f'{before} {now}', builder.spec)}`isolate check` finds what no seed reaches; reset() starts "
        "afresh."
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


def _likely_cure(text: str, spec: EncodedSpec) -> str:
    options = [name for sign, names in _SIGNS if re.search(sign, text) for name in names if not getattr(spec, name)]
    if options:
        return f"The likely cure is the spec's {' and '.join(f'`{name}`' for name in dict.fromkeys(options))}. "
    return "" if spec.external else "If it asks a model or a server, name that function in the spec's `external`. "
