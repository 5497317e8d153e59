"""Tools over the Model Context Protocol, with a process for each episode.

The newest revision of the protocol has no sessions, so an episode is known by its URL alone.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any
from urllib.parse import urlsplit

import msgspec
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from isolate._objects.rollouts import Rollouts
from isolate._protocol.failures import as_unicode, describe
from isolate._values.plain import as_json, as_text
from isolate.errors import AtCapacity, BrokerUnavailable, ConfigError, UnknownEpisode

__all__ = ["MAX_BODY", "app", "serve_stdio"]

MAX_BODY = 4 << 20


class _Start(msgspec.Struct, forbid_unknown_fields=True):
    seed: Any = None
    row: dict[str, Any] = {}


class McpRollouts(Rollouts):
    _styles = "json", "blocks"


def app(cls: Any, token: str | None = None, *, hosts: Collection[str] = (), **options: Any) -> Starlette:
    """Return an ASGI app that serves the tools of `cls`. `options` are those of `Rollouts`.

    With no `token`, it makes one for the trainer's routes, which is in `app.state.token`. `hosts` are names under
    which it may be reached, besides its addresses and this machine's own name.
    """
    if token is not None and not (isinstance(token, str) and token.strip() == token != "" and token.isprintable()):
        raise ConfigError("A token is one line of text that isn't empty, with no spaces around it.")
    token = token or secrets.token_urlsafe(32)
    rollouts, guard = McpRollouts(cls, **options), _Guard(token, hosts)
    server = _server(rollouts, lambda context: context.request.path_params["secret"])
    manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True, max_request_body_size=MAX_BODY)

    async def start(request: Request) -> Response:
        guard.admit_trainer(request)
        asked, episode_id = await _read(request), secrets.token_hex(16)
        seed, secret = asked.row.pop("seed", None), _secret_of(episode_id)
        with _as_status():
            first = await rollouts.start(secret, seed if asked.seed is None else asked.seed, **asked.row)
        url = str(request.url_for("mcp", secret=secret))
        return _json({"id": episode_id, "url": url, "observation": as_json(first)})

    async def finish(request: Request) -> Response:
        guard.admit_trainer(request)
        with _as_status():
            return _json({"reward": as_json(await rollouts.finish(_secret_of(request.path_params["id"])))})

    async def use(scope: Scope, receive: Receive, send: Send) -> None:
        guard.admit(request := Request(scope))
        if request.path_params["secret"] not in rollouts:
            raise HTTPException(404, _UNKNOWN)
        await manager.handle_request(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with rollouts, manager.run():
            yield

    routes = [
        Route("/episodes", start, methods=["POST"]),
        Route("/episodes/{id}", finish, methods=["DELETE"]),
        Route("/mcp/{secret}", _Asgi(use), methods=["POST"], name="mcp"),  # with no GET, no stream stays open
    ]
    served = Starlette(routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _refusal})
    served.state.token = token
    return served


async def serve_stdio(rollouts: Rollouts, seed: Any, row: dict[str, Any]) -> float | None:
    """Serve one episode until the input ends, and return its reward. Its first observation is in `instructions`."""
    async with rollouts:
        first = await rollouts.start("", seed, **row)
        server = _server(rollouts, lambda context: "", None if first is None else as_text(first))
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
        return await rollouts.finish("")


_UNKNOWN = "There is no such episode. It has been finished, or was idle for too long."


def _server(rollouts: Rollouts, key_of: Callable[[Any], str], instructions: str | None = None) -> Any:
    @functools.cache
    def tools() -> Any:
        return [
            types.Tool(name=tool["name"], description=tool["description"], input_schema=tool["parameters"])
            for tool in rollouts.tools
        ]

    async def list_tools(context: Any, params: Any) -> Any:
        return types.ListToolsResult(tools=tools())

    async def call_tool(context: Any, params: Any) -> Any:
        try:
            text, failed = await rollouts.attempt(key_of(context), params.name, params.arguments)
        except UnknownEpisode:
            text, failed = _UNKNOWN, True
        result = {"content": [{"type": "text", "text": text}], "isError": failed} if isinstance(text, str) else text
        return types.CallToolResult.model_validate(result)

    return Server("isolate", instructions=instructions, on_list_tools=list_tools, on_call_tool=call_tool)


def _secret_of(episode_id: str) -> str:
    """The agent's part of the URL. It can't get the id back from it, and so can't finish its own episode."""
    return hashlib.sha256(episode_id.encode(errors="replace")).hexdigest()[:32]


class _Guard:
    """Keeps out web pages, which can reach loopback under a name of their own, and strangers."""

    def __init__(self, token: str, hosts: Collection[str]) -> None:
        self._authorization = f"Bearer {token}".encode()
        self._names = {"localhost", socket.gethostname().lower(), *(host.lower() for host in hosts)}

    def admit(self, request: Request) -> None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if (name := _name_in(f"//{host}")) not in self._names and _address(name) is None:
            raise HTTPException(421, "This server doesn't go by that name. Its --allow-host adds one.")
        if origin is not None and origin.partition("://")[2] != host and not _is_loopback(_name_in(origin)):
            raise HTTPException(403, "A page of that origin may not use this server.")

    def admit_trainer(self, request: Request) -> None:
        self.admit(request)
        given = request.headers.get("authorization", "").encode("latin-1")
        if not hmac.compare_digest(given, self._authorization):
            raise HTTPException(401, "This route needs the server's token.", {"WWW-Authenticate": "Bearer"})


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return getattr(address := ipaddress.ip_address(name), "ipv4_mapped", None) or address
    return None


def _name_in(url: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


class _Asgi:
    """Starlette takes a function for one that gets a `Request`, and any other callable for an app."""

    def __init__(self, app: Callable[[Scope, Receive, Send], Any]) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _read(request: Request) -> _Start:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise HTTPException(413, f"The body is past the limit of {MAX_BODY >> 20} MiB.")
    try:
        return msgspec.json.decode(body or b"{}", type=_Start)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise HTTPException(400, f'The body must be JSON such as {{"seed": 7, "row": {{}}}}: {error}.') from None


@contextlib.contextmanager
def _as_status() -> Any:
    try:
        yield
    except UnknownEpisode:
        raise HTTPException(404, _UNKNOWN) from None
    except (AtCapacity, BrokerUnavailable) as error:
        raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
    except Exception as error:  # the environment's own, as for a row that its reset doesn't take
        raise HTTPException(422, describe(error)) from None


def _refusal(request: Request, error: Any) -> Response:
    return _json({"error": error.detail}, status_code=error.status_code, headers=error.headers)


def _json(value: Any, **options: Any) -> Response:
    return Response(as_unicode(as_text(value)), media_type="application/json", **options)
