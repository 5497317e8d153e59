"""Executes calls on one environment. Each gives an answer for the caller and an outcome for the journal."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable
from os import getpid
from typing import Any

from isolate._journal import Outcome, digest
from isolate._protocol.failures import describe, failure_of
from isolate._protocol.messages import (
    NOTHING,
    RESETS,
    AnyCall,
    Failed,
    Get,
    Invoke,
    Position,
    Reset,
    Returned,
    Set,
    StepCall,
    Stepped,
    Tag,
    UnseededReset,
)
from isolate._values import exceptions
from isolate._values.codec import Codec, undecodable
from isolate._values.fingerprint import without_durations
from isolate.errors import EncodeError, EpisodeOver, NotAllowed, ReplayDiverged, SpecError
from isolate.plugins import Adapter, Transition

from ..confining import sandbox
from ..interpreter import notices, own_forks
from ..seeding import external, generators
from . import families, inspection
from .attributes import Attributes
from .builder import Builder

Result = tuple[Stepped | Returned | Failed, Outcome]

_SHOWS = ("__str__", "__hash__")
_CODECS = {local: Codec(local=local, in_worker=True) for local in (False, True)}


class Executor:
    def __init__(self, builder: Builder, adapter: Adapter, *, local: bool) -> None:
        self.codec = _CODECS[local]
        self.seedable = not any(channel.refuses(adapter.env) for channel in families.channels_of(adapter.env))
        #: For a debugger: gets what the environment raises.
        self.on_error: Callable[[BaseException], None] = lambda error: None
        self._builder = builder
        self.start_afresh(adapter)

    def start_afresh(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.seq = 0
        self.index = 0
        self.over = True
        self.episode_id: str | None = None
        self.seed: int | None = None
        self.last: Stepped | None = None
        self._unseeded_resets = 0
        self._attributes: Attributes | None = None
        self._unreached: inspection.OwnGenerators | None = None  # until one of them has been drawn from
        self._step_environment = self._surrounded(adapter.step)

    @property
    def attributes(self) -> Attributes:
        if self._attributes is None:
            self._attributes = Attributes(self.adapter, self.codec, self._builder.spec.target, self._suggest)
        return self._attributes

    @property
    def mutated_by_caller(self) -> bool:
        return self._attributes is not None and self._attributes.mutated_by_caller

    @property
    def may_have_changed_shared_state(self) -> bool:
        return self._attributes is not None and self._attributes.reached_deep

    def position(self) -> Position:
        return Position(self.seq, self.episode_id, self.seed, self.last)

    def change_holder(self, episode_id: str | None, *, local: bool) -> None:
        self.episode_id = episode_id or None
        self.codec = self.attributes.codec = _CODECS[local]

    def step(self, call: StepCall) -> Result:
        """Like `argument`, this raises only if nothing has been executed."""
        if self.over and not (self.last and self.mutated_by_caller):  # a caller may have put an earlier state back
            raise EpisodeOver("It has ended. Call reset() to start another.")
        try:
            action = self.codec.unpack(call.action)
        except Exception as error:
            raise undecodable(error) from error
        self.seq += 1
        try:
            return self._stepped(self._step_environment(action), self.index + 1, call.extra_query)
        except BaseException as error:
            return self._failed(call, error)

    def invoke(self, call: Invoke) -> Result:
        """Like `step`, this raises only if nothing has been executed."""
        arguments = self.codec.decode(call.arguments)
        self.seq += 1
        try:
            invoke = self.attributes.invoke  # our own housekeeping is to leave even the clock alone
            value = (invoke if call.path == "@drop" else self._surrounded(invoke))(call, arguments)
        except BaseException as error:
            return self._failed(call, error)
        own_forks.end_here()
        if call.compare or call.read or (call.references and call.path.endswith(_SHOWS)):
            # Such a call is journaled for its effect: its value may be a time or an address.
            return Returned(self.seq, value), 0
        return Returned(self.seq, value), digest(value)

    def argument(self, call: AnyCall) -> Any:
        """Decode what comes with a reset or an assignment, ahead of whatever has to be prepared for it."""
        if isinstance(call, RESETS):
            return self.codec.decode(call.kwargs)
        return self.codec.decode(call.value) if type(call) is Set else None

    def execute(self, call: Any, argument: Any) -> Result:
        """Execute a call of any kind. What the environment raises is its answer, unless that is to end the worker."""
        kind = type(call)
        if kind is StepCall or kind is Invoke:
            return self.step(call) if kind is StepCall else self.invoke(call)
        if kind is not Get:
            self.seq += 1
        try:
            if kind is Set:
                value = self._surrounded(self.attributes.set)(call, argument)
            elif kind is Get:
                with generators.undisturbed() if self._builder.spec.external else contextlib.nullcontext():
                    value = self.attributes.get(call)  # a read isn't journaled, so neither is what it asks
            elif kind is Tag:
                value = NOTHING
            else:
                return self._reset_unseeded(argument) if kind is UnseededReset else self._reset(call, argument)
        except BaseException as error:
            return self._failed(call, error)
        own_forks.end_here()
        return Returned(self.seq, value), digest(value)

    def _surrounded(self, function: Callable[..., Any], *, ticks: bool = True) -> Callable[..., Any]:
        """Add what a `clock`, `external` and a generator of its own need around a call. Most need nothing."""
        clock = self._builder.clock
        if clock is None and self._unreached is None and not self._builder.spec.external:
            return function

        def surrounded(*args: Any) -> Any:
            if clock is not None:
                clock.tick() if ticks else clock.set(0)
            try:
                with external.call(str(self.seq)) if self._builder.spec.external else contextlib.nullcontext():
                    return function(*args)
            finally:
                if self._unreached is not None:
                    self._look_at_generators(self._unreached)

        return surrounded

    def _reset(self, call: Reset, kwargs: dict[str, Any]) -> Result:
        is_new = self.episode_id is None
        self.episode_id, self.seed, self._unseeded_resets = call.episode_id, call.seed, 0
        self.over, self.last = True, None
        for setting in call.settings:
            self.attributes.make_again(setting)
        if call.reseed:
            generators.seed_all(call.seed, "reset")
            if self._attributes is not None:
                self._attributes.release_all()
        if is_new and call.reseed and self._builder.renewal_unverified and not self._builder.spec.reuse_worker:
            self._unreached = inspection.OwnGenerators(self.adapter.env) or None
            self._step_environment = self._surrounded(self.adapter.step)
        return self._stepped(self._start(call.seed if call.reseed else None, call.seed, kwargs), 0, call.extra_query)

    def _look_at_generators(self, own: inspection.OwnGenerators) -> None:
        if (drawn := own.drawn_from()) is not None:
            notices.pending().unreached, self._unreached = drawn, None
            self._step_environment = self._surrounded(self.adapter.step)

    def _reset_unseeded(self, kwargs: dict[str, Any]) -> Result:
        # A simulator's own seed lasts for one game, so each later game gets one derived from the first.
        self._unseeded_resets += 1
        derived = None if self.seed is None else digest(b"%d/%d" % (self.seed, self._unseeded_resets)) % 2**31
        return self._stepped(self._start(None, derived, kwargs), 0, None)

    def _start(self, seed: int | None, native_seed: int | None, kwargs: dict[str, Any]) -> Any:
        self.over, self.index, self.last = True, 0, None
        reset = self._surrounded(families.reset, ticks=False)
        return reset(self.adapter, seed, native_seed, self.episode_id or "", kwargs)

    def _stepped(self, transition: Transition, index: int, extra_query: str | None) -> tuple[Stepped, Outcome]:
        if getpid() != own_forks.pid:
            own_forks.end_here()
        observation, reward, terminated, truncated, info = transition
        terminated, truncated = bool(terminated), bool(truncated)
        self.index = index
        self.over = over = terminated or truncated
        encode = self.codec.encode
        seen, earned, told = encode(observation, "observation"), encode(reward, "reward"), encode(info, "info")
        steady = told
        if over and generators.rules.ignores_durations and (without := without_durations(info)) is not info:
            steady = self.codec.encode(without, "info")
        extra = self.codec.encode(self.adapter.services()[extra_query](), extra_query) if extra_query else NOTHING
        self.last = last = Stepped(self.seq, index, seen, earned, terminated, truncated, told, extra)
        return last, (digest(seen), digest(earned), digest(steady), terminated, truncated)

    def _failed(self, call: AnyCall, error: BaseException) -> Result:
        """Return the answer for what a call has raised, or raise that again if it is to end the worker."""
        if isinstance(error, SystemExit):
            raise error
        own_forks.end_here(error)
        if isinstance(error, EncodeError | NotAllowed | ReplayDiverged):
            return Failed(self.seq, failure_of(error)), failure_of(error).kind
        if not (isinstance(error, Exception | asyncio.CancelledError) or type(call) is Invoke):
            raise error
        if isinstance(error, MemoryError) and self._builder.spec.memory_limit is not None:
            raise error
        self.on_error(error)
        text = f"The environment raised in {verb_of(call)}: {describe(error)}"
        if isinstance(call, RESETS) and (cure := sandbox.cure_for(error, surely=True)):
            (refusal := SpecError(f"{text}.{cure}")).__cause__ = error
            return Failed(self.seq, failure_of(refusal)), type(error).__name__
        if isinstance(call, RESETS) and (cure := sandbox.cure_for(error)):
            error.add_note(cure.strip())
        return Failed(self.seq, failure_of(exceptions.as_env_error(text, error, self.codec))), type(error).__name__

    def _suggest(self) -> Any:
        observation = None
        with contextlib.suppress(EncodeError):  # a class of the host's script has no name here
            observation = self.last and self.codec.decode(self.last.observation)
        return self.adapter.suggest(observation, random.Random(f"{self.seed}/{self.seq}"))


def verb_of(call: AnyCall) -> str:
    if isinstance(call, Reset | UnseededReset | StepCall):
        return "step" if isinstance(call, StepCall) else "reset"
    return repr(getattr(call, "path", "tag"))
