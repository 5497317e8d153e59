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

from isolate._client.lowlevel import BaseSession, Client, drive, shares_modules
from isolate._objects.link import Link
from isolate._spec import EnvLike, Spec, Step, family_spec
from isolate.errors import ConfigError, EnvError, EpisodeOver, NotAllowed, SpecError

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
        if registered is None or (is_stock and not error._is_unknown_id):
            raise

    def build(**kwargs: Any) -> Any:  # a worker knows nothing of what this process has registered or edited
        registration = importlib.import_module("textarena.envs.registration")
        registration.ENV_REGISTRY[registered.id] = registered
        return registration.make(registered.id, **kwargs)

    return await Game(opener, client, dataclasses.replace(spec, target=build)).opened()


class Game(Link):
    """A TextArena game in a worker. Pass its public coroutines to `run`, but for `close`."""

    holds = False

    def __init__(self, opener: Open, client: Client, spec: Spec) -> None:
        self._open, self._client, self._spec = opener, client, spec
        #: The classes of each wrapper, outermost first.
        self.wrappers: list[list[str]] = []
        #: After `close`, `session` is still the one that was played, until the game is used again.
        self.is_closed = False
        self._outcome: Any = None, {}
        self._final: dict[str, Any] | Raw = {}  # the plain attributes of a game that has been closed, by path
        self._seen: tuple[int, Any] | None = None
        self._seen_in: str | None = None  # the episode
        self._writes = 0  # that the driver had sent then
        self._touched = False  # by a set or a call, since then
        self._looked = False  # at what was seen
        self._unread: dict[int, list[Any]] = {}

    @property
    def final(self) -> dict[str, Any]:
        """Few callers look at a closed game, so it is decoded only for them."""
        if isinstance(self._final, Raw):
            values = self.driver.codec.decode(self._final)
            self._final = pickle.loads(values[0]) | values[1] if self.driver.codec.local else values
        return self._final

    async def opened(self) -> Game:
        earlier = getattr(self, "driver", None)
        super().__init__(await self._open(self._client, self._spec))
        self.is_closed = False
        if earlier is not None:
            await self.driver.take_settings(earlier)
        self.wrappers = await self.driver.constant("@wrappers")
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Game:
        self._notice_restore()
        twin = copy.copy(self)
        twin._final, twin._seen, twin._unread = copy.deepcopy((self.final, self._seen, self._unread), memo)
        if self.session.last is not None and not self.is_closed:
            Link.__init__(twin, copy.deepcopy(self.session, memo))
            twin._seen_in, twin._writes = twin.driver.episode_id, 0
            twin._touched |= self._writes != self.driver.writes
        elif not self.is_closed:  # there is nothing to fork
            self.run(self.driver.send_writes)
            drive(twin.opened())
        return twin

    def lasts(self, path: str, *, setting: bool) -> bool:
        """A reset replaces `state`. Anything else that the caller sets is meant to last."""
        return setting and not path.replace("env.", "").startswith(("state.", "#"))

    def raisable(self, error: EnvError) -> BaseException:
        return error

    def run(self, work: Callable[..., Coroutine[Any, Any, Any]], /, *args: Any) -> Any:
        if self.is_closed and self.awaited:
            return self._run_reopened(work, args)
        if self.is_closed:
            drive(self.opened())
        return super().run(work, *args)

    async def _run_reopened(self, work: Callable[..., Coroutine[Any, Any, Any]], args: tuple[Any, ...]) -> Any:
        await self.opened()
        return await super().run(work, *args)

    async def start(
        self, num_players: int | None, seed: int | None, lang_mapping: object, kwargs: dict[str, Any]
    ) -> None:
        kwargs = kwargs if num_players is None else {**kwargs, "num_players": num_players}
        kwargs = kwargs if lang_mapping is None else {**kwargs, "lang_mapping": lang_mapping}
        if seed is None and self.driver.seedable:
            seed = random.getrandbits(31)  # a stock game draws from here, so `random.seed` makes a program repeat
        self._show(await self.driver.reset(seed, None, kwargs))

    async def move(self, action: str) -> tuple[bool, dict[str, Any]]:
        step = await self.driver.step(action)
        self._show(step)
        info = step.info.copy()
        del info["player_id"]
        if done := step.terminated or step.truncated:
            info.pop("rewards", None)
            info.pop("game_info", None)
        return done, info

    @property
    def may_have_changed(self) -> bool:
        return not self.is_closed and (self._touched or self.driver.is_watching or self.driver.writes != self._writes)

    async def look(self) -> None:
        """Look again, if the caller has changed the game since its observation came."""
        await self.driver.send_writes()
        self._notice_restore()
        if (self._touched or self.driver.writes != self._writes) and self.driver.running:
            self._see(*await self.driver.invoke("@observe"))

    def observe(self) -> tuple[int, Any]:
        self._notice_restore()
        if self._seen is None:
            raise EpisodeOver("Call reset() to start an episode.")
        player, observation = self._seen
        self._looked = True
        # A -raw game hands each message over once.
        return player, self._unread.pop(player, []) if isinstance(observation, list) else observation

    def get(self, owner: object, path: str) -> Any:
        """What a closed game has left is read with no session."""
        for known in (path, path.replace("env.", "")):
            if known in self.final:
                value = self._kept(known)
                return value if self.awaited else drive(value)
        return super().get(owner, path)

    def call(self, owner: object, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.check_unfreed()
        return super().call(owner, path, args, kwargs)

    def check_unfreed(self) -> None:
        """After `close`, the session has a new game, which mustn't pass for the one that was played."""
        if self._final and (self.is_closed or self.driver.last is None):
            raise EpisodeOver(_FREED)

    async def _kept(self, path: str) -> Any:
        value = self.final[path]
        if path == "state.observations":
            return await self._with_unread(value)
        return self.watch(path, value) if self.lasts(path, setting=True) else value  # `state` is over with its game

    async def _get(self, owner: object, path: str) -> Any:
        try:
            value = await super()._get(owner, path)
        except NotAllowed as error:
            if path.rpartition(".")[2] != "env":
                raise
            raise AttributeError(str(error)) from None  # a loop that unwraps is to stop here
        except AttributeError as error:
            raise AttributeError(f"{error}. {_FREED}" if self._final and self.driver.last is None else error) from None
        return await self._with_unread(value) if path.endswith("state.observations") else value

    async def _with_unread(self, waiting: dict[int, list[Any]]) -> dict[int, list[Any]]:
        """The worker looks at once after each move, which takes messages from `state` that the caller hasn't yet."""
        self._notice_restore()
        taken = dict(self._unread)
        if self._seen is not None and not self._looked and not isinstance(self._seen[1], list):
            taken[self._seen[0]] = self.final["@taken"] if self._final else await self.driver.get("@taken")
        if not any(taken.values()):
            return waiting
        whole = {player: [*taken.get(player, ()), *messages] for player, messages in waiting.items()}
        return self.driver.watch("state.observations", whole, lasting=False, exact=False)  # type: ignore[no-any-return]

    async def _set(self, path: str, value: object, delete: bool) -> None:
        self._touched = True
        self.final.pop(path, None)
        await super()._set(path, value, delete)

    async def invoke(self, owner: object, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._touched = True
        if path.endswith("set_lang"):  # of TextArena's main branch
            return await self.driver.configure(path, args, kwargs)
        result = await super().invoke(owner, path, args, kwargs)
        if self.awaited:  # now, since `get_observation` can't wait
            await self.look()
        return result

    async def before_call(self) -> None:
        """A method may be called before the first reset."""

    async def plain_state(self) -> dict[str, Any]:
        values = self.final or await self.driver.get("@attributes")
        return {path.removeprefix("state."): value for path, value in values.items() if path.startswith("state.")}

    @property
    def has_begun(self) -> bool:
        return self._seen is not None

    async def close(self) -> Any:
        """Take what is to be known of the game once it has been closed, and close it."""
        if not self.is_closed:
            try:
                finishing = self.run(self._finish)
                if self.awaited:
                    await finishing
            finally:
                self.is_closed = True
                await self.driver.close()
        return self._outcome

    async def _finish(self) -> None:
        driver = self.driver
        if driver.running and (last := driver.last):
            self._outcome = (
                (last.info["rewards"], last.info["game_info"]) if last.done else await driver.invoke("@close")
            )
            path = "@_pickled_attributes" if driver.codec.local else "@attributes"
            self._final = await driver.get_encoded(path)

    def _show(self, step: Step) -> None:
        if step.episode_id != self._seen_in:
            self._unread.clear()
        self._final, self._seen_in = {}, step.episode_id
        self._see(step.info["player_id"], step.observation)

    def _notice_restore(self) -> None:
        """The caller may have taken the session to a snapshot."""
        if self.driver.episode_id != self._seen_in and not self.is_closed and (last := self.driver.last):
            self._show(last)

    def _see(self, player: int, observation: object) -> None:
        self._seen, self._touched, self._looked, self._writes = (player, observation), False, False, self.driver.writes
        if isinstance(observation, list):
            self._unread.setdefault(player, []).extend(observation)
