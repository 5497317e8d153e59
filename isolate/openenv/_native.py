"""The stand-in for an environment written for OpenEnv: its own models, tools and tasks, from a worker."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import threading
from typing import Any, ClassVar, Self

from openenv.core.env_server.mcp_types import CallToolAction, ListToolsAction

from isolate._client.core import Core
from isolate._client.sync import Session
from isolate._spec import Step
from isolate._wire import classes
from isolate.errors import EnvError
from isolate.openenv._proxy import Proxy

_UNREAD = object()


class NativeProxy(Proxy):
    _watch = "state"
    _description: ClassVar[dict[str, Any]]
    _tools: ClassVar[list[Any]]
    _desk: ClassVar[_Desk]

    def __init__(self) -> None:
        super().__init__()
        self._state: Any = None
        self.mcp_client = _Tools(self) if self._description["has_tools"] else None

    @property
    def state(self) -> Any:
        """The server reads this on its loop, so it is the copy that came with the latest reply."""
        if self._state is None:
            self._state = copy.deepcopy(self._description["state"])
        elif self._state is _UNREAD and self._core is not None:
            self._state = self._core.codec.decode(self._core.watched)
        if isinstance(self._state, str):
            raise RuntimeError(self._state)
        if self._label is not None and hasattr(self._state, "model_copy"):
            return self._state.model_copy(update={"episode_id": self._label})
        return self._state

    def get_metadata(self) -> Any:
        return self._description["metadata"]

    @classmethod
    def _learn(cls, session: Session) -> None:
        cls._description = description = session.get("@describe")
        cls._name = description["name"]
        cls._tools = session.call("@list_tools") if description["has_tools"] else []
        cls._desk = _Desk(cls)
        for kind in ("action", "observation"):
            with contextlib.suppress(ImportError, AttributeError):
                setattr(cls, f"{kind}_cls", classes.find(description[kind], may_import=True))
        for method in description["tasks"]:
            setattr(cls, method, lambda self, *args, name=method: asyncio.to_thread(self._desk.ask, name, *args))

    def _reset_arguments(self, label: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**kwargs, "episode_id": label}

    def _started(self, core: Core, step: Step) -> Any:
        self._state = _UNREAD
        return step.observation

    async def _step(self, action: Any, kwargs: dict[str, Any]) -> Any:
        # Tools need no episode, and an HTTP step comes to an instance that was never reset.
        needs_episode = not (self._one_shot or isinstance(action, CallToolAction | ListToolsAction))
        core = await (self._episode() if needs_episode else self._worker())
        try:
            if core.last is None or core.last.done or kwargs:  # OpenEnv leaves it to the environment to refuse these
                observation, self._state = await core.invoke("@act", (action, kwargs))
                return observation
            return self._started(core, await core.step(action))
        except EnvError:
            self._state = await core.invoke("@state")  # it may have changed before the failure
            raise


class _Tools:
    """As much of a FastMCP client as the server uses."""

    def __init__(self, proxy: NativeProxy) -> None:
        self._proxy = proxy

    def is_connected(self) -> bool:
        return True

    async def list_tools(self) -> Any:
        proxy = self._proxy
        return proxy._tools if proxy._core is None else await proxy._in_turn(proxy._core.invoke("@list_tools"))

    async def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        async def call() -> Any:
            core = await self._proxy._worker()
            result, self._proxy._state = await core.invoke("@call_tool", (), {"name": name, "arguments": arguments})
            return result

        return await self._proxy._in_turn(call())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass


class _Desk:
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
                for kind in (IndexError, NotImplementedError):  # the server answers these with 400 and 501
                    if kind.__name__ in error.raised:
                        raise kind(error.reason) from error
                raise
            self._session = session
            return result
