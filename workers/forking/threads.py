"""Idle threads of the kinds that are started on demand. No thread survives a fork, so these are ended before it."""

from __future__ import annotations

import asyncio
import concurrent.futures.thread
import contextlib
import contextvars
import decimal
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from isolate._system import system
from isolate.plugins import Adapter, Resource

from ..interpreter import heap, modules
from ..seeding import entropy
from .blockers import Blocker

_MOMENT = 0.25  # for a thread that has done its work to say so, or to end
_PATIENCE = 10.0  # for one that is only on its way back to its queue, or out, on a busy machine
_OF_ANYIO = "anyio._backends._asyncio.WorkerThread"
_PLUMBING = ("threading", "queue", "concurrent.futures", "asyncio", "anyio", "_weakrefset", "weakref", "tqdm._monitor")


class IdleThreads(Resource):
    def __init__(self, adapter: Adapter, *, patient: bool) -> None:
        super().__init__(adapter)
        self._moment = _MOMENT if patient else 0.0

    def prepare(self, files: Collection[int]) -> Collection[int]:
        if system.thread_count() == 1:
            return ()
        started = time.monotonic()
        while busy := [each for each in _others() if not _is_idle(each)]:
            if time.monotonic() - started > (_PATIENCE if all(map(_is_on_its_way, busy)) else self._moment):
                raise Blocker(f"runs the thread {busy[0].name!r}")
            time.sleep(0.0005)
        if idle := _others():
            _check_locals(idle[0])
            _check_databases(idle[0])
            _check_idents(idle)
            for pool in (pools := {pool for each in idle if (pool := _pool_of(each))}):
                _check_pool(pool)
            for pool in pools:
                _end_pool(pool)
            for thread in idle:
                _end(thread)
        # Python is done with a thread a little before the system is.
        _wait_until(lambda: system.thread_count() == 1, _PATIENCE if idle else self._moment)
        return ()


def _others() -> list[Any]:
    return [each for each in threading.enumerate() if each is not threading.current_thread()]


def _kind_of(thread: threading.Thread) -> str:
    target = getattr(thread, "_target", None) or type(thread)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _pool_of(thread: threading.Thread) -> Any:
    arguments = getattr(thread, "_args", None)
    return arguments[0]() if arguments and _kind_of(thread) == "concurrent.futures.thread._worker" else None


def _modules_in(thread: Any) -> list[str]:
    """Name the module of each function that it is in, innermost first."""
    frame, names = sys._current_frames().get(thread.ident), []
    while frame is not None:
        names.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}")
        frame = frame.f_back
    return names


def _is_idle(thread: Any) -> bool:
    stack = _modules_in(thread)
    if pool := _pool_of(thread):
        return stack[:1] == ["concurrent.futures.thread._worker"] and pool._work_queue.empty() and not pool._shutdown
    if _kind_of(thread) == _OF_ANYIO:
        is_stopping = getattr(thread, "pool", thread).stopping  # since anyio 4.17, its threads have one pool
        return "queue.get" in stack and thread.queue.empty() and _is_on_its_way(thread) and not is_stopping
    return _kind_of(thread) == "tqdm._monitor.TMonitor"


def _is_on_its_way(thread: threading.Thread) -> bool:
    """Is it of a kind that we know, and in none of the environment's own code?"""
    stack = _modules_in(thread)
    if stack[:1] == ["concurrent.futures.thread.run"]:  # the task is a function of C's
        return False
    return _kind_of(thread).startswith(_PLUMBING[2:]) and all(each.startswith(_PLUMBING) for each in stack)


def _check_locals(thread: threading.Thread) -> None:
    """What a thread has put in a `threading.local` would end with it."""
    harmless = [getattr(sys.modules.get("anyio._core._eventloop"), "threadlocals", None)]
    for local in heap.instances(threading.local):
        if type(local).__module__.startswith(("asyncio", "sniffio")) or any(local is each for each in harmless):
            continue
        tables = (each for each in gc.get_referents(local) if type(each) is dict)
        spaces = [space for table in tables for space in table.values() if type(space) is dict and space]
        if len(spaces) > bool(spaces and vars(local)):
            raise Blocker(f"keeps thread-local data in an idle thread such as {thread.name!r}")


def _check_idents(idle: list[Any]) -> None:
    """A thread that is started later has another ident, or the one that another thread had."""
    idents = {key for thread in idle for key in (thread.ident, thread, weakref.ref(thread))}
    of_pools = [vars(threading)["_active"], vars(concurrent.futures.thread)["_threads_queues"].data]
    of_pools += (each.pool.idle_workers for each in idle if _kind_of(each) == _OF_ANYIO and hasattr(each, "pool"))
    held = gc.get_referents(*(everything := gc.get_objects()))  # the collector doesn't track a dict of numbers
    held += [value for module in modules.users_own() for value in vars(module).values()]
    for table in (each for each in (*everything, *held) if issubclass(type(each), dict)):
        if not dict.keys(table).isdisjoint(idents) and not any(table is each for each in of_pools):
            raise Blocker(f"keeps data under the ident of an idle thread such as {idle[0].name!r}, or under the thread")


def _check_databases(thread: threading.Thread) -> None:
    """A connection works only in the thread that made it, and one that is started later is another."""
    if (sqlite := sys.modules.get("_sqlite3")) is not None:
        for connection in heap.instances(sqlite.Connection):
            with contextlib.suppress(sqlite.ProgrammingError):  # the connection is closed
                _ = connection.total_changes
                try:
                    connection.getlimit(0)
                except sqlite.ProgrammingError:
                    raise Blocker(f"has a database that belongs to an idle thread such as {thread.name!r}") from None


def _check_pool(pool: ThreadPoolExecutor) -> None:
    """Ask each of its threads what it has that a new one wouldn't."""
    name = next(iter(pool._threads)).name
    context = pool._create_worker_context() if hasattr(pool, "_create_worker_context") else None  # since Python 3.14
    if getattr(pool, "_initializer", None) or getattr(context, "initializer", None):
        raise Blocker(f"has the idle thread {name!r}, whose pool would run its initializer again")
    together = threading.Barrier(len(pool._threads), timeout=_PATIENCE)
    most, pool._max_workers = pool._max_workers, together.parties
    token = entropy.outside.set(True)  # these tasks are none of the environment's
    try:
        asked = [ThreadPoolExecutor.submit(pool, _own_state, together) for _ in range(together.parties)]
        found = [each.result(_PATIENCE) for each in asked]
    finally:
        pool._max_workers = most
        entropy.outside.reset(token)
    for state in filter(None, found):
        raise Blocker(f"keeps {state} in an idle thread such as {name!r}")


def _own_state(together: threading.Barrier) -> str | None:
    together.wait()
    for name in vars(threading.current_thread()):
        if not name.startswith("_"):
            return f"the attribute {name!r}"
    for variable, value in contextvars.copy_context().items():
        if variable is not entropy.outside and not (isinstance(value, decimal.Context) and _is_usual(value)):
            return f"the context variable {variable.name!r}"
    policy = getattr(asyncio.events, "_event_loop_policy", None)
    if getattr(getattr(policy, "_local", None), "_loop", None) is not None:
        return "an event loop"
    return None if "torch" not in sys.modules or sys.modules["torch"].is_grad_enabled() else "a setting of torch's"


def _is_usual(context: decimal.Context) -> bool:
    names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")
    return all(getattr(context, name) == getattr(decimal.DefaultContext, name) for name in names)


def _end_pool(pool: Any) -> None:
    """End its threads, and leave it as if it had never started any."""
    pool._shutdown = True
    pool._work_queue.put(None)
    threads = list(pool._threads)
    _wait_until(lambda: not any(each.is_alive() for each in threads), _PATIENCE)
    pool._work_queue, pool._idle_semaphore = type(pool._work_queue)(), threading.Semaphore(0)
    pool._threads.clear()
    pool._shutdown = False


def _end(thread: Any) -> None:
    if _kind_of(thread) == "tqdm._monitor.TMonitor":
        thread.was_killed.set()
        thread.tqdm_cls.monitor = None
    elif _kind_of(thread) == _OF_ANYIO and hasattr(thread, "pool"):
        thread.queue.put(None)
    elif _kind_of(thread) == _OF_ANYIO:
        with contextlib.suppress(AttributeError):
            thread.root_task.remove_done_callback(thread.stop)
        thread.stop()


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.0001)
