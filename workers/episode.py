"""Executes calls on one environment, and replays a journal's. It has no sockets and writes no files."""

from __future__ import annotations

import asyncio
import contextlib
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Raw

from isolate._wire import journal
from isolate._wire.codec import Codec
from isolate._wire.failures import describe, error_of, failure_of
from isolate._wire.journal import digest
from isolate._wire.protocol import (
    Act,
    Failed,
    Get,
    Invoke,
    Position,
    Reset,
    Returned,
    Rollover,
    Set,
    Stepped,
    decode_call,
)
from isolate.errors import EncodeError, EnvError, EpisodeOver, IsolateError, NotAllowed, ReplayDiverged
from isolate.plugins import Adapter, Transition

from . import families, seeding

Outcome = tuple[int, int, int, bool, bool] | int | str
Result = Stepped | Returned | Failed

_FIELDS = ("observation", "reward", "info", "terminated", "truncated")
_NOTHING = Raw(b"\xc0")
# These services change nothing, so a `Get` calls them. Journals then don't fix what they return, and a worker
# that has only been described is still fresh.
_QUERIES = ("@describe", "@suggest")
_VERBS: dict[type, str] = {Act: "step", Reset: "reset", Rollover: "reset"}
_CODECS = {local: Codec(local=local, in_worker=True) for local in (False, True)}


class Episode:
    def __init__(self, adapter: Adapter, *, local: bool, memory_limited: bool = False) -> None:
        self.adapter = adapter
        self.codec = _CODECS[local]
        self.seq = 0
        self.index = 0
        self.running = False
        self.episode_id: str | None = None
        self.seed: int | None = None
        self.last: Stepped | None = None
        self._rollovers = 0
        self._memory_limited = memory_limited
        self.seedable = not any(channel.refuses(adapter.env) for channel in families.channels_of(adapter.env))

    def position(self) -> Position:
        return Position(self.seq, self.episode_id, self.seed, self.last)

    def hand_over(self, episode_id: str, *, local: bool) -> None:
        self.episode_id = episode_id
        self.codec = _CODECS[local]

    def execute(self, call: Any) -> tuple[Result, Outcome | None]:
        """Return the answer, and what to journal: None if the call can't have changed anything."""
        kind = type(call)
        try:
            if kind is Act:
                if not self.running:
                    raise EpisodeOver("It has ended. Call reset() to start another.")
                argument = self.codec.decode(call.action)
            else:
                argument = None if kind is Get else self.codec.decode(_argument(call))
        except IsolateError as error:
            return Failed(self.seq, failure_of(error)), None
        self.seq += kind is not Get
        outcome: Outcome
        answer: Result
        try:
            if kind is Act:
                transition = self.adapter.step(argument)
                self.index += 1
                return self._stepped(transition, call.watch)
            if kind is Reset:
                return self._stepped(self.reset(call, argument), call.watch)
            if kind is Rollover:
                return self._stepped(self._roll_over(argument), None)
            value = self.codec.encode(self._reach(call, argument), call.path)
            answer, outcome = Returned(self.seq, value), digest(value)
        except (EncodeError, NotAllowed) as error:
            answer, outcome = Failed(self.seq, failure_of(error)), type(error).__name__
        except (Exception, asyncio.CancelledError) as error:
            if self._memory_limited and isinstance(error, MemoryError):
                raise
            answer, outcome = Failed(self.seq, failure_of(_env_error(call, error))), type(error).__name__
        return answer, None if kind is Get else outcome

    def replay(self, reader: journal.Reader, versions: Mapping[str, str]) -> Iterator[tuple[Any, Result | None]]:
        """Execute the journal's calls, checking each. Yield each call before it, and again with its answer."""
        for record in reader:
            if isinstance(record, journal.Handover):
                self.hand_over(record.episode_id, local=record.local)
            elif isinstance(record, journal.Executed | journal.Fatal):
                call = decode_call(record.call)
                yield call, None
                step = 0 if isinstance(call, Reset | Rollover) else self.index + isinstance(call, Act)
                answer, outcome = self.execute(call)
                if isinstance(record, journal.Executed) and outcome != record.outcome:
                    raise _divergence(step, call, record.outcome, outcome, answer, reader.header, versions)
                yield call, answer

    def reset(self, call: Reset, kwargs: dict[str, Any]) -> Transition:
        self.episode_id, self.seed, self._rollovers = call.episode_id, call.seed, 0
        seeding.seed_all(call.seed)
        return self._start(call.seed, call.seed, kwargs)

    def _roll_over(self, kwargs: dict[str, Any]) -> Transition:
        # A simulator's own seed lasts for one game, so each later game gets one derived from the first.
        self._rollovers += 1
        derived = None if self.seed is None else digest(b"%d/%d" % (self.seed, self._rollovers)) % 2**31
        return self._start(None, derived, kwargs)

    def _start(self, seed: int | None, native_seed: int | None, kwargs: dict[str, Any]) -> Transition:
        self.running, self.index, self.last = False, 0, None
        return families.reset(self.adapter, seed, native_seed, self.episode_id or "", kwargs)

    def _stepped(self, transition: Transition, watch: str | None) -> tuple[Stepped, Outcome]:
        observation, reward, terminated, truncated, info = transition
        terminated, truncated = bool(terminated), bool(truncated)
        self.running = not (terminated or truncated)
        encode = self.codec.encode
        observation = encode(observation, "observation")
        reward = encode(reward, "reward")
        info = encode(info, "info")
        watched = _NOTHING if watch is None else encode(self.adapter.services()[watch](), watch)
        self.last = Stepped(self.seq, self.index, observation, reward, terminated, truncated, info, watched)
        return self.last, (digest(observation), digest(reward), digest(info), terminated, truncated)

    def _reach(self, call: Get | Set | Invoke, argument: Any) -> Any:
        if isinstance(call, Invoke):
            args, kwargs = argument
            return self._resolve(call.path)(*args, **kwargs)
        if isinstance(call, Get):
            if call.probe:
                return self._probe(call.path)
            value = self._resolve(call.path)
            return value() if call.path in _QUERIES else value
        parent, _, name = call.path.rpartition(".")
        if not parent:
            self.adapter.set_attribute(name, argument)
        elif isinstance(owner := self._resolve(parent), Mapping | list):
            container: Any = owner
            container[_key(owner, name)] = argument
        else:
            setattr(owner, name, argument)
        return None

    def _probe(self, path: str) -> tuple[str, Any]:
        try:
            value = self._resolve(path)
        except AttributeError as error:
            return "missing", str(error)
        return ("callable", None) if callable(value) else ("value", value)

    def _suggest(self) -> Any:
        observation = None
        with contextlib.suppress(EncodeError):  # a class of the host's script has no name here
            observation = self.last and self.codec.decode(self.last.observation)
        return self.adapter.suggest(observation, random.Random(f"{self.seed}/{self.seq}"))

    def _resolve(self, path: str) -> Any:
        if path.startswith("@"):
            if service := {"suggest": self._suggest, **self.adapter.services()}.get(path[1:]):
                return service
            raise AttributeError(f"{type(self.adapter).__name__} has no service {path!r}")
        first, *rest = path.split(".")
        value = self.adapter.attribute(first)
        for name in rest:
            if not self.codec.local and isinstance(value, types.ModuleType | types.FrameType):
                raise NotAllowed(f"{path!r} leads out of the environment, which a TCP client may not follow.")
            if isinstance(value, Mapping | list | tuple) and (
                not hasattr(value, name) or (isinstance(value, Mapping) and name in value)
            ):
                key = _key(value, name)
                if isinstance(value, Mapping) and key not in value:
                    raise AttributeError(f"there is no key {name!r}")  # and a defaultdict isn't to gain one
                value = value[key]
            else:
                value = getattr(value, name)
        return value


def _argument(call: Reset | Rollover | Set | Invoke) -> Raw:
    if isinstance(call, Reset | Rollover):
        return call.kwargs
    return call.value if isinstance(call, Set) else call.arguments


def _key(container: Mapping[Any, Any] | Sequence[Any], name: str) -> Any:
    is_name = isinstance(container, Mapping) and name in container
    return int(name) if not is_name and name.removeprefix("-").isdecimal() else name


def _verb(call: Any) -> str:
    return _VERBS.get(type(call)) or repr(call.path)


def _env_error(call: Any, raised: BaseException) -> IsolateError:
    error = EnvError(f"The environment raised in {_verb(call)}: {describe(raised)}")
    error.raised = tuple(cls.__name__ for cls in type(raised).__mro__[:-1])
    error.reason = describe(raised).partition(": ")[2]
    error.__cause__ = raised
    return error


def _divergence(
    step: int,
    call: Any,
    recorded: Outcome,
    outcome: Outcome | None,
    answer: Result,
    header: journal.Header,
    versions: Mapping[str, str],
) -> ReplayDiverged:
    if isinstance(recorded, tuple) and isinstance(outcome, tuple):
        field = next(name for name, old, new in zip(_FIELDS, recorded, outcome, strict=True) if old != new)
        what = f"{field} differs"
    elif isinstance(answer, Failed):
        field, what = "error", f"it now fails: {error_of(answer.failure)}"
    elif isinstance(recorded, str):
        field, what = "error", f"it no longer raises {recorded}"
    else:
        field, what = "value", "its value differs"
    changed = [
        f"{name} was {old} and is {versions[name]}"
        for name, old in header.versions.items()
        if versions.get(name, old) != old
    ]
    cause = f"Versions changed: {'; '.join(changed)}." if changed else "No package version changed."
    error = ReplayDiverged(
        f"The replay left the journal at step {step} ({_verb(call)}): {what}. {cause} "
        f"`isolate check` finds what no seed reaches; reset() starts afresh."
    )
    error.step, error.field = step, field
    return error
