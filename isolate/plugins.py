"""What a package implements to teach isolate a family of environments, a simulator's seeding, or a kind of resource.

All three run inside workers, and are found by entry point. `docs/plugins.md` has an example of each.
"""

from __future__ import annotations

import copy
import random
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

__all__ = ["Adapter", "Resource", "SeedChannel", "Transition"]

#: observation, reward, terminated, truncated, info
Transition = tuple[Any, Any, bool, bool, Any]


class Adapter:
    """Drives one environment. The defaults speak Gymnasium's `reset` and `step` to any object.

    Register a subclass in the group `isolate.adapters`, under the prefix of its targets. Its module is
    imported once for the whole family, so import the library at the top of it.
    """

    #: Construct once and fork from that, if the constructor draws nothing.
    prebuild: ClassVar[bool] = False
    #: False if `close` releases nothing. Its worker is then just killed, which makes a reset quicker.
    needs_close: ClassVar[bool] = True
    #: The event loop of an async environment. Its tasks then go on running between calls.
    loop: AbstractEventLoop | None = None
    #: The services that change nothing. A `get` calls them, and no journal has them.
    queries: ClassVar[Collection[str]] = ("describe",)
    #: Whose observation the latest one is. A recorded run stores each as a change to that player's last.
    player: int = 0

    def __init__(self, env: Any) -> None:
        self.env = env

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        """Import what the target `prefix:name` needs, and return the function that builds it."""
        raise NotImplementedError(f"{cls.__name__} has no targets of its own")

    @classmethod
    def names(cls) -> list[str]:
        """Return the names that a pattern such as `prefix:*` may stand for."""
        return []

    @classmethod
    def replayable(cls, name: str) -> bool:
        """May this target's actions be executed again? Not if its steps have outside effects."""
        return False

    @classmethod
    def renewal_modules(cls, name: str) -> dict[str, bool]:
        """Return the modules in which this target keeps state, if putting those back is known to renew it.

        Each comes with whether an episode may assign to its globals and class attributes.
        """
        return {}

    @classmethod
    def accepts(cls, env: Any) -> bool:
        """Is `env`, which a callable or a `python:` target built, of this family?"""
        return False

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        """Start an episode. The global generators have just been seeded, unless `seed` is None."""
        result = self.env.reset(seed=seed, **kwargs)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), not {type(result).__name__}")
        return result[0], 0.0, False, False, result[1]

    def step(self, action: Any) -> Transition:
        return self.env.step(action)  # type: ignore[no-any-return]

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def close_replaced(self) -> None:
        """Close an environment because a reset builds another."""
        self.close()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call what a dotted path leads to."""
        return function(*args, **kwargs)

    def attribute(self, name: str) -> Any:
        """Look up the first name of a dotted path."""
        return getattr(self.env, name)

    def set_attribute(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)

    def services(self) -> Mapping[str, Callable[..., Any]]:
        """Return functions that any client may reach as `session.call("@name", ...)`."""
        return {}

    def suggest(self, observation: Any, rng: random.Random) -> Any:
        """Choose an action for `isolate run`, `check` and `bench`, drawing from `rng` alone and changing nothing."""
        if not hasattr(getattr(self.env, "action_space", None), "sample"):
            return rng.randrange(2)
        space = copy.deepcopy(self.env.action_space)
        space.seed(rng.getrandbits(31))
        return space.sample()


class SeedChannel:
    """Carries the seed to a simulator that `reset(seed=...)` doesn't reach.

    Register a subclass in the group `isolate.seed_channels`, under the name of the simulator's top-level
    module. It is loaded when that module is imported, whoever imports it.
    """

    #: False if forks of one instance would share something, such as a folder.
    forkable: ClassVar[bool] = True

    def prepare(self) -> None:
        """Run once, after the simulator's module is imported and before anything is built."""

    def applies(self, env: Any) -> bool:
        """Is the simulator inside `env`, under whatever wrappers?"""
        raise NotImplementedError

    def refuses(self, env: Any) -> bool:
        """Does `env` forbid seeding? Then a seeded reset is a `SeedError`."""
        return False

    def seed(self, env: Any, seed: int) -> None:
        """Run before each reset."""
        raise NotImplementedError

    def after_reset(self, env: Any, seed: int) -> None:
        """Pin whatever the reset itself took from elsewhere."""


class Resource:
    """Carries one kind of thing through snapshots, checkpoints and forks, which copy only a process's memory.

    Register a subclass in the group `isolate.resources`. An instance is made each time that a worker is paused. Any
    thread, child process or descriptor that is left when all have prepared keeps the worker from being paused.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    def prepare(self, files: Collection[int]) -> Collection[int]:
        """In the worker, which goes on afterwards: end what can be started again on demand, and note the rest.

        `files` are the descriptors that no resource has claimed yet. Return those that this one will see to.
        """
        return ()

    def pause(self) -> None:
        """In the paused process, while the worker waits: save what is needed, and let go of what the two share."""

    def wake(self) -> None:
        """In each process that is woken from it, once the session's files are back: take it all up again."""
