"""What a worker has around it: folders, entropy, the clock, a slot, and its host's code, variables and loggers."""

import datetime
import logging
import multiprocessing
import os
import py_compile
import shutil
import threading
import time
import warnings
from multiprocessing import shared_memory
from pathlib import Path

import psutil
import pytest

import isolate
from tests.support import evaluates, kill, module, observed, play, script, tiny, wait_until

APPEND = "(open(path, 'a').write('x'), open(path).read())[1]"


def test_each_episode_and_fork_has_a_working_directory_of_its_own_and_none_stays(client):
    spec = evaluates(APPEND, "path = 'level.out'", private_cwd=True, replayable=True)
    with client.open(spec) as one, client.open(spec) as other:
        assert observed(one, 1) == observed(other, 1) == observed(one, 1) == ["x", "xx", "xxx"]
        with one.fork()[0] as fork:
            kill(other.pid)
            assert [each.step("go").observation for each in (fork, one, other)] == ["xxxx"] * 3
            folders = {each.folder for each in (fork, one, other)}
            assert all((folder / "level.out").exists() for folder in folders)
    assert len(folders) == 3 and not os.path.exists("level.out")
    wait_until(lambda: not any(map(os.path.exists, folders)))


def test_a_private_working_directory_may_start_as_a_copy(runtime, tmp_path):
    (tmp_path / "level.out").write_text("given ")
    with runtime.open(evaluates(APPEND, "path = 'level.out'", private_cwd=tmp_path)) as session:
        assert observed(session, 1, 1) == observed(session, 1, 1) == ["given x", "given xx"]
    assert (tmp_path / "level.out").read_text() == "given "
    with pytest.raises(isolate.SpecError, match=r"private_cwd=.*missing"):
        runtime.open(evaluates(private_cwd=tmp_path / "missing"))


@pytest.mark.parametrize("folder", ["tempfile.gettempdir()", "os.environ['TMPDIR']", "os.getcwd()"])
def test_a_fork_neither_shares_nor_loses_a_path_that_its_parent_remembers(runtime, folder):
    with runtime.open(
        evaluates(setup=f"path = Path({folder}, 'scratch')", private_cwd=True, replayable=True)
    ) as parent:
        parent.reset(1)
        left, right = parent.fork(2)
    with left, right:
        assert [each.step(APPEND).observation for each in (left, right, left)] == ["x", "x", "xx"]


@pytest.mark.parametrize(
    ("setup", "path"),
    [
        ("os.symlink(os.path.abspath('real'), 'latest')", "'latest'"),
        ("os.environ['SIM_HOME'] = os.getcwd()", "os.environ['SIM_HOME'] + '/real'"),
        ("held = [os.path.abspath('real'), [[] for _ in range(600_000)]]", "held[0]"),
        ("os.mkfifo('commands')", "'real'"),
    ],
)
def test_a_fork_never_writes_to_its_parents_working_directory(runtime, setup, path):
    append = APPEND.replace("path", path)
    with runtime.open(evaluates(setup=setup, private_cwd=True, replayable=True)) as parent:
        play(parent, 1, [append])
        with parent.fork()[0] as fork:
            assert [each.step(append).observation for each in (fork, fork, parent)] == ["xx", "xxx", "xx"]


def test_links_in_a_copied_working_directory_lead_where_they_did_but_not_to_the_original(runtime, tmp_path):
    (source := tmp_path / "assets").mkdir()
    (tmp_path / "levels").write_text("outside")
    (source / "outward").symlink_to("../levels"), (source / "inward").symlink_to(source / "level.out")
    with runtime.open(evaluates(f"{APPEND}, open('outward').read()", "path = 'inward'", private_cwd=source)) as session:
        assert session.reset(1).observation == ("x", "outside") and not (source / "level.out").exists()


@pytest.mark.parametrize("checkpoint", [0, 1])
def test_a_working_directory_that_a_cleaner_removes_is_made_again_by_replay(runtime, checkpoint):
    spec = evaluates(APPEND, "path = 'level.out'", private_cwd=True, replayable=True, checkpoint=checkpoint)
    with runtime.open(spec) as session:
        observed(session, 1, 1)
        for folder in Path(psutil.Process(session.pid).cwd()).parent.glob("*.cwd"):
            shutil.rmtree(folder, ignore_errors=True)
        assert session.step("go").observation == "xxx"


@pytest.mark.parametrize(
    ("made", "show"),
    [
        ("mmap.mmap(-1, 1)", "(MADE[0], MADE.write(b'x'))[0]"),
        ("__import__('multiprocessing').get_context('fork').Lock()", "not MADE.acquire(False)"),
        ("subprocess.Popen(['sleep', '600'])", "MADE.poll() is not None"),
    ],
)
def test_sessions_share_no_memory_lock_or_child_that_an_import_makes(runtime, tmp_path, monkeypatch, made, show):
    target = module(tmp_path, monkeypatch, f"MADE = {made}\nclass Env(Base): observe = lambda self: {show}")
    with runtime.open(target) as one, runtime.open(target) as other:
        assert one.reset(1).observation == other.reset(1).observation == 0


def test_an_environment_that_is_done_with_its_temporary_folder_forks_live(runtime):
    with runtime.open(evaluates(setup="tempfile.TemporaryDirectory().cleanup()")) as parent:
        parent.reset(1)
        assert parent.fork()[0].step("go").index == 1


@pytest.mark.parametrize("value", ["os.path.join(tempfile.gettempdir(), 'x')", "os.environ['ISOLATE_SLOT']"])
def test_what_is_each_workers_own_is_so_even_if_read_at_import(runtime, tmp_path, monkeypatch, caplog, value):
    target = module(tmp_path, monkeypatch, f"VALUE = {value}\nclass Env(Base): observe = lambda self: VALUE")
    with runtime.open(target) as one, runtime.open(target) as other:
        assert one.reset(1).observation != other.reset(1).observation
    (warning,) = caplog.messages
    assert "imports it again" in warning and "That took" in warning


def test_a_slot_is_small_lasts_for_a_session_and_is_no_others():
    with isolate.Runtime() as runtime:
        sessions = [runtime.open(evaluates("os.environ['ISOLATE_SLOT']")) for _ in range(3)]
        assert [session.reset().observation for session in sessions * 2] == ["0", "1", "2"] * 2
        sessions[1].close()
        assert sessions[0].fork()[0].step("go").observation == "1"


def test_entropy_follows_the_seed_only_if_asked_to(client):
    show = "os.urandom(4), str(uuid.uuid4()), __import__('secrets').token_hex()"
    with (
        client.open(evaluates(show, seed_entropy=True, replayable=True)) as seeded,
        client.open(evaluates(show)) as real,
    ):
        assert observed(seeded, 2) != (first := observed(seeded, 1)) == observed(seeded, 1) and len(set(first)) == 3
        assert observed(real, 1) != observed(real, 1)
        assert len({seeded.reset(1).episode_id for _ in range(2)}) == 2
        kill(seeded.pid)
        assert seeded.step("go").observation == first[1]


@pytest.mark.parametrize("zone", [None, datetime.timezone(datetime.timedelta(hours=5, minutes=30))])
def test_the_clock_starts_again_at_each_reset_and_moves_a_second_a_call(client, zone):
    start = datetime.datetime(2031, 12, 31, 23, 59, 59, tzinfo=zone)
    with client.open(evaluates("datetime.now().isoformat(), time.time()", clock=start, replayable=True)) as session:
        at = start.replace(tzinfo=zone or datetime.UTC).timestamp()
        expected = [("2031-12-31T23:59:59", at), ("2032-01-01T00:00:00", at + 1), ("2032-01-01T00:00:01", at + 2)]
        assert observed(session, 1) == observed(session, 1) == expected
        session.get("show"), kill(session.pid)
        assert session.step("time.time()").observation == at + 3
        assert abs(session.step("time.monotonic()").observation - time.monotonic()) < 60
        with pytest.raises(isolate.StepTimeout):
            session.step("time.sleep(60)", timeout=0.2)


def test_edited_code_and_a_late_variable_reach_the_next_session_and_no_earlier_one(tmp_path, monkeypatch):
    source = "SPLIT = os.environ.get('MY_SPLIT')\nclass Env(Base): observe = lambda self, action=None: ({}, SPLIT)"
    with isolate.Runtime(tmp_path / "state") as runtime:
        spec = isolate.Spec(module(tmp_path, monkeypatch, source.format(1)), replayable=True)
        earlier = runtime.open(spec)
        module(tmp_path, monkeypatch, source.format(250))
        assert runtime.open(spec).reset(1).observation == (250, None)
        monkeypatch.setenv("MY_SPLIT", "a secret")
        (later := runtime.open(spec)).reset(1)
        monkeypatch.delenv("MY_SPLIT")
        kill(later.pid)
        assert later.step("go").observation == (250, "a secret") and earlier.reset(1).observation == (1, None)
        assert b"a secret" not in later.journal.read_bytes()


def test_an_edit_that_pythons_bytecode_would_miss_reaches_the_next_session(runtime, tmp_path, monkeypatch):
    for reward in (1, 2):
        target = module(tmp_path, monkeypatch, f"class Env(Base): observe = lambda self: {reward}")
        os.utime(source := tmp_path / "written.py", (1000, 1000 + reward / 4))  # both in one second
        if reward == 1:
            os.utime(
                py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP), (0, 1000.3)
            )
        with runtime.open(target) as session:
            assert session.reset(1).observation == reward


def test_the_host_decides_about_deprecations_and_over_a_constructors_basic_config(client, caplog):
    setup = "import logging, warnings; logging.basicConfig(level=logging.ERROR)"
    with caplog.at_level(logging.INFO), client.open(evaluates(setup=setup)) as session:
        play(session, 1, ["logging.info('graded')"])
        with pytest.warns(DeprecationWarning, match="old"):
            session.step("warnings.warn('old', DeprecationWarning)")
    assert "graded" in caplog.text


def test_log_records_and_warnings_reach_the_host_at_its_levels(client, caplog):
    setup = "import logging, warnings; log = logging.getLogger('grader.sums')"
    say = "log.info('graded %d', 3), log.error('\\x1b[2Jfailed', exc_info=ValueError('why'))"
    with client.open(evaluates(setup=setup, replayable=True)) as session:
        session.reset(1, "logged"), session.step(say)
        with caplog.at_level(logging.INFO, "grader"):
            session.step(say)
        assert [(each.name, each.levelname, each.episode_id, each.message) for each in caplog.records] == [
            ("grader.sums", "ERROR", "logged", "Episode 'logged': \\x1b[2Jfailed"),
            ("grader.sums", "INFO", "logged", "Episode 'logged': graded 3"),
            ("grader.sums", "ERROR", "logged", "Episode 'logged': \\x1b[2Jfailed"),
        ]
        assert "ValueError: why" in caplog.text
        with pytest.warns(FutureWarning, match="soon"):
            session.step("warnings.warn('soon', FutureWarning)")
        caplog.clear(), kill(session.pid)
        with warnings.catch_warnings(action="error"):
            session.step("go")
        assert [each.name for each in caplog.records] == ["isolate"]  # a replay repeats nothing


def test_a_warning_that_is_an_error_lets_the_rest_of_its_batch_finish(runtime):
    sessions = [runtime.open(evaluates(setup="import warnings")) for _ in range(3)]
    runtime.reset_many((session, 1) for session in sessions)
    with warnings.catch_warnings(action="error"):
        loud, quiet, _ = runtime.step_many(zip(sessions, ["warnings.warn('loud')", "go", "go"], strict=True))
        with pytest.raises(UserWarning, match="louder"):
            sessions[2].step("warnings.warn('louder')")
    assert isinstance(loud, isolate.EnvError) and isinstance(loud, UserWarning) and quiet.index == 1
    assert [session.last.index for session in sessions] == [1, 1, 2]


def test_a_records_extra_fields_arrive(client, caplog):
    with client.open(evaluates(setup="import logging")) as session:
        play(session, 1, ["logging.error('lost', extra={'level': 3, 'at': Path('a'), 'episode_id': 0})"])
        (record,) = caplog.records
        assert (record.level, record.at, record.episode_id) == (3, "a", session.episode_id)


def test_a_flood_of_records_is_cut_short_and_says_so(runtime, caplog):
    with runtime.open(evaluates(setup="import logging")) as session:
        play(session, 1, ["len([logging.error('again') for _ in range(5000)])"])
    assert len(caplog.records) == 201 and "4800 more" in caplog.messages[-1]


def test_a_managers_objects_and_shared_memory_cross_and_what_cant_is_named(runtime):
    def make(**given):
        env = __import__("tests.envs").envs.Evaluates("queue.put(levels['now']), memory.buf[0]")
        env.names |= given
        return env

    memory = shared_memory.SharedMemory(create=True, size=8)
    with multiprocessing.get_context("spawn").Manager() as manager:
        given = {"levels": manager.dict(now=1), "queue": manager.Queue(), "memory": memory}
        with runtime.open(isolate.Spec(make, given)) as session:
            for level in (2, 3):
                given["levels"]["now"] = memory.buf[0] = level
                assert session.reset(1).observation[1] == given["queue"].get(timeout=30) == level
    assert Path("/dev/shm", memory.name).exists()
    memory.close(), memory.unlink()
    for unfit in (threading.Lock(), multiprocessing.Pipe()[0]):
        with pytest.raises(isolate.EncodeError, match=r"kwargs\['box'\]"):
            runtime.open(tiny("Base", {"box": unfit}))


@pytest.mark.parametrize("when", ["import", "construction"])
def test_a_fork_that_the_environment_makes_as_it_is_built_never_answers(runtime, tmp_path, monkeypatch, when):
    source = f"""
        fork = lambda: (pid := os.fork()) and os.waitpid(pid, 0)[1]
        STATUS = {"fork()" if when == "import" else "None"}
        class Env(Base):
            def __init__(self):
                self.status = fork() if STATUS is None else STATUS
            observe = lambda self, action=None: (self.status, action)
    """
    with runtime.open(isolate.Spec(module(tmp_path, monkeypatch, source), reset_timeout=20)) as session:
        assert observed(session, 1) == [(0, None), (0, "go"), (0, "go")]


def test_a_fatal_calls_records_arrive(client, caplog):
    with client.open(evaluates(setup="import logging")) as session, pytest.raises(isolate.WorkerDied):
        play(session, 1, ["logging.getLogger('game').warning('about to fall') or fault('segfault')"])
    assert "about to fall" in caplog.text


def test_a_fork_that_keeps_its_parents_slot_is_announced(caplog):
    with isolate.Runtime() as runtime, runtime.open(evaluates(setup="port = os.environ['ISOLATE_SLOT']")) as session:
        session.reset(1), session.fork()
    assert "ISOLATE_SLOT" in caplog.text


def test_the_loggers_are_walked_only_when_a_level_changes():
    source = """
        import logging, logging.config
        from isolate._client import notices
        logging.config.dictConfig({"version": 1})
        first, loggers = notices.levels(), logging.root.manager.loggerDict
        logging.root.manager.loggerDict = None
        print(notices.levels() is first, end=" ")
        logging.root.manager.loggerDict = loggers
        logging.getLogger("game").setLevel(5)
        print(notices.levels()["game"])
    """
    with script(source) as host:
        assert host.stdout.read() == "True 5\n"
