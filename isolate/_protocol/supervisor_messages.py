"""The instructions that the supervisor gives templates and workers, and their reports. Most get one report each."""

from __future__ import annotations

from msgspec import Struct

from isolate._protocol.messages import Failure, Levels, Position, Recipe, Traits


class Instruction(Struct, array_like=True):
    pass


class Boot(Instruction, tag=101):
    """To a new interpreter: import the library of this recipe's family, if it is to `load`."""

    recipe: Recipe
    load: bool


class ForkProcess(Instruction, tag=102):
    """The child's control socket and lifeline come with this message."""

    slot: int
    folder: str
    mark: int


class Reap(Instruction, tag=103):
    """Collect this dead child. It is reported only if the supervisor couldn't read its status."""

    pid: int
    report: bool = False


class Load(Instruction, tag=104):
    """To a fork of a family's template: import the target, or else leave that to each worker for this reason."""

    recipe: Recipe
    unless: str | None


class Prebuild(Instruction, tag=109):
    """To a fork of a target's template: build the instance that each worker will start from."""

    recipe: Recipe


class Holder(Struct, array_like=True):
    """The session that a worker is to serve, and where its journal goes."""

    session: str
    owner: str
    local: bool
    socket: str  # where to listen for it, if it is local
    slot: int  # for ISOLATE_SLOT
    levels: Levels
    journals: str  # empty if journals are off
    temporary: bool  # a journal goes with its episode
    record: bool
    fsync: bool
    shared: bool  # other machines may take the journal over
    metered: bool


class Build(Instruction, tag=105):
    holder: Holder
    recipe: Recipe
    seed: int


class Replay(Instruction, tag=106):
    """Execute the first `seq` calls of the journal `source`, and go on with it. A checkpoint skips those it has."""

    holder: Holder
    recipe: Recipe
    source: str
    episode_id: str | None
    seq: int | None
    expect: str | None  # the session that must be the source's last holder


class ChangeHolder(Instruction, tag=107):
    """Serve another session from here on: after `attach`, or as a live fork with a new episode id."""

    holder: Holder
    episode_id: str


class Quit(Instruction, tag=108):
    pass


AnyInstruction = Boot | ForkProcess | Reap | Load | Prebuild | Build | Replay | ChangeHolder | Quit


class Ready(Struct, tag="ready", omit_defaults=True):
    pid: int | None = None
    traits: Traits | None = None
    position: Position | None = None
    status: int | None = None  # of a child that was reaped
    prebuilds: bool = False  # a target's family does, unless told otherwise
    sources: dict[str, tuple[int, int]] = {}  # a template's editable files, with the time and size of each


class Unsafe(Struct, tag="unsafe"):
    """This process can't do as it was told, for a reason that completes "the environment ..."."""

    reason: str


Report = Ready | Unsafe | Failure
