"""OpenEnv environments, and apps that serve them with and without isolate."""

import asyncio
import os
import random
import subprocess
import sys
from pathlib import Path

from fastapi import HTTPException
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State
from openenv.core.rubrics import Rubric
from pydantic import BaseModel

import isolate
from tests import envs


class Say(Action):
    text: str


class Heard(Observation):
    text: str = ""
    pair: tuple[int, int] = (0, 0)


class Tally(Rubric):
    calls = 0

    def forward(self, action, observation):
        self.calls += 1
        return float(self.calls)


class Plain(Environment):
    """It declares no concurrency, and its reset takes no seed."""

    def __init__(self):
        super().__init__(transform=lambda heard: heard.model_copy(update={"text": heard.text.upper()}), rubric=Tally())
        self._state = State(episode_id="fixed")

    def reset(self, greeting="hello"):
        return Heard(text=greeting)

    def step(self, action: Say) -> Heard:
        if action.text == "raise":
            self._state.step_count += 100
            raise ValueError("asked to")
        self._state.step_count += 1
        heard = Heard(text=action.text, pair=(1, 2), done=action.text == "end", metadata={"own": 1})
        heard.reward = self._apply_rubric(action, heard)
        return self._apply_transform(heard)

    @property
    def state(self):
        return self._state

    def list_splits(self):
        return ["train"]

    def get_task(self, split, index):
        return [{"question": split}][index]


class Async(Plain):
    async def reset_async(self, **kwargs):
        await asyncio.sleep(0)
        return Heard(text="awaited")

    async def step_async(self, action: Say) -> Heard:
        await asyncio.sleep(0)
        return self.step(action)

    async def num_tasks(self, split):
        return 1


class Ticking(Plain):
    async def reset_async(self, path):
        async def tick():
            await asyncio.sleep(0.05)
            Path(path).touch()

        self.task = asyncio.create_task(tick())
        return Heard()


class Tools(MCPEnvironment):
    def __init__(self):
        server, self.total = FastMCP("tools"), 0

        @server.tool
        def add(amount: int) -> dict:
            """Add to the total."""
            self.total += amount
            return {"total": self.total}

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation(metadata={"ready": True})

    def _step_impl(self, action, timeout_s=None, **kwargs):
        return Observation()

    @property
    def state(self):
        return State(episode_id="fixed", step_count=self.total)


class Particular(Plain):
    """It has an MCP server and no client, a web page, and exceptions that the server treats specially."""

    def __init__(self):
        super().__init__()
        self.mcp_server = FastMCP("tools")

        @self.mcp_server.tool
        def add(amount: int) -> int:
            return amount + 1

    def reset(self, greeting="hello"):
        if greeting == "hi":
            raise HTTPException(404, "no such greeting")
        return Heard(text=greeting)

    def step(self, action: Say) -> Heard:
        return Heard(pair=action.text) if action.text == "raise" else super().step(action)

    def list_tasks(self, split):
        raise HTTPException(418, "no such split")

    def render_web(self, observation):
        return f"<b>{self.state.step_count}</b>"

    def web_actions(self, observation):
        return [("again", {"text": "again"})]

    def message_to_action(self, message):
        return Say(text=message["content"])


class Unruly(Plain):
    def step(self, action: Say) -> Heard:
        if action.text == "leak":
            # Untouched, since a busy virtual machine can take longer than the step's limit to supply the pages.
            self.leaked = [bytes(8 << 20) for _ in range(128)]
        if action.text == "simulator":
            seed = str(random.randrange(10**9))
            source = "import sys, time; print(sys.argv[1], flush=True); time.sleep(600)"
            self.child = subprocess.Popen([sys.executable, "-c", source, seed], stdout=subprocess.PIPE, text=True)
            return Heard(text=self.child.stdout.readline(), pair=(os.getpid(), self.child.pid))
        envs.Process().observe(action.text)
        if action.text in envs.FAULTS:
            envs.fault(action.text)
        return Heard(text=str(random.random()), pair=(os.getpid(), 0))


def app_for(cls, *, isolated):
    models = (CallToolAction, CallToolObservation) if cls is Tools else (Say, Heard)
    return create_app(
        isolate.openenv.isolated(cls) if isolated else cls, *models, max_concurrent_envs=8 if isolated else 1
    )


class Item(BaseModel):
    name: str


class Catalogue(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("catalogue")

        @tools.tool
        def look_up() -> list[Item]:
            return [Item(name="tea")]

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation(metadata={"seed": "its own", "episode_id": "its own too"})

    def _step_impl(self, action, timeout_s=None, **kwargs):
        return Observation()
