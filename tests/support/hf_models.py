"""Tiny Hugging Face models, plain, adapted and sharded."""

import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from packprep import PlanConfig, make_plan
from support.corpora import write_arrow

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1000}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": False}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts_per_tok": 2,
}
OWN = {
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "bloom": {},
    "mamba": {},
    "lfm2": {**GATED, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": {**GATED, **DELTA, **EXPERTS, "num_experts": 4},
    "qwen3_5_text": {**GATED, **DELTA},
    "llama4_text": {
        **GATED,
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 8,
        "floor_scale": 4,  # the temperature rises every so many tokens
        "attn_scale": 1.0,
    },
    "mixtral": {**GATED, "num_local_experts": 4, "output_router_logits": True},
    "mistral": {**GATED, "sliding_window": 7},
    "gemma3_text": {
        **GATED,
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def tiny(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **OWN.get(kind, GATED), **changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def unpacked_loss(model, pieces, dtype=torch.float32):
    """Each (row, start, stop) alone. A piece's last token targets its sample's next."""
    losses = []
    for row, start, stop in pieces:
        tokens, is_target = torch.tensor(row["input_ids"]), torch.tensor(row["loss_mask"]).bool()
        labels = tokens[start + 1 : stop + 1]
        logits = model(input_ids=tokens[None, start:stop]).logits[0, : len(labels)]
        own = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        losses.append(own[is_target[start + 1 : stop + 1]])
    return torch.cat(losses).to(dtype).mean()


class Adapted(nn.Module):
    """As PEFT wraps a model."""

    def __init__(self, base):
        super().__init__()
        self.base_model = base

    def forward(self, *arguments, **keywords):
        return self.base_model.forward(*arguments, **keywords)


def fsdp2(reshard, nested, extra=None):
    model = tiny()
    layers = model.model.layers
    for number in range(len(layers) if nested else 0):
        if extra == "checkpointed":
            layers[number] = checkpoint_wrapper(layers[number])
        fully_shard(layers[number], reshard_after_forward=reshard)
    model = Adapted(model) if extra == "adapted" else model
    fully_shard(model, reshard_after_forward=reshard)
    return torch.compile(model, backend="eager") if extra == "compiled" else model


def fsdp1(strategy, use_orig_params):
    model = tiny()
    return FullyShardedDataParallel(
        model,
        sharding_strategy=strategy,
        auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )


QUIET = {"output_dir": "out", "use_cpu": True, "report_to": "none", "disable_tqdm": True}


def plan(largest, name="plan", **settings):
    """Three steps. The largest id is the last token of the last sample, which has 30."""
    rows = [{"input_ids": [5, 6, 7]}] * 5 + [{"input_ids": [5] * 29 + [largest]}]
    config = PlanConfig(seq_len=32, global_batch_size=2, no_shuffle=True, **settings)
    make_plan(write_arrow(f"{name}.arrow", rows), name, config)
    return config
