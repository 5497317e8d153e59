"""A broker's life: assemble the parts, serve, drain, stop. Embedded and standalone differ only in who calls."""

from __future__ import annotations

import asyncio
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from isolate._broker.access import Access
from isolate._broker.broker import Broker
from isolate._broker.folders import Folders
from isolate._broker.monitor import Monitor
from isolate._broker.processes.child import Child, Death
from isolate._broker.processes.supervisor import Supervisor
from isolate._broker.processes.templates import Templates
from isolate._broker.provisioning import Provisioning
from isolate._broker.retention import Retention
from isolate._broker.server import Server
from isolate._broker.session_table import Peer, Place, SessionEntry, SessionTable
from isolate._broker.snapshots import Snapshots
from isolate._broker.store import Store
from isolate._files.settings import Embedding, Settings
from isolate._system import system
from isolate._system.shortage import PROCESSES, out_of
from isolate.errors import ConfigError, IsolateError

# The supervisor holds three descriptors for each process, and one for a sandbox. ZeroMQ aborts if it runs out, so we
# keep room for workers that are still ending, for templates and for clients.
_FILES_PER_SESSION = 4
_FILES_IN_RESERVE = 400


_THREADS = 3


async def serve(
    settings: Settings,
    folder: str,
    sockets: str,
    on_ready: Callable[[list[str]], None],
    embedding: Embedding | None = None,
) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP, or until the embedding's host ends."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    await _start_threads()
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signum, stop.set)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # whatever our parent blocked or ignored isn't meant for us
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    node = embedding and embedding.node

    room = max(1, (system.raise_file_limit() - _FILES_IN_RESERVE) // _FILES_PER_SESSION)
    sessions = SessionTable(min(settings.max_sessions, room), settings.max_sessions_per_client, settings.capacity_wait)
    monitor = Monitor(sessions, quiet=embedding is not None)
    is_rank = embedding is not None and "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1").strip() != "1"
    shared = bool(node) or (is_rank and settings.state_dir is not None)  # each process of a launch has a broker
    store = Store(settings, folder, shared=shared)
    access = Access(settings, embedding.path if embedding else ["", *sys.path], folder, store)

    def on_end(child: Child) -> None:
        monitor.ended(child)
        if name := child.read_name():
            store.after_worker(name[2])

    supervisor = Supervisor(folder, sockets, on_end)
    sessions.on_crowded = supervisor.table.set_crowded
    monitor.children = supervisor.children
    templates = Templates(supervisor, settings.template_idle)
    folders = Folders(folder)
    provisioning = Provisioning(settings, sessions, supervisor, templates, store, folders, shared=bool(node))
    snapshots = Snapshots(sessions, provisioning, store)
    broker = Broker(
        node or socket.gethostname(), settings.lease, sessions, access, provisioning, snapshots, store, monitor
    )
    host = embedding.host if embedding else None
    server = Server(settings, broker, monitor, supervisor, host=host, cluster=bool(node))
    first = bool(embedding and not embedding.revived and not shared)
    retention = Retention(
        settings, store, broker.live, monitor.warning, first=first, shared=shared, is_embedded=embedding is not None
    )

    parts = (supervisor, server, retention, templates, folders, sessions)
    chores = [asyncio.create_task(each.run()) for each in parts]
    if host is not None:
        chores.append(asyncio.create_task(_outlive(host)))
    try:
        addresses = [server.bind(address) for address in dict.fromkeys(settings.bind)]
        supervisor.guard.ports = {int(each.rpartition(":")[2]) for each in addresses if each.startswith("tcp://")}
        own_sockets = [each.removeprefix("ipc://") for each in addresses if each.startswith("ipc://")]
        provisioning.ours = [folder, sockets, *own_sockets, *store.folders(), *filter(None, [settings.keys])]
        if settings.metrics is not None:
            metrics = await monitor.serve(settings.metrics)
            monitor.event("metrics", port=metrics.sockets[0].getsockname()[1])
        stopping = asyncio.create_task(stop.wait())
        warming = asyncio.create_task(_warm(access, provisioning, sessions))
        await asyncio.wait([stopping, warming, *chores], return_when=asyncio.FIRST_COMPLETED)
        if warming.done():
            warming.result()
            monitor.event("ready", addresses=addresses, capacity=sessions.capacity, pid=os.getpid())
            if not store.temporary:
                monitor.event("retention", message=retention.said())
            on_ready(addresses)
        # A chore returns only when the host has ended. If one fails, a broker without it isn't safe to run.
        for task in (await asyncio.wait([stopping, *chores], return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
        monitor.event("draining")
        monitor.healthy, server.draining = False, True
        deadline = time.monotonic() + settings.drain
        while time.monotonic() < deadline and (
            server.tasks or any(entry.worker and entry.worker.busy for entry in sessions.by_session.values())
        ):
            await asyncio.sleep(0.02)
    finally:
        server.draining = True
        for task in server.tasks:
            task.cancel()
        server.close()
        templates.stop()
        closing = [provisioning.end_worker(entry) for entry in sessions.by_session.values()]
        await supervisor.stop()
        for problem in {worker.close_problem for worker in closing if worker is not None} - {None}:
            monitor.warning(str(problem))
        await retention.prune()
        monitor.event("stopped")
        monitor.log.close()


async def _start_threads() -> None:
    """Start every thread that we will ever use now, since at a process limit there is none to be had."""
    loop, everyone = asyncio.get_running_loop(), threading.Barrier(_THREADS)
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    try:
        await asyncio.gather(*[loop.run_in_executor(None, everyone.wait, 30) for _ in range(_THREADS)])
    except RuntimeError:
        everyone.abort()
        raise out_of(PROCESSES) from None


async def _outlive(host: int) -> None:
    """Return when the host has ended, and so is our parent no more."""
    while os.getppid() == host:
        await asyncio.sleep(0.1)


async def _warm(access: Access, provisioning: Provisioning, sessions: SessionTable) -> None:
    """Build each named spec once, and never release its template."""

    async def warm(name: str) -> None:
        entry = SessionEntry(secrets.token_hex(12), peer := Peer(local=False, guest=False, owner=""), "", Place(peer))
        provisioning.assign(entry, access.named[name])
        try:
            await provisioning.build(entry, 0)
        except (IsolateError, Death) as error:
            cause = error.failure().message if isinstance(error, Death) else error
            raise ConfigError(f"Setting `specs.{name}`: {cause}") from None
        finally:
            provisioning.release_folders(entry, provisioning.end_worker(entry))
            entry.checkpoints.is_standing = False
            sessions.free(entry.checkpoints)

    await asyncio.gather(*map(warm, access.named))
