"""Pairs, labelled rows and lists of completions, in the spellings and files that people have."""

import math
from pathlib import Path

import pytest
import trl
from support.bundles import branches_of
from support.corpora import ROW_WRITERS, write_csv, write_jsonl
from support.shown import show_file, targets
from support.tiny_tokenizer import assistant, call, save_tokenizer, schema, system, tool, user

from packprep import CorpusError, PackedReader, PlanConfig, make_plan
from packprep.plan.stored import Plan

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ASKED = [user("Hi"), assistant("Hello"), user("A planet?")]
GOOD, BAD = assistant("Mars."), assistant("The Moon.")
HEAD = (
    "<|start|>user\nHi<|end|>\n<|start|>assistant\nHello<|end|>\n<|start|>user\nA planet?<|end|>\n"
)
AS_CHATS = [f"{HEAD}<|start|>assistant\n⟦{text}<|end|>\n⟧" for text in ("Mars.", "The Moon.")]
AS_TEXTS = ["A planet:⟦ Mars.</s>⟧", "A planet:⟦ The Moon.</s>⟧"]


def sharegpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}[message["role"]],
        "value": message["content"],
    }


CHAT_PAIRS = {
    "trl": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "trl without a prompt": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "ultrafeedback": {"prompt": "A planet?", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "sharegpt": {
        "conversations": list(map(sharegpt, ASKED)),
        "chosen": sharegpt(GOOD),
        "rejected": sharegpt(BAD),
    },
    "openai": {
        "input": {"messages": ASKED},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "ms-swift": {"messages": [*ASKED, GOOD], "rejected_response": "The Moon."},
    "plain answers": {"messages": ASKED, "chosen": "Mars.", "rejected": "The Moon."},
    "other case": {"Prompt": ASKED, "Chosen": [GOOD], "REJECTED ": [BAD]},
}
TEXT_PAIRS = {
    "text": {"prompt": "A planet:", "chosen": " Mars.", "rejected": " The Moon."},
    "text without a prompt": {"chosen": "A planet: Mars.", "rejected": "A planet: The Moon."},
}


@pytest.fixture
def tokenizer():
    return save_tokenizer("tokenizer")


def planned(path, **settings):
    """Each branch's tokens and labels, and its values."""
    config = PlanConfig(seq_len=512, global_batch_size=99, no_shuffle=True, **settings)
    make_plan(path, "plan", config, force=True)
    found = {}
    for batch in PackedReader("plan")[0]:
        for at, (name, (tokens, labels, _)) in enumerate(branches_of(batch).items()):
            values = {key: float(known[at]) for key, known in batch.branch_values.items()}
            found[name] = tokens, labels, {k: v for k, v in values.items() if not math.isnan(v)}
    return dict(sorted(found.items()))


def values_of(path, **settings):
    return {name: values for name, (*_, values) in planned(path, **settings).items()}


@pytest.mark.parametrize("name", CHAT_PAIRS | TEXT_PAIRS)
@pytest.mark.parametrize("file", ROW_WRITERS)
def test_every_spelling_of_a_pair_gives_the_same_branches(name, file, tokenizer):
    path = ROW_WRITERS[file](file, [(CHAT_PAIRS | TEXT_PAIRS)[name]] * 2)
    assert (
        show_file(path, tokenizer=tokenizer) == (AS_CHATS if name in CHAT_PAIRS else AS_TEXTS) * 2
    )


ID_PAIRS = {
    "whole": {
        "chosen_input_ids": [1, 2, 3],
        "chosen_labels": [-100, -100, 3],
        "rejected_input_ids": [1, 2, 4, 5],
        "rejected_labels": [-100, -100, 4, 5],
    },
    "trl": {"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]},
    "older trl": {
        "prompt_input_ids": [1, 2],
        "chosen_input_ids": [3],
        "rejected_input_ids": [4, 5],
    },
    "with the prompt twice": {
        "prompt_input_ids": [1, 2],
        "chosen_input_ids": [1, 2, 3],
        "rejected_input_ids": [1, 2, 4, 5],
    },
    "padded": {
        "chosen_input_ids": [1, 2, 3, 0],
        "chosen_attention_mask": [1, 1, 1, 0],
        "chosen_loss_mask": [0, 0, 1, 0],
        "rejected_input_ids": [1, 2, 4, 5],
        "rejected_attention_mask": [1, 1, 1, 1],
        "rejected_loss_mask": [0, 0, 1, 1],
    },
}


@pytest.mark.parametrize("name", ID_PAIRS)
@pytest.mark.parametrize("file", ROW_WRITERS)
def test_every_spelling_of_token_ids_gives_the_same_branches(name, file):
    chosen = [1, 2, 3], [-100, 3, -100], {"label": 1}
    rejected = [1, 2, 4, 5], [-100, 4, 5, -100], {"label": 0}
    found = planned(ROW_WRITERS[file](file, [ID_PAIRS[name]] * 7))
    assert found == {(n, side): [chosen, rejected][side] for n in range(7) for side in (0, 1)}


@pytest.mark.parametrize("file", ROW_WRITERS)
def test_whole_sequences_without_labels_are_all_targets(file):
    rows = [{"chosen_input_ids": [1, 2, n], "rejected_input_ids": [1] * n} for n in range(2, 14)]
    found = planned(ROW_WRITERS[file](file, rows), share_prefixes=True)
    sides = [row[name] for row in rows for name in row]
    assert [one[:2] for one in found.values()] == [(ids, [*ids[1:], -100]) for ids in sides]


@pytest.mark.parametrize("row", [TEXT_PAIRS["text"], ID_PAIRS["trl"]])
@pytest.mark.parametrize("file", ["data.jsonl", "data.csv", "file.arrow"])
def test_a_pairs_values_travel_with_its_branches(row, file, tokenizer):
    row = row | {"score_chosen": 8, "score_rejected": 2.5, "margin": 1, "ref_chosen_logps": -3}
    found = values_of(ROW_WRITERS[file](file, [row]), tokenizer=tokenizer)
    assert found[0, 0] == {"label": 1, "score": 8, "margin": 1, "ref_logps": -3}
    assert found[0, 1] == {"label": 0, "score": 2.5, "margin": 1}


@pytest.mark.parametrize("key", ["label", "kto_tag"])
@pytest.mark.parametrize("row", [{"input_ids": [1, 2]}, {"messages": ASKED[:2]}])
@pytest.mark.parametrize("file", ROW_WRITERS)
def test_a_false_label_is_kept_in_every_format(key, row, file, tokenizer):
    path = ROW_WRITERS[file](file, [row | {key: True}, row | {key: False}])
    assert values_of(path, tokenizer=tokenizer) == {(0, 0): {"label": 1}, (1, 0): {"label": 0}}


@pytest.mark.parametrize("spelled", [(True, False), (1, 0), ("TRUE", "false")])
@pytest.mark.parametrize("write", [write_jsonl, write_csv])
def test_labelled_rows_are_bundles_of_one(spelled, write, tokenizer):
    rows = [{"prompt": "A:", "completion": " b", "label": label} for label in spelled]
    path = write("data.csv" if write is write_csv else "data.jsonl", rows)
    assert values_of(path, tokenizer=tokenizer) == {(0, 0): {"label": 1}, (1, 0): {"label": 0}}


def test_a_list_of_completions_is_one_bundle(tokenizer):
    row = {"prompt": "A planet:", "completions": [" Mars.", " The Moon."], "rewards": [1, -0.5]}
    path = write_jsonl("data.jsonl", [row])
    assert show_file(path, tokenizer=tokenizer) == AS_TEXTS
    assert values_of(path, tokenizer=tokenizer) == {(0, 0): {"reward": 1}, (0, 1): {"reward": -0.5}}


def test_rows_are_joined_across_files_and_formats(tokenizer):
    Path("data").mkdir()
    rows = [{"task": n % 2, "prompt": "A:", "completion": " b", "advantage": n} for n in range(5)]
    write_jsonl("data/a.jsonl", rows[:3])
    write_csv("data/b.csv", rows[3:])
    found = values_of("data", tokenizer=tokenizer, bundle_by="task")
    assert found == {(n % 2, n // 2): {"advantage": n} for n in range(5)}


def test_keys_that_differ_only_in_bracketed_numbers_stay_apart():
    rows = [{"task": task, "input_ids": [1, 2]} for task in ("a[1]", "a[2]", [3], [4], "a[1]")]
    found = planned(write_jsonl("data.jsonl", rows), bundle_by="task")
    assert list(found) == [(0, 0), (0, 1), (1, 0), (2, 0), (3, 0)]


def test_a_value_that_some_branches_lack_is_reported(cli):
    rows = [{"task": 1, "input_ids": [1, 2], "reward": reward} for reward in (1, None)]
    write_jsonl("data.jsonl", rows)
    said = cli("plan data.jsonl -o plan --seq-len 8 --bundle-by task").stdout
    assert "Some branches have no number for reward" in said


def test_pairs_beside_flat_rows(tokenizer):
    path = write_jsonl("data.jsonl", [{"text": "Plain."}, TEXT_PAIRS["text"]])
    assert list(planned(path, tokenizer=tokenizer)) == [(0, 0), (1, 0), (1, 1)]
    assert not Plan("plan").manifest.bundles.are_pairs


PAIR = TEXT_PAIRS["text"]
BAD_ROWS = [
    (PAIR | {"rejected": None}, "'rejected' is empty"),
    (PAIR | {"chosen": [GOOD]}, "only one of 'chosen' and 'rejected' is messages"),
    (PAIR | {"label": False}, "'label' may be of any of its answers"),
    (PAIR | {"rewards": [1, 2, 3]}, "'rewards' has 3 values, and needs 2"),
    (PAIR | {"margin": "wide"}, "not a finite number"),
    (PAIR | {"score_chosen": "n/a"}, "not a finite number"),
    ({"prompt": "A", "completions": []}, "completions"),
    ({"prompt": "A", "completions": ["b", "c"], "labels": [True, False]}, "process reward model"),
    ({"messages": [*ASKED, GOOD], "label": False}, "--turns last or --turns all"),
    (ID_PAIRS["trl"] | {"chosen_ids": []}, "an answer has no tokens"),
    (ID_PAIRS["whole"] | {"rejected_labels": [4]}, "in its rejected"),
]


@pytest.mark.parametrize(("row", "message"), BAD_ROWS)
def test_a_bad_bundle_is_refused_or_skipped_whole(row, message, tokenizer):
    good = next((one for one in ID_PAIRS.values() if one.keys() == row.keys()), PAIR)
    path = write_jsonl("data.jsonl", [good, row, good])
    with pytest.raises(CorpusError, match=f"data.jsonl, line 2: .*{message}"):
        planned(path, tokenizer=tokenizer)
    found = planned(path, tokenizer=tokenizer, on_error="skip")
    assert list(found) == [(0, 0), (0, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize("row", [{"input_ids": [1, 2]}, {"text": "A"}])
def test_a_row_without_its_key_is_refused(row, tokenizer):
    path = write_jsonl("data.jsonl", [row | {"task": 1}, row])
    with pytest.raises(CorpusError, match="line 2: it has no value for --bundle-by task"):
        planned(path, tokenizer=tokenizer, bundle_by="task")


def thinking(number, **more):
    return assistant(f"Answer {number}.", reasoning_content=f"Thought {number}.", **more)


THOUGHTFUL = [system("Be brief."), user("One?"), thinking(1), user("Two?"), thinking(2)]


def real_template(name):
    text = (TEMPLATES / f"{name}.jinja").read_text()
    end = "<|im_end|>" if name.startswith("qwen") else "<｜end▁of▁sentence｜>"  # noqa: RUF001
    return save_tokenizer(
        "tokenizer", text, change=lambda rust: rust.add_special_tokens([end]), eos_token=end
    )


REASONERS = sorted(
    path.stem
    for path in TEMPLATES.glob("*.jinja")
    if path.stem.startswith(("qwen3", "deepseek_r1"))
    and "<think>" in path.read_text()
    and path.stem != "qwen3_5_nothink_training"  # its generation blocks leave reasoning out
)


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("is_inline", [False, True])
def test_each_turn_has_its_own_reasoning_and_no_other_target(name, is_inline):
    messages = THOUGHTFUL
    if is_inline:
        inline = [assistant(f"<think>\nThought {n}.\n</think>\n\nAnswer {n}.") for n in (1, 2)]
        messages = [*THOUGHTFUL[:2], inline[0], user("Two?"), inline[1]]
    path = write_jsonl("data.jsonl", [{"messages": messages}])
    first, second = show_file(path, tokenizer=real_template(name), turns="each")
    for number, text in (1, first), (2, second):
        (target,) = targets(text)
        assert f"Thought {number}.\n</think>\n\nAnswer {number}.<" in target
        assert text.replace("⟦", "").count(f"<think>\nThought {number}") == 1
    if name in ("qwen3", "deepseek_r1_distill"):  # some of the others keep earlier reasoning
        assert "Thought 1" not in second
    assert "Two?" not in first
    assert show_file(path, tokenizer="tokenizer", turns="last") == [second]


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3"])
@pytest.mark.parametrize("content", ["", None])
def test_each_turn_of_an_agent_trains_its_call(name, content):
    calling = assistant(content, tool_calls=[call({"city": "Rome"})])
    row = {"messages": [user("Weather?"), calling, tool("Sunny"), GOOD], "tools": [schema()]}
    settings = {} if name == "qwen3" else {"ignore_keys": ["tools"]}  # theirs write no schemas
    path = write_jsonl("data.jsonl", [row])
    first, second = show_file(path, tokenizer=real_template(name), turns="each", **settings)
    assert "Rome" in "".join(targets(first))
    assert "Mars." in targets(second)[0]
    assert "Sunny" in second.partition("⟦")[0]


def test_a_turn_that_is_marked_off_gets_no_branch(tokenizer):
    path = write_jsonl("data.jsonl", [{"messages": [user("A"), BAD | {"weight": 0}, *ASKED, GOOD]}])
    found = show_file(path, tokenizer=tokenizer, turns="each")
    assert list(map(targets, found)) == [["Hello<|end|>"], ["Mars.<|end|>"]]


@pytest.mark.parametrize(("name", "status"), [("qwen3", 0), ("deepseek_r1_distill", 1)])
def test_without_the_flag_a_template_that_rewrites_history_names_it(name, status, cli):
    write_jsonl("data.jsonl", [{"messages": THOUGHTFUL}])
    line = f"plan data.jsonl --tokenizer {real_template(name)} --seq-len 512 --micro-batches 1"
    said = cli(f"{line} -o plan", status).output
    assert "--turns each" in said
    assert "reasoning" in said
    assert "--turns each" not in cli(f"{line} -o each --turns each").output


def test_show_draws_a_tree_and_inspect_gives_the_saving(tokenizer, cli):
    row = {"prompt": "Say:", "completions": ["abcd", "x", "abxy"], "rewards": [1, 2, 3]}
    write_jsonl("data.jsonl", [row])
    flags = "--seq-len 64 --micro-batches 1 --share-prefixes"
    cli(f"plan data.jsonl --tokenizer {tokenizer} -o plan {flags}")
    assert cli("show plan").stdout.split("--- ")[1].splitlines() == [
        "sample 0: 3 branches, 16 tokens, 12 targets; sharing saves 8 tokens",
        "+- branches 0-2",
        "   | Say:",
        "   +- branches 0, 2",
        "      | ⟦ab⟧",
        "      +- branch 0: reward 1",
        "         | ⟦cd</s>⟧",
        "      +- branch 2: reward 3",
        "         | ⟦xy</s>⟧",
        "   +- branch 1: reward 2",
        "      | ⟦x</s>⟧",
    ]
    assert "saves 8 of 24 tokens" in cli("inspect plan").stdout
    assert '"tokens_saved": 8' in cli("inspect plan --json").stdout
