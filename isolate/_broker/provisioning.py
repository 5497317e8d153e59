"""Gets a session its worker. There is one way: fork the nearest paused process, and replay up to the destination.

A template is the paused process that has no calls yet, so a new episode is only the shortest such journey.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence

from isolate._broker.folders import Folders
from isolate._broker.processes.child import DYING_TIMEOUT, Child, Death
from isolate._broker.processes.paused import PausedProcess
from isolate._broker.processes.supervisor import Supervisor
from isolate._broker.processes.templates import ATTEMPTS, Templates
from isolate._broker.session_table import SessionEntry, SessionTable
from isolate._broker.store import Store, remove
from isolate._files.settings import Settings
from isolate._protocol.failures import error_of, failure_of
from isolate._protocol.messages import EncodedSpec, Failure, Notices, Position, WorkerAssigned
from isolate._protocol.supervisor_messages import (
    ChangeHolder,
    Destination,
    KeepCheckpoint,
    NoRoom,
    Ready,
    Report,
    SessionConfig,
    Start,
    Unasked,
)
from isolate._spec import RESET_TIMEOUT
from isolate.errors import AtCapacity, EpisodeOver, IsolateError, NotReplayable, UnknownEpisode


class Provisioning:
    def __init__(
        self,
        settings: Settings,
        sessions: SessionTable,
        supervisor: Supervisor,
        templates: Templates,
        store: Store,
        folders: Folders,
        *,
        shared: bool,
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._supervisor = supervisor
        self._templates = templates
        self._store = store
        self._folders = folders
        self._shared = shared
        #: The broker's paths, which a sandbox hides. The first is its run folder.
        self.ours: list[str] = []

    def warm(self) -> list[str]:
        return self._templates.targets()

    def assign(self, entry: SessionEntry, spec: EncodedSpec | None) -> None:
        if spec != entry.spec:
            if entry.template is not None:
                entry.template.release()
            entry.spec, entry.template = spec, None if spec is None else self._templates.use(spec)

    def take_folder(self, entry: SessionEntry, wish: str | None) -> None:
        sandboxed = entry.spec is not None and entry.spec.sandbox is not None
        entry.folder = entry.folder or self._folders.take(wish, sandboxed=sandboxed)

    def end_worker(self, entry: SessionEntry, *, gently: bool = True, replaced: bool = False) -> Child | None:
        """End the session's worker, and return it."""
        self._sessions.refresh(entry)
        worker, capabilities, entry.worker, entry.capabilities = entry.worker, entry.capabilities, None, None
        if worker is not None:
            gently = gently and capabilities is not None and capabilities.quits_gently
            worker.retire(entry.spec.close_timeout if gently and entry.spec else None, replaced=replaced)
            remove(worker.socket_for(entry.session))
        return worker

    def release_folders(self, entry: SessionEntry, worker: Child | None) -> None:
        """Once the session's last worker has ended."""
        own, seen, entry.folder, entry.seen_folder = entry.folder, entry.seen_folder, None, None

        def release(_: object = None) -> None:
            if own is not None:
                own.vacate()
            if seen is not None:
                seen.release()

        release() if worker is None or worker.death is not None else worker.ended.add_done_callback(release)

    def nearest(
        self, entry: SessionEntry, seq: int | None, paused: Sequence[PausedProcess], *, replayable: bool
    ) -> PausedProcess | None:
        """Return the paused process from which the session can get to `seq` calls with the least to replay."""

        def will_do(each: PausedProcess) -> bool:
            on_the_way = each.seq == seq or (replayable and (seq is None or (each.seq or 0) < seq))
            return each.usable and on_the_way and (each.folder is entry.folder or each.copy_blocker is None)

        for each in sorted(filter(will_do, paused), key=lambda each: each.seq or 0, reverse=True):
            if (path := each.left_changed(entry.folder)) is None:
                return each
            if not replayable:
                reason = (
                    f"Going back would leave {path!r} as it has been written since. Pass sandbox=True or private_cwd, "
                    "under which such files go back too."
                )
                raise error_of(Failure("NotReplayable", reason, details={"reason": reason}))
        return None

    async def build(
        self, entry: SessionEntry, seed: int, on_commit: Callable[[], None] = lambda: None
    ) -> WorkerAssigned:
        return await self.go_to(entry, Destination(), [], replayable=True, seed=seed, on_commit=on_commit)

    async def go_to(
        self,
        entry: SessionEntry,
        destination: Destination,
        paused: Sequence[PausedProcess],
        *,
        replayable: bool,
        seed: int = 0,
        on_commit: Callable[[], None] = lambda: None,
    ) -> WorkerAssigned:
        """`on_commit` is called once there is a process for it. Until then a refusal leaves the session as it was."""
        committed, earlier, attempts = False, None, ATTEMPTS
        while True:
            self._supervisor.mend_folders()
            self.take_folder(entry, destination.folder)
            nearest = self.nearest(entry, destination.seq, paused, replayable=replayable)
            if nearest is None and not replayable:
                kind = EpisodeOver if committed else NotReplayable
                raise kind("Its paused process is gone, and it isn't replayable, so it is never executed again.")
            try:
                worker = await self._fork(entry, nearest)
            except AtCapacity:  # the system has no process or descriptor left
                if not await self._end_warm_workers():
                    raise
                continue
            same = nearest is not None and nearest.instance is entry.instance  # whose `close` would release its own
            could_hold = (
                entry.capabilities is None or entry.capabilities.quits_gently or not entry.capabilities.prebuilt
            )
            ending, entry.worker = self.end_worker(entry, gently=not same, replaced=True), worker
            entry.instance = object() if nearest is None else nearest.instance
            worker.on_unasked = functools.partial(self._on_unasked, entry, worker)
            if nearest not in entry.checkpoints.paused:
                self._sessions.free(entry.checkpoints)
            if not committed:
                committed, earlier = True, ending
                on_commit()
            self._see_at(entry, destination.folder)
            if ending is not None and could_hold:
                await self._await_end(entry, ending)
            keeps, follows = nearest in entry.checkpoints.paused, entry.claimed is not None
            assert entry.spec is not None
            try:
                start = Start(self._config(entry), entry.spec, seed, entry.episode_id, destination, keeps, follows)
                return _with_warning(await self._instruct(entry, start), earlier)
            except Death as death:
                attempts -= 1
                if not (attempts and (death.accidental or nearest)):
                    raise
                paused = [each for each in paused if each is not nearest or death.accidental]
            except IsolateError as error:
                if type(error) is not IsolateError:  # which is a failure to start or to wake, as when files have gone
                    raise
                if nearest is not None and replayable:
                    paused = [each for each in paused if each is not nearest]
                    continue
                attempts -= 1
                if not attempts:
                    raise

    async def change_holder(self, entry: SessionEntry) -> WorkerAssigned:
        """Have the live worker serve the entry's present session. Raises `Death`."""
        assert entry.episode_id is not None
        return await self._instruct(entry, ChangeHolder(self._config(entry), entry.episode_id))

    def pause(
        self, entry: SessionEntry, on_report: Callable[[Report | None], object], *, checkpoint: bool = False
    ) -> PausedProcess:
        assert entry.worker is not None and entry.folder is not None
        paused = PausedProcess(entry.instance, entry.folder, entry.seen_folder)

        def note(report: Report | None) -> None:
            paused.note(report)
            on_report(report)

        try:
            paused.process = self._supervisor.pause(entry.worker, note, entry.folder.path, checkpoint=checkpoint)
        except AtCapacity:
            paused.end()
            raise
        return paused

    def assigned(self, entry: SessionEntry, position: Position) -> WorkerAssigned:
        assert entry.worker is not None and entry.folder is not None and entry.spec is not None
        return WorkerAssigned(
            entry.worker.pid,
            entry.worker.socket_for(entry.session) if entry.peer.local else None,
            entry.capabilities,
            position,
            journals=(self._store.journals, entry.owner) if self._settings.journal else None,
            checkpoint=any(each.seq == position.seq for each in entry.checkpoints.paused),
            folder=entry.worker.shown,
        )

    async def _fork(self, entry: SessionEntry, paused: PausedProcess | None) -> Child:
        if paused is None:
            assert entry.template is not None and entry.spec is not None
            entry.template = await self._templates.best(entry.template, entry.spec)
            return await self._templates.take(entry.template, entry.peer.turn)
        async with entry.peer.turn:
            worker, born = self._supervisor.fork(paused.process)
            try:
                report = await born
            except BaseException:
                worker.retire()
                raise
        if isinstance(report, Failure):
            raise error_of(report)
        return worker

    async def _end_warm_workers(self) -> bool:
        """Return whether there were any."""
        workers = [(entry, entry.worker) for entry in self._sessions.warm()]
        ending = [worker.ended for entry, worker in workers if worker and self._sessions.evict(entry)]
        if ending:
            await asyncio.wait(ending, timeout=DYING_TIMEOUT)
        return bool(ending)

    async def _await_end(self, entry: SessionEntry, worker: Child) -> None:
        """The next worker may want a port that this one holds, and is about to change their folder."""
        if worker.death is None:
            await asyncio.wait([worker.ended], timeout=worker.close_timeout + DYING_TIMEOUT)
        if entry.folder is not None and entry.folder.has_files():
            self._supervisor.sweep()  # the worker's daemons might go on writing there

    def _see_at(self, entry: SessionEntry, path: str | None) -> None:
        earlier, entry.seen_folder = entry.seen_folder, self._folders.at(path)
        if earlier is not None:
            earlier.release()

    async def _instruct(self, entry: SessionEntry, instruction: Start | ChangeHolder) -> WorkerAssigned:
        assert entry.worker is not None and entry.spec is not None
        report = await entry.worker.ask(instruction, max(entry.spec.reset_timeout or 0, RESET_TIMEOUT))
        if isinstance(report, Failure):
            self.end_worker(entry, gently=False)
            raise error_of(report)
        if not isinstance(report, Ready) or report.position is None:
            raise UnknownEpisode("It has just ended: the environment has been reset since.")
        entry.capabilities, entry.parent, entry.worker.shown = report.capabilities, report.parent, report.shown
        entry.checkpoints.keep(entry.checkpoints.paused[-1:])
        self._see_at(entry, report.folder)
        if report.position.episode_id is not None:
            entry.seed = report.position.seed
        return self.assigned(entry, report.position)

    def _on_unasked(self, entry: SessionEntry, worker: Child, message: Unasked) -> None:
        place = entry.checkpoints

        def keep(wanted: Callable[[PausedProcess], bool]) -> None:
            place.keep(list(filter(wanted, place.paused)))
            if not place.paused:
                self._sessions.free(place)

        if entry.worker is not worker or entry.spec is None:
            return  # the worker is being ended
        if isinstance(message, KeepCheckpoint):
            keep(lambda each: each.seq == message.seq)
            return
        try:
            place.needed = bool(entry.spec.checkpoint)
            self._sessions.reserve(place, "a checkpoint", evict=place.needed)
            place.is_standing = place.needed
            place.keep(place.paused[-1:])
            place.paused.append(self.pause(entry, lambda _: keep(lambda each: each.usable), checkpoint=True))
        except AtCapacity as error:
            keep(lambda each: each.usable)
            worker.send(NoRoom(failure_of(error)))

    def _config(self, entry: SessionEntry) -> SessionConfig:
        settings = self._settings
        assert entry.worker is not None and entry.folder is not None
        return SessionConfig(
            entry.session,
            entry.owner,
            entry.peer.local,
            entry.worker.socket_for(entry.session),
            entry.slot,
            entry.levels,
            entry.folder.path,
            self._store.journals if settings.journal else "",
            self._store.temporary,
            settings.record,
            settings.fsync,
            self._shared,
            settings.metrics is not None,
            self.ours if entry.spec and entry.spec.sandbox else self.ours[:1],
        )


def _with_warning(assigned: WorkerAssigned, earlier: Child | None) -> WorkerAssigned:
    if earlier is not None and (warning := earlier.close_problem) and (position := assigned.position) is not None:
        position.notices = position.notices or Notices()
        position.notices.advice.append(warning)
    return assigned
