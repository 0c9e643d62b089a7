"""`plait nccl`: runs a program over the drop-in libnccl.so.2."""

import os
import re
from pathlib import Path

from plait import _built
from plait.errors import UsageError

_FOLDER = Path(_built.__file__).with_name("plait-nccl")


def drop_in() -> Path:
    library = _FOLDER / "libnccl.so.2"
    if not library.is_file():
        raise UsageError(
            f"[nccl] {library} is missing. Rebuild Plait in its source folder with `make setup`."
        )
    return library


def environment() -> dict[str, str]:
    """This process's, with the drop-in preloaded: nothing else comes before a library's RPATH."""
    library = drop_in()
    if re.search(r"[\s:]", str(library)):
        raise UsageError(
            f"[nccl] LD_PRELOAD cannot hold {library}, whose path has a space or a colon. "
            "Install Plait in another folder."
        )
    # It comes last, since a sanitizer's runtime or a profiler of NCCL's must precede it.
    libraries = [os.environ.get("LD_PRELOAD"), str(library), str(library.with_name("libnccl.so"))]
    return {**os.environ, "LD_PRELOAD": ":".join(filter(None, libraries))}
