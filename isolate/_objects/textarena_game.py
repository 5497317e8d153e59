"""A TextArena game on a session, under both the blocking `Env` and the awaited one. It doesn't import TextArena."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import pickle
import random
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from msgspec import Raw

from isolate._client.lowlevel import BaseSession, Client, Driver, driver_of, shares_modules
from isolate._protocol.messages import Get
from isolate._spec import EnvLike, Spec, Step, family_spec
from isolate.errors import ConfigError, EpisodeOver, NotAllowed, SpecError

Open = Callable[[Client, Spec], Coroutine[Any, Any, BaseSession]]

_FREED = "close() has freed the game, all but its plain values: use this before it."


async def open_game(opener: Open, client: Client, env_id: EnvLike | Sequence[str], kwargs: dict[str, Any]) -> Game:
    if isinstance(env_id, list | tuple) and not env_id:
        raise ConfigError("The list of games to choose from is empty.")
    chosen: Any = random.choice(env_id) if isinstance(env_id, list | tuple) else env_id
    spec = family_spec("textarena", chosen, kwargs)
    registry = getattr(sys.modules.get("textarena.envs.registration"), "ENV_REGISTRY", {})
    registered: Any = registry.get(str(spec.target).removeprefix("textarena:")) if shares_modules(client) else None
    try:
        game = await Game(opener, client, spec).opened()
        if registered is None or spec.python is not None:
            return game
        if await game.driver.constant("@registered") == repr(registered):
            return game
        await game.close()
    except SpecError as error:
        is_stock = str(getattr(registered, "entry_point", "")).startswith("textarena.")
        if registered is None or (is_stock and "has no game" not in str(error)):
            raise

    def build(**kwargs: Any) -> Any:  # a worker knows nothing of what this process has registered or edited
        registration = importlib.import_module("textarena.envs.registration")
        registration.ENV_REGISTRY[registered.id] = registered
        return registration.make(registered.id, **kwargs)

    return await Game(opener, client, dataclasses.replace(spec, target=build)).opened()


class Game:
    """Its coroutines but `close` are to be run in its session's turn."""

    def __init__(self, opener: Open, client: Client, spec: Spec) -> None:
        self._open, self._client, self._spec = opener, client, spec
        #: After `close`, this is still the session that was played, until the game is used again.
        self.session: Any
        self.driver: Driver
        #: The classes of each wrapper, outermost first.
        self.wrappers: list[list[str]] = []
        self.is_closed = False
        self._result: Any = None, {}
        self._final: dict[str, Any] | Raw = {}  # the plain attributes of a game that has been closed, by path
        self._seen: tuple[int, Any] | None = None
        self._touched = False  # by a set or a call, since then
        self._looked = False  # at what was seen
        self._unread: dict[int, list[Any]] = {}
        self._episode_id: str | None = None  # in which that was seen

    @property
    def final(self) -> dict[str, Any]:
        """Few callers look at a closed game, so it is decoded only for them."""
        if isinstance(self._final, Raw):
            values = self.driver.codec.decode(self._final)
            self._final = pickle.loads(values[0]) | values[1] if self.driver.codec.local else values
        return self._final

    async def opened(self) -> Game:
        self.session, self.is_closed = await self._open(self._client, self._spec), False
        earlier, self.driver = getattr(self, "driver", None), driver_of(self.session)
        if earlier is not None:
            await self.driver.take_settings(earlier)
        self.wrappers = await self.driver.constant("@wrappers")
        return self

    def copy(self, memo: dict[int, Any]) -> Game:
        has_nothing_to_fork = self.is_closed or self.session.last is None
        if has_nothing_to_fork:
            memo[id(self.session)] = self.session
        self._notice_restore()
        self._final, memo[id(self.driver)] = self.final, None
        twin = copy.deepcopy(self, memo)
        twin.driver = driver_of(twin.session)
        twin.is_closed = has_nothing_to_fork  # so it is to open a session of its own
        twin._episode_id = twin.session.episode_id
        return twin

    async def reset(self, num_players: int | None, seed: int | None, kwargs: dict[str, Any]) -> None:
        kwargs = kwargs if num_players is None else {**kwargs, "num_players": num_players}
        if seed is None and self.driver.seedable:
            seed = random.getrandbits(31)  # a stock game draws from here, so `random.seed` makes a program repeat
        self._show(await self.driver.reset(seed, None, kwargs))

    async def step(self, action: str) -> tuple[bool, dict[str, Any]]:
        step = await self.driver.step(action)
        self._show(step)
        info = step.info.copy()
        del info["player_id"]
        if done := step.terminated or step.truncated:
            info.pop("rewards", None)
            info.pop("game_info", None)
        return done, info

    @property
    def needs_a_look(self) -> bool:
        """Has the caller changed the game since its observation came?"""
        if self._touched:
            self._notice_restore()
        return self._touched and not self.is_closed and self.driver.running

    async def look(self) -> None:
        self._see(*await self.driver.invoke("@observe"))

    def observe(self) -> tuple[int, Any]:
        self._notice_restore()
        if self._seen is None:
            raise EpisodeOver("Call reset() to start an episode.")
        player, observation = self._seen
        self._looked = True
        # A -raw game hands each message over once.
        return player, self._unread.pop(player, []) if isinstance(observation, list) else observation

    def kept(self, path: str) -> tuple[bool, Any]:
        """Return whether a closed game has left a value for this path, and that value."""
        for known in (path, path.replace("env.", "")):
            if known in self.final:
                return True, self.final[known]
        return False, None

    async def get(self, path: str) -> tuple[bool, Any]:
        """Return whether the path leads to a method, and otherwise its value."""
        try:
            kind, value = await self.driver.probe(path)
        except NotAllowed as error:
            if path.rpartition(".")[2] != "env":
                raise
            kind, value = "missing", str(error)  # a loop that unwraps is to stop here
        if kind == "missing":
            raise AttributeError(f"{value}. {_FREED}" if self._final and self.driver.last is None else value)
        return kind == "callable", value

    async def with_unread(self, waiting: dict[int, list[Any]]) -> dict[int, list[Any]]:
        """The worker looks at once after each move, which takes messages from `state` that the caller hasn't yet."""
        self._notice_restore()
        taken = dict(self._unread)
        if self._seen is not None and not self._looked and not isinstance(self._seen[1], list):
            taken[self._seen[0]] = self.final["@taken"] if self._final else await self.driver.get("@taken")
        return {player: [*taken.get(player, ()), *messages] for player, messages in waiting.items()}

    async def set(self, path: str, value: Any) -> None:
        """A reset replaces `state`. Anything else that the caller sets is meant to last."""
        self._touched = True
        self.final.pop(path, None)
        await self.driver.set(path, value, lasting="state." not in path)

    async def call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.check_unfreed()
        self._touched = True
        if path.endswith("set_lang"):
            return await self.driver.configure(path, args, kwargs)
        return await self.driver.invoke(path, args, kwargs)

    def check_unfreed(self) -> None:
        """After `close`, the session has a new game, which mustn't pass for the one that was played."""
        if self._final and (self.is_closed or self.driver.last is None):
            raise EpisodeOver(_FREED)

    async def plain_state(self) -> dict[str, Any]:
        values = self.final or await self.driver.get("@attributes")
        return {path.removeprefix("state."): value for path, value in values.items() if path.startswith("state.")}

    @property
    def has_begun(self) -> bool:
        return self._seen is not None

    async def finish(self) -> None:
        """Take what is to be known of the game once it has been closed."""
        driver = self.driver
        if driver.running and (last := driver.last):
            self._result = (
                (last.info["rewards"], last.info["game_info"]) if last.done else await driver.invoke("@close")
            )
            path = "@_pickled_attributes" if driver.codec.local else "@attributes"
            self._final = (await driver.run(Get(0, driver.machine.capabilities.step_timeout, path))).value

    async def close(self) -> Any:
        if not self.is_closed:
            self.is_closed = True
            await self.driver.close()
        return self._result

    def _show(self, step: Step) -> None:
        if step.episode_id != self._episode_id:
            self._unread.clear()
        self._final, self._episode_id = {}, step.episode_id
        self._see(step.info["player_id"], step.observation)

    def _notice_restore(self) -> None:
        """The caller may have taken the session to a snapshot."""
        if self.driver.machine.episode_id != self._episode_id and not self.is_closed and (last := self.driver.last):
            self._show(last)

    def _see(self, player: int, observation: Any) -> None:
        self._seen, self._touched, self._looked = (player, observation), False, False
        if isinstance(observation, list):
            self._unread.setdefault(player, []).extend(observation)
