"""A row of text as its branches: a pair, a list of completions, or a chat's answers in turn.

Each answer is read as if `--column` had named it, so all that holds for a sample holds for it.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from packprep.branches import LABEL
from packprep.bundles.table import MAX_BRANCHES
from packprep.corpus.bundling import NO_KEY, Key, RowValues
from packprep.corpus.keys import PAIRS, Meaning, Place, key_of, keys, or_ignore
from packprep.corpus.reading import PLAIN, Reading
from packprep.corpus.text.branch_values import as_verdict, bundle_key, read_values, value_columns
from packprep.corpus.text.cells import BadRow, as_list, is_absent
from packprep.corpus.text.messages import Chat, listed_messages
from packprep.corpus.text.row_checks import weight_of
from packprep.corpus.text.row_kinds import COMPLETION, Text, read_sample
from packprep.corpus.text.rows import KINDS, Columns, Row, Rules, find_columns, is_answered

PAIR = "preference pair"
LIST = "list of completions"

_VERDICTS = keys(Place.ROW, Meaning.VERDICT)


class Branch(NamedTuple):
    sample: Text | Chat
    weight: float


@dataclass(frozen=True)
class RowBranches:
    kind: str
    branches: list[Branch]
    values: RowValues = field(default_factory=dict)
    key: Key = NO_KEY
    is_judged: bool = False  # in TRL's spelling, where all that follows the prompt is the answer


class _Columns(NamedTuple):
    """By the row's own names."""

    pairs: list[tuple[str, str]]
    listed: str | None
    values: list[str]
    key: str | None
    only_text: Columns | None  # if no other column could matter


@lru_cache(maxsize=1024)
def _columns(names: tuple[str, ...], rules: Rules) -> _Columns:
    named = {key_of(name): name for name in names if key_of(name) not in rules.ignored}
    pairs = [(named[a], named[b]) for a, b in PAIRS if a in named and b in named]
    has_sample = any(kind in named and is_answered(kind, list(named)) for kind in KINDS)
    listed = named.get("completions") or (None if has_sample else named.get("responses"))
    if rules.column:
        pairs = []
        listed = listed if listed and key_of(listed) == key_of(rules.column) else None
    key = named.get(key_of(rules.bundle_by)) if rules.bundle_by else None
    is_single = not (pairs or listed or rules.bundle_by or rules.names_answer)
    only_text = _only_text(names, rules) if is_single else None
    return _Columns(pairs, listed, value_columns(named.values()), key, only_text)


def _only_text(names: tuple[str, ...], rules: Rules) -> Columns | None:
    with suppress(BadRow):
        columns = find_columns(names, rules)
        if list(columns.wanted) == ["text"]:
            return columns
    return None


def wanted_columns(names: Sequence[str], rules: Rules) -> list[str]:
    """Those of a file's columns that `read_branches` may need."""
    columns = _columns(tuple(names), rules)
    answer = columns.pairs[0][1] if columns.pairs else columns.listed
    as_answer = replace(rules, column=answer) if answer else rules
    wanted = set(find_columns(tuple(names), as_answer).wanted.values())
    if rules.bundle_by and not columns.key:
        raise BadRow(f"no column {rules.bundle_by!r}. Correct --bundle-by.")
    if answer:  # beside rows of other kinds
        answers = {name for kind, after in KINDS.items() for name in (kind, *after)}
        wanted.update(name for name in names if key_of(name) in answers - rules.ignored)
    if answer or columns.key or not set(map(key_of, wanted)).isdisjoint(_VERDICTS):
        wanted.update(columns.values)
    return [name for name in names if name in wanted or name == columns.key]


def read_branches(given: dict[str, Any], rules: Rules, reading: Reading) -> RowBranches:
    columns = _columns(tuple(given), rules)
    if columns.only_text:  # as in most of pretraining, where the rest would outlast the tokenizer
        name = columns.only_text.wanted["text"]
        if given[name] and type(given[name]) is str:
            reading.used.add(name)
            reading.unused.update(columns.only_text.unused)
            reading.ignored.update(columns.only_text.ignored)
            return RowBranches(PLAIN, [Branch(Text(given[name]), 1.0)])
    pair = next((pair for pair in columns.pairs if _is_pair(given, pair)), None)
    if pair:
        read = _read_pair(given, pair, rules, reading)
    elif columns.listed and not is_absent(given[columns.listed]):
        read = _read_list(given, columns.listed, rules, reading)
    else:
        read = _read_one(given, rules, reading)
    if rules.bundle_by and read.branches[0].sample != Text(""):
        read = replace(read, key=bundle_key(given.get(columns.key or ""), rules.bundle_by))
        reading.used.add(columns.key or "")
    if columns.values and (read.values or read.kind == LIST or rules.bundle_by):
        values = read_values(given, columns.values, len(read.branches), bool(pair), reading.used)
        read = replace(read, values=read.values | values)
    return _by_turn(read, rules) if rules.is_by_turn else read


def _is_pair(given: dict[str, Any], pair: tuple[str, str]) -> bool:
    better, worse = pair
    has_better = not is_absent(given[better]) and key_of(better) != "messages"
    return has_better or not is_absent(given[worse])


def _read_one(given: dict[str, Any], rules: Rules, reading: Reading) -> RowBranches:
    row = Row(given, rules, reading)
    kind, sample = read_sample(row)
    verdict = None if kind == PLAIN else _take_verdict(row)
    branches = [Branch(sample, weight_of(row, sample, kind))]
    row.note_columns()
    if verdict is None:
        return RowBranches(kind, branches)
    is_in_doubt = kind != COMPLETION and isinstance(sample, Chat) and _trained(sample)[1:]
    if not verdict and is_in_doubt and rules.turns is None:
        raise BadRow(
            "its false label may be of the last answer, or of all the chat's answers. Pass "
            "--turns last or --turns all."
        )
    return RowBranches(kind, branches, {LABEL: [verdict]}, is_judged=kind == COMPLETION)


def _take_verdict(row: Row) -> float | None:
    found = {name: as_verdict(row.fields[name]) for name in row.filled(Meaning.VERDICT)}
    verdicts = {name: verdict for name, verdict in found.items() if verdict is not None}
    if len(set(verdicts.values())) > 1:
        raise BadRow(f"it has both {' and '.join(map(repr, verdicts))}, which differ. Keep one.")
    for name in verdicts:
        del row.fields[name]
    return next(iter(verdicts.values()), None)


def _read_answer(given: dict[str, Any], column: str, rules: Rules, reading: Reading) -> Branch:
    row = Row(given, replace(rules, column=column), reading)
    if is_absent(given[column]):
        raise BadRow(f"{column!r} is empty. Fill it in, or remove the row.")
    kind, sample = read_sample(row)
    for name in row.filled(Meaning.VERDICT):
        if as_verdict(row.fields[name]) is not None:
            raise BadRow(f"its {name!r} may be of any of its answers. {or_ignore(name)}")
    branch = Branch(sample, weight_of(row, sample, kind))
    row.note_columns()
    return branch


def _read_pair(
    given: dict[str, Any], pair: tuple[str, str], rules: Rules, reading: Reading
) -> RowBranches:
    better, worse = pair
    reading.used.update(pair)
    if key_of(better) == "messages":
        given = _with_own_column(given, better, keeps_prompt=key_of(worse) != "rejected_messages")
        better = "chosen"
    branches = [_read_answer(given, name, rules, reading) for name in (better, worse)]
    if key_of(pair[0]) == "messages":
        reading.used.discard("chosen")
        reading.unused.discard("chosen")
    first, second = (branch.sample for branch in branches)
    if type(first) is not type(second):
        raise BadRow(f"only one of {pair[0]!r} and {worse!r} is messages. Give both one form.")
    if not rules.trains_all:
        samples = _without_common_start(first, second)
        branches = [Branch(s, branch.weight) for s, branch in zip(samples, branches, strict=True)]
    return RowBranches(PAIR, branches, {LABEL: [1.0, 0.0]}, is_judged=True)


def _with_own_column(given: dict[str, Any], name: str, keeps_prompt: bool) -> dict[str, Any]:
    """Move the better answer from the end of the messages to `chosen`."""
    messages = listed_messages(given[name], repr(name))
    if keeps_prompt:
        return given | {name: messages[:-1], "chosen": messages[-1:]}
    return given | {name: None, "chosen": messages}


def _without_common_start(first: Any, second: Any) -> Sequence[Text | Chat]:
    """Where a pair gives no prompt, it is what both answers begin with, as in TRL."""
    if isinstance(first, Chat):
        pairs = zip(first.messages[:-1], second.messages[:-1], strict=False)
        count = next((n for n, (a, b) in enumerate(pairs) if a != b), None)
        count = min(len(first.turns), len(second.turns)) - 1 if count is None else count
        prompt = [replace(turn, by_default=False) for turn in first.turns[:count]]
        other = [replace(turn, by_default=False) for turn in second.turns[:count]]
        return [
            replace(first, turns=prompt + first.turns[count:]),
            replace(second, turns=other + second.turns[count:]),
        ]
    if first.prompt or second.prompt:
        return first, second
    starts = [first.text[:-1], second.text[:-1]]
    common = os.path.commonprefix(starts).removesuffix(" ")  # noqa: RUF071 (these are no paths)
    return replace(first, prompt=len(common)), replace(second, prompt=len(common))


def _read_list(given: dict[str, Any], name: str, rules: Rules, reading: Reading) -> RowBranches:
    for other in given:
        if key_of(other) == "labels" and "labels" not in rules.ignored and given[other]:
            raise BadRow(
                f"with {other!r} beside it, {name!r} may be the steps of one answer, as for a "
                f"process reward model, or several answers. If it is answers, name their values "
                f"'rewards'. {or_ignore(other)}"
            )
    answers = as_list(given[name], repr(name))
    if not 0 < len(answers) <= MAX_BRANCHES:
        raise BadRow(f"{name!r} has {len(answers):,} answers. Give it 1 to {MAX_BRANCHES:,}.")
    rows = (given | {name: answer} for answer in answers)
    return RowBranches(LIST, [_read_answer(row, name, rules, reading) for row in rows])


def _trained(chat: Chat) -> list[int]:
    return [number for number in chat.answers if chat.turns[number].is_trained]


def _by_turn(read: RowBranches, rules: Rules) -> RowBranches:
    """Each branch that a chat becomes has that chat's values."""
    branches = []
    origins = []
    for number, (sample, weight) in enumerate(read.branches):
        samples = _ending_at_answers(sample, rules) if isinstance(sample, Chat) else [sample]
        branches += [Branch(one, weight) for one in samples]
        origins += [number] * len(samples)
    if read.kind == PAIR and len(branches) > 2:
        raise BadRow("an answer of this pair has several turns. Pass --turns last or --turns all.")
    values = {name: [known[at] for at in origins] for name, known in read.values.items()}
    return replace(read, branches=branches, values=values)


def _ending_at_answers(chat: Chat, rules: Rules) -> Sequence[Text | Chat]:
    """For each answer, or for the last, the chat up to there, with only that answer as a target."""
    if any(turn.is_trained and not turn.is_assistant for turn in chat.turns):
        raise BadRow(
            f"it trains on a turn that is not the assistant's, and --turns {rules.turns} would "
            "not. Remove that turn's mark, or pass --turns all."
        )
    answers = _trained(chat)[-1:] if rules.turns == "last" else _trained(chat)
    context = [replace(turn, mark=False, stretches={}, weight=1.0) for turn in chat.turns]
    return [replace(chat, turns=[*context[:at], chat.turns[at]]) for at in answers] or [chat]
