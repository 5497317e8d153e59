"""What many environments gave, as the arrays of one batch. Little or no Python is run for each environment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, contains, itemgetter
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from msgspec import Raw

from isolate._values import arrays

OF_ARRAYS = (gymnasium.spaces.Box, gymnasium.spaces.MultiBinary, gymnasium.spaces.MultiDiscrete)
_INTEGERS = frozenset({int, np.int64})
_form_of = attrgetter("dtype", "shape")


def as_they_lie(space: Any, encoded: list[Raw]) -> Any:
    """Stack observations without decoding them. None unless each is just what its space says."""
    if type(space) is gymnasium.spaces.Dict:
        return arrays.stack_tables(encoded, dict(zip(space.spaces, map(_form_of, space.spaces.values()), strict=True)))
    return arrays.stack(encoded, space.dtype, space.shape) if type(space) in OF_ARRAYS else None


def observations(space: Any, items: Sequence[Any]) -> Any:
    """Stack them as Gymnasium does, in new arrays."""
    if type(space) is gymnasium.spaces.Discrete and _INTEGERS.issuperset(map(type, items)):
        return np.array(items, space.dtype)
    if type(space) is gymnasium.spaces.Dict:
        return {key: observations(part, list(map(itemgetter(key), items))) for key, part in space.spaces.items()}
    if type(space) is gymnasium.spaces.Tuple:
        return tuple(observations(part, list(map(itemgetter(index), items))) for index, part in enumerate(space.spaces))
    return concatenate(space, items, create_empty_array(space, len(items), np.empty))


def infos(each: Sequence[dict[Any, Any]], add_info: Callable[[Any, Any, int], Any]) -> dict[Any, Any]:
    """Merge them as `add_info` would, one by one. It is left the keys whose values are of mixed or rare kinds."""
    merged: dict[Any, Any] = {}
    for key in dict.fromkeys(chain.from_iterable(each)):
        mask = list(map(contains, each, repeat(key)))
        values = list(map(itemgetter(key), compress(each, mask)))
        kind, *others = set(map(type, values))
        if others or key == "final_obs" or issubclass(kind, dict | np.ndarray) or f"_{key}" in merged:
            for index, value in zip(compress(range(len(each)), mask), values, strict=True):
                merged = add_info(merged, {key: value}, index)
            continue
        is_number, has = kind in (int, float, bool) or issubclass(kind, np.number), np.array(mask)
        column = np.zeros(len(each), kind) if is_number else np.full(len(each), None, object)
        column[has] = np.fromiter(values, column.dtype, len(values))
        merged[key], merged[f"_{key}"] = column, has
    return merged
