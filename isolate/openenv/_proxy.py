"""What every stand-in for an OpenEnv environment does. The server makes one for each session and request."""

from __future__ import annotations

import asyncio
import logging
import threading
import uuid
from collections.abc import Coroutine
from typing import Any, ClassVar, TypeVar

from fastapi import HTTPException
from openenv.core.env_server.interfaces import Environment
from openenv.core.utils import run_async_safely
from pydantic import ValidationError

from isolate._client.lowlevel import BaseClient, Driver, Options, Session, as_seed, client_of, driver_of, open_async
from isolate._spec import Spec, Step
from isolate._values.exceptions import original
from isolate.errors import EnvError, EpisodeOver, IsolateError, StepTimeout, WorkerDied

T = TypeVar("T")
log = logging.getLogger("isolate")

_CLOSED = "The server has closed this session. Connect again, and call reset()."


class Proxy(Environment):  # type: ignore[misc]
    SUPPORTS_CONCURRENT_SESSIONS = True

    action_cls: ClassVar[Any] = None
    observation_cls: ClassVar[Any] = None
    _spec: ClassVar[Spec]
    _runtime: ClassVar[BaseClient | None]
    _name: ClassVar[str]
    _extra_query: ClassVar[str | None] = None  # the service whose result `state` is made from

    def __init__(self) -> None:
        """Take no worker yet: most instances are closed without ever needing one."""
        super().__init__()
        self._driver: Driver | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # on which the driver was opened
        self._turn = asyncio.Lock()
        self._closed = False
        self._label: str | None = None
        # The server builds a session's instance in a thread, and one for a single HTTP request on its loop.
        self._one_shot = _on_a_loop()
        # The web interface's instance is made as the app is, and is reset again after its Close button.
        self._revivable = not self._one_shot and not threading.current_thread().name.startswith("ThreadPoolExecutor")

    async def reset_async(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Any:
        if self._closed and self._revivable:
            self._closed, self._driver = False, None
        return self._labelled(await self._with_lock(self._reset(seed, episode_id, kwargs)))

    async def step_async(self, action: Any, **kwargs: Any) -> Any:
        return self._labelled(await self._with_lock(self._step(action, kwargs)))

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Any:
        return run_async_safely(self.reset_async(seed, episode_id, **kwargs))

    def step(self, action: Any, **kwargs: Any) -> Any:
        return run_async_safely(self.step_async(action, **kwargs))

    def close(self) -> None:
        self._closed = True
        if self._driver is None:
            return
        if self._loop is not None and self._loop.is_running():  # only a close that is awaited leaves the worker warm
            asyncio.run_coroutine_threadsafe(self._driver.close(), self._loop)
        else:
            self._driver.release()

    # What each format defines

    @classmethod
    def _learn(cls, session: Session) -> None:
        """Find out, at start-up, whatever a request is to get without a worker."""

    def _reset_arguments(self, label: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _started(self, driver: Driver, step: Step) -> Any:
        """Return the first observation."""
        raise NotImplementedError

    async def _step(self, action: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    # What they share

    @classmethod
    def _open_blocking(cls) -> Session:
        return client_of(cls._runtime).open(cls._spec)

    async def _reset(self, seed: int | None, label: str | None, kwargs: dict[str, Any]) -> Any:
        driver = await self._worker(None if seed is None else as_seed(seed))
        # A group of rollouts may share one id, so it is only a label here, with which the episode's own id starts.
        label = str(uuid.uuid4()) if label is None else label
        step = await driver.reset(seed, None, self._reset_arguments(label, kwargs), label=str(label))
        self._label = label
        return self._started(driver, step)

    async def _episode(self) -> Driver:
        """Return the driver of a running episode. An HTTP step has none before it, so it gets a new one."""
        if self._one_shot and self._driver is None:
            await self._reset(None, None, {})
        if self._closed:
            raise EpisodeOver(_CLOSED)
        if self._driver is None or self._driver.last is None:
            raise EpisodeOver("This session has no episode, as happens after a reconnect. Call reset().")
        return self._driver

    async def _worker(self, seed: int | None = None) -> Driver:
        if self._driver is None and not self._closed:
            options, self._loop = Options(seed, self._extra_query), asyncio.get_running_loop()
            self._driver = driver_of(await open_async(client_of(self._runtime), self._spec, options))
        if self._closed or self._driver is None:
            self.close()
            raise EpisodeOver(_CLOSED)
        return self._driver

    async def _with_lock(self, call: Coroutine[Any, Any, T]) -> T:
        """The server sends only an error's text. So ours name their kind, and the environment's are its own."""
        try:
            async with self._turn:
                return await call
        except IsolateError as error:
            if isinstance(error, WorkerDied | StepTimeout):
                log.warning("%s", error)  # the server logs no error of a WebSocket session
            if self._driver is not None and (kept := meant_for_the_server(error, self._driver)):
                raise kept from error.__cause__
            own = isinstance(error, EnvError) and error.reason
            error.args = (own or f"{type(error).__name__}: {error}",)
            raise
        finally:
            call.close()

    def _labelled(self, observation: Any) -> Any:
        if self._driver is not None and self._label is not None and self._driver.running:
            observation.metadata = {"episode_id": self._label, "seed": self._driver.seed, **observation.metadata}
        return observation


def meant_for_the_server(error: IsolateError, driver: Driver) -> BaseException | None:
    """Return what the environment raised, if the server answers that type in a way of its own."""
    if isinstance(error, EnvError):
        raised = original(error, driver.codec)
        if isinstance(raised, HTTPException | ValidationError | IndexError | NotImplementedError):
            return raised
    return None


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
