"""`scan` and `plan` say how the corpus was read, and warn of what is likely not meant."""

from importlib.metadata import version
from pathlib import Path

import pytest
from support.corpora import ROW_WRITERS, write_jsonl
from support.tiny_tokenizer import assistant, save_tokenizer, user

from packprep import CorpusError, PlanConfig, inspect_plan, make_plan

CHAT = [user("Q"), assistant("A")]


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv", "data.parquet"])
def test_the_summaries_name_the_kind_the_columns_and_the_targets(name, cli):
    messages = [user("Q") | {"mood": "calm"}, assistant("A")]
    ROW_WRITERS[name](name, [{"ID": 1, "Messages": messages, "system": "S", "weight": 0.5}] * 3)
    flags = f"--tokenizer {save_tokenizer('tiny')} --ignore-key weight"
    lines = [
        "Rows: 3 of chat.",
        "Columns used: Messages, system.",
        "Columns not used: ID.",
        "Keys of turns not used: mood.",
        "Ignored by --ignore-key: weight.",
        f"Tokenized by: fastokens {version('fastokens')}.",
        "Targets: 6 of 63 tokens (9.5%).",
    ]
    scan = f"scan {name} -o store {flags}"
    plans = f"plan {name} -o a --seq-len 64 {flags}", "plan store -o b --seq-len 64"
    for command in scan, scan, *plans:
        result = cli(command)
        assert "\n".join(lines) in result.stdout
        assert "Warning" not in result.stderr


@pytest.mark.parametrize("name", ["data.jsonl", "data.json", "file.arrow"])
def test_the_same_for_token_ids(name, cli):
    row = {"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1], "url": "x", "score": [0.5]}
    ROW_WRITERS[name](name, [row])
    expected = (
        "Rows: 1 of token ids.\nColumns used: input_ids, loss_mask.\n"
        "Columns not used: score, url.\nTargets: 2 of 4 tokens (50.0%)."
    )
    assert expected in cli(f"plan {name} -o plan --seq-len 8").stdout


@pytest.mark.parametrize("command", ["scan a.jsonl -o out", "plan a.jsonl -o out --seq-len 512"])
@pytest.mark.parametrize(
    "row, flags, warning",
    [
        ({"input_ids": [1] * 200, "loss_mask": [0] * 199 + [1]}, "", "Almost nothing is a target"),
        ({"messages": CHAT}, "--tokenizer tiny --targets all", "Everything is a target in 1 chat"),
        ({"messages": [m | {"weight": 1} for m in CHAT]}, "--tokenizer tiny", "the marks on its"),
        ({"input_ids": [1, 2], "messages": CHAT}, "", "Every token is a target, although"),
        ({"input_ids": [1, 2], "weight": [0.5, 2]}, "", "pass --keep-column weight"),
        ({"input_ids": [1, 2]}, "--ignore-key wieght", "--ignore-key wieght had no effect"),
    ],
)
def test_warnings(command, row, flags, warning, cli):
    save_tokenizer("tiny")
    write_jsonl("a.jsonl", [row])
    assert warning in cli(f"{command} {flags}").stderr


def masked(mask):
    return {"input_ids": [7] * len(mask), "loss_mask": list(map(int, mask))}


def test_samples_that_a_cut_leaves_without_a_target_are_counted(cli):
    write_jsonl("a.jsonl", list(map(masked, ["0011", "000001", "000011", "000000", "010000"])))
    output = cli("plan a.jsonl -o plan --seq-len 4 --overlong truncate").stdout
    assert "Found 2 samples with no target." in output  # the second and the fourth
    assert inspect_plan("plan").figures["samples_without_targets"] == 2


@pytest.mark.parametrize(
    "masks, overlong, cause",
    [
        (["000001"], "truncate", "--overlong truncate leaves no target"),
        (["000011", "00"], "drop", "--overlong drop leaves no target"),
        (["000", "100"], "error", "the corpus has no target"),
    ],
)
def test_a_plan_with_no_target_is_refused(masks, overlong, cause):
    write_jsonl("a.jsonl", list(map(masked, masks)))
    with pytest.raises(CorpusError, match=f"^a.jsonl: {cause}"):
        make_plan("a.jsonl", "plan", PlanConfig(seq_len=4, overlong=overlong))
    assert not Path("plan").exists()


def test_a_first_scan_reuses_nothing(cli):
    for name in "a.jsonl", "copy.jsonl":
        write_jsonl(name, [{"input_ids": [1, 2]}])
    line = "scan a.jsonl copy.jsonl -o store --workers 1"
    assert "Read 2 files.\n" in cli(line).stdout
    assert "reused 2 from an earlier scan" in cli(line).stdout
