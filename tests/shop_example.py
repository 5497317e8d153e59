"""For the examples that serve a shop: a model whose first call crashes its tool, and a check of what it saw."""

import json
import os
import subprocess
import sys

from isolate._values.results import CALL_FAILED
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
PATH = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # with uv on it, or verifiers would download that


def scripted(request):
    results = [each for each in request["messages"] if each["role"] == "tool"]
    if len(results) == 2:
        return {"content": "Done."}
    item = ("pear" if "pear" in str(request["messages"]) else "plum") if results else "durian"
    function = {"name": "order", "arguments": json.dumps({"item": item})}
    return {"tool_calls": [{"id": f"call{len(results)}", "type": "function", "function": function}]}


def run(*words, cwd, **variables):
    variables = {
        **os.environ,
        "PATH": PATH,
        "PYTHONPATH": str(EXAMPLES),
        "HF_HUB_OFFLINE": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        **variables,
    }
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


def check_what_the_model_saw(requests):
    seen = [[each["content"] for each in request["messages"] if each["role"] == "tool"] for request in requests]
    whole = [str(results) for results in seen if len(results) == 2]
    assert len(whole) == 4 and len(set(whole)) == 2 and all(CALL_FAILED in each and "cents" in each for each in whole)
