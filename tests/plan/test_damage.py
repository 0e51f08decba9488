"""Plans and states that are damaged, or that were edited and given a matching checksum."""

import json
import os
import random
from pathlib import Path

import pytest
from fuzz import manifest as manifests
from fuzz import state as states
from fuzz.campaign import damage
from support.corpora import masked_rows, write_arrow

from packprep import CorpusError, PackedReader, PackprepError, PlanConfig, PlanError, make_plan
from packprep.plan.stored import Plan
from packprep.plan.verify import verify_plan

MANIFEST = Path("plan/manifest.json")


@pytest.fixture
def fields(small_shards):
    config = PlanConfig(seq_len=64, dp=2, micro_batches=2)
    make_plan(write_arrow("data.arrow", masked_rows(150, 60)), "plan", config)
    return json.loads(MANIFEST.read_text())


def replay(**arguments):
    steps = PackedReader("plan", dp_rank=1, prefetch=0, **arguments)
    return [(step.loss_scale, [b.labels[~b.padding_mask].tolist() for b in step]) for step in steps]


def test_damaged_manifests_and_states_are_read_or_refused():
    rng = random.Random(0)
    seeds = [json.loads(path.read_text()) for path in manifests.STORED]
    for _ in range(500):
        text = bytearray(json.dumps(seed := rng.choice(seeds)).encode())
        text[rng.randrange(len(text))] = rng.randrange(256)
        choices = rng.randbytes(rng.choice([3, 3, 6]))
        manifests.check(damage(seed, choices), bytes(text))
        states.check(damage(states.CURRENT, choices), b"")


def test_no_edited_manifest_changes_what_a_trainer_gets(fields):
    right, rng, refused = replay(), random.Random(0), 0
    for _ in range(300):
        MANIFEST.write_bytes(manifests.signed(damage(fields, rng.randbytes(3))))
        try:
            assert replay() == right
        except PackprepError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    "path, value, message",
    [
        ("shards.0.name", "../../0123456789abcdef-0.arrow", "not the name of a shard"),
        ("shards.0.name", "/0123456789abcdef-0.arrow", "not the name of a shard"),
        ("shards.0.steps", 2.0, "steps cannot be 2.0"),
        ("shards", [], "do not hold every step"),
        ("format_version", True, "not a version"),
        ("format_version", 4, "Upgrade packprep"),
        ("plan_id", "../x", "not a hash"),
        ("token_type", "object", "token_type"),
        ("peak_pieces", 10**12, "peak_pieces"),
        ("peak_pieces", 1, "does not allow for its pieces"),
        ("cp_sizes", [2**40], "cp_sizes"),
        ("counts.tokens", 2**62, "counts"),
        ("counts.empty_samples", -1, "negative"),
        ("settings.dp", 4, "cover every rank"),
        ("settings.seq_len", 63, "over the capacity|counts"),
        ("settings.model", "/etc/hostname", "cannot be read"),
        ("sources.0.stored", ["x"], "stored cannot be"),
        ("sources.0.samples", 3, "do not hold every sample"),
        ("groups.0.samples", 3, "do not hold every sample"),
        ("sources.0.path", "a\0b", "path cannot be"),
        ("sources.0.tokens", 2**63, "tokens cannot be"),
        ("largest_token", 2**63, "largest_token cannot be"),
        ("tokenizer", "a\0", "tokenizer cannot be"),
        ("epoch_steps", [True], "epoch_steps cannot be True"),
    ],
)
def test_absurd_values_are_named(path, value, message, fields):
    *parents, last = path.split(".")
    holder = fields
    for key in parents:
        holder = holder[int(key) if key.isdigit() else key]
    holder[last] = value
    MANIFEST.write_bytes(manifests.signed(fields))
    with pytest.raises(PlanError, match=message):
        replay(fixed_shapes=True)


def test_shards_that_changed_places_are_refused(fields):
    first, second = fields["shards"][:2]
    for key in "name", "size", "index_checksum", "packs":
        first[key], second[key] = second[key], first[key]
    MANIFEST.write_bytes(manifests.signed(fields))
    with pytest.raises(PlanError, match="does not hold the steps"):
        replay()


@pytest.mark.parametrize("key", ["path", "stored"])
@pytest.mark.parametrize("place", ["other.arrow", ".", "data.arrow/a/b", "x" * 300])
def test_an_index_only_plan_takes_no_tokens_from_elsewhere(key, place):
    config = PlanConfig(seq_len=64, index_only=True)
    make_plan(write_arrow("data.arrow", masked_rows(9, 60)), "plan", config)
    write_arrow("other.arrow", masked_rows(9, 60, seed=1))
    fields = json.loads(MANIFEST.read_text())
    fields["sources"][0][key] = place
    MANIFEST.write_bytes(manifests.signed(fields))
    with pytest.raises(CorpusError, match="corpus"):
        PackedReader("plan")


def test_a_manifest_that_is_no_file_or_is_huge_is_refused_unread(fields):
    os.truncate(MANIFEST, 2**30)
    with pytest.raises(PlanError, match="the limit is"):
        Plan("plan")
    MANIFEST.unlink()
    os.mkfifo(MANIFEST)
    with pytest.raises(PlanError, match="not a regular file"):
        Plan("plan")


def test_verify_finds_a_change_to_any_byte():
    config = PlanConfig(seq_len=16, micro_batches=2)
    make_plan(write_arrow("data.arrow", masked_rows(4, 12)), "plan", config)
    (shard,) = Path("plan/packs").iterdir()
    data = shard.read_bytes()
    for at in range(0, len(data), 13):
        shard.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(PlanError, match=shard.name):
            verify_plan(Plan("plan"), lambda _: None)


def test_the_steps_before_a_damaged_one_are_still_run():
    rows = [{"input_ids": [number] * 8} for number in range(1000, 1010)]
    config = PlanConfig(seq_len=8, global_batch_size=1, no_shuffle=True)
    make_plan(write_arrow("data.arrow", rows), "plan", config)
    (shard,) = Path("plan/packs").iterdir()
    shard.write_bytes(shard.read_bytes().replace((1006).to_bytes(2, "little") * 8, bytes(16)))
    reader = PackedReader("plan")
    with pytest.raises(PlanError, match=r"step 6.*checksum of its tokens"):
        list(reader)
    assert reader.state_dict()["step"] == 6
