"""OpenAI and ShareGPT conversations, in the one form that chat templates take."""

from dataclasses import dataclass, field, replace
from typing import Any

from packprep.corpus.keys import Meaning, Place, keys
from packprep.corpus.text.cells import BadRow, as_list, is_absent, one_of, quoted
from packprep.corpus.text.contents import KeyReader, MarkedText, read_call
from packprep.corpus.text.marks import (
    Stretch,
    refuse_unsupported,
    take_spans,
    take_switch,
    take_weight,
)

Message = dict[str, Any]

ROLES = {
    alias: role
    for role, aliases in {
        "system": "system",
        "developer": "developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt bard bing bot model ai function_call tool_call",
        "tool": "tool function function_response tool_response observation observations ipython",
        "environment": "environment",  # a tool's result, where the template has no such role
    }.items()
    for alias in aliases.split()
}
RESULT_ROLES = "tool", "environment"
CONTENT = "content"
REASONING = "reasoning_content"
CALL = "tool_calls"
IMAGE = "<image>"  # with a processor, where a content has one
_PLAIN_KEYS = {"role", CONTENT}
_SHAREGPT_KEYS = {"from", "value"}


@dataclass(frozen=True)
class Turn:
    message: Message
    speaker: str  # the role, as the row spells it
    mark: bool | None = None
    # By CONTENT or REASONING, for a text that has marks. They cover all of it.
    stretches: dict[str, list[Stretch]] = field(default_factory=dict)
    by_default: bool = False  # whether it is trained on where no mark says otherwise
    weight: float = 1.0

    @property
    def is_assistant(self) -> bool:
        return bool(self.message["role"] == "assistant")

    @property
    def is_on(self) -> bool:
        """Whether it is trained on, in those parts that have no mark."""
        return self.by_default if self.mark is None else self.mark

    @property
    def is_trained(self) -> bool:
        """Whether any of it is. A turn that is marked off is off, whatever its parts say."""
        if self.mark is False or not self.stretches:
            return self.is_on
        has_unmarked = self.has_calls or any(
            self.message.get(name) and name not in self.stretches for name in (CONTENT, REASONING)
        )
        return (self.is_on and has_unmarked) or any(stretch.is_on for _, stretch in self.settled())

    @property
    def has_calls(self) -> bool:
        names = CALL, *keys(Place.TURN, Meaning.PAYLOAD)
        return any(not is_absent(self.message.get(name)) for name in names)

    def settled(self) -> list[tuple[str, Stretch]]:
        """Every stretch of its texts that is not empty, each either on or off."""
        found = []
        for name in CONTENT, REASONING:
            whole = [Stretch(0, len(self.message.get(name, "")), None)]
            for stretch in self.stretches.get(name, whole):
                follows = stretch.is_on is None or self.mark is False
                if stretch.start < stretch.stop:
                    found.append((name, replace(stretch, is_on=self.is_on) if follows else stretch))
        return found


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    @property
    def answers(self) -> list[int]:
        """The numbers of the assistant's turns."""
        return [number for number, turn in enumerate(self.turns) if turn.is_assistant]


def read_turns(listed: list[Any], reader: KeyReader, padded: bool, first: int = 1) -> list[Turn]:
    """`first` is the number that errors give the first message."""
    turns: list[Turn] = []
    for number, given in enumerate(listed, first):
        turn = _plain_turn(given) or _read_turn(given, reader, padded, f"message {number}")
        # ms-swift gives each call a message of its own, and the model writes them in one turn.
        if turn.speaker == "tool_call" and turns and turns[-1].is_assistant:
            turn = _joined(turns.pop(), turn, f"message {number}")
        turns.append(turn)
    return turns


def listed_messages(value: Any, what: str) -> list[Any]:
    messages = as_list(value, what)
    only = messages[0] if len(messages) == 1 else None
    if isinstance(only, dict) and only and all(isinstance(v, list) for v in only.values()):
        # A list for each key, as `datasets` stores a Sequence of dicts.
        if len({len(values) for values in only.values()}) > 1:
            raise BadRow(f"the lists in {what} differ in length. Correct them.")
        return [dict(zip(only, each, strict=True)) for each in zip(*only.values(), strict=True)]
    return messages


def is_padded(message: Any) -> bool:
    """Whether a table gave each object the keys of all the others, as nulls.

    Only a table gives a user's message an empty place for tool calls. Then the calls' arguments
    are padded too. Elsewhere a null argument is meant.
    """
    if not isinstance(message, dict) or len(message) <= len(_PLAIN_KEYS):
        return False
    fields = {str(key).lower(): value for key, value in message.items()}
    role = str(fields.get("role") or fields.get("from")).lower()
    return ROLES.get(role) == "user" and fields.get(CALL, ()) is None


def _plain_turn(given: Any) -> Turn | None:
    """Most messages have only a role and a string, and need none of the other work."""
    if type(given) is not dict:
        return None
    if given.keys() == _PLAIN_KEYS and type(given[CONTENT]) is str:
        is_plain = given["role"] in ("user", "assistant", "system")
        return Turn(given, given["role"]) if is_plain else None
    if given.keys() == _SHAREGPT_KEYS and type(given["value"]) is str:
        speaker = given["from"]
        if speaker in ("human", "gpt", "system"):
            return Turn({"role": ROLES[speaker], CONTENT: given["value"]}, speaker)
    return None


def _read_turn(given: Any, reader: KeyReader, padded: bool, what: str) -> Turn:
    """Keys that are not known here go to the template as they are."""
    fields = reader.fields(given, what)
    speaker = _take_speaker(fields, what)
    role = ROLES[speaker]
    refuse_unsupported(fields, Place.TURN, what)
    weight = take_weight(fields, Place.TURN, what)
    mark = take_switch(fields, Place.TURN, what)
    names = list(fields)
    said = one_of(fields, (CONTENT, "value", "text", "refusal"), what)
    called = one_of(fields, (CALL, "function_call"), what)
    thought = one_of(fields, (REASONING, "thinking", "reasoning"), what)
    took_nothing = names == list(fields)
    if took_nothing and fields.keys().isdisjoint(keys(Place.TURN, Meaning.PAYLOAD)):
        has = f"it has {quoted(names)}" if names else "it is null"
        raise BadRow(f"{what} has no 'content' or 'value' ({has}). Add it.")
    if speaker in ("function_call", "tool_call") and called is None:
        called = said
        said = None

    content = reader.content(said, role in RESULT_ROLES, f"the content of {what}")
    reasoning = reader.content(thought, False, f"the reasoning of {what}")
    thoughts = [
        text for text in (content.reasoning, reasoning.reasoning, reasoning.said) if text.parts
    ]
    if len(thoughts) > 1 or reasoning.calls:
        raise BadRow(f"{what} has its reasoning in several forms. Keep one.")
    texts = {CONTENT: content.said, REASONING: thoughts[0] if thoughts else MarkedText()}
    stretches = _take_stretches(fields, texts, what)

    message = {"role": role, CONTENT: content.said.text, **fields}
    if texts[REASONING].text:
        message[REASONING] = texts[REASONING].text
    calls = [*content.calls, *as_list(called, f"the tool call of {what}")]
    if calls:
        message[CALL] = [read_call(call, f"the tool call of {what}", padded) for call in calls]
    if role != "assistant" and (calls or REASONING in message):
        raise BadRow(f"{what} has tool calls or reasoning, but is not the assistant's. Correct it.")
    turn = Turn(message, speaker, mark, stretches, weight=weight)
    if not calls:
        return turn
    marks = [_take_call_mark(call, reader, what) for call in message[CALL]]
    return _with_call_marks(turn, [*content.call_marks, *marks[len(content.calls) :]], what)


def _take_call_mark(call: dict[str, Any], reader: KeyReader, what: str) -> bool | None:
    for name in reader.ignored.intersection(call):
        del call[name]
    return take_switch(call, Place.PART, f"the tool call of {what}")


def _with_call_marks(turn: Turn, marks: list[bool | None], what: str) -> Turn:
    """A call has no place of its own in a turn, so its mark must be able to stand for the turn."""
    if turn.mark is False or set(marks) == {None}:
        return turn
    has_text = bool(turn.message[CONTENT]) or REASONING in turn.message
    if set(marks) == {False} and not has_text:
        return replace(turn, mark=False)
    if False in marks:
        raise BadRow(
            f"{what} has a tool call that is marked off, and more that is not. Mark the whole "
            "turn, or give the call a turn of its own."
        )
    return turn if has_text else replace(turn, mark=True)


def _take_speaker(fields: dict[str, Any], what: str) -> str:
    given = one_of(fields, ("role", "from"), what)
    if given is None:
        raise BadRow(f"{what} has no 'role' or 'from'. Add it.")
    speaker = str(given).strip().lower().replace("-", "_")
    if speaker not in ROLES:
        raise BadRow(
            f"{what} has the role {quoted(given)}, which may or may not be the assistant. "
            "Use system, user, assistant or tool."
        )
    return speaker


def _take_stretches(
    fields: dict[str, Any], texts: dict[str, MarkedText], what: str
) -> dict[str, list[Stretch]]:
    stretches = {}
    for name, meaning in (CONTENT, Meaning.SPANS), (REASONING, Meaning.REASONING_SPANS):
        spans = take_spans(fields, meaning, len(texts[name].text), what)
        has_marked_parts = any(stretch.is_on is not None for stretch in texts[name].stretches)
        if spans and has_marked_parts:
            raise BadRow(f"{what} has both spans and marked parts. Keep one of the two.")
        if spans or has_marked_parts:
            stretches[name] = spans or texts[name].stretches
    return stretches


def _joined(before: Turn, call: Turn, what: str) -> Turn:
    """One turn, with the call after whatever the turn before it holds."""
    calls = [*before.message.get(CALL, ()), *call.message.get(CALL, ())]
    message = call.message | before.message | {CALL: calls}
    if call.message[CONTENT] or REASONING in call.message:
        raise BadRow(f"{what} is a tool_call that also has text. Make it an assistant's message.")
    if (before.mark is False) == (call.mark is False) and before.weight == call.weight:
        return replace(before, message=message)
    if before.mark is not False or before.has_calls:
        raise BadRow(
            f"{what} is a tool call that is marked otherwise than the turn that it belongs to. "
            "Give the two the same mark."
        )
    # The turn before is off, and the call is not.
    off = {name: [stretch] for name, stretch in replace(before, stretches={}).settled()}
    return Turn(message, before.speaker, call.mark, off, weight=call.weight)
