"""One more MCP episode, beside a server process for each. It needs the `mcp` extra, and so another virtualenv.

python -m bench.mcp_episodes [--out FOLDER]
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters, stdio_client

from bench.machine import machine
from isolate._cli.bench import memory_of

_OWN_SERVER = """
from mcp.server.mcpserver import MCPServer
from bench.work import Counter
server = MCPServer("counter")
server.add_tool(Counter().add, structured_output=False)
server.run()
"""


async def _one_more(connect: Any, root: int, count: int) -> dict[str, float]:
    """Time each from nothing to its first tool result. The first is left out, and all stay open."""
    times, sizes = [], []
    async with contextlib.AsyncExitStack() as stack:
        for number in range(count + 1):
            started = time.perf_counter()
            client = await stack.enter_async_context(connect())
            assert (await client.call_tool("add", {"amount": 7})).content[0].text == "7"
            times.append(time.perf_counter() - started)
            if number in (0, count):
                sizes.append(memory_of(root) - (memory_of(root, below=False) if root == os.getpid() else 0))
    return {"seconds": statistics.median(times[1:]), "bytes": (sizes[1] - sizes[0]) / count}


async def measure(few: int, many: int) -> dict[str, dict[str, float]]:
    def own_server() -> Any:
        return Client(stdio_client(StdioServerParameters(command=sys.executable, args=["-c", _OWN_SERVER])))

    def episode() -> Any:
        request = urllib.request.Request(f"{address}/episodes", b"{}", {"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request) as reply:
            return Client(json.load(reply)["url"])

    rows = {"a server process for each": await _one_more(own_server, os.getpid(), few)}
    command = [sys.executable, "-m", "isolate", "mcp", "bench.work:Counter", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        address = server.stdout.readline().split()[-1]
        token = Path(server.stdout.readline().split()[-1]).read_text().strip()
        return rows | {"isolate mcp": await _one_more(episode, server.pid, many)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/out"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    results = {
        "machine": machine(),
        "is_finished": True,
        "opening": asyncio.run(measure(*((1, 2) if options.quick else (8, 64)))),
    }
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "mcp.json").write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)
