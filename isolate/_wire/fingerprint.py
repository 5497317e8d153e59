"""A digest of each field of a step, taken at once, so that a reused buffer can't change it later."""

from __future__ import annotations

from typing import Any

from isolate._wire.codec import Codec
from isolate._wire.journal import digest

Fingerprint = dict[str, int | str]

_encode = Codec(local=True, in_worker=True).encode


def fingerprint(observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Fingerprint:
    """Map each field, and each key of a field that is a dict, to a digest. Dict order counts."""
    fields: Fingerprint = {}
    flags = {"terminated": bool(terminated), "truncated": bool(truncated)}
    for name, value in {"observation": observation, "reward": reward, **flags, "info": info}.items():
        if type(value) is dict:
            fields |= {f"{name}[{key!r}]": digest(_encode(item, name)) for key, item in value.items()}
            value = list(value)
        fields[name] = digest(_encode(value, name))
    return fields
