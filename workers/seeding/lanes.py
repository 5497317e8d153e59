"""Names each thread, and each task of a pool, by who started it. Unlike its timing, that is the same in a replay."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from .entropy import outside

_KEY = "_isolate_lane"  # on the thread, since data in a `threading.local` would keep it from being ended


@dataclass
class _Lane:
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


def _current() -> _Lane:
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
