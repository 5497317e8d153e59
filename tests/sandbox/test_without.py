"""With no sandbox, sessions share the machine, but never in silence."""

import copy
import os
import tempfile
from pathlib import Path

import pytest

import isolate
from isolate import session_of
from tests.support import needs_namespaces


class Files:
    def write(self, path, text, mode="w"):
        with open(path, mode) as file:
            file.write(text)

    def read(self, path):
        return Path(path).read_text()

    def make(self, link_to=None):
        self.path = Path(tempfile.mkdtemp(), "note")
        os.link(link_to, self.path) if link_to else self.path.touch()
        return str(self.path)


def test_reading_what_another_live_session_has_written_raises(runtime, project):
    one, other = (isolate.isolated(Files, runtime=runtime)() for _ in "12")
    one.write("note", "one's")
    assert (one.read("note"), other.read("old/note")) == ("one's", "old")
    with pytest.raises(isolate.SpecError, match=r"another live session.*sandbox=True"):
        other.read("note")
    session_of(one).close()
    assert other.read("note") == "one's"


def test_a_restore_that_would_leave_a_file_changed_is_refused_or_replayed(runtime, project):
    for replayable in (False, True):
        files = isolate.isolated(Files, runtime=runtime, replayable=replayable)()
        files.write("note", "good")
        point = session_of(files).snapshot()
        files.write("log", "a log is never undone", "a"), session_of(files).restore(point)
        files.write("note", "bad")
        if replayable:
            session_of(files).restore(point)
        else:
            with pytest.raises(isolate.NotReplayable, match=r"note'.*private_cwd"):
                session_of(files).restore(point)
        assert files.read("note") == ("good" if replayable else "bad")
        session_of(files).close()


def test_so_is_one_that_would_leave_a_hard_linked_file_changed(runtime, project):
    files = isolate.isolated(Files, runtime=runtime)()
    path = files.make(project / "old/note")
    point = session_of(files).snapshot()
    session_of(files).restore(point), files.write(path, "changed")
    with pytest.raises(isolate.EpisodeOver, match="hard link"):
        session_of(files).restore(point)


@needs_namespaces
def test_a_path_that_a_fork_returns_leads_to_its_own_file(runtime):
    parent = isolate.isolated(Files, runtime=runtime)()
    parent.make()
    child = copy.deepcopy(parent)
    child.write(child.path, "child")
    (grandchild := copy.deepcopy(child)).write(grandchild.path, "grandchild")
    assert [each.path.read_text() for each in (parent, child, grandchild)] == ["", "child", "grandchild"]


def test_a_file_that_the_session_has_made_is_no_log(runtime, project):
    (files := isolate.isolated(Files, runtime=runtime)()).write("main.py", "one")
    point = session_of(files).snapshot()
    files.write("main.py", "two", "a")
    with pytest.raises(isolate.NotReplayable, match=r"main\.py"):
        session_of(files).restore(point)
