"""The instructions that the supervisor gives templates and workers, and their reports. Most get one report each."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from isolate._protocol.messages import Capabilities, EncodedSpec, Failure, Levels, Parent, Position


class Instruction(Struct, array_like=True):
    pass


class Boot(Instruction, tag=101):
    """To a new interpreter: import the library of this spec's family, if it is to `load`."""

    spec: EncodedSpec
    load: bool


class ForkProcess(Instruction, tag=102):
    """To a template or a paused process. The child's control socket and lifeline come with this message."""

    slot: int
    folder: str  # where it may keep files, for as long as it lives
    mark: int


class Pause(ForkProcess, tag=110):
    """To a worker: leave a paused copy of yourself."""

    checkpoint: bool  # the worker has asked for this


class NoRoom(Instruction, tag=111):
    """To a worker that `WantsCheckpoint`, in place of a `Pause`. It isn't reported on."""

    failure: Failure


class Reap(Instruction, tag=103):
    """Collect this dead child. It is reported only if the supervisor couldn't read its status."""

    pid: int
    report: bool = False


class Load(Instruction, tag=104):
    """To a fork of a family's template: import the target, or else leave that to each worker for this reason."""

    spec: EncodedSpec
    unless: str | None


class Prebuild(Instruction, tag=109):
    """To a fork of a target's template: build the instance that each worker will start from."""

    spec: EncodedSpec


class SessionConfig(Struct, array_like=True):
    """The session that a worker is to serve, and where its files go."""

    session: str
    owner: str
    local: bool
    socket: str  # where to listen for it, if it is local
    slot: int  # for ISOLATE_SLOT
    levels: Levels
    folder: str
    journals: str  # empty if journals are off
    temporary: bool  # a journal goes with its episode
    record: bool
    fsync: bool
    shared: bool  # other machines may take the journal over
    metered: bool
    ours: list[str]  # the broker's paths, which a sandbox hides. The first is its run folder


class Destination(Struct, array_like=True):
    """A place in a journal. The default is the place before any call, which needs none."""

    seq: int | None = 0  # None for its end
    journal: str | None = None
    size: int | None = None  # of the journal at that place, if that is known
    holder: str | None = None  # the session that must be the journal's last
    folder: str | None = None  # the path at which the episode has seen its folder so far
    recall: bool = False  # keep what its model has seen


class Start(Instruction, tag=105):
    """To a fork of a template or of a paused process: become a worker, and replay up to the destination."""

    config: SessionConfig
    spec: EncodedSpec
    seed: int  # to build under, unless the journal has one
    episode_id: str | None
    destination: Destination
    keeps_checkpoint: bool  # the worker was woken from the session's checkpoint, which stays
    reset_follows: bool


class ChangeHolder(Instruction, tag=107):
    """Serve the session that has attached to this episode."""

    config: SessionConfig
    episode_id: str


class Quit(Instruction, tag=108):
    """To a worker: close the environment and exit. The worker reports only if that `close` raises."""

    replaced: bool = False  # by a reset


class ErrandRun(Instruction, tag=112):
    """To a worker that has sent an `Errand`. If that opens something, a descriptor comes with this."""

    result: Any = None
    errno: int | None = None
    has_file: bool = False


AnyInstruction = Boot | ForkProcess | Pause | NoRoom | Reap | Load | Prebuild | Start | ChangeHolder | Quit | ErrandRun


class Ready(Struct, tag="ready", omit_defaults=True):
    pid: int | None = None
    capabilities: Capabilities | None = None
    position: Position | None = None
    folder: str | None = None  # the path at which a worker sees its session's folder
    parent: Parent | None = None  # of its journal
    shown: str | None = None  # where another process finds the session's files
    status: int | None = None  # of a child that was reaped
    prebuilds: bool = False  # a target's family does, unless told otherwise
    sources: dict[str, tuple[int, int]] = {}  # a template's editable files, with the time and size of each


class Paused(Struct, tag="paused"):
    """Where the worker stands. Each blocker completes "the environment ..."."""

    seq: int
    built_under: int  # which changes, with no word to the broker, when a warm worker is reopened
    parent: Parent | None = None
    pid: int | None = None
    blocker: str | None = None  # why there is no paused process
    copy_blocker: str | None = None  # why it can be woken only in the same session


class Unsafe(Struct, tag="unsafe"):
    """This process can't do as it was told, for a reason that completes "the environment ..."."""

    reason: str


Report = Ready | Paused | Unsafe | Failure


# What a worker says unasked.


class WantsCheckpoint(Struct, tag=120, array_like=True):
    """From a worker, which then waits for a `Pause` or a `NoRoom`, and deals with that ahead of any other message."""


class KeepCheckpoint(Struct, tag=121, array_like=True):
    """Any but the one at `seq` calls is of no more use."""

    seq: int | None


class Errand(Struct, tag=122, array_like=True):
    """A sandboxed worker waits for this one of `errands` to be run."""

    name: str
    arguments: list[Any]


class Guarded(Struct, tag=123, array_like=True):
    """The listener of a sandbox's filter comes with this."""

    network: str
    hidden: list[str]  # no socket there may be reached
    own: list[str]  # unless it is here


Unasked = WantsCheckpoint | KeepCheckpoint | Errand | Guarded
