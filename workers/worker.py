"""A worker: it executes a call, appends it to the journal, and only then answers."""

from __future__ import annotations

import asyncio
import bisect
import os
import select
import socket
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw

from isolate._wire import journal, linux
from isolate._wire.board import BUCKETS, CALLS, DEADLINE, IN_CALL, LIMIT, OVER, RESET_TIMES, STEP_TIMES, STEPS
from isolate._wire.failures import failure_of
from isolate._wire.framing import Frames, frame
from isolate._wire.journal import Executed
from isolate._wire.orders import Adopt, Build, Holder, Quit, Ready, Reap, Replay, Spawn, Unsafe
from isolate._wire.protocol import MAX_PENDING, Act, Call, Failed, Get, Locate, Recipe, Reset, Traits, decode_call
from isolate.errors import EpisodeTaken, IsolateError, ProtocolError
from isolate.plugins import Adapter

from . import buffers, handover
from .builder import Builder, forkable
from .control import Control
from .episode import Episode
from .process import Process

_SEND_BUFFER = 4 << 20


class Worker:
    def __init__(self, process: Process, builder: Builder) -> None:
        self._process = process
        self._builder = builder
        self._holder: Holder
        self._header: journal.Header
        self._episode: Episode
        self._traits: Traits
        self._journal: journal.Writer | None = None
        self._asked: memoryview | None = None  # the journal's last call and its answer, for a retry
        self._answered = bytearray()
        self._forks: set[int] = set()
        self._forked_at: int | None = None  # in a new live fork: how much of the parent's journal is ours
        self._listener: socket.socket | None = None
        self._lane: socket.socket | None = None
        self._lane_fd: int | None = None
        self._frames = Frames()
        self._poll = select.poll()
        self._poll.register(process.control, select.POLLIN)

    def serve(self, order: Any) -> None:
        if isinstance(order, Quit):
            return
        linux.adopt_orphans()  # so that the environment's daemons stay ours until we end
        linux.let_wakers_run()
        process = self._process
        self._obey(order)
        while True:
            if (loop := self._episode.adapter.loop) is not None and not process.inbox:
                _run_until_readable(loop, process.control, self._listener, self._lane)
            ready = -1 if process.inbox else self._poll.poll()[0][0]
            if ready == self._lane_fd:
                self._serve_lane()
            elif self._listener is not None and ready == self._listener.fileno():
                self._accept()
            else:
                message, raw = process.receive()
                if isinstance(message, Quit):
                    self._quit()
                    return
                if isinstance(message, Call):
                    self._answer(process.control, message, raw)
                else:
                    self._obey(message)

    # Calls

    def _serve_lane(self) -> None:
        lane, frames = self._lane, self._frames
        assert lane is not None
        try:
            if data := lane.recv(frames.want):
                for raw in frames.feed(data):
                    self._answer(lane, decode_call(raw), raw)
                return
        except (msgspec.DecodeError, ProtocolError, RecursionError, UnicodeError) as error:
            _send(lane, self._refusal(ProtocolError(f"The worker got a malformed call: {error}")))
        except ConnectionError:
            pass
        self._drop_lane()

    def _answer(self, peer: socket.socket, call: Any, raw: memoryview) -> None:
        episode, cells, kind = self._episode, self._process.cells, type(call)
        if kind is Locate:
            reply = frame(episode.position())
        elif call.seq == episode.seq + 1 or kind is Get:
            started = monotonic()
            cells[IN_CALL] = 1.0
            cells[LIMIT] = timeout = call.timeout or 0.0
            cells[DEADLINE] = timeout and started + timeout
            reply = frame(episode.execute(call)[0]) if kind is Get else self._execute(peer, call, raw)
            if self._holder.metered and (kind is Act or kind is Reset):
                self._meter(STEP_TIMES if kind is Act else RESET_TIMES, monotonic() - started)
        elif raw == self._asked:
            reply = self._answered
        else:
            reply = self._refusal(ProtocolError(f"Call {call.seq} is out of order: {episode.seq + 1} is next."))
        cells[DEADLINE] = cells[IN_CALL] = 0.0
        _send(peer, reply)

    def _execute(self, peer: socket.socket, call: Any, raw: memoryview) -> bytearray:
        episode, cells = self._episode, self._process.cells
        try:
            writer = self._journal or self._start_journal()
            if writer is not None and writer.room < len(raw):
                writer.reserve(len(raw))
        except OSError as error:
            return self._refusal(handover.unwritable(self._holder, error))
        answer, outcome = episode.execute(call)
        if outcome is None:
            return frame(answer)
        if writer is not None:
            try:
                writer.append(Executed(Raw(raw), outcome))
                if self._holder.shared and writer.replaced():
                    self._give_up(peer, EpisodeTaken("It has moved to another node. attach() takes it back."))
                if type(call) is Reset:
                    writer.move(journal.path_of(self._holder.journals, self._holder.owner, call.episode_id))
            except OSError as error:
                self._give_up(peer, handover.unwritable(self._holder, error))
        self._asked = raw
        cells[CALLS] = episode.seq
        cells[STEPS] = episode.index
        cells[OVER] = not episode.running
        return frame(answer, self._answered)

    def _meter(self, histogram: int, seconds: float) -> None:
        self._process.cells[histogram + bisect.bisect_left(BUCKETS, seconds)] += 1
        self._process.cells[histogram + len(BUCKETS)] += seconds

    def _start_journal(self) -> journal.Writer | None:
        holder = self._holder
        if not holder.journals:
            return None
        writer = journal.Writer(journal.draft_of(holder.journals, holder.session), fsync=holder.fsync)
        try:
            writer.start(self._header)
        except OSError:
            writer.close()
            raise
        self._journal = writer
        return writer

    def _refusal(self, error: IsolateError) -> bytearray:
        return frame(Failed(self._episode.seq, failure_of(error)))

    def _give_up(self, peer: socket.socket, error: IsolateError) -> None:
        """The environment has moved and the journal hasn't, so this worker can serve no more."""
        self._process.cells[IN_CALL] = 0.0
        _send(peer, frame(Failed(self._episode.seq - 1, failure_of(error), fatal=True)))
        os._exit(1)

    # Orders

    def _obey(self, order: Build | Replay | Adopt | Spawn | Reap) -> None:
        if isinstance(order, Reap):
            self._forks.discard(order.pid)
            self._process.reap(order.pid)
        elif isinstance(order, Spawn):
            self._fork(order)
        else:
            try:
                if isinstance(order, Build):
                    self._build(order.holder, order.recipe, order.seed)
                elif isinstance(order, Replay):
                    self._replay(order)
                else:
                    self._adopt(order)
            except IsolateError as error:
                self._process.report(failure_of(error))
                os._exit(1)
            self._listen()
            cells = self._process.cells
            cells[CALLS] = self._episode.seq
            cells[STEPS], cells[OVER] = self._episode.index, self._episode.seq and not self._episode.running
            self._process.report(Ready(None, self._traits, self._episode.position()))

    def _quit(self) -> None:
        try:
            if self._episode.adapter.needs_close:
                self._episode.adapter.close()
        finally:
            buffers.find()
            buffers.flush()

    def _build(self, holder: Holder, recipe: Recipe, seed: int, *, local: bool | None = None) -> None:
        builder = self._builder
        self._process.allow(recipe.reset_timeout)
        if recipe.memory_limit is not None:
            linux.limit_memory(recipe.memory_limit)
        adapter = builder.build(seed) if recipe.control is None else Adapter(Control(builder))
        self._holder = holder
        self._episode = episode = Episode(
            adapter,
            local=holder.local if local is None else local,
            memory_limited=recipe.memory_limit is not None,
        )
        replayable = recipe.replayable
        if replayable is None:
            replayable = recipe.factory is None and builder.family.replayable(builder.name)
        replayable = replayable and episode.seedable and bool(holder.journals)
        self._traits = Traits(
            episode.seedable,
            replayable,
            builder.prebuilt,
            seed,
            recipe.reuse_worker,
            recipe.step_timeout,
            recipe.reset_timeout,
            adapter.needs_close or not isinstance(adapter, builder.family),  # a user's own class may hold files
        )
        self._header = journal.Header(
            recipe, seed, replayable, builder.versions, holder.owner, holder.session, holder.local
        )

    def _replay(self, order: Replay) -> None:
        self._process.rest()
        self._journal = handover.take_over(order)
        with journal.Reader(self._journal.path) as reader:
            header = reader.header
            self._build(order.holder, header.recipe, header.seed, local=header.local)
            for call, answer in self._episode.replay(reader, self._builder.versions):
                if answer is None:
                    self._process.allow(call.timeout)

    def _adopt(self, order: Adopt) -> None:
        self._holder = order.holder
        self._episode.hand_over(order.episode_id, local=order.holder.local)
        if self._journal is not None:
            self._journal = handover.adopt(order, self._journal, self._forked_at)
        self._forked_at = None

    def _fork(self, order: Spawn) -> None:
        ours = {file.fileno() for file in (self._journal, self._listener, self._lane) if file is not None}
        hazard = self._process.hazard(ours, self._forks)
        buffers.flush()
        if hazard or not forkable(self._episode.adapter.env):
            self._process.refuse_spawn(Unsafe(hazard or "has a simulator that forks can't share"))
        elif self._process.spawn(order, keep_random=True):
            linux.adopt_orphans()
            self._forked_at = self._journal.size if self._journal else None
            self._forks = set()
            self._stop_listening()
            self._poll = select.poll()
            self._poll.register(self._process.control, select.POLLIN)
        else:
            self._forks = set(linux.children())
            linux.adopt_orphans(False)  # what a fork leaves behind is for the supervisor, not for us

    # The lane: a socket that only the holder knows the name of

    def _listen(self) -> None:
        self._stop_listening()
        if self._holder.local:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(f"{self._process.folder}.{self._holder.session}")
            self._listener.listen(MAX_PENDING)
            self._poll.register(self._listener, select.POLLIN)

    def _stop_listening(self) -> None:
        self._drop_lane()
        if self._listener is not None:
            self._poll.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self) -> None:
        assert self._listener is not None
        self._drop_lane()
        self._lane, _ = self._listener.accept()
        self._lane_fd = self._lane.fileno()
        self._lane.setblocking(True)
        self._lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._frames = Frames()
        self._poll.register(self._lane, select.POLLIN)

    def _drop_lane(self) -> None:
        if self._lane is not None:
            self._poll.unregister(self._lane)
            self._lane.close()
            self._lane = self._lane_fd = None


def _run_until_readable(loop: asyncio.AbstractEventLoop, *sockets: socket.socket | None) -> None:
    for each in filter(None, sockets):
        loop.add_reader(each, loop.stop)
    loop.run_forever()
    for each in filter(None, sockets):
        loop.remove_reader(each)


def _send(peer: socket.socket, data: bytearray) -> None:
    try:  # noqa: SIM105 (contextlib.suppress costs a microsecond a step)
        peer.sendall(data, socket.MSG_NOSIGNAL)
    except OSError:
        pass  # the caller has gone, and will ask again if it comes back
