"""A worker's life: it starts, serves its session, leaves paused copies of itself, and quits.

A copy comes back to life in `serve`, and starts just as a fork of a template does, only with less to replay.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import replace

from isolate import _journal as journal
from isolate._protocol import messages as p
from isolate._protocol.failures import describe, error_of, failure_of
from isolate._protocol.status_table import CALLS, EVICTED, NAMINGS, OVER, RESTS, RESTS_UNTIL, STEPS, write_name
from isolate._protocol.supervisor_messages import ChangeHolder, Pause, Paused, Quit, Ready, Reap, Start, Unsafe
from isolate._system import namespaces, system
from isolate._system.posix import set_variable
from isolate._system.shortage import shortage
from isolate.errors import EpisodeOver, IsolateError, JournalError
from isolate.plugins import Adapter

from ..confining import effects, sandbox
from ..confining.file_use import Logs, SharedFiles
from ..confining.folders import Folder
from ..forking.blockers import Blocker, Holdings
from ..forking.pausing import Image
from ..interpreter import heap, modules, notices
from ..process import Message, Process, looked_up, refusal_of
from ..running import families
from ..running.baseline import Baseline
from ..running.builder import Builder
from ..running.executor import Executor
from ..running.renewal import Closed, Renewal
from ..running.replay import build_for, replay
from ..seeding import external, generators
from .calls import Calls
from .checkpoints import PAUSE_TIMEOUT, Checkpoints
from .journaling import Journal
from .listener import Listener

_SLOT_KEPT = (
    "A fork or a snapshot's copy keeps the ISOLATE_SLOT that its parent had read, so the two may share a port. Read "
    "the variable each time that it is needed."
)


class _IsPaused(BaseException):
    """Unwinds the stack of a process that has just become a paused one."""


class Worker:
    def __init__(self, process: Process, builder: Builder, holdings: Holdings) -> None:
        self._process = process
        self._builder = builder
        self._holdings = holdings
        self._image: Image | None = None  # from being paused until it is woken
        self._listener = Listener(process, None, None)
        self._folder: Folder
        self._journal: Journal
        self._executor: Executor
        self._checkpoints: Checkpoints
        self._renewal: Renewal
        self._capabilities: p.Capabilities
        self._slot = 0
        self._named: tuple[str | None, int | None] = None, None  # the episode and seed that the broker was told

    def serve(self, instruction: object) -> None:
        while isinstance(instruction, Start):
            try:
                self._work(instruction)
                return
            except _IsPaused:
                pass
            instruction = self._process.serve_forks(is_paused=True).content

    def _work(self, start: Start) -> None:
        process = self._process
        process.own_output(is_woken=self._image is not None)
        system.adopt_orphans()  # so that the environment's daemons are seen to be its own
        system.let_wakers_run()
        calls = self._ready_after(self._start, start)
        while True:
            calls.serve(self._listener)
            message = process.receive()
            if isinstance(instruction := message.content, Quit):
                self._quit(replaced=instruction.replaced)
                return
            if isinstance(instruction, Pause):
                self._pause_for_supervisor(message)
            elif isinstance(instruction, Reap):
                process.reap(instruction)
            elif instruction.episode_id != self._executor.episode_id:
                process.report(Unsafe("has been reset since"))
            else:
                calls = self._ready_after(self._change_holder, instruction)

    # Starting

    def _ready_after(self, obey: Callable[[Any], None], instruction: Start | ChangeHolder) -> Calls:
        """Obey the instruction, listen for its session, and report. Any failure ends this worker."""
        process, config = self._process, instruction.config
        if "ISOLATE_SLOT" in looked_up and config.slot != self._slot:
            notices.pending().advice.append(_SLOT_KEPT)
        set_variable("ISOLATE_SLOT", str(config.slot))
        self._slot = config.slot
        notices.set_levels(config.levels)
        try:
            if notices.spare_copy is None:
                notices.spare_copy = process.open_beside(".log")
            obey(instruction)
            self._listener.close()
            on_wake = self._check_cwd if self._folder.private_cwd else None
            self._listener = Listener(process, config.socket if config.local else None, on_wake)
            if names := self._folder.names:
                self._listener.translate(*names)
        except (IsolateError, OSError) as error:
            known = error if isinstance(error, IsolateError) else shortage(error)
            process.report(failure_of(known or IsolateError(f"The worker can't start: {error}.")))
            os._exit(1)
        executor, status, header = self._executor, process.status, self._journal.header
        header.session, header.local, header.folder = config.session, config.local, self._folder.seen
        status[STEPS], status[OVER] = executor.index, executor.seq and executor.over
        self.publish(executor.episode_id, executor.seed)
        parent = self._journal.writer.parent if self._journal.writer else None
        calls = Calls(process, executor, self._journal, self._checkpoints, self)
        process.report(Ready(None, self._capabilities, calls.position(), self._folder.seen, parent, self._folder.shown))
        return calls

    def _start(self, start: Start) -> None:
        """Get to the destination: from the template's import, or from where this process was paused."""
        destination, woken = start.destination, self._image is not None
        earlier, self._journal = (
            self._journal if woken else None,
            Journal(start.config, self._publish_file, self._player),
        )
        self._named = start.episode_id, self._executor.seed if woken else None
        self._process.set_deadline(max(start.spec.reset_timeout or 0, PAUSE_TIMEOUT) if woken else None)
        if self._image is not None and earlier is not None:
            try:
                self._image.wake(start.config.folder)
            except Blocker as blocker:
                kind = IsolateError if self._capabilities.replayable else EpisodeOver  # the first leads to a replay
                raise kind(f"Its copy {blocker}\nWith replayable=True, a replay takes the copy's place.") from None
            self._image, self._journal.header = None, earlier.header
            if earlier.header.session != start.config.session:
                atexit._clear()  # the handlers are the original's, and may remove what it still uses
            self._checkpoints.start_again(has_one=start.keeps_checkpoint)
        else:
            self._prepare(start)
        external.on_result = self._journal.append_external
        if destination.journal is not None:
            known = (self._executor.seq, earlier.size_left_at) if earlier else (0, 0)
            self._process.clear_deadline()
            with self._writing():
                self._journal.take_over(destination, start.episode_id, self._folder.seen, known)
            self._replay(start, None if earlier is None else earlier.size_left_at)
        elif not woken:
            self._build(start, None)
        if destination.seq not in (None, self._executor.seq):
            raise JournalError(
                f"Only {self._executor.seq} of its {destination.seq} calls were recovered. Call reset()."
            )
        self._executor.change_holder(start.episode_id, local=start.config.local)
        self._journal.uses_series = self._capabilities.renewable and not (start.config.shared or start.spec.checkpoint)
        if start.spec.checkpoint and not (start.reset_follows or self._checkpoints.is_current):
            refusal = self._checkpoints.make()
            if refusal is not None and not (woken or destination.journal):  # a new session is to fail at once
                raise refusal

    def _prepare(self, start: Start) -> None:
        builder, spec = self._builder, start.spec
        builder.adopt(spec)
        atexit._clear()  # a template's handlers are of what all its workers share
        notices.hear_deprecations()
        self._process.set_deadline(spec.reset_timeout)
        self._confine(start)
        if builder.slow_because and not builder.prebuilt:
            started = monotonic()
            modules.note_sources(getattr(builder.load(), "__module__", None))
            notices.pending().advice.append(
                f"{spec.target} {builder.slow_because} as it is imported, so no template can hold it, and each new "
                f"worker imports it again.\nThat took {monotonic() - started:.2g} s. Move that out of the import, or "
                "keep workers with Spec(renew=True)."
            )
        if spec.private_cwd or spec.renew:
            builder.load()
        if spec.private_cwd:
            self._folder.enter_private_cwd()
        if spec.memory_limit is not None:
            system.limit_memory(spec.memory_limit)
        self._renewal = Renewal(builder, self._holds_anything)

    def _confine(self, start: Start) -> None:
        spec, config = start.spec, start.config
        sandbox.current = own = sandbox.Sandbox(spec, config.ours) if spec.sandbox else None
        self._folder = Folder(config.folder, spec, start.destination.folder, own)
        if own is not None:
            own.lock(self._process, config)
            if own.asked.implied:
                Logs(self._folder, spec.target, own).begin()
        elif not (spec.private_cwd or spec.baseline is not None or self._builder.is_known_to_renew):
            SharedFiles(self._folder, spec.target, config).begin()

    def _build(self, start: Start, reader: journal.Reader | None) -> None:
        builder, spec, config = self._builder, start.spec, start.config
        seed = start.seed if reader is None else reader.header.seed
        self._process.set_deadline(spec.reset_timeout)
        if reader is not None:
            executor = build_for(reader, builder)
        else:
            adapter = builder.build(seed) if spec.baseline is None else Adapter(Baseline(builder))
            executor = Executor(builder, adapter, local=config.local)
        replayable, adapter = spec.replayable, executor.adapter
        if replayable is None:
            replayable = (spec.factory is None and builder.family.replayable(builder.name)) or _is_gym(adapter)
        replayable = replayable and executor.seedable and bool(config.journals)
        self._executor = executor
        self._capabilities = p.Capabilities(
            executor.seedable,
            replayable,
            builder.prebuilt is not None,
            seed,
            spec.reuse_worker,
            spec.step_timeout,
            spec.reset_timeout,
            # A user's own class may hold files. TextArena's own games, which are known to hold none, are just killed.
            adapter.needs_close or not isinstance(adapter, builder.family),
            builder.renewable,
            builder.drew,
        )
        stored = replace(spec, host_environ={}, seeding=p.SEEDING)
        self._journal.header = journal.Header(
            stored,
            seed,
            replayable,
            builder.versions,
            config.owner,
            config.session,
            config.local,
            generators.rules.number,
        )
        if config.record and (parameters := adapter.services().get("parameters")):
            self._journal.header.parameters = parameters()
        self._checkpoints = Checkpoints(
            self._process, executor, spec, self._take_image, self._pause, replayable=replayable
        )
        self._renewal.note_first()

    def _replay(self, start: Start, known_size: int | None) -> None:
        assert self._journal.writer is not None
        # A user's Gymnasium environment is replayed unasked, but only as far as that has no effect outside it.
        unasked = start.spec.replayable is None and families.name_of(start.spec) in ("gym", "python")
        guard = effects.forbidden(self._folder.holds) if unasked else contextlib.nullcontext()
        with journal.Reader(self._journal.writer.path, known_size) as reader, guard:
            if known_size is None:
                self._build(start, reader)
            advice, started = notices.pending().advice.copy(), monotonic()
            for call, answer in replay(reader, self._executor, self._builder):
                if answer is None:
                    self._process.set_deadline(call.timeout)
                elif start.destination.recall and (isinstance(call, p.Reset) or journal.is_the_models(call)):
                    if isinstance(call, p.Tag):
                        codec = self._executor.codec
                        answer = p.Returned(answer.seq, codec.encode(codec.decode(call.tags)[journal.SHOWN]))
                    self._executor.attributes.recalled.append(msgspec.msgpack.encode(answer))
        notices.take()  # the host has heard all that before
        notices.pending().advice += advice
        self._checkpoints.after_replay(monotonic() - started)

    def _change_holder(self, instruction: ChangeHolder) -> None:
        self._journal.config = instruction.config
        self._executor.change_holder(instruction.episode_id, local=instruction.config.local)
        with self._writing():
            self._journal.note_holder(instruction.episode_id, self._folder.seen)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._journal.unwritable(error) from None

    # Between one environment and the next

    def renew(self, call: p.Renew) -> p.Declined | None:
        seed = self._journal.header.seed if call.seed is None else call.seed
        return self._clear(replaced=True) or self._build_again(seed, reseeded=call.reseed)

    def rest(self, call: p.Rest) -> p.Declined | None:
        process = self._process
        if process.table.crowded:
            return p.Declined(self._executor.seq)
        declined = self._clear(replaced=call.replaced)
        if self._builder.renewal_unverified:
            self._flush()
        if declined is not None:
            return declined
        self._executor.start_afresh(Closed(None))
        self._checkpoints.start_again()
        self._journal.end_episode()
        process.status[RESTS] += 1
        self.publish(None, None)
        process.status[CALLS] = process.status[STEPS] = process.status[OVER] = 0.0
        process.status[RESTS_UNTIL] = monotonic() + p.WARM_SECONDS
        return None

    def reopen(self, call: p.Reopen) -> p.Declined | None:
        """The broker sets `EVICTED` and then looks whether we rest. So either it leaves us alone, or we see that."""
        status = self._process.status
        rested, status[RESTS_UNTIL] = status[RESTS_UNTIL], 0.0
        if not rested or status[EVICTED] or modules.sources_changed():
            return p.Declined(self._executor.seq)
        self._process.forget_output()
        self._capabilities = replace(self._capabilities, built_under=call.seed)
        return self._build_again(call.seed, reseeded=False)

    def publish(self, episode_id: str | None, seed: int | None) -> None:
        """Most episodes begin with no word to the broker, which reads this when it has to know."""
        self._named = episode_id, seed
        write_name(self._process.name, (episode_id, seed, self._journal.file_name))
        self._process.status[NAMINGS] += 1

    def _publish_file(self) -> None:
        self.publish(*self._named)

    def _clear(self, *, replaced: bool) -> p.Declined | None:
        external.on_result = _forget  # what its `close` asks is no part of any episode
        declined = self._renewal.clear(self._executor, lambda: self._close(replaced=replaced) is None)
        external.on_result = self._journal.append_external
        if declined is not None and declined.closed:
            self._checkpoints.start_again()
        return declined

    def _build_again(self, seed: int, *, reseeded: bool) -> p.Declined | None:
        external.unwritten.clear()
        external.on_result = external.unwritten.append  # the constructor's are for the next journal
        declined = self._renewal.build(self._executor, seed, reseeded=reseeded)
        external.on_result = self._journal.append_external
        self._journal.header.seed = seed
        self._checkpoints.start_again()
        return declined

    # Serving

    def _player(self) -> int:
        return self._executor.adapter.player

    def _check_cwd(self) -> None:
        if not os.path.isdir(self._folder.cwd):
            sys.exit("Its private working directory has been removed.")  # a recovery makes its files again

    def _own_files(self) -> list[int]:
        log = [] if notices.spare_copy is None else [notices.spare_copy]
        return [*self._listener.files(), *self._journal.files(), *namespaces.own_files(), *log]

    def _holds_anything(self) -> bool:
        return bool(self._holdings.blocker(self._own_files())) or self._folder.has_files()

    # Pausing

    def _take_image(self, patient: bool, *ours: int) -> Image:
        with self._writing():
            self._journal.leave_series()  # a paused process knows its place in a file of the episode's own
        files = [*self._own_files(), *ours]
        return Image(self._executor.adapter, self._folder, self._holdings, files, patient=patient)

    def _pause_for_supervisor(self, message: Message) -> None:
        """For a snapshot or a fork. If there can be no paused process, the journal's start will have to do."""
        self._process.set_deadline(PAUSE_TIMEOUT)
        report = Paused(self._executor.seq, self._capabilities.built_under)
        try:
            with self._writing():
                report.parent = self._journal.keep()
            image = self._take_image(True, *message.ends)
        except (Blocker, IsolateError) as refusal:
            for fd in message.ends:
                os.close(fd)
            report.blocker = str(refusal)
            self._process.report(report if isinstance(refusal, Blocker) else failure_of(refusal))
        else:
            with contextlib.suppress(Blocker, IsolateError):  # the supervisor has been told
                self._pause(image, message, report.parent)

    def _pause(self, image: Image, message: Message, parent: p.Parent | None = None) -> None:
        """Leave a paused copy, and report on it. Raise whatever was in the way."""
        process = self._process
        report = Paused(self._executor.seq, self._capabilities.built_under, parent, copy_blocker=image.copy_blocker)
        try:
            report.pid = image.pause(process, message, self._let_go)
        except Blocker as blocker:
            report.pid, report.blocker = getattr(blocker, "pid", None), str(blocker)
            process.report(report)
            raise
        except OSError as error:
            process.report(failure := refusal_of(error))
            raise error_of(failure) from None
        if report.pid is None:
            self._image = image
            notices.waiting = None
            raise _IsPaused
        self._folder.after_own_fork()
        process.report(report)

    def _let_go(self) -> None:
        self._listener.close()
        self._journal.let_go()
        if notices.spare_copy is not None:
            os.close(notices.spare_copy)
            notices.spare_copy = None

    # Ending

    def _close(self, *, replaced: bool) -> str | None:
        """Close the environment, and say what went wrong."""
        adapter = self._executor.adapter
        try:
            if adapter.needs_close:
                adapter.close_replaced() if replaced else adapter.close()
        except Exception as error:
            if self._executor.episode_id is not None:  # many can't be closed before their first reset
                problem = f"The close() of {self._builder.spec.target} raised {describe(error)}"
                notices.pending().advice.append(problem)
                return problem
            return ""
        return None

    def _quit(self, *, replaced: bool) -> None:
        try:
            if problem := self._close(replaced=replaced):
                self._process.tell(Unsafe(problem))
            atexit._run_exitfuncs()
        finally:
            self._flush()

    def _flush(self) -> None:
        heap.flush(python_too=self._holdings.has_logs or bool(self._holdings.new_files(self._own_files())))


def _is_gym(adapter: Adapter) -> bool:
    return type(adapter).__name__ == "GymAdapter"  # whose module imports Gymnasium


def _forget(result: journal.External) -> None:
    pass
