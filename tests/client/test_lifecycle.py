"""The table of a session's states, with no socket."""

from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from isolate._client.lifecycle import TRANSITIONS, Event, State

events = st.lists(st.sampled_from(get_args(Event)), max_size=40)


def walk(wanted):
    state = "empty"
    for event in wanted:
        if event in TRANSITIONS[state]:
            yield state, event, (state := TRANSITIONS[state][event])


def test_every_state_can_be_closed_and_every_open_one_reset():
    assert set(TRANSITIONS) == set(get_args(State))
    for state, moves in TRANSITIONS.items():
        assert moves["close"] == "closed"
        assert moves["begin"] == ("closed" if state == "closed" else "starting")


@given(events)
def test_a_call_is_sent_only_to_a_granted_worker_and_closed_is_final(wanted):
    has_worker = closed = False
    for _, event, after in walk(wanted):
        closed |= event == "close"
        assert (after == "closed") == closed
        assert closed or has_worker or event not in ("send", "answer")
        has_worker = event == "grant" or (has_worker and event in ("send", "answer"))
        assert closed or has_worker == (after in ("idle", "busy"))
