"""What a turn holds: a string, or parts with text, reasoning and calls, each with its mark.

Tools and their calls are brought into the form that servers give to chat templates.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from packprep.corpus.keys import Meaning, Place, key_of, keys
from packprep.corpus.reading import Reading
from packprep.corpus.text.cells import (
    BadRow,
    as_fields,
    as_text,
    one_of,
    parsed,
    quoted,
    without_nulls,
)
from packprep.corpus.text.marks import Stretch, media_remedy, refuse_unsupported, take_switch

_TEXT_TYPES = "text", "input_text", "output_text", "refusal"
_REASONING_TYPES = "reasoning", "thinking"
_CALL_TYPES = "tool_call", "tool_use"
_TEXT_KEYS = "text", "value", "content"
_TOOL_KEYS = "type", "function", "name", "description", "parameters"


@dataclass
class MarkedText:
    parts: list[str] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)

    def add(self, text: str, is_on: bool | None) -> None:
        start = self.stretches[-1].stop if self.stretches else 0
        self.parts.append(text)
        self.stretches.append(Stretch(start, start + len(text), is_on))

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass
class Content:
    said: MarkedText = field(default_factory=MarkedText)
    reasoning: MarkedText = field(default_factory=MarkedText)
    calls: list[Any] = field(default_factory=list)
    call_marks: list[bool | None] = field(default_factory=list)


@dataclass(frozen=True)
class KeyReader:
    """Reads the objects inside one row, and notes the keys that it passes over."""

    ignored: frozenset[str]
    reading: Reading

    def fields(self, given: Any, what: str) -> dict[str, Any]:
        fields = as_fields(given, what, key_of)
        for name in self.ignored.intersection(fields):
            del fields[name]
            self.reading.ignored.add(name)
        return fields

    def content(self, given: Any, is_result: bool, what: str) -> Content:
        content = Content()
        if given is None:
            return content
        parts = given if isinstance(given, list) else [given]
        if is_result and not isinstance(given, str | bytes) and not all(map(_is_part, parts)):
            parts = [json.dumps(given, ensure_ascii=False, default=str)]
        for part in parts:
            if isinstance(part, dict):
                self._add_part(content, self.fields(part, what), what)
            else:
                content.said.add(as_text(part, what), None)
        return content

    def _add_part(self, content: Content, fields: dict[str, Any], what: str) -> None:
        kind = str(fields.pop("type", "text")).lower()
        if kind not in (*_TEXT_TYPES, *_REASONING_TYPES, *_CALL_TYPES):
            raise BadRow(f"{what} has a part of type {quoted(kind)}. {media_remedy(kind)}")
        what = f"a part of {what}"
        refuse_unsupported(fields, Place.PART, what)
        is_on = take_switch(fields, Place.PART, what)
        if kind in _CALL_TYPES:
            content.call_marks.append(is_on)
            content.calls.append(fields.get("value", fields))
            return
        names = tuple(dict.fromkeys((*_TEXT_KEYS, kind)))
        if not any(name in fields for name in names):
            raise BadRow(f"{what} has no 'text' or 'value'. Add it.")
        text = one_of(fields, names, what)
        target = content.reasoning if kind in _REASONING_TYPES else content.said
        target.add(as_text("" if text is None else text, what), is_on)
        self.reading.unused_in_turns.update(fields)


def _is_part(value: Any) -> bool:
    """As against the data that a tool returned."""
    if not isinstance(value, dict):
        return False
    kind = str(as_fields(value, "a tool's result").get("type")).lower()
    return kind.removeprefix("input_") in ("text", *keys(Place.PART, Meaning.MEDIA))


def read_tool(given: Any, padded: bool) -> dict[str, Any]:
    """A bare schema is wrapped, as it is when the model is served."""
    tool = without_nulls(_schema(given), () if padded else ("default",))
    is_bare = "name" in tool and "function" not in tool and tool.get("type") in (None, "function")
    if not is_bare or "parameter_definitions" in tool:  # Cohere's templates take these bare
        return tool
    tool.pop("type", None)
    if "input_schema" in tool and "parameters" not in tool:
        tool["parameters"] = tool.pop("input_schema")
    return {"type": "function", "function": tool}


def read_call(given: Any, what: str, padded: bool) -> dict[str, Any]:
    """Templates expect its arguments as an object. If `padded`, a table has added nulls to them."""
    call = as_fields(given, what)
    function = as_fields(call["function"], what) if "function" in call else call
    name = function.pop("name", None)
    if not isinstance(name, str) or not name:
        raise BadRow(f"{what} has no 'name'. Add it.")
    arguments = one_of(function, ("arguments", "parameters", "args", "input"), what) or {}
    arguments = parsed(without_nulls(arguments) if padded else arguments, f"'arguments' in {what}")
    if not isinstance(arguments, dict):
        raise BadRow(f"'arguments' in {what} is {quoted(arguments)}, not an object. Correct it.")
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _schema(given: Any) -> dict[str, Any]:
    tool = parsed(given, "a tool")
    if not isinstance(tool, dict):
        raise BadRow(f"a tool is {quoted(tool)}, not an object. Correct it.")
    tool = {k.lower() if str(k).lower() in _TOOL_KEYS else k: v for k, v in tool.items()}
    if tool.get("function") is not None:
        tool["function"] = _schema(tool["function"])
    if isinstance(tool.get("parameters"), str):
        tool["parameters"] = parsed(tool["parameters"], "'parameters' in a tool")
    return tool
