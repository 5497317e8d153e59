"""TextArena's word games call `nltk.download` at every construction. This spares them the network."""

from __future__ import annotations

import contextlib
import socket
import sys
from typing import Any

from isolate.errors import SpecError

_KINDS = ("corpora", "taggers", "tokenizers")
_NETWORK_TIMEOUT = 15.0


def download_only_if_missing() -> None:
    nltk = sys.modules["nltk"]
    download = nltk.download

    def present(name: str) -> bool:
        for path in (f"{kind}/{name}{suffix}" for kind in _KINDS for suffix in ("", ".zip")):
            with contextlib.suppress(LookupError):
                return bool(nltk.data.find(path))
        return False

    def ensure(info_or_id: Any = None, *args: Any, **kwargs: Any) -> bool:
        names = [info_or_id] if isinstance(info_or_id, str) else list(info_or_id or ())
        for name in (name for name in names if not present(name)):
            previous = socket.getdefaulttimeout()
            socket.setdefaulttimeout(_NETWORK_TIMEOUT)
            try:
                fetched = download(name, *args, **kwargs)
            except (OSError, ValueError):
                fetched = False
            finally:
                socket.setdefaulttimeout(previous)
            if not fetched:
                wanted = " ".join(dict.fromkeys([name, "words", "averaged_perceptron_tagger_eng"]))
                raise SpecError(
                    f"This environment needs NLTK's {name!r} data, which isn't here and can't be downloaded. "
                    f"Run `python -m nltk.downloader {wanted}` where there is internet, then copy the "
                    "nltk_data folder to your home folder or set NLTK_DATA to it."
                )
        return True

    vars(nltk)["download"] = ensure
