"""A broker's life: assemble the parts, serve, drain, stop. Embedded and standalone differ only in who calls."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable

from isolate._broker.access import Access
from isolate._broker.broker import Broker
from isolate._broker.front import Front
from isolate._broker.monitor import Monitor
from isolate._broker.processes.child import Death
from isolate._broker.processes.supervisor import Supervisor
from isolate._broker.processes.templates import Templates
from isolate._broker.seats import Peer, Seat, Seats
from isolate._broker.staffing import Staffing
from isolate._broker.store import Store
from isolate._files.settings import Embedding, Settings
from isolate._wire import linux
from isolate.errors import ConfigError, IsolateError

# The supervisor holds three descriptors for each process. ZeroMQ aborts if it runs out, so we keep room
# for workers that are still ending, for templates and for clients.
_FILES_PER_SESSION = 4
_FILES_IN_RESERVE = 400


async def serve(
    settings: Settings, folder: str, on_ready: Callable[[list[str]], None], embedding: Embedding | None = None
) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP, or until the embedding's host ends."""
    linux.require()
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signum, stop.set)
    if embedding is not None:
        pidfd = linux.watch(embedding.host)

        def on_host_end() -> None:
            loop.remove_reader(pidfd)
            stop.set()

        loop.add_reader(pidfd, on_host_end)
    node = embedding and embedding.node

    room = max(1, (linux.raise_file_limit() - _FILES_IN_RESERVE) // _FILES_PER_SESSION)
    seats = Seats(min(settings.max_sessions, room), settings.max_sessions_per_client, settings.capacity_wait)
    monitor = Monitor(seats, quiet=embedding is not None)
    store = Store(settings, folder, shared=bool(node))
    access = Access(settings, embedding.path if embedding else ["", *sys.path], folder)
    supervisor = Supervisor(_processes_folder(folder), monitor.ended)
    monitor.children = supervisor.children
    templates = Templates(supervisor, settings.template_idle)
    staffing = Staffing(settings, supervisor, templates, store, shared=bool(node))
    broker = Broker(node or socket.gethostname(), settings.lease, seats, access, staffing, store, monitor)
    front = Front(settings, broker, monitor, host=embedding.host if embedding else None, cluster=bool(node))

    def live_journals() -> set[str]:
        return {path for seat in seats.by_session.values() for path in seat.journals}

    chores = [asyncio.create_task(chore) for chore in (supervisor.run(), front.run(), store.run(live_journals))]
    chores.append(asyncio.create_task(templates.run()))
    try:
        addresses = [front.bind(address) for address in dict.fromkeys(settings.bind)]
        if settings.metrics is not None:
            metrics = await monitor.serve(settings.metrics)
            monitor.event("metrics", port=metrics.sockets[0].getsockname()[1])
        stopping = asyncio.create_task(stop.wait())
        warming = asyncio.create_task(_warm(access, staffing))
        await asyncio.wait([stopping, warming], return_when=asyncio.FIRST_COMPLETED)
        if warming.done():
            warming.result()
            monitor.event("ready", addresses=addresses, capacity=seats.capacity, pid=os.getpid())
            on_ready(addresses)
        # A chore never returns, so one that does has failed, and a broker without it isn't safe to run.
        for task in (await asyncio.wait([stopping, *chores], return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
        monitor.event("draining")
        monitor.healthy, front.draining = False, True
        deadline = time.monotonic() + settings.drain
        while time.monotonic() < deadline and (
            front.tasks or any(seat.worker and seat.worker.busy for seat in seats.by_session.values())
        ):
            await asyncio.sleep(0.02)
    finally:
        front.draining = True
        for task in front.tasks:
            task.cancel()
        front.close()
        templates.stop()
        await supervisor.stop()
        await store.prune(live_journals())
        monitor.event("stopped")
        monitor.log.close()


def _processes_folder(folder: str) -> str:
    """Return a folder that is new, as an embedded broker may follow a killed one in the same run folder."""
    for number in range(1 << 20):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path := os.path.join(folder, f"{number:x}"))
            break
    return path


async def _warm(access: Access, staffing: Staffing) -> None:
    """Build each named spec once, and never release its template."""

    async def warm(name: str) -> None:
        seat = Seat(secrets.token_hex(12), Peer(local=False, guest=False, owner=""), "")
        staffing.assign(seat, access.named[name])
        try:
            await staffing.build(seat, 0)
        except (IsolateError, Death) as error:
            cause = error.failure().message if isinstance(error, Death) else error
            raise ConfigError(f"Setting `specs.{name}`: {cause}") from None
        finally:
            staffing.dismiss(seat)

    await asyncio.gather(*map(warm, access.named))
