"""Each trainer, on two ranks and across a resume, ends with the weights of unpacked training."""

import runpy
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from support import ROOT
from support.corpora import write_arrow
from support.hf_models import tiny
from support.hf_training import (
    EPS,
    LR,
    ROWS,
    STEPS,
    assert_both_trained_as_unpacked,
    assert_trained_as_unpacked,
    plan,
    train_and_resume,
    trainer_of,
)
from support.jobs import as_under_torchrun, run_job

from packprep import ConfigError, PlanConfig, PlanError, make_plan

EXAMPLE = ROOT / "examples" / "train.py"


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_hugging_face_trainers(kind, steps):
    plan(dp=2, **STEPS[steps])
    run_job(2, train_with, kind)
    assert_both_trained_as_unpacked()


def train_with(rank, kind):
    as_under_torchrun(rank)
    train_and_resume(lambda: trainer_of(kind))


@pytest.mark.parametrize(
    "parallel, steps",
    [("ddp", "samples"), ("fsdp", "samples"), ("pipeline", "tokens"), ("pipeline", "samples")],
)
def test_the_plain_pytorch_example(parallel, steps):
    plan(**{"pp" if parallel == "pipeline" else "dp": 2}, **STEPS[steps])
    tiny().save_pretrained("model")
    run_job(2, run_example, parallel)
    weights = tiny().state_dict()
    dcp.load({"model": weights}, checkpoint_id="checkpoint", no_dist=True)
    assert_trained_as_unpacked(weights)


def run_example(_, parallel):
    main = runpy.run_path(str(EXAMPLE))["main"]
    line = f"plan model --parallel {parallel} --lr {LR} --eps {EPS}".split()
    main([*line, "--steps", "2"])
    main([*line, "--steps", "2"])  # has nothing left to do
    dcp.load(saved := {"reader": {"step": 0}}, checkpoint_id="checkpoint")
    assert saved["reader"]["step"] == 2
    main(line)


@pytest.mark.parametrize(
    "kind, changes, message",
    [
        ("Trainer", {"gradient_accumulation_steps": 4}, "The plan sets a step's size"),
        ("Trainer", {"per_device_train_batch_size": 2}, "The plan sets a step's size"),
        ("Trainer", {"average_tokens_across_devices": False}, "unequal numbers of targets"),
        ("Trainer", {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ("Trainer", {"ignore_data_skip": True}, "would repeat"),
        ("Trainer", {"optim": "adalomo"}, "step after every micro-batch"),
        ("Trainer", {"optim": "galore_adamw_layerwise"}, "step after every micro-batch"),
        ("SFTTrainer", {"packing": True}, "already packed"),
        ("SFTTrainer", {"assistant_only_loss": True}, "masks in the plan's corpus"),
        ("Trainer", {"name": "wide"}, "--dp 2 --cp 1, but this process runs alone"),
        ("Trainer", {"name": "piped"}, "runs only DP"),
    ],
)
def test_settings_that_would_be_silently_wrong_are_refused(kind, changes, message):
    plan()
    plan("wide", dp=2)
    plan("piped", pp=2)
    with pytest.raises(ConfigError, match=message):
        trainer_of(kind, **changes)


def test_a_model_that_leaks_is_refused_unless_each_pack_has_one_piece():
    plan()
    with pytest.raises(ConfigError, match="see each other"):
        trainer_of("Trainer", tiny("bloom")).train()
    plan("unpacked", scheduler="unpacked")
    assert trainer_of("Trainer", tiny("bloom"), "unpacked", max_steps=1).train().global_step == 1


def test_a_checkpoint_of_another_plan_is_refused():
    plan()
    plan("other", seed=1)
    trainer_of("Trainer", max_steps=2).train()
    with pytest.raises(PlanError, match="is from plan"):
        trainer_of("Trainer", name="other").train(resume_from_checkpoint=True)
    Path("out/checkpoint-2/trainer_state.json").write_text("{}")
    with pytest.raises(PlanError, match="not from a run on a plan"):
        trainer_of("Trainer").train(resume_from_checkpoint=True)


def test_a_kept_column_that_the_loss_would_ignore_is_refused():
    rows = [row | {"weights": [0.5] * len(row["input_ids"])} for row in ROWS]
    config = PlanConfig(seq_len=128, keep_columns=("weights",))
    make_plan(write_arrow("data.arrow", rows), "plan", config)
    with pytest.raises(ConfigError, match="keeps the column weights"):
        trainer_of("Trainer")


def test_replaying_a_plan_in_the_same_order_is_warned_of(caplog):
    plan(global_batch_size=60)
    trainer_of("Trainer").train()
    assert "same order" not in caplog.text
    trainer_of("Trainer", num_train_epochs=2).train()
    assert "num_train_epochs=2 runs the plan's 1 step 2 times" in caplog.text
