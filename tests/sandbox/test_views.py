"""A whole sandbox: its views, its ports, and how they come through snapshots, forks and undo."""

import asyncio
import copy
import os
import socket
import sys
import threading
from pathlib import Path

import pytest

import isolate
from isolate import Sandbox, session_of
from tests.support import EVERYTHING, Served, free_port, needs_namespaces
from tests.tools import Terminal

pytestmark = needs_namespaces
LISTING = "find . ~ /tmp/made-* -mindepth 1 -printf '%p %y %m\\n' 2>&1 | sort; cat old/* 2>&1"


def terminal(runtime, sandbox=True, **options):
    return isolate.isolated(Terminal, runtime=runtime, sandbox=sandbox, **options)()


@pytest.mark.parametrize(
    "change",
    [
        "rm old/note; echo new > ~/new; mkdir /tmp/made-here; touch /tmp/made-here/a",
        "rm -r old; mkdir old; echo again > old/other",
        "mv old moved; ln -s moved old; chmod 700 answers; echo more >> moved/note",
    ],
)
def test_every_way_back_carries_what_was_written_and_deleted(runtime, project, change):
    tool = terminal(runtime, checkpoint=1)
    untouched, first = tool.run(LISTING), session_of(tool).snapshot()
    changed = (tool.run(change), tool.run(LISTING))[1]
    point, twin = session_of(tool).snapshot(), copy.deepcopy(tool)
    with pytest.raises(isolate.WorkerDied):
        tool.run("rm -rf ./* ~/*; kill -9 $PPID")
    assert tool.run(LISTING) == twin.run(LISTING) == changed != untouched
    for where, expected in ((first, untouched), (point, changed), (first, untouched)):
        session_of(tool).restore(where)
        assert tool.run(LISTING) == expected
    assert terminal(runtime).run(LISTING) == untouched and not os.path.exists("/tmp/made-here")
    assert (project / "old/note").read_text() == "old"


def test_the_rest_of_the_machine_is_read_only_and_the_fields_open_it_up(runtime, project, tmp_path):
    (logs := project / "logs").mkdir()
    tool = terminal(runtime, Sandbox(shared=logs, hidden=["old/note"]))
    assert tool.run("test -w /etc || test -w /usr; echo $?") == "1" and not tool.works("cat old/note")
    point = session_of(tool).snapshot()
    tool.run("echo real > logs/out"), session_of(tool).restore(point)
    assert (logs / "out").read_text() == "real\n"
    with pytest.raises(isolate.SpecError, match=r"`hidden` names .*missing"):
        terminal(runtime, Sandbox(hidden=["missing"]))


def test_each_session_and_fork_has_its_own_ports_and_services_start_again(runtime, project, hosts_port):
    tool, port = terminal(runtime), free_port()
    tool.run("echo parent > name"), tool.serve(port)
    point, forks = session_of(tool).snapshot(), [copy.deepcopy(tool) for _ in range(2)]
    for number, fork in enumerate(forks):
        fork.run(f"echo fork {number} > name")
    assert [each.fetch(port, "name") for each in (tool, *forks)] == ["parent", "fork 0", "fork 1"]
    tool.run("echo later > name"), session_of(tool).restore(point)
    assert (tool.fetch(port, "name"), forks[0].fetch(hosts_port, "name")) == ("parent", "the host's")
    with pytest.raises(OSError, match="refused"):
        terminal(runtime, Sandbox(network="none")).fetch(hosts_port, "name")
    with pytest.raises(isolate.ConfigError, match="in use"):
        terminal(runtime, Sandbox(network="host")).serve(hosts_port)


@pytest.mark.parametrize("send", ["s.connect(to), s.send(b'a')", "s.sendto(b'a', to)"])
def test_a_datagram_reaches_the_host_and_its_answer_comes_back(runtime, project, send):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0)), server.settimeout(30)
        (echo := threading.Thread(target=lambda: server.sendto(*server.recvfrom(9)))).start()
        source = f"(lambda s, to: (s.settimeout(9), {send}, s.recv(9))[-1])(__import__('socket').socket(2, 2), %r)"
        assert terminal(runtime).evaluate(source % (server.getsockname(),)) == b"a"
        echo.join()


def test_a_socket_keeps_its_options_on_its_way_to_the_host(runtime, project, hosts_port):
    steps = f"s.setsockopt(6, 1, 1), s.connect(('127.0.0.1', {hosts_port})), s.getsockopt(6, 1), s.get_inheritable()"
    assert terminal(runtime).evaluate(f"(lambda s: ({steps})[2:])(__import__('socket').socket())") == (1, False)


@pytest.mark.parametrize("sandbox", [False, True])
def test_a_private_working_folder_is_a_view_that_the_caller_can_read(runtime, project, sandbox):
    tool = terminal(runtime, sandbox, private_cwd=project)
    tool.run("rm -r answers; echo new > new")
    twin = copy.deepcopy(tool)
    twin.run("echo twin > old/note")
    assert [sorted(os.listdir(session_of(each).folder)) for each in (tool, twin)] == [["new", "old"]] * 2
    assert [(session_of(each).folder / "old/note").read_text() for each in (tool, twin)] == ["old", "twin\n"]
    assert tool.run("stat -fc %T .") == "overlayfs" and sorted(os.listdir(project)) == ["answers", "old"]


class Starts:
    def __init__(self, source="0"):
        eval(source)

    def reset(self, source="0"):
        eval(source)

    def note(self, path: str) -> None:
        """Append to a file."""
        with open(path, "a") as file:
            file.write("noted")


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("open('/usr/made-by-a-test', 'x')", "`private` or `shared`"),
        ("os.environ['MADE_UP_API_KEY']", "`keep`"),
        ("open('answers/key')", "`hidden`"),
        ("socket.create_connection(('127.0.0.1', 9))", "`network`"),
    ],
)
def test_an_error_that_the_sandbox_causes_names_the_field(runtime, project, monkeypatch, source, field):
    monkeypatch.setenv("MADE_UP_API_KEY", "secret")
    cls = isolate.isolated(Starts, runtime=runtime, sandbox=Sandbox(hidden=["answers"], network="none"))
    with pytest.raises(isolate.SpecError, match=field):
        cls(source)
    with pytest.raises(isolate.SpecError, match=field):
        cls().reset(source)


def test_under_the_default_sandbox_no_log_is_lost_in_silence(runtime, project, caplog):
    async def noted(path, source="0", **options):
        async with isolate.aio.Rollouts(Starts, runtime=runtime, **options) as rollouts:
            await rollouts.start("a", source=source)
            return await rollouts.call("a", "note", {"path": path})

    assert "shared=" in asyncio.run(noted("log")) and "shared=" in caplog.text
    assert asyncio.run(noted("work", "open('work', 'w')")) == "None" and "end with its sandbox" in caplog.text
    assert asyncio.run(noted("log", sandbox=True)) == "None" and not (project / "log").exists()
    asyncio.run(noted("log", sandbox=Sandbox(shared=["."])))
    assert (project / "log").read_text() == "noted"


@pytest.mark.full
def test_an_operator_can_require_a_sandbox_that_no_client_can_weaken(project):
    Path("broker.toml").write_text(
        '[specs.agent]\ntarget = "object:tests.tools:Terminal"\nsandbox.hidden = ["answers"]'
    )
    with (
        Served(*EVERYTHING, "--sandbox", "--config", "broker.toml") as served,
        isolate.connect(served.address) as client,
    ):
        assert terminal(client, False).works("echo new > old/note") and (project / "old/note").read_text() == "old"
        for weaker in ({"shared": ["."]}, {"private": ["."]}, {"keep": ["A_KEY"]}, {"network": "host"}):
            with pytest.raises(isolate.NotAllowed, match=next(iter(weaker))):
                terminal(client, Sandbox(**weaker))
        assert not client.open("agent").call("works", "cat answers/key")


def test_a_service_that_isnt_listening_costs_no_fork(runtime, project, caplog):
    (project / "app").write_text(f"{sys.executable} -m http.server 8000; touch between; sleep 600")
    (tool := terminal(runtime)).evaluate("self.shell.service('sh app', 8000)")
    tool.evaluate("os.kill(isolate._shell.system.descendants(os.getpid())[-1], 9)")
    tool.run("until [ -e between ]; do sleep 0.01; done")
    twin = copy.deepcopy(tool)
    assert twin.works("until echo > /dev/tcp/127.0.0.1/8000; do sleep 0.05; done 2>/dev/null")
    assert "ISOLATE_SLOT" not in caplog.text


def test_git_works_beside_a_file_of_credentials(runtime, project, monkeypatch):
    (project / ".env").write_text("KEY=secret")
    for name, text in {"COUNT": "1", "KEY_0": "user.name", "VALUE_0": "agent"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", text)
    for tool in (terminal(runtime), terminal(runtime, private_cwd=project)):
        assert tool.works("git init -q && git add -A && git diff") and not tool.works("grep secret .env")
    assert (project / ".env").read_text() == "KEY=secret"


def test_a_private_folder_in_a_shared_one_is_refused(runtime, project):
    with pytest.raises(isolate.SpecError, match="which is in its `shared`"):
        terminal(runtime, Sandbox(shared=["."], private=["old"]))
    with pytest.raises(isolate.SpecError, match="which is hidden"):
        terminal(runtime, Sandbox(shared=["old/note"], hidden=["old"]))
