"""The seed channel of NLE and MiniHack, whose `reset(seed=...)` never reaches NetHack."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
from typing import Any

from isolate.plugins import SeedChannel

_FIRST_BIRTHDAY = 10**9


class NetHackChannel(SeedChannel):
    forkable = False  # forks would write their levels to one folder

    def prepare(self) -> None:
        """Have the moon's phase and Friday the 13th follow the seed, not the date, unless asked otherwise."""
        from nle.env.base import NLE

        construct = NLE.__init__

        @functools.wraps(construct)
        def construct_dateless(env: object, *args: Any, fix_moon_phase: bool = True, **kwargs: Any) -> None:
            construct(env, *args, fix_moon_phase=fix_moon_phase, **kwargs)

        NLE.__init__ = construct_dateless

    def applies(self, env: object) -> bool:
        return _game(env) is not None

    def refuses(self, env: object) -> bool:
        from nle.env.tasks import NetHackChallenge

        return isinstance(_game(env), NetHackChallenge)

    def seed(self, env: object, seed: int) -> None:
        _game(env).seed(seed, seed, reseed=False)

    def after_reset(self, env: object, seed: int) -> None:
        """Pin the hero's birthday, which `fix_moon_phase` misses. It picks shopkeepers, prices and ants."""
        library = ctypes.CDLL(_game(env).nethack.dlpath, os.RTLD_NOLOAD)
        try:
            ctypes.c_long.in_dll(library, "ubirthday").value = _FIRST_BIRTHDAY + seed * 7919 % 10**8
        finally:
            _ctypes.dlclose(library._handle)  # NLE resets by unloading the library, which a handle would prevent


def _game(env: object) -> Any:
    """Find the NLE instance under Gymnasium's wrappers, or under any object that keeps it as `env`."""
    from nle.env.base import NLE

    for _ in range(64):
        env = getattr(env, "unwrapped", env)
        if env is None or isinstance(env, NLE):
            return env
        env = getattr(env, "env", None)
    return None
