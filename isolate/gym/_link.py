"""Gymnasium's meaning of a reset, an attribute and a method call, on a session."""

from __future__ import annotations

from typing import Any

import numpy as np

from isolate._client.lowlevel import Driver, Session, driver_of
from isolate._objects.link import Link
from isolate._values.exceptions import as_both
from isolate.errors import EnvError, IsolateError, SpecError


class GymLink(Link):
    """Whatever an assignment or a method changes outlasts resets, as it would without us."""

    holds = False

    def lasts(self, path: str, *, setting: bool) -> bool:
        return setting or path not in ("render", "unwrapped.render", "unwrapped.step")

    def raisable(self, error: EnvError) -> BaseException:
        return raisable(self.driver, error)

    async def before_call(self) -> None:
        """A method may be called before the first reset."""


def describe(session: Session) -> Any:
    driver = driver_of(session)
    try:
        description = session.get("@describe")
    except EnvError as error:
        session.close()
        raise SpecError(f"{driver.target} isn't a gymnasium.Env with both its spaces.") from error
    if not driver.reuses_worker:
        if description.get("recorder"):  # a new one for each seed would start its files or its statistics again
            driver.keep_environment()
        elif wrapper := description.get("maybe_recorder"):
            driver.advise(
                f"Each seeded reset of {driver.target} builds a new {wrapper}, which has a file or a folder. "
                "If it counts episodes or writes there, pass reuse_worker=True, or it will start again each time."
            )
    return description


def reset_operation(driver: Driver, seed: int | None, options: dict[str, Any] | None, **kwargs: Any) -> Any:
    """A seeded reset leaves nothing of earlier episodes. An unseeded one goes on with the same random streams."""
    kwargs = kwargs if options is None else {"options": options, **kwargs}
    return driver.reset_operation(seed, None, kwargs, reseed=seed is not None)


class ActionSeeder:
    """A seeded reset also seeds the action space, so that samples repeat. But a seed that the caller gave it stays."""

    def __init__(self, space: Any) -> None:
        self._note(space)

    def seed(self, space: Any, seed: int | None) -> None:
        if space is not self._space or space.np_random is self._generator:  # seeding it would have replaced that
            space.seed(seed)
            self._note(space)

    def _note(self, space: Any) -> None:
        self._space, self._generator = space, space.np_random


async def probe(driver: Driver, name: str) -> tuple[bool, Any]:
    """Return whether the attribute is a method, and otherwise a copy of its value."""
    kind, value = await driver.probe(name)
    if kind == "missing":
        raise AttributeError(value)
    is_data = kind == "value" and isinstance(value, list | dict | set | np.ndarray)  # a space is there to be sampled
    return kind == "callable", driver.watch(name, value, lasting=True) if is_data else value


async def call(driver: Driver, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method, or read what isn't one, as a vector does."""
    if name != "render":
        is_method, value = await probe(driver, name)
        if not is_method:
            return value
    return await driver.invoke(name, args, kwargs, lasting=name != "render")


def raisable(driver: Driver, error: IsolateError) -> IsolateError:
    """What the environment raised is to be caught by its own type too."""
    return as_both(error, driver.codec)
