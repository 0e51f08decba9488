"""Find the assistant's turns in a rendered chat, for a template that does not mark them.

Searching for a turn's text fails where it repeats, or the template trims it. Rendering each
prefix of the chat fails where the template rewrites earlier turns. So the chat is rendered once
more with a stub for each turn. There the turns are plain to see, and whatever lies between them
is the same in the real text.
"""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from packprep.corpus.keys import Meaning, Place, keys
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.marks import Span
from packprep.corpus.text.messages import CALL, REASONING, RESULT_ROLES, Message

Render = Callable[..., str]  # of messages, and perhaps other `tools` or a generation `prompt`

# Words that no template writes or changes. Mistral's wants ids of nine letters and digits.
MARK = "Qz7Xk3Wv"
_TURN = MARK + "0"  # what the assistant says
_NAME = MARK + "1"  # of the tool that it calls
_OTHER = MARK + "2"  # what anyone else says
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_TAG = re.compile(r"\s*<\|[^<>\s]+\|>")
_USER = {"role": "user", "content": _OTHER}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "A word."}},
            "required": ["x"],
        },
    },
}


class Rendering(NamedTuple):
    messages: list[Message]
    text: str  # what the template writes for them
    render: Render  # for other messages, with the same tools and variables


def cannot_find() -> BadRow:
    return BadRow(
        "the assistant's turns cannot be told from the rest of what the chat template writes. "
        "Pass a --chat-template that has them in {% generation %} blocks, or --targets all."
    )


def unused_word(text: str) -> str:
    word = MARK
    while word in text:
        word += "q"
    return word


def call_turn(word: str, name: str = _NAME) -> Message:
    function = {"name": name, "arguments": {"x": word}}
    call = {"id": name, "type": "function", "function": function}
    return {"role": "assistant", "content": "", CALL: [call]}


def stubbed_call(call: Message, word: str) -> Message:
    """Its name and id stay, as the tool's result refers to them."""
    return call | {"function": call["function"] | {"arguments": {"x": word}}}


class TurnFinder:
    """Learns how a template opens and closes a turn, from small chats."""

    def __init__(self, render: Render, specials: Collection[str]) -> None:
        self._render = render
        tokens = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        self._special = re.compile(rf"\s*(?:{tokens or '(?!)'})")
        self._opening = cache(self._learn_opening)
        self.closing = cache(self._learn_closing)
        self.keeps_reasoning = cache(self._learn_reasoning)

    def spans(self, chat: Rendering, turns: list[int]) -> list[Span]:
        """Each turn from the end of the generation prompt to the end of its end-of-turn token."""
        pairs = zip(turns, self.whole_spans(chat, turns), strict=True)
        return [self.without_prefill(chat, turn, span) for turn, span in pairs]

    def whole_spans(self, chat: Rendering, turns: list[int]) -> list[Span]:
        """The same from the end of each turn's header."""
        spans = _between(self._contexts(chat, turns), chat.text)
        if spans is not None:
            return spans
        if len(turns) == 1:
            raise cannot_find()
        return [self.whole_spans(chat, [turn])[0] for turn in turns]

    def without_prefill(self, chat: Rendering, turn: int, span: Span) -> Span:
        """The model is given what the generation prompt has, and does not write it."""
        start, stop = span
        _, prefill = self._opening(_follows_tool(chat.messages, turn))
        return (start + len(_common([prefill, chat.text[start:stop]])), stop) if prefill else span

    def _contexts(self, chat: Rendering, turns: list[int]) -> list[str]:
        """What the template writes before, between and after these turns."""
        word = unused_word(chat.text)
        stubs = list(chat.messages)
        for turn in turns:
            stubs[turn] = _stub(stubs[turn], f"{word}{turn}x")
        stubbed = chat.render(stubs)
        words: dict[int, Span] = {}  # from each stub's first word to the end of its last
        for found in re.finditer(rf"{word}(\d+)x", stubbed):
            first, _ = words.get(int(found[1]), found.span())
            words[int(found[1])] = first, found.end()
        contexts = []
        done = 0
        for turn in turns:
            if turn not in words:
                raise cannot_find()
            start, stop = self._stub_span(stubbed, words[turn], chat.messages, turn)
            if start < done:
                raise cannot_find()
            contexts.append(stubbed[done:start])
            done = stop
        return [*contexts, stubbed[done:]]

    @cached_property
    def leaves_open(self) -> bool:
        """Whether nothing but white space follows the last turn."""
        with suppress(BadRow):
            return self._render([_USER, _stub({}, _TURN)]).rstrip().endswith(_TURN)
        return False

    @cached_property
    def end_of_call(self) -> str:
        """The token that a result brings after a call, in a template that leaves turns open.

        Under GLM's that is <|observation|>, and the model must write it to have its tool run.
        """
        chat = [_USER, call_turn(_TURN)]
        with suppress(BadRow):
            ended = self._render(chat).rpartition(_TURN)[2]
            answered = self._render([*chat, _result(_NAME)]).rpartition(_TURN)[2]
            more = answered.removeprefix(ended)
            token = self._special.match(more) or _TAG.match(more)
            if token and answered.startswith(ended):
                return token[0]
        return ""

    def end_token(self, text: str, position: int) -> Span:
        """The special token that follows a message's text, if one does."""
        token = self._special.match(text, position)
        return position, token.end() if token else position

    def _stub_span(self, text: str, words: Span, messages: list[Message], turn: int) -> Span:
        """From the header before a stub's words to the closing after them."""
        header, _ = self._opening(_follows_tool(messages, turn))
        closing = self.closing(CALL in messages[turn])
        start = text.rfind(header, 0, words[0])
        stop = text.find(closing, words[1])
        if min(start, stop) < 0:
            raise cannot_find()
        stop += len(closing)
        # Some close a last turn with another token, and some stop at the next turn's first.
        is_open_call = CALL in messages[turn] and self.leaves_open
        if is_open_call and self.end_of_call and text.startswith(self.end_of_call, stop):
            stop += len(self.end_of_call)
        elif not self._special.search(closing):
            stop = self.end_token(text, stop)[1]
        return start + len(header), stop

    def _learn_opening(self, after_tool: bool) -> tuple[str, str]:
        """The header of every turn, and what more the generation prompt has, such as <think>."""
        before = [_USER, call_turn(_OTHER, _OTHER), _result(_OTHER)] if after_tool else [_USER]
        plain = _stub({}, _TURN)
        endings = [[plain, _USER], [plain], [plain | {REASONING: _TURN}], [call_turn(_TURN)]]
        # What stands between the last word before the turn and the first in it.
        leads = [
            text.partition(_TURN)[0].rpartition(_OTHER)[2].partition(_NAME)[0]
            for text in self._renderings(before + ending for ending in endings)
        ]
        try:
            ended = self._render(before).rpartition(_OTHER)[2]
            prompted = self._render(before, prompt=True).rpartition(_OTHER)[2]
        except BadRow:
            raise cannot_find() from None
        if prompted == ended:  # it has no generation prompt
            prompted = leads[0]
        opening = _common([prompted, *leads])
        header = opening[len(_common([opening, ended])) :]
        return header if header.strip() else opening, prompted[len(opening) :]

    def _learn_closing(self, calls: bool) -> str:
        """What follows a turn's last word, whether or not the chat goes on."""
        turn = call_turn(_TURN) if calls else _stub({}, _TURN)
        after = _result(_NAME) if calls else _USER
        texts = self._renderings([[_USER, turn], [_USER, turn, after]])
        tails = [text.rpartition(_TURN)[2].partition(_OTHER)[0] for text in texts]
        closing = _common(tails)
        if all(tail[len(closing) : len(closing) + 1].isalpha() for tail in tails):
            # Roles follow, so it always prompts for another turn, which the last tag opens.
            closing = "".join(_ATOM.findall(closing)[:-1])
        closing = closing.rpartition(_NAME)[2]
        return closing.rstrip() or closing

    def _learn_reasoning(self, is_inline: bool) -> bool:
        """Whether that of a last answer is written, from its content or from its own key."""
        inline = _stub({}, f"<think>\n{_NAME}\n</think>\n\n{_TURN}")
        turn = inline if is_inline else _stub({}, _TURN) | {REASONING: _NAME}
        return _NAME in self._renderings([[_USER, turn]])[0]

    def _renderings(self, chats: Iterable[list[Message]]) -> list[str]:
        """Of those that the template takes and shows."""
        texts = []
        for chat in chats:
            with suppress(BadRow):
                texts.append(self._render(chat))
        texts = [text for text in texts if _TURN in text]
        if not texts:
            raise cannot_find()
        return texts


def _stub(message: Message, word: str) -> Message:
    written = REASONING, *keys(Place.TURN, Meaning.PAYLOAD)
    stub = {key: value for key, value in message.items() if key not in written}
    if CALL in message:
        return stub | {"content": "", CALL: [stubbed_call(call, word) for call in message[CALL]]}
    return stub | {"role": "assistant", "content": word}


def _result(name: str) -> Message:
    return {"role": "tool", "content": _OTHER, "tool_call_id": name, "name": name}


def _follows_tool(messages: list[Message], turn: int) -> bool:
    return turn > 0 and messages[turn - 1]["role"] in RESULT_ROLES


def _common(texts: list[str]) -> str:
    """Their common start, in whole words and tags: <think> and <tool_call> share nothing."""
    size = 0
    for atoms in zip(*map(_ATOM.finditer, texts), strict=False):
        if len({atom[0] for atom in atoms}) > 1:
            break
        size = atoms[0].end()
    return texts[0][:size]


def _between(contexts: list[str], text: str) -> list[Span] | None:
    """The gaps between the contexts in the text, if they fit it in exactly one way.

    They do if each lands in the same place when they are sought from the right and from the left.
    """
    first, *middle, last = contexts
    starts = [len(first)]
    stops = [len(text) - len(last)]
    if not (text.startswith(first) and text.endswith(last) and starts[0] <= stops[0]):
        return None
    for context in reversed(middle):
        stops.append(text.rfind(context, starts[0], stops[-1]))
        if stops[-1] < 0:
            return None
    stops.reverse()
    for context, stop in zip(middle, stops, strict=False):
        if text.find(context, starts[-1]) != stop:
            return None
        starts.append(stop + len(context))
    return list(zip(starts, stops, strict=True))
