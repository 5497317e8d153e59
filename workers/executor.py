"""Executes calls on one environment, and replays a journal's. It has no sockets and writes no files."""

from __future__ import annotations

import asyncio
import contextlib
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from isolate import _journal as journal
from isolate._journal import Outcome, digest
from isolate._protocol.failures import describe, error_of, failure_of
from isolate._protocol.messages import (
    NOTHING,
    RESETS,
    Failed,
    Get,
    Invoke,
    Position,
    Renew,
    Reset,
    Returned,
    Set,
    StepCall,
    Stepped,
    Tag,
    UnseededReset,
)
from isolate._values import exceptions
from isolate._values.codec import Codec
from isolate._values.fingerprint import without_durations
from isolate.errors import EncodeError, EnvError, EpisodeOver, IsolateError, NotAllowed, ReplayDiverged
from isolate.plugins import Adapter, Transition

from . import families, inspection, news, own_forks, seeding
from .builder import Builder

Result = Stepped | Returned | Failed

_FIELDS = ("observation", "reward", "info", "terminated", "truncated")
# These services change nothing, so a `Get` calls them. Journals then don't fix what they return, and a worker
# that has only been described is still fresh.
_QUERIES = ("@attributes", "@describe", "@registered", "@suggest", "@taken", "@wrappers")
_VERBS: dict[type, str] = {StepCall: "step", Reset: "reset", Renew: "reset", UnseededReset: "reset"}
_CODECS = {local: Codec(local=local, in_worker=True) for local in (False, True)}


class CallExecutor:
    def __init__(self, builder: Builder, adapter: Adapter, *, local: bool) -> None:
        self.codec = _CODECS[local]
        self.seedable = not any(channel.refuses(adapter.env) for channel in families.channels_of(adapter.env))
        self._builder = builder
        self._clock = builder.clock
        #: For a debugger: what the environment raised last. Nothing is kept unless it sets `debugging`.
        self.raised: BaseException | None = None
        self.debugging = False
        self.start_afresh(adapter)

    def start_afresh(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.seq = 0
        self.index = 0
        self.running = False
        #: Has a caller set or called anything that could reach what copies of the environment share?
        self.reached_into = False
        self.episode_id: str | None = None
        self.seed: int | None = None
        self.last: Stepped | None = None
        self._unseeded_resets = 0
        self._seconds = 0

    def position(self) -> Position:
        return Position(self.seq, self.episode_id, self.seed, self.last)

    def change_holder(self, episode_id: str | None, *, local: bool) -> None:
        self.episode_id = episode_id or None
        self.codec = _CODECS[local]

    def argument(self, call: Any) -> Any:
        """Decode what comes with a call, or raise the reason why it can't be executed."""
        kind = type(call)
        if kind is StepCall:
            if not self.running:
                raise EpisodeOver("It has ended. Call reset() to start another.")
            return self.codec.decode(call.action)
        if kind is Get or kind is Tag:
            return None
        return self.codec.decode(call.value if kind is Set else call.arguments if kind is Invoke else call.kwargs)

    def execute(self, call: Any, argument: Any) -> tuple[Result, Outcome]:
        """Return the answer, and what to journal of it."""
        kind = type(call)
        self.seq += kind is not Get
        if self._clock is not None and kind is not Get and kind is not Tag:
            self._seconds = 0 if isinstance(call, RESETS) else self._seconds + 1
            self._clock.set(self._seconds)
        try:
            result: tuple[Result, Outcome]
            if kind is StepCall:
                transition = self.adapter.step(argument)
                self.index += 1
                result = self._stepped(transition, call.watch)
            elif kind is Reset or kind is Renew:
                result = self._reset(call, argument)
            elif kind is UnseededReset:
                result = self._stepped(self._reset_unseeded(argument), None)
            else:
                value = NOTHING if kind is Tag else self.codec.encode(self._reach(call, argument), call.path)
                for_its_effect = kind is Invoke and (call.compare or call.read)  # and its value may well be a time
                result = Returned(self.seq, value), 0 if for_its_effect else digest(value)
        except (EncodeError, NotAllowed) as error:
            result = Failed(self.seq, failure_of(error)), type(error).__name__
        except SystemExit:
            raise
        except BaseException as error:
            own_forks.end_here(error)
            if not (isinstance(error, Exception | asyncio.CancelledError) or kind is Invoke):
                raise
            if isinstance(error, MemoryError) and self._builder.recipe.memory_limit is not None:
                raise
            self.raised = error if self.debugging else None
            result = Failed(self.seq, failure_of(_env_error(call, error, self.codec))), type(error).__name__
        own_forks.end_here()
        return result

    def replay(self, reader: journal.Reader) -> Iterator[tuple[Any, Result | None]]:
        """Execute the journal's calls, checking each. Yield each call before it, and again with its answer."""
        for record in reader:
            if isinstance(record, journal.NewHolder):
                self.change_holder(record.episode_id, local=record.local)
            elif isinstance(record, journal.Executed | journal.Fatal):
                yield (call := record.call), None
                step = 0 if isinstance(call, RESETS) else self.index + isinstance(call, StepCall)
                try:
                    answer, outcome = self.execute(call, self.argument(call))
                except IsolateError as error:
                    answer, outcome = Failed(self.seq, failure_of(error)), type(error).__name__
                if isinstance(record, journal.Executed) and outcome != record.outcome:
                    raise _divergence(
                        step, call, record.outcome, outcome, answer, reader.header, self._builder.versions
                    )
                yield call, answer

    def _reset(self, call: Reset, kwargs: dict[str, Any]) -> tuple[Stepped, Outcome]:
        first = self.episode_id is None
        self.episode_id, self.seed, self._unseeded_resets = call.episode_id, call.seed, 0
        if call.reseed:
            seeding.seed_all(call.seed, "reset")
        transition = self._start(call.seed if call.reseed else None, call.seed, kwargs)
        answer, outcome = self._stepped(transition, call.watch)
        if first and call.reseed and self._builder.vouched_for and (own := inspection.own_generators(self.adapter.env)):
            news.pending().unreached = own[0], digest(own[1] + answer.observation)
        return answer, outcome

    def _reset_unseeded(self, kwargs: dict[str, Any]) -> Transition:
        # A simulator's own seed lasts for one game, so each later game gets one derived from the first.
        self._unseeded_resets += 1
        derived = None if self.seed is None else digest(b"%d/%d" % (self.seed, self._unseeded_resets)) % 2**31
        return self._start(None, derived, kwargs)

    def _start(self, seed: int | None, native_seed: int | None, kwargs: dict[str, Any]) -> Transition:
        self.running, self.index, self.last = False, 0, None
        return families.reset(self.adapter, seed, native_seed, self.episode_id or "", kwargs)

    def _stepped(self, transition: Transition, watch: str | None) -> tuple[Stepped, Outcome]:
        observation, reward, terminated, truncated, info = transition
        terminated, truncated = bool(terminated), bool(truncated)
        self.running = running = not (terminated or truncated)
        encode = self.codec.encode
        observation = encode(observation, "observation")
        reward = encode(reward, "reward")
        steady = encoded = encode(info, "info")
        if not running and seeding.rules > 1 and (without := without_durations(info)) is not info:
            steady = encode(without, "info")
        watched = NOTHING if watch is None else encode(self.adapter.services()[watch](), watch)
        self.last = last = Stepped(self.seq, self.index, observation, reward, terminated, truncated, encoded, watched)
        return last, (digest(observation), digest(reward), digest(steady), terminated, truncated)

    def _reach(self, call: Get | Set | Invoke, argument: Any) -> Any:
        if not (self.reached_into or isinstance(call, Get)):
            # An adapter's services are safe, and a game's `state` goes with its episode.
            parent = call.path.rpartition(".")[0]
            self.reached_into = not (call.path.startswith("@") or (isinstance(call, Set) and parent == "state"))
        if isinstance(call, Invoke):
            if call.read:
                return self._probe(call.path)
            args, kwargs = argument
            before = inspection.state_of(self.adapter.env) if call.compare else None
            result = self._resolve(call.path)(*args, **kwargs)
            if call.compare and (before is None or before != inspection.state_of(self.adapter.env)):
                news.pending().changed = True
                news.pending().advice.append(
                    f"{call.path}() {'may have ' * (before is None)}changed {self._builder.recipe.target}. So that "
                    "this lasts, seeded resets now go on with the same object, and may depend on earlier episodes."
                )
            return result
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


def _key(container: Mapping[Any, Any] | Sequence[Any], name: str) -> Any:
    is_name = isinstance(container, Mapping) and name in container
    return int(name) if not is_name and name.removeprefix("-").isdecimal() else name


def _verb(call: Any) -> str:
    return _VERBS.get(type(call)) or repr(getattr(call, "path", "tag"))


def _env_error(call: Any, raised: BaseException, codec: Codec) -> IsolateError:
    error = EnvError(f"The environment raised in {_verb(call)}: {describe(raised)}")
    error.raised = tuple(cls.__name__ for cls in type(raised).__mro__[:-1])
    error.reason = describe(raised).partition(": ")[2]
    error._exception, error.__cause__ = exceptions.pack(raised, codec), raised
    return error


def _divergence(
    step: int,
    call: Any,
    recorded: Outcome,
    outcome: Outcome,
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
