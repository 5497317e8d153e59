"""`Session` and `Snapshot` as the blocking client has them, and the parts of them that the asyncio client shares."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from isolate._client.driver import Bookmark, Driver
from isolate._client.waiting import drive, drive_all
from isolate._spec import Step
from isolate.errors import ConfigError, IsolateError

T = TypeVar("T")


class BaseSession:
    """What doesn't wait, and so is the same in both clients."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def last(self) -> Step | None:
        """The latest step, also right after `attach` or `fork`. None before a reset."""
        return self._driver.last

    @property
    def episode_id(self) -> str | None:
        return self._driver.machine.episode_id

    @property
    def pid(self) -> int | None:
        """The worker's process id. It changes with each recovery, and with each reset that takes a new process."""
        return self._driver.machine.pid

    @property
    def journal(self) -> Path | None:
        """A file with the episode's calls so far, on the broker's machine."""
        path = self._driver.journal()
        return None if path is None else Path(path)

    @property
    def folder(self) -> Path | None:
        """The session's own files, on the broker's machine: its `private_cwd`, or else its temporary folder."""
        assigned = self._driver.assigned
        return Path(assigned.folder) if assigned and assigned.folder else None

    def __reduce__(self) -> NoReturn:
        raise TypeError("A session can't be pickled. Pass its episode_id, and attach() to that.")

    def __repr__(self) -> str:
        standing = self._driver.machine
        state = "closed" if standing.closed else standing.state
        return f"<Session of {self._driver.target}, episode {self.episode_id!r}, {state}>"


class BaseSnapshot:
    def __init__(self, position: Bookmark) -> None:
        self._position = position

    def __reduce__(self) -> NoReturn:
        raise TypeError("A snapshot can't be pickled: it belongs to the client that took it.")

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a snapshot never changes

    def __repr__(self) -> str:
        return f"<Snapshot of {self._position.spec.target}, after {self._position.history.calls} calls>"


def position_of(snapshot: object) -> Bookmark:
    if not isinstance(snapshot, BaseSnapshot):
        raise ConfigError(f"restore() takes what snapshot() has returned, not a {type(snapshot).__name__}.")
    return snapshot._position


class Snapshot(BaseSnapshot):
    """A session's position: its memory, its random streams and its own files. It is closed when it is collected."""

    def open(self) -> Session:
        """Return a new session at this position, even if the one that it was taken of has been closed."""
        return Session(drive(self._position.open()))

    def close(self) -> None:
        self._position.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Session(BaseSession):
    """One environment, in a process of its own. Threads may share it, and take turns."""

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Step:
        """Start an episode. With no seed it draws one, which the step reports. `kwargs` go to the environment."""
        return wait(self, Driver.reset, seed, episode_id, kwargs)

    def step(self, action: Any, timeout: float | None = None) -> Step:
        """Take one action. `timeout` overrides the spec's."""
        with self._driver.turn:
            return drive(self._driver.step(action, timeout))

    def get(self, path: str) -> Any:
        """Return a copy of what a dotted path such as `state.game_state` leads to."""
        return wait(self, Driver.get, path)

    def set(self, path: str, value: Any) -> None:
        wait(self, Driver.set, path, value)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return wait(self, Driver.invoke, path, args, kwargs)

    def tag(self, /, **tags: Any) -> None:
        """Attach JSON values, such as a group or a training step, to this episode, even after `close`."""
        wait(self, Driver.tag, tags)

    def fork(self, n: int = 1) -> list[Session]:
        """Return `n` independent copies at this step, random streams included."""
        return [Session(driver) for driver in wait(self, Driver.fork, n)]

    def snapshot(self) -> Snapshot:
        """Keep this position, to come back to as often as you like."""
        return Snapshot(wait(self, Driver.snapshot))

    def restore(self, snapshot: Snapshot) -> Step | None:
        """Go to a snapshot, earlier or later, and start a branch there. Return the step that it stood at."""
        return wait(self, Driver.restore, position_of(snapshot))

    def output(self) -> str:
        """Return the last 8 KiB that the worker has printed. It doesn't wait for another thread's call."""
        return drive(self._driver.output())

    def close(self) -> None:
        """Free the worker, even in the middle of another thread's call."""
        drive(self._driver.close())

    def __deepcopy__(self, memo: object) -> Session:
        """A copy is a fork, so that an integration can be copied as the environment that it stands for can."""
        return self.fork()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def wait(session: Session, call: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any) -> T:
    """Run `call(driver, ...)`, in this session's turn."""
    with session._driver.turn:
        return drive(call(session._driver, *args, **kwargs))


def together(
    call: Callable[[Driver, Any], Coroutine[Any, Any, T]], pairs: Sequence[tuple[Driver, Any]]
) -> list[T | IsolateError]:
    """Run `call(driver, argument)` for each pair, side by side, and return the result or the error of each.

    Each runs in its session's turn, so a session that is listed twice is called twice, in order.
    """
    drivers = [driver for driver, _ in pairs]
    if len(set(drivers)) < len(drivers):
        results: list[T | IsolateError] = []
        for part in _without_repeats(pairs):
            results += together(call, part)
        return results
    drivers.sort(key=id)  # one order of taking turns rules out a deadlock
    try:
        for driver in drivers:
            driver.turn.acquire()
        return drive_all([call(driver, argument) for driver, argument in pairs])
    finally:
        for driver in drivers:
            try:  # noqa: SIM105 (a context manager costs a tenth of a step)
                driver.turn.release()
            except RuntimeError:
                pass  # Ctrl-C came before we had it


def _without_repeats(pairs: Sequence[tuple[Driver, Any]]) -> Iterator[list[tuple[Driver, Any]]]:
    part: dict[Driver, Any] = {}
    for driver, argument in pairs:
        if driver in part:
            yield list(part.items())
            part = {}
        part[driver] = argument
    yield list(part.items())
