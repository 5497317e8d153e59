"""Plays one list of actions, under isolate or in a baseline, and says where two such runs part."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from isolate import _journal as journal
from isolate._client.lowlevel import Client, Driver, Session, driver_of, open_baseline, open_object, wait
from isolate._protocol.failures import plain_message
from isolate._runs import replaying
from isolate._spec import Spec, Step
from isolate._values.fingerprint import Fingerprint, fingerprint
from isolate.errors import ConfigError, EnvError, NotReplayable, StepTimeout, WorkerDied

Run = list[Fingerprint]
Seeds = tuple[int, int, int] | None

#: Among actions, this stands for the reset that begins the second episode.
NEXT_EPISODE = object()
#: How long one seed is played for, at most. Every later trial repeats those steps.
SECONDS = 5.0
_FORKS = 20


@dataclass(frozen=True)
class Conditions:
    """How a baseline is run. The audit changes one of these at a time."""

    seed: int  # given to reset
    before: Seeds  # of `random`, numpy and all other generators, before the constructor
    after: Seeds  # and before the reset
    native: bool = True  # use the simulator's own seeding
    hash_seed: int = 0
    import_seed: int = 0
    shuffle_heap: int = 0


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


def first_episode(actions: list[Any]) -> list[Any]:
    return actions[: next((at for at, action in enumerate(actions) if action is NEXT_EPISODE), None)]


class Trials:
    def __init__(self, client: Client, spec: Spec, timeout: float, task: dict[str, Any] | None = None) -> None:
        """With a `task`, which is the keywords of its reset, it is a tool class, whose actions are calls."""
        self._client = client
        self._family, self._task = "callable" if task is None else "calls", task or {}
        self._reset_timeout = min(3 * timeout, spec.reset_timeout or 3 * timeout)
        step_timeout = min(timeout, spec.step_timeout or timeout)
        self.spec = dataclasses.replace(spec, step_timeout=step_timeout, reset_timeout=self._reset_timeout)
        self.facts: dict[str, bool] = {}
        self.reason = ""  # what the environment's latest error under isolate said
        self._episode_id = f"audit-{secrets.token_hex(6)}"  # the same in each run, as it may be observed
        self._slowest_reset = 0.0

    def open(self, *, twin: bool = False, **changes: Any) -> Session:
        """A `twin` is in another interpreter, started in the same way. Any difference in the variables takes one."""
        spec = dataclasses.replace(self._with({"ISOLATE_TWIN": "1"} if twin else {}), **changes)
        return open_object(self._client, spec, family=self._family)

    def replay_parts(self, seed: int, actions: list[Any], **changes: Any) -> tuple[int, str] | None:
        """Play an episode, and return where a replay of its journal in a new process differs."""
        with self.open(**changes) as session:
            self.isolated(session, seed, actions, None)
            if session.journal is None or not session.journal.exists():
                raise ConfigError(
                    "To audit a spec that has `external`, the runtime must keep journals on this machine."
                )
            with journal.Reader(path := str(session.journal)) as reader:
                calls = [record.call for record in reader if isinstance(record, journal.Executed)]
            time.sleep(1 if changes.get("clock", self.spec.clock) is None else 0)  # so that a time in seconds differs
            for index, result in enumerate(
                replaying.results(self._client, path, replaying.spec_for(path, reader.header), calls)
            ):
                if "problem" in result:
                    return index, result.get("field") or "step"
        return None

    def fork_blocker(self, seed: int, actions: list[Any]) -> str | None:
        """Say what keeps it from being forked live, after its reset or after one of its first steps."""
        with self.open(replayable=False, checkpoint=0) as session:
            for count, action in enumerate([None, *first_episode(actions)[:_FORKS]]):
                with contextlib.suppress(EnvError):
                    session.step(action) if count else self._reset(session, seed)
                try:
                    session.fork()[0].close()
                except NotReplayable as refusal:
                    return plain_message(refusal)
        return None

    def explore(
        self, session: Session, seed: int, steps: int, given: Sequence[Any] | None
    ) -> tuple[Run, list[Any], int]:
        """Play two episodes under isolate, within the budget.

        Return them, the actions that every other run is to repeat, and how many of them ended.
        """
        actions: list[Any] = []
        ended = 0

        def calls() -> Iterator[Callable[[], Fingerprint]]:
            nonlocal ended
            started = time.monotonic()
            yield lambda: print_of(self._reset(session, seed))  # if this raises, there is nothing to audit
            self._slowest_reset = max(self._slowest_reset, time.monotonic() - started)
            left, deadline = steps, time.monotonic() + SECONDS
            while (last := session.last) is not None:
                ended += last.done
                in_time = given is not None or time.monotonic() < deadline
                if (
                    ended == 2
                    or not (left and in_time)
                    or (not last.done and given is not None and last.index >= len(given))
                ):
                    return
                left -= not last.done
                actions.append(
                    NEXT_EPISODE if last.done else session.get("@suggest") if given is None else given[last.index]
                )
                yield partial(self._printed, self._act, session, seed, actions[-1])

        return _collect(calls(), None), actions, ended

    def isolated(self, session: Session, seed: int, actions: list[Any], against: Run | None) -> Run:
        steps = (partial(self._printed, self._act, session, seed, action) for action in actions)
        return _collect([partial(self._printed, self._reset, session, seed), *steps], against)

    @contextlib.contextmanager
    def baseline(self, conditions: Conditions, **changes: Any) -> Iterator[Session]:
        spec = self._with({"PYTHONHASHSEED": str(conditions.hash_seed)} if conditions.hash_seed else {})
        with open_baseline(
            self._client, dataclasses.replace(spec, **changes), conditions.import_seed, self._family
        ) as session:
            if conditions.shuffle_heap:
                session.call("shuffle_heap", conditions.shuffle_heap)
            yield session

    def play(
        self,
        baseline: Session,
        conditions: Conditions,
        actions: list[Any],
        against: Run | None,
        *,
        construct: bool = True,
    ) -> Run:
        """Play in a baseline, up to the first step that differs from `against`."""
        invoke = partial(wait, baseline, Driver.invoke)

        def begin() -> Any:
            if construct:
                self.facts = invoke("construct", (conditions.before,), None, self._reset_timeout)
            # A reset that takes ten times as long as any before it has hung.
            limit = min(self._reset_timeout, 5 + 10 * self._slowest_reset)
            return invoke(
                "begin",
                (conditions.seed, conditions.after, conditions.native, self._episode_id, self._task),
                None,
                limit,
            )

        return _collect([begin, *(partial(baseline.call, "act", action) for action in actions)], against)

    def run(self, conditions: Conditions, actions: list[Any], against: Run | None = None) -> Run:
        with self.baseline(conditions) as baseline:
            return self.play(baseline, conditions, actions, against)

    def _with(self, variables: dict[str, str]) -> Spec:
        return dataclasses.replace(self.spec, environ={**self.spec.environ, **variables})

    def _reset(self, session: Session, seed: int) -> Step:
        return wait(session, Driver.reset, seed if driver_of(session).seedable else None, self._episode_id, self._task)

    def _act(self, session: Session, seed: int, action: object) -> Step:
        if action is not NEXT_EPISODE:
            return session.step(action)
        if any(wait(session, Driver.probe, service)[0] == "callable" for service in ("@observe", "@task")):
            return self._reset(session, (seed + 1) % 2**31)  # TextArena's and OpenEnv's users reset afresh
        return wait(session, Driver.reset, None, None, {}, reseed=False)  # and Gymnasium's go on, as a vector does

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
