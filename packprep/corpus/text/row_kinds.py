"""Tell what kind of sample a row holds: text, a prompt and its completion, Alpaca or a chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from packprep.corpus.keys import Meaning, Place, or_ignore
from packprep.corpus.reading import PLAIN
from packprep.corpus.text.cells import BadRow, as_list, as_text, is_absent, parsed, quoted
from packprep.corpus.text.chats import EMPTY_ANSWER, NO_PROMPT, make_chat, message_of
from packprep.corpus.text.marks import Span, take_switch
from packprep.corpus.text.messages import CONTENT, Chat, is_padded, listed_messages, read_turns
from packprep.corpus.text.rows import CHATS, KINDS, PROMPTS, Row, is_answered

CHAT = "chat"
COMPLETION = "prompt and completion"
ALPACA = "Alpaca"
SEGMENTS = "segments"

_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""", re.IGNORECASE)
_LONE_MESSAGE = re.compile(r"""\s*\{\s*["'](role|from)["']\s*:""", re.IGNORECASE)
_REQUEST = re.compile(r"""\s*\{\s*["'](messages|tools|parallel_tool_calls)["']\s*:""")
_CLEAR_COPY = 20  # characters, which no prompt repeats by chance
_BETWEEN = "\n\n"  # a prompt and its input


@dataclass(frozen=True)
class Text:
    text: str
    prompt: int = 0  # how many of its characters are not targets
    off: list[Span] = field(default_factory=list)  # those that a mark keeps out of the targets


def read_sample(row: Row) -> tuple[str, Text | Chat]:
    """The row's kind, in words, and its sample."""
    kinds = [kind for kind in row.columns.kinds if _is_filled(kind, row.fields)]
    if not kinds:
        return PLAIN, _empty(row)
    if len(kinds) == 1:
        return _read(kinds[0], row)
    if kinds[1:] == ["text"]:
        # Alpaca's own file, like many, has each sample once more, formatted, in `text`.
        kind, sample = _read(kinds[0], row)
        if _answer(sample).strip() in as_text(row.fields["text"], "'text'"):
            return kind, sample
    raise BadRow(
        f"the row has {_listed(kinds, 'and')}, and each could be the sample. Choose with --column."
    )


def _is_filled(kind: str, fields: dict[str, Any]) -> bool:
    """A table of several kinds of rows has every column in each row."""
    names = (kind, *KINDS.get(kind, ())[:1])  # 'response' may be either kind's
    return not all(is_absent(fields.get(name)) for name in names)


def _empty(row: Row) -> Text:
    """A row whose sample is "" or [] is an empty sample. One that is null or half there is bad."""
    kinds = row.columns.kinds
    if row.rules.names_answer and any(not is_absent(row.fields.get(name)) for name in PROMPTS):
        raise BadRow(f"{kinds[0]!r} is empty, {EMPTY_ANSWER}")
    is_paired = any(KINDS.get(kind) for kind in kinds)
    has_rest = row.filled(Meaning.INPUT) or not is_absent(row.fields.get("response"))
    if any(row.fields[kind] in ("", []) for kind in kinds) and not (is_paired and has_rest):
        return Text("")
    raise BadRow(f"{_listed(kinds, 'or')} has no value. Add it, or remove the row.")


def _listed(kinds: Sequence[str], word: str) -> str:
    return f" {word} ".join(map(repr, kinds))


def _answer(sample: Text | Chat) -> str:
    if isinstance(sample, Text):
        return sample.text[sample.prompt :] or sample.text
    return str(next(filter(None, (m[CONTENT] for m in reversed(sample.messages))), ""))


def _read(kind: str, row: Row) -> tuple[str, Text | Chat]:
    has_answer = bool(KINDS.get(kind)) and is_answered(kind, list(row.fields))
    value = row.take(kind)
    if has_answer:
        answer = _take_answer(KINDS[kind], row)
        if kind == "prompt":
            return COMPLETION, _completion(value, answer, row)
        return ALPACA, _alpaca(value, answer, row)
    if row.rules.names_answer:
        for name in PROMPTS:
            if not is_absent(row.fields.get(name)):
                return COMPLETION, _named_answer(name, value, row)
    if kind == "segments":
        return SEGMENTS, _segments(value, row)
    has_objects = isinstance(value, list) and isinstance(value[0], dict)
    if kind in CHATS or has_objects or (kind != "text" and _holds_messages(value)):
        turns = listed_messages(value, repr(kind))
        return CHAT, make_chat([], turns, row) if turns else Text("")
    has_prompt_column = any(name in row.fields for name in PROMPTS if name not in CHATS)
    if row.rules.names_answer and has_prompt_column and not row.rules.trains_all:
        raise BadRow(f"the prompt is empty, {NO_PROMPT}")
    return PLAIN, Text(as_text(value, repr(kind)))


def _take_answer(names: tuple[str, ...], row: Row) -> Any:
    given = next((name for name in names if row.fields.get(name) is not None), None)
    answer = row.take(*names)
    if given is None:
        raise BadRow(f"{_listed(names, 'or')} is null, {EMPTY_ANSWER}")
    if _is_blank(answer) or answer == "[]":
        raise BadRow(f"{given!r} is empty, {EMPTY_ANSWER}")
    return answer


def _is_blank(value: Any) -> bool:
    return is_absent(value) or (isinstance(value, str) and value.isspace())


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGE_LIST.match(value))
    return isinstance(value, list | dict)


def _as_messages(value: Any, role: str, what: str) -> list[Any]:
    if _holds_messages(value):
        return listed_messages(value, what)
    return [] if value is None else [message_of(role, value, what)]


def _completion(prompt: Any, completion: Any, row: Row) -> Text | Chat:
    if _holds_messages(prompt) or isinstance(completion, list | dict):
        if not _holds_messages(prompt):
            prompt = _with_input(prompt, row)
        before = _as_messages(prompt, "user", "'prompt'")
        after = _as_messages(completion, "assistant", "'completion'")
        return make_chat(before, after, row)
    for meaning in Meaning.SYSTEM, Meaning.HISTORY, Meaning.TOOLS, Meaning.VARIABLES:
        for name in row.filled(meaning):
            raise BadRow(
                f"{name!r} has no place in a prompt and a completion that are strings, which are "
                f"joined with no chat template. Make them lists of messages. {or_ignore(name)}"
            )
    prompt = _with_input(prompt, row)
    if _is_blank(prompt) and not row.rules.trains_all:
        raise BadRow(f"'prompt' is empty, {NO_PROMPT}")
    return Text(prompt + as_text(completion, "'completion'"), len(prompt))


def holds_copy(prompt: str, text: str) -> bool:
    """A short text may be in a prompt by chance, as 10 is in 100. Then it must be set apart."""
    text = text.strip()
    if len(text) >= _CLEAR_COPY:
        return text in prompt
    return bool(re.search(rf"(^|: ){re.escape(text)}[ \t\r]*$", prompt, re.MULTILINE)) or not text


def _with_input(prompt: Any, row: Row, may_be_copy: bool = True) -> str:
    """A prompt that was formatted from its input holds it already."""
    text = "" if prompt is None else as_text(prompt, "the prompt")
    given = row.take_as(Meaning.INPUT)
    more = "" if given is None else as_text(given, "'input' or 'context'")
    if may_be_copy and holds_copy(text, more):
        return text
    return _BETWEEN.join(filter(None, [text, more]))


def _alpaca(instruction: Any, output: Any, row: Row) -> Chat:
    messages = []
    for pair in as_list(row.take_as(Meaning.HISTORY), "'history'"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(
                f"'history' has {quoted(pair)}, not a question and its answer. Correct it."
            )
        messages.append(message_of("user", pair[0], "'history'"))
        messages.append(message_of("assistant", pair[1], "'history'"))
    prompt = _with_input(instruction, row, may_be_copy=False)
    if _is_blank(prompt) and not row.rules.trains_all:
        raise BadRow(f"'instruction' is empty, {NO_PROMPT}")
    messages.append(message_of("user", prompt, "'instruction'"))
    messages.append(message_of("assistant", output, "'output'"))
    return make_chat([], messages, row)


def _named_answer(prompt_name: str, answer: Any, row: Row) -> Text | Chat:
    """--column names an answer, such as `chosen`, and the row has its prompt beside it."""
    column = repr(row.columns.kinds[0])
    if _is_blank(answer):
        raise BadRow(f"{column} is empty, {EMPTY_ANSWER}")
    prompt = row.take(prompt_name)
    if prompt_name == "input" and isinstance(prompt, str) and _REQUEST.match(prompt):
        prompt = parsed(prompt, "'input'")
    if prompt_name == "input" and isinstance(prompt, dict) and "messages" in prompt:
        # OpenAI's preference rows keep the messages and the tools in `input`.
        row.fields.setdefault("tools", prompt.get("tools"))
        prompt = prompt["messages"]
    if not (prompt_name in CHATS or _holds_messages(prompt) or _holds_messages(answer)):
        if prompt_name != "prompt":
            return _alpaca(prompt, answer, row)
        # TRL's pairs may repeat the prompt at the start of both answers.
        others = [row.fields[name] for name in row.filled(Meaning.PREFERENCE)]
        if others and all(str(other).startswith(str(prompt)) for other in others):
            answer = as_text(answer, column).removeprefix(as_text(prompt, "'prompt'"))
        return _completion(prompt, answer, row)

    if prompt_name in CHATS:
        prompt = parsed(prompt, repr(prompt_name))
        if isinstance(answer, str) and _LONE_MESSAGE.match(answer):  # ShareGPT's pair, in a CSV
            answer = parsed(answer, column)
    elif not _holds_messages(prompt):
        prompt = _with_input(prompt, row)
    before = _as_messages(prompt, "user", repr(prompt_name))
    after = _as_messages(answer, "assistant", column)
    # The answer's messages may repeat those of the prompt, which must then be there only once.
    asked = _texts(before, row)
    told = _texts(after, row)
    if told[: len(asked)] == asked and _holds_messages(prompt) and len(told) > len(asked):
        return make_chat(before, after[len(before) :], row)
    if told and told[0][0] != "assistant":  # a whole conversation
        if prompt_name in CHATS or all(text in {said for _, said in told} for _, text in asked):
            return make_chat([], after, row)
        if asked and asked[-1][0] == told[0][0]:
            raise BadRow(
                f"{column} has a prompt of its own, which differs from {prompt_name!r}. Keep one. "
                + or_ignore(prompt_name)
            )
    elif prompt_name in CHATS and asked and asked[-1][0] == "assistant":
        raise BadRow(f"{prompt_name!r} ends in an answer already, and {column} is one. Keep one.")
    return make_chat(before, after, row)


def _texts(messages: list[Any], row: Row) -> list[tuple[str, str]]:
    """Each message's role and text, by which two copies of a conversation are compared."""
    padded = any(map(is_padded, messages))
    turns = [read_turns([message], row.reader, padded)[0] for message in messages]
    return [(turn.message["role"], turn.message[CONTENT].strip()) for turn in turns]


def _segments(value: Any, row: Row) -> Text:
    """axolotl's form without a template: texts to join, each with a `label`."""
    texts = []
    off = []
    size = 0
    for number, given in enumerate(listed_messages(value, "'segments'"), 1):
        what = f"segment {number}"
        fields = row.reader.fields(given, what)
        is_on = take_switch(fields, Place.PART, what)
        if is_on is None and "label" not in row.rules.ignored:
            raise BadRow(f"{what} has no 'label' of true or false. Add it.")
        texts.append(as_text(fields.pop("text", None), f"the text of {what}"))
        if is_on is False:
            off.append((size, size + len(texts[-1])))
        size += len(texts[-1])
        row.reader.reading.unused_in_turns.update(fields)
    return Text("".join(texts), off=off)
