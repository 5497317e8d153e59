import copy
import os
import re
import sys

import pytest

import isolate
from isolate._system.ports import listens
from tests.support import ended, free_port, gone, needs_namespaces, wait_until
from tests.tools import Terminal


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "sub").mkdir()
    (shell := isolate.Shell(tmp_path, timeout=20)).run("cd sub; export KEPT='a \"b\"\nc'; NOT_KEPT=1; unset HOME")
    return shell


def is_as_it_was(shell):
    return shell.run('echo "${PWD##*/} $KEPT $NOT_KEPT$HOME"').output == 'sub a "b"\nc \n'


@pytest.mark.parametrize(
    ("command", "output", "exit_code"),
    [
        ("echo out; echo error >&2; echo out; false", "out\nerror\nout\n", 1),
        ("exit 7", "", 7),
        ("set -eux; trap 'echo bye' EXIT", None, 0),
        ("cat; read line", "", 1),
        (r"printf 'a\xff\0b'", "a\ufffd\0b", 0),
        ("if then", None, 2),
        ("echo 'open", None, 2),
        ("kill -9 $$", "", 137),
        ("exec >/dev/null 2>&1; sleep 0.1", "", 0),
        ("echo a\0b", None, 2),
        pytest.param(f"echo {'x' * 300_000} | wc -c", "300001\n", 0, id="long"),
    ],
)
def test_a_command_costs_only_itself(shell, command, output, exit_code):
    done = shell.run(command)
    assert (done.exit_code, done.timed_out) == (exit_code, False) and output in (None, done.output)
    assert is_as_it_was(shell)


def test_a_flood_keeps_its_start_and_its_end_and_says_how_much_was_cut(shell):
    output = shell.run("echo start; head -c 100000000 /dev/zero | tr '\\0' x; echo end", max_output=200).output
    start, cut, end = re.fullmatch(r"(start\nx+)\n\[\.\.\. ([\d,]+) bytes cut \.\.\.\]\n(x+end\n)", output).groups()
    assert len(output) <= 200 and len(start) + int(cut.replace(",", "")) + len(end) == 100_000_010


def test_a_folder_that_is_gone_costs_one_command(shell):
    shell.run("mkdir gone; cd gone; rmdir ../gone")
    assert "is gone" in shell.run("touch misplaced").output and is_as_it_was(shell) and not os.listdir(shell.cwd)


def test_a_timeout_ends_the_command_and_its_children_and_nothing_else(shell, decoy):
    done = shell.run("cd ..; sleep 99 & echo $!; setsid sleep 99 & echo $!; yes > /dev/null", timeout=2)
    assert done.timed_out and [ended(int(pid)) for pid in done.output.split()] == [True, True]
    assert decoy.poll() is None and is_as_it_was(shell)


def test_it_keeps_no_process_so_its_session_forks_live(runtime, tmp_path):
    tool = isolate.isolated(Terminal, runtime=runtime, private_cwd=True)()
    tool.run("export NAME=parent; sleep 99 & (setsid sleep 99 &)")
    assert copy.deepcopy(tool).run("echo $NAME $ISOLATE_SLOT") != tool.run("echo $NAME $ISOLATE_SLOT")
    assert copy.deepcopy(tool).run("echo $NAME") == "parent"


def test_a_service_that_fails_says_why_and_one_that_works_ends_with_its_shell(shell, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(isolate.ConfigError, match=r"has ended.*no such module"):
        shell.service("echo no such module; exit 1", free_port())
    with pytest.raises(isolate.ConfigError, match="didn't open"):
        shell.service("sleep 99", free_port(), timeout=0.1)
    tool, port = Terminal(tmp_path), free_port()
    tool.run("echo served > name"), tool.serve(port), tool.serve(port), tool.run("true")
    assert tool.fetch(port, "name") == "served"
    tool.shell.close()
    with pytest.raises(OSError, match="refused"):
        tool.fetch(port, "name")


def test_nothing_runs_after_a_timeout(shell, tmp_path):
    for _ in range(15):
        assert shell.run("(sleep 9; touch one) & sleep 9 | (cat; touch two); touch three", timeout=0.03).output == ""
    assert not os.listdir(tmp_path / "sub")


def test_what_a_command_exports_lasts_whatever_else_it_does(shell):
    shell.run("trap true EXIT; cd ..; export code=5; greet() { echo hello; }; export -f greet; readonly PWD")
    assert shell.run("greet; echo $code; cd sub; set -x").output == "hello\n5\n"
    assert is_as_it_was(shell)


def test_a_service_ends_with_its_shell(tmp_path):
    port = free_port()
    for _ in range(2):
        (terminal := Terminal(tmp_path)).serve(port)
        del terminal
    with pytest.raises(OSError, match="refused"):
        Terminal(tmp_path).fetch(port, "name")


@pytest.mark.parametrize("replayable", [False, True])
@needs_namespaces
def test_a_copy_whose_service_no_longer_starts_is_replayed_or_refused(runtime, replayable):
    tool = isolate.isolated(Terminal, runtime=runtime, sandbox=True, private_cwd=True, replayable=replayable)()
    tool.run(f"echo served > name; echo {sys.executable} -m http.server -b 127.0.0.1 8000 > serve.sh")
    tool.evaluate("self.shell.service('sh serve.sh', 8000)")
    tool.run("rm serve.sh")
    if replayable:
        assert copy.deepcopy(tool).fetch(8000, "name") == "served"
    else:
        with pytest.raises(isolate.EpisodeOver, match=r"(?s)service for port 8000.*serve.sh.*replayable=True"):
            copy.deepcopy(tool)
    assert tool.fetch(8000, "name") == "served"


def test_the_port_of_a_service_that_is_slow_to_die_is_free_once_its_shell_is_closed(shell):
    source = "import socket; held = b'x' * 400_000_000; socket.create_server(('127.0.0.1', %d)).accept()"
    shell.service(f'{sys.executable} -c "{source % (port := free_port())}"', port)
    shell.close()
    assert not listens(os.getpid(), port)


@pytest.mark.parametrize("start", ["env -i", "ulimit -m 500000;"])
def test_a_daemon_that_drops_one_of_its_marks_ends_with_its_command(runtime, start):
    """Redis and nginx write their titles over their variables."""
    tool = isolate.isolated(Terminal, runtime=runtime, private_cwd=True)()
    daemon = f"{start} setsid sh -c 'echo $$ > pid; exec sleep 99' & until [ -s pid ]; do sleep 0.01; done; cat pid"
    assert ended(int(tool.run(daemon)))


def test_the_orphans_of_a_service_are_collected(runtime):
    tool, port = isolate.isolated(Terminal, runtime=runtime, private_cwd=True)(), free_port()
    orphan = "(sh -c 'echo $$ > pid; until [ -e go ]; do sleep 0.01; done' &)"
    tool.evaluate(f"self.shell.service({orphan!r} + '; {sys.executable} -m http.server -b 127.0.0.1 {port}', {port})")
    pid = int(tool.run("until [ -s pid ]; do sleep 0.01; done; touch go; cat pid"))
    wait_until(lambda: ended(pid))
    tool.run("true")
    assert gone(pid) and tool.fetch(port, "pid") == str(pid)


def test_a_command_may_use_the_usual_descriptors_and_any_timeout(shell, tmp_path):
    opened = " ".join(f"{fd}>>out" for fd in (*range(3, 100), 200))
    shell.run(f"exec {opened}; echo own >&3; cd ..; export NEW=1", timeout=1e9)
    assert (tmp_path / "sub/out").read_text() == "own\n" and shell.run("echo $NEW; ls").output == "1\nsub\n"
