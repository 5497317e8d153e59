"""Checks what callers pass to a session, before anything is sent."""

from __future__ import annotations

import json
import os
import reprlib
from numbers import Integral, Real
from typing import Any

from isolate._protocol.failures import as_unicode
from isolate._protocol.messages import MAX_EPISODE_ID
from isolate.errors import ConfigError, SeedError

MAX_TAGS = 64 << 10


def as_seed(seed: object) -> int:
    if type(seed) is int and 0 <= seed < 2**64:
        return seed
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        shown = "a larger one" if isinstance(seed, int) and seed >= 2**64 else reprlib.repr(seed)
        raise SeedError(f"A seed is an integer from 0 to 2**64 - 1, not {shown}.")
    return int(seed)


def fresh_seed() -> int:
    """Below 2**31, since environments hand it to numpy and to C."""
    return int.from_bytes(os.urandom(4)) >> 1


def as_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ConfigError(f"timeout must be a positive number of seconds, not {reprlib.repr(timeout)}.")
    return float(timeout)


def labelled(episode_id: str, label: str) -> str:
    return f"{as_unicode(label[:200])}/{episode_id}" if label else episode_id


def as_tags(tags: dict[str, Any]) -> Any:
    """Return the tags as JSON would have them."""

    def unwrapped(value: object) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"a {type(value).__name__} isn't one")
        return value.tolist()  # numpy's and torch's numbers

    try:
        text = json.dumps(tags, allow_nan=False, default=unwrapped)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"Tags are JSON values: {error}.") from None
    if len(text) > MAX_TAGS:
        raise ConfigError(f"These tags take {len(text)} bytes as JSON, which is past the limit of {MAX_TAGS}.")
    return json.loads(text)


def check_episode_id(episode_id: object) -> str:
    return _text(episode_id, "An episode id", MAX_EPISODE_ID)


def check_path(path: object) -> str:
    if type(path) is str and path.isascii() and 0 < len(path) <= 1024:
        return path
    return _text(path, "A path such as 'state.game_state'", 1024)


def check_count(n: object) -> None:
    if isinstance(n, bool) or not isinstance(n, Integral) or not 0 <= int(n) <= 100_000:
        raise ConfigError(f"n must be a whole number from 0 to 100,000, not {reprlib.repr(n)}.")


def _text(text: object, what: str, limit: int) -> str:
    if not isinstance(text, str) or not 0 < len(text) <= limit or not (text.isascii() or as_unicode(text) == text):
        raise ConfigError(f"{what} is Unicode text of 1 to {limit} characters, not {reprlib.repr(text)}.")
    return str(text)
