"""A template: it imports once, builds if that is safe, and then only forks."""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import os
import stat
import sys
import traceback

from isolate._wire import board, linux
from isolate._wire.failures import failure_of
from isolate._wire.orders import BLANK, PREBUILT, Boot, Prepare, Ready, Reap, Report, Spawn, Unsafe
from isolate.errors import IsolateError

from . import buffers, families
from .builder import Builder
from .process import Process
from .worker import Worker


def main(control: str, lifeline: str, board_fd: str, slot: str, folder: str) -> None:
    process = Process(int(control), int(lifeline), int(board_fd), int(slot), folder)
    faulthandler.enable()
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
        process.cells[board.OUT_OF_MEMORY] = isinstance(error, MemoryError)
        traceback.print_exc()
    finally:
        # Not an ordinary exit: that would wait for the environment's threads, and run exit handlers
        # that belong to the template.
        os._exit(code & 0xFF)


def _serve(process: Process) -> None:
    """Obey orders. Forks go on in this same loop, until one is told to be a worker."""
    builder = None
    while True:
        order, _ = process.receive()
        if isinstance(order, Spawn):
            process.spawn(order)
        elif isinstance(order, Reap):
            process.reap(order.pid)
        elif isinstance(order, Boot | Prepare):
            process.allow(order.recipe.reset_timeout)
            try:
                if isinstance(order, Boot):
                    report = _boot(order)
                else:
                    builder = Builder(order.recipe)
                    report = _prepare(process, builder, order.level)
            except IsolateError as error:
                report = failure_of(error)
            buffers.find()
            buffers.flush()
            gc.freeze()  # or each fork's first collection would copy every page
            process.rest()
            if isinstance(report, Ready):
                linux.use_huge_pages()
            process.take_stock()
            process.report(report)
        else:
            if builder is not None:
                Worker(process, builder).serve(order)
            return


def _boot(order: Boot) -> Report:
    families.enter(order.recipe)
    if order.load:
        families.of_target(order.recipe)
    return Ready() if linux.thread_count() == 1 else Unsafe("starts threads as it is imported")


def _prepare(process: Process, builder: Builder, level: int) -> Report:
    if level > BLANK and not builder.recipe.target.endswith(":"):  # a bare family is only asked for its names
        builder.load()
        if linux.thread_count() > 1:
            return Unsafe("starts threads as it is imported")
        if any(map(_has_a_position, process.new_files())):
            return Unsafe("opens files or sockets as it is imported")
        if os.listdir(process.folder):
            return Unsafe("makes temporary files as it is imported")
    if level == PREBUILT and builder.wants_prebuild():
        process.take_stock()
        if reason := builder.prebuild() or process.hazard():
            return Unsafe(reason)
    builder.note_versions()
    return Ready()


def _has_a_position(fd: int) -> bool:
    """Would one fork's use of it change what another reads? Not so for a log or a device."""
    write_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return not (write_only or stat.S_ISCHR(os.fstat(fd).st_mode))
