"""Carries out the actions of a session's machine: `Driver` for both clients, and `Session`, which blocks on one."""

from __future__ import annotations

import contextlib
import threading
from _thread import LockType
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypeVar

from msgspec.structs import replace

from isolate import _journal as journal
from isolate._client import arguments, machine, news
from isolate._client.broker_connection import BrokerConnection
from isolate._client.broker_pool import BrokerPool
from isolate._client.channel import SessionChannel
from isolate._client.machine import ATTEMPTS, Action, Goal, Machine, Refused
from isolate._client.waiting import NodeLost, Waiter, drive, drive_all, unexpected
from isolate._protocol import messages as p
from isolate._protocol.failures import about
from isolate._spec import Step
from isolate._values.codec import Codec
from isolate.errors import EpisodeExists, EpisodeTaken, IsolateError, SeedError, SpecError

T = TypeVar("T")

_CLOSED = "The session has been closed. Open another."
_CODECS = {(local, borrow): Codec(local=local, borrow=borrow) for local in (False, True) for borrow in (False, True)}


@dataclass(frozen=True)
class Options:
    """What an integration may choose as it opens a session."""

    seed: int | None = None  # to build under, if that of the first reset is known already
    watch: str | None = None  # a service whose result is to come with each step, as `watched`


class Driver:
    """One call at a time. Only `output`, `close`, `release` and `disown` may come from another thread meanwhile."""

    def __init__(
        self, pool: BrokerPool, waiter: Waiter, connection: BrokerConnection, recipe: p.Recipe, options: Options
    ) -> None:
        self._pool = pool
        self._waiter = waiter
        self._options = options
        self._channel = SessionChannel(waiter, connection)
        self._machine = Machine(self._channel.session, recipe)
        self.codec = _CODECS[connection.local, False]
        self._journals: tuple[str, str] | None = None
        self._decoded: tuple[p.Stepped | None, Step | None] = None, None
        pool.sessions.add(self)

    @classmethod
    async def open(cls, pool: BrokerPool, waiter: Waiter, recipe: p.Recipe, options: Options | None = None) -> Driver:
        await pool.ready(waiter)
        options = options or Options()
        driver = cls(pool, waiter, await pool.place(waiter, recipe), recipe, options)
        try:
            await driver.run(machine.Open(arguments.fresh_seed() if options.seed is None else options.seed))
        except BaseException:
            driver._channel.release()
            raise
        return driver

    @classmethod
    async def attach(cls, pool: BrokerPool, waiter: Waiter, episode_id: str) -> Driver:
        arguments.check_episode_id(episode_id)
        await pool.ready(waiter)
        async with pool.reserved(waiter, episode_id) as live_at:
            driver = cls(pool, waiter, live_at or await pool.place(waiter, None), pool.placed(p.Recipe("")), Options())
            try:
                await driver.run(machine.Attach(episode_id))
            except BaseException:
                driver._channel.release(abandon=True)  # another try may go better, so the episode must stay
                raise
        return driver

    # Where it stands

    @property
    def target(self) -> str:
        return self._machine.recipe.target

    @property
    def replayable(self) -> bool:
        return self._machine.traits.replayable

    @property
    def seedable(self) -> bool:
        return self._machine.traits.seedable

    @property
    def seed(self) -> int | None:
        return self._machine.seed

    @property
    def running(self) -> bool:
        """Is there an episode that calls can still reach, be it at its last step?"""
        return self._machine.past.running and not self._machine.closed

    @property
    def changed(self) -> bool:
        """Has a lasting change been made, so that resets go on with this environment?"""
        return self._machine.past.changed

    @property
    def last(self) -> Step | None:
        answer = self._machine.last
        if answer is not self._decoded[0]:
            return None if answer is None else self.step_of(answer)
        return self._decoded[1]

    @property
    def watched(self) -> Any:
        answer = self._machine.last
        return answer and self.codec.decode(answer.watched)

    @property
    def borrowing_codec(self) -> Codec:
        """Its arrays are read-only views, for a caller that copies them anyway."""
        return _CODECS[self.codec.local, True]

    # Calls

    def step_goal(self, action: Any, timeout: float | None = None) -> p.StepCall:
        timeout = self._machine.traits.step_timeout if timeout is None else arguments.as_timeout(timeout)
        try:
            return p.StepCall(0, timeout, self.codec.encode(action, "action"), self._options.watch)
        except IsolateError as error:
            raise about(error, self._machine.episode_id) from None

    def reset_goal(
        self, seed: Any, episode_id: str | None, kwargs: dict[str, Any], *, label: str = "", reseed: bool = True
    ) -> machine.Reset:
        """A generated id starts with `label`. Without `reseed` the reset is Gymnasium's unseeded one."""
        traits = self._machine.traits
        if seed is not None:
            if not traits.seedable:
                raise SeedError(f"{self.target} forbids seeding. Call reset() with no seed.")
            seed = arguments.as_seed(seed)
        else:  # the seed that was drawn to build it will do, until a reset has used it
            seed = traits.built_under if self._machine.episode_id is None else arguments.fresh_seed()
        name = arguments.new_episode_id(label) if episode_id is None else arguments.check_episode_id(episode_id)
        encoded, watch = self.codec.encode(kwargs, "kwargs"), self._options.watch
        return machine.Reset(
            seed if traits.seedable else None, seed, name, episode_id is not None, encoded, watch, reseed
        )

    def step_of(self, answer: p.Stepped) -> Step:
        decode, standing = self.codec.decode, self._machine
        step = Step(
            decode(answer.observation),
            decode(answer.reward),
            answer.terminated,
            answer.truncated,
            decode(answer.info),
            standing.episode_id or "",
            standing.seed,
            answer.index,
        )
        self._decoded = answer, step
        return step

    async def reset(self, seed: Any, episode_id: str | None, kwargs: dict[str, Any], **how: Any) -> Step:
        return self.step_of(await self.run(self.reset_goal(seed, episode_id, kwargs, **how)))

    async def step(self, action: Any, timeout: float | None = None) -> Step:
        return self.step_of(await self.run(self.step_goal(action, timeout)))

    async def get(self, path: str) -> Any:
        return await self._reach(p.Get(0, None, path))

    async def probe(self, path: str, journaled: bool = False) -> tuple[Literal["value", "callable", "missing"], Any]:
        """Return what is at `path`, with its value, or with the reason if it is missing."""
        call = p.Invoke(0, None, path, p.NOTHING, read=True) if journaled else p.Get(0, None, path, True)
        kind, value = await self._reach(call)
        return kind, value

    async def set(self, path: str, value: Any, *, lasting: bool = False) -> None:
        """A `lasting` change outlasts resets, which from then on go on with this environment."""
        await self._reach(p.Set(0, None, path, self.codec.encode(value)), lasting)

    async def invoke(
        self,
        path: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
        *,
        lasting: bool = False,
    ) -> Any:
        """With `lasting`, whatever the call changes outlasts resets."""
        encoded = self.codec.encode([args, kwargs or {}], "arguments")
        return await self._reach(p.Invoke(0, timeout, path, encoded, lasting and not self.changed), lasting)

    async def tag(self, tags: dict[str, Any]) -> None:
        await self.run(p.Tag(0, self._machine.traits.step_timeout, self.codec.encode(arguments.as_tags(tags))))

    async def fork(self, n: int) -> list[Driver]:
        arguments.check_count(n)
        if not n and not self.running:
            raise self._machine.refusal()
        place = self._pool, self._waiter, self._channel.connection
        forks = [Driver(*place, self._machine.recipe, self._options) for _ in range(n)]
        children = [(fork._channel.session, arguments.new_episode_id()) for fork in forks]
        try:
            for fork, grant in zip(forks, (await self.run(machine.Fork(children))).grants if n else (), strict=True):
                fork._move_to(self._channel.connection)
                fork._machine.inherit(self._machine, fork._follow(grant))
        except BaseException:
            for fork in forks:  # the traceback would keep them open
                fork.release()
            raise
        return forks

    async def output(self) -> str:
        if self._machine.closed:
            raise self._machine.refusal()
        with contextlib.suppress(NodeLost):
            return (await self._waiter.expect(self._channel.connection, p.Tail(self._channel.session), p.Printed)).text
        return ""

    async def close(self) -> None:
        self._machine.closed = self._machine.closed or _CLOSED
        await self._channel.close()

    def release(self) -> None:
        """Close without waiting."""
        self._machine.closed = self._machine.closed or _CLOSED
        self._channel.release()

    def disown(self, reason: str, *, inherited: bool = False) -> None:
        self._machine.closed = self._machine.closed or reason
        self._channel.forget(inherited=inherited)

    def held_at(self, connection: BrokerConnection) -> tuple[str, str] | None:
        """Return the session and its episode's id, if that broker has them."""
        episode_id = self._machine.episode_id
        live = episode_id and self._channel.connection is connection and self._machine.pid and not self._machine.closed
        return (self._channel.session, episode_id) if live and episode_id else None

    # Carrying out actions

    def run(self, goal: Goal) -> Coroutine[Any, Any, Any]:
        return self._carry_out(self._start(goal))

    def _start(self, goal: Goal) -> Action:
        if self._machine.state != "idle":
            self._channel.hang_up()  # an earlier call's answer may be on its way
        return self._machine.start(goal)

    async def _carry_out(self, action: Action, under_way: Coroutine[Any, Any, Any] | None = None) -> Any:
        """Go on until the machine has a result or an error. `under_way` stands for the first action, if it is begun."""
        heard: list[p.News] = []
        try:
            while not isinstance(action, p.Answer | p.Grant | p.Grants):
                if isinstance(action, IsolateError):
                    raise action
                try:
                    if under_way is None:
                        under_way = self._channel.exchange(action) if isinstance(action, p.Call) else self._ask(action)
                    event = await under_way
                except IsolateError as error:
                    event = Refused(error)
                if said := getattr(event.position if isinstance(event, p.Grant) else event, "news", None):
                    heard.append(said)
                action, under_way = self._machine.handle(event), None
                if warning := self._machine.warning:
                    self._machine.warning = None
                    news.log.warning("Episode %r: %s", self._machine.episode_id, warning)
            return action
        finally:
            action = event = None  # type: ignore[assignment]  # or an error's traceback would hold the error
            for said in heard:
                self._pool.newsreader.read(said, self.target, self._machine.episode_id, self._machine.seed)

    async def _ask(self, request: p.Request) -> p.Reply:
        """Ask the broker. A request for a worker goes to another node if this one has been lost."""
        pool, episode_id = self._pool, getattr(request, "episode_id", self._machine.episode_id)
        for _ in range(ATTEMPTS):
            moved = isinstance(request, p.Begin | p.Restore) and self._channel.connection.lost
            if moved:
                self._move_to(await pool.place(self._waiter, self._machine.recipe))
            contested = moved if isinstance(request, p.Restore) else self._machine.wants_id(request)
            async with pool.reserved(self._waiter, episode_id if contested else None) as live_at:
                if live_at is not None and isinstance(request, p.Restore):
                    raise about(EpisodeTaken("Another session has attached to it."), episode_id)
                if live_at not in (None, self._channel.connection):
                    raise about(EpisodeExists(p.ID_IN_USE), episode_id)
                reply = await self._request(request)
            if isinstance(reply, p.Failure) or (reply is None and isinstance(request, p.Attach)):
                break
            if reply is not None or not isinstance(request, p.Begin | p.Restore):
                return self._follow(reply) if isinstance(reply, p.Grant) else reply or p.Gone()
        raise unexpected(reply, episode_id)

    async def _request(self, request: p.Request) -> p.Reply | None:
        """Add what only this process knows, and send it."""
        ask, connection = self._waiter.ask, self._channel.connection
        if isinstance(request, p.Restore | p.Attach):
            context = self._pool.placed(p.Recipe(""))
            request = replace(request, context=replace(context, host_environ=self._machine.recipe.host_environ))
        if not isinstance(request, p.Begin):
            return await ask(connection, request)
        slim, large = self._pool.slim(request.recipe, connection)
        try:
            request = replace(
                request, recipe=await self._pool.ship(self._waiter, connection, slim), levels=news.levels()
            )
            for _ in range(ATTEMPTS):
                if self._machine.closed:
                    raise self._machine.refusal()
                if not isinstance(reply := await ask(connection, request), p.Missing):
                    return reply
                for data in large:
                    await self._waiter.expect(connection, p.Deposit(data), p.Done)
        except NodeLost:
            return None
        raise SpecError(f"The large arguments of {self.target} are no longer stored. Open it again.")

    def _follow(self, grant: p.Grant) -> p.Grant:
        self._channel.point_at(grant.socket)
        self._journals = grant.journals
        return grant

    def _move_to(self, connection: BrokerConnection) -> None:
        if connection is not self._channel.connection:
            self._channel.forget()
            self._channel = SessionChannel(self._waiter, connection, self._channel.session)
            self.codec = _CODECS[connection.local, False]

    async def _reach(self, call: Any, lasting: bool = False) -> Any:
        call.path, call.timeout = arguments.check_path(call.path), call.timeout or self._machine.traits.step_timeout
        return self.codec.decode((await self.run(machine.Change(call) if lasting else call)).value)


class BaseSession:
    """What doesn't wait, and so is the same in both clients."""

    _driver: Driver

    @property
    def last(self) -> Step | None:
        """The latest step, also right after `attach` or `fork`. None before a reset."""
        return self._driver.last

    @property
    def episode_id(self) -> str | None:
        return self._driver._machine.episode_id

    @property
    def pid(self) -> int | None:
        """The worker's process id. It changes with each recovery, and with each reset that takes a new process."""
        return self._driver._machine.pid

    @property
    def journal(self) -> Path | None:
        """The episode's journal, on the broker's machine."""
        journals, episode_id = self._driver._journals, self.episode_id
        return Path(journal.path_of(*journals, episode_id)) if journals and episode_id else None

    def __reduce__(self) -> NoReturn:
        raise TypeError("A session can't be pickled. Pass its episode_id, and attach() to that.")

    def __repr__(self) -> str:
        standing = self._driver._machine
        state = "closed" if standing.closed else standing.state
        return f"<Session of {self._driver.target}, episode {self.episode_id!r}, {state}>"


class Session(BaseSession):
    """One environment, in a process of its own. Threads may share it, and take turns."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Step:
        """Start an episode. With no seed it draws one, which the step reports. `kwargs` go to the environment."""
        return wait(self, Driver.reset, seed, episode_id, kwargs)

    def step(self, action: Any, timeout: float | None = None) -> Step:
        """Take one action. `timeout` overrides the spec's."""
        return wait(self, Driver.step, action, timeout)

    def get(self, path: str) -> Any:
        """Return a copy of what a dotted path such as `state.game_state` leads to."""
        return wait(self, Driver.get, path)

    def set(self, path: str, value: Any) -> None:
        wait(self, Driver.set, path, value)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return wait(self, Driver.invoke, path, args, kwargs)

    def tag(self, /, **tags: Any) -> None:
        """Attach JSON values, such as a group or a training step, to this episode. A fork inherits them."""
        wait(self, Driver.tag, tags)

    def fork(self, n: int = 1) -> list[Session]:
        """Return `n` independent copies at this step, random streams included."""
        return [Session(driver) for driver in wait(self, Driver.fork, n)]

    def output(self) -> str:
        """Return the last 8 KiB that the worker has printed. It doesn't wait for another thread's call."""
        return drive(self._driver.output())

    def close(self) -> None:
        """End the worker, even in the middle of another thread's call."""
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
    driver = session._driver
    if driver._machine.closed:  # in a fork of the host, the lock's holder may not exist
        return drive(call(driver, *args, **kwargs))
    with session._lock:
        return drive(call(driver, *args, **kwargs))


def in_turn(sessions: Iterable[Session], function: Callable[..., T], *args: Any) -> T:
    """Call a function in the turn of all these sessions. One order of locking rules out a deadlock."""
    locks = [session._lock for session in sorted(sessions, key=id) if not session._driver._machine.closed]
    # Taking the locks and freeing them are one call into C each, which Ctrl-C can't leave half noted or half done.
    held: list[LockType] = []
    releases = map(LockType.release, held)
    try:
        held.extend(filter(LockType.acquire, locks))
        return function(*args)
    finally:
        any(releases)


def run_all(drivers: Sequence[Driver], goals: Sequence[Goal | IsolateError]) -> list[Any]:
    """Step or reset side by side, and return each one's answer or error.

    A call that goes straight to a worker and is simply answered, as nearly all are, needs no coroutine.
    """
    results: list[Any] = list(goals)
    sent: list[tuple[int, Driver, Any]] = []
    rest: dict[int, Coroutine[Any, Any, Any]] = {}
    for at, driver in enumerate(drivers):
        if not isinstance(goal := goals[at], IsolateError):
            action, channel = driver._start(goal), driver._channel
            if channel.direct and isinstance(action, p.Call):
                try:
                    channel.send(action)
                    sent.append((at, driver, action))
                except OSError as error:
                    rest[at] = driver._carry_out(action, channel.explain(action, error))
            else:
                rest[at] = driver._carry_out(action)
    if rest:
        _finish(rest, results)
    if sent:  # most answers are in by the time that this one is, so we are woken once and not for each
        sent.insert(0, sent.pop(3 * len(sent) // 4))
    for at, driver, call in sent:
        try:
            answer = driver._channel.receive(call)
        except OSError as error:
            rest[at] = driver._carry_out(call, driver._channel.explain(call, error))
            continue
        if type(answer) is p.Stepped and answer.news is None:
            results[at] = driver._machine.handle(answer)
        else:
            rest[at] = driver._carry_out(call, _given(answer))
    if rest:
        _finish(rest, results)
    return results


def _finish(rest: dict[int, Coroutine[Any, Any, Any]], results: list[Any]) -> None:
    for at, result in zip(rest, drive_all(list(rest.values())), strict=True):
        results[at] = result
    rest.clear()


async def _given(answer: p.AnyAnswer) -> p.AnyAnswer:
    return answer
