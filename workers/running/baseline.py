"""An environment run the ordinary way, as the baseline of `isolate check` and `bench`, or for `replay`.

A `Baseline` takes the environment's place in a worker, so it gets deadlines and clean-up like any other. It
applies none of the promise unless told to: each source of variation is a separate argument.
"""

from __future__ import annotations

import importlib
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from isolate import _journal as journal
from isolate._protocol.failures import describe
from isolate._protocol.messages import Failed, Stepped
from isolate._values.fingerprint import Fingerprint, fingerprint
from isolate._values.results import shown_of
from isolate.errors import ReplayDiverged
from isolate.plugins import Adapter, Transition

from ..confining import abilities
from ..seeding import generators
from . import families
from .builder import Builder
from .replay import build_for, replay

Seeds = tuple[int, int, int] | None  # for `random`, for numpy and for all others; None leaves them as they are


class Baseline:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._adapter: Adapter
        self._kept: list[tuple[Transition, Fingerprint]] = []
        self._litter: list[Any] = []
        self._written: list[str] = []
        self._connectors: tuple[set[str], set[str]] = set(), set()
        self._seconds = 0
        self._replay: Iterator[tuple[Any, Any]]

    # The audit

    def names(self, module: str) -> list[str]:
        """Return the family's names, after importing a module that registers more."""
        if module:
            importlib.import_module(module)
        return self._builder.family.names()

    def sandbox(self) -> str:
        """Say what a sandbox enforces on this machine."""
        lacking = abilities.lacking()
        return (
            "keeps a session's files, ports, signals and secrets to itself here"
            if lacking is None
            else f"is only partial here: {lacking}"
        )

    def shuffle_heap(self, seed: int) -> None:
        """Leave holes of every size in the heap, so that new objects get other addresses."""
        rng = random.Random(seed)
        litter: list[Any] = [bytes(rng.randrange(512)) for _ in range(8000)]
        litter += [make() for make in (object, _Litter) for _ in range(2000)]
        rng.shuffle(litter)
        self._litter = litter[::2]

    def watch_writes(self) -> None:
        """Note each file that Python opens for writing by a relative path, or in the working directory."""
        here, temporary = os.getcwd() + os.sep, os.environ["TMPDIR"]

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike) and arguments[2] & os.O_ACCMODE:
                path = os.path.abspath(name := os.fsdecode(arguments[0]))
                inside = not os.path.isabs(name) or os.path.dirname(path) + os.sep == here
                if inside and not path.startswith(temporary) and "__pycache__" not in path:
                    self._written[1:] = [os.path.relpath(path)]

        sys.addaudithook(hook)

    def written(self) -> list[str]:
        """In a private working directory that began empty, this also finds what C or another program wrote."""
        return self._written or (sorted(os.listdir()) if self._builder.spec.private_cwd is True else [])

    def watch_connections(self) -> None:
        """Note through which functions it connects: the last of its own, and the first of a library's below that."""
        package = getattr(factory := self._builder.load(), "func", factory).__module__.partition(".")[0]

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "socket.connect" and not isinstance(arguments[1], str | bytes):
                below = ""
                for frame, _ in traceback.walk_stack(None):
                    name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
                    if name.startswith(f"{package}."):
                        self._connectors[0].update([below] if below else [])
                        # A method may also change the object, which a replay would then leave out.
                        self._connectors[1].update([name] if frame.f_code.co_qualname.isidentifier() else [])
                        return
                    below = below if "<" in name else name

        sys.addaudithook(hook)

    def connectors(self) -> list[list[str]]:
        return [sorted(names) for names in self._connectors]

    def construct(self, seeds: Seeds) -> dict[str, bool]:
        """Build an instance, and return what is known of it."""
        self._builder.load()
        if seeds is not None:
            generators.seed_each(*seeds, "build")
        self._set_clock(0)
        before = generators.states()
        self._adapter = self._builder.construct()
        env = self._adapter.env
        channels = families.channels_of(env)
        return {
            "drew": generators.states() != before,
            "import_drew": self._builder.import_drew,
            "has_channel": bool(channels),
            "seedable": not any(channel.refuses(env) for channel in channels),
            "forkable": families.forkable(env),
            "prebuilt_by_default": self._builder.family.prebuild,
        }

    def begin(
        self, seed: int, seeds: Seeds, native: bool, episode_id: str = "baseline", task: Any = None
    ) -> Fingerprint:
        if seeds is not None:
            generators.seed_each(*seeds, "reset")
        self._kept = []
        self._set_clock(0)
        return self._observe(
            lambda: families.reset(self._adapter, seed, seed if native else None, episode_id, task or {})
        )

    def act(self, action: object) -> Fingerprint:
        self._set_clock(self._seconds + 1)
        return self._observe(lambda: self._adapter.step(action))

    def generator_states(self) -> int:
        """Return a digest of the states of `random` and `numpy.random`."""
        return journal.digest(repr(generators.states()[:2]).encode())

    def overwritten(self) -> tuple[int, str] | None:
        """Return the first step and field whose value was changed by a later call."""
        for index, (transition, then) in enumerate(self._kept):
            now = fingerprint(*transition)
            for field in then:
                if now.get(field) != then[field]:
                    return index, field
        return None

    def _set_clock(self, seconds: int) -> None:
        self._seconds = seconds
        if self._builder.clock is not None:
            self._builder.clock.set(seconds)

    def _observe(self, call: Callable[[], Transition]) -> Fingerprint:
        try:
            transition = call()
        except Exception as error:
            return {"error": describe(error).partition(":")[0]}
        self._kept.append((transition, fingerprint(*transition)))
        return self._kept[-1][1]

    # The benchmark

    def time_episode(self, seed: int, actions: list[Any]) -> tuple[float, float]:
        """Return the seconds that a reset takes in this process, and those that the actions take."""
        self.construct((seed, seed, seed))
        generators.seed_all(seed, "reset")
        started = time.perf_counter()
        families.reset(self._adapter, seed, seed, "baseline", {})
        middle = time.perf_counter()
        for action in actions:
            try:  # noqa: SIM105 (this loop is being timed)
                self._adapter.step(action)
            except Exception:
                pass
        return middle - started, time.perf_counter() - middle

    # Replay

    def open_journal(self, path: str) -> None:
        reader, spec = journal.Reader(path), self._builder.spec
        if spec.prebuild and spec.sandbox and spec.sandbox.holds_imports:  # so no template has built it
            self._builder.prebuild()
        self._replay = replay(reader, build_for(reader, self._builder), self._builder)
        self._seconds = 0

    def replay_next(self) -> dict[str, Any]:
        """Execute the journal's next call, and return what it gave, with each value still encoded."""
        self._set_clock(self._seconds)  # the call that has brought us here is none of the episode's
        next(self._replay)
        try:
            call, answer = next(self._replay)
            self._seconds = self._builder.clock.seconds if self._builder.clock else 0
        except ReplayDiverged as error:
            return {"problem": f"ReplayDiverged: {error}", "step": error.step, "field": error.field}
        assert answer is not None
        if isinstance(answer, Failed):
            return {"error": answer.failure.message, "shown": shown_of(call, answer.failure)}
        if not isinstance(answer, Stepped):
            return {"value": bytes(answer.value)}
        return {
            "index": answer.index,
            "observation": bytes(answer.observation),
            "reward": bytes(answer.reward),
            "terminated": answer.terminated,
            "truncated": answer.truncated,
            "info": bytes(answer.info),
        }


class _Litter:
    pass
