"""Real uvicorn servers, and OpenEnv's own clients."""

import asyncio
import contextlib
import json
import sys
import threading
import urllib.error
import urllib.request

import gradio
import psutil
import pytest
import uvicorn
from fastapi.testclient import TestClient
from openenv.core.env_server.http_server import create_app
from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient
from websockets.sync.client import connect

import isolate
from tests.integrations import openenv_envs as envs
from tests.support import EVERYTHING, Served, ended, family, free_port, started, wait_until

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def http(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with DIRECT.open(request, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except OSError:
        return None


@contextlib.contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="critical"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


def serving_target(target, runtime, **options):
    proxy = isolate.openenv.isolated(target, runtime=runtime, **options)
    return serving(create_app(proxy, proxy.action_cls, proxy.observation_cls, max_concurrent_envs=8))


@contextlib.contextmanager
def process_serving(*words, **options):
    with started(*words, "--port", port := free_port(), **options) as process:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: process.poll() is not None or http(f"{url}/health"), timeout=200)
        yield url, process


def without_ours(value):
    if not isinstance(value, dict):
        return [without_ours(item) for item in value] if isinstance(value, list | tuple) else value
    kept = {key: without_ours(item) for key, item in value.items() if key not in ("episode_id", "seed")}
    return {key: item for key, item in kept.items() if key != "metadata" or item}


def every_route(url, name, actions):
    def rpc(method, **params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    calls = [rpc("tools/list"), rpc("tools/call", name="add", arguments={"amount": 2}), rpc("tools/call", name="none")]
    replies = [http(f"{url}/{path}") for path in ("schema", "metadata", "state", "list_environments", f"{name}/splits")]
    tasks = [(path, {"split": "train"}) for path in ("tasks", "num_tasks", "task_range")]
    tasks += [("task", {"split": "train", "index": index}) for index in (0, 5)]
    posts = [("reset", {"seed": 1, "greeting": "hi"}), ("step", {"action": actions[0], "timeout_s": 5})]
    posts += [*(("mcp", call) for call in calls), *((f"{name}/{path}", body) for path, body in tasks)]
    replies += [http(f"{url}/{path}", body) for path, body in posts]
    messages = [{"type": "state"}, {"type": "reset", "data": {"greeting": "hey", "unknown": 1}}]
    messages += [message for action in actions for message in ({"type": "step", "data": action}, {"type": "state"})]
    messages += [*({"type": "mcp", "data": call} for call in calls), {"type": "state"}]
    with connect(url.replace("http", "ws") + "/ws", proxy=None) as socket:
        for message in messages:
            socket.send(json.dumps(message))
            replies.append(json.loads(socket.recv(60)))
    return without_ours(replies)


@pytest.mark.parametrize("cls", [envs.Plain, envs.Async, envs.Tools, envs.Particular])
def test_every_route_replies_as_it_does_without_isolate(cls):
    actions = [{"text": text} for text in ("one", "raise", "end", "after the end")]
    if cls is envs.Tools:
        calls = [("add", {"amount": 3}), ("add", {"amount": "x"}), ("none", {})]
        actions = [*({"type": "call_tool", "tool_name": n, "arguments": a} for n, a in calls), {"type": "list_tools"}]
    with serving(envs.app_for(cls, isolated=False)) as stock, serving(envs.app_for(cls, isolated=True)) as ours:
        expected = every_route(stock, cls.__name__, actions)
        for got, wanted in zip(every_route(ours, cls.__name__, actions), expected, strict=True):
            assert got == wanted
        assert expected[0][0] == 200
        if cls is envs.Tools:
            with MCPToolClient(base_url=ours).sync() as tools:
                assert [tool.name for tool in tools.list_tools()] == ["add"]
                assert [tools.call_tool("add", amount=2) for _ in range(2)] == [{"total": 2}, {"total": 4}]


def test_the_web_interface_is_stock(runtime, monkeypatch):
    def use(wrap):
        pages = []

        def build(manager, *_):
            pages.append(manager.env)
            return gradio.Blocks()

        with TestClient(create_app(wrap(envs.Particular), envs.Say, envs.Heard, gradio_builder=build)) as web:
            seen = [web.post("/web/reset").json(), web.post("/web/step", json={"message": {"content": "hi"}}).json()]
            seen += pages[0].render_web({}), pages[0].web_actions({}), pages[0].close()
            seen.append(web.post("/web/reset").json())
        with TestClient(create_app(wrap(envs.Tools), envs.CallToolAction, envs.CallToolObservation)) as web:
            assert "Add to the total" in web.get("/web/config").text
        return without_ours(seen)

    monkeypatch.setenv("ENABLE_WEB_INTERFACE", "true")
    assert use(lambda cls: isolate.openenv.isolated(cls, runtime=runtime)) == use(lambda cls: cls)


def test_wordle_repeats_by_seed_and_carries_its_id_and_signals(runtime):
    with serving_target("textarena:Wordle-v0", runtime) as url, GenericEnvClient(base_url=url).sync() as env:
        with pytest.raises(RuntimeError, match=r"EpisodeOver.*reset"):
            env.step({"message": "[crane]"})
        words = []
        for seed in (123, 123, 124):
            first = env.reset(seed=seed, episode_id="wordle-run-01").observation
            words.append(env.state()["raw_state"]["game_state"]["secret_word"])
        assert words[0] == words[1] != words[2] and "Wordle" in first["prompt"]
        guess = "crane" if words[2] != "crane" else "house"
        steps = [env.step({"message": f"[{word}]"}) for word in (guess, guess, words[2])]
        signals = [step.observation["info"]["reward_signals"] for step in steps]
        assert signals[0]["wordle.greens"] == sum(a == b for a, b in zip(guess, words[2], strict=True)) / 5
        assert [(each["wordle.repetitions"], each["wordle.correct"]) for each in signals] == [(1, 0), (0, 0), (1, 1)]
        for observation in (first, steps[-1].observation):
            assert (observation["metadata"]["episode_id"], observation["metadata"]["seed"]) == ("wordle-run-01", 124)
        assert steps[-1].done and (env.state()["episode_id"], env.state()["step_count"]) == ("wordle-run-01", 3)
        assert any(episode.episode_id.startswith("wordle-run-01/") for episode in runtime.episodes())
        assert env.reset() and env.step({"message": "\ud800"}) and not env.step({"message": "[house]"}).done
        assert env.reset().observation["metadata"]["seed"] != env.reset().observation["metadata"]["seed"]


GROUPS = {"Wordle-v0": "[crane]", "Bandit-v0": "[red]", "Sokoban-v0": "[up]", "SpellingBee-v0": "[tea]"}
if sys.version_info >= (3, 12):  # the game's own source needs it
    GROUPS["IteratedStagHunt-v0-randomized"] = "[stag]"


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_of_eight_with_one_id_agrees_with_a_serial_run(runtime, name):
    async def rollout(url):
        async with GenericEnvClient(base_url=url) as env:
            first = await env.reset(seed=123, episode_id="group")
            return first.observation, (await env.step({"message": GROUPS[name]})).observation, await env.state()

    async def group(url):
        return await asyncio.gather(*(rollout(url) for _ in range(8)))

    with serving_target(f"textarena:{name}", runtime) as url:
        before = len(runtime.episodes())
        serial = asyncio.run(rollout(url))
        wait_until(lambda: len(runtime.episodes()) <= before)
        assert asyncio.run(group(url)) == [serial] * 8


def test_unruly_sessions_harm_only_themselves(runtime):
    with (
        serving_target(envs.Unruly, runtime, step_timeout=2, memory_limit=200 << 20) as url,
        contextlib.ExitStack() as stack,
    ):
        victim, *healthy = (stack.enter_context(GenericEnvClient(base_url=url).sync()) for _ in range(5))
        faults = {
            "segfault": "(?s)WorkerDied.*SIGSEGV.*envs.py.*in fault",
            "os._exit": "code 7",
            "sys.exit": "code 3",
            "hang": "StepTimeout",
        }
        for env in healthy:
            env.reset(seed=1)
        for fault, told in {**faults, "leak": "memory_limit"}.items():
            victim.reset()
            pid = victim.step({"text": "meddle"}).observation["pair"][0]
            with pytest.raises(RuntimeError, match=told):
                victim.step({"text": fault})
            assert ended(pid) and http(f"{url}/health")[0] == 200
            assert len({env.step({"text": "go"}).observation["text"] for env in healthy}) == 1
        runs = [victim.reset(seed=seed) and victim.step({"text": "simulator"}).observation for seed in (5, 5, 6)]
        assert runs[0]["text"] == runs[1]["text"] != runs[2]["text"]
        victim.close()
        wait_until(lambda: all(ended(pid) for run in runs for pid in run["pair"]))


def test_state_survives_a_reset_only_with_reuse_worker_and_throwaways_take_no_worker():
    with isolate.Runtime() as runtime:
        for reuse, rewards in ((False, [1, 1]), (True, [1, 2])):
            with serving_target(envs.Plain, runtime, reuse_worker=reuse) as url:
                wait_until(lambda: len(family(runtime.broker_pid)) == 4)  # the broker, two templates and a spare
                before = family(runtime.broker_pid)
                assert [http(f"{url}/{path}")[0] for path in ("metadata", "state")] == [200, 200]
                assert family(runtime.broker_pid) == before
                with GenericEnvClient(base_url=url).sync() as env:
                    assert [env.reset() and env.step({"text": "go"}).reward for _ in rewards] == rewards


def test_an_async_environments_tasks_run_between_calls(runtime, tmp_path):
    with runtime.open(envs.Ticking) as session:
        session.reset(path=str(tmp_path / "ticked"))
        wait_until((tmp_path / "ticked").exists)
        assert session.step({"text": "go"}).observation.text == "GO"


def test_the_command_serves_a_named_gym_spec_through_a_tcp_broker(tmp_path):
    (tmp_path / "broker.toml").write_text("[specs.swing]\ntarget = 'gym:Pendulum-v1'")
    with Served("--config", tmp_path / "broker.toml") as broker:  # noqa: SIM117
        with process_serving("-m", "isolate", "openenv", "swing", "--broker", broker.address) as (url, _):
            with GenericEnvClient(base_url=url).sync() as env:
                assert env.reset(seed=1).observation["observation"] == env.reset(seed=1).observation["observation"]
                assert len(env.step({"action": [0.5]}).observation["observation"]) == 3
                for action in ([1, 2], None):
                    with pytest.raises(RuntimeError, match="doesn't fit"):
                        env.step({"action": action})


def test_models_and_tools_cross_tcp():
    with Served(*EVERYTHING) as broker, isolate.connect(broker.address) as client:  # noqa: SIM117
        with serving_target(envs.Tools, client) as url, MCPToolClient(base_url=url).sync() as tools:
            tools.reset()
            assert tools.call_tool("add", amount=2) == {"total": 2}


def test_the_command_takes_textarena_envs_settings():
    environ = {"TEXTARENA_ENV_ID": "Poker-v0", "TEXTARENA_NUM_PLAYERS": "3", "TEXTARENA_KW_NUM_ROUNDS": "7"}
    with (
        process_serving("-m", "isolate", "openenv", env=environ) as (url, _),
        GenericEnvClient(base_url=url).sync() as env,
    ):
        assert "7 hands" in env.reset(seed=1).observation["prompt"]
        assert env.state()["num_players"] == 3


def test_a_one_line_app_runs_under_two_uvicorn_workers_and_leaves_nothing(tmp_path, short_tmp):
    (tmp_path / "app.py").write_text(
        "import isolate\nfrom tests.integrations.openenv_envs import *\nclass Mine(Plain): pass\n"
        "app = create_app(isolate.openenv.isolated(Mine), Say, Heard, max_concurrent_envs=256)\n"
    )
    words = ["-m", "uvicorn", "app:app", "--workers", "2", "--timeout-worker-healthcheck", "120"]
    with process_serving(*words, cwd=tmp_path, env={"TMPDIR": str(short_tmp)}) as (url, server):
        with GenericEnvClient(base_url=url).sync() as env:
            assert env.reset(greeting="mine").observation["text"] == "mine"
        wait_until(lambda: len(list(short_tmp.glob("isolate-*/broker"))) == 2)
        pids = [child.pid for child in psutil.Process(server.pid).children(recursive=True)]
    wait_until(lambda: all(map(ended, pids)) and not list(short_tmp.glob("isolate-*")))


def test_a_tool_may_return_a_model_and_metadata_keeps_its_own_names(runtime):
    from fastapi.testclient import TestClient
    from openenv.core.env_server import create_app
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    from tests.integrations.openenv_envs import Catalogue

    def answers(env):
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "look_up", "arguments": {}}}
        with TestClient(create_app(env, CallToolAction, CallToolObservation)) as client:
            return client.post("/mcp", json=call).json()["result"]["data"]

    proxy = isolate.openenv.isolated(Catalogue, runtime=runtime)
    assert answers(proxy) == answers(Catalogue) == [{"name": "tea"}]
    assert proxy().reset(seed=1).metadata == {"seed": "its own", "episode_id": "its own too"}


def test_a_harness_is_refused_by_name(runtime):
    from openenv.core.harness.environment import HarnessEnvironment

    with pytest.raises(isolate.SpecError, match="HarnessEnvironment, which isn't supported"):
        isolate.openenv.isolated(lambda: HarnessEnvironment(adapter=object()), runtime=runtime)
