"""Pipelines, dynamic CP, curricula and epochs, in any mix, and the simulator that scores them."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from support import oracle
from support.corpora import long_tailed, random_rows, write_jsonl
from support.runs import WINDOWED, random_run

from packprep import ConfigError, PackedReader, PlanConfig, build, make_plan, make_schedule
from packprep.planner.baselines.in_order import in_order_schedule
from packprep.report.stats import measure
from packprep.schedule import join_schedules, select_packs
from packprep.settings.run import Run
from packprep.simulation.simulator import simulate
from packprep.stages import planning


@pytest.mark.parametrize("seed", range(250))
def test_random_runs_follow_the_rules_and_no_plan_beats_the_bound(seed):
    lengths, config = random_run(seed)
    schedule = make_schedule(lengths, config)
    oracle.check_schedule(schedule, lengths, config)
    if config.no_shuffle and config.micro_batches and config.epochs == 1:
        step = np.repeat(schedule.step, np.diff(schedule.bounds))
        step = step[np.lexsort((schedule.sample_offsets, schedule.sample_ids))]
        assert (np.maximum.accumulate(step) - step).max() < (config.window or 8)
    times = oracle.step_times(schedule, config)
    assert simulate(schedule, Run.of(config)).steps == pytest.approx(
        times, rel=2e-3 if config.model else 1e-9
    )
    stats = measure(schedule, config)
    assert stats.lower_bound <= stats.time * (1 + 1e-9)
    for name, value in oracle.score(schedule, config).items():
        assert getattr(stats, name) == pytest.approx(value, rel=2e-3)


@pytest.mark.parametrize("pp, vpp, waves", [(2, 1, 1), (4, 1, 16), (4, 2, 8), (2, 3, 6), (8, 4, 8)])
def test_equal_packs_have_the_textbook_bubble(pp, vpp, waves):
    config = PlanConfig(seq_len=100, pp=pp, vpp=vpp, micro_batches=waves)
    balance = measure(make_schedule([100] * waves, config), config).balance
    assert balance == pytest.approx(waves / (waves + (pp - 1) / vpp))


@pytest.mark.parametrize("vpp, gain", [(1, 1.02), (2, 1.003)])
def test_the_order_of_waves_shrinks_the_bubble(vpp, gain):
    config = PlanConfig(seq_len=32768, dp=2, pp=4, vpp=vpp, micro_batches=16)
    lengths = long_tailed(30_000, 2500, 32768)
    steps = oracle.steps_of(make_schedule(lengths, config))[:40]
    shuffled = [random.Random(i).sample(step, len(step)) for i, step in enumerate(steps)]
    planned, other = (sum(oracle.step_time(s, config) for s in run) for run in (steps, shuffled))
    assert other > gain * planned


def test_a_pipeline_gets_more_waves_than_its_tokens_need():
    config, lengths = (
        PlanConfig(seq_len=65536, dp=2, global_batch_size=256, launch_cost=256),
        [500] * 256,
    )
    assert make_schedule(lengths, config).packs == 2
    config = replace(config, pp=4, vpp=2)
    schedule = make_schedule(lengths, config)
    assert schedule.packs % 8 == 0
    assert oracle.score(schedule, config)["efficiency"] > 0.85


def test_dynamic_cp_speeds_up_a_token_budget_and_keeps_its_mix():
    static, lengths = PlanConfig(seq_len=32768, dp=2, cp=8), long_tailed(30_000, 600, 32768)
    config = replace(static, dynamic_cp=True)
    schedule = make_schedule(lengths, config)
    score = oracle.score(schedule, config)
    before = oracle.score(make_schedule(lengths, static), static)
    assert score["efficiency"] > 1.03 * before["efficiency"]
    assert score["fill"] > 0.95
    assert oracle.drift(schedule) < 1.05


@pytest.mark.parametrize("settings", [{"dp": 30}, {"dp": 32}, {"dp": 32, "no_shuffle": True}])
def test_one_long_sample_does_not_shrink_every_dynamic_step(settings):
    config = PlanConfig(
        seq_len=8192,
        dynamic_cp=True,
        max_samples_per_pack=8,
        crossover=24576,
        launch_cost=256,
        **settings,
    )
    lengths = long_tailed(10_000, 1200, 4096)
    steps = make_schedule(lengths, config).steps
    lengths[5000] = 20_000
    schedule = make_schedule(lengths, config)
    oracle.check_schedule(schedule, lengths, config)
    assert schedule.steps <= steps + 2


@pytest.mark.parametrize("window", [1, 2, 8])
@pytest.mark.parametrize("order", ["random", "rising", "falling"])
def test_a_curriculum_moves_no_sample_beyond_its_window(window, order):
    lengths = long_tailed(12_000, 200, 4096)
    lengths = {"random": lengths, "rising": np.sort(lengths), "falling": -np.sort(-lengths)}[order]
    config = PlanConfig(seq_len=4096, dp=4, micro_batches=2, no_shuffle=True, window=window)
    schedule = make_schedule(lengths, config)
    oracle.check_schedule(schedule, lengths, config)
    step = np.empty(len(lengths), int)
    step[schedule.sample_ids] = np.repeat(schedule.step, np.diff(schedule.bounds))
    assert (np.maximum.accumulate(step) - step).max() == window - 1
    assert np.diff(schedule.bounds)[: -8 * window].min() > 0
    score, plain = (
        oracle.score(s, config) for s in (schedule, in_order_schedule(lengths, Run.of(config)))
    )
    assert score["efficiency"] > plain["efficiency"]
    assert score["fill"] > (0.97 if order == "random" else plain["fill"] - 0.01)


@pytest.mark.parametrize("steps", ["--micro-batches 2", "--global-batch-size 16"])
def test_each_epoch_has_every_sample_in_a_new_order(steps, cli):
    write_jsonl("data.jsonl", random_rows(200, 30))
    cli(f"plan data.jsonl -o once --seq-len 64 {steps}")
    assert "in 3 epochs" in cli(f"plan data.jsonl -o plan --seq-len 64 --epochs 3 {steps}").stdout
    assert "in each of 3 epochs" in cli("verify plan").stdout
    epochs = [[], [], []]
    for step in PackedReader("plan"):
        epochs[step.epoch] += [i for batch in step for i in batch.sample_ids.tolist()]
    assert epochs[0] == [i for s in PackedReader("once") for b in s for i in b.sample_ids.tolist()]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert len({frozenset(epoch[:30]) for epoch in epochs}) == 3
    once, thrice = (json.loads(cli(f"inspect {name} --json").stdout) for name in ("once", "plan"))
    assert (thrice["tokens"], thrice["lost_targets"]) == (3 * once["tokens"], 0)


@pytest.mark.parametrize(
    "column, places, values, message",
    [
        ("sample_ids", [0, 5], [1, 0], "exactly once"),  # the same in all, but not in each epoch
        ("micro_batch", [2, 3], 1, "out of order"),
        ("cp_size", [0], 4, "do not match its settings"),
    ],
)
def test_verify_checks_each_epoch_and_step(column, places, values, message, cli, monkeypatch):
    def wrong(*arguments, right=planning.schedule_parts):
        schedule = join_schedules(list(right(*arguments)))
        getattr(schedule, column)[places] = values
        yield from (select_packs(schedule, packs) for packs in np.split(np.arange(8), 2))

    monkeypatch.setattr(planning, "schedule_parts", wrong)
    monkeypatch.setattr(build.Tally, "watch", lambda self, parts: parts)  # it cannot time them
    monkeypatch.setattr(build.Tally, "result", lambda self: None)
    np.save("lengths.npy", [8] * 4)
    config = PlanConfig(seq_len=8, dp=2, global_batch_size=2, epochs=2, lengths=True)
    make_plan("lengths.npy", "plan", replace(config, scheduler="unpacked", no_shuffle=True))
    assert message in cli("verify plan", 1).stderr


def test_the_model_changes_the_plans_costs_and_is_stored_without_its_path(cli, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = {"model_type": "mistral", "num_key_value_heads": 4, "sliding_window": 32, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(model))
    np.save("lengths.npy", long_tailed(300, 60, 512))
    line = "plan lengths.npy --lengths -o plan --seq-len 512 --dp 2 --model config.json"
    cli(line)
    (tmp_path / "config.json").unlink()
    settings = json.loads(cli("inspect plan --json").stdout)["settings"]
    assert settings["model"]["windows"] == [[32, 1.0]]
    assert settings["crossover"] == PlanConfig(seq_len=512, dp=2, model=model).crossover < 45000
    assert "config.json" not in json.dumps(settings)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"global_batch_size": 8, "micro_batches": 4}, "both set the size"),
        ({"scheduler": "dp_balanced"}, "needs --global-batch-size"),
        ({"scheduler": "unpacked", "dp": 2, "dynamic_cp": True}, "has no dynamic CP"),
        ({"pp": 2, "sync": "step"}, "does not describe --pp 2"),
        ({"sync": "pipeline"}, "does not describe --pp 1"),
        ({"sync": "never"}, "--sync must be"),
        ({"vpp": 2}, "--vpp has no effect"),
        ({"pp": 3, "vpp": 2}, "not a multiple of 3"),
        ({"micro_batch_group": 3}, "not a multiple of 3"),
        ({"pp": 4, "vpp": 2, "micro_batch_group": 2}, "would hang"),
        ({"min_cp": 2}, "--min-cp has no effect"),
        ({"dp": 6, "dynamic_cp": True, "min_cp": 3}, "not a group size"),
        ({"dp": 6, "dynamic_cp": True, "min_cp": 8}, "not a group size"),
        ({"dp": 2**21, "dynamic_cp": True}, "Set --max-sample-len"),
        ({"window": 2}, "without --no-shuffle"),
        ({"window": 2, "no_shuffle": True, "global_batch_size": 8}, "--window has no effect"),
        ({"max_drift": 2, "no_shuffle": True}, "--max-drift has no effect"),
        ({"max_drift": 2, "global_batch_size": 8}, "--max-drift has no effect"),
        ({"epochs": 0}, "--epochs must be"),
        ({"cp_exchange": 0.5}, "--cp-exchange has no effect"),
        ({"cp_exchange": -1}, "--cp-exchange must be"),
        ({"launch_cost": float("nan")}, "--launch-cost must be"),
        ({"model": WINDOWED, "gpu": "h100"}, "--gpu needs the model's architecture"),
    ],
)
def test_settings_that_would_hang_or_be_ignored_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        PlanConfig(seq_len=64, **settings)
