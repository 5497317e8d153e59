"""For each kind of state in the table of `docs/snapshots.md`, every way back gives the undisturbed episode."""

import copy
import os
import subprocess
import tempfile

import pytest

import isolate
from isolate import session_of
from tests import tools
from tests.exact import kinds
from tests.mock_model import mock_model
from tests.support import kill, needs_namespaces

pytestmark = needs_namespaces

CARRIED = [
    *((tools.Database, mode) for mode in ("delete", "wal")),
    *(tools.Notes, tools.OpenFile, tools.UnnamedFile, tools.MappedFile, tools.ReadsAndLogs),
    *(tools.Pool, tools.ToThread, tools.Anyio, tools.Progress),
    *(kinds.Listing, kinds.Modes, kinds.PrivateMapping, kinds.ReadOnlyMapping, kinds.BriefMapping, kinds.Redirected),
    *(kinds.Ledger, kinds.Spills, kinds.Git, kinds.FileLock, kinds.CurrentLoop, kinds.Alarm, kinds.AsyncConnection),
    *((kinds.Connection, library) for library in ("httpx", "urllib3")),
    *(kinds.KilledChild, kinds.Grader, kinds.AtFork, kinds.Commands),
    *(kinds.GitElsewhere, kinds.PendingSignals, kinds.UnnamedMode, kinds.UnpolledChildren),
]
#: Each with what its refusal names.
REPLAYED = {
    tools.Shell: "the child process 'sh'",
    kinds.MappedUnnamed: "maps the file",
    kinds.Precision: "the context variable 'decimal_context'",
    kinds.Initializer: "its initializer",
    kinds.ByIdent: "under the ident of an idle thread",
    kinds.OnThread: "the attribute 'count'",
    kinds.SharedMemory: "shared memory",
    kinds.SplitIndex: "split index",
    kinds.ThreadsLoop: "an event loop",
    kinds.ThreadsDatabases: "a database that belongs to an idle thread",
}
NOTES = ("apple", "pear", "plum")


@pytest.fixture(scope="module", params=["/var/tmp", "/dev/shm"], ids=["disk", "tmpfs"])
def runtime(request, private_state_home):
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TMPDIR", folder), patch.setattr(tempfile, "tempdir", folder)
            with isolate.Runtime() as runtime:
                yield runtime
        assert not os.listdir(folder)


@pytest.fixture(scope="module")
def url():
    with mock_model(lambda request: {"content": request["messages"][0]}) as (url, _):
        yield url


@pytest.fixture(params=[False, True], ids=["open", "sandbox"])
def begun(request, runtime, url):
    def begun(kind, **options):
        cls, *args = kind if isinstance(kind, tuple) else (kind,)
        made = isolate.isolated(cls, runtime=runtime, sandbox=request.param, step_timeout=20, **options)
        tool = made(*args if cls is tools.Database else ())
        tool.reset(seed=1, url=url, library=args[0] if args else None), tool.add("first")
        return tool

    return begun


def name_of(kind):
    return "-".join(getattr(each, "__name__", each) for each in (kind if isinstance(kind, tuple) else (kind,)))


def goes_on(tool):
    return [(tool.add(text), tool.read()) for text in NOTES]


def check_every_way_back(undisturbed, tool):
    expected = goes_on(undisturbed)
    assert "plum" in str(expected[-1])
    point, twin = session_of(tool).snapshot(), copy.deepcopy(tool)
    assert goes_on(tool) == expected, "with a checkpoint after every call"
    assert goes_on(twin) == expected, "in a fork"
    session_of(tool).restore(point)
    assert goes_on(tool) == expected, "after a restore"
    session_of(tool).restore(point)
    with pytest.raises(isolate.WorkerDied):
        tool.fail("segfault")
    tool.add(NOTES[0]), kill(session_of(tool).pid)
    assert tool.read() == expected[0][1], "after an undo and a recovery"


@pytest.mark.parametrize("kind", CARRIED, ids=name_of)
def test_it_is_carried(begun, kind):
    """None of the ways back may replay, as the spec isn't replayable."""
    check_every_way_back(begun(kind), begun(kind, checkpoint=1))


@pytest.mark.parametrize("kind", REPLAYED, ids=name_of)
def test_it_is_replayed_or_refused_by_name(begun, kind):
    with pytest.raises(isolate.NotReplayable, match=REPLAYED[kind]):
        session_of(undisturbed := begun(kind)).snapshot()
    check_every_way_back(undisturbed, begun(kind, checkpoint=1, replayable=True))


def test_a_repository_in_a_view_stays_clean(begun, tmp_path):
    subprocess.run("git init -q; echo a > changed; echo b > old; git add .", shell=True, cwd=tmp_path, check=True)
    tool = begun(kinds.Evaluator, private_cwd=tmp_path, checkpoint=1)
    tool.evaluate("os.system('echo c >> changed; git mv old new; git add .')")
    dirty, point = "subprocess.getoutput('git diff-files --name-only')", session_of(tool).snapshot()
    assert tool.evaluate(dirty) == copy.deepcopy(tool).evaluate(dirty) == ""
    tool.evaluate("os.system('echo d >> changed')")
    assert tool.evaluate(dirty) == copy.deepcopy(tool).evaluate(dirty) == "changed"
    session_of(tool).restore(point)
    assert tool.evaluate(dirty) == ""


def test_a_deep_tree_is_carried_and_a_deeper_one_is_refused_and_removed(begun):
    tool = begun(kinds.DeepTree)
    before, point = tool.read(), session_of(tool).snapshot()
    tool.add("pear"), session_of(tool).restore(point)
    assert tool.read() == before
    dig = "[(os.mkdir('d' * 200), os.chdir('d' * 200)) for _ in range(40)] and os.chdir('/')"
    (terminal := begun(kinds.Evaluator)).evaluate("os.chdir(tempfile.gettempdir())")
    point = session_of(terminal).snapshot()
    terminal.evaluate(dig)
    with pytest.raises(isolate.NotReplayable, match="past the limit of 3,500 bytes"):
        session_of(terminal).snapshot()
    session_of(terminal).restore(point)
    assert terminal.evaluate("os.listdir()") == []
    terminal.evaluate(dig), terminal.reset(seed=1)
    assert terminal.evaluate("os.listdir(tempfile.gettempdir())") == []
