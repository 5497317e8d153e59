"""What an operator sees: a JSON line for each event, and Prometheus metrics with a health check."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import os
import queue
import select
import threading
import time
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from isolate._broker.processes.child import Child
from isolate._broker.session_table import SessionEntry, SessionTable
from isolate._protocol import status_table
from isolate._protocol.failures import printable
from isolate.errors import ConfigError

if TYPE_CHECKING:
    from prometheus_client import Metric

_STATES = ("starting", "idle", "busy", "over", "lost", "warm")
_CAUSES = ("signal", "exit", "timeout", "memory")

_MOST_WAITING = 4096
_STDERR = 2


class Monitor:
    def __init__(self, sessions: SessionTable, *, quiet: bool) -> None:
        self._sessions = sessions
        self._quiet = quiet
        self.log = Log()
        self.healthy = True
        self.children: dict[int, Child] = {}
        self._events: collections.Counter[str] = collections.Counter()
        self._deaths = collections.Counter(dict.fromkeys(_CAUSES, 0))
        self._refusals: collections.Counter[str] = collections.Counter()
        self._times = [0.0] * status_table.WIDTH  # the histograms of workers that have ended
        self._metered = False
        self._refusals_logged = (0, 0)

    def event(self, event: str, entry: SessionEntry | None = None, **fields: Any) -> None:
        self._events[event] += 1
        if not self._quiet:
            if entry is not None:
                target = entry.spec and (entry.spec.alias or entry.spec.target)
                fields = {
                    "episode_id": entry.claimed or entry.episode_id,
                    "target": target,
                    "client": entry.peer.name,
                    **fields,
                }
            self.log.write(json.dumps({"time": round(time.time(), 3), "event": event, **fields}))

    def warning(self, text: str) -> None:
        """Unlike an event, this is also written by an embedded broker."""
        self.log.write(f"isolate: {printable(text)}") if self._quiet else self.event("warning", message=text)

    def bug(self, error: BaseException) -> None:
        self.log.write("".join(traceback.format_exception(error)).rstrip())

    def refusal(self, kind: str, message: str, client: str | None = None) -> None:
        """Count it, and log up to 20 a second, so that a broken client can't flood the log."""
        self._refusals[kind] += 1
        second, logged = self._refusals_logged
        self._refusals_logged = (second, logged + 1) if second == int(time.monotonic()) else (int(time.monotonic()), 1)
        if self._refusals_logged[1] <= 20:
            self.event("refused", client=client, kind=kind, message=message[:300])

    def ended(self, child: Child) -> None:
        if self._metered:
            self._times = [total + cell for total, cell in zip(self._times, child.status.tolist(), strict=True)]
        if child.death is not None and not child.retired:
            self._deaths[child.death.cause] += 1
            entry = next((entry for entry in self._sessions.by_session.values() if entry.worker is child), None)
            if entry is not None:
                self._sessions.refresh(entry)
            self.event("died", entry, pid=child.pid, cause=child.death.cause, how=child.death.summary())

    async def serve(self, address: str) -> asyncio.Server:
        """Serve /metrics and /health from the broker's own loop, so that a stuck broker fails the check."""
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        self._metered = True
        registry = CollectorRegistry()
        registry.register(self)  # type: ignore[arg-type, unused-ignore]
        ProcessCollector(registry=registry)

        async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            problems = (OSError, IndexError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
            with contextlib.closing(writer), contextlib.suppress(*problems):
                path = (await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 5)).split()[1].partition(b"?")[0]
                status, body = b"404 Not Found", b"Try /metrics or /health.\n"
                if path == b"/metrics":
                    status, body = b"200 OK", generate_latest(registry)
                elif path == b"/health":
                    status, body = (b"200 OK", b"ok\n") if self.healthy else (b"503 Unavailable", b"draining\n")
                head = b"HTTP/1.0 %b\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n" % status
                writer.write(head + body)

        host, _, port = address.rpartition(":")
        try:
            return await asyncio.start_server(respond, host or "127.0.0.1", int(port))
        except (OSError, OverflowError) as error:
            raise ConfigError(f"Setting `metrics`: can't listen on {address}: {error}.") from None

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        states = collections.Counter(dict.fromkeys(_STATES, 0))
        states.update(entry.state for entry in self._sessions.current() if entry.admitted)
        for family, name, text, label, counts in (
            (GaugeMetricFamily, "sessions", "Open sessions.", "state", states),
            (CounterMetricFamily, "deaths", "Processes that ended unasked.", "cause", self._deaths),
            (CounterMetricFamily, "refusals", "Requests refused or dropped.", "kind", self._refusals),
        ):
            metric = family(f"isolate_{name}", text, labels=[label])
            for value, count in counts.items():
                metric.add_metric([value], count)
            yield metric
        yield GaugeMetricFamily("isolate_capacity", "The most sessions there may be.", self._sessions.capacity)
        yield CounterMetricFamily("isolate_episodes", "Episodes begun.", self._sessions.episodes_begun)
        yield CounterMetricFamily("isolate_replays", "Episodes revived from journals.", self._events["replaying"])
        yield CounterMetricFamily("isolate_abandoned", "Sessions whose lease ran out.", self._events["abandoned"])
        yield CounterMetricFamily("isolate_dropped_log_lines", "Lines lost to a slow reader.", self.log.dropped)
        rows = [self._times, *(child.status.tolist() for child in self.children.values())]
        totals = [sum(column) for column in zip(*rows, strict=True)]
        for name, start in (("step", status_table.STEP_TIMES), ("reset", status_table.RESET_TIMES)):
            buckets = [
                (str(bound).replace("inf", "+Inf"), sum(totals[start : start + number + 1]))
                for number, bound in enumerate(status_table.BUCKETS)
            ]
            yield HistogramMetricFamily(
                f"isolate_{name}_seconds",
                f"Time in a worker for a {name}.",
                buckets,
                totals[start + len(buckets)],
            )


class Log:
    """The broker's log. A thread writes it, so that a reader who stalls costs lines, and not every deadline."""

    def __init__(self) -> None:
        self.dropped = 0
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._run, name="isolate-log", daemon=True)
        self._writer.start()

    def write(self, line: str) -> None:
        try:
            self._lines.put_nowait(f"{line}\n".encode(errors="backslashreplace"))
        except queue.Full:
            self.dropped += 1

    def close(self) -> None:
        """Give the last lines a moment to be written."""
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=1)
            self._writer.join(1)

    def _run(self) -> None:
        for line in iter(self._lines.get, b""):
            try:
                while line:
                    select.select([], [_STDERR], [])  # the stream may have been made non-blocking
                    line = line[os.write(_STDERR, line) :]
            except OSError:
                self.dropped += 1
