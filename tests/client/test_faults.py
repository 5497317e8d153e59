"""Each kind of fault at each moment costs one session."""

import contextlib
import os
import signal

import psutil
import pytest

import isolate
from tests.envs import FAULTS
from tests.support import CLIENTS, ended, gone, kill, play, tiny, wait_until

ENDINGS = {"segfault": (signal.SIGSEGV, None), "os._exit": (None, 7), "sys.exit": (None, 3), "oom-kill": (9, None)}


@pytest.fixture
def bystander(client):
    with client.open(tiny("Draws")) as session:
        _, undisturbed = play(session, 1, ["go"])
        session.reset(1)
        yield
        assert session.step("go").observation == undisturbed[1]


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("kind", FAULTS)
class TestAFault:
    """A hang's limit also covers starting a template, which takes seconds on a busy machine."""

    @pytest.mark.parametrize(  # a guest over TCP may not send `environ`
        ("client", "moment"), [(CLIENTS[0], "import"), *((name, "construct") for name in CLIENTS)], indirect=["client"]
    )
    def test_while_building_is_a_spec_error(self, client, kind, moment):
        environ = {"FAULT_AT_IMPORT": kind} if moment == "import" else {}
        limit = 10 if kind == "hang" else 60
        spec = tiny("Draws", {"moment": moment, "kind": kind}, environ=environ, reset_timeout=limit)
        with pytest.raises(isolate.SpecError, match=f"last words before {kind}") as raised:
            client.open(spec)
        assert ("ValueError: asked to" in str(raised.value)) == (kind == "raise")

    @pytest.mark.parametrize("moment", ["reset", "step"])
    def test_in_a_call_tells_the_caller_how(self, client, kind, moment):
        limit = 10 if (kind, moment) == ("hang", "reset") else 60
        spec = tiny("Draws", {"moment": moment, "kind": kind}, reset_timeout=limit)
        error = {"raise": isolate.EnvError, "hang": isolate.StepTimeout}.get(kind, isolate.WorkerDied)
        with client.open(spec) as session:
            with pytest.raises(error, match="'faulty'") as raised:
                session.reset(1, "faulty")
                session.step(kind, timeout=0.5 if kind == "hang" else None)
            if kind in ENDINGS:
                assert (raised.value.signal, raised.value.exit_code) == ENDINGS[kind]
                assert f"last words before {kind}" in raised.value.stderr
            if moment == "step":
                assert session.reset(1).index == 0

    def test_in_close_ends_the_worker_all_the_same(self, client, kind):
        session = client.open(
            tiny("Draws", {"moment": "close", "kind": kind}, close_timeout=1 if kind == "hang" else 60)
        )
        session.reset()
        with pytest.raises(isolate.StepTimeout, match="close_timeout") if kind == "hang" else contextlib.nullcontext():
            session.close()
        assert not psutil.pid_exists(session.pid) or ended(session.pid)


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
def test_an_episode_that_isnt_replayable_is_never_executed_again(client, tmp_path, signum):
    with client.open(tiny("Draws")) as session:
        play(session, 1, [("note", str(tmp_path / "effects"))])
        os.kill(session.pid, signum)
        wait_until(lambda: ended(session.pid))
        with pytest.raises(isolate.WorkerDied, match="isn't replayable") as raised:
            session.step("go")
        assert raised.value.signal == signum
        with pytest.raises(isolate.EpisodeOver):
            session.step("go")
        with pytest.raises(isolate.NotReplayable):
            client.attach(session.episode_id)
        assert session.reset().index == 0
    assert (tmp_path / "effects").read_text() == "x"


@pytest.mark.parametrize("ending", ["close", "reset", "hang", "segfault"])
def test_a_workers_children_and_files_end_with_it(client, ending):
    with client.open(tiny("Holding", {"what": "temporary file"})) as session:
        session.reset()
        children = session.call("spawn")
        folder = wait_until(lambda: psutil.Process(children[0]).environ().get("TMPDIR"))  # once it has started
        assert os.listdir(folder) == ["level"]
        if ending in FAULTS:
            with pytest.raises(isolate.IsolateError):
                session.step(ending, timeout=0.3)
        else:
            getattr(session, ending)()
        wait_until(lambda: all(map(gone, children)))
    wait_until(lambda: not os.path.exists(folder))


def test_the_memory_limit_ends_a_worker_that_passes_it(client):
    with client.open(tiny("Draws", memory_limit=64 << 20)) as session:
        play(session, 1, [("allocate", 32 << 20)])
        with pytest.raises(isolate.WorkerDied, match="memory_limit"):
            session.step(("allocate", 128 << 20))


def test_megabytes_of_output_block_nothing(client):
    with client.open(tiny("Draws")) as session:
        assert len(play(session, 1, [("shout", 8 << 20)] * 3)) == 4
        output = os.readlink(f"/proc/{session.pid}/fd/1")
        wait_until(lambda: os.path.getsize(output) < 1 << 20)


def test_signals_folders_and_loops_are_a_workers_own(client):
    with client.open(tiny("Process")) as one, client.open(tiny("Process")) as other:
        one.reset(), other.reset()
        assert one.step("meddle").observation == ("/", True)
        assert other.step("look").observation == (os.getcwd(), False)


def test_a_dead_template_harms_no_session(client):
    with client.open(tiny("Draws", {"kind": "its own template"})) as session:
        _, undisturbed = play(session, 1, ["go"])
        session.reset(1)
        kill(psutil.Process(session.pid).ppid())
        assert session.step("go").observation == undisturbed[1]
        assert play(session, 1, ["go"])[1] == undisturbed


def test_a_spec_that_cant_boot_is_tried_once(runtime, tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text(f"open({str(tmp_path / 'tries')!r}, 'a').write('x')\nimport os\nos._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(isolate.SpecError, match="exited with code 1"):
        runtime.open("python:broken:Env")
    with runtime.open(tiny("Draws")) as session:
        session.reset()
    assert (tmp_path / "tries").read_text() == "x"


def test_open_waits_for_room_and_then_gives_up():
    with isolate.Runtime(max_sessions=2, capacity_wait=0.2) as runtime:
        one, other = runtime.open(tiny("Draws")), runtime.open(tiny("Draws"))
        other.reset()
        with pytest.raises(isolate.AtCapacity, match="2 sessions"):
            runtime.open(tiny("Draws"))
        with pytest.raises(isolate.AtCapacity):
            other.fork()
        one.close()
        assert other.fork()[0].last.index == 0


def test_prebuild_builds_once_or_says_why_it_cant(client):
    with (
        client.open(tiny("DrawingConstructor", prebuild=True)) as once,
        client.open(tiny("DrawingConstructor")) as each,
    ):
        assert {once.reset(seed).observation["extra"] for seed in (0, 1)} == {each.reset(0).observation["extra"]}
        assert each.reset(1).observation["extra"] != once.last.observation["extra"]
    with pytest.raises(isolate.SpecError, match="runs the thread"):
        client.open(tiny("Holding", {"what": "thread"}, prebuild=True))


def test_workers_dont_share_a_file_that_was_opened_at_import(runtime, tmp_path, monkeypatch):
    (tmp_path / "reads.py").write_text(
        "from tests.envs import Base\nFILE = open(__file__)\n"
        "class Env(Base):\n    observe = lambda self: FILE.readline()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert {runtime.open("python:reads:Env").reset(1).observation for _ in range(3)} == {
        "from tests.envs import Base\n"
    }


def test_what_is_written_to_a_modules_files_arrives_once(runtime, tmp_path, monkeypatch):
    (tmp_path / "logs.py").write_text(
        "from tests.envs import Base\n"
        "EARLY, LATE = open(__file__ + '.early', 'a'), []\n"
        "EARLY.write('import ')\n"
        "class Env(Base):\n"
        "    observe = lambda self, action='reset': EARLY.write(action + ' ')\n"
        "    def close(self): LATE.append(open(__file__ + '.late', 'a')), LATE[0].write('close ')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with runtime.open("python:logs:Env") as session:
        play(session, 1, ["parent"])
        with session.fork()[0] as fork:
            fork.step("fork")
        session.step("last")
    assert (tmp_path / "logs.py.early").read_text() == "import reset parent fork last "
    assert (tmp_path / "logs.py.late").read_text() == "close " * 3  # `open` built an instance too


def test_the_first_reset_is_built_under_its_seed_and_keeps_an_earlier_set(client):
    with client.open(tiny("CopiesState")) as session:
        assert [session.reset(1234).observation for _ in range(2)] == [0.9664535356921388] * 2
    with client.open(tiny("Draws")) as session:
        session.set("bonus", 10)
        assert [session.reset(1).observation[0] > 10 for _ in range(2)] == [True, False]
