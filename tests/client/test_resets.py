"""What a reset keeps, and what it costs."""

import asyncio
import functools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import isolate
from isolate._client.lowlevel import Driver, wait
from tests.envs import Base, Evaluates
from tests.support import GAMES_RENEW, evaluates, family, kill, module, observed, play, seen, tiny, wait_until

GAME, MOVES = "textarena:2048-v0", ["[up]", "[left]", "[down]"]


@pytest.fixture(scope="module")
def in_a_new_process(runtime):
    with runtime.open(isolate.Spec(GAME, renew=False)) as session:
        pids = {session.reset(seed) and session.pid for seed in range(3)}
        assert len(pids) == 3
        return play(session, 2, MOVES)


@pytest.mark.parametrize("earlier", ["played", "raised", "was forked", "had its state set", "was reached into"])
def test_a_renewed_episode_equals_a_new_process_after_one_that(client, in_a_new_process, earlier):
    with client.open(GAME) as session:
        play(session, 1, MOVES)
        pid = session.pid
        if earlier == "raised":
            with pytest.raises(isolate.EnvError):
                session.step(None)
        elif earlier == "was forked":
            with session.fork()[0] as fork:
                assert play(fork, 2, MOVES) == in_a_new_process
        elif earlier == "had its state set":
            session.set("state.error_allowance", 99)
        elif earlier == "was reached into":
            session.set("state.role_mapping.-1", "A default argument, which every copy shares")
        assert play(session, 2, MOVES) == in_a_new_process
        assert (session.pid == pid) == (GAMES_RENEW and earlier != "was reached into")


def test_a_renewed_episode_is_listed_recovered_and_attached_like_any_other(client, in_a_new_process):
    with client.open(GAME) as session, client.open(GAME) as other:
        earlier = play(session, 1, MOVES) and session.episode_id
        play(session, 2, MOVES[:1])
        (row,) = (row for row in client.episodes() if row.pid == session.pid)
        assert (row.episode_id, row.seed, row.steps) == (session.episode_id, 2, 1) and earlier != row.episode_id
        with pytest.raises(isolate.UnknownEpisode):
            client.attach(earlier)
        play(session, 2, MOVES[:1])
        with pytest.raises(isolate.EpisodeExists):
            other.reset(1, session.episode_id)
        kill(session.pid)
        assert seen(session.step(MOVES[1])) == in_a_new_process[2]
        play(session, 2, MOVES[:2])
        with client.attach(session.episode_id) as holder:
            assert seen(holder.step(MOVES[2])) == in_a_new_process[3] and play(holder, 2, MOVES) == in_a_new_process


def test_a_kept_workers_reset_needs_no_broker_and_each_has_a_journal(tmp_path):
    with isolate.Runtime(tmp_path) as runtime:
        renewed, continued = (runtime.open(tiny("Draws", **{option: True})) for option in ("renew", "reuse_worker"))
        renewed.reset(), continued.reset()
        os.kill(pid := runtime.broker_pid, signal.SIGSTOP)
        try:
            journals = {
                session.reset(seed) and session.journal for seed in range(5) for session in (renewed, continued)
            }
        finally:
            os.kill(pid, signal.SIGCONT)
        assert sum(path.exists() for path in journals) == 5 + 1
        assert {row.episode_id for row in runtime.episodes()} == {renewed.episode_id, continued.episode_id}


def test_renewal_on_the_users_word_builds_under_each_seed_and_stops_at_a_thread(client):
    with client.open(evaluates("level", "level = random.random()", renew=True)) as session:
        first, pid = observed(session, 1), session.pid
        assert observed(session, 2) != first == observed(session, 1) and session.pid == pid
        session.step("threading.Thread(target=time.sleep, args=(600,), daemon=True).start()")
        assert observed(session, 1) == first and session.pid != pid


def test_a_prebuilt_environment_that_isnt_known_is_never_copied_by_a_pickle(runtime):
    setup = "import numpy; self.grid = numpy.zeros((1, 1)); self.row = self.grid[0]; self.own = random.Random()"
    show = "self.row.fill(2) or (self.grid.sum(), self.own.random())"
    with runtime.open(evaluates(show, setup, renew=True, prebuild=True)) as session:
        first, other, again = (session.reset(seed).observation for seed in (1, 2, 1))
    assert first == again != other and first[0] == 2


def test_a_renewal_that_is_repeated_is_executed_again(runtime, tmp_path):
    with runtime.open(evaluates(f"open({str(tmp_path / 'level')!r}).read()", renew=True)) as session:
        for text in "abc":
            (tmp_path / "level").write_text(text)
            assert session.reset(1, "same").observation == text


def test_reset_many_answers_each_pair_in_order(client):
    async def awaited():
        aio = isolate.aio.Client(client._pool)
        async with await aio.open(tiny("Draws")) as one, await aio.open(GAME) as other:
            return await aio.reset_many([(one, 1), (other, 2), (one, -1), (one, 3)])

    with client.open(tiny("Draws")) as one, client.open(GAME) as other:
        for results in (client.reset_many([(one, 1), (other, 2), (one, -1), (one, 3)]), asyncio.run(awaited())):
            assert isinstance(results.pop(2), isolate.SeedError) and [step.seed for step in results] == [1, 2, 3]
        assert client.reset_many([(one, None)], level=2)[0].info == {"level": 2}


@pytest.mark.parametrize("replayable", [True, False])
@pytest.mark.parametrize("reset_first", [True, False])
def test_a_setting_outlives_its_idle_worker(client, replayable, reset_first):
    with client.open(tiny("Draws", replayable=replayable, prebuild=True)) as session:
        if reset_first:
            session.reset(1)
        wait(session, Driver.set, "bonus", 10, lasting=True)
        kill(session.pid)
        assert session.reset(1).observation[0] > 10


def test_close_during_a_fork_is_the_end_of_the_episode(runtime):
    def fork_until_refused(session, begun):
        while True:
            session.fork(2), begun.set()

    with ThreadPoolExecutor() as pool:
        for _ in range(12):
            with runtime.open(tiny("Draws", replayable=True)) as session:
                session.reset()
                forking = pool.submit(fork_until_refused, session, begun := threading.Event())
                begun.wait(60)
            assert type(forking.exception()) is isolate.EpisodeOver


def test_a_step_that_ends_as_its_deadline_is_noticed_is_the_one_to_time_out(runtime):
    """The step is marked as the supervisor marks a late one just before it kills, and then ends at once."""
    setup = """def end_when_noticed():
        frame = sys._getframe()
        while "status" not in frame.f_locals:
            frame = frame.f_back
        status = frame.f_locals["status"]
        status[KILL_PENDING] = status[DEADLINE]"""
    setup += "\nfrom isolate._protocol.status_table import KILL_PENDING, DEADLINE"
    with runtime.open(evaluates(setup=setup, replayable=True)) as session:
        session.reset(1)
        with pytest.raises(isolate.StepTimeout, match="stands at step 0"):
            session.step("end_when_noticed()", timeout=0.5)
        assert session.step("go").index == 1


def test_each_task_of_a_data_set_costs_one_worker_and_no_import(tmp_path, monkeypatch):
    source = "open(__file__ + '.imports', 'a').write('x')\nEnv = Evaluates"
    with isolate.Runtime() as runtime:
        target = module(tmp_path, monkeypatch, source)
        sessions = [runtime.open(isolate.Spec(target, {"show": str(task)})) for task in range(10)]
        assert [step.observation for step in runtime.reset_many((each, 1) for each in sessions)] == list(range(10))
        wait_until(lambda: len(family(runtime.broker_pid)) == 10 + 4)  # and the broker, two templates and a spare
    assert (tmp_path / "written.py.imports").read_text() == "x"


def test_functions_that_differ_in_a_number_share_an_import_and_keep_their_numbers(runtime):
    def make(rank):
        return lambda: __import__("tests.envs").envs.Evaluates(str(rank))

    sessions = [runtime.open(make(rank)) for rank in range(3)]
    assert [session.reset().observation for session in sessions] == [0, 1, 2]
    assert len({session.step("os.getppid()").observation for session in sessions}) == 1


def test_a_large_argument_crosses_to_every_client(client):
    with client.open(evaluates("len(self.show)" + " " * 100_000, replayable=True)) as session:
        assert session.reset().observation == 100_014 and session.journal.stat().st_size < 10_000
        kill(session.pid)
        assert session.step("go").observation == 100_014


def test_a_large_argument_that_is_removed_while_its_session_waits_for_room_is_sent_again(tmp_path):
    with isolate.Runtime(tmp_path, 1, capacity_wait=60) as runtime, ThreadPoolExecutor() as pool:
        first = runtime.open(evaluates())
        waiting = pool.submit(runtime.open, evaluates("7" + " " * 10**6))
        (argument,) = wait_until(lambda: [path for path in tmp_path.glob("arguments/*") if not path.suffix])
        first.reset(), runtime.episodes()  # in which time the request follows its argument
        argument.unlink(missing_ok=True)
        first.close()
        assert waiting.result().reset().observation == 7


def test_a_large_argument_is_stored_once_and_kept_for_as_long_as_a_journal_needs_it(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(evaluates("7" + " " * 10**6, replayable=True)) as session:
        journals = [session.reset(seed, f"e{seed}") and session.journal for seed in range(3)]
    (argument,) = (tmp_path / "arguments").iterdir()
    for path in (argument, *journals[:2]):
        os.utime(path, (0, 0))
    with isolate.Runtime(tmp_path, keep_seconds=86_400) as runtime:
        wait_until(lambda: not any(path.exists() for path in journals[:2]))
    with isolate.Runtime(tmp_path) as runtime, runtime.attach("e2") as session:
        assert session.step("go").observation == session.reset(1, "e2").observation == 7
    for path in (argument, *(tmp_path / "journals").iterdir()):
        os.utime(path, (0, 0))
    with isolate.Runtime(tmp_path, keep_seconds=86_400):
        wait_until(lambda: not argument.exists())


@pytest.mark.parametrize(
    ("change", "shown", "kept"),
    [
        ("os.chdir('/')", "os.getcwd()", True),
        ("os.environ.update(LEFT='1')", "os.environ.get('LEFT')", True),
        ("sys.path.append('left')", "'left' in sys.path", True),
        ("os.umask(0o77)", "os.umask(0o22)", False),
        ("signal.signal(signal.SIGUSR1, print) and None", "signal.getsignal(signal.SIGUSR1) == print", False),
        ("signal.alarm(900)", "signal.alarm(0)", False),
        ("sys.setrecursionlimit(77_777)", "sys.getrecursionlimit()", False),
        ("np.seterr(all='raise')", "np.geterr()", False),
    ],
)
def test_no_state_of_the_process_reaches_a_renewed_episode(runtime, change, shown, kept):
    with runtime.open(evaluates(shown, renew=True)) as session:
        first, pid = session.reset(1).observation, session.pid
        session.step(change)
        assert (session.reset(1).observation, session.pid == pid) == (first, kept)


def test_a_renewal_finalises_the_old_environment_first_and_shares_no_argument_with_it(runtime, tmp_path):
    class Tidy(Base):
        def __init__(self, deck):
            self.deck = deck
            (tmp_path / "desk").touch()

        def observe(self, action=None):
            return self.deck.pop(), (tmp_path / "desk").exists()

        def __del__(self):
            (tmp_path / "desk").unlink(missing_ok=True)

    with runtime.open(isolate.Spec(functools.partial(Tidy, [1, 2, 3]), renew=True)) as session:
        assert len(
            {(session.reset(1).observation, session.pid) for _ in range(3)}
        ) == 1 and session.last.observation == (3, True)


def test_functions_that_differ_in_a_string_share_their_template():
    def for_task(name):
        return lambda: Evaluates(repr(name))

    with isolate.Runtime() as runtime:
        sessions = [runtime.open(for_task(f"task {number}")) for number in range(8)]
        assert [each.reset(1).observation for each in sessions] == [f"task {number}" for number in range(8)]
        assert len({psutil.Process(each.pid).ppid() for each in sessions}) == 1


def test_a_prebuilt_episode_replays(tmp_path):
    with isolate.Runtime(tmp_path) as runtime:
        first = runtime.open(tiny("DrawingConstructor", prebuild=True, replayable=True)).reset(7).observation
    assert next(next(isolate.read_run(tmp_path)).transcript()).observation == first
