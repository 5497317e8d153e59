"""The script that starts a template (`boot.py template ...`) or a debugger (`boot.py debug ...`).

It loads isolate by file location, so the interpreter need not have isolate installed, and gives this package
a private name, so a user's own `workers` module neither shadows it nor is shadowed.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

NEEDED = ("msgspec", "numpy", "xxhash")


def load(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"isolate's workers need more packages: {sys.executable} -m pip install {' '.join(missing)}")
    here = Path(__file__).resolve().parent
    load("isolate", here.parent if here.name == "_workers" else here.parent / "isolate")  # a wheel, or a checkout
    load("_isolate_workers", here)
    role, *arguments = sys.argv[1:]
    del sys.argv[1:]
    importlib.import_module(f"_isolate_workers.{role}").main(*arguments)
