import subprocess
import sys

import pytest

from isolate._system.ports import listens
from tests.support import free_port, wait_until


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder, beside a home folder that has a key in it."""
    for name, text in {"project/old/note": "old", "project/answers/key": "42", "home/.ssh/id": "private"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "project"


@pytest.fixture
def decoy():
    with subprocess.Popen(["sleep", "120"], start_new_session=True, env={"MARKED": "decoy"}) as process:
        yield process
        process.kill()


@pytest.fixture
def hosts_port(tmp_path):
    """A server outside any session, whose file `name` says so."""
    (folder := tmp_path / "served").mkdir()
    (folder / "name").write_text("the host's")
    words = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", folder, str(port := free_port())]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        wait_until(lambda: listens(server.pid, port))
        yield port
        server.kill()
