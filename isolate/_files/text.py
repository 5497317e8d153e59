"""Reads a text file as people really save one."""

from __future__ import annotations

import codecs
import os
import tomllib
from typing import Any

from isolate.errors import ConfigError

MAX_SIZE = 64 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the file's text with no byte-order mark, and with every line ending as a newline."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"{name!r} can't be read: {error.strerror}.") from None
    if len(data) > MAX_SIZE:
        raise ConfigError(f"{name!r} is past the limit of {MAX_SIZE >> 20} MiB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name!r} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{name!r} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{os.fspath(path)!r} is not valid TOML: {error}.") from None


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Return the lines that aren't blank, without the spaces around them."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]
