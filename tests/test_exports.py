"""The public surface. Programs are written against it, so a change here must only add."""

import ast
import inspect
from pathlib import Path

import pytest

import isolate
from isolate._cli import commands
from isolate._client.channel import SessionChannel
from isolate._client.machine import Machine

SIGNATURES = {
    "Runtime": "state_dir max_sessions * capacity_wait journal fsync keep_seconds keep_bytes record",
    "connect": "address key * timeout",
    "Spec": "target kwargs * environ python step_timeout reset_timeout memory_limit prebuild reuse_worker replayable "
    "renew private_cwd seed_entropy clock checkpoint stable_paths external close_timeout sandbox",
    "Sandbox": "private shared hidden network keep",
    "Shell": "cwd timeout max_output",
    "Shell.run": "self command timeout max_output",
    "Shell.service": "self command port timeout",
    "isolated": "cls * runtime spec_fields",
    "session_of": "obj",
    "read_run": "state_dir * replay",
    "Client.reset_many": "self pairs kwargs",
    "Session.tag": "self tags",
    "Step": "observation reward terminated truncated info episode_id seed index",
    "Episode": "episode_id target state pid steps seed node age memory client",
    "check": "env seeds * steps actions timeout runtime calls",
    "Report": "target alone isolated findings warnings advice seeds steps episodes renewal forkable blocker sandbox",
    "Finding": "cause detail seed step field cure",
    "plugins.Adapter.reset": "self seed episode_id kwargs",
    "plugins.Adapter.suggest": "self observation rng",
    "plugins.SeedChannel.seed": "self env seed",
    "Session.reset": "self seed episode_id kwargs",
    "Session.step": "self action timeout",
    "Session.restore": "self snapshot",
    "aio.isolated": "cls * runtime spec_fields",
    "aio.Rollouts": "target * fault_reward idle_seconds max_result_chars runtime spec_fields",
    "aio.Rollouts.fork": "self key new_keys",
    "aio.Rollouts.tag": "self key tags",
    "aio.Rollouts.resume": "self key calls",
    "aio.Rollouts.start": "self key seed row",
    "aio.Rollouts.call": "self key name arguments",
    "Session.fork": "self n",
    "textarena.make": "env_id * runtime kwargs",
}
OF_THE_EXTRAS = {
    "sb3.VecEnv": "env_fns start_method * on_fault runtime",
    "trl.environment": "env * fault_reward runtime spec_fields",
    "gym.make": "id * runtime kwargs",
    "gym.make_vec": "id num_envs * autoreset_mode wrappers vectorization_mode vector_kwargs runtime on_fault kwargs",
    "skyrl.environment": "cls * fault_reward runtime spec_fields",
    "pettingzoo.env": "factory * runtime spec_fields",
    "openenv.isolated": "env * runtime options",
    "ray.Runtime": "state_dir max_sessions * resources labels address options",
}
HOOKS = {
    "Adapter": """accepts attribute close load loop names needs_close prebuild replayable reset services set_attribute
        step suggest call close_replaced player queries renewal_modules""",
    "Resource": "pause prepare wake",
    "SeedChannel": "after_reset applies forkable prepare refuses seed",
}
FLAGS = {
    "run": "target --sessions --seed --steps --actions --kwarg --players --state-dir --json --record",
    "check": "targets --seeds --steps --timeout --actions --kwarg --json --markdown --calls --option",
    "replay": "path --until --pdb --force --json --copy-to --arguments --kwarg --environ",
    "serve": """--config --bind --state-dir --allow --allow-kwargs --allow-get --allow-set --allow-call --keys
        --allow-external --tools --sandbox --insecure --max-sessions --max-sessions-per-client --capacity-wait --lease
        --step-timeout --reset-timeout --memory-limit --fsync --metrics --record""",
    "keygen": "names --dir",
    "ps": "--broker --address --key --ray --watch --json",
    "openenv": """target --host --port --max-sessions --kwarg --step-timeout --memory-limit --prebuild --reuse-worker
        --name --action-class --observation-class --state-class --state-dir --broker --key --ray --renew""",
    "bench": "target --sessions --seconds --seed --actions --kwarg --prebuild --reuse-worker --json --renew",
    "mcp": """target --host --port --token-file --allow-host --stdio --seed --row --kwarg --option --fault-reward
        --idle-seconds --max-sessions --state-dir --record""",
    "ls": """folder --outcome --target --tag --min-reward --max-reward --error --player --json --by --max-spread --sort
        --limit""",
    "show": "folder episode_id --arguments --replay",
    "export": """folder --out --outcome --target --tag --min-reward --max-reward --error --player --force --messages
        --arguments --replay""",
    "view": """folder --out --outcome --target --tag --min-reward --max-reward --error --player --x --group --force
        --replay""",
}
ERRORS = """AtCapacity BrokerUnavailable ConfigError EncodeError EnvError EpisodeExists EpisodeOver EpisodeTaken
    IsolateError JournalError NotAllowed NotReplayable ProtocolError ReplayDiverged SeedError SpecError StepTimeout
    UnknownEpisode WorkerDied"""


def parameters(thing):
    listed = inspect.signature(thing).parameters.values()
    keywords = [each.name for each in listed if each.kind is each.KEYWORD_ONLY]
    return " ".join(f"* {each.name}" if keywords[:1] == [each.name] else each.name for each in listed)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_names_are_these():
    others = ["Client", "Episode", "Finding", "Report", "Runtime", "Session", "Spec", "Step", "check", "connect"]
    others += ["isolated", "read_run", "session_of", "Snapshot", "Sandbox", "Shell"]
    assert sorted(isolate.__all__) == sorted([*ERRORS.split(), *others])
    assert all(issubclass(getattr(isolate, name), isolate.IsolateError) for name in ERRORS.split())
    assert public(isolate.Client) == {
        "address",
        "attach",
        "broker_pid",
        "close",
        "episodes",
        "open",
        "reset_many",
        "step_many",
    }
    assert public(isolate.Session) == {
        "call",
        "close",
        "episode_id",
        "folder",
        "restore",
        "snapshot",
        "fork",
        "get",
        "journal",
        "last",
        "output",
        "pid",
        "reset",
        "set",
        "step",
        "tag",
    }


@pytest.mark.parametrize("signatures", [SIGNATURES, pytest.param(OF_THE_EXTRAS, marks=pytest.mark.full)])
def test_the_signatures_are_these(signatures):
    assert {name: parameters(eval(f"isolate.{name}")) for name in signatures} == signatures


def test_only_the_client_reaches_into_the_client(runtime):
    with runtime.open("python:tests.envs:Draws") as session, session.snapshot() as point:
        private = {name for each in (runtime, session, point, session._driver) for name in vars(each) if name[0] == "_"}
        private |= {name for name, part in vars(session._driver).items() if isinstance(part, Machine | SessionChannel)}
    assert {"_pool", "_driver", "machine", "channel"} <= private
    reaching = set()
    for path in (path for path in Path(isolate.__file__).parent.rglob("*.py") if "_client" not in path.parts):
        uses = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
        reaching |= {ast.unparse(node) for node in uses if node.attr in private and ast.unparse(node.value) != "self"}
    assert reaching == {"os.uname().machine", "proxy._driver"}  # which are names of others' own


def test_the_hooks_of_plug_ins_are_these():
    for name, hooks in HOOKS.items():
        assert public(getattr(isolate.plugins, name)) == set(hooks.split())


def test_the_commands_and_their_flags_are_these():
    flags = {
        name: {flag for each in command.params for flag in each.opts} for name, command in commands.commands.items()
    }
    assert flags == {name: set(listed.split()) for name, listed in FLAGS.items()}


def test_the_asyncio_client_mirrors_the_blocking_one():
    for name in ("Runtime", "Session"):
        blocking, awaited = getattr(isolate, name), getattr(isolate.aio, name)
        assert public(blocking) == public(awaited) and parameters(blocking) == parameters(awaited)
        for method in (method for method in public(blocking) if callable(getattr(blocking, method))):
            assert inspect.iscoroutinefunction(getattr(awaited, method))
            assert parameters(getattr(blocking, method)) == parameters(getattr(awaited, method))
