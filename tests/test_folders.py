import os
import shutil

from workers.confining.folders import empty


def test_a_folder_is_made_though_a_cleaner_removes_it_meanwhile(tmp_path, monkeypatch):
    folder, make, sweeps = tmp_path / "files" / "session", os.makedirs, [tmp_path / "files"]

    def make_and_lose(path, *args, **kwargs):
        make(path, *args, **kwargs)
        if path == str(folder) and sweeps:
            shutil.rmtree(sweeps.pop())

    monkeypatch.setattr(os, "makedirs", make_and_lose)
    empty(str(folder))
    assert not sweeps and os.listdir(folder) == ["tmp"]
