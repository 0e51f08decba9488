"""`Trainer` with Accelerate's FSDP2, and with its context parallelism."""

import pytest
from accelerate import ParallelismConfig
from support.hf_training import (
    allow_fsdp_on_cpus,
    assert_both_trained_as_unpacked,
    plan,
    train_and_resume,
    trainer_of,
)
from support.jobs import as_under_torchrun, run_job


@pytest.mark.parametrize("dp, cp", [(2, 1), (2, 2)])
def test_it_trains_as_unpacked(dp, cp):
    plan(dp=dp, cp=cp, global_batch_size=11)
    run_job(dp * cp, train, dp, cp)
    assert_both_trained_as_unpacked()


def train(rank, dp, cp):
    as_under_torchrun(rank)
    allow_fsdp_on_cpus()

    def make_trainer():
        parallel = ParallelismConfig(dp_shard_size=dp, cp_size=cp) if cp > 1 else None
        sharding = {"fsdp": True, "fsdp_config": {"version": 2}}
        return trainer_of("Trainer", **sharding, parallelism_config=parallel)

    trainer = train_and_resume(make_trainer)
    assert trainer.model.lm_head.weight.to_local().numel() * dp * cp == 32_000
