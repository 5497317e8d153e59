"""A fork's journal, and a crash's, refers to its parent's. Retention keeps whatever a kept journal needs."""

import contextlib
import os
import shlex

import pytest

import isolate
from tests.support import command, kill, play, tiny, wait_until

LONG = "x" * 200_000


def used(folder):
    found = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({each.st_ino: each.st_size for each in found}.values())


def test_forks_and_undone_crashes_copy_none_of_a_long_episode(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Draws", replayable=True, checkpoint=1)) as session:
        play(session, 1, [LONG])
        forks = session.fork(4)
        for _ in range(4):
            with pytest.raises(isolate.WorkerDied) as death:
                session.step("segfault")
            session.step("go")
        assert used(tmp_path) < 1.5 * len(LONG)
        kill(runtime.broker_pid)
        assert len({fork.step("go").observation for fork in forks}) == 1
    assert (
        "SIGSEGV"
        in command(*shlex.split(str(death.value).partition("reproduce it: isolate")[2].splitlines()[0])).stdout
    )


def test_a_parent_stays_for_as_long_as_its_fork_and_no_longer(tmp_path):
    with isolate.Runtime(tmp_path, keep_bytes=1) as runtime:
        with runtime.open(tiny("Draws", replayable=True, checkpoint=0)) as parent:
            play(parent, 1, [LONG])
            fork, expected, journal = parent.fork()[0], parent.step("go").observation, parent.journal
        wait_until(lambda: not journal.exists())
        kill(fork.pid)
        assert fork.step("go").observation == expected
        fork.close()
        for path in (tmp_path / "parents").iterdir():
            with contextlib.suppress(FileNotFoundError):
                os.utime(path, (0, 0))
        wait_until(lambda: runtime.open(tiny("Draws")).close() or not os.listdir(tmp_path / "parents"), 120)


def test_a_missing_parent_is_named(tmp_path):
    with isolate.Runtime(tmp_path) as runtime, runtime.open(tiny("Draws", replayable=True)) as session:
        play(session, 1, [LONG])
        journal = session.fork()[0].journal
    for path in (tmp_path / "parents").iterdir():
        path.unlink()
    assert "which is missing" in command("replay", journal).stderr
