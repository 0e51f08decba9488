"""`--ramp-up`: the first steps have the sizes that were asked for, and no sample is lost."""

import numpy as np
import pytest
from support.corpora import long_tailed, read_table

from packprep import ConfigError, PlanConfig, inspect_plan, make_plan, make_schedule, verify_plan

LENGTHS = long_tailed(3000, 30, 256, 0)
WAVES = {"micro_batches": 4, "ramp_up": "1:5,2:30"}
SAMPLES = {"global_batch_size": 50, "ramp_up": [(7, 5), (20, 30)]}


@pytest.mark.parametrize("length", [{}, {"epochs": 2}, {"weights": (1, 3), "total_steps": 60}])
@pytest.mark.parametrize(
    "steps",
    [
        WAVES,
        WAVES | {"no_shuffle": True},
        WAVES | {"scheduler": "unpacked"},
        WAVES | {"pp": 2},
        WAVES | {"dynamic_cp": True},
        SAMPLES,
    ],
)
def test_steps_have_the_ramps_sizes(steps, length):
    np.save("a.npy", LENGTHS[:2000])
    np.save("b.npy", LENGTHS[2000:])
    config = PlanConfig(seq_len=256, dp=2, lengths=True, **steps, **length)
    summary = make_plan(["a.npy", "b.npy"], "plan", config)
    assert "Ramps up from" in str(summary) + str(inspect_plan("plan"))
    verify_plan("plan")
    sizes = np.zeros(summary.figures["steps"], int)
    for row in read_table("plan").to_pylist():
        sizes[row["step"]] += (
            len(row["sample_ids"]) if config.global_batch_size else row["rank"] == 0
        )
    small, middle, full = (7, 20, 50) if config.global_batch_size else (1, 2, 4)
    assert sizes[:37].tolist() == [small] * 5 + [middle] * 30 + [full] * 2
    if "total_steps" in length:
        assert len(sizes) == 60
    else:
        assert summary.figures["tokens"] == LENGTHS.sum() * config.epochs
    assert "scheduler" in steps or config.global_batch_size or summary.figures["fill"] > 0.93


def test_a_ramp_keeps_the_given_order_and_goes_on_in_the_next_epoch():
    config = PlanConfig(
        seq_len=64, global_batch_size=6, ramp_up="2:2,4:3", no_shuffle=True, epochs=2
    )
    schedule = make_schedule([5] * 10, config)
    step_of = np.repeat(schedule.step, np.diff(schedule.bounds))
    steps = [sorted(schedule.sample_ids[step_of == n].tolist()) for n in range(schedule.steps)]
    assert steps == [[0, 1], [2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"ramp_up": "2"}, "pairs SIZE:STEPS"),
        ({"ramp_up": "0:5"}, "pairs SIZE:STEPS"),
        ({"ramp_up": 3}, "pairs SIZE:STEPS"),
        ({"ramp_up": "100:2"}, "above --micro-batches 4"),
        ({"ramp_up": "1:5", "pp": 2, "vpp": 2}, "multiples of 2"),
        ({"ramp_up": "1:5", "total_steps": 5}, "takes all of --total-steps"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        PlanConfig(seq_len=64, **settings)
