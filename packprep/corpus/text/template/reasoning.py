"""A last answer's reasoning, under a template that drops all reasoning, as DeepSeek's do.

Such a template only ever writes history. So the chat is rendered with the bare answer, and the
reasoning is put where the model writes it: after the generation prompt.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.messages import CONTENT, REASONING, Turn
from packprep.corpus.text.template.targets import SampleText

OPENS = "<think>"
CLOSES = "</think>"

_NO_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>\s*")
_OPENING = re.compile(r"\s*(<think>)?\n?")


class Thought(NamedTuple):
    text: str  # if it `is_inline`, through </think> and the white space after that
    is_inline: bool
    bare: Turn  # without it


def thought_of(turn: Turn) -> Thought | None:
    message = dict(turn.message)
    if REASONING in message:
        return Thought(message.pop(REASONING), False, replace(turn, message=message))
    if message[CONTENT].count(CLOSES) != 1:
        return None
    answer = message[CONTENT].partition(CLOSES)[2].lstrip()
    text = message[CONTENT][: len(message[CONTENT]) - len(answer)]
    return Thought(text, True, replace(turn, message=message | {CONTENT: answer}))


def with_thought(bare: SampleText, prompt: str, thought: Thought) -> SampleText:
    """`prompt` is the chat before its last answer, with the generation prompt."""
    if thought.bare.stretches:
        raise BadRow(
            "the chat template does not write reasoning, so marks within such an answer cannot be "
            "placed. Mark only whole turns."
        )
    head = prompt.rstrip().removesuffix(OPENS) if prompt.rstrip().endswith(OPENS) else prompt
    if prompt.rstrip().endswith(CLOSES):
        raise BadRow(
            "its answer has reasoning, and the chat template's prompt allows none. Turn on its "
            'thinking in the row, as with "chat_template_kwargs": {"thinking": true}.'
        )
    if not bare.targets or not bare.text.startswith(head):
        raise BadRow(
            "the chat template drops the answer's reasoning, and its generation prompt does not "
            "show where that belongs. Pass a --chat-template that writes it."
        )
    empty = _NO_THOUGHT.match(bare.text, len(head))
    rest = bare.text[empty.end() if empty else len(head) :]
    text = prompt + _written(thought, prompt[len(head) :]) + rest
    span = len(prompt), bare.targets[-1][1] + len(text) - len(bare.text)
    weights = tuple((span, weight) for _, weight in bare.turn_weights[-1:])
    return replace(bare, text=text, targets=[span], off=[], turn_weights=weights)


def _written(thought: Thought, opened: str) -> str:
    """`opened` is what the prompt has of it already."""
    if thought.is_inline:
        start = _OPENING.match(thought.text)
        assert start
        if not opened:
            return thought.text if start[1] else f"{OPENS}\n{thought.text}"
        return thought.text.lstrip().removeprefix(opened if opened in start[0] else OPENS)
    if opened == OPENS:  # a model that writes no line breaks around its tags
        return thought.text + CLOSES
    return f"{OPENS}\n{thought.text}\n{CLOSES}\n\n".removeprefix(opened)
