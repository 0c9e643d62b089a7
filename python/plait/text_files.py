"""Opens users' text files, however they were saved."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from plait.errors import UsageError


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(file, compression="zstd"))


UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def read_text(path: Path, operation: str, most: int) -> str:
    """The whole of a file that should be small."""
    with open_text(path, operation) as file:
        text = file.read(most + 1)
    if len(text) > most:
        raise UsageError(
            f"[{operation}] {path} has over {most:,} characters. Is it the right file?"
        )
    return text


@contextmanager
def open_text(
    path: Path, operation: str, watch: Callable[[Any], None] | None = None
) -> Iterator[TextIO]:
    """Reads UTF-8, -16 or -32 with any line ends. Bad UTF-8 arrives as lone surrogates.

    `watch` gets the file itself, whose position tells the progress.
    """
    try:
        with open(path, "rb") as file:
            if watch:
                watch(file)
            raw = UNPACKERS.get(path.suffix.lower(), lambda plain: plain)(file)
            encoding = json.detect_encoding(raw.peek(4))
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as text:
                yield text
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if not isinstance(error, OSError) or error.errno is None:
            raise UsageError(
                f"[{operation}] {path} cannot be unpacked: {error}. Download or save it again."
            ) from None
        raise UsageError(
            f"[{operation}] cannot read {path}: {error.strerror}. Check the path; a relative one "
            "starts at the working directory."
        ) from None
    except UnicodeDecodeError as error:
        raise UsageError(
            f"[{operation}] {path} is not valid {error.encoding}. Save it as UTF-8."
        ) from None
