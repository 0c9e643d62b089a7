"""Where Plait keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache if cache.startswith("/") else os.path.expanduser("~/.cache"), "plait")
