"""Reaches the two verdicts, and names each cause by varying one thing at a time."""

from __future__ import annotations

import contextlib
import reprlib
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from isolate._audit.report import Cause, Finding, Report
from isolate._audit.trials import Conditions, Run, Trials, faulted, parting
from isolate._client import arguments
from isolate._client.shell import ClientView
from isolate._client.sync import Runtime, Session
from isolate._spec import EnvLike, as_spec
from isolate.errors import ConfigError, IsolateError

SEEDS = (0, 42, 12345)
STEPS = 60
TIMEOUT = 20.0

_ACROSS_PROCESSES = {
    "seed-ignored",
    "global-random",
    "global-numpy",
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
    runtime: ClientView | None = None,
) -> Report:
    """Audit an environment's determinism: `assert isolate.check(MyEnv)`.

    For each seed it plays up to `steps` of `actions`, or else of a simple seeded policy. A step that takes
    longer than `timeout` seconds is a hang. An environment that can't be built, reset or stepped once raises.
    """
    chosen = tuple(dict.fromkeys(map(arguments.as_seed, seeds)))
    if not chosen or steps < 0:
        raise ConfigError("An audit needs one seed or more, and no fewer than 0 steps.")
    with Runtime() if runtime is None else contextlib.nullcontext(runtime) as client:
        return _Audit(Trials(client._hub, as_spec(env), arguments.as_timeout(timeout))).report(chosen, steps, actions)


class _Audit:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._findings: dict[Cause, Finding] = {}
        self._alone = self._isolated = True
        self._seed = 0
        self._actions: list[Any] = []

    def report(self, seeds: tuple[int, ...], steps: int, given: Sequence[Any] | None) -> Report:
        trials = self._trials
        episodes: dict[int, tuple[Run, list[Any]]] = {}
        warnings = []
        for seed in seeds:
            self._seed = seed
            with trials.open() as session:
                target, seedable = session._core.recipe.target, session._core.traits.seedable
                run, self._actions = episodes[seed] = trials.explore(session, seed, steps, given)
                if self._note_fault(run):
                    self._isolated = False
                    break
                difference = parting(run, trials.isolated(session, seed, self._actions, run))
            if not seedable:
                self._find("seed-ignored", "it forbids seeding", difference or (0, "seed"))
                self._isolated = False
                break
            if "error" in run[-1]:
                error, action = run[-1]["error"], reprlib.repr(self._actions[-1])
                reason = f": {textwrap.shorten(trials.reason, 300).rstrip('.')}" if trials.reason else ""
                warnings.append(f"With seed {seed}, step {len(run) - 1} raised {error} at the action {action}{reason}.")
            with trials.open(twin=True) as session:
                difference = difference or parting(run, trials.isolated(session, seed, self._actions, run))
            self._audit_alone()
            self._find("unreachable", "it differs between workers that start alike", difference)
        self._isolated &= "unreachable" not in self._findings
        if self._isolated and all(len(run) == 2 and "error" in run[1] for run, _ in episodes.values()):
            advice = "Mend that, or pass other actions."
            raise ConfigError(f"No step could be played, so there is no verdict. {warnings[0]} {advice}")
        if self._isolated and len(seeds) > 1 and self._seeds_agree(seeds, *episodes[seeds[0]]):
            warnings.append("Every seed gives the same trajectory, so this pass proves little.")
        return Report(
            target,
            self._alone and self._isolated,
            self._isolated,
            tuple(self._findings.values()),
            tuple(warnings),
            tuple(self._advise(episodes) if self._isolated else ()),
            seeds,
            max(len(run) - 1 for run, _ in episodes.values()),
        )

    def _audit_alone(self) -> None:
        """Run it as a user would: a seed to reset, and whatever else the process happens to hold."""
        trials, seed, actions = self._trials, self._seed, self._actions
        casual = Conditions(seed, (seed + 101, seed + 102), None, native=False)
        with trials.control(casual) as control:
            run = trials.play(control, casual, actions, None)
            if self._note_fault(run):
                self._alone = False
                return
            self._find(
                "reused-buffers",
                "a later call overwrites what an earlier one returned",
                control.call("overwritten"),
            )
            # Once residue is known, a repeat adds nothing, and may hang again.
            repeats = "residue" in self._findings or self._repeat(control, replace(casual, before=None), run) is None
        others = (
            replace(
                casual,
                before=(seed + 201, seed + 202),
                hash_seed=1,
                import_seed=1,
                shift_clock=True,
                shuffle_heap=1,
            ),
            replace(casual, before=(seed + 301, seed + 302), hash_seed=2, shuffle_heap=2),
        )
        agrees = not any(parting(run, trials.run(conditions, actions, run)) for conditions in others)
        self._alone &= repeats and agrees
        if not (agrees and repeats) and not self._findings.keys() & _ACROSS_PROCESSES:
            self._find_causes()
        if not repeats and not self._findings.keys() & {"residue", "unreachable", "hang"}:
            self._find_residue()

    def _repeat(self, control: Session, conditions: Conditions, run: Run) -> tuple[str, Run] | None:
        """Reset the same instance, then build another in the same process. Return the first that differs."""
        for what, construct in (
            ("a second reset of one instance", False),
            ("a second instance in one process", True),
        ):
            again = self._trials.play(control, conditions, self._actions, run, construct=construct)
            if parting(run, again):
                return what, again
        return None

    def _find_residue(self) -> None:
        pinned = self._pinned()
        with self._trials.control(pinned) as control:
            run = self._trials.play(control, pinned, self._actions, None)
            if not faulted(run) and (found := self._repeat(control, pinned, run)):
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
        if where := parting(run, trials.run(pinned, self._actions, run)):
            self._find("unreachable", self._what_no_seed_reaches(), where)
        vary("unreachable", "it depends on the addresses of objects", {"shuffle_heap": 1}, {"shuffle_heap": 2})
        vary("unreachable", "it reads the clock", {"shift_clock": True})  # second, as this moves objects too
        vary(
            "unreachable",
            "it differs between interpreters: addresses, or the clock or entropy at import",
            {"twin": True},
        )
        if "unreachable" in self._findings:
            return  # with no steady run to compare with, nothing else can be told apart
        others = (seed + 1, seed + 2, seed + 3)
        if trials.facts["has_channel"]:
            vary("seed-ignored", "reset(seed=) doesn't reach the simulator's own generator", {"native": False})
        if trials.facts["drew"]:
            vary(
                "constructor",
                "its constructor draws from a global generator",
                *({"before": (n, n)} for n in others),
            )
        if trials.facts["import_drew"]:
            vary("constructor", "it draws from a global generator as it is imported", {"import_seed": 1})
        vary("global-random", "it draws from `random`, unseeded", *({"after": (n, seed)} for n in others))
        vary("global-numpy", "it draws from `numpy.random`, unseeded", *({"after": (seed, n)} for n in others))
        vary(
            "hash-order",
            "it depends on string hashes, as in a set's order",
            {"hash_seed": 1},
            {"hash_seed": 2},
        )
        drawn = self._findings.get("global-random") or self._findings.get("global-numpy")
        if drawn and self._with_generators(pinned) == self._with_generators(replace(pinned, seed=(seed + 1) % 2**31)):
            self._find("seed-ignored", "another seed changes nothing", (drawn.step, drawn.field))

    def _what_no_seed_reaches(self) -> str:
        for what, detail in (("entropy", "it takes OS entropy"), ("clock", "it reads the clock")):
            conditions = replace(self._pinned(), hold_still=what)
            held = self._trials.run(conditions, self._actions)
            if not faulted(held) and not parting(held, self._trials.run(conditions, self._actions, held)):
                return detail
        return "it differs with every seed pinned: addresses, files, the process id, threads or a C generator"

    def _with_generators(self, conditions: Conditions) -> tuple[Run, int | None]:
        with self._trials.control(conditions) as control:
            run = self._trials.play(control, conditions, self._actions, None)
            return run, None if faulted(run) else control.call("generators")

    def _seeds_agree(self, seeds: tuple[int, ...], run: Run, actions: list[Any]) -> bool:
        with self._trials.open() as session:
            return not any(parting(run, self._trials.isolated(session, seed, actions, run)) for seed in seeds[1:])

    def _advise(self, episodes: dict[int, tuple[Run, list[Any]]]) -> list[str]:
        """Name the speed-ups that were tried and left every episode as it was."""
        trials, facts, found = self._trials, self._trials.facts, self._findings.keys()
        candidates = {
            "prebuild": facts.get("forkable") and not facts["drew"] and not facts["prebuilt_by_default"],
            "reuse_worker": not found & {"residue", "constructor", "hang"},
        }
        advice = []
        for option in (name for name, possible in candidates.items() if possible and not getattr(trials.spec, name)):
            with contextlib.suppress(IsolateError), trials.open(**{option: True}) as session:
                twice = [*episodes.items()] * 2
                if not any(
                    parting(run, trials.isolated(session, seed, actions, run)) for seed, (run, actions) in twice
                ):
                    advice.append(option)
        return advice

    def _pinned(self) -> Conditions:
        return Conditions(self._seed, (self._seed, self._seed), (self._seed, self._seed))

    def _note_fault(self, run: Run, context: str = "") -> bool:
        if faulted(run):
            cause: Cause = "hang" if "hang" in run[-1] else "crash"
            self._find(cause, f"{context}{run[-1][cause]}", (len(run) - 1, "step" if run[1:] else "reset"))
        return faulted(run)

    def _find(self, cause: Cause, detail: str, where: tuple[int, str] | None) -> None:
        if where is not None:
            self._findings.setdefault(cause, Finding(cause, detail, self._seed, *where))
