"""Any object as an environment whose steps are calls of its methods, so that `isolate check` can audit it."""

from __future__ import annotations

from typing import Any

from isolate._values.signatures import accepted
from isolate.plugins import Transition

from .any_object import ObjectAdapter


class CallsAdapter(ObjectAdapter):
    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        reset = getattr(self.env, "reset", None)
        first = self.call(reset, (), accepted(reset, {"seed": seed}) | kwargs) if callable(reset) else None
        return first, 0.0, False, False, {}

    def step(self, action: Any) -> Transition:
        """What a tool raises is for its model to see, and the episode goes on."""
        method = getattr(self.env, action["method"])
        try:
            result = self.call(method, action["args"], action["kwargs"])
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        return result, 0.0, False, False, {}

    def close(self) -> None:
        self.close_replaced()
