"""Each rule for TCP clients, allowed and refused."""

import fractions

import pytest

import isolate
from isolate._values.codec import Codec
from tests.support import Served, command, tiny, wait_until

CONFIG = """
allow = ["python:tests.envs:Dra*", "python:os:*", "textarena:Bandit-*", "gym:*"]
allow_kwargs = ["kind"]
allow_get = ["bonus", "taken*"]
allow_set = ["bonus"]
allow_call = ["roll"]
step_timeout = 30
memory_limit = 500_000_000
keys = "keys"

[specs.echo]
target = "python:tests.envs:Echo"
environ = { SECRET = "the operator's" }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broker")
    (folder / "broker.toml").write_text(CONFIG)
    for words in (["ours", "theirs"], ["stranger", "--dir", "elsewhere"]):
        assert command("keygen", *words, cwd=folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with Served("--config", folder / "broker.toml") as served:
        yield served


@pytest.fixture(scope="module")
def guest(served, folder):
    with isolate.connect(served.address, folder / "keys" / "ours.key") as client:
        yield client


@pytest.mark.parametrize(
    "env",
    [
        "textarena:Bandit-v0",
        pytest.param("gym:CartPole-v1", marks=pytest.mark.full),
        "echo",
        tiny("Draws", {"kind": 1}, step_timeout=5, memory_limit=10**8),
    ],
)
def test_what_the_operator_names_can_be_opened(guest, env):
    with guest.open(env) as session:
        assert session.reset(1).index == 0


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ("textarena:Wordle-v0", "doesn't offer"),
        (tiny("Echo"), "doesn't offer"),
        ("gym:this:CartPole-v1", "doesn't offer"),
        ("python:os:path.curdir", "doesn't offer"),
        (tiny("Draws", prebuild=True), "memory_limit"),
        (lambda: None, "a callable"),
        (tiny("Draws", python="python3"), "`python`"),
        (tiny("Draws", environ={"A": "b"}), "`environ`"),
        (tiny("Draws", {"moment": "reset"}), "allow_kwargs"),
        (tiny("Draws", {"kind": fractions.Fraction(1)}), "plain data"),
        (tiny("Draws", step_timeout=31), "step_timeout is 30"),
        (tiny("Draws", reset_timeout=None), "reset_timeout is 300"),
        (tiny("Draws", memory_limit=10**9), "memory_limit"),
        (isolate.Spec("echo", {"kind": 1}), "by name alone"),
    ],
)
def test_anything_else_is_not_allowed(guest, env, why):
    with pytest.raises(isolate.NotAllowed, match=why):
        guest.open(env)


def test_reaching_in_is_held_to_the_lists(guest):
    with guest.open(tiny("Draws")) as session:
        session.reset(1)
        session.set("bonus", 2)
        assert session.get("bonus") == 2 and session.call("roll", 1) == 0
        for refused in (
            lambda: session.get("kind"),
            lambda: session.get("taken.__class__"),
            lambda: session.set("kind", 1),
            lambda: session.call("spawn"),
            lambda: session.step("go", timeout=301),
        ):
            with pytest.raises(isolate.NotAllowed):
                refused()
        assert session.step("go").index == 1


@pytest.mark.full
def test_the_integrations_need_no_more_than_the_defaults(guest):
    env = isolate.textarena.make("Bandit-v0", runtime=guest)
    env.reset(1, seed=1)
    env.state.error_allowance = 3
    assert env.step("[red]") == (False, {}) and env.state.turn == 1 and env.close()[0] is None
    with isolate.gym.make("FrozenLake-v1", runtime=guest) as lake:
        assert lake.reset(seed=1)[0] == lake.reset()[0] == 0


def test_no_pickle_is_sent_or_opened(guest):
    with guest.open("echo") as session:
        session.reset()
        with pytest.raises(isolate.EncodeError, match="never travels"):
            session.step("eval:object()")
        session._driver.codec = Codec(local=True)  # a client that sends one regardless
        with pytest.raises(isolate.EncodeError, match="not opened"):
            session.step(fractions.Fraction(1))


def test_each_key_has_episodes_of_its_own(guest, served, folder):
    with isolate.connect(served.address, folder / "keys" / "theirs.key") as other, guest.open("echo") as session:
        session.reset(1, "private")
        assert other.episodes() == []
        with pytest.raises(isolate.UnknownEpisode):
            other.attach("private")
        other.open("echo").reset(2, "private")
        with guest.attach("private") as attached:
            assert attached.last.seed == 1 and "operator" not in repr(attached._driver.machine.spec)
            assert attached.reset(3).seed == 3


def test_a_wrong_key_gets_its_likely_cause_and_a_new_one_needs_no_restart(served, folder):
    assert command("keygen", "late", cwd=folder).returncode == 0
    isolate.connect(served.address, folder / "keys" / "late.key").close()
    clients = folder / "keys" / "clients.toml"
    clients.write_text("\n".join(line for line in clients.read_text().splitlines() if not line.startswith("late")))
    for key, cause in (
        ("keys/late.key", "refused this key"),
        ("elsewhere/stranger.key", "another broker"),
        (None, "wants a key"),
    ):
        with pytest.raises(isolate.IsolateError, match=cause):
            isolate.connect(served.address, key and folder / key)
    with pytest.raises(isolate.ConfigError, match="not a client's key"):
        isolate.connect(served.address, folder / "keys" / "broker.key")
    assert "already" in command("keygen", "ours", cwd=folder).stderr
    assert (folder / "keys" / "ours.key").stat().st_mode & 0o077 == 0


@pytest.mark.full
def test_an_operator_sees_whose_episode_it_is(guest, served):
    with guest.open("gym:CartPole-v1") as session:
        session.reset(1, "named")
        assert [episode.client for episode in guest.episodes() if episode.episode_id == "named"] == ["ours"]
    wait_until(lambda: '"episode_id": "named", "target": "gym:CartPole-v1", "client": "ours"' in served.log)


def test_keygen_doesnt_replace_a_broker_key_that_has_gone_missing(tmp_path):
    command("keygen", "first", cwd=tmp_path)
    (tmp_path / "keys" / "broker.key").unlink()
    assert "lock them all out" in command("keygen", "second", cwd=tmp_path).stderr
