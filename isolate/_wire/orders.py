"""What the supervisor tells templates and workers, and what they report. Each order gets one report."""

from __future__ import annotations

from msgspec import Struct

from isolate._wire.protocol import Failure, Position, Recipe, Traits

#: How much a template does before it forks.
BLANK, IMPORTED, PREBUILT = range(3)


class Order(Struct, array_like=True):
    pass


class Boot(Order, tag=101):
    """To a new interpreter: import the library of this recipe's family."""

    recipe: Recipe
    load: bool


class Spawn(Order, tag=102):
    """Fork. The child's control socket and lifeline come with this message."""

    slot: int
    folder: str


class Reap(Order, tag=103):
    """Collect this dead child, whose status the supervisor has read."""

    pid: int


class Prepare(Order, tag=104):
    """To a fork of a family's template: become the template of this recipe."""

    recipe: Recipe
    level: int


class Holder(Struct, array_like=True):
    """The session that a worker is to serve, and where its journal goes."""

    session: str
    owner: str
    local: bool
    journals: str  # empty if journals are off
    fsync: bool
    shared: bool  # other machines may take the journal over
    metered: bool


class Build(Order, tag=105):
    holder: Holder
    recipe: Recipe
    seed: int


class Replay(Order, tag=106):
    """Make a journal of one's own from the first `seq` calls of `source`, and execute them."""

    holder: Holder
    source: str
    episode_id: str
    seq: int | None
    expect: str | None  # the session that must be the source's last holder


class Adopt(Order, tag=107):
    """Serve another session from here on: after `attach`, or as a live fork with a new episode id."""

    holder: Holder
    episode_id: str


class Quit(Order, tag=108):
    pass


AnyOrder = Boot | Spawn | Reap | Prepare | Build | Replay | Adopt | Quit


class Ready(Struct, tag="ready"):
    pid: int | None = None
    traits: Traits | None = None
    position: Position | None = None


class Unsafe(Struct, tag="unsafe"):
    """This process can't be forked, for a reason that completes "the environment ..."."""

    reason: str


Report = Ready | Unsafe | Failure
