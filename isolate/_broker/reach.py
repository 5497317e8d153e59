"""What a guest may reach in its environment. Each of its calls, and each answer to one, passes through here.

A call names things in the worker by its path, by a query that rides with it, by arguments that stand for something
there, and by a method that it asks an adapter to call. All of those are held to the same patterns.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec import Raw

from isolate._files.settings import Settings
from isolate._protocol import messages as p
from isolate._protocol.failures import failure_of
from isolate._values import classes, inert
from isolate._values.codec import ENUM, OBJECT, PICKLE, raise_plain
from isolate.errors import EncodeError, NotAllowed

# What our own integrations need. An adapter's services, whose names start with @, are made to be called.
_INTEGRATIONS = {
    "get": ("@*", "state.*", "env_id", "observation_space", "action_space", "metadata", "render_mode"),
    "set": ("state.error_allowance",),
    "call": ("@*", "render"),
}
#: These services show more than a pattern can name, so they are for a guest that may get anything.
_EVERYTHING = ("@itself", "@variables", "@registered")
#: These services give a table of attributes. With this before it, each key is the path of its value.
_TABLES = {"@attributes": "", "@state": "state."}

_encode = msgspec.msgpack.Encoder().encode
_decode_table = msgspec.msgpack.Decoder(dict[str, Raw]).decode


class Reach:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        added = {"get": settings.allow_get, "set": settings.allow_set, "call": settings.allow_call}
        self._patterns = {verb: (*patterns, *added[verb]) for verb, patterns in _INTEGRATIONS.items()}

    def check(self, call: p.AnyCall, spec: p.EncodedSpec, capabilities: p.Capabilities) -> None:
        """Refuse a call that reaches too far, or would run for longer than the operator allows."""
        if isinstance(call, (*p.RESETS, p.Rest, p.Reopen)):
            limit = max(capabilities.reset_timeout or 0, self._settings.reset_timeout)
        else:
            limit = max(capabilities.step_timeout or 0, self._settings.step_timeout)
        if not isinstance(call, p.GetPosition) and (call.timeout is None or call.timeout > limit):
            raise NotAllowed(f"The operator's limit for this call is {limit:g} s. Ask for no more than that.")
        is_served = spec.alias in self._settings.tools or spec.target.removeprefix("object:") in self._settings.tools
        for verb, path in _named_by(call, spec):
            is_a_tool = is_served and verb == "call" and path.isidentifier() and not path.startswith("_")
            if not is_a_tool and (reason := self._why_not(verb, path)):
                raise NotAllowed(f"A TCP client can't {verb} {path!r}{reason}")

    def screen(self, call: p.AnyCall, spec: p.EncodedSpec, data: memoryview) -> Raw:
        """Return the answer to a call that has passed `check`, less what the guest couldn't get by its path."""
        if query := getattr(call, "extra_query", None):
            path, field = f"@{query}", "extra_result"
        elif isinstance(call, p.Get) or (isinstance(call, p.Invoke) and (call.read or call.path.startswith("@"))):
            path, field = call.path, "value"
        else:
            return Raw(data)  # a step's result, or that of an allowed method, is what the environment chose to give
        answer = p.decode_answer(data)
        if hasattr(answer, field):
            try:
                setattr(answer, field, self._screened(path, getattr(answer, field), spec))
            except (NotAllowed, EncodeError) as refusal:
                if field == "value":
                    answer = p.Failed(answer.seq, failure_of(refusal), notices=answer.notices)
                else:  # the step has been taken, and its caller has to know that
                    setattr(answer, field, p.NOTHING)
        return Raw(_encode(answer))

    def _screened(self, path: str, value: Raw, spec: p.EncodedSpec) -> Raw:
        if path in _TABLES:
            return self._allowed_rows(value, _TABLES[path])
        if path == "@describe" and spec.alias is not None and "kwargs" in (description := _as_table(value)):
            description["kwargs"] = self._allowed_rows(description["kwargs"], "spec.kwargs.")
            value = Raw(_encode(description))
        if (path == "@itself" or not path.startswith("@")) and (field := _private_field(value)):
            raise NotAllowed(f"A TCP client can't get {path!r}: it holds {field!r}, which starts with an underscore.")
        return value

    def _allowed_rows(self, table: Raw, prefix: str) -> Raw:
        if not (rows := _as_table(table)):
            return table  # OpenEnv's `@state` is a model, and is made to be shown
        allowed = {}
        for name, value in rows.items():
            if not self._why_not("get", prefix + name) and not _private_field(value):
                allowed[name] = value
        return Raw(_encode(allowed))

    def _why_not(self, verb: str, path: str) -> str | None:
        names, patterns = path.split("."), self._patterns[verb]
        if verb == "call" and names[-1] in p.SPECIAL_METHODS:
            names.pop()
        if any(name.lstrip("@").startswith("_") for name in names):
            return ": a name starts with an underscore."
        if not matches(path, patterns) or (path in _EVERYTHING and "*" not in self._patterns["get"]):
            return f". The operator may add it to allow_{verb}."
        return None


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _named_by(call: p.AnyCall, spec: p.EncodedSpec) -> Iterator[tuple[str, str]]:
    """Yield each path that the worker would follow for this call, with what it would do there."""
    if query := getattr(call, "extra_query", None):
        yield "get", f"@{query}"
    for setting in getattr(call, "settings", ()):
        yield from _named_by(setting, spec)
    if isinstance(call, p.Get):
        yield "get", call.path
    elif isinstance(call, p.Set):
        yield "set", call.path
        yield from _stood_for(call.value)
    elif isinstance(call, p.Invoke):
        yield "get" if call.read else "call", call.path
        yield from _stood_for(call.arguments)
        if call.path == "@tool":
            yield "call", _tool_in(call.arguments)
    elif isinstance(call, p.RESETS) and spec.target.startswith("object:"):
        if (method := _method_in(call.kwargs)) not in (None, "reset"):
            yield "call", str(method)
    elif isinstance(call, p.StepCall) and spec.target.startswith("calls:"):
        yield "call", str(_method_in(call.action))


def _method_in(envelope: Raw) -> object:
    """The envelope must be a plain dict of plain text, or the worker might find another method in it than we do."""
    try:
        method = _decode_table(envelope).get("method")
        return None if method is None else msgspec.msgpack.decode(method, type=str)
    except msgspec.DecodeError:
        raise NotAllowed("A TCP client must name an object's method in a plain dict.") from None


def _tool_in(arguments: Raw) -> str:
    with contextlib.suppress(EncodeError, ValueError, TypeError):
        (name, _), keywords = inert.decode(arguments)
        if type(name) is str and not keywords and not _objects_in(arguments):
            return name
    raise NotAllowed("A TCP client must name a tool in plain text, and give it plain arguments.")


def _stood_for(arguments: Raw) -> Iterator[tuple[str, str]]:
    for name, state in _objects_in(arguments):
        if name == classes.dotted(p.Instance):
            yield "get", "@itself"
        elif name == classes.dotted(p.Reference):
            if not isinstance(state, list) or len(state) != len(p.Reference._fields):
                raise NotAllowed("A TCP client's reference must have the fields that it was given.")
            yield "get", str(p.Reference(*state).path)


def _private_field(value: Raw) -> str | None:
    """Return the name of one, if a record in this value has any. Those of a library's spaces are no secrets."""
    for name, state in _objects_in(value):
        if isinstance(state, dict) and not classes.is_library(name) and not name.startswith("collections:"):
            if "__pydantic_private__" in state:
                state = {**state["__dict__"], **(state["__pydantic_private__"] or {})}
            for field in state:
                if str(field).startswith("_"):
                    return str(field)
    return None


def _objects_in(value: Raw) -> list[tuple[str, Any]]:
    """Return the class's name and the state of each object and enum member in a value, and build none of them."""
    found: list[tuple[str, Any]] = []

    def note(code: int, payload: memoryview) -> Any:
        if code in (OBJECT, ENUM):
            name, state, *_ = unpack(payload)
            found.append((str(name), state))
        return object() if code in (OBJECT, ENUM, PICKLE) else raise_plain(unpack, code, payload)

    unpack: Any = msgspec.msgpack.Decoder(ext_hook=note).decode
    try:
        unpack(value)
    except Exception as error:
        raise EncodeError(f"A value can't be decoded: {type(error).__name__}: {error}") from None
    return found


def _as_table(value: Raw) -> dict[str, Raw]:
    try:
        return _decode_table(value)
    except msgspec.ValidationError:
        return {}
