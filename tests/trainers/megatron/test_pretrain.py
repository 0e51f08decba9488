"""Inside Megatron-LM's own `pretrain`, packing changes neither the weights nor the counts."""

from functools import partial

import gpt
import pytest
import torch
from support.corpora import masked_rows, read_table, write_arrow
from support.jobs import all_raise, run_job

from packprep import ConfigError, PlanConfig, PlanError, make_plan
from packprep.runtime import get_batch_on_this_rank_for_sequence_packing as get_batch
from packprep.runtime import wrap_pretrain

STEPS = 4
BATCH = 8
ROWS = masked_rows(STEPS * BATCH, gpt.LONGEST)
VALID = ROWS[::-1]
RUN = f"--train-iters {STEPS} --global-batch-size {BATCH}"
PACKED = "--sequence-packing-scheduler dp_balanced --max-seqlen-per-dp-cp-rank 64"
LAYOUTS = {
    "dp": ({"dp": 2}, ""),
    "pp": ({"pp": 2}, "--pipeline-model-parallel-size 2"),
    "vpp": (
        {"pp": 2, "vpp": 2},
        "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2",
    ),
    "tp": ({"tp": 2}, "--tensor-model-parallel-size 2"),
}


def plan(name="plan", rows=ROWS, **settings):
    make_plan(write_arrow("data.arrow", rows), name, PlanConfig(seq_len=64, **settings))


def train(name, flags, *arguments, ranks=2):
    run_job(ranks, gpt.main, name, flags, *arguments)
    return [torch.load(f"{name}-{rank}.pt") for rank in range(ranks)]


def assert_same(found, wanted, *names):
    for ours, theirs in zip(found, wanted, strict=True):
        for name in names:
            torch.testing.assert_close(ours[name], theirs[name], atol=1e-5, rtol=0, msg=name)
        moved = zip(theirs["weights"][0].values(), theirs["first_weights"][0].values(), strict=True)
        assert max((last - first).abs().max() for last, first in moved) > 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plan_and_online_scheduling_train_as_padding_does(layout):
    settings, flags = LAYOUTS[layout]
    flags = f"{RUN} {flags}"
    plan(global_batch_size=BATCH, no_shuffle=True, **settings)
    padded = train("padded", flags, ROWS, VALID)
    assert len(padded[-1]["evaluations"]) == 3

    on_plan = partial(wrap_pretrain, plan="plan")
    flags += f" {PACKED}"
    saved = train("saved", f"{flags} --save out --save-interval 2", None, VALID, on_plan)
    assert_same(saved, padded, "weights", "losses", "evaluations", "samples")
    resumed = train("resumed", f"{flags} --load out --ckpt-step 2", None, VALID, on_plan, get_batch)
    assert_same(resumed, padded, "weights", "samples")
    saving = f"{flags} --save online --save-interval 2"
    online = train("online", saving, ROWS, VALID, wrap_pretrain, get_batch)
    again = train("again", f"{flags} --load online --ckpt-step 2", ROWS, VALID, wrap_pretrain)
    assert_same(again, padded, "weights", "samples")
    assert_same(online, padded, "weights", "losses", "evaluations", "samples")
    assert saved[0]["flops"] == resumed[0]["flops"] == online[0]["flops"] < padded[0]["flops"]


@pytest.mark.parametrize("layout", ["dp", "vpp"])
def test_a_second_stage_after_a_skipped_step_with_a_plan_for_evaluation(layout):
    settings, flags = LAYOUTS[layout]
    settings = settings | {"global_batch_size": BATCH, "no_shuffle": True}
    plan(**settings)
    plan("next", after="plan", after_step=3, **settings)
    sources = [
        write_arrow("web.arrow", VALID[:BATCH]),
        write_arrow("code.arrow", VALID[BATCH : 2 * BATCH]),
    ]
    make_plan(sources, "valid", PlanConfig(seq_len=64, **settings | {"global_batch_size": 5}))
    flags += f" --train-iters 3 --global-batch-size {BATCH} --eval-interval 100"
    trained = ROWS[:BATCH] + ROWS[2 * BATCH :]
    both = train("both", f"{flags} --eval-iters 2", trained, VALID)
    web = train("web", flags, trained, VALID)

    flags += f" {PACKED} --save-interval 2"
    skipping = partial(wrap_pretrain, plan="plan", reader_options={"skip_steps": [1]})
    train("first", f"{flags} --save out", None, VALID, skipping)
    second = partial(wrap_pretrain, plan="next", eval_plan="valid")
    found = train("second", f"{flags} --load out --ckpt-step 2", None, None, second)
    assert_same(found, both, "weights", "samples")
    overall, of_web, of_code = found[-1]["evaluations"]
    assert [overall, of_web] == pytest.approx(
        both[-1]["evaluations"] + web[-1]["evaluations"], abs=2e-6
    )
    assert (of_web - overall) * (of_code - overall) < 0


def test_samples_and_flops_are_those_of_the_plans_real_tokens():
    rows = masked_rows(60, 100)
    plan(rows=rows, dp=2, micro_batches=2, max_sample_len=gpt.LONGEST, overlong="split")
    packs = read_table("plan").to_pylist()
    assert any(offset for pack in packs for offset in pack["sample_offsets"])
    flags = f"--train-iters {packs[-1]['step'] + 1} --global-batch-size 2 --eval-iters 0 {PACKED}"
    first, second = train("saved", flags, None, None, partial(wrap_pretrain, plan="plan"))
    assert first["samples"] == second["samples"] == len(rows)
    lengths = torch.cat([torch.tensor(pack["cu_seqlens"]).diff() for pack in packs])
    per_token, per_pair = first["flops per token and pair"]
    wanted = per_token * int(lengths.sum()) + per_pair * int(lengths.square().sum())
    assert first["flops"] == pytest.approx(wanted, rel=1e-9)


def test_only_a_checkpoint_of_the_same_plan_is_resumed():
    plan(global_batch_size=BATCH)
    plan("other", global_batch_size=BATCH, seed=1)
    flags = f"{RUN} --eval-iters 0 --ckpt-format torch_dist --optimizer adam"
    saving = f"{flags} --save-interval 2 --save"
    train("padded", f"{saving} padded", ROWS, None, ranks=1)
    train(
        "saved", f"{saving} out {PACKED}", None, None, partial(wrap_pretrain, plan="plan"), ranks=1
    )
    loading = f"{flags} {PACKED} --ckpt-step 2 --load"
    run_job(1, refused, f"{loading} out", "other", PlanError, "is from plan")
    run_job(1, refused, f"{loading} padded", "plan", PlanError, "skip the plan's first 2 steps")


@pytest.mark.parametrize(
    "settings, flags, message",
    [
        ({"global_batch_size": BATCH}, RUN, "packed path is off"),
        ({"global_batch_size": 16}, f"{RUN} {PACKED}", "only 2 steps.*\n.*batch size is 8, and"),
        ({}, f"--train-samples 2 --global-batch-size 2 {PACKED}", "Use --train-iters"),
        ({"loss_mean": "sample"}, f"--train-iters 1 {PACKED}", "loss has weights"),
        ({"rows": [{"input_ids": [5, 1024]}]}, f"--train-iters 1 {PACKED}", "1,024"),
    ],
)
def test_a_run_that_the_plan_does_not_fit_is_refused(settings, flags, message):
    plan(dp=2, **settings)
    run_job(2, refused, f"{flags} --eval-iters 0", "plan", ConfigError, message)


def refused(rank, flags, name, kind, message):
    with all_raise(kind, message):
        gpt.main(rank, "refused", flags, None, None, partial(wrap_pretrain, plan=name))
