"""The standalone broker: addresses, settings, leases, restarts, and what an operator sees."""

import json
import os
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import isolate
from isolate._files import settings
from tests.support import (
    EVERYTHING,
    Served,
    command,
    ended,
    evaluates,
    family,
    free_port,
    play,
    script,
    seen,
    started,
    tiny,
    wait_until,
)

DRAWS = tiny("Draws", replayable=True)


def test_with_no_arguments_clients_and_ps_find_it_and_a_second_is_refused(short_tmp, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(short_tmp))
    monkeypatch.setenv("TMPDIR", str(short_tmp))
    with Served(bind="") as served, isolate.connect() as client, client.open(DRAWS) as session:
        play(session, 1, ["go"], episode_id="[red]\x1b[2J\nid")
        (row,) = json.loads(command("ps", "--json").stdout)
        assert (row["episode_id"], row["steps"], row["state"]) == (session.episode_id, 1, "idle") and row["memory"] > 0
        assert "[red]\\x1b[2J\\nid" in command("ps").stdout
        with started("-m", "isolate", "ps", "--watch", "--json") as watcher:
            assert json.loads(watcher.stdout.readline())[0]["steps"] == 1
            session.step("go")
            wait_until(lambda: json.loads(watcher.stdout.readline())[0]["steps"] == 2)
        second = command("serve")
        assert second.returncode == 2 and "Another broker" in second.stderr and session.step("go").index == 3
        assert session.episode_id in [json.loads(line).get("episode_id") for line in served.log.splitlines()]
        pids = family(served.process.pid)
    assert all(map(ended, pids)) and [path.name for path in short_tmp.rglob("*")] == [f"isolate-{os.getuid()}"]


def test_a_broker_that_is_slow_to_stop_leaves_no_socket_or_lock(short_tmp):
    slow = evaluates(setup="self.close = lambda: time.sleep(1.5)")
    with Served(bind=f"ipc://{short_tmp}/broker") as served, isolate.connect(served.address) as client:
        session = client.open(slow)
        served.process.terminate()
        assert served.process.wait(60) == 0 and ended(session.pid) and list(short_tmp.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max_session = 3", "Did you mean `max_sessions`"),
        ("lease = 'long'", "`lease`: Expected `float`"),
        ("bind = 'localhost:1'", "`bind`.*not an address"),
        ("bind = 'tcp://0.0.0.0:1'", "--insecure"),
        ("keys = 'nowhere'", "`keys`"),
        ("[specs.a]\ntarget = 'x:y'\nstep_timeout = -1", "`specs.a.step_timeout`"),
        ("allow = 'Wordle-v0'", "`allow`.*matches no target"),
        ("state_dir = ''", "`state_dir` is empty"),
        ("allow = [", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_reported_with_its_key(tmp_path, text, said):
    (tmp_path / "broker.toml").write_text(text)
    with pytest.raises(isolate.ConfigError, match=said):
        settings.load(str(tmp_path / "broker.toml"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "broker.toml").write_bytes('\r\n  lease = 5  \r\n\r\nallow = " gym:* "\r\n'.encode(encoding))
    assert settings.load(str(tmp_path / "broker.toml")) == settings.Settings(lease=5, allow=["gym:*"])


def test_a_named_spec_that_cant_be_built_stops_the_start(tmp_path):
    (tmp_path / "broker.toml").write_text("[specs.bad]\ntarget = 'python:tests.envs:Draws'\nkwargs = {typo = 1}")
    done = command("serve", "--config", tmp_path / "broker.toml", "--bind", f"tcp://127.0.0.1:{free_port()}")
    assert done.returncode == 2 and "`specs.bad`" in done.stderr


def test_a_thinking_client_keeps_its_sessions_and_a_vanished_one_gives_its_slot_back():
    source = """
        import isolate, sys
        client = isolate.connect(sys.argv[1])
        session = client.open(isolate.Spec("python:tests.envs:Draws", replayable=True))
        session.reset(1, "left"), session.step("go")
        print(session.pid)
        sum(range(10**15))  # thinking, with the GIL held
    """
    flags = (*EVERYTHING, "--lease", 3, "--max-sessions", 1, "--capacity-wait", 9)
    with Served(*flags) as served, script(source, served.address) as trainer, isolate.connect(served.address) as client:
        pid = int(trainer.stdout.readline())
        with pytest.raises(isolate.AtCapacity):  # three leases go by
            client.open(DRAWS)
        assert not ended(pid)
        trainer.send_signal(signal.SIGSTOP)
        wait_until(lambda: ended(pid))
        assert client.attach("left").step("go").index == 2
        trainer.kill()


def test_a_client_at_its_share_gets_room_when_its_episode_is_attached_elsewhere(tmp_path):
    (config := tmp_path / "isolate.toml").write_text("max_sessions_per_client = 1\ncapacity_wait = 60")
    with Served(*EVERYTHING, "--config", config) as served, ThreadPoolExecutor() as pool:  # noqa: SIM117
        with isolate.connect(served.address) as giver, isolate.connect(served.address) as taker:
            (held := giver.open(DRAWS)).reset(1, "moving")
            more = pool.submit(giver.open, DRAWS)
            wait_until(lambda: giver._pool._connection._unanswered and giver.episodes())
            with taker.attach(held.episode_id):
                assert more.result(30).reset().index == 0


def test_a_freed_slot_goes_to_the_client_that_has_least():
    with Served(*EVERYTHING, "--max-sessions", 2, "--capacity-wait", 60) as served, ThreadPoolExecutor() as pool:  # noqa: SIM117
        with isolate.connect(served.address) as greedy, isolate.connect(served.address) as modest:
            held = [greedy.open(DRAWS) for _ in range(2)]
            more = pool.submit(greedy.open, DRAWS)
            wait_until(lambda: greedy._pool._connection._unanswered)
            one = pool.submit(modest.open, DRAWS)
            wait_until(lambda: modest._pool._connection._unanswered and modest.episodes() == [])
            held[0].close()
            assert one.result().reset().index == 0 and not more.done()
            held[1].close()
            assert more.result().reset().index == 0


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_clients_go_on_across_a_kill_and_a_restart(tmp_path, short_tmp, transport):
    bind = f"ipc://{short_tmp}/broker" if transport == "ipc" else None
    with (
        Served(*EVERYTHING, "--state-dir", tmp_path / "state", bind=bind, env={"TMPDIR": str(short_tmp)}) as served,
        isolate.connect(served.address, timeout=120) as patient,
        isolate.connect(served.address, timeout=4.5) as hasty,
        ThreadPoolExecutor() as pool,
    ):
        busy, idle = patient.open(DRAWS), hasty.open(DRAWS)
        undisturbed = play(busy, 1, ["go"] * 3)
        play(busy, 1, ["go"]), play(idle, 1, ["go"])
        stepping = pool.submit(busy.step, ("hold", str(tmp_path)))
        wait_until((tmp_path / "begun").exists)
        served.process.kill(), wait_until(lambda: ended(idle.pid) and ended(busy.pid))
        with pytest.raises(isolate.BrokerUnavailable, match=r"4\.5 s"):
            idle.step("go")
        (tmp_path / "go").touch()
        served.start()
        assert [seen(stepping.result()), seen(busy.step("go"))] == undisturbed[2:]
        assert seen(idle.step("go")) == undisturbed[2]


def test_sigterm_lets_a_step_finish_and_doesnt_wait_for_a_hung_one(tmp_path):
    (tmp_path / "broker.toml").write_text("drain = 8")
    with Served(*EVERYTHING, "--config", tmp_path / "broker.toml") as served, ThreadPoolExecutor() as pool:  # noqa: SIM117
        with isolate.connect(served.address, timeout=5) as client:
            sessions = [client.open(DRAWS) for _ in range(2)]
            actions = [("hold", str(tmp_path)), "hang"]
            steps = [
                session.reset() and pool.submit(session.step, action)
                for session, action in zip(sessions, actions, strict=True)
            ]
            wait_until(lambda: [episode.state for episode in client.episodes()] == ["busy"] * 2)
            pids = family(served.process.pid)
            served.process.terminate()
            wait_until(lambda: "draining" in served.log)
            (tmp_path / "go").touch()
            assert steps[0].result().index == 1 and served.process.wait(60) == 0 and all(map(ended, pids))
            assert isinstance(steps[1].exception(), isolate.BrokerUnavailable)


def as_from_a_terminal():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it is ignored, and a broker rightly leaves it so


def test_a_log_that_nobody_reads_stops_neither_sessions_nor_the_exit(short_tmp):
    address = f"ipc://{short_tmp}/broker"
    with started(
        "-m", "isolate", "serve", "--bind", address, stderr=subprocess.PIPE, preexec_fn=as_from_a_terminal
    ) as broker:
        broker.stdout.readline()
        with isolate.connect(address) as client, client.open(tiny("Echo", reuse_worker=True)) as session:
            for _ in range(200):  # three times what a pipe holds
                session.reset(1, "x" * 1000)
        broker.send_signal(signal.SIGHUP)
        assert broker.wait(30) == 0


def test_metrics_count_what_happened_and_idle_templates_expire(tmp_path):
    (tmp_path / "broker.toml").write_text("template_idle = 0.2")
    flags = ("--allow", DRAWS.target, "--metrics", port := free_port(), "--config", tmp_path / "broker.toml")

    def fetch(path):
        return (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"http://127.0.0.1:{port}/{path}")
            .read()
            .decode()
        )

    with Served(*flags) as served, isolate.connect(served.address) as client:
        with client.open(DRAWS) as session:
            play(session, 1, ["go"])
            assert [type(result) for result in client.step_many([(session, "segfault"), (session, "go")])] == [
                isolate.WorkerDied,
                isolate.Step,
            ]
            with pytest.raises(isolate.NotAllowed):
                session.get("bonus")
            metrics = dict(line.rsplit(" ", 1) for line in fetch("metrics").splitlines() if line.startswith("isolate_"))
        names = [
            'sessions{state="idle"}',
            'deaths_total{cause="signal"}',
            "replays_total",
            'refusals_total{kind="NotAllowed"}',
        ]
        assert [metrics[f"isolate_{name}"] for name in (*names, "reset_seconds_count", "step_seconds_count")] == [
            "1.0"
        ] * 5 + ["2.0"]
        assert fetch("health") == "ok\n"
        wait_until(lambda: len(family(served.process.pid)) == 1)


def test_connecting_to_nothing_fails_soon_and_says_where():
    with pytest.raises(isolate.BrokerUnavailable, match=r"127\.0\.0\.1.*isolate serve"):
        isolate.connect(f"tcp://127.0.0.1:{free_port()}", timeout=0.3)
