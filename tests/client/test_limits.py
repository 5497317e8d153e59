"""Running out of something refuses the one request that needed it, and harms no live session."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import isolate
from bench.pressures import PRESSURES, Scarce
from tests.support import (
    EVERYTHING,
    Served,
    ended,
    evaluates,
    gone,
    kill,
    needs_namespaces,
    play,
    script,
    seen,
    tiny,
    wait_until,
)

DRAWS = tiny("Draws", replayable=True)


@pytest.fixture(scope="module")
def pressed(tmp_path_factory):
    with isolate.Runtime(tmp_path_factory.mktemp("state"), capacity_wait=0) as runtime:
        yield runtime


@pytest.mark.parametrize("moment", ["open", "reset", "step", "fork", "recovery", "list"])
@pytest.mark.parametrize("pressure", PRESSURES)
def test_each_limit_at_each_moment(pressed, pressure, moment):
    runtime, spec = pressed, isolate.Spec(Scarce, replayable=True)
    with runtime.open(Scarce) as bystander, runtime.open(spec) as session:
        undisturbed, broker = play(session, 1, ["go"] * 2), runtime.broker_pid
        play(bystander, 1, ["go"]), play(session, 1, ["go"])
        calls = {
            "open": lambda: runtime.open(spec),
            "reset": lambda: play(session, 1, ["go"]),
            "step": lambda: session.call("chat"),
            "fork": session.fork,
            "recovery": lambda: (ended(session.pid) or kill(session.pid), session.call("chat")),
            "list": lambda: runtime.episodes(memory=True),
        }
        held, refusals = [], []
        with PRESSURES[pressure](runtime):
            for _ in range(3):  # the first may take a worker that was forked ahead of need
                try:
                    held.append(calls[moment]())
                except isolate.AtCapacity as refusal:
                    refusals.append(str(refusal))
        needs_room = moment in ("open", "reset", "fork", "recovery") and pressure in ("processes", "file descriptors")
        assert bool(refusals) == needs_room and all(pressure in each and "ulimit" in each for each in refusals)
        assert [seen(each.step("go")) for each in (bystander, session)] == [undisturbed[2]] * 2
        assert calls[moment]() is not None and runtime.broker_pid == broker


def run_alone(source, *words, prefix=()):
    done = subprocess.run([*prefix, sys.executable, "-c", source, *words], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_hard_limit_on_files_refuses_a_session_or_a_client_and_loses_none():
    source = """if True:
        import isolate, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
        with isolate.Runtime(capacity_wait=0) as runtime:
            print(runtime.address)
            (session := runtime.open("python:tests.envs:Draws")).reset()
            try:
                runtime.open("python:tests.envs:Draws")
            except isolate.AtCapacity as error:
                print(error)
            input()
            print(session.step("go").index)
    """
    with script(source) as host, contextlib.ExitStack() as stack:
        address = host.stdout.readline().strip()
        assert "ulimit" in host.stdout.readline()
        with pytest.raises(isolate.AtCapacity, match="file descriptors"):
            for _ in range(300):
                stack.enter_context(isolate.connect(address))
        assert host.communicate("\n", 60)[0] == "1\n"


@pytest.mark.full
@needs_namespaces
def test_at_a_real_process_limit_the_broker_still_lists_its_episodes():
    source = """if True:
        import isolate, psutil, resource
        with isolate.Runtime() as runtime:
            held = [runtime.open("python:tests.envs:Draws")]
            broker = psutil.Process(runtime.broker_pid)
            for process in (broker, *broker.children(True)):
                process.rlimit(resource.RLIMIT_NPROC, (1, 1))
            try:
                while len(held) < 9:
                    held.append(runtime.open("python:tests.envs:Draws"))
            except isolate.AtCapacity as error:
                print(error)
            print(len(runtime.episodes(memory=True)), runtime.broker_pid == broker.pid, held[0].call("roll", 1))
    """
    # Root has no such limit. This is another user, who may still read whatever root can.
    caps = "+dac_override"
    other = ["setpriv", "--reuid=54340", f"--inh-caps={caps}", f"--ambient-caps={caps}"] if os.geteuid() == 0 else []
    refusal, listed = run_alone(source, prefix=other).splitlines()
    assert "processes" in refusal and listed == "0 True 0"


@pytest.mark.full
@needs_namespaces
def test_printing_on_a_full_disk_fails_no_step(tmp_path, short_tmp):
    source = """if True:
        import isolate, os, sys
        with isolate.Runtime(sys.argv[1]) as runtime, runtime.open("python:tests.envs:Echo") as session:
            session.reset(1)
            os.system('cat /dev/zero > "$TMPDIR/filler"')
            print(session.step("eval:print('x' * 99999) or 'printed'").observation, session.reset(1).index)
    """
    mounted = f'mount -t tmpfs -o size=1m none {short_tmp} && TMPDIR={short_tmp} exec "$@"'
    assert run_alone(source, tmp_path, prefix=["unshare", "-rm", "sh", "-c", mounted, "sh"]) == "printed 0\n"


@pytest.mark.parametrize("limit", [{"keep_seconds": 0.2}, {"keep_bytes": 1}])
def test_retention_leaves_a_live_journal_even_after_its_broker_was_killed(tmp_path, limit):
    with isolate.Runtime(tmp_path, **limit) as runtime, runtime.open(DRAWS) as idle:
        play(idle, 1, ["go"]), kill(runtime.broker_pid)
        with runtime.open(DRAWS) as other:
            finished = other.reset() and other.journal
        wait_until(lambda: not finished.exists())
        assert idle.step("go").index == 2


@pytest.mark.full
def test_a_client_tells_a_new_broker_what_is_live_for_when_the_first_lease_is_over(tmp_path):
    (config := tmp_path / "broker.toml").write_text("keep_bytes = 1\nlease = 6\nstate_dir = 'state'")
    with Served(*EVERYTHING, "--config", config) as served, isolate.connect(served.address) as client:
        play(idle := client.open(DRAWS), 1, ["go"])
        served.process.kill(), served.process.wait()
        finished = shutil.copy(idle.journal, idle.journal.with_name("finished.journal"))
        served.start()
        wait_until(lambda: not finished.exists())
        assert idle.step("go").index == 2


def test_keep_bytes_counts_the_blocks_on_disk(tmp_path):
    with isolate.Runtime(tmp_path, keep_bytes=50_000) as runtime, runtime.open(tiny("Draws", renew=True)) as session:
        for seed in range(100):
            session.reset(seed, f"named, so in a file of its own: {seed}")
        session.close()
    assert 25_000 < sum(path.stat().st_blocks * 512 for path in (tmp_path / "journals").iterdir()) <= 50_000


def test_journals_of_one_moment_go_only_as_far_as_they_must(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Draws", renew=True)) as session:
        journals = [session.reset(seed, str(seed)) and session.journal for seed in range(10)]
    for path in journals:
        os.utime(path, (moment := journals[0].stat().st_mtime // 1, moment))
    with isolate.Runtime(tmp_path, keep_bytes=4 * 512 * journals[0].stat().st_blocks):
        pass
    assert sum(path.exists() for path in journals) == 4


def test_a_large_argument_counts_against_keep_bytes_with_its_newest_journal(tmp_path):
    with isolate.Runtime(tmp_path) as runtime:
        specs = [evaluates(f"{number}{' ' * 10**6}") for number in range(4)] + [DRAWS]
        journals = [(session := runtime.open(spec)).reset() and session.journal for spec in specs]
    for age, path in enumerate([*reversed(journals), *tmp_path.glob("arguments/*")]):
        os.utime(path, (moment := time.time() - 100 - age, moment))
    with isolate.Runtime(tmp_path, keep_bytes=2_500_000):
        pass
    assert [path.exists() for path in journals] == [False, False, True, True, True]
    assert len(list(tmp_path.glob("arguments/*"))) == 2


def remove_whole(folder):
    """It is moved away first, since the broker may be adding a file for its next worker."""
    os.rename(folder, f"{folder}.gone")
    shutil.rmtree(f"{folder}.gone", ignore_errors=True)


def remove_all_but_the_busy_folder(folder):
    for path in (Path(folder, "journals"), *Path(folder).glob("0/*/")):
        shutil.rmtree(path, ignore_errors=True)


@pytest.mark.parametrize("clean", [remove_whole, remove_all_but_the_busy_folder])
def test_after_a_cleaner_the_runtime_can_be_reached_and_its_folders_are_used_again(clean):
    with isolate.Runtime() as runtime, runtime.open(tiny("Draws", renew=True, replayable=True)) as session:
        session.reset(1)
        own = runtime.open(evaluates("os.environ['TMPDIR']"))
        temporary = own.reset(1).observation
        clean(folder := os.path.dirname(runtime.address.removeprefix("ipc://")))
        assert session.step("go").index == 1
        wait_until(lambda: os.path.isdir(f"{folder}/journals") and os.path.isdir(temporary))
        session.reset(1), kill(session.pid)
        with isolate.connect(runtime.address) as other, isolate.Runtime():  # which mustn't take it for abandoned
            assert session.step("go").index == max(each.steps for each in other.episodes()) == 1
    assert not os.path.exists(folder)


@pytest.mark.parametrize("checkpoint", [0, 1])
def test_a_worker_whose_folder_a_cleaner_takes_as_it_starts_is_replaced(tmp_path, checkpoint):
    with isolate.Runtime() as runtime:
        folder = os.path.dirname(runtime.address.removeprefix("ipc://"))
        gone, taken = f"{folder}/files" if checkpoint else folder, str(tmp_path / "taken")
        once = f"os.path.exists({taken!r}) or os.rename({gone!r}, {taken!r})"
        assert runtime.open(evaluates("7", once, checkpoint=checkpoint)).reset(1).observation == 7
    assert (tmp_path / "taken").is_dir()


def test_the_time_for_which_a_job_is_suspended_counts_against_no_deadline(tmp_path):
    with isolate.Runtime() as runtime, runtime.open(tiny("Draws")) as session, ThreadPoolExecutor() as pool:
        session.reset(1)
        stepping = pool.submit(session.step, ("hold", str(tmp_path)), 4)
        wait_until((tmp_path / "begun").exists)
        with PRESSURES["suspension"](runtime, seconds=4.2):
            pass
        (tmp_path / "go").touch()
        assert stepping.result().index == 1


def test_a_long_temporary_folder_is_used_for_all_but_sockets(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with isolate.Runtime() as runtime, runtime.open(evaluates("tempfile.gettempdir()")) as session:
        assert session.reset().observation.startswith(str(long)) and session.journal.is_relative_to(long)
        sockets = os.path.dirname(runtime.address.removeprefix("ipc://"))
    assert os.listdir(long) == [] and not os.path.exists(sockets)


DAEMON = "int(subprocess.check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True))"


def test_a_daemon_ends_with_the_runtime_though_the_broker_was_killed():
    with isolate.Runtime() as runtime, runtime.open(evaluates(DAEMON)) as session:
        daemon = session.reset().observation
        os.kill(runtime.broker_pid, signal.SIGKILL)
    wait_until(lambda: ended(daemon))


def test_a_daemon_lives_for_as_long_as_its_own_session_whatever_is_forked(runtime):
    with runtime.open(evaluates()) as parent:
        parent.reset()
        with parent.fork()[0] as fork:
            parents, forks = (each.step(DAEMON).observation for each in (parent, fork))
        wait_until(lambda: gone(forks))  # so the supervisor has swept
        assert not ended(parents)
    wait_until(lambda: ended(parents))


def test_windows_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(isolate.ConfigError, match="WSL"):
        isolate.Runtime()
