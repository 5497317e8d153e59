"""`isolate replay --pdb`: replays a journal in this very process, and stops inside one step."""

from __future__ import annotations

import bdb
import contextlib
import faulthandler
import pdb
import shutil
import sys
import tempfile
from collections.abc import Iterator

import msgspec

from isolate import _journal as journal
from isolate.errors import IsolateError

from . import families
from .builder import Builder
from .executor import CallExecutor


def main(path: str, number: str, context: str) -> None:
    """Debug the journal's call `number`, counting from 1. `context` is JSON: the module path and two folders."""
    faulthandler.enable()
    try:
        with journal.Reader(path) as reader:
            modules, cwd, arguments = msgspec.json.decode(context)
            recipe = msgspec.structs.replace(reader.header.recipe, path=tuple(modules), cwd=cwd, stored_in=arguments)
            families.enter(recipe)
            (builder := Builder(recipe)).load()
            with _working_directory(recipe.private_cwd):
                executor = CallExecutor(builder, builder.build(reader.header.seed), local=reader.header.local)
                for call, answer in executor.replay(reader):
                    if answer is None and executor.seq + 1 == int(number):
                        _debug(executor, call)
                        return
    except IsolateError as error:
        sys.exit(f"isolate: {error}")


@contextlib.contextmanager
def _working_directory(private: bool | str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder if private else "."):
        if isinstance(private, str):
            shutil.copytree(private, folder, symlinks=True, dirs_exist_ok=True)
        yield


def _debug(executor: CallExecutor, call: object) -> None:
    debugger = pdb.Pdb(skip=[f"{__package__}.*", "isolate.*"])
    print(
        "Stopping at the environment's first line of this call. `s` steps, `c` goes on, `q` quits.",
        flush=True,
    )
    executor.debugging = True
    debugger.runcall(executor.execute, call, executor.argument(call))
    if executor.raised is not None and not isinstance(executor.raised, bdb.BdbQuit):
        print(f"The call raised {executor.raised!r}.")
        pdb.post_mortem(executor.raised.__traceback__)
