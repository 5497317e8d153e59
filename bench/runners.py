"""Each way of running many sessions. A runner is a generator, which yields a function that plays a script.

Session `n` is seeded with `n` plus the reset's number. Playing returns each session's gists, in order.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
from openenv.core.generic_client import GenericEnvClient

import isolate
from bench import lean
from bench.rig import Rig, Server
from bench.work import WORKS, Actor, Locked, Op

Play = Callable[[list[Op]], list[list[Any]]]


def solo(env: Any, name: str, number: int, script: list[Op]) -> list[Any]:
    gist = WORKS[name].gist
    return [gist(env.reset(number + value) if verb == "reset" else env.step(value)) for verb, value in script]


def lockstep(name: str, reset: Callable[[int], Any], step: Callable[[Any], Any]) -> Play:
    gist = WORKS[name].gist

    def play(script: list[Op]) -> list[list[Any]]:
        rounds = [list(map(gist, reset(value) if verb == "reset" else step(value))) for verb, value in script]
        return [list(column) for column in zip(*rounds, strict=True)]

    return play


def vectorised(name: str, envs: Any) -> Iterator[Play]:
    import numpy as np

    def rows(batch: Any) -> Any:
        return [{"blstats": row} for row in batch["blstats"]] if isinstance(batch, dict) else batch

    def step(action: Any) -> Any:
        actions = [action] * envs.num_envs if isinstance(action, str) else np.full(envs.num_envs, action)
        return rows(envs.step(actions)[0])

    yield lockstep(name, lambda seed: rows(envs.reset(seed=seed)[0]), step)
    envs.close()


def through(client: isolate.Client, name: str, count: int) -> Iterator[Play]:
    work = WORKS[name]
    if work.gym_id:
        yield from vectorised(name, isolate.gym.make_vec(work.spec, count, runtime=client))
        return
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(client.open, [work.spec] * count))
        yield lockstep(
            name,
            lambda seed: [step.observation for step in client.reset_many(zip(sessions, itertools.count(seed)))],
            lambda action: [step.observation for step in client.step_many([(each, action) for each in sessions])],
        )
        list(pool.map(isolate.Session.close, sessions))


def isolate_asyncio(rig: Rig, name: str, count: int) -> Iterator[Play]:
    async def each(calls: Any) -> Any:
        return await asyncio.gather(*calls)

    async def play(script: list[Op]) -> list[list[Any]]:
        gist, rounds = WORKS[name].gist, []
        for verb, value in script:
            calls = [s.reset(n + value) if verb == "reset" else s.step(value) for n, s in enumerate(sessions)]
            rounds.append([gist(step.observation) for step in await asyncio.gather(*calls)])
        return [list(column) for column in zip(*rounds, strict=True)]

    client = isolate.aio.connect(rig.runtime.address)
    sessions = rig.run(each(client.open(WORKS[name].spec) for _ in range(count)))
    yield lambda script: rig.run(play(script))
    rig.run(client.close())


def lock(rig: Rig, name: str, count: int) -> Iterator[Play]:
    envs = [Locked(WORKS[name].plain) for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        yield lambda script: list(pool.map(lambda number: solo(envs[number], name, number, script), range(count)))


class _AsGym(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(1)

    def __init__(self, name: str) -> None:
        self._env = WORKS[name].plain()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._env.reset(seed), {}

    def step(self, action: Any) -> Any:
        return self._env.step(action), 0.0, False, False, {}


def async_vector(rig: Rig, name: str, count: int) -> Iterator[Play]:
    work = WORKS[name]
    make: Any = functools.partial(_AsGym, name)
    if work.gym_id:
        make = functools.partial(gymnasium.make, work.gym_id, **work.spec.kwargs)
    yield from vectorised(
        name, gymnasium.vector.AsyncVectorEnv([make] * count, shared_memory=bool(work.gym_id), context="fork")
    )


def lean_floor(rig: Rig, name: str, count: int) -> Iterator[Play]:
    work = WORKS[name]
    if work.gym_id:
        with lean.vector(work.gym_id, count, **work.spec.kwargs) as envs:
            yield lockstep(name, lambda seed: envs.reset(seed)[0], lambda action: envs.step(action)[0])
    else:
        with lean.games(str(work.spec.target).partition(":")[2], count, work.players, **work.spec.kwargs) as games:
            yield lockstep(name, games.reset, games.step)


def stable_baselines(make: Callable[[list[Any]], Any], name: str, count: int) -> Iterator[Play]:
    import numpy as np

    def reset(seed: int) -> Any:
        envs.seed(seed)
        return envs.reset()

    envs = make([functools.partial(gymnasium.make, WORKS[name].gym_id, **WORKS[name].spec.kwargs)] * count)
    yield lockstep(name, reset, lambda action: envs.step(np.full(count, action))[0])
    envs.close()


def subproc_vec_env(makers: list[Any]) -> Any:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return SubprocVecEnv(makers, "fork")


def sync_vector(rig: Rig, name: str, count: int) -> Iterator[Play]:
    work = WORKS[name]
    yield from vectorised(name, gymnasium.make_vec(work.gym_id, count, "sync", **work.spec.kwargs))


def env_pool(rig: Rig, name: str, count: int) -> Iterator[Play]:
    """EnvPool has a CartPole of its own, in C++ and with other random streams."""
    import envpool
    import numpy as np

    envs = envpool.make_gymnasium(WORKS[name].gym_id, num_envs=count)
    yield lockstep(name, lambda seed: envs.reset()[0], lambda action: envs.step(np.full(count, action))[0])


def over_openenv(rig: Rig, server: Server, name: str, count: int) -> Iterator[Play]:
    async def session(env: Any, number: int, script: list[Op]) -> list[Any]:
        gists = []
        for verb, value in script:
            result = await (env.reset(seed=number + value, work=name) if verb == "reset" else env.step({"move": value}))
            gists.append(WORKS[name].gist(result.observation["seen"]))
        return gists

    async def each(call: Callable[[Any, int], Any]) -> Any:
        return await asyncio.gather(*(call(env, number) for number, env in enumerate(envs)))

    envs = [openenv_client(server) for _ in range(count)]
    rig.run(each(lambda env, _: env.__aenter__()))
    yield lambda script: rig.run(each(lambda env, number: session(env, number, script)))
    rig.run(each(lambda env, _: env.__aexit__(None, None, None)))


def openenv_client(server: Server) -> Any:
    return GenericEnvClient(
        base_url=f"http://127.0.0.1:{server.port}",
        connect_timeout_s=240,
        message_timeout_s=240,
        websocket_ping_interval_s=None,
    )


def new_actor(rig: Rig, name: str) -> Any:
    import ray

    rig.cluster  # noqa: B018 (starts Ray)
    return ray.remote(Actor).options(num_cpus=0).remote(name)


def ray_actors(rig: Rig, name: str, count: int) -> Iterator[Play]:
    import ray

    actors = [new_actor(rig, name) for _ in range(count)]
    yield lockstep(
        name,
        lambda seed: ray.get([actor.reset.remote(seed + number) for number, actor in enumerate(actors)]),
        lambda action: ray.get([actor.step.remote(action) for actor in actors]),
    )
    for actor in actors:
        ray.kill(actor)


_bare_envs: dict[str, Any] = {}


def _bare(name: str, number: int, script: list[Op]) -> list[Any]:
    env = _bare_envs.setdefault(name, WORKS[name].plain())
    return solo(env, name, number, [("reset", 0), *script])[1:]


def all_cores(rig: Rig, name: str, count: int) -> Iterator[Play]:
    """The ceiling: a process for each core, given whole scripts, with no message for a step."""
    with multiprocessing.get_context("fork").Pool() as pool:
        yield lambda script: pool.starmap(_bare, [(name, number, script) for number in range(count)], chunksize=1)


RUNNERS: dict[str, Callable[[Rig, str, int], Iterator[Play]]] = {
    "isolate": lambda rig, *cell: through(rig.runtime, *cell),
    "isolate, asyncio": isolate_asyncio,
    "isolate, TCP": lambda rig, *cell: through(rig.tcp, *cell),
    "isolate on Ray": lambda rig, *cell: through(rig.cluster, *cell),
    "OpenEnv on isolate": lambda rig, *cell: over_openenv(rig, rig.backed, *cell),
    "isolate, SB3": lambda rig, *cell: stable_baselines(
        functools.partial(isolate.sb3.VecEnv, runtime=rig.runtime), *cell
    ),
    "SubprocVecEnv": lambda rig, *cell: stable_baselines(subproc_vec_env, *cell),
    "lean floor": lean_floor,
    "lock": lock,
    "AsyncVectorEnv": async_vector,
    "SyncVectorEnv": sync_vector,
    "EnvPool": env_pool,
    "OpenEnv": lambda rig, *cell: over_openenv(rig, rig.stock, *cell),
    "Ray actors": ray_actors,
    "all cores": all_cores,
}
