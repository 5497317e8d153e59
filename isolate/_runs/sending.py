"""A journal to send to someone: it needs no other file, and lacks what may be a key. They supply that again."""

from __future__ import annotations

import collections
import contextlib
import itertools
import mmap
import os
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from isolate import _journal as journal
from isolate._protocol.messages import EncodedSpec
from isolate._runs.replaying import spec_for
from isolate._system.worker_environ import is_secret
from isolate._values import class_data, inert
from isolate._values.codec import Codec
from isolate.errors import ConfigError

_SHORTEST_KEY, _SHORTEST_PASSWORD = 16, 8  # the second is for a value whose name looks like a secret's
_PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
_ASK = "Pass --arguments to send it all the same."


def copy(reader: journal.Reader, path: str, *, with_arguments: bool) -> None:
    try:
        spec = _whole(spec_for(reader.path, reader.header))
        header, secrets = replace(reader.header, spec=replace(spec, path=reader.header.spec.path)), dict[str, str]()
        if not with_arguments:
            header, secrets = _without_arguments(header)
        reader.header = header
        with contextlib.ExitStack() as undo:
            with contextlib.closing(journal.Writer(path)) as writer:
                undo.callback(os.unlink, path)
                writer.start_as_copy(reader)
            _check_for(secrets, path)
            undo.pop_all()
    except OSError as error:
        raise ConfigError(f"{path!r} can't be written: {error.strerror} ({error.filename}).") from None


def supplied(spec: EncodedSpec, header: journal.Header, kwargs: dict[str, Any], environ: dict[str, str]) -> EncodedSpec:
    """Return the spec with these values. A variable that is withheld may also be one of this process's."""
    given = {f"*{name}" if name.isdecimal() else name: value for name, value in kwargs.items()}
    environ = {name: os.environ[name] for name in header.withheld_environ if name in os.environ} | environ
    missing = [f"--kwarg {name.lstrip('*')}=VALUE" for name in header.withheld if name not in given]
    missing += [f"--environ {name}=VALUE" for name in header.withheld_environ if name not in environ]
    if missing:
        raise ConfigError(f"The journal was sent without some values. Supply them with {' '.join(missing)}")
    encoded = {name: bytes(Codec(local=True).encode(given[name])) for name in (*header.withheld, *given)}
    stored = {name: each for name, each in spec.stored.items() if name not in given}
    return replace(spec, kwargs=spec.kwargs | encoded, stored=stored, environ=spec.environ | environ)


def _whole(spec: EncodedSpec) -> EncodedSpec:
    large = {name: spec.file_of(name).read_bytes() for name in spec.stored}
    factory = large.pop("", spec.factory)
    return replace(spec, factory=factory, kwargs=spec.kwargs | large, stored={}, stored_in=None)


def _without_arguments(header: journal.Header) -> tuple[journal.Header, dict[str, str]]:
    """Also return the name that each text was given under, if it could be a key."""
    spec = header.spec
    if spec.factory is not None and inert.may_hold_arguments(spec.factory):
        raise ConfigError(f"{spec.target} is a function that has its arguments inside it, which may be keys. {_ASK}")
    kept = {name: data for name, data in spec.kwargs.items() if name == class_data.ARGUMENT}
    values = {name: inert.decode(data) for name, data in spec.kwargs.items() if name not in kept}
    for name in (name for data in kept.values() for name in inert.decode(data)[0] if is_secret(name)):
        raise ConfigError(f"The program has set {name!r} on the class of {spec.target}, and that may be a key. {_ASK}")
    named = [*values.items(), *spec.environ.items(), *(each for each in os.environ.items() if is_secret(each[0]))]
    secrets = {text: name for name, value in named for text in _keys_in(name, value)}
    withheld, variables = [*header.withheld, *values], [*header.withheld_environ, *spec.environ]
    return replace(
        header, spec=replace(spec, kwargs=kept, environ={}), withheld=withheld, withheld_environ=variables
    ), secrets


def _keys_in(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _keys_in(str(key) if is_secret(str(key)) else name, item)
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        for item in value:
            yield from _keys_in(name, item)
    elif texts := inert.texts_in(value):  # of a pickle, in which an attribute's name comes just before its value
        for before, text in itertools.pairwise(texts):
            if is_secret(before) or not text.replace(".", "").isidentifier():
                yield from _keys_in(before if is_secret(before) else name, text)
    elif isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="ignore")
        shortest = _SHORTEST_PASSWORD if is_secret(name) else _SHORTEST_KEY
        yield from (word for word in text.split() if len(word) >= shortest and not os.path.isabs(word))
        yield from (word for word in _PASSWORD_IN_URL.findall(text) if len(word) >= _SHORTEST_PASSWORD)


def _check_for(secrets: dict[str, str], path: str) -> None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for text, name in secrets.items():
            if data.find(text.encode(errors="surrogatepass")) >= 0:
                raise ConfigError(f"The value of {name.lstrip('*')!r} is in the episode's own calls or results. {_ASK}")
