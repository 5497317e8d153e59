"""An environment run the ordinary way, as the control of `isolate check` and `bench`, or for `replay`.

A `Control` takes the environment's place in a worker, so it gets deadlines and clean-up like any other. It
applies none of the promise unless told to: each source of variation is a separate argument.
"""

from __future__ import annotations

import ctypes
import datetime
import gc
import importlib
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw

from isolate._files.plain import as_json
from isolate._wire import journal
from isolate._wire.failures import describe
from isolate._wire.fingerprint import Fingerprint, fingerprint
from isolate._wire.protocol import Failed, Stepped
from isolate.errors import EncodeError, ReplayDiverged
from isolate.plugins import Adapter, Transition

from . import families, seeding
from .builder import Builder, forkable
from .episode import Episode, Result

_SHIFT = 1402 * 86400 + 20_011  # to another year, month, weekday, hour, minute and second

Seeds = tuple[int, int] | None  # for `random` and for numpy; None leaves them as they are


class Control:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._adapter: Adapter
        self._kept: list[tuple[Transition, Fingerprint]] = []
        self._litter: list[Any] = []
        self._replay: Iterator[tuple[Any, Result | None]]
        self._episode: Episode

    # The audit

    def names(self, module: str) -> list[str]:
        """Return the family's names, after importing a module that registers more."""
        if module:
            importlib.import_module(module)
        return self._builder.family.names()

    def hold_still(self, what: str) -> None:
        """Take away the clock, or OS entropy, to see if that makes an environment repeat."""
        if what == "clock":
            _set_time_of_day(lambda: 1e9)
            for name in ("monotonic", "perf_counter", "process_time"):
                _replace(getattr(time, name), lambda: 1e9)
                _replace(getattr(time, f"{name}_ns"), lambda: 10**18)
        else:
            stream, seed = random.Random(0), random.Random.seed
            _replace(os.urandom, stream.randbytes)
            random.Random.seed = lambda self, a=None, version=2: seed(self, 0 if a is None else a, version)  # type: ignore[method-assign]

    def shift_clock(self) -> None:
        clock = time.time
        _set_time_of_day(lambda: clock() + _SHIFT)

    def shuffle_heap(self, seed: int) -> None:
        """Leave holes of every size in the heap, so that new objects get other addresses."""
        rng = random.Random(seed)
        litter: list[Any] = [bytes(rng.randrange(512)) for _ in range(8000)]
        litter += [make() for make in (object, _Litter) for _ in range(2000)]
        rng.shuffle(litter)
        self._litter = litter[::2]

    def construct(self, seeds: Seeds) -> dict[str, bool]:
        """Build an instance, and return what is known of it."""
        self._builder.load()
        if seeds is not None:
            seeding.seed_each(*seeds)
        before = seeding.states()
        self._adapter = self._builder.construct()
        env = self._adapter.env
        channels = families.channels_of(env)
        return {
            "drew": seeding.states() != before,
            "import_drew": self._builder.import_drew,
            "has_channel": bool(channels),
            "seedable": not any(channel.refuses(env) for channel in channels),
            "forkable": forkable(env),
            "prebuilt_by_default": self._builder.family.prebuild,
        }

    def begin(self, seed: int, seeds: Seeds, native: bool, episode_id: str = "control") -> Fingerprint:
        if seeds is not None:
            seeding.seed_each(*seeds)
        self._kept = []
        return self._observe(lambda: families.reset(self._adapter, seed, seed if native else None, episode_id, {}))

    def act(self, action: Any) -> Fingerprint:
        return self._observe(lambda: self._adapter.step(action))

    def generators(self) -> int:
        """Return a digest of the global generators' states."""
        return journal.digest(repr(seeding.states()).encode())

    def overwritten(self) -> tuple[int, str] | None:
        """Return the first step and field whose value was changed by a later call."""
        for index, (transition, then) in enumerate(self._kept):
            now = fingerprint(*transition)
            for field in then:
                if now.get(field) != then[field]:
                    return index, field
        return None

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
        self.construct((seed, seed))
        seeding.seed_all(seed)
        started = time.perf_counter()
        families.reset(self._adapter, seed, seed, "control", {})
        middle = time.perf_counter()
        for action in actions:
            try:  # noqa: SIM105 (this loop is being timed)
                self._adapter.step(action)
            except Exception:
                pass
        return middle - started, time.perf_counter() - middle

    # Replay

    def open_journal(self, path: str) -> None:
        reader = journal.Reader(path)
        self._episode = Episode(self._builder.build(reader.header.seed), local=reader.header.local)
        self._replay = self._episode.replay(reader, self._builder.versions)

    def replay_next(self) -> dict[str, Any]:
        """Execute the journal's next call, and return what it gave."""
        next(self._replay)
        try:
            _, answer = next(self._replay)
        except ReplayDiverged as error:
            return {"problem": f"ReplayDiverged: {error}", "step": error.step, "field": error.field}
        assert answer is not None
        if isinstance(answer, Failed):
            return {"error": answer.failure.message}
        decode = self._shown
        if not isinstance(answer, Stepped):
            return {"value": decode(answer.value)}
        return {
            "index": answer.index,
            "observation": decode(answer.observation),
            "reward": decode(answer.reward),
            "terminated": answer.terminated,
            "truncated": answer.truncated,
            "info": decode(answer.info),
        }

    def _shown(self, data: Raw) -> Any:
        """Return plain data, since the command that shows it may not have the environment's classes."""
        try:
            return as_json(self._episode.codec.decode(data))
        except EncodeError:
            return "<an object of the original script's own class>"


class _Litter:
    pass


def _set_time_of_day(now: Callable[[], float]) -> None:
    """Have the functions of `time` and `datetime` that tell the date ask `now`."""
    local, strftime, asctime = time.localtime, time.strftime, time.asctime
    _replace(time.time, now)
    _replace(time.time_ns, lambda: int(now() * 1e9))
    _replace(strftime, lambda layout, *moment: strftime(layout, *(moment or [local(now())])))
    _replace(asctime, lambda *moment: asctime(*(moment or [local(now())])))

    def of_now(convert: Callable[[float], Any]) -> Callable[..., Any]:
        return lambda *seconds: convert(now() if seconds in ((), (None,)) else seconds[0])

    for convert in (time.localtime, time.gmtime, time.ctime):
        _replace(convert, of_now(convert))
    methods: list[tuple[type, str, Callable[..., Any]]] = [
        (datetime.date, "today", lambda cls: cls.fromtimestamp(now())),
        (datetime.datetime, "now", lambda cls, *zone, **named: cls.fromtimestamp(now(), *zone, **named)),
        (datetime.datetime, "utcnow", lambda cls: cls.now(datetime.UTC).replace(tzinfo=None)),
    ]
    for owner, name, method in methods:  # these classes are in C and refuse assignment, so go to their dicts
        gc.get_referents(vars(owner))[0][name] = classmethod(method)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _replace(original: Any, stand_in: Any) -> None:
    """Replace a function in every module that holds it, as `from time import time` does."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{__package__}."):  # deadlines need the real clock
            namespace = getattr(module, "__dict__", {})
            for key in [key for key, value in namespace.items() if value is original]:
                namespace[key] = stand_in
