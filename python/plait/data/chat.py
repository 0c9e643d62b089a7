"""Renders a conversation with the tokenizer's template, and finds the replies in the result.

A reply is what changes when it alone is replaced, so the template needs no generation markers.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from plait.data.formats import mistake
from plait.data.rows import Conversation, Message, Text
from plait.errors import UsageError, gist
from plait.text_files import read_text

_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_STAND_IN = {"role": "assistant", "content": "\U0010fffd"}
# Some templates print today's date, which would make a resumed run's data another.
_TODAY = datetime(2025, 1, 1)
_MAX_TEMPLATE_CHARACTERS = 2**20
_FEW_REPLIES, _LONGEST_OPENING, _SPECIAL_TOKENS = 16, 160, 4


def set_template(tokenizer: Any, choice: str | None) -> None:
    """The export carries it too."""
    if choice is None or tokenizer is None:
        return
    tokenizer.chat_template = (
        _PLAIN if choice == "plain" else read_text(Path(choice), "data", _MAX_TEMPLATE_CHARACTERS)
    )


class Renderer:
    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        self._tokenizer, self._seq_len = tokenizer, seq_len
        special = {str(x) for x in tokenizer.added_tokens_decoder.values() if x.special}
        longest_first = sorted(filter(str.strip, special), key=len, reverse=True)
        self._special = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '$^'})")

    def __call__(self, place: str, conversation: Conversation) -> Text:
        if not self._tokenizer.chat_template:
            raise mistake(
                place,
                "the row is a conversation, but the tokenizer has no chat template. Set "
                "data.chat_template to plain, or to a Jinja file.",
            )
        if not conversation.replies:
            return Text("", [], is_chat=True)
        messages = conversation.messages[: conversation.replies[-1] + 1]
        text = self._render(place, messages, conversation.tools)
        spans: list[tuple[int, int]] = []
        visible = self._visible(text) if len(conversation.replies) > _FEW_REPLIES else len(text)
        for number in conversation.replies:
            if spans and spans[-1][0] > visible:  # Each reply costs a rendering of them all.
                break
            changed = [*messages[:number], _STAND_IN, *messages[number + 1 :]]
            other = self._render(place, changed, conversation.tools)
            if other == text:
                raise mistake(place, f"the chat template leaves out message {number + 1}.")
            start = _shared(text, other)
            end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
            earliest = max(spans[-1][1] if spans else 0, start - _LONGEST_OPENING)
            if self._cue and (found := text.rfind(self._cue, earliest, start)) >= 0:
                start = found + len(self._cue)
            spans.append((start, end))
        ending = text[spans[-1][1] :]
        spans = [(start, self._after_terminator(text, end, ending)) for start, end in spans]
        if not ending.strip():  # Nothing else would teach the model to stop.
            text += self._tokenizer.eos_token or ""
            spans[-1] = spans[-1][0], len(text)
        return Text(text, spans, is_chat=True)

    @cached_property
    def _cue(self) -> str:
        """What asks for a reply. The model must itself write all that follows, such as <think>."""
        question = [{"role": "user", "content": "?"}]
        with suppress(UsageError):
            plain, asking = (self._render("", question, None, asks=x) for x in (False, True))
            return asking[_shared(plain, asking) :]
        return ""

    def _visible(self, text: str) -> int:
        """How many characters a sequence can hold."""
        with suppress(IndexError, KeyError, NotImplementedError, TypeError):
            encoded = self._tokenizer(text, return_offsets_mapping=True, verbose=False)
            return encoded["offset_mapping"][self._seq_len + _SPECIAL_TOKENS][1] or len(text)
        return len(text)

    def _after_terminator(self, text: str, end: int, ending: str) -> int:
        """That is a special token, or else what also follows the last reply."""
        if special := self._special.match(text, end):
            return special.end()
        usual = ending[: _shared(ending, text[end : end + len(ending)])]
        return end + len(usual.rstrip() or usual)

    def _render(self, place: str, messages: list[Message], tools: Any, asks: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=asks,
                tokenize=False,
                strftime_now=_TODAY.strftime,
            )
        except Exception as error:  # A template may raise anything.
            raise mistake(place, f"the chat template refuses the row: {gist(error)}.") from None


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
