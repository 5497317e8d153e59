"""Chooses among a cluster's brokers for a client."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Callable

import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from isolate._client.broker_connection import BrokerConnection
from isolate._client.broker_pool import BrokerPool
from isolate._client.waiting import NodeLost, Waiter
from isolate._protocol import messages as p
from isolate.errors import BrokerUnavailable, ConfigError
from isolate.ray._actors import Fleet
from isolate.ray._view import PATIENCE, View

#: A cold template counts as this many more sessions for each CPU.
_COLD = 2
_SAMPLE = 4
_PROMPT = 2.0  # seconds in which a broker is to answer, or else a new session goes to one that has

#: The open pools on a Ray connection that we made. The last of them ends it.
_on_our_ray: weakref.WeakSet[ClusterPool] = weakref.WeakSet()


class ClusterPool(BrokerPool):
    shares_modules = True

    def __init__(self, fleet: Fleet | None, address: str | None, *, member: bool = True) -> None:
        super().__init__()
        self.fleet = fleet
        self._member = member
        self._pid = os.getpid()
        ours = bool(_on_our_ray) or not ray.is_initialized()
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(address, include_dashboard=None if address else False)
            except (ConnectionError, ValueError) as error:
                raise BrokerUnavailable(f"Ray can't be reached at {address!r}: {error}") from None
        if ours:
            _on_our_ray.add(self)
        self._view: View
        self._finalizer: Callable[[], object] = lambda: None
        self._placed: collections.Counter[BrokerConnection] = collections.Counter()
        self._favourite: dict[str, BrokerConnection] = {}
        self._shipped: set[tuple[BrokerConnection, bytes]] = set()

    def nearest(self) -> BrokerConnection:
        self.start()
        return max(
            self._view.own_connections() or self._view.wait_for_brokers(), key=lambda connection: connection.local
        )

    def versions(self) -> dict[str, dict[str, str]]:
        self.start()
        return {broker.node: broker.versions for broker in self._view.refresh().own}

    async def connections(self, waiter: Waiter) -> list[BrokerConnection]:
        await waiter.run(self._view.refresh)
        return list(self._view.own_connections())

    async def place(self, waiter: Waiter, spec: p.EncodedSpec | None) -> BrokerConnection:
        """Ask a few brokers how full they are, or all if those have no room, and take the best."""
        target = spec.target if spec else ""
        for everyone in (False, True, True):
            brokers = self._view.own_connections() or await waiter.run(self._view.wait_for_brokers)
            connections = list(brokers)
            if not everyone and len(connections) > _SAMPLE:
                favourite = [connection for connection in connections if connection is self._favourite.get(target)]
                connections = list({*secrets.SystemRandom().sample(connections, _SAMPLE), *favourite})
            before = self._placed.copy()
            costs = {}
            listings = await waiter.list_episodes(
                connections, p.ListEpisodes(episode_id="\0"), None if everyone else _PROMPT
            )
            for connection, listing in listings.items():
                sessions = listing.sessions + self._placed[connection] - before[connection]  # with ours on their way
                warm = target in listing.warm or connection is self._favourite.get(target)
                load = sessions / max(brokers[connection].cpus, 1) + _COLD * (not warm)
                costs[connection] = sessions >= listing.capacity, load, not connection.local
            best = min(costs, key=costs.__getitem__, default=None)
            if best is not None and (everyone or not costs[best][0]):
                self._placed[best] += 1
                self._favourite[target] = best
                return best
        raise NodeLost("Every node that was asked has been lost. Call again.")

    async def ship(self, waiter: Waiter, connection: BrokerConnection, spec: p.EncodedSpec) -> p.EncodedSpec:
        if connection.local or spec.factory is None:
            return spec
        name = hashlib.sha256(spec.factory).hexdigest().encode()
        if (connection, name) not in self._shipped:
            try:
                deposit = self._view.broker_of(connection).host.deposit.remote(spec.factory)
                await waiter.run(lambda: ray.get(deposit, timeout=PATIENCE))
            except (RayError, KeyError):
                await waiter.run(self._view.refresh)
                raise NodeLost("The session's node was lost. Call again.") from None
            self._shipped.add((connection, name))
        return replace(spec, factory=name)

    @contextlib.asynccontextmanager
    async def reserved(self, waiter: Waiter, episode_id: str | None) -> AsyncIterator[BrokerConnection | None]:
        if episode_id is None:
            yield None
            return
        token = secrets.token_hex(8)
        try:
            brokers = await waiter.run(lambda: self._view.ask("reserve", episode_id, token))
            listings = await waiter.list_episodes(
                self._view.connections_to(brokers), p.ListEpisodes(episode_id=episode_id)
            )
            yield next((connection for connection, listing in listings.items() if listing.episodes), None)
        finally:
            if ray.is_initialized():
                self._view.coordinator.unreserve.remote(token)

    def _connect(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError("Ray doesn't work in a forked process. Use a Ray task, or start the process by spawn.")
        self._view = view = View(self.fleet, self.held_at, member=self._member)
        self._finalizer = weakref.finalize(self, view.close)
        try:
            if self.fleet is not None:
                view.wait_for_brokers(all_of_them=True)
        except BaseException:
            self._finalizer()
            raise

    def _disconnect(self) -> None:
        self._finalizer()
        if self in _on_our_ray and os.getpid() == self._pid:
            _on_our_ray.discard(self)
            if not _on_our_ray:
                ray.shutdown()
