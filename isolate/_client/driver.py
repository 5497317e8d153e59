"""Carries out the actions of a session's machine. Its calls are coroutines, which either engine can run."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from isolate._client import arguments, machine, notices
from isolate._client.broker_connection import BrokerConnection
from isolate._client.broker_pool import BrokerPool
from isolate._client.channel import Event, SessionChannel
from isolate._client.copies import Copies, Copy
from isolate._client.machine import ATTEMPTS, Machine, Operation, Refused
from isolate._client.waiting import ASYNC, BLOCKING, NodeLost, Waiter, drive, unexpected
from isolate._client.warm import WarmWorker
from isolate._journal import path_of, series
from isolate._protocol import messages as p
from isolate._protocol import pipes
from isolate._protocol.failures import about, error_of
from isolate._spec import Step
from isolate._values.codec import Codec, undecodable
from isolate._values.writes import may_change
from isolate.errors import (
    ConfigError,
    EnvError,
    EpisodeExists,
    EpisodeOver,
    EpisodeTaken,
    IsolateError,
    JournalError,
    SeedError,
    SpecError,
)

Probed = tuple[Literal["value", "fresh", "callable", "reference", "missing"], Any]

_CLOSED = "The session has been closed. Open another."
_CODECS = {local: Codec(local=local) for local in (False, True)}
_CALLS = frozenset(get_args(p.AnyCall))
_RESULTS = frozenset({p.Stepped, p.Returned, p.WorkerAssigned, p.WorkersAssigned, p.Point})

_encode = msgspec.msgpack.Encoder().encode


@dataclass(frozen=True)
class Options:
    """What an integration may choose as it opens a session."""

    seed: int | None = None  # to build under, if that of the first reset is known already
    extra_query: str | None = None  # a service whose result is to come with each step, as `watched`


NO_OPTIONS = Options()


class Driver:
    """One call at a time. Only `output`, `close`, `release` and `disown` may come from another thread meanwhile."""

    def __init__(
        self, pool: BrokerPool, waiter: Waiter, channel: SessionChannel, spec: p.EncodedSpec, options: Options
    ) -> None:
        self._pool = pool
        self._waiter = waiter
        self._options = options
        #: Whoever makes a call holds this.
        self.turn: Any = _new_turn(waiter)
        self.channel = channel
        self.machine = Machine(channel.session, spec)
        self.codec = _CODECS[channel.connection.local]
        self.assigned: p.WorkerAssigned | None = None  # the session's latest worker
        self._episode_ids = series.Ids()
        self._constants: dict[str, Any] = {}
        self._unreached: tuple[int | None, int | None] = None, None  # the latest such start, and under what seed
        self._warm_key: Hashable = None  # under which its worker may be kept warm
        self._id_was_taken = False  # by another session, since this one was closed
        self._seed_is_unused = False  # the one that its environment was built under, by any reset or copy
        self._decoded: tuple[p.Stepped | None, Step | None] = None, None
        self._copies: Copies | None = None
        #: How often a write into a copy has been sent.
        self.writes = 0
        pool.sessions.add(self)

    @classmethod
    def at(
        cls, pool: BrokerPool, waiter: Waiter, connection: BrokerConnection, spec: p.EncodedSpec, options: Options
    ) -> Driver:
        """Return the driver of a new session at this broker."""
        return cls(pool, waiter, SessionChannel(waiter, connection), spec, options)

    @classmethod
    async def open(cls, pool: BrokerPool, waiter: Waiter, spec: p.EncodedSpec, options: Options = NO_OPTIONS) -> Driver:
        await pool.ready(waiter)
        key = waiter, _encode(spec)  # which has its folder and its variables too
        if (warm := pool.warm.take(key)) is None:
            driver = cls.at(pool, waiter, await pool.place(waiter, spec), spec, options)
        else:
            driver = cls(pool, waiter, warm.channel, spec, options)
            driver.assigned, driver._episode_ids, driver._constants = warm.assigned, warm.episode_ids, warm.constants
            driver.machine.take_warm(warm.assigned)
        driver._warm_key = key
        return await driver.opened_by(machine.Open(arguments.fresh_seed() if options.seed is None else options.seed))

    async def opened_by(self, operation: machine.Open | machine.Rewind) -> Driver:
        try:
            await self.run(operation)
        except BaseException:
            self.channel.release()
            raise
        self._seed_is_unused = isinstance(operation, machine.Open)
        return self

    @classmethod
    async def attach(cls, pool: BrokerPool, waiter: Waiter, episode_id: str) -> Driver:
        arguments.check_episode_id(episode_id)
        await pool.ready(waiter)
        async with pool.reserved(waiter, episode_id) as live_at:
            connection = live_at or await pool.place(waiter, None)
            driver = cls.at(pool, waiter, connection, pool.placed(p.EncodedSpec("")), NO_OPTIONS)
            try:
                await driver.run(machine.Attach(episode_id))
            except BaseException:
                driver.channel.release(abandon=True)  # another try may go better, so the episode must stay
                raise
        return driver

    # Where it stands

    @property
    def target(self) -> str:
        return self.machine.spec.target

    @property
    def replayable(self) -> bool:
        return self.machine.capabilities.replayable

    @property
    def seedable(self) -> bool:
        return self.machine.capabilities.seedable

    @property
    def episode_id(self) -> str | None:
        return self.machine.episode_id

    @property
    def seed(self) -> int | None:
        return self.machine.seed

    @property
    def running(self) -> bool:
        """Is there an episode that calls can still reach, be it at its last step?"""
        return self.machine.history.running and not self.machine.closed

    @property
    def position(self) -> tuple[str | None, int]:
        """The episode and its number of calls. Whatever may have changed the environment changes this."""
        return self.machine.episode_id, self.machine.history.calls

    @property
    def changed(self) -> bool:
        """Has it been changed for good, so that resets go on with this environment?"""
        return self.machine.history.changed

    @property
    def last(self) -> Step | None:
        answer = self.machine.last
        if answer is not self._decoded[0]:
            return None if answer is None else self.step_of(answer)
        return self._decoded[1]

    @property
    def last_answer(self) -> p.Stepped | None:
        """The latest step, still encoded."""
        return self.machine.last

    @property
    def reuses_worker(self) -> bool:
        return self.machine.capabilities.reuse_worker

    @property
    def extra_result(self) -> Any:
        answer = self.machine.last
        return answer and self.codec.decode(answer.extra_result)

    def journal(self) -> str | None:
        """Return the path of a file that has this episode alone. For one that is in a series, this writes a copy."""
        assigned, episode_id, connection = self.assigned, self.episode_id, self.channel.connection
        if assigned is None or assigned.journals is None or episode_id is None:
            return None
        if not self.machine.capabilities.renewable:
            return path_of(*assigned.journals, episode_id)
        if not connection.local:
            return drive(BLOCKING.expect(connection, p.ShowJournal(episode_id), p.Printed)).text
        try:  # with no need of the broker, which may have stopped
            return series.file_to_show(*assigned.journals, episode_id)
        except OSError as error:
            raise about(JournalError(f"Its journal can't be copied: {error.strerror}."), episode_id) from None

    # Calls

    def give_up(self) -> None:
        self.machine.give_up()

    async def get_encoded(self, query: str) -> msgspec.Raw:
        answer: p.Returned = await self.run(p.Get(0, self.machine.capabilities.step_timeout, query))
        return answer.value

    def step_operation(self, action: object, timeout: float | None = None) -> p.StepCall:
        timeout = self.machine.capabilities.step_timeout if timeout is None else arguments.as_timeout(timeout)
        try:
            return p.StepCall(0, timeout, self.codec.encode(action, "action"), self._options.extra_query)
        except IsolateError as error:
            raise about(error, self.machine.episode_id) from None

    def reset_operation(
        self, seed: object, episode_id: str | None, kwargs: dict[str, Any], *, label: str = "", reseed: bool = True
    ) -> machine.StartEpisode:
        """A generated id starts with `label`. Without `reseed` the reset is Gymnasium's unseeded one."""
        capabilities = self.machine.capabilities
        if seed is not None:
            if not capabilities.seedable:
                raise SeedError(f"{self.target} forbids seeding. Call reset() with no seed.")
            seed = arguments.as_seed(seed)
        else:  # the seed that was drawn to build it will do, until a reset has used it
            seed = capabilities.built_under if self._seed_is_unused and self.machine.episode_id is None else None
            seed = arguments.fresh_seed() if seed is None else seed
        if episode_id is None:
            name = arguments.labelled(self._episode_ids.new(), label)
        else:
            name = arguments.check_episode_id(episode_id)
            if (earlier := self._pool.warm.closed.pop(name, None)) is not None:
                earlier._id_was_taken = True
        encoded, extra_query = self.codec.encode(kwargs, "kwargs"), self._options.extra_query
        return machine.StartEpisode(
            seed if capabilities.seedable else None, seed, name, episode_id is not None, encoded, extra_query, reseed
        )

    def step_of(self, answer: p.Stepped) -> Step:
        unpack = self.codec.unpack
        try:
            observation, reward, info = unpack(answer.observation), unpack(answer.reward), unpack(answer.info)
        except Exception as error:
            raise undecodable(error) from error
        episode_id, seed = self.machine.episode_id or "", self.machine.seed
        step = Step(observation, reward, answer.terminated, answer.truncated, info, episode_id, seed, answer.index)
        self._decoded = answer, step
        return step

    async def reset(self, seed: object, episode_id: str | None, kwargs: dict[str, Any], **how: Any) -> Step:
        return self.step_of(await self.run(self.reset_operation(seed, episode_id, kwargs, **how)))

    async def step(self, action: object, timeout: float | None = None) -> Step:
        return self.step_of(await self.run(self.step_operation(action, timeout)))

    async def get(self, path: str) -> Any:
        value = await self._reach(p.Get(0, None, path))
        if value is not p.Instance.COMPUTED:
            return value
        kind, value = await self.probe(path, journaled=True)
        if kind in ("value", "fresh"):
            return value
        raise about(EnvError(f"{path!r} has no value to get: {value or 'it is a function'}."), self.episode_id)

    async def constant(self, path: str) -> Any:
        """Get what is the same in every environment that this worker builds. A warm one needn't be asked again."""
        if path not in self._constants:
            self._constants[path] = await self.get(path)
        return self._constants[path]

    async def probe(self, path: str, *, journaled: bool = False, references: bool = False) -> Probed:
        """Return what is at `path`, with its value, or with the reason if it is missing."""
        found: Any = p.Instance.COMPUTED
        if not journaled:
            found = await self._reach(p.Get(0, None, path, True, references))
        if found is p.Instance.COMPUTED:  # a property may change the environment, so a recovery has to know of it
            found = await self._reach(p.Invoke(0, None, path, p.NOTHING, read=True, references=references))
        kind, value = found
        return kind, value

    async def set(self, path: str, value: object, *, lasting: bool = False, delete: bool = False) -> None:
        """A `lasting` assignment is made again on each new environment."""
        # A copy goes back with all that was written to it.
        copy = self._copies.take(path, value) if self._copies else None
        await self.send_writes()
        source = self._copies.holding(value) if self._copies else None
        sent = p.Reference(0, source.path, ()) if source and source.position == self.position else value
        await self._reach(p.Set(0, None, path, self.codec.encode(sent), delete), lasting)
        if sent is value and (lasting or copy is not None):
            self.watch(path, value, lasting=lasting, exact=False)

    def watch(self, path: str, value: object, *, lasting: bool, exact: bool = True) -> Any:
        """Have what the caller writes into this value, which it has read at `path`, sent there. Return the value.

        If it may be no `exact` copy, a write has that checked first.
        """
        if not may_change(value):
            return value
        copy = Copy(path, value, self.codec, lasting=lasting)
        copy.position = self.position if exact else (self.episode_id, -1)
        self._copies = self._copies or Copies()
        return self._copies.add(copy)

    @property
    def is_watching(self) -> bool:
        return self._copies is not None

    async def send_writes(self) -> None:
        """Every call does this first."""
        copies, self._copies = self._copies or Copies(), None
        try:
            for copy, is_late in copies.written():
                if (fate := await self._fate_of(copy)) == "dropped":
                    continue  # as a write into the original would be
                position = copy.position[0], -1
                try:
                    await self._send_write(copy, is_outdated=is_late or fate == "replaced")
                    position = self.position
                finally:
                    copy.start_again()
                    copy.position = position
                    copies.add(copy)
        finally:
            self._copies = copies or None

    async def _fate_of(self, copy: Copy) -> Any:
        episode_id, calls = copy.position
        if episode_id != self.episode_id and not copy.lasting:
            return "dropped"  # with its episode
        if episode_id not in (None, self.episode_id):
            return "replaced"
        if copy.position == self.position or calls < 0:
            return "unknown"
        return await self._reach(p.Get(0, None, copy.path, read_at=calls))

    async def _send_write(self, copy: Copy, *, is_outdated: bool) -> None:
        reason = None
        if copy.has_opaque_change:
            reason = "a change to an object of that kind can't be sent"
        elif is_outdated:
            reason = "it is out of date"
        elif copy.position != self.position:
            kind, value = await self.probe(copy.path, references=True)
            reason = None if kind == "value" and copy.digest_of(value) == copy.digest else "it is out of date"
        if reason is not None:
            raise ConfigError(
                f"What was read from `{copy.path}` of {self.target} is a copy, and {reason}. So the change to it has "
                "had no effect, and this call wasn't made. Read it again before you change it, assign it back, or "
                "make a change for your own use on a copy.deepcopy."
            )
        edits, encode, timeout = copy.watch.edits(), self.codec.encode, self.machine.capabilities.step_timeout
        call = p.Set(0, timeout, copy.path, encode(edits, copy.path), edit="")
        settings = tuple(replace(call, value=encode([edit]), edit=edit.name) for edit in edits if copy.lasting)
        await self.run(machine.Change(call, settings=settings) if settings else call)
        self.writes += 1

    async def configure(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method that is known only to choose a setting, and so counts as a lasting assignment."""
        return await self._reach(p.Invoke(0, None, path, self.codec.encode_arguments(args, kwargs)), True)

    async def invoke(
        self,
        path: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
        *,
        lasting: bool = False,
        references: bool = False,
        form: p.Form | None = None,
    ) -> Any:
        """If a `lasting` call changes the environment, resets go on with that one."""
        timeout = timeout or self.machine.capabilities.step_timeout
        encoded = self.codec.encode_arguments(args, kwargs or {})
        compare = lasting and not (self.changed and self.episode_id)
        call = p.Invoke(0, timeout, arguments.check_path(path), encoded, compare, False, references, references, form)
        return self.codec.decode((await self.run(machine.Change(call, False) if lasting else call)).value)

    async def tag(self, tags: dict[str, Any]) -> None:
        encoded, episode_id = self.codec.encode(arguments.as_tags(tags)), self.episode_id
        if self.machine.closed is not _CLOSED or episode_id is None:
            await self.run(p.Tag(0, self.machine.capabilities.step_timeout, encoded))
            return
        if self._id_was_taken:
            raise about(EpisodeTaken("Another session has taken its id."), episode_id)
        await self._pool.ready(self._waiter)  # how an episode has gone is often known only once it has been closed
        request = p.TagClosed(self.channel.session, episode_id, self.machine.history.calls, encoded)
        await self._waiter.expect(await self._pool.place(self._waiter, None), request, p.Done, episode_id)

    async def fork(self, n: int) -> list[Driver]:
        arguments.check_count(n)
        if not n and self.machine.closed:
            raise self.machine.refusal()
        place = self._pool, self._waiter, self.channel.connection
        forks = [Driver.at(*place, self.machine.spec, self._options) for _ in range(n)]
        children = [(fork.channel.session, series.Ids().new()) for fork in forks]
        try:
            for fork, assigned in zip(
                forks, (await self.run(machine.Fork(children))).workers if n else (), strict=True
            ):
                fork._move_to(self.channel.connection)
                fork.machine.inherit(self.machine, fork._follow(assigned))
                for advice in assigned.position.notices.advice if assigned.position.notices else ():
                    self.advise(advice)
        except BaseException:
            for fork in forks:  # the traceback would keep them open
                fork.release()
            raise
        return forks

    async def snapshot(self) -> Bookmark:
        position = Bookmark(self)
        try:
            position.point = await self.run(machine.TakeSnapshot(position.name))
        except BaseException:
            position.release()
            raise
        finally:
            position.connection = self.channel.connection  # a recovery may have taken it to another node
        position.history = replace(self.machine.history)
        return position

    async def restore(self, position: Bookmark) -> Step | None:
        if position.pool is not self._pool or position.spec != self.machine.spec:
            raise ConfigError("This snapshot is of another client's session, or of another spec. Use its open().")
        await self.run(position.rewind())
        return self.last

    async def output(self) -> str:
        if self.machine.closed:
            raise self.machine.refusal()
        with contextlib.suppress(NodeLost):
            return (await self._waiter.expect(self.channel.connection, p.Tail(self.channel.session), p.Printed)).text
        return ""

    async def close(self, *, replaced: bool = False) -> None:
        """If it is `replaced`, an object's own `close` is called, as it would be at a reset."""
        if self.machine.closed:
            return
        self.machine.closed = _CLOSED
        try:
            if self._warm_key and self.machine.may_rest and self.channel.connection.connected and self._is_unused():
                await self._rest(replaced)
            await self.channel.close(replaced=replaced)
        finally:
            self.channel.release()

    def _is_unused(self) -> bool:
        """Is no other thread about to make a call?"""
        if self._waiter is ASYNC:
            return True
        if is_free := self.turn.acquire(blocking=False):
            self.turn.release()
        return bool(is_free)

    async def _rest(self, replaced: bool) -> None:
        """Leave the worker warm for the next session of this spec, if it agrees to that."""
        channel, call = self.channel, p.Rest(0, self.machine.spec.close_timeout, replaced)
        answer: Event | Refused
        try:  # the machine refuses everything by now, and has nothing to decide
            lane = channel.lane or channel.connect()
            await lane.send(call)
            answer = lane.receive()
        except (OSError, IsolateError) as error:
            answer = await self._after(call, error)
        if type(answer) is p.Returned and self.assigned is not None and self._pool.started:
            self.channel = channel.spent()
            if channel.observation_size:  # our last observation lies there, and is to stay as it is
                channel.observation_size = 0
                channel.hang_up()
            warm = WarmWorker(channel, self.assigned, self._episode_ids, self._constants, time.monotonic())
            if self.episode_id is not None:
                self._pool.warm.closed[self.episode_id] = self
            self._pool.warm.put(self._warm_key, warm)
        elif type(answer) is p.Gone and answer.in_call and answer.failure is not None:
            raise error_of(answer.failure, self.episode_id, "That cut the environment's close() short.")
        if answer.notices is not None:
            self._pass_on((answer.notices,))

    def release(self) -> None:
        """Close without waiting."""
        if not self.machine.closed:
            self.machine.closed = _CLOSED
            self.channel.release()

    def disown(self, reason: str, *, inherited: bool = False) -> None:
        self.machine.closed = self.machine.closed or reason
        self.channel.forget(inherited=inherited)
        if inherited:  # in a fork of the host, the thread that has the turn doesn't exist
            self.turn = _new_turn(self._waiter)

    def held_at(self, connection: BrokerConnection) -> tuple[str, str] | None:
        """Return the session and its episode's id, if that broker has them."""
        episode_id = self.machine.episode_id
        live = episode_id and self.channel.connection is connection and self.machine.pid and not self.machine.closed
        return (self.channel.session, episode_id) if live and episode_id else None

    # Carrying out actions

    async def run(self, operation: Operation) -> Any:
        """Carry out the machine's actions until it has a result or an error. Every call goes this way."""
        if self._copies is not None:
            await self.send_writes()
        machine = self.machine
        if machine.state != "idle" and machine.state != "warm":
            self.channel.hang_up()  # an earlier call's answer may be on its way
        action: Any = machine.start(operation)
        event: Any
        heard: tuple[p.Notices, ...] = ()
        try:
            while type(action) not in _RESULTS:
                if type(action) in _CALLS:
                    try:
                        lane = self.channel.lane or self.channel.connect()
                        await lane.send(action)
                        event = lane.receive()
                    except (OSError, IsolateError) as error:
                        event = await self._after(action, error)
                    said = event.notices
                elif isinstance(action, IsolateError):
                    raise action
                else:
                    event, said = await self._ask(action)
                if said is not None:
                    heard += (said,)
                action = machine.handle(event)
            return action
        except BaseException as error:
            if not isinstance(error, IsolateError):
                self.channel.hang_up()  # after Ctrl-C too, or the worker could be stuck sending what nobody reads
            action = event = None  # or an error's traceback would hold the error
            raise
        finally:
            if heard or machine.warning:
                self._pass_on(heard)

    async def _after(self, call: p.AnyCall, error: OSError | IsolateError) -> Event | Refused:
        """Return what has come of a call that its lane couldn't make."""
        try:
            return Refused(error) if isinstance(error, IsolateError) else await self.channel.explain(call, error)
        except IsolateError as refusal:
            return Refused(refusal)

    def _pass_on(self, heard: tuple[p.Notices, ...]) -> None:
        machine = self.machine
        if machine.warning:
            notices.log.warning("Episode %r: %s", machine.episode_id, machine.warning)
            machine.warning = None
        for said in heard:
            self._pool.log_forwarder.read(said, self.target, machine.episode_id, machine.seed)
        for name, start in filter(None, (said.unreached for said in heard)):
            earlier, self._unreached = self._unreached, (start, machine.seed)
            if earlier[0] == start and earlier[1] != machine.seed:
                raise about(SeedError(notices.unreached(self.target, name)), machine.episode_id)

    def share_observations(self, size: int) -> None:
        """Have observations of up to so many bytes come through shared memory, if that is worth it."""
        if size >= pipes.WORTH_IT and size != self.channel.observation_size:
            self.channel.observation_size = size
            self.channel.hang_up()

    async def take_settings(self, earlier: Driver) -> None:
        """Make the lasting assignments that another session has had."""
        for setting in earlier.machine.history.settings:
            await self._reach(replace(setting), True)
        self._copies = earlier._copies

    def keep_environment(self) -> None:
        """Have seeded resets go on with this environment, as they do once a method has changed it."""
        self.machine.history.changed = True

    def advise(self, advice: str) -> None:
        """Log this, once for each client."""
        self._pool.log_forwarder.advise(advice)

    async def _ask(self, request: p.Request) -> tuple[p.Reply | Refused, p.Notices | None]:
        """Return what came of a request to the broker, and the notices that came with that."""
        try:
            reply = await self._ask_anywhere(request)
        except IsolateError as error:
            return Refused(error), None
        return reply, getattr(reply.position if isinstance(reply, p.WorkerAssigned) else reply, "notices", None)

    async def _ask_anywhere(self, request: p.Request) -> p.Reply:
        """A request for a worker goes to another node if this one has been lost."""
        pool, episode_id = self._pool, getattr(request, "episode_id", self.machine.episode_id)
        for _ in range(ATTEMPTS):
            moved = isinstance(request, p.Begin | p.Restore) and self.channel.connection.lost
            if moved:
                self._move_to(await pool.place(self._waiter, self.machine.spec))
            contested = moved if isinstance(request, p.Restore) else self.machine.wants_id(request)
            async with pool.reserved(self._waiter, episode_id if contested else None) as live_at:
                if live_at is not None and isinstance(request, p.Restore):
                    raise about(EpisodeTaken("Another session has attached to it."), episode_id)
                if live_at not in (None, self.channel.connection):
                    raise about(EpisodeExists(p.ID_IN_USE), episode_id)
                reply = await self._request(request)
            if isinstance(reply, p.Failure) or (reply is None and isinstance(request, p.Attach)):
                break
            if reply is not None or not isinstance(request, p.Begin | p.Restore):
                return self._follow(reply) if isinstance(reply, p.WorkerAssigned) else reply or p.Gone()
        raise unexpected(reply, episode_id)

    async def _request(self, request: p.Request) -> p.Reply | None:
        """Add what only this process knows, and send it."""
        ask, connection = self._waiter.ask, self.channel.connection
        if isinstance(request, p.Restore | p.Attach):
            context = self._pool.placed(p.EncodedSpec(""))
            request = replace(request, context=replace(context, host_environ=self.machine.spec.host_environ))
        if not isinstance(request, p.Begin):
            return await ask(connection, request)
        slim, large = self._pool.slim(request.spec, connection)
        try:
            request = replace(
                request, spec=await self._pool.ship(self._waiter, connection, slim), levels=notices.levels()
            )
            for _ in range(ATTEMPTS):
                if self.machine.closed:
                    raise self.machine.refusal()
                if not isinstance(reply := await ask(connection, request), p.Missing):
                    return reply
                for data in large:
                    await self._waiter.expect(connection, p.Deposit(data), p.Done)
        except NodeLost:
            return None
        raise SpecError(f"The large arguments of {self.target} are no longer stored. Open it again.")

    def _follow(self, assigned: p.WorkerAssigned) -> p.WorkerAssigned:
        self.channel.point_at(assigned.socket)
        self.assigned, self._episode_ids = assigned, series.Ids()  # a series has one writer
        self._constants = {}
        return assigned

    def _move_to(self, connection: BrokerConnection) -> None:
        if connection is not self.channel.connection:
            self.channel.forget()
            self.channel = SessionChannel(self._waiter, connection, self.channel.session)
            self.codec = _CODECS[connection.local]

    async def _reach(self, call: Any, lasting: bool = False) -> Any:
        call.path, call.timeout = (
            arguments.check_path(call.path),
            call.timeout or self.machine.capabilities.step_timeout,
        )
        return self.codec.decode((await self.run(machine.Change(call) if lasting else call)).value)


def _new_turn(waiter: Waiter) -> Any:
    """An `RLock` knows its owner, so `together` can free whichever it had taken when Ctrl-C came."""
    return asyncio.Lock() if waiter is ASYNC else threading.RLock()


class Bookmark:
    """A snapshot as the client knows it. Dropping the last reference to it closes it."""

    _open = False

    def __init__(self, driver: Driver) -> None:
        self.pool, self.waiter, self.options = driver._pool, driver._waiter, driver._options
        self.connection, self.spec = driver.channel.connection, driver.machine.spec
        self.name = secrets.token_hex(12)
        self.point: p.Point | None = None
        self.history: machine.History
        self._pid, self._open = os.getpid(), True
        self.pool.snapshots.add(self)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._open and not exiting():
            self.release()

    def rewind(self) -> machine.Rewind:
        if not self._open or self.point is None or self._pid != os.getpid():
            raise EpisodeOver("The snapshot has been closed, or belongs to the parent of this process.")
        return machine.Rewind(self.point, series.Ids().new() if self.history.was_reset else None, self.history)

    async def open(self) -> Driver:
        rewind = self.rewind()
        await self.pool.ready(self.waiter)
        return await Driver.at(self.pool, self.waiter, self.connection, self.spec, self.options).opened_by(rewind)

    def release(self) -> None:
        """Close it. Nothing depends on when its process ends, so this doesn't wait."""
        was_open, self._open = self._open, False
        if was_open and self._pid == os.getpid():
            self.connection.post(p.CloseSnapshot(self.name))
            self.connection.flush()

    def held_at(self, connection: BrokerConnection) -> p.Point | None:
        return self.point if self._open and connection is self.connection else None
