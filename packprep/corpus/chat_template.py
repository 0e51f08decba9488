"""Render a chat, with its targets, and refuse it if the template would leave some of it out."""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from packprep.corpus.cells import BadRow, quoted
from packprep.corpus.messages import REASONING, Chat, Message
from packprep.corpus.tokenizer import Tokenizer
from packprep.corpus.turns import (
    MARK,
    PROBE_TOOL,
    Span,
    TurnFinder,
    call_turn,
    cannot_find,
    stubbed_calls,
)
from packprep.errors import ConfigError

log = logging.getLogger(__name__)

TODAY = datetime(2024, 7, 26)  # for templates that write the date: a plan must not depend on it
MAX_BYTES = 2**24
MAX_SHAPES = 2**18
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_WORD = re.compile(MARK + r"\d+[a-z]")
_REMEDY = "Pass a --chat-template that can write it, or change the row."


@dataclass(frozen=True)
class Rendered:
    text: str
    targets: list[Span] | None  # None if all of it is
    is_closed: bool  # the template has ended its last turn, so it needs no EOS
    trains_end: bool  # whether an EOS after it is a target


def read_template(given: str) -> str:
    """The text of what --chat-template gives."""
    path = os.path.expanduser(given)
    if ("{{" in given or "{%" in given) and not os.path.isfile(path):
        return given
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES)
        text = data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not text"
        raise ConfigError(
            f"--chat-template {given}: {cause}. Give a Jinja file, or the template itself."
        ) from None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = json.loads(text)["chat_template"]  # as in tokenizer_config.json
    if not isinstance(text, str) or "messages" not in text:
        raise ConfigError(f"--chat-template {given}: not one chat template. Give a Jinja file.")
    return text.replace("\r\n", "\n")


class ChatTemplate:
    """Safe to call from several threads."""

    def __init__(self, source: str, tokenizer: Tokenizer, name: str) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        self._jinja, self._source = render_jinja_template, _dated(source, name)
        try:
            self._jinja([], chat_template=self._source)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"{name}: line {error.lineno} of the chat template is not valid Jinja "
                f"({error.message}). Correct it."
            ) from None
        self._variables = dict(tokenizer.loaded.special_tokens_map)
        self._specials = tokenizer.specials
        self._sanitizes = getattr(tokenizer.loaded, "sanitize_control_tokens", False)
        self._marks_turns = bool(_GENERATION.search(source))
        self._finder = lru_cache(256)(self._make_finder)
        self._sound: set[int] = set()  # hashes of the shapes of chat that it renders in full
        self._warned = False
        self._wants_json = False  # arguments as a string, as DeepSeek's does
        if self._fails_on_calls():
            self._wants_json = True
            self._wants_json = not self._fails_on_calls()

    def apply(self, chat: Chat, find_targets: bool) -> Rendered:
        options = json.dumps(chat.options, sort_keys=True, default=str) if chat.options else "{}"
        finder, leaves_open = self._finder(bool(chat.tools), options)
        messages = [self._closed_once(message, finder) for message in chat.messages]
        if self._sanitizes and any(t in m["content"] for m in messages for t in self._specials):
            raise BadRow(
                "a message spells out a special token, which this tokenizer is set to read as "
                "plain text (sanitize_control_tokens). packprep cannot do that: remove the token."
            )
        text, marked = self._run(messages, chat, marks=self._marks_turns and find_targets)
        shape = hash((bool(chat.tools), options, find_targets, *map(_shape, messages)))
        if shape not in self._sound:
            self._check_shape(messages, chat, finder if find_targets else None)
            if len(self._sound) < MAX_SHAPES:
                self._sound.add(shape)
        for tool in chat.tools or ():
            name = tool.get("function", tool).get("name")
            if isinstance(name, str) and name not in text:
                raise BadRow(f"the chat template leaves out the tool {quoted(name)}. {_REMEDY}")
        targets: list[Span] | None = [] if find_targets else None
        if find_targets and chat.trained and self._marks_turns:
            targets = _trained(marked, chat)
        elif find_targets and chat.trained:
            targets = finder.spans(partial(self._text, chat), messages, chat.trained, text)
        is_closed = not (leaves_open and messages[-1]["role"] == "assistant")
        return Rendered(text, targets, is_closed, len(messages) - 1 in chat.trained[-1:])

    def _run(
        self, messages: list[Message], chat: Chat, marks: bool = False, prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """Render these messages with the chat's tools and options."""
        try:
            texts, spans = self._jinja(
                [[_with_json(message) for message in messages] if self._wants_json else messages],
                chat_template=self._source,  # named here, so that no row's options replace them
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
                f"the chat template fails on it ({str(error)[:300]!r}). {_REMEDY}"
            ) from None
        return texts[0], spans[0] if marks else []

    def _text(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        return self._run(messages, chat, prompt=prompt)[0]

    def _fails_on_calls(self) -> bool:
        messages = [{"role": "user", "content": "?"}, call_turn("!")]
        with suppress(BadRow):
            self._text(Chat([], [], [PROBE_TOOL]), messages)
            return False
        return True

    def _make_finder(self, has_tools: bool, options: str) -> tuple[TurnFinder, bool]:
        chat = Chat([], [], [PROBE_TOOL] if has_tools else None, json.loads(options))
        render = partial(self._text, chat)
        finder = TurnFinder(render, partial(render, prompt=True), self._specials)
        return finder, finder.leaves_open()

    def _closed_once(self, message: Message, finder: TurnFinder) -> Message:
        """A turn may already end with the token that the template puts after it."""
        content = message["content"].rstrip()
        if message["role"] == "assistant" and content[-1:] in (">", "]"):
            with suppress(BadRow):
                end = finder.closing(False).strip()
                if end in self._specials and content.endswith(end) and "tool_calls" not in message:
                    return message | {"content": content.removesuffix(end)}
        return message

    def _check_shape(self, messages: list[Message], chat: Chat, finder: TurnFinder | None) -> None:
        """Render a word in place of each text, and see where the words went."""
        labels: dict[str, tuple[int, str]] = {}
        outline = [_outline(message, number, labels) for number, message in enumerate(messages)]
        text = self._text(chat, outline)
        shown, excused = set(_WORD.findall(text)), set()
        for word, (number, part) in labels.items():
            role = messages[number]["role"]
            if word in shown or (role, part) in excused:
                continue
            if role != "assistant" or word not in self._text(chat, outline[: number + 1]):
                raise BadRow(
                    f"the chat template leaves out the {part} of message {number + 1} ({role}). "
                    + _REMEDY
                )
            excused.add((role, part))
            self._warn_of_history(part)
        if finder and not self._marks_turns:
            turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
            spans = finder.spans(partial(self._text, chat), outline, turns, text) if turns else []
            for turn, (start, stop) in zip(turns, spans, strict=True):
                own = {word for word in shown if labels.get(word, (-1,))[0] == turn}
                if set(_WORD.findall(text, start, stop)) != own:
                    raise cannot_find()

    def _warn_of_history(self, part: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                f"The chat template removes the {part} of earlier assistant turns, as it does in "
                "inference, so that is not trained on. To keep it, make each turn the last of a "
                "row, or pass another --chat-template."
            )


def _dated(source: str, name: str) -> str:
    source = _NOW.sub(lambda call: call[1] + TODAY.strftime(call[2]) + call[1], source)
    if re.search(r"strftime_now\s*\(", source):
        raise ConfigError(
            f"{name}: the chat template asks for the time, so no two plans would agree. Pass a "
            "--chat-template that has a fixed date in place of strftime_now."
        )
    return source


def _has_thought(message: Message) -> bool:
    """Many templates take what comes before </think> for reasoning."""
    thought, found, _ = message["content"].partition("</think>")
    return bool(found and message["role"] == "assistant" and thought.replace("<think>", "").strip())


def _has_text(message: Message) -> bool:
    text = message["content"]
    return bool(
        (text.rpartition("</think>")[2] if message["role"] == "assistant" else text).strip()
    )


def _shape(message: Message) -> tuple[object, ...]:
    calls = len(message.get("tool_calls", ()))
    return message["role"], _has_text(message), _has_thought(message), calls, *message


def _outline(message: Message, number: int, labels: dict[str, tuple[int, str]]) -> Message:
    def word(part: str) -> str:
        labels[made := f"{MARK}{len(labels)}w"] = number, part
        return made

    outline: dict[str, Any] = message | {"content": ""}
    if REASONING in message:
        outline[REASONING] = word("reasoning")
    if _has_thought(message):
        outline["content"] = f"<think>\n{word('reasoning')}\n</think>\n\n"
    if _has_text(message):
        outline["content"] += word("text")
    if "tool_calls" in message:
        outline["tool_calls"] = [
            stubbed_calls({"tool_calls": [call]}, word("tool call"))[0]
            for call in message["tool_calls"]
        ]
    return outline


def _with_json(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _trained(marked: list[Span], chat: Chat) -> list[Span]:
    """Those of a template's {% generation %} blocks that are trained on."""
    turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if len(marked) == len(turns):
        return [span for turn, span in zip(turns, marked, strict=True) if turn in chat.trained]
    if not marked or turns != chat.trained:
        raise BadRow(
            f"the chat template has {len(marked)} generation blocks for {len(turns)} assistant "
            "turns, so the targets are not known. Pass a --chat-template with one for each."
        )
    return marked
