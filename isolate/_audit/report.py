"""What an audit returns."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from isolate._audit.trials import Conditions, Run, Trials, faulted, first_episode, parting
from isolate.errors import IsolateError

Cause = Literal[
    "seed-ignored",
    "global-random",
    "global-numpy",
    "other-generator",
    "constructor",
    "hash-order",
    "residue",
    "reused-buffers",
    "shared-files",
    "unreachable",
    "hang",
    "crash",
]

#: What `renew=True` did: it kept the worker and every episode, it changed one, or each reset still took a new process.
Renewal = Literal["safe", "unsafe", "impossible"]

_CLOCK = datetime.datetime(2020, 1, 1)
_SHIFT = datetime.timedelta(days=1402, seconds=20_011)  # to another year, month, weekday, hour, minute and second
_NO_CURE = "it differs with every seed pinned: addresses, files, a monotonic clock, the process id or threads"
_FILES = "it reads what it wrote to the working directory"
_PATHS = "it shows the path of its own folder"
_CURES: dict[str, dict[str, Any]] = {
    "it takes OS entropy": {"seed_entropy": True},
    "it reads the clock": {"clock": _CLOCK},
    "a worker that is kept has something left of earlier episodes": {"renew": False, "reuse_worker": False},
    _FILES: {"private_cwd": True},
    _PATHS: {"stable_paths": True},
}

Options = dict[str, dict[str, Any]]  # fields of `Spec`, by the cause that they cure


@dataclass(frozen=True)
class Finding:
    """One cause, with the seed, the first step and the field at which it showed."""

    cause: Cause
    detail: str
    seed: int
    step: int
    field: str
    cure: str | None = None  # the fields of `Spec` that were seen to cure it, where isolate doesn't by default


@dataclass(frozen=True)
class Report:
    """An audit's verdicts. It is true if the environment is reproducible under isolate."""

    target: str
    alone: bool
    isolated: bool
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    advice: tuple[str, ...]
    seeds: tuple[int, ...]
    steps: int  # the most that any seed's episode lasted
    episodes: int = 0  # how many were played to their end with every seed, of the two that are tried
    renewal: Renewal | None = None  # None if it wasn't tried
    forkable: bool | None = None  # can it be forked, and so snapshotted and undone, without a replay?
    blocker: str | None = None  # if not, what stands in the way
    sandbox: str = ""  # what one enforces on the machine of the audit

    @property
    def causes(self) -> frozenset[Cause]:
        return frozenset(finding.cause for finding in self.findings)

    def __bool__(self) -> bool:
        return self.isolated


# Finds what no seed reaches, and the options that cure it, by trying them.


class Cures:
    """For one seed and its actions."""

    def __init__(self, trials: Trials, seed: int, actions: list[Any]) -> None:
        self._trials = trials
        self._seed = seed
        self._actions = actions

    def varies(self, run: Run, **changes: Any) -> tuple[int, str] | None:
        """Return where it parts from `run` under isolate: in another interpreter, twice, or on another day.

        What `external` functions give may differ each time, so then it only has to replay.
        """
        if changes.get("external") or self._trials.spec.external:
            return self._trials.replay_parts(self._seed, first_episode(self._actions), **changes)
        with self._trials.open(twin=True, **changes) as session:
            for _ in range(2):
                if where := parting(run, self._trials.isolated(session, self._seed, self._actions, run)):
                    return where
        if self._trials.spec.clock is None and "clock" not in changes:
            with contextlib.suppress(IsolateError):  # an environment that can't start on that day proves nothing
                later = self._play(run, clock=datetime.datetime.now() + _SHIFT, **changes)
                return None if faulted(later) else parting(run, later)
        return None

    def explain(self, others: Sequence[Cures] = ()) -> tuple[str, str | None]:
        """Return why it varies, and the cure if there is one that works for these `others` too.

        It starts with every option, and drops each that the cure holds without.
        """

        def cures(options: Options) -> bool:
            return bool(options) and all(each.cured_by(_fields(options)) for each in (self, *others))

        if (needed := next(filter(cures, self._candidates()), None)) is None:
            return _NO_CURE, None
        for cause in reversed(list(needed)):
            if cures(fewer := _without(needed, cause)):
                needed = fewer
        return ", and ".join(needed), ", ".join(f"{name}={value!r}" for name, value in _fields(needed).items())

    def cured_by(self, changes: dict[str, Any]) -> bool:
        try:
            run = self._play(None, **changes)
            return not (faulted(run) or "error" in run[0] or self.varies(run, **changes))
        except IsolateError:
            return False

    def file_written(self, conditions: Conditions) -> str | None:
        """Name a file that it writes to the working directory. An empty one shows what any language writes."""
        episode = first_episode(self._actions)
        for private in (True, False):
            with contextlib.suppress(IsolateError), self._trials.baseline(conditions, private_cwd=private) as baseline:
                baseline.call("watch_writes")
                run = self._trials.play(baseline, conditions, episode, None)
                if len(self._actions) > len(episode) and not faulted(run):
                    with contextlib.suppress(IsolateError):  # the same instance goes on to a second episode
                        self._trials.play(baseline, conditions, episode, None, construct=False)
                if (written := baseline.call("written")) or "error" not in run[-1]:
                    return next(iter(written), None)
        return None

    def _candidates(self) -> Iterator[Options]:
        """Yield sets of options that may be a cure. An empty working directory, or a namespace, may be ruled out."""
        spec = self._trials.spec
        unused = {
            cause: unset
            for cause, fields in _CURES.items()
            if (unset := {name: value for name, value in fields.items() if bool(getattr(spec, name)) != bool(value)})
        }
        sets = [_without(unused, *causes) for causes in ((), (_FILES,), (_PATHS,), (_FILES, _PATHS))]
        if not self._depends_on_addresses(sets):
            yield from sets
        for names in self._outside_functions():
            outside = {"it asks something outside": {"external": (*spec.external, *names)}}
            yield from (options | outside for options in sets)

    def _outside_functions(self) -> list[list[str]]:
        """Return ways to name the functions through which it opens connections."""
        conditions = Conditions(self._seed, (self._seed,) * 3, (self._seed,) * 3)
        with contextlib.suppress(IsolateError), self._trials.baseline(conditions) as baseline:
            baseline.call("watch_connections")
            self._trials.play(baseline, conditions, first_episode(self._actions), None)
            return [names for names in baseline.call("connectors") if names]
        return []

    def _depends_on_addresses(self, sets: list[Options]) -> bool:
        """Two workers may lay their objects out alike by chance, and then any cure would seem to work."""
        if self._trials.spec.external:
            return False
        for options in sets:
            with contextlib.suppress(IsolateError):
                runs = []
                for layout in (1, 2):
                    conditions = Conditions(self._seed, (self._seed,) * 3, (self._seed,) * 3, shuffle_heap=layout)
                    with self._trials.baseline(conditions, **_fields(options)) as baseline:
                        runs.append(self._trials.play(baseline, conditions, first_episode(self._actions), None))
                return parting(*runs) is not None
        return False

    def _play(self, against: Run | None, **changes: Any) -> Run:
        with self._trials.open(**changes) as session:
            return self._trials.isolated(session, self._seed, self._actions, against)


def _fields(options: Options) -> dict[str, Any]:
    return {name: value for fields in options.values() for name, value in fields.items()}


def _without(options: Options, *causes: str) -> Options:
    return {cause: fields for cause, fields in options.items() if cause not in causes}
