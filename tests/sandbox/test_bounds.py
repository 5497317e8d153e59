"""What a command can't reach. `test_levels.py` runs this again as an ordinary user, on systems that can give less."""

import copy
import os
import sys
from pathlib import Path

import pytest

import isolate
from isolate import session_of
from isolate._spec import Implied
from tests.support import EVERYTHING, Served, free_port, needs_namespaces
from tests.tools import Terminal

LEVEL = os.environ.get("ISOLATE_TEST_LEVEL", "namespaces")
pytestmark = needs_namespaces if LEVEL == "namespaces" else []
CONNECT = f"{sys.executable} -Sc 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])'"


def terminal(runtime, **fields):
    (tool := isolate.isolated(Terminal, runtime=runtime, sandbox=Implied(**fields))()).run("true")
    return tool


def test_a_write_outside_is_private_or_fails_and_the_log_says_what_is_lacking(project, caplog):
    with isolate.Runtime() as runtime:
        one, other = terminal(runtime), terminal(runtime)
        wrote = one.works("echo one > old/note && echo one > ~/new")
        assert wrote == (LEVEL != "landlock") and one.works("echo own > $TMPDIR/note")
        assert other.run("cat old/note") == (project / "old/note").read_text().strip()
    assert (project / "old/note").read_text() == ("one\n" if LEVEL == "neither" else "old")
    assert len([text for text in caplog.messages if "only part of a sandbox" in text]) == (LEVEL != "namespaces")
    assert ("whatever its user can" in caplog.text) == (LEVEL == "neither")


def test_a_command_reads_and_changes_nothing_that_is_hidden_or_anothers(project, tmp_path):
    with isolate.Runtime(tmp_path / "state") as runtime:
        one, other = terminal(runtime, hidden=["answers"]), terminal(runtime)
        other.run("echo others > $TMPDIR/note")
        paths = [project / "answers/key", tmp_path / "home/.ssh/id", session_of(other).folder / "note"]
        paths += [session_of(other).journal, session_of(one).journal]
        assert all(path.stat().st_size for path in paths) and one.run("cat old/note") == "old"
        assert [one.works(f"grep -q . {path}") for path in paths] == [LEVEL == "neither"] * 5
        one.run("".join(f"echo changed >> {path};" for path in paths[:3]))
        assert ["changed" in path.read_text() for path in paths[:3]] == [LEVEL == "neither"] * 3
        assert other.run("cat answers/key").startswith("42")


def test_a_command_reaches_neither_the_broker_nor_another_worker(runtime, project):
    one, other = terminal(runtime), terminal(runtime)
    broker = Path(runtime.address.removeprefix("ipc://"))
    sockets = [broker, *(path for path in broker.parent.glob("*.*") if path.is_socket())]
    assert len(sockets) >= 3 and not any(one.works(f"{CONNECT} {path}") for path in sockets)
    assert other.run("echo alive") == "alive"
    with Served(*EVERYTHING) as served, isolate.connect(served.address) as client:
        port = served.address.rpartition(":")[2]
        assert not terminal(client).works(f"exec 3<>/dev/tcp/127.0.0.1/{port}")
        assert one.works(f"exec 3<>/dev/tcp/127.0.0.1/{port}")


def test_a_command_signals_and_inspects_only_its_own(runtime, project, decoy):
    one = terminal(runtime)
    fork = copy.deepcopy(one) if LEVEL == "namespaces" else terminal(runtime)
    pids = decoy.pid, session_of(fork).pid
    assert one.works("sleep 9 & kill $!") and one.works("setsid sleep 9 & sleep 0.2; kill -- -$!")
    by_descriptor = f"{sys.executable} -Sc 'import os, signal; signal.pidfd_send_signal(os.pidfd_open(%d), 9)'"
    for way in ("kill %d", "kill -9 -- -%d", "prlimit --cpu=0 --pid %d", by_descriptor):
        assert not any(one.works(way % pid) for pid in pids), way
    assert decoy.poll() is None and (fork.run("echo alive"), session_of(fork).pid) == ("alive", pids[1])
    assert ("decoy" in one.run(f"cat /proc/{decoy.pid}/environ")) == (LEVEL == "neither")


def test_a_session_lacks_secret_variables_unless_they_are_kept_and_no_journal_has_them(project, tmp_path, monkeypatch):
    for name in ("MADE_UP_API_KEY", "MADE_UP_TOKEN", "MAX_TOKENS", "GIT_AUTHOR_NAME"):
        monkeypatch.setenv(name, f"value of {name}")
    with isolate.Runtime(tmp_path / "state") as runtime:
        seen = terminal(runtime).run("env; cat /proc/$PPID/environ")
        assert "value of MADE_UP" not in seen and "value of MAX_TOKENS" in seen and "value of GIT_AUTHOR_NAME" in seen
        kept = terminal(runtime, keep=["MADE_UP_TOKEN"])
        assert kept.run("env | grep -c 'value of MADE_UP'") == "1"
        assert b"value of MADE_UP_TOKEN" not in session_of(kept).journal.read_bytes()


def test_a_session_never_takes_anothers_server_for_its_own_and_still_reaches_the_hosts(runtime, project, hosts_port):
    one, other, port = terminal(runtime), terminal(runtime), free_port()
    one.run("cd $TMPDIR; echo one > name"), one.serve(port)
    assert (one.fetch(port, "name"), one.fetch(hosts_port, "name")) == ("one", "the host's")
    with pytest.raises(OSError, match="refused"):
        other.fetch(port, "name")
    session_of(one).close()


def test_a_sandboxed_session_is_restored_forked_and_recovered(runtime, project):
    tool = isolate.isolated(Terminal, runtime=runtime, sandbox=Implied(), replayable=True)()
    tool.run("echo first > $TMPDIR/note")
    point, twin = session_of(tool).snapshot(), copy.deepcopy(tool)
    tool.run("echo second > $TMPDIR/note"), session_of(tool).restore(point), twin.run("echo twin >> $TMPDIR/note")
    with pytest.raises(isolate.WorkerDied):
        tool.run("echo third > $TMPDIR/note; kill -9 $PPID")
    assert (tool.run("cat $TMPDIR/note"), twin.run("cat $TMPDIR/note")) == ("first", "first\ntwin")


def test_one_that_keeps_to_its_memory_forks_live_and_the_fork_has_a_folder(runtime, project):
    (tool := isolate.isolated(Terminal, runtime=runtime, sandbox=Implied())()).evaluate("1")
    assert copy.deepcopy(tool).run("echo own > $TMPDIR/note; cat $TMPDIR/note") == "own"
    assert not tool.works("cat $TMPDIR/note")


def test_what_was_asked_for_is_never_weaker(runtime, project):
    def opens(sandbox):
        try:
            return bool(isolate.isolated(Terminal, runtime=runtime, sandbox=sandbox)().works("true"))
        except isolate.SpecError as error:
            assert "no mount namespaces" in str(error)
            return False

    assert opens(True) == opens(isolate.Sandbox(network="none")) == (LEVEL == "namespaces")
    assert opens(isolate.Sandbox(network="host")) == (LEVEL != "neither")


@pytest.mark.full
def test_an_audit_says_what_is_enforced(runtime, project):
    said = isolate.check(Terminal, [1], calls=["works('true')"], runtime=runtime).sandbox
    assert {"namespaces": "to itself", "landlock": "own folder fails", "neither": "whatever its user"}[LEVEL] in said


def test_what_is_hidden_or_shared_is_so_in_a_private_cwd_too(project):
    with isolate.Runtime() as runtime:
        sandbox = Implied(hidden=["answers"], shared=["old"])
        tool = isolate.isolated(Terminal, runtime=runtime, sandbox=sandbox, private_cwd=project)()
        assert not tool.works("cat answers/key") and tool.works("echo logged > old/log")
    assert (project / "old/log").read_text() == "logged\n" and (project / "answers/key").read_text() == "42"
