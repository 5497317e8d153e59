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

from isolate._client.hub import Hub
from isolate._client.transport.link import Link
from isolate._client.transport.waiting import NodeLost, Waiter
from isolate._wire import protocol as p
from isolate.errors import BrokerUnavailable, ConfigError
from isolate.ray._actors import Fleet
from isolate.ray._view import PATIENCE, View

#: A cold template counts as this many more sessions for each CPU.
_COLD = 2
_SAMPLE = 4
_PROMPT = 2.0  # seconds in which a broker is to answer, or else a new session goes to one that has

#: The open hubs on a Ray connection that we made. The last of them ends it.
_on_our_ray: weakref.WeakSet[ClusterHub] = weakref.WeakSet()


class ClusterHub(Hub):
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
        self._placed: collections.Counter[Link] = collections.Counter()
        self._favourite: dict[str, Link] = {}
        self._shipped: set[tuple[Link, bytes]] = set()

    def nearest(self) -> Link:
        self.start()
        return max(self._view.own_links() or self._view.wait_for_stations(), key=lambda link: link.local)

    def versions(self) -> dict[str, dict[str, str]]:
        self.start()
        return {station.node: station.versions for station in self._view.refresh().own}

    async def links(self, waiter: Waiter) -> list[Link]:
        await waiter.run(self._view.refresh)
        return list(self._view.own_links())

    async def place(self, waiter: Waiter, recipe: p.Recipe | None) -> Link:
        """Ask a few brokers how full they are, or all if those have no room, and take the best."""
        target = recipe.target if recipe else ""
        for everyone in (False, True, True):
            stations = self._view.own_links() or await waiter.run(self._view.wait_for_stations)
            links = list(stations)
            if not everyone and len(links) > _SAMPLE:
                favourite = [link for link in links if link is self._favourite.get(target)]
                links = list({*secrets.SystemRandom().sample(links, _SAMPLE), *favourite})
            before = self._placed.copy()
            costs = {}
            listings = await waiter.survey(links, p.Survey(episode_id="\0"), None if everyone else _PROMPT)
            for link, listing in listings.items():
                sessions = listing.sessions + self._placed[link] - before[link]  # with ours on their way
                warm = target in listing.warm or link is self._favourite.get(target)
                load = sessions / max(stations[link].cpus, 1) + _COLD * (not warm)
                costs[link] = sessions >= listing.capacity, load, not link.local
            best = min(costs, key=costs.__getitem__, default=None)
            if best is not None and (everyone or not costs[best][0]):
                self._placed[best] += 1
                self._favourite[target] = best
                return best
        raise NodeLost("Every node that was asked has been lost. Call again.")

    async def ship(self, waiter: Waiter, link: Link, recipe: p.Recipe) -> p.Recipe:
        if link.local or recipe.factory is None:
            return recipe
        name = hashlib.sha256(recipe.factory).hexdigest().encode()
        if (link, name) not in self._shipped:
            try:
                deposit = self._view.station_of(link).keeper.deposit.remote(recipe.factory)
                await waiter.run(lambda: ray.get(deposit, timeout=PATIENCE))
            except (RayError, KeyError):
                await waiter.run(self._view.refresh)
                raise NodeLost("The session's node was lost. Call again.") from None
            self._shipped.add((link, name))
        return replace(recipe, factory=name)

    @contextlib.asynccontextmanager
    async def reserved(self, waiter: Waiter, episode_id: str | None) -> AsyncIterator[Link | None]:
        if episode_id is None:
            yield None
            return
        token = secrets.token_hex(8)
        try:
            stations = await waiter.run(lambda: self._view.ask("reserve", episode_id, token))
            listings = await waiter.survey(self._view.links_to(stations), p.Survey(episode_id=episode_id))
            yield next((link for link, listing in listings.items() if listing.episodes), None)
        finally:
            if ray.is_initialized():
                self._view.coordinator.unreserve.remote(token)

    def _connect(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError("Ray doesn't work in a forked process. Use a Ray task, or start the process by spawn.")
        self._view = view = View(self.fleet, member=self._member)
        self._finalizer = weakref.finalize(self, view.close)
        try:
            if self.fleet is not None:
                view.wait_for_stations(all_of_them=True)
        except BaseException:
            self._finalizer()
            raise

    def _disconnect(self) -> None:
        self._finalizer()
        if self in _on_our_ray and os.getpid() == self._pid:
            _on_our_ray.discard(self)
            if not _on_our_ray:
                ray.shutdown()
