"""Gymnasium's meaning of a reset, an attribute and a method call, on a session."""

from __future__ import annotations

from typing import Any

from isolate._client.lowlevel import Driver, Session, driver_of
from isolate._values.exceptions import as_both
from isolate.errors import EnvError, IsolateError, SpecError


def describe(session: Session) -> Any:
    try:
        return session.get("@describe")
    except EnvError as error:
        session.close()
        raise SpecError(f"{driver_of(session).target} isn't a gymnasium.Env with both its spaces.") from error


def reset_operation(driver: Driver, seed: int | None, options: dict[str, Any] | None) -> Any:
    """A seeded reset leaves nothing of earlier episodes. An unseeded one goes on with the same random streams."""
    return driver.reset_operation(seed, None, {} if options is None else {"options": options}, reseed=seed is not None)


async def probe(driver: Driver, name: str) -> tuple[bool, Any]:
    """Return whether the attribute is a method, and otherwise its value."""
    kind, value = await driver.probe(name)
    if kind == "missing":
        raise AttributeError(value)
    return kind == "callable", value


async def call(driver: Driver, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method, or read what isn't one. Whatever a method changes is to outlast resets, as it would without us."""
    if name != "render":
        is_method, value = await probe(driver, name)
        if not is_method:
            return value
    return await driver.invoke(name, args, kwargs, lasting=name != "render")


def raisable(driver: Driver, error: IsolateError) -> IsolateError:
    """What the environment raised is to be caught by its own type too."""
    return as_both(error, driver.codec)
