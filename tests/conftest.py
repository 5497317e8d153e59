import os
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import isolate
from tests.support import CLIENTS, EVERYTHING, IN_CLUSTER, ROOT, Served

UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}  # a busy machine is to fail no test
settings.register_profile("quick", derandomize=True, database=None, max_examples=100, **UNTIMED)
settings.load_profile("quick")

if (shared := ROOT.parent / "shared" / "nltk_data").is_dir():
    os.environ.setdefault("NLTK_DATA", str(shared))
os.environ["PYTHONPATH"] = str(ROOT)  # so that scripts and brokers find tests.envs
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
os.environ["GRADIO_ANALYTICS_ENABLED"] = os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
for name in ("ISOLATE_ADDRESS", "ISOLATE_KEY"):
    os.environ.pop(name, None)

# These are slow, or import what the core tests do without. In any other file, such a test has the mark `full`.
# The core tests also leave out the second run of a test, over TCP, and the cases that wait for a hang.
FULL = [
    "test_table", "test_view", "test_keeping",
    "test_ray", "test_portable", "test_games", "test_bench", "test_openenv", "test_real_tools", "test_trl", "test_sb3",
    "test_install", "test_nethack", "test_gym", "test_audit", "test_releases", "test_trl_beside_stock",
    "test_nodes", "test_docs", "test_unity", "test_service", "test_branch_model", "test_pettingzoo", "test_skyrl",
    "test_gym_details", "test_inspect", "test_questions", "test_limits", "test_hosts", "test_textarena", "test_parents",
    "test_commands", "test_libraries", "test_series", "test_gym_lasting", "test_programs", "test_levels", "test_inside",
]  # fmt: skip


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["core", "rest", "all", "mcp"], default="core", help="which tests to run")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "mcp_2" or config.getoption("tier") == "mcp":  # which has a virtualenv of its own
        return ("mcp_2" in collection_path.parts) != (config.getoption("tier") == "mcp") or None
    if collection_path.stem == "test_nodes" and not IN_CLUSTER:  # test_ray.py runs it, in a namespace
        return True
    return (collection_path.stem in FULL and config.getoption("tier") == "core") or None


def pytest_collection_modifyitems(items, config):
    def wanted(item):
        if IN_CLUSTER:
            return {"client", "cluster"} & set(item.fixturenames)
        is_full = item.path.stem in FULL or item.get_closest_marker("full") or re.search("over_tcp|-hang]", item.name)
        named = item.path.stem in FULL and any(item.path.name in word for word in config.args)
        return named or config.getoption("tier") in ("all", "mcp", "rest" if is_full else "core")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    # The longest files start first, so that no core idles at the end.
    items[:] = sorted(filter(wanted, items), key=lambda item: [*FULL, item.path.stem].index(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def private_state_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def runtime(private_state_home):
    with isolate.Runtime() as runtime:
        yield runtime


@pytest.fixture(scope="session")
def cluster(private_state_home):
    import ray
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 1, "include_dashboard": False, "include_log_monitor": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(num_cpus=1, resources={"far": 1})
        ray.init(cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="session")
def over_tcp(private_state_home):
    with Served(*EVERYTHING) as served, isolate.connect(served.address) as client:
        yield client


@pytest.fixture(scope="session")
def on_ray(cluster):
    with isolate.ray.Runtime() as client:
        yield client


@pytest.fixture(params=CLIENTS)
def client(request):
    """Each kind of client, for the tests that all of them must pass."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def short_tmp():
    """A temporary folder whose name leaves room for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)
