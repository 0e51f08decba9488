"""`Trainer` through a whole run: weights, evaluation, losses by source, stages and skips."""

import json
from pathlib import Path

import pytest
import torch
from support.hf_models import tiny
from support.hf_training import ROWS, allow_fsdp_on_cpus, pieces_by_step, trainer_of, whole_weights
from support.jobs import as_under_torchrun, run_job
from support.whole_run import (
    WEIGHTED,
    assert_exact_means,
    assert_stepped_as,
    held_pieces,
    plan_sources,
)
from transformers import Trainer

from packprep import ConfigError, PackedReader, PlanError
from packprep.runtime import with_plan

SGD = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0, "per_device_train_batch_size": 1}


@pytest.mark.parametrize(
    "kind, rows, settings",
    [
        ("Trainer", ROWS, {"loss_mean": "sample", "dp": 2, "micro_batches": 2}),
        ("Trainer", WEIGHTED, {"cp": 2, "global_batch_size": 11}),
        ("SFTTrainer", WEIGHTED, {"loss_mean": "sample", "cp": 2, "global_batch_size": 11}),
        ("fsdp", WEIGHTED, {"dp": 2, "global_batch_size": 11}),
    ],
    ids=["sample-dp", "rows-cp", "both-cp-trl", "rows-fsdp"],
)
def test_weights_and_evaluation_on_two_ranks(kind, rows, settings):
    plan_sources(rows, holdout=12, **settings)
    run_job(2, train_and_evaluate, kind)
    weights, history = torch.load("found.pt")
    steps = pieces_by_step(rows=rows)
    assert any(start for pieces in steps for _, start, _ in pieces)
    assert_stepped_as(weights, steps, settings.get("loss_mean", "token"))
    model = tiny()
    assert_exact_means(history[1], "loss", model, steps[0], rows, overall=False)
    assert_exact_means(history[0], "eval_loss", model, held_pieces(rows), rows)
    model.load_state_dict(weights)
    assert_exact_means(history[-1], "last_loss", model, held_pieces(rows), rows)


def train_and_evaluate(rank, kind):
    as_under_torchrun(rank)
    evaluation = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 3}
    if kind == "fsdp":
        allow_fsdp_on_cpus()
        kind = "Trainer"
        evaluation |= {"fsdp": True, "fsdp_config": {"version": 2}}
    trainer = trainer_of(kind, eval_dataset="plan/holdout", logging_steps=1, **SGD, **evaluation)
    trainer.train()
    trainer.evaluate(Path("plan/holdout"), metric_key_prefix="last")
    weights = whole_weights(trainer.model)
    if rank == 0:
        torch.save((weights, trainer.state.log_history), "found.pt")


def test_a_holdout_for_other_ranks_gives_the_same_mean():
    plan_sources(holdout=12, dp=3, cp=1)
    plan_sources(name="alone")
    trainer = trainer_of("Trainer", name="alone", eval_dataset={"held": "plan/holdout"})
    pieces = held_pieces()
    assert_exact_means(trainer.evaluate(), "eval_held_loss", tiny(), pieces)
    reader = PackedReader("plan/holdout", elastic=True)
    assert_exact_means(trainer.evaluate(reader), "eval_loss", tiny(), pieces)


def test_each_of_the_plans_epochs_is_evaluated_and_saved():
    plan_sources(holdout=4, epochs=3, global_batch_size=30)
    each = {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "reader_options": {"skip_steps": [3]},
    }
    trainer = trainer_of("Trainer", eval_dataset="plan/holdout", **each)
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [2, 3, 5]
    assert sorted(path.name for path in Path("out").glob("check*")) == [
        f"checkpoint-{n}" for n in (2, 3, 5)
    ]


def test_steps_are_skipped_and_the_count_goes_on_into_the_next_plan():
    plan_sources(global_batch_size=8)
    plan_sources(name="next", after="plan", after_step=5, seq_len=128, micro_batches=1)
    trainer_of("Trainer", max_steps=2, save_steps=1, **SGD).train()
    skipping = {"reader_options": {"skip_steps": [2]}, "save_steps": 1}
    trainer_of("Trainer", max_steps=3, **skipping, **SGD).train("out/checkpoint-2")
    trainer_of("Trainer", max_steps=4, **SGD).train("out/checkpoint-3")
    with pytest.raises(PlanError, match="plan again with --after-step 4"):
        trainer_of("Trainer", name="next", **SGD).train("out/checkpoint-3")
    with pytest.raises(ConfigError, match="would replay a plan that continues"):
        trainer_of("Trainer", name="next", num_train_epochs=3, **SGD).train("out/checkpoint-4")
    first = pieces_by_step()
    steps = first[:2] + first[3:5] + pieces_by_step("next")
    for checkpoint in "out/checkpoint-4", "out/checkpoint-6":
        trainer = trainer_of("Trainer", name="next", **SGD)
        assert trainer.train(checkpoint).global_step == len(steps) > 6
        assert_stepped_as(trainer.model.state_dict(), steps)


def test_a_checkpoint_of_an_earlier_release_is_continued():
    plan_sources(global_batch_size=8)
    plan_sources(name="next", after="plan", after_step=2, global_batch_size=20)
    trainer_of("Trainer", max_steps=2, **SGD).train()
    path = Path("out/checkpoint-2/trainer_state.json")
    saved = json.loads(path.read_text())
    saved["stateful_callbacks"]["PlanState"]["args"]["reader"] = PackedReader("plan").state_dict()
    path.write_text(json.dumps(saved))
    for name, steps in (
        ("plan", pieces_by_step()),
        ("next", pieces_by_step()[:2] + pieces_by_step("next")),
    ):
        trainer = trainer_of("Trainer", name=name, save_strategy="no", **SGD)
        trainer.train("out/checkpoint-2")
        assert_stepped_as(trainer.model.state_dict(), steps)


def test_a_loss_that_would_ignore_the_weights_is_refused():
    plan_sources(loss_mean="sample")

    class Own(Trainer):
        def compute_loss(self, *arguments, **keywords):
            return 2 * super().compute_loss(*arguments, **keywords)

    with pytest.raises(ConfigError, match="Own has its own loss"):
        with_plan(Own)(tiny(), trainer_of("Trainer").args, plan="plan")
    model = tiny()
    model.register_forward_hook(
        lambda *hooked: {"loss": hooked[2].loss} if model.training else None
    )
    with pytest.raises(ConfigError, match="gives no logits"):
        trainer_of("Trainer", model).train()
