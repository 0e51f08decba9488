"""A column that changes what is learned is honoured or refused, in every format."""

import json
from pathlib import Path

import pytest
from support import ROOT
from support.corpora import ROW_WRITERS, read_table, write_arrow, write_jsonl
from support.shown import show_file, show_row, targets
from support.tiny_tokenizer import assistant, chatml, save_tokenizer, system, user

from packprep import ConfigError, CorpusError, PlanConfig, make_plan, make_store
from packprep.corpus.keys import Meaning, Place, keys
from packprep.storage import text

END = "<|end|>"
CHAT = [user("Q"), assistant("A")]
PAIR = {"prompt": "Q", "completion": " A"}
FORMATS = ["data.jsonl", "data.json", "data.csv", "data.parquet", "file.arrow", "dataset"]
every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tiny"))


@every_format
@pytest.mark.parametrize(
    "row, key",
    [
        ({"conversations": CHAT, "rejected_response": "B"}, "rejected_response"),
        ({"text": "Q", "image": "a.png"}, "image"),
        ({"text": "Q", "weight": -0.25}, "weight"),
        ({"text": "Q", "loss_mask": [0, 1]}, "loss_mask"),
        ({"text": "Q", "labels": [-100, 7]}, "labels"),
        ({"messages": CHAT, "context": "More"}, "context"),
        ({"messages": CHAT, "documents": [{"text": "A"}]}, "documents"),
        ({"messages": CHAT[:1], "response": "A"}, "response"),
        ({"messages": CHAT, "train_on_inputs": True}, "train_on_inputs"),
        (PAIR | {"system": "S"}, "system"),
        (PAIR | {"question": "Another"}, "question"),
        ({"messages": CHAT, "labels": [False, True]}, "labels"),
        ({"text": "Q", "kto_tag": 0}, "kto_tag"),
    ],
)
def test_a_key_without_a_meaning_is_refused_until_it_is_ignored(tiny, name, row, key):
    ROW_WRITERS[name](name, [row])
    with pytest.raises(CorpusError, match=f"pass --ignore-key {key}"):
        show_file(name, tokenizer=tiny)
    without = {other: value for other, value in row.items() if other != key}
    assert show_file(name, tokenizer=tiny, ignore_keys=[key]) == [show_row(tiny, without)]


def test_no_key_of_the_table_is_passed_over(tiny):
    """With an odd value, each changes the sample or is refused. Some count only in their place."""
    elsewhere = keys(Place.ROW, Meaning.LOOSE_ANSWER) + keys(Place.ROW, Meaning.VERDICT)
    elsewhere += keys(Place.ROW, Meaning.LOOSE_PROMPT)
    plain = show_row(tiny, {"messages": CHAT})
    for key in set(keys(Place.ROW)) - set(elsewhere):
        assert show_row(tiny, {"messages": CHAT, key: "-100"}) != plain, key
    for key in keys(Place.TURN):
        assert show_row(tiny, {"messages": [user("Q"), assistant("A", **{key: "-100"})]}) != plain
    for key in set(keys(Place.IDS)) - {"prompts", *keys(Place.IDS, Meaning.VERDICT)}:
        write_jsonl("a.jsonl", [{"input_ids": [1, 2], key: False if "label" in key else -0.5}])
        with pytest.raises(CorpusError, match=key):
            show_file("a.jsonl")


@pytest.mark.parametrize(
    "more",
    [
        {"label": True, "weight": 1, "image": None, "images": [], "chosen": None},
        {"context": "Q", "input": "", "documents": ["Q"]},
        {"prompt": "Q?", "enable_thinking": False, "id": 7},
    ],
)
def test_keys_that_change_nothing_are_let_through(tiny, more):
    assert show_row(tiny, {"messages": CHAT} | more) == show_row(tiny, {"messages": CHAT})


def test_the_class_of_a_text_is_no_verdict(tiny):
    assert show_row(tiny, {"text": "Bad film", "label": 0, "labels": [3]}) == "⟦Bad film</s>⟧"


@pytest.mark.parametrize("key", ["context", "input"])
def test_the_input_is_part_of_the_prompt(tiny, key):
    assert show_row(tiny, PAIR | {key: "C"}) == "Q\n\nC⟦ A</s>⟧"
    assert show_row(tiny, {"prompt": "Q: C", key: "C", "completion": " A"}) == "Q: C⟦ A</s>⟧"
    assert show_row(tiny, {"prompt": "100?", key: 10, "completion": " A"}) == "100?\n\n10⟦ A</s>⟧"
    as_chat = show_row(tiny, {"messages": [user("Q\n\nC"), assistant("A")]})
    assert show_row(tiny, {"prompt": "Q", key: "C", "completion": CHAT[1:]}) == as_chat


def test_a_named_answer_keeps_its_prompt(tiny):
    history = [user("H"), assistant("I"), user("Q")]
    whole = [*history, assistant("A")]
    only_last = show_row(tiny, {"prompt": history, "completion": CHAT[1:]})
    assert targets(only_last) == ["A" + END]
    cases = [
        ({"prompt": history, "chosen": CHAT[1:]}, only_last),
        ({"prompt": history, "chosen": whole}, only_last),
        ({"conversations": history, "chosen": {"from": "gpt", "value": "A"}}, only_last),
        ({"messages": json.dumps(history), "chosen": json.dumps(CHAT[1])}, only_last),
        ({"prompt": "Q", "chosen": CHAT, "messages": CHAT}, show_row(tiny, {"messages": CHAT})),
        ({"prompt": "Q", "chosen": " A"}, "Q⟦ A</s>⟧"),
        ({"prompt": "Q", "chosen": "Q A"}, "Q⟦Q A</s>⟧"),
        (
            {"system": "S", "question": "Q", "chosen": "A"},
            show_row(tiny, {"messages": [system("S"), *CHAT]}),
        ),
    ]
    for row, expected in cases:
        assert show_row(tiny, row | {"rejected": "B"}, column="chosen") == expected, row
    row = {"prompt": "Q", "chosen": "Q A", "rejected": "Q B"}
    assert show_row(tiny, row, column="chosen") == "Q⟦ A</s>⟧"
    for prompt, answer in ("inputs", "targets"), ("question", "best_answer"):
        assert targets(show_row(tiny, {prompt: "Q", answer: "A"}, column=answer)) == ["A" + END]
        assert "no prompt" in show_row(tiny, {prompt: "", answer: "A"}, column=answer)
    row = {"input": {"messages": history}, "preferred_output": CHAT[1:]}
    assert show_row(tiny, row, column="preferred_output") == only_last
    assert show_row(tiny, PAIR, column="completion") == "Q⟦ A</s>⟧"
    assert show_row(tiny, PAIR, column="completion", ignore_keys="prompt") == "⟦ A</s>⟧"
    assert "a prompt of its own" in show_row(tiny, {"prompt": "X", "chosen": CHAT}, column="chosen")


@every_format
def test_columns_that_the_template_reads_reach_it(tiny, name):
    before = (
        "{% set style = style | default('dry') %}{{ style }}{% set turn = '!' %}{{ turn }}"
        "{% if enable_thinking is false %}/quick{% endif %}"
        "{% for d in documents or [] %}({{ d.text }}){% endfor %}"
    )
    row = {"messages": CHAT, "style": "warm", "turn": "?", "Enable_Thinking": False}
    row["documents"] = [{"title": "T", "text": "Body"}]
    ROW_WRITERS[name](name, [row])
    [shown] = show_file(name, tokenizer=tiny, chat_template=chatml(before=before))
    assert shown == "warm!/quick(Body)" + show_row(tiny, {"messages": CHAT})


def test_a_variable_is_given_once_and_a_document_must_be_written(tiny):
    template = chatml(before="{{ style }}{{ (documents or [])[:1] }}")
    row = {"messages": CHAT, "style": "a", "chat_template_kwargs": {"style": "b"}}
    assert "'style' differs" in show_row(tiny, row, chat_template=template)
    row = {"messages": CHAT, "documents": ["First", "Second"]}
    assert "leaves out document 2" in show_row(tiny, row, chat_template=template)


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"prompt": "Q", "completion": ""}, "'completion' is empty"),
        ({"prompt": "Q", "response": " \n"}, "'response' is empty"),
        ({"prompt": CHAT[:1], "completion": []}, "'completion' is empty"),
        ({"instruction": "Q", "output": None}, "is null"),
        ({"instruction": "Q", "output": float("nan")}, "is empty"),
        ({"messages": [user("Q"), assistant(None) | {"content": ""}]}, "message 2 is empty"),
        ({"messages": [user("Q"), assistant(None)]}, "message 2 has no 'content'"),
        ({"messages": [user("Q"), assistant(" "), *CHAT]}, "message 2 is empty"),
        ({"messages": [user("Q"), assistant("", reasoning="Hm")]}, "message 2 is empty"),
        ({"messages": [user("Q"), assistant("<think>\n\n</think>\n\n")]}, "message 2 is empty"),
        ({"messages": [user("Q"), assistant(END)]}, "an answer is only"),
        ({"prompt": None, "completion": "A"}, "no prompt"),
        ({"prompt": [], "completion": CHAT[1:]}, "no prompt"),
        ({"instruction": " ", "input": "", "output": "A"}, "no prompt"),
        ({"messages": CHAT[1:]}, "no prompt"),
        ({"messages": [*CHAT, user(""), assistant("B")]}, "no prompt"),
    ],
)
def test_a_row_without_an_answer_or_a_prompt_follows_on_error(tiny, row, cause):
    write_jsonl("a.jsonl", [PAIR, row])
    with pytest.raises(CorpusError, match=f"line 2: .*{cause}"):
        show_file("a.jsonl", tokenizer=tiny)
    assert show_file("a.jsonl", tokenizer=tiny, on_error="skip") == ["Q⟦ A</s>⟧", ""]


def test_an_empty_turn_that_is_not_trained_on_may_stay(tiny):
    row = {"messages": [user("Q"), assistant("", weight=0), *CHAT]}
    assert targets(show_row(tiny, row)) == ["A" + END]


IDS = {"input_ids": [5, 6, 7]}


@every_format
@pytest.mark.parametrize("key", ["assistant_mask", "Response_Mask", "loss_weights", "loss_scale"])
def test_masks_under_other_names_are_honoured(name, key):
    ROW_WRITERS[name](name, [IDS | {key: [0, 0, 1]}, IDS | {key: [0, 1, 0]}])
    assert show_file(name) == ["5 6 ⟦7 ⟧", "5 ⟦6 ⟧7 "]
    make_plan(name, "plan", PlanConfig(seq_len=8))
    assert sum(read_table("plan")["loss_tokens"].to_pylist()) == 2
    assert show_file(name, ignore_keys=key) == ["⟦5 6 7 ⟧"] * 2


@every_format
def test_a_row_of_ids_can_be_switched_off(name):
    ROW_WRITERS[name](name, [IDS | {"weight": weight} for weight in (1, 0, 1)])
    assert show_file(name) == ["⟦5 6 7 ⟧", "5 6 7 ", "⟦5 6 7 ⟧"]
    make_plan(name, "plan", PlanConfig(seq_len=8))
    assert sum(read_table("plan")["loss_tokens"].to_pylist()) == 4


@every_format
@pytest.mark.parametrize(
    "key, harmless, value",
    [
        ("keep", [4, 0, 1], [0, 1, 1]),
        ("mask", [True, True, True], [True, False, False]),
        ("label", [5, 6, 7], [-100, 6, 7]),
        ("token_type_ids", [0, 0, 0], [0, 1, 1]),
        ("sample_weight", 1.0, -0.5),
        ("pixel_values", None, [1]),
        ("rejected_input_ids", None, [5, 9]),
        ("prompts", [5, 6], [1, 2]),
        ("prompt_length", None, 2),
        ("prompt_ids", [5, 6], [1, 2]),
    ],
)
def test_what_may_be_a_mask_beside_ids_is_refused(name, key, harmless, value):
    ROW_WRITERS[name](name, [IDS | {key: harmless}, IDS | {key: value}])
    with pytest.raises(
        CorpusError, match=f"(line [2-9]|line 1\\d|row 1|00001-of).*--ignore-key {key}"
    ):
        show_file(name)
    assert show_file(name, on_error="skip") == ["⟦5 6 7 ⟧", ""]
    assert show_file(name, ignore_keys=key) == ["⟦5 6 7 ⟧"] * 2


def test_fractional_weights_of_tokens_are_refused_unless_they_are_kept():
    write_jsonl("a.jsonl", [IDS | {"loss_weights": [0, 0.5, 1]}])
    with pytest.raises(CorpusError, match="--keep-column loss_weights"):
        show_file("a.jsonl")
    assert show_file("a.jsonl", keep_columns="loss_weights") == ["⟦5 6 7 ⟧"]


def test_a_mask_that_only_a_later_row_has_is_never_missed():
    for key in "assistant_mask", "my_mask":
        write_jsonl("a.jsonl", [IDS] * 50 + [IDS | {key: [0, 1, 1]}])
        with pytest.raises(CorpusError, match=f"line 51: .*{key}"):
            show_file("a.jsonl")


def test_the_masks_of_other_ids_are_theirs():
    row = {"chosen_input_ids": [5, 6, 7], "chosen_labels": [-100, 6, 7]}
    row |= {"rejected_input_ids": [5, 8, 0], "rejected_attention_mask": [1, 1, 0]}
    for path in write_jsonl("a.jsonl", [row]), write_arrow("a.arrow", [row]):
        assert show_file(path, column="chosen_input_ids") == ["5 ⟦6 7 ⟧"]


def test_an_index_only_plan_needs_a_store_for_a_mask_under_another_name():
    write_arrow("a.arrow", [IDS | {"assistant_mask": [0, 0, 1]}])
    config = PlanConfig(seq_len=8, index_only=True)
    with pytest.raises(ConfigError, match="masks have the usual names"):
        make_plan("a.arrow", "plan", config)
    make_store("a.arrow", "store")
    make_plan("store", "plan", config)
    assert sum(read_table("plan")["loss_tokens"].to_pylist()) == 1


@pytest.mark.parametrize("block", [10, 2**22])
@pytest.mark.parametrize("neighbour", [IDS, {"input_ids": [5, 6.0, 7], "weight": 1}])
@pytest.mark.parametrize(
    "repeated", ['"id": 1, "id": 2', '"a": {"b": 1, "b": 1}', '"x": [1], "x": [1]']
)
def test_a_repeated_key_is_refused_whatever_is_around_it(block, neighbour, repeated, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", block)
    lines = [json.dumps(IDS), f'{{"input_ids": [1, 2], {repeated}}}', json.dumps(neighbour)]
    Path("a.jsonl").write_text("\n".join(lines))
    with pytest.raises(CorpusError, match=r"line 2: .*a key appears twice"):
        show_file("a.jsonl")


def test_the_manual_lists_every_key():
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("keys", "bundles"))
    assert not [key for place in Place for key in keys(place) if f"`{key}`" not in page]


@every_format
def test_keys_as_people_type_them(tiny, name):
    answers = [assistant("A", lossWeight=0), assistant("B", lossWeight=1)]
    row = {"System Prompt": "S", "messages": [user("Q"), *answers], "Sample-Weight": -0.5}
    ROW_WRITERS[name](name, [row])
    with pytest.raises(CorpusError, match="--ignore-key sample_weight"):
        show_file(name, tokenizer=tiny)
    for spelling in "sample_weight", "Sample-Weight":
        [shown] = show_file(name, tokenizer=tiny, ignore_keys=spelling)
        assert (shown.startswith("<|start|>system\nS"), targets(shown)) == (True, ["B" + END])
    ROW_WRITERS[name](name, [IDS | {"Assistant Mask": [0, 0, 1]}])
    assert show_file(name) == ["5 6 ⟦7 ⟧"]
    ROW_WRITERS[name](name, [IDS | {"Loss Mask": [0, 0, 1]}])
    with pytest.raises(CorpusError, match="looks like a mask"):
        show_file(name)


def test_targets_all_needs_no_prompt(tiny):
    assert show_row(tiny, {"prompt": "", "completion": "A"}, targets="all") == "⟦A</s>⟧"
    shown = show_row(tiny, {"messages": CHAT[1:]}, targets="all")
    assert shown == f"⟦<|start|>assistant\nA{END}\n⟧"


def test_a_prompts_length_passes_beside_a_mask():
    write_jsonl("a.jsonl", [IDS | {"prompt_length": 2, "loss_mask": [0, 0, 1], "prompts": "Q"}])
    assert show_file("a.jsonl") == ["5 6 ⟦7 ⟧"]
