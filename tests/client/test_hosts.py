"""The runtime, in the kinds of process that host it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import isolate
from tests import envs
from tests.support import ended, family, play, script, started, tiny, wait_until

BUSY_HOST = """
    import isolate, signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    runtime = isolate.Runtime()
    session = runtime.open("python:tests.envs:Draws")
    session.reset()
    session.call("spawn")
    print(runtime.broker_pid)
    session.step("hang")
"""


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_nothing_stays_when_the_host_ends(short_tmp, signum):
    with script(BUSY_HOST, env={"TMPDIR": str(short_tmp)}, start_new_session=True) as host:
        pids = family(int(host.stdout.readline()))
        assert len(pids) >= 6 and os.listdir(short_tmp)
        os.killpg(host.pid, signum)
        wait_until(lambda: all(map(ended, pids)) and not os.listdir(short_tmp))


@pytest.mark.full
def test_a_host_that_closes_nothing_exits_in_silence():
    source = """
        import gc, isolate
        envs = isolate.gym.make_vec("CartPole-v1", 2)
        envs.reset(seed=0)
        gc.freeze()  # so that its sessions outlive the modules
        keep = lambda: envs
    """
    with script(source, stderr=subprocess.STDOUT) as host:
        assert (host.stdout.read(), host.wait()) == ("", 0)


def test_a_busy_worker_ends_with_a_killed_broker_and_the_next_runtime_sweeps_up(short_tmp):
    environ = {"TMPDIR": str(short_tmp)}
    with script(BUSY_HOST.replace('session.call("spawn")', ""), env=environ) as host:
        pids = family(int(host.stdout.readline()))
        host.send_signal(signal.SIGSTOP)
        os.kill(pids[0], 9), host.kill()
        wait_until(lambda: all(map(ended, pids)))
    with script("import isolate; isolate.Runtime().close()", env=environ) as host:
        assert host.wait() == 0
    assert os.listdir(short_tmp) == []


def test_a_script_needs_no_guard_and_may_use_its_own_classes_and_its_own_workers_module(tmp_path):
    (tmp_path / "workers.py").write_text("ANSWER = 42")
    (tmp_path / "main.py").write_text(
        "import dataclasses, isolate\n"
        "print('once')\n"
        "@dataclasses.dataclass\n"
        "class Seen:\n    value: int\n"
        "class Env:\n"
        "    def reset(self, seed):\n        import workers\n        return Seen(workers.ANSWER), {}\n"
        "    def step(self, action):\n        return action, 0, False, False, {}\n"
        "with isolate.Runtime() as runtime, runtime.open(lambda: Env()) as session:\n"
        "    print(session.reset().observation == Seen(42), session.step(Seen(1)).observation == Seen(1))\n"
    )
    with started(tmp_path / "main.py") as host:
        assert host.stdout.read() == "once\nTrue True\n"


def test_a_fork_of_the_host_has_sessions_of_its_own_and_leaves_the_parents_alone():
    source = """
        import isolate, os, sys
        with isolate.Runtime() as runtime, runtime.open("python:tests.envs:Draws") as session:
            first = session.reset(1).observation
            if os.fork() == 0:
                try:
                    session.step("go")
                except isolate.EpisodeOver as error:
                    print("parent" in str(error))
                for client in (runtime, isolate.Runtime()):
                    print(client.open("python:tests.envs:Draws").reset(1).observation == first)
                sys.exit()
            os.wait()
            print(session.step("go").index)
    """
    with script(source) as host:
        assert host.stdout.read().split() == ["True", "True", "True", "1"]


def test_runtimes_start_at_once_from_threads_that_then_end_and_agree_on_set_order():
    with ThreadPoolExecutor(3) as pool:
        runtimes = list(pool.map(lambda _: isolate.Runtime(), range(3)))
    with contextlib.ExitStack() as stack:
        episodes = [play(stack.enter_context(each).open(tiny("HashOrder")), 1, ["go"]) for each in runtimes]
        assert len({each.address for each in runtimes}) == 3
    assert episodes[0] == episodes[1] == episodes[2]


def test_a_lock_held_in_the_host_is_not_held_in_a_worker(runtime):
    with envs.LOCK, runtime.open(tiny("Echo")) as session:
        session.reset()
        assert session.step("eval:LOCK.acquire(timeout=5)").observation is True


def test_an_interrupted_step_doesnt_answer_the_next_one(runtime, tmp_path):
    def interrupt(*_):
        (tmp_path / "go").touch()
        raise KeyboardInterrupt

    def ring():
        wait_until((tmp_path / "begun").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    with runtime.open(tiny("Draws")) as session, ThreadPoolExecutor() as pool:
        undisturbed = play(session, 1, ["go", "go"])
        session.reset(1)
        pool.submit(ring)
        with pytest.raises(KeyboardInterrupt):
            session.step(("hold", str(tmp_path)))
        assert session.step("go").observation == undisturbed[2][1]
    signal.signal(signal.SIGUSR1, previous)


def test_the_asyncio_runtime_and_connect_reach_one_broker():
    async def main():
        async with isolate.aio.Runtime() as runtime, isolate.aio.connect(runtime.address) as other:
            session = await runtime.open(tiny("Draws"))
            await session.reset(1, "shared")
            assert other.broker_pid == runtime.broker_pid
            assert (await other.attach("shared")).last == session.last
        with pytest.raises(isolate.BrokerUnavailable, match="closed"):
            await runtime.open(tiny("Draws"))
        return runtime.broker_pid

    assert ended(asyncio.run(main()))


@pytest.mark.parametrize(
    "options", [{"step_timeout": 0}, {"memory_limit": 1.5}, {"environ": {"A": 1}}, {"kwargs": []}, {"prebuild": "yes"}]
)
def test_a_spec_names_its_wrong_field(options):
    with pytest.raises(isolate.SpecError, match=next(iter(options))):
        isolate.Spec("gym:CartPole-v1", **options)


def test_a_temporary_folder_made_at_import_is_each_workers_own(runtime):
    spec = tiny("Echo", environ={"FOLDER_AT_IMPORT": "1"})
    with runtime.open(spec) as one, runtime.open(spec) as other:
        assert play(one, 1, ["eval:FOLDER"]) != play(other, 1, ["eval:FOLDER"])
