"""What an audit returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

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
