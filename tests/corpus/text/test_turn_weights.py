"""A row's and a turn's weight reach the right tokens."""

from itertools import groupby

import pytest
from support.corpora import write_jsonl
from support.tiny_tokenizer import assistant, save_tokenizer, user
from transformers import AutoTokenizer

from packprep import CorpusError, PackedReader, PlanConfig, make_plan

CHAT = [user("Hi"), assistant("One", weight=0.5), user("More"), assistant("Two")]


def weighed(row, **settings):
    """The runs of targets, each with its weight."""
    folder = save_tokenizer("tiny")
    make_plan(
        write_jsonl("rows.jsonl", [row]),
        "plan",
        PlanConfig(seq_len=256, tokenizer=folder, **settings),
    )
    batch = max(PackedReader("plan")[0], key=lambda batch: batch.loss_mask.sum())
    decode = AutoTokenizer.from_pretrained(folder).decode
    slots = zip(batch.labels.tolist(), batch.loss_weights.tolist(), strict=True)
    runs = groupby(slots, lambda slot: slot[1])
    return [(decode([label for label, _ in run]), weight) for weight, run in runs if weight]


def test_the_two_multiply():
    assert weighed({"messages": CHAT, "Sample Weight": "3"}) == [
        ("One<|end|>", 1.5),
        ("Two<|end|>", 3),
    ]


def test_under_a_template_that_marks_turns():
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}\n\n{% endfor %}"
    )
    found = weighed({"messages": CHAT}, chat_template=template)
    assert [(text.strip(), weight) for text, weight in found] == [
        ("One<|end|>", 0.5),
        ("Two<|end|>", 1),
    ]


def test_where_every_token_is_a_target():
    found = weighed({"messages": CHAT}, targets="all")
    assert [weight for _, weight in found] == [1, 0.5, 1]
    assert found[1][0] == "One<|end|>"


def test_a_users_turn_is_switched_on_by_its_weight():
    found = weighed({"messages": [user("Hi") | {"loss_scale": 2}, assistant("One")]})
    assert found == [("Hi<|end|>", 2), ("One<|end|>", 1)]


def test_plain_text_with_its_eos():
    assert weighed({"text": "Hello there", "weight": 0.25})[0][1] == 0.25


@pytest.mark.parametrize(
    "turn, message",
    [
        (assistant("One", train=0.5), "can only turn training on or off"),
        (assistant([{"type": "text", "text": "One", "weight": 0.5}]), "on or off"),
        (assistant("One", weight=0.5, loss_weight=2), "which differ"),
    ],
)
def test_what_is_refused(turn, message):
    with pytest.raises(CorpusError, match=message):
        weighed({"messages": [user("Hi"), turn]})
