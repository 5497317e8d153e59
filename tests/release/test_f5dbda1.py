"""What release f5dbda1 printed, stored and sent. Each fixture was made by that release, and is never made again."""

import shutil

import pytest

import isolate
from tests.support import ROOT, Served, command, kill, started

FIXTURES = ROOT / "tests" / "fixtures" / "f5dbda1"
PROGRAM = ROOT / "tests" / "release" / "program.py"
PRINTED = (FIXTURES / "printed.txt").read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(FIXTURES / "broker", tmp_path_factory.mktemp("release") / "broker")


@pytest.fixture(scope="module")
def served(folder):
    with Served("--config", folder / "broker.toml") as served:
        yield served


def test_its_program_prints_the_same():
    with started(PROGRAM) as program:
        assert program.stdout.read() == PRINTED


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_its_client_works_with_this_broker(runtime, served, folder, transport):
    where = [runtime.address] if transport == "ipc" else [served.address, folder / "keys" / "trainer.key"]
    released = {"PYTHONPATH": str(FIXTURES / "client.zip")}
    with started("-P", "-c", "import isolate; print(isolate.__file__)", env=released) as probe:
        assert "client.zip" in probe.stdout.read()
    with started(PROGRAM, *where, env=released) as program:
        assert program.stdout.read() == PRINTED


def test_its_config_keys_and_journals_open_and_the_episodes_go_on(served, folder):
    with isolate.connect(served.address, folder / "keys" / "trainer.key") as client:
        for line in (FIXTURES / "next-steps.txt").read_text().splitlines():
            episode_id, action, observed = line.split(" ", 2)
            with client.attach(episode_id) as session:
                kill(session.pid)  # so the journal is replayed a second time, as this release has rewritten it
                assert ascii(session.step(action).observation)[-120:] == observed
                assert command("replay", session.journal).returncode == 0
