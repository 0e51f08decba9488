"""Marks on turns, parts and spans: the targets are exactly the text that is marked."""

import json
import random

import pytest
from support.corpora import ROW_WRITERS
from support.shown import show_file, show_row, targets
from support.tiny_tokenizer import assistant, call, chatml, save_tokenizer, system, user

from packprep.corpus.keys import Meaning, Place, keys

END = "<|end|>"
TURN_SWITCHES = [
    *("weight", "train", "training", "trainable", "loss", "loss_weight", "loss_scale"),
    *("loss_mask", "step_loss_mask", "has_loss", "train_on", "label", "masked"),
]
SPAN_KEYS = ["train_detail", "training_detail", "train_details"]
IN_BLOCKS = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% generation %}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tiny"))


def part(text, **marks):
    return {"type": "text", "text": text, **marks}


def span(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


def test_the_property_test_has_every_spelling():
    switches = keys(Place.TURN, Meaning.SWITCH) + keys(Place.TURN, Meaning.INVERTED_SWITCH)
    assert sorted(TURN_SWITCHES) == sorted(switches)
    assert sorted(SPAN_KEYS) == sorted(keys(Place.TURN, Meaning.SPANS))


def random_switch(rng, is_on):
    name = rng.choice(TURN_SWITCHES)
    value = is_on != (name == "masked")
    spelled = rng.choice([value, int(value), float(value), str(value), str(int(value))])
    return {rng.choice([name, name.upper()]): spelled}


def random_turn(rng, role, by_default):
    """A message, and its words, each with whether it is to be learned. Words repeat on purpose."""
    words = [
        " " + rng.choice(["yes", "Paris", "é😀", "user", "is"]) for _ in range(rng.randint(1, 4))
    ]
    message = {"role": role, "content": "".join(words)}
    mark = rng.choice([None, None, True, False])
    if mark is not None:
        message |= random_switch(rng, mark)
    follows = by_default if mark is None else mark
    marks = [follows] * len(words)
    way = rng.choice(["whole", "parts", "spans"])
    if way == "parts":
        given = [rng.choice([None, True, False]) for _ in words]
        message["content"] = [
            {"type": "text", rng.choice(["text", "value", "content"]): word}
            | ({} if is_on is None else random_switch(rng, is_on))
            for word, is_on in zip(words, given, strict=True)
        ]
        marks = [follows if is_on is None else is_on for is_on in given]
    if way == "spans":
        given = [rng.choice([None, True, False]) for _ in words]
        starts = [len("".join(words[:number])) for number in range(len(words))]
        spans = [
            span(start, start + len(word) - 1, is_on)
            for start, word, is_on in zip(starts, words, given, strict=True)
            if is_on is not None
        ]
        rng.shuffle(spans)
        message[rng.choice(SPAN_KEYS)] = rng.choice([spans, json.dumps(spans)])
        marks = list(map(bool, given))
    if mark is False:
        marks = [False] * len(words)
    return message, list(zip(words, marks, strict=True))


def random_chat(rng, trains_all):
    """A row, and the oracle's text: the chat written out turn by turn."""
    messages, pieces = [], []
    for role in ["user", "assistant"] * rng.randint(1, 3):
        message, words = random_turn(rng, role, trains_all or role == "assistant")
        is_trained = any(is_on for _, is_on in words)
        pieces += [
            (f"<|start|>{role}\n", trains_all),
            *words,
            (END, is_trained),
            ("\n", trains_all),
        ]
        if rng.random() < 0.3:
            message["from"] = {"user": "human", "assistant": "gpt"}[message.pop("role")]
            message["value"] = message.pop("content")
        messages.append(message)
    text = "".join(f"⟦{text}⟧" if is_on else text for text, is_on in pieces)
    return {"messages": messages}, text.replace("⟧⟦", "")


@pytest.mark.parametrize("mode", ["assistant", "all"])
@pytest.mark.parametrize("template", [chatml(), IN_BLOCKS])
def test_random_marks_give_exactly_the_marked_text(tiny, template, mode):
    rng = random.Random(12)
    for _ in range(300):
        row, expected = random_chat(rng, mode == "all")
        assert show_row(tiny, row, chat_template=template, targets=mode) == expected, row


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv", "data.parquet", "dataset"])
def test_marks_survive_every_format(tiny, name):
    """A table gives each turn and each part the keys of all the others, as nulls."""
    question = user([part("Q")])
    answers = [
        assistant([part("No", train=False), part(" yes")]),
        assistant([part("No")], training=False),
        assistant([part("No yes")], train_detail=[span(2, 5, True)]),
    ]
    ROW_WRITERS[name](name, [{"messages": [question, answer]} for answer in answers])
    shown = show_file(name, tokenizer=tiny)
    assert list(map(targets, shown)) == [[" yes" + END], [], [" yes" + END]]


def test_a_space_before_a_word_that_is_off_does_not_train_it(tiny):
    answer = assistant(
        [part("The "), part("answer", train=False), part("!")]
    )  # " answer" is a token
    assert targets(show_row(tiny, {"messages": [user("Q"), answer]})) == ["The", "!" + END]


def test_marks_are_placed_where_a_template_trims_and_rewrites(tiny):
    body = (
        "{% if '</think>' in m.content %}{{ '<think>\\n' + m.content.split('</think>')[0]"
        ".split('<think>')[-1].strip() + '\\n</think>\\n\\n' }}{% endif %}"
        "{% if m.reasoning_content %}{{ '<why>' + m.reasoning_content + '</why>' }}{% endif %}"
        "{{ m.content.split('</think>')[-1] | trim }}"
    )
    cases = [
        (assistant([part("\n No", weight=0), part(" yes \n")]), [" yes" + END]),
        (assistant([part("<think>No</think>", weight=0), part("yes")]), ["yes" + END]),
        (
            assistant([part("<think>Hm</think>"), part("No", weight=0)]),
            ["<think>\nHm\n</think>\n\n", END],
        ),
        (
            assistant("yes", reasoning_content=[part("No", train=False), part(" hm")]),
            ["<why>", " hm</why>yes" + END],
        ),
        (
            assistant("yes", reasoning="No hm", reasoning_training_detail=[span(2, 4, True)]),
            ["<why>", " hm</why>yes" + END],
        ),
        (
            assistant([{"type": "reasoning", "value": "No", "train": 0}, {"value": "yes"}]),
            ["<why>", "</why>yes" + END],
        ),
    ]
    for answer, expected in cases:
        row = {"messages": [user("Q"), answer]}
        assert targets(show_row(tiny, row, chat_template=chatml(body))) == expected
    row = {"messages": [user("Q"), assistant([part("No", weight=0), part(" yes")])]}
    assert "cannot be placed" in show_row(
        tiny, row, chat_template=chatml("{{ m.content | replace(' ', '  ') }}")
    )


def test_marks_of_a_whole_row(tiny):
    chat = [system("S"), user("A"), assistant("B"), user("C"), assistant("D")]
    cases = [
        ({"messages": chat, "weight": 1}, ["B" + END, "D" + END]),
        ({"messages": chat, "weight": 0}, []),
        ({"text": "A", "train": "False"}, []),
        ({"prompt": "A", "completion": "B", "loss_weight": 0.0}, []),
        ({"messages": chat, "only_last": True}, ["D" + END]),
        ({"messages": chat, "mask": "User"}, ["B" + END, "D" + END]),
        ({"messages": chat, "mask": "Assistant"}, ["A" + END, "C" + END]),
        (
            {"prompt": [*chat[1:2], assistant("B", train=True), user("C")], "completion": "D"},
            ["B" + END, "D" + END],
        ),
        ({"segments": [{"label": False, "text": "A"}, {"label": True, "text": " B"}]}, [" B</s>"]),
        ({"segments": [{"label": True, "text": "A"}, {"label": False, "text": " B"}]}, ["A"]),
    ]
    for row, expected in cases:
        assert targets(show_row(tiny, row)) == expected, row


def test_calls_in_messages_of_their_own_join_the_turn(tiny):
    def called(city, **marks):
        return {
            "role": "tool_call",
            "content": json.dumps(call({"city": city})["function"]),
            **marks,
        }

    written = '<call>{"name": "weather", "arguments": {"city": "%s"}}</call>'
    result = {"role": "tool_response", "content": "Wet"}
    messages = [user("Q"), assistant("Wait."), called("A"), called("B"), result, assistant("Ok")]
    first = "Wait." + written % "A" + written % "B" + END
    assert targets(show_row(tiny, {"messages": messages})) == [first, "Ok" + END]
    messages = [user("Q"), assistant("No.", loss=False), called("A")]
    assert targets(show_row(tiny, {"messages": messages})) == [written % "A" + END]
    messages = [user("Q"), assistant("Yes."), called("A", loss=False)]
    assert "marked otherwise" in show_row(tiny, {"messages": messages})


@pytest.mark.parametrize(
    "answer, cause",
    [
        (assistant("abc", loss_weight=-0.5), "the loss_weight -0.5"),
        (assistant("abc", weight="1,500"), "may mark thousands or decimals"),
        (assistant("abc", weight=2e9), "--ignore-key weight"),
        (assistant([part("abc", weight=0.3)]), "a part of the content of message 2 has the weight"),
        (assistant("abc", train=True, weight=0), "both 'weight' and 'train', which differ"),
        (assistant("abc", mask=True), "'mask', which sets the targets by a rule"),
        (assistant("abc", train_detail=[span(1, 9, True)]), "from 1 to 9, and its text has 3"),
        (assistant("abc", train_detail=[span(2, 1, True)]), "from 2 to 1"),
        (assistant("abc", train_detail=[span(0, "x", True)]), "from 0 to 'x'"),
        (assistant("abc", train_detail=[span(0, 1, None)]), "has no 'train'"),
        (assistant([part("a", train=1)], train_detail=[span(0, 0, True)]), "both spans and marked"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(tiny, answer, cause):
    assert cause in show_row(tiny, {"messages": [user("Q"), answer]})


def test_ignore_key_reaches_rows_turns_and_parts(tiny):
    answer = assistant([part("A", weight=0.3)], Weight=0)
    row = {"messages": [user("Q"), answer], "WEIGHT": 7}
    assert targets(show_row(tiny, row, ignore_keys="weight")) == ["A" + END]


def test_a_mark_on_a_tool_call(tiny):
    def shown(text, *marks):
        calls = [call({}, **({} if mark is None else {"weight": mark})) for mark in marks]
        return show_row(tiny, {"messages": [user("Q"), assistant(text, tool_calls=calls)]})

    assert targets(shown("", 0, 0)) == []
    assert shown("Wait.", 1) == shown("Wait.", None)
    for row in shown("Wait.", 0), shown("", 0, None):
        assert "marked off, and more that is not" in row


def test_off_wins_where_spans_overlap(tiny):
    answer = assistant("A B C", train_detail=[span(0, 4, True), span(1, 2, False)])
    assert targets(show_row(tiny, {"messages": [user("Q"), answer]})) == ["A", " C" + END]


def test_a_mark_trains_what_a_templates_blocks_leave_out(tiny):
    template = IN_BLOCKS.replace("{% generation %}", "{{ m.reasoning_content }}{% generation %}", 1)
    answer = assistant(" A", reasoning=[part("No", train=False), part(" hm", train=True)])
    row = {"messages": [user("Q"), answer]}
    assert targets(show_row(tiny, row, chat_template=template)) == [" hm A" + END]
