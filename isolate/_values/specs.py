"""Turns a `Spec` into the form that is sent and stored."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import types
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from isolate._protocol.failures import describe
from isolate._protocol.messages import LARGE, Confinement, EncodedSpec
from isolate._spec import Implied, Sandbox, Spec
from isolate._values import class_data, pickles
from isolate._values.codec import MAX_SIZE, Codec
from isolate.errors import EncodeError, SpecError

_encode, _encode_plain = Codec(local=True).encode, Codec(local=False).encode


def encode_spec(spec: Spec, family: str = "callable") -> EncodedSpec:
    """`family` starts the label of a callable."""
    target, factory = spec.target, None
    if not isinstance(target, str):
        named = getattr(target, "func", target)
        label = f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', type(named).__name__)}"
        try:
            target, factory = f"{family}:{label}", pickles.dump(target, is_factory=True)
        except Exception as error:
            raise SpecError(
                f"{label} can't be sent to a worker: {describe(error)}. Have it build what it needs itself, "
                "or name it as python:module:factory."
            ) from error
    if not target.isprintable():
        raise SpecError(f"{target!r} is not a target such as 'textarena:Wordle-v0'.")
    given = {**spec.kwargs, **class_data.arguments_for(spec.target)}
    kwargs = {name: bytes(_encode(value, f"kwargs[{name!r}]")) for name, value in given.items()}
    if len(factory or b"") + sum(map(len, kwargs.values())) > MAX_SIZE:
        raise EncodeError(f"The spec of {target} is past the size limit of {MAX_SIZE >> 20} MiB.")
    python = None if spec.python is None else os.fspath(spec.python)
    clock = spec.clock and (spec.clock.replace(tzinfo=datetime.UTC) if spec.clock.utcoffset() is None else spec.clock)
    bound = b"".join(_bound_in(spec.target)) if factory and family == "object" else b""
    return EncodedSpec(
        target.strip(),
        kwargs,
        factory,
        dict(spec.environ),
        os.path.abspath(python) if python and os.sep in python else python,
        None if spec.step_timeout is None else float(spec.step_timeout),
        None if spec.reset_timeout is None else float(spec.reset_timeout),
        None if spec.memory_limit is None else int(spec.memory_limit),
        spec.prebuild,
        bool(spec.reuse_worker),
        spec.replayable,
        renew=spec.renew,
        private_cwd=spec.private_cwd if isinstance(spec.private_cwd, bool) else os.path.abspath(spec.private_cwd),
        seed_entropy=bool(spec.seed_entropy),
        clock=None if clock is None else clock.isoformat(),
        checkpoint=None if spec.checkpoint is None else int(spec.checkpoint),
        stable_paths=bool(spec.stable_paths),
        external=tuple(spec.external),
        close_timeout=float(spec.close_timeout),
        sandbox=_confinement(Sandbox() if spec.sandbox is True else spec.sandbox or None),
        bound=xxh3_64_intdigest(bound) if bound else 0,
    )


def _bound_in(value: Any, depth: int = 4) -> Iterator[bytes]:
    """Yield the plain values that a partial or a function holds, and those that its parts hold."""
    parts: list[object] = []
    if isinstance(value, functools.partial):
        parts = [value.func, value.args, sorted(value.keywords.items())]
    elif isinstance(value, types.FunctionType):
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                parts.append(cell.cell_contents)
    elif not isinstance(value, type):
        try:
            yield bytes(_encode_plain(os.fspath(value) if isinstance(value, os.PathLike) else value))
        except EncodeError:
            parts = [*value.values()] if isinstance(value, dict) else [*value] if type(value) in (list, tuple) else []
    for part in parts if depth else ():
        yield from _bound_in(part, depth - 1)


def _confinement(sandbox: Sandbox | None) -> Confinement | None:
    return None if sandbox is None else Confinement(**vars(sandbox), implied=isinstance(sandbox, Implied))


def without_large(spec: EncodedSpec, *, factory_too: bool = True) -> tuple[EncodedSpec, list[bytes]]:
    """Return the spec with digests in place of its large arguments, and those arguments."""
    parts = {**spec.kwargs, "": (factory_too and spec.factory) or b""}
    large = {name: data for name, data in parts.items() if len(data) >= LARGE}
    if not large:
        return spec, []
    slim = replace(
        spec,
        kwargs={name: b"" if name in large else data for name, data in spec.kwargs.items()},
        factory=b"" if "" in large else spec.factory,
        stored={**spec.stored, **{name: xxh3_128_hexdigest(data) for name, data in large.items()}},
    )
    return slim, list(large.values())
