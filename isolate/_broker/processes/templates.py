"""The templates: one for each family of environments, a fork of that for each target, and of that for an instance."""

from __future__ import annotations

import asyncio
import collections
import functools
import pickletools
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from msgspec.structs import replace

from isolate._broker.processes.child import Child, Death
from isolate._broker.processes.supervisor import Supervisor
from isolate._protocol.failures import error_of
from isolate._protocol.messages import EncodedSpec, Failure
from isolate._protocol.supervisor_messages import Boot, Instruction, Load, Prebuild, Ready, Report, Unsafe
from isolate._spec import RESET_TIMEOUT
from isolate._system import worker_environ
from isolate._system.shortage import shortage
from isolate.errors import AtCapacity, SpecError

#: How often something that was killed from outside is tried. Any other failure is reported at once.
ATTEMPTS = 4
_MOST_IDLE = 64
_MOST_REMEMBERED = 256  # sets of arguments, of which those that come again are worth prebuilding
_IMPORTERS = (("cloudpickle.cloudpickle", "subimport"), ("pkgutil", "resolve_name"))
_CLASS_ID = re.compile("[0-9a-f]{12}4[0-9a-f]{19}")  # the uuid that cloudpickle gives each class


class Template:
    """A process to fork from, started on demand, and again if it has died."""

    def __init__(
        self, parent: Template | None, spec: EncodedSpec, instruction: Callable[[Template], Instruction]
    ) -> None:
        self.parent = parent and parent.hold()
        self.spec = spec
        self.instruction = instruction
        self.unsafe: str | None = None  # why it can't do its whole job
        self.forks: dict[Hashable, Template] = {}
        self.child: Child | None = None
        self.report = Ready()
        self.starting: asyncio.Future[Child | None] | None = None
        self.spare: tuple[Child, asyncio.Future[Report | None]] | None = None
        self.users = 0
        self.used_at = time.monotonic()

    def hold(self) -> Template:
        self.users += 1
        return self

    def release(self) -> None:
        self.users -= 1
        self.used_at = time.monotonic()

    def is_outdated(self) -> bool:
        """Has a file that it imported been edited since?"""
        return any(worker_environ.stamp_of(path) != stamp for path, stamp in self.report.sources.items())

    def stop(self) -> None:
        if self.starting is not None:
            self.starting.cancel()
        for child in (self.child, self.spare and self.spare[0]):
            if child:
                child.retire()
        if self.parent is not None:
            self.parent.release()


class Templates:
    def __init__(self, supervisor: Supervisor, idle_limit: float) -> None:
        self._supervisor = supervisor
        self._idle_limit = idle_limit
        self._families: dict[Hashable, Template] = {}
        self._all: dict[Template, tuple[dict[Hashable, Template], Hashable]] = {}  # and where each is listed
        self._uses: collections.Counter[int] = collections.Counter()  # by a hash of the arguments

    def use(self, spec: EncodedSpec) -> Template:
        """Return the template of the spec's target, which is kept until the caller releases it."""
        # The library's import is no part of the environment's own time limit.
        patient = replace(spec, reset_timeout=RESET_TIMEOUT)
        family = self._find(None, _family_key(spec), patient, lambda own: Boot(patient, own.unsafe is None))
        target = self._find(family, _target_key(spec), spec, lambda own: Load(spec, own.unsafe))
        if len(self._uses) >= _MOST_REMEMBERED:
            self._uses.clear()
        self._uses[hash((target, _instance_key(spec)))] += 1
        return target.hold()

    async def best(self, template: Template, spec: EncodedSpec) -> Template:
        """Exchange a target's template for one that has built the instance, where that is safe and worth it."""
        if isinstance(template.instruction(template), Prebuild) or spec.prebuild is False or spec.sandbox:
            return template
        await self._ready(template)
        key = _instance_key(spec)
        recurs = not spec.kwargs or key in template.forks or self._uses[hash((template, key))] > 1
        if not (spec.prebuild or (template.report.prebuilds and recurs and not spec.private_cwd)):
            return template
        prebuilt = self._find(template, key, spec, lambda own: Prebuild(spec)).hold()
        try:
            if await self._ready(prebuilt) is not None:
                template.release()
                return prebuilt.hold()
        finally:
            prebuilt.release()
        if spec.prebuild:
            raise SpecError(f"{spec.target} can't be prebuilt: it {prebuilt.unsafe}. Drop prebuild=True.")
        return template

    async def take(self, template: Template, turn: asyncio.Semaphore) -> Child:
        """Return a new worker, and fork the next one ahead of need. `turn` bounds one client's share."""
        for _ in range(ATTEMPTS):
            if (parent := await self._ready(template)) is None:
                raise SpecError(f"{template.spec.target} can no longer be prebuilt: it {template.unsafe}.")
            async with turn:
                spare, template.spare = template.spare, None
                child, born = spare or self._fork(parent)
                try:
                    report = await born
                except BaseException:
                    child.retire()
                    raise
            if child.death is None:
                asyncio.get_running_loop().call_soon(self._fork_spare, template)
                return child
            if isinstance(report, Failure) and spare is None:  # a spare may have been refused long ago
                self._stop_idle(0)
                raise error_of(report)
        assert child.death is not None
        raise child.death

    def targets(self) -> list[str]:
        return list({template.spec.target for template in self._all if template.parent is not None})

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._idle_limit))
            self._stop_idle(_MOST_IDLE)

    def stop(self) -> None:
        while self._all:
            self._all.popitem()[0].stop()

    def _find(
        self, parent: Template | None, key: Hashable, spec: EncodedSpec, instruction: Callable[[Template], Instruction]
    ) -> Template:
        listed = self._families if parent is None else parent.forks
        if key not in listed or listed[key].is_outdated():  # sessions that have the old one go on with it
            listed[key] = Template(parent, spec, instruction)
            self._all[listed[key]] = listed, key
        return listed[key]

    def _stop_idle(self, most: int) -> None:
        """End templates that are outdated or have been idle for too long, and the oldest of too many."""
        for rank, template in enumerate(sorted(self._idle(), key=lambda template: -template.used_at)):
            listed, key = self._all[template]
            current = listed.get(key) is template
            if rank >= most or not current or time.monotonic() - template.used_at > self._idle_limit:
                if current:
                    del listed[key]
                del self._all[template]
                template.stop()

    def _idle(self) -> Iterator[Template]:
        return (template for template in self._all if not template.users)

    def _fork(self, parent: Child) -> tuple[Child, asyncio.Future[Report | None]]:
        try:
            return self._supervisor.fork(parent)
        except AtCapacity:
            self._stop_idle(0)  # so that the next try finds room
            raise

    def _fork_spare(self, template: Template) -> None:
        parent = template.child
        if template.spare is None and parent is not None and parent.death is None and not parent.retired:
            try:
                template.spare = self._supervisor.fork(parent)
            except AtCapacity:
                return

    async def _ready(self, template: Template) -> Child | None:
        """Return its process, or None for an instance that can't be prebuilt."""
        if template.child is not None and template.child.death is None:
            return template.child
        if template.starting is None or template.starting.done():
            template.starting = asyncio.ensure_future(self._start(template))
            template.starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(template.starting)

    async def _start(self, template: Template) -> Child | None:
        """Start a process and have it do as much as is safe to do before a fork."""
        attempts, target = ATTEMPTS, template.spec.target
        while not (isinstance(instruction := template.instruction(template), Prebuild) and template.unsafe):
            child, report = await self._new_process(template), None
            try:
                report = await child.ask(instruction, RESET_TIMEOUT)
            except Death as death:
                attempts -= 1
                if not (death.accidental and attempts):
                    raise error_of(death.failure(f"{target} can't be built: its process", "SpecError")) from None
            finally:
                if not isinstance(report, Ready):
                    child.retire()
            if isinstance(report, Ready):
                template.child, template.report = child, report
                return child
            if isinstance(report, Failure):
                raise error_of(report)
            if isinstance(report, Unsafe):
                if template.unsafe:
                    raise SpecError(f"Workers can't be forked: the interpreter {report.reason}.")
                template.unsafe = report.reason
        return None

    async def _new_process(self, template: Template) -> Child:
        if template.parent is not None:
            parent = await self._ready(template.parent)
            assert parent is not None
            child, born = self._fork(parent)
            if isinstance(report := await born, Failure):
                raise error_of(report)
            return child
        spec = template.spec
        try:
            return self._supervisor.start(spec.python or sys.executable, worker_environ.variables(spec))
        except (OSError, ValueError) as error:
            raise shortage(error) or SpecError(f"The interpreter {spec.python!r} can't be started: {error}.") from None


def _family_key(spec: EncodedSpec) -> Hashable:
    family = "".join(spec.target.partition(":")[:2])
    variables = tuple(sorted({**spec.host_environ, **spec.environ}.items()))
    return family, spec.python, variables, spec.path, spec.cwd, spec.seeding, spec.sandbox and spec.sandbox.keep


def _target_key(spec: EncodedSpec) -> Hashable:
    factory = spec.stored.get("") or (spec.factory and _imports_of(spec.factory))
    return spec.target, factory, spec.baseline, spec.reset_timeout, spec.seed_entropy, spec.clock, spec.external


def _instance_key(spec: EncodedSpec) -> Hashable:
    arguments = tuple(sorted(spec.kwargs.items())), tuple(sorted(spec.stored.items()))
    return arguments, spec.factory, spec.prebuild, spec.renew, spec.private_cwd


@functools.lru_cache(maxsize=256)
def _imports_of(factory: bytes) -> tuple[Any, ...]:
    """Return what opening a pickle imports, and which of the script's classes it brings. The rest is its data."""
    found: list[Any] = []
    pushed: list[Any] = [None, None]
    memo: list[Any] = []
    try:
        for opcode, argument, _ in pickletools.genops(factory):
            if opcode.name == "MEMOIZE":
                memo.append(pushed[-1])
            elif opcode.name == "STACK_GLOBAL":
                found.append(name := (pushed[-2], pushed[-1]))
                pushed.append(name)
            elif opcode.name != "FRAME":
                pushed.append(word := memo[argument or 0] if opcode.name.endswith("BINGET") else argument)
                if isinstance(word, str) and (pushed[-2] in _IMPORTERS or _CLASS_ID.fullmatch(word)):
                    found.append(word)
    except (ValueError, IndexError):
        return (factory,)
    return tuple(found)
