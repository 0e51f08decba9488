"""Tell what kind of sample a row holds: text, a prompt and its completion, Alpaca or a chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from packprep.corpus.cells import BadRow, as_list, as_text, is_absent, one_of, quoted
from packprep.corpus.messages import MEDIA, Chat, listed_messages, read_chat, refuse_media

CHATS = ("messages", "conversations", "conversation")
# The column that marks each kind, and the names of the answer that it needs beside it.
KINDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(CHATS, ()),
    "prompt": ("completion", "response"),
    "instruction": ("output", "response"),
    "text": (),
}
SYSTEM, INPUT = ("system", "system_prompt"), ("input", "context")
BESIDE = (*SYSTEM, *INPUT, "history", "tools", "functions", "chat_template_kwargs", *MEDIA)
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Text:
    text: str
    prompt: int = 0  # how many of its characters are not targets


@dataclass(frozen=True)
class Layout:
    kinds: tuple[str, ...]  # each by the column that marks it
    columns: dict[str, str]  # from the name in lower case to the row's own


@lru_cache(maxsize=1024)
def find_layout(names: tuple[str, ...], column: str | None) -> Layout:
    """The kinds that rows with these keys may be of, and the columns that those need."""
    lowered = [str(name).strip().lower() for name in names]
    marks = [column.strip().lower()] if column else list(KINDS)
    kinds = tuple(m for m in marks if m in lowered and (column or _is_answered(m, lowered)))
    if not kinds:
        raise BadRow(_no_kind(names, lowered, column))
    wanted = {*kinds, *(name for kind in kinds for name in KINDS.get(kind, ()))}
    if kinds != ("text",):
        wanted.update(BESIDE)
    columns: dict[str, str] = {}
    for low, name in zip(lowered, names, strict=True):
        if low in wanted and low in columns and column not in (name, columns[low]):
            raise BadRow(f"several columns are named {quoted(low)}. Keep one of them.")
        if low in wanted and (low not in columns or name == column):
            columns[low] = name
    return Layout(kinds, columns)


def read_row(row: dict[str, Any], column: str | None) -> Text | Chat:
    layout = find_layout(tuple(row), column)
    fields = {low: row[name] for low, name in layout.columns.items()}
    kinds = [kind for kind in layout.kinds if _is_filled(kind, fields)]
    if not kinds:
        unasked = any(not is_absent(fields.get(name)) for name in ("response", *INPUT))
        if any(fields[kind] in ("", []) for kind in layout.kinds) and (column or not unasked):
            return Text("")
        raise BadRow(f"{_listed(layout.kinds, 'or')} has no value. Add it, or remove the row.")
    if len(kinds) == 1:
        return _read(kinds[0], fields)
    if kinds[1:] == ["text"]:
        # Alpaca's own file, like many, has each sample once more, formatted, in `text`.
        sample, copy = _read(kinds[0], fields), as_text(fields["text"], "'text'")
        if _answer(sample).strip() in copy:
            return sample
    raise BadRow(
        f"the row has {_listed(kinds, 'and')}, and each could be the sample. Choose with --column."
    )


def _is_answered(kind: str, names: Sequence[str]) -> bool:
    return not KINDS[kind] or any(name in names for name in KINDS[kind])


def _is_filled(kind: str, fields: dict[str, Any]) -> bool:
    """A table of several kinds of rows has every column in each row."""
    own = (kind, *KINDS.get(kind, ())[:1])  # 'response' may be either kind's
    return not all(is_absent(fields.get(name)) for name in own)


def _no_kind(names: Sequence[str], lowered: list[str], column: str | None) -> str:
    has = f"(it has {', '.join(map(quoted, names[:12])) or 'none'})"
    if column:
        return f"no column {column!r} {has}. Correct --column."
    if "input_ids" in lowered or "tokens" in lowered:
        return f"no column of text {has}. If it is tokenized already, leave --tokenizer out."
    return (
        "no column 'text', 'messages' or 'conversations', nor 'prompt' with 'completion', nor "
        f"'instruction' with 'output' {has}. Name the column of text or messages with --column."
    )


def _listed(kinds: Sequence[str], word: str) -> str:
    return f" {word} ".join(map(repr, kinds))


def _answer(sample: Text | Chat) -> str:
    if isinstance(sample, Text):
        return sample.text[sample.prompt :] or sample.text
    return str(next(filter(None, (m["content"] for m in reversed(sample.messages))), ""))


def _read(kind: str, fields: dict[str, Any]) -> Text | Chat:
    value, what = fields[kind], repr(kind)
    if KINDS.get(kind) and _is_answered(kind, list(fields)):
        if all(fields.get(name) is None for name in KINDS[kind]):
            raise BadRow(f"{_listed(KINDS[kind], 'or')} is null. Add it, or remove the row.")
        answer = one_of(fields, KINDS[kind], "the row")
        read = _completion if kind == "prompt" else _alpaca
        return read("" if is_absent(value) else value, "" if answer is None else answer, fields)
    has_objects = isinstance(value, list) and isinstance(value[0], dict)
    if kind in CHATS or has_objects or (kind != "text" and _holds_messages(value)):
        turns = listed_messages(value, what)
        return _chat([], turns, fields) if turns else Text("")
    return Text(as_text(value, what))


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGE_LIST.match(value))
    return isinstance(value, list | dict)


def _completion(prompt: Any, completion: Any, fields: dict[str, Any]) -> Text | Chat:
    if _holds_messages(prompt) or isinstance(completion, list | dict):
        before, after = (
            listed_messages(value, what) if _holds_messages(value) else [_turn(role, value, what)]
            for value, role, what in (
                (prompt, "user", "'prompt'"),
                (completion, "assistant", "'completion'"),
            )
        )
        return _chat(before, after, fields)
    refuse_media(fields, "the row")
    for name in (*SYSTEM, "history", "tools", "functions"):
        if not is_absent(fields.get(name)):
            raise BadRow(
                f"{name!r} has no place in a prompt and a completion that are strings, which are "
                "joined with no chat template. Make them lists of messages, or remove it."
            )
    prompt = as_text(prompt, "'prompt'")
    return Text(prompt + as_text(completion, "'completion'"), len(prompt))


def _alpaca(instruction: Any, output: Any, fields: dict[str, Any]) -> Chat:
    turns, history = [], as_list(fields.pop("history", None), "'history'")
    for pair in history:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(
                f"'history' has {quoted(pair)}, not a question and its answer. Correct it."
            )
        turns += [_turn("user", pair[0], "'history'"), _turn("assistant", pair[1], "'history'")]
    given = one_of(fields, INPUT, "the row")
    parts = (
        as_text(instruction, "'instruction'"),
        as_text("" if given is None else given, "'input'"),
    )
    turns.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    return _chat([], [*turns, _turn("assistant", output, "'output'")], fields)


def _turn(role: str, value: Any, what: str) -> dict[str, str]:
    return {"role": role, "content": as_text(value, what)}


def _chat(context: list[Any], turns: list[Any], fields: dict[str, Any]) -> Chat:
    refuse_media(fields, "the row")
    if as_list(fields.get("history"), "'history'"):
        raise BadRow("only Alpaca rows can have 'history'. Put it among the messages.")
    tools = as_list(fields.get("tools"), "'tools'")
    functions = as_list(fields.get("functions"), "'functions'")
    tools += [{"type": "function", "function": function} for function in functions]
    chat = read_chat(context, turns, tools, fields.get("chat_template_kwargs"))
    if not chat.messages:
        raise BadRow("the row has no messages. Remove it.")
    if (system := one_of(fields, SYSTEM, "the row")) is None:
        return chat
    first = _turn("system", system, "'system'")
    if chat.messages[0]["role"] != "system":
        return Chat(
            [first, *chat.messages], [n + 1 for n in chat.trained], chat.tools, chat.options
        )
    if chat.messages[0]["content"].strip() != first["content"].strip():
        raise BadRow("'system' differs from the system message. Keep one of them.")
    return chat
