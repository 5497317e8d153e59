"""`snapshot`, `restore` and `open`: where they lead, how long they last, and what they leave."""

import asyncio
import contextlib
import gc
import os
import resource
import threading
import time
from pathlib import Path

import psutil
import pytest

import isolate
from tests.support import ended, evaluates, kill, needs_namespaces, only_paused, paused, play, seen, tiny, wait_until

FILES = "root = Path(tempfile.mkdtemp())"
LISTING = "sorted((each.name, each.read_text()) for each in root.iterdir())"


@pytest.mark.parametrize("replayable", [False, True])
def test_a_session_goes_to_any_of_its_snapshots_whatever_has_happened_since(client, replayable):
    with client.open(tiny("Draws", replayable=replayable)) as session:
        steps, points = [seen(session.reset(1))], [session.snapshot()]
        for _ in range(3):
            steps.append(seen(session.step("go"))), points.append(session.snapshot())
        for at, meanwhile in ((1, "go"), (2, "end"), (0, "segfault"), (2, "reset"), (1, "kill")):
            if meanwhile in ("reset", "kill"):
                session.reset() if meanwhile == "reset" else kill(session.pid)
            else:
                with contextlib.suppress(isolate.WorkerDied):
                    session.step(meanwhile)
            left = session.episode_id
            assert seen(session.restore(points[at])) == steps[at] and session.episode_id != left
            assert seen(session.step("go")) == steps[at + 1]
    with points[2].open() as other:
        assert (seen(other.last), seen(other.step("go"))) == (steps[2], steps[3])


def test_a_closed_or_foreign_snapshot_is_refused_and_its_process_ends():
    with isolate.Runtime() as runtime, runtime.open(tiny("Draws")) as session, runtime.open(tiny("Echo")) as other:
        session.reset(1), other.reset(1)
        with session.snapshot() as point, pytest.raises(isolate.ConfigError, match="another spec"):
            other.restore(point)
        with pytest.raises(isolate.EpisodeOver, match="has been closed"):
            session.restore(point)
        point = session.snapshot()
        assert only_paused(runtime) and session.step("go").index == 1
        del point
        gc.collect()
        wait_until(lambda: not paused(runtime))


def test_the_asyncio_client_does_the_same(client):
    async def main():
        async with await isolate.aio.Client(client._pool).open(tiny("Draws")) as session:
            await session.reset(1)
            async with await session.snapshot() as point, await point.open() as other:
                first = await session.step("go")
                await session.restore(point)
                assert seen(await session.step("go")) == seen(first) == seen(await other.step("go"))

    asyncio.run(main())


def test_a_branch_is_an_episode_of_the_run_and_the_one_that_was_left_stays(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(tiny("Echo")) as session:
        play(session, 1, ["shared" * 1000], episode_id="trunk")
        point = session.snapshot()
        session.step("left"), session.restore(point), session.step("right")
    trunk, branch = isolate.read_run(tmp_path)
    assert [[turn.action for turn in each.transcript()][2:] for each in (trunk, branch)] == [["left"], ["right"]]
    assert (branch.parent, branch.episode_id) == ("trunk", session.episode_id) and os.path.getsize(
        branch.journal
    ) < 5000


def test_at_capacity_only_a_replayable_one_gives_up_its_process():
    with isolate.Runtime(max_sessions=3, capacity_wait=0) as runtime:
        with runtime.open(tiny("Draws", replayable=True)) as session:
            session.reset(1)
            points = [(seen(session.step("go")), session.snapshot()) for _ in range(6)]
            assert wait_until(lambda: len(paused(runtime)) == 2)
            assert [seen(session.restore(point)) for _, point in points] == [step for step, _ in points]
            del points
        with runtime.open(tiny("Draws")) as session:
            session.reset(1)
            kept = [session.snapshot(), session.snapshot()]
            with pytest.raises(isolate.AtCapacity):
                session.snapshot()
            assert session.restore(kept[0]).index == 0


@pytest.mark.parametrize("victim", ["broker", "paused"])
def test_after_a_death_a_snapshot_restores_by_replay_or_says_that_it_cant(victim):
    with isolate.Runtime() as runtime:
        sessions = [runtime.open(evaluates(LISTING, FILES, replayable=each)) for each in (True, False)]
        for session in sessions:
            play(session, 1, ["(root / 'a').write_text(str(random.random()))"])
        points, before = [each.snapshot() for each in sessions], sessions[0].step("go").observation
        sessions[0].step("(root / 'a').unlink()")
        for pid in [runtime.broker_pid] if victim == "broker" else paused(runtime):
            kill(pid)
        assert sessions[0].restore(points[0]).index == 1 and sessions[0].step("go").observation == before
        with pytest.raises((isolate.NotReplayable, isolate.EpisodeOver), match="isn't replayable"):
            sessions[1].restore(points[1])


def test_files_come_back_with_their_modes_times_and_links_and_the_host_finds_them(client):
    def listing():
        found = {path.name: path.lstat() for path in session.folder.rglob("*")}
        return {name: (each.st_mode, each.st_mtime_ns, each.st_nlink) for name, each in found.items()}

    made = "mkdir -p a/b; echo 1 > a/one; ln a/one two; ln -s a/one three; chmod 400 two; touch -d 2001-01-01 two a"
    with client.open(evaluates("os.popen('cat two').read()", private_cwd=True)) as session:
        play(session, 1, [f"os.system({made!r})"])
        before, point = listing(), session.snapshot()
        for change in ("rm -rf *", "chmod 600 two; echo 2 > two; touch -d 2001-01-01 two", "rm -r a; ln -s / a"):
            session.step(f"os.system({change!r})"), session.restore(point)
            assert listing() == before and len(before) == 5 and session.step("go").observation == "1\n"


def test_a_restore_follows_no_link_out_of_the_folder(runtime, tmp_path):
    (tmp_path / "note").write_text("outside")
    with runtime.open(evaluates(private_cwd=True)) as session:
        play(session, 1, ["os.system('mkdir sub; echo 1 > sub/note; echo 2 > top')"])
        point = session.snapshot()
        session.step(f"os.system('rm -r sub top; ln -s {tmp_path} sub; ln -s {tmp_path}/note top')")
        session.restore(point)
        assert (session.folder / "sub" / "note").read_text() == "1\n" and not (session.folder / "top").is_symlink()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["outside"]


@needs_namespaces
def test_a_fork_reaches_its_own_files_by_any_path_that_its_parent_wrote_down(runtime):
    setup = "Path('script').write_text(f'echo $1 > {os.getcwd()}/out'); by_key = {os.getcwdb(): 1}"
    with runtime.open(evaluates(setup=setup, private_cwd=True)) as parent:
        parent.reset(1)
        with parent.fork()[0] as fork, fork.fork()[0] as grandchild:
            for name, session in (("fork", fork), ("grandchild", grandchild)):
                session.step(f"os.system('sh script {name}'), os.mkdir(next(iter(by_key)) + b'/{name}')")
                assert (session.folder / "out").read_text() == f"{name}\n"
            assert [sorted(os.listdir(each.folder)) for each in (parent, fork)] == [
                ["script"],
                ["fork", "out", "script"],
            ]


@pytest.mark.parametrize(
    ("setup", "named"),
    [
        ("child = subprocess.Popen(['sleep', '600'])", "the child process 'sleep 600'"),
        ("threading.Thread(target=time.sleep, args=(600,), name='poller', daemon=True).start()", "the thread 'poller'"),
        ("import socket; server = socket.create_server(('127.0.0.1', 0))", "a socket on 127.0.0.1:"),
        ("file = open(os.environ['ELSEWHERE'], 'w')", "elsewhere' open for writing"),
        ("open(tempfile.mktemp(), 'w').truncate(5 << 30)", "the limit of 200,000 files and 4 GiB"),
    ],
)
def test_what_cant_be_carried_is_replayed_or_named_with_the_cure(runtime, tmp_path, setup, named):
    environ = {"ELSEWHERE": str(tmp_path.parent / "elsewhere")}
    with runtime.open(evaluates("random.random()", setup, environ=environ)) as session:
        session.reset(1)
        with pytest.raises(isolate.NotReplayable, match="replayable=True") as refusal:
            session.snapshot()
        assert named in str(refusal.value) and session.step("go").index == 1
    with runtime.open(evaluates("random.random()", setup, environ=environ, replayable=True)) as session:
        session.reset(1)
        point, first = session.snapshot(), session.step("go")
        assert session.restore(point).index == 0 and seen(session.step("go")) == seen(first)


def test_a_child_that_has_ended_unnoticed_keeps_its_exit_code(runtime):
    setup = "child = subprocess.Popen('exit 3', shell=True); os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)"
    with runtime.open(evaluates(setup=setup)) as session:
        session.reset(1)
        assert session.fork()[0].step("child.wait()").observation == 3


def test_a_pending_alarm_is_carried(runtime):
    with runtime.open(evaluates("round(signal.alarm(0), -2)", "signal.alarm(1000)")) as session:
        session.reset(1), session.step("signal.alarm(500)")
        with session.fork()[0] as fork:
            assert fork.step("go").observation == 500


def test_a_plug_in_carries_a_kind_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "pipes-1.dist-info").mkdir()
    (tmp_path / "pipes-1.dist-info" / "METADATA").write_text("Name: pipes\nVersion: 1\n")
    (tmp_path / "pipes-1.dist-info" / "entry_points.txt").write_text("[isolate.resources]\npipes = pipes_of:Pipes\n")
    (tmp_path / "pipes_of.py").write_text(
        "import os, isolate.plugins\n"
        "class Pipes(isolate.plugins.Resource):\n"
        "    def prepare(self, files): return self.adapter.env.names['pipe']\n"
        "    def wake(self): self.adapter.env.names['pipe'] = [os.dup2(*each) for each in self.pairs()]\n"
        "    def pairs(self): return zip(os.pipe(), self.adapter.env.names['pipe'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with isolate.Runtime() as runtime, runtime.open(evaluates("os.fstat(pipe[0]).st_ino", "pipe = os.pipe()")) as one:
        assert one.reset(1).observation != one.fork()[0].step("go").observation


@pytest.mark.full
@pytest.mark.parametrize("during", ["snapshot", "restore"])
def test_a_kill_at_any_moment_leaves_the_old_state_or_the_new(during):
    def write(text):
        return f"[(root / str(n)).write_text({text!r} * 2000) for n in range(300)] and None"

    def kill_after(seconds, known):
        time.sleep(seconds)
        for process in broker.children(recursive=True):
            if process.pid not in known or process.pid == session.pid:
                ended(process.pid) or process.kill()

    spec = evaluates("{each.read_text()[0] for each in root.iterdir()}, len(os.listdir(root))", FILES, replayable=True)
    with isolate.Runtime() as runtime, runtime.open(spec) as session:
        play(session, 1, [write("a")])
        point, broker = session.snapshot(), psutil.Process(runtime.broker_pid)
        for milliseconds in (0, 2, 4, 8, 16):
            session.step(write("b"))
            known = {each.pid for each in broker.children(recursive=True)}
            (killer := threading.Thread(target=kill_after, args=(milliseconds / 1000, known))).start()
            later = session.snapshot() if during == "snapshot" else session.restore(point)
            killer.join()
            if during == "snapshot":
                session.restore(later)
            assert session.step("go").observation == ({"b" if during == "snapshot" else "a"}, 300)
            session.restore(point)


def test_a_full_disk_leaves_the_old_state_or_the_new():
    def write(text):
        return f"[(root / name).write_text({text!r} * 50_000) for name in 'xy'] and None"

    def limit(pid, size):
        psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE, (size, -1))

    spec = evaluates("{each.read_text()[-1] for each in root.iterdir()}, len(os.listdir(root))", FILES)
    with isolate.Runtime() as runtime, runtime.open(spec) as session:
        play(session, 1, [write("a")])
        point, pid = session.snapshot(), only_paused(runtime)
        session.step(write("b")), limit(session.pid, 20_000), limit(pid, 20_000)
        with pytest.raises(isolate.NotReplayable, match="can't be saved"):
            session.snapshot()
        assert session.step("go").observation == ({"b"}, 2)
        for call in (lambda: session.restore(point), lambda: session.step("go")):
            with pytest.raises(isolate.IsolateError, match="too large"):
                call()
        limit(pid, -1)
        assert session.step("go").observation == ({"a"}, 2)


def test_nothing_is_left_of_snapshots_and_forks():
    with isolate.Runtime() as runtime:
        with runtime.open(evaluates(setup=FILES, replayable=True)) as session:
            play(session, 1, ["(root / 'a').write_text('needle')"])
            run_folder, mounts = session.folder.parents[2], Path("/proc/self/mounts").read_text()
            with session.snapshot() as point, point.open() as other:
                pids = [session.pid, other.pid, *paused(runtime)]
        wait_until(lambda: all(map(ended, pids)) and not os.listdir(run_folder / "files"))
        wait_until(lambda: not os.popen(f"grep -rl needle {run_folder} --exclude-dir=parents 2>/dev/null").read())
        assert Path("/proc/self/mounts").read_text() == mounts
    assert not run_folder.exists()
