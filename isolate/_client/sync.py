"""The blocking client."""

from __future__ import annotations

import os
import threading
from _thread import LockType
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Self, TypeVar

from isolate._client.core import Core
from isolate._client.hub import PATIENCE, Hub, RemoteHub
from isolate._client.shell import ClientView, EmbeddedView, SessionView
from isolate._client.transport.waiting import BLOCKING, drive, drive_all
from isolate._spec import EnvLike, Episode, Spec, Step, as_spec
from isolate.errors import IsolateError

T = TypeVar("T")


class Session(SessionView):
    """One environment, in a process of its own. Threads may share it, and take turns."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = threading.Lock()

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Step:
        """Start an episode. With no seed it draws one, which the step reports. `kwargs` go to the environment."""
        return self._run(self._core.reset, seed, episode_id, kwargs)

    def step(self, action: Any, timeout: float | None = None) -> Step:
        """Take one action. `timeout` overrides the spec's."""
        return self._run(self._core.step, action, timeout)

    def get(self, path: str) -> Any:
        """Return a copy of what a dotted path such as `state.game_state` leads to."""
        return self._run(self._core.get, path)

    def set(self, path: str, value: Any) -> None:
        self._run(self._core.set, path, value)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._core.invoke, path, args, kwargs)

    def fork(self, n: int = 1) -> list[Session]:
        """Return `n` independent copies at this step, random streams included."""
        return [Session(core) for core in self._run(self._core.fork, n)]

    def output(self) -> str:
        """Return the last 8 KiB that the worker has printed. It doesn't wait for another thread's call."""
        return drive(self._core.output())

    def close(self) -> None:
        """End the worker, even in the middle of another thread's call."""
        drive(self._core.close())

    def __deepcopy__(self, memo: object) -> Session:
        """A copy is a fork, so that the faces can be copied as the environments that they stand for can."""
        return self.fork()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run(self, method: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        if self._core.state == "closed":  # in a fork of the host, the lock's holder may not exist
            return drive(method(*args))
        with self._lock:
            return drive(method(*args))


class Client(ClientView):
    """A thread-safe client of a broker, as `connect` returns it."""

    def open(self, env: EnvLike) -> Session:
        """Build the environment in a new worker, or raise `SpecError`."""
        return Session(drive(Core.open(self._hub, BLOCKING, self._hub.recipe(as_spec(env)))))

    def attach(self, episode_id: str) -> Session:
        """Take over a live episode, or revive one from its journal."""
        return Session(drive(Core.attach(self._hub, BLOCKING, episode_id)))

    def step_many(self, pairs: Iterable[tuple[Session, Any]]) -> list[Step | IsolateError]:
        """Step in parallel. Return a `Step` or an error for each pair, in order."""
        results: list[Step | IsolateError] = []
        batch: dict[Session, Any] = {}

        def calls() -> list[Coroutine[Any, Any, Step]]:
            return [session._core.step(action) for session, action in batch.items()]

        for session, action in pairs:
            if session in batch:  # its second action waits for its first
                results += together(batch, calls)
                batch.clear()
            batch[session] = action
        return results + together(batch, calls)

    def episodes(self, *, memory: bool = False) -> list[Episode]:
        """List the live episodes. Measuring their `memory` takes a millisecond or two for each."""
        return drive(self._hub.episodes(BLOCKING, memory=memory))

    def close(self) -> None:
        """Close this client's sessions, and its broker if that is its own."""
        self._hub.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Runtime(EmbeddedView, Client):
    """Starts a private broker, and is a client of it. `docs/api.md` explains the options."""

    def _created(self) -> None:
        self._hub.start()


def open_many(hub: Hub, spec: Spec, count: int) -> list[Session]:
    """Open sessions side by side: all of them, or none."""
    recipe = hub.recipe(spec)
    opened = drive_all([Core.open(hub, BLOCKING, recipe) for _ in range(count)])
    if any(isinstance(core, IsolateError) for core in opened):
        drive_all([core.close() for core in opened if isinstance(core, Core)])
    return [Session(core) for core in succeeded(opened)]


def succeeded(results: list[T | IsolateError]) -> list[T]:
    for result in results:
        if isinstance(result, IsolateError):
            raise result
    return results  # type: ignore[return-value]


def connect(
    address: str | None = None, key: str | os.PathLike[str] | None = None, *, timeout: float = PATIENCE
) -> Client:
    """Return a client of a running broker: at `address`, at `ISOLATE_ADDRESS`, or this user's own.

    `key` is a file from `isolate keygen`. A call raises `BrokerUnavailable` once the broker has been silent
    for `timeout` seconds.
    """
    hub = RemoteHub(address, key, timeout)
    hub.start()
    return Client(hub)


def together(
    sessions: Iterable[Session], calls: Callable[[], Sequence[Coroutine[Any, Any, T]]]
) -> list[T | IsolateError]:
    """Make a call on each of these sessions, all at once. One order of locking rules out a deadlock."""
    locks = [session._lock for session in sorted(sessions, key=id) if session._core.state != "closed"]
    # Taking the locks and freeing them are one call into C each, which Ctrl-C can't leave half noted or half done.
    held: list[LockType] = []
    releases = map(LockType.release, held)
    try:
        held.extend(filter(LockType.acquire, locks))
        return drive_all(calls())
    finally:
        any(releases)
