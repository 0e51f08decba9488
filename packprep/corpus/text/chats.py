"""From a row's turns and the columns beside them to a chat that knows its targets."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from packprep.corpus.keys import Meaning, Place, key_of, keys, or_ignore
from packprep.corpus.text.cells import (
    BadRow,
    as_list,
    as_text,
    is_absent,
    parsed,
    quoted,
    without_nulls,
)
from packprep.corpus.text.contents import read_tool
from packprep.corpus.text.marks import as_number, as_switch
from packprep.corpus.text.messages import (
    CONTENT,
    REASONING,
    ROLES,
    Chat,
    Turn,
    is_padded,
    read_turns,
)
from packprep.corpus.text.rows import Row
from packprep.settings.scan_config import folded

EMPTY_ANSWER = "which would teach the model to say nothing. Fill it in, or remove the row."
NO_PROMPT = (
    "so the answer has no prompt. Fill it in or remove the row, or if it is a text to learn as it "
    "is, pass --targets all."
)

_NO_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>\s*")
_STEERED = "VALUE_TO_TEXT", "TEXT_TO_VALUE"  # NeMo's types of row whose turns' labels are text


def make_chat(prompt: list[Any], answer: list[Any], row: Row) -> Chat:
    """By default, the assistant's messages in `answer` are trained on."""
    if row.filled(Meaning.HISTORY):
        raise BadRow("only Alpaca rows can have 'history'. Put it among the messages.")
    padded = any(map(is_padded, prompt + answer))
    context = read_turns(prompt, row.reader, padded)
    turns = context + read_turns(answer, row.reader, padded, len(prompt) + 1)
    if not turns:
        raise BadRow("the row has no messages. Remove it.")
    if row.fields.get("type") in _STEERED and any("label" in turn.message for turn in turns):
        raise BadRow(
            "its 'type' makes each turn's 'label' a part of the text, as in SteerLM. Write the "
            f"labels into the turns. {or_ignore('label')}"
        )
    turns = _with_defaults(turns, len(context), row)
    turns = _with_system(turns, row)
    _check_filled(turns, needs_prompt=not row.rules.trains_all)
    tools = [
        read_tool(tool, padded)
        for name in keys(Place.ROW, Meaning.TOOLS)
        for tool in as_list(row.take(name), repr(name))
    ]
    return Chat(turns, tools or None, _take_variables(row))


def message_of(role: str, value: Any, what: str) -> dict[str, str]:
    return {"role": role, CONTENT: as_text(value, what)}


def _with_defaults(turns: list[Turn], first_answer: int, row: Row) -> list[Turn]:
    masked = _take_masked_roles(row)
    only_last = row.take_as(Meaning.ONLY_LAST)
    trains_earlier = only_last is None or not as_switch(only_last, "only_last", "the row")
    settled = []
    for number, turn in enumerate(turns):
        role = turn.message["role"]
        by_default = row.rules.trains_all or (role == "assistant" and number >= first_answer)
        if masked is not None and role in ("user", "assistant"):
            by_default = role not in masked
        if not trains_earlier and number < len(turns) - 1:
            by_default = False
        settled.append(
            Turn(turn.message, turn.speaker, turn.mark, turn.stretches, by_default, turn.weight)
        )
    return settled


def _take_masked_roles(row: Row) -> set[str] | None:
    """NeMo's `mask` names the speakers that are not trained on, and the others are."""
    given = row.take_as(Meaning.MASKED_SPEAKERS)
    if given is None:
        return None
    speakers = re.findall(r"\w+", str(given).lower())
    if not speakers or not set(speakers) <= ROLES.keys():
        raise BadRow(
            f"its 'mask' is {quoted(given)}, and not the speakers that are not trained on, such "
            f"as 'User'. Mark turns with 'train' instead. {or_ignore('mask')}"
        )
    return {ROLES[speaker] for speaker in speakers}


def _with_system(turns: list[Turn], row: Row) -> list[Turn]:
    given = row.take_as(Meaning.SYSTEM)
    if given is None:
        return turns
    system = Turn(message_of("system", given, "'system'"), "system")
    if turns[0].message["role"] != "system":
        return [replace(system, by_default=row.rules.trains_all), *turns]
    if turns[0].message[CONTENT].strip() != system.message[CONTENT].strip():
        raise BadRow("'system' differs from the system message. Keep one of them.")
    return turns


def _check_filled(turns: list[Turn], needs_prompt: bool) -> None:
    """Each answer that is trained on says something, and follows something."""
    has_prompt = False
    has_answer = False
    for number, turn in enumerate(turns, 1):
        is_last = number == len(turns)
        if not turn.is_assistant:
            is_filled = _has_text(turn) or turn.has_calls
            has_prompt = has_prompt or is_filled
            is_answered = needs_prompt and not is_last and turns[number].is_trained
            if turn.message["role"] == "user" and is_answered and not is_filled:
                raise BadRow(f"the user's message {number} is empty, {NO_PROMPT}")
        elif turn.is_trained:
            has_answer = True
            if not _says_something(turn, is_last):
                raise BadRow(f"the answer in message {number} is empty, {EMPTY_ANSWER}")
    if needs_prompt and has_answer and not has_prompt:
        raise BadRow(f"only the assistant speaks, {NO_PROMPT}")


def _has_text(turn: Turn) -> bool:
    return bool(turn.message[CONTENT]) and not turn.message[CONTENT].isspace()


def _says_something(answer: Turn, is_last: bool) -> bool:
    """Reasoning alone is enough only if the chat goes on."""
    text = answer.message[CONTENT]
    if text.rstrip().endswith("</think>"):
        has_text = not is_last and not _NO_THOUGHT.fullmatch(text)
    else:
        has_text = _has_text(answer)
    return has_text or (REASONING in answer.message and not is_last) or answer.has_calls


def _take_variables(row: Row) -> dict[str, Any]:
    """For the template: `chat_template_kwargs`, and the columns that it reads."""
    if not row.fields:
        return {}
    given = row.take_as(Meaning.VARIABLES)
    variables = {} if given is None else parsed(given, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' is {quoted(variables)}, not an object. Correct it.")
    variables = without_nulls(variables)
    variables |= {n: _as_variable(n, value) for n, value in variables.items() if "thinking" in n}
    if "tools" in variables or variables.pop("add_generation_prompt", False):
        raise BadRow(
            "'chat_template_kwargs' sets 'tools' or 'add_generation_prompt'. Give the tools a "
            "column of their own, and end the messages with an answer."
        )
    unread = variables.keys() - row.rules.variables - {"documents"}
    row.reader.reading.unused.update(f"chat_template_kwargs.{name}" for name in unread)
    for name in sorted(row.rules.variables):
        # The table's other keys have meanings of their own.
        is_free = name == "documents" or key_of(name) not in keys(Place.ROW)
        value = _as_variable(name, row.take(key_of(name))) if is_free else None
        if value is not None and variables.setdefault(name, value) != value:
            raise BadRow(f"{name!r} differs from that in 'chat_template_kwargs'. Keep one.")
    documents = as_list(variables.pop("documents", None), "'documents'")
    if documents:
        variables["documents"] = [d if isinstance(d, dict) else {"text": d} for d in documents]
    return variables


def _as_variable(name: str, value: Any) -> Any:
    """A table spells false as text or as 0, and a template would take neither for false."""
    is_word = isinstance(value, str) and folded(value) in ("true", "false")
    if is_word or (name.endswith("thinking") and as_number(value) in (0, 1)):
        return as_number(value) == 1
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(BadRow):
            value = parsed(value, repr(name))
    return None if is_absent(value) else without_nulls(value)
