"""Formats 1 to 3, byte for byte. Journals hold these bytes and their digests, so a change needs a new format."""

import collections
import http

import msgspec
import numpy as np
import pytest
from msgspec import Raw

from isolate import _journal as journal
from isolate._protocol import messages as p
from isolate._values.codec import Codec
from tests.formats.test_codec import Model, Point, Record

NIL = Raw(b"\xc0")
STEP = p.StepCall(1, None, NIL)
SPEC = p.EncodedSpec("a:b", {"k": b"\1"}, b"f", {"E": "e"}, "py", 1.0, 2.0, 3, True, True, True, ("p",), "c", "n", 0)
NEWER_SPEC = p.EncodedSpec(
    "a:b", renew=True, private_cwd="d", seed_entropy=True, clock="t", checkpoint=1, stored={"k": "0" * 32}
)
VALUES = [
    (
        [None, True, -1, 300, 0.5, "é", b"b", {"b": 1, "a": 2}],
        "98c0c3ffcd012ccb3fe0000000000000a2c3a9c4016282a16201a16102",
    ),
    ((1, (2,)), "c706019201d5019102"),
    ({3, 1, "a"}, "c70502930103a161"),
    (frozenset({2, 1}), "c70303920102"),
    (-(2**70), "c70904c00000000000000000"),
    ("\ud800", "c70305eda080"),
    (bytearray(b"b"), "d40662"),
    (1 + 2j, "c7130792cb3ff0000000000000cb4000000000000000"),
    (np.arange(4, dtype="<i2").reshape(2, 2).T, "c711080892a33c69329202020000020001000300"),
    (np.array(["a"]), "c70c080792a33c5531910161000000"),
    (np.float32(1), "c70b090692a33c6634900000803f"),
    (np.dtype("<f4"), "c7030a3c6634"),
    (http.HTTPStatus.OK, "c7160b93af687474703a48545450537461747573a24f4bccc8"),
    (
        Record(Point(1, 2)),
        "c74e0c92bf74657374732e666f726d6174732e746573745f636f6465633a5265636f726481a5706f696e74c7230c92be74657374"
        "732e666f726d6174732e746573745f636f6465633a506f696e74920102",
    ),
    (
        Model(pair=(1, 2)),
        "c7810c92be74657374732e666f726d6174732e746573745f636f6465633a4d6f64656c84a85f5f646963745f5f81a470616972c7"
        "0301920102b25f5f707964616e7469635f65787472615f5f80b75f5f707964616e7469635f6669656c64735f7365745f5fc70602"
        "91a470616972b45f5f707964616e7469635f707269766174655f5fc0",
    ),
    (collections.OrderedDict(a=1), "c71d0c92b7636f6c6c656374696f6e733a4f7264657265644469637481a16101"),
    (collections.deque([1], 2), "c7170c92b1636f6c6c656374696f6e733a646571756592910102"),
    ({"a": np.ones(1, "u1"), "b": np.zeros((1, 1), "<i2")}, "c7190e140082a16192a37c75319101a16292a33c6932920101010000"),
    ({(1,): 2}, "81d501910102"),
]
RECORDS = [
    (p.Reset(1, 2.0, "id", 3, NIL, "w"), "970101cb4000000000000000a2696403c0a177"),
    (p.StepCall(1, None, NIL), "950201c0c0c0"),
    (p.UnseededReset(1, None, NIL), "940301c0c0"),
    (p.Set(1, None, "a", NIL), "950501c0a161c0"),
    (p.Invoke(1, None, "a", NIL), "950601c0a161c0"),
    (
        journal.Header(SPEC, 1, True, {"v": "1"}, "owner", "session", False),
        "98008fa6746172676574a3613a62a66b776172677381a16bc40101a7666163746f7279c40166a7656e7669726f6e81a145a165a6"
        "707974686f6ea27079ac737465705f74696d656f7574cb3ff0000000000000ad72657365745f74696d656f7574cb400000000000"
        "0000ac6d656d6f72795f6c696d697403a87072656275696c64c3ac72657573655f776f726b6572c3aa7265706c617961626c65c3"
        "a47061746891a170a3637764a163a5616c696173a16ea7636f6e74726f6c0001c381a176a131a56f776e6572a773657373696f6e"
        "c2",
    ),
    (journal.Executed(STEP, (1, 2, 3, True, False)), "9301950201c0c0c095010203c3c2"),
    (journal.NewHolder("session", True, "id"), "9402a773657373696f6ec3a26964"),
    (journal.Fatal(STEP, "how"), "9303950201c0c0c0a3686f77"),
    (journal.Sealed(), "9104"),
    # What format 2 adds
    (p.Reset(1, None, "id", 3, NIL, None, False), "980101c0a2696403c0c0c2"),
    (p.Renew(1, None, "id", 3, NIL), "980801c0a2696403c0c0c3"),
    (p.Invoke(1, None, "a", NIL, True), "960601c0a161c0c3"),
    (p.Tag(1, None, NIL), "940901c0c0"),
    (
        journal.Executed(STEP, 1, 0.5, journal.RecordedResult(2, [b"a", (3, 4)], NIL, NIL, "e")),
        "9501950201c0c0c001cb3fe0000000000000950292c40161920304c0c0a165",
    ),
    (journal.NewHolder("session", True, "id", 0.5), "9502a773657373696f6ec3a26964cb3fe0000000000000"),
    (
        journal.Header(NEWER_SPEC, 1, True, {}, "", "", True, 2),
        "9900de0007a6746172676574a3613a62a572656e6577c3ab707269766174655f637764a164ac736565645f656e74726f7079c3a5"
        "636c6f636ba174aa636865636b706f696e7401a673746f72656481a16bd920303030303030303030303030303030303030303030"
        "303030303030303030303001c380a0a0c302",
    ),
    # What format 3 adds
    (p.Invoke(1, None, "a", NIL, False, False, True), "980601c0a161c0c2c2c3"),
    (p.Set(1, None, "a", NIL, True), "960501c0a161c0c3"),
    (journal.External("a.b", 1, False, b"r", True), "9605a3612e6201c2c40172c3"),
    (journal.NewHolder("s", True, "id", 0.5, "f"), "9602a173c3a26964cb3fe0000000000000a166"),
    (
        journal.Header(p.EncodedSpec("a:b"), 1, True, {}, "", "", True, 3, "f", p.Parent("0" * 24, 9)),
        f"9b0081a6746172676574a3613a6201c380a0a0c303a16692b8{'30' * 24}09",
    ),
    # What format 4 adds
    (p.Renew(1, None, "id", 3, NIL, None, True, True), "990801c0a2696403c0c0c3c3"),
    (journal.Episode("id", 3, "s", True), "9506a2696403a173c3"),
    (journal.Tagged(NIL), "9207c0"),
]


@pytest.mark.parametrize(("value", "data"), VALUES, ids=range(len(VALUES)))
def test_a_value_has_these_bytes(value, data):
    for local in (False, True):
        assert bytes(Codec(local=local, in_worker=True).encode(value)).hex() == data


@pytest.mark.parametrize(("record", "data"), RECORDS, ids=range(len(RECORDS)))
def test_these_bytes_are_read_as_this_call_or_record(record, data):
    kind = p.AnyCall if isinstance(record, p.Call) else journal.Record
    assert msgspec.msgpack.decode(bytes.fromhex(data), type=kind) == record


def test_a_journal_has_this_name():
    assert journal.path_of("", "owner", "id") == "9fffa08ac222bdb1a9790a0ac33ee8eb.journal"
    assert journal.series.series_of("", "owner", "label/00" + "a" * 18) == "a2530632db23ee0a6ab1a5e206016439.series"


def test_a_record_has_these_bytes_around_it():
    assert journal.pack(journal.Tagged(NIL)).hex() == "0103000000fcffffffa16ea8630cef9a529207c00a"


def test_a_new_journal_says_its_format_and_its_seeding_rules(runtime):
    with runtime.open("python:tests.envs:Draws") as session:
        session.reset()
        assert session.journal.read_bytes().startswith(b"isolate journal 4\n")
        with journal.Reader(session.journal) as reader:
            assert reader.header.seeding == 3
