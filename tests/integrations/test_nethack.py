import ctypes
import os
import random
import struct
import time
from datetime import UTC, datetime

import gymnasium
import minihack  # noqa: F401
import pytest

import isolate
from isolate._values.fingerprint import fingerprint
from tests.support import kill

NAMES = ["NetHackScore-v0", "MiniHack-Room-5x5-v0", "MiniHack-MazeWalk-9x9-v0", "MiniHack-River-v0"]


def trajectory(env, seed):
    rng = random.Random(0)
    prints = [fingerprint(env.reset(seed=seed)[0], 0, False, False, {})]
    for _ in range(60):
        observation, reward, terminated, truncated, _ = env.step(rng.randrange(8))
        prints.append(fingerprint(observation, reward, terminated, truncated, {}))
        if terminated or truncated:
            break
    return prints


def native(name, seed):
    random.seed(seed)
    with gymnasium.make(name, fix_moon_phase=True) as env:
        env.unwrapped.seed(seed, seed, reseed=False)
        random.seed(seed)
        return trajectory(env, seed)


@pytest.mark.parametrize("name", NAMES)
def test_seeds_reach_nethack(runtime, name):
    reused = isolate.Spec(f"gym:{name}", reuse_worker=True)
    with isolate.gym.make(name, runtime=runtime) as fresh, isolate.gym.make(reused, runtime=runtime) as repeated:
        episodes = [native(name, seed) for seed in (0, 42, 12345)]
        for env in (fresh, repeated, fresh):
            assert [trajectory(env, seed) for seed in (0, 42, 12345)] == episodes
    assert episodes[0] != episodes[1] != episodes[2] != episodes[0]


def test_without_isolate_the_seed_does_nothing():
    with gymnasium.make(NAMES[0]) as env:
        assert trajectory(env, 42) != trajectory(env, 42)


def test_a_callable_with_wrappers_is_seeded_and_dateless_and_its_forks_have_their_own_folders(runtime):
    def make():
        import gymnasium
        import nle  # noqa: F401

        return gymnasium.wrappers.TimeLimit(gymnasium.make("NetHackScore-v0"), 1000)

    with isolate.gym.make(make, runtime=runtime) as env:
        for seed in range(8):
            assert trajectory(env, seed) == native(NAMES[0], seed)
        series = [trajectory(env, seed) for seed in (1, None, 1, None)]
        assert series[:2] == series[2:] and series[0] != series[1]
        (fork,) = env.session.fork()
        kill(env.session.pid)
        name = os.path.basename(env.session.get("unwrapped.nethack._vardir"))
        folders = {session.folder / name for session in (env.session, fork)}
        assert len(folders) == 2 and all(map(os.path.isdir, folders))
        assert (fork.step(1).observation["glyphs"] == env.step(1)[0]["glyphs"]).all()


def test_the_date_has_no_effect_unless_it_is_asked_for(runtime, tmp_path):
    def episode(day, **kwargs):
        # A time zone file may be any distance from UTC, so it can make today another day.
        offset = int(datetime(*day, 12, tzinfo=UTC).timestamp() - time.time())
        zone = tmp_path / str(offset)
        zone.write_bytes(struct.pack(">4s16x6iibb4s", b"TZif", 0, 0, 0, 0, 1, 4, offset, 0, 0, b"DAY"))

        def make():
            os.environ["TZ"] = str(zone)  # not before, as Python wouldn't start in such a zone
            return gymnasium.make("nle:NetHackScore-v0", **kwargs)

        with isolate.gym.make(make, runtime=runtime) as env:
            return trajectory(env, 42)

    friday_the_13th_at_full_moon, plain_day = (2019, 9, 13), (2019, 9, 22)
    assert episode(friday_the_13th_at_full_moon) == episode(plain_day)
    assert episode(friday_the_13th_at_full_moon, fix_moon_phase=False) != episode(plain_day, fix_moon_phase=False)


def test_the_challenge_refuses_a_seed_and_is_marked_as_not_reproducible(runtime):
    with runtime.open("gym:nle:NetHackChallenge-v0") as session:
        assert session.reset().seed is None
        with pytest.raises(isolate.SeedError):
            session.reset(1)
        assert session.step(1).index == 1
        with pytest.raises(isolate.NotReplayable):
            session.fork()


def test_the_heros_birthday_follows_the_seed_not_the_clock(runtime):
    class Birthday(gymnasium.Wrapper):
        def birthday(self):
            return ctypes.c_long.in_dll(ctypes.CDLL(self.unwrapped.nethack.dlpath), "ubirthday").value

    with runtime.open(lambda: Birthday(gymnasium.make("nle:NetHackScore-v0"))) as session:
        born = [session.reset(seed) and session.step(1) and session.call("birthday") for seed in (1, 1, 2)]
    assert born[0] == born[1] != born[2] and max(born) < 1.2e9
