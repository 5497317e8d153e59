"""The seed channel of Unity's ML-Agents, which takes a seed only as it launches, on a port of its `worker_id`."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from isolate.plugins import SeedChannel

from ..seeding import generators


class UnityChannel(SeedChannel):
    def prepare(self) -> None:
        """Launch under the episode's seed, and on a port that no other live session has."""
        from mlagents_envs.environment import UnityEnvironment

        launch = UnityEnvironment.__init__
        signature = inspect.signature(launch)

        @functools.wraps(launch)
        def launch_apart(*args: Any, **kwargs: Any) -> None:
            bound = signature.bind(*args, **kwargs)
            given = bound.arguments
            if not given.get("seed"):  # 0 is the default, which wrappers pass on. Any other is the user's choice
                given["seed"] = generators.current() % 2**31
            if given.get("file_name") is not None or given.get("base_port") is not None:  # the editor has one port
                given["worker_id"] = given.get("worker_id", 0) + int(os.environ["ISOLATE_SLOT"])
            launch(*bound.args, **bound.kwargs)

        UnityEnvironment.__init__ = launch_apart

    def applies(self, env: object) -> bool:
        return False  # there is nothing to do at a reset
