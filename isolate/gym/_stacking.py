"""What many environments gave, as the arrays of one batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from msgspec import Raw

from isolate._values import arrays

OF_ARRAYS = (gymnasium.spaces.Box, gymnasium.spaces.MultiBinary, gymnasium.spaces.MultiDiscrete)
_INTEGERS = frozenset({int, np.int64})
_HEAD = 128  # bytes that are enough for an array's dtype and shape, and for its key


def encoded_size(space: Any) -> int:
    """Return how many bytes are enough for a member of this space, as far as it is made of arrays."""
    if isinstance(space, gymnasium.spaces.Dict):
        return sum(map(encoded_size, space.spaces.values()))
    if isinstance(space, gymnasium.spaces.Tuple):
        return sum(map(encoded_size, space.spaces))
    return _HEAD + (int(np.prod(space.shape)) * space.dtype.itemsize if type(space) in OF_ARRAYS else 0)


def as_they_lie(space: Any, encoded: list[Raw]) -> Any:
    """Stack observations without decoding them. None unless each is just what its space says."""
    if type(space) is gymnasium.spaces.Dict:
        forms: Any = {key: (part.dtype, part.shape) for key, part in space.spaces.items()}
        return arrays.stack_tables(encoded, forms)
    return arrays.stack(encoded, space.dtype, space.shape) if type(space) in OF_ARRAYS else None


def observations(space: Any, items: Sequence[Any]) -> Any:
    """Stack them as Gymnasium does, in new arrays."""
    if type(space) is gymnasium.spaces.Discrete and _INTEGERS.issuperset(map(type, items)):
        return np.array(items, space.dtype)
    if type(space) is gymnasium.spaces.Dict:
        return {key: observations(part, [item[key] for item in items]) for key, part in space.spaces.items()}
    if type(space) is gymnasium.spaces.Tuple:
        return tuple(observations(part, [item[index] for item in items]) for index, part in enumerate(space.spaces))
    return concatenate(space, items, create_empty_array(space, len(items), np.empty))


def infos(each: Sequence[dict[Any, Any]], add_info: Callable[[Any, Any, int], Any]) -> dict[Any, Any]:
    """Merge them as `add_info` would, one by one. It is left the keys whose values are of mixed or rare kinds."""
    keys: dict[Any, Any] = {}
    for info in each:
        keys.update(info)
    merged: dict[Any, Any] = {}
    for key in keys:
        mask = [key in info for info in each]
        values = [info[key] for info in each if key in info]
        kind, *others = set(map(type, values))
        if others or key == "final_obs" or issubclass(kind, dict | np.ndarray) or f"_{key}" in merged:
            for index, info in enumerate(each):
                if key in info:
                    merged = add_info(merged, {key: info[key]}, index)
            continue
        is_number, has = kind in (int, float, bool) or issubclass(kind, np.number), np.array(mask)
        column = np.zeros(len(each), kind) if is_number else np.full(len(each), None, object)
        column[has] = np.fromiter(values, column.dtype, len(values))
        merged[key], merged[f"_{key}"] = column, has
    return merged
