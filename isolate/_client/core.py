"""What a session does, for both clients."""

from __future__ import annotations

import contextlib
from typing import Any, Literal

from isolate._client import arguments
from isolate._client.hub import Hub
from isolate._client.recovery import ATTEMPTS, Standing
from isolate._client.transport.waiting import NodeLost, Waiter, unexpected
from isolate._spec import Step
from isolate._wire import protocol as p
from isolate._wire.failures import about
from isolate.errors import (
    EpisodeTaken,
    IsolateError,
    ReplayDiverged,
    SeedError,
    WorkerDied,
)


class Core(Standing):
    """One call at a time. Only `output`, `close` and `disown` may come from another thread meanwhile."""

    @classmethod
    async def open(cls, hub: Hub, waiter: Waiter, recipe: p.Recipe, build_seed: int = 0) -> Core:
        await hub.ready(waiter)
        core = cls(hub, waiter, await hub.place(waiter, recipe), recipe)
        core._build_seed = build_seed
        try:
            await core._begin(build_seed, None, keep=False)
        except BaseException:
            core.line.release()
            raise
        return core

    @classmethod
    async def attach(cls, hub: Hub, waiter: Waiter, episode_id: str) -> Core:
        arguments.check_episode_id(episode_id)
        await hub.ready(waiter)
        context = hub.placed(p.Recipe(""))
        async with hub.reserved(waiter, episode_id) as live_at:
            core = cls(hub, waiter, live_at or await hub.place(waiter, None), context)
            try:
                request = p.Attach(core.line.session, episode_id, context)
                grant = await waiter.expect(core.line.link, request, p.Grant, episode_id)
                core.recipe = grant.recipe or context
                core._take(grant)
            except BaseException:
                core.line.release(abandon=True)  # another try may go better, so the episode must stay
                raise
        return core

    async def reset(self, seed: Any, episode_id: str | None, kwargs: dict[str, Any]) -> Step:
        if self.state == "closed":
            self._refuse()
        if seed is not None and not self.traits.seedable:
            raise SeedError(f"{self.recipe.target} forbids seeding. Call reset() with no seed.")
        if self.traits.seedable:
            seed = arguments.fresh_seed() if seed is None else arguments.as_seed(seed)
        chosen = episode_id is not None
        episode_id = (
            arguments.new_episode_id(self.label) if episode_id is None else arguments.check_episode_id(episode_id)
        )
        encoded = self.codec.encode(kwargs, "kwargs")
        keep = self.traits.reuse_worker or self.keep == "always" or (self.keep == "first" and self.episode_id is None)
        carry = keep and self.seq > 0 and self._ended is None
        if carry and self.state != "starting" and (self.traits.replayable or self.state == "busy"):
            with contextlib.suppress(WorkerDied, TimeoutError, ReplayDiverged, EpisodeTaken):
                await self._call(p.Locate, self._timeout)  # what it carries is worth a replay
        for _ in range(ATTEMPTS):
            fresh = self.seq == 0 and (self.traits.prebuilt or seed == self.traits.built_under)
            reusable = (self.state == "idle" and fresh) or (self.state in ("idle", "starting") and carry)
            await self._begin(
                arguments.fresh_seed() if seed is None else seed, episode_id, keep=reusable, chosen=chosen
            )
            self.episode_id, self.seed, self.last = episode_id, seed, None
            call = p.Reset(self.seq + 1, self.traits.reset_timeout, episode_id, seed, encoded, self.watch)
            answer = await self._exchange(call)
            if not isinstance(answer, p.Gone):
                return self._step_of(self._accept(answer))
            gone = answer
            if gone.in_call or not (gone.failure or self.traits.replayable):
                break
        self._end(gone, "It didn't start. Call reset() again.")

    async def step(self, action: Any, timeout: float | None = None) -> Step:
        if self.last is None or (self.state != "busy" and (self.last.terminated or self.last.truncated)):
            self._refuse()
        timeout = self.traits.step_timeout if timeout is None else arguments.as_timeout(timeout)
        try:
            encoded = self.codec.encode(action, "action")
        except IsolateError as error:
            raise about(error, self.episode_id) from None
        return self._step_of(await self._call(p.Act, timeout, encoded, self.watch))

    async def roll_over(self, kwargs: dict[str, Any]) -> Step:
        return self._step_of(
            await self._call(p.Rollover, self.traits.reset_timeout, self.codec.encode(kwargs, "kwargs"))
        )

    async def get(self, path: str) -> Any:
        return await self._reach(p.Get, path, False)

    async def probe(self, path: str) -> tuple[Literal["value", "callable", "missing"], Any]:
        """Return what is at `path`, with its value, or with the reason if it is missing."""
        kind, value = await self._reach(p.Get, path, True)
        return kind, value

    async def set(self, path: str, value: Any) -> None:
        await self._reach(p.Set, path, self.codec.encode(value))
        self.keep = self.keep or "first"  # a `set` before the first reset is meant for that episode

    async def invoke(
        self,
        path: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        return await self._reach(p.Invoke, path, self.codec.encode([args, kwargs or {}], "arguments"), timeout)

    async def fork(self, n: int) -> list[Core]:
        arguments.check_count(n)
        if self.last is None:
            self._refuse()
        if n == 0:
            return []
        for _ in range(ATTEMPTS):
            await self._settle()
            link = self.line.link
            forks = [Core(self.hub, self.waiter, link, self.recipe) for _ in range(n)]
            children = [(fork.line.session, arguments.new_episode_id()) for fork in forks]
            try:
                reply = await self.waiter.ask(link, p.Branch(self.line.session, self.seq, children))
            except BaseException:
                for fork in forks:  # the traceback would keep them open
                    fork.release()
                raise
            if isinstance(reply, p.Grants):
                for fork, grant in zip(forks, reply.grants, strict=True):
                    fork._take(grant)
                    fork.keep = self.keep
                return forks
            if not (reply is None or isinstance(reply, p.Gone)):
                break
            await self._call(p.Locate, self._timeout)  # finds the worker gone, and recovers or says why not
        raise unexpected(reply, self.episode_id)

    async def output(self) -> str:
        if self.state == "closed":
            self._refuse()
        with contextlib.suppress(NodeLost):
            return (await self.waiter.expect(self.line.link, p.Tail(self.line.session), p.Printed)).text
        return ""

    async def close(self) -> None:
        self._shut("The session has been closed. Open another.")
        await self.line.close()

    def release(self) -> None:
        """Close without waiting."""
        self._shut("The session has been closed. Open another.")
        self.line.release()

    def disown(self, reason: str, *, inherited: bool = False) -> None:
        self._shut(reason)
        self.line.forget(inherited=inherited)

    async def _reach(self, kind: Any, path: str, argument: Any, timeout: float | None = None) -> Any:
        answer = await self._call(kind, timeout or self.traits.step_timeout, arguments.check_path(path), argument)
        return self.codec.decode(answer.value)
