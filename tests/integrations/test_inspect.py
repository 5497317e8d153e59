import json

from tests.mock_model import mock_model
from tests.shop_example import EXAMPLES, check_what_the_model_saw, run, scripted


def test_the_example_scores_every_sample_though_each_crashes(tmp_path):
    with mock_model(scripted) as (url, requests):
        words = ["--model", "openai-api/mock/any", "--log-dir", tmp_path / "logs", "--log-format", "json"]
        variables = {"MOCK_API_KEY": "none", "MOCK_BASE_URL": url, "XDG_DATA_HOME": str(tmp_path)}
        run("inspect", "eval", "inspect_shop.py", *words, "--display", "none", cwd=EXAMPLES, **variables)
    (log,) = (json.loads(path.read_text()) for path in (tmp_path / "logs").glob("*shop*.json"))
    assert [sample["scores"]["reward"]["value"] for sample in log["samples"]] == [1.0] * 4, log.get("error")
    check_what_the_model_saw(requests)
