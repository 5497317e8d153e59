"""The stand-in for an environment written for OpenEnv: its own models, tools and tasks, from a worker."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import threading
import types
from typing import Any, ClassVar, Self

from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, ListToolsAction
from openenv.core.utils import run_async_safely

from isolate._client.lowlevel import Driver, Session, driver_of
from isolate._spec import Step
from isolate._values import classes
from isolate.errors import EnvError, SpecError
from isolate.openenv._proxy import Proxy, meant_for_the_server

_UNREAD = object()


class NativeProxy(Proxy):
    _extra_query = "state"
    _description: ClassVar[dict[str, Any]]
    _tools: ClassVar[list[Any]]
    _listing: ClassVar[Any] = None  # of an `MCPEnvironment`'s tools
    _tasks: ClassVar[_TaskWorker]

    def __init__(self) -> None:
        super().__init__()
        self._state: Any = None
        self.mcp_client = _Tools(self) if self._description["has_tools"] else None
        self.mcp_server = _ToolServer(self) if self._description["server_tools"] is not None else None

    @property
    def state(self) -> Any:
        """The server reads this on its loop, so it is the copy that came with the latest reply."""
        if self._state is _UNREAD and self._driver is not None:
            self._state = self._driver.extra_result
        if self._state is None:  # no reset has succeeded
            self._state = copy.deepcopy(self._description["state"])
        if isinstance(self._state, str):
            raise RuntimeError(self._state)
        if self._label is not None and hasattr(self._state, "model_copy"):
            return self._state.model_copy(update={"episode_id": self._label})
        return self._state

    def get_metadata(self) -> Any:
        return self._description["metadata"]

    def step(self, action: Any, **kwargs: Any) -> Any:
        if self._driver is None and isinstance(action, ListToolsAction) and self._listing is not None:
            return self._listing  # the web interface asks as it is built
        return super().step(action, **kwargs)

    def _call_web(self, name: str, *args: Any) -> Any:
        async def call() -> Any:
            return await (await self._worker()).invoke("@web", (name, *args))

        return run_async_safely(self._with_lock(call()))

    @classmethod
    def _learn(cls, session: Session) -> None:
        cls._description = description = session.get("@describe")
        cls._name = description["name"]
        if description.get("is_harness"):
            raise SpecError(
                f"{cls._name} is a HarnessEnvironment, which isn't supported: its /harness route streams from the "
                "object itself. Its harness is a process of its own already, so serve it without isolate."
            )
        cls._tools = session.call("@list_tools") if description["has_tools"] else []
        cls._tasks = _TaskWorker(cls)
        if description["is_mcp"]:
            MCPEnvironment.register(cls)  # or the web interface shows no tools
            cls._listing = session.call("@act", ListToolsAction(), {})[0]
        for method in description["web"]:
            setattr(cls, method, lambda self, *args, name=method: self._call_web(name, *args))
        for kind in ("action", "observation"):
            with contextlib.suppress(ImportError, AttributeError):
                setattr(cls, f"{kind}_cls", classes.find(description[kind], may_import=True))
        for method in description["tasks"]:
            setattr(cls, method, lambda self, *args, name=method: asyncio.to_thread(self._tasks.ask, name, *args))

    def _reset_arguments(self, label: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**kwargs, "episode_id": label}

    def _started(self, driver: Driver, step: Step) -> Any:
        self._state = _UNREAD
        return step.observation

    async def _step(self, action: Any, kwargs: dict[str, Any]) -> Any:
        # Tools need no episode, and an HTTP step comes to an instance that was never reset.
        needs_episode = not (self._one_shot or isinstance(action, CallToolAction | ListToolsAction))
        driver = await (self._episode() if needs_episode else self._worker())
        try:
            if (
                driver.last is None or driver.last.done or kwargs
            ):  # OpenEnv leaves it to the environment to refuse these
                observation, self._state = await driver.invoke("@act", (action, kwargs))
                return observation
            return self._started(driver, await driver.step(action))
        except EnvError:
            self._state = await driver.invoke("@state")  # the state may have changed before the failure
            raise


class _Tools:
    """As much of a FastMCP client as the server uses."""

    def __init__(self, proxy: NativeProxy) -> None:
        self._proxy = proxy

    def is_connected(self) -> bool:
        return True

    async def list_tools(self) -> Any:
        proxy = self._proxy
        return proxy._tools if proxy._driver is None else await proxy._with_lock(proxy._driver.invoke("@list_tools"))

    async def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        async def call() -> Any:
            driver = await self._proxy._worker()
            result, self._proxy._state = await driver.invoke("@call_tool", (), {"name": name, "arguments": arguments})
            return result

        return await self._proxy._with_lock(call())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass


class _ToolServer:
    """As much of a FastMCP server as OpenEnv's uses, for an environment that has no client of its own."""

    def __init__(self, proxy: NativeProxy) -> None:
        self._proxy = proxy

    async def list_tools(self) -> Any:
        return [
            types.SimpleNamespace(**tool, fn=self._function(tool["name"]))
            for tool in self._proxy._description["server_tools"]
        ]

    def _function(self, name: str) -> Any:
        async def call(**arguments: Any) -> Any:
            driver = await self._proxy._worker()
            result, self._proxy._state = await driver.invoke("@server_tool", (name, arguments))
            return result

        async def with_lock(**arguments: Any) -> Any:
            return await self._proxy._with_lock(call(**arguments))

        return with_lock


class _TaskWorker:
    """The one worker that answers every task route, opened at the first and again after a death."""

    def __init__(self, proxy: type[Proxy]) -> None:
        self._proxy = proxy
        self._session: Session | None = None
        self._lock = threading.Lock()

    def ask(self, method: str, *args: Any) -> Any:
        with self._lock:
            session, self._session = self._session or self._proxy._open_blocking(), None
            try:
                result = session.call("@task", method, *args)
            except EnvError as error:
                self._session = session
                raise meant_for_the_server(error, driver_of(session)) or error from error.__cause__
            self._session = session
            return result
