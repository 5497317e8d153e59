"""Awaits an environment's calls one after another in one task, as a program that used it directly would."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import selectors
from collections.abc import Awaitable
from typing import Any

from ..seeding import generators


class OneTask:
    """Context variables and cancel scopes then last from call to call."""

    def __init__(self) -> None:
        #: The task's, for calls that aren't awaited.
        self.context = contextvars.copy_context()
        self._calls: asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[Any]]]
        self._task: asyncio.Task[None] | None = None

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop(selectors.PollSelector())

    def run(self, awaitable: Awaitable[Any]) -> Any:
        if generators.rules < 3:
            return self.context.run(self.loop.run_until_complete, awaitable)
        if self._task is None:
            self._calls = asyncio.Queue()
            self._task = self.loop.create_task(self._serve(), context=self.context)
        self._calls.put_nowait((awaitable, outcome := self.loop.create_future()))
        result, error = self.loop.run_until_complete(outcome)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._task is not None:
            self._task._log_destroy_pending = False  # type: ignore[attr-defined]
            self.loop.close()

    async def _serve(self) -> None:
        while True:
            with contextlib.suppress(asyncio.CancelledError):  # between calls. A cancel scope asks again in the next
                awaitable, outcome = await self._calls.get()
                try:
                    outcome.set_result((await awaitable, None))
                except BaseException as error:
                    outcome.set_result((None, error))
                del awaitable, outcome
