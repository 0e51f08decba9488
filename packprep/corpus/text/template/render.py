"""Render a chat, with its targets, and refuse it if the template would leave some of it out."""

import json
import logging
import re
from bisect import bisect_right
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from packprep.corpus.reading import Reading
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.chats import EMPTY_ANSWER
from packprep.corpus.text.marks import Span
from packprep.corpus.text.messages import CALL, CONTENT, IMAGE, Chat, Message, Turn
from packprep.corpus.text.rows import Rules
from packprep.corpus.text.template.completeness import (
    REMEDY,
    Findings,
    Warn,
    check_outline,
    check_texts,
)
from packprep.corpus.text.template.jinja import GENERATION, with_fixed_date
from packprep.corpus.text.template.outline import (
    WORD,
    Outline,
    make_outline,
    shape_of,
    shape_of_tool,
)
from packprep.corpus.text.template.reasoning import CLOSES, thought_of, with_thought
from packprep.corpus.text.template.stencil import Stencil
from packprep.corpus.text.template.targets import SampleText, find_targets, span_of_turn
from packprep.corpus.text.template.turns import (
    MARK,
    PROBE_TOOL,
    Rendering,
    TurnFinder,
    call_turn,
    cannot_find,
)
from packprep.corpus.text.tokenizer import Tokenizer
from packprep.errors import ConfigError

MAX_SHAPES = 2**16  # whose findings are remembered
_MOST_FINDERS = 256  # one for each set of variables, which rows may vary without end

_TOOL_ROLE = re.compile(r"""["']tool["']""")
_PROBE_DOCUMENTS = [{"title": "A title", "text": "A text."}]
_log = logging.getLogger("packprep")
_rendering = Lock()  # older transformers track the targets of all threads in one place


class ChatTemplate:
    """Safe to call from several threads.

    With a processor, `image` is what to write for one, if the template takes no list of parts.
    """

    def __init__(
        self, template: str, tokenizer: Tokenizer, name: str, image: str | None = None
    ) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        self._jinja = render_jinja_template
        self._template = with_fixed_date(template, name)
        try:
            self._jinja([], chat_template=self._template)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"{name}: line {error.lineno} of the chat template is not valid Jinja "
                f"({error.message}). Correct it."
            ) from None
        self._variables = dict(tokenizer.loaded.special_tokens_map)
        self._specials = tokenizer.specials
        self._sanitizes = getattr(tokenizer.loaded, "sanitize_control_tokens", False)
        self._marks_turns = bool(GENERATION.search(template))
        self._finder = lru_cache(_MOST_FINDERS)(self._make_finder)
        # By the hash of a shape that it renders in full.
        self._shapes: dict[int, tuple[Findings, Stencil | None]] = {}
        self._warned = False
        # Some want a call's arguments as a string of JSON, as DeepSeek's does.
        self._wants_json = False  # while it is probed
        self._image = image
        self._takes_parts = bool(image)
        self._takes_parts = bool(image) and self._writes_parts()
        call = call_turn(MARK)
        self._wants_json = not self._shows(call) and self._shows(_with_json(call))
        answer = {"role": "assistant", CONTENT: "!"}
        prefers_tool = bool(_TOOL_ROLE.search(template)) and "environment" not in template
        result = {"role": "environment", CONTENT: MARK}
        self._has_environment = not prefers_tool and self._shows(answer, result)

    def apply(self, chat: Chat, rules: Rules, reading: Reading) -> SampleText:
        finder = self._finder(bool(chat.tools), _general_options(chat.options))
        last = chat.turns[-1]
        may_think = rules.is_by_turn and CLOSES in self._template and last.is_assistant
        thought = thought_of(last) if may_think and last.is_trained else None
        if thought is None or finder.keeps_reasoning(thought.is_inline):
            return self._apply(chat, rules, finder, reading)
        earlier = chat.turns[:-1]
        bare = self._apply(replace(chat, turns=[*earlier, thought.bare]), rules, finder, reading)
        prompt = self._text(chat, [self._prepared(turn, finder) for turn in earlier], prompt=True)
        return with_thought(bare, prompt, thought)

    def _apply(self, chat: Chat, rules: Rules, finder: TurnFinder, reading: Reading) -> SampleText:
        trains_all = rules.trains_all
        messages = [self._prepared(turn, finder) for turn in chat.turns]
        if self._sanitizes and any(t in m[CONTENT] for m in messages for t in self._specials):
            raise BadRow(
                "a message spells out a special token, which this tokenizer is set to read as "
                "plain text (sanitize_control_tokens). packprep cannot do that: remove the token."
            )
        answers = [n for n in chat.answers if chat.turns[n].is_trained != trains_all]
        weighted = [n for n, turn in enumerate(chat.turns) if turn.weight != 1 and turn.is_trained]
        seeks_turns = bool(answers or weighted)
        text, blocks = self._run(messages, chat, marks=self._marks_turns and seeks_turns)
        rendering = Rendering(messages, text, partial(self._text, chat))

        tools = tuple(map(shape_of_tool, chat.tools or ()))
        may_lose = rules.turns is None and any(turn.is_trained for turn in chat.turns[:-1])
        warn = partial(self._warn_of_history, may_lose)
        options = _general_options(chat.options)
        shape = hash((tools, options, seeks_turns, may_lose, *map(shape_of, messages)))
        known = self._shapes.get(shape)
        if known is None:
            seeker = finder if seeks_turns else None
            known = self._check_shape(chat, messages, seeker, warn, rules.is_by_turn)
            if len(self._shapes) < MAX_SHAPES:
                self._shapes[shape] = known
        findings, stencil = known
        starts = stencil.fit(messages, text) if stencil else None
        if starts is None:
            check_texts(chat, rendering, findings, warn)
        reading.unused_in_turns.update(findings.unused_keys)

        def spans_of(numbers: list[int]) -> list[Span]:
            if numbers and self._marks_turns:
                return _blocks_of(numbers, blocks, chat, rendering, finder)
            if stencil and starts:
                return [
                    finder.without_prefill(rendering, number, stencil.span_of(number, starts))
                    for number in numbers
                ]
            return finder.spans(rendering, numbers) if numbers else []

        targets, off = find_targets(chat, rendering, spans_of(answers), finder, trains_all)
        weights = []
        for number in weighted:
            turn = chat.turns[number]
            if turn.is_assistant:
                weights += [(span, turn.weight) for span in spans_of([number])]
            else:
                weights.append((span_of_turn(number, turn, rendering, finder), turn.weight))
        last = chat.turns[-1]
        is_open = finder.leaves_open and last.is_assistant
        rendered = SampleText(text, targets, off, not is_open, last.is_trained, 1.0, tuple(weights))
        if is_open and CALL in last.message and finder.end_of_call:
            return _closed_with(finder.end_of_call, rendered, last.weight)
        return rendered

    def _run(
        self, messages: list[Message], chat: Chat, marks: bool = False, prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """Render these messages with the chat's tools and options."""
        if self._image:
            messages = list(map(self._with_images, messages))
        try:
            with _rendering if self._marks_turns else nullcontext():
                texts, spans = self._jinja(
                    [
                        [_with_json(message) for message in messages]
                        if self._wants_json
                        else messages
                    ],
                    chat_template=self._template,  # named, so that no row's options replace them
                    continue_final_message=False,
                    tools=chat.tools,
                    return_assistant_tokens_mask=marks,
                    add_generation_prompt=prompt,
                    **(self._variables | chat.options),
                )
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything
            raise BadRow(
                f"the chat template fails on it ({str(error)[:300]!r}). {REMEDY}"
            ) from None
        return texts[0], spans[0] if marks else []

    def _text(
        self, chat: Chat, messages: list[Message], tools: Any = None, prompt: bool = False
    ) -> str:
        return self._run(messages, replace(chat, tools=tools) if tools else chat, prompt=prompt)[0]

    def _with_images(self, message: Message) -> Message:
        if not self._takes_parts:
            return message | {CONTENT: message[CONTENT].replace(IMAGE, self._image)}
        parts = []
        for text in message[CONTENT].split(IMAGE):
            parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
        return message | {CONTENT: parts[1:] or [{"type": "text", "text": ""}]}

    def _writes_parts(self) -> bool:
        """One that knows only strings fails on a list, leaves it out or prints it."""
        with suppress(BadRow):
            text = self._text(Chat([]), [{"role": "user", CONTENT: MARK}])
            return MARK in text and f"'{MARK}'" not in text and f'"{MARK}"' not in text
        return False

    def _shows(self, *messages: Message) -> bool:
        """Whether the template writes `MARK` when these follow a user's message."""
        with suppress(BadRow):
            chat = Chat([], [PROBE_TOOL])
            return MARK in self._text(chat, [{"role": "user", CONTENT: "?"}, *messages])
        return False

    def _make_finder(self, has_tools: bool, options: str) -> TurnFinder:
        chat = Chat([], [PROBE_TOOL] if has_tools else None, json.loads(options))
        return TurnFinder(partial(self._text, chat), self._specials)

    def _prepared(self, turn: Turn, finder: TurnFinder) -> Message:
        message = turn.message
        if message["role"] == "environment" and not self._has_environment:
            return message | {"role": "tool"}
        # A turn may already end with the token that the template puts after it.
        if message["role"] == "assistant" and CALL not in message:
            content = message[CONTENT].rstrip()
            end = ""
            if content[-1:] in (">", "]"):
                with suppress(BadRow):
                    end = finder.closing(False).strip()
            if end in self._specials and content.endswith(end):
                if content.lstrip() == end and turn.is_trained and not turn.has_calls:
                    raise BadRow(f"an answer is only {end}, {EMPTY_ANSWER}")
                return message | {CONTENT: content.removesuffix(end)}
        return message

    def _check_shape(
        self,
        chat: Chat,
        messages: list[Message],
        finder: TurnFinder | None,
        warn: Warn,
        is_by_turn: bool,
    ) -> tuple[Findings, Stencil | None]:
        render = partial(self._text, chat)
        outline = make_outline(messages, chat.tools or [])
        outlined = Rendering(outline.messages, render(outline.messages), render)
        findings = check_outline(chat, outline, outlined, warn, is_by_turn)
        answers = {}
        if finder and not self._marks_turns:
            answers = dict(
                zip(chat.answers, finder.whole_spans(outlined, chat.answers), strict=True)
            )
            _check_spans(outline, outlined.text, answers)
        if chat.tools or "documents" in chat.options:  # which differ from row to row
            return findings, None
        return findings, Stencil.of(outline, outlined.text, answers)

    def _warn_of_history(self, is_lost: bool, part: str) -> None:
        if is_lost and not self._warned:
            self._warned = True
            _log.warning(
                f"The chat template removes the {part} of earlier assistant turns, as it does in "
                "inference, so that is not trained on. To train each turn as the model writes it, "
                "pass --turns each, best with --share-prefixes. To accept this, pass --turns all."
            )


def _general_options(options: dict[str, Any]) -> str:
    """As JSON, and without the texts that make each row's differ."""
    if not options:
        return "{}"
    if "documents" in options:
        options = options | {"documents": _PROBE_DOCUMENTS}
    return json.dumps(options, sort_keys=True, default=str)


def _check_spans(outline: Outline, text: str, answers: dict[int, Span]) -> None:
    """Each turn that was found in the rendered outline holds its own words, and no others."""
    words: dict[int, set[str]] = {answer: set() for answer in answers}
    for word in WORD.findall(text):
        if word in outline.labels:
            words.get(outline.labels[word].message, set()).add(word)
    for answer, (start, stop) in answers.items():
        if set(WORD.findall(text, start, stop)) != words[answer]:
            raise cannot_find()


def _closed_with(token: str, rendered: SampleText, weight: float) -> SampleText:
    text = rendered.text + token
    targets = rendered.targets
    if targets is not None and rendered.trains_end:
        targets = [*targets, (len(rendered.text), len(text))]
    weights = rendered.turn_weights
    if weights:
        weights += (((len(rendered.text), len(text)), weight),)
    return replace(rendered, text=text, targets=targets, is_closed=True, turn_weights=weights)


def _with_json(message: Message) -> Message:
    if CALL not in message:
        return message
    calls = []
    for call in message[CALL]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {CALL: calls}


def _blocks_of(
    numbers: list[int], blocks: list[Span], chat: Chat, rendering: Rendering, finder: TurnFinder
) -> list[Span]:
    """Those of a template's {% generation %} blocks that these turns have."""
    answers = chat.answers
    if not blocks:
        raise BadRow(
            "the chat template writes no generation block for it, so the targets are not known. "
            "Pass a --chat-template with one for each assistant turn."
        )
    if answers == numbers:
        return list(blocks)
    owners = answers
    if len(blocks) != len(answers):  # a turn may have several, such as a last one for the EOS
        starts = [start for start, _ in finder.spans(rendering, answers)]
        owners = [answers[max(bisect_right(starts, stop) - 1, 0)] for _, stop in blocks]
    wanted = set(numbers)
    return [block for owner, block in zip(owners, blocks, strict=True) if owner in wanted]
