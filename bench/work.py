"""The work that every runner does, and the plain in-process form of each environment that peers wrap."""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import isolate

_LOCK = threading.Lock()
_GUESSES = ("[crane]", "[moist]", "[fuzzy]", "[glyph]", "[wreck]", "[bumpy]")  # none is ever the answer
_DRAW = tuple(f"[{cell}]" for cell in (4, 0, 8, 2, 1, 7, 3, 5, 6))
_COLUMNS = tuple(f"[col {column}]" for column in (0, 1, 2, 3, 4, 5, 6, 0, 1, 0, 1, 0, 1, 2, 1))  # the last one wins


class Game:
    """A TextArena game."""

    def __init__(self, env_id: str, players: int = 1, **kwargs: Any) -> None:
        import nltk
        import textarena

        nltk.download = lambda *args, **kwargs: True  # no peer is charged for the network
        self._env, self._players = textarena.make(env_id, **kwargs), players

    def reset(self, seed: int) -> Any:
        layer = self._env
        while layer is not None:  # the wrappers would keep their history
            vars(layer).get("full_observations", {}).clear()
            layer = vars(layer).get("env")
        self._env.reset(num_players=self._players, seed=seed)
        return self._env.get_observation()[1]

    def step(self, action: str) -> Any:
        self._env.step(action)
        return self._env.get_observation()[1]


class Autoreset:
    """An environment with Gymnasium's interface, reset at the step after each end as in a vector."""

    def __init__(self, env: Any, *, native_seed: bool = False, same_step: bool = False) -> None:
        self._same_step = same_step
        self._env, self._native_seed, self._ended = env, native_seed, False

    def reset(self, seed: int) -> Any:
        if self._native_seed:
            self._env.unwrapped.seed(seed, seed, reseed=False)
        self._ended = False
        return self._env.reset(seed=seed)[0]

    def step(self, action: Any) -> Any:
        if self._ended:
            self._ended = False
            return self._env.reset()[0]
        observation, _, terminated, truncated, _ = self._env.step(action)
        self._ended = terminated or truncated
        return self.step(action) if self._ended and self._same_step else observation


class Burn:
    """Each step is 5 ms of Python, counted in its thread's own processor time."""

    def reset(self, seed: int) -> tuple[int, dict[str, Any]]:
        random.seed(seed)
        return 0, {}

    def step(self, action: Any) -> tuple[float, float, bool, bool, dict[str, Any]]:
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            for _ in range(1000):
                pass
        return random.random(), 0.0, False, False, {}


class Locked:
    """The baseline that users have today: one lock for the process, and `random` swapped around each call."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._state = random.getstate()
        self._env = self._alone(make)

    def reset(self, seed: int) -> Any:
        return self._alone(self._env.reset, seed)

    def step(self, action: Any) -> Any:
        return self._alone(self._env.step, action)

    def _alone(self, call: Callable[..., Any], *args: Any) -> Any:
        with _LOCK:
            hosts = random.getstate()
            random.setstate(self._state)
            try:
                return call(*args)
            finally:
                self._state = random.getstate()
                random.setstate(hosts)


class Actor:
    """A session on Ray. Each actor imports this module and is charged for that, so no other peer belongs here."""

    def __init__(self, name: str) -> None:
        self._env = WORKS[name].plain()

    def reset(self, seed: int) -> Any:
        return self._env.reset(seed)

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def pid(self) -> int:
        return os.getpid()


class Counter:
    """The least that a step, or a method, can do."""

    count = 0

    def reset(self, seed: int | None = None) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, amount: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return self.add(amount), 0.0, False, False, {}

    def add(self, amount: int) -> int:
        self.count += amount
        return self.count

    def fork(self) -> None:
        fork_and_wait()

    def build_in_forks(self, count: int) -> float:
        """Return the mean time until a bare fork has built and reset one more of these. All stay alive meanwhile."""
        (ready, say), (held, hold), started = os.pipe(), os.pipe(), time.perf_counter()
        for _ in range(count):
            if not os.fork():
                os.close(hold), Counter().reset(1), os.write(say, b"."), os.read(held, 1), os._exit(0)
            os.read(ready, 1)
        seconds = time.perf_counter() - started
        for fd in (ready, say, held, hold):
            os.close(fd)
        for _ in range(count):
            os.wait()
        return seconds / count


def fork_and_wait() -> None:
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)


#: A reset carries a number that is added to the session's own, to make its seed.
Op = tuple[str, Any]


@dataclass(frozen=True)
class Work:
    spec: isolate.Spec
    actions: tuple[Any, ...]
    steps: int  # in one repeat, over all sessions
    gist: Callable[[Any], Any] = lambda observation: observation  # what is compared of an observation
    episodic: bool = False  # the resets are part of the work
    players: int = 1

    @property
    def gym_id(self) -> str | None:
        family, _, name = str(self.spec.target).partition(":")
        return name if family == "gym" else None

    def plain(self, *, right: bool = False, same_step: bool = False) -> Any:
        """Build it in this process. `right` adds the seeding that only a reference has."""
        family, _, name = str(self.spec.target).partition(":")
        if family == "textarena":
            return Game(name, self.players, **self.spec.kwargs)
        if family == "python":
            return Autoreset(Burn())
        import gymnasium

        env = gymnasium.make(name, **self.spec.kwargs)
        return Autoreset(env, native_seed=right and name.startswith("nle:"), same_step=same_step)

    def script(self, rounds: int) -> list[Op]:
        """Return what each session does after its first reset."""
        steps = [("step", action) for action in self.actions]
        if self.episodic:
            return [op for number in range(max(1, rounds // len(steps))) for op in [("reset", number), *steps]]
        return [steps[number % len(steps)] for number in range(max(1, rounds))]


WORKS = {
    "bandit": Work(
        isolate.Spec("textarena:Bandit-v0-raw", {"num_turns": 10**9}),
        ("[red]", "[blue]"),
        8000,
        lambda seen: seen[-1][1],
    ),
    "wordle": Work(isolate.Spec("textarena:Wordle-v0"), _GUESSES, 4800, episodic=True),
    "tictactoe": Work(isolate.Spec("textarena:TicTacToe-v0"), _DRAW, 7200, episodic=True, players=2),
    "connectfour": Work(isolate.Spec("textarena:ConnectFour-v0"), _COLUMNS, 7200, episodic=True, players=2),
    "5 ms": Work(isolate.Spec("python:bench.work:Burn"), (0,), 192),
    "cartpole": Work(
        isolate.Spec("gym:CartPole-v1", {"disable_env_checker": True}),
        (0, 1, 1, 0, 1),
        8000,
        lambda seen: float(seen[0]),
    ),
    "nethack": Work(
        isolate.Spec("gym:nle:NetHackScore-v0", {"fix_moon_phase": True, "disable_env_checker": True}),
        (1, 2, 3, 4),
        1600,
        lambda seen: [int(number) for number in seen["blstats"][:12]],
    ),
}
SOKOBAN = Work(isolate.Spec("textarena:Sokoban-v0"), ("[up]",), 0)
