"""What runs in Ray: a host of each node's broker, and one coordinator that starts the hosts."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import hashlib
import importlib.metadata
import platform
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from isolate._client.launch import EmbeddedBroker
from isolate._files import keys
from isolate._files.settings import Settings

POLL = 0.5
_RESERVATION = 60.0  # after which a client that reserved an episode id is taken to have died
_COMPARED = ("isolate-rl", "numpy", "msgspec", "textarena", "gymnasium", "nle", "minihack", "openenv")


class Fleet(msgspec.Struct):
    """A runtime's settings. Runtimes whose settings are equal share their brokers."""

    settings: Settings
    resources: dict[str, float]
    labels: dict[str, str]

    @property
    def name(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")

    def wants(self, node: dict[str, Any]) -> bool:
        enough = all(node["Resources"].get(name, 0) >= amount for name, amount in self.resources.items())
        return bool(node["Alive"] and enough and self.labels.items() <= node.get("Labels", {}).items())


@dataclass(frozen=True)
class NodeBroker:
    """A running broker."""

    node: str
    ipc: str
    tcp: str
    key: keys.ClientKey
    cpus: float
    versions: dict[str, str]
    host: Any


@dataclass(frozen=True)
class Roster:
    own: list[NodeBroker]
    everyone: list[NodeBroker]  # those of other runtimes too
    starting: int
    problem: str | None


class BrokerHost:
    """The host of one node's embedded broker, which therefore ends when Ray ends this actor."""

    _broker: EmbeddedBroker

    async def start(self, settings: Settings, key: keys.BrokerKey, client: str) -> tuple[str, str, dict[str, str]]:
        host = ray.util.get_node_ip_address()
        settings = msgspec.structs.replace(settings, bind=[f"tcp://{f'[{host}]' if ':' in host else host}:*"])
        self._broker = EmbeddedBroker(settings, ray.get_runtime_context().get_node_id(), (key, client))
        versions = {"python": platform.python_version()}
        for name in _COMPARED:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        return self._broker.addresses[0], self._broker.addresses[1], versions

    async def watch(self) -> None:
        """Never returns, so that the caller hears from Ray when this actor or its node is lost."""
        while True:
            await asyncio.sleep(POLL / 2)
            self._broker.revive()

    async def deposit(self, factory: bytes) -> None:
        """Take a callable by way of Ray, since a broker opens no pickle that came to its own port."""
        folder = Path(self._broker.folder.path, "callables")
        folder.mkdir(exist_ok=True)
        (folder / "draft").write_bytes(factory)
        (folder / "draft").replace(folder / hashlib.sha256(factory).hexdigest())

    async def stop(self) -> None:
        self._broker.stop()


class Anchor:
    """Owned by one runtime's process, so that Ray tells the coordinator when that process is gone."""

    async def watch(self) -> None:
        await asyncio.Event().wait()


@dataclass
class _Deployment:
    fleet: Fleet
    members: set[str] = field(default_factory=set)
    tasks: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # by node
    brokers: dict[str, NodeBroker] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


class Coordinator:
    """A cluster has one while any runtime is open. It holds no episode, and is on the path of no step."""

    def __init__(self) -> None:
        self._broker_key = keys.BrokerKey(*keys.pair())
        self._client_key = keys.ClientKey(*keys.pair(), self._broker_key.public)
        self._deployments: dict[bytes, _Deployment] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()  # by episode id
        self._released: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)  # by token
        self._chores: set[asyncio.Task[None]] = set()
        self._closing = False

    async def join(self, fleet: Fleet, member: str, anchor: Any) -> bool:
        if self._closing:
            return False
        new = fleet.name not in self._deployments
        deployment = self._deployments.setdefault(fleet.name, _Deployment(fleet))
        deployment.members.add(member)
        self._spawn(self._outlast(anchor, fleet, member))
        self._deploy(deployment)
        if new:
            self._spawn(self._follow_nodes(deployment))
        return True

    async def leave(self, fleet: Fleet, member: str) -> None:
        deployment = self._deployments.get(fleet.name)
        if deployment is None or member not in deployment.members:
            return
        deployment.members.remove(member)
        if not deployment.members:
            del self._deployments[fleet.name]
            stops = [broker.host.stop.remote() for broker in deployment.brokers.values()]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*stops, return_exceptions=True), 30)
            for task in deployment.tasks.values():
                task.cancel()
        if not self._deployments:
            self._closing = True
            asyncio.get_running_loop().call_later(0.1, ray.kill, ray.get_runtime_context().current_actor)

    async def roster(self, fleet: Fleet | None) -> Roster:
        chosen = [each for name, each in self._deployments.items() if fleet is None or name == fleet.name]
        return Roster(
            [broker for each in chosen for broker in each.brokers.values()],
            [broker for each in self._deployments.values() for broker in each.brokers.values()],
            sum(len(each.tasks.keys() - each.brokers.keys() - each.failed.keys()) for each in chosen),
            next((problem for each in chosen for problem in each.failed.values()), None),
        )

    async def reserve(self, episode_id: str, token: str) -> list[NodeBroker]:
        """Wait until no other client is placing this id, and return every broker that might hold it."""
        lock = self._locks.setdefault(episode_id, asyncio.Lock())
        await lock.acquire()
        self._spawn(self._hold(lock, token))
        return (await self.roster(None)).everyone

    async def unreserve(self, token: str) -> None:
        """This may come before the reservation is granted, from a client that has stopped waiting."""
        self._released[token].set()

    async def _hold(self, lock: asyncio.Lock, token: str) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._released[token].wait(), _RESERVATION)
        del self._released[token]
        lock.release()

    def _spawn(self, chore: Any) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)

    async def _outlast(self, anchor: Any, fleet: Fleet, member: str) -> None:
        with contextlib.suppress(RayError):
            await anchor.watch.remote()
        await self.leave(fleet, member)

    async def _follow_nodes(self, deployment: _Deployment) -> None:
        while deployment.members:
            self._deploy(deployment)
            await asyncio.sleep(POLL)

    def _deploy(self, deployment: _Deployment) -> None:
        for node in ray.nodes():
            if deployment.fleet.wants(node) and node["NodeID"] not in deployment.tasks:
                deployment.tasks[node["NodeID"]] = asyncio.create_task(self._keep(deployment, node))

    async def _keep(self, deployment: _Deployment, node: dict[str, Any]) -> None:
        name, settings = node["NodeID"], deployment.fleet.settings
        host = actor(BrokerHost, scheduling_strategy=on_node(name))
        try:
            ipc, tcp, versions = await host.start.remote(settings, self._broker_key, self._client_key.public)
            deployment.failed.pop(name, None)
            cpus = node["Resources"].get("CPU", 1)
            deployment.brokers[name] = NodeBroker(name, ipc, tcp, self._client_key, cpus, versions, host)
            await host.watch.remote()
        except RayError as error:
            if deployment.brokers.pop(name, None) is None:
                deployment.failed[name] = str(getattr(error, "cause", None) or error)
                await asyncio.sleep(20 * POLL)  # the broker can't start, so don't try again at once
        finally:
            ray.kill(host)
            del deployment.tasks[name]


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def actor(cls: type, **options: Any) -> Any:
    """Start one of our actors. None takes a CPU from the trainer."""
    remote: Any = ray.remote(cls)
    return remote.options(num_cpus=0, max_concurrency=100_000, **options).remote()
