"""Python's data model for something that is in a worker: each part of it either goes there, or is refused."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import AsyncIterator, Callable, Generator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from isolate._protocol.failures import describe
from isolate.errors import EncodeError, EpisodeOver, IsolateError

if TYPE_CHECKING:
    from isolate._objects.link import Link

Forward = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_ASYNC = ("__aenter__", "__aexit__", "__anext__")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
#: What an awaited proxy has in place of each special method. Python would use the result of any other at once.
_WHEN_AWAITED = {"__call__": "__call__", "__getitem__": "__getitem__", "__aenter__": "__aenter__"}
_WHEN_AWAITED |= {
    "__aexit__": "__aexit__",
    "__enter__": "__aenter__",
    "__exit__": "__aexit__",
    "__anext__": "__anext__",
}

link_of: Callable[[Any], Link] = operator.attrgetter("_isolate_link")
path_of: Callable[[Any], str] = operator.attrgetter("_isolate_path")


class Proxy:
    """Forwards attributes through its link. Its own names are private, since every public one is the original's."""

    __slots__ = ()
    _isolate_link: Link
    #: What reading an attribute may raise that is to make `hasattr` say no.
    _isolate_absent: ClassVar[tuple[type[Exception], ...]] = ()

    def _isolate_locate(self, name: str) -> tuple[Any, str]:
        """Return the isolated object that this is a part of, and the path of one of its attributes."""
        return self, name

    def _isolate_keeps(self, name: str) -> bool:
        """Is this an attribute of the proxy itself?"""
        return name.startswith(("__", "_isolate_"))

    def __getattr__(self, name: str) -> Any:
        if self._isolate_keeps(name):
            raise AttributeError(name)
        try:
            link, (owner, path) = self._isolate_link, self._isolate_locate(name)
            return _Attribute(link, path, owner) if link.awaited else link.get(owner, path)
        except self._isolate_absent as error:
            raise AttributeError(str(error)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if self._isolate_keeps(name):
            object.__setattr__(self, name, value)
        else:
            _blocking_link(self, "assigned to", "set").set(self._isolate_locate(name)[1], value)

    def __delattr__(self, name: str) -> None:
        if self._isolate_keeps(name):
            object.__delattr__(self, name)
        else:
            _blocking_link(self, "deleted", "call").set(self._isolate_locate(name)[1], None, delete=True)


class Distant(Proxy):
    """A proxy that has nothing of its own, and so can't be copied by its state."""

    __slots__ = ("__weakref__", "_isolate_link")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"This {type(self).__name__} is in another process, so it can't be pickled or copied to this one."
        )


class Remote(Distant):
    """A reference to something in a worker that can't be copied, or whose copy would go stale."""

    __slots__ = ("_isolate_owner", "_isolate_path")

    def __init__(self, link: Link, path: str, owner: Any) -> None:
        self._isolate_link, self._isolate_path, self._isolate_owner = link, path, owner

    def _isolate_locate(self, name: str) -> tuple[Any, str]:
        self._isolate_link.check_current(self)
        return self._isolate_owner, f"{path_of(self)}.{name}"

    def __repr__(self) -> str:
        return f"<reference to a {type(self).__name__} in a worker>"


class _Attribute(Remote):
    """Of an awaited proxy: `await` reads it, and it can also be called."""

    __slots__ = ()

    def _isolate_locate(self, name: str) -> tuple[Any, str]:
        return self._isolate_owner, f"{path_of(self)}.{name}"

    def __await__(self) -> Generator[Any, None, Any]:
        return link_of(self).get(self._isolate_owner, path_of(self)).__await__()  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return link_of(self).call(self._isolate_owner, path_of(self), args, kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError("An attribute of an awaited object has to be awaited.")


@functools.lru_cache(maxsize=256)
def remote_class(name: str, methods: tuple[str, ...], awaited: bool) -> type[Remote]:
    return type(name, (Remote,), {"__slots__": (), **special_methods((*methods, "__str__"), awaited=awaited)})


def special_methods(names: tuple[str, ...], *, awaited: bool) -> dict[str, Any]:
    if awaited:
        members = {ours: stand_in(_forward_of(name), True) for name, ours in _WHEN_AWAITED.items() if name in names}
        if "__aiter__" in names or "__iter__" in names:
            members["__aiter__"] = functools.partialmethod(_each, "a" * ("__aiter__" in names))  # type: ignore[assignment]
        return members
    members = {name: stand_in(_forward_of(name), name in _ASYNC) for name in names}
    if "__eq__" in names and "__hash__" not in names:
        members["__hash__"] = None  # type: ignore[assignment]
    return members


def stand_in(forward: Forward, is_async: bool, like: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Return a method that calls `forward`, with the name, signature and docstring of the one that it is `like`."""

    def blocking(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(self, args, kwargs)

    async def awaitable(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        link, call = link_of(self), functools.partial(forward, self, args, kwargs)
        return await (call() if link.awaited else link.in_thread(call))

    function: Callable[..., Any] = awaitable if is_async else blocking
    return function if like is None else functools.wraps(like)(function)


def call(name: str, proxy: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner, path = proxy._isolate_locate(name)
    return proxy._isolate_link.call(owner, path, args, kwargs)


def _forward_of(name: str) -> Forward:
    special = {"__exit__": _leave, "__aexit__": _leave, "__str__": _text, **dict.fromkeys(_COMPARISONS, _compare)}
    return functools.partial(special.get(name, call), name)


def _leave(name: str, proxy: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind, error, _ = args  # a traceback can't leave its process
    if error is None:
        return call(name, proxy, args, {})
    try:
        link_of(proxy).driver.codec.decode(link_of(proxy).driver.codec.encode((kind, error)))
    except EncodeError:
        kind, error = RuntimeError, RuntimeError(describe(error))
    with contextlib.suppress(EpisodeOver):  # the error that is under way says better that the worker has died
        return call(name, proxy, (kind, error, None), {})
    return False


def _text(name: str, proxy: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Printing an object starts no episode, and works whatever has become of it."""
    link = link_of(proxy)
    try:
        return link.run(functools.partial(link.driver.invoke, proxy._isolate_locate(name)[1], references=True))
    except (IsolateError, ReferenceError):
        return repr(proxy)


def _compare(name: str, proxy: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A comparison changes nothing, so a copy of another session's object will do."""
    (other,) = args
    if issubclass(type(other), Proxy) and not isinstance(other, Remote) and link_of(other) is not link_of(proxy):
        other = link_of(other).run(link_of(other).driver.get, "@itself")
    return call(name, proxy, (other,), {})


async def _each(proxy: Proxy, a: str) -> AsyncIterator[Any]:
    """An awaited proxy is walked with `async for`, whichever kind of loop the original takes."""
    iterator = await call(f"__{a}iter__", proxy, (), {})
    while True:
        try:
            item = await call(f"__{a}next__", iterator, (), {})
        except (StopAsyncIteration, RuntimeError) as error:
            if isinstance(error, StopAsyncIteration) or isinstance(error.__cause__, StopIteration):
                return
            raise
        yield item


def _blocking_link(proxy: Proxy, verb: str, instead: str) -> Link:
    if (link := link_of(proxy)).awaited:
        raise TypeError(
            f"An attribute of an awaited object can't be {verb}. Use `await session.{instead}(...)` on its session."
        )
    return link
