"""`isolated`: any class, with a process for each instance."""

from __future__ import annotations

import contextlib
import copy
import copyreg
import dataclasses
import functools
import inspect
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

from isolate._client.lowlevel import BaseClient, Session, client_of, open_object, open_object_async, portable
from isolate._objects.link import Link
from isolate._objects.remote import Distant, call, link_of, special_methods, stand_in
from isolate._protocol.messages import SPECIAL_METHODS
from isolate._spec import Spec
from isolate._values import class_data, classes, pickles
from isolate._values.signatures import accepted, signature_of
from isolate.errors import ConfigError, EncodeError, SpecError

T = TypeVar("T")


def isolated(cls: Callable[..., T], *, runtime: BaseClient | None = None, **spec_fields: Any) -> type[T]:
    """Return a class with the methods of `cls`, each instance of which runs in a process of its own.

    `cls` may also be a function that builds an object. `spec_fields` are those of `Spec`, such as `step_timeout`,
    which limits each method call.
    """
    return isolated_class(cls, runtime, spec_fields, False)  # type: ignore[no-any-return]


def session_of(obj: object) -> Any:
    """Return the session of an instance of an `isolated` class: a `Session`, or an `aio.Session` if it is awaited."""
    if not issubclass(type(obj), Isolated):
        raise ConfigError(f"A {type(obj).__name__} is no instance of a class from isolated().")
    if not (link := link_of(obj)).awaited:
        link.run(link.before_call)
    return link.session


def spec_with(target: Any, fields: dict[str, Any]) -> Spec:
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(Spec)[1:]}:
        raise SpecError(f"A Spec has no field {min(unknown)!r}.")
    return dataclasses.replace(target, **fields) if isinstance(target, Spec) else Spec(target, **fields)


def spec_for(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], family: str = "object") -> Spec:
    """Return the spec of one instance."""
    name = classes.name_of(spec.target) if isinstance(spec.target, type | types.FunctionType) else None  # for TCP
    kwargs = {**{f"*{index}": value for index, value in enumerate(args)}, **spec.kwargs, **kwargs}
    kwargs |= class_data.arguments_for(spec.target) if name else {}
    return dataclasses.replace(spec, target=f"{family}:{name}" if name else spec.target, kwargs=kwargs)


def methods_of(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the public methods, as the class has them."""
    for name in dir(cls):
        if not name.startswith("_") and inspect.isroutine(method := getattr(cls, name, None)) and callable(method):
            yield name, method


def reset_arguments(reset: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the seed among the arguments of the unbound `reset`, and what its worker is to get."""
    seed = kwargs.get("seed")
    if "seed" in signature_of(reset).parameters:
        seed = signature_of(reset).bind(None, *args, **kwargs).arguments.get("seed")
    elif "seed" in kwargs and not accepted(reset, {"seed": seed}):
        kwargs = {name: value for name, value in kwargs.items() if name != "seed"}  # which is then ours alone
    return seed, {"args": args, "kwargs": kwargs}


class Origin(NamedTuple):
    """The call that made a class. It makes the class again in a process that gets it as a pickle."""

    make: Callable[..., Any]
    target: Any
    runtime: BaseClient | None
    options: tuple[Any, ...]


class StandInClass(type):
    """A class that has the attributes of the one that it stands for, and can be pickled."""

    _isolate_original: Any
    _isolate_origin: Origin

    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("_isolate_", "__")):
            raise AttributeError(name)
        return getattr(cls._isolate_original, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        """Class data is the original's, from which workers get it."""
        is_data = not (name.startswith(("_isolate_", "__")) or name in dir(cls) or callable(value))
        setattr(cls._isolate_original, name, value) if is_data else super().__setattr__(name, value)


_PASSED_ON = ("__dataclass_fields__", "__match_args__")


def _reduce_class(cls: StandInClass) -> Any:
    if classes.name_of(cls, from_script=True) and _is_found(cls):  # as a decorated class or a subclass is
        return cls.__qualname__
    make, target, runtime, options = cls._isolate_origin
    return _make_again, (
        make,
        target if _is_found(target) else _ByValue(pickles.dump(target)),
        portable(runtime),
        options,
    )


class _ByValue(NamedTuple):
    pickled: bytes


def _is_found(target: Any) -> bool:
    with contextlib.suppress(ImportError, AttributeError):
        return classes.find(classes.dotted(target), may_import=False) is target
    return False


def _make_again(make: Callable[..., Any], target: Any, runtime: BaseClient | None, options: tuple[Any, ...]) -> Any:
    return make(pickle.loads(target.pickled) if isinstance(target, _ByValue) else target, runtime, *options)


copyreg.pickle(StandInClass, _reduce_class)


def named_after(original: Any, base: Any, members: dict[str, Any]) -> Any:
    name = getattr(original, "__name__", type(original).__name__)
    about = {"__doc__": original.__doc__, "__module__": original.__module__}
    about |= {"__qualname__": getattr(original, "__qualname__", name), "_isolate_original": original}
    about |= {name: getattr(original, name) for name in _PASSED_ON if hasattr(original, name)}
    made: Any = StandInClass(name, (base,), {**about, "__slots__": (), **members})
    with contextlib.suppress(TypeError, ValueError):
        made.__signature__ = _OnTheClass(signature_of(original))
    return made


class _OnTheClass:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is not None:
            raise AttributeError
        return self._value


class StaticMethod:
    """A static or class method. On the class it is the original, and on an instance it runs in that one's process."""

    def __init__(self, original: Any, on_instance: Callable[..., Any]) -> None:
        self._original, self._on_instance = original, on_instance

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._original if instance is None else types.MethodType(self._on_instance, instance)


def member_for(cls: type, name: str, forward: Callable[..., Any], *, is_async: bool) -> Any:
    function: Any = stand_in(forward, is_async, method := getattr(cls, name))
    if not isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod):
        return function
    signature, first = signature_of(method), inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    function.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    return StaticMethod(method, function)


def isolated_class(target: Any, runtime: BaseClient | None, spec_fields: dict[str, Any], awaited: bool) -> Any:
    if not callable(target):
        raise SpecError(
            f"isolated() takes a class, or a function that builds an object, not a {type(target).__name__}."
        )
    members = {
        "_isolate_spec": spec_with(target, spec_fields),
        "_isolate_awaited": awaited,
        "_isolate_origin": Origin(isolated_class, target, runtime, (spec_fields, awaited)),
        **(_members_of(target, awaited) if isinstance(target, type) else {}),
    }
    return named_after(target, Isolated, members)


def _members_of(cls: type, awaited: bool) -> dict[str, Any]:
    special = (name for name in SPECIAL_METHODS if any(vars(base).get(name) for base in cls.__mro__[:-1]))
    members = special_methods(tuple(special), awaited=awaited)
    for name, method in methods_of(cls):
        forward = functools.partial(_reset, method) if name == "reset" else functools.partial(call, name)
        members[name] = member_for(cls, name, forward, is_async=awaited or inspect.iscoroutinefunction(method))
    return members


def _reset(method: Callable[..., Any], obj: Isolated, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return link_of(obj).reset(obj, *reset_arguments(method, args, kwargs))


class Isolated(Distant):
    __slots__ = ()
    _isolate_spec: ClassVar[Spec]
    _isolate_awaited: ClassVar[bool]
    _isolate_origin: ClassVar[Origin]
    _isolate_original: ClassVar[Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls._isolate_open(args, kwargs) if cls._isolate_awaited else object.__new__(cls)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        session = open_object(client_of(self._isolate_origin.runtime), spec_for(self._isolate_spec, args, kwargs))
        self._isolate_link = link = Link(session)
        if not isinstance(self._isolate_original, type):
            _become(self, link.run(class_in, link))

    @classmethod
    async def _isolate_open(cls, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int | None = None) -> Any:
        client, spec = client_of(cls._isolate_origin.runtime), spec_for(cls._isolate_spec, args, kwargs)
        obj = object.__new__(cls)
        obj._isolate_link = link = Link(await open_object_async(client, spec, seed))
        if not isinstance(cls._isolate_original, type):
            _become(obj, await link.run(class_in, link))
        return obj

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance` hold for the original class."""
        return original if isinstance(original := type(self)._isolate_original, type) else type(self)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        """For `vars`. A write to it would be lost, so none is taken."""
        return types.MappingProxyType({name: self._isolate_link.get(self, name) for name in self._isolate_variables()})

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.__class__), *self._isolate_variables()})

    def _isolate_variables(self) -> Any:
        link = self._isolate_link
        return [] if link.awaited else link.run(link.driver.get, "@variables")

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Any:
        if self._isolate_awaited:
            raise TypeError(
                "An awaited object can't be copied without waiting. Use `await session_of(obj).snapshot()`."
            )
        session: Session = session_of(self)
        twin = object.__new__(type(self))
        twin._isolate_link = Link(copy.deepcopy(session, memo))
        return twin

    __copy__ = __deepcopy__  # or else the two would share one process

    def __repr__(self) -> str:
        return f"<isolated {type(self).__name__}, episode {self._isolate_link.driver.episode_id!r}>"


async def class_in(link: Link) -> type:
    """Return the class of what a function has built."""
    try:
        kind = await link.driver.get("@class")
        return kind if isinstance(kind, type) else classes.find(kind, may_import=link.driver.codec.local)
    except (EncodeError, ImportError, AttributeError) as error:
        link.driver.release()
        raise SpecError(f"This process must know the class of what {link.driver.target} builds: {error}") from None


def _become(obj: Isolated, cls: type) -> None:
    base: Any = type(obj)
    vars(object)["__class__"].__set__(obj, _class_for(base, cls))


@functools.lru_cache(maxsize=64)
def _class_for(base: Any, cls: type) -> Any:
    return named_after(cls, base, _members_of(cls, base._isolate_awaited))
