"""Random changes, snapshots, restores, forks, crashes and kills, each checked against a plain run of its branch.

`test_branch_model.py` runs this as an ordinary user. It prints how often it made each move.
"""

import collections
import contextlib
import os
import random
import sys
import tempfile

import isolate
from tests.support import kill, paused
from tests.tools import Workspace


def plain(seed, changes):
    with tempfile.TemporaryDirectory() as root:
        workspace = Workspace()
        workspace.reset(seed, root)
        for _ in range(changes):
            workspace.change()
        with contextlib.closing(workspace.db), workspace.log:
            return workspace.read()


def explore(runtime, seed, made):
    rng, replayable = random.Random(seed), bool(seed % 2)
    tool = isolate.isolated(Workspace, runtime=runtime, replayable=replayable, checkpoint=3 if replayable else 1)()
    tool.reset(seed)
    changes, points = {isolate.session_of(tool): 0}, []
    moves = ["change"] * 6 + ["snapshot", "restore"] * 2 + ["open", "fork", "close", "crash", "kill"]
    for _ in range(60):
        session, move = rng.choice(list(changes)), rng.choice(moves + ["kill paused"] * replayable)
        try:
            if move == "change":
                session.call("change")
                changes[session] += 1
            elif move == "snapshot":
                points = [*points[-4:], (session.snapshot(), changes[session])]
            elif move == "restore" and points:
                point, count = rng.choice(points)
                session.restore(point)
                changes[session] = count
            elif move == "open" and points:
                point, count = rng.choice(points)
                changes[point.open()] = count
            elif move == "fork":
                changes[session.fork()[0]] = changes[session]
            elif move == "close" and len(changes) > 1:
                session.close(), changes.pop(session)
            elif move == "crash":
                with contextlib.suppress(isolate.WorkerDied):
                    session.call("change", crash=True)
            elif move.startswith("kill"):
                with contextlib.suppress(ProcessLookupError):
                    kill(session.pid if move == "kill" else rng.choice(paused(runtime) or [session.pid]))
            made[move] += 1
        except isolate.NotReplayable as refusal:
            assert not replayable and "no mount namespaces" in str(refusal), refusal
            made["refused"] += 1
        for each in rng.sample(list(changes), min(2, len(changes))):
            assert each.call("read") == plain(seed, changes[each]), (seed, move)
    for session in changes:
        session.close()


if __name__ == "__main__":
    assert os.geteuid() != 0
    with isolate.Runtime() as runtime:
        made = collections.Counter()
        for seed in range(int(sys.argv[1])):
            explore(runtime, seed, made)
    print(dict(made))
