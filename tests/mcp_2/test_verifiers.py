import json

from tests.mock_model import mock_model
from tests.shop_example import EXAMPLES, check_what_the_model_saw, run, scripted
from tests.support import started


def test_the_example_scores_every_rollout_though_each_crashes(tmp_path):
    serve = ["mcp", "shop:Shop", "--port", 0, "--option", "checkpoint=1", "--record", "--state-dir", tmp_path / "run"]
    with mock_model(scripted) as (url, requests), started("-m", "isolate", *serve, cwd=EXAMPLES) as server:
        words = ["--no-push", "--no-rich", "-r", 2, "--model", "any", "--client.base-url", url]
        words += [
            "--client.api-key-var",
            "KEY",
            "--env.agent.runtime.type",
            "subprocess",
            "--env.agent.harness.id",
            "null",
        ]
        variables = {"KEY": "none", "SHOP_SERVER": server.stdout.readline().split()[-1], "UV_SYSTEM_CERTS": "1"}
        variables["SHOP_TOKEN_FILE"] = server.stdout.readline().split()[-1]
        run("vf-eval", "verifiers_shop", *words, cwd=tmp_path, **variables)
    (traces,) = tmp_path.rglob("traces.jsonl")
    rewards = [trace["rewards"]["served"] for line in traces.open() for trace in json.loads(line)["traces"]]
    assert [reward["score"] for reward in rewards] == [1.0] * 4
    check_what_the_model_saw(requests)
