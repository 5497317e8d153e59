"""A worker: it executes a call, appends it to the journal, and only then answers."""

from __future__ import annotations

import asyncio
import bisect
import os
import resource
import select
import socket
import sys
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from isolate import _journal as journal
from isolate._journal import Executed
from isolate._protocol import messages as p
from isolate._protocol.failures import failure_of
from isolate._protocol.framing import Frames, frame
from isolate._protocol.messages import RESETS, Get, Locate, Renew, Reset, SetLevels, StepCall, decode_call
from isolate._protocol.status_table import (
    BEGAN,
    BUCKETS,
    CALLS,
    CONDEMNED,
    DEADLINE,
    EPISODES,
    IN_CALL,
    JOURNAL_SIZE,
    LIMIT,
    OVER,
    RENEWALS,
    RESET_TIMES,
    STEP_TIMES,
    STEPS,
    write_name,
)
from isolate._protocol.supervisor_messages import (
    Build,
    ChangeHolder,
    ForkProcess,
    Holder,
    Quit,
    Ready,
    Reap,
    Replay,
    Unsafe,
)
from isolate._system import system
from isolate._system.shortage import shortage
from isolate.errors import EpisodeTaken, IsolateError, JournalError, ProtocolError
from isolate.plugins import Adapter

from . import buffers, journaling, news, seeding
from .adapters.any_object import ObjectAdapter
from .baseline import Baseline
from .builder import Builder, forkable
from .clock import real_time
from .executor import CallExecutor
from .process import Process

_SEND_BUFFER = 4 << 20
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)
_REPLAY_SECONDS = 0.4  # a checkpoint is made, unasked, once a replay would take this long
_RENEWALS_PER_CHECK = 64  # where renewal is known to be safe
_MOST_GROWTH = (128 << 20) // (1 if sys.platform == "darwin" else 1024)  # in the units of `ru_maxrss`


class Worker:
    def __init__(self, process: Process, builder: Builder) -> None:
        self._process = process
        self._builder = builder
        self._holder: Holder
        self._header: journal.Header
        self._executor: CallExecutor
        self._traits: p.Traits
        self._journal: journal.Writer | None = None
        self._recorder: journaling.Recorder | None = None
        self._asked: memoryview | None = None  # the journal's last call and its answer, for a retry
        self._answered = bytearray()
        self._forked = False  # and not yet told whether as a session of its own, or as a checkpoint
        self._checkpoint_seq = 0  # the call at which the next is due, if the spec says
        self._checkpoint_in = float("inf")  # or else the seconds of calls until then
        self._closed = False
        self._renewals = 0
        self._first_size = 0
        self._listener: socket.socket | None = None
        self._client: socket.socket | None = None
        self._client_fd: int | None = None
        self._frames = Frames()
        self._poll = select.poll()
        self._poll.register(process.control, select.POLLIN)

    def serve(self, instruction: Any) -> None:
        if isinstance(instruction, Quit):
            return
        system.adopt_orphans()  # so that the environment's daemons are seen to be its own
        system.let_wakers_run()
        news.hear_deprecations()
        process = self._process
        self._obey(instruction)
        while True:
            if (loop := self._executor.adapter.loop) is not None and not (process.inbox or self._forked):
                _run_until_readable(loop, process.control, self._listener, self._client)
            ready = -1 if process.inbox else self._poll.poll()[0][0]
            if process.cwd is not None and not os.path.isdir(process.cwd):
                sys.exit("Its private working directory has been removed.")  # a replay makes its files again
            if ready == self._client_fd:
                self._serve_client()
            elif self._listener is not None and ready == self._listener.fileno():
                self._accept()
            else:
                message, raw = process.receive()
                if isinstance(message, Quit):
                    self._quit()
                    return
                if isinstance(message, p.Call):
                    self._answer(process.control, message, raw)
                else:
                    self._obey(message)

    # Calls

    def _serve_client(self) -> None:
        client, frames = self._client, self._frames
        assert client is not None
        try:
            if data := client.recv(frames.want):
                for raw in frames.feed(data):
                    self._answer(client, decode_call(raw), raw)
                return
        except (msgspec.DecodeError, ProtocolError, RecursionError, UnicodeError) as error:
            _send(client, self._refusal(ProtocolError(f"The worker got a malformed call: {error}")))
        except ConnectionError:
            pass
        self._drop_client()

    def _answer(self, peer: socket.socket, call: Any, raw: memoryview) -> None:
        executor, cells, kind = self._executor, self._process.cells, type(call)
        deadline = 0.0
        if kind is SetLevels:
            news.set_levels(call.levels)
            return
        if kind is Locate:
            reply = frame(self._position())
        elif call.seq == executor.seq + 1 or kind is Get or kind is Renew:
            started = monotonic()
            cells[IN_CALL] = 1.0
            cells[LIMIT] = timeout = call.timeout or 0.0
            cells[DEADLINE] = deadline = timeout and started + timeout
            reply = self._execute(peer, call, raw, started)
        elif raw == self._asked:
            reply = self._answered
        else:
            reply = self._refusal(ProtocolError(f"Call {call.seq} is out of order: {executor.seq + 1} is next."))
        cells[DEADLINE] = 0.0
        if cells[CONDEMNED] == deadline != 0.0:
            self._process.await_death(deadline)
        if (writer := self._journal) is not None:
            cells[JOURNAL_SIZE] = writer.size
        cells[IN_CALL] = 0.0
        _send(peer, reply)

    def _execute(self, peer: socket.socket, call: Any, raw: memoryview, started: float) -> bytearray:
        executor, holder, kind, writer = self._executor, self._holder, type(call), self._journal
        try:
            argument = executor.argument(call)
            if kind is not StepCall:
                if kind is Get:
                    return frame(replace(executor.execute(call, None)[0], news=news.take()))
                if kind is Renew and not self._renew(call):
                    return frame(p.Declined(executor.seq))
                writer = self._file_journal(peer, call, len(raw))
            if writer is not None and writer.room < len(raw):
                writer.reserve(len(raw))
        except (IsolateError, OSError) as error:
            if kind is Renew:  # a new worker will run into the same, and say so
                return frame(p.Declined(executor.seq))
            return self._refusal(error if isinstance(error, IsolateError) else journaling.unwritable(holder, error))
        answer, outcome = executor.execute(call, argument)
        if writer is not None:
            record = Executed(Raw(raw), outcome)  # type: ignore[arg-type]
            if kind is not StepCall and isinstance(call, RESETS):
                record.started = real_time()
            if self._recorder is not None:
                record.seen = self._recorder.seen(answer, getattr(executor.adapter, "_player", 0))
            try:
                if writer.append(record):
                    news.pending().advice.append(journaling.SEALED)
            except OSError as error:
                self._give_up(peer, journaling.unwritable(holder, error))
            if holder.shared:
                self._check_still_ours(peer)
        self._asked, cells = raw, self._process.cells
        cells[CALLS], cells[STEPS], cells[OVER] = executor.seq, executor.index, not executor.running
        self._checkpoint_in -= (seconds := monotonic() - started)
        if executor.seq == self._checkpoint_seq or self._checkpoint_in < 0:
            self._ask_for_checkpoint()
        if holder.metered and (kind is StepCall or isinstance(call, Reset)):
            self._meter(STEP_TIMES if kind is StepCall else RESET_TIMES, seconds)
        return frame(answer if news.waiting is None else replace(answer, news=news.take()), self._answered)

    def _renew(self, call: Renew) -> bool:
        """Put a new environment in the old one's place, if this process is still as good as a new one."""
        builder, executor = self._builder, self._executor
        if not self._traits.renewable or self._closed or (executor.reached_into and not builder.vouched_for):
            return False
        self._renewals += 1
        if builder.vouched_for:
            executor.running = False
            try:
                self._close_environment()
            except Exception:
                return False
        if (builder.vouched_for or not self._renewals % _RENEWALS_PER_CHECK) and (
            self._hazard() or _largest_size() - self._first_size > _MOST_GROWTH
        ):
            return False
        seed = self._header.seed if call.seed is None else call.seed
        if (adapter := builder.build_again(seed, reseeded=call.reseed)) is None:
            return False
        executor.start_afresh(adapter)
        self._closed, self._header.seed = False, seed
        self._process.cells[RENEWALS] += 1
        self._start_counting()
        return True

    def _file_journal(self, peer: socket.socket, call: Any, length: int) -> journal.Writer | None:
        """See that the call has a journal, and that a reset's is under its id before it can crash."""
        holder, cells, writer, kind = self._holder, self._process.cells, self._journal, type(call)
        episode_id = call.episode_id if kind is Reset or kind is Renew else None
        if holder.journals and (writer is None or kind is Renew):
            try:
                self._journal = writer = journaling.begin(holder, self._header, episode_id, writer)
            except OSError:
                self._closed |= kind is Renew
                raise
            self._recorder = journaling.Recorder() if holder.record else None
        elif writer is not None and episode_id is not None:
            self._check_still_ours(peer)
            writer.reserve(length)
            journaling.rename(holder, writer, episode_id)
        if episode_id is not None:
            write_name(self._process.name, episode_id, call.seed)
            cells[BEGAN], cells[JOURNAL_SIZE] = monotonic(), 0 if writer is None else writer.size
            cells[EPISODES] += 1
        return writer

    def _start_counting(self) -> None:
        every = self._builder.recipe.checkpoint
        self._checkpoint_seq = self._executor.seq + every if every else 0
        self._checkpoint_in = _REPLAY_SECONDS if every is None and self._traits.replayable else float("inf")

    def _ask_for_checkpoint(self) -> None:
        news.pending().checkpoint = True
        self._start_counting()

    def _position(self) -> p.Position:
        """A spec that asks for checkpoints gets one here too, since the last may be used up or never made."""
        if self._builder.recipe.checkpoint:
            self._ask_for_checkpoint()
        return replace(self._executor.position(), news=news.take())

    def _meter(self, histogram: int, seconds: float) -> None:
        self._process.cells[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
        self._process.cells[histogram + len(BUCKETS)] += seconds

    def _refusal(self, error: IsolateError) -> bytearray:
        return frame(p.Failed(self._executor.seq, failure_of(error)))

    def _check_still_ours(self, peer: socket.socket) -> None:
        if self._holder.shared and not self._holder.temporary and self._journal and self._journal.replaced():
            self._give_up(peer, EpisodeTaken("It has moved to another node. attach() takes it back."))

    def _give_up(self, peer: socket.socket, error: IsolateError) -> None:
        """The environment has moved and the journal hasn't, so this worker can serve no more."""
        self._process.cells[IN_CALL] = 0.0
        _send(peer, frame(p.Failed(self._executor.seq - 1, failure_of(error), fatal=True)))
        os._exit(1)

    # Instructions

    def _obey(self, instruction: Build | Replay | ChangeHolder | ForkProcess | Reap) -> None:
        process = self._process
        if isinstance(instruction, Reap):
            process.reap(instruction)
        elif isinstance(instruction, ForkProcess):
            self._fork(instruction)
        elif (
            isinstance(instruction, ChangeHolder)
            and not self._forked
            and instruction.episode_id != self._executor.episode_id
        ):
            process.report(Unsafe("has been reset since"))
        else:
            self._holder = holder = instruction.holder
            os.environ["ISOLATE_SLOT"] = str(holder.slot)
            news.set_levels(holder.levels)
            try:
                if isinstance(instruction, Build):
                    self._build(instruction.recipe, instruction.seed, local=holder.local)
                elif isinstance(instruction, Replay):
                    self._replay(instruction)
                else:
                    self._change_holder(instruction.episode_id)
                self._listen()
            except (IsolateError, OSError) as error:
                known = error if isinstance(error, IsolateError) else shortage(error)
                process.report(failure_of(known or IsolateError(f"The worker can't listen for its client: {error}.")))
                os._exit(1)
            executor, cells, self._forked = self._executor, process.cells, False
            cells[STEPS], cells[OVER] = executor.index, executor.seq and not executor.running
            cells[JOURNAL_SIZE] = 0 if self._journal is None else self._journal.size
            process.report(Ready(None, self._traits, self._position()))

    def _quit(self) -> None:
        try:
            self._close_environment()
        finally:
            buffers.find()
            buffers.flush()

    def _close_environment(self) -> None:
        closed, self._closed = self._closed, True
        if self._executor.adapter.needs_close and not closed:
            self._executor.adapter.close()

    def _build(self, recipe: p.Recipe, seed: int, *, local: bool) -> None:
        builder, holder = self._builder, self._holder
        builder.adopt(recipe)
        self._process.allow(recipe.reset_timeout)
        if builder.slow_because and not builder.prebuilt:
            started = monotonic()
            builder.load()
            news.pending().advice.append(
                f"{recipe.target} {builder.slow_because} as it is imported, so no template can hold it, and each new "
                f"worker imports it again.\nThat took {monotonic() - started:.2g} s. Move that out of the import, or "
                "keep workers with Spec(renew=True)."
            )
        if recipe.private_cwd:
            builder.load()
            self._process.enter_private_cwd(recipe.private_cwd)
        if recipe.memory_limit is not None:
            system.limit_memory(recipe.memory_limit)
        adapter = builder.build(seed) if recipe.baseline is None else Adapter(Baseline(builder))
        self._executor = executor = CallExecutor(builder, adapter, local=local)
        replayable = recipe.replayable
        if replayable is None:
            replayable = recipe.factory is None and builder.family.replayable(builder.name)
        replayable = replayable and executor.seedable and bool(holder.journals)
        self._traits = p.Traits(
            executor.seedable,
            replayable,
            builder.prebuilt is not None,
            seed,
            recipe.reuse_worker,
            recipe.step_timeout,
            recipe.reset_timeout,
            # A user's own class may hold files. TextArena's own games, which are known to hold none, are just killed.
            adapter.needs_close or isinstance(adapter, ObjectAdapter) or not isinstance(adapter, builder.family),
            builder.renewable,
        )
        stored = replace(recipe, host_environ={}, seeding=p.SEEDING)
        self._header = journal.Header(
            stored, seed, replayable, builder.versions, holder.owner, holder.session, holder.local, seeding.rules
        )
        self._first_size = _largest_size()
        self._start_counting()

    def _replay(self, replay: Replay) -> None:
        """Build the environment and execute its journal. A checkpoint has built it, and executed the start."""
        self._process.rest()
        start = None
        if self._journal is not None:
            start = self._journal.size
            journaling.resume(replay, self._journal, self._executor.seq)
        elif not self._forked or (replay.holder.journals and replay.seq != 0):  # a checkpoint may predate the journal
            self._journal = journaling.take_over(replay)
        if self._journal is not None:
            with journal.Reader(self._journal.path, start) as reader:
                if not self._forked:
                    self._build(replay.recipe, reader.header.seed, local=reader.header.local)
                started = monotonic()
                for call, answer in self._executor.replay(reader):
                    if answer is None:
                        self._process.allow(call.timeout)
                news.take()  # the host has heard all that before
                self._start_counting()
                self._checkpoint_in -= _REPLAY_SECONDS if self._forked else monotonic() - started
        if replay.seq not in (None, self._executor.seq):
            raise JournalError(f"Only {self._executor.seq} of its {replay.seq} calls could be recovered. Call reset().")
        self._recorder = journaling.Recorder() if replay.holder.record else None
        self._change_holder(replay.episode_id, note=False)

    def _change_holder(self, episode_id: str | None, *, note: bool = True) -> None:
        holder, header = self._holder, self._header
        self._executor.change_holder(episode_id, local=holder.local)
        header.session, header.local = holder.session, holder.local  # for the journal of the next renewal
        if note and self._journal is not None and episode_id is not None:
            try:
                if self._forked:
                    self._journal = journaling.leave_parent(holder, self._journal, episode_id)
                journaling.note_holder(holder, self._journal, episode_id)
            except OSError as error:
                raise journaling.unwritable(holder, error) from None

    def _hazard(self) -> str | None:
        adapter = self._executor.adapter
        ours = {file.fileno() for file in (self._journal, self._listener, self._client) if file is not None}
        if not forkable(adapter.env):
            return "has a simulator that forks can't share"
        return self._process.hazard(
            adapter.env, {*ours, *(adapter.own_files() if isinstance(adapter, ObjectAdapter) else ())}
        )

    def _fork(self, instruction: ForkProcess) -> None:
        buffers.flush()
        if hazard := self._hazard():
            self._process.refuse_fork(Unsafe(hazard))
        elif self._process.fork(instruction, keep_random=True):
            system.adopt_orphans()
            self._forked = True
            self._stop_listening()
            self._poll = select.poll()
            self._poll.register(self._process.control, select.POLLIN)
            if isinstance(adapter := self._executor.adapter, ObjectAdapter):
                adapter.after_fork()

    # The worker's own socket, of which only the holder knows the name

    def _listen(self) -> None:
        self._stop_listening()
        if self._holder.local:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self._holder.socket)
            self._listener.listen(p.MAX_PENDING)
            self._poll.register(self._listener, select.POLLIN)

    def _stop_listening(self) -> None:
        self._drop_client()
        if self._listener is not None:
            self._poll.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self) -> None:
        assert self._listener is not None
        self._drop_client()
        self._client, _ = self._listener.accept()
        self._client_fd = self._client.fileno()
        self._client.setblocking(True)
        self._client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._frames = Frames()
        self._poll.register(self._client, select.POLLIN)

    def _drop_client(self) -> None:
        if self._client is not None:
            self._poll.unregister(self._client)
            self._client.close()
            self._client = self._client_fd = None


def _largest_size() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _run_until_readable(loop: asyncio.AbstractEventLoop, *sockets: socket.socket | None) -> None:
    for each in filter(None, sockets):
        loop.add_reader(each, loop.stop)
    loop.run_forever()
    for each in filter(None, sockets):
        loop.remove_reader(each)


def _send(peer: socket.socket, data: bytearray) -> None:
    try:  # noqa: SIM105 (contextlib.suppress costs a microsecond a step)
        peer.sendall(data, _QUIETLY)
    except OSError:
        pass  # the caller has gone, and will ask again if it comes back
