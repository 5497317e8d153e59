"""An environment's exception, carried to the host so that it can be raised there with its own type and text."""

from __future__ import annotations

import contextlib
import functools
import pickle
from typing import Any

import msgspec

from isolate._protocol.failures import describe
from isolate._values import classes
from isolate._values.codec import Codec
from isolate.errors import EnvError, IsolateError

_LONGEST = 1 << 20
_NO_PICKLES = Codec(local=False)


class _Parts(msgspec.Struct, array_like=True):
    kinds: list[str]  # the error's class and its bases
    pickled: bytes
    args: bytes
    attributes: dict[str, bytes]


def as_env_error(text: str, raised: BaseException, codec: Codec, *, plain: bool = False) -> EnvError:
    """If it is to be `plain`, it leaves out the objects that the exception holds, such as a request with its keys."""
    error = EnvError(text)
    error.raised = tuple(cls.__name__ for cls in type(raised).__mro__[:-1])
    error.reason = describe(raised).partition(": ")[2]
    error._exception, error.__cause__ = _pack(raised, _NO_PICKLES if plain else codec), raised
    return error


def _pack(raised: BaseException, codec: Codec) -> bytes:
    def encoded(encode: Any, value: Any) -> bytes:
        with contextlib.suppress(Exception):
            if len(data := bytes(encode(value))) < _LONGEST:
                return data
        return b""

    parts = _Parts(
        [classes.dotted(kind) for kind in type(raised).__mro__[:-1]],
        encoded(pickle.dumps, raised) if codec.local else b"",
        encoded(codec.encode, raised.args),
        {name: encoded(codec.encode, value) for name, value in attributes_of(raised).items()},
    )
    return msgspec.msgpack.encode(parts)


def attributes_of(raised: BaseException) -> dict[str, Any]:
    in_c = ("errno", "strerror", "filename", "filename2") if isinstance(raised, OSError) else ()
    return {name: value for name in in_c if (value := getattr(raised, name, None)) is not None} | vars(raised)


def original(error: EnvError, codec: Codec) -> BaseException:
    """Return what the environment raised. A class that this process can't import gets a stand-in of its name."""
    parts = msgspec.msgpack.decode(error._exception, type=_Parts)
    with contextlib.suppress(Exception):  # many exceptions can't be unpickled, or come back with another text
        if codec.local and str(raised := pickle.loads(parts.pickled)) == error.reason:
            return _caused(raised, error)
    for depth, name in enumerate(parts.kinds):
        with contextlib.suppress(Exception):
            kind = classes.find(name, may_import=codec.local or classes.is_library(name))
            if issubclass(kind, BaseException) and not issubclass(kind, IsolateError):
                return _caused(_rebuilt(kind, parts, error, codec, exact=not depth), error)
    return error


def as_both(error: IsolateError, codec: Codec) -> IsolateError:
    """Return an `EnvError` that is also of the type that the environment raised, so either `except` catches it."""
    if isinstance(error, EnvError) and error._exception and (raised := original(error, codec)) is not error:
        with contextlib.suppress(Exception):  # some classes can't be combined
            kind = _combined(type(raised))  # type: ignore[arg-type]
            both: EnvError = kind.__new__(kind)
            vars(both).update(vars(raised), **vars(error))
            both.args, both.__cause__ = error.args, error.__cause__
            return both
    return error


@functools.lru_cache(maxsize=256)
def _combined(kind: type) -> Any:
    def reduce(self: EnvError) -> Any:
        return EnvError, self.args, vars(self)

    return type(
        "EnvError",
        (EnvError, kind),
        {"__str__": Exception.__str__, "__reduce__": reduce, "__module__": "isolate.errors"},
    )


def _rebuilt(kind: Any, parts: _Parts, error: EnvError, codec: Codec, *, exact: bool) -> BaseException:
    def filled(kind: Any) -> Any:
        raised = kind.__new__(kind)
        raised.args = (error.reason,)
        for name, data in {"args": parts.args, **parts.attributes}.items():
            with contextlib.suppress(Exception):
                setattr(raised, name, codec.decode(data))
        return raised

    with contextlib.suppress(Exception):
        if exact and str(raised := filled(kind)) == error.reason and not hasattr(raised, "\0"):
            return raised  # type: ignore[no-any-return]
    text = error.reason
    # The class's `__getattr__` may need a part that didn't come along, as that of urllib's `HTTPError` does.
    members = {"__str__": lambda self: text, "__getattr__": object.__getattribute__, "__module__": kind.__module__}
    return filled(type(error.raised[0], (kind,), members))  # type: ignore[no-any-return]


def _caused(raised: BaseException, error: EnvError) -> BaseException:
    raised.__cause__ = error.__cause__  # the traceback from the worker
    return raised
