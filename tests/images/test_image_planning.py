"""Two costs in each wave: every piece once, every limit kept, and the time as stated."""

import random
import re
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from support import oracle
from support.corpora import read_table, write_jsonl
from support.replay_checks import ids_by_step
from support.vision import chats, config_of, model_of, save_processor
from torch.utils.flop_counter import FlopCounterMode

from packprep import ConfigError, PackedReader, PlanConfig, inspect_plan, make_plan, make_schedule
from packprep.costs.model import read_model
from packprep.piece_images import PieceImages
from packprep.planner.images.steps import balance_steps
from packprep.report.stats import measure
from packprep.report.tally import Tally
from packprep.settings.run import Run
from packprep.simulation.simulator import simulate


def requests(count, seed):
    """Lengths, and their images. Most have none or one, and a few have many."""
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 1, 2, 6], count, p=[0.4, 0.4, 0.15, 0.05])
    tokens = counts * rng.choice([16, 64, 100], count)
    lengths = tokens + np.clip(rng.lognormal(4, 1, count), 1, 400).astype(int)
    work = tokens * rng.choice([1, 2], count)
    columns = counts.astype(np.int32), tokens.astype(np.int32), work.astype(np.float32)
    return lengths, PieceImages(*columns, np.full(count, "[]", object))


def planned(lengths, images, config, workers=1):
    """By tokens alone, and by both costs."""
    first = make_schedule(lengths, replace(config, max_images_per_pack=None))
    first = replace(first, images=images.take(first.sample_ids))
    return first, balance_steps(first, Run.of(config), workers, config.deals_images)


def plain_time(schedule, images, config):
    total = 0
    for step in oracle.steps_of(schedule):
        model = np.array(
            [[oracle.pack_time([p[3] for p in pack], 1, config) for _, pack in w] for w in step]
        )
        encoder = np.array([[sum(images.work[p[0]] for p in pack) for _, pack in w] for w in step])
        if config.sync == "step":
            total += (model + encoder).sum(axis=0).max()
        else:
            total += model.max(axis=1).sum() + encoder.max(axis=1).sum()
    return total


@pytest.mark.parametrize("seed", range(40))
def test_any_settings_keep_every_piece_and_limit(seed):
    rng = random.Random(seed)
    lengths, images = requests(rng.choice([1, 7, 300]), seed)
    settings = {"dp": rng.choice([1, 2, 5]), "sync": rng.choice([None, "step"]), "seed": seed}
    settings |= rng.choice([{"micro_batches": 1}, {"micro_batches": 3}, {"global_batch_size": 40}])
    settings |= rng.choice([{}, {"pad_multiple": 8}, {"tp": 4, "sequence_parallel": True}])
    settings |= {"max_samples_per_pack": rng.choice([None, None, 1, 4])}
    settings |= rng.choice([{}, {"max_images_per_pack": 6}, {"no_shuffle": True}])
    config = PlanConfig(seq_len=1024, **settings)
    first, schedule = planned(lengths, images, config)
    assert sorted(schedule.sample_ids) == list(range(len(lengths)))
    for step in oracle.steps_of(schedule):
        assert oracle.pieces_in(step)
        assert len(step) == (config.micro_batches or len(step))
        for _, pack in (pack for wave in step for pack in wave):
            padded = [piece[3] for piece in pack]
            assert padded == oracle.padded_lengths([lengths[p[0]] for p in pack], config, 1)
            assert sum(padded) <= 1024
            assert len(pack) <= (config.max_samples_per_pack or 1024)
            assert sum(images.counts[p[0]] for p in pack) <= (config.max_images_per_pack or 1024)
    if not config.deals_images:
        before, after = (
            [sorted(oracle.pieces_in(s)) for s in oracle.steps_of(one)] for one in (first, schedule)
        )
        assert after == before
    time = simulate(schedule, Run.of(config)).steps.sum()
    assert time == pytest.approx(plain_time(schedule, images, config))
    assert oracle.steps_of(planned(lengths, images, config, 2)[1]) == oracle.steps_of(schedule)


@pytest.mark.parametrize("steps", [{"micro_batches": 4}, {"global_batch_size": 256}])
@pytest.mark.parametrize("sync", [None, "step"])
def test_both_costs_are_balanced_within_the_limit_on_drift(steps, sync):
    lengths, images = requests(6000, 0)
    config = PlanConfig(seq_len=2048, dp=8, sync=sync, launch_cost=20, **steps)
    by_tokens, stats = (measure(one, config) for one in planned(lengths, images, config))
    assert stats.time < 0.93 * by_tokens.time
    assert stats.balance > 0.97
    if config.limits_drift:
        assert max(stats.drift, stats.images.drift) < 1
        assert stats.fill > 0.9


@pytest.mark.parametrize("no_shuffle", [False, True])
def test_a_baseline_gives_each_piece_its_own_images(no_shuffle):
    """Where the encoder's work is each piece's length, packs that are full are even in it too."""
    lengths, images = requests(3000, 0)
    images = replace(images, work=lengths.astype(np.float32))
    config = PlanConfig(seq_len=2048, dp=8, crossover=1e9, launch_cost=0, no_shuffle=no_shuffle)
    tally = Tally(Run.of(config))
    tally.add(planned(lengths, images, config)[1])
    assert tally.result().baselines["best_fit"] == pytest.approx(2 * lengths.sum() / 8, rel=0.04)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "smolvlm", "gemma3"])
def test_the_encoders_cost_follows_its_layers_multiplications(kind):
    model = model_of(kind)
    model.set_attn_implementation("eager")
    cost = read_model(config_of(kind).to_dict())
    config = PlanConfig(seq_len=512, processor=save_processor(kind), model=cost, micro_batches=1)
    make_plan(write_jsonl("data.jsonl", chats([3])), "plan", config)
    (batch,) = PackedReader("plan")[0]
    with FlopCounterMode(display=False) as counter:
        model(input_ids=batch.tokens[None], **batch.image_inputs)
    counts = counter.get_flop_counts()
    (layer,) = (
        name for name in counts if "vis" in name and name.endswith(".0") and "merger" not in name
    )
    wanted = sum(counts[layer].values()) / 2 / cost.architecture.token_work
    assert read_table("plan")["image_work"].to_pylist() == [[pytest.approx(wanted, abs=1.5)]]


RUNS = {
    "epochs": {"epochs": 2, "holdout": 4, "max_images_per_pack": 3},
    "blend": {"weights": (3, 1), "total_steps": 9},
    "ramp": {"ramp_up": "1:2"},
    "counted blend": {
        "weights": (3, 1),
        "micro_batches": None,
        "global_batch_size": 8,
        "max_images_per_pack": 3,
    },
    "unpacked": {"scheduler": "unpacked", "loss_mean": "sample"},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_whole_run_with_images(name, cli, small_shards):
    corpus = [write_jsonl(f"{n}.jsonl", chats([0, 1, 3, 1] * 10, n)) for n in range(2)]
    settings = {"seq_len": 300, "dp": 2, "micro_batches": 2} | RUNS[name]
    config = PlanConfig(processor=save_processor("qwen2"), **settings)
    summary = make_plan(corpus, "plan", config)
    cli("verify plan --images")
    figures = inspect_plan("plan").figures
    assert figures["images"]["count"] == sum(
        map(sum, read_table("plan")["image_counts"].to_pylist())
    )
    assert figures["balance"] == pytest.approx(summary.figures["balance"])
    assert sum(figures["time_shares"].values()) == pytest.approx(1)
    assert figures["lower_bound"] <= figures["time"]
    assert "of the simulated work, with a balance of" in cli("inspect plan --html a.html").stdout
    if name == "ramp":
        make_plan(corpus, "next", replace(config, ramp_up=None, after="plan", after_step=3))
        assert sorted(chain(*ids_by_step("next"))) == sorted(chain(*ids_by_step("plan")[3:]))


def test_a_holdout_tells_equal_texts_apart_by_their_images():
    rows = chats([1] * 20)
    write_jsonl("data.jsonl", [rows[0] | {"images": row["images"]} for row in rows])
    make_plan(
        "data.jsonl", "plan", PlanConfig(seq_len=99, processor=save_processor("gemma3"), holdout=3)
    )
    assert sum(map(len, ids_by_step("plan/holdout"))) == 3


def test_a_later_stage_cannot_resize_the_images_that_are_held_out():
    write_jsonl("data.jsonl", chats([1] * 20))
    config = PlanConfig(seq_len=200, processor=save_processor("qwen2"))
    make_plan("data.jsonl", "plan", replace(config, holdout=3))
    with pytest.raises(ConfigError, match="limit on pixels"):
        make_plan("data.jsonl", "next", replace(config, after="plan", after_step=1, max_pixels=300))


def test_a_later_stage_cannot_bring_a_processor_that_resizes_them():
    write_jsonl("data.jsonl", chats([1] * 20))
    config = PlanConfig(seq_len=200, processor=save_processor("qwen2"))
    make_plan("data.jsonl", "plan", replace(config, holdout=3))
    later = replace(config, after="plan", after_step=1, processor="copy")
    shutil.copytree(config.processor, "copy")
    make_plan("data.jsonl", "same", later)

    (path,) = Path("copy").glob("*processor_config.json")
    text, count = re.subn(r'("longest_edge": )\d+', r"\g<1>300", path.read_text())
    assert count
    shutil.copytree("copy", "smaller")
    Path("smaller", path.name).write_text(text)
    with pytest.raises(ConfigError, match="sizes images otherwise"):
        make_plan("data.jsonl", "next", replace(later, processor="smaller"))


def test_a_limit_that_could_not_be_kept_is_refused():
    with pytest.raises(ConfigError, match="Pass --global-batch-size"):
        PlanConfig(seq_len=64, processor="p", max_images_per_pack=2, no_shuffle=True)
