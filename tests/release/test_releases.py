"""What each release printed and stored. Each fixture was made by that release, and is never made again."""

import json
import re
import shutil

import pytest

import isolate
from tests.support import ROOT, Served, command, kill, started


@pytest.fixture(scope="module", params=["f5dbda1", "07fafbb", "e64575b"])
def release(request):
    return ROOT / "tests" / "fixtures" / request.param


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    return shutil.copytree(release / "broker", tmp_path_factory.mktemp("release") / "broker")


@pytest.fixture(scope="module")
def served(folder):
    with Served("--config", folder / "broker.toml") as served:
        yield served


def test_its_program_prints_the_same(release):
    with started("-P", ROOT / "tests" / "release" / f"program_{release.name}.py") as program:
        printed = (release / "printed.txt").read_text()
        if release.name == "e64575b":  # the changelog has both: a game of several has no one reward, and a key is a tag
            printed = re.sub(r"(?m)^(\d \{'group': \d} \d) \d\.0", r"\1 None", printed).replace(
                "1 {} 1", "1 {'key': 'a'} 1"
            )
        assert program.stdout.read() == printed


def test_a_run_with_branches_a_crash_and_external_results_reads_as_it_did():
    release = ROOT / "tests" / "fixtures" / "e64575b"
    rows = [
        [e.episode_id, e.parent, e.tags, e.steps, e.reward, e.outcome, len(e.crashes), len(list(e.transcript()))]
        for e in isolate.read_run(release / "broker" / "state")
    ]
    assert sorted(rows) == [json.loads(line) for line in (release / "episodes.jsonl").read_text().splitlines()]


def test_its_config_keys_and_journals_open_and_the_episodes_go_on(release, served, folder):
    lines = [line.split(" ", 2) for line in (release / "next-steps.txt").read_text().splitlines()]
    assert {line[0] for line in lines} <= {episode.episode_id for episode in isolate.read_run(folder / "state")}
    with isolate.connect(served.address, folder / "keys" / "trainer.key") as client:
        for episode_id, action, observed in lines:
            with client.attach(episode_id) as session, session.fork()[0] as fork:
                kill(session.pid)  # so the journal is replayed a second time, as this release has rewritten it
                for each in (session, fork):
                    assert ascii(each.step(action).observation)[-120:] == observed
                assert command("replay", fork.journal).returncode == 0
    for crash in (release / "broker" / "state").glob("crashes/*"):
        assert "SIGSEGV" in command("replay", crash).stdout
