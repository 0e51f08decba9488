"""Check that all that a chat holds reaches the text that its template writes.

There are two checks. One renders the chat's outline, once for each shape of chat. The other seeks
each row's own texts, for a template that drops some by what they say.
"""

import html
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from packprep.corpus.keys import Meaning, Place, keys, or_ignore
from packprep.corpus.text.cells import BadRow, is_absent, quoted
from packprep.corpus.text.messages import CALL, CONTENT, REASONING, Chat, Message
from packprep.corpus.text.template.outline import WORD, Label, Outline, passages, shape_of
from packprep.corpus.text.template.turns import Rendering

REMEDY = "Pass a --chat-template that can write it, or change the row."

_FOR_REASONING = " Under a reasoning model's template, such as DeepSeek's, pass --turns each."
_KNOWN_KEYS = {"role", CONTENT, REASONING, CALL}
_NOT_LETTERS = re.compile(r"\W+")
_TAG = re.compile(r"<[^<>\s]{1,40}>|/(?:no_?)?think\b")
_BLOCK = 2**20  # characters, as a substitution holds all its parts at once
_JSON_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\[nrtbf"\\])+')


Warn = Callable[[str], None]  # that a part of earlier turns is removed


@dataclass(frozen=True)
class Findings:
    """What a template does with one shape of chat."""

    removed: frozenset[Label]  # from earlier turns, as in inference
    unused_keys: frozenset[str]  # of the messages


def check_outline(
    chat: Chat, outline: Outline, outlined: Rendering, warn: Warn, is_by_turn: bool
) -> Findings:
    """A word may be missing only from an earlier answer that has it when the chat ends there.

    If only the last answer is trained on, earlier reasoning may be missing in any case.
    """
    shown = set(WORD.findall(outlined.text))
    excused = set()  # kinds of words, so that a long chat is not rendered once for each turn
    removed = set()
    for word, label in outline.labels.items():
        if word in shown:
            continue
        message = chat.turns[label.message].message
        kind = shape_of(message), label.key, label.number
        if not _is_earlier_answer(chat, label.message):
            raise _left_out(message, label)
        if is_by_turn and _part_name(message, label) == "reasoning":
            excused.add(kind)
        if kind not in excused and word not in _ending_at(outlined, label.message):
            raise _left_out(message, label)
        excused.add(kind)
        removed.add(label)
        warn(_part_name(message, label))
    if outline.tool_words:
        shown = set(WORD.findall(outlined.render(outline.messages, outline.tools)))
        for word, what in outline.tool_words.items():
            if word not in shown:
                raise BadRow(f"the chat template leaves out {what}. {REMEDY}")
    return Findings(frozenset(removed), _unused_keys(outlined))


def check_texts(chat: Chat, rendering: Rendering, findings: Findings, warn: Warn) -> None:
    search = _Search(rendering.text)
    for number, message in enumerate(rendering.messages):
        for label, wanted in _texts_of(message, number):
            if label in findings.removed or search.finds(wanted):
                continue
            is_earlier = _is_earlier_answer(chat, number)
            if not is_earlier or not _Search(_ending_at(rendering, number)).finds(wanted):
                raise _left_out(message, label, f", or some of it: {quoted(wanted)}")
            warn(_part_name(message, label))
        search.next_message()
    for number, document in enumerate(chat.options.get("documents", ()), 1):
        # Templates differ in which of a document's fields they write, but not on its body.
        body = document.get("text") or max(_strings(list(document.values())), key=len, default="")
        if not _Search(rendering.text).finds(str(body).strip()):
            raise BadRow(
                f"the chat template leaves out document {number} of 'documents'. {REMEDY} "
                + or_ignore("documents")
            )


class _Search:
    """Seeks texts that come in about the order in which they are asked for."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._is_literal = True
        self._start = 0  # where the last message was found
        self._latest = 0

    def finds(self, wanted: str) -> bool:
        """A template may quote a text, respace it or move a tag in it, but keeps its letters."""
        if self._is_literal:
            if self._seek(wanted) or self._seek(json.dumps(wanted, ensure_ascii=False)[1:-1]):
                return True
            # From here on only letters are compared, or each text would cost a whole pass.
            self._text = _letters(self._text)
            self._is_literal = False
            self._start = self._latest = 0
        fragments = map(_letters, _TAG.split(wanted))
        return all(self._seek(letters) or letters in self._text for letters in fragments)

    def next_message(self) -> None:
        self._start = self._latest

    def _seek(self, wanted: str) -> bool:
        found = self._text.find(wanted, self._start)
        self._latest = max(self._latest, found)
        return found >= 0


def _letters(text: str) -> str:
    """Only letters and digits, whatever their case, and however JSON or HTML escaped them."""
    for _ in range(2):  # a text that is JSON has been escaped twice
        text = _JSON_ESCAPE.sub(lambda run: json.loads(f'"{run[0]}"'), html.unescape(text))
    blocks = (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))
    return "".join(_NOT_LETTERS.sub("", block) for block in blocks).casefold()


def _texts_of(message: Message, number: int) -> Iterator[tuple[Label, str]]:
    for key in REASONING, CONTENT:
        if key in message:
            for place, passage in enumerate(passages(message, key)):
                yield Label(number, key, place), message[key][passage.start : passage.stop]
    for place, call in enumerate(message.get(CALL, ())):
        function = call["function"]
        for text in function["name"], *_strings(function["arguments"]):
            yield Label(number, CALL, place), text.strip()


def _strings(value: Any) -> Iterator[str]:
    """The keys and the strings in some JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _unused_keys(rendering: Rendering) -> frozenset[str]:
    """The keys without which the template writes the same. One that holds a payload is refused."""
    messages, text, render = rendering
    unused = set()
    for role, key in dict.fromkeys((m["role"], key) for m in messages for key in m):
        holders = [m for m in messages if m["role"] == role and not is_absent(m.get(key))]
        if key in _KNOWN_KEYS or not holders:
            continue
        without = [
            {name: value for name, value in m.items() if (m["role"], name) != (role, key)}
            for m in messages
        ]
        try:
            is_used = render(without) != text
        except BadRow:
            is_used = True
        if not is_used and key in keys(Place.TURN, Meaning.PAYLOAD):
            raise BadRow(
                f"the chat template leaves out {key!r} of message "
                f"{messages.index(holders[0]) + 1} ({role}). {REMEDY} {or_ignore(key)}"
            )
        if not is_used:
            unused.add(key)
    return frozenset(unused)


def _ending_at(rendering: Rendering, number: int) -> str:
    return rendering.render(rendering.messages[: number + 1])


def _is_earlier_answer(chat: Chat, number: int) -> bool:
    return chat.turns[number].is_assistant and number < len(chat.turns) - 1


def _part_name(message: Message, label: Label) -> str:
    if label.key == CALL:
        return "tool call"
    is_reasoning = label.key == REASONING or passages(message, CONTENT)[label.number].is_reasoning
    return "reasoning" if is_reasoning else "text"


def _left_out(message: Message, label: Label, more: str = "") -> BadRow:
    what = f"the {_part_name(message, label)} of message {label.message + 1} ({message['role']})"
    if not more and label.key == CONTENT and passages(message, CONTENT)[1:]:
        passage = passages(message, CONTENT)[label.number]
        more = f", at {quoted(message[CONTENT][passage.start : passage.stop])}"
    hint = _FOR_REASONING if _part_name(message, label) == "reasoning" else ""
    return BadRow(f"the chat template leaves out {what}{more}. {REMEDY}{hint}")
