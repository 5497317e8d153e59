"""Real programs and tools give the same results in a sandbox as outside."""

import subprocess
import sys

import pytest

import isolate
from tests import tools
from tests.support import ROOT, needs_namespaces

pytestmark = needs_namespaces
PYTHON = sys.executable
PROGRAMS = {
    "git": "git init -q . && git add . && git -c user.name=a -c user.email=a@localhost commit -qm one && "
    "rm old/note && git mv answers/key moved && git status --short && git stash -q && git fsck; ls",
    "sqlite": f"{PYTHON} -c \"import sqlite3; db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal'); "
    "db.execute('create table t(x)'); print(db.execute('pragma integrity_check').fetchall())\"",
    "pytest": f"echo 'def test_it(tmp_path): (tmp_path / \"a\").touch()' > test_it.py; {PYTHON} -m pytest -q | head -1",
    "pool": f"{PYTHON} -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]))'",
    "names": f"{PYTHON} -c \"import socket, pwd, os; print(socket.getaddrinfo('localhost', 80)[0][4], "
    'pwd.getpwuid(os.getuid()).pw_name)"',
    "terminal": f"{PYTHON} -c \"import pty; pty.spawn(['echo', 'on a terminal'])\"",
    "http": f"{PYTHON} -c \"import httpx; print(httpx.get('http://localhost:%(port)d/name', trust_env=False).text)\"",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_it_gives_outside(runtime, project, hosts_port, name):
    command = PROGRAMS[name] % {"port": hosts_port}
    inside = isolate.isolated(tools.Terminal, runtime=runtime, sandbox=True)().run(command)
    assert inside == tools.Terminal().run(command) != "" and "Error" not in inside


@pytest.mark.parametrize(
    "cls", [tools.Database, tools.OpenFile, tools.UnnamedFile, tools.MappedFile, tools.Pool, tools.Shell]
)
def test_a_tool_gives_what_it_gives_outside(runtime, project, cls):
    seen = []
    for sandbox in (False, True):
        (tool := isolate.isolated(cls, runtime=runtime, sandbox=sandbox)()).reset(seed=1)
        seen.append([(tool.add(text), tool.read()) for text in ("pear", "plum")])
    assert seen[0] == seen[1]


def test_the_example_of_a_coding_agent_runs(tmp_path):
    printed = subprocess.check_output([PYTHON, ROOT / "examples" / "coding_agent.py"], text=True, cwd=tmp_path)
    assert printed.splitlines() == ["32 rollouts: 8 passed", "8 branches: 2 passed", "the repository is unchanged"]
