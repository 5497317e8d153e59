"""Reaches the two verdicts, and names each cause by varying one thing at a time."""

from __future__ import annotations

import contextlib
import reprlib
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from isolate._audit import calls as tool_calls
from isolate._audit.report import Cause, Cures, Finding, Renewal, Report
from isolate._audit.trials import NEXT_EPISODE, Conditions, Run, Trials, faulted, first_episode, parting
from isolate._client.lowlevel import BaseClient, Runtime, Session, as_seed, as_timeout, client_of, driver_of
from isolate._objects.classes import spec_for
from isolate._spec import EnvLike, as_spec
from isolate.errors import ConfigError, IsolateError

SEEDS = (0, 42, 12345)
STEPS = 2000
TIMEOUT = 20.0

Episodes = dict[int, tuple[Run, list[Any]]]  # by seed, each with its actions

_ACROSS_PROCESSES = {
    "seed-ignored",
    "global-random",
    "global-numpy",
    "other-generator",
    "constructor",
    "hash-order",
    "unreachable",
}


def check(
    env: EnvLike,
    seeds: Iterable[int] = SEEDS,
    *,
    steps: int = STEPS,
    actions: Sequence[Any] | None = None,
    timeout: float = TIMEOUT,
    runtime: BaseClient | None = None,
    calls: tool_calls.Calls | None = None,
) -> Report:
    """Audit an environment's determinism: `assert isolate.check(MyEnv)`.

    For each seed it plays two episodes of `actions`, or else of a simple seeded policy, up to `steps` in all. A step
    that takes longer than `timeout` seconds is a hang. One that can't be built, reset or stepped once raises.

    A tool class is audited with `calls`, such as `["put('pear')", "look()"]`, or a file or a journal that has them.
    """
    chosen = tuple(dict.fromkeys(map(as_seed, seeds)))
    if not chosen or steps < 0:
        raise ConfigError("An audit needs one seed or more, and no fewer than 0 steps.")
    spec, task = as_spec(getattr(env, "_isolate_spec", env)), None
    if calls is not None or _is_tool_class(spec.target):
        task, actions = tool_calls.read(calls if calls is not None else actions or ())
        spec = spec_for(spec, (), {}, "calls")
        if isinstance(spec.target, str):
            spec = replace(spec, target=f"calls:{':'.join(spec.target.split(':')[-2:])}")
    with Runtime() if runtime is None else contextlib.nullcontext(runtime) as client:
        return _Audit(Trials(client_of(client), spec, as_timeout(timeout), task)).report(chosen, steps, actions)


def _is_tool_class(target: object) -> bool:
    if isinstance(target, str):
        return target.startswith(("object:", "calls:"))
    return isinstance(target, type) and not any(hasattr(target, name) for name in ("step", "__getattr__"))


class _Audit:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._findings: dict[Cause, Finding] = {}
        self._alone = self._isolated = True
        self._seed = 0
        self._actions: list[Any] = []

    def report(self, seeds: tuple[int, ...], steps: int, given: Sequence[Any] | None) -> Report:
        trials = self._trials
        episodes: Episodes = {}
        warnings, ends, varying = [], [], []
        outside = bool(trials.spec.external)  # then two episodes may differ, and each only has to replay
        for seed in seeds:
            self._seed = seed
            with trials.open() as session:
                target, seedable = driver_of(session).target, driver_of(session).seedable
                run, actions, ended = trials.explore(session, seed, steps, given)
                episodes[seed], self._actions, cures = (
                    (run, actions),
                    first_episode(actions),
                    Cures(trials, seed, actions),
                )
                ends.append(ended)
                if self._note_fault(run):
                    self._isolated = False
                    break
                difference = None if outside else parting(run, trials.isolated(session, seed, actions, run))
            if not seedable:
                self._find("seed-ignored", "it forbids seeding", difference or (0, "seed"))
                self._isolated = False
                break
            if "error" in run[-1]:
                error, action = run[-1]["error"], "reset" if actions[-1] is NEXT_EPISODE else reprlib.repr(actions[-1])
                reason = f": {textwrap.shorten(trials.reason, 300).rstrip('.')}" if trials.reason else ""
                warnings.append(f"With seed {seed}, step {len(run) - 1} raised {error} at the action {action}{reason}.")
            if "shared-files" not in self._findings and not trials.spec.private_cwd:
                self._find_shared_files(cures)
            if where := difference or cures.varies(run):
                varying.append(cures)
                self._find("unreachable", "", where)  # to be explained once every seed has been played
            if not outside:
                self._audit_alone()
        if varying:
            found = self._findings["unreachable"]
            detail, cure = varying[0].explain(varying[1:])
            self._findings["unreachable"] = replace(found, detail=_with_cure(detail, cure), cure=cure)
        self._isolated &= not self._findings.keys() & {"unreachable", "shared-files"}
        if self._isolated and all(len(run) == 2 and "error" in run[1] for run, _ in episodes.values()):
            advice = "Mend that, or pass other actions."
            raise ConfigError(f"No step could be played, so there is no verdict. {warnings[0]} {advice}")
        repeats = self._isolated and not outside
        if repeats and len(seeds) > 1 and self._seeds_agree(seeds, *episodes[seeds[0]]):
            warnings.append("Every seed gives the same trajectory, so this pass proves little.")
        renewal = self._try("renew", episodes) if repeats and "hang" not in self._findings else None
        can_fork = not self._findings.keys() & {"hang", "crash"}
        blocker = trials.fork_blocker(seeds[0], episodes[seeds[0]][1]) if can_fork else None
        with trials.baseline(Conditions(0, None, None)) as baseline:
            sandbox = f"A sandbox {baseline.call('sandbox')}."
        sandbox += "" if self._trials.spec.sandbox else " This audit had none: pass sandbox=True to try one."
        return Report(
            target,
            self._alone and repeats,
            self._isolated,
            tuple(self._findings.values()),
            tuple(warnings),
            tuple(self._advise(episodes, renewal) if repeats else ()),
            seeds,
            max(max(one := len(first_episode(actions)), len(actions) - one - 1) for _, actions in episodes.values()),
            min(ends),
            renewal,
            blocker is None if can_fork else None,
            blocker,
            sandbox,
        )

    def _find_shared_files(self, cures: Cures) -> None:
        if name := cures.file_written(self._pinned()):
            cured = cures.cured_by({"private_cwd": True}) or "private_cwd" in (cures.explain()[1] or "")
            inputs = "" if cured else ". An empty one didn't cure that: give private_cwd a folder of the files it reads"
            detail = f"it writes {name!r} in the working directory, which all sessions share{inputs}"
            self._find("shared-files", detail, (0, "file"), "private_cwd=True" if cured else None)

    def _audit_alone(self) -> None:
        """Run it as a user would: a seed to reset, and whatever else the process happens to hold."""
        trials, seed, actions = self._trials, self._seed, self._actions
        casual = Conditions(seed, (seed + 101, seed + 102, seed % 2**63 + 103), None, native=False)
        with trials.baseline(casual) as baseline:
            run = trials.play(baseline, casual, actions, None)
            if self._note_fault(run):
                self._alone = False
                return
            self._find(
                "reused-buffers",
                "a later call overwrites what an earlier one returned",
                baseline.call("overwritten"),
            )
            # Once residue is known, a repeat adds nothing, and may hang again.
            repeats = "residue" in self._findings or self._repeat(baseline, replace(casual, before=None), run) is None
        others = (
            replace(
                casual,
                before=(seed + 201, seed + 202, seed % 2**63 + 203),
                hash_seed=1,
                import_seed=1,
                shuffle_heap=1,
            ),
            replace(casual, before=(seed + 301, seed + 302, seed % 2**63 + 303), hash_seed=2, shuffle_heap=2),
        )
        agrees = not any(parting(run, trials.run(conditions, actions, run)) for conditions in others)
        self._alone &= repeats and agrees
        if not (agrees and repeats) and not self._findings.keys() & _ACROSS_PROCESSES:
            self._find_causes()
        if not repeats and not self._findings.keys() & {"residue", "unreachable", "hang"}:
            self._find_residue()

    def _repeat(self, baseline: Session, conditions: Conditions, run: Run) -> tuple[str, Run] | None:
        """Reset the same instance, then build another in the same process. Return the first that differs."""
        for what, construct in (
            ("a second reset of one instance", False),
            ("a second instance in one process", True),
        ):
            again = self._trials.play(baseline, conditions, self._actions, run, construct=construct)
            if parting(run, again):
                return what, again
        return None

    def _find_residue(self) -> None:
        pinned = self._pinned()
        with self._trials.baseline(pinned) as baseline:
            run = self._trials.play(baseline, pinned, self._actions, None)
            if not faulted(run) and (found := self._repeat(baseline, pinned, run)):
                what, again = found
                self._find("residue", f"{what} differs", parting(run, again))
                self._note_fault(again, f"in {what}, ")

    def _find_causes(self) -> None:
        trials, seed, pinned = self._trials, self._seed, self._pinned()
        run = trials.run(pinned, self._actions)

        def vary(cause: Cause, detail: str, *changes: dict[str, Any]) -> None:
            for change in changes:
                if cause not in self._findings:
                    self._find(cause, detail, parting(run, trials.run(replace(pinned, **change), self._actions, run)))

        if self._note_fault(run):
            return
        vary("unreachable", "it differs between workers that start alike, as process ids and addresses may", {})
        vary("unreachable", "it depends on the addresses of objects", {"shuffle_heap": 1}, {"shuffle_heap": 2})
        if "unreachable" in self._findings:
            return  # with no steady run to compare with, nothing else can be told apart
        others = [(seed + more) % 2**64 for more in (1, 2, 3)]
        if trials.facts["has_channel"]:
            vary("seed-ignored", "reset(seed=) doesn't reach the simulator's own generator", {"native": False})
        if trials.facts["drew"]:
            vary(
                "constructor",
                "its constructor draws from a global generator",
                *({"before": (n, n, n)} for n in others),
            )
        if trials.facts["import_drew"]:
            vary("constructor", "it draws from a global generator as it is imported", {"import_seed": 1})
        vary("global-random", "it draws from `random`, unseeded", *({"after": (n, seed, seed)} for n in others))
        vary("global-numpy", "it draws from `numpy.random`, unseeded", *({"after": (seed, n, seed)} for n in others))
        vary(
            "other-generator",
            "it draws from torch, from C's `rand`, or from a generator that it made with no seed",
            *({"after": (seed, seed, n)} for n in others),
        )
        vary(
            "hash-order",
            "it depends on string hashes, as in a set's order",
            {"hash_seed": 1},
            {"hash_seed": 2},
        )
        drawn = self._findings.get("global-random") or self._findings.get("global-numpy")
        if drawn and self._with_generators(pinned) == self._with_generators(replace(pinned, seed=(seed + 1) % 2**31)):
            self._find("seed-ignored", "another seed changes nothing", (drawn.step, drawn.field))

    def _with_generators(self, conditions: Conditions) -> tuple[Run, int | None]:
        with self._trials.baseline(conditions) as baseline:
            run = self._trials.play(baseline, conditions, self._actions, None)
            return run, None if faulted(run) else baseline.call("generator_states")

    def _seeds_agree(self, seeds: tuple[int, ...], run: Run, actions: list[Any]) -> bool:
        run = run[: len(actions := first_episode(actions)) + 1]
        with self._trials.open() as session:
            return not any(parting(run, self._trials.isolated(session, seed, actions, run)) for seed in seeds[1:])

    def _advise(self, episodes: Episodes, renewal: Renewal | None) -> list[str]:
        """Name the speed-ups that were tried and left every episode as it was."""
        spec, facts, found = self._trials.spec, self._trials.facts, self._findings.keys()
        candidates = {
            "prebuild": facts.get("forkable")
            and not facts["drew"]
            and not facts["prebuilt_by_default"]
            and not spec.sandbox,
            "reuse_worker": not found & {"residue", "constructor", "hang"},
        }
        untried = (option for option, possible in candidates.items() if possible and not getattr(spec, option))
        advice = [option for option in untried if self._try(option, episodes) != "unsafe"]
        is_on = spec.renew or (spec.renew is None and facts["prebuilt_by_default"])
        return [*advice, "renew"] if renewal == "safe" and not is_on else advice

    def _try(self, option: str, episodes: Episodes) -> Renewal:
        """Play every episode twice with this option."""
        workers = []
        try:
            with self._trials.open(**{option: True}) as session:
                for seed, (run, actions) in [*episodes.items()] * 2:
                    if parting(run, self._trials.isolated(session, seed, actions, run)):
                        return "unsafe"
                    workers.append(session.pid)
        except IsolateError:
            return "unsafe"
        return "safe" if len(set(workers)) < len(workers) else "impossible"

    def _pinned(self) -> Conditions:
        return Conditions(self._seed, (self._seed,) * 3, (self._seed,) * 3)

    def _note_fault(self, run: Run, context: str = "") -> bool:
        if faulted(run):
            cause: Cause = "hang" if "hang" in run[-1] else "crash"
            self._find(cause, f"{context}{run[-1][cause]}", (len(run) - 1, "step" if run[1:] else "reset"))
        return faulted(run)

    def _find(self, cause: Cause, detail: str, where: tuple[int, str] | None, cure: str | None = None) -> None:
        if where is not None:
            self._findings.setdefault(cause, Finding(cause, _with_cure(detail, cure), self._seed, *where, cure))


def _with_cure(detail: str, cure: str | None) -> str:
    return f"{detail}. Spec({cure}) cures that" if cure else detail
