"""The records of a journal, and the names of its files.

`docs/journals.md` gives the format. Released journals must open for ever: add fields last, with defaults.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import struct

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from isolate._protocol.messages import NOTHING, AnyCall, EncodedSpec, Invoke, Parent, StepCall, Tag
from isolate._values import delta

VERSION = 4
SUFFIX = ".journal"
SERIES = ".series"
#: The tag for a rollout's reward that didn't come from its `get_reward`.
GIVEN_REWARD = "isolate_reward"
#: The tag for what a model was shown of a call that its environment never got, or that was undone.
SHOWN = "isolate_shown"
#: With that: the name and the arguments of a call that the environment never got.
ASKED = "isolate_asked"

digest = xxh3_64_intdigest

MAGIC = b"isolate journal "
PREAMBLE = MAGIC + b"%d\n" % VERSION
# A record's length, its complement and the payload's checksum. The complement tells a damaged length from
# a record that was cut short.
HEAD = struct.Struct("<IIQ")
ALL_BITS = 0xFFFFFFFF
# Since version 4 a record has one byte more on each side. The first is its state, and is zero until it is whole.
# The last keeps its payload apart from the zeros that follow it.
WHOLE, GONE = 1, 2
END = b"\n"

# A step: digests of observation, reward and info, then terminated and truncated. A value: its digest.
# A failure: the name of what was raised.
Outcome = tuple[int, int, int, bool, bool] | int | str


class Header(Struct, tag=0, array_like=True):
    spec: EncodedSpec
    seed: int  # the one that the environment was built under
    replayable: bool
    versions: dict[str, str]
    owner: str
    session: str
    local: bool
    seeding: int = 1  # the rules that it was made under, and is replayed under
    folder: str | None = None  # the path at which it saw its own files
    parent: Parent | None = None  # whose records come before this file's
    parameters: dict[str, list[str]] = {}  # of each method of an object, if the run is recorded
    withheld: list[str] = []  # in a copy for sending: the constructor's arguments that it lacks
    withheld_environ: list[str] = []

    @property
    def is_object(self) -> bool:
        """Is it an isolated object's, whose method calls count as steps?"""
        return self.spec.target.startswith("object:")


class RecordedResult(Struct, array_like=True):
    """What a call gave, in a run that is recorded."""

    stream: int  # whose observation it is. `pieces` may quote the last value of this stream
    pieces: list[bytes | tuple[int, int]]  # of the observation or the result
    reward: Raw = NOTHING
    info: Raw = NOTHING
    error: str | None = None
    shown: str | None = None  # the error, as a model is told it


class RecordedValues:
    """Puts together the observations and results of one journal, as its records are read in order."""

    def __init__(self) -> None:
        self._latest: dict[int, bytes] = {}

    def next(self, recorded: RecordedResult) -> bytes:
        self._latest[recorded.stream] = value = delta.joined(self._latest.get(recorded.stream, b""), recorded.pieces)
        return value


class Executed(Struct, tag=1, array_like=True, omit_defaults=True):
    call: AnyCall  # a writer may give the call's bytes, as a `Raw`
    outcome: Outcome
    started: float | None = None  # for a reset, in seconds since 1970
    recorded: RecordedResult | None = None


class NewHolder(Struct, tag=2, array_like=True):
    """From here on another session holds the episode. A fork also has an id of its own."""

    session: str
    local: bool
    episode_id: str
    started: float | None = None
    folder: str | None = None


class Fatal(Struct, tag=3, array_like=True):
    """The call in which the worker died. It ends the journal that is kept of a crash."""

    call: AnyCall
    reason: str


class Sealed(Struct, tag=4, array_like=True):
    """Up to version 3: the journal reached 1 GiB, and the episode went on without it."""


class External(Struct, tag=5, array_like=True):
    """What a function of the spec's `external` gave. It comes ahead of the call that it was a part of."""

    name: str
    arguments: int  # the digest of the arguments
    raised: bool
    result: bytes  # empty if it has had no answer so far. A later record with its number may have one
    awaited: bool
    number: int = 0  # in the order in which the calls began. Journals before format 4 have none
    lane: str = ""  # the thread, or the task of a pool, that made the call
    seconds: float = 0.0  # for which other work could go on meanwhile
    between_calls: bool = False
    pickled: bytes = b""  # a pickle of an error, or of a result that holds an HTTP exchange


class Episode(Struct, tag=6, array_like=True):
    """In a series, this begins a new environment's records. Its state is `GONE` once the episode has left."""

    episode_id: str
    seed: int  # the one that the environment was built under
    session: str
    local: bool


class Tagged(Struct, tag=7, array_like=True):
    """Tags that came after the session was closed."""

    tags: Raw


Record = Header | Executed | NewHolder | Fatal | Sealed | External | Episode | Tagged

_SHA256 = hashlib.sha256()  # a copy is quicker than having OpenSSL look the algorithm up for each episode
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Record).decode


def is_the_models(call: AnyCall) -> bool:
    """Does this stand for a call that a rollout's model has made?"""
    if isinstance(call, Tag):
        return bytes(call.tags).startswith(encode(SHOWN), 1)
    return isinstance(call, StepCall) or (isinstance(call, Invoke) and call.form is not None)


def path_of(folder: str, owner: str, episode_id: str) -> str:
    """Name the file by a hash, since an episode id is any text."""
    (name := _SHA256.copy()).update(encode((owner, episode_id)))
    return os.path.join(folder, name.hexdigest()[:32] + SUFFIX)


def draft_of(folder: str, session: str) -> str:
    """Name the journal of a session that has been called but not yet reset."""
    return os.path.join(folder, f"{session}.draft")


def arguments_of(folder: str, owner: str = "") -> str:
    """Return where the large arguments of the journals in `folder` are kept. Each key has a folder of its own."""
    arguments = os.path.join(os.path.dirname(folder), "arguments")
    return os.path.join(arguments, hashlib.sha256(owner.encode()).hexdigest()[:16]) if owner else arguments


def parents_of(folder: str) -> str:
    """Return where the journals are kept that those in `folder` begin with."""
    return os.path.join(os.path.dirname(os.path.abspath(folder)), "parents")


def copies_of(folder: str) -> str:
    """Return where the episodes of the series in `folder` are copied to, when their journals are asked for."""
    return os.path.join(os.path.dirname(folder), "copies")


def replay_command(path: str, header: Header) -> str:
    return f"isolate replay {shlex.quote(path)}{'' if header.replayable else ' --force'}"


def pack(record: Record) -> bytes:
    payload = encode(record)
    return bytes([WHOLE]) + HEAD.pack(len(payload), len(payload) ^ ALL_BITS, digest(payload)) + payload + END
