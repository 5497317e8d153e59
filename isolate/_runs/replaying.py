"""Executes a journal's calls again in a worker, and gives what each one gave."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from isolate import _journal as journal
from isolate._client.lowlevel import Client, Driver, Runtime, open_baseline, wait
from isolate._protocol import messages as p
from isolate._protocol.failures import plain_message
from isolate._system import worker_environ
from isolate._values import inert
from isolate.errors import StepTimeout, WorkerDied

_VALUES = ("observation", "reward", "info", "value")


def spec_for(path: str, header: journal.Header) -> p.EncodedSpec:
    arguments = journal.arguments_of(os.path.dirname(path), "" if header.spec.alias else header.owner)
    return worker_environ.relocated(header.spec, sys.path, os.getcwd(), arguments)


def harmless(spec: p.EncodedSpec, is_known: bool) -> p.EncodedSpec:
    """Return the spec for a replay that is to change no file. TextArena's own games are known to change none."""
    own = spec.sandbox or p.Confinement()
    views = tuple(filter(os.path.isdir, (*own.private, *own.shared)))
    sandbox = p.Confinement(views, hidden=tuple(filter(os.path.exists, own.hidden)), network="none", holds_imports=True)
    environ = {**spec.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    prebuild = spec.prebuild and spec.sandbox is None  # a session that had a sandbox was never prebuilt
    return replace(spec, environ=environ, prebuild=prebuild, sandbox=None if is_known else sandbox)


@functools.cache
def reading_client(pid: int) -> Client:
    """Return a client that keeps no journal, not even of a crash."""
    return Runtime(journal=False)


def results(client: Client, path: str, spec: p.EncodedSpec, calls: Iterable[p.AnyCall]) -> Iterator[dict[str, Any]]:
    """Yield a result for each call, up to the first that has a `problem`."""
    with open_baseline(client, spec, step_timeout=None, prebuild=bool(spec.prebuild)) as baseline:
        for number, call in enumerate(calls):
            try:
                if number == 0:
                    wait(baseline, Driver.invoke, "open_journal", (path,), None, spec.reset_timeout)
                result = wait(baseline, Driver.invoke, "replay_next", (), None, call.timeout)
            except (WorkerDied, StepTimeout) as death:
                how, output = plain_message(death).partition("\n")[0], getattr(death, "stderr", "").strip()
                result = {"problem": f"{how}\n{output}\nAdd --pdb to debug this call.".replace("\n\n", "\n")}
            yield {name: inert.decode(value) if name in _VALUES else value for name, value in result.items()}
            if "problem" in result:
                return
