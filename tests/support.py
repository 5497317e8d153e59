"""Real processes for the tests, and ways to wait for them."""

import contextlib
import importlib.metadata
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import isolate
from bench.offline import offline
from isolate._system import system
from isolate._system.linux import Linux

#: Only the games of this release keep their process unasked.
GAMES_RENEW = importlib.metadata.version("textarena") == "0.7.4"
ROOT = Path(__file__).resolve().parents[1]
IN_CLUSTER = "ISOLATE_TEST_CLUSTER" in os.environ
CLIENTS = ["on_ray"] if IN_CLUSTER else ["runtime", "over_tcp"]  # the fixtures that `client` stands for in turn
EVERYTHING = [word for what in ("", "-kwargs", "-get", "-set", "-call") for word in (f"--allow{what}", "*")]


def tiny(name, kwargs=None, **options):
    return isolate.Spec(f"python:tests.envs:{name}", kwargs or {}, **options)


def evaluates(show="0", setup="", **options):
    return tiny("Evaluates", {"show": show, "setup": setup}, **options)


def observed(session, seed, steps=2):
    return [step[1] for step in play(session, seed, ["go"] * steps)]


def module(folder, monkeypatch, source):
    """Write a module whose class `Env` is a target, and return that."""
    (folder / "written.py").write_text(f"from tests.envs import *\n{textwrap.dedent(source)}")
    monkeypatch.syspath_prepend(folder)
    return "python:written:Env"


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def gone(pid):
    """Has it ended, and been collected? On the portable path an orphan is for init to collect, and some never do."""
    return not psutil.pid_exists(pid) if isinstance(system, Linux) else ended(pid)


def kill(pid):
    os.kill(pid, 9)
    wait_until(lambda: ended(pid))


def family(pid):
    """The process and all below it."""
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def paused(client):
    """The snapshots' and checkpoints' processes."""
    below, folder = psutil.Process(client.broker_pid).children(recursive=True), client.address[6:].rpartition("/")[0]
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        if isinstance(system, Linux):  # unlike templates, they have a worker's scheduling
            found = [each for each in below if each.status() != "zombie" and os.sched_getscheduler(each.pid) != 0]
        else:  # they are orphans, whose command line is still their template's
            ours = (each for each in psutil.process_iter(["cmdline"]) if folder in " ".join(each.info["cmdline"] or ()))
            found = [each for each in ours if each not in below and "template" in each.info["cmdline"]]
        workers = {episode.pid for episode in client.episodes()}
        return [each.pid for each in found if each.pid not in workers]
    return paused(client)


def only_paused(client):
    """A process that has been replaced, such as the last checkpoint, takes a moment to end."""
    return wait_until(lambda: len(found := paused(client)) == 1 and found[0])


def play(session, seed, actions, **kwargs):
    steps = [session.reset(seed, **kwargs)]
    for action in actions:
        if not steps[-1].done:
            steps.append(session.step(action))
    return [seen(step) for step in steps]


def seen(step):
    return step.index, step.observation, step.reward, step.done, step.info


def command(*words, env=None, **options):
    return subprocess.run(
        [sys.executable, "-m", "isolate", *map(str, words)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


@contextlib.contextmanager
def started(*words, env=None, **options):
    """Run Python with these arguments, and see that it is gone afterwards."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(
        [sys.executable, "-u", *map(str, words)], env={**os.environ, **(env or {})}, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def script(source, *words, **options):
    return started("-c", textwrap.dedent(source), *words, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def namespaces_work():
    return shutil.which("unshare") and subprocess.run(offline("true"), capture_output=True).returncode == 0


def as_ordinary_user(*words, namespaces):
    """Return the command that runs these words with no privilege, where it can or can't make namespaces of its own."""
    command = ["unshare", "--map-user=1000", "--map-group=1000", *words]
    one_more = 'echo 1 > /proc/sys/user/max_user_namespaces && exec "$@"'  # and that one is the command's
    return command if namespaces else ["unshare", "-r", "sh", "-c", one_more, "sh", *command]


def without_landlock(*words):
    """Return the command that runs these words as on a kernel that has no Landlock."""
    source = """
import ctypes, os, struct, sys
program = ((0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert not prctl(38, *map(number, (1, 0, 0, 0)))
assert not prctl(22, number(2), struct.pack("HP", 4, ctypes.addressof(code)))
os.execvp(sys.argv[1], sys.argv[1:])
"""
    return [sys.executable, "-c", source, *words]


needs_namespaces = pytest.mark.skipif(
    "CI" not in os.environ and not namespaces_work(), reason="this user can't make namespaces; in CI it must"
)


class Served:
    """`isolate serve` on a loopback port that stays the same across restarts."""

    def __init__(self, *flags, bind=None, env=None):
        self._flags, self._env = flags, env
        self.address = f"tcp://127.0.0.1:{free_port()}" if bind is None else bind
        self._stack = contextlib.ExitStack()

    def start(self):
        bind = ["--bind", self.address] if self.address else []
        self.process = self._stack.enter_context(
            started("-m", "isolate", "serve", *bind, *self._flags, env=self._env, stderr=self._log)
        )
        assert self.process.stdout.readline().startswith("Listening"), self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def __enter__(self):
        self._log = self._stack.enter_context(tempfile.NamedTemporaryFile("a"))
        self.start()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()
