"""Whole episodes in the loops that people write, and vectors: isolate beside the lean floor and today's remedies."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

import isolate
from bench import lean
from bench.work import WORKS, Locked, Work

SESSIONS = 16
GAMES = ("wordle", "connectfour")
VECTORS = ("CartPole-v1", "FrozenLake-v1", "Blackjack-v1")

#: Each returns what its first session saw last, which must be the same for all.
Loops = dict[str, Callable[[], Any]]


def figures(scale: float) -> list[dict[str, Any]]:
    repeats, rows = max(1, int(15 * scale)), []
    for name in GAMES if scale == 1 else GAMES[1:]:  # Wordle takes seconds to build
        work, episodes = WORKS[name], max(1, int(10 * scale))
        with contextlib.ExitStack() as stack:
            loops = _game_loops(stack, work, range(episodes))
            rows += _measure(name, loops, repeats, SESSIONS * episodes * len(work.actions))
    for env_id in VECTORS:
        steps = max(2, int(200 * scale))
        with contextlib.ExitStack() as stack:
            rows += _measure(env_id, _vector_loops(stack, env_id, steps), repeats, SESSIONS * steps)
    return rows


def _measure(work: str, loops: Loops, repeats: int, steps: int) -> list[dict[str, Any]]:
    rates: dict[str, list[float]] = {name: [] for name in loops}
    costs: dict[str, list[float]] = {name: [] for name in loops}
    gc.freeze()
    for repeat in range(1 + repeats):
        seen = set()
        for name, loop in loops.items():
            started, used = time.perf_counter(), time.process_time()
            seen.add(repr(loop()))
            if repeat:  # the first starts the processes
                rates[name].append(steps / (time.perf_counter() - started))
                costs[name].append((time.process_time() - used) / steps)
        if len(seen) != 1:
            raise RuntimeError(f"the loops of {work} played different episodes")
    return [
        {"work": work, "loop": name, "rates": rates[name], "client": statistics.median(costs[name])} for name in loops
    ]


def _game_loops(stack: contextlib.ExitStack, work: Work, seeds: range) -> Loops:
    env_id, moves, players = str(work.spec.target).removeprefix("textarena:"), work.actions, work.players
    runner = stack.enter_context(asyncio.Runner())
    runtime = stack.enter_context(isolate.Runtime())
    recording = stack.enter_context(isolate.Runtime(stack.enter_context(tempfile.TemporaryDirectory()), record=True))
    awaiting = isolate.aio.connect(runtime.address)
    stack.callback(lambda: runner.run(awaiting.close()))
    floor, floor_on_loop = (stack.enter_context(lean.games(env_id, SESSIONS, players)) for _ in range(2))
    for each in floor_on_loop.sessions:
        each.listen_on(runner.get_loop())
        stack.callback(runner.get_loop().remove_reader, each.end)
    locked = Locked(work.plain)
    kept = [runner.run(awaiting.open(work.spec)) for _ in range(SESSIONS)]
    in_turn = [seed + number for number in reversed(range(SESSIONS)) for seed in seeds]  # the first session comes last

    def under_the_lock() -> Any:
        for seed in in_turn:
            locked.reset(seed)
            for move in moves:
                observation = locked.step(move)
        return observation

    def lean_batches() -> Any:
        for seed in seeds:
            floor.reset(seed)
            for move in moves:
                observations = floor.step(move)
        return observations[0]

    def step_many(client: isolate.Client) -> Callable[[], Any]:
        sessions = [client.open(work.spec) for _ in range(SESSIONS)]

        def play() -> Any:
            for seed in seeds:
                client.reset_many([(each, seed + number) for number, each in enumerate(sessions)], num_players=players)
                for move in moves:
                    steps = client.step_many([(each, move) for each in sessions])
            return steps[0].observation

        return play

    async def lean_task(number: int) -> Any:
        for seed in seeds:
            await floor_on_loop.sessions[number].ask(None, seed + number)
            for move in moves:
                result = await floor_on_loop.sessions[number].ask(move)
        return result.observation

    async def episode(session: isolate.aio.Session, seed: int) -> Any:
        await session.reset(seed, num_players=players)
        for move in moves:
            step = await session.step(move)
        return step.observation

    async def task(number: int) -> Any:
        return [await episode(kept[number], seed + number) for seed in seeds][-1]

    async def task_that_opens(number: int) -> Any:
        for seed in seeds:
            async with await awaiting.open(work.spec) as session:
                observation = await episode(session, seed + number)
        return observation

    def a_task_each(play: Callable[[int], Any]) -> Callable[[], Any]:
        async def everyone() -> Any:
            return (await asyncio.gather(*map(play, range(SESSIONS))))[0]

        return lambda: runner.run(everyone())

    def lean_one_at_a_time() -> Any:
        session = floor.sessions[0]
        for seed in in_turn:
            session.send(None, seed)
            session.receive()
            for move in moves:
                session.send(move)
                result = session.receive()
        return result.observation

    def make_and_close() -> Any:
        for seed in in_turn:
            env = isolate.textarena.make(env_id, runtime=runtime)
            env.reset(players, seed)
            for move in moves:
                env.get_observation()
                env.step(move)
            _, observation = env.get_observation()
            env.close()
        return observation

    return {
        "lock": under_the_lock,
        "lean floor, in batches": lean_batches,
        "step_many": step_many(runtime),
        "step_many, recorded": step_many(recording),
        "lean floor, a task each": a_task_each(lean_task),
        "a task each": a_task_each(task),
        "a task each, opening each episode": a_task_each(task_that_opens),
        "lean floor, one at a time": lean_one_at_a_time,
        "make and close": make_and_close,
    }


def _vector_loops(stack: contextlib.ExitStack, env_id: str, steps: int) -> Loops:
    vectors: dict[str, Any] = {
        "AsyncVectorEnv": stack.enter_context(contextlib.closing(gymnasium.make_vec(env_id, SESSIONS, "async"))),
        "make_vec": isolate.gym.make_vec(env_id, SESSIONS, runtime=stack.enter_context(isolate.Runtime())),
    }
    if not isinstance(vectors["make_vec"].single_observation_space, gymnasium.spaces.Tuple):
        vectors["lean floor"] = stack.enter_context(lean.vector(env_id, SESSIONS))
    space = vectors["make_vec"].action_space
    space.seed(0)
    script = [space.sample() for _ in range(steps)]
    for envs in vectors.values():
        envs.reset(seed=1)

    def loop_of(envs: Any) -> Callable[[], Any]:
        def play() -> Any:
            for actions in script:
                observations = envs.step(actions)[0]
            return np.asarray(observations).tolist()

        return play

    return {name: loop_of(envs) for name, envs in vectors.items()}
