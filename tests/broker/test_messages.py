"""Malformed and out-of-order messages get an error, and a healthy session goes on."""

import contextlib
import itertools
import socket
import threading

import msgspec
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.msgpack import decode, encode

import isolate
from isolate._protocol import messages as p
from isolate._protocol.framing import frame
from tests.support import EVERYTHING, Served, tiny, wait_until

SESSION = "0" * 24
BEGIN = p.Begin(SESSION, p.EncodedSpec("python:tests.envs:Draws"), 1, "raw")
NUMBERS = itertools.count()
DEEP = b"\x91" * 100_000 + b"\xc0"
junk = st.recursive(
    st.none() | st.integers(-5, 2**63) | st.floats() | st.sampled_from([SESSION, "raw", ""]) | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@pytest.fixture(scope="module")
def served():
    with Served(*EVERYTHING) as served:
        yield served


@pytest.fixture(scope="module")
def healthy(served):
    with isolate.connect(served.address) as client, client.open(tiny("Echo")) as session:
        session.reset()
        pid = session.pid
        yield lambda: session.step(1).observation == 1 and session.pid == pid


@pytest.fixture(scope="module")
def dealer(served):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo, dealer.linger = 30_000, 0
        dealer.connect(served.address)
        yield dealer


def exchange(dealer, *frames):
    dealer.send_multipart(frames)
    while not ((batch := decode(dealer.recv(), type=p.Replies)).replies or batch.failure):
        pass  # a greeting
    return batch.failure or decode(batch.replies[0][1], type=p.Reply)


def batch(request, number=None):
    body = Raw(request if isinstance(request, bytes) else encode(request))
    return encode(p.Requests(p.VERSION, [(next(NUMBERS) if number is None else number, body)]))


@given(st.data())
def test_a_truncated_or_deeply_nested_message_gets_an_error(dealer, healthy, data):
    whole = batch(BEGIN, 0)
    cut = st.integers(0, len(whole) - 1).map(lambda end: [whole[:end]])
    frames = data.draw(
        cut | st.sampled_from([[DEEP], [batch(DEEP)], [whole, whole], [b"\x92\x01\xdd\xff\xff\xff\xff"]])
    )
    assert exchange(dealer, *frames).kind == "ProtocolError" and healthy()


@given(
    st.sampled_from(["attach", "begin", "branch", "close", "inquest", "relay", "restore", "tail", "other"]), st.data()
)
def test_a_request_with_any_fields_gets_a_reply(dealer, served, healthy, kind, data):
    names = st.sampled_from(["session", "spec", "seed", "seq", "episode_id", "children", "call", "context"])
    reply = exchange(dealer, batch({"type": kind, "session": SESSION, **data.draw(st.dictionaries(names, junk))}))
    assert isinstance(reply, p.Failure | p.Gone | p.Printed | p.Done) and healthy() and "Traceback" not in served.log


def test_a_retry_is_answered_again_and_a_call_out_of_order_is_refused(dealer, healthy):
    def call(call):
        return decode(exchange(dealer, batch(p.Relay(SESSION, Raw(encode(call))))).answer, type=p.AnyAnswer)

    assert exchange(dealer, batch(BEGIN, 10**9)).pid == exchange(dealer, batch(BEGIN, 10**9)).pid
    call(p.Reset(1, 5, "raw", 1, Raw(encode({}))))
    first = call(p.StepCall(2, 5, Raw(encode("go"))))
    assert call(p.StepCall(2, 5, Raw(encode("go")))) == first
    assert [call(p.StepCall(seq, 5, Raw(encode("no")))).failure.kind for seq in (1, 2, 4)] == ["ProtocolError"] * 3
    assert call(p.StepCall(3, 5, Raw(encode("go")))).index == 2 and healthy()
    exchange(dealer, batch(p.Close(SESSION)))


def test_an_oversized_message_is_dropped_with_its_connection(served, healthy):
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    with socket.create_connection(("127.0.0.1", int(served.address.rpartition(":")[2])), timeout=30) as raw:
        raw.sendall(greeting + bytes([4, len(ready)]) + ready + b"\x02" + (p.MAX_MESSAGE + 1).to_bytes(8, "big"))
        with contextlib.suppress(ConnectionResetError):
            while raw.recv(4096):
                pass
    assert healthy()


def test_a_protocol_mismatch_names_both_versions_at_either_end(dealer, served):
    message = exchange(dealer, encode([7, {"anything": "else"}])).message
    assert "version 7" in message and "version 1" in message
    wait_until(lambda: "ProtocolError" in served.log)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as future:
        future.rcvtimeo = 30_000
        port = future.bind_to_random_port("tcp://127.0.0.1")
        (
            thread := threading.Thread(target=lambda: future.send_multipart([future.recv_multipart()[0], encode([7])]))
        ).start()
        with pytest.raises(isolate.ProtocolError, match=r"version 7.*version 1"):
            isolate.connect(f"tcp://127.0.0.1:{port}")
        thread.join()


@pytest.mark.parametrize("data", [frame([99]), b"\x01\0\0\0\xc1", b"\xff\xff\xff\xff"])
def test_a_malformed_frame_on_a_workers_socket_gets_an_error(runtime, data):
    with runtime.open(tiny("Echo")) as session, socket.socket(socket.AF_UNIX) as direct:
        direct.settimeout(30)
        direct.connect(session._driver.channel._path)
        direct.sendall(data)
        assert msgspec.msgpack.decode(direct.recv(4096)[4:], type=p.AnyAnswer).failure.kind == "ProtocolError"
        assert session.reset().index == 0
