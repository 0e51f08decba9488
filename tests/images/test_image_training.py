"""Packs with images give the gradient of their samples run alone."""

import pytest
import torch
import torch.distributed as dist
import transformers
from support.corpora import write_jsonl
from support.hf_models import QUIET
from support.hf_training import allow_fsdp_on_cpus, whole_weights
from support.jobs import as_under_torchrun, mesh_groups, run_job
from support.replay_checks import ids_by_step
from support.vision import KINDS, chats, loss_alone, model_of, processor_of, save_processor
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from packprep import ConfigError, PackedReader, PlanConfig, make_plan
from packprep.runtime import samples_stay_apart, use_packed_attention, with_plan

# In the second step a rank has no image, in the third none has, and in the last one has no sample.
COUNTS = [2, 1, 0, 3, 1, 0, 0, 0, 0, 0, 0, 0, 1]


def plan(kind, **settings):
    rows = chats(COUNTS)
    settings = {"seq_len": 400, "global_batch_size": 4, "no_shuffle": True, "dp": 2} | settings
    config = PlanConfig(processor=save_processor(kind), **settings)
    make_plan(write_jsonl("data.jsonl", rows), "plan", config)
    return [[rows[sample] for sample in step] for step in ids_by_step("plan")]


def gradients(model):
    """Zeros for a weight that was not used."""
    found = {}
    for name, weight in model.named_parameters():
        own = torch.zeros(weight.shape) if weight.grad is None else weight.grad
        found[name] = own.full_tensor() if hasattr(own, "full_tensor") else own
    model.zero_grad()
    return found


def gradients_alone(kind, steps):
    model = model_of(kind)
    found = []
    for rows in steps:
        loss_alone(model, kind, rows).backward()
        found.append(gradients(model))
    return found


@pytest.mark.parametrize("kind", KINDS[:4])
def test_two_ranks_have_the_gradient_of_the_samples_alone(kind):
    wanted = gradients_alone(kind, plan(kind))
    assert any(grad.abs().max() > 1e-4 for name, grad in wanted[0].items() if "vis" in name)
    lacking = [PackedReader("plan", dp_rank=rank)[1][0].sample_ids[-1] == -1 for rank in (0, 1)]
    assert sum(lacking) == 1
    run_job(2, backward_on_ranks, kind)
    for way in "ddp", "fsdp":
        torch.testing.assert_close(torch.load(f"{way}.pt"), wanted, atol=1e-5, rtol=0)


def backward_on_ranks(rank, kind):
    for way in "ddp", "fsdp":
        model = model_of(kind)
        use_packed_attention(model)
        if way == "fsdp":
            layers = [m for m in model.modules() if type(m).__name__.endswith(("Layer", "Block"))]
            assert len(layers) == 3
            for module in *layers, model:
                fully_shard(module)
        wrapped = DistributedDataParallel(model) if way == "ddp" else model
        assert samples_stay_apart(wrapped)
        found = []
        for step in PackedReader("plan"):
            for batch in step:
                (wrapped(**batch.as_hf()).loss * step.loss_scale).backward()
            found.append(gradients(model))
        if rank == 0:
            torch.save(found, f"{way}.pt")


def test_gemmas_stock_attention_is_stopped():
    plan("gemma3", dp=1)
    model = model_of("gemma3")
    with pytest.raises(ConfigError, match="use_packed_attention"):
        model(**PackedReader("plan")[0][0].as_hf())
    model.set_attn_implementation("eager")
    with pytest.raises(ConfigError, match="Load the model with sdpa"):
        trainer_of("gemma3", model=model).train()


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "smolvlm", "llava"])
def test_stock_attention_has_it_too(kind):
    steps = plan(kind, dp=1, pad_multiple=8)
    model = model_of(kind)
    for step, wanted in zip(PackedReader("plan"), gradients_alone(kind, steps), strict=True):
        for batch in step:
            (model(**batch.as_hf()).loss * step.loss_scale).backward()
        torch.testing.assert_close(gradients(model), wanted, atol=1e-5, rtol=0)


def trainer_of(kind, name="Trainer", model=None, **changes):
    settings = {"learning_rate": 0.1, "optim": "sgd", "lr_scheduler_type": "constant", **QUIET}
    settings |= {"max_grad_norm": 0, "num_train_epochs": 1, "save_strategy": "no", **changes}
    given = {
        "model": model or model_of(kind),
        "plan": "plan",
        "processing_class": processor_of(kind),
    }
    if name == "Trainer":
        return with_plan(transformers.Trainer)(
            args=transformers.TrainingArguments(**settings), **given
        )
    import trl

    return with_plan(trl.SFTTrainer)(args=trl.SFTConfig(bf16=False, **settings), **given)


@pytest.mark.parametrize(
    ("kind", "name", "is_sharded"),
    [("qwen3", "Trainer", True), ("smolvlm", "SFTTrainer", False), ("gemma3", "Trainer", False)],
)
def test_the_trainer_on_two_ranks(kind, name, is_sharded):
    steps = plan(kind)
    run_job(2, train_on_ranks, kind, name, is_sharded)
    model = model_of(kind)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in steps:
        loss_alone(model, kind, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.load("weights.pt"), model.state_dict(), atol=1e-5, rtol=0)


def train_on_ranks(rank, kind, name, is_sharded):
    as_under_torchrun(rank)
    if is_sharded:
        allow_fsdp_on_cpus()
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {}
    trainer = trainer_of(kind, name, **sharding)
    trainer.train()
    weights = whole_weights(trainer.model)
    if rank == 0:
        torch.save(weights, "weights.pt")


def test_a_model_of_another_kind_is_refused():
    plan("qwen2", dp=1)
    with pytest.raises(ConfigError, match="The plan's image token is"):
        trainer_of("qwen2", model=model_of("llava")).train()


def test_what_would_lose_the_images_refuses_them(cli):
    plan("qwen2")
    with pytest.raises(ConfigError, match="no place for images"):
        PackedReader("plan", dp_rank=0)[0][0].as_megatron()
    with pytest.raises(ConfigError, match="takes no CP, fixed_shapes=True"):
        PackedReader("plan", dp_rank=0, fixed_shapes=True)
    assert "it has images" in cli("export plan --format trl -o out", 1).output


def assert_same_inputs(steps, wanted):
    for step, same in zip(steps, wanted, strict=True):
        for batch, twin in zip(step, same, strict=True):
            torch.testing.assert_close(batch.image_inputs, twin.image_inputs, atol=0, rtol=0)
            assert torch.equal(batch.tokens, twin.tokens)


def test_workers_and_other_numbers_of_ranks_get_the_same_images():
    steps = plan("qwen2", max_images_per_pack=3)
    reader = PackedReader("plan", dp_rank=1)
    assert_same_inputs(
        DataLoader(reader, batch_size=None, num_workers=2), PackedReader("plan", dp_rank=1)
    )
    model = model_of("qwen2")
    elastic = PackedReader("plan", dp_rank=0, dp_size=1, elastic=True)
    for step, wanted in zip(elastic, gradients_alone("qwen2", steps), strict=True):
        for batch in step:
            assert len(batch.as_hf()["image_grid_thw"]) <= 3
            (model(**batch.as_hf()).loss * step.loss_scale).backward()
        torch.testing.assert_close(gradients(model), wanted, atol=1e-5, rtol=0)


def test_ranks_that_do_not_read_the_plan_get_the_same_images():
    plan("gemma3", dp=1, tp=2)
    run_job(2, read_every_way)


def read_every_way(_):
    groups = mesh_groups(tp=2)
    for way in {"broadcast": True}, {"reroute": True}:
        twin = PackedReader("plan", dp_rank=dist.get_rank(groups.dp_cp))
        assert_same_inputs(PackedReader("plan", groups=groups, **way), twin)
