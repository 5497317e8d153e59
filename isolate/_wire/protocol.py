"""The messages between a client and a broker, and the calls that either one makes of a worker.

`docs/protocol.md` describes them. Journals store `Recipe` and the calls, so their fields and tags are fixed:
add new fields last, with defaults.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.msgpack import Decoder

from isolate._spec import RESET_TIMEOUT, STEP_TIMEOUT, Episode

VERSION = 1
MAX_MESSAGE = 600 << 20  # an observation and an info at the codec's limit, and room to spare
MAX_EPISODE_ID = 1024
MAX_PENDING = 1024  # a session makes one call at a time, but asks where it stands after each that it cancels
TOO_MANY_PENDING = "This session has cancelled too many calls while its worker is busy. Wait, and call again."

Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{24}\Z")]
EpisodeId = Annotated[str, Meta(min_length=1, max_length=MAX_EPISODE_ID)]
Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]


class Recipe(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A `Spec` in a form that can be sent and stored. A field of a later release may be a limit, so isn't ignored."""

    target: str
    kwargs: dict[str, bytes] = {}
    factory: bytes | None = None  # a pickled callable, for which `target` is only a label
    environ: dict[str, str] = {}
    python: str | None = None
    step_timeout: Seconds | None = STEP_TIMEOUT
    reset_timeout: Seconds | None = RESET_TIMEOUT
    memory_limit: Annotated[int, Meta(gt=0)] | None = None
    prebuild: bool | None = None
    reuse_worker: bool = False
    replayable: bool | None = None
    path: tuple[str, ...] | None = None  # where modules are found; None for the broker's own
    cwd: str | None = None
    alias: str | None = None  # the operator's name for it
    control: int | None = None  # import under this seed, and serve `workers.control` instead


class Traits(Struct, frozen=True):
    """What a worker found out by building its environment."""

    seedable: bool
    replayable: bool
    prebuilt: bool  # so this instance will do for any seed
    built_under: int
    reuse_worker: bool
    step_timeout: float | None
    reset_timeout: float | None
    needs_close: bool


class Failure(Struct, tag="failure", omit_defaults=True):
    """An error on its way to the caller. `kind` names a class of `isolate.errors`."""

    kind: str
    message: str
    trace: str = ""
    details: dict[str, Any] = {}


# Calls, which a worker answers.


class Call(Struct, array_like=True):
    seq: Count  # one more than the number of calls in the journal
    timeout: Seconds | None


class Reset(Call, tag=1):
    episode_id: EpisodeId
    seed: Count | None
    kwargs: Raw
    watch: str | None = None  # a service to call afterwards, whose result rides along


class Act(Call, tag=2):
    action: Raw
    watch: str | None = None


class Rollover(Call, tag=3):
    """Gymnasium's unseeded reset: a new game that goes on with the same random streams and journal."""

    kwargs: Raw


class Get(Call, tag=4):
    path: str
    probe: bool = False  # answer (kind, value), for faces that forward attribute access


class Set(Call, tag=5):
    path: str
    value: Raw


class Invoke(Call, tag=6):
    path: str
    arguments: Raw  # [args, kwargs]


class Locate(Call, tag=7):
    """Where does the episode stand? Asked after a call whose answer was never read."""


AnyCall = Reset | Act | Rollover | Get | Set | Invoke | Locate
decode_call: Callable[[Raw | memoryview], AnyCall] = Decoder(AnyCall).decode


class Answer(Struct, array_like=True):
    seq: int  # the number of calls in the journal now


class Stepped(Answer, tag=1):
    index: int
    observation: Raw
    reward: Raw
    terminated: bool
    truncated: bool
    info: Raw
    watched: Raw


class Returned(Answer, tag=2):
    value: Raw


class Failed(Answer, tag=3):
    failure: Failure
    fatal: bool = False  # the worker exits, as it is ahead of its journal


class Position(Answer, tag=4):
    episode_id: str | None
    seed: int | None
    last: Stepped | None


AnyAnswer = Stepped | Returned | Failed | Position


# Requests, which the broker answers.


class Hello(Struct, tag="hello"):
    pass


class Begin(Struct, tag="begin"):
    """Give the session a worker whose environment was built under `seed`, and reserve the episode id."""

    session: Token
    recipe: Recipe
    seed: Count
    episode_id: EpisodeId | None = None
    keep: bool = False  # the present worker will do, if it lives


class Restore(Struct, tag="restore"):
    """Give the session a worker that has replayed its journal's first `seq` calls."""

    session: Token
    episode_id: EpisodeId
    seq: Count
    context: Recipe | None = None  # for its `path` and `cwd`


class Attach(Struct, tag="attach"):
    session: Token
    episode_id: EpisodeId
    context: Recipe | None = None


class Branch(Struct, tag="branch"):
    session: Token
    seq: Count
    children: Annotated[list[tuple[Token, EpisodeId]], Meta(min_length=1)]


class Relay(Struct, tag="relay"):
    session: Token
    call: Raw


class Inquest(Struct, tag="inquest"):
    """The worker didn't answer `call`. End it if it still lives, and say what became of it."""

    session: Token
    call: Raw
    silent: bool = False  # no answer in time, as opposed to a broken connection


class Tail(Struct, tag="tail"):
    """What has the session's worker printed?"""

    session: Token


class Close(Struct, tag="close"):
    session: Token
    abandon: bool = False  # leave the episode to be attached


class Survey(Struct, tag="survey"):
    memory: bool = False
    episode_id: EpisodeId | None = None


class Leave(Struct, tag="leave"):
    """Close all of this client's sessions."""


Request = Hello | Begin | Restore | Attach | Branch | Relay | Inquest | Tail | Close | Survey | Leave


class Welcome(Struct, tag="welcome"):
    pid: int
    node: str


class Grant(Struct, tag="grant"):
    pid: int | None
    lane: str | None = None  # the worker's own socket, for a client on its machine
    journal: str | None = None
    traits: Traits | None = None
    position: Position | None = None
    recipe: Recipe | None = None  # for `Attach`


class Grants(Struct, tag="grants"):
    grants: list[Grant]


class Relayed(Struct, tag="relayed"):
    answer: Raw


class Gone(Struct, tag="gone"):
    """The session's worker is no more. With no `failure`, this broker doesn't know the session."""

    failure: Failure | None = None
    in_call: bool = False


class Printed(Struct, tag="printed"):
    text: str


class Listing(Struct, tag="listing"):
    episodes: list[Episode]
    sessions: int
    capacity: int
    warm: list[str]  # targets that have a template, unless a guest asks


class Done(Struct, tag="done"):
    pass


Reply = Welcome | Grant | Grants | Relayed | Gone | Printed | Listing | Done | Failure


class Requests(Struct, array_like=True):
    """One ZeroMQ message from a client. With nothing in it, it is a ping."""

    version: int
    requests: list[tuple[Count, Raw]] = []
    received: list[int] = []  # replies that the broker may now forget
    awaited: list[int] | None = None  # on a new connection: the broker may forget all but these


class Replies(Struct, array_like=True):
    version: int
    replies: list[tuple[int, Raw]] = []
    failure: Failure | None = None  # the whole message was refused
