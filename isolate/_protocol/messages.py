"""The messages between a client and a broker, and the calls that either one makes of a worker.

`docs/protocol.md` describes them. Journals store `EncodedSpec` and the calls, so their fields and tags are fixed:
add new fields last, with defaults.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Raw, Struct, field
from msgspec.msgpack import Decoder
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from isolate._spec import CLOSE_TIMEOUT, RESET_TIMEOUT, STEP_TIMEOUT, Episode

VERSION = 1
MAX_MESSAGE = 600 << 20  # an observation and an info at the codec's limit, and room to spare
MAX_EPISODE_ID = 1024
_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and xor or".split()  # noqa: SIM905
#: What an isolated object passes on although its name starts with an underscore.
SPECIAL_METHODS = (
    *("__call__", "__bool__", "__str__", "__bytes__", "__format__", "__hash__", "__fspath__", "__array__"),
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__next__", "__aiter__", "__anext__"),
    *("__len__", "__contains__", "__getitem__", "__setitem__", "__delitem__", "__reversed__"),
    *(f"__{name}__" for name in "eq ne lt le gt ge neg pos abs invert int float complex index".split()),  # noqa: SIM905
    *(f"__{name}__" for name in ("round", "trunc", "floor", "ceil", "divmod", "rdivmod")),
    *(f"__{form}{name}__" for name in _OPERATORS for form in ("", "r", "i")),
)
MAX_PENDING = 1024  # a session makes one call at a time, but asks where it stands after each that it cancels
TOO_MANY_PENDING = "This session has cancelled too many calls while its worker is busy. Wait, and call again."
ID_IN_USE = "Another session has this id. Choose another, or attach() to that episode."
#: An argument of this many bytes is sent and stored once, and a spec has only its digest.
LARGE = 16 << 10
#: For how long a closed session's worker stays warm.
WARM_SECONDS = 30.0
#: The present seeding rules. `docs/determinism.md` has those of earlier releases.
SEEDING = 3
NOTHING = Raw(b"\xc0")

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Levels = dict[str, int]  # of the host's loggers, by name. The root's is ""
Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{24}\Z")]
EpisodeId = Annotated[str, Meta(min_length=1, max_length=MAX_EPISODE_ID)]
Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]


class Instance(enum.Enum):
    """What crosses when a method returns `self` or `NotImplemented`. Journals have digests of these names."""

    ITSELF = 0
    NOT_IMPLEMENTED = 1
    COMPUTED = 2  # a `Get` would have run the environment's code, so it has to be asked for as a `read`


class Reference(NamedTuple):
    """What crosses in place of a value that stays in its worker. Journals have digests of these names."""

    number: int  # the worker knows it by the path `#NUMBER`
    kind: str  # the name of its class
    methods: tuple[str, ...]  # those of `SPECIAL_METHODS` that it has

    @property
    def path(self) -> str:
        """A reference with no number stands for whatever is at the path that it has for a `kind`."""
        return f"#{self.number}" if self.number else self.kind


class Filled(NamedTuple):
    """What crosses when a method has written into what it was given. Journals have digests of these names."""

    result: Any
    arrays: Any  # the edits of its arguments. In journals before format 4, the arrays that it has filled


class Confinement(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A `Sandbox` in a form that can be sent and stored."""

    private: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    network: Literal["own", "none", "host"] = "own"
    keep: tuple[str, ...] = ()
    implied: bool = False  # nobody has asked for it, so as much as the system can give will do
    holds_imports: bool = False  # no template imports the environment


class EncodedSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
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
    baseline: int | None = field(default=None, name="control")  # import under this seed, and serve a `Baseline`
    renew: bool | None = None
    private_cwd: bool | str = False
    seed_entropy: bool = False
    clock: str | None = None  # in ISO 8601, with its offset
    checkpoint: Count | None = None
    stored: dict[str, Digest] = {}  # large `kwargs`, and under "" a large `factory`
    stored_in: str | None = None  # the folder of `stored`, or None for the broker's own
    host_environ: dict[str, str | None] = {}  # what the host has set or removed since its broker began. Never stored
    seeding: int = SEEDING
    stable_paths: bool = False
    external: tuple[str, ...] = ()
    close_timeout: Seconds = CLOSE_TIMEOUT
    sandbox: Confinement | None = None
    bound: int = 0  # a digest of the plain values in an object's `factory`, since a pickle's bytes vary

    def built_with(self) -> int:
        """Return a digest of what tells two environments of one target apart. A function with no name is its code."""
        parts = {**self.kwargs, **({"": self.factory or b""} if self.target.endswith("<lambda>") else {})}
        digests = sorted((name, self.stored.get(name) or xxh3_128_hexdigest(data)) for name, data in parts.items())
        return xxh3_64_intdigest(repr([digests, self.bound]).encode())

    def file_of(self, name: str) -> Path:
        """Where the large argument with this name is stored."""
        return Path(self.stored_in or "", self.stored[name])


class Capabilities(Struct, frozen=True):
    """What a worker found out by building its environment."""

    seedable: bool
    replayable: bool
    prebuilt: bool  # so this instance will do for any seed
    built_under: int
    reuse_worker: bool
    step_timeout: float | None
    reset_timeout: float | None
    quits_gently: bool = field(name="needs_close")  # the worker is asked to quit, and not just killed
    renewable: bool = False
    drew: bool = False  # random numbers, in its constructor


class Parent(Struct, frozen=True, array_like=True):
    """The start of another journal: a file in `parents/`, and how much of it counts."""

    name: Token
    size: Count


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


class Get(Call, tag=4):
    path: str
    probe: bool = False  # answer (kind, value), for integrations that forward attribute access
    references: bool = False  # the kind may then be "reference", with one that has no number
    read_at: Count | None = None  # only say what has become of the value that was read here after so many calls


class Set(Call, tag=5):
    path: str
    value: Raw
    delete: bool = False
    #: With this, `value` lists edits of what is at `path`. In a setting it is the name of its one edit.
    edit: str | None = None


Style = Literal["value", "json", "text", "python", "blocks"]


class Form(Struct, array_like=True, frozen=True):
    """In what form a result is to come, since a model is to see it."""

    style: Style
    most_chars: Count
    asked: str | None = None  # the JSON of the model's own arguments, if they have been converted


class Invoke(Call, tag=6):
    path: str
    arguments: Raw  # [args, kwargs]
    compare: bool = False  # say whether the call changed the environment
    read: bool = False  # `path` is a property, which runs code as a method does. Answer as for a `probe`
    references: bool = False  # answer with a `Reference` to a result that can't be copied, or would go stale
    fills: bool = False  # a `Filled` has edits. Earlier journals have digests of one with arrays
    form: Form | None = None


class Reset(Call, tag=1):
    episode_id: EpisodeId
    seed: Count | None
    kwargs: Raw
    extra_query: str | None = None  # a service to call afterwards, whose result rides along
    reseed: bool = True  # if not, the generators go on from the constructor, and the environment is given no seed
    generated: bool = False  # the episode's id is of a series, and so is new
    settings: tuple[Set | Invoke, ...] = ()  # to be made first, as the caller has made them on an earlier environment


class Renew(Reset, tag=8):
    """Drop the environment and its journal, and reset a new copy. Its `seq` is 1."""


class StepCall(Call, tag=2):
    action: Raw
    extra_query: str | None = None


class UnseededReset(Call, tag=3):
    """Gymnasium's unseeded reset: a new game that goes on with the same random streams and journal."""

    kwargs: Raw


class Tag(Call, tag=9):
    tags: Raw


class SetLevels(Call, tag=10):
    """The host's loggers have these levels now. This alone gets no answer."""

    levels: Levels


class GetPosition(Call, tag=7):
    """Where does the episode stand? Asked after a call whose answer was never read."""


class Rest(Call, tag=11):
    """The session is being closed: drop the environment, and stay warm for a `Reopen`."""

    replaced: bool = False  # close the environment as a reset would


class Reopen(Call, tag=12):
    """After a `Rest`: build the environment under this seed, as a new worker would."""

    seed: Count


AnyCall = Reset | Renew | StepCall | UnseededReset | Get | Set | Invoke | Tag | SetLevels | GetPosition | Rest | Reopen
#: The calls that start an episode.
RESETS = (Reset, UnseededReset)
decode_call: Callable[[Raw | memoryview | bytes], AnyCall] = Decoder(AnyCall).decode


class Logged(Struct, array_like=True):
    """A record of `logging`."""

    logger: str
    level: int
    text: str
    file: str = ""
    line: int = 0
    trace: str | None = None
    extra: dict[str, str | int | float | bool | None] = {}


class Warned(Struct, array_like=True):
    """A call of `warnings.warn`."""

    categories: list[str]  # the warning's class and its bases
    text: str
    file: str
    line: int


class Notices(Struct, omit_defaults=True):
    """What rides along with an answer. Most answers have none."""

    logged: list[Logged] = []
    warned: list[Warned] = []
    advice: list[str] = []  # of ours, to be logged once
    #: A generator that no seed reaches has been drawn from: its name, and a digest of the state that this left it in.
    unreached: tuple[str, int] | None = None
    checkpoint: bool = False  # there is one at this call
    changed: bool = False  # by a call that was to `compare`
    no_checkpoint: str | None = None  # why the one that the spec asks for at this call wasn't made


class Answer(Struct, array_like=True):
    seq: int  # the number of calls in the journal now


class Stepped(Answer, tag=1):
    index: int
    observation: Raw
    reward: Raw
    terminated: bool
    truncated: bool
    info: Raw
    extra_result: Raw
    notices: Notices | None = None


class Returned(Answer, tag=2):
    value: Raw
    notices: Notices | None = None


class Failed(Answer, tag=3):
    failure: Failure
    fatal: bool = False  # the worker exits, as it is ahead of its journal
    notices: Notices | None = None


class Position(Answer, tag=4):
    episode_id: str | None
    seed: int | None
    last: Stepped | None
    notices: Notices | None = None


class Declined(Answer, tag=5):
    """A renewed or a warm worker wouldn't equal a new process."""

    notices: Notices | None = None
    closed: bool = False  # that showed only once the environment had been closed, so its episode is over


class Shelved(Answer, tag=6):
    """A `Stepped` whose observation lies in the shared memory that came with the client's pipes."""

    answer: Stepped
    start: int
    end: int


AnyAnswer = Stepped | Returned | Failed | Position | Declined
decode_answer: Callable[[Raw | memoryview | bytes], AnyAnswer] = Decoder(AnyAnswer).decode


# Requests, which the broker answers.


class Hello(Struct, tag="hello"):
    pass


class Begin(Struct, tag="begin", forbid_unknown_fields=True):
    """Give the session a worker whose environment was built under `seed`, and reserve the episode id.

    A field of another release may ask for something else than a new worker, so isn't ignored.
    """

    session: Token
    spec: EncodedSpec = field(name="recipe")
    seed: Count
    episode_id: EpisodeId | None = None
    levels: Levels = {}
    chosen: bool = True  # False if the id is random, and so can't be in use


class Claim(Struct, tag="claim"):
    """Reserve an id that the caller chose, for a reset of the present worker."""

    session: Token
    episode_id: EpisodeId


class Deposit(Struct, tag="deposit"):
    """Store a large argument."""

    data: bytes


class Retain(Struct, tag="retain"):
    """On a new connection: these sessions are live, under these ids, even if this broker has never heard of them."""

    episodes: list[tuple[Token, EpisodeId]]
    snapshots: list[Point] = []


class TakeSnapshot(Struct, tag="snapshot"):
    """Keep the session's position, which is `seq` calls, under the name `snapshot`."""

    session: Token
    seq: Count
    snapshot: Token


class CloseSnapshot(Struct, tag="close_snapshot"):
    snapshot: Token


class Point(Struct, tag="point", frozen=True):
    """A snapshot. With its `parent`, even a broker that has never heard of it can replay up to it."""

    snapshot: Token
    seq: Count
    parent: Parent | None
    recall: bool = False  # a worker that replays up to it keeps what the model has seen


class FindResumable(Struct, tag="find_resumable"):
    """Which rollouts of this target does the state folder have?"""

    target: str
    built_with: int  # as `EncodedSpec.built_with` gives it


class LocateCall(Struct, tag="locate_call"):
    """Answer with the `Point` of a rollout that lies after so many of its model's calls, or after all."""

    episode_id: EpisodeId
    calls: Count | None


class Restore(Struct, tag="restore"):
    """Give the session a worker that stands at `seq` calls: of its own journal, or of a snapshot's."""

    session: Token
    episode_id: EpisodeId | None  # None before the first reset
    seq: Count
    context: EncodedSpec | None = None  # for its `path`, `cwd` and `host_environ`
    renamed: EpisodeId | None = None  # the id of a reset that was never answered
    point: Point | None = None  # from which the episode is a new branch


class Attach(Struct, tag="attach"):
    session: Token
    episode_id: EpisodeId
    context: EncodedSpec | None = None


class Fork(Struct, tag="branch"):
    session: Token
    seq: Count
    children: Annotated[list[tuple[Token, EpisodeId]], Meta(min_length=1)]


class Relay(Struct, tag="relay"):
    session: Token
    call: Raw
    levels: Levels | None = None  # if they have changed


class ExplainDeath(Struct, tag="inquest"):
    """The worker didn't answer `call`. End it if it still lives, and say what became of it."""

    session: Token
    call: Raw
    silent: bool = False  # no answer in time, as opposed to a broken connection


class Tail(Struct, tag="tail"):
    """What has the session's worker printed?"""

    session: Token


class ShowJournal(Struct, tag="show_journal"):
    """Which file has this episode alone?"""

    episode_id: EpisodeId


class TagClosed(Struct, tag="tag_closed"):
    """Add tags to the episode with which this session was closed, after `seq` calls."""

    session: Token
    episode_id: EpisodeId
    seq: Count
    tags: Raw


class Close(Struct, tag="close"):
    session: Token
    abandon: bool = False  # leave the episode to be attached
    replaced: bool = False  # close the environment as a reset would


class ListEpisodes(Struct, tag="survey"):
    memory: bool = False
    episode_id: EpisodeId | None = None


class Leave(Struct, tag="leave"):
    """Close all of this client's sessions."""


Request = (
    Hello
    | Begin
    | Claim
    | Deposit
    | Retain
    | TakeSnapshot
    | CloseSnapshot
    | FindResumable
    | LocateCall
    | Restore
    | Attach
    | Fork
    | Relay
    | ExplainDeath
    | Tail
    | ShowJournal
    | TagClosed
    | Close
    | ListEpisodes
    | Leave
)


class Welcome(Struct, tag="welcome"):
    pid: int
    node: str


class WorkerAssigned(Struct, tag="grant"):
    pid: int | None
    socket: str | None = field(default=None, name="lane")  # the worker's own, for a client on its machine
    capabilities: Capabilities | None = field(default=None, name="traits")
    position: Position | None = None
    spec: EncodedSpec | None = field(default=None, name="recipe")  # for `Attach`
    journals: tuple[str, str] | None = None  # the folder and the owner, which with an id give a journal's path
    checkpoint: bool = False  # there is one at `position`
    folder: str | None = None  # with the session's own files


class WorkersAssigned(Struct, tag="grants"):
    workers: list[WorkerAssigned] = field(name="grants")


class Relayed(Struct, tag="relayed"):
    answer: Raw


class Gone(Struct, tag="gone"):
    """The session's worker is no more. With no `failure`, this broker doesn't know the session."""

    failure: Failure | None = None
    in_call: bool = False
    notices: Notices | None = None  # of the call in which it died


class Printed(Struct, tag="printed"):
    text: str


class Listing(Struct, tag="listing"):
    episodes: list[Episode]
    sessions: int
    capacity: int
    warm: list[str]  # targets that have a template, unless a guest asks


class Resumable(Struct, array_like=True):
    key: str  # as JSON
    episode_id: str
    finished: bool


class Resumables(Struct, tag="resumables"):
    rollouts: list[Resumable]


class Done(Struct, tag="done", omit_defaults=True):
    warning: str | None = None  # after a `Close`: the environment's own `close` raised, or was cut short
    cut_short: bool = False


class Missing(Struct, tag="missing"):
    """`Deposit` the spec's large arguments, and ask again."""


Reply = (
    Welcome
    | WorkerAssigned
    | WorkersAssigned
    | Point
    | Relayed
    | Gone
    | Printed
    | Listing
    | Done
    | Missing
    | Failure
    | Resumables
)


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
