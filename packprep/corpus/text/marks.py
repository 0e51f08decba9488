"""The marks that say whether a row, a turn or some of a turn's text is to be learned."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

from packprep.corpus.keys import IMAGE_KEYS, Meaning, Place, keys, or_ignore
from packprep.corpus.text.cells import BadRow, as_fields, as_list, is_absent, one_of, quoted

Span = tuple[int, int]  # of characters; the stop is not part of it

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}  # as tables spell a switch
# A row's weight times a turn's then fits float32.
_LEAST_WEIGHT = 1e-15
_MOST_WEIGHT = 1e6
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class Stretch:
    """Some characters of a turn's content or reasoning."""

    start: int
    stop: int
    is_on: bool | None  # None follows the turn


def as_number(value: Any) -> float | None:
    """A boolean or a number, also as a table spells one. None for anything else."""
    if isinstance(value, str):
        word = value.strip().lower()
        value = _WORDS.get(word, word.replace(",", "."))
    elif not isinstance(value, Number):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError, TypeError):
        return None


def as_switch(value: Any, name: str, what: str) -> bool:
    number = as_number(value)
    if number not in (0, 1):
        raise BadRow(
            f"{what} has the {name} {quoted(value)}, and that can only turn training on or off. "
            f"Make it 0 or 1. {or_ignore(name)}"
        )
    return number == 1


def take_weight(fields: dict[str, Any], place: Place, what: str) -> float:
    """The weight in `fields`, or 1. One that is no mere switch becomes a switch that is on."""
    found = {}
    for name in keys(place, Meaning.WEIGHT):
        number = 0 if is_absent(fields.get(name)) else as_number(fields[name])
        if number == 0:
            continue
        if number is None or not _LEAST_WEIGHT <= number <= _MOST_WEIGHT:
            raise BadRow(
                f"{what} has the {name} {quoted(fields[name])}. A weight is 0, or a number from "
                f"{_LEAST_WEIGHT:g} to {_MOST_WEIGHT:g}: correct it. {or_ignore(name)}"
            )
        if number != 1:
            refuse_thousands(fields[name], name, what)
        found[name] = number
        fields[name] = 1
    _require_equal(found, what)
    return next(iter(found.values()), 1.0)


def refuse_thousands(value: Any, name: str, what: str) -> None:
    if isinstance(value, str) and _THOUSANDS.fullmatch(value.strip().removeprefix("-")):
        raise BadRow(
            f"{what} has the {name} {quoted(value)}, whose comma may mark thousands or "
            "decimals. Write it with no comma."
        )


def _require_equal(found: Mapping[str, object], what: str) -> None:
    if len(set(found.values())) > 1:
        names = " and ".join(map(repr, found))
        raise BadRow(f"{what} has both {names}, which differ. Keep one, or pass --ignore-key.")


def take_switch(fields: dict[str, Any], place: Place, what: str) -> bool | None:
    """Remove the on/off marks from `fields`, and return what they say. None if there is none."""
    found = {}
    for name in keys(place, Meaning.SWITCH):
        if name in fields and not _is_attribute(name, fields[name]):
            value = fields.pop(name)
            if not is_absent(value):
                found[name] = as_switch(value, name, what)
    for name in keys(place, Meaning.INVERTED_SWITCH):
        value = fields.pop(name, None)
        if not is_absent(value):
            found[name] = not as_switch(value, name, what)
    _require_equal(found, what)
    return next(iter(found.values()), None)


def _is_attribute(name: str, value: Any) -> bool:
    """NeMo's turns have a `label` such as "quality:4", which is no switch."""
    return name == "label" and as_number(value) is None


def take_spans(
    fields: dict[str, Any], meaning: Meaning, size: int, what: str
) -> list[Stretch] | None:
    """Remove axolotl's spans from `fields`, and return stretches that cover the whole text.

    As in axolotl, both offsets are part of a span. Text is trained on if it is in a true span and
    in no false one.
    """
    names = keys(Place.TURN, meaning)
    has_no_spans = any(fields.get(name) in ([], "[]") for name in names)
    given = one_of(fields, names, what)
    if given is None and not has_no_spans:
        return None
    spans: dict[bool, list[Span]] = {True: [], False: []}
    for item in as_list(given, f"the spans of {what}"):
        span = as_fields(item, f"a span of {what}")
        first: Any = span.get("begin_offset")
        last: Any = span.get("end_offset")
        are_whole = all(type(end) in (int, float) and end % 1 == 0 for end in (first, last))
        if not are_whole or not 0 <= first <= last <= size:
            raise BadRow(
                f"{what} has a span from {quoted(first)} to {quoted(last)}, and its text has "
                f"{size:,} characters. Give a begin_offset and an end_offset within the text."
            )
        is_on = take_switch(span, Place.PART, f"a span of {what}")
        if is_on is None:
            raise BadRow(f"a span of {what} has no 'train'. Add it.")
        # An end that is one too far can only mean the end of the text.
        spans[is_on].append((int(first), min(int(last) + 1, size)))
    trained = subtract(spans[True], spans[False])
    stretches = [Stretch(*span, True) for span in trained]
    return stretches + [Stretch(*span, False) for span in subtract([(0, size)], trained)]


def subtract(spans: list[Span], holes: list[Span]) -> list[Span]:
    """What is left of the spans, in order. [(0, 9)] less [(2, 4)] is [(0, 2), (4, 9)]."""
    # Walk along all the edges, and count the spans and the holes that are open.
    edges = [(start, 1, 0) for start, _ in spans] + [(stop, -1, 0) for _, stop in spans]
    edges += [(start, 0, 1) for start, _ in holes] + [(stop, 0, -1) for _, stop in holes]
    left: list[Span] = []
    open_spans = open_holes = before = 0
    for position, span_change, hole_change in sorted(edges):
        if open_spans > 0 and open_holes == 0 and position > before:
            left.append((before, position))
        open_spans += span_change
        open_holes += hole_change
        before = position
    return left


def refuse_unsupported(fields: Mapping[str, Any], place: Place, what: str) -> None:
    """Refuse the keys that have no meaning in a plan, whatever is beside them."""
    for name in filled(fields, place, Meaning.MEDIA):
        raise BadRow(f"{what} has {name!r}. {media_remedy(name, place)} {or_ignore(name)}")
    for name in filled(fields, place, Meaning.OTHER_RULE):
        raise BadRow(
            f"{what} has {name!r}, which sets the targets by a rule that packprep does not follow. "
            f"Mark turns with 'train', or token ids with 'loss_mask'. {or_ignore(name)}"
        )


def media_remedy(name: str, place: Place = Place.ROW) -> str:
    if "audio" in name or "video" in name or name == "input_features":
        return "Audio and video cannot be packed."
    if name.removeprefix("input_") not in IMAGE_KEYS:
        return "Only text and images can be packed, and images only from their files."
    if place in (Place.TURN, Place.PART):
        return "With --processor, an image is a part of its own, or in the row's 'images'."
    return "To plan text with images, pass --processor in place of --tokenizer."


def refuse_verdict(fields: Mapping[str, Any], place: Place, may_be_class: bool) -> None:
    """Where the label `may_be_class`, as beside a film review, 0 is no verdict."""
    for name in filled(fields, place, Meaning.VERDICT):
        value = fields[name]
        is_false = str(value).strip().lower() == "false"
        if is_false or (as_number(value) in (0, -1) and not (may_be_class and name == "label")):
            raise BadRow(
                f"its {name!r} is {quoted(value)}, which marks an answer to avoid, as in KTO, and "
                "here it would be taught as a good one. Give every row a prompt, a completion and "
                "a label of true or false. " + or_ignore(name)
            )


def preference_fault(names: list[str], may_ignore: bool = True) -> str:
    better = next((name for name in names if name.startswith(("chosen", "preferred"))), None)
    remedy = "Give it both 'chosen' and 'rejected', or one answer, and leave --column out."
    if better:
        remedy += f" To train on the better answer alone, pass --column {better}."
    return (
        f"it has {' and '.join(map(repr, names))}, so it is a preference row, but it is not read "
        f"as a pair. {remedy} {or_ignore(*names) if may_ignore else ''}"
    ).rstrip()


def filled(fields: Mapping[str, Any], place: Place, meaning: Meaning) -> list[str]:
    """The keys of this meaning that have a value."""
    present = (name for name in keys(place, meaning) if name in fields)
    return [name for name in present if not is_absent(fields[name]) and fields[name] != "[]"]
