"""OpenAI and ShareGPT conversations, in the one form that chat templates take."""

import json
from dataclasses import dataclass, field
from typing import Any

from packprep.corpus.cells import (
    BadRow,
    as_fields,
    as_list,
    as_text,
    is_absent,
    one_of,
    parsed,
    quoted,
    without_nulls,
)

Message = dict[str, Any]

ROLES = {
    alias: role
    for role, aliases in {
        "system": "system",
        "developer": "developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt bard bing bot model ai function_call",
        "tool": "tool function function_response observation ipython",
    }.items()
    for alias in aliases.split()
}
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
REASONING = "reasoning_content"
_TOOL_KEYS = ("type", "function", "name", "description", "parameters")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[int]  # which of the messages are targets
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template


def read_chat(context: list[Any], turns: list[Any], tools: list[Any], options: Any) -> Chat:
    """The assistant's messages among `turns` are trained on, but for those of weight 0."""
    # An Arrow struct gives each object the keys of all the others, as nulls. Where that shows in
    # the messages, it has happened to the arguments too. Elsewhere a null argument is meant.
    padded = any(map(_is_padded, context + turns))
    messages, trained = [], []
    for number, given in enumerate(context + turns):
        what = f"message {number + 1}"
        fields = as_fields(given, what)
        weight = one_of(fields, ("weight", "train", "loss"), what)
        messages.append(_message(fields, what, padded))
        if weight not in (None, 0, 1):
            raise BadRow(f"{what} has the weight {quoted(weight)}. A weight is 0 or 1: correct it.")
        if messages[-1]["role"] == "assistant" and weight != 0 and number >= len(context):
            trained.append(number)
    variables = {} if is_absent(options) else parsed(options, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' is {quoted(variables)}, not an object. Correct it.")
    schemas = [without_nulls(_tool(tool), () if padded else ("default",)) for tool in tools]
    return Chat(messages, trained, schemas or None, without_nulls(variables))


def listed_messages(value: Any, what: str) -> list[Any]:
    messages = as_list(value, what)
    only = messages[0] if len(messages) == 1 else None
    if isinstance(only, dict) and only and all(isinstance(v, list) for v in only.values()):
        # A list for each key, as `datasets` stores a Sequence of dicts.
        if len({len(values) for values in only.values()}) > 1:
            raise BadRow(f"the lists in {what} differ in length. Correct them.")
        return [dict(zip(only, each, strict=True)) for each in zip(*only.values(), strict=True)]
    return messages


def refuse_media(fields: dict[str, Any], what: str) -> None:
    for name in MEDIA:
        if name in fields and not is_absent(fields[name]) and fields[name] != "[]":
            raise BadRow(f"{what} has {name!r}, and only text can be packed. Remove it.")


def _is_padded(message: Any) -> bool:
    """Only a table gives a user's message an empty place for tool calls."""
    if not isinstance(message, dict) or len(message) < 3:
        return False
    fields = {str(key).lower(): value for key, value in message.items()}
    role = str(fields.get("role") or fields.get("from")).lower()
    return ROLES.get(role) == "user" and fields.get("tool_calls", ()) is None


def _message(fields: dict[str, Any], what: str, padded: bool) -> Message:
    """Keys that are not known here go to the template as they are."""
    given = one_of(fields, ("role", "from"), what)
    if given is None:
        raise BadRow(f"{what} has no 'role' or 'from'. Add it.")
    alias = str(given).strip().lower()
    if alias not in ROLES:
        raise BadRow(
            f"{what} has the role {quoted(given)}, which may or may not be the assistant. "
            "Use system, user, assistant or tool."
        )
    refuse_media(fields, what)
    role, keys = ROLES[alias], list(fields)
    content = one_of(fields, ("content", "value", "text", "refusal"), what)
    calls = one_of(fields, ("tool_calls", "function_call"), what)
    reasoning = one_of(fields, (REASONING, "thinking", "reasoning"), what)
    if alias == "function_call" and calls is None:
        content, calls = None, content
    if keys == list(fields):
        has = f"it has {quoted(keys)}" if keys else "it is null"
        raise BadRow(f"{what} has no 'content' or 'value' ({has}). Add it.")
    message = {"role": role, "content": _content(content, role, what), **fields}
    if reasoning is not None:
        message[REASONING] = as_text(reasoning, f"the reasoning of {what}")
    if calls := as_list(calls, f"the tool call of {what}"):
        message["tool_calls"] = [_call(call, f"the tool call of {what}", padded) for call in calls]
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"{what} has tool calls or reasoning, but is not the assistant's. Correct it.")
    return message


def _content(content: Any, role: str, what: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not isinstance(content, bytes) and not all(map(_is_part, parts)):
        return json.dumps(content, ensure_ascii=False, default=str)
    return "".join(_part(part, f"the content of {what}") for part in parts)


def _is_part(value: Any) -> bool:
    """As against the data that a tool returned."""
    kind = str(as_fields(value, "a tool's result").get("type")) if isinstance(value, dict) else ""
    return kind.lower().removeprefix("input_").removesuffix("_url") in ("text", *MEDIA)


def _part(part: Any, what: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, what)
    fields = as_fields(part, what)
    kind = str(fields.get("type", "text")).lower()
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise BadRow(
            f"{what} has a part of type {quoted(kind)}, and only text can be packed. Remove it."
        )
    refuse_media(fields, what)
    return as_text(fields.get("refusal" if kind == "refusal" else "text"), f"a part of {what}")


def _call(given: Any, what: str, padded: bool) -> dict[str, Any]:
    """With its arguments as an object, which is what templates expect."""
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


def _tool(given: Any) -> dict[str, Any]:
    tool = parsed(given, "a tool")
    if not isinstance(tool, dict):
        raise BadRow(f"a tool is {quoted(tool)}, not an object. Correct it.")
    tool = {k.lower() if str(k).lower() in _TOOL_KEYS else k: v for k, v in tool.items()}
    if tool.get("function") is not None:
        tool["function"] = _tool(tool["function"])
    if isinstance(tool.get("parameters"), str):
        tool["parameters"] = parsed(tool["parameters"], "'parameters' in a tool")
    return tool
