"""Under DeepSpeed's ZeRO, with and without Ulysses, a plan trains as its samples do alone."""

import os
from functools import partial

import pytest
import torch
from accelerate import ParallelismConfig
from support.hf_models import tiny
from support.hf_training import (
    STEPS,
    assert_both_trained_as_unpacked,
    pieces_by_step,
    plan,
    train_and_resume,
    trainer_of,
    whole_weights,
)
from support.jobs import all_raise, as_under_torchrun, run_job
from support.whole_run import (
    WEIGHTED,
    assert_exact_means,
    assert_stepped_as,
    held_pieces,
    plan_sources,
)

from packprep import ConfigError


def zero_trainer(stage, model=None, sp_size=1, **changes):
    config = {
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0,
    }
    if stage == 3:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    parallel = None
    if sp_size > 1:
        replicas = int(os.environ["WORLD_SIZE"]) // sp_size
        parallel = ParallelismConfig(
            sp_backend="deepspeed", sp_size=sp_size, dp_replicate_size=replicas
        )
    return trainer_of("Trainer", model, deepspeed=config, parallelism_config=parallel, **changes)


@pytest.mark.parametrize("stage, steps", [(1, "tokens"), (2, "samples"), (3, "samples")])
def test_zero(stage, steps):
    plan(dp=2, **STEPS[steps])
    run_job(2, train, stage, 1)
    assert_both_trained_as_unpacked()


@pytest.mark.parametrize("stage, dp", [(2, 2), (3, 1)])
def test_ulysses(stage, dp):
    plan(dp=dp, cp=2, global_batch_size=11)
    run_job(2 * dp, train, stage, 2)
    assert_both_trained_as_unpacked()


def train(rank, stage, sp_size):
    as_under_torchrun(rank)
    trainer = train_and_resume(partial(zero_trainer, stage, sp_size=sp_size))
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    assert trainer.reader.setup.options.cp_layout == ("contiguous" if sp_size > 1 else "zigzag")


def test_weights_and_evaluation_under_zero_3():
    plan_sources(WEIGHTED, dp=2, holdout=12, global_batch_size=11, loss_mean="sample")
    run_job(2, train_with_weights)
    weights, metrics = torch.load("found-0.pt")
    assert_stepped_as(weights, pieces_by_step(rows=WEIGHTED), "sample")
    model = tiny()
    model.load_state_dict(weights)
    assert_exact_means(metrics, "eval_loss", model, held_pieces(WEIGHTED), WEIGHTED)


def train_with_weights(rank):
    as_under_torchrun(rank)
    trainer = zero_trainer(3, optim="sgd", learning_rate=1.0, weight_decay=0)
    trainer.train()
    metrics = trainer.evaluate("plan/holdout")
    torch.save((whole_weights(trainer.model), metrics), f"found-{rank}.pt")


def test_zero_3_refuses_layers_that_run_once_for_each_sample():
    plan(dp=2)
    run_job(2, refuse_hybrid)


def refuse_hybrid(rank):
    as_under_torchrun(rank)
    with all_raise(ConfigError, "under ZeRO-3 ranks would then wait"):
        zero_trainer(3, tiny("lfm2")).train()
