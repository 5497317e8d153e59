"""Gets a session its worker: a new one, one that replays a journal, a checkpoint, or a fork of another."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from isolate._broker.processes.child import CLOSE_TIMEOUT, Child, Death
from isolate._broker.processes.supervisor import Supervisor
from isolate._broker.processes.templates import ATTEMPTS, Templates
from isolate._broker.session_table import Checkpoint, SessionEntry, SessionTable
from isolate._broker.store import Store, remove
from isolate._files.settings import Settings
from isolate._protocol.failures import error_of
from isolate._protocol.messages import Failure, Grant, Position, Recipe
from isolate._protocol.status_table import RENEWALS
from isolate._protocol.supervisor_messages import Build, ChangeHolder, Holder, Instruction, Ready, Replay, Unsafe
from isolate._spec import RESET_TIMEOUT
from isolate.errors import AtCapacity, EpisodeOver, IsolateError, NotReplayable, SpecError, UnknownEpisode


class Provisioning:
    def __init__(
        self,
        settings: Settings,
        sessions: SessionTable,
        supervisor: Supervisor,
        templates: Templates,
        store: Store,
        *,
        shared: bool,
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._supervisor = supervisor
        self._templates = templates
        self._store = store
        self._shared = shared

    def warm(self) -> list[str]:
        return self._templates.targets()

    def assign(self, entry: SessionEntry, recipe: Recipe | None) -> None:
        if recipe != entry.recipe:
            if entry.template is not None:
                entry.template.release()
            entry.recipe, entry.template = recipe, None if recipe is None else self._templates.use(recipe)

    def end_worker(self, entry: SessionEntry, *, gently: bool = True) -> Child | None:
        """End the session's worker, and return it."""
        self._sessions.refresh(entry)
        worker, traits, entry.worker, entry.traits = entry.worker, entry.traits, None, None
        if worker is not None:
            worker.retire(gently=gently and (traits is None or traits.quits_gently))
            remove(worker.socket_for(entry.session))
        return worker

    async def build(self, entry: SessionEntry, seed: int, on_commit: Callable[[], None] = lambda: None) -> Grant:
        """`on_commit` is called once there is a process for it. Until then a refusal leaves the session as it was."""
        recipe = entry.recipe
        assert recipe is not None
        return await self._new_worker(entry, lambda: Build(self._holder(entry), recipe, seed), on_commit)

    async def replay(self, entry: SessionEntry, source: str, seq: int | None, expect: str | None) -> Grant:
        return await self._new_worker(entry, lambda: self._replay(entry, source, seq, expect), lambda: None)

    async def resume(self, entry: SessionEntry, source: str, seq: int | None, *, replayable: bool) -> Grant | None:
        """Have the session's checkpoint take over, if it has one that will do."""
        checkpoint, worker = entry.checkpoint, entry.worker
        if checkpoint is None or worker is None or checkpoint.renewals != worker.cells[RENEWALS]:
            return None
        if checkpoint.seq != seq and (not replayable or (seq is not None and checkpoint.seq > seq)):
            return None
        worker.kill()
        await asyncio.wait([worker.ended], timeout=CLOSE_TIMEOUT)  # the checkpoint is to write to the same file
        if worker.death is None or entry.checkpoint is not checkpoint:
            return None
        self.end_worker(entry)
        entry.worker, entry.checkpoint = checkpoint.process, None
        with contextlib.suppress(Death):
            return await self._instruct(entry, self._replay(entry, source, seq, None))
        return None

    async def change_holder(self, entry: SessionEntry) -> Grant:
        """Have the live worker serve the entry's present session. Raises `Death`."""
        assert entry.episode_id is not None
        return await self._instruct(entry, ChangeHolder(self._holder(entry), entry.episode_id))

    async def fork(self, entry: SessionEntry, parent: SessionEntry, seq: int) -> Grant:
        """Copy the parent's process if that is safe, or else replay its journal."""
        assert parent.traits is not None and parent.episode_id is not None
        replayable, source = parent.traits.replayable, self._store.path(parent.owner, parent.episode_id)
        session, seedable, reason = parent.session, parent.traits.seedable, "has lost its worker"
        async with entry.peer.turn:
            if parent.worker is not None and parent.worker.death is None:
                entry.worker, born = self._supervisor.fork(parent.worker)
                if isinstance(report := await born, Failure):
                    raise error_of(report)
                reason = report.reason if isinstance(report, Unsafe) else reason
        try:
            if entry.worker is not None:
                with contextlib.suppress(Death):
                    return await self.change_holder(entry)
            if replayable:
                return await self.replay(entry, source, seq, session)
            why_not = "its spec forbids that. Pass Spec(replayable=True) if its steps have no outside effects"
            if not (seedable and self._settings.journal):
                why_not = "journals are off" if seedable else "it forbids seeding"
            raise NotReplayable(f"It can't be forked live, as the environment {reason}. Nor by replay, as {why_not}.")
        except IsolateError:
            if self._sessions.by_session.get(session) is not parent:
                raise EpisodeOver("It was closed, or attached elsewhere, while it was being forked.") from None
            raise

    async def checkpoint(self, entry: SessionEntry, seq: int) -> None:
        """Keep a paused fork of the worker, in place of the last one. Raises `Death`."""
        worker, recipe = entry.worker, entry.recipe
        assert worker is not None and recipe is not None
        self._sessions.admit_checkpoint(entry, asked=bool(recipe.checkpoint))
        renewals = worker.cells[RENEWALS]  # before the fork, so that a later episode can't pass for this one
        process, born = self._supervisor.fork(worker)
        try:
            report = await born
            if isinstance(report, Ready) and entry.worker is worker:
                self._sessions.admit_checkpoint(entry, asked=bool(recipe.checkpoint))  # it may have had to give way
                earlier, entry.checkpoint = entry.checkpoint, Checkpoint(process, seq, renewals)
                if earlier is not None:
                    earlier.process.retire(gently=False)
                return
        finally:
            if entry.checkpoint is None or entry.checkpoint.process is not process:
                process.retire(gently=False)
            if entry.checkpoint is None:
                self._sessions.drop_checkpoint(entry)
        if isinstance(report, Unsafe):
            raise SpecError(f"{recipe.target} can't have a checkpoint: it {report.reason}, which a fork can't copy.")
        raise error_of(report) if isinstance(report, Failure) else worker.death or Death("signal")

    def grant(self, entry: SessionEntry, position: Position | None = None) -> Grant:
        assert entry.worker is not None
        episode_id, journals = entry.claimed or entry.episode_id, self._settings.journal
        return Grant(
            entry.worker.pid,
            entry.worker.socket_for(entry.session) if entry.peer.local else None,
            self._store.path(entry.owner, episode_id) if episode_id and journals else None,
            entry.traits,
            position,
            journals=(self._store.journals, entry.owner) if journals else None,
            checkpoint=position is not None and entry.checkpoint is not None and entry.checkpoint.seq == position.seq,
        )

    async def _new_worker(
        self, entry: SessionEntry, instruction: Callable[[], Instruction], on_commit: Callable[[], None]
    ) -> Grant:
        assert entry.template is not None and entry.recipe is not None
        attempts = ATTEMPTS
        while True:
            self._supervisor.mend_folders()
            entry.template = await self._templates.best(entry.template, entry.recipe)
            worker = await self._templates.take(entry.template, entry.peer.turn)
            prebuilt = entry.traits is not None and entry.traits.prebuilt
            earlier, entry.worker = self.end_worker(entry), worker
            if entry.checkpoint is not None:
                entry.checkpoint.process.retire(gently=False)
                entry.checkpoint = None
            on_commit()
            if earlier is not None and not prebuilt:
                # The constructor may want a port or a file that the earlier instance still holds.
                await asyncio.wait([earlier.ended], timeout=2 * CLOSE_TIMEOUT)
            try:
                return await self._instruct(entry, instruction())
            except Death as death:
                attempts -= 1
                if not (death.accidental and attempts):
                    raise

    async def _instruct(self, entry: SessionEntry, instruction: Instruction) -> Grant:
        assert entry.worker is not None and entry.recipe is not None
        report = await entry.worker.ask(instruction, max(entry.recipe.reset_timeout or 0, RESET_TIMEOUT))
        if isinstance(report, Unsafe):
            raise UnknownEpisode(f"It has just ended: the environment {report.reason}.")
        if isinstance(report, Failure):
            self.end_worker(entry, gently=False)
            raise error_of(report)
        assert report.position is not None
        entry.traits, position = report.traits, report.position
        if position.episode_id is not None:
            entry.seed = position.seed
        if position.news and position.news.checkpoint and entry.claimed is None:  # or else its reset asks for one
            try:
                await self.checkpoint(entry, position.seq)
            except (SpecError, AtCapacity) as error:
                if isinstance(instruction, Build):
                    raise
                position.news.advice += [f"No checkpoint was made. {error}"] if entry.recipe.checkpoint else []
        return self.grant(entry, position)

    def _replay(self, entry: SessionEntry, source: str, seq: int | None, expect: str | None) -> Replay:
        assert entry.recipe is not None
        return Replay(self._holder(entry), entry.recipe, source, entry.episode_id, seq, expect)

    def _holder(self, entry: SessionEntry) -> Holder:
        settings = self._settings
        assert entry.worker is not None
        return Holder(
            entry.session,
            entry.owner,
            entry.peer.local,
            entry.worker.socket_for(entry.session),
            entry.slot,
            entry.levels,
            self._store.journals if settings.journal else "",
            self._store.temporary,
            settings.record,
            settings.fsync,
            self._shared,
            settings.metrics is not None,
        )
