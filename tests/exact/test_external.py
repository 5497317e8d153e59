"""A replay gives each external call its own answer, in the order in which the answers first came."""

import asyncio
import contextlib
import copy
import functools
import os
import random
import secrets
import socket
import threading
import time
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest

import isolate
from isolate import session_of
from tests import tools
from tests.mock_model import mock_model
from tests.support import kill

_delays = []  # of the next answers. A replay takes none


def ask(prompt):
    time.sleep(_delays.pop(0) if _delays else 0)
    return f"{secrets.token_hex(4)} {random.random() + np.random.rand() < 2}"


async def ask_later(prompt):
    await asyncio.sleep(_delays.pop(0) if _delays else 0)
    return secrets.token_hex(4)


def tally():
    row, seen = [], set(range(99))
    seen -= set(range(99)) - {8, 1, 64}  # a table that has been larger keeps another order
    return {"rows": [row, row], "seen": seen}


class Judge:
    """No method returns what it has heard, so no digest would show a wrong replay."""

    def reset(self):
        self.heard, self.pool = [], ThreadPoolExecutor(3)

    async def tasks(self):
        _delays[:] = 0.1, 0, 0.05
        await asyncio.gather(*map(self._hear_later, range(3)))

    async def tasks_in_any_order(self):
        async def hear(who):
            await asyncio.sleep(secrets.randbelow(5) / 100)
            self.heard.append((who, await ask_later(object())))

        await asyncio.gather(*map(hear, range(6)))
        self.heard.sort(key=str)

    async def beside_a_timer(self):
        _delays[:] = [0.2]
        asyncio.get_running_loop().call_later(0.05, self.heard.append, "timer")
        await self._hear_later(0)

    async def timed_out(self):
        _delays[:] = [60]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._hear_later(0), 0.05)
        await self._hear_later(1)

    async def in_the_background(self):
        _delays[:] = [0.05]
        self.task = asyncio.create_task(self._hear_later(0))
        await asyncio.sleep(0)

    def threads(self):
        """Which of them asks first is left to chance."""
        _delays[:] = 0.2, 0.1, 0
        self.heard += self.pool.map(lambda _: (time.sleep(secrets.randbelow(50) / 1000), ask("same"))[1], range(3))

    def thread_timed_out(self):
        _delays[:] = [0.3]
        asked = self.pool.submit(ask, "same")
        try:
            self.heard.append(asked.result(0.05))
        except TimeoutError:
            self.heard += "late", asked.result()

    def draws_meanwhile(self):
        _delays[:] = [0.1]
        (thread := threading.Thread(target=ask, args=["same"])).start()
        time.sleep(0.05)
        self.heard += random.random(), np.random.rand()
        thread.join()
        self.heard += random.random(), np.random.rand()

    def after_a_read(self):
        self.heard.append(ask("same"))

    def tallies(self):
        result = tally()
        result["rows"][0].append("written")
        self.heard += result["rows"][1], list(result["seen"])

    @property
    def hint(self):
        return ask("same")

    async def slowly(self):
        _delays[:] = [1.5]
        began = time.monotonic()
        await asyncio.wait_for(self._hear_later(0), 60)
        self.waited = time.monotonic() - began > 1.4

    async def _hear_later(self, who):
        self.heard.append((who, await ask_later("same")))


def judge(runtime):
    names = [f"{__name__}.ask", f"{__name__}.ask_later", f"{__name__}.tally"]
    (tool := isolate.isolated(Judge, runtime=runtime, external=names, replayable=True, checkpoint=0)()).reset(seed=1)
    return tool


def call(tool, name):
    result = getattr(tool, name)()
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


@pytest.mark.parametrize(
    "name",
    [
        "tasks",
        "beside_a_timer",
        "timed_out",
        "in_the_background",
        "threads",
        "thread_timed_out",
        "after_a_read",
        "tasks_in_any_order",
    ],
)
def test_a_recovery_hears_the_same(runtime, name):
    tool = judge(runtime)
    for _ in range(2):
        session_of(tool).get("hint"), call(tool, name), time.sleep(0.2 * (name == "in_the_background"))
    tool.after_a_read()
    before = list(tool.heard)
    kill(session_of(tool).pid)
    assert tool.heard == before and len(before) > 2


def test_a_recovery_gets_a_set_in_its_order_and_one_list_where_there_was_one(runtime):
    (tool := judge(runtime)).tallies()
    before = copy.deepcopy(tool.heard)
    kill(session_of(tool).pid)
    assert tool.heard[1] == before[1] and tool.heard[0] == before[0] == ["written"]


def test_a_call_that_nothing_else_runs_beside_is_replayed_at_once(runtime):
    call(tool := judge(runtime), "slowly")
    assert tool.waited
    kill(session_of(tool).pid)
    assert not tool.waited


def test_a_call_in_a_thread_moves_no_generator(runtime):
    (tool := judge(runtime)).draws_meanwhile()
    python, numpy = random.Random(1), np.random.RandomState(1)
    assert tool.heard == [python.random(), numpy.rand(), python.random(), numpy.rand()]


class Handlers(tools.AsksOpenAI):
    def raw(self, text):
        import openai

        try:
            raw = self.client.chat.completions.with_raw_response.create(model="mock", messages=[{"content": text}])
            self.notes += raw.headers["content-type"], raw.parse().choices[0].message.content
        except openai.APIStatusError as error:
            self.notes += str(error.response.status_code), error.response.text, error.request.method

    def by_urllib(self, text):
        try:
            tools.ask(str(self.client.base_url).rstrip("/"), text)
        except urllib.error.HTTPError as error:
            self.notes += str(error.code), error.read().decode(), error.headers["content-type"]


@pytest.mark.full
def test_raw_responses_and_errors_keep_what_handlers_read_and_no_key(runtime):
    names = ["openai.resources.chat.Completions.create", "tests.tools.ask"]
    with mock_model() as (url, requests):
        tool = isolate.isolated(Handlers, runtime=runtime, external=names, replayable=True, checkpoint=0)(url)
        tool.reset(seed=1), tool.raw("hello"), tool.raw("refuse"), tool.by_urllib("refuse")
        before = list(tool.notes)
        os.kill(session_of(tool).pid, 9)
        assert tool.read() == " | ".join(before) and len(before) == 8 and all(before) and len(requests) == 3
    assert b"secret key" not in session_of(tool).journal.read_bytes()


_own = random.Random(), np.random.default_rng()


class Refusal(Exception):
    def __init__(self):
        super().__init__("no")
        self.held = types.SimpleNamespace(key="secret key")


def attempt(source):
    return eval(source)


def throw(error, cause=None):
    raise error from cause


class Attempts:
    def handle(self, source, handler):
        try:
            self.seen = attempt(source), eval(handler)
        except (Exception, SystemExit) as error:
            self.seen = type(error).__name__, str(error), eval(handler, {"error": error, "pydantic": pydantic})

    def let_through(self, source):
        attempt(source)


def attempts(runtime):
    return isolate.isolated(Attempts, runtime=runtime, external=[f"{__name__}.attempt"], replayable=True)()


@pytest.mark.parametrize(
    ("source", "handler"),
    [
        ("open('/missing')", "error.errno, error.strerror, error.filename, type(error) is FileNotFoundError"),
        ("urllib.request.build_opener(urllib.request.ProxyHandler({})).open(URL)", "error.reason.errno"),
        ("throw(KeyError(ValueError(1)), OSError(5, 'a'))", "repr(error.args), error.__cause__.errno"),
        ("throw(ExceptionGroup('all', [KeyError('a'), Refusal()]))", "repr(error.exceptions)"),
        ("pydantic.TypeAdapter(int).validate_python('x')", "error.errors(), type(error) is pydantic.ValidationError"),
        ("__import__('no_such_module')", "error.name"),
        ("bytes([255]).decode()", "error.object, error.start"),
        ("__import__('sys').exit('no key')", "error.code"),
        ("len([each.random() for each in _own])", "[each.random() for each in _own]"),
    ],
)
def test_a_handler_reads_the_same_in_a_replay(runtime, source, handler):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        source = source.replace("URL", f"'http://127.0.0.1:{deaf.getsockname()[1]}'")
        (tool := attempts(runtime)).handle(source, handler)
    before = tool.seen
    kill(session_of(tool).pid)
    assert tool.seen == before


def test_a_replay_that_reads_an_object_which_an_error_held_is_refused(runtime):
    with pytest.raises(Refusal):
        (tool := attempts(runtime)).let_through("throw(Refusal())")
    kill(session_of(tool).pid)
    tool.handle("throw(Refusal())", "len(error.held.key)")
    assert tool.seen[2] == 10 and b"secret key" not in session_of(tool).journal.read_bytes()
    kill(session_of(tool).pid)
    with pytest.raises(isolate.ReplayDiverged, match="`held`"):
        tool.handle("1", "1")


NAMELESS = "type('Nameless', (Exception,), {'__qualname__': '<no>'})()"
SETTINGS = "pydantic.create_model('Settings', name=(str, ...))(api_key='x' * 99 + 'yek'[::-1] * 9 + 'x' * 99)"


@pytest.mark.parametrize("source", [f"throw({NAMELESS})", f"throw(KeyError(), {NAMELESS})", SETTINGS])
def test_a_replay_of_an_error_that_cant_be_kept_is_refused(runtime, source):
    (tool := attempts(runtime)).handle(source, "1")
    assert b"keykey" not in session_of(tool).journal.read_bytes()
    kill(session_of(tool).pid)
    with pytest.raises(isolate.ReplayDiverged, match="can't be rebuilt"):
        tool.handle("1", "1")


@functools.cache
def remembered():
    return secrets.token_hex(4)


def test_a_cached_function_keeps_its_methods(runtime):
    tool = isolate.isolated(Attempts, runtime=runtime, external=[f"{__name__}.remembered"])()
    tool.handle("remembered() == remembered()", "remembered.cache_info().hits")
    assert tool.seen == (True, 1)
