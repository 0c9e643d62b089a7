"""Tokenises a selection once, and keeps the result where the ranks of a host can share it."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.progress import Progress

from plait._native import core
from plait.caches import cache_folder
from plait.console import PlainConsole
from plait.data.selection import Selection
from plait.data.tokenising import Tokeniser

_LINE_SECONDS = 10.0


def cached_corpus(selection: Selection, tokeniser: Tokeniser, shows_progress: bool) -> Any:
    """A cache that is damaged is made again, and one that cannot be written is done without."""
    if (folder := _folder()) is None:
        return _tokenise(selection, tokeniser, shows_progress)
    key: list[Any] = [_code_stamp(), tokeniser.stamp(), selection.stamp(), selection.is_held_out]
    if tokeniser.images:  # Their paths may start at either folder.
        key += [os.getcwd(), [str(x.absolute()) for each in selection.origins for x in each.files]]
    file = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.tokens"
    if corpus := core.Corpus.open(os.fsencode(file)):
        return corpus
    corpus = _tokenise(selection, tokeniser, shows_progress)
    draft = file.with_suffix(f".{os.urandom(4).hex()}.partial")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if corpus.write(os.fsencode(draft)):
            draft.replace(file)
        draft.unlink(missing_ok=True)
    return core.Corpus.open(os.fsencode(file)) or corpus


def _folder() -> Path | None:
    if chosen := os.environ.get("PLAIT_DATA_CACHE"):
        return None if chosen == "off" else Path(chosen)
    return cache_folder() / "data"


def _code_stamp() -> str:
    """A release that reads rows differently must not find an earlier one's tokens."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def _tokenise(selection: Selection, tokeniser: Tokeniser, shows_progress: bool) -> Any:
    console, shown_at = PlainConsole(), time.monotonic()
    is_hidden = not (shows_progress and console.is_interactive)
    with Progress(console=console, transient=True, auto_refresh=False, disable=is_hidden) as bar:
        task = bar.add_task("tokenising", total=1)

        def show(tokens: int) -> bool:
            nonlocal shown_at
            done = selection.progress()
            bar.update(task, completed=done, description=f"{tokens:,} tokens", refresh=True)
            if shows_progress and is_hidden and time.monotonic() - shown_at > _LINE_SECONDS:
                console.print(f"tokenising {selection.name}: {done:.0%}", soft_wrap=True)
                shown_at = time.monotonic()
            return False

        return tokeniser.corpus(selection.entries(), show)
