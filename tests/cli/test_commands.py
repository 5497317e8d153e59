import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import isolate
from bench.offline import offline
from isolate import _journal as journal
from isolate._protocol import messages as protocol
from tests.support import ROOT, command, needs_namespaces, play, tiny

(FIXTURE,) = (ROOT / "tests" / "fixtures" / "state-v1" / "journals").iterdir()


@pytest.mark.full
def test_run_shows_agreement_and_reads_actions_as_people_save_them(tmp_path):
    (tmp_path / "clean").write_text("1\n0\n")
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf 1 \r\n\r\n0\r\n\r\n")
    words = ("run", "gym:CartPole-v1", "--json", "--actions")
    runs = [
        json.loads(command(*words, tmp_path / name, "--seed", seed).stdout)
        for name, seed in (("clean", 1), ("saved", 1), ("clean", 2))
    ]
    digests = [run["sessions"][0]["digest"] for run in runs]
    assert digests[0] == digests[1] != digests[2] and all(run["agree"] for run in runs)
    assert [(row["steps"], row["reward"]) for row in runs[0]["sessions"]] == [(2, 2.0)] * 4


def test_a_runs_journal_has_its_actions_and_nothing_of_the_policy_that_chose_them(tmp_path):
    run = command("run", "python:tests.envs:Draws", "--sessions", 1, "--steps", 12, "--state-dir", tmp_path, "--json")
    with journal.Reader(json.loads(run.stdout)["sessions"][0]["journal"]) as reader:
        reset, *steps = (record.call for record in reader)
    assert [type(call) for call in (reset, *steps)] == [protocol.Reset] + [protocol.StepCall] * 12
    assert {bytes(call.action) for call in steps} == {b"\0", b"\1"}


def test_run_says_no_when_sessions_differ_and_why_it_cant_run():
    differing, missing = (
        command("run", "python:tests.envs:Uuid"),
        command("run", "gym:CartPole-v1", "--actions", "none"),
    )
    assert differing.returncode == 1 and "The sessions differ" in differing.stdout
    assert missing.returncode == 2 and "'none' can't be read" in missing.stderr and "Traceback" not in missing.stderr


@pytest.mark.full
@needs_namespaces
def test_run_with_no_network_says_how_to_get_missing_data(tmp_path):
    words = offline(sys.executable, "-m", "isolate", "run", "textarena:SpellingBee-v0")
    done = subprocess.run(
        words, env={**os.environ, "NLTK_DATA": str(tmp_path), "HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 2 and "python -m nltk.downloader words" in done.stderr


@pytest.mark.full
def test_with_the_data_present_no_network_call_is_made(runtime, tmp_path):
    with runtime.open("textarena:SpellingBee-v0"):  # which fetches the data, on a machine that lacks it
        pass
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def hook(event, args):\n"
        "    if event in ('urllib.Request', 'socket.getaddrinfo', 'socket.gethostbyname'): raise SystemExit(event)\n"
        "sys.addaudithook(hook)\n"
    )
    with runtime.open(isolate.Spec("textarena:SpellingBee-v0", environ={"PYTHONPATH": str(tmp_path)})) as session:
        assert "Spelling Bee" in session.reset().observation


@pytest.mark.full
def test_check_has_three_exit_codes_and_takes_patterns():
    assert command("check", "python:tests.envs:Clock", "--steps", 2).returncode == 1
    assert command("check", "python:tests.envs:Nothing").returncode == 2
    done = command("check", "--seeds", 1, 2, "gym:CartPole-v?", "--json", "--steps", 3)
    assert done.returncode == 0
    assert [(row["target"], row["seeds"], row["alone"]) for row in json.loads(done.stdout)] == [
        (f"gym:CartPole-v{n}", [1, 2], True) for n in (0, 1)
    ]


def test_replay_shows_and_verifies_a_journal_of_format_1():
    shown = command("replay", FIXTURE)
    assert shown.returncode == 0 and "step 1: action='go' -> reward 1.0" in shown.stdout and "Verified" in shown.stdout
    data = json.loads(command("replay", FIXTURE, "--json", "--until", 1).stdout)
    assert (data["verified"], data["episode_id"], data["seed"], len(data["calls"])) == (True, "format-1", 1234, 2)
    assert data["calls"][1]["observation"][0] == 0.4407325991753527
    assert command("replay", ROOT / "LICENSE").returncode == 2


def test_replay_reports_a_divergence_and_wont_execute_what_isnt_replayable(runtime, tmp_path):
    (file := tmp_path / "file").write_text("before")
    with runtime.open(tiny("Drifts", {"path": str(file)})) as session:
        play(session, 1, ["go", "read"])
        file.write_text("after")
        refused, forced = command("replay", session.journal), command("replay", session.journal, "--force")
    assert refused.returncode == 2 and "--force" in refused.stderr
    assert forced.returncode == 1 and re.search("step 2.*info differs", forced.stdout)


def test_a_crash_names_a_command_that_reproduces_it_after_the_runtime_is_gone():
    with isolate.Runtime() as runtime, runtime.open(tiny("Draws", replayable=True)) as session:
        with pytest.raises(isolate.WorkerDied) as raised:
            play(session, 1, ["go", "segfault"])
        session.step("go")
    words = shlex.split(re.search("isolate (replay .*)", str(raised.value))[1])
    again = command(*words)
    assert again.returncode == 1 and "SIGSEGV" in again.stdout and "action='segfault'" in again.stdout
    debugged = command(*words, "--until", 2, "--pdb", input="p action\nq\n")
    assert "envs.py" in debugged.stdout and "'segfault'" in debugged.stdout


def test_bench_measures_a_users_environment():
    result = json.loads(
        command("bench", "python:tests.envs:Draws", "--sessions", 2, "--seconds", 0.05, "--json").stdout
    )
    assert result["episode_steps"] == 200 and result["steps_per_second"] > 0 and result["in_process"]["step_ms"] > 0
    assert result["step_ms"]["p50"] <= result["step_ms"]["p99"]
