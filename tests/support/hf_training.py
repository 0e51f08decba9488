"""A run on a plan, and the same run with each sample alone, for any trainer of a tiny model."""

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

from packprep import PlanConfig, make_plan
from packprep.runtime import with_plan
from support.corpora import masked_rows, read_table, write_arrow
from support.hf_models import QUIET, tiny, unpacked_loss

ROWS = masked_rows(60, 90)
LONGEST = 40
# With a large epsilon, Adam's steps follow the gradient's size and not only its sign.
LR = 0.01
EPS = 0.01
DECAY = 0.01
STEPS = {"tokens": {"micro_batches": 2}, "samples": {"global_batch_size": 11}}


def plan(name="plan", **settings):
    settings = {"seq_len": 64, "max_sample_len": LONGEST, "overlong": "split"} | settings
    make_plan(write_arrow("data.arrow", ROWS), name, PlanConfig(**settings))


def pieces_by_step(name="plan", rows=ROWS):
    steps = {}
    for row in read_table(name).to_pylist():
        sizes = torch.tensor(row["cu_seqlens"]).diff().tolist()
        pieces = zip(row["sample_ids"], row["sample_offsets"], sizes, strict=True)
        steps.setdefault(row["step"], []).extend((rows[i], at, at + n) for i, at, n in pieces)
    return list(steps.values())


def assert_trained_as_unpacked(*all_weights, make_model=tiny, decay=DECAY, steps=None):
    steps = steps or pieces_by_step()
    assert len(steps) > 3
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=decay)
    for pieces in steps:
        unpacked_loss(model, pieces).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weights in all_weights:
        torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)
    assert (model.lm_head.weight - make_model().lm_head.weight).abs().max() > 1e-3


def assert_both_trained_as_unpacked(make_model=tiny):
    """After `train_and_resume`."""
    both = [torch.load(f"{name}.pt") for name in ("whole", "resumed")]
    assert_trained_as_unpacked(*both, make_model=make_model)


def word_tokenizer():
    words = Tokenizer(models.WordLevel({"<eos>": 0}, "<eos>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")


def trainer_of(kind, model=None, name="plan", reader_options=None, eval_dataset=None, **changes):
    settings = {"learning_rate": LR, "adam_epsilon": EPS, "weight_decay": DECAY, "max_grad_norm": 0}
    settings |= {"lr_scheduler_type": "constant", "num_train_epochs": 1, "save_steps": 2}
    settings |= {**QUIET, "optim": "adamw_torch", **changes}
    given = {"plan": name, "reader_options": reader_options, "eval_dataset": eval_dataset}
    if kind == "Trainer":
        return with_plan(Trainer)(model or tiny(), TrainingArguments(**settings), **given)
    from trl import SFTConfig, SFTTrainer

    given |= {"args": SFTConfig(bf16=False, **settings), "processing_class": word_tokenizer()}
    return with_plan(SFTTrainer)(model=tiny(), **given)


def train_and_resume(make_trainer):
    """On every rank of a job. It returns the last trainer."""
    # On several CPU ranks, older Trainers load their optimizer to the device "cpu:0".
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    for name, checkpoint in ("whole", None), ("resumed", "out/checkpoint-2"):
        trainer = make_trainer()
        trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters()]
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.model.config._attn_implementation == "packprep"
        weights = whole_weights(trainer.model)
        if torch.distributed.get_rank() == 0:
            torch.save(weights, f"{name}.pt")
        torch.distributed.barrier()
    return trainer


def whole_weights(model):
    """Also of a model that FSDP2 or ZeRO-3 has sharded."""
    weights = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if hasattr(weight, "ds_id"):
            weight.all_gather()
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        weights[name] = whole.detach().clone()
    return weights


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP on only where it has found several GPUs."""
    start = AcceleratorState.__init__

    def start_as_on_gpus(state, *others, **keywords):
        if PartialState._shared_state.get("distributed_type") == DistributedType.MULTI_CPU:
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        start(state, *others, **keywords)

    AcceleratorState.__init__ = start_as_on_gpus
