"""An OpenEnv server for the benchmark's work: `python -m bench.server PORT [isolated]`."""

from __future__ import annotations

import sys
from typing import Any

import textarena  # noqa: F401 (at the top, as in any server of these games, so that no session pays for it)
import uvicorn
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

import isolate
from bench.work import SOKOBAN, WORKS
from isolate._values.plain import as_json


class Move(Action):
    move: Any


class Seen(Observation):
    seen: Any


class AnyWork(Environment):
    """The first reset names the work, so that one server does for the whole run."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    _env: Any = None

    def reset(self, seed: int = 0, work: str = "bandit") -> Seen:
        self._env = self._env or WORKS.get(work, SOKOBAN).plain()
        return Seen(seen=as_json(self._env.reset(seed)))

    def step(self, action: Move) -> Seen:
        return Seen(seen=as_json(self._env.step(action.move)))

    @property
    def state(self) -> State:
        return State()


def main(port: str, isolated: str = "") -> None:
    env = isolate.openenv.isolated(AnyWork) if isolated else AnyWork
    app = create_app(env, Move, Seen, max_concurrent_envs=4096)
    uvicorn.run(app, port=int(port), log_level="critical", ws_ping_interval=None)


if __name__ == "__main__":
    from bench import server  # so that workers find the classes by name

    server.main(*sys.argv[1:])
