"""The public surface. Programs are written against it, so a change here must only add."""

import inspect

import isolate

SIGNATURES = {
    "Runtime": "state_dir max_sessions * capacity_wait journal fsync keep_seconds keep_bytes",
    "connect": "address key * timeout",
    "Spec": "target kwargs * environ python step_timeout reset_timeout memory_limit prebuild reuse_worker replayable",
    "Step": "observation reward terminated truncated info episode_id seed index",
    "Episode": "episode_id target state pid steps seed node age memory client",
    "check": "env seeds * steps actions timeout runtime",
    "Session.reset": "self seed episode_id kwargs",
    "Session.step": "self action timeout",
    "Session.fork": "self n",
    "textarena.make": "env_id * runtime kwargs",
    "gym.make": "id * runtime kwargs",
    "gym.make_vec": "id num_envs * autoreset_mode wrappers vectorization_mode vector_kwargs runtime kwargs",
    "openenv.isolated": "env * runtime options",
    "ray.Runtime": "state_dir max_sessions * resources labels address options",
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
    assert sorted(isolate.__all__) == sorted([*ERRORS.split(), *others])
    assert all(issubclass(getattr(isolate, name), isolate.IsolateError) for name in ERRORS.split())
    assert public(isolate.Client) == {"address", "attach", "broker_pid", "close", "episodes", "open", "step_many"}
    assert public(isolate.Session) == {
        "call",
        "close",
        "episode_id",
        "fork",
        "get",
        "journal",
        "last",
        "output",
        "pid",
        "reset",
        "set",
        "step",
    }


def test_the_signatures_are_these():
    assert {name: parameters(eval(f"isolate.{name}")) for name in SIGNATURES} == SIGNATURES


def test_the_asyncio_client_mirrors_the_blocking_one():
    for name in ("Runtime", "Session"):
        blocking, awaited = getattr(isolate, name), getattr(isolate.aio, name)
        assert public(blocking) == public(awaited) and parameters(blocking) == parameters(awaited)
        for method in (method for method in public(blocking) if callable(getattr(blocking, method))):
            assert inspect.iscoroutinefunction(getattr(awaited, method))
            assert parameters(getattr(blocking, method)) == parameters(getattr(awaited, method))
