"""Reads the rows of text files, each with its place for error messages."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, TextIO

from plait.errors import UsageError

Row = tuple[str, Any]
# Whether a table with these column names could be trained on.
IsHeader = Callable[[list[str]], bool]

MAX_ROW_CHARACTERS = 2**25
_MAX_ARRAY_CHARACTERS = 2**28
_TITLE_LINES = 20
_NO_DELIMITER = "\x1f"


def mistake(place: str, text: str) -> UsageError:
    return UsageError(f"[data] {place}: {text}")


def read_txt(text: TextIO, name: str, _: IsHeader) -> Iterator[Row]:
    whole = _within(MAX_ROW_CHARACTERS, text.read(MAX_ROW_CHARACTERS + 1), name)
    yield name, {"text": whole.rstrip()}


def read_json(text: TextIO, name: str, _: IsHeader) -> Iterator[Row]:
    """One array, one object over several lines, or a row on each line."""
    start = text.read(4096)
    if re.match(r"\s*\[\s*[{\]]", start) or re.match(r"\s*\{[ \t]*\n", start):
        whole = _within(_MAX_ARRAY_CHARACTERS, start + text.read(_MAX_ARRAY_CHARACTERS), name)
        rows = _parse(whole, name, 1)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            yield f"{name}, row {number}", row
        return
    for number, line in enumerate(_lines(text, name, start), 1):
        if line := line.strip():
            yield f"{name}, line {number}", _parse(line, name, number)


def read_table(text: TextIO, name: str, is_header: IsHeader) -> Iterator[Row]:
    """CSV or TSV. The header is the first line that names usable columns under some delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(text, name)
    head = list(islice(filter(None, lines), _TITLE_LINES))
    if len(head) < _TITLE_LINES and not "".join(head).strip():
        return
    number, delimiter, header = _find_header(head, name, is_header)
    records = csv.reader(chain(head[number:], lines), delimiter=delimiter, strict=True)
    while True:
        place = f"{name}, line {number + records.line_num + 1}"
        try:
            cells = next(records, None)
        except csv.Error as error:
            remedy = 'Put quotes around the whole cell, and double those inside it: "a ""b""".'
            raise mistake(place, f"a quote is out of place ({error}). {remedy}") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise mistake(
                place,
                f"the row has {len(cells)} cells, but the header on line {number} has "
                f"{len(header)}. Quote a cell that holds {delimiter!r} or a line break.",
            )
        yield place, dict(zip(header, cells, strict=False))


def _find_header(head: list[str], name: str, is_header: IsHeader) -> tuple[int, str, list[str]]:
    written = [(n, _as_header(x, is_header)) for n, x in enumerate(head, 1) if x.strip(",;\t\n ")]
    for (number, found), (_, below) in pairwise([*written, (0, None)]):
        if found is None:
            continue
        delimiter, header = found
        # A title may name a column too, and a row may have a cell that reads "text".
        if below and below != found and len(below[1]) > 1:
            others = [cell for cell in below[1] if cell.strip().lower() != "text"]
            if is_header(others) or below[0] != delimiter != _NO_DELIMITER:
                continue
        if twice := [cell for cell in header if cell.strip() and header.count(cell) > 1]:
            raise mistake(f"{name}, line {number}", f"two columns are {twice[0]!r}. Rename one.")
        return number, delimiter, header
    first = "".join(head).strip().partition("\n")[0]
    raise mistake(
        f"{name}, line 1",
        f"no header in the first {_TITLE_LINES} lines names a column to train on; the file starts "
        f"with {first[:80]!r}. Name them text, messages, or prompt and completion, or map yours "
        "with data.columns.",
    )


def _as_header(line: str, is_header: IsHeader) -> tuple[str, list[str]] | None:
    """The delimiter that gives the most columns among those that give usable ones, and these."""
    splits: dict[str, list[str]] = {}
    for delimiter in (_NO_DELIMITER, ",", "\t", ";", "|"):
        with suppress(csv.Error):
            splits[delimiter] = next(csv.reader([line], delimiter=delimiter), [])
    if not (usable := [each for each, cells in splits.items() if is_header(cells)]):
        return None
    header = splits[delimiter := max(usable, key=lambda each: len(splits[each]))]
    while not header[-1].strip():
        header.pop()
    return delimiter, header


def _lines(text: TextIO, name: str, start: str = "") -> Iterator[str]:
    *whole, rest = start.split("\n")
    first = [*(line + "\n" for line in whole), rest + text.readline(MAX_ROW_CHARACTERS + 1)]
    lines: Iterable[str] = chain(first, iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""))
    for number, line in enumerate(lines, 1):
        # Files that were joined end to end keep their byte-order marks.
        yield _within(MAX_ROW_CHARACTERS, line, f"{name}, line {number}").lstrip("\ufeff")


def _within(limit: int, text: str, place: str) -> str:
    if len(text) > limit:
        raise mistake(place, f"over {limit:,} characters. Split it into shorter JSON Lines rows.")
    return text


def _parse(text: str, name: str, line: int) -> Any:
    kind = "valid JSON"
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        kind = "a whole row of JSON" if error.pos >= len(text) else kind
        problem = f"{error.msg} near {text[max(0, error.pos - 20) : error.pos + 20]!r}"
    except (RecursionError, ValueError):
        problem = "it nests too deeply, or a number has thousands of digits"
    remedy = "Write one object on each line, or one array of objects."
    raise mistake(f"{name}, line {line}", f"not {kind}: {problem}. {remedy}")
