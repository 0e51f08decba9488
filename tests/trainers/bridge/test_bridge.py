"""Inside Megatron-Bridge's own `pretrain`, packing changes neither the weights nor the counts."""

import textwrap

import pytest
import recipe
import torch
from support.corpora import read_table, write_arrow
from support.jobs import run_job

from packprep import PlanConfig, PlanError, make_plan


def plan(name="plan", **settings):
    settings = {"seq_len": 64, "global_batch_size": recipe.BATCH, "no_shuffle": True} | settings
    make_plan(write_arrow("data.arrow", recipe.ROWS), name, PlanConfig(**settings))


def train(name, way, **options):
    run_job(2, recipe.main, name, way, options)
    return [torch.load(f"{name}-{rank}.pt") for rank in range(2)]


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours["weights"], theirs["weights"], atol=1e-5, rtol=0)
        changes = (theirs["weights"][name] - first for name, first in theirs["first"].items())
        assert max(change.abs().max() for change in changes) > 1e-3


# Bridge's own packed path refuses PP.
@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=["dp", "tp"])
def test_a_plan_and_online_scheduling_train_as_padding_does(layout):
    plan(**layout or {"dp": 2})
    padded = train("padded", "padded", **layout)
    for found in (
        train("saved", "plan", save="out", save_interval=2, **layout),
        train("resumed", "plan", load="out", ckpt_step=2, **layout),
        train("online", "online", save="online", save_interval=2, **layout),
        train("again", "online", load="online", ckpt_step=2, **layout),
    ):
        assert_same(found, padded)
        assert found[0]["samples"] == len(recipe.ROWS)


def test_only_a_checkpoint_of_the_same_plan_is_resumed():
    plan(dp=2)
    plan("other", dp=2, no_shuffle=False)
    train("saved", "plan", save="out", save_interval=2)
    run_job(2, resume_other)


def test_a_second_stage_with_a_plan_for_evaluation():
    plan(dp=2)
    plan("next", after="plan", after_step=2, dp=2)
    parts = {"web.arrow": recipe.ROWS[:5], "code.arrow": recipe.ROWS[5:20]}
    sources = [write_arrow(name, rows) for name, rows in parts.items()]
    make_plan(sources, "valid", PlanConfig(seq_len=64, dp=2, micro_batches=1))
    make_plan(sources[0], "web", PlanConfig(seq_len=64, dp=2))
    first = train("first", "plan", save="out", save_interval=2)
    for name in "valid", "web":
        run_job(2, recipe.main, name, "next", {"load": "out", "ckpt_step": 2}, name)
    assert_same([torch.load(f"valid-{rank}.pt") for rank in range(2)], first)
    found, web = (torch.load(f"eval-{name}-1.pt") for name in ("valid", "web"))
    torch.testing.assert_close(found["lm loss/web.arrow"], web["lm loss"], atol=2e-6, rtol=0)
    counts = {name: sum(sum(row["loss_mask"][1:]) for row in rows) for name, rows in parts.items()}
    total = sum(found[f"lm loss/{name}"] * count for name, count in counts.items())
    torch.testing.assert_close(found["lm loss"], total / sum(counts.values()), atol=2e-6, rtol=0)


def resume_other(rank):
    with pytest.raises(PlanError, match="is from plan"):
        recipe.main(rank, "other", "other", {"load": "out", "ckpt_step": 2})


@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=["dp", "pp"])
def test_an_export_with_its_printed_settings_trains_as_padding_does(cli, layout):
    plan(**layout or {"dp": 2}, seq_len=recipe.SEQ_LEN, max_samples_per_pack=2)
    assert len(read_table("plan")) == len(recipe.ROWS) // 2  # only equal steps survive an export
    output = cli(f"export plan -o export --format bridge --pad-id {recipe.EOS}").stdout
    lines = textwrap.dedent(output[output.rindex("\n", 0, output.index("cfg.")) :])
    assert_same(train("export", lines, **layout), train("padded", "padded", **layout))
