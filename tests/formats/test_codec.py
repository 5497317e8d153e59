import collections
import dataclasses
import enum
import fractions
import pickle

import msgspec
import numpy as np
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from isolate import EncodeError
from isolate._protocol.framing import Frames, frame
from isolate._values import codec

LOCAL, REMOTE = codec.Codec(local=True), codec.Codec(local=False)
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


class Flags(enum.IntFlag):
    A = 1
    B = 2


@dataclasses.dataclass(frozen=True)
class Record:
    point: Point


class Model(pydantic.BaseModel, extra="allow"):
    pair: tuple[int, int]


text = st.text(st.characters() | st.sampled_from("\0\ud800\udfff"))
atoms = st.none() | st.booleans() | st.integers() | text | st.binary() | st.sampled_from([Colour.RED, Flags(3)])
keys = st.recursive(atoms, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=4)
dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
leaves = atoms | st.floats() | st.complex_numbers() | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0))
values = st.recursive(
    leaves | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def shape(value):
    """The value with its types spelled out, so that NaN equals NaN and 1 doesn't equal True."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(shape(key), shape(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(shape(item)) for item in value)
    return type(value), [shape(item) for item in value] if isinstance(value, list | tuple) else repr(value)


@given(values)
def test_what_goes_in_comes_out_and_encodes_the_same_again(value):
    data = REMOTE.encode(value)
    assert shape(REMOTE.decode(data)) == shape(value)
    assert REMOTE.encode(REMOTE.decode(data)) == data


@given(st.dictionaries(text | st.integers(), arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0))))
@example({"map": np.arange(1 << 17).reshape(2, -1).T, "odd": np.ones(3, "u1"), "big end": np.ones(2, ">f8")})
def test_a_dict_of_arrays_arrives_as_the_callers_own_however_its_arrays_lay(value):
    data = REMOTE.encode(value)
    arrived = REMOTE.decode(data)
    assert shape(arrived) == shape(value) and REMOTE.encode(arrived) == data
    assert all(array.flags.writeable and array.flags.aligned and array.base is None for array in arrived.values())


@pytest.mark.parametrize(
    "value",
    [
        Record(Point(1, (2,))),
        Model(pair=(1, 2), more={3}),
        collections.OrderedDict(a=1),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], 3),
        bytearray(b"x"),
        np.float16(1),
        np.str_("text"),
        np.dtype("uint8"),
        np.arange(6).reshape(2, 3).T,
        np.datetime64("2020-01-01"),
        {np.int64(1): np.ones(2), np.str_("key"): np.ones(2)},
    ],
    ids=lambda value: type(value).__name__,
)
def test_common_classes_cross_without_a_pickle(value):
    assert shape(REMOTE.decode(REMOTE.encode(value))) == shape(value)


def test_other_objects_cross_only_on_one_machine():
    value = {"board": [fractions.Fraction(1, 3)]}
    assert LOCAL.decode(LOCAL.encode(value)) == value
    with pytest.raises(EncodeError, match=r"state\['board'\]\[0\].*Fraction"):
        REMOTE.encode(value, "state")
    with pytest.raises(EncodeError, match="pickle"):
        REMOTE.decode(LOCAL.encode(value))


@pytest.mark.parametrize("name", ["this:s", "subprocess:Popen", "os:system"])
def test_a_remote_peer_can_neither_import_nor_call(name):
    data = msgspec.msgpack.encode(msgspec.msgpack.Ext(codec.OBJECT, msgspec.msgpack.encode([name, {}])))
    with pytest.raises(EncodeError):
        REMOTE.decode(data)
    assert not codec.is_plain(data)
    assert not codec.is_plain(msgspec.msgpack.encode(msgspec.msgpack.Ext(codec.PICKLE, pickle.dumps(1))))


def test_values_past_the_limits_are_refused():
    cycle, deep, wide = [], 1, [bytes(1 << 20)] * 1024
    cycle.append(cycle)
    for _ in range(codec.MAX_DEPTH):
        deep = (deep,)
    assert LOCAL.decode(LOCAL.encode(deep)) == deep
    for value, limit in (
        (cycle, "depth"),
        ([deep], "depth"),
        ([wide] * 1024, "size"),
        (np.broadcast_to(0, 2**40), "size"),
        ({"map": np.broadcast_to(0, 2**40)}, "size"),
    ):
        with pytest.raises(EncodeError, match=f"{limit} limit"):
            LOCAL.encode(value)


@given(st.binary(max_size=40), st.integers(1, 14))
def test_garbage_decodes_or_is_an_encode_error(payload, code):
    try:
        value = REMOTE.decode(msgspec.msgpack.encode(msgspec.msgpack.Ext(code, payload)))
    except EncodeError as error:
        assert "decoded" in str(error) or "pickle" in str(error)
    else:
        assert code not in (codec.ENUM, codec.OBJECT, codec.PICKLE) and value is not None


@given(st.lists(st.binary(max_size=300), max_size=6), st.integers(1, 400))
def test_frames_come_apart_however_the_stream_is_cut(messages, size):
    stream, frames = b"".join(map(frame, messages)), Frames()
    received = [raw for at in range(0, len(stream), size) for raw in frames.feed(stream[at : at + size])]
    assert [msgspec.msgpack.decode(raw) for raw in received] == messages


def test_a_generator_draws_and_spawns_as_it_would_have():
    ours = np.random.default_rng(123)
    ours.random(), ours.spawn(1)
    theirs = REMOTE.decode(REMOTE.encode(ours))
    assert (theirs.random(), theirs.spawn(1)[0].random()) == (ours.random(), ours.spawn(1)[0].random())
