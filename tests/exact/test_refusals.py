"""What can't be carried is refused by name, and advice is given only where it applies."""

import datetime
import os
import subprocess
import threading
import time
import uuid

import pytest

import isolate
from isolate import session_of
from tests.exact.kinds import Evaluator, Grader
from tests.support import kill, only_paused, wait_until


def evaluator(runtime, **options):
    (tool := isolate.isolated(Evaluator, runtime=runtime, **options)()).reset(seed=1)
    return tool


@pytest.mark.parametrize("files", ["open(%r, 'a+')", "[open(path := %r, 'a'), open(path)]"])
def test_a_file_elsewhere_that_is_read_as_well_as_appended_to_is_no_log(runtime, tmp_path, files):
    (tool := evaluator(runtime)).evaluate(f"setattr(self, 'files', {files % str(tmp_path / 'ledger')})")
    with pytest.raises(isolate.NotReplayable, match="ledger"):
        session_of(tool).snapshot()


def test_a_log_isnt_read_back_with_the_lines_of_a_branch_that_was_left(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tool := evaluator(runtime)).evaluate(append := "print(1, file=open('log', 'a'), flush=True)")
    point = session_of(tool).snapshot()
    session_of(tool).restore(point)
    assert tool.evaluate("open('log').read()") == "1\n"
    tool.evaluate(append), session_of(tool).restore(point)
    with pytest.raises(isolate.SpecError, match="a branch that it has left"):
        tool.evaluate("open('log').read()")


def test_a_crash_says_why_there_was_no_checkpoint(runtime):
    (tool := evaluator(runtime, checkpoint=1)).evaluate("setattr(self, 'child', subprocess.Popen(['sleep', '60']))")
    with pytest.raises(isolate.WorkerDied, match="can't have a checkpoint: it has the child process 'sleep 60'"):
        tool.fail("segfault")


def test_the_next_episode_has_the_functions_that_a_grader_disabled(runtime):
    tool, seen = isolate.isolated(Grader, runtime=runtime, renew=True)(), []
    for _ in range(2):
        tool.reset(seed=1), tool.add("pear"), seen.append(tool.read())
    assert seen[0] == seen[1] and "False" in seen[0]


def test_a_paused_process_that_dies_as_it_wakes_gives_way_to_a_replay():
    with isolate.Runtime() as runtime:
        tool = evaluator(runtime, replayable=True, checkpoint=0)
        tool.evaluate("[Path(tempfile.gettempdir(), str(n)).write_text(str(n)) for n in range(4000)] and None")
        point, pid = session_of(tool).snapshot(), only_paused(runtime)
        own, folders = session_of(tool).folder, session_of(tool).folder.parents[1]

        def kill_once_a_copy_has_files():
            wait_until(lambda: any(each != own and os.listdir(each) for each in folders.glob("*/tmp")))
            kill(pid)

        (killer := threading.Thread(target=kill_once_a_copy_has_files)).start()
        assert point.open().call("evaluate", "len(os.listdir(tempfile.gettempdir()))") == 4000
        killer.join()


def test_seeded_functions_of_sqlite_may_be_in_a_schema_that_isnt_trusted(runtime):
    script = "pragma trusted_schema=off; create table t(a default (randomblob(4)), b default (random()));"
    script += "insert into t default values"
    query = f"sqlite3.connect(':memory:').executescript({script!r}).execute('select * from t').fetchone()"
    one, other = (evaluator(runtime, seed_entropy=True).evaluate(query) for _ in range(2))
    assert one == other and len(one[0]) == 4


class Dates:
    def use(self):
        return str(datetime.datetime.now())


class Ids:
    def use(self):
        return f"a1{uuid.uuid4().hex}"


class FileTimes:
    def use(self):
        return subprocess.getoutput("touch $TMPDIR/new; stat -c %y $TMPDIR/new")


class Timer:
    def use(self):
        return time.monotonic()


@pytest.mark.parametrize(("cls", "cure"), [(Dates, "`clock`"), (Ids, "`seed_entropy`"), (FileTimes, ""), (Timer, "")])
def test_a_divergence_names_a_cure_only_where_it_applies(runtime, cls, cure):
    (tool := isolate.isolated(cls, runtime=runtime, replayable=True, checkpoint=0)()).use()
    kill(session_of(tool).pid), time.sleep(0.02)
    with pytest.raises(isolate.ReplayDiverged) as caught:
        tool.use()
    assert str(caught.value).partition("cure is the spec's ")[2].partition(".")[0] == cure


@pytest.mark.parametrize("table", ["{}", "__import__('weakref').WeakKeyDictionary()"])
def test_a_pool_whose_threads_are_keys_isnt_ended(runtime, table):
    tool = evaluator(runtime)
    tool.evaluate(
        f"vars(self).update(table={table}, pool=__import__('concurrent.futures').futures.ThreadPoolExecutor())"
    )
    tool.evaluate("self.table.update({self.pool.submit(__import__('threading').current_thread).result(): 1})")
    with pytest.raises(isolate.NotReplayable, match="keeps data under"):
        session_of(tool).snapshot()
