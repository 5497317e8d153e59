"""Executes a journal's calls again in a worker, and gives what each one gave."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from isolate import _journal as journal
from isolate._client.lowlevel import Client, Driver, open_baseline, wait
from isolate._protocol import messages as p
from isolate._system import worker_environ
from isolate._values import inert
from isolate.errors import StepTimeout, WorkerDied

_VALUES = ("observation", "reward", "info", "value")


def spec_for(path: str, header: journal.Header) -> p.EncodedSpec:
    arguments = journal.arguments_of(os.path.dirname(path), "" if header.spec.alias else header.owner)
    return worker_environ.relocated(header.spec, sys.path, os.getcwd(), arguments)


def results(client: Client, path: str, header: journal.Header, calls: Iterable[p.AnyCall]) -> Iterator[dict[str, Any]]:
    """Yield a result for each call, up to the first that has a `problem`."""
    spec = spec_for(path, header)
    with open_baseline(client, spec, step_timeout=None, prebuild=bool(spec.prebuild)) as baseline:
        for number, call in enumerate(calls):
            try:
                if number == 0:
                    wait(baseline, Driver.invoke, "open_journal", (path,), None, spec.reset_timeout)
                result = wait(baseline, Driver.invoke, "replay_next", (), None, call.timeout)
            except (WorkerDied, StepTimeout) as death:
                how, output = (
                    re.split(" (?:The episode isn't|Call reset)", str(death))[0],
                    getattr(death, "stderr", "").strip(),
                )
                result = {"problem": f"{how}\n{output}\nAdd --pdb to debug this call.".replace("\n\n", "\n")}
            yield {name: inert.decode(value) if name in _VALUES else value for name, value in result.items()}
            if "problem" in result:
                return
