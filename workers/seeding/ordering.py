"""In a replay: gives each external call its own answer, in the order in which the answers first came."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from isolate._journal import External
from isolate.errors import ReplayDiverged

from .entropy import outside

#: How much longer than it first took an answer may wait for those that came ahead of it.
PATIENCE = 20.0

_KEY = "_isolate_lane"  # on the thread, since data in a `threading.local` would keep it from being ended
_lanes_of_tasks: weakref.WeakKeyDictionary[asyncio.Task[Any], _Lane] = weakref.WeakKeyDictionary()


class Recorded:
    def __init__(self) -> None:
        #: Once the replay is over, a call that was never answered is made for real.
        self.is_over = False
        self._unasked: dict[tuple[str, int], list[External]] = collections.defaultdict(list)
        self._known: set[int] = set()
        self._answers: dict[int, External] = {}  # that have yet to be given, in order
        self._lock = threading.Lock()

    def expect(self, record: External) -> None:
        with self._lock:
            if not record.number or record.number not in self._known:
                self._unasked[record.name, record.arguments].append(record)
            self._known.add(record.number)
            if record.number and record.result:
                self._answers[record.number] = record

    def claim(self, name: str, arguments: int, lane: str) -> External:
        """Return the first record of the call that this one stands for."""
        with self._lock:
            unasked = self._unasked.get((name, arguments))
            if not unasked:
                raise diverged(f"{name} was called with other arguments than before, or more often.")
            own = [each for each in unasked if each.lane == lane] or unasked
            if len({each.lane for each in own}) > 1:
                raise diverged(f"Threads or tasks called {name} with equal arguments, and they can't be told apart.")
            unasked.remove(record := min(own, key=lambda each: each.number))
            return record

    def answer(self, first: External, began: float, loop: asyncio.AbstractEventLoop | None) -> External | None:
        """Return the answer, if it is its turn. It takes as long as it did, unless nothing could tell."""
        if not first.number:
            return first
        if (record := self._answers.get(first.number)) is None:
            return None
        if (now := time.monotonic()) < (until := began + record.seconds) and not _is_alone(loop, until):
            return None
        with self._lock:
            if (ahead := next(iter(self._answers.values()))) is record:
                return self._answers.pop(record.number)
        if now > until + ahead.seconds + PATIENCE:
            raise diverged(f"{ahead.name} was called less often than before.")
        return None

    def left(self, *, between_calls: bool) -> External | None:
        """Return an answer that has yet to be given."""
        with self._lock:
            return next((each for each in self._answers.values() if each.between_calls or not between_calls), None)


def diverged(text: str) -> ReplayDiverged:
    error = ReplayDiverged(text)
    error.field = "external"
    return error


def _is_alone(loop: object, until: float) -> bool:
    """Is there no thread, task or timer of the environment's that could do anything by then?"""
    if threading.active_count() > 1:
        return False
    if loop is None:
        return True
    if not isinstance(loop, asyncio.selector_events.BaseSelectorEventLoop) or len(loop._selector.get_map()) > 1:  # type: ignore[attr-defined]
        return False
    handles = [*loop._ready, *(timer for timer in loop._scheduled if timer.when() <= until)]  # type: ignore[attr-defined]
    return all(each.cancelled() or each._context.get(outside) for each in handles)


@dataclass
class _Lane:
    """A thread, or a task of a pool or of asyncio, named by who started it, which is the same in a replay."""

    name: str
    started: collections.Counter[str] = field(default_factory=collections.Counter)


def current() -> str:
    return _current().name


def begin(name: str) -> None:
    """Count afresh for each call, so that a library's threads, which come and go, shift no later name."""
    vars(threading.main_thread())[_KEY] = _Lane(name)


@functools.cache
def take_over() -> None:
    submit, start = ThreadPoolExecutor.submit, threading.Thread.start
    create_task = asyncio.BaseEventLoop.create_task

    def create_in_lane(loop: asyncio.BaseEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
        lane = _next(getattr(coro, "__qualname__", "coroutine"))
        task = create_task(loop, coro, **options)
        if lane is not None:
            _lanes_of_tasks[task] = lane
        return task

    def submit_in_lane(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lane = _next("task")

        def task() -> Any:
            with _running(lane):
                return function(*args, **kwargs)

        return submit(pool, task)

    def start_in_lane(thread: threading.Thread) -> None:
        kind = getattr(thread, "_target", None) or type(thread)
        vars(thread)[_KEY] = _next(getattr(kind, "__qualname__", "thread"))
        start(thread)

    ThreadPoolExecutor.submit, threading.Thread.start = submit_in_lane, start_in_lane  # type: ignore[method-assign, assignment]
    asyncio.BaseEventLoop.create_task = create_in_lane  # type: ignore[method-assign, assignment]


def _current() -> _Lane:
    if asyncio._get_running_loop() and (task := asyncio.current_task()) and task in _lanes_of_tasks:
        return _lanes_of_tasks[task]
    return vars(threading.current_thread()).get(_KEY) or _Lane("")


def _next(kind: str) -> _Lane | None:
    """What an external function starts has none, since a replay won't start it."""
    if outside.get():
        return None
    (parent := _current()).started[kind] += 1
    return _Lane(f"{parent.name}/{kind}{parent.started[kind]}")


@contextlib.contextmanager
def _running(lane: _Lane | None) -> Iterator[None]:
    vars(threading.current_thread())[_KEY], token = lane, outside.set(lane is None)
    try:
        yield
    finally:
        outside.reset(token)
