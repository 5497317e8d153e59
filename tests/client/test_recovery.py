"""Journals: recovery, revival, forks by replay, and retention."""

import asyncio
import contextlib
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import isolate
from bench.chaos import chaos
from isolate import _journal as journal
from isolate._client.launch import EmbeddedBroker
from isolate._files import settings
from tests.support import ROOT, ended, evaluates, family, kill, needs_namespaces, play, script, seen, tiny, wait_until
from workers.confining import abilities

DRAWS = tiny("Draws", replayable=True)


@pytest.mark.parametrize("moment", ["before append", "in the append", "after append"])
def test_a_kill_around_the_append_neither_loses_nor_doubles_a_step(client, tmp_path, moment):
    action = ("die_at", moment, str(tmp_path / "died"))
    with client.open(DRAWS) as session:
        undisturbed = play(session, 1, ["go"] * 2)
        play(session, 1, ["go"])
        with pytest.raises(isolate.WorkerDied, match="stands at step 1"):
            session.step(action)
        assert seen(session.step(action)) == undisturbed[2]
        assert session.get("taken") == [None, "go", action]


def test_a_divergence_names_the_step_the_field_and_changed_versions(client, tmp_path):
    (file := tmp_path / "file").write_text("before")
    with client.open(tiny("Drifts", {"path": str(file)}, replayable=True, checkpoint=0)) as session:
        play(session, 1, ["go", "read", "go"])
        kill(session.pid)
        with journal.Reader(session.journal) as reader:
            header, records = reader.header, list(reader)
        header.versions["numpy"] = "0.1"
        session.journal.write_bytes(b"isolate journal 4\n" + b"".join(map(journal.pack, [header, *records])))
        file.write_text("after")
        with pytest.raises(isolate.ReplayDiverged, match=r"step 2.*info.*numpy was 0\.1") as raised:
            session.step("go")
        assert (raised.value.step, raised.value.field) == (2, "info")
        assert session.reset(1).index == 0


def test_a_killed_broker_is_replaced_and_its_episodes_go_on():
    with isolate.Runtime() as runtime, runtime.open(DRAWS) as session, runtime.open(tiny("Draws")) as unreplayable:
        undisturbed = play(session, 1, ["go"] * 2)
        play(session, 1, ["go"]), unreplayable.reset()
        pids = family(runtime.broker_pid)
        kill(pids[0])
        wait_until(lambda: all(map(ended, pids)))
        assert seen(session.step("go")) == undisturbed[2]
        with pytest.raises(isolate.WorkerDied, match="isn't replayable"):
            unreplayable.step("go")
        assert runtime.broker_pid != pids[0] and unreplayable.reset().index == 0


@pytest.mark.full
def test_a_new_runtime_goes_on_from_a_moved_state_folder_after_everything_was_killed(runtime, tmp_path, short_tmp):
    source = """
        import isolate, sys
        runtime = isolate.Runtime(sys.argv[1])
        session = runtime.open("textarena:Bandit-v0")
        session.reset(5, "interrupted"), session.step("[red]")
        print(runtime.broker_pid)
        input()
    """
    with script(source, tmp_path / "old", env={"TMPDIR": str(short_tmp)}) as trainer:
        pids = family(int(trainer.stdout.readline()))
        with pytest.raises(isolate.ConfigError, match="Another broker"):
            isolate.Runtime(tmp_path / "old")
        trainer.kill(), os.kill(pids[0], 9)
        wait_until(lambda: all(map(ended, pids)))
    shutil.move(tmp_path / "old", tmp_path / "new")
    with isolate.Runtime(tmp_path / "new") as revived, runtime.open("textarena:Bandit-v0") as plain:
        session = revived.attach("interrupted")
        assert [seen(session.last), seen(session.step("[red]"))] == play(plain, 5, ["[red]"] * 2)[1:]
        assert session.last.seed == 5 and session.reset(5).index == 0


def test_a_holder_from_before_a_restart_cant_cut_back_a_journal_that_has_moved_on(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(DRAWS) as stale:
        stale.reset(1, "contested")
        kill(runtime.broker_pid)
        with runtime.attach("contested") as holder:
            holder.step("go")
        with pytest.raises(isolate.EpisodeTaken):
            stale.step("go")
        assert runtime.attach("contested").last.index == 1


LIVE = ["nothing", "file", "temporary file"] if abilities.can_bind() else ["nothing"]


@pytest.mark.parametrize("what", [*LIVE, "thread", "child", "shared memory"])
def test_a_fork_is_live_if_that_is_safe_and_otherwise_a_replay_or_a_refusal(client, tmp_path, what):
    effects = tmp_path / "effects"
    with client.open(tiny("Holding", {"what": what}, replayable=True)) as parent:
        play(parent, 1, [("note", str(effects))])
        with parent.fork()[0] as fork:
            assert effects.read_text() == ("x" if what in LIVE else "xx")
            assert fork.journal != parent.journal
            assert fork.step("go").observation == parent.step("go").observation
            with pytest.raises(isolate.WorkerDied, match="SIGSEGV"):
                fork.step("segfault")
    with client.open(tiny("Holding", {"what": what})) as parent:
        parent.reset(1)
        if what in LIVE:
            assert parent.fork()[0].step("go").observation == parent.step("go").observation
        else:
            with pytest.raises(isolate.NotReplayable, match="replayable=True"):
                parent.fork()


def test_a_failed_write_leaves_the_episode_at_its_last_good_step(client):
    with client.open(DRAWS) as session:
        undisturbed = play(session, 1, ["go"] * 2)
        play(session, 1, ["go"])
        resource.prlimit(session.pid, resource.RLIMIT_FSIZE, (session.journal.stat().st_size + 5,) * 2)
        with pytest.raises(isolate.JournalError, match="too large"):
            session.step("x" * 100_000)
        assert seen(session.step("go")) == undisturbed[2]


@pytest.mark.full
@needs_namespaces
def test_a_full_disk_fails_the_call_before_it_is_executed(tmp_path):
    source = """if True:
        import isolate, os, sys
        with isolate.Runtime(sys.argv[1]) as runtime, runtime.open("python:tests.envs:Draws") as session:
            session.reset(1)
            with open(filler := os.path.join(sys.argv[1], "filler"), "wb", buffering=0) as file:
                file.write(bytes(2 << 20))
            try:
                session.step("x" * 10_000)
            except isolate.JournalError as error:
                print(error)
            os.remove(filler)
            print(session.step("go").index, session.get("taken"))
    """
    mounted = 'mount -t tmpfs -o size=1m none "$1" && exec "$0" -c "$2" "$1"'
    words = ["unshare", "-rm", "sh", "-c", mounted, sys.executable, tmp_path, source]
    output = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert "No space left" in output.stdout and "1 [None, 'go']" in output.stdout, output.stderr


def test_a_temporary_journal_goes_with_its_episode(client):
    with client.open(DRAWS) as session:
        first = session.reset() and session.journal
        assert first.exists() and session.reset() and not first.exists()
    assert not session.journal.exists()


def test_retention_removes_finished_journals_by_size_and_age_and_never_a_live_one(tmp_path):
    with isolate.Runtime(tmp_path, keep_bytes=250_000, fsync=True) as runtime, runtime.open(DRAWS) as live:
        live.reset()
        with runtime.open(DRAWS) as session:
            paths = [play(session, 1, ["x" * 100_000]) and session.journal for _ in range(4)]
        wait_until(lambda: [path.exists() for path in paths] == [False, False, True, True])
        assert live.journal.exists()
    os.utime(paths[2], (0, 0))
    with isolate.Runtime(tmp_path, keep_seconds=86_400):
        wait_until(lambda: not paths[2].exists())
    assert paths[3].exists()


def test_with_journals_off_nothing_is_written_or_replayed_and_the_rest_works(tmp_path):
    with isolate.Runtime(tmp_path, journal=False) as runtime, runtime.open(DRAWS) as first:
        play(first, 1, ["go"])
        session = runtime.attach(first.episode_id)
        assert session.fork()[0].step("go").observation == session.step("go").observation
        assert session.journal is None and os.listdir(tmp_path / "journals") == []
        kill(session.pid)
        with pytest.raises(isolate.WorkerDied, match="isn't replayable"):
            session.step("go")


def test_an_id_used_again_keeps_the_earlier_journal(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(DRAWS) as session:
        session.reset(1, "again"), session.reset(2, "again")
    assert len(os.listdir(tmp_path / "journals")) == 2


def test_the_state_folder_of_format_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "state-v1", tmp_path / "state", copy_function=shutil.copy)
    with isolate.Runtime(tmp_path / "state") as runtime, runtime.attach("format-1") as session:
        assert (session.last.index, session.last.seed, session.get("bonus")) == (2, 1234, 1)
        assert session.get("taken") == [None, "go", ["text", 1.5, {2: (3,)}]]


@pytest.mark.full
def test_every_trajectory_survives_random_kills():
    result = chaos(kills=40, seed=1)
    assert result["wrong"] == 0 and result["episodes"] >= 32
    assert min(result["kills"][kind] for kind in ("worker", "template", "broker")) >= 1


def test_an_observation_of_a_class_made_on_the_spot_replays(runtime):
    with runtime.open(tiny("LocalClass", replayable=True)) as session:
        play(session, 1, ["go"])
        kill(session.pid)
        assert session.step("go").observation.value == 1


def test_a_closed_forks_children_end_and_its_own_forks_dont_stop_its_parent_forking(client):
    with client.open(tiny("Draws")) as root:
        root.reset(1)
        with root.fork()[0] as middle:
            (leaf,) = middle.fork()
        children = leaf.call("spawn")
        leaf.close()
        wait_until(lambda: all(map(ended, children)))
        assert root.fork()[0].last.index == 0


def test_a_cancelled_fork_leaves_no_worker(runtime):
    async def main():
        async with isolate.aio.connect(runtime.address) as client:
            session = await client.open(DRAWS)
            await session.reset(424242)
            forking = asyncio.create_task(session.fork(3))
            await asyncio.sleep(0)
            forking.cancel()
            await asyncio.wait([forking])
            del forking
            gc.collect()
            await session.step("go")
            await asyncio.to_thread(wait_until, lambda: [row.seed for row in runtime.episodes()].count(424242) == 1)
            assert [row.state for row in await client.episodes()].count("starting") == 0

    asyncio.run(main())


def test_a_cut_off_workers_reset_leaves_its_successors_journal_alone(tmp_path):
    with contextlib.ExitStack() as stack:
        brokers = [EmbeddedBroker(settings.load(state_dir=tmp_path), node) for node in "ab"]
        for broker in brokers:
            stack.callback(broker.stop)
        old, new = (stack.enter_context(isolate.connect(broker.addresses[0])) for broker in brokers)
        session = old.open(tiny("Draws", replayable=True, reuse_worker=True))
        session.reset(1, "moved")
        successor = new.attach("moved")
        with pytest.raises(isolate.EpisodeTaken):
            session.reset(1, "next")
        kill(successor.pid)
        assert successor.step("go").index == 1


@pytest.mark.parametrize("record", [False, True])
def test_in_a_batch_a_kill_a_deadline_and_a_full_disk_each_cost_one_call(tmp_path, record):
    with isolate.Runtime(tmp_path, record=record) as runtime:
        sessions = [runtime.open(tiny("Draws", replayable=True, step_timeout=2)) for _ in range(6)]
        expected = play(sessions[0], 1, ["go"] * 200)
        runtime.reset_many((session, 1) for session in sessions), runtime.step_many((each, "go") for each in sessions)
        kill(sessions[1].pid)
        psutil.Process(sessions[4].pid).rlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sessions[4].journal) + 9, -1))
        results = runtime.step_many(zip(sessions, ["go", "go", "hang", "segfault", "x" * 100_000, "go"], strict=True))
        errors = [isolate.StepTimeout, isolate.WorkerDied, isolate.JournalError]
        assert list(map(type, results)) == [isolate.Step, isolate.Step, *errors, isolate.Step]
        psutil.Process(sessions[4].pid).rlimit(resource.RLIMIT_FSIZE, (-1, -1))
        runtime.step_many((session, "go") for session in sessions[2:5])
        for step in expected[3:]:
            assert list(map(seen, runtime.step_many((session, "go") for session in sessions))) == [step] * 6


def test_calls_that_come_in_parts_are_understood_between_whole_ones(runtime):
    with runtime.open(tiny("Echo")) as session:
        session.reset(1)
        for size in (1, 440, 1, 4070, 4080, 5000, 1, 3 << 20, 400, 1):
            assert session.step("x" * size).observation == "x" * size


def test_fsync_needs_no_call_that_macos_lacks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; del os.fdatasync")
    environ = {"PYTHONPATH": str(tmp_path), "ISOLATE_PORTABLE": "1"}
    with isolate.Runtime(tmp_path, fsync=True) as runtime:
        spec = evaluates("hasattr(os, 'fdatasync'), os.environ['VECLIB_MAXIMUM_THREADS']", environ=environ)
        assert runtime.open(spec).reset(1).observation == (False, "1")


def test_ctrl_c_in_the_middle_of_a_batch_loses_no_answered_step_and_holds_no_turn(runtime, tmp_path):
    sessions = [runtime.open(DRAWS) for _ in range(4)]
    expected = play(sessions[0], 1, ["go"] * 3)
    runtime.reset_many((session, 1) for session in sessions), runtime.step_many((each, "go") for each in sessions)

    def interrupt():
        wait_until((tmp_path / "begun").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                runtime.step_many(zip(sessions, ["go", "go", ("hold", str(tmp_path)), "go"], strict=True))
            (tmp_path / "go").touch()
            steps = other_thread.submit(runtime.step_many, [(session, "go") for session in sessions]).result(60)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert [seen(step) == expected[step.index] for step in steps] == [True] * 4 and steps[2].index == 3


def test_a_host_that_takes_sigpipe_survives_a_dead_worker(runtime):
    source = """
        import isolate, os, signal, sys
        from tests.support import kill
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        session = isolate.connect(sys.argv[1]).open(isolate.Spec("python:tests.envs:Echo", replayable=True))
        session.reset(1)
        kill(session.pid)
        print(len(session.step("x" * 1_000_000).observation))
    """
    with script(source, runtime.address) as host:
        assert host.stdout.read() == "1000000\n"
