"""Gets a session its worker: a new one, one that replays a journal, or a fork of another."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from isolate._broker.processes.child import CLOSE_TIMEOUT, Child, Death
from isolate._broker.processes.supervisor import Supervisor
from isolate._broker.processes.templates import ATTEMPTS, Templates
from isolate._broker.seats import Seat
from isolate._broker.store import Store, remove
from isolate._files.settings import Settings
from isolate._spec import RESET_TIMEOUT
from isolate._wire import journal
from isolate._wire.failures import error_of
from isolate._wire.orders import Adopt, Build, Holder, Order, Ready, Replay, Unsafe
from isolate._wire.protocol import Failure, Grant, Position, Recipe
from isolate.errors import NotReplayable


class Staffing:
    def __init__(
        self, settings: Settings, supervisor: Supervisor, templates: Templates, store: Store, *, shared: bool
    ) -> None:
        self._settings = settings
        self._supervisor = supervisor
        self._templates = templates
        self._store = store
        self._shared = shared

    def warm(self) -> list[str]:
        return self._templates.targets()

    def assign(self, seat: Seat, recipe: Recipe | None) -> None:
        if recipe != seat.recipe:
            if seat.template is not None:
                seat.template.release()
            seat.recipe, seat.template = recipe, None if recipe is None else self._templates.use(recipe)

    def dismiss(self, seat: Seat, *, gently: bool = True) -> Child | None:
        """End the seat's worker, and return it."""
        worker, traits, seat.worker, seat.traits = seat.worker, seat.traits, None, None
        if worker is not None:
            worker.retire(gently=gently and (traits is None or traits.needs_close))
            remove(f"{worker.folder}.{seat.session}")
            remove(journal.draft_of(self._store.journals, seat.session))
        return worker

    async def build(self, seat: Seat, seed: int) -> Grant:
        recipe = seat.recipe
        assert recipe is not None
        return await self._hire(seat, lambda: Build(self._holder(seat), recipe, seed))

    async def replay(self, seat: Seat, source: str, seq: int | None, expect: str | None) -> Grant:
        episode_id = seat.episode_id
        assert episode_id is not None
        return await self._hire(seat, lambda: Replay(self._holder(seat), source, episode_id, seq, expect))

    async def adopt(self, seat: Seat) -> Grant:
        """Have the seat's live worker serve the seat's present session. Raises `Death`."""
        assert seat.episode_id is not None
        return await self._instruct(seat, Adopt(self._holder(seat), seat.episode_id))

    async def fork(self, seat: Seat, parent: Seat, seq: int) -> Grant:
        """Copy the parent's process if that is safe, or else replay its journal."""
        assert parent.traits is not None and parent.worker is not None and parent.episode_id is not None
        replayable, source = parent.traits.replayable, self._store.path(parent.owner, parent.episode_id)
        session, seedable, reason = parent.session, parent.traits.seedable, "has lost its worker"
        async with seat.peer.turn:
            if parent.worker is not None and parent.worker.death is None:
                seat.worker, born = self._supervisor.fork(parent.worker)
                if isinstance(report := await born, Unsafe):
                    reason = report.reason
        if seat.worker is not None:
            with contextlib.suppress(Death):
                return await self.adopt(seat)
        if not replayable:
            why_not = "its spec forbids that. Pass Spec(replayable=True) if its steps have no outside effects"
            if not (seedable and self._settings.journal):
                why_not = "journals are off" if seedable else "it forbids seeding"
            raise NotReplayable(f"It can't be forked live, as the environment {reason}. Nor by replay, as {why_not}.")
        return await self.replay(seat, source, seq, session)

    def grant(self, seat: Seat, position: Position | None = None) -> Grant:
        assert seat.worker is not None
        return Grant(
            seat.worker.pid,
            f"{seat.worker.folder}.{seat.session}" if seat.peer.local else None,
            self._store.path(seat.owner, seat.episode_id) if seat.episode_id and self._settings.journal else None,
            seat.traits,
            position,
        )

    async def _hire(self, seat: Seat, order: Callable[[], Order]) -> Grant:
        template = seat.template
        assert template is not None
        attempts = ATTEMPTS
        while True:
            prebuilt = seat.traits is not None and seat.traits.prebuilt
            earlier = self.dismiss(seat)
            seat.worker = await self._templates.take(template, seat.peer.turn)
            if earlier is not None and not prebuilt:
                # The constructor may want a port or a file that the earlier instance still holds.
                await asyncio.wait([earlier.ended], timeout=2 * CLOSE_TIMEOUT)
            try:
                return await self._instruct(seat, order())
            except Death as death:
                attempts -= 1
                if not (death.accidental and attempts):
                    raise

    async def _instruct(self, seat: Seat, order: Order) -> Grant:
        assert seat.worker is not None and seat.recipe is not None
        report = await seat.worker.ask(order, max(seat.recipe.reset_timeout or 0, RESET_TIMEOUT))
        if isinstance(report, Failure):
            self.dismiss(seat, gently=False)
            raise error_of(report)
        assert isinstance(report, Ready) and report.position is not None
        seat.traits = report.traits
        if report.position.episode_id is not None:
            seat.seed = report.position.seed
        return self.grant(seat, report.position)

    def _holder(self, seat: Seat) -> Holder:
        settings = self._settings
        return Holder(
            seat.session,
            seat.owner,
            seat.peer.local,
            self._store.journals if settings.journal else "",
            settings.fsync,
            self._shared,
            settings.metrics is not None,
        )
