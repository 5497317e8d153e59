"""The functions of a spec's `external`: what they give is journaled, and a replay gets it without calling them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import gc
import inspect
import json
import pkgutil
import sys
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from isolate._journal import External, digest
from isolate._protocol.failures import describe
from isolate._values.signatures import signature_of
from isolate.errors import EncodeError, IsolateError, ReplayDiverged, SpecError

from ..interpreter.modules import copy_of, replace_everywhere
from . import answers, generators, ordering
from .entropy import outside
from .ordering import PATIENCE, Recorded, diverged

_KEYS = ("api_key", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")  # a replay needs none
_DEEPEST = 32
_POLL = 0.001

#: What has yet to be journaled, since there is no journal until the first call.
unwritten: list[External] = []
#: Gets each result as soon as there is one.
on_result: Callable[[External], None] = unwritten.append
#: The calls that have begun and not ended, by their numbers.
under_way: dict[int, External] = {}

_recorded: Recorded | None = None  # in a replay
_unnoted: dict[int, External] = {}  # the calls under way of which there is no record yet
_held: list[External] = []  # answers that came between two calls, when the journal isn't a thread's to write
_in_call = False
_count = 0
_lock = threading.RLock()
_problem: IsolateError | None = None
_taken_over: set[Any] = set()


def take_over(names: Sequence[str]) -> None:
    for name in names:
        ordering.take_over()
        owner, attribute, function = _find(name)
        if function not in _taken_over:
            stand_in = _StandIn(name, function, is_method=isinstance(owner, type) and _takes_self(owner, attribute))
            if isinstance(function, types.FunctionType):
                _redirect(function, stand_in)
                _taken_over.add(function)
            else:
                _taken_over.add(replacement := lambda *args, _call=stand_in, **kwargs: _call(args, kwargs))
                for public in (each for each in dir(function) if not each.startswith("_")):
                    if inspect.isroutine(method := getattr(function, public, None)):  # such as `cache_clear`
                        setattr(replacement, public, method)
                replace_everywhere({function: replacement})
                setattr(owner, attribute, replacement)


@contextlib.contextmanager
def call(name: str) -> Iterator[None]:
    """Around a call of the environment. It raises what went wrong in it, since the environment may have caught that."""
    global _in_call, _problem
    ordering.begin(name)
    with _lock:
        _in_call = True
        while _held:
            _write(_held.pop(0))
    try:
        yield
    finally:
        with _lock:
            for number in list(_unnoted):
                _write(_unnoted.pop(number))
            _in_call, problem, _problem = False, _problem, None
        if problem is not None:
            raise problem


def begin_replay() -> None:
    global _recorded
    _recorded = _recorded or Recorded()


def expect(record: External) -> None:
    global _count
    assert _recorded is not None
    _count = max(_count, record.number)
    if record in _held:  # this process had it before it was paused
        _held.remove(record)
    else:
        _recorded.expect(record)


def catch_up(loop: asyncio.AbstractEventLoop | None, *, is_over: bool) -> None:
    """Let tasks and threads take the answers that they had by the next call, or by the end of the replay."""
    global _recorded
    assert _recorded is not None
    began = time.monotonic()
    while (record := _recorded.left(between_calls=not is_over)) is not None:
        if time.monotonic() > began + record.seconds + PATIENCE or (loop is None and threading.active_count() == 1):
            raise diverged(f"In the replay, {record.name} was called less often than before.")
        time.sleep(_POLL) if loop is None else loop.run_until_complete(asyncio.sleep(_POLL))
    if is_over:
        _recorded.is_over, _recorded = True, None


class _StandIn:
    def __init__(self, name: str, function: Any, *, is_method: bool) -> None:
        self._name = name
        self._function = (
            copy_of(function, function.__globals__) if isinstance(function, types.FunctionType) else function
        )
        self._skipped = int(is_method)  # a client has keys and connections, and says nothing about the request

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if outside.get():
            return self._function(*args, **kwargs)
        asked = [args[self._skipped :], {name: value for name, value in kwargs.items() if name not in _KEYS}]
        key = digest(json.dumps(_outline(asked, _DEEPEST)).encode())
        call = _Call(lambda: self._function(*args, **kwargs), args[0] if self._skipped and args else None)
        try:
            return (
                call.make(self._name, key)
                if (recorded := _recorded) is None
                else call.replay(recorded, self._name, key)
            )
        except ReplayDiverged as error:
            raise _sticky(error) from None


class _Call:
    def __init__(self, function: Callable[[], Any], owner: object) -> None:
        self._function, self._owner = function, owner
        self._began = time.monotonic()
        self._record: External

    def make(self, name: str, key: int) -> Any:
        global _count
        with _lock:
            _count += 1
            self._record = _unnoted[_count] = External(name, key, False, b"", False, _count, ordering.current())
        return self._live()

    def replay(self, recorded: Recorded, name: str, key: int) -> Any:
        if isinstance(_problem, ReplayDiverged):  # or each later call would wait its time for the same
            raise _problem
        self._record = first = recorded.claim(name, key, ordering.current())
        if first.awaited:
            return self._replay_later(recorded)
        with self._waiting():
            while (answer := recorded.answer(first, self._began, None)) is None and not recorded.is_over:
                if not first.result and threading.current_thread() is threading.main_thread():
                    time.sleep(first.seconds + PATIENCE)  # for the signal that ended it
                    raise diverged(f"{name} was interrupted, and in the replay it isn't.")
                time.sleep(_POLL)
        return self._live() if answer is None else self._give(answer)

    async def _replay_later(self, recorded: Recorded) -> Any:
        self._began, loop = time.monotonic(), asyncio._get_running_loop()
        try:
            with self._waiting():
                while (answer := recorded.answer(self._record, self._began, loop)) is None and not recorded.is_over:
                    await asyncio.sleep(_POLL)
        except ReplayDiverged as error:
            raise _sticky(error) from None
        return await self._live() if answer is None else self._give(answer)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        under_way[self._record.number], token = self._record, outside.set(True)
        try:
            yield
        finally:
            outside.reset(token)
            under_way.pop(self._record.number, None)

    def _give(self, record: External) -> Any:
        with generators.undisturbed():
            result = answers.unpacked(record, self._owner, lambda text: _sticky(diverged(text)))
        if record.raised:
            raise result
        return result

    def _live(self) -> Any:
        under_way[self._record.number] = self._record
        try:
            with generators.undisturbed():
                result = self._function()
        except BaseException as error:
            self._end(error, raised=True)
            raise
        if not inspect.isawaitable(result):
            return self._end(result, raised=False)
        self._record.awaited = True
        del under_way[self._record.number]  # the result may never be awaited
        return self._awaited(result)

    async def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        under_way[self._record.number], self._began, turns = self._record, time.monotonic(), [0]
        try:
            result = await _each_turn_outside(awaitable, turns)
        except BaseException as error:
            self._end(error, raised=True, overlapped=turns[0] > 1)
            raise
        return self._end(result, raised=False, overlapped=turns[0] > 1)

    def _end(self, result: object, *, raised: bool, overlapped: bool = True) -> Any:
        """A call that is cancelled has no answer. In a replay it waits until it is cancelled again."""
        record = replace(self._record, raised=raised, seconds=overlapped * (time.monotonic() - self._began))
        try:
            if not raised or isinstance(result, Exception | SystemExit):
                with generators.undisturbed():
                    record.result, record.pickled, result = answers.packed(result, raised=raised)
        except EncodeError as error:
            raise _sticky(EncodeError(f"What {record.name} gave can't be journaled: {error}")) from None
        finally:
            with _lock:
                under_way.pop(record.number, None)
                _unnoted.pop(record.number, None)
                record.between_calls = not _in_call
                _write(record) if _in_call else _held.append(record)
        return result


def _write(record: External) -> None:
    try:
        on_result(record)
    except OSError as error:
        _sticky(EncodeError(f"What {record.name} gave can't be journaled: {error}"))


@types.coroutine
def _each_turn_outside(awaitable: Awaitable[Any], turns: list[int]) -> Generator[Any, Any, Any]:
    """Other tasks run between its turns, and their draws are to count."""

    async def whole() -> Any:
        return await awaitable

    coroutine = whole()
    resume: Any = coroutine.send
    value: Any = None
    while True:
        try:
            turns[0] += 1
            with generators.undisturbed():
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


def _outline(value: object, depth: int) -> Any:
    """Return what tells one request from another, in a form that is the same in every process."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray | np.ndarray | np.generic):
        return digest(answers.codec.encode(value))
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
        # The function came with the script's class.
        if parent == "__main__" and not hasattr(sys.modules[parent], attribute):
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


def _redirect(function: types.FunctionType, stand_in: _StandIn) -> None:
    """Give the function other code, so that it makes no difference who has imported it, or under what name."""
    with contextlib.suppress(TypeError, ValueError):
        vars(function)["__signature__"] = signature_of(function)
    cells = [f"_{number}" for number in range(len(function.__code__.co_freevars))]  # the new code needs as many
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
