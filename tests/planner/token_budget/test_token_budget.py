"""What a schedule must be, and how good."""

import dataclasses
import random

import numpy as np
import pytest
from support import oracle
from support.corpora import long_tailed
from support.runs import digest

from packprep import ConfigError, CorpusError, PlanConfig, make_schedule
from packprep.planner.baselines.in_order import in_order_schedule
from packprep.planner.token_budget import filling, packing, search, shuffled
from packprep.settings.run import Run


def random_case(seed):
    rng = random.Random(seed)
    tp = rng.choice([1, 1, 2, 3])
    config = PlanConfig(
        seq_len=rng.choice([97, 128, 250, 1001]) * tp * 2,
        dp=rng.choice([1, 2, 3, 8, 32]),
        cp=rng.choice([1, 1, 2, 3, 4]),
        tp=tp,
        sequence_parallel=tp > 1 and rng.random() < 0.7,
        pad_multiple=rng.choice([1, 1, 8, 16]),
        micro_batches=rng.choice([1, 2, 4, 5]),
        max_samples_per_pack=rng.choice([None, None, 1, 2, 3, 7]),
        max_sample_len=rng.choice([None, None, 61]),
        overlong=rng.choice(["split", "truncate", "drop"]),
        crossover=rng.choice([50, 24576]),
        max_drift=rng.choice([1, 1, 0.05, 3, float("inf")]),
        seed=seed,
    )
    draw = rng.choice(
        [
            lambda: rng.randint(0, config.seq_len + 20),
            lambda: int(rng.lognormvariate(3, 1.5)),
            lambda: rng.choice([1, 2, config.seq_len // 2 + 1]),
            lambda: 40,
        ]
    )
    return [1, *(draw() for _ in range(rng.choice([0, 3, 40, 300, 2000])))], config


@pytest.mark.parametrize("seed", range(300))
def test_random_cases_follow_the_rules(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(packing, "TRAY", 37)
        monkeypatch.setattr(search, "BLOCK", 8)
    lengths, config = random_case(seed)
    oracle.check_schedule(make_schedule(lengths, config), lengths, config)


@pytest.mark.parametrize(
    "dp, cp, micro_batches, efficiency",
    [(8, 1, 4, 0.975), (4, 4, 2, 0.9), (64, 1, 1, 0.79)],
)
def test_long_tails_are_full_balanced_and_mixed(dp, cp, micro_batches, efficiency):
    config = PlanConfig(seq_len=32768, dp=dp, cp=cp, micro_batches=micro_batches)
    lengths = long_tailed(120_000, 1500, 32768)
    schedule = make_schedule(lengths, config)
    score = oracle.score(schedule, config)
    assert score["fill"] > 0.99
    assert score["efficiency"] > efficiency
    assert (
        score["balance"]
        > 1.15 * oracle.score(in_order_schedule(lengths, Run.of(config)), config)["balance"]
    )
    assert oracle.drift(schedule, shuffles=4) < 1.03


def test_max_drift_trades_speed_for_mix():
    lengths, results = long_tailed(60_000, 1500, 32768), []
    for limit in 0.6, 1, 2, float("inf"):
        config = PlanConfig(seq_len=32768, dp=32, micro_batches=1, max_drift=limit)
        schedule = make_schedule(lengths, config)
        assert oracle.drift(schedule) < 1.03 * limit
        results.append(oracle.score(schedule, config)["efficiency"])
    assert np.all(np.diff(results) > 0.01)


def test_a_limit_out_of_reach_warns(caplog):
    lengths = long_tailed(5000, 1500, 8192)
    make_schedule(lengths, PlanConfig(seq_len=8192, dp=2))
    assert not caplog.text
    make_schedule(lengths, PlanConfig(seq_len=8192, dp=2, max_drift=0.01))
    assert "above --max-drift 0.01" in caplog.text
    make_schedule(lengths, PlanConfig(seq_len=8192, dp=2, max_drift=5e-324))
    assert len(caplog.messages) == 2


def test_drift_that_is_too_fine_for_the_planner_to_see_still_warns(caplog):
    config = PlanConfig(seq_len=32768, dp=64, max_samples_per_pack=1, max_drift=0.5)
    schedule = make_schedule([1] * 2430 + [32768] * 2570, config)
    assert oracle.drift(schedule) > 0.8
    assert "above --max-drift 0.5" in caplog.text


def test_packs_get_enough_attention_to_hide_the_cp_exchange():
    lengths = long_tailed(100_000, 1200, 131072)
    config = PlanConfig(seq_len=131072, dp=2, cp=8, crossover=24576)

    def efficiency(method):
        packs, found = shuffled._plan(lengths.astype(np.int32), Run.of(config), method, 1, True)
        times = packs.times(Run.of(config))[found.packs]
        return (lengths * (1 + lengths / 24576)).sum() / 16 / times.reshape(-1, 2).max(axis=1).sum()

    chosen = oracle.score(make_schedule(lengths, config), config)["efficiency"]
    assert chosen == pytest.approx(efficiency(filling.STEERED))
    assert chosen > efficiency(filling.MIXED) + 0.005


def test_a_corpus_of_two_unlike_halves_is_shuffled(monkeypatch):
    monkeypatch.setattr(packing, "TRAY", 4096)
    lengths = long_tailed(50_000, 200, 4096)
    lengths[:25_000] = np.minimum(lengths[:25_000], 300)
    schedule = make_schedule(lengths, PlanConfig(seq_len=4096, dp=4))
    step = np.empty(len(lengths))
    step[schedule.sample_ids] = np.repeat(schedule.step, np.diff(schedule.bounds))
    assert abs(np.corrcoef(step, np.arange(len(step)))[0, 1]) < 0.03
    assert np.mean(step[1:] == step[:-1]) < 1.5 / schedule.steps


def test_the_last_steps_slack_is_spread():
    config = PlanConfig(seq_len=1000, dp=8, micro_batches=1)
    schedule = make_schedule([50] * (20 * 801), config)
    assert schedule.steps == 101
    assert np.diff(schedule.bounds).min() >= 17


def test_only_the_seed_changes_a_schedule(monkeypatch):
    monkeypatch.setattr(packing, "TRAY", 4096)
    monkeypatch.setattr(search, "BLOCK", 1024)
    lengths, config = long_tailed(40_000, 200, 2048), PlanConfig(seq_len=2048, dp=4, cp=2)
    first = digest(make_schedule(lengths, config, workers=1))
    assert digest(make_schedule(lengths.astype(np.uint16), config, workers=3)) == first
    assert digest(make_schedule(lengths, dataclasses.replace(config, seed=1))) != first


def test_an_overlong_sample_is_an_error_by_default():
    with pytest.raises(CorpusError, match=r"sample 1: 11 tokens .* 10 \(2 samples are too long\)"):
        make_schedule([3, 11, 10, 12], PlanConfig(seq_len=10))


def test_a_blend_is_refused_and_not_ignored():
    with pytest.raises(ConfigError, match="call make_plan"):
        make_schedule([3, 4], PlanConfig(seq_len=10, total_steps=5))


@pytest.mark.parametrize("seq_len", [7, 1000, 4097])
def test_any_capacity_is_filled(seq_len):
    lengths = [seq_len - 3, 3, seq_len, 1, seq_len - 1] * 4
    assert make_schedule(lengths, PlanConfig(seq_len=seq_len)).packs == 12


def test_balancing_never_overfills():
    # Under attention's cost alone, one long sample is worth far more short ones than fit.
    lengths, config = [1000] * 8 + [10] * 5000, PlanConfig(seq_len=1000, dp=4, crossover=1)
    oracle.check_schedule(make_schedule(lengths, config), lengths, config)


def test_cp_padding_counts_towards_the_capacity():
    config = PlanConfig(seq_len=32, cp=4, micro_batches=1)
    assert make_schedule([9, 9, 9], config).packs == 2
    with pytest.raises(CorpusError, match="alignment leaves 32"):
        make_schedule([33], PlanConfig(seq_len=36, cp=4))


def test_cp_sequence_parallelism_and_fp8_are_all_aligned():
    config = PlanConfig(
        seq_len=1024, cp=2, tp=3, sequence_parallel=True, pad_multiple=16, micro_batches=1
    )
    assert make_schedule([13, 5], config).padded_lengths.tolist() == [24, 72]


def test_thousands_of_tiny_samples_keep_to_the_limit():
    config = PlanConfig(seq_len=4096, dp=2, max_samples_per_pack=50)
    sizes = np.diff(make_schedule([2] * 8000, config).bounds)
    assert sizes.tolist() == [50] * 160


def test_fewer_samples_than_ranks_leave_no_rank_without_a_pack():
    schedule = make_schedule([5, 5, 5], PlanConfig(seq_len=64, dp=8, micro_batches=1))
    assert schedule.rank.tolist() == list(range(8))
    assert sorted(np.diff(schedule.bounds)) == [0] * 5 + [1] * 3


@pytest.mark.parametrize(
    "lengths, message",
    [
        ([], "No sample has any tokens"),
        ([0, 0], "No sample has any tokens"),
        ([4, -1], "sample 1: the length -1 is negative"),
        ([1.5], "one-dimensional integers"),
        ([[[[1, 2]]]], "must hold whole numbers"),
        ([99], "leaves no sample"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(CorpusError, match=message):
        make_schedule(lengths, PlanConfig(seq_len=8, overlong="drop"))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"seq_len": 0}, "--seq-len must be"),
        ({"seq_len": 64.0}, "--seq-len must be"),
        ({"dp": True}, "--dp must be"),
        ({"micro_batches": 0}, "--micro-batches must be"),
        ({"seed": -1}, "--seed must be"),
        ({"crossover": float("nan")}, "--crossover must be"),
        ({"max_drift": float("nan")}, "--max-drift must be"),
        ({"overlong": "wrap"}, "--overlong must be"),
        ({"cp": 64}, "holds no pack"),
        ({"pad_multiple": 128}, "holds no pack"),
        ({"max_sample_len": 65}, "more than a pack holds"),
        ({"sequence_parallel": True}, "no effect with --tp 1"),
        ({"lengths": True, "append_eos": 0}, "--append-eos needs tokens"),
        ({"lengths": True, "index_only": True, "column": "x"}, "(?s)--column.*--index-only"),
    ],
)
def test_settings_that_cannot_work_or_apply_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        PlanConfig(**{"seq_len": 64, **settings})
