"""A verifiers 0.4 task set whose tools have a light process for each rollout.

In this folder, start `isolate mcp shop:Shop --option checkpoint=1`, and then run
`SHOP_TOKEN_FILE=FILE PYTHONPATH=. vf-eval verifiers_shop --no-push --model MODEL --client.base-url URL`,
where FILE is the one that the server has named.

verifiers doesn't tell a shared tool server when a rollout ends. So the task starts and finishes each episode at
isolate's server, and the tool server only passes calls on.
"""

import os
from pathlib import Path

import httpx
import mcp
import verifiers.v1 as vf

__all__ = ["ShopTaskset"]

SERVER = os.environ.get("SHOP_SERVER", "http://127.0.0.1:8000")


class Episode(vf.State):
    id: str = ""
    url: str = ""
    reward: float = 0.0


class ShopTools(vf.Toolset[vf.SharedToolsetConfig, Episode]):
    TOOL_PREFIX = None

    @vf.tool
    async def order(self, item: str) -> str:
        """Order an item for the customer."""
        async with mcp.Client(self.state.url) as client:
            return (await client.call_tool("order", {"item": item})).content[0].text


class Order(vf.TaskData):
    wanted: str


class ShopTask(vf.Task[Order, Episode]):
    async def setup(self, trace, runtime) -> None:
        episode = await ask("POST", "/episodes", json={"seed": self.data.wanted, "row": {"wanted": self.data.wanted}})
        trace.state.id, trace.state.url = episode["id"], episode["url"]

    async def finalize(self, trace, runtime) -> None:
        if (reward := (await ask("DELETE", f"/episodes/{trace.state.id}"))["reward"]) is None:
            raise RuntimeError("The rollout was lost to a fault, so it has no reward.")
        trace.state.reward = reward

    @vf.reward
    async def served(self, trace) -> float:
        return trace.state.reward


class ShopTaskset(vf.Taskset[ShopTask]):
    def load(self):
        for wanted in ("pear", "plum"):
            yield ShopTask(Order(prompt=f"The customer wants a {wanted}.", wanted=wanted), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [ShopTools(vf.SharedToolsetConfig())]


async def ask(method: str, path: str, **options: object) -> dict:
    token = Path(os.environ["SHOP_TOKEN_FILE"]).read_text().strip()
    async with httpx.AsyncClient(timeout=60, headers={"Authorization": f"Bearer {token}"}) as client:
        return (await client.request(method, SERVER + path, **options)).raise_for_status().json()


if __name__ == "__main__":
    ShopTools.run()
