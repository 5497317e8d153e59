import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import isolate
from tests.support import CLIENTS, EVERYTHING, IN_CLUSTER, ROOT, Served

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("quick")

if (shared := ROOT.parent / "shared" / "nltk_data").is_dir():
    os.environ.setdefault("NLTK_DATA", str(shared))
os.environ["PYTHONPATH"] = str(ROOT)  # so that scripts and brokers find tests.envs
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
os.environ["GRADIO_ANALYTICS_ENABLED"] = os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
for name in ("ISOLATE_ADDRESS", "ISOLATE_KEY"):
    os.environ.pop(name, None)

collect_ignore = [] if IN_CLUSTER else ["cluster/test_nodes.py"]  # test_ray.py runs it, in a namespace
# The longest files start first, so that no core idles at the end. The worker that takes test_ray's one test is
# at once given the fifth file too, which is therefore a short one.
FIRST = ["test_ray", "test_bench", "test_openenv", "test_audit", "test_exports", "test_games", "test_install"]


def pytest_collection_modifyitems(items):
    if IN_CLUSTER:
        items[:] = [item for item in items if {"client", "cluster"} & set(item.fixturenames)]
    items.sort(key=lambda item: [*FIRST, item.path.stem].index(item.path.stem))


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
