"""Turns a YAML file and KEY=VALUE overrides into values by dotted key, each with its place.

Scalars stay text until the schema says what they are, so `1e-4` can be a number and `007` a path.
Values are cut off at a size, so aliases cannot multiply the work.
"""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from plait.errors import UsageError
from plait.text_files import read_text

Where = Callable[[int], str]  # Names the place of a line.

_MAX_CHARACTERS = 100_000
_MAX_DEPTH = 20
_MOST_NODES = 20_000
_AUTO = ("parallel", "auto")
_NULLS = {"", "~", "null", "Null", "NULL"}
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq", "map")}


def mistake(place: str, text: str) -> UsageError:
    return UsageError(f"[recipe] {place}: {text}")


def shown(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value).replace('"', "")
    text = text if text and text.isprintable() and text == text.strip() else ascii(text)
    return text if len(text) <= 80 else text[:77] + "..."


class Assignments:
    def __init__(self, keys: Set[str], text_keys: Set[str]) -> None:
        self.values: dict[str, Any] = {}
        self.places: dict[str, str] = {}
        self._keys, self._text_keys = keys, text_keys
        self._sections = {key.rpartition(".")[0] for key in keys}

    def read(self, path: Path) -> None:
        text = read_text(path, "recipe", _MAX_CHARACTERS)
        with suppress(ValueError, RecursionError):
            json.loads(text)
            text = text.replace("\t", " ")  # JSON may be indented with tabs, YAML may not.

        def where(line: int) -> str:
            return f"{path}, line {line}"

        self._walk("", _parse(text, where), where, {})

    def override(self, argument: str) -> None:
        place = f"override {shown(argument)}"
        key, equals, text = argument.partition("=")
        if not (key and equals and text.strip()):  # An unset shell variable is not null.
            raise mistake(place, "expected KEY=VALUE, such as train.steps=10.")
        self._check_known(key, place)
        is_mixture = key == "data.path" and re.fullmatch(r"\[.*[,{].*\]", text.strip())
        if key in self._text_keys and not is_mixture:
            self.values[key], self.places[key] = text, place
            return
        node = _parse(text, lambda _: place)
        if _value(node) is None or (key, _value(node)) == _AUTO:  # A section starts afresh.
            self.values = {
                k: v for k, v in self.values.items() if not f"{k}.".startswith(f"{key}.")
            }
        self._walk(key, node, lambda _: place, {})

    def _walk(self, key: str, node: yaml.Node, where: Where, lines: dict[str, int]) -> None:
        place, value = where(lines.get(key, node.start_mark.line + 1)), _value(node)
        if key not in self._sections:
            self.values[key], self.places[key] = value, place
        elif isinstance(node, yaml.MappingNode):
            if key and not node.value:  # `lora: {}` turns a section on.
                self.values[key], self.places[key] = {}, place
            for name, child in node.value:
                inner, line = f"{key}.{shown(_value(name))}", name.start_mark.line + 1
                inner = inner if key else inner[1:]
                self._check_known(inner, where(line))
                if inner in lines:
                    text = f"{inner} is already set on line {lines[inner]}. Keep one of the two."
                    raise mistake(where(line), text)
                lines[inner] = line
                self._walk(inner, child, where, lines)
        elif (key, value) == _AUTO:
            self.values["parallel.auto"], self.places["parallel.auto"] = True, place
        elif value is not None:
            example = next(k for k in self._keys if k.startswith(key))
            text = f"{key or 'the recipe'} is {shown(value)}, but should hold `key: value` lines"
            raise mistake(place, f"{text}, such as {example}.")

    def _check_known(self, key: str, place: str) -> None:
        known = sorted({*self._keys, *self._sections} - {""})
        if key in known:
            return
        section, _, name = key.lower().rpartition(".")

        def likeness(candidate: str) -> float:
            its_section, _, its_name = candidate.rpartition(".")
            names = difflib.SequenceMatcher(None, name[:80], its_name).ratio()
            return names + 0.2 * difflib.SequenceMatcher(None, section[:80], its_section).ratio()

        nearest = max(known, key=likeness)
        siblings = ", ".join(k for k in known if k.rpartition(".")[0] == section)
        sure = likeness(nearest) > 0.75 or not siblings
        remedy = f"Did you mean {nearest}?" if sure else f"Choose from {siblings}."
        raise mistake(place, f"unknown key {shown(key)}. {remedy}")


def _parse(text: str, where: Where) -> yaml.Node:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            place = where(event.start_mark.line + 1 if event.start_mark else 1)
            if depth > _MAX_DEPTH:
                raise mistake(place, f"nested over {_MAX_DEPTH} levels deep. Is this the recipe?")
            if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
                raise mistake(place, f"the tag {shown(tag)} is not allowed. Write a plain value.")
        return yaml.compose(text, yaml.BaseLoader) or _parse("~", where)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        remedy = "Indent with spaces, and quote text that holds YAML's punctuation."
        raise mistake(where(line), f"not valid YAML: {problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        place = where(text.count("\n", 0, error.position) + 1)
        raise mistake(place, "a character is not valid text. Save the file as UTF-8.") from None
    except (ValueError, OverflowError):
        raise mistake(where(1), "a backslash escape is no character. Remove it.") from None


def _value(node: yaml.Node, depth: int = 0, budget: Iterator[int] | None = None) -> Any:
    """Text, None, lists and dicts. What lies deeper than any key's value is only sketched."""
    budget = budget or iter(range(_MOST_NODES))
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in _NULLS:
            return None
        # JSON spells a character above U+FFFF as two escapes.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    children = [child for child, _ in zip(node.value, budget, strict=False)] if depth < 3 else []
    if len(children) < len(node.value):
        return [["..."]]
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, depth + 1, budget) for item in children]
    return {str(_value(name, 3)): _value(item, depth + 1, budget) for name, item in children}
