"""The way from a proxy to the object that it stands for. Every integration's attributes and methods go through here.

A plain result is a copy. Anything else stays in the worker, and a `Remote` stands for it.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from isolate._client.lowlevel import BaseSession, Session, drive, driver_of
from isolate._objects.remote import Proxy, Remote, link_of, path_of, remote_class
from isolate._protocol.messages import Filled, Instance, Reference
from isolate._values import writes
from isolate._values.exceptions import original
from isolate._values.writes import PLAIN
from isolate.errors import EncodeError, EnvError, IsolateError

_IDLE_SECONDS = 5.0


class Link:
    """For an isolated object. An integration overrides what its library means differently."""

    #: Does a reference keep to its object? If not, it is a path, and follows whatever a reset puts there.
    holds = True

    def __init__(self, session: BaseSession) -> None:
        self.session: Any = session
        self.driver = driver_of(session)
        self.awaited = not isinstance(session, Session)
        self._episode_id = session.episode_id
        self._remotes: weakref.WeakValueDictionary[str, Remote] = weakref.WeakValueDictionary()
        self._released: set[int] = set()
        self._thread = _Thread()

    def __deepcopy__(self, memo: dict[int, Any]) -> Link:
        return type(self)(copy.deepcopy(self.session, memo))

    # What differs between libraries

    def lasts(self, path: str, *, setting: bool) -> bool:
        """Is this assignment or call meant to outlast resets? A reference is of one episode."""
        return setting and not path.startswith("#")

    def raisable(self, error: EnvError) -> BaseException:
        return original(error, self.driver.codec)

    async def before_call(self) -> None:
        """An object that is used with no `reset` is in an episode all the same, which began with its construction."""
        if self.driver.episode_id is None and not self.driver.running:
            await self.driver.reset(None, None, {}, reseed=False)
            self._episode_id = self.driver.episode_id

    # Ways to wait

    def run(self, work: Callable[..., Coroutine[Any, Any, Any]], /, *args: Any) -> Any:
        """Run this in the session's turn. An awaited link returns something to await."""
        if self.awaited:
            return self._run_awaited(work, args)
        try:
            with self.driver.turn:
                return drive(work(*args))
        except EnvError as error:
            raised = self.raisable(error)
        raise raised

    def in_thread(self, work: Callable[[], Any]) -> Awaitable[Any]:
        """For an async method of a blocking link, which has to work on any loop."""
        return asyncio.wrap_future(self._thread.submit(functools.partial(_without_stop_iteration, work)))

    def start_in_thread(self, work: Callable[[], Any]) -> Future[Any]:
        return self._thread.submit(work)

    async def _run_awaited(self, work: Callable[..., Coroutine[Any, Any, Any]], args: tuple[Any, ...]) -> Any:
        try:
            async with self.driver.turn:
                return await work(*args)
        except EnvError as error:
            raised = self.raisable(error)
        raise raised  # Python makes a `RuntimeError` of a `StopIteration`, with that as its cause

    # Operations. Each returns its result, or for an awaited link something to await.

    def get(self, owner: object, path: str) -> Any:
        return self.run(self._get, owner, path)

    def set(self, path: str, value: object, *, delete: bool = False) -> Any:
        return self.run(self._set, path, value, delete)

    def call(self, owner: object, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run(self.invoke, owner, path, args, kwargs)

    def step(self, action: object) -> Any:
        """Only for a blocking link."""
        try:
            return self.session.step(action)
        except EnvError as error:
            raised = self.raisable(error)
        raise raised

    def reset(self, owner: object, seed: int | None, envelope: dict[str, Any]) -> Any:
        return self.run(self.begin, owner, seed, envelope)

    async def begin(self, owner: object, seed: int | None, envelope: dict[str, Any]) -> Any:
        goes_on = seed is None and self.driver.running and self.driver.episode_id is not None  # as the original
        return self._result(owner, (await self.driver.reset(seed, None, envelope, reseed=not goes_on)).observation)

    def check_current(self, remote: Remote) -> None:
        path = path_of(remote)
        if path[0] == "#" and self._current().get(path) is not remote:
            raise ReferenceError(
                f"This {type(remote).__name__} is of an episode that has been reset or restored since. Get it again."
            )

    async def _get(self, owner: object, path: str) -> Any:
        probe = functools.partial(self.driver.probe, path, references=True)
        kind, value = await probe()
        if kind == "reference" and self.holds and not value.number:
            kind, value = await probe(journaled=True)
        if kind == "missing":
            raise AttributeError(value)
        if kind == "callable":
            return self.method(owner, path, is_async=value)
        if kind == "reference":
            return self._remote(owner, value, path)
        if kind == "fresh":
            return value
        return owner if value is Instance.ITSELF else self.watch(path, value)

    def watch(self, path: str, value: object) -> Any:
        return self.driver.watch(path, value, lasting=self.lasts(path, setting=True))

    def method(self, owner: object, path: str, *, is_async: bool) -> Callable[..., Any]:
        def blocking(*args: Any, **kwargs: Any) -> Any:
            return self.call(owner, path, args, kwargs)

        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            return await self.in_thread(functools.partial(self.call, owner, path, args, kwargs))

        return awaitable if is_async and not self.awaited else blocking

    async def _set(self, path: str, value: object, delete: bool) -> None:
        await self._catch_up()
        lasting = self.lasts(path, setting=True) and not (isinstance(value, Remote) and path_of(value).startswith("#"))
        await self.driver.set(path, self._sendable(value), lasting=lasting, delete=delete)

    async def invoke(self, owner: object, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.driver.episode_id is None:
            await self.before_call()
        if self._released:
            await self._catch_up()
        args, kwargs = self._arguments(args, kwargs)
        lasting = self.lasts(path, setting=False)
        result = await self.driver.invoke(path, args, kwargs, lasting=lasting, references=True)
        return result if type(result) in PLAIN else self._result(owner, _after_filling(result, args, kwargs))

    async def _catch_up(self) -> None:
        self._current()
        if numbers := sorted(self._released):
            self._released.difference_update(numbers)
            with contextlib.suppress(IsolateError):  # the call that follows will say what is wrong
                await self.driver.invoke("@drop", tuple(numbers))

    def _current(self) -> weakref.WeakValueDictionary[str, Remote]:
        """Return the references that are still good."""
        if self._episode_id != self.driver.episode_id:
            self._episode_id, self._remotes, self._released = self.driver.episode_id, type(self._remotes)(), set()
        return self._remotes

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if PLAIN.issuperset(map(type, args)) and PLAIN.issuperset(map(type, kwargs.values())):
            return args, kwargs
        return tuple(map(self._sendable, args)), {name: self._sendable(value) for name, value in kwargs.items()}

    def _sendable(self, value: object) -> Any:
        if not issubclass(type(value), Proxy):
            return value
        if link_of(value) is not self:
            raise EncodeError(
                f"A {type(value).__name__} of another session can't be passed to this one. Pass its data."
            )
        if not isinstance(value, Remote):
            return Instance.ITSELF
        self.check_current(value)
        path = path_of(value)
        return Reference(int(path[1:]), "", ()) if path[0] == "#" else Reference(0, path, ())

    def _result(self, owner: object, result: object) -> Any:
        if type(result) is Instance:
            return owner if result is Instance.ITSELF else NotImplemented
        return self._remote(owner, result, "") if type(result) is Reference else result

    def _remote(self, owner: object, reference: Reference, path: str) -> Remote:
        kind = remote_class(reference.kind, reference.methods, self.awaited)
        if not reference.number:
            return kind(self, path, owner)
        remotes, released, path = self._current(), self._released, f"#{reference.number}"
        if (remote := remotes.get(path)) is None:
            remotes[path] = remote = kind(self, path, owner)
            weakref.finalize(remote, released.add, reference.number).atexit = False
        released.discard(reference.number)
        return remote


def _after_filling(result: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Write into the caller's arguments what the method has written into its copies of them."""
    if type(result) is not Filled:
        return result
    writes.apply(writes.arguments_of(args, kwargs), result.arrays)
    return result.result


class _Thread:
    """Does work in order. It starts on demand, ends when it is idle, and never keeps the program from exiting."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        with self._lock:
            self._work.put((future := Future[Any](), work))
            if not self._running:
                threading.Thread(target=self._serve, name="isolate-object", daemon=True).start()
                self._running = True
        return future

    def _serve(self) -> None:
        while True:
            try:
                _do(*self._work.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._work.empty():
                        self._running = False
                        return


def _do(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def _without_stop_iteration(work: Callable[[], Any]) -> Any:
    """A coroutine can't raise that."""
    try:
        return work()
    except StopIteration as error:
        raise RuntimeError(str(error)) from error
