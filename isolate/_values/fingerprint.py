"""A digest of each field of a step, taken at once, so that a reused buffer can't change it later."""

from __future__ import annotations

from typing import Any

from xxhash import xxh3_64_intdigest as digest

from isolate._values.codec import Codec

Fingerprint = dict[str, int | str]

_encode = Codec(local=True, in_worker=True).encode


def without_durations(info: Any) -> Any:
    """Leave out the seconds that `RecordEpisodeStatistics` and `Monitor` report, which are no part of an episode."""
    steady = info
    for key, item in info.items() if type(info) is dict else ():
        if type(item) is dict and "t" in item and "r" in item and "l" in item:
            steady = {**steady, key: {name: part for name, part in item.items() if name != "t"}}
    return steady


def fingerprint(
    observation: object, reward: object, terminated: object, truncated: object, info: object
) -> Fingerprint:
    """Map each field, and each key of a field that is a dict, to a digest. Dict order counts."""
    fields: Fingerprint = {}
    flags = {"terminated": bool(terminated), "truncated": bool(truncated)}
    for name, value in {"observation": observation, "reward": reward, **flags, "info": without_durations(info)}.items():
        if type(value) is dict:
            fields |= {f"{name}[{key!r}]": digest(_encode(item, name)) for key, item in value.items()}
            value = list(value)
        fields[name] = digest(_encode(value, name))
    return fields
