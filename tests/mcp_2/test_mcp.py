"""The MCP server, with the official client. OpenEnv needs an older SDK, so these run in a virtualenv of their own."""

import asyncio
import contextlib
import functools
import inspect
import json
import signal
import subprocess
import sys
from collections.abc import Iterable
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated, Literal

import pytest
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.server.mcpserver import Image, MCPServer
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

import isolate
from isolate._values.results import CALL_FAILED, ENVIRONMENT_FAILED
from tests.support import command, ended, family, started, wait_until

NOTES = "tests.tools:Notes"


TOKENS = {}  # that the servers have made, by their addresses


@contextlib.contextmanager
def served(*flags, target=NOTES):
    with started("-m", "isolate", "mcp", target, "--port", 0, *flags) as server:
        address, token_file = server.stdout.readline().split()[-1], None
        if "--token-file" not in flags:
            token_file = Path(server.stdout.readline().split()[-1])
            TOKENS[f"{address}/episodes"] = token_file.read_text().strip()
            assert token_file.stat().st_mode & 0o777 == 0o600
        yield address
        pids = family(server.pid)
    wait_until(lambda: all(map(ended, pids)))
    assert not (token_file and token_file.exists())


@pytest.fixture(scope="module")
def address():
    with served("--option", "step_timeout=5", "--fault-reward", -1) as address:
        yield address


def http(method, url, body=None, **headers):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream", **headers}
    for route, token in TOKENS.items():
        headers = {"authorization": f"Bearer {token}", **headers} if url.startswith(route) else headers
    _, _, host, path = url.split("/", 3)
    with contextlib.closing(HTTPConnection(host, timeout=60)) as connection:
        connection.request(method, f"/{path}", data, headers)
        reply = connection.getresponse()
        return reply.status, json.load(reply) if reply.status == 200 else reply.read().decode()


async def use(client, name, **arguments):
    return (await client.call_tool(name, arguments)).content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_sixty_four_episodes_keep_their_state_while_some_crash_and_hang(address, mode):
    async def play(number):
        fault = {0: "segfault", 1: "hang"}.get(number % 16)
        _, episode = await asyncio.to_thread(http, "POST", f"{address}/episodes", {"seed": number % 2, "row": {"n": 1}})
        async with Client(episode["url"], mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["add", "fail", "read"]
            await use(client, "add", text="pear")
            await (use(client, "fail", how=fault) if fault else use(client, "add", text="pear"))
            seen = await use(client, "read")
        _, result = await asyncio.to_thread(http, "DELETE", f"{address}/episodes/{episode['id']}")
        return episode["observation"], seen, result["reward"]

    async def main():
        return await asyncio.gather(*map(play, range(64)))

    for number, (first, seen, reward) in enumerate(results := asyncio.run(main())):
        expected = results[2 + number % 2]
        assert (first, seen, reward) == ((expected[0], ENVIRONMENT_FAILED, -1) if number % 16 < 2 else expected)
    assert results[2] != results[3] and results[2][2] == 2


def test_an_agent_reaches_its_own_tools_and_nothing_else(tmp_path):
    async def tries(url):
        async with Client(url) as client:
            results = [await client.call_tool(name, {}) for name in ("get_reward", "reset", "_store", "add")]
            assert all(each.is_error for each in results) and "Field required" in results[-1].content[0].text

    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf open sesame \r\n\r\n")
    with served("--token-file", tmp_path / "token", "--max-sessions", 1) as address:
        trainer = {"authorization": "Bearer open sesame"}
        _, episode = http("POST", f"{address}/episodes", **trainer)
        asyncio.run(tries(episode["url"]))
        secret, finish = episode["url"].rpartition("/")[2], f"{address}/episodes/{episode['id']}"
        assert (
            episode["id"] not in episode["url"] and http("DELETE", f"{address}/episodes/{secret}", **trainer)[0] == 404
        )
        assert [http(*each)[0] for each in (("POST", f"{address}/episodes"), ("DELETE", finish))] == [401, 401]
        assert http("POST", f"{address}/mcp/{'0' * 32}", {})[0] == 404
        assert http("POST", f"{address}/episodes", **trainer)[0] == 503
        assert (
            http("DELETE", finish, **trainer) == (200, {"reward": 0.0}) and http("POST", episode["url"], {})[0] == 404
        )


def test_pages_large_bodies_and_bad_bodies_are_refused(address):
    url, start = http("POST", f"{address}/episodes")[1]["url"], f"{address}/episodes"
    for target in (url, start):
        assert http("POST", target, {}, host="rebound.example")[0] == 421
        assert http("POST", target, {}, origin="http://page.example")[0] == 403
        assert http("POST", target, b" " * (isolate.mcp.MAX_BODY + 1))[0] == 413
    for body in (b"{", b"\xff", [], {"sed": 1}, {"row": 3}, b"[" * 100_000):
        assert http("POST", start, body)[0] == 400
    assert http("POST", start, {"row": {"seed": 3}}, origin="http://localhost:3000")[0] == 200


def test_the_trainers_routes_always_need_a_token(address):
    assert http("POST", f"{address}/episodes", authorization="")[0] == 401
    assert len(isolate.mcp.app(Kit).state.token) > 30


class Point(TypedDict):
    x: int


class Size(BaseModel):
    width: float = 1.0


class Kit:
    def search(self, query: str = Field(description="What for."), limit: int = Field(5, ge=1)):
        """Search the index.

        Use quotes for a phrase.

        Returns:
            The hits.
        """
        return [query, limit]

    def plot(self, at: Point, size: Size | None = None, *, kind: Literal["dot", "bar"] = "dot"):
        return [at, size and size.width, kind]

    def total(self, numbers: Iterable[int], scale: Annotated[float, Field(gt=0, description="A factor.")] = 1):
        return [sum(numbers) * scale]

    def untyped(self, anything, tags: set[str] = frozenset()):
        return [anything, sorted(tags)]

    def picture(self):
        return ["Here:", Image(data=b"\x89PNG", format="png")]


class Blocks:
    def refuse(self):
        return types.CallToolResult(content=[types.TextContent(type="text", text="No.")], is_error=True)

    def flood(self):
        file = types.TextResourceContents(uri="file:///a", text="y" * 900)
        lines = [types.TextContent(type="text", text="x" * 90)] * 9
        return [*lines, Image(data=b"", format="png"), types.EmbeddedResource(type="resource", resource=file)]


def test_blocks_keep_their_error_mark_and_are_bounded_together():
    async def use_both(url):
        async with Client(url) as client:
            return await client.call_tool("refuse"), await client.call_tool("flood")

    with served("--option", "max_result_chars=200", target=f"{__name__}:Blocks") as address:
        refusal, flood = asyncio.run(use_both(http("POST", f"{address}/episodes")[1]["url"]))
    assert refusal.is_error and refusal.content[0].text == "No." and not flood.is_error
    text, image = flood.content
    assert len(text.text) <= 200 and text.text[0] + text.text[-1] == "xy" and image.type == "image"


def test_schemas_and_arguments_are_those_of_the_sdk():
    def plain(schema):
        if isinstance(schema, dict):
            return {name: plain(part) for name, part in schema.items() if name not in ("title", "additionalProperties")}
        return schema

    calls = [("search", {"query": "a"}), ("search", {"query": "a", "limit": 0}), ("search", {})]
    calls += [("plot", {"at": '{"x": "1"}', "size": {}}), ("plot", {"at": {}}), ("total", {"numbers": [1, "2"]})]
    calls += [("untyped", {"anything": 3, "tags": ["b", "a"]}), ("picture", {})]

    async def use_all(server):
        async with Client(server) as client:
            tools = (await client.list_tools()).tools
            results = [await client.call_tool(*call) for call in calls]
        schemas = {tool.name: (inspect.cleandoc(tool.description), plain(tool.input_schema)) for tool in tools}
        return schemas, [each.is_error or each.content for each in results]

    sdk = MCPServer("kit")  # it would give a block for each item of a list, where we give the list's JSON
    for name in ("search", "plot", "total", "untyped"):
        method = getattr(Kit(), name)
        as_text = functools.wraps(method)(lambda _method=method, **kwargs: json.dumps(_method(**kwargs)))
        sdk.add_tool(as_text, structured_output=False)
    sdk.add_tool(Kit().picture, structured_output=False)
    with served(target=f"{__name__}:Kit") as address:
        ours = asyncio.run(use_all(http("POST", f"{address}/episodes")[1]["url"]))
    assert ours == asyncio.run(use_all(sdk)) and ours[1].count(True) == 3 and ours[1][-1][1].type == "image"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_stdio_serves_one_episode(mode):
    async def main():
        words = ["-m", "isolate", "mcp", NOTES, "--stdio", "--seed", "1", "--option", "checkpoint=1"]
        async with Client(stdio_client(StdioServerParameters(command=sys.executable, args=words)), mode=mode) as client:
            assert client.instructions.startswith("Notebook")
            await use(client, "add", text="pear")
            assert await use(client, "fail", how="segfault") == CALL_FAILED
            assert (await use(client, "read")).split()[::2] == ["pear"]

    asyncio.run(main())


def as_from_a_terminal():
    for signum in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)


def test_an_interrupt_ends_stdio_though_its_input_is_open():
    with started("-m", "isolate", "mcp", NOTES, "--stdio", preexec_fn=as_from_a_terminal) as server:
        print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.stdin, flush=True)
        assert server.stdout.readline()
        pids = family(server.pid)
        server.send_signal(signal.SIGINT)
        wait_until(lambda: all(map(ended, pids)), 20)


def test_a_hang_up_removes_the_token():
    with started("-m", "isolate", "mcp", NOTES, "--port", 0, preexec_fn=as_from_a_terminal) as server:
        token_file = Path([server.stdout.readline() for _ in range(2)][1].split()[-1])
        server.send_signal(signal.SIGHUP), server.wait(30)
    assert not token_file.exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["nowhere:Notes"], "can't be imported"),
        (["Notes"], "package.module:Class"),
        ([NOTES, "--option", "x=1"], "'x'"),
    ],
)
def test_a_wrong_command_says_why(words, said):
    done = command("mcp", *words)
    assert done.returncode == 2 and said in done.stderr


def test_its_benchmark_runs(tmp_path):
    subprocess.run([sys.executable, "-m", "bench.mcp_episodes", "--quick", "--out", tmp_path], check=True)
    assert json.loads((tmp_path / "mcp.json").read_text())["opening"]["isolate mcp"]["seconds"] > 0
