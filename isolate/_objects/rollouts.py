"""What every trainer needs, with no trainer in it: rollouts by key, their tools, forks, and a way to go on."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Hashable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from isolate._client.lowlevel import BaseClient, Options, client_of, fresh_seed, open_async, resumable, resume
from isolate._objects import rollout
from isolate._objects.classes import class_in, spec_for, spec_with
from isolate._objects.link import Link
from isolate._objects.rollout import Rollout, as_reward, lose_unbuilt, seed_from
from isolate._protocol import messages as p
from isolate._spec import Spec, for_a_model
from isolate._values.codec import CantCopy, Codec
from isolate._values.plain import as_json, as_text
from isolate._values.results import ENVIRONMENT_FAILED, MOST_CHARS
from isolate.errors import (
    ConfigError,
    EncodeError,
    EpisodeExists,
    EpisodeOver,
    IsolateError,
    SpecError,
    UnknownEpisode,
)

if TYPE_CHECKING:
    from isolate._values.tools import Tools

T = TypeVar("T")


class _Slot:
    """A key's place. It has no rollout while that is being opened, or if it crashed as it was built."""

    def __init__(self) -> None:
        self.rollout: Rollout | None = None
        self.turn = asyncio.Lock()
        self.used_at = time.monotonic()


class Rollouts:
    """A process for each rollout of a class, a function that builds an object, a game, or a broker's named spec.

    `spec_fields` are those of `Spec`. A rollout that gets no call for `idle_seconds` is closed.
    """

    #: How a reset's result and a tool's are to come.
    _styles: tuple[p.Style, p.Style] = "value", "text"

    def __init__(
        self,
        target: Callable[..., Any] | str | Spec,
        *,
        fault_reward: float | None = None,
        idle_seconds: float = 1800.0,
        max_result_chars: int = MOST_CHARS,
        runtime: BaseClient | None = None,
        **spec_fields: Any,
    ) -> None:
        builds = target.target if isinstance(target, Spec) else target
        is_named = isinstance(builds, str) and (":" not in builds or builds.startswith("object:"))
        if not (rollout.is_game(target) or is_named or callable(builds)):
            raise SpecError(
                "Rollouts takes a class, a function that builds an object, a 'textarena:' target or the name of a "
                f"broker's spec, not {target!r}."
            )
        if not (isinstance(idle_seconds, int | float) and idle_seconds > 0):
            raise ConfigError(f"idle_seconds must be a positive number, not {idle_seconds!r}.")
        if not (isinstance(max_result_chars, int) and 100 <= max_result_chars <= 10**8):
            raise ConfigError(f"max_result_chars must be from 100 to 100,000,000, not {max_result_chars!r}.")
        self._spec = for_a_model(spec_with(target, spec_fields))
        self._runtime = runtime
        self._fault_reward = as_reward(fault_reward)
        self._idle_seconds, self._most_chars = float(idle_seconds), max_result_chars
        self._class: Any = (
            rollout.TextArenaGame if rollout.is_game(target) else builds if isinstance(builds, type) else None
        )
        self._described: list[dict[str, Any]] | None = None  # the tools, if only the broker has the class
        self._tools: Tools | None = None
        self._slots: dict[Hashable, _Slot] = {}
        self._stored: dict[str, p.Resumable] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()  # that go on although their callers have been cancelled
        self._reaper: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def tools(self) -> list[dict[str, Any]]:
        """Each tool's `name`, `description` and `parameters`, which is a JSON Schema."""
        return copy.deepcopy(self._schemas())

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    async def start(self, key: Hashable, /, seed: Any = None, **row: Any) -> Any:
        """Build a rollout under its seed, and return what its `reset` gave. With no seed, it draws its own."""
        (slot,) = self._reserve(key)
        return await self._filling({key: slot}, self._start(key, slot, seed, row))

    async def call(self, key: Hashable, name: str, arguments: Any = None) -> str:
        """Call a tool, and return what the model should see. `arguments` is a dict, or its JSON."""
        return (await self.attempt(key, name, arguments))[0]

    async def attempt(self, key: Hashable, name: str, arguments: Any = None) -> tuple[str, bool]:
        """Like `call`, but also return whether the call failed, for a protocol that marks errors."""
        from isolate._values.tools import WrongCall, as_data

        async with self._turn(key) as rollout:
            if rollout is None or rollout.lost:
                return ENVIRONMENT_FAILED, True
            try:
                path, args, kwargs = self._call_for(str(name), arguments, rollout.link.driver.codec)
            except (WrongCall, EncodeError) as error:
                prefix = "" if isinstance(error, WrongCall) else f"Wrong arguments for {name}. "
                return await rollout.refuse(f"{prefix}{error}", name, _shown(arguments)), True
            asked = None if path == "@tool" else _if_converted(as_data(name, arguments), kwargs)
            return await rollout.use(path, args, kwargs, self._styles[1], asked)

    async def tag(self, key: Hashable, /, **tags: Any) -> None:
        """Attach JSON values to the rollout's episode in the run."""
        if "key" in tags:
            raise ConfigError("The tag `key` is always the rollout's key. Choose another name.")
        async with self._turn(key) as rollout:
            if rollout is not None:
                await rollout.tag(tags)

    async def fork(self, key: Hashable, /, *new_keys: Hashable) -> None:
        """Make rollouts that go on from where this one stands."""
        self._find(key)
        slots = dict(zip(new_keys, self._reserve(*new_keys), strict=True))
        await self._filling(slots, self._fork(key, slots))

    async def finish(self, key: Hashable) -> float | None:
        """Return the rollout's reward, and close it. One that was lost has `fault_reward`, which is None by default."""
        slot = self._find(key)
        del self._slots[key]
        return await asyncio.shield(self._task(self._finish(slot)))

    async def unfinished(self) -> list[Hashable]:
        """Return the keys of this class's rollouts in the runtime's state folder that can be resumed."""
        self._stored = None
        keys = [_as_key(json.loads(name)) for name, each in (await self._find_stored()).items() if not each.finished]
        return [key for key in keys if key not in self._slots]

    async def resume(self, key: Hashable, calls: int | None = None) -> list[Any]:
        """Go on with a rollout after its first `calls` calls, or after all. Return what its model has seen."""
        if calls is not None and not (isinstance(calls, int) and calls >= 0):
            raise ConfigError(f"calls must be a number of calls or None, not {calls!r}.")
        (slot,) = self._reserve(key)
        return await self._filling({key: slot}, self._resume(key, slot, calls), is_new=False)

    async def close(self) -> None:
        """Close every rollout, with no reward. Those that are replayable can still be resumed."""
        self._closed, slots, self._slots = True, self._slots, {}
        if self._reaper is not None:
            self._reaper.cancel()
        await asyncio.gather(*(slot.rollout.close() for slot in slots.values() if slot.rollout is not None))
        deadline = time.monotonic() + self._spec.close_timeout
        while self._tasks and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left)
        for task in self._tasks:
            task.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._class is None and self._described is None:  # only by building one can its tools be known
            link = await self._open(0)
            try:
                await self._learn(link)
            finally:
                await link.driver.close(replaced=True)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    # Filling a key's place

    def _reserve(self, *keys: Hashable) -> list[_Slot]:
        if self._closed:
            raise EpisodeOver("These rollouts have been closed.")
        for index, key in enumerate(keys):
            if key in self._slots or key in keys[:index]:
                raise EpisodeExists(f"There is a rollout {key!r} already. Finish it first, or choose another key.")
        self._slots.update({key: _Slot() for key in keys})
        if self._reaper is None or self._reaper.done():
            self._reaper = asyncio.create_task(self._close_idle())
        return [self._slots[key] for key in keys]

    async def _filling(self, slots: dict[Hashable, _Slot], work: Coroutine[Any, Any, T], *, is_new: bool = True) -> T:
        """If this fails or is cancelled, the keys are free at once, and what it has opened is closed when it can be."""
        for key, slot in slots.items():
            await slot.turn.acquire()  # the slot is new, so this doesn't wait
            if is_new and self._stored:
                self._stored.pop(_name_of(key), None)
        task = self._task(work)
        try:
            result = await asyncio.shield(task)
            if self._closed:
                raise EpisodeOver("These rollouts have been closed.")
            return result
        except BaseException:
            for key in [key for key, slot in slots.items() if self._slots.get(key) is slot]:
                del self._slots[key]
            self._task(self._discard(task, list(slots.values()), finished=is_new))
            raise
        finally:
            for slot in slots.values():
                slot.used_at = time.monotonic()
                slot.turn.release()

    async def _discard(self, task: asyncio.Task[Any], slots: list[_Slot], *, finished: bool) -> None:
        try:
            await asyncio.wait([task])
            await asyncio.gather(*(slot.rollout.close(finished=finished) for slot in slots if slot.rollout))
        finally:
            for slot in slots:
                if slot.rollout is not None:
                    slot.rollout.link.driver.release()

    async def _start(self, key: Hashable, slot: _Slot, given: Any, row: dict[str, Any]) -> Any:
        seed = fresh_seed() if given is None else seed_from(given)
        try:
            link = await self._open(seed)
        except SpecError as error:
            lose_unbuilt(error)
            return ENVIRONMENT_FAILED
        slot.rollout = rollout = await self._rollout_on(link)
        envelope: dict[str, Any] = {"task": row, "offered": {"seed": given if isinstance(given, str | float) else seed}}
        if rollout.game is None:
            envelope["tools"] = json.dumps(self._schemas())
        return await link.run(functools.partial(rollout.begin, key=as_json(key)), seed, row, envelope, self._styles[0])

    async def _fork(self, key: Hashable, slots: dict[Hashable, _Slot]) -> None:
        async with self._turn(key) as parent:
            if parent is None or parent.lost:
                return  # and so are they
            for slot, session in zip(slots.values(), await parent.link.session.fork(len(slots)), strict=True):
                slot.rollout = parent.copied_to(Link(session))
        await asyncio.gather(*(self._give_key(key, slot) for key, slot in slots.items()))

    async def _give_key(self, key: Hashable, slot: _Slot) -> None:
        """A branch stands for a key only from now on. One that its caller has given up on never does."""
        if slot.rollout is not None and self._slots.get(key) is slot:
            await slot.rollout.tag({"key": as_json(key)})

    async def _resume(self, key: Hashable, slot: _Slot, calls: int | None) -> list[Any]:
        name = _name_of(key)
        if name not in await self._find_stored():
            self._stored = None
        stored = (await self._find_stored()).pop(name, None)  # the key is about to have a later episode
        if stored is None or (stored.finished and calls is None):
            raise UnknownEpisode(
                f"There is no unfinished rollout {key!r} of this class. Resuming one takes replayable=True, and a "
                "runtime on the state folder that it had."
            )
        link = Link(await resume(client_of(self._runtime), self._own_spec(), stored.episode_id, calls))
        slot.rollout = rollout = await self._rollout_on(link)
        seen = await rollout.recall()
        await self._give_key(key, slot)
        return seen

    async def _find_stored(self) -> dict[str, p.Resumable]:
        if self._stored is None:
            self._stored = {each.key: each for each in await resumable(client_of(self._runtime), self._own_spec())}
        return self._stored

    def _own_spec(self) -> Spec:
        return spec_for(self._spec, (), {})

    async def _open(self, seed: int) -> Link:
        return Link(await open_async(client_of(self._runtime), self._own_spec(), Options(seed), "object"))

    async def _rollout_on(self, link: Link) -> Rollout:
        if self._class is None and self._described is None:
            await self._learn(link)
        is_game = self._class is rollout.TextArenaGame
        return Rollout(link, self._fault_reward, is_game=is_game, most_chars=self._most_chars)

    async def _learn(self, link: Link) -> None:
        if not isinstance(self._spec.target, str):
            self._class = await link.run(class_in, link)
        elif (await link.driver.probe("@tools"))[0] == "callable":
            self._described = await link.driver.get("@tools")
        elif (await link.driver.probe("@observe"))[0] == "callable":
            self._class = rollout.TextArenaGame
        else:
            raise SpecError(
                f"{self._spec.target} is neither a game nor a class. Its target must be object:module:Class."
            )

    # Using and ending one

    @contextlib.asynccontextmanager
    async def _turn(self, key: Hashable) -> AsyncIterator[Rollout | None]:
        slot = self._find(key)
        async with slot.turn:
            try:
                yield slot.rollout
            finally:
                slot.used_at = time.monotonic()

    def _call_for(self, name: str, given: object, codec: Codec) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        """The worker converts the arguments if only it has the class, or if they would become what can't be sent."""
        from isolate._values.tools import no_such_tool

        if self._described is None:
            args, kwargs = self._own_tools().arguments(name, given)
            with contextlib.suppress(CantCopy):  # as a date or a path over TCP
                codec.encode_arguments(args, kwargs)
                return name, args, kwargs
        elif name not in (names := [tool["name"] for tool in self._described]):
            raise no_such_tool(name, names)
        codec.encode_arguments((name, given), {})
        return "@tool", (name, given), {}

    async def _finish(self, slot: _Slot) -> float | None:
        async with slot.turn:
            if (rollout := slot.rollout) is None:
                return self._fault_reward
            reward, is_in_run, self._stored = None, False, None
            try:
                has_own = hasattr(self._class, "get_reward") or await rollout.link.run(rollout.has_get_reward)
                given = await rollout.link.run(rollout.reward) if has_own or rollout.game or rollout.lost else 0.0
                reward = None if given is None else float(given)
                is_in_run = has_own and not rollout.lost and isinstance(given, float | int | None)
                return reward
            finally:
                has_crashed = rollout.lost and not rollout.link.driver.running  # which the run has a record of
                await rollout.close(finished=not is_in_run, reward=None if has_crashed else reward)

    async def _close_idle(self) -> None:
        while self._slots:
            await asyncio.sleep(min(self._idle_seconds / 4, 30))
            stale = time.monotonic() - self._idle_seconds
            for key, slot in list(self._slots.items()):
                if slot.used_at < stale and not slot.turn.locked() and self._slots.get(key) is slot:
                    del self._slots[key]
                    with contextlib.suppress(IsolateError):
                        await (slot.rollout.close() if slot.rollout else asyncio.sleep(0))

    def _task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # the caller may have gone
        return task

    def _find(self, key: Hashable) -> _Slot:
        if (slot := self._slots.get(key)) is None:
            raise UnknownEpisode(
                f"There is no rollout {key!r}. It was never started, has been finished, or was idle for "
                f"{self._idle_seconds:g} s."
            )
        return slot

    def _schemas(self) -> list[dict[str, Any]]:
        return self._own_tools().schemas if self._described is None else self._described

    def _own_tools(self) -> Tools:
        from isolate._values.tools import Tools  # pydantic takes a while to import

        if self._class is None:
            raise ConfigError(
                "The tools of a function or a named spec are known once these rollouts have been awaited."
            )
        self._tools = self._tools or Tools(self._class)
        return self._tools


class _Record(dict[str, Any]):
    """A key that was a record, such as a frozen dataclass."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(_name_of(self))


def _name_of(key: object) -> str:
    return json.dumps(as_json(key))


def _as_key(value: Any) -> Any:
    """JSON has made a list of each tuple."""
    return (
        tuple(map(_as_key, value)) if isinstance(value, list) else _Record(value) if isinstance(value, dict) else value
    )


def _shown(arguments: Any) -> str:
    with contextlib.suppress(RecursionError):
        return as_text(arguments or {})
    return "{}"


def _if_converted(given: object, kwargs: dict[str, Any]) -> str | None:
    """Return the JSON of a model's arguments, for the run to have, unless its tool gets them just so."""
    asked = json.dumps(as_json(given))
    return None if asked == json.dumps(as_json(kwargs)) else asked
