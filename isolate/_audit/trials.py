"""Plays one list of actions, under isolate or in a control, and says where two such runs part."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from isolate._client.core import Core
from isolate._client.hub import Hub
from isolate._client.sync import Client, Session
from isolate._client.transport.waiting import BLOCKING, drive
from isolate._spec import Spec, Step
from isolate._wire.fingerprint import Fingerprint, fingerprint
from isolate._wire.protocol import Recipe
from isolate.errors import EnvError, StepTimeout, WorkerDied

Run = list[Fingerprint]
Seeds = tuple[int, int] | None


@dataclass(frozen=True)
class Conditions:
    """How a control is run. The audit changes one of these at a time."""

    seed: int  # given to reset
    before: Seeds  # of `random` and numpy, before the constructor
    after: Seeds  # and before the reset
    native: bool = True  # use the simulator's own seeding
    hash_seed: int = 0
    import_seed: int = 0
    twin: bool = False  # another interpreter, started in the same way
    shift_clock: bool = False
    shuffle_heap: int = 0
    hold_still: str | None = None  # "clock" or "entropy"


def open_control(hub: Hub, recipe: Recipe, import_seed: int = 0) -> Session:
    """Open a session whose calls go to a `workers.control.Control` for this recipe."""
    recipe = replace(recipe, control=import_seed, prebuild=False, replayable=False)
    return Session(drive(Core.open(hub, BLOCKING, recipe)))


def print_of(step: Step) -> Fingerprint:
    return fingerprint(step.observation, step.reward, step.terminated, step.truncated, step.info)


def parting(one: Run, other: Run) -> tuple[int, str] | None:
    """Return the first step and field that differ."""
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        for field in ("hang", "crash", "error", *ours, *theirs):
            if ours.get(field) != theirs.get(field):
                return index, field
    return None if len(one) == len(other) else (min(len(one), len(other)), "terminated")


def faulted(run: Run) -> bool:
    return "hang" in run[-1] or "crash" in run[-1]


class Trials:
    def __init__(self, hub: Hub, spec: Spec, timeout: float) -> None:
        self._hub = hub
        self._reset_timeout = min(3 * timeout, spec.reset_timeout or 3 * timeout)
        step_timeout = min(timeout, spec.step_timeout or timeout)
        self.spec = dataclasses.replace(spec, step_timeout=step_timeout, reset_timeout=self._reset_timeout)
        self.facts: dict[str, bool] = {}
        self.reason = ""  # what the environment's latest error under isolate said
        self._episode_id = f"audit-{secrets.token_hex(6)}"  # the same in each run, as it may be observed
        self._slowest_reset = 0.0

    def open(self, *, twin: bool = False, **changes: Any) -> Session:
        return Client(self._hub).open(dataclasses.replace(self._in_interpreter(twin=twin), **changes))

    def explore(self, session: Session, seed: int, steps: int, given: Sequence[Any] | None) -> tuple[Run, list[Any]]:
        """Play an episode under isolate, and return it with the actions that every other run is to repeat."""
        actions: list[Any] = []

        def calls() -> Iterator[Callable[[], Fingerprint]]:
            started = time.monotonic()
            yield lambda: print_of(self._reset(session, seed))  # if this raises, there is nothing to audit
            self._slowest_reset = max(self._slowest_reset, time.monotonic() - started)
            for index in range(steps if given is None else min(steps, len(given))):
                if session.last is None or session.last.done:
                    return
                actions.append(session.get("@suggest") if given is None else given[index])
                yield partial(self._printed, session.step, actions[-1])

        return _collect(calls(), None), actions

    def isolated(self, session: Session, seed: int, actions: list[Any], against: Run) -> Run:
        steps = (partial(self._printed, session.step, action) for action in actions)
        return _collect([partial(self._printed, self._reset, session, seed), *steps], against)

    @contextlib.contextmanager
    def control(self, conditions: Conditions) -> Iterator[Session]:
        spec = self._in_interpreter(twin=conditions.twin, hash_seed=conditions.hash_seed)
        with open_control(self._hub, self._hub.recipe(spec), conditions.import_seed) as session:
            if conditions.hold_still:
                session.call("hold_still", conditions.hold_still)
            if conditions.shift_clock:
                session.call("shift_clock")
            if conditions.shuffle_heap:
                session.call("shuffle_heap", conditions.shuffle_heap)
            yield session

    def play(
        self,
        control: Session,
        conditions: Conditions,
        actions: list[Any],
        against: Run | None,
        *,
        construct: bool = True,
    ) -> Run:
        """Play in a control, up to the first step that differs from `against`."""
        invoke = partial(control._run, control._core.invoke)

        def begin() -> Any:
            if construct:
                self.facts = invoke("construct", (conditions.before,), None, self._reset_timeout)
            # A reset that takes ten times as long as any before it has hung.
            limit = min(self._reset_timeout, 5 + 10 * self._slowest_reset)
            return invoke(
                "begin", (conditions.seed, conditions.after, conditions.native, self._episode_id), None, limit
            )

        return _collect([begin, *(partial(control.call, "act", action) for action in actions)], against)

    def run(self, conditions: Conditions, actions: list[Any], against: Run | None = None) -> Run:
        with self.control(conditions) as control:
            return self.play(control, conditions, actions, against)

    def _in_interpreter(self, *, twin: bool, hash_seed: int = 0) -> Spec:
        environ = dict(self.spec.environ)
        if twin:
            environ["ISOLATE_TWIN"] = "1"  # any difference in the variables takes another interpreter
        if hash_seed:
            environ["PYTHONHASHSEED"] = str(hash_seed)
        return dataclasses.replace(self.spec, environ=environ)

    def _reset(self, session: Session, seed: int) -> Step:
        return session.reset(seed if session._core.traits.seedable else None, self._episode_id)

    def _printed(self, call: Callable[..., Step], *args: Any) -> Fingerprint:
        try:
            return print_of(call(*args))
        except EnvError as error:
            self.reason = error.reason  # not a part of the print, as it may hold an address
            return {"error": error.raised[0]}


def _collect(calls: Iterable[Callable[[], Fingerprint]], against: Run | None) -> Run:
    run: Run = []
    for call in calls:
        try:
            run.append(call())
        except StepTimeout:
            return [*run, {"hang": "it doesn't return by its deadline"}]
        except WorkerDied as death:
            how = f"signal {death.signal}" if death.signal else f"exit code {death.exit_code}"
            return [*run, {"crash": f"its process ends with {how}"}]
        if "error" in run[-1] or (against is not None and run[-1:] != against[len(run) - 1 : len(run)]):
            break
    return run
