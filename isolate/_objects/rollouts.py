"""What every trainer needs, with no trainer in it: objects by key, their tools, and one policy for faults."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Generator, Hashable
from typing import Any, Self

from isolate._client.lowlevel import BaseClient, Options, client_of, open_async, open_object_async
from isolate._journal import GIVEN_REWARD
from isolate._objects import faults, games
from isolate._objects.classes import class_in, reset_arguments, spec_for, spec_with
from isolate._objects.faults import CRASHES, ENVIRONMENT_FAILED, FAULTS, Fate
from isolate._objects.link import Link
from isolate._objects.remote import Remote, path_of
from isolate._protocol.failures import printable
from isolate._spec import Spec, for_a_model
from isolate._values.plain import as_result, without_addresses
from isolate.errors import (
    ConfigError,
    EncodeError,
    EpisodeExists,
    EpisodeOver,
    SpecError,
    UnknownEpisode,
)


class _Rollout:
    def __init__(self) -> None:
        self.fate = Fate()
        self.link: Link | None = None
        self.game: games.TextArenaGame | None = None
        self.turn = asyncio.Lock()
        self.used_at = time.monotonic()


class Rollouts:
    """A process for each rollout of a class, of a function that builds an object, or of a `textarena:` target.

    `spec_fields` are those of `Spec`. A rollout that gets no call for `idle_seconds` is closed.
    """

    def __init__(
        self,
        target: Callable[..., Any] | str | Spec,
        *,
        fault_reward: float = 0.0,
        idle_seconds: float = 1800.0,
        runtime: BaseClient | None = None,
        **spec_fields: Any,
    ) -> None:
        self._is_game = games.is_game(target)
        builds = target.target if isinstance(target, Spec) else target
        if not (self._is_game or callable(builds)):
            raise SpecError(
                f"Rollouts takes a class, a function that builds an object or a 'textarena:' target, not {target!r}."
            )
        if not (isinstance(idle_seconds, int | float) and idle_seconds > 0):
            raise ConfigError(f"idle_seconds must be a positive number, not {idle_seconds!r}.")
        self._spec = for_a_model(spec_with(target, spec_fields))
        self._runtime = runtime
        self._fault_reward = faults.as_reward(fault_reward)
        self._idle_seconds = float(idle_seconds)
        self._class: Any = games.TextArenaGame if self._is_game else builds if isinstance(builds, type) else None
        self._tools: dict[str, Any] | None = None
        self._rollouts: dict[Hashable, _Rollout] = {}
        self._reaper: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def tools(self) -> list[dict[str, Any]]:
        """Each tool's `name`, `description` and `parameters`, which is a JSON Schema."""
        return json.loads(json.dumps([tool.schema for tool in self._tools_by_name().values()]))  # type: ignore[no-any-return]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._rollouts

    async def start(self, key: Hashable, /, seed: Any = None, **row: Any) -> Any:
        """Build a rollout under its seed, and return what its `reset` gave. With no seed, the row stands for one."""
        if self._closed:
            raise EpisodeOver("These rollouts have been closed.")
        if key in self._rollouts:
            raise EpisodeExists(f"There is a rollout {key!r} already. Finish it first, or choose another key.")
        self._rollouts[key] = rollout = _Rollout()
        if self._reaper is None or self._reaper.done():
            self._reaper = asyncio.create_task(self._close_idle())
        try:
            async with rollout.turn:
                return await self._start(rollout, faults.seed_from(row if seed is None else seed), seed, row)
        except BaseException as error:
            if isinstance(error, CRASHES):
                return rollout.fate.after(error)
            if self._rollouts.get(key) is rollout:
                del self._rollouts[key]
            if rollout.link is not None:
                rollout.link.driver.release()
            raise
        finally:
            rollout.used_at = time.monotonic()
            if self._closed and rollout.link is not None:
                rollout.link.driver.release()

    async def call(self, key: Hashable, name: str, arguments: Any = None) -> str:
        """Call a tool, and return what the model should see. `arguments` is a dict, or its JSON."""
        return (await self.attempt(key, name, arguments))[0]

    async def finish(self, key: Hashable) -> float:
        """Return the rollout's reward, or `fault_reward` if it was lost, and close it."""
        rollout = self._find(key)
        del self._rollouts[key]
        async with rollout.turn:
            try:
                return await (_given(rollout, self._fault_reward) if rollout.fate.lost else self._reward(rollout))
            except FAULTS as fault:
                rollout.fate.after(fault)
                return self._fault_reward
            finally:
                await self._close(rollout)

    async def close(self) -> None:
        """Close every rollout, with no reward."""
        self._closed, rollouts, self._rollouts = True, self._rollouts, {}
        if self._reaper is not None:
            self._reaper.cancel()
        await asyncio.gather(*map(self._close, rollouts.values()))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._class is None:  # only by calling the function can its tools be known
            link = await self._open(0)
            try:
                self._class = await link.run(class_in, link)
            finally:
                await link.session.close()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def attempt(self, key: Hashable, name: str, arguments: Any = None) -> tuple[str, bool]:
        """Like `call`, but also return whether the call failed, for a protocol that marks errors."""
        rollout = self._find(key)
        async with rollout.turn:
            try:
                if rollout.fate.lost or rollout.link is None:
                    return ENVIRONMENT_FAILED, True
                if (tool := self._tools_by_name().get(name) if isinstance(name, str) else None) is None:
                    return f"There is no tool {name!r}. The tools are: {', '.join(self._tools_by_name())}.", True
                try:
                    given = json.loads(arguments) if isinstance(arguments, str) else arguments
                    args, kwargs = tool.arguments({} if given is None else given)
                    rollout.link.driver.codec.encode_arguments(args, kwargs)
                except EncodeError as error:
                    return f"Wrong arguments for {name}. {error}", True
                except (ValueError, RecursionError) as error:
                    prefix = "" if type(error) is ValueError else f"The arguments for {name} aren't JSON: "
                    return f"{prefix}{error}", True
                return await self._use(rollout, rollout.link, name, args, kwargs)
            finally:
                rollout.used_at = time.monotonic()

    async def _use(self, rollout: _Rollout, link: Link, name: str, args: Any, kwargs: Any) -> tuple[str, bool]:
        try:
            if (game := rollout.game) is not None:
                step = None if game.done else await link.run(link.driver.step, kwargs["action"])
                return games.GAME_OVER if step is None else game._show(step), False
            return await _as_text(link, await link.call(None, name, args, kwargs)), False
        except FAULTS as fault:
            return rollout.fate.after(fault, link.driver), True
        except BaseException as error:
            if error.__cause__ is None:  # it is ours, as a cancellation is. The tool's own has its traceback there
                raise
            return f"{type(error).__name__}: {error}", True

    async def _start(self, rollout: _Rollout, seed: int, given_seed: Any, row: dict[str, Any]) -> Any:
        rollout.link = link = await self._open(seed)
        if self._is_game:
            rollout.game = games.TextArenaGame()
            first = rollout.game._show(await link.run(link.driver.reset, seed, None, games.reset_options(row)))
        else:
            self._class = self._class or await link.run(class_in, link)
            envelope: dict[str, Any] = {"task": row}
            if callable(reset := getattr(self._class, "reset", None)):
                kwargs = {**row, "seed": seed if given_seed is None else given_seed}
                envelope = reset_arguments(reset, (), kwargs)[1]
            first = await link.reset(None, seed, {**envelope, "fault_reward": self._fault_reward})
        if tags := faults.tags_of(row):
            await link.session.tag(**tags)
        return first

    async def _open(self, seed: int) -> Link:
        client = client_of(self._runtime)
        if self._is_game:
            return Link(await open_async(client, self._spec, Options(seed)))
        return Link(await open_object_async(client, spec_for(self._spec, (), {}), seed))

    async def _reward(self, rollout: _Rollout) -> float:
        if rollout.game is not None:
            return rollout.game.reward
        if rollout.link is None or not hasattr(self._class, "get_reward"):
            return await _given(rollout, 0.0)
        return float(await rollout.link.call(None, "get_reward", (), {}))

    async def _close(self, rollout: _Rollout) -> None:
        if (link := rollout.link) is not None:
            try:
                await link.driver.close(replaced=True)
            except CRASHES as fault:  # it costs this rollout no reward, and the trainer no step
                faults.log.warning("A rollout wasn't closed well: %s", printable(str(fault)))

    async def _close_idle(self) -> None:
        while self._rollouts:
            await asyncio.sleep(min(self._idle_seconds / 4, 30))
            stale = time.monotonic() - self._idle_seconds
            for key, rollout in list(self._rollouts.items()):
                if rollout.used_at < stale and not rollout.turn.locked() and self._rollouts.get(key) is rollout:
                    del self._rollouts[key]
                    with contextlib.suppress(*FAULTS):
                        await self._close(rollout)

    def _find(self, key: Hashable) -> _Rollout:
        if (rollout := self._rollouts.get(key)) is None:
            raise UnknownEpisode(
                f"There is no rollout {key!r}. It was never started, has been finished, or was idle for "
                f"{self._idle_seconds:g} s."
            )
        return rollout

    def _tools_by_name(self) -> dict[str, Any]:
        from isolate._objects.tools import tools_of  # pydantic takes a while to import

        if self._class is None:
            raise ConfigError("The tools of what a function builds are known once these rollouts have been awaited.")
        if self._tools is None:
            self._tools = tools_of(self._class)
        return self._tools


async def _given(rollout: _Rollout, reward: float) -> float:
    """Note it for the run. If the worker has died, the crash stands for that."""
    if rollout.link is not None and rollout.link.driver.running:
        with contextlib.suppress(*FAULTS):
            await rollout.link.session.tag(**{GIVEN_REWARD: reward})
    return reward


async def _as_text(link: Link, result: Any) -> str:
    if isinstance(result, Remote):
        return without_addresses(await link.call(None, f"{path_of(result)}.__str__", (), {}))
    return as_result(result)
