"""What only a cluster does. test_ray.py runs this file."""

import asyncio
import json
import os
import pickle
import signal

import psutil
import pytest
import ray
from openenv.core.generic_client import GenericEnvClient

import isolate
from tests.integrations.test_openenv import process_serving
from tests.support import command, ended, family, play, script, seen, tiny, wait_until

DRAWS = tiny("Draws", replayable=True)


@pytest.fixture(scope="module")
def undisturbed(runtime):
    with runtime.open(DRAWS) as session:
        return play(session, 1, ["go"] * 3)


def node_of(client, session):
    return next(episode.node for episode in client.episodes() if episode.episode_id == session.episode_id)


def test_sessions_prefer_a_warm_node_then_spread_and_ids_are_unique_and_found_from_anywhere(cluster, undisturbed):
    @ray.remote(num_cpus=0, resources={"far": 0.1})
    def go_on(handle, episode_id):
        with handle.attach(episode_id) as session:
            return session.step("go").observation

    with isolate.ray.Runtime() as client:
        sessions = [client.open(DRAWS) for _ in range(6)]
        assert all(play(each, 1, ["go"], episode_id=f"e{n}") == undisturbed[:2] for n, each in enumerate(sessions))
        nodes = [node_of(client, session) for session in sessions]
        assert nodes[0] == nodes[1] and set(nodes) == client.versions().keys() == {
            n["NodeID"] for n in ray.nodes() if n["Alive"]
        }
        for session in sessions[1:]:
            with pytest.raises(isolate.EpisodeExists):
                session.reset(1, "e0")
        assert len(json.loads(command("ps", "--ray", cluster.address, "--json").stdout)) == 6
        assert ray.get([go_on.remote(client, f"e{n}") for n in (0, 4)]) == [undisturbed[2][1]] * 2
        source = """
            import isolate, sys
            with isolate.ray.Runtime(address=sys.argv[1]) as client:
                print(client.attach("e1").last.index)
        """
        with script(source, cluster.address) as driver:
            assert driver.stdout.read().split()[-1] == "1"
        assert seen(sessions[2].step("go")) == undisturbed[2]
        pids = [session.pid for session in sessions] + family(client.broker_pid)
    wait_until(lambda: all(map(ended, pids)))


def test_a_far_node_takes_callables_and_admits_no_client_without_the_key(cluster, undisturbed):
    async def main():
        async with isolate.ray.Runtime(resources={"far": 1}) as client:
            session = await client.open(lambda: __import__("tests.envs").envs.Draws())
            assert seen(await session.reset(1)) == undisturbed[0]
            assert await ray.remote(num_cpus=0)(lambda handle: handle.versions()).remote(client) == client.versions()
            with pytest.raises(isolate.BrokerUnavailable, match="wants a key"):
                isolate.connect(client.address)

    asyncio.run(main())
    with pytest.raises(isolate.BrokerUnavailable, match="No live node"), isolate.ray.Runtime(labels={"zone": "none"}):
        pass


@pytest.mark.parametrize("shared", [True, False])
def test_a_lost_node(cluster, undisturbed, tmp_path, shared):
    first = cluster.add_node(num_cpus=1, labels={"pool": str(shared)})
    with isolate.ray.Runtime(tmp_path if shared else None, labels={"pool": str(shared)}) as client:
        session, unreplayable = client.open(DRAWS), client.open(tiny("Draws"))
        play(session, 1, ["go"]), unreplayable.reset()
        second = cluster.add_node(num_cpus=1, labels={"pool": str(shared)})
        wait_until(lambda: len(client.versions()) == 2)
        cluster.remove_node(first)
        wait_until(lambda: ended(session.pid))
        if shared:
            assert seen(session.step("go")) == undisturbed[2] and node_of(client, session) == second.node_id
        for lost in [unreplayable] if shared else [unreplayable, session]:
            with pytest.raises(isolate.WorkerDied, match="isn't replayable" if shared else "shared storage"):
                lost.step("go")
            assert play(lost, 1, ["go"]) == undisturbed[:2]
    cluster.remove_node(second)


def test_a_worker_that_was_only_cut_off_cant_write_afterwards(cluster, undisturbed, tmp_path):
    with isolate.ray.Runtime(tmp_path / "state") as client:
        session = client.open(DRAWS)
        play(session, 1, ["go"])
        old_pid, link = session.pid, session._driver.channel.connection
        broker = next(
            process for process in psutil.Process(old_pid).parents() if "embedded.py" in " ".join(process.cmdline())
        )
        run_folder = next(each for each in session.folder.parents if each.name.startswith("isolate-run-"))
        (run_folder / "journals").rename(run_folder / "unswept")  # or else the node's next broker ends that worker
        os.kill(broker.pid, signal.SIGSTOP)  # so its worker lives on, unknown to the rest of the cluster
        try:
            broker.parent().kill()  # Ray's actor on that node, which Ray then reports as lost
            wait_until(lambda: link.lost)
            with client.attach(session.episode_id) as moved:
                before = moved.journal.read_bytes()
                assert not ended(old_pid)
                with pytest.raises(isolate.EpisodeTaken):
                    session.step("go")
                assert moved.journal.read_bytes() == before and seen(moved.step("go")) == undisturbed[2]
        finally:
            os.kill(broker.pid, signal.SIGCONT)


def test_a_stopped_broker_holds_up_no_new_session_and_a_borrowed_handle_ends_with_its_runtime(cluster):
    with isolate.ray.Runtime() as client, pickle.loads(pickle.dumps(client)) as borrowed:
        os.kill(stopped := client.broker_pid, signal.SIGSTOP)
        try:
            session = borrowed.open(DRAWS)
            assert session.reset().index == 0
        finally:
            os.kill(stopped, signal.SIGCONT)
        client.close()
        with pytest.raises(isolate.BrokerUnavailable, match=r"No isolate runtime|no broker"):
            session.step("go")


def test_a_scripts_own_classes_mean_the_same_on_a_far_node_and_runtimes_share_a_connection(cluster):
    source = """
        import dataclasses, enum, isolate, sys
        Move = enum.Enum("Move", "UP DOWN")
        @dataclasses.dataclass
        class Order:
            move: Move
        class Env:
            def reset(self, seed): return 0, {}
            def step(self, action): return action == Order(Move.UP), 0, False, False, {}
        first = isolate.ray.Runtime(address=sys.argv[1])
        with isolate.ray.Runtime(resources={"far": 1}) as client, client.open(Env) as session:
            first.close()
            print("equal:", session.reset(1, "own") and session.step(Order(Move.UP)).observation)
    """
    with script(source, cluster.address) as driver:
        assert "equal: True" in driver.stdout.read()


def test_the_openenv_command_serves_from_the_cluster(cluster):
    words = ["-m", "isolate", "openenv", "textarena:Bandit-v0", "--ray", cluster.address]
    with process_serving(*words) as (url, _), GenericEnvClient(base_url=url).sync() as env:
        assert env.reset(seed=1).observation["prompt"] and not env.step({"message": "[red]"}).done


def test_differing_versions_are_reported(cluster, tmp_path, monkeypatch, caplog):
    (metadata := tmp_path / "numpy-0.1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")
    odd = cluster.add_node(num_cpus=1)
    with isolate.ray.Runtime() as client:
        assert client.versions()[odd.node_id]["numpy"] == "0.1" and "Nodes differ in numpy" in caplog.text
    cluster.remove_node(odd)


def test_a_killed_driver_leaves_no_broker_or_worker(cluster):
    source = """
        import isolate, sys
        client = isolate.ray.Runtime(address=sys.argv[1])
        session = client.open("python:tests.envs:Draws")
        print("broker", client.broker_pid, session.pid)
        input()
    """
    with script(source, cluster.address) as driver:
        _, broker, worker = next(line for line in driver.stdout if line.startswith("broker")).split()
        pids = [*family(int(broker)), int(worker)]
        driver.kill()
        wait_until(lambda: all(map(ended, pids)))
