"""What the oldest releases get wrong is refused."""

import pytest
import torch
from support.hf_models import GATED, SIZES
from support.hf_training import (
    allow_fsdp_on_cpus,
    assert_trained_as_unpacked,
    plan,
    trainer_of,
    whole_weights,
)
from support.jobs import all_raise, as_under_torchrun, run_job
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from packprep import ConfigError
from packprep.runtime import with_plan


def test_fsdp2_trains_as_unpacked_but_does_not_resume():
    plan(dp=2, global_batch_size=11)
    run_job(2, train_sharded)
    assert_trained_as_unpacked(torch.load("weights-0.pt"))


def train_sharded(rank):
    as_under_torchrun(rank)
    allow_fsdp_on_cpus()
    trainer = trainer_of("Trainer", fsdp=True, fsdp_config={"version": 2})
    trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters()]
    trainer.train()
    torch.save(whole_weights(trainer.model), f"weights-{rank}.pt")
    with all_raise(ConfigError, r"Upgrade it to 1\.13"):
        trainer.train(resume_from_checkpoint="out/checkpoint-2")


def test_gemma_3s_mean_loss_is_refused():
    plan()
    text = SIZES | GATED | {"head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Gemma3Config(text_config=text, vision_config=vision | {"num_hidden_layers": 1})
    model = Gemma3ForConditionalGeneration(config)
    model.accepts_loss_kwargs = True  # as 5.12 claims
    with pytest.raises(ConfigError, match="a mean over each pack"):
        trainer_of("Trainer", model).train()


def test_its_preference_trainers_are_refused():
    from trl import RewardTrainer

    with pytest.raises(ConfigError, match="a release of TRL with a fused head"):
        with_plan(RewardTrainer)
