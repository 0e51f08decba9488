"""Blends as schedules: what is drawn, in which order, and how near each step is to the mix."""

import random
from collections import Counter

import numpy as np
import oracle
import pytest

from packprep import PlanConfig
from packprep.planner.blend import plan_blend, stretches
from packprep.schedule import join_schedules

KINDS = {
    "budget": {"dp": 2},
    "one pack": {"micro_batches": 1},
    "cp": {"dp": 2, "cp": 2, "pad_multiple": 4},
    "slots": {"dp": 2, "max_samples_per_pack": 2},
    "ddp": {"dp": 3, "sync": "step"},
    "pipeline": {"dp": 2, "pp": 2, "vpp": 2},
    "dynamic": {"dp": 2, "cp": 2, "dynamic_cp": True, "micro_batches": 2},
    "curriculum": {"dp": 2, "no_shuffle": True, "window": 3},
    "count": {"dp": 2, "global_batch_size": 7},
    "count in order": {"global_batch_size": 5, "no_shuffle": True, "scheduler": "dp_balanced"},
    "unpacked": {"dp": 2, "scheduler": "unpacked"},
}


def blend_of(sources, workers=1, **settings):
    config = PlanConfig(**settings)
    lengths = np.concatenate(sources)
    bounds = np.cumsum([0, *map(len, sources)])
    blend = plan_blend(lengths, bounds, config, workers)
    return join_schedules(list(blend.parts)), blend.uses, config


def check_blend(sources, schedule, uses, config):
    lengths = np.concatenate(sources)
    steps, pieces = oracle.steps_of(schedule), oracle.pieces_of(lengths, config)
    for step in steps:
        assert oracle.pieces_in(step)
        assert len(step) == (config.micro_batches or len(step))
        for wave in step:
            assert sum(cp for cp, _ in wave) == config.ranks
            for cp, pack in wave:
                padded = [piece[3] for piece in pack]
                assert padded == oracle.padded_lengths([piece[2] for piece in pack], config, cp)
                assert sum(padded) <= config.seq_len // config.cp * cp
                assert len(pack) <= (config.max_samples_per_pack or len(pack))
    held = Counter(piece for step in steps for piece in oracle.pieces_in(step))
    assert held == +Counter({piece: uses[piece[0]] for piece in pieces})
    if config.global_batch_size:
        sizes = [sum(piece[1] == 0 for piece in oracle.pieces_in(step)) for step in steps]
        assert set(sizes[:-1]) <= {config.global_batch_size}

    kept = np.zeros(len(lengths), int)
    for sample, _, length in pieces:
        kept[sample] += length
    assert not uses[kept == 0].any()
    sizes = kept if config.blend_by == "tokens" else np.sign(kept)
    spans = np.split(np.arange(len(lengths)), np.cumsum([len(s) for s in sources])[:-1])
    assert all(np.ptp(uses[span][kept[span] > 0]) <= 1 for span in spans)
    drawn = np.array([uses[span] @ sizes[span] for span in spans])
    weights = np.array(config.weights or [sizes[span].sum() for span in spans])
    assert abs(drawn - drawn.sum() * weights / weights.sum()).max() <= 1.5 * sizes.max()
    if config.total_steps:
        assert len(steps) == config.total_steps
    elif config.total_tokens:
        assert 0 <= config.total_tokens - uses @ kept < kept.max()
    else:
        assert uses[kept > 0].min() == 1
        assert any(uses[span].max() == 1 for span in spans)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("total", ["steps", "tokens", None])
def test_every_kind_of_run_blends(kind, total, monkeypatch):
    monkeypatch.setattr(stretches, "MOST_PIECES", 100)
    rng = random.Random(f"{kind}{total}")
    sources = [
        [20, *(rng.randrange(longest) for _ in range(count))]
        for count, longest in [(rng.randrange(200), 30), (rng.randrange(30), 170), (4, 60)]
    ]
    settings = KINDS[kind] | {"overlong": rng.choice(["split", "split", "truncate", "drop"])}
    if total:
        settings[f"total_{total}"] = rng.randint(1, 50) * (1 if total == "steps" else 400)
    if not total or rng.random() < 0.7:
        settings["weights"] = [rng.uniform(1, 3) for _ in sources]
        settings["blend_by"] = rng.choice(["tokens", "samples"])
    check_blend(sources, *blend_of(sources, seq_len=64, **settings))
