"""What trainers have installed starts no thread in a template, so none of it is imported twice."""

import pytest

from tests.support import module


@pytest.mark.parametrize("library", ["pandas, pyarrow", "cv2, scipy.linalg", "torch, transformers", "openenv.core"])
def test_it_is_imported_once(runtime, tmp_path, monkeypatch, caplog, library):
    source = f"import {library}\nopen(__file__ + '.imports', 'a').write('x')\nEnv = Base"
    with runtime.open(module(tmp_path, monkeypatch, source)) as session:
        assert [session.reset(seed).seed for seed in range(3)] == [0, 1, 2]
    assert (tmp_path / "written.py.imports").read_text() == "x" and "imports it again" not in caplog.text
