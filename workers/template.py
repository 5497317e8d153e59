"""A template: it imports once, builds if that is safe, and then only forks."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import genericpath
import os
import shutil
import signal
import stat
import subprocess
import sys
import traceback

from isolate._protocol import status_table
from isolate._protocol.failures import failure_of
from isolate._protocol.supervisor_messages import Boot, Load, Prebuild, Ready, Report, Start, Unsafe
from isolate._system import system
from isolate.errors import IsolateError

from .confining import abilities
from .forking.blockers import Holdings
from .interpreter import heap, modules, notices
from .process import Process, looked_up, use_as_temporary
from .running import families
from .running.builder import Builder
from .seeding import entropy
from .serving.worker import Worker


def main(control: str, lifeline: str, table_fd: str, slot: str, mark: str, folder: str) -> None:
    for signum in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores those two itself
        if signal.getsignal(signum) == signal.SIG_IGN:  # as under nohup. An episode isn't to depend on that
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)
    abilities.folder = os.path.dirname(folder)
    abilities.can_bind(), abilities.level(), abilities.can_filter()  # once, for all the forks
    process = Process(int(control), int(lifeline), int(table_fd), int(slot), int(mark), folder)
    if sys.version_info >= (3, 14):
        faulthandler.enable(c_stack=False)  # which would crowd the environment's last words out of an error
    else:
        faulthandler.enable()
    notices.listen()
    modules.distrust_old_bytecode()
    modules.keep_our_own(os, os.path, genericpath, shutil, subprocess)
    code = 1
    try:
        Template(process).serve()
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        process.status[status_table.OUT_OF_MEMORY] = isinstance(error, MemoryError)
        traceback.print_exc()
    finally:
        # Not an ordinary exit: that would wait for the environment's threads, and run exit handlers
        # that belong to the template.
        os._exit(code & 0xFF)


class Template:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._holdings = Holdings(process)
        self._builder: Builder

    def serve(self) -> None:
        """Obey instructions. Forks go on in this same loop, until one is told to be a worker."""
        process = self._process
        # What an import logged is for the first worker to pass on, and the template then drops it.
        while True:
            instruction = process.serve_forks(is_paused=False, after_fork=notices.take).content
            if not isinstance(instruction, Boot | Load | Prebuild):
                break
            process.own_output()
            process.set_deadline(instruction.spec.reset_timeout)
            with contextlib.suppress(OSError):
                os.makedirs(process.folder, exist_ok=True)
            use_as_temporary(process.folder)
            looked_up.clear()
            try:
                report = self._obey(instruction)
            except IsolateError as error:
                report = failure_of(error)
            if "ISOLATE_SLOT" in looked_up and not isinstance(instruction, Boot):
                report = Unsafe("reads ISOLATE_SLOT, which is each session's own")
            self._freeze(report)
        if isinstance(instruction, Start):
            Worker(process, self._builder, self._holdings).serve(instruction)

    def _obey(self, instruction: Boot | Load | Prebuild) -> Report:
        if isinstance(instruction, Boot):
            families.enter(instruction.spec)
            if instruction.load:
                families.of_target(instruction.spec)
            return Ready(sources=modules.note_sources(None)) if system.thread_count() == 1 else Unsafe("starts threads")
        report = self._load(instruction) if isinstance(instruction, Load) else self._prebuild(instruction)
        self._builder.note_versions()
        return report

    def _load(self, instruction: Load) -> Report:
        self._builder = builder = Builder(instruction.spec)
        builder.slow_because = instruction.unless
        if instruction.unless or builder.spec.target.endswith(":"):  # a bare family is only asked for its names
            return Ready()
        if builder.spec.sandbox and builder.spec.sandbox.holds_imports:
            return Ready()
        factory = builder.load()
        if system.thread_count() > 1:
            return Unsafe("starts threads")
        if reason := self._blocker(factory, [fd for fd in self._holdings.new_files() if not _has_a_position(fd)]):
            return Unsafe(reason)
        sources = modules.note_sources(getattr(factory, "__module__", None))
        return Ready(prebuilds=builder.family.prebuild, sources=sources)

    def _prebuild(self, instruction: Prebuild) -> Report:
        self._builder.adopt(instruction.spec)
        if instruction.spec.private_cwd:
            return Unsafe("is to be built in a working directory of its own")
        if reason := self._builder.prebuild() or self._blocker(self._builder.prebuilt, []):
            return Unsafe(reason)
        return Ready(sources=modules.note_sources(None))

    def _blocker(self, made: object, harmless: list[int]) -> str | None:
        if reason := self._holdings.blocker(harmless):
            return reason
        with contextlib.suppress(FileNotFoundError):
            if os.listdir(self._process.folder):
                return "keeps temporary files"
        if "TMPDIR" in looked_up and (verb := modules.remembers(self._process.folder, made)):
            return f"{verb} a path in its temporary folder"
        return None

    def _freeze(self, report: Report) -> None:
        heap.flush()
        entropy.before_freeze()
        self._holdings = Holdings(self._process)
        heap.freeze()
        self._process.clear_deadline()
        if isinstance(report, Ready):
            system.use_huge_pages()
        self._process.report(report)


def _has_a_position(fd: int) -> bool:
    """Would one fork's use of it change what another reads? Not so for a log or a device."""
    write_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return not (write_only or stat.S_ISCHR(os.fstat(fd).st_mode))
