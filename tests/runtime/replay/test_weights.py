"""`batch.loss_weights` and `batch.source_ids`, against the corpus's rows."""

import json
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from support.corpora import masked_rows, write_arrow, write_jsonl
from support.jobs import mesh_groups, run_job

from packprep import (
    ConfigError,
    CorpusError,
    PackedReader,
    PlanConfig,
    make_plan,
    make_store,
    verify_plan,
)

PLAIN = masked_rows(40, 70)
WEIGHTED = [
    row | {"weight": random.Random(n).choice([1, 0, 0.25, 3])} for n, row in enumerate(PLAIN)
]
SPLIT = {"seq_len": 64, "max_sample_len": 24, "overlong": "split"}


def assert_weights(rows, loss_mean, ranks=((0, 0),), **options):
    readers = [PackedReader("plan", dp_rank=dp, cp_rank=cp, **options) for dp, cp in ranks]
    for steps in zip(*readers, strict=True):
        found = defaultdict(list)  # by sample, the weights of its targets
        firsts = Counter()
        for batch in (batch for step in steps for batch in step):
            assert not batch.loss_weights[batch.loss_mask == 0].any()
            for slot in batch.loss_mask.nonzero().flatten():
                piece = batch.piece_ids[slot]
                sample = int(batch.sample_ids[piece])
                found[sample].append(
                    float(batch.loss_weights[slot]) * steps[0].loss_scale / len(ranks)
                )
                firsts[sample, int(batch.sample_offsets[piece] + batch.position_ids[slot])] += 1
        uses = {
            sample: max(n for (own, _), n in firsts.items() if own == sample) for sample in found
        }
        for sample, weights in found.items():
            share = 1 / sum(map(len, found.values()))
            if loss_mean == "sample":
                share = uses[sample] / sum(uses.values()) / len(weights)
            assert weights == pytest.approx([rows[sample].get("weight", 1) * share] * len(weights))


@pytest.mark.parametrize("loss_mean", ["token", "sample"])
@pytest.mark.parametrize(
    "settings",
    [{"micro_batches": 2}, {"global_batch_size": 7}, {"global_batch_size": 150, "total_steps": 2}],
)
def test_rows_of_a_weighted_and_a_plain_source(small_shards, loss_mean, settings):
    corpus = [write_arrow("plain.arrow", PLAIN), write_arrow("weighted.arrow", WEIGHTED)]
    make_plan(corpus, "plan", PlanConfig(**SPLIT, dp=2, cp=2, loss_mean=loss_mean, **settings))
    verify_plan("plan")
    assert_weights(PLAIN + WEIGHTED, loss_mean, [(0, 0), (0, 1), (1, 0), (1, 1)])
    reader = PackedReader("plan", dp_rank=0, fixed_shapes=True)
    assert reader.sources == ["plain.arrow", "weighted.arrow"]
    for batch in reader[-1]:
        assert batch.source_ids.tolist() == [n // 40 for n in batch.sample_ids.tolist()]


def test_on_other_ranks_and_where_the_writer_shuffles(monkeypatch):
    monkeypatch.setattr("packprep.build._seeks_are_cheap", lambda *_: False)
    corpus = [write_jsonl("a.jsonl", WEIGHTED), write_jsonl("b.jsonl", PLAIN)]
    make_plan(corpus, "plan", PlanConfig(**SPLIT, dp=3, loss_mean="sample"))
    assert_weights(WEIGHTED + PLAIN, "sample", dp_size=1, elastic=True)


def test_through_a_store_whose_weights_begin_late_and_beside_a_kept_column(monkeypatch):
    monkeypatch.setattr("packprep.corpus.formats.records.BATCH_ROWS", 8)
    rows = [row | {"scores": row["input_ids"]} for row in PLAIN + WEIGHTED + PLAIN]
    corpus = [write_jsonl("a.jsonl", rows[:100]), write_jsonl("b.jsonl", rows[100:])]
    make_store(corpus, "store", keep_columns=["scores"])
    assert json.loads(Path("store/token-store.json").read_text())["format_version"] == 2
    make_plan("store", "plan", PlanConfig(**SPLIT, index_only=True, loss_mean="sample"))
    assert_weights(rows, "sample")
    for batch in PackedReader("plan")[0]:
        assert batch.extras["scores"].tolist() == batch.labels.clamp(min=0).tolist()


def test_a_plain_plans_weights_are_its_mask():
    make_plan(
        write_jsonl("a.jsonl", [row | {"weight": 1.0} for row in PLAIN]),
        "plan",
        PlanConfig(**SPLIT),
    )
    assert json.loads(Path("plan/manifest.json").read_text())["format_version"] == 2
    batch = PackedReader("plan")[0][0]
    assert torch.equal(batch.loss_weights, batch.loss_mask)
    assert batch.as_hf().keys() - batch.as_hf(labels=False).keys() == {
        "labels",
        "shift_labels",
        "num_items_in_batch",
    }


def test_whatever_would_ignore_them_refuses(cli):
    make_plan(write_jsonl("a.jsonl", WEIGHTED), "plan", PlanConfig(**SPLIT))
    batch = PackedReader("plan")[0][0]
    assert "labels" not in batch.as_hf(labels=False)
    for call in (
        batch.as_hf,
        batch.as_megatron,
        lambda: PackedReader("plan", reroute=True, samples=PLAIN),
    ):
        with pytest.raises(ConfigError, match="weights"):
            call()
    assert "its loss has weights" in cli("export plan -o out --format trl", 1).stderr


@pytest.mark.parametrize("weight", [-1, "nan", 1e9, "heavy"])
def test_a_bad_weight_names_its_row(weight):
    write_jsonl("a.jsonl", [PLAIN[0], PLAIN[1] | {"weight": weight}])
    with pytest.raises(CorpusError, match=r"a\.jsonl, line 2: the row has the weight"):
        make_plan("a.jsonl", "plan", PlanConfig(**SPLIT))


def test_every_way_of_reading_gives_the_same():
    make_plan(
        write_jsonl("a.jsonl", WEIGHTED),
        "plan",
        PlanConfig(**SPLIT, cp=2, tp=2, loss_mean="sample"),
    )
    make_plan(
        write_jsonl("b.jsonl", PLAIN), "plain", PlanConfig(**SPLIT, cp=2, tp=2, loss_mean="sample")
    )
    run_job(4, read_each_way)


def read_each_way(_):
    groups = mesh_groups(cp=2, tp=2)

    def weights(name, **options):
        reader = PackedReader(name, groups=groups, **options)
        return [batch.loss_weights.tolist() for step in reader for batch in step]

    assert weights("plan", reroute=True, broadcast=True) == weights("plan")
    assert weights("plain", reroute=True, samples=PLAIN) == weights("plain")
