"""A template: it imports once, builds if that is safe, and then only forks."""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import os
import signal
import stat
import sys
import traceback

from isolate._protocol import status_table
from isolate._protocol.failures import failure_of
from isolate._protocol.supervisor_messages import Boot, ForkProcess, Load, Prebuild, Ready, Reap, Report, Unsafe
from isolate._system import system
from isolate.errors import IsolateError

from . import buffers, entropy, families, heap, modules, news
from .builder import Builder
from .process import Process
from .worker import Worker


def main(control: str, lifeline: str, table_fd: str, slot: str, mark: str, folder: str) -> None:
    for signum in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores those two itself
        if signal.getsignal(signum) == signal.SIG_IGN:  # as under nohup. An episode isn't to depend on that
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)
    process = Process(int(control), int(lifeline), int(table_fd), int(slot), int(mark), folder)
    if sys.version_info >= (3, 14):
        faulthandler.enable(c_stack=False)  # which would crowd the environment's last words out of an error
    else:
        faulthandler.enable()
    news.listen()
    modules.distrust_old_bytecode()
    code = 1
    try:
        _serve(process)
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        process.cells[status_table.OUT_OF_MEMORY] = isinstance(error, MemoryError)
        traceback.print_exc()
    finally:
        # Not an ordinary exit: that would wait for the environment's threads, and run exit handlers
        # that belong to the template.
        os._exit(code & 0xFF)


def _serve(process: Process) -> None:
    """Obey instructions. Forks go on in this same loop, until one is told to be a worker."""
    builder = None
    while True:
        instruction, _ = process.receive()
        if isinstance(instruction, ForkProcess):
            if not process.fork(instruction):
                news.take()  # what the import logged is for the first worker to pass on
        elif isinstance(instruction, Reap):
            process.reap(instruction)
        elif isinstance(instruction, Boot | Load | Prebuild):
            process.allow(instruction.recipe.reset_timeout)
            try:
                if isinstance(instruction, Boot):
                    report = _boot(instruction)
                elif isinstance(instruction, Load):
                    report = _load(process, builder := Builder(instruction.recipe), instruction.unless)
                else:
                    assert builder is not None
                    report = _prebuild(process, builder, instruction)
            except IsolateError as error:
                report = failure_of(error)
            if "ISOLATE_SLOT" in process.looked_up and not isinstance(instruction, Boot):
                report = Unsafe("reads ISOLATE_SLOT, which is each session's own")
            _freeze(process, report)
        else:
            if builder is not None:
                Worker(process, builder).serve(instruction)
            return


def _freeze(process: Process, report: Report) -> None:
    buffers.find()
    buffers.flush()
    entropy.before_freeze()
    heap.fill_holes()
    gc.freeze()  # or each fork's first collection would copy every page
    process.rest()
    if isinstance(report, Ready):
        system.use_huge_pages()
    process.take_stock()
    process.report(report)


def _boot(instruction: Boot) -> Report:
    families.enter(instruction.recipe)
    if instruction.load:
        families.of_target(instruction.recipe)
    return Ready(sources=modules.stamps(None)) if system.thread_count() == 1 else Unsafe("starts threads")


def _load(process: Process, builder: Builder, unless: str | None) -> Report:
    builder.slow_because = unless
    if unless or builder.recipe.target.endswith(":"):  # a bare family is only asked for its names
        builder.note_versions()
        return Ready()
    factory = builder.load()
    if system.thread_count() > 1:
        return Unsafe("starts threads")
    if any(map(_has_a_position, files := process.new_files())):
        return Unsafe("opens files or sockets")
    if reason := process.hazard(factory, files):
        return Unsafe(reason)
    builder.note_versions()
    return Ready(prebuilds=builder.family.prebuild, sources=modules.stamps(getattr(factory, "__module__", None)))


def _prebuild(process: Process, builder: Builder, instruction: Prebuild) -> Report:
    builder.adopt(instruction.recipe)
    if instruction.recipe.private_cwd:
        return Unsafe("is to be built in a working directory of its own")
    if reason := builder.prebuild() or process.hazard(builder.prebuilt):
        return Unsafe(reason)
    builder.note_versions()
    return Ready(sources=modules.stamps(None))


def _has_a_position(fd: int) -> bool:
    """Would one fork's use of it change what another reads? Not so for a log or a device."""
    write_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return not (write_only or stat.S_ISCHR(os.fstat(fd).st_mode))
