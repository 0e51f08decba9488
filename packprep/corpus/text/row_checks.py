"""The keys that are left in a row once its sample is read. Each is honoured, refused or listed."""

import re
from typing import Any

from packprep.corpus.keys import Meaning, Place, keys, or_ignore
from packprep.corpus.reading import PLAIN
from packprep.corpus.samples import IGNORE
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.marks import (
    preference_fault,
    refuse_unsupported,
    refuse_verdict,
    take_switch,
    take_weight,
)
from packprep.corpus.text.messages import CONTENT, Chat
from packprep.corpus.text.row_kinds import CHAT, Text, holds_copy
from packprep.corpus.text.rows import Row

_FLAGS = re.compile(r"\[([01., ]|true|false)++\]", re.IGNORECASE)


def weight_of(row: Row, sample: Text | Chat, kind: str) -> float:
    """The row's own weight, or 0 if it is marked off. Raises for a key that has no place."""
    if not row.fields:
        return 1.0
    is_plain = kind == PLAIN
    refuse_unsupported(row.fields, Place.ROW, "the row")
    refuse_verdict(row.fields, Place.ROW, may_be_class=is_plain)
    _refuse_preference(row, is_plain)
    _refuse_masks(row, is_plain)
    if not is_plain:
        names = row.filled(Meaning.INPUT) + row.filled(Meaning.DOCUMENTS)
        # Beside a whole chat, a question is more often its source than a part of it.
        names += row.filled(Meaning.LOOSE_PROMPT) if kind != CHAT else []
        _refuse_loose_context(names, row, sample)
    if isinstance(sample, Chat) and not sample.turns[-1].is_assistant:
        for name in row.filled(Meaning.LOOSE_ANSWER):
            raise BadRow(
                f"the messages do not end in an answer, and {name!r} beside them would not be "
                f"learned. To make it the answer, pass --column {name}. {or_ignore(name)}"
            )
    weight = take_weight(row.fields, Place.ROW, "the row")
    return 0.0 if take_switch(row.fields, Place.ROW, "the row") is False else weight


def _refuse_preference(row: Row, is_plain: bool) -> None:
    """Unless --column has chosen one answer, or a text that has nothing to do with the pair."""
    has_chosen = row.rules.names_answer or (row.rules.column is not None and is_plain)
    has_chosen = has_chosen or row.columns.kinds[0] in keys(Place.ROW, Meaning.PREFERENCE)
    names = row.filled(Meaning.PREFERENCE)
    if names and not has_chosen:
        raise BadRow(preference_fault(names))


def _refuse_masks(row: Row, is_plain: bool) -> None:
    for name in row.filled(Meaning.MASK):
        value = row.fields[name]
        # `labels` beside a text are often its classes.
        is_mask = str(IGNORE) in str(value) or (not is_plain and _FLAGS.fullmatch(str(value)))
        if name != "labels" or is_mask:
            raise BadRow(
                f"it has {name!r}, whose values have no place in a text that is tokenized anew. "
                "Mark each turn with 'train', or to read the row's own ids, pass --column "
                f"input_ids. {or_ignore(name)}"
            )
    for name in row.filled(Meaning.MASKED_SPEAKERS) + row.filled(Meaning.ONLY_LAST):
        raise BadRow(f"it has {name!r}, which only a chat can have. {or_ignore(name)}")


def _refuse_loose_context(names: list[str], row: Row, sample: Text | Chat) -> None:
    """An answer must not be learned without what it rests on. A copy does no harm."""
    for name in names:
        if _is_copy(row.fields[name], _prompts(sample)):
            continue
        place = "in this kind of row"
        if name == "documents" and isinstance(sample, Chat):
            place = "in this chat template"
        raise BadRow(
            f"it has {name!r}, which has no place {place}, so the answer would be learned "
            f"without it. Write it into the prompt. {or_ignore(name)}"
        )


def _prompts(sample: Text | Chat) -> list[str]:
    if isinstance(sample, Text):
        return [sample.text[: sample.prompt or None]]
    return [turn.message[CONTENT] for turn in sample.turns if not turn.is_assistant]


def _is_copy(value: Any, prompts: list[str]) -> bool:
    if isinstance(value, list):
        return all(_is_copy(item, prompts) for item in value)
    text = value.get("text") if isinstance(value, dict) else value
    return isinstance(text, str) and any(holds_copy(prompt, text) for prompt in prompts)
