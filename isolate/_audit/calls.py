"""The calls with which a tool class is audited: from a journal, from a file, or as they are given."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from isolate import _journal as journal
from isolate._files.text import read_lines
from isolate._protocol import messages as p
from isolate._values.codec import Codec
from isolate.errors import ConfigError

Call = dict[str, Any]  # a call's `method`, `args` and `kwargs`, as in a transcript
Calls = Sequence[Any] | str | os.PathLike[str]


def read(given: Calls) -> tuple[dict[str, Any], list[Call]]:
    """Return the keywords of the reset, which may lead the calls, and the other calls."""
    if not isinstance(given, str | os.PathLike):
        calls = list(map(_parse, given))
    elif os.fspath(given).endswith(journal.SUFFIX):
        calls = list(_of_journal(given))
    else:
        calls = list(map(_parse, read_lines(given)))
    reset = calls.pop(0) if calls and calls[0]["method"] == "reset" else {"args": (), "kwargs": {}}
    if reset["args"] or any(call["method"] == "reset" for call in calls):
        raise ConfigError("An audit takes one reset, ahead of the other calls and with keywords alone.")
    if not calls:
        raise ConfigError(
            'To audit a tool class, give the calls to make: calls=["put(\'pear\')", "look()"], or --calls with a '
            "journal or a file that has one on each line."
        )
    return {name: value for name, value in reset["kwargs"].items() if name != "seed"}, calls


def _parse(call: object) -> Call:
    with contextlib.suppress(SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        parts = json.loads(call) if isinstance(call, str) and call.startswith("{") else call
        if isinstance(parts, Mapping) and isinstance(parts["method"], str):
            return _call(parts["method"], parts.get("args", ()), parts.get("kwargs", {}))
        match ast.parse(call.strip() if isinstance(call, str) else "", mode="eval").body:
            case ast.Call(ast.Name(name), args, keywords) if all(each.arg for each in keywords):
                return _call(
                    name, map(ast.literal_eval, args), {each.arg: ast.literal_eval(each.value) for each in keywords}
                )
    raise ConfigError(
        f"{reprlib.repr(call)} is no call. Write it as put('pear', count=2), with plain values, or as "
        '{"method": "put", "args": ["pear"], "kwargs": {"count": 2}}.'
    )


def _call(method: str, args: Any, kwargs: Any) -> Call:
    return {"method": method, "args": list(args), "kwargs": dict(kwargs)}


def _of_journal(path: str | os.PathLike[str]) -> Iterator[Call]:
    """Yield the calls of its first episode that has any."""
    decode, reset, begun = Codec(local=True).decode, None, False
    with journal.Reader(path) as reader:
        for call in (record.call for record in reader if isinstance(record, journal.Executed | journal.Fatal)):
            if isinstance(call, p.Reset):
                if begun:
                    return
                envelope = decode(call.kwargs)
                reset = _call("reset", (), envelope.get("kwargs", {}))
            elif isinstance(call, p.Invoke) and not call.read and call.path.isidentifier():
                yield from [reset] if reset and not begun else []
                yield _call(call.path, *decode(call.arguments))
                begun = True
