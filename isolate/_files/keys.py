"""CURVE keys: a folder for the broker, and one file for each client."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import zmq

from isolate._files.text import read_text, read_toml
from isolate.errors import ConfigError

BROKER_FILE = "broker.key"
CLIENTS_FILE = "clients.toml"

T = TypeVar("T")
Z85 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


class BrokerKey(msgspec.Struct, frozen=True):
    public: Z85
    secret: Z85


class ClientKey(BrokerKey, frozen=True):
    broker: Z85  # the broker's public key


def read_client_key(path: str | os.PathLike[str]) -> ClientKey:
    return _read(path, ClientKey, "a client's key file")


def read_broker_key(folder: str) -> BrokerKey:
    return _read(Path(folder, BROKER_FILE), BrokerKey, "a broker's key file")


def read_clients(folder: str) -> dict[str, str]:
    """Return the public key of each admitted client, by its name."""
    return _read(Path(folder, CLIENTS_FILE), dict[str, Z85], "a list of client keys")


def generate(folder: str, names: list[str]) -> list[Path]:
    """Make the broker's key unless it is there, and a key for each name. No key is ever overwritten."""
    root, clients = Path(folder), Path(folder, CLIENTS_FILE)
    listed = read_clients(folder) if clients.exists() else {}
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name) or f"{name}.key" == BROKER_FILE:
            raise ConfigError(f"{name!r} can't name a client: use letters, digits, - and _, and not 'broker'.")
        if name in listed or names.count(name) > 1 or (root / f"{name}.key").exists():
            raise ConfigError(
                f"There is a key named {name!r} already. Pick another name, or remove both {name}.key and its line in "
                f"{CLIENTS_FILE}."
            )
    if listed and not (root / BROKER_FILE).exists():
        raise ConfigError(
            f"{folder!r} lists clients but has no {BROKER_FILE}, and a new one would lock them all out. Put it back, "
            "or use another folder."
        )
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (root / BROKER_FILE).exists():
            _write(root / BROKER_FILE, BrokerKey(*pair()))
        broker = read_broker_key(folder).public
        lines = read_text(clients).splitlines() if clients.exists() else []
        for name in names:
            key = ClientKey(*pair(), broker)
            _write(root / f"{name}.key", key)
            lines.append(f'{name} = "{key.public}"')
        draft = clients.with_suffix(".draft")
        draft.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        draft.replace(clients)
    except OSError as error:
        raise ConfigError(f"Keys can't be written in {folder!r}: {error.strerror}.") from None
    return [root / f"{name}.key" for name in names]


def install(folder: str, broker: BrokerKey, client: str) -> None:
    """Write a broker's folder that admits the one public key `client`."""
    _write(Path(folder, BROKER_FILE), broker)
    Path(folder, CLIENTS_FILE).write_text(f'cluster = "{client}"\n')


def pair() -> tuple[str, str]:
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()


def _write(path: Path, key: BrokerKey) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.writelines(f'{name} = "{value}"\n' for name, value in msgspec.structs.asdict(key).items())


def _read(path: str | os.PathLike[str], kind: type[T], what: str) -> T:
    content: Any = read_toml(path)
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{os.fspath(path)!r} is not {what} from `isolate keygen`: {error}.") from None
