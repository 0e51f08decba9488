"""A shortcut for the commonest chats, whose messages the template writes as they are.

The rendered outline of one shape of chat gives a stencil: what the template writes before, between
and after the messages. If a real chat's text is that stencil filled with its messages, then nothing
was left out, and its answers stand where the outline's do. So it need not be rendered again.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, Self

from packprep.corpus.text.marks import Span
from packprep.corpus.text.messages import CONTENT, Message
from packprep.corpus.text.template.outline import WORD, Outline

_MOST_MESSAGES = 128  # every shape's stencil is kept, and longer chats seldom share a shape


class Edge(NamedTuple):
    literal: int  # its number
    offset: int  # within it


@dataclass(frozen=True)
class Stencil:
    literals: list[str]  # one more than the messages
    answers: dict[int, tuple[Edge, Edge]]  # by the number of their message

    @classmethod
    def of(cls, outline: Outline, text: str, answers: dict[int, Span]) -> Self | None:
        """None unless each message is one word, which the rendered outline has once and in turn."""
        words = [message[CONTENT] for message in outline.messages]
        if len(words) > _MOST_MESSAGES:
            return None
        if WORD.findall(text) != words or any(len(message) > 2 for message in outline.messages):
            return None
        starts = [0, *(found.end() for found in WORD.finditer(text))]

        def edge(position: int) -> Edge:
            literal = bisect_right(starts, position) - 1
            return Edge(literal, position - starts[literal])

        edges = {number: (edge(start), edge(stop)) for number, (start, stop) in answers.items()}
        return cls(WORD.split(text), edges)

    def fit(self, messages: list[Message], text: str) -> list[int] | None:
        """Where each literal starts in the text, if that is this stencil with these messages.

        The template may have trimmed a message.
        """
        starts = [0]
        for literal, message in zip(self.literals, messages, strict=False):
            if not text.startswith(literal, starts[-1]):
                return None
            position = starts[-1] + len(literal)
            content = message[CONTENT]
            if not text.startswith(content, position):
                content = content.strip()
                if not text.startswith(content, position):
                    return None
            starts.append(position + len(content))
        return starts if text[starts[-1] :] == self.literals[-1] else None

    def span_of(self, answer: int, starts: list[int]) -> Span:
        first, last = self.answers[answer]
        return starts[first.literal] + first.offset, starts[last.literal] + last.offset
