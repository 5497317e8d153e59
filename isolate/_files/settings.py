"""A broker's settings, from arguments, flags or a TOML file. `docs/operations.md` explains each."""

from __future__ import annotations

import difflib
import os
import re
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from isolate._files import keys
from isolate._files.text import read_toml
from isolate._protocol import addresses
from isolate._spec import CLOSE_TIMEOUT, RESET_TIMEOUT, STEP_TIMEOUT
from isolate.errors import ConfigError

MAX_SESSIONS = 4096
CAPACITY_WAIT = 5.0

Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Wait = Annotated[float, Meta(ge=0, le=1e9)]
Size = Annotated[int, Meta(gt=0)]
Sessions = Annotated[int, Meta(gt=0, le=12_000)]


class NamedSandbox(Struct, forbid_unknown_fields=True):
    private: list[str] = []
    shared: list[str] = []
    hidden: list[str] = []
    network: Literal["own", "none", "host"] = "own"
    keep: list[str] = []


class NamedSpec(Struct, forbid_unknown_fields=True):
    target: Annotated[str, Meta(min_length=1)]
    kwargs: dict[str, Any] = {}
    environ: dict[str, str] = {}
    python: str | None = None
    step_timeout: Seconds | None = None
    reset_timeout: Seconds | None = None
    memory_limit: Size | None = None
    prebuild: bool | None = None
    reuse_worker: bool = False
    replayable: bool | None = None
    renew: bool | None = None
    private_cwd: bool | str = False
    seed_entropy: bool = False
    clock: datetime | None = None
    checkpoint: Annotated[int, Meta(ge=0)] | None = None
    stable_paths: bool = False
    external: tuple[str, ...] = ()
    close_timeout: Seconds = CLOSE_TIMEOUT
    sandbox: bool | NamedSandbox | None = None


class Settings(Struct, forbid_unknown_fields=True):
    bind: list[str] = []
    keys: str | None = None
    insecure: bool = False
    metrics: str | None = None

    state_dir: str | None = None
    journal: bool = True
    record: bool = False
    fsync: bool = False
    keep_seconds: Seconds | None = None
    keep_bytes: Size | None = None

    max_sessions: Sessions = MAX_SESSIONS
    max_sessions_per_client: Sessions | None = None
    capacity_wait: Wait = CAPACITY_WAIT
    lease: Seconds = 60.0
    drain: Wait = 10.0
    template_idle: Seconds = 300.0

    # What a TCP client may do
    allow: list[str] = []
    allow_kwargs: list[str] = []
    allow_get: list[str] = []
    allow_set: list[str] = []
    allow_call: list[str] = []
    allow_external: list[str] = []
    tools: list[str] = []
    sandbox: bool = False
    step_timeout: Seconds = STEP_TIMEOUT
    reset_timeout: Seconds = RESET_TIMEOUT
    memory_limit: Size | None = None

    specs: dict[str, NamedSpec] = {}


class Embedding(Struct):
    """What the host of an embedded broker tells it, besides the settings."""

    settings: Settings
    host: int
    folder: str
    sockets: str
    path: list[str]
    node: str | None = None  # set on a Ray node, where the key is the cluster's and the state is shared
    revived: bool = False  # this broker follows one that died


_LISTS = ("bind", "allow", "allow_kwargs", "allow_get", "allow_set", "allow_call", "allow_external", "tools")


def load(config: str | None = None, **overrides: Any) -> Settings:
    """Check everything that can be checked before a broker starts. Overrides of None are ignored."""
    values = {} if config is None else read_toml(config)
    for name in ("keys", "state_dir"):
        if config is not None and isinstance(values.get(name), str) and values[name].strip():
            values[name] = _beside(config, values[name])
    values |= {name: value for name, value in overrides.items() if value is not None}
    for name in _LISTS:
        items = [values[name]] if isinstance(values.get(name), str) else values.get(name)
        if isinstance(items, list | tuple):
            values[name] = [item.strip() if isinstance(item, str) else item for item in items]
    for name in ("keys", "state_dir"):
        if isinstance(values.get(name), str | os.PathLike):
            if not os.fspath(values[name]).strip():
                raise ConfigError(f"Setting `{name}` is empty. Name a folder, or leave it out.")
            values[name] = os.path.abspath(os.path.expanduser(values[name]))
    if type(values.get("metrics")) is int:
        values["metrics"] = str(values["metrics"])
    try:
        for name, spec in values["specs"].items() if isinstance(values.get("specs"), dict) else ():
            named = _convert(spec, NamedSpec, f"specs.{name}.")
            if config is not None and isinstance(named.private_cwd, str):
                spec["private_cwd"] = _beside(config, named.private_cwd)
            for field in ("private", "shared", "hidden") if config and isinstance(named.sandbox, NamedSandbox) else ():
                spec["sandbox"][field] = [_beside(str(config), path) for path in getattr(named.sandbox, field)]
        settings: Settings = _convert(values, Settings, "")
        _cross_check(settings)
    except ConfigError as error:
        raise ConfigError(f"{config}: {error}" if config else str(error)) from None
    return settings


def _beside(config: str, path: str) -> str:
    return os.path.join(os.path.dirname(config), os.path.expanduser(path))


def integer_variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ConfigError(f"{name} must be a positive integer, not {text!r}.")
    return int(text) if text else None


def _convert(values: object, kind: Any, prefix: str) -> Any:
    for name in values if isinstance(values, dict) else ():
        if name not in kind.__struct_fields__:
            near = difflib.get_close_matches(name.lower(), kind.__struct_fields__, n=1)
            hint = f" Did you mean `{near[0]}`?" if near else ""
            raise ConfigError(f"There is no setting {prefix + name!r}.{hint}")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace(" | null", "").partition(" - at `$.")
        raise ConfigError(f"Setting `{(prefix + where.rstrip('`')).rstrip('.')}`: {problem}.") from None


def _cross_check(settings: Settings) -> None:
    if settings.record and not (settings.journal and settings.state_dir):
        raise ConfigError(
            "Setting `record` stores what agents saw in the journals, so it needs those and a `state_dir`."
        )
    for address in settings.bind:
        try:
            addresses.check_address(address)
        except ConfigError as error:
            raise ConfigError(f"Setting `bind`: {error}") from None
        exposed = address.startswith("tcp://") and not addresses.is_loopback(address)
        if exposed and settings.keys is None and not settings.insecure:
            raise ConfigError(
                f"Setting `bind`: {address} is reachable from other machines. Make keys with `isolate keygen` "
                "and pass --keys, or pass --insecure."
            )
    if settings.keys is not None:
        try:
            keys.read_broker_key(settings.keys)
            keys.read_clients(settings.keys)
        except ConfigError as error:
            raise ConfigError(f"Setting `keys`: {error}") from None
    if settings.metrics is not None and not re.fullmatch(r"([\w.-]+:)?\d{1,5}", settings.metrics):
        raise ConfigError(f"Setting `metrics`: write PORT or HOST:PORT, not {settings.metrics!r}.")
    for pattern in settings.allow:
        if "," in pattern or not (":" in pattern or pattern.endswith("*")):
            raise ConfigError(f"Setting `allow`: {pattern!r} matches no target. List patterns such as 'gym:Cart*'.")
    for name in settings.tools:
        if name not in settings.specs and not re.fullmatch(r"[\w.]+:\w+", name):
            raise ConfigError(f"Setting `tools`: {name!r} is neither a class, as in shop:Shop, nor the name of a spec.")
    for name in settings.specs:
        if ":" in name:
            raise ConfigError(f"Setting `specs.{name}`: a spec's name has no colon, or it would be a target.")
