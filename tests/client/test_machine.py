"""The session's machine, with no socket: against a model of a broker, over any order of calls and mishaps."""

import copy
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isolate
from isolate._client import machine
from isolate._client.machine import AT_REST, MOVES, History, Machine, Refused, what_is_kept
from isolate._protocol import messages as p

NIL = p.NOTHING
DEATH = p.Failure("WorkerDied", "It died.")


def capabilities(**changes):
    fields = {"seedable": True, "replayable": True, "prebuilt": False, "built_under": 1, "reuse_worker": False}
    return p.Capabilities(**{**fields, "step_timeout": 1, "reset_timeout": 1, "quits_gently": True, **changes})


@pytest.mark.parametrize(
    ("changes", "history", "seed", "reseed", "kept"),
    [
        ({}, History(), 1, True, "continued"),
        ({}, History(), 2, True, "new"),
        ({"prebuilt": True}, History(), 2, True, "continued"),
        ({"prebuilt": True}, History(calls=1), 2, True, "new"),
        ({}, History(calls=1, changed=True, irreplaceable=True), 2, True, "continued"),
        ({"renewable": True}, History(calls=1, changed=True), 2, True, "new"),
        ({"renewable": True}, History(2, was_reset=True, settings=(p.Set(1, 1, "x", NIL),)), 1, True, "renewed"),
        ({}, History(1, was_reset=True, running=True), 1, True, "new"),
        ({}, History(1, was_reset=True, running=True), 1, False, "continued"),
        ({}, History(1, was_reset=True), 1, False, "new"),
        ({"renewable": True}, History(1, was_reset=True), 1, True, "renewed"),
        ({"renewable": True}, History(2, was_reset=True, changed=True), 1, True, "continued"),
        ({"renewable": True, "reuse_worker": True}, History(1, was_reset=True), 1, True, "continued"),
    ],
)
def test_what_a_reset_keeps(changes, history, seed, reseed, kept):
    assert (
        what_is_kept(capabilities(**changes), history, machine.StartEpisode(seed, seed, "id", False, NIL, None, reseed))
        == kept
    )


@dataclass
class Worker:
    built_under: int
    calls: list = field(default_factory=list)
    alive: bool = True
    closed: bool = False

    def position(self):
        resets = [at for at, call in enumerate(self.calls) if isinstance(call, p.Reset)]
        if not resets:
            return p.Position(len(self.calls), None, None, None)
        reset = self.calls[resets[-1]]
        steps = [call for call in self.calls[resets[-1] :] if type(call) is p.StepCall]
        last = p.Stepped(len(self.calls), len(steps), NIL, NIL, False, False, NIL, NIL)
        return p.Position(len(self.calls), reset.episode_id, reset.seed, last)


class World:
    """A broker and a worker, as the protocol describes them."""

    def __init__(self, chosen):
        self.chosen, self.worker, self.checkpoint = dict(chosen), None, None
        self.has_checkpoints = self.chosen.pop("checkpoints")
        self.executed = []  # the number of each step, whenever any worker has executed it
        self.last, self.snapshots = (None, None), {}

    def grant(self):
        position, self.last = self.worker.position(), (None, None)
        capable = capabilities(built_under=self.worker.built_under, **self.chosen)
        return p.WorkerAssigned(1, capabilities=capable, position=position, checkpoint=self.checkpoint == position.seq)

    def respond(self, action, mishap="none"):
        worker = self.worker
        if isinstance(action, p.Begin):
            self.worker, self.checkpoint = Worker(action.seed), None
            return self.grant()
        if isinstance(action, p.Restore) and action.point:
            if mishap == "declined":
                return Refused(isolate.NotReplayable("It is gone."))
            built_under, calls = self.snapshots[action.point.snapshot]
            self.worker, self.checkpoint = Worker(built_under, calls.copy()), None
            return self.grant()
        if isinstance(action, p.Restore):
            if not (self.chosen["replayable"] or self.checkpoint == action.seq):
                return Refused(isolate.NotReplayable("No."))
            if action.seq > len(worker.calls):
                return Refused(isolate.JournalError("It is shorter."))
            self.worker = Worker(worker.built_under, worker.calls[: action.seq])
            return self.grant()
        if isinstance(action, p.Claim):
            return p.Done()
        if not worker.alive:
            return p.Gone(DEATH)
        if isinstance(action, p.TakeSnapshot):
            self.snapshots[action.snapshot] = worker.built_under, worker.calls.copy()
            return p.Point(action.snapshot, action.seq, None)
        if isinstance(action, p.Fork):
            assert action.seq == len(worker.calls)
            return p.WorkersAssigned([])
        if isinstance(action, p.GetPosition):
            return worker.position()
        if action == self.last[0]:
            return self.last[1]
        if mishap == "declined" and isinstance(action, p.Renew):
            return p.Declined(len(worker.calls))
        if mishap == "closed and declined" and isinstance(action, p.Renew):
            worker.closed = True
            return p.Declined(len(worker.calls), closed=True)
        assert not worker.closed, "an environment was called after its close"
        if mishap == "not executed" and not isinstance(action, p.Renew):
            return p.Failed(len(worker.calls), p.Failure("JournalError", "No room."))
        self.last = copy.copy(action), self.execute(action, mishap)
        return self.last[1]

    def execute(self, call, mishap):
        worker = self.worker
        if isinstance(call, p.Renew):
            assert self.chosen["renewable"]
            worker.calls, worker.built_under, self.checkpoint = [], call.seed, None
        assert call.seq == len(worker.calls) + 1, "a call is out of order"
        self.executed += [call.timeout] * (type(call) is p.StepCall)
        if mishap == "unjournaled":
            worker.alive = False
            return p.Failed(call.seq - 1, p.Failure("JournalError", "No room."), fatal=True)
        worker.calls.append(copy.copy(call))
        if mishap == "raises" and type(call) is p.StepCall:
            answer = p.Failed(call.seq, p.Failure("EnvError", "It raised."))
        else:
            answer = p.Returned(call.seq, NIL) if isinstance(call, p.Set) else worker.position().last
        if self.has_checkpoints:
            self.checkpoint, answer.notices = call.seq, p.Notices(checkpoint=True)
        return answer


OPERATIONS = {
    "step": lambda number: p.StepCall(0, number, NIL),
    "change": lambda number: machine.Change(p.Set(0, number, f"lasting{number}", NIL)),
    "reset": lambda number: machine.StartEpisode(number, number, f"id{number}", False, NIL),
    "named reset": lambda number: machine.StartEpisode(number, number, f"id{number}", True, NIL),
    "fork": lambda number: machine.Fork([]),
    "snapshot": lambda number: machine.TakeSnapshot(str(number)),
    "restore": lambda number: machine.TakeSnapshot(str(number)),  # until there is one to restore
}
MISHAPS = [
    *["none"] * 6,
    *("dies idle", "dies in the call", "refused", "cancelled before", "cancelled after", "closed"),
    *("declined", "closed and declined", "raises", "not executed", "unjournaled", "silence before", "silence after"),
]
OPTIONS = ("replayable", "prebuilt", "reuse_worker", "renewable", "checkpoints")
kinds = st.fixed_dictionaries(dict.fromkeys(OPTIONS, st.booleans()))
scripts = st.lists(
    st.tuples(st.sampled_from(list(OPERATIONS)), st.lists(st.sampled_from(MISHAPS), max_size=3)), max_size=25
)


def carry_out(session, world, operation, mishaps):
    """Return the operation's result or error, or None if it was cancelled."""
    action = session.start(operation)
    for mishap in [*mishaps, *["none"] * 50]:
        if isinstance(action, machine.Result | isolate.IsolateError):
            assert session.closed or session.state in AT_REST
            return action
        assert not session.closed, "a closed session sent something"
        if mishap == "cancelled before":
            return None
        if mishap == "refused" and not isinstance(action, p.Claim):
            event = Refused(isolate.AtCapacity("Full."))
        elif mishap == "dies in the call" and isinstance(action, p.Call) and world.worker.alive:
            world.worker.alive, event = False, p.Gone(DEATH, in_call=True)
        elif mishap != "silence before":
            world.worker.alive &= mishap != "dies idle"
            event = world.respond(action, mishap)
        if mishap.startswith("silence"):
            event = Refused(isolate.BrokerUnavailable("Silence."))
        if mishap == "cancelled after":
            return None
        session.closed = session.closed or ("Closed." if mishap == "closed" else None)
        action = session.handle(event)
    raise AssertionError("the operation never ended")


@settings(max_examples=1000)
@given(kinds, scripts)
def test_no_order_of_calls_refusals_deaths_and_cancels_gives_a_wrong_episode(chosen, script):
    session, world = Machine("0" * 24, p.EncodedSpec("a:b")), World(chosen)
    session.start(machine.Open(1))
    session.handle(world.respond(p.Begin("", None, 1)))
    answered, changes = [], set()  # the steps of this episode, and the lasting changes, by their numbers
    kept = None
    for number, (name, mishaps) in enumerate(script, 2):
        before = session.last, session.episode_id
        rewinds = name == "restore" and kept is not None
        result = carry_out(session, world, copy.copy(kept[0]) if rewinds else OPERATIONS[name](number), mishaps)
        if rewinds and (isinstance(result, p.WorkerAssigned) or session.state in ("rewinding", "adrift")):
            answered, changes = kept[1].copy(), kept[2].copy()
        elif isinstance(result, p.Point):
            kept = machine.Rewind(result, "branch", copy.copy(session.history)), answered.copy(), changes.copy()
        calls = world.worker.calls
        assert chosen["replayable"] or len(set(world.executed)) == len(world.executed), "a step was executed again"
        if session.closed:
            assert result is None or isinstance(result, isolate.EpisodeOver)
        elif isinstance(result, isolate.AtCapacity) and session.state == "idle" and len(mishaps) == 1:
            assert (session.last, session.episode_id) == before
        elif isinstance(result, isolate.IsolateError):
            changes = set() if "is lost" in str(result) or "be restored" in str(session.refusal()) else changes
        elif result is not None:
            made = {
                each.timeout for call in calls for each in (call, *getattr(call, "settings", ())) if type(each) is p.Set
            }
            assert changes <= made or session.last is None, "a change vanished silently"
            if name == "change":
                changes.add(number)
            elif name.endswith("reset"):
                answered = []
                assert (calls[-1].seed, session.episode_id) == (number, f"id{number}")
                if not any(isinstance(call, p.Reset) for call in calls[:-1]):
                    assert chosen["prebuilt"] or world.worker.built_under == number
                else:
                    assert chosen["reuse_worker"], "an earlier episode was kept"
            elif name == "step":
                answered.append(number)
                last_reset = max(at for at, call in enumerate(calls) if isinstance(call, p.Reset))
                executed = [call.timeout for call in calls[last_reset:] if type(call) is p.StepCall]
                assert set(answered) <= set(executed) and len(set(executed)) == len(executed) == result.index
    if not session.closed:
        results = [carry_out(session, world, OPERATIONS["reset"](100), []) for _ in range(2)]
        assert isinstance(results[-1], p.Stepped), "reset doesn't always work"


def test_every_state_that_waits_can_be_refused_and_cancelled():
    for state, moves in MOVES.items():
        assert state in AT_REST or {Refused, machine.Cancel} <= moves.keys()
        assert state not in AT_REST or {machine.StartEpisode, p.StepCall, machine.Fork} <= moves.keys()


@pytest.mark.parametrize(
    "event",
    [p.Returned(0, NIL), p.Declined(0), p.Failed(0, DEATH), p.Gone(), Refused(isolate.BrokerUnavailable("Silence."))],
    ids=lambda event: type(event).__name__,
)
def test_a_warm_worker_that_isnt_reopened_gives_way_to_a_new_one(event):
    session = Machine("0" * 24, p.EncodedSpec("a:b"))
    session.take_warm(p.WorkerAssigned(7, capabilities=capabilities(renewable=True)))
    assert session.start(machine.Open(5)) == p.Reopen(0, 1, 5)
    action = session.handle(event)
    if isinstance(event, p.Returned):
        assert (session.pid, session.capabilities.built_under, session.state) == (7, 5, "idle")
    else:
        assert (type(action), action.seed) == (p.Begin, 5)
