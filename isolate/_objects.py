"""`isolated`: any class, with a process for each instance. It is a thin layer over a session."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from isolate._client.lowlevel import BaseClient, Driver, Session, client_of, driver_of, open_object, wait
from isolate._protocol.failures import describe
from isolate._protocol.messages import SPECIAL_METHODS, Instance
from isolate._spec import Spec
from isolate._values.classes import name_of
from isolate._values.exceptions import original
from isolate.errors import ConfigError, EncodeError, EnvError, EpisodeOver, IsolateError, SpecError

T = TypeVar("T")
Forward = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def isolated(cls: type[T], *, runtime: BaseClient | None = None, **spec_fields: Any) -> type[T]:
    """Return a class with the methods of `cls`, each instance of which runs in a process of its own.

    `spec_fields` are those of `Spec`, such as `step_timeout`, which limits each method call.
    """
    if not isinstance(cls, type):
        raise SpecError(f"isolated() takes a class, not a {type(cls).__name__}.")
    members: dict[str, Any] = {"_isolate_spec": spec_with(cls, spec_fields), "_isolate_runtime": runtime}
    members["_isolate_computes"] = staticmethod(functools.partial(_computes, cls))
    for name, method in methods_of(cls, SPECIAL_METHODS):
        forward = _SPECIAL.get(name, functools.partial(_call, name))
        if name == "reset":
            forward = functools.partial(reset, inspect.signature(method))
        members[name] = stand_in(method, forward, awaited=inspect.iscoroutinefunction(method))
    return named_after(cls, _Isolated, members)  # type: ignore[no-any-return]


def session_of(obj: object) -> Session:
    """Return the session of an instance of an `isolated` class."""
    if not isinstance(obj, _Isolated):
        raise ConfigError(f"A {type(obj).__name__} is no instance of a class from isolated().")
    return _started(obj)


def spec_with(target: Any, fields: dict[str, Any]) -> Spec:
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(Spec)[1:]}:
        raise SpecError(f"A Spec has no field {min(unknown)!r}.")
    return dataclasses.replace(target, **fields) if isinstance(target, Spec) else Spec(target, **fields)


def methods_of(cls: type, special: tuple[str, ...] = ()) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the public methods, each as a function whose first parameter is the instance."""
    for name in dir(cls):
        method, member = getattr(cls, name, None), inspect.getattr_static(cls, name, None)
        public = not name.startswith("_") or (name in special and method is not vars(object).get(name))
        if public and inspect.isroutine(method) and callable(method):
            yield name, _with_self(method) if isinstance(member, staticmethod | classmethod) else method


def stand_in(method: Callable[..., Any], forward: Forward, *, awaited: bool) -> Callable[..., Any]:
    """Return a function with the method's name, signature and docstring, that calls `forward`."""

    def blocking(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(self, args, kwargs)

    async def awaitable(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A thread for each instance, so that any number of them run side by side, on any loop.
        thread = vars(self).get("_isolate_thread") or vars(self).setdefault("_isolate_thread", ThreadPoolExecutor(1))
        return await asyncio.get_running_loop().run_in_executor(thread, forward, self, args, kwargs)

    function: Any = functools.wraps(method)(awaitable if awaited else blocking)
    function._isolate_blocking = blocking
    return function  # type: ignore[no-any-return]


def named_after(cls: type, base: Any, members: dict[str, Any]) -> Any:
    about = {"__doc__": cls.__doc__, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    made: Any = type(cls.__name__, (base,), {**about, **members})
    if inspect.isfunction(construct := inspect.getattr_static(cls, "__init__")):
        made.__init__ = functools.wraps(construct)(
            lambda self, /, *args, **kwargs: base.__init__(self, *args, **kwargs)
        )
    return made


class _Isolated:
    """Its own names are private, since every public one belongs to the class that it stands for."""

    _isolate_spec: ClassVar[Spec]
    _isolate_runtime: ClassVar[BaseClient | None]
    _isolate_computes: ClassVar[Callable[[str], bool]]
    _isolate_session: Session

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        spec = self._isolate_spec
        name = name_of(spec.target)  # a name also crosses TCP
        kwargs = {**{f"*{at}": value for at, value in enumerate(args)}, **spec.kwargs, **kwargs}
        spec = dataclasses.replace(spec, target=f"object:{name}" if name else spec.target, kwargs=kwargs)
        vars(self)["_isolate_session"] = open_object(client_of(self._isolate_runtime), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_isolate_")):
            raise AttributeError(name)
        kind, value = _wait(self._isolate_session, Driver.probe, name, type(self)._isolate_computes(name))
        if kind == "missing":
            raise AttributeError(value)
        return (lambda *args, **kwargs: _call(name, self, args, kwargs)) if kind == "callable" else value

    def __setattr__(self, name: str, value: Any) -> None:
        _wait(self._isolate_session, Driver.set, name, value)

    def __deepcopy__(self, memo: object = None) -> Any:
        twin = object.__new__(type(self))
        vars(twin)["_isolate_session"] = _started(self).fork()[0]
        return twin

    __copy__ = __deepcopy__  # or else the two would share one process

    def __repr__(self) -> str:
        return f"<isolated {type(self).__name__}, episode {self._isolate_session.episode_id!r}>"


def _computes(cls: type, name: str) -> bool:
    """Does reading this run the class's code? That may change the object, so a recovery has to know of it."""
    member = inspect.getattr_static(cls, name, None)
    return hasattr(cls, "__getattr__") or (hasattr(type(member), "__get__") and not inspect.ismemberdescriptor(member))


def _started(obj: _Isolated) -> Session:
    """An object that is used with no `reset` is in an episode all the same, which began with its construction."""
    session = obj._isolate_session
    if session.episode_id is None:
        wait(session, _start)
    return session


async def _start(driver: Driver) -> None:
    if not driver.running:  # another thread may have been first
        await driver.reset(None, None, {}, reseed=False)


def _call(name: str, obj: _Isolated, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = _wait(_started(obj), Driver.invoke, name, args, kwargs)
    return obj if result is Instance.ITSELF else result


def _iterate(obj: _Isolated, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    items = _call("__iter__", obj, args, kwargs)
    return obj if items is obj else iter(items)


def _exit(obj: _Isolated, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind, error, _ = args  # a traceback can't leave its process
    if error is None:
        return _call("__exit__", obj, args, {})
    with contextlib.suppress(EpisodeOver):  # its worker has died, which the error that is under way says better
        try:
            return _call("__exit__", obj, (kind, error, None), {})
        except EncodeError:
            return _call("__exit__", obj, (RuntimeError, RuntimeError(describe(error)), None), {})
    return False


def _text(obj: _Isolated, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Printing an object starts no episode, and works whatever has become of it."""
    try:
        return _wait(obj._isolate_session, Driver.invoke, "__str__")
    except IsolateError:
        return repr(obj)


_SPECIAL: dict[str, Forward] = {"__iter__": _iterate, "__exit__": _exit, "__str__": _text}


def reset(
    signature: inspect.Signature, obj: Any, args: tuple[Any, ...], kwargs: dict[str, Any], otherwise: int | None = None
) -> Any:
    """Reset under the seed among the arguments, or `otherwise`, or else a new one."""
    seed, parameters = kwargs.get("seed"), signature.parameters
    if "seed" in parameters:
        seed = signature.bind(obj, *args, **kwargs).arguments.get("seed")
    elif not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        kwargs = {name: value for name, value in kwargs.items() if name != "seed"}  # which is then ours alone
    seed = otherwise if seed is None else seed
    result = _wait(obj._isolate_session, Driver.reset, seed, None, {"args": args, "kwargs": kwargs}).observation
    return obj if result is Instance.ITSELF else result


def _wait(session: Session, call: Any, *args: Any) -> Any:
    try:
        return wait(session, call, *args)
    except EnvError as error:
        raised = original(error, driver_of(session).codec)
    raise raised


def _with_self(method: Callable[..., Any]) -> Callable[..., Any]:
    """Describe a static or class method as an ordinary one, since it too is to run in the instance's process."""
    described: Any = stand_in(method, lambda *_: None, awaited=inspect.iscoroutinefunction(method))
    signature = inspect.signature(method)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    described.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    return described  # type: ignore[no-any-return]
