"""A client's view of the cluster. It follows the coordinator's roster: a broker that leaves that is lost."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import threading
import time
import weakref
from typing import Any

import ray
from ray.exceptions import RayError

from isolate._client.broker_connection import BrokerConnection
from isolate._client.broker_pool import leave
from isolate.errors import BrokerUnavailable
from isolate.ray._actors import POLL, Anchor, Coordinator, Fleet, NodeBroker, Roster, actor, on_node

log = logging.getLogger("isolate")

#: Long enough for Ray to reach its own verdict on a silent node, which is the only one that counts.
PATIENCE = 120.0
_NAME = {"name": "coordinator", "namespace": "isolate"}
_HEAD = "node:__internal_head__"


class View:
    def __init__(self, fleet: Fleet | None, held_at: Any, *, member: bool) -> None:
        self._held_at = weakref.WeakMethod(held_at)
        self._fleet = fleet
        self._member = secrets.token_hex(8) if member else None
        self._pid = os.getpid()
        self._node = ray.get_runtime_context().get_node_id()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._connections: dict[str, tuple[BrokerConnection, NodeBroker]] = {}  # by the broker's ipc address
        self._anchor: Any = None
        self._reported: set[str] = set()
        self.coordinator = self._join()
        self._roster = self.refresh()
        threading.Thread(target=self._follow, name="isolate-roster", daemon=True).start()

    def ask(self, method: str, *args: Any) -> Any:
        """Call the coordinator. If it has died, start another, whose brokers take over from the journals."""
        coordinator = self.coordinator
        with contextlib.suppress(RayError):
            return ray.get(getattr(coordinator, method).remote(*args), timeout=PATIENCE)
        try:
            with self._lock:
                if self.coordinator is coordinator and not self._closed.is_set():
                    self.coordinator = self._join()
            return ray.get(getattr(self.coordinator, method).remote(*args), timeout=PATIENCE)
        except RayError as error:
            raise BrokerUnavailable(f"The cluster's coordinator doesn't answer: {error}") from None

    def refresh(self) -> Roster:
        known = set(self._connections)
        roster: Roster = self.ask("roster", self._fleet)
        self._adopt(roster, known)
        self._compare_versions(roster.own)
        return roster

    def wait_for_brokers(self, *, all_of_them: bool = False) -> dict[BrokerConnection, NodeBroker]:
        started = time.monotonic()
        while True:
            roster, waited = self.refresh(), time.monotonic() - started
            if roster.own and not (all_of_them and roster.starting and waited < PATIENCE / 2):
                return self.own_connections()
            if waited > PATIENCE or (not roster.starting and (roster.problem or waited > 6 * POLL)):
                problem = roster.problem or "No live node has the resources and labels that were asked for."
                raise BrokerUnavailable(f"There is no broker in the cluster. {problem}")
            time.sleep(POLL / 5)

    def own_connections(self) -> dict[BrokerConnection, NodeBroker]:
        with self._lock:
            return dict(zip(self.connections_to(self._roster.own), self._roster.own, strict=True))

    def connections_to(self, brokers: list[NodeBroker]) -> list[BrokerConnection]:
        with self._lock:
            if self._closed.is_set():
                raise BrokerUnavailable("This client has been closed. Start another.")
            for broker in brokers:
                if broker.ipc not in self._connections:
                    address = broker.ipc if broker.node == self._node else broker.tcp
                    self._connections[broker.ipc] = (
                        BrokerConnection(address, broker.key, PATIENCE, self._held_at(), known=True),
                        broker,
                    )
            return [self._connections[broker.ipc][0] for broker in brokers]

    def broker_of(self, connection: BrokerConnection) -> NodeBroker:
        return dict(self._connections.values())[connection]

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._closed.set()
        with self._lock:
            while self._connections:
                leave(self._connections.popitem()[1][0], self._pid)
        if self._anchor is not None and ray.is_initialized():
            with contextlib.suppress(RayError):
                ray.get(self.coordinator.leave.remote(self._fleet, self._member), timeout=60)
                ray.kill(self._anchor)

    def _adopt(self, roster: Roster, known: set[str]) -> None:
        """Of the brokers that were `known` when the roster was asked for, those that it lacks are lost."""
        with self._lock:
            self._roster = roster
            for name in (known - {broker.ipc for broker in roster.everyone}) & self._connections.keys():
                self._connections.pop(name)[0].close(lost=True)

    def _join(self) -> Any:
        if self._member is None:
            try:
                return ray.get_actor(**_NAME)
            except ValueError:
                self._adopt(Roster([], [], 0, None), set(self._connections))  # the brokers ended with their coordinator
                raise BrokerUnavailable("No isolate runtime is open in this Ray cluster.") from None
        self._anchor = self._anchor or actor(Anchor, scheduling_strategy=on_node(self._node))
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            # On the head node, since losing that ends the cluster in any case.
            pinned = {"resources": {_HEAD: 0.001}} if _HEAD in ray.cluster_resources() else {}
            with contextlib.suppress(RayError, ValueError):
                coordinator = actor(Coordinator, lifetime="detached", get_if_exists=True, **_NAME, **pinned)
                if ray.get(coordinator.join.remote(self._fleet, self._member, self._anchor), timeout=PATIENCE):
                    return coordinator
            time.sleep(POLL / 5)  # the last runtime's coordinator is on its way out
        raise BrokerUnavailable("Ray can't start isolate's coordinator. Is isolate installed on the head node?")

    def _follow(self) -> None:
        while not self._closed.wait(POLL) and ray.is_initialized():
            with contextlib.suppress(BrokerUnavailable):
                self.refresh()

    def _compare_versions(self, brokers: list[NodeBroker]) -> None:
        for name in sorted({name for broker in brokers for name in broker.versions} - self._reported):
            nodes = {broker.versions.get(name, "missing"): broker.node[:8] for broker in brokers}
            if len(nodes) > 1:
                self._reported.add(name)
                found = ", ".join(f"{version} on {node}" for version, node in nodes.items())
                log.warning("Nodes differ in %s (%s), so an episode may differ, or fail to move.", name, found)
