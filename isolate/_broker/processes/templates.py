"""The templates: one for each family of environments, and a fork of that for each recipe."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from isolate._broker.processes.child import Child, Death
from isolate._broker.processes.supervisor import Supervisor
from isolate._spec import RESET_TIMEOUT
from isolate._wire import places
from isolate._wire.failures import error_of
from isolate._wire.orders import BLANK, PREBUILT, Boot, Order, Prepare, Ready, Report, Unsafe
from isolate._wire.protocol import Failure, Recipe
from isolate.errors import SpecError

#: How often something that was killed from outside is tried. Any other failure is reported at once.
ATTEMPTS = 4
_MOST_IDLE = 128


class Template:
    """A process to fork from, started on demand, and again if it has died."""

    def __init__(self, start: Callable[[Template], Awaitable[Child]], level: int) -> None:
        self._start = start
        self._starting: asyncio.Future[Child] | None = None
        self.level = level  # lowered when it proves unsafe
        self.child: Child | None = None
        self.family: Template | None = None
        self.spare: tuple[Child, asyncio.Future[Report | None]] | None = None
        self.users = 0
        self.used_at = time.monotonic()

    async def ready(self) -> Child:
        if self.child is None or self.child.death is not None:
            if self._starting is None or self._starting.done():
                self._starting = asyncio.ensure_future(self._start_up())
                self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
            return await asyncio.shield(self._starting)
        return self.child

    def release(self) -> None:
        self.users -= 1
        self.used_at = time.monotonic()

    def stop(self) -> None:
        if self._starting is not None:
            self._starting.cancel()
        for child in (self.child, self.spare and self.spare[0]):
            if child:
                child.retire(gently=False)
        if self.family is not None:
            self.family.release()

    async def _start_up(self) -> Child:
        self.child = await self._start(self)
        return self.child


class Templates:
    def __init__(self, supervisor: Supervisor, idle_limit: float) -> None:
        self._supervisor = supervisor
        self._idle_limit = idle_limit
        self._templates: dict[Any, Template] = {}

    def use(self, recipe: Recipe) -> Template:
        """Return the recipe's template, which is kept until the caller releases it."""
        family_key = (
            "python:" if recipe.factory is not None else "".join(recipe.target.partition(":")[:2]),
            recipe.python,
            tuple(sorted(recipe.environ.items())),
            recipe.path,
            recipe.cwd,
        )
        kwargs = tuple(sorted(recipe.kwargs.items()))
        key = (
            family_key,
            recipe.target,
            recipe.factory,
            kwargs,
            recipe.prebuild,
            recipe.control,
            recipe.reset_timeout,
        )
        if key not in self._templates:
            if family_key not in self._templates:
                self._templates[family_key] = Template(lambda own: self._boot(own, recipe), BLANK + 1)
            family = self._templates[family_key]
            family.users += 1
            self._templates[key] = Template(lambda own: self._prepare(own, family, recipe), PREBUILT)
            self._templates[key].family = family
        self._templates[key].users += 1
        return self._templates[key]

    async def take(self, template: Template, turn: asyncio.Semaphore) -> Child:
        """Return a new worker, and fork the next one ahead of need. `turn` bounds one client's share."""
        for _ in range(ATTEMPTS):
            parent = await template.ready()
            async with turn:
                (child, born), template.spare = template.spare or self._supervisor.fork(parent), None
                try:
                    asyncio.get_running_loop().call_soon(self._fork_spare, template)
                    report = await born
                except BaseException:
                    child.retire(gently=False)
                    raise
            if isinstance(report, Failure):
                raise error_of(report)
            if child.death is None:
                return child
        assert child.death is not None
        raise child.death

    def targets(self) -> list[str]:
        return list({key[1] for key, template in self._templates.items() if template.family is not None})

    async def run(self) -> None:
        """End templates that have been idle for too long, and the oldest of too many."""
        while True:
            await asyncio.sleep(min(1.0, self._idle_limit))
            idle = [(key, template) for key, template in self._templates.items() if not template.users]
            for rank, (key, template) in enumerate(sorted(idle, key=lambda item: -item[1].used_at)):
                if rank >= _MOST_IDLE or time.monotonic() - template.used_at > self._idle_limit:
                    self._templates.pop(key).stop()

    def stop(self) -> None:
        while self._templates:
            self._templates.popitem()[1].stop()

    def _fork_spare(self, template: Template) -> None:
        parent = template.child
        if template.spare is None and parent is not None and parent.death is None and not parent.retired:
            template.spare = self._supervisor.fork(parent)

    async def _boot(self, template: Template, recipe: Recipe) -> Child:
        # The library's import is no part of the environment's own time limit.
        patient = msgspec.structs.replace(recipe, reset_timeout=RESET_TIMEOUT)

        async def start() -> Child:
            try:
                return self._supervisor.start(recipe.python or sys.executable, places.worker_environ(recipe))
            except (OSError, ValueError) as error:
                raise SpecError(f"The interpreter {recipe.python!r} can't be started: {error}.") from None

        return await self._raise_up(template, start, lambda: Boot(patient, template.level > BLANK), patient)

    async def _prepare(self, template: Template, family: Template, recipe: Recipe) -> Child:
        async def start() -> Child:
            return self._supervisor.fork(await family.ready())[0]

        return await self._raise_up(template, start, lambda: Prepare(recipe, template.level), recipe)

    async def _raise_up(
        self,
        template: Template,
        start: Callable[[], Awaitable[Child]],
        order: Callable[[], Order],
        recipe: Recipe,
    ) -> Child:
        """Start a process and have it do as much as is safe to do before a fork."""
        attempts = ATTEMPTS
        while True:
            child = await start()
            report = None
            try:
                report = await child.ask(order(), RESET_TIMEOUT)
            except Death as death:
                attempts -= 1
                if not (death.accidental and attempts):
                    raise error_of(death.failure(f"{recipe.target} can't be built: its process", "SpecError")) from None
            finally:
                if not isinstance(report, Ready):
                    child.retire(gently=False)
            if isinstance(report, Ready):
                return child
            if isinstance(report, Failure):
                raise error_of(report)
            if isinstance(report, Unsafe):
                if template.level == BLANK:
                    raise SpecError(f"Workers can't be forked: the interpreter {report.reason}.")
                if template.level == PREBUILT and recipe.prebuild:
                    raise SpecError(f"{recipe.target} can't be prebuilt: it {report.reason}. Drop prebuild=True.")
                template.level -= 1
