"""A guest gets nothing that the operator's rules keep from it, however it asks. Nor does it give its own key."""

import contextlib
import multiprocessing
import socket
import threading

import pytest
from msgspec import Raw
from msgspec.msgpack import Ext, encode

import isolate
from isolate._client.lowlevel import Driver, Options, Session, client_of, drive, open_object, wait
from isolate._client.waiting import BLOCKING
from isolate._protocol.messages import ExplainDeath, Get, Instance, Reference
from tests.support import Served, tiny

SECRET = "sk-made-up"
CONFIG = """
allow = ["python:tests.envs:*", "object:tests.envs:Judge", "calls:tests.envs:Judge"]
allow_kwargs = ["show"]

[specs.lake]
target = "gym:FrozenLake-v1"
kwargs = { map_name = "8x8" }
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (config := tmp_path_factory.mktemp("reach") / "broker.toml").write_text(CONFIG.partition("[specs")[0])
    with Served("--config", config) as served:
        yield served


@pytest.fixture(scope="module")
def guest(served):
    with isolate.connect(served.address) as client:
        yield client


@pytest.fixture
def game(guest):
    with guest.open(tiny("judged_game")) as session:
        session.reset(1)
        yield session


@pytest.mark.parametrize(
    "stand_in",
    [Reference(0, "_key", ()), Reference(0, "answer", ()), Reference("1._key", "", ()), Instance.ITSELF],
    ids=repr,
)
def test_an_argument_that_stands_for_something_in_the_worker_counts_as_a_get(game, stand_in):
    with pytest.raises(isolate.NotAllowed, match="can't get"):
        game.set("state.error_allowance", stand_in)
    with pytest.raises(isolate.NotAllowed, match="can't get"):
        wait(game, Driver.invoke, "@release", (), {"what": stand_in}, references=True)
    assert game.get("state.error_allowance") == 1


def test_a_reference_goes_by_no_other_name(game):
    disguised = Ext(12, encode(["isolate._protocol.messages:Reference._make.__self__", [0, "_key", []]]))
    with pytest.raises(isolate.EncodeError, match="another name"):
        game.set("state.error_allowance", Raw(encode(disguised)))


def test_a_service_gives_only_what_a_get_would(game):
    attributes = game.get("@attributes")
    assert attributes["state.turn"] == 0 and SECRET not in repr(attributes)


def test_a_record_with_a_private_field_isnt_read_whole(game):
    with pytest.raises(isolate.NotAllowed, match="'_key'"):
        game.get("env_id")


@pytest.mark.parametrize("query", ["itself", "variables"])
def test_a_query_that_rides_with_a_call_counts_as_a_get(guest, query):
    spec = guest._pool.encode(isolate.Spec("object:tests.envs:Judge"))
    session = Session(drive(Driver.open(guest._pool, BLOCKING, spec, Options(extra_query=query))))
    with session, pytest.raises(isolate.NotAllowed, match=f"can't get '@{query}'"):
        session.reset(1)


def test_a_method_that_a_reset_or_a_step_names_counts_as_a_call(guest):
    reveal = {"method": "_reveal", "args": (), "kwargs": {}}
    session = open_object(client_of(guest), isolate.Spec("object:tests.envs:Judge"))
    with session, pytest.raises(isolate.NotAllowed, match="can't call '_reveal'"):
        session.reset(1, **reveal)
    with guest.open("calls:tests.envs:Judge") as session:
        session.reset(1)
        with pytest.raises(isolate.NotAllowed, match="can't call '_reveal'"):
            session.step(reveal)


def test_an_inquest_is_no_way_around_the_rules(game):
    inquest = ExplainDeath(game._driver.channel.session, Raw(encode(Get(0, 1.0, "_key"))), silent=True)
    assert drive(BLOCKING.ask(game._driver.channel.connection, inquest)).kind == "NotAllowed"


@pytest.mark.full
def test_the_arguments_of_a_named_spec_stay_the_operators(tmp_path):
    (config := tmp_path / "broker.toml").write_text(CONFIG)
    with Served("--config", config) as served, isolate.connect(served.address) as guest, guest.open("lake") as session:
        description = session.get("@describe")
        assert description["observation_space"].n == 64 and description["kwargs"] == {}


@contextlib.contextmanager
def overheard(address):
    """Yield an address that leads to this one, and the bytes that a client sends there."""
    sent, upstream = bytearray(), socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))

    def copy(source, target, kept):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                kept += data
                target.sendall(data)

    def forward():
        with listener.accept()[0] as client:
            threading.Thread(target=copy, args=(upstream, client, bytearray()), daemon=True).start()
            copy(client, upstream, sent)

    with upstream, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=forward, daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", sent


def test_the_hosts_authkey_never_goes_to_a_broker_over_tcp(served):
    with overheard(served.address) as (address, sent), isolate.connect(address) as guest:
        guest.open(tiny("Evaluates", {"show": "'multiprocessing.managers'"})).close()
        with multiprocessing.get_context("spawn").Manager() as manager, pytest.raises(isolate.NotAllowed):
            guest.open(tiny("Evaluates", {"show": manager.dict()}))
    assert b"Evaluates" in sent and multiprocessing.current_process().authkey.hex().encode() not in sent


def test_text_that_names_a_manager_brings_no_authkey(runtime):
    show = "__import__('multiprocessing.managers').current_process().authkey.hex()"
    with runtime.open(tiny("Evaluates", {"show": show})) as session:
        assert session.reset(1).observation != multiprocessing.current_process().authkey.hex()
