"""In torchtitan's own trainer, a plan trains as its samples do in a micro-batch each."""

from dataclasses import dataclass, replace

import pytest
import titan_on_cpu
import torch
from support.hf_training import (
    EPS,
    LONGEST,
    LR,
    STEPS,
    pieces_by_step,
    plan,
    whole_weights,
    word_tokenizer,
)
from support.jobs import as_under_torchrun, run_job
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.trainer import Trainer, Validator

from packprep import ConfigError
from packprep.runtime.torchtitan import on_plan

SLOTS = 64


class Unpacked(BaseDataLoader):
    """One padded piece in each micro-batch, and empty ones to make the steps equal."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        per_step: int

    def __init__(self, config, *, dp_rank, dp_world_size, **_):
        self.places = range(dp_rank, config.per_step, dp_world_size)

    def __iter__(self):
        for pieces in pieces_by_step():
            for place in self.places:
                yield micro_batch(*pieces[place % len(pieces)], counts=place < len(pieces))

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


def micro_batch(row, start, stop, counts):
    ids = torch.tensor(row["input_ids"])
    is_target = torch.tensor(row["loss_mask"]).bool() & counts
    tokens = ids[start:stop]
    labels = ids.masked_fill(~is_target, -100)[start + 1 : stop + 1]
    pad = torch.nn.functional.pad
    return TokenizedTrainingMicrobatch(
        input=pad(tokens, (0, SLOTS - len(tokens))),
        labels=pad(labels, (0, SLOTS - len(labels)), value=-100),
        positions=torch.arange(SLOTS),
        padding_mask=torch.arange(SLOTS) >= len(tokens),
        loss_token_counts=(labels >= 0).sum(),
        routing_token_counts=torch.tensor([len(tokens)]),
    )


def config_of(name, **parallel):
    parallelism = ParallelismConfig(**parallel)
    model = build_model_config(
        "debugmodel", seq_len=SLOTS, attn_backend="varlen", parallelism=parallelism
    )
    optimizer = OptimizersContainer.Config(
        optimizers=[AdamW.Config(pattern=".*", lr=LR / 10, eps=EPS)]
    )
    return Trainer.Config(
        model=model,
        loss=ChunkedLossWrapper.Config(
            loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
        ),
        optim=Optim.Config(
            optimizer=optimizer, lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1)
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=SLOTS,
            max_context_length=SLOTS,
            steps=len(pieces_by_step()),
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        dataloader=Unpacked.Config(per_step=0, max_num_documents=1),
        parallelism=parallelism,
        checkpointer=CheckpointManager.Config(interval=2),
        hf_assets_path="tokenizer",
        dump_folder=name,
    )


@pytest.mark.parametrize(
    "layout, parallel, steps",
    [
        ({"dp": 2}, {"data_parallel_shard_degree": 2}, "tokens"),
        ({"dp": 2}, {"data_parallel_shard_degree": 2}, "samples"),
        ({"tp": 2}, {"tensor_parallel_degree": 2}, "samples"),
    ],
)
def test_it_trains_as_unpacked(layout, parallel, steps):
    plan(**layout, **STEPS[steps])
    word_tokenizer().save_pretrained("tokenizer")
    for name in "unpacked", "whole", "resumed":
        run_job(2, train, name, parallel)
    first, wanted, _ = torch.load("unpacked.pt")
    for name in "whole", "resumed":
        torch.testing.assert_close(torch.load(f"{name}.pt")[1], wanted, atol=1e-5, rtol=0)
    assert max((wanted[name] - first[name]).abs().max() for name in first) > 1e-3


def test_a_second_stage_with_a_plan_for_evaluation():
    steps = {"dp": 2, "global_batch_size": 14, "no_shuffle": True, "holdout": 6}
    plan(**steps)
    plan("next", after="plan", after_step=2, **steps)
    plan("regrouped", **steps | {"global_batch_size": 2})
    word_tokenizer().save_pretrained("tokenizer")
    parallel = {"data_parallel_shard_degree": 2}
    run_job(2, train, "whole", parallel, "plan", "regrouped/holdout")
    run_job(2, train, "resumed", parallel, "next", "next/holdout")
    whole, resumed = (torch.load(f"{name}.pt") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed[1], whole[1], atol=1e-5, rtol=0)
    assert resumed[2] == pytest.approx(whole[2], abs=2e-6)
    assert len(whole[2]) == 1


def train(rank, name, parallel, plan_name="plan", eval_plan=None):
    as_under_torchrun(rank)
    titan_on_cpu.start()
    config = config_of("whole" if name == "resumed" else name, **parallel)
    config.debug.seed = 0
    if name == "unpacked":
        per_step = max(map(len, pieces_by_step())) // 2 * 2 + 2
        config.dataloader.per_step = per_step
        config.training.num_tokens_per_train_step = per_step * SLOTS
    else:
        config.validator = Validator.Config(freq=config.training.steps) if eval_plan else None
        config = on_plan(config, plan_name, eval_plan=eval_plan)
    if name == "resumed":
        config.checkpointer.load_step = 2
        config.checkpointer.load_only = True
    trainer = config.build()
    [model] = trainer.engine.model_parts
    titan_on_cpu.reduce_as_gloo_can(model)
    first = whole_weights(model)
    losses = []
    trainer.metrics_processor.log_validation = lambda loss, step, **_: losses.append((step, loss))
    trainer.train()
    last = whole_weights(model)
    trainer.close()
    if rank == 0:
        torch.save((first, last, [float(loss) for step, loss in losses if step > 1]), f"{name}.pt")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"num_tokens_per_microbatch_per_dp_rank": 128}, "is not the plan's --seq-len"),
        ({"num_tokens_per_train_step": SLOTS}, "Leave num_tokens_per_train_step out"),
        ({"steps": 1000}, "The plan has only"),
        ({"max_context_length": LONGEST - 8}, "above max_context_length"),
    ],
)
def test_a_config_that_the_plan_does_not_fit_is_refused(changes, message):
    plan()
    config = config_of("out")
    config.training = replace(config.training, **changes)
    with pytest.raises(ConfigError, match=message):
        on_plan(config, "plan")
