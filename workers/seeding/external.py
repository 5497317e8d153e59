"""The functions of a spec's `external`: what they give is journaled, and a replay gets it without calling them."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import json
import pkgutil
import random
import sys
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from isolate._journal import External, digest
from isolate._protocol.failures import describe, error_of, failure_of
from isolate._protocol.messages import Failure
from isolate._values import exceptions
from isolate._values.codec import Codec
from isolate._values.signatures import signature_of
from isolate.errors import EncodeError, EnvError, IsolateError, ReplayDiverged, SpecError

from ..running.modules import replace_everywhere
from . import entropy

_KEYS = ("api_key", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")  # a replay needs none
_DEEPEST = 32
_codec = Codec(local=True, in_worker=True)

#: What has yet to be journaled, since there is no journal until the first call.
unwritten: list[External] = []
#: Gets each result as soon as there is one.
on_result: Callable[[External], None] = unwritten.append
#: In a replay: the results that are yet to be asked for, by name and arguments.
recorded: dict[tuple[str, int], collections.deque[External]] | None = None
_problem: IsolateError | None = None
_taken_over: set[Any] = set()


def take_over(names: Sequence[str]) -> None:
    for name in names:
        owner, attribute, function = _find(name)
        if function not in _taken_over:
            stand_in = _StandIn(name, function, is_method=isinstance(owner, type) and _takes_self(owner, attribute))
            if isinstance(function, types.FunctionType):
                _redirect(function, stand_in)
                _taken_over.add(function)
            else:
                _taken_over.add(replacement := lambda *args, _call=stand_in, **kwargs: _call(args, kwargs))
                replace_everywhere(function, replacement)
                setattr(owner, attribute, replacement)


def expect(record: External) -> None:
    assert recorded is not None
    recorded.setdefault((record.name, record.arguments), collections.deque()).append(record)


def raise_problem() -> None:
    """After a call: raise what went wrong in it, since the environment may well have caught that."""
    global _problem
    problem, _problem = _problem, None
    if problem is not None:
        raise problem


class _StandIn:
    def __init__(self, name: str, function: Any, *, is_method: bool) -> None:
        self._name = name
        self._function = _copy_of(function) if isinstance(function, types.FunctionType) else function
        self._skipped = int(is_method)  # a client has keys and connections, and says nothing about the request

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if entropy.outside.get():
            return self._function(*args, **kwargs)
        asked = [args[self._skipped :], {name: value for name, value in kwargs.items() if name not in _KEYS}]
        key = digest(json.dumps(_outline(asked, _DEEPEST)).encode())
        if recorded is not None:
            return self._replayed(key)
        try:
            with _outside():
                result = self._function(*args, **kwargs)
        except Exception as error:
            self._note(key, error, raised=True, awaited=False)
            raise
        return self._awaited(key, result) if inspect.isawaitable(result) else self._note(key, result, awaited=False)

    async def _awaited(self, key: int, awaitable: Awaitable[Any]) -> Any:
        try:
            result = await _each_turn_outside(awaitable)
        except Exception as error:
            self._note(key, error, raised=True, awaited=True)
            raise
        return self._note(key, result, awaited=True)

    def _note(self, key: int, result: Any, *, awaited: bool, raised: bool = False) -> Any:
        try:
            if isinstance(result, Iterator | AsyncIterator):
                raise EncodeError("it is a stream. Ask for the whole answer at once")
            with _outside():
                data = _packed(result) if raised else bytes(_codec.encode(result, "it"))
                _codec.decode(data) if not raised else None
            on_result(External(self._name, key, raised, data, awaited))
        except (EncodeError, OSError) as error:
            raise _sticky(EncodeError(f"What {self._name} gave can't be journaled: {error}")) from None
        return result

    def _replayed(self, key: int) -> Any:
        if not (waiting := (recorded or {}).get((self._name, key))):
            error = ReplayDiverged(f"{self._name} was called with other arguments than before, or more often.")
            error.field = "external"
            raise _sticky(error)
        record = waiting.popleft()

        def give() -> Any:
            with _outside():
                result = _unpacked(record.result) if record.raised else _codec.decode(record.result)
            if record.raised:
                raise result
            return result

        async def give_later() -> Any:
            return give()

        return give_later() if record.awaited else give()


@contextlib.contextmanager
def _outside() -> Iterator[None]:
    """A client draws random numbers for its retries, and a replay wouldn't."""
    states, token = (random.getstate(), np.random.get_state()), entropy.outside.set(True)
    try:
        yield
    finally:
        entropy.outside.reset(token)
        random.setstate(states[0])
        np.random.set_state(states[1])


@types.coroutine
def _each_turn_outside(awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Other tasks run between its turns, and their draws are to count."""

    async def whole() -> Any:
        return await awaitable

    coroutine = whole()
    resume: Any = coroutine.send
    value: Any = None
    while True:
        try:
            with _outside():
                waited_for = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = coroutine.send, (yield waited_for)
        except BaseException as error:
            resume, value = coroutine.throw, error


def _sticky(error: IsolateError) -> IsolateError:
    global _problem
    _problem = _problem or error
    return error


def _packed(raised: BaseException) -> bytes:
    error = exceptions.as_env_error("", raised, _codec, plain=True)
    error.__cause__ = None
    return msgspec.msgpack.encode(failure_of(error))


def _unpacked(data: bytes) -> BaseException:
    error = error_of(msgspec.msgpack.decode(data, type=Failure))
    assert isinstance(error, EnvError)
    return exceptions.original(error, _codec)


def _outline(value: Any, depth: int) -> Any:
    """Return what tells one request from another, in a form that is the same in every process."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray | np.ndarray | np.generic):
        return digest(_codec.encode(value))
    if not depth or isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", None)
    if isinstance(value, Mapping):
        return [[_outline(key, depth - 1), _outline(item, depth - 1)] for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return [_outline(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_outline(item, depth - 1)) for item in value)
    text = repr(value)  # of a date, a path, a record or a model. Anything that shows its address is a mere handle
    return type(value).__name__ if " at 0x" in text else text


def _find(name: str) -> tuple[Any, str, Any]:
    parent, _, attribute = name.rpartition(".")
    try:
        if parent == "__main__" and not hasattr(sys.modules[parent], attribute):  # it came with the script's class
            functions = (each for each in gc.get_objects() if type(each) is types.FunctionType)
            return None, "", next(each for each in functions if (each.__module__, each.__name__) == (parent, attribute))
        found = getattr(owner := pkgutil.resolve_name(parent), attribute)
    except Exception as error:
        raise SpecError(f"external names {name!r}, which can't be found: {describe(error)}.") from None
    if isinstance(found, type) or not callable(found):
        raise SpecError(f"external names {name!r}, which is a {type(found).__name__} and not a function.")
    if inspect.ismethod(found):
        return (type(found.__self__) if not isinstance(owner, type) else owner), attribute, found.__func__
    return owner, attribute, found


def _takes_self(owner: type, attribute: str) -> bool:
    return not isinstance(inspect.getattr_static(owner, attribute, None), staticmethod)


def _copy_of(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _redirect(function: types.FunctionType, stand_in: _StandIn) -> None:
    """Give the function other code, so that it makes no difference who has imported it, or under what name."""
    with contextlib.suppress(TypeError, ValueError):
        vars(function)["__signature__"] = signature_of(function)
    cells = [f"_{number}" for number in range(len(function.__code__.co_freevars))]  # it must have as many
    kind, verb = ("async def", "await") if inspect.iscoroutinefunction(function) else ("def", "")
    source = (
        f"def outer({', '.join(cells)}):\n"
        f"    {kind} external(*args, **kwargs):\n"
        f"        lambda: [{', '.join(cells)}]\n"
        f"        return {verb} 'stand-in'.__call__(args, kwargs)\n"
        f"    return external"
    )
    exec(source, space := dict[str, Any]())
    code = space["outer"](*cells).__code__
    function.__code__ = code.replace(
        co_consts=tuple(stand_in if each == "stand-in" else each for each in code.co_consts)
    )
