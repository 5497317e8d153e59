"""`isolate replay --pdb`: replays a journal in this very process, and stops inside one step."""

from __future__ import annotations

import bdb
import faulthandler
import pdb
import sys
import tempfile

import msgspec
from msgspec.structs import replace

from isolate import _journal as journal
from isolate.errors import IsolateError

from .confining.folders import Folder
from .confining.sandbox import Sandbox
from .running import families
from .running.builder import Builder
from .running.executor import Executor
from .running.replay import build_for, execute, replay

#: The module path, the working folder, that of large arguments, and the arguments that the user has supplied.
_Context = tuple[tuple[str, ...], str | None, str | None, dict[str, bytes]]


def main(path: str, number: str, context: str) -> None:
    """Debug the journal's call `number`, counting from 1. `context` is JSON."""
    faulthandler.enable()
    try:
        with journal.Reader(path) as reader, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as files:
            modules, cwd, arguments, supplied = msgspec.json.decode(context, type=_Context)
            spec = replace(reader.header.spec, path=modules, cwd=cwd, stored_in=arguments)
            stored = {name: each for name, each in spec.stored.items() if name not in supplied}
            spec = replace(spec, kwargs=spec.kwargs | supplied, stored=stored)
            families.enter(spec)
            # With no supervisor, it has a sandbox's files and the machine's network.
            spec = replace(spec, sandbox=spec.sandbox and replace(spec.sandbox, network="host"))
            folder = Folder(f"{files}/session", spec, None, Sandbox(spec, []) if spec.sandbox else None)
            (builder := Builder(spec)).load()
            if spec.prebuild and not spec.sandbox:
                builder.prebuild()
            if spec.private_cwd:
                folder.enter_private_cwd()
            for call, answer in replay(reader, executor := build_for(reader, builder), builder):
                if answer is None and executor.seq + 1 == int(number):
                    _debug(executor, call)
                    return
    except IsolateError as error:
        sys.exit(f"isolate: {error}")


def _debug(executor: Executor, call: object) -> None:
    debugger = pdb.Pdb(skip=[f"{__name__.partition('.')[0]}.*", "isolate.*"])
    print("Stopping at the environment's first line of this call. `s` steps, `c` goes on, `q` quits.", flush=True)
    raised: list[BaseException] = []
    executor.on_error = raised.append
    debugger.runcall(execute, executor, call)
    if raised and not isinstance(raised[0], bdb.BdbQuit):
        print(f"The call raised {raised[0]!r}.")
        pdb.post_mortem(raised[0].__traceback__)
