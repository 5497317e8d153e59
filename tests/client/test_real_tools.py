"""What each kind of tool gets. The table in `docs/snapshots.md` follows these tests."""

import asyncio
import contextlib
import copy
import datetime
import os
import re

import pytest

import isolate
from isolate import session_of
from tests import tools
from tests.mock_model import mock_model
from tests.support import command, kill, needs_namespaces

STEADY = {"seed_entropy": True, "clock": datetime.datetime(2024, 5, 6), "stable_paths": True}
MODES = ("delete", "truncate", "persist", "memory", "wal", "off")
CARRIED = [
    (tools.Database, ("delete", ":memory:"), {}),
    (tools.Database, ("wal", "notes.db"), {"private_cwd": True}),
    *((tools.Database, (mode,), {}) for mode in MODES),
    *((cls, (), {}) for cls in (tools.OpenFile, tools.UnnamedFile, tools.MappedFile, tools.ReadsAndLogs)),
    *((cls, (), {}) for cls in (tools.Pool, tools.ToThread, tools.Progress)),
    pytest.param(tools.Anyio, (), {}, marks=pytest.mark.full),
    (tools.Repository, (), {"stable_paths": True, "clock": STEADY["clock"]}),
]


def name_of(value):
    return "-".join(sorted(map(str, value))) if isinstance(value, tuple | dict | set) else None


def begun(cls, *args, seed=1, **options):
    tool = isolate.isolated(cls, **options)(*args)
    tool.reset(seed=seed), tool.add("apple")
    return tool


def goes_on(tool):
    return [(tool.add(text), tool.read()) for text in ("pear", "plum", "fig")]


def check_every_way_back(tool):
    """None of them may replay, as the spec isn't replayable."""
    point, twin = session_of(tool).snapshot(), copy.deepcopy(tool)
    expected = goes_on(tool)
    assert goes_on(twin) == expected
    session_of(tool).restore(point)
    with pytest.raises(isolate.WorkerDied):
        tool.fail("segfault")
    assert goes_on(tool) == expected and "doomed" not in str(expected) and "fig" in str(expected)


@needs_namespaces
@pytest.mark.parametrize(("cls", "args", "options"), CARRIED, ids=name_of)
def test_it_is_forked_restored_and_undone_live(runtime, cls, args, options):
    check_every_way_back(begun(cls, *args, runtime=runtime, checkpoint=1, **options))


@pytest.mark.full
@pytest.mark.parametrize("library", ["httpx", "urllib3"])
def test_so_is_one_with_an_idle_connection(runtime, library):
    with mock_model(lambda request: {"content": request["messages"][0]}) as (url, _):
        check_every_way_back(begun(tools.KeptAlive, library, url, runtime=runtime, checkpoint=1))


def test_a_log_elsewhere_isnt_undone(runtime, tmp_path):
    tool = isolate.isolated(tools.ReadsAndLogs, runtime=runtime)()
    tool.reset(seed=1, log=str(tmp_path / "log")), tool.add("before")
    point = session_of(tool).snapshot()
    tool.add("left"), session_of(tool).restore(point), tool.add("right")
    assert (tmp_path / "log").read_text().split() == ["before", "left", "right"] and "left" not in tool.read()


def test_an_idle_pool_never_keeps_a_fork_from_being_made(runtime):
    tool = begun(tools.ToThread, runtime=runtime)
    for _ in range(30):
        tool.add("x"), session_of(tool).fork()[0].close()


@needs_namespaces
@pytest.mark.parametrize(
    ("cls", "args"),
    [(tools.Repository, ()), (tools.Database, ("wal", "temporary", True)), (tools.Shell, ())],
    ids=name_of,
)
def test_it_repeats_under_one_seed_and_outlives_its_broker_and_replays_later(tmp_path, cls, args):
    with isolate.Runtime(tmp_path) as runtime:
        one, other, third = (begun(cls, *args, seed=n, runtime=runtime, replayable=True, **STEADY) for n in (1, 1, 2))
        expected = goes_on(one)
        kill(runtime.broker_pid)
        assert goes_on(other) == expected != goes_on(third)
        journal = session_of(other).journal
    assert command("replay", journal).returncode == 0


def test_a_recovered_episode_has_the_paths_that_it_had(runtime):
    tool = begun(tools.Repository, runtime=runtime, replayable=True, checkpoint=0, clock=STEADY["clock"])
    before = tool.read()
    kill(session_of(tool).pid)
    assert tool.read() == before and str(session_of(tool).folder) in before


def test_a_divergence_shows_the_difference_and_names_the_option(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        tool = begun(tools.Repository, runtime=runtime, replayable=True, clock=STEADY["clock"])
        tool.read()
        journal = session_of(tool).journal
    said = command("replay", journal).stdout
    assert "ReplayDiverged" in said and "stable_paths" in said and "task.py" in said.partition("ReplayDiverged")[2]


class TestExternal:
    NAMES = ("tests.tools.ask", "tests.tools.ask_later", "tests.tools.stream")

    @pytest.mark.parametrize(
        ("cls", "names"),
        [
            (tools.Asks, NAMES),
            pytest.param(tools.AsksOpenAI, ["openai.resources.chat.Completions.create"], marks=pytest.mark.full),
        ],
    )
    def test_no_way_back_asks_the_model_again(self, tmp_path, cls, names):
        with mock_model() as (url, requests), isolate.Runtime(tmp_path) as runtime:
            tool = begun(cls, url, runtime=runtime, external=names, replayable=True, checkpoint=0)
            with contextlib.suppress(OSError):
                tool.add("refuse")
            before, point = tool.read(), session_of(tool).snapshot()
            with pytest.raises(isolate.WorkerDied):
                tool.fail("segfault")
            assert tool.read() == before
            kill(runtime.broker_pid)
            assert tool.read() == copy.deepcopy(tool).read() == point.open().call("read") == before
            journal = session_of(tool).journal
        assert len(requests) == 3 and command("replay", journal).returncode == 0  # with the model gone

    def test_an_async_function_is_journaled_and_its_arguments_are_only_a_digest(self, runtime):
        with mock_model() as (url, requests):
            tool = begun(tools.Asks, url, runtime=runtime, external=self.NAMES, replayable=True, checkpoint=0)
            asyncio.run(tool.add_later("pear"))
            before = tool.read()
            kill(session_of(tool).pid)
            assert tool.read() == before and len(requests) == 2
            assert requests[0]["messages"][0].encode() not in session_of(tool).journal.read_bytes()

    def test_other_arguments_diverge_even_if_the_tool_catches_that(self, runtime):
        with mock_model() as (url, requests):
            tool = begun(tools.Asks, url, runtime=runtime, external=self.NAMES, replayable=True, checkpoint=0)
            tool.add_the_time(), kill(session_of(tool).pid)
            with pytest.raises(isolate.ReplayDiverged, match="other arguments"):
                tool.read()
            assert len(requests) == 2

    def test_a_stream_and_a_wrong_name_are_clear_errors(self, runtime):
        with mock_model() as (url, _), pytest.raises(isolate.EncodeError, match="it is a stream"):
            begun(tools.Asks, url, runtime=runtime, external=self.NAMES).add_a_stream()
        with pytest.raises(isolate.SpecError, match=r"tests\.tools\.asks"):
            isolate.isolated(tools.Notes, runtime=runtime, external=["tests.tools.asks"])()

    def test_a_remote_client_may_name_only_what_the_operator_allows(self, over_tcp):
        with pytest.raises(isolate.NotAllowed, match="allow_external"):
            isolate.isolated(tools.Notes, runtime=over_tcp, external=["os.getcwd"])()


@pytest.mark.full
@needs_namespaces
@pytest.mark.parametrize(
    ("cls", "kwargs", "cure", "blocker"),
    [
        (tools.Notes, {}, set(), None),
        (tools.Shell, {}, set(), "the child process 'sh'"),
        (tools.Database, {"stamps": True}, {"seed_entropy", "clock"}, None),
        (tools.Repository, {}, {"clock", "stable_paths"}, None),
        (tools.Asks, {"url": None}, {"external"}, None),
        (tools.AsksOpenAI, {"url": None}, {"external"}, None),
    ],
    ids=name_of,
)
def test_an_audit_names_the_cure_and_what_is_in_the_way_of_a_fork(runtime, cls, kwargs, cure, blocker):
    calls = ["add('pear', times=2)", {"method": "read"}]
    with mock_model() as (url, _):
        kwargs = {name: value or url for name, value in kwargs.items()}
        report = isolate.check(isolate.Spec(cls, kwargs), [1], calls=calls, runtime=runtime)
        cures = ", ".join(finding.cure for finding in report.findings if finding.cure)
        assert set(re.findall(r"(\w+)=", cures)) == cure and bool(report) == (not cure)
        assert report.forkable == (not blocker) and (blocker or "") in (report.blocker or "")
        assert isolate.check(eval(f"isolate.Spec(cls, kwargs, {cures})"), [1], calls=calls, runtime=runtime)


@pytest.mark.full
def test_an_audit_takes_its_calls_from_a_journal_or_a_file_however_that_was_saved(runtime, tmp_path):
    tool = isolate.isolated(tools.ReadsAndLogs, runtime=runtime)()
    tool.reset(seed=1, log=str(log := tmp_path / "log")), tool.add("pear")
    (tmp_path / "calls").write_bytes(f"\ufeff reset(log={str(log)!r}) \r\n\r\nadd('plum')\r\n".encode())
    for source, note in ((session_of(tool).journal, "pear"), (tmp_path / "calls", "plum")):
        os.truncate(log, 0)
        done = command("check", "tests.tools:ReadsAndLogs", "--calls", source, "--seeds", 1)
        assert done.returncode == 0 and "undone live" in done.stdout and set(log.read_text().split()) == {note}
    for calls, said in ((None, "give the calls"), (["add(x)"], "is no call"), (["missing()"], "no attribute")):
        with pytest.raises(isolate.ConfigError, match=said):
            isolate.check(tools.Notes, [1], calls=calls, runtime=runtime)
