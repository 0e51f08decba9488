"""Under Lightning, a plan trains as its samples do alone."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from support.hf_models import tiny
from support.hf_training import (
    DECAY,
    EPS,
    LR,
    STEPS,
    assert_both_trained_as_unpacked,
    assert_trained_as_unpacked,
    pieces_by_step,
    plan,
)
from support.jobs import as_under_torchrun, run_job
from support.whole_run import assert_exact_means, held_pieces, plan_sources

from packprep import ConfigError, PlanError
from packprep.runtime.lightning import PlanDataModule


class Module(lightning.LightningModule):
    def __init__(self, kind="llama"):
        super().__init__()
        self.model = tiny(kind)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), LR, eps=EPS, weight_decay=DECAY)


def trainer_of(**changes):
    saver = ModelCheckpoint("out", "{step}", every_n_train_steps=2, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[saver], **quiet, **changes)


@pytest.mark.parametrize("steps", STEPS)
def test_ddp(steps):
    plan(dp=2, **STEPS[steps])
    run_job(2, train)
    assert_both_trained_as_unpacked()


def train(rank):
    as_under_torchrun(rank)
    for name, checkpoint in ("whole", None), ("resumed", "out/step=2.ckpt"):
        trainer = trainer_of(devices=2, strategy="ddp", plugins=[TorchElasticEnvironment()])
        module = Module()
        trainer.fit(module, datamodule=PlanDataModule("plan"), ckpt_path=checkpoint)
        assert trainer.global_step == len(pieces_by_step())
        if rank == 0:
            torch.save(module.model.state_dict(), f"{name}.pt")


@pytest.mark.parametrize(
    "kind, changes, message",
    [
        ("llama", {"accumulate_grad_batches": 3}, "The plan sets a step's size"),
        ("llama", {"limit_train_batches": 5}, "inside a step"),
        ("llama", {"limit_train_batches": 1}, "inside a step"),
        ("bloom", {}, "see each other"),
    ],
)
def test_what_would_train_wrongly_is_refused(kind, changes, message):
    plan()
    with pytest.raises(ConfigError, match=message):
        trainer_of(**changes).fit(Module(kind), datamodule=PlanDataModule("plan"))


def test_only_a_checkpoint_of_the_same_plan_is_resumed():
    plan()
    plan("other", seed=1)
    trainer_of().fit(Module(), datamodule=PlanDataModule("plan"))
    with pytest.raises(PlanError, match="is from plan"):
        trainer_of().fit(Module(), datamodule=PlanDataModule("other"), ckpt_path="out/step=2.ckpt")


def test_evaluation_and_a_second_stage_with_a_skipped_step():
    plan_sources(dp=2, holdout=12, micro_batches=1)
    plan_sources(name="next", after="plan", after_step=3, dp=2, micro_batches=3)
    run_job(2, train_two_stages)
    weights, metrics = torch.load("found.pt")
    first = pieces_by_step()
    assert_trained_as_unpacked(weights, steps=[first[0], first[2], *pieces_by_step("next")])
    model = tiny()
    model.load_state_dict(weights)
    assert_exact_means(metrics, "val_loss", model, held_pieces())


class Validated(Module):
    def validation_step(self, batch):
        return self.model(**batch).logits


def train_two_stages(rank):
    as_under_torchrun(rank)
    job = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
    trainer_of(**job, max_steps=2).fit(Module(), PlanDataModule("plan", skip_steps=[1]))
    trainer = trainer_of(**job)
    module = Validated()
    data = PlanDataModule("next", eval_plan="next/holdout")
    trainer.fit(module, data, ckpt_path="out/step=2.ckpt")
    assert trainer.global_step == 2 + len(pieces_by_step("next"))
    if rank == 0:
        torch.save((module.model.state_dict(), dict(trainer.callback_metrics)), "found.pt")


def test_loss_weights_are_refused():
    plan(loss_mean="sample")
    with pytest.raises(ConfigError, match="loss has weights"):
        trainer_of().fit(Module(), PlanDataModule("plan"))
